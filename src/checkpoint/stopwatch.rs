//! Times and sizes the checkpoints that are under way. No I/O.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::Waiter;
use super::tracker::MOST_PENDING;
use crate::CheckpointRecord;

#[derive(Default)]
pub(crate) struct Stopwatch {
    /// They outlive a failure, since the checkpoint may yet complete.
    laps: BTreeMap<u64, Lap>,
    /// Durable log that no marker has followed yet.
    unmarked_bytes: u64,
}

#[derive(Clone, Copy, Default)]
struct Lap {
    began: Option<Instant>,
    last_batch: Option<Instant>,
    synchronous: Duration,
    incremental_bytes: u64,
    full_bytes: u64,
}

impl Stopwatch {
    pub fn barrier(&mut self, id: u64, &Waiter { began, batch_taken_at, .. }: &Waiter) {
        if self.laps.len() > 2 * MOST_PENDING {
            self.laps.pop_first();
        }
        let lap = self.laps.entry(id).or_default();
        lap.began = Some(lap.began.map_or(began, |first| first.min(began)));
        lap.last_batch = lap.last_batch.max(batch_taken_at);
        lap.synchronous = lap.synchronous.max(batch_taken_at.unwrap_or(began) - began);
    }

    /// An object of `size` is durable, with the markers of these checkpoints.
    pub fn durable(&mut self, size: u64, markers: impl Iterator<Item = u64>, full_bytes: u64) {
        self.unmarked_bytes += size;
        for id in markers {
            let incremental_bytes = std::mem::take(&mut self.unmarked_bytes);
            if let Some(lap) = self.laps.get_mut(&id) {
                *lap = Lap { incremental_bytes, full_bytes, ..*lap };
            }
        }
    }

    /// The record of a checkpoint that ends now, which is `time` by the wall clock.
    pub fn read(&self, id: u64, time: SystemTime, failure: Option<String>) -> CheckpointRecord {
        let Lap { began, last_batch, synchronous, incremental_bytes, full_bytes } =
            self.laps.get(&id).copied().unwrap_or_default();
        let now = Instant::now();
        let since = |at: Option<Instant>| now - at.unwrap_or(now);
        CheckpointRecord {
            id,
            time,
            duration: since(began),
            synchronous,
            asynchronous: since(last_batch.or(began)),
            incremental_bytes,
            full_bytes,
            failure,
        }
    }

    pub fn forget_before(&mut self, id: u64) {
        self.laps = self.laps.split_off(&id);
    }
}
