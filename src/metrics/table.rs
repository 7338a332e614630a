//! Every metric, once, for the `metrics` crate, Prometheus text and the monitoring page.

use super::{CheckpointRecord, Stats};

/// A figure of the job as a whole.
pub(crate) struct Metric {
    pub name: &'static str,
    pub help: &'static str,
    pub read: fn(&Stats) -> f64,
}

/// A figure that each completed checkpoint has.
pub(crate) struct Measure {
    pub name: &'static str,
    pub help: &'static str,
    pub read: fn(&CheckpointRecord) -> f64,
}

macro_rules! table {
    ($row:ident, $of:ident: $($name:literal = $value:expr, $help:literal;)*) => {
        [$($row { name: concat!("tidelog_", $name), help: $help, read: |$of| $value as f64 }),*]
    };
}

/// Whole numbers, as the `metrics` crate requires.
pub(crate) const COUNTERS: &[Metric] = &table! { Metric, s:
    "checkpoints_completed_total" = s.checkpoints_completed, "Checkpoints known to be complete";
    "checkpoints_failed_total" = s.checkpoints_failed, "Checkpoints that failed";
    "log_uploads_total" = s.log_uploads, "Log objects that are durable";
    "log_uploaded_bytes_total" = s.log_bytes_uploaded, "Size of the log objects that are durable";
    "log_truncated_bytes_total" = s.log_bytes_truncated, "Log that the collector has deleted";
    "hedges_total" = s.hedges, "Log uploads sent again because they were slow";
    "retries_total" = s.retries, "Requests for checkpoints sent again because they failed";
    "back_pressure_milliseconds_total" = s.back_pressure.as_millis(),
        "Time that workers waited for uploads or for the store";
    "spills_total" = s.spills, "Times that changes went to a local file, to put a flush off";
    "folds_total" = s.folds, "Times that changes were flushed to tables";
    "materializations_total" = s.materializations, "Snapshots written";
    "snapshot_uploaded_bytes_total" = s.snapshot_bytes_uploaded, "What snapshots uploaded";
    "collected_objects_total" = s.objects_collected, "Objects that the collector has deleted";
    "collector_failures_total" = s.collector_failures, "Collections that failed";
    "downloaded_bytes_total" = s.bytes_downloaded, "Log and snapshot data downloaded";
    "working_set_hits_total" = s.lookups.saturating_sub(s.misses), "Lookups answered from memory";
    "working_set_misses_total" = s.misses, "Lookups that had to read the store";
};

pub(crate) const GAUGES: &[Metric] = &table! { Metric, s:
    "checkpoints_pending" = s.checkpoints_pending, "Checkpoints under way";
    "last_checkpoint_age_seconds" = s.last_checkpoint_age.as_secs_f64(),
        "Time since a checkpoint completed, or else since the start";
    "queued_bytes" = s.queued_bytes, "Changes that are handed over but not yet durable";
    "snapshot_bytes" = s.snapshot_bytes, "Size of the newest snapshot";
    "replay_bytes" = s.replay_bytes, "Log that a restore would replay";
    "replay_objects" = s.replay_objects, "Log objects that a restore would replay";
    "estimated_restore_seconds" = s.estimated_restore.as_secs_f64(), "How long a restore would take";
    "restore_progress_ratio" = s.restore_progress(), "How far the restore has come, from 0 to 1";
    "local_disk_bytes" = s.local_disk_bytes, "Space taken in the local directory";
    "fenced" = u8::from(s.fenced), "1 once a newer run has taken the job over";
};

pub(crate) const MEASURES: [Measure; 5] = table! { Measure, c:
    "checkpoint_duration_seconds" = c.duration.as_secs_f64(), "From the first barrier to completion";
    "checkpoint_synchronous_seconds" = c.synchronous.as_secs_f64(), "The longest that a barrier held a backend";
    "checkpoint_asynchronous_seconds" = c.asynchronous.as_secs_f64(), "From the last barrier to completion";
    "checkpoint_incremental_bytes" = c.incremental_bytes, "Log uploaded for a checkpoint";
    "checkpoint_full_bytes" = c.full_bytes, "Snapshot and log that a checkpoint needs";
};

#[cfg(test)]
#[test]
fn the_manual_lists_every_metric_and_no_other() {
    use std::collections::BTreeSet;
    let manual = include_str!("../../docs/monitoring.md");
    let rows = manual.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    let listed: BTreeSet<_> = rows.filter(|name| name.starts_with("tidelog_")).collect();
    let metrics = COUNTERS.iter().chain(GAUGES).map(|metric| metric.name);
    assert_eq!(listed, metrics.chain(MEASURES.iter().map(|measure| measure.name)).collect());
}
