//! The changes that a backend has made since its last write batch.

use std::mem::take;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use prefetch_index::prefetch_index;

use crate::format::{BackendId, RESTORED, SequenceNumber, record};
use crate::key_group::{Group, Groups};
use crate::short;
use crate::store::Change;

/// The records of one key group, in order. Keeping groups apart from the start means that
/// nothing has to be sorted or copied at a barrier.
#[derive(Clone, Default)]
pub(crate) struct GroupBuffer {
    pub group: Group,
    pub records: Vec<u8>,
    /// About how many of those bytes later records have overwritten or cleared.
    pub dead: usize,
    /// Where the last record starts.
    last: usize,
}

/// An overwrite whose place in its group buffer is still on the way to the processor's cache.
/// Writing there at once would hold up the next key's lookup for as long as a miss of its own.
#[derive(Default)]
struct DeferredWrite {
    buffer: usize,
    start: usize,
    /// Empty if there is none.
    value: Vec<u8>,
}

/// Copying a longer value once more costs as much as the miss.
const MAX_DEFERRED_WRITE_LEN: usize = 1 << 10;

/// A group buffer that ends in a longer record is freed, since few such records would keep many
/// group buffers large.
const MAX_KEPT_RECORD_LEN: usize = 32 << 10;

/// Group buffers come back from finished write batches, so that a busy worker does not allocate.
type Spares = (SyncSender<Vec<GroupBuffer>>, Receiver<Vec<GroupBuffer>>);

pub(crate) struct WriteBuffer {
    backend: BackendId,
    first_group: Group,
    /// For each key group, the index of its group buffer plus 1. A group gets one at its first write.
    buffer_numbers: Vec<u16>,
    buffers: Vec<GroupBuffer>,
    bytes: usize,
    /// What writes in place have kept out of it.
    saved: usize,
    deferred: DeferredWrite,
    sequence: SequenceNumber,
    spares: Spares,
    /// Those of a write buffer that was held, which only another such write buffer needs.
    large_spare: Spares,
    pub is_held: bool,
}

impl WriteBuffer {
    pub fn new(backend: BackendId, groups: Groups) -> Self {
        Self {
            backend,
            first_group: groups.start,
            buffer_numbers: vec![0; groups.len()],
            buffers: Vec::new(),
            bytes: 0,
            saved: 0,
            deferred: DeferredWrite::default(),
            sequence: RESTORED + 1,
            spares: sync_channel(2),
            large_spare: sync_channel(1),
            is_held: false,
        }
    }

