//! The tokio example in every mode, on a paused clock.

use std::time::Duration;

use tidelog::runtime::{CoordinatorOptions, GateOptions, Mode};
use tidelog::{Location, Result};

use crate::pipeline::{KEYS, Pipeline, Tally, add};
use crate::{new_location, open};

const NUMBERS: u64 = 3000;
const SEEDS: u64 = 5;

fn pipeline(mode: Mode, rng: &mut fastrand::Rng) -> Pipeline {
    let mut gate = GateOptions::new(mode);
    gate.buffer = rng.u32(1..24);
    let mut coordinator = CoordinatorOptions::every(Duration::from_millis(rng.u64(3..30)));
    coordinator.max_concurrent = rng.u32(1..4);
    // Some aligned checkpoints time out, and are overtaken.
    coordinator.timeout = Duration::from_millis(rng.u64(20..200));
    let delay = Duration::from_millis(1);
    Pipeline { numbers: NUMBERS, parallelism: rng.u32(1..5), delay, gate, coordinator }
}

/// Crashes and rescales until a run gets to the end, and gives both stages' tallies.
async fn crash_until_done(seed: u64, modes: &[Mode]) -> Result<[Vec<Tally>; 2]> {
    let _seeded = tidelog::deterministic(seed);
    let (mut rng, location, mut restores) = (fastrand::Rng::with_seed(seed), new_location(), 0);
    for _ in 0..500 {
        let job = open(&location).await?;
        restores += u32::from(job.restored().is_some());
        let pipeline = pipeline(modes[rng.usize(..modes.len())], &mut rng);
        let life = Duration::from_millis(rng.u64(1..300));
        if let Ok(ended) = tokio::time::timeout(life, pipeline.run(&job, drop)).await {
            ended?;
            assert!(restores >= 2, "seed {seed} restored only {restores} times");
            return Ok([tallies(&location, "fast").await?, tallies(&location, "slow").await?]);
        }
    }
    panic!("seed {seed} does not get to the end");
}

async fn tallies(location: &Location, stage: &str) -> Result<Vec<Tally>> {
    let mut backend = open(location).await?.backend::<u64>(stage).await?;
    let tally = backend.value::<Tally>("tally")?;
    (0..KEYS).map(|key| Ok(tally.get(&mut backend.key(&key))?.unwrap_or_default())).collect()
}

fn expected() -> Vec<Tally> {
    (0..KEYS).map(|key| (key..NUMBERS).step_by(KEYS as usize).fold((0, 0), add)).collect()
}

async fn is_exact_and_in_order(modes: &[Mode]) -> Result<()> {
    for seed in 0..SEEDS {
        assert_eq!(crash_until_done(seed, modes).await?, [expected(), expected()], "seed {seed}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn aligned_is_exact() -> Result<()> {
    is_exact_and_in_order(&[Mode::Aligned]).await
}

#[tokio::test(start_paused = true)]
async fn unaligned_is_exact() -> Result<()> {
    is_exact_and_in_order(&[Mode::Unaligned]).await
}

#[tokio::test(start_paused = true)]
async fn unaligned_after_a_timeout_is_exact() -> Result<()> {
    is_exact_and_in_order(&[Mode::UnalignedAfter(Duration::from_millis(10))]).await
}

#[tokio::test(start_paused = true)]
async fn the_mode_may_change_at_a_restart() -> Result<()> {
    is_exact_and_in_order(&[Mode::Aligned, Mode::Unaligned]).await
}

#[tokio::test(start_paused = true)]
async fn at_least_once_repeats_records_and_counts_none_short() -> Result<()> {
    let mut repeats = 0;
    for seed in 0..SEEDS {
        let [_, slow] = crash_until_done(seed, &[Mode::AtLeastOnce]).await?;
        for ((count, _), (exact, _)) in slow.into_iter().zip(expected()) {
            assert!(count >= exact, "seed {seed}");
            repeats += count - exact;
        }
    }
    assert!(repeats > 0);
    Ok(())
}

/// The clock is paused, so this counts records waited for and not the machine's speed.
#[tokio::test(start_paused = true)]
async fn unaligned_barriers_do_not_wait_for_full_buffers() -> Result<()> {
    let _seeded = tidelog::deterministic(0);
    let mut slowest = [Duration::ZERO; 2];
    for (mode, slowest) in [Mode::Aligned, Mode::Unaligned].into_iter().zip(&mut slowest) {
        let mut gate = GateOptions::new(mode);
        gate.buffer = 100;
        let (delay, coordinator) = (Duration::from_millis(10), CoordinatorOptions::default());
        let pipeline = Pipeline { numbers: NUMBERS, parallelism: 2, delay, gate, coordinator };
        let job = open(&new_location()).await?;
        pipeline.run(&job, |latency| *slowest = latency.max(*slowest)).await?;
    }
    assert!(slowest[0] >= Duration::from_secs(2), "{slowest:?}");
    assert!(slowest[1] <= Duration::from_millis(30), "{slowest:?}");
    Ok(())
}
