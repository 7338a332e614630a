//! Who waits for which checkpoint, which are complete, and which are retained. No I/O.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::stopwatch::Stopwatch;
use super::{Acknowledgement, Complete, Waiter};
use crate::clock::printable_time;
use crate::executor::Executor;
use crate::format::{CheckpointName, LogId, check_coverage};
use crate::metrics::Recorder;
use crate::process::Process;
use crate::{Error, ErrorKind};

/// The most checkpoints that may be under way at once.
pub(super) const MOST_PENDING: usize = 1024;

pub(crate) struct CheckpointTracker {
    executor: Arc<Executor>,
    metrics: Arc<Recorder>,
    log: LogId,
    writers: usize,
    timeout: Duration,
    waiting: BTreeMap<u64, Waiting>,
    /// By checkpoint and writer. They outlive a timeout, since the checkpoint may yet complete.
    acknowledged: BTreeMap<u64, BTreeMap<u32, Acknowledgement>>,
    /// Oldest first.
    retained: VecDeque<CheckpointName>,
    to_retain: usize,
    /// A checkpoint before all of `retained` may be complete, its acknowledgements being lost.
    unsure_of_earlier: bool,
    pub stopwatch: Stopwatch,
}

struct Waiting {
    since: Instant,
    waiters: Vec<Waiter>,
}

impl CheckpointTracker {
    pub fn new(
        process: &Process,
        log: LogId,
        writers: u32,
        retained: VecDeque<CheckpointName>,
        options: &crate::Options,
    ) -> Self {
        Self {
            executor: process.executor.clone(),
            metrics: process.metrics.clone(),
            log,
            writers: writers as usize,
            timeout: options.checkpoint_timeout,
            waiting: BTreeMap::new(),
            acknowledged: BTreeMap::new(),
            retained,
            to_retain: options.retained_checkpoints as usize,
            unsure_of_earlier: false,
            stopwatch: Stopwatch::default(),
        }
    }

    /// The oldest retained checkpoint. It only rises on proof that a later one is complete.
    pub fn oldest_retained(&self) -> Option<CheckpointName> {
        let may_be_short = self.unsure_of_earlier && self.retained.len() < self.to_retain;
        self.retained.front().copied().filter(|_| !may_be_short)
    }

    /// Adds a waiter, and says whether the checkpoint is new.
    pub fn wait(&mut self, id: u64, waiter: Waiter) -> bool {
        let is_new = !self.waiting.contains_key(&id) && self.own(id).is_none();
        self.stopwatch.barrier(id, &waiter);
        let waiting = self.waiting.entry(id);
        let waiting =
            waiting.or_insert_with(|| Waiting { since: Instant::now(), waiters: Vec::new() });
        waiting.waiters.push(waiter);
        self.answer(id);
        self.count_pending();
        is_new
    }

    /// Counts one writer's part. Returns all parts if they make the checkpoint complete.
    pub fn acknowledge(&mut self, part: Acknowledgement) -> Option<Vec<Acknowledgement>> {
        let id = part.id;
        if self.retained.back() >= Some(&self.name(id)) {
            return None;
        }
        if self.acknowledged.len() > MOST_PENDING {
            self.acknowledged.pop_first();
        }
        let parts = self.acknowledged.entry(id).or_default();
        parts.insert(part.writer(), part);
        let parts: Vec<_> = parts.values().cloned().collect();
        self.answer(id);
        if parts.len() < self.writers {
            return None;
        }
        let backends = parts.iter().flat_map(|part| &part.backends);
        let backends = backends.map(|(name, subtask)| (&**name, *subtask));
        if let Err(cause) = check_coverage(backends, parts.iter().flat_map(|part| &part.required)) {
            self.fail(id, &cause);
            return None;
        }
        self.complete(id);
        Some(parts)
    }

    fn complete(&mut self, id: u64) {
        if self.retained.is_empty() {
            self.unsure_of_earlier = self.acknowledged.range(..id).next().is_some();
        }
        self.retained.push_back(self.name(id));
        self.retained.drain(..self.retained.len().saturating_sub(self.to_retain));
        self.acknowledged = self.acknowledged.split_off(&id);
        let overtaken = Error::new(ErrorKind::Aborted, format!("checkpoint {id} completed first"));
        while let Some((&earlier, _)) = self.waiting.range(..id).next() {
            self.fail(earlier, &overtaken);
        }
        self.record(id, None);
        self.stopwatch.forget_before(id);
        self.answer(id);
    }

    /// Comes before the waiters hear, so that they find the checkpoint in the stats.
    fn record(&self, id: u64, failure: Option<&Error>) {
        let (time, failure) =
            (printable_time(self.executor.now_ms()), failure.map(Error::to_string));
        self.metrics.record_checkpoint(self.stopwatch.read(id, time, failure));
    }

    fn count_pending(&self) {
        self.metrics.stats.lock().checkpoints_pending = self.waiting.len() as u64;
    }

    /// Tells a checkpoint's waiters all that is known.
    fn answer(&mut self, id: u64) {
        let (Some(own), name) = (self.own(id).cloned(), self.name(id)) else { return };
        let waiters = self.waiting.get_mut(&id).into_iter().flat_map(|w| &mut w.waiters);
        for durable in waiters.filter_map(|waiter| waiter.durable.take()) {
            let _ = durable.send(Ok(own.clone()));
        }
        if self.retained.back() == Some(&name) {
            let waiting = self.waiting.remove(&id);
            self.count_pending();
            for waiter in waiting.into_iter().flat_map(|w| w.waiters) {
                let _ = waiter.complete.send(Ok(Complete(name)));
            }
        }
    }

    pub fn fail(&mut self, id: u64, cause: &Error) {
        let Some(waiting) = self.waiting.remove(&id) else { return };
        self.record(id, Some(cause));
        self.count_pending();
        let cause = cause.clone().context(format_args!("checkpoint {id}"));
        waiting.waiters.into_iter().for_each(|waiter| waiter.fail(&cause));
    }

    pub fn pending(&self) -> Vec<u64> {
        self.waiting.keys().copied().collect()
    }

    /// The checkpoint to give up next, and when.
    pub fn next_timeout(&self) -> Option<(Instant, u64)> {
        let (since, id) = self.waiting.iter().map(|(&id, waiting)| (waiting.since, id)).min()?;
        Some((if self.waiting.len() > MOST_PENDING { since } else { since + self.timeout }, id))
    }

    /// Why a checkpoint that is given up has not completed, as far as this writer can tell.
    pub fn timed_out(&self, id: u64) -> String {
        let took = self.waiting.get(&id).map(|waiting| waiting.since.elapsed()).unwrap_or_default();
        let timed_out = format!("timed out after {took:.1?}");
        match self.acknowledged.get(&id).filter(|parts| parts.contains_key(&self.log.writer)) {
            Some(parts) => format!("{timed_out}, with {} of {} writers", parts.len(), self.writers),
            None => timed_out,
        }
    }

    fn own(&self, id: u64) -> Option<&Acknowledgement> {
        self.acknowledged.get(&id)?.get(&self.log.writer)
    }

    fn name(&self, id: u64) -> CheckpointName {
        CheckpointName { generation: self.log.generation.number, id }
    }
}