    /// The sequence number that its write batch will have.
    #[inline]
    pub fn sequence(&self) -> SequenceNumber {
        self.sequence
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether, at `size`, it would be saving a quarter as much as it holds. While keys are drawn
    /// at random, what is saved grows with the square of what is held.
    pub fn would_collapse_at(&self, size: usize) -> bool {
        self.saved as u128 * size as u128 * 4 >= (self.bytes as u128).pow(2)
    }

    /// Appends a change that makes `dead` earlier bytes pointless. Returns where it ends in its
    /// group buffer.
    #[inline]
    pub fn push(&mut self, group: Group, prefix: &[u8], change: Change, dead: usize) -> usize {
        let index = self.get_buffer_index(group);
        let buffer = match self.buffers.get_mut(index) {
            Some(buffer) => buffer,
            None => self.add_buffer(group),
        };
        let start = buffer.records.len();
        buffer.last = start;
        record::push(&mut buffer.records, prefix, change);
        // There are too many group buffers for the processor to see that each is written in order.
        for ahead in [128, 192] {
            prefetch_index(&buffer.records, buffer.records.len() + ahead);
        }
        buffer.dead = buffer.dead.saturating_add(dead);
        let end = buffer.records.len();
        self.bytes += end - start;
        end
    }

    /// It is out of range if the group has no group buffer.
    #[inline(always)]
    fn get_buffer_index(&self, group: Group) -> usize {
        usize::from(self.buffer_numbers[usize::from(group - self.first_group)]).wrapping_sub(1)
    }

    #[cold]
    fn add_buffer(&mut self, group: Group) -> &mut GroupBuffer {
        self.buffer_numbers[usize::from(group - self.first_group)] = self.buffers.len() as u16 + 1;
        self.buffers.push_mut(GroupBuffer { group, ..GroupBuffer::default() })
    }

    /// Takes back the group buffer's last record if it is in `collection`, and says how long it
    /// was. A window is often cleared right after the element that completes it.
    #[inline]
    pub fn retract(&mut self, group: Group, collection: &[u8]) -> usize {
        let index = self.get_buffer_index(group);
        let Some(buffer) = self.buffers.get_mut(index) else { return 0 };
        let last = buffer.records.get(buffer.last..).unwrap_or_default();
        let len = if record::first(last).key().starts_with(collection) { last.len() } else { 0 };
        buffer.records.truncate(buffer.records.len() - len);
        self.bytes -= len;
        len
    }

    /// Replaces the value of the put that ends at `end` by one of the same length.
    #[inline(always)]
    pub fn overwrite(&mut self, group: Group, end: usize, key_len: usize, value: &[u8]) {
        self.finish_deferred_write();
        self.saved += key_len + value.len();
        let (buffer, start) = (self.get_buffer_index(group), end - value.len());
        if value.len() > MAX_DEFERRED_WRITE_LEN {
            return self.buffers[buffer].records[start..end].copy_from_slice(value);
        }
        self.prefetch(group, end, value.len());
        (self.deferred.buffer, self.deferred.start) = (buffer, start);
        short::append(&mut self.deferred.value, value);
    }

    #[inline(always)]
    fn finish_deferred_write(&mut self) {
        let DeferredWrite { buffer, start, value } = &mut self.deferred;
        if !value.is_empty() {
            short::copy(&mut self.buffers[*buffer].records[*start..][..value.len()], value);
            value.clear();
        }
    }

    /// Starts loading the bytes that [`Self::overwrite`] would write.
    #[inline]
    pub fn prefetch(&self, group: Group, end: usize, len: usize) {
        let Some(buffer) = self.buffers.get(self.get_buffer_index(group)) else { return };
        for back in [1, len / 2, len] {
            prefetch_index(&buffer.records, end.wrapping_sub(back));
        }
    }

    /// Hands over all changes, if there are any, without touching them. Only the write buffer after a
    /// barrier is likely to be held.
    pub fn take_batch(&mut self, at_barrier: bool) -> Option<WriteBatch> {
        if self.bytes == 0 {
            return None;
        }
        self.finish_deferred_write();
        let large = at_barrier.then(|| self.large_spare.1.try_recv().ok()).flatten();
        let mut fresh = large.or_else(|| self.spares.1.try_recv().ok()).unwrap_or_default();
        let added = self.buffers[fresh.len()..].iter();
        fresh.extend(
            added.map(|buffer| GroupBuffer { group: buffer.group, ..GroupBuffer::default() }),
        );
        let spares = if take(&mut self.is_held) { &self.large_spare } else { &self.spares };
        (self.sequence, self.saved) = (self.sequence + 1, 0);
        Some(WriteBatch {
            backend: self.backend,
            sequence: self.sequence - 1,
            bytes: take(&mut self.bytes),
            buffers: std::mem::replace(&mut self.buffers, fresh),
            spare: spares.0.clone(),
        })
    }
}

/// A finished write buffer, which the log writer and the materializer both read.
pub(crate) struct WriteBatch {
    pub backend: BackendId,
    pub sequence: SequenceNumber,
    bytes: usize,
    buffers: Vec<GroupBuffer>,
    spare: SyncSender<Vec<GroupBuffer>>,
}

/// Some neighbouring group buffers of a write batch, which go into one log object.
pub(crate) struct Piece {
    pub batch: Arc<WriteBatch>,
    /// In the order of their groups.
    buffer_indexes: Vec<usize>,
    /// Its part of the write batch's footprint.
    pub footprint: usize,
}

impl WriteBatch {
    /// The group buffers that hold anything, in no order.
    pub fn group_buffers(&self) -> impl Iterator<Item = &GroupBuffer> {
        self.buffers.iter().filter(|buffer| !buffer.records.is_empty())
    }

    /// What it counts for in the memory budget.
    pub fn footprint(&self) -> usize {
        self.bytes + size_of::<Self>() + self.buffers.len() * size_of::<GroupBuffer>()
    }

    /// Splits it into pieces of about `size` bytes, so that a large one is uploaded in parallel.
    pub fn pieces(self: Arc<Self>, size: usize) -> Vec<Piece> {
        let mut order = Vec::from_iter(
            (0..self.buffers.len()).filter(|&i| !self.buffers[i].records.is_empty()),
        );
        order.sort_unstable_by_key(|&index| self.buffers[index].group);
        let (mut pieces, mut buffer_indexes, mut bytes, mut left) =
            (Vec::new(), Vec::new(), 0, self.bytes);
        for index in order {
            let len = self.buffers[index].records.len();
            buffer_indexes.push(index);
            (bytes, left) = (bytes + len, left - len);
            if bytes >= size && left > size / 2 {
                let (buffer_indexes, footprint) = (take(&mut buffer_indexes), take(&mut bytes));
                pieces.push(Piece { batch: self.clone(), buffer_indexes, footprint });
            }
        }
        let footprint = bytes + self.footprint() - self.bytes;
        pieces.push(Piece { batch: self, buffer_indexes, footprint });
        pieces
    }
}

impl Piece {
    pub fn group_buffers(&self) -> impl Iterator<Item = &GroupBuffer> {
        self.buffer_indexes.iter().map(|&index| &self.batch.buffers[index])
    }
}

impl Drop for WriteBatch {
    fn drop(&mut self) {
        let average = self.bytes / self.buffers.len().max(1);
        for buffer in &mut self.buffers {
            // Else each group buffer would keep the size that it had when its group was the hot one.
            let is_oversized = buffer.records.capacity() > 8 * buffer.records.len().max(average);
            if is_oversized || buffer.records.len() - buffer.last > MAX_KEPT_RECORD_LEN {
                buffer.records = Vec::new();
            }
            buffer.records.clear();
            (buffer.dead, buffer.last) = (0, 0);
        }
        let _ = self.spare.try_send(take(&mut self.buffers));
    }
}
