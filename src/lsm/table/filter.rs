//! A split-block Bloom filter over a table's collections. A lookup reads one block of 32 bytes.

use prefetch_index::prefetch_index;
use xxhash_rust::xxh3::xxh3_64_with_seed;

const WORD_LEN: usize = size_of::<u32>();
const BLOCK_LEN: usize = 8 * WORD_LEN;
/// At this density about one absent key in eighty is accepted.
const BITS_PER_KEY: usize = 10;

/// What a filter is asked about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FilterKey(u64);

impl FilterKey {
    /// For the question whether a table has any record in `collection`.
    #[inline]
    pub fn of_collection(collection: &[u8]) -> Self {
        Self(xxh3_64_with_seed(collection, 0))
    }

    /// For the question whether a table clears `collection`.
    #[inline]
    pub fn of_clear(collection: &[u8]) -> Self {
        Self(xxh3_64_with_seed(collection, 1))
    }

    #[inline]
    fn get_block_index(self, block_count: usize) -> usize {
        (((self.0 >> 32) * block_count as u64) >> 32) as usize
    }

    /// Returns the byte offset and the mask of one bit in each word of a block.
    #[inline]
    fn get_bits(self) -> impl Iterator<Item = (usize, u8)> {
        let mixed = self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24;
        (0..BLOCK_LEN / WORD_LEN).map(move |word| {
            let bit = (mixed >> (5 * word)) as usize % 32;
            (word * WORD_LEN + bit / 8, 1 << (bit % 8))
        })
    }
}

pub(super) fn build_filter(keys: &[FilterKey]) -> Vec<u8> {
    let mut blocks = vec![[0; BLOCK_LEN]; (keys.len() * BITS_PER_KEY).div_ceil(8 * BLOCK_LEN)];
    for key in keys {
        let index = key.get_block_index(blocks.len());
        key.get_bits().for_each(|(offset, mask)| blocks[index][offset] |= mask);
    }
    blocks.into_flattened()
}

/// Starts to load what [`may_contain`] will read into the processor's cache.
#[inline]
pub(crate) fn prefetch_filter(filter: &[u8], key: FilterKey) {
    prefetch_index(filter, key.get_block_index(filter.len() / BLOCK_LEN) * BLOCK_LEN);
}

/// Whether `key` may be among those that `filter` was built from. An empty filter accepts all.
#[inline]
pub(crate) fn may_contain(filter: &[u8], key: FilterKey) -> bool {
    let blocks = filter.as_chunks::<BLOCK_LEN>().0;
    let block = blocks.get(key.get_block_index(blocks.len()));
    block.is_none_or(|block| key.get_bits().all(|(offset, mask)| block[offset] & mask != 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_accepts_its_keys_and_few_others() {
        let to_key = |number: u32| FilterKey::of_collection(&number.to_le_bytes());
        let filter = build_filter(&Vec::from_iter((0..50_000).map(to_key)));
        assert!((0..50_000).all(|number| may_contain(&filter, to_key(number))));
        let accepted = (50_000..150_000).filter(|&number| may_contain(&filter, to_key(number)));
        assert!((1..1500).contains(&accepted.count()));
    }
}
