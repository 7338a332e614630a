//! What state takes of memory, the store, the disk and the DFS.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use tidelog::state::{KeyedState, Spec, Ttl};
use tidelog::store::{Change, OpenStore, StateStore, Visitor};
use tidelog::{Backend, Result, block_on};

use crate::site::{KIB, MIB, Site, Store, noise};

on_each_store!(
    one_list_or_map_may_be_larger_than_the_budget,
    no_read_touches_the_store_when_all_state_fits,
    cleared_state_leaves_nothing_behind,
    space_levels_off_on_a_fixed_set_of_keys,
    what_was_removed_stays_so_once_the_state_outgrows_memory,
    a_prefetch_brings_in_what_only_the_store_has,
);

fn one_list_or_map_may_be_larger_than_the_budget(store: Store) -> Result<()> {
    const COUNT: u64 = 2000;
    let site = Site { memory: 256 * KIB, ..Site::new(store) };
    let write = |b: &mut Backend<str>| {
        let (list, map) = (b.list("list")?, b.map("map")?);
        (0..COUNT).try_for_each(|n| {
            list.push(&mut b.key("a"), &noise(n, KIB / 2))?;
            map.put(&mut b.key("a"), &n, &noise(n, KIB / 2))
        })?;
        map.retain(&mut b.key("a"), |n, _| n % 3 > 0)
    };
    site.throughout(write, |b| {
        let (list, map) = (b.list::<Bytes>("list")?, b.map::<u64, Bytes>("map")?);
        let key = &mut b.key("a");
        assert!(list.iter(key).map(Result::unwrap).eq((0..COUNT).map(|n| noise(n, KIB / 2))));
        assert_eq!(map.iter(key).count(), 1333);
        for n in (0..COUNT).step_by(7) {
            assert!(map.get(key, &n)? == (n % 3 > 0).then(|| noise(n, KIB / 2)));
        }
        Ok(())
    })
}

/// A working set that has everything forgets a removal before the store has heard of it.
fn what_was_removed_stays_so_once_the_state_outgrows_memory(store: Store) -> Result<()> {
    let site = Site { memory: MIB, ..Site::new(store) };
    let job = block_on(site.builder().open())?;
    let mut backend = block_on(job.backend::<u64>("operator"))?;
    let value = backend.value::<Bytes>("value")?;
    let set =
        |backend: &mut Backend<u64>, key, len| value.set(&mut backend.key(&key), &noise(key, len));
    (0..200).try_for_each(|key| set(&mut backend, key, KIB))?;
    value.keys(&mut backend)?;
    (200..300).try_for_each(|key| set(&mut backend, key, KIB))?;
    value.keys(&mut backend)?;
    (0..100).try_for_each(|key| value.clear(&mut backend.key(&key)))?;
    for key in 300..2000 {
        set(&mut backend, key, KIB)?;
        assert_eq!(value.get(&mut backend.key(&(key % 100)))?, None, "after {key} keys");
    }
    Ok(())
}

fn a_prefetch_brings_in_what_only_the_store_has(store: Store) -> Result<()> {
    const KEYS: u64 = 10_000;
    let site = Site { memory: MIB, ..Site::new(store) };
    let (reads, worker) = (Arc::<AtomicU64>::default(), std::thread::current().id());
    let job =
        block_on(site.builder().store(Counted { store, reads: reads.clone(), worker }).open())?;
    let mut backend = block_on(job.backend::<u64>("operator"))?;
    let (value, list) = (backend.value("value")?, backend.list::<u64>("list")?);
    for key in 0..KEYS {
        value.set(&mut backend.key(&key), &noise(key, 100))?;
        list.extend(&mut backend.key(&key), 0..key % 40)?;
    }
    // With absent keys, repeated ones, and lists that are too long to be packed.
    for start in (0..KEYS).step_by(640) {
        let batch = Vec::from_iter((start..start + 60).chain([start, 2 * KEYS + start, start]));
        value.prefetch(&mut backend, &batch);
        let before = reads.load(Relaxed);
        for &key in &batch {
            assert!(value.get(&mut backend.key(&key))? == (key < KEYS).then(|| noise(key, 100)));
        }
        // The read of a helper thread that is preempted is left to its access.
        assert!(reads.load(Relaxed) - before < 30);
        list.prefetch(&mut backend, &batch);
        for key in batch {
            let keyed = &mut backend.key(&key);
            assert_eq!(list.get(keyed)?, Vec::from_iter((0..key % 40).filter(|_| key < KEYS)));
        }
    }
    Ok(())
}

