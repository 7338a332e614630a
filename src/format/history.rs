//! The last few checkpoints' figures, which ride in every log header so that they outlive the job.

use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::CheckpointRecord;
use crate::clock::{millis, printable_time};

/// How many a header has. Each takes about 25 bytes.
pub(crate) const STORED_OUTCOMES: usize = 10;
const CAUSE_BYTES: usize = 300;

/// A [`CheckpointRecord`] as it is stored. No restore depends on it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Outcome {
    id: u64,
    time_ms: u64,
    duration_us: u64,
    synchronous_us: u64,
    asynchronous_us: u64,
    incremental_bytes: u64,
    full_bytes: u64,
    failure: Option<String>,
}

impl From<&CheckpointRecord> for Outcome {
    fn from(record: &CheckpointRecord) -> Self {
        let micros = |duration: Duration| duration.as_micros() as u64;
        let shortened = |cause: &str| cause[..cause.floor_char_boundary(CAUSE_BYTES)].to_owned();
        Self {
            id: record.id,
            time_ms: record.time.duration_since(UNIX_EPOCH).map_or(0, millis),
            duration_us: micros(record.duration),
            synchronous_us: micros(record.synchronous),
            asynchronous_us: micros(record.asynchronous),
            incremental_bytes: record.incremental_bytes,
            full_bytes: record.full_bytes,
            failure: record.failure.as_deref().map(shortened),
        }
    }
}

impl From<&Outcome> for CheckpointRecord {
    fn from(stored: &Outcome) -> Self {
        Self {
            id: stored.id,
            time: printable_time(stored.time_ms),
            duration: Duration::from_micros(stored.duration_us),
            synchronous: Duration::from_micros(stored.synchronous_us),
            asynchronous: Duration::from_micros(stored.asynchronous_us),
            incremental_bytes: stored.incremental_bytes,
            full_bytes: stored.full_bytes,
            failure: stored.failure.clone(),
        }
    }
}
