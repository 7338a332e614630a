//! Sorts changes that are in log order, and drops those that later ones overwrite.

use std::ops::Range;

use foldhash::{HashMap, HashMapExt};

use super::record::{self, Change};

/// The table starts no larger than this, since there may be far fewer keys than records.
const FIRST_KEYS: usize = 14_000;

/// Keeps the records that decide the final state, in log order.
pub(crate) fn collapse(records: &mut Vec<u8>) {
    let mut len = 0;
    for range in find_live_ranges(records) {
        records.copy_within(range.clone(), len);
        len += range.len();
    }
    records.truncate(len);
}

/// Returns the ranges of `records` that [`collapse`] would keep, with adjacent ones joined.
pub(crate) fn find_live_ranges(records: &[u8]) -> Vec<Range<usize>> {
    let mut ranges = find_live_records(records);
    ranges.dedup_by(|next, joined| {
        let is_adjacent = joined.end == next.start;
        joined.end = if is_adjacent { next.end } else { joined.end };
        is_adjacent
    });
    ranges
}

/// The changes that decide the final state, sorted by key.
pub(crate) fn sort_changes(records: &[u8]) -> Vec<Change<'_>> {
    let sorted = sort_by_key(records, find_live_records(records));
    sorted.map(|start| record::first(&records[start..])).collect()
}

/// Like [`sort_changes`], but as records.
pub(crate) fn sort_records(records: &[u8]) -> Vec<u8> {
    sort_live_records(records, find_live_records(records))
}

/// The second step of [`sort_records`], given the result of [`find_live_records`].
pub(crate) fn sort_live_records(records: &[u8], live: Vec<Range<usize>>) -> Vec<u8> {
    let mut out = Vec::with_capacity(live.iter().map(Range::len).sum());
    for start in sort_by_key(records, live) {
        record::push(&mut out, &[], record::first(&records[start..]));
    }
    out
}

/// Returns the starts of `ranges`, in the order of their records' keys.
fn sort_by_key(records: &[u8], ranges: Vec<Range<usize>>) -> impl Iterator<Item = usize> {
    let get_key = |start: usize| record::first(&records[start..]).key();
    let prefixed = |range: Range<usize>| (sort_prefix(get_key(range.start)), range.start);
    let mut order: Vec<_> = ranges.into_iter().map(prefixed).collect();
    order.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| get_key(a.1).cmp(get_key(b.1))));
    order.into_iter().map(|(_, start)| start)
}

/// Returns the records that decide the final state. Going from the newest to the oldest, a table
/// finds the dead ones for a third of what sorting them would cost.
pub(crate) fn find_live_records(records: &[u8]) -> Vec<Range<usize>> {
    let (mut ranges, mut rest) = (Vec::new(), records);
    while let (start, Some(_)) = (records.len() - rest.len(), record::pop(&mut rest)) {
        ranges.push(start..records.len() - rest.len());
    }
    // Each key that a later record has, and whether the last of those is a clear.
    let mut later = HashMap::with_capacity(ranges.len().min(FIRST_KEYS));
    let mut any_clear = false;
    ranges.reverse();
    ranges.retain(|range| {
        let change = record::first(&records[range.start..]);
        let (key, is_clear) = (change.key(), matches!(change, Change::Clear(_)));
        if any_clear && later.get(record::split_key(key).0) == Some(&true) {
            return false;
        }
        any_clear |= is_clear;
        let known = later.len();
        later.entry(key).or_insert(is_clear);
        later.len() > known
    });
    ranges.reverse();
    ranges
}

/// The start of a key as a number that sorts as the key does, which settles most comparisons.
#[inline]
pub(crate) fn sort_prefix(key: &[u8]) -> u128 {
    if let Some(first) = key.first_chunk() {
        return u128::from_be_bytes(*first);
    }
    if let (Some(first), Some(last)) = (key.first_chunk(), key.last_chunk()) {
        // Two overlapping loads are much faster than a copy of unknown length.
        let last = u128::from(u64::from_be_bytes(*last)) << (8 * (16 - key.len()));
        return u128::from(u64::from_be_bytes(*first)) << 64 | last;
    }
    key.iter().zip((0..16).rev()).map(|(&byte, index)| u128::from(byte) << (8 * index)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use Change::{Clear, Delete, Put};

    #[test]
    fn a_sort_prefix_is_the_key_padded_with_zeros() {
        for len in 0..20 {
            let key: Vec<u8> = (200..200 + len).collect();
            let padded = std::array::from_fn(|at| key.get(at).copied().unwrap_or(0));
            assert_eq!(sort_prefix(&key), u128::from_be_bytes(padded));
        }
    }

    #[test]
    fn a_clear_drops_earlier_puts_and_precedes_later_ones() {
        let (list, first, second) = (b"LIST\x01k\0", b"LIST\x01k\x001", b"LIST\x01k\x002");
        let (a, b) = (b"AVAL\x01a\0", b"AVAL\x01b\0");
        let mut log = Vec::new();
        for change in [
            Put(b, b"1"),
            Put(second, b"old"),
            Put(a, b"1"),
            Clear(list),
            Put(first, b"new"),
            Delete(b),
            Put(a, b"2"),
        ] {
            record::push(&mut log, &[], change);
        }
        assert_eq!(sort_changes(&log), [Put(a, b"2"), Delete(b), Clear(list), Put(first, b"new")]);
        collapse(&mut log);
        let in_log_order = [Clear(list), Put(first, b"new"), Delete(b), Put(a, b"2")];
        assert_eq!(Vec::from_iter(record::iter(&log)), in_log_order);
    }
}
