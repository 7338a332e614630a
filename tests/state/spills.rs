//! Flushes that are put off while the state fits in memory.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, RwLock};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use tidelog::state::{Spec, Ttl};
use tidelog::store::{Change, Memory, OpenStore, StateStore, Visitor};
use tidelog::{Backend, Result, Router, block_on};

use crate::site::{MIB, Site, Store, checkpoint, noise, subtasks};

on_each_store!(churn_is_folded_once_for_a_snapshot, lists_survive_spills_eviction_and_a_restore);

/// With 4 MiB, too few writes of a key are in memory at once for them to collapse there.
const KEYS: u64 = 4000;

/// Replaces a key's list, which logs about 170 bytes.
fn churn(backend: &mut Backend<u64>, n: u64) -> Result<()> {
    backend.list::<Bytes>("list")?.replace(&mut backend.key(&(n % KEYS)), [noise(n, 150)])
}

fn churn_is_folded_once_for_a_snapshot(store: Store) -> Result<()> {
    let site = Site { memory: 4 * MIB, ..Site::new(store) };
    let mut run = site.start()?;
    (0..6 * KEYS).try_for_each(|n| churn(&mut run.backend, n))?;
    let stats = run.job.stats();
    assert!(stats.spills >= 3 && stats.folds == 0, "{stats:?}");
    run.materialize()?;
    assert_eq!(run.job.stats().folds, 1);

    let backend = &mut site.restart(run)?.backend;
    let list = backend.list::<Bytes>("list")?;
    for key in 0..KEYS {
        assert!(list.get(&mut backend.key(&key))? == [noise(5 * KEYS + key, 150)]);
    }
    Ok(())
}

fn lists_survive_spills_eviction_and_a_restore(store: Store) -> Result<()> {
    let site = Site { memory: MIB, ..Site::new(store) };
    let (mut rng, mut plain) = (fastrand::Rng::with_seed(store as u64), BTreeMap::new());
    for (generation, count) in [(0, 2), (1, 3)] {
        let job = block_on(site.builder().open())?;
        let (mut backends, mut router) = (subtasks(&job, count)?, Router::new(8, count)?);
        // The first generation's state fits for a long while, and then outgrows memory.
        let phases: &[_] = if generation == 0 { &[(900, 40_000), (20_000, 10_000)] } else { &[] };
        for &(keys, steps) in phases {
            for _ in 0..steps {
                let (key, element) = (rng.u64(..keys), noise(rng.u64(..), 100));
                let backend = &mut backends[router.subtask(&key)? as usize];
                let (list, known) =
                    (backend.list::<Bytes>("list")?, plain.entry(key).or_insert_with(Vec::new));
                if known.len() == 2 {
                    assert!(list.get(&mut backend.key(&key))? == std::mem::take(known));
                    list.clear(&mut backend.key(&key))?;
                }
                list.push(&mut backend.key(&key), &element)?;
                known.push(element);
            }
            checkpoint(&mut backends, keys)?;
            let stats = job.stats();
            assert!(stats.spills > 0 && (stats.misses > 0) == (keys > 900), "{stats:?}");
        }
        for (key, known) in &plain {
            let backend = &mut backends[router.subtask(key)? as usize];
            assert!(backend.list::<Bytes>("list")?.get(&mut backend.key(key))? == *known);
        }
        block_on(job.materialize())?;
        checkpoint(&mut backends, 100_000 + generation)?;
    }
    Ok(())
}

#[test]
fn a_sweep_finds_what_has_spilled() -> Result<()> {
    let site = Site { memory: 4 * MIB, ..Site::new(Store::Memory) };
    let mut run = site.start::<u64>()?;
    let ttl = Ttl::after_write(Duration::from_millis(100));
    let expiring = run.backend.value::<Bytes>(Spec::new("expiring").ttl(ttl))?;
    // The first pass finds nothing, and the next is not due until the clock moves.
    run.materialize()?;
    while run.backend.maintain()? {}
    let folds = run.job.stats().folds;
    for n in 0..6 * KEYS {
        expiring.set(&mut run.backend.key(&(n % KEYS)), &noise(n, 150))?;
    }
    let stats = run.job.stats();
    assert!(stats.spills > 0 && stats.folds == folds, "{stats:?}");

    site.advance(100);
    while run.backend.maintain()? {}
    run.materialize()?;
    assert!(run.job.stats().snapshot_bytes < 1000, "{:?}", run.job.stats());
    Ok(())
}

