//! The figures of one run.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use serde_json::{Map, Value};
use tidelog::{Job, Stats};

use super::driver::{Recovery, Timed};
use super::storage::{Storage, Traffic};

const MIB: f64 = (1 << 20) as f64;

/// The counters at one moment.
pub struct Reading {
    at: Instant,
    cpu_seconds: f64,
    peak_rss_mib: f64,
    traffic: Traffic,
    stats: Stats,
}

impl Reading {
    pub fn take(job: &Job, storage: &Storage) -> Result<Self> {
        let usage = getrusage(UsageWho::RUSAGE_SELF)?;
        let rss_unit = if cfg!(target_os = "macos") { 1.0 } else { 1024.0 };
        Ok(Self {
            at: Instant::now(),
            cpu_seconds: (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6,
            peak_rss_mib: usage.max_rss() as f64 * rss_unit / MIB,
            traffic: storage.traffic(),
            stats: job.stats(),
        })
    }
}

pub struct Report {
    figures: Vec<(String, f64)>,
    commits: Vec<Duration>,
}

impl Report {
    pub fn new(start: &Reading, end: &Reading, timed: Timed) -> Result<Self> {
        let Timed { events, commits, holds } = timed;
        ensure!(
            !commits.is_empty() && !holds.is_empty(),
            "no checkpoint completed in the timed part: make --duration longer than --interval"
        );
        let (seconds, events) = ((end.at - start.at).as_secs_f64(), events as f64);
        let grown = |counter: fn(&Reading) -> u64| (counter(end) - counter(start)) as f64;
        let mut report = Self { figures: Vec::new(), commits: commits.clone() };
        report.add_percentiles("commit_ms", commits, &[50, 90, 99, 100]);
        report.add_percentiles("held_ms", holds, &[50, 99]);
        report.add("events_per_s", (events / seconds).round());
        report.add("cpu_cores", (end.cpu_seconds - start.cpu_seconds) / seconds);
        report.add("peak_rss_mib", end.peak_rss_mib.round());
        report.add("checkpoints", report.commits.len() as f64);
        report.add("materializations", grown(|r| r.stats.materializations));
        report.add("puts_per_s", grown(|r| r.traffic.puts) / seconds);
        report.add("hedges_per_s", grown(|r| r.stats.hedges) / seconds);
        report.add("log_mib_per_s", grown(|r| r.stats.log_bytes_uploaded) / MIB / seconds);
        report.add("bytes_put_per_event", grown(|r| r.traffic.bytes_put) / events.max(1.0));
        report.add("back_pressure_ms", grown(|r| r.stats.back_pressure.as_millis() as u64));
        Ok(report)
    }

    pub fn add_retained(&mut self, stats: &Stats) {
        self.add("retained_mib", (stats.snapshot_bytes + stats.replay_bytes) as f64 / MIB);
        self.add("local_disk_mib", (stats.local_disk_bytes as f64 / MIB).round());
        self.add("predicted_restore_ms", millis(stats.estimated_restore).round());
    }

    pub fn add_restore(&mut self, took: Duration, after: &Reading) {
        self.add("restore_ms", millis(took).round());
        self.add("peak_rss_with_restore_mib", after.peak_rss_mib.round());
    }

    pub fn add_recovery(&mut self, recovery: &Recovery) {
        self.add("first_event_ms", millis(recovery.first_event).round());
        self.add("first_commit_ms", millis(recovery.first_commit).round());
        self.add("recovery_events", recovery.event_count as f64);
    }

    pub fn print(self, json: bool) -> Result<()> {
        let mut out = std::io::stdout().lock();
        if !json {
            return Ok(self
                .figures
                .iter()
                .try_for_each(|(name, value)| writeln!(out, "{name:26}{value}"))?);
        }
        let number = |value: f64| {
            if value.fract() == 0.0 { Value::from(value as u64) } else { value.into() }
        };
        let mut object: Map<_, _> =
            self.figures.into_iter().map(|(name, v)| (name, number(v))).collect();
        object.insert("commit_ms_samples".into(), self.commits.into_iter().map(millis).collect());
        Ok(writeln!(out, "{}", Value::Object(object))?)
    }

    fn add_percentiles(&mut self, name: &str, mut samples: Vec<Duration>, percents: &[usize]) {
        samples.sort();
        for &percent in percents {
            let suffix = if percent == 100 { "max".to_owned() } else { format!("p{percent}") };
            self.add(&format!("{name}_{suffix}"), millis(percentile(&samples, percent)));
        }
    }

    fn add(&mut self, name: &str, value: f64) {
        self.figures.push((name.to_owned(), (value * 1000.0).round() / 1000.0));
    }
}

/// By nearest rank, as the peers' drivers take them. There must be a sample.
pub fn percentile(sorted: &[Duration], percent: usize) -> Duration {
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

pub fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}
