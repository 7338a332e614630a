//! The changes that are in no table yet. It takes write batches while a flush is under way, and
//! decides when the next is due.
//!
//! No lookup reads it, since a backend's cache keeps whatever is not flushed. So it holds each key
//! group's records unsorted, and puts a flush off while no backend is about to evict: it drops dead
//! records, and spills the rest to a local file, up to a bound.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::channel::oneshot;

use super::flush::{FlushTask, Flusher, FrozenMemtable, GroupChanges};
use super::{Compactor, RestoredGroups, SpillFile, TableStore, Tree};
use crate::Result;
use crate::changelog::WriteBatch;
use crate::estimate::{ReplaySampler, RestoreEstimator};
use crate::executor::WorkerThread;
use crate::format::sort::collapse;
use crate::format::{BackendId, Compressor, Effort, RESTORED, SequenceNumber, record};
use crate::key_group::Group;

pub(crate) enum Command {
    /// A backend starts, from these groups if it has restored state.
    Open(BackendId, Arc<Tree>, Option<RestoredGroups>),
    Write(Arc<WriteBatch>),
    /// A backend needs its tree to reach this sequence number.
    Flush(BackendId, SequenceNumber),
    Forget(BackendId),
    /// Replies with all trees once the earlier commands are done, after a flush of all if asked.
    GetTrees {
        should_flush: bool,
        reply: oneshot::Sender<BTreeMap<BackendId, Arc<Tree>>>,
    },
}

pub(crate) struct Memtable {
    store: Arc<TableStore>,
    flusher: WorkerThread<FlushTask>,
    estimator: Arc<RestoreEstimator>,
    sampler: ReplaySampler,
    spill_file: Option<Arc<SpillFile>>,
    backends: BTreeMap<BackendId, BackendChanges>,
    memory_bytes: usize,
    spilled_bytes: usize,
}

struct BackendChanges {
    tree: Arc<Tree>,
    groups: BTreeMap<Group, GroupChanges>,
    /// Of the last write batch, and of the last that has gone to the flusher.
    received: SequenceNumber,
    frozen: SequenceNumber,
}

impl Memtable {
    /// Starts its thread and that of the flusher.
    pub fn start(
        store: Arc<TableStore>,
        compactor: Compactor,
        estimator: Arc<RestoreEstimator>,
    ) -> Result<WorkerThread<Command>> {
        let (executor, flusher) = (store.executor.clone(), Flusher { compactor });
        let flusher = WorkerThread::start(executor.clone(), "tidelog-flush", move |task| {
            flusher.handle(task)
        })?;
        let mut memtable = Self {
            store,
            flusher,
            estimator,
            sampler: ReplaySampler::default(),
            spill_file: None,
            backends: BTreeMap::new(),
            memory_bytes: 0,
            spilled_bytes: 0,
        };
        WorkerThread::start(executor, "tidelog-memtable", move |command| memtable.handle(command))
    }

