//! What became of recent checkpoints.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// Enough for a 99.9th percentile, in about 400 KiB.
const CAPACITY: usize = 4096;

/// A checkpoint that completed or failed, as one process saw it. One that timed out and then
/// completed after all has two records.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CheckpointRecord {
    /// The id that the runtime gave it.
    pub id: u64,
    /// When it completed or failed.
    #[serde(with = "humantime_serde")]
    pub time: SystemTime,
    /// From the first call of `checkpoint` for it in this process until then.
    #[serde(with = "humantime_serde")]
    pub duration: Duration,
    /// The longest that a backend took to swap its write buffer.
    #[serde(with = "humantime_serde")]
    pub synchronous: Duration,
    /// From the last backend's barrier to the end: uploads, and waiting for other processes.
    #[serde(with = "humantime_serde")]
    pub asynchronous: Duration,
    /// The log that became durable for it, after that of the checkpoint before.
    pub incremental_bytes: u64,
    /// This process's newest snapshot and the log after it, when its part became durable.
    pub full_bytes: u64,
    /// Why it failed, if it did.
    pub failure: Option<String>,
}

#[derive(Clone, Default)]
pub(crate) struct History {
    /// Oldest first.
    pub records: VecDeque<CheckpointRecord>,
    /// Over all completed checkpoints, also those that have left `records`.
    pub completed: u64,
    /// Of each of the [`MEASURES`](super::MEASURES), likewise.
    pub sums: [f64; super::MEASURES.len()],
}

impl History {
    pub fn push(&mut self, record: CheckpointRecord) {
        if record.failure.is_none() {
            self.completed += 1;
            for (sum, measure) in self.sums.iter_mut().zip(&super::MEASURES) {
                *sum += (measure.read)(&record);
            }
        }
        if self.records.len() == CAPACITY {
            self.records.pop_front();
        }
        self.records.push_back(record);
    }

    /// The last `count` records, oldest first.
    pub fn newest(&self, count: usize) -> impl Iterator<Item = &CheckpointRecord> {
        self.records.range(self.records.len().saturating_sub(count)..)
    }
}
