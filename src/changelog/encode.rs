//! Turns write batches and markers into the bytes of one log object.

use std::sync::Arc;

use bytes::Bytes;

use super::write_buffer::Piece;
use crate::format::sort::find_live_ranges;
use crate::format::{Compressor, Effort, Enveloped, Frame, Header};
use crate::{Error, Result};

/// Group buffers are joined into frames of about this size: large enough to compress well, and small
/// enough that a restore of some key groups reads little of the others.
const FRAME_BYTES: usize = 32 << 10;

/// All that goes into one segment.
pub(super) struct PendingSegment {
    /// Without its frames and blobs.
    pub header: Header,
    pub pieces: Vec<Piece>,
    pub blobs: Vec<Arc<Vec<Bytes>>>,
}

impl PendingSegment {
    pub fn footprint(&self) -> usize {
        self.pieces.iter().map(|piece| piece.footprint).sum()
    }

    /// The envelope and the body. They are sent as one object without being joined. With them
    /// comes the size of the frames before compression.
    pub fn encode(self) -> Result<([Bytes; 2], u64)> {
        let mut body = Vec::with_capacity(self.footprint());
        let Self { mut header, pieces, blobs } = self;
        Compressor::with(|zstd| {
            for batch in pieces {
                encode_piece(&batch, zstd, &mut header.frames, &mut body)?;
            }
            for items in blobs {
                let raw = postcard::to_vec(&items).map_err(Error::invalid)?;
                header.blobs.push(zstd.append(&raw, Effort::Normal, &mut body)?);
            }
            Ok::<_, Error>(())
        })?;
        let raw = header.frames.iter().map(|frame| u64::from(frame.extent.raw_len)).sum();
        Ok(([header.encode()?, body.into()], raw))
    }
}

fn encode_piece(
    piece: &Piece,
    zstd: &mut Compressor,
    frames: &mut Vec<Frame>,
    body: &mut Vec<u8>,
) -> Result<()> {
    let (mut joined, mut groups, mut collapsed) = (Vec::new(), Vec::new(), Vec::new());
    let mut rest = piece.group_buffers().peekable();
    while let Some(buffer) = rest.next() {
        let mut records = &buffer.records;
        // Looking for a few dead records costs more than compressing them.
        if buffer.dead > records.len() / 16 {
            collapsed.clear();
            find_live_ranges(records)
                .into_iter()
                .for_each(|it| collapsed.extend_from_slice(&records[it]));
            records = &collapsed;
        }
        groups.push((buffer.group, records.len() as u32));
        if !joined.is_empty() || records.len() < FRAME_BYTES {
            joined.extend_from_slice(records);
            records = &joined;
        }
        if records.len() >= FRAME_BYTES || rest.peek().is_none() {
            let (extent, groups) =
                (zstd.append(records, Effort::Normal, body)?, std::mem::take(&mut groups));
            frames.push(Frame {
                backend: piece.batch.backend,
                sequence: piece.batch.sequence,
                groups,
                extent,
            });
            joined.clear();
        }
    }
    Ok(())
}