    fn handle(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Open(backend, tree, restored) => {
                self.flusher.send(FlushTask::Open(tree.clone(), restored));
                let (groups, received, frozen) = (BTreeMap::new(), RESTORED, RESTORED);
                let changes = BackendChanges { tree, groups, received, frozen };
                self.backends.insert(backend, changes);
            }
            Command::Write(batch) => {
                self.insert(batch)?;
                self.make_room()?;
            }
            Command::Flush(backend, sequence) => {
                if self.backends.get(&backend).is_some_and(|changes| changes.frozen < sequence) {
                    self.freeze(Some(backend));
                }
            }
            Command::Forget(backend) => {
                let removed = self.backends.remove(&backend).inspect(|it| it.tree.forget());
                let groups = removed.map(|changes| changes.groups);
                for changes in groups.into_iter().flat_map(BTreeMap::into_values) {
                    self.discount(&changes);
                    changes.release(&self.store);
                }
                self.spill_file = None;
            }
            Command::GetTrees { should_flush, reply } => {
                if should_flush {
                    self.freeze(None);
                }
                let trees = self.backends.iter().map(|(&id, changes)| (id, changes.tree.clone()));
                self.flusher.send(FlushTask::Reply(trees.collect(), reply));
            }
        }
        Ok(())
    }

    /// Copies the batch, so that its buffers can go back to the backend.
    fn insert(&mut self, batch: Arc<WriteBatch>) -> Result<()> {
        let mut copied_bytes = 0;
        if let Some(changes) = self.backends.get_mut(&batch.backend) {
            for buffer in batch.group_buffers() {
                let records = &mut changes.groups.entry(buffer.group).or_default().records;
                if records.capacity() - records.len() < buffer.records.len() {
                    // Doubling would let the buffers take twice their share of memory.
                    let spare_len = (records.len() / 4).min(self.store.budget.log_object);
                    records.reserve_exact(buffer.records.len() + spare_len);
                }
                records.extend_from_slice(&buffer.records);
                copied_bytes += buffer.records.len();
            }
            changes.received = batch.sequence;
            // A replayable run must not depend on timings.
            if self.sampler.is_due_after(copied_bytes) && !self.store.executor.inline {
                let mut groups = changes.groups.values().map(|changes| &changes.records);
                let average_len = groups.clone().map(Vec::len).sum::<usize>() / groups.len().max(1);
                let typical = groups.find(|records| records.len() >= average_len);
                typical.map_or(Ok(()), |records| self.estimator.measure_replay(records))?;
            }
        }
        self.memory_bytes += copied_bytes;
        self.store.release_unflushed(batch.footprint() - copied_bytes);
        Ok(())
    }

    fn make_room(&mut self) -> Result<()> {
        let budget = &self.store.budget;
        let (eighth, used) = (budget.unflushed.limit / 8, budget.unflushed.get());
        let may_spill = budget.state_fits();
        let is_full = self.memory_bytes > 5 * eighth;
        // A flush that is under way may hold the rest.
        let is_crowded = self.memory_bytes > eighth && used > 6 * eighth;
        // The other half is for what spills during that flush.
        let max_spilled_bytes = if may_spill { budget.spilled.limit / 2 } else { 0 };
        if self.spilled_bytes > max_spilled_bytes {
            // This flush is a long one, so it starts before a backend has to wait for it.
            self.freeze(None);
        } else if is_full && self.collapse_to(3 * eighth) {
        } else if may_spill && (is_full || is_crowded) {
            self.spill()?;
        } else if is_full {
            self.freeze(None);
        }
        Ok(())
    }

    /// Where the same keys are written over and over, this alone makes room. Key groups are alike,
    /// so it gives up as soon as the first few do not shrink enough.
    fn collapse_to(&mut self, target_bytes: usize) -> bool {
        let (total, mut seen, mut kept) = (self.memory_bytes, 0, 0);
        for BackendChanges { groups, .. } in self.backends.values_mut() {
            for GroupChanges { records, .. } in groups.values_mut() {
                let len = records.len();
                collapse(records);
                (seen, kept) = (seen + len, kept + records.len());
                let freed_bytes = len - records.len();
                limit_capacity(records, len.min(records.len() + self.store.budget.log_object));
                self.memory_bytes -= freed_bytes;
                self.store.release_unflushed(freed_bytes);
                if seen > total / 32
                    && kept as f64 / seen as f64 > target_bytes as f64 / total as f64
                {
                    return false;
                }
            }
        }
        true
    }

    /// Its own spills are at most half of the limit here, so the wait is for ones that the flusher
    /// already has. An inline flusher has released those by now.
    fn spill(&mut self) -> Result<()> {
        let budget = &self.store.budget;
        pollster::block_on(self.store.executor.until(|| !budget.spilled.is_full()))?;
        let file = match &self.spill_file {
            Some(file) => file,
            None => self.spill_file.insert(SpillFile::create(&self.store)?),
        };
        let mut stored = Vec::new();
        for changes in self.backends.values_mut().flat_map(|changes| changes.groups.values_mut()) {
            self.store.executor.check()?;
            let GroupChanges { spilled, records } = changes;
            let freed_bytes = records.len();
            collapse(records);
            for block in record::split_into_blocks(records, budget.buffer) {
                stored.clear();
                let extent =
                    Compressor::with(|zstd| zstd.append(block, Effort::Least, &mut stored))?;
                spilled.push((file.clone(), extent.shifted(file.append(&stored)?)));
            }
            self.spilled_bytes += records.len();
            budget.spilled.add(records.len());
            records.clear();
            limit_capacity(records, freed_bytes.min(budget.log_object));
            self.memory_bytes -= freed_bytes;
            self.store.release_unflushed(freed_bytes);
        }
        self.store.metrics.stats.lock().spills += 1;
        Ok(())
    }

    /// Sends one backend's changes to the flusher, or all. What has spilled always goes together,
    /// since it shares a file.
    fn freeze(&mut self, only: Option<BackendId>) {
        let (only, mut memtables) = (only.filter(|_| self.spilled_bytes == 0), Vec::new());
        for (&backend, changes) in &mut self.backends {
            if only.is_none_or(|only| only == backend) && changes.frozen < changes.received {
                changes.frozen = changes.received;
                memtables.push(FrozenMemtable {
                    tree: changes.tree.clone(),
                    sequence: changes.received,
                    groups: std::mem::take(&mut changes.groups),
                });
            }
        }
        self.spill_file = None;
        for memtable in memtables {
            memtable.groups.values().for_each(|changes| self.discount(changes));
            self.flusher.send(FlushTask::Flush(memtable));
        }
    }

    fn discount(&mut self, changes: &GroupChanges) {
        self.spilled_bytes -= changes.get_spilled_bytes();
        self.memory_bytes -= changes.records.len();
    }
}

/// Reusing the buffer spares its page faults, but it keeps little more capacity than the `used_len`
/// that it has just needed, since its group may no longer be a busy one.
fn limit_capacity(records: &mut Vec<u8>, used_len: usize) {
    records.shrink_to(used_len + used_len / 2);
}
