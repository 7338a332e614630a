//! A table: an immutable, sorted part of one key group that is read in place.
//!
//! Its bytes are data blocks, an index and a filter, each one zstd frame. The manifest has the
//! checksums of the index and the filter, and the index has those of the blocks.

use std::ops::{AddAssign, Range};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Extent;
use super::record::{Change, StateId};
use crate::{Error, Result};

/// Names a table's content, in every pack and local store that has a copy of it.
pub(crate) type TableId = u64;

/// What a manifest records of a table. The offsets count from the table's first byte.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TableMetadata {
    pub id: TableId,
    /// It follows the last data block.
    pub index: Extent,
    /// It ends the table. An empty filter accepts every key.
    pub filter: Extent,
    /// The CRC-32 of all the table's bytes.
    pub checksum: u32,
    pub last_key: Bytes,
    /// The records of each state that has any, in the order of the ids.
    pub states: Vec<(StateId, Counts)>,
}

impl TableMetadata {
    pub fn stored_len(&self) -> u64 {
        self.filter.range().end
    }

    /// The bytes of the index and the filter, which one request fetches.
    pub fn footer_range(&self) -> Range<u64> {
        self.index.offset..self.stored_len().max(self.index.offset)
    }

    /// Whether any record is of the state that `key` starts with.
    #[inline]
    pub fn has_state_of(&self, key: &[u8]) -> bool {
        self.states.iter().any(|(id, _)| key.starts_with(id))
    }

    /// Checks the bytes of the whole table.
    pub fn verify(&self, bytes: &[u8]) -> Result<()> {
        let (id, expected_len, len) = (self.id, self.stored_len(), bytes.len() as u64);
        if len != expected_len {
            return Err(Error::damaged(format_args!(
                "table {id:016x} is truncated: expected {expected_len} bytes, got {len}"
            )));
        }
        match crc32fast::hash(bytes) == self.checksum {
            true => Ok(()),
            false => Err(Error::damaged(format_args!("the checksum of table {id:016x} is wrong"))),
        }
    }
}

/// The amount of some records, from which compaction estimates how much of a key group is dead.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Counts {
    /// Of the keys and values, before compression.
    pub raw_bytes: u64,
    pub puts: u64,
    /// Deletes and clears.
    pub removals: u64,
}

impl Counts {
    #[inline]
    pub fn add_change(&mut self, change: Change) {
        self.raw_bytes += change.key().len() as u64;
        if let Change::Put(_, value) = change {
            self.raw_bytes += value.len() as u64;
            self.puts += 1;
        } else {
            self.removals += 1;
        }
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.raw_bytes = self.raw_bytes.saturating_add(other.raw_bytes);
        self.puts = self.puts.saturating_add(other.puts);
        self.removals = self.removals.saturating_add(other.removals);
    }
}

impl std::iter::Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        let mut sum = Self::default();
        all.for_each(|counts| sum += counts);
        sum
    }
}
