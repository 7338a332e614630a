//! The first bytes of a record. The collection's key follows, then the body and its spare room.

use std::ops::Range;

use super::arena::ALIGNMENT;
use crate::format::SequenceNumber;

pub(super) const HEADER_LEN: usize = 20;

/// How a record holds its collection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RecordKind {
    /// The body is a value state's value.
    Value,
    /// The body is all of this many entries, as puts sorted by name.
    Packed(u8),
    /// The entries are in an [`Overlay`](super::Overlay).
    Overlay,
    /// The record has moved.
    Dead,
}

impl RecordKind {
    /// No value, or no entries, whatever the store still says.
    pub const EMPTY: Self = Self::Packed(0);
    pub const MOST_PACKED: u8 = 32;

    #[inline]
    pub(super) fn is_vacant(self) -> bool {
        matches!(self, Self::EMPTY | Self::Dead)
    }
}

/// When a record was last written: the sequence number of that write batch, and what it has there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WriteSequence(u64);

impl WriteSequence {
    /// Of what was read from the store.
    pub const STORED: Self = Self(0);
    const LOGGED_BITS: u32 = 24;

    #[inline]
    pub fn new(sequence: SequenceNumber, logged: usize) -> Self {
        let logged = if logged >> Self::LOGGED_BITS == 0 { logged as u64 } else { 0 };
        Self(sequence << Self::LOGGED_BITS | logged)
    }

    #[inline]
    pub fn sequence(self) -> SequenceNumber {
        self.0 >> Self::LOGGED_BITS
    }

    /// What it has in the write buffer at `sequence`. For a value that is where its put ends in the
    /// group buffer, so that the next write can overwrite it. For a packed collection it is how
    /// many bytes a clear would make dead.
    #[inline]
    pub fn logged_in(self, sequence: SequenceNumber) -> Option<usize> {
        let logged = (self.0 & ((1 << Self::LOGGED_BITS) - 1)) as usize;
        (self.sequence() == sequence && logged != 0).then_some(logged)
    }
}

/// A record's write sequence, in place.
pub(crate) struct WriteSequenceMut<'a>(pub(super) &'a mut [u8; 8]);

impl WriteSequenceMut<'_> {
    #[inline]
    pub fn get(&self) -> WriteSequence {
        WriteSequence(u64::from_le_bytes(*self.0))
    }

    #[inline]
    pub fn set(&mut self, written: WriteSequence) {
        *self.0 = written.0.to_le_bytes();
    }
}

#[derive(Clone, Copy)]
pub(super) struct Header {
    pub written: WriteSequence,
    len: u32,
    capacity: u32,
    key_len: u16,
    pub kind: RecordKind,
    /// Looked up since the cleaner last passed.
    pub used: bool,
}

impl Header {
    #[inline]
    pub fn new(
        key_len: usize,
        len: usize,
        capacity: usize,
        kind: RecordKind,
        written: WriteSequence,
    ) -> Self {
        let start = HEADER_LEN + key_len;
        let capacity = ((start + capacity).next_multiple_of(ALIGNMENT) - start) as u32;
        Self { written, len: len as u32, capacity, key_len: key_len as u16, kind, used: false }
    }

    #[inline]
    pub fn with(self, len: usize, kind: RecordKind, written: WriteSequence) -> Self {
        Self { len: len as u32, kind, written, ..self }
    }

    /// The same record with no more spare room than `most`.
    #[inline]
    pub fn with_room(self, most: usize) -> Self {
        let (key_len, len) = (self.key_len.into(), self.len as usize);
        let capacity = self.capacity().min(len + most);
        Self { used: self.used, ..Self::new(key_len, len, capacity, self.kind, self.written) }
    }

    #[inline]
    pub fn key(self) -> Range<usize> {
        HEADER_LEN..HEADER_LEN + usize::from(self.key_len)
    }

    #[inline]
    pub fn body(self) -> Range<usize> {
        self.key().end..self.key().end + self.len as usize
    }

    #[inline]
    pub fn capacity(self) -> usize {
        self.capacity as usize
    }

    #[inline]
    pub fn size(self) -> usize {
        self.key().end + self.capacity()
    }

    #[inline]
    pub fn read(record: &[u8]) -> Self {
        let bytes = &record[..HEADER_LEN];
        fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
            std::array::from_fn(|byte| bytes[at + byte])
        }
        Self {
            written: WriteSequence(u64::from_le_bytes(field(bytes, 0))),
            len: u32::from_le_bytes(field(bytes, 8)),
            capacity: u32::from_le_bytes(field(bytes, 12)),
            key_len: u16::from_le_bytes(field(bytes, 16)),
            kind: match bytes[18] {
                255 => RecordKind::Value,
                254 => RecordKind::Overlay,
                253 => RecordKind::Dead,
                count => RecordKind::Packed(count),
            },
            used: bytes[19] != 0,
        }
    }

    #[inline]
    pub fn write(self, record: &mut [u8]) {
        let bytes = &mut record[..HEADER_LEN];
        bytes[..8].copy_from_slice(&self.written.0.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.len.to_le_bytes());
        bytes[12..16].copy_from_slice(&self.capacity.to_le_bytes());
        bytes[16..18].copy_from_slice(&self.key_len.to_le_bytes());
        bytes[18] = match self.kind {
            RecordKind::Value => 255,
            RecordKind::Overlay => 254,
            RecordKind::Dead => 253,
            RecordKind::Packed(count) => count,
        };
        bytes[19] = self.used.into();
    }

    #[inline]
    pub fn mark_used(record: &mut [u8]) {
        record[19] = 1;
    }
}
