//! Assigns write batches and markers to segments, and remembers what a restore would need of them.
//! No I/O.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;

use super::encode::PendingSegment;
use super::write_buffer::{Piece, WriteBatch};
use crate::format::{
    BackendId, CheckpointName, Header, Items, LogId, Marker, MarkerAt, SegmentNumber,
    SequenceNumber,
};

/// Operator state up to this size travels in every marker.
const INLINE_BYTES: usize = 16 << 10;
/// What a barrier finds is split into no more objects than this, unless those would be too large.
const MAX_SPLIT_COUNT: usize = 8;

pub(super) struct SegmentQueue {
    log: LogId,
    max_object_len: usize,
    /// The length at which a segment is full. It is lower for the write batches of a barrier.
    object_len: usize,
    queue: VecDeque<Queued>,
    pub queued_bytes: usize,
    /// The bytes at the front of the queue that are due even if they fill no segment.
    flushed_bytes: usize,
    /// The next segment to fill.
    pub next: SegmentNumber,
    /// How many segments are known to be durable.
    pub durable_count: SegmentNumber,
    previous_marker: Option<MarkerAt>,
    /// The large operator states of the last marker, by backend and place.
    blobs: BTreeMap<(BackendId, usize), (Blob, Items)>,
    /// The write batches that have a segment and are in no snapshot, oldest first.
    unsnapshotted: VecDeque<(SegmentNumber, BackendId, SequenceNumber)>,
}

type Blob = Arc<Vec<Bytes>>;

enum Queued {
    WriteBatch(Piece),
    Marker(Marker),
}

impl SegmentQueue {
    pub fn new(log: LogId, max_object_len: usize) -> Self {
        Self {
            log,
            max_object_len,
            object_len: max_object_len,
            queue: VecDeque::new(),
            queued_bytes: 0,
            flushed_bytes: 0,
            next: 0,
            durable_count: 0,
            previous_marker: None,
            blobs: BTreeMap::new(),
            unsnapshotted: VecDeque::new(),
        }
    }

    /// Queues a write batch for objects of about `object_len` bytes, or else for full ones.
    pub fn push_batch(&mut self, batch: Arc<WriteBatch>, object_len: Option<usize>) {
        self.queued_bytes += batch.footprint();
        let object_len = object_len.unwrap_or(usize::MAX).max(self.queued_bytes / MAX_SPLIT_COUNT);
        self.object_len = object_len.min(self.max_object_len);
        self.queue.extend(batch.pieces(self.object_len).into_iter().map(Queued::WriteBatch));
    }

    /// Makes all write batches that are queued due.
    pub fn flush(&mut self) {
        self.flushed_bytes = self.queued_bytes;
    }

    pub fn push_marker(&mut self, marker: Marker) {
        self.queue.push_back(Queued::Marker(marker));
    }

    /// Withdraws a marker that has no segment yet, so that an outage does not pile them up.
    pub fn withdraw(&mut self, id: u64) {
        self.queue.retain(|queued| !matches!(queued, Queued::Marker(marker) if marker.id == id));
    }

    /// Whether a checkpoint or a flush waits, or there is enough for a full object.
    pub fn is_due(&self) -> bool {
        self.queued_bytes >= self.object_len
            || self.flushed_bytes > 0
            || self.queue.iter().any(|queued| matches!(queued, Queued::Marker(_)))
    }

    /// Fills the next segment from the front of the queue.
    pub fn pending(&mut self, oldest_retained: Option<CheckpointName>) -> PendingSegment {
        let (log, segment, durable_count) = (self.log, self.next, self.durable_count);
        let (markers, frames, blobs, history) = Default::default();
        let previous_marker = self.previous_marker;
        let header = Header {
            log,
            segment,
            durable_count,
            oldest_retained,
            previous_marker,
            markers,
            frames,
            blobs,
            history,
        };
        let (mut pending, mut bytes) =
            (PendingSegment { header, pieces: Vec::new(), blobs: Vec::new() }, 0);
        let limit = self.object_len;
        while let Some(queued) =
            self.queue.pop_front_if(|queued| bytes < limit || matches!(queued, Queued::Marker(_)))
        {
            match queued {
                Queued::WriteBatch(piece) => {
                    bytes += piece.footprint;
                    self.unsnapshotted.push_back((
                        segment,
                        piece.batch.backend,
                        piece.batch.sequence,
                    ));
                    pending.pieces.push(piece);
                }
                Queued::Marker(mut marker) => {
                    self.move_large_state(&mut marker, &mut pending.blobs);
                    self.previous_marker = Some(MarkerAt { id: marker.id, segment });
                    pending.header.markers.push(marker);
                }
            }
        }
        self.queued_bytes -= bytes;
        self.flushed_bytes = self.flushed_bytes.saturating_sub(bytes);
        self.next += 1;
        pending
    }

    /// Large operator state goes beside the marker, once: later markers point back to it for as
    /// long as the backend hands over the same allocation.
    fn move_large_state(&mut self, marker: &mut Marker, blobs: &mut Vec<Blob>) {
        let mut earlier = std::mem::take(&mut self.blobs);
        for partition in &mut marker.partitions {
            for (place, state) in partition.operator_states.iter_mut().enumerate() {
                let Items::Inline(items) = state.items.clone() else { continue };
                let place = (partition.backend, place);
                state.items = match earlier.remove(&place) {
                    Some((logged, at)) if Arc::ptr_eq(&logged, &items) => at,
                    _ if is_small(&items) => continue,
                    _ => {
                        blobs.push(items.clone());
                        Items::Logged { segment: self.next, blob: blobs.len() as u32 - 1 }
                    }
                };
                self.blobs.insert(place, (items, state.items.clone()));
            }
        }
    }

    /// The first segment that holds, or will hold, a write batch past these sequence numbers.
    pub fn replay_from(
        &mut self,
        sequences: &BTreeMap<BackendId, SequenceNumber>,
        gone: &[BackendId],
    ) -> SegmentNumber {
        self.unsnapshotted.retain(|(_, backend, sequence)| {
            sequences.get(backend) < Some(sequence) && !gone.contains(backend)
        });
        self.unsnapshotted.front().map_or(self.next, |&(segment, ..)| segment)
    }
}

fn is_small(items: &[Bytes]) -> bool {
    items.len() <= INLINE_BYTES && items.iter().map(Bytes::len).sum::<usize>() <= INLINE_BYTES
}
