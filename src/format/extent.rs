//! Compressed, checksummed ranges of an object.

use std::cell::RefCell;
use std::io::Cursor;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use zstd::zstd_safe::{
    CCtx, DCtx, InBuffer, OutBuffer, SafeResult, WriteBuf, compress_bound, get_error_name,
    get_frame_content_size,
};

use crate::{Error, Result};

/// The most bytes that one extent or envelope holds.
pub(super) const MAX_RAW_LEN: u32 = 1 << 30;
/// zstd spends at least 4 bytes on a block of 128 KiB.
const MAX_RATIO: usize = 32 << 10;

/// How hard to compress, as zstd's level.
#[derive(Clone, Copy)]
pub(crate) enum Effort {
    Normal = 1,
    /// For bytes that stay on this machine, and are read once.
    Least = -16,
}

/// Where one zstd frame is, and how to tell that it is whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Extent {
    pub offset: u64,
    pub len: u32,
    pub raw_len: u32,
    pub checksum: u32,
}

impl Extent {
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset.saturating_add(self.len.into())
    }

    pub fn shifted(self, by: u64) -> Self {
        Self { offset: self.offset.saturating_add(by), ..self }
    }

    pub fn check(&self, stored: &[u8]) -> Result<()> {
        check_bytes(stored, self.range(), self.checksum)
    }

    /// Decompresses bytes that have passed [`Self::check`].
    pub fn decompress(&self, stored: &[u8]) -> Result<Vec<u8>> {
        decompress(stored, self.raw_len)
    }

    /// Checks and decompresses an extent that holds records.
    pub fn decode_records(&self, stored: &[u8]) -> Result<Vec<u8>> {
        let records = self.check(stored).and_then(|()| self.decompress(stored))?;
        super::record::check(&records).map(|()| records)
    }

    /// Like [`Self::decompress`], onto the end of `out`.
    pub fn decompress_onto(&self, stored: &[u8], out: &mut Vec<u8>) -> Result<()> {
        decompress_onto(stored, self.raw_len, out)
    }
}

/// Checks the bytes that were read from `range` of an object or a table.
#[inline]
pub(crate) fn check_bytes(stored: &[u8], range: Range<u64>, checksum: u32) -> Result<()> {
    let (offset, expected_len) = (range.start, range.end.saturating_sub(range.start));
    if stored.len() as u64 != expected_len {
        return Err(Error::damaged(format_args!(
            "the block at offset {offset} is truncated: expected {expected_len} bytes, got {}",
            stored.len()
        )));
    }
    if crc32fast::hash(stored) != checksum {
        return Err(Error::damaged(format_args!("the checksum at offset {offset} is wrong")));
    }
    Ok(())
}

/// Decompresses a zstd frame that states its own length, in place of what `out` held.
pub(crate) fn decompress_frame(stored: &[u8], out: &mut Vec<u8>) -> Result<()> {
    let raw_len = get_frame_content_size(stored).ok().flatten();
    let raw_len = raw_len.and_then(|len| u32::try_from(len).ok());
    out.clear();
    decompress_onto(stored, raw_len.ok_or_else(|| Error::damaged("a block has no length"))?, out)
}

pub(super) fn decompress(stored: &[u8], raw_len: u32) -> Result<Vec<u8>> {
    let mut raw = Vec::new();
    decompress_onto(stored, raw_len, &mut raw).map(|()| raw)
}

fn decompress_onto(stored: &[u8], raw_len: u32, out: &mut Vec<u8>) -> Result<()> {
    thread_local!(static CONTEXT: RefCell<DCtx<'static>> = RefCell::default());
    if raw_len > MAX_RAW_LEN || raw_len as usize / MAX_RATIO > stored.len() {
        return Err(Error::damaged(format_args!("it claims an impossible length, {raw_len}")));
    }
    let mut end = room_at_end(out, raw_len as usize);
    match CONTEXT.with_borrow_mut(|context| context.decompress(&mut end, stored)) {
        Ok(len) if len == raw_len as usize => Ok(()),
        _ => Err(Error::damaged("it does not decompress")),
    }
}

fn room_at_end(out: &mut Vec<u8>, room: usize) -> Cursor<&mut Vec<u8>> {
    out.reserve(room);
    let len = out.len();
    let mut end = Cursor::new(out);
    end.set_position(len as u64);
    end
}

/// A thread's zstd context. Making one costs more than compressing a small write buffer.
pub(crate) struct Compressor(CCtx<'static>);

impl Compressor {
    pub fn with<T>(work: impl FnOnce(&mut Self) -> T) -> T {
        thread_local!(static OWN: RefCell<Compressor> = RefCell::new(Compressor(CCtx::create())));
        OWN.with_borrow_mut(work)
    }

    /// Compresses `raw` onto the end of `out`.
    pub fn append(&mut self, raw: &[u8], effort: Effort, out: &mut Vec<u8>) -> Result<Extent> {
        self.append_parts(&[], raw, effort, out)
    }

    /// Compresses `head` and `rest` as one frame, without joining them first.
    pub fn append_parts(
        &mut self,
        head: &[u8],
        rest: &[u8],
        effort: Effort,
        out: &mut Vec<u8>,
    ) -> Result<Extent> {
        let (offset, raw_len) = (out.len(), head.len() + rest.len());
        if raw_len > MAX_RAW_LEN as usize {
            return Err(Error::invalid(format_args!("{raw_len} bytes do not fit an extent")));
        }
        let mut end = room_at_end(out, compress_bound(raw_len));
        match head {
            [] => self.0.compress(&mut end, rest, effort as i32),
            _ => self.compress_stream(head, rest, effort, &mut OutBuffer::around(&mut end)),
        }
        .map_err(|code| Error::invalid(get_error_name(code)))?;
        let stored = &out[offset..];
        Ok(Extent {
            offset: offset as u64,
            len: stored.len() as u32,
            raw_len: raw_len as u32,
            checksum: crc32fast::hash(stored),
        })
    }

    /// `out` has room for the bound of the frame, so each call takes all its input. If one did
    /// not, the frame would end with an error about its pledged size.
    fn compress_stream(
        &mut self,
        head: &[u8],
        rest: &[u8],
        effort: Effort,
        out: &mut OutBuffer<impl WriteBuf>,
    ) -> SafeResult {
        let context = &mut self.0;
        context.init(effort as i32)?;
        context.set_pledged_src_size(Some((head.len() + rest.len()) as u64))?;
        context.compress_stream(out, &mut InBuffer::around(head))?;
        context.compress_stream(out, &mut InBuffer::around(rest))?;
        while context.end_stream(out)? > 0 {}
        Ok(out.pos())
    }
}
