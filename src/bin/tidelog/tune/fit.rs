//! Makes the `value` workload as large and as busy as a real job, by looking at its checkpoints.

use std::time::Duration;

use anyhow::{Context, Result};
use tidelog::offline::{JobInfo, inspect};
use tidelog::{Location, block_on};

use crate::bench::scenario::Scenario;

/// What an entry of the workload takes in a log or a snapshot, compressed.
const ENTRY_BYTES: u64 = 53;

pub fn fit(location: &Location, scenario: &mut Scenario) -> Result<()> {
    let found = block_on(inspect(location.clone()))?;
    let newest = found.checkpoints.last();
    let newest = newest.with_context(|| format!("{location} has no checkpoint to fit to"))?;
    let state = if newest.snapshot_bytes > 0 { newest.snapshot_bytes } else { newest.log_bytes };
    scenario.keys = (state / ENTRY_BYTES).max(1);
    match found.job.as_ref().and_then(pace) {
        Some((bytes_per_s, interval)) => {
            scenario.rate = (bytes_per_s as u64 / ENTRY_BYTES).max(1);
            scenario.interval = interval;
        }
        None => {
            tracing::warn!("{location} shows too few checkpoints, so --rate and --interval apply")
        }
    }
    let Scenario { keys, rate, interval, .. } = scenario;
    tracing::info!("fitted: --keys {keys} --rate {rate} --interval {}ms", interval.as_millis());
    Ok(())
}

/// The log that a second brings, and the time between checkpoints. The history is that of one
/// process, and the others are taken to be like it.
fn pace(job: &JobInfo) -> Option<(f64, Duration)> {
    let completed = Vec::from_iter(job.history.iter().filter(|record| record.failure.is_none()));
    let (first, later) = completed.split_first()?;
    let time = later.last()?.time.duration_since(first.time).ok().filter(|time| !time.is_zero())?;
    let bytes: f64 = later.iter().map(|record| record.incremental_bytes as f64).sum();
    let interval = Duration::from_millis((time.as_millis() as u64 / later.len() as u64).max(1));
    Some((bytes * f64::from(job.writers) / time.as_secs_f64(), interval))
}
