//! How long a restore would take, and so when to materialize. No I/O.
//!
//! The rest of the process reports here what it measures. `model` turns that into a time, and
//! `target` into a decision.

mod meters;
mod model;
mod sample;
mod target;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::Instant;

pub(crate) use meters::Rate;
use meters::{Growth, Recent};
use model::{Costs, Fill, Network};
pub(crate) use model::{Model, PARALLEL_DOWNLOADS, PARALLEL_OBJECTS, Size};
pub(crate) use sample::ReplaySampler;
pub(crate) use target::{LONGEST_PERIOD, Target};

use crate::budget::Budget;

/// A request up to this size measures latency, and a larger one the transfer rate.
const SMALL_REQUEST: usize = 256 << 10;
/// Seconds for a byte, until a large request has been timed.
pub(crate) const NOMINAL_TRANSFER: f64 = 1e-8;

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// The measurements of a process, which its parts share.
pub(crate) struct RestoreEstimator {
    measurements: Mutex<Measurements>,
    budget: Arc<Budget>,
    /// Notified by [`Self::update`].
    pub changed: Notify,
}

impl RestoreEstimator {
    pub fn new(budget: Arc<Budget>, is_parallel: bool) -> Self {
        Self { measurements: Measurements::new(is_parallel).into(), budget, changed: Notify::new() }
    }

    pub fn lock(&self) -> MutexGuard<'_, Measurements> {
        self.measurements.lock()
    }

    /// Records something that may make a materialization due.
    pub fn update(&self, update: impl FnOnce(&mut Measurements)) {
        update(&mut self.lock());
        self.changed.notify_one();
    }

    pub fn get_model(&self) -> Model {
        let (budget, resident, measured) =
            (&self.budget, self.budget.restorable.get(), self.lock());
        // A restore fills the caches up to this, unless the snapshot shows that it is too little.
        let max_resident = Budget::get_fill_limit(budget.working_room());
        let is_whole_state = resident <= max_resident;
        let fills = is_whole_state || measured.min_cache_bytes <= max_resident as u64;
        let fill = Fill { resident: resident.min(max_resident) as f64, is_whole_state };
        measured.to_model(budget, fills.then_some(fill))
    }
}

/// What one process has measured.
pub(crate) struct Measurements {
    costs: Costs<Rate>,
    pub startup: Duration,
    pub is_only_process: bool,
    /// What a restore would read.
    pub snapshot: Size,
    pub log: Size,
    /// The least that the snapshot would take in the caches.
    pub min_cache_bytes: u64,
    parallel: bool,
    reads: Recent<32>,
    writes: Recent<32>,
    transfer: Rate,
    growth: Growth,
    checkpoint_gaps: Recent<5>,
    last_checkpoint: Option<Instant>,
}

impl Measurements {
    pub fn new(parallel: bool) -> Self {
        Self {
            costs: Costs::default(),
            startup: Duration::ZERO,
            is_only_process: true,
            snapshot: Size::default(),
            log: Size::default(),
            min_cache_bytes: 0,
            parallel,
            reads: Recent::default(),
            writes: Recent::default(),
            transfer: Rate::default(),
            growth: Growth::new(Instant::now()),
            checkpoint_gaps: Recent::default(),
            last_checkpoint: None,
        }
    }

    /// Notes a request that the DFS answered.
    pub fn request(&mut self, direction: Direction, bytes: usize, took: Duration) {
        let latencies = match direction {
            Direction::Read => &mut self.reads,
            Direction::Write => &mut self.writes,
        };
        if bytes <= SMALL_REQUEST {
            latencies.add(took);
        } else {
            self.transfer.add(took.as_secs_f64() - latencies.median().unwrap_or(0.0), bytes);
        }
    }

    /// Returns the seconds that a small write takes. Reads stand in until there has been one.
    pub fn get_write_latency(&self) -> f64 {
        self.writes.median().or(self.reads.median()).unwrap_or(0.0)
    }

    /// Returns how long the median read of `len` bytes takes.
    pub fn predict_read(&self, len: u64) -> Duration {
        let seconds = self.reads.median().unwrap_or(0.0) + len as f64 * NOMINAL_TRANSFER;
        Duration::from_secs_f64(seconds)
    }

    /// Notes a log object that is durable.
    pub fn logged(&mut self, size: Size, has_marker: bool) {
        let now = Instant::now();
        self.growth.add(now, size);
        if has_marker && let Some(last) = self.last_checkpoint.replace(now) {
            self.checkpoint_gaps.add(now - last);
        }
    }

    fn to_model(&self, budget: &Budget, fill: Option<Fill>) -> Model {
        let (costs, nominal) = (&self.costs, Costs::NOMINAL);
        Model {
            network: Network {
                read: self.reads.median().unwrap_or(0.0),
                write: self.writes.median().unwrap_or(0.0),
                transfer: self.transfer.or(NOMINAL_TRANSFER).max(0.0),
            },
            costs: Costs {
                collapse: costs.collapse.or(nominal.collapse),
                sort: costs.sort.or(nominal.sort),
                encode: costs.encode.or(nominal.encode),
                decode: costs.decode.or(nominal.decode),
                records: costs.records.or(nominal.records),
            },
            startup: self.startup.as_secs_f64(),
            parallel: self.parallel,
            is_only_process: self.is_only_process,
            download: budget.download as f64,
            sort_memory: budget.unflushed.limit as f64,
            fill,
            snapshot: self.snapshot,
            log: self.log,
            growth: self.growth.per_second,
            checkpoint_gap: self.checkpoint_gaps.median().unwrap_or(0.0),
        }
    }
}
