//! Random operations on every kind of state, with checkpoints, materializations, eviction, crashes
//! and rescaling, compared with plain maps.
//!
//! The seed fixes the operations; the background threads interleave as they will. For a longer
//! search, set `TIDELOG_TEST_SEEDS` to the number of seeds.

mod keyed;
mod plain;
mod run;
mod worker;

use bytes::Bytes;
use fastrand::Rng;
use tidelog::Result;

use crate::site::{KIB, MIB, Site, Store};
use plain::Plain;
use run::Run;

on_each_store!(in_64_kib, in_1_mib, with_room_to_spare);

const RUNS: usize = 4;
const STEPS: usize = 2000;

fn in_64_kib(store: Store) -> Result<()> {
    search(store, 64 * KIB, |misses| misses > 100)
}

fn in_1_mib(store: Store) -> Result<()> {
    search(store, MIB, |misses| misses > 100)
}

fn with_room_to_spare(store: Store) -> Result<()> {
    search(store, 512 * MIB, |misses| misses == 0)
}

fn search(store: Store, memory: u64, expect_misses: fn(u64) -> bool) -> Result<()> {
    let seeds = std::env::var("TIDELOG_TEST_SEEDS").map_or(1, |n| n.parse().expect("a number"));
    for round in 0..seeds {
        let seed = memory + round * 3 + store as u64;
        println!("seed {seed}");
        let (misses, folds) = runs(Site { memory, ..Site::new(store) }, Rng::with_seed(seed))?;
        assert!(expect_misses(misses) && folds > 0, "{misses} misses and {folds} folds");
    }
    Ok(())
}

/// Each run ends in a crash, and the next must find what the restored checkpoint had.
fn runs(mut site: Site, mut rng: Rng) -> Result<(u64, u64)> {
    let noise: Bytes = std::iter::repeat_with(|| rng.u8(..16)).take(100_000).collect();
    let (mut restorable, store) = (vec![(0, Plain::default())], site.store);
    let (mut misses, mut folds) = (0, 0);
    for number in 0..RUNS {
        site.store = if number == RUNS / 2 { store.another() } else { store };
        let mut run = Run::restore(&site, restorable, rng.fork(), noise.clone())?;
        run.compare_all()?;
        (0..STEPS).try_for_each(|_| run.step())?;
        run.outgrow_memory()?;
        (0..STEPS / 4).try_for_each(|_| run.step())?;
        run.compare_all()?;
        let stats = run.job.stats();
        (misses, folds) = (misses + stats.misses, folds + stats.folds);
        restorable = run.crash();
    }
    Run::restore(&site, restorable, rng, noise)?.compare_all()?;
    Ok((misses, folds))
}