/// Counts the reads that the test's own thread makes of a store.
struct Counted<S> {
    store: S,
    reads: Arc<AtomicU64>,
    worker: std::thread::ThreadId,
}

impl OpenStore for Counted<Store> {
    fn open(&self, directory: &Path, memory: u64) -> Result<Box<dyn StateStore>> {
        let (store, reads) = (self.store.open(directory, memory)?, self.reads.clone());
        Ok(Box::new(Counted { store, reads, worker: self.worker }))
    }
}

impl Counted<Box<dyn StateStore>> {
    fn read(&self) -> &dyn StateStore {
        self.reads.fetch_add((std::thread::current().id() == self.worker).into(), Relaxed);
        &*self.store
    }
}

impl StateStore for Counted<Box<dyn StateStore>> {
    fn get(&self, partition: u32, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.read().get(partition, key)
    }

    fn scan(&self, partition: u32, prefix: &[u8], from: &[u8], visit: &mut Visitor) -> Result<()> {
        self.read().scan(partition, prefix, from, visit)
    }

    fn apply(&self, partition: u32, batch: &[Change]) -> Result<()> {
        self.store.apply(partition, batch)
    }
}

fn no_read_touches_the_store_when_all_state_fits(store: Store) -> Result<()> {
    let site = Site::new(store);
    for (round, memory) in [(0, 64 * MIB), (1, 64 * MIB), (2, 64 * KIB)] {
        let (reads, worker) = (Arc::<AtomicU64>::default(), std::thread::current().id());
        let counted = Counted { store, reads: reads.clone(), worker };
        let job = block_on(site.builder().store(counted).memory(memory).open())?;
        let b = &mut block_on(job.backend::<u64>("operator"))?;
        let (value, list, map) = (b.value("value")?, b.list("list")?, b.map("map")?);
        let timers = b.states().event_timers("timers")?;
        for n in 0..1000 {
            value.update(&mut b.key(&n), |old| old.unwrap_or(0u64) + 1)?;
            list.push(&mut b.key(&(n % 3)), &n)?;
            map.put(&mut b.key(&0), &n, &n)?;
            timers.set(&mut b.key(&n), n)?;
        }
        b.checkpoint(2 * round + 1).wait()?;
        block_on(job.materialize())?;
        for n in 0..2000 {
            assert_eq!(value.get(&mut b.key(&n))?, (n < 1000).then_some(round + 1));
            assert_eq!(list.get(&mut b.key(&n))?.is_empty(), n >= 3);
            assert_eq!(map.contains(&mut b.key(&0), &n)?, n < 1000);
            assert_eq!(timers.fire(b, n)?.is_some(), n < 1000);
        }
        b.checkpoint(2 * round + 2).wait()?;
        assert_eq!(reads.load(Relaxed) == 0, memory == 64 * MIB);
    }
    Ok(())
}

