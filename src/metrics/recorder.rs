//! Where the parts of a process count what happens.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::facade::Facade;
use super::{CheckpointRecord, History, Labels, Stats};

pub(crate) struct Recorder {
    pub stats: Mutex<Stats>,
    pub history: Mutex<History>,
    /// The bytes in spill files, which have no name by which to find them.
    pub spill_file_bytes: AtomicU64,
    last_checkpoint: Mutex<Instant>,
    facade: OnceLock<Facade>,
}

impl Recorder {
    pub fn new() -> Self {
        let (stats, history, spill_file_bytes, facade) = Default::default();
        Self { stats, history, spill_file_bytes, last_checkpoint: Instant::now().into(), facade }
    }

    pub fn get_counted(&self) -> Stats {
        let counted = self.stats.lock().clone();
        Stats {
            local_disk_bytes: counted.local_disk_bytes + self.spill_file_bytes.load(Relaxed),
            last_checkpoint_age: self.last_checkpoint.lock().elapsed(),
            ..counted
        }
    }

    pub fn record_checkpoint(&self, record: CheckpointRecord) {
        let CheckpointRecord { id, duration, incremental_bytes, full_bytes, .. } = record;
        if let Some(cause) = &record.failure {
            tracing::debug!(id, ?duration, %cause, "a checkpoint failed");
            self.stats.lock().checkpoints_failed += 1;
        } else {
            tracing::debug!(id, ?duration, incremental_bytes, full_bytes, "a checkpoint completed");
            self.stats.lock().checkpoints_completed += 1;
            *self.last_checkpoint.lock() = Instant::now();
            self.facade.get().inspect(|facade| facade.record(&record));
        }
        self.history.lock().push(record);
    }

    /// Registers the metrics with the `metrics` crate. Until then nothing is published.
    pub fn register(&self, labels: &Labels) {
        self.facade.get_or_init(|| Facade::register(labels));
    }

    pub fn publish(&self, get_stats: impl FnOnce() -> Stats) {
        self.facade.get().inspect(|facade| facade.publish(get_stats));
    }
}
