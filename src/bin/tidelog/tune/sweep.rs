//! The measurements: one job goes through the intervals, and is crashed and restored after each.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use tidelog::{Job, Options, block_on};

use crate::bench::driver::{Driver, Timed, progress};
use crate::bench::report::percentile;
use crate::bench::scenario::Scenario;
use crate::bench::storage::Storage;
use crate::signals::Stop;

/// In milliseconds.
const INTERVALS: [u64; 14] = [
    100, 200, 500, 1_000, 2_000, 5_000, 10_000, 20_000, 30_000, 60_000, 120_000, 180_000, 300_000,
    600_000,
];
const MOST_TRIALS: usize = 4;
const NEVER: Duration = Duration::from_secs(366 * 24 * 3600);

pub struct Sweep {
    /// The stored size of the state, with nothing dead in it.
    pub state_bytes: f64,
    /// Shortest interval first. There is at least one.
    pub trials: Vec<Trial>,
    /// Longer intervals, each with the library's estimate of its worst restore.
    pub beyond: Vec<(Duration, Duration)>,
}

pub struct Trial {
    pub interval: Duration,
    pub commit_p50: Duration,
    pub commit_p99: Duration,
    /// With the longest log that this interval leaves.
    pub restore: Duration,
    /// With that log, and the longest chain of deltas.
    pub predicted: Duration,
    /// The stored size of what one interval changes.
    pub delta_bytes: f64,
    pub pace: Pace,
}

/// What a second brings, whatever the interval.
#[derive(Clone, Copy)]
pub struct Pace {
    pub events: f64,
    pub log_bytes: f64,
    pub log_objects: f64,
    pub hedges: f64,
    pub gets: f64,
}

pub fn run(scenario: &Scenario, storage: &Arc<Storage>, budget: Duration) -> Result<Sweep> {
    let all = INTERVALS.map(Duration::from_millis);
    let (measured, longer) = plan(&all, scenario.interval, budget);
    ensure!(
        !measured.is_empty(),
        "no interval fits the sweep: make --duration longer or --interval shorter"
    );
    let mut options = Options::default();
    options.materialize_interval = Some(NEVER);
    let (mut job, workload) = scenario.open(storage, options.clone())?;
    let restore_of_nothing = job.estimate_restore(Duration::ZERO);
    let stop = Stop::on_signal()?;
    let drive = |workload| Driver::new(workload, scenario.interval, scenario.rate, stop.clone());
    let mut driver = drive(workload);
    driver.load()?;
    driver.run("warming up", scenario.warmup)?;
    driver.checkpoint()?;
    block_on(job.materialize())?;
    let state_bytes = job.stats().snapshot_bytes as f64;

    let bar = progress("sweeping", 2 * measured.iter().sum::<Duration>().as_millis() as u64)?;
    let (mut trials, mut beyond) = (Vec::new(), Vec::new());
    for &interval in measured {
        bar.set_message(format!("every {}", humantime::format_duration(interval)));
        let (before, traffic, started) = (job.stats(), storage.traffic(), Instant::now());
        let Cycles { mut commits, events, overrun } = cycles(&job, &mut driver, interval, &bar)?;
        let (seconds, fed) = (started.elapsed().as_secs_f64(), driver.checkpoint()?);
        let after = job.stats();
        let pace = Pace {
            events: events as f64 / seconds,
            log_bytes: (after.log_bytes_uploaded - before.log_bytes_uploaded) as f64 / seconds,
            log_objects: (after.log_uploads - before.log_uploads) as f64 / seconds,
            hedges: (after.hedges - before.hedges) as f64 / seconds,
            gets: (storage.traffic() - traffic).gets as f64 / seconds,
        };
        // Past its bounds on the log, a job materializes whatever its interval.
        let bounded = (options.max_log_bytes.0 as f64 / pace.log_bytes)
            .min(options.max_log_objects as f64 / pace.log_objects);
        if interval.as_secs_f64() > bounded && !trials.is_empty() {
            break;
        }
        // In the long run a snapshot's deltas grow until they are as large as the state.
        let growth = (2.0 * state_bytes / after.snapshot_bytes.max(1) as f64 - 1.0).max(0.0);
        let for_snapshot = job.estimate_restore(Duration::ZERO).saturating_sub(restore_of_nothing);
        let for_deltas = for_snapshot.mul_f64(growth);
        let worst = |longer: Duration| job.estimate_restore(longer + overrun) + for_deltas;
        let possible = longer.iter().filter(|longer| longer.as_secs_f64() <= bounded);
        beyond = possible.map(|&longer| (longer, worst(longer))).collect();

        drop(driver);
        let (restored, mut workload, restore) = scenario.restart(storage, job)?;
        (job, workload.events, workload.digest) = (restored, fed.events, fed.digest);
        driver = drive(workload).after(&job);
        // It waits for the first snapshot, which is the restored log as one delta.
        driver.checkpoint()?;
        let uploaded = job.stats().snapshot_bytes_uploaded.min(after.replay_bytes) as f64;
        commits.sort();
        trials.push(Trial {
            interval,
            commit_p50: percentile(&commits, 50),
            commit_p99: percentile(&commits, 99),
            restore,
            predicted: after.estimated_restore + for_deltas,
            delta_bytes: uploaded * interval.div_duration_f64(interval + overrun),
            pace,
        });
    }
    Ok(Sweep { state_bytes, trials, beyond })
}