#[test]
fn values_of_a_fixed_size_are_read_and_written_without_allocating() -> Result<()> {
    let site = Site { memory: 512 * MIB, ..Site::new(Store::Memory) };
    let b = &mut site.start::<str>()?.backend;
    let value = b.namespaced().value::<(u8, f64)>("value")?;
    let (sum, map) = (b.states().reducing("sum", |a: f64, b| a + b)?, b.map("map")?);
    let kept = b.value(Spec::new("kept").ttl(Ttl::after_access(Duration::from_secs(3600))))?;
    let keys: Vec<_> = (0..100).map(|n| format!("key {n}")).collect();
    map.put(&mut b.key("map"), &1u8, &1.0)?;
    keys.iter().try_for_each(|key| kept.set(&mut b.key(key), &1.0))?;
    let mut round = || -> Result<()> {
        site.advance(1);
        for key in &keys {
            let window = &mut b.key(key).within(&7u64);
            value.set(window, &(1, 2.0))?;
            value.update(window, |old| old.map_or((0, 0.0), |(a, b)| (a + 1, b)))?;
            assert_eq!(value.get(window)?, Some((2, 2.0)));
            sum.add(&mut b.key(key), 1.0)?;
            assert_eq!(kept.get(&mut b.key(key))?, Some(1.0));
            assert_eq!(map.get(&mut b.key("map"), &1)?, Some(1.0));
        }
        Ok(())
    };
    assert!(allocation_counter::measure(|| round().unwrap()).count_total > 0);
    let steady = allocation_counter::measure(|| (0..100).for_each(|_| round().unwrap()));
    assert_eq!(steady.count_total, 0);
    Ok(())
}

fn cleared_state_leaves_nothing_behind(store: Store) -> Result<()> {
    let site = Site::new(store);
    let mut run = site.start::<u64>()?;
    let b = &mut run.backend;
    let (value, list, map) = (b.value("value")?, b.list("list")?, b.map("map")?);
    let timers = b.states().event_timers("timers")?;
    for n in 0..1000 {
        value.set(&mut b.key(&n), &noise(n, 100))?;
        list.push(&mut b.key(&(n % 2)), &noise(n + 1000, 100))?;
        map.put(&mut b.key(&(n % 100)), &n, &noise(n + 2000, 100))?;
        timers.set(&mut b.key(&n), n)?;
    }
    run.materialize()?;
    assert!(site.usage().1 > 300_000);
    for n in 0..1000 {
        let key = &mut run.backend.key(&n);
        value.clear(key).and(list.clear(key)).and(map.clear(key)).and(timers.delete(key, n))?;
    }
    run.materialize()?;
    run.close()?;
    assert!(site.usage().1 < 4 * KIB, "{:?}", site.usage());
    Ok(())
}

/// Files may come and go meanwhile.
fn bytes_under(path: &Path) -> u64 {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| bytes_under(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}

fn space_levels_off_on_a_fixed_set_of_keys(store: Store) -> Result<()> {
    const ROUNDS: u64 = 120;
    let (site, directory) = (Site::new(store), tempfile::tempdir().expect("a directory"));
    let job = block_on(site.builder().local_folder(directory.path()).open())?;
    let b = &mut block_on(job.backend::<u64>("operator"))?;
    let (value, mut sizes) = (b.value("value")?, Vec::new());
    for round in 0..ROUNDS {
        for key in (0..1024).filter(|key| round == 0 || (key + round) % 2 == 0) {
            value.set(&mut b.key(&key), &noise(round << 10 | key, 2 * KIB))?;
        }
        b.checkpoint(round + 1).wait()?;
        block_on(job.materialize())?;
        let (objects, bytes) = site.usage();
        sizes.push([objects as u64, bytes, bytes_under(directory.path())]);
    }
    // The collector runs in the background, so each part of the run is judged by its lowest point.
    let lowest = |part: &[[u64; 3]], of: usize| part.iter().map(|sizes| sizes[of]).min().unwrap();
    println!("{:?}", sizes.iter().step_by(6).collect::<Vec<_>>());
    let (early, late) = (&sizes[20..50], &sizes[ROUNDS as usize - 30..]);
    for (index, what) in ["objects", "bytes on the DFS", "local bytes"].into_iter().enumerate() {
        let (early, late) = (lowest(early, index), lowest(late, index));
        assert!(late <= early * 3 / 2, "{what} grew from {early} to {late}");
    }
    Ok(())
}