#[test]
fn spills_count_as_local_disk_until_they_are_folded() -> Result<()> {
    let site = Site { memory: 4 * MIB, ..Site::new(Store::Memory) };
    let mut run = site.start()?;
    (0..6 * KEYS).try_for_each(|n| churn(&mut run.backend, n))?;
    assert!(run.job.stats().local_disk_bytes > 2 * MIB, "{:?}", run.job.stats());
    run.materialize()?;
    assert!(run.job.stats().local_disk_bytes < 2 * MIB, "{:?}", run.job.stats());
    Ok(())
}

/// A store that takes no batch while the test holds its lock.
struct Gated<S>(S, Arc<RwLock<()>>);

impl OpenStore for Gated<Memory> {
    fn open(&self, directory: &Path, memory: u64) -> Result<Box<dyn StateStore>> {
        Ok(Box::new(Gated(self.0.open(directory, memory)?, self.1.clone())))
    }
}

impl StateStore for Gated<Box<dyn StateStore>> {
    fn get(&self, partition: u32, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.0.get(partition, key)
    }

    fn scan(&self, partition: u32, prefix: &[u8], from: &[u8], visit: &mut Visitor) -> Result<()> {
        self.0.scan(partition, prefix, from, visit)
    }

    fn apply(&self, partition: u32, batch: &[Change]) -> Result<()> {
        drop(self.1.read());
        self.0.apply(partition, batch)
    }
}

#[test]
fn spills_are_bounded_while_the_store_stands_still() -> Result<()> {
    let (site, gate) = (Site { memory: 4 * MIB, ..Site::new(Store::Memory) }, Arc::default());
    let job = block_on(site.builder().store(Gated(Memory, Arc::clone(&gate))).open())?;
    let backend = &mut block_on(job.backend::<u64>("operator"))?;
    let closed = gate.write();
    let (mut writes, mut refusals) = (0, 0);
    // Before the bound, the memtable always catches up again.
    while writes * 170 < 12 * MIB || refusals < 300 {
        if backend.ready().now_or_never().is_some() {
            churn(backend, writes)?;
            (writes, refusals) = (writes + 1, 0);
            assert!(writes * 170 < 24 * MIB, "nothing pushes back");
        } else {
            std::thread::sleep(Duration::from_millis(1));
            refusals += 1;
        }
    }
    assert_eq!(job.stats().folds, 0);
    drop(closed);
    (writes..writes + 4 * KEYS).try_for_each(|n| churn(backend, n))?;
    block_on(job.materialize())
}

#[test]
fn a_restore_of_a_long_log_does_not_wait_for_the_store() -> Result<()> {
    // Each key is written twice. The live half alone exceeds the memory for records and for tables.
    const KEY_COUNT: u64 = 60_000;
    let site = Site { memory: 64 * MIB, key_groups: 128, ..Site::new(Store::Memory) };
    let mut run = site.start::<u64>()?;
    let blob = run.backend.value::<Bytes>("blob")?;
    for n in 0..2 * KEY_COUNT {
        blob.set(&mut run.backend.key(&(n % KEY_COUNT)), &noise(n, 500))?;
    }
    checkpoint([&mut run.backend], 1)?;
    drop(run);

    let gate: Arc<RwLock<()>> = Arc::default();
    let _closed = gate.write();
    let job = block_on(site.builder().store(Gated(Memory, gate.clone())).open())?;
    let mut backend = block_on(job.backend::<u64>("operator"))?;
    let blob = backend.value::<Bytes>("blob")?;
    for key in 0..KEY_COUNT {
        assert_eq!(blob.get(&mut backend.key(&key))?, Some(noise(KEY_COUNT + key, 500)));
    }
    Ok(())
}