/// Splits intervals into the longest few that the budget allows two cycles of, and longer ones.
fn plan(all: &[Duration], checkpoint: Duration, budget: Duration) -> (&[Duration], &[Duration]) {
    let all = &all[all.partition_point(|&interval| interval < checkpoint)..];
    let ending_at = |end: usize| &all[end.saturating_sub(MOST_TRIALS)..end];
    let fits = |&end: &usize| 2 * ending_at(end).iter().sum::<Duration>() <= budget;
    let end = (1..=all.len()).take_while(fits).last().unwrap_or(0);
    (ending_at(end), &all[end..])
}

struct Cycles {
    /// At least one.
    commits: Vec<Duration>,
    events: u64,
    /// How long the materialization took.
    overrun: Duration,
}

impl Cycles {
    fn add(&mut self, timed: Timed) {
        self.commits.extend(timed.commits);
        self.events += timed.events;
    }
}

/// Runs for one interval, materializes, and goes on until a second materialization would be about
/// to complete, which is when the log is longest.
fn cycles(job: &Job, driver: &mut Driver, interval: Duration, bar: &ProgressBar) -> Result<Cycles> {
    let mut cycles = Cycles { commits: Vec::new(), events: 0, overrun: Duration::ZERO };
    cycles.add(driver.run_until(|elapsed| elapsed >= interval, bar)?);
    let (job, started) = (job.clone(), Instant::now());
    let materializing = std::thread::spawn(move || block_on(job.materialize()));
    cycles.add(driver.run_until(|_| materializing.is_finished(), &ProgressBar::hidden())?);
    let overrun = started.elapsed();
    materializing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    cycles.add(driver.run_until(|elapsed| elapsed >= interval, bar)?);
    while cycles.commits.is_empty() {
        cycles.add(driver.run_until(|elapsed| elapsed >= interval, &ProgressBar::hidden())?);
    }
    Ok(Cycles { overrun, ..cycles })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_picks_the_longest_intervals_that_fit() {
        let all = INTERVALS.map(Duration::from_millis);
        let measured = |checkpoint, budget| {
            let plan = plan(&all, Duration::from_millis(checkpoint), Duration::from_secs(budget));
            plan.0.iter().map(Duration::as_millis).collect::<Vec<_>>()
        };
        assert_eq!(measured(200, 100), [2_000, 5_000, 10_000, 20_000]);
        assert_eq!(measured(200, 2), [200, 500]);
        assert_eq!(measured(60_000, 100), []);
    }
}
