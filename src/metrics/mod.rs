//! What a job counts and measures. `docs/monitoring.md` says what to make of it.

mod facade;
mod history;
mod recorder;
mod table;

use std::time::Duration;

use serde::Serialize;

pub(crate) use facade::Labels;
pub use history::CheckpointRecord;
pub(crate) use history::History;
pub(crate) use recorder::Recorder;
pub(crate) use table::{COUNTERS, GAUGES, MEASURES};
#[cfg(feature = "ui")]
pub(crate) use table::{Measure, Metric};

/// What this process has done since it opened the job. Each checkpoint's durations and sizes are
/// in [`Job::history`](crate::Job::history).
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Checkpoints known to be complete.
    pub checkpoints_completed: u64,
    /// Checkpoints that failed: timed out, declined, overtaken or refused by the storage.
    pub checkpoints_failed: u64,
    /// Checkpoints under way.
    pub checkpoints_pending: u64,
    /// The time since one completed, or else since the job was opened.
    pub last_checkpoint_age: Duration,
    /// Log objects that are durable.
    pub log_uploads: u64,
    /// Their size.
    pub log_bytes_uploaded: u64,
    /// Log uploads that were sent again because they were slow.
    pub hedges: u64,
    /// Requests to the job's location that were sent again because they failed.
    pub retries: u64,
    /// Changes that are handed over but not yet durable, before compression.
    pub queued_bytes: u64,
    /// How long workers have waited for uploads or for the store.
    pub back_pressure: Duration,
    /// Times that changes went to a local file, to put a flush off.
    pub spills: u64,
    /// Times that changes were flushed to tables.
    pub folds: u64,
    /// Snapshots written to the DFS.
    pub materializations: u64,
    /// What they uploaded.
    pub snapshot_bytes_uploaded: u64,
    /// The size of all objects that the newest snapshot needs.
    pub snapshot_bytes: u64,
    /// The size of the log after the newest snapshot, which a restore would replay.
    pub replay_bytes: u64,
    /// The number of objects in that part of the log.
    pub replay_objects: u64,
    /// How long this process would take to restore its part of the job, with no local files.
    pub estimated_restore: Duration,
    /// Log that the collector has deleted.
    pub log_bytes_truncated: u64,
    /// The part of that which this run wrote.
    pub own_log_bytes_truncated: u64,
    /// Objects of any kind that it has deleted.
    pub objects_collected: u64,
    /// Collections that failed. The next one does their work.
    pub collector_failures: u64,
    /// Log and snapshot data read from the DFS.
    pub bytes_downloaded: u64,
    /// Lookups in the working sets, up to each backend's last write batch.
    pub lookups: u64,
    /// Those among them that had to read the store.
    pub misses: u64,
    /// The key groups that backends have set out to restore, counted once for each operator.
    pub groups_to_restore: u64,
    /// Those among them that can be read, from memory, the store or the DFS.
    pub groups_restored: u64,
    /// The space taken by the store, and by changes that wait for a flush or a replay.
    /// It is measured every few seconds.
    pub local_disk_bytes: u64,
    /// Whether a newer run has taken the job over.
    pub fenced: bool,
    /// The keyed states of this process's backends, by operator and name.
    pub states: Vec<StateSize>,
}

/// The size of a keyed state in its tables, so without the changes since the last flush.
///
/// An entry that was overwritten or removed counts until it is compacted away, so the figures can
/// be up to about twice those of the live state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct StateSize {
    /// The name that its backends are opened with.
    pub operator: String,
    /// The name that it is opened with.
    pub state: String,
    /// Of its keys and values, before compression.
    pub bytes: u64,
    /// Each value, list element, map entry and timer is one.
    pub entries: u64,
}

impl Stats {
    /// How far the backends that were asked for have come with their restore, from 0 to 1. It is 1
    /// when there is nothing to restore.
    pub fn restore_progress(&self) -> f64 {
        match self.groups_to_restore {
            0 => 1.0,
            all => self.groups_restored as f64 / all as f64,
        }
    }
}
