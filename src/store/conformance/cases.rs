//! The cases that need one thread.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::model::{Checked, Entry};
use crate::Result;
use crate::store::Change::{Clear, Delete, Put};

/// The bytes at which the arithmetic of prefixes goes wrong.
const EDGES: [u8; 4] = [0x00, 0x01, 0xfe, 0xff];

fn random_bytes(rng: &mut Rng, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    rng.fill(&mut bytes);
    bytes
}

/// Entries whose keys are `prefix` and a number.
pub fn numbered(prefix: &[u8], numbers: impl Iterator<Item = u16>) -> Vec<Entry> {
    let entry = |number: [u8; 2]| ([prefix, &number].concat(), number.repeat(50));
    numbers.map(u16::to_be_bytes).map(entry).collect()
}

/// Every short key as a key, a prefix, a start and a clear. The values are empty.
pub fn prefixes(store: &mut Checked) -> Result<()> {
    let longer = |key: Vec<u8>| EDGES.map(|byte| [&key[..], &[byte]].concat());
    let mut keys = BTreeSet::from([vec![]]);
    for _ in 0..2 {
        keys.extend(keys.clone().into_iter().flat_map(longer));
    }
    let all: BTreeSet<_> = keys.iter().cloned().flat_map(longer).collect();
    let puts: Vec<_> = all.iter().map(|key| Put(key, &[])).collect();
    for prefix in &keys {
        store.apply(0, &puts)?;
        keys.iter().try_for_each(|from| store.scan(0, prefix, from, usize::MAX))?;
        store.apply(0, &[Clear(prefix)])?;
        store.scan_all(0)?;
        all.iter().try_for_each(|key| store.get(0, key))?;
    }
    Ok(())
}

pub fn partitions(store: &mut Checked) -> Result<()> {
    let partitions = [0, 1, 255, 256, 1 << 24, u32::MAX - 1, u32::MAX];
    let compare = |store: &Checked| {
        partitions.iter().try_for_each(|&partition| {
            store.scan_all(partition)?;
            store.scan(partition, &[0xff], &[], usize::MAX)?;
            store.get(partition, &[0])
        })
    };
    for partition in partitions {
        let name = partition.to_be_bytes();
        store.apply(partition, &[Put(&[0], &name), Put(&[1], &name), Put(&[0xff; 5], &name)])?;
        compare(store)?;
    }
    for batch in [&[][..], &[Delete(&[0]), Clear(&[0xff])], &[Clear(&[])]] {
        for partition in partitions {
            store.apply(partition, batch)?;
            compare(store)?;
        }
    }
    Ok(())
}

/// Loads in several calls, between other partitions' loads, and over keys that were removed.
pub fn loads(store: &mut Checked) -> Result<()> {
    for numbers in [0..0, 0..1, 1..3000, 3000..3000, 3000..3500] {
        store.load(1, &numbered(b"a", numbers.clone()))?;
        store.load(0, &numbered(b"b", numbers))?;
    }
    store.apply(1, &[Clear(b"a\x0d")])?;
    store.load(1, &numbered(b"a", (0x0d00..4000).step_by(2)))?;
    store.apply(1, &[])?;
    store.scan_all(0)?;
    store.scan_all(1)
}

/// Clears of thousands of entries, with puts and deletes under them and beside them.
pub fn wide_clears(store: &mut Checked) -> Result<()> {
    for prefix in [b"a", b"b", b"c", b"d"] {
        store.load(0, &numbered(prefix, (0..6000).step_by(2)))?;
    }
    for (prefix, step) in [(b"b", 999), (b"d", 1), (b"b", 7), (b"a", 6000)] {
        let entries = numbered(prefix, (0..6000).step_by(step));
        let mut batch = vec![Clear(prefix), Delete(&entries[0].0)];
        batch.extend(entries[1..].iter().map(|(key, value)| Put(key, &value[1..])));
        store.apply(0, &batch)?;
        store.scan_all(0)?;
        store.scan(0, prefix, &[], 3)?;
    }
    store.apply(0, &[Clear(&[])])?;
    store.scan_all(0)
}

/// Batches of all sizes, so that a store's levels or blocks come and go.
pub fn random_changes(store: &mut Checked) -> Result<()> {
    let rng = &mut Rng::with_seed(1);
    let key = |rng: &mut Rng, length| -> Vec<u8> {
        (0..length).map(|_| EDGES[rng.usize(..EDGES.len())]).collect()
    };
    let values = random_bytes(rng, 20_000);
    for round in 0..300 {
        let partition = rng.u32(..2);
        let count = if round % 50 < 2 { 4000 } else { 1 << rng.u32(..8) };
        let lengths: Vec<_> = (0..count).map(|_| rng.usize(2..12).min(6)).collect();
        let keys: BTreeSet<_> = lengths.into_iter().map(|length| key(rng, length)).collect();
        let mut cleared = None;
        let mut batch = Vec::new();
        for key in &keys {
            let nested = cleared.is_some_and(|prefix| key.starts_with(prefix));
            batch.push(match rng.u8(..100) {
                0..6 if !nested => Clear(cleared.insert(&key[..])),
                0..25 => Delete(key),
                25 => Put(key, &values[rng.usize(..values.len())..]),
                _ => Put(key, &values[rng.usize(..1000)..][..rng.usize(..300)]),
            });
        }
        store.apply(partition, &batch)?;

        keys.iter().take(20).try_for_each(|key| store.get(partition, key))?;
        for length in 1..=6 {
            store.get(partition, &key(rng, length))?;
        }
        let (length, limit) = (rng.usize(..5), rng.usize(1..50));
        let from = key(rng, 6);
        store.scan(partition, &from[..length], &from[..rng.usize(..=6)], limit)?;
        if round % 5 == 0 {
            store.scan_all(partition)?;
        }
    }
    Ok(())
}

/// Keys of 65,000 bytes that differ only at their ends.
pub fn long_keys(store: &mut Checked) -> Result<()> {
    let prefix = vec![0xff; 64_998];
    let entries = numbered(&prefix, (0..800).step_by(20));
    store.load(0, &entries)?;
    store.apply(0, &[Put(&entries[1].0, b"new"), Delete(&entries[2].0), Clear(&entries[3].0)])?;
    entries.iter().try_for_each(|(key, _)| store.get(0, key))?;
    store.scan(0, &prefix, &entries[20].0, usize::MAX)?;
    store.apply(0, &[Clear(&entries[0].0[..64_999])])?;
    store.scan_all(0)
}

pub fn large_value(store: &mut Checked) -> Result<()> {
    // A prime period, so that parts that are swapped or repeated show.
    let value = random_bytes(&mut Rng::with_seed(2), 65_537).repeat(1024);
    store.apply(0, &[Put(b"a", b"before"), Put(b"b", &value), Put(b"c", b"after")])?;
    [b"a", b"b", b"c"].iter().try_for_each(|key| store.get(0, *key))?;
    store.scan_all(0)?;
    store.apply(0, &[Put(b"b", b"small")])?;
    store.scan_all(0)
}
