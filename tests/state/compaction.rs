//! What lookups and flushes cost while tombstones and runs pile up.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::RwLock;
use tidelog::store::{Change, Memory, OpenStore, StateStore, Visitor};
use tidelog::{Result, block_on};

use crate::site::{KIB, MIB, Site, Store, noise};

/// Calls a function ahead of each read, with the name of the thread.
struct Observed<S>(S, Arc<dyn Fn(&str) + Send + Sync>);

impl OpenStore for Observed<Memory> {
    fn open(&self, directory: &Path, memory: u64) -> Result<Box<dyn StateStore>> {
        Ok(Box::new(Observed(self.0.open(directory, memory)?, self.1.clone())))
    }
}

impl StateStore for Observed<Box<dyn StateStore>> {
    fn get(&self, partition: u32, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.1(std::thread::current().name().unwrap_or_default());
        self.0.get(partition, key)
    }

    fn scan(&self, partition: u32, prefix: &[u8], from: &[u8], visit: &mut Visitor) -> Result<()> {
        self.1(std::thread::current().name().unwrap_or_default());
        self.0.scan(partition, prefix, from, visit)
    }

    fn apply(&self, partition: u32, batch: &[Change]) -> Result<()> {
        self.0.apply(partition, batch)
    }
}

/// Returns a store, and the count of the reads that the test's own thread makes in it.
fn create_counting_store() -> (Observed<Memory>, Arc<AtomicU64>) {
    let read_count = Arc::new(AtomicU64::new(0));
    let own_count = read_count.clone();
    let count = move |thread: &str| {
        own_count.fetch_add(u64::from(!thread.starts_with("tidelog")), Relaxed);
    };
    (Observed(Memory, Arc::new(count)), read_count)
}

/// Drains a map that only the store has, and returns how many reads that took. As a queue, it
/// takes a new entry for each of the first `entry_count` that leave.
fn count_reads_of_a_drain(entry_count: u32, is_queue: bool) -> Result<u64> {
    let site = Site { memory: MIB, ..Site::new(Store::Memory) };
    let (store, read_count) = create_counting_store();
    let job = block_on(site.builder().store(store).open())?;
    let backend = &mut block_on(job.backend::<u64>("operator"))?;
    let (map, other) = (backend.map::<[u8; 4], Bytes>("map")?, backend.value::<Bytes>("other")?);
    (0..entry_count)
        .try_for_each(|n| map.put(&mut backend.key(&0), &n.to_be_bytes(), &noise(0, 50)))?;
    (0..2000).try_for_each(|key| other.set(&mut backend.key(&key), &noise(key, KIB)))?;

    read_count.store(0, Relaxed);
    let (key, mut taken_count) = (&mut backend.key(&0), 0);
    while let Some((name, value)) = { map.iter(key).next().transpose()? } {
        assert_eq!(name, u32::to_be_bytes(taken_count));
        map.remove(key, &name)?;
        if is_queue && taken_count < entry_count {
            map.put(key, &(entry_count + taken_count).to_be_bytes(), &value)?;
        }
        taken_count += 1;
    }
    assert_eq!(taken_count, entry_count * (1 + u32::from(is_queue)));
    Ok(read_count.load(Relaxed))
}

#[test]
fn draining_a_large_map_reads_each_block_a_few_times() -> Result<()> {
    for is_queue in [false, true] {
        let read_count = count_reads_of_a_drain(20_000, is_queue)?;
        assert!((100..20_000).contains(&read_count), "{read_count} reads");
    }
    Ok(())
}

#[test]
fn flushes_go_on_while_a_major_compaction_stands_still() -> Result<()> {
    let (site, gate) =
        (Site { memory: MIB, ..Site::new(Store::Memory) }, Arc::new(RwLock::new(())));
    let (own_gate, blocked_count) = (gate.clone(), Arc::new(AtomicU64::new(0)));
    let own_count = blocked_count.clone();
    let block = move |thread: &str| {
        if thread == "tidelog-major" {
            own_count.fetch_add(1, Relaxed);
            drop(own_gate.read());
        }
    };
    let job = block_on(site.builder().store(Observed(Memory, Arc::new(block))).open())?;
    let backend = &mut block_on(job.backend::<u64>("operator"))?;
    let (value, closed) = (backend.value::<Bytes>("value")?, gate.write());
    (0..20_000).try_for_each(|n| value.set(&mut backend.key(&(n % 2000)), &noise(n, KIB)))?;
    assert!(blocked_count.load(Relaxed) == 1 && job.stats().folds > 60, "{:?}", job.stats());
    drop(closed);
    (18_000..20_000).try_for_each(|n| {
        value.get(&mut backend.key(&(n % 2000))).map(|found| assert!(found == Some(noise(n, KIB))))
    })
}

#[test]
fn a_cleared_list_is_not_read_again() -> Result<()> {
    let site = Site { memory: MIB, ..Site::new(Store::Memory) };
    let (store, read_count) = create_counting_store();
    let mut run = site.start::<u64>()?;
    let list = run.backend.list::<Bytes>("list")?;
    (0..4000).try_for_each(|n| list.push(&mut run.backend.key(&(n % 2)), &noise(n, KIB)))?;
    run.materialize()?;
    list.clear(&mut run.backend.key(&0))?;
    run.close()?;

    let job = block_on(site.builder().store(store).open())?;
    let backend = &mut block_on(job.backend::<u64>("operator"))?;
    let list = backend.list::<Bytes>("list")?;
    assert!(list.get(&mut backend.key(&0))?.is_empty());
    // Up to 48 runs have their filters read, and the dead entries fill over 600 blocks.
    assert!(read_count.load(Relaxed) < 200, "{read_count:?} reads");
    Ok(())
}

#[test]
fn a_lookup_of_a_list_does_not_read_the_large_value_after_it() -> Result<()> {
    let site = Site { memory: MIB, key_groups: 1, ..Site::new(Store::Memory) };
    let (store, read_count) = create_counting_store();
    let job = block_on(site.builder().store(store).open())?;
    let backend = &mut block_on(job.backend::<u8>("operator"))?;
    let list = backend.list::<Bytes>("list")?;
    for key in (0..200).step_by(2) {
        list.push(&mut backend.key(&key), &noise(key.into(), 20 * KIB))?;
    }
    backend.checkpoint(1).wait()?;
    block_on(job.materialize())?;

    let mut count_reads_of_absent_lists = |first_key: u8| -> Result<u64> {
        read_count.store(0, Relaxed);
        for key in (first_key..200).step_by(4) {
            assert!(list.get(&mut backend.key(&key))?.is_empty());
        }
        Ok(read_count.load(Relaxed))
    };
    // The first lookups load the indexes.
    count_reads_of_absent_lists(1)?;
    // Reading each next value would take 50.
    assert!(count_reads_of_absent_lists(3)? < 25);
    Ok(())
}
