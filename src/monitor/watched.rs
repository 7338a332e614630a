//! What the monitor holds of a job, which is nothing that keeps it running.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};

use crate::Job;
use crate::clock::system_time_ms;
use crate::metrics::{History, Labels, Measure};
use crate::process::Process;

pub(super) const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
/// Ten minutes.
const MOST_SAMPLES: usize = 1200;

/// From the minimum to the maximum.
pub(super) const QUANTILES: [f64; 7] = [0.0, 0.5, 0.9, 0.95, 0.99, 0.999, 1.0];

pub(super) struct Watched {
    pub process: Process,
    pub labels: Labels,
    pub configuration: Value,
    pub samples: Mutex<VecDeque<Sample>>,
}

/// The time in milliseconds, and the bytes of log that are stored and that are to be replayed.
#[derive(Serialize)]
pub(super) struct Sample(u64, u64, u64);

impl Watched {
    pub fn new(job: &Job) -> Self {
        // JSON has no room for a path that is not UTF-8.
        let mut options = job.options().clone();
        options.local_folder = options.local_folder.map(|path| path.display().to_string().into());
        let configuration = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "location": job.dfs().location.to_string(),
            "generation": job.generation(),
            "writer": job.writer(),
            "writers": job.ticket().writers(),
            "key_groups": job.key_groups(),
            "restored": job.restored().map(|restored| restored.name.to_string()),
            "options": options,
        });
        let (process, labels) = (job.process().clone(), job.labels());
        Self { process, labels, configuration, samples: Mutex::default() }
    }

    pub fn sample(&self) {
        if self.process.executor.check().is_err() {
            return;
        }
        let (stats, mut samples) = (self.process.get_stats(), self.samples.lock());
        if samples.len() == MOST_SAMPLES {
            samples.pop_front();
        }
        let stored = stats.log_bytes_uploaded.saturating_sub(stats.own_log_bytes_truncated);
        samples.push_back(Sample(system_time_ms(), stored, stats.replay_bytes));
    }

    /// A copy, so that the writer never waits while a page is rendered.
    pub fn history(&self) -> History {
        self.process.metrics.history.lock().clone()
    }
}

/// A measure of the completed checkpoints in the history, in rising order.
pub(super) struct Spread(pub Vec<f64>);

impl Spread {
    pub fn of(measure: &Measure, history: &History) -> Self {
        let completed = history.records.iter().filter(|record| record.failure.is_none());
        let mut values: Vec<_> = completed.map(measure.read).collect();
        values.sort_by(f64::total_cmp);
        Self(values)
    }

    /// By nearest rank, and NaN if there are no values.
    pub fn quantile(&self, quantile: f64) -> f64 {
        let rank = (quantile * self.0.len() as f64).ceil() as usize;
        self.0.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
    }

    pub fn mean(&self) -> f64 {
        self.0.iter().sum::<f64>() / self.0.len() as f64
    }
}

#[cfg(test)]
#[test]
fn quantiles_go_by_nearest_rank() {
    let spread = Spread((1..=1000).map(f64::from).collect());
    assert_eq!(QUANTILES.map(|q| spread.quantile(q) as u32), [1, 500, 900, 950, 990, 999, 1000]);
    assert!(Spread(Vec::new()).quantile(0.5).is_nan());
}
