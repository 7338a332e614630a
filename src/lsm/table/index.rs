//! A table's block index, which is searched in its stored layout.
//!
//! It is the number of blocks, one entry for each block, and then the blocks' last keys. An entry is
//! the end of its key among those, the end of its block in the table, and the block's CRC-32. All
//! numbers have 4 bytes, little-endian. The top bit of the first marks a block that is a single put.

use std::ops::Range;

use prefetch_index::prefetch_index;

use crate::format::sort::sort_prefix;
use crate::{Error, Result};

/// Into how many parts a step of a search divides its range.
const FANOUT: usize = 8;

const SINGLE_PUT_FLAG: u32 = 1 << 31;

type Entry = [[u8; 4]; 3];

/// Where a data block is in its table.
#[derive(Clone)]
pub(crate) struct BlockHandle {
    pub range: Range<u64>,
    pub checksum: u32,
}

#[derive(Default)]
pub(super) struct IndexBuilder {
    entries: Vec<Entry>,
    keys: Vec<u8>,
}

impl IndexBuilder {
    pub fn push(&mut self, last_key: &[u8], block_end: usize, checksum: u32, is_single_put: bool) {
        self.keys.extend_from_slice(last_key);
        let key_end = self.keys.len() as u32 | if is_single_put { SINGLE_PUT_FLAG } else { 0 };
        self.entries.push([key_end, block_end as u32, checksum].map(u32::to_le_bytes));
    }

    pub fn finish(self) -> Vec<u8> {
        let count = (self.entries.len() as u32).to_le_bytes();
        [&count, self.entries.as_flattened().as_flattened(), &self.keys].concat()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Index<'a> {
    entries: &'a [Entry],
    keys: &'a [u8],
}

impl<'a> Index<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let parts = bytes.split_first_chunk().and_then(|(count, rest)| {
            rest.split_at_checked(
                (u32::from_le_bytes(*count) as usize).checked_mul(size_of::<Entry>())?,
            )
        });
        let (entries, keys) =
            parts.ok_or_else(|| Error::damaged("a table's index is truncated"))?;
        Ok(Self { entries: entries.as_chunks().0.as_chunks().0, keys })
    }

    /// Returns the index of the first block whose last key is not less than `key`.
    #[inline]
    pub fn seek(self, key: &[u8]) -> usize {
        let (mut range, prefix) = (0..self.entries.len(), sort_prefix(key));
        let is_less = |other: &[u8]| match sort_prefix(other) {
            other_prefix if other_prefix == prefix => other < key,
            other_prefix => other_prefix < prefix,
        };
        let mean_key_len = self.keys.len() / self.entries.len().max(1);
        while !range.is_empty() {
            // The probes of a step do not depend on each other, so their cache misses overlap.
            let step = range.len() / FANOUT + 1;
            let probes = (range.start + step - 1..range.end).step_by(step);
            // Keys are often of one length, and can then be loaded along with their entries.
            probes.clone().for_each(|index| prefetch_index(self.keys, index * mean_key_len));
            let less_count: usize =
                probes.map(|index| usize::from(self.get_last_key(index).is_none_or(is_less))).sum();
            range.start += less_count * step;
            range.end = range.end.min(range.start + step - 1);
        }
        range.start
    }

    #[inline]
    pub fn get(self, index: usize) -> Option<BlockHandle> {
        let checksum = u32::from_le_bytes(self.entries.get(index)?[2]);
        Some(BlockHandle { range: self.get_range(index, 1), checksum })
    }

    /// Returns the key of a block that is marked as a single put.
    #[inline]
    pub fn get_single_key(self, index: usize) -> Option<&'a [u8]> {
        let is_single = u32::from_le_bytes(self.entries.get(index)?[0]) & SINGLE_PUT_FLAG != 0;
        is_single.then(|| self.get_last_key(index)).flatten()
    }

    #[inline]
    fn get_last_key(self, index: usize) -> Option<&'a [u8]> {
        let range = self.get_range(index, 0);
        self.keys.get(range.start as usize..range.end as usize)
    }

    pub fn blocks(self) -> impl Iterator<Item = BlockHandle> {
        (0..).map_while(move |index| self.get(index))
    }

    /// The range that ends at `field` of an entry, and starts at that of the one before.
    #[inline]
    fn get_range(self, index: usize, field: usize) -> Range<u64> {
        let get_end = |index: usize| {
            u64::from(u32::from_le_bytes(self.entries[index][field]) & !SINGLE_PUT_FLAG)
        };
        index.checked_sub(1).map_or(0, get_end)..get_end(index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seek_agrees_with_a_binary_search() {
        // The long keys differ only beyond their sort prefix.
        for (padding_len, block_count) in
            [0, 20].into_iter().flat_map(|len| (0..150).map(move |count| (len, count)))
        {
            let to_key = |number: u16| [&vec![7; padding_len][..], &number.to_be_bytes()].concat();
            let last_keys = Vec::from_iter((0..block_count).map(|index| to_key(2 * index + 1)));
            let mut builder = IndexBuilder::default();
            last_keys.iter().for_each(|key| builder.push(key, 0, 0, false));
            let bytes = builder.finish();
            let index = Index::parse(&bytes).unwrap();
            for key in (0..=2 * block_count).map(to_key) {
                assert_eq!(index.seek(&key), last_keys.partition_point(|last| *last < key));
            }
        }
    }
}
