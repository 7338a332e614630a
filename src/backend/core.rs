//! A backend without its key type, and its part in checkpoints.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::catalog::Catalog;
use super::keyed::Scratch;
use super::maintenance::Maintenance;
use super::operator_states::OperatorStates;
use super::prefetch::Batch;
use crate::budget::Budget;
use crate::cache::Entries;
use crate::changelog::{LogSender, Message, Signals, WriteBatch};
use crate::checkpoint::{Reply, Waiter};
use crate::clock::BackendClock;
use crate::executor::{Executor, Threads, WorkerThread};
use crate::format::{BackendId, Partition, RESTORED, SequenceNumber};
use crate::lsm::{Command, TableStore, Tree};
use crate::metrics::Recorder;
use crate::store::LocalDirectory;
use crate::{Clock, Error, PendingCheckpoint, Result, Subtask};

/// A running process as its job and backends hold it. It stops when the last of them is dropped.
pub(crate) struct Link {
    pub _threads: Threads,
    pub executor: Arc<Executor>,
    pub budget: Arc<Budget>,
    pub metrics: Arc<Recorder>,
    pub log: LogSender,
    pub signals: Arc<Signals>,
    pub memtable: WorkerThread<Command>,
    pub store: Arc<TableStore>,
    /// A permit for each thread that may help the backends with their lookups.
    pub helper_permits: Arc<Semaphore>,
    pub clock: Arc<dyn Clock>,
    pub key_groups: u32,
    /// The id of the checkpoint that was restored.
    pub restored_id: Option<u64>,
    pub local: Mutex<Option<LocalDirectory>>,
}

impl Link {
    /// A writer that has gone has left its cause with the process.
    pub fn tell(&self, message: Message) {
        let _ = self.log.send(message);
    }

    pub async fn ask<T>(&self, message: impl FnOnce(Reply<T>) -> Message) -> Result<T> {
        self.executor.ask(|reply| self.tell(message(reply))).await?
    }
}

pub(crate) struct Core {
    pub(crate) entries: Entries,
    pub(super) scratch: Scratch,
    pub(super) batch: Batch,
    pub(super) catalog: Catalog,
    pub(crate) operator_states: OperatorStates,
    pub(super) clock: BackendClock,
    pub(super) next_element: u64,
    pub(super) maintenance: Maintenance,
    /// Set while state is half rewritten, and for good if that fails, so that no checkpoint has it.
    pub(super) broken: Option<Error>,

    pub(super) id: BackendId,
    pub(super) operator: Arc<str>,
    pub(super) subtask: Subtask,
    pub(super) key_groups: u32,
    pub(super) link: Arc<Link>,

    last_barrier: Option<u64>,
    checkpointed: SequenceNumber,
}

impl Core {
    /// An empty backend, of which the writer and the materializer have not heard yet.
    pub(super) fn new(
        link: Arc<Link>,
        id: BackendId,
        operator: Arc<str>,
        subtask: Subtask,
    ) -> Self {
        link.budget.backends.fetch_add(1, Ordering::Relaxed);
        Self {
            entries: Entries::new(
                id,
                subtask.groups(link.key_groups),
                Tree::new(link.store.clone(), operator.clone()),
            ),
            scratch: Scratch::default(),
            batch: Batch::default(),
            catalog: Catalog::new(),
            operator_states: OperatorStates::default(),
            clock: BackendClock::new(link.clock.clone()),
            next_element: 0,
            maintenance: Maintenance::default(),
            broken: None,
            id,
            operator,
            subtask,
            key_groups: link.key_groups,
            last_barrier: link.restored_id,
            checkpointed: RESTORED,
            link,
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        self.link.executor.check()?;
        self.broken.clone().map_or(Ok(()), Err)
    }

    pub(super) fn checkpoint(&mut self, id: u64) -> PendingCheckpoint {
        let (mut waiter, pending) = Waiter::new(id, &self.link.executor);
        let in_order = match self.last_barrier {
            Some(last) if id <= last => Err(Error::invalid(format_args!(
                "checkpoint {id} comes after checkpoint {last}: ids must rise"
            ))),
            _ => self.check(),
        };
        if let Err(cause) = in_order {
            waiter.fail(&cause);
            return pending;
        }
        if self.last_barrier.replace(id) == self.link.restored_id {
            self.warn_of_unopened_states();
        }
        let batch = self.take_batch(true);
        let partition = Some(self.partition());
        waiter.batch_taken_at = Some(tokio::time::Instant::now());
        self.link.tell(Message::Barrier { id, partition, batch: batch.clone(), waiter });
        batch.into_iter().for_each(|batch| self.link.memtable.send(Command::Write(batch)));
        // A busy backend cleans up as it writes, and is not held at its barrier for that.
        let was_busy = std::mem::take(&mut self.maintenance.has_swept);
        if !was_busy && let Err(cause) = self.maintain() {
            self.link.executor.fail(cause);
        }
        pending
    }

    pub(super) fn decline(&mut self, id: u64) {
        if self.last_barrier < Some(id) {
            self.last_barrier = Some(id);
            self.link.tell(Message::Declined(self.id, id));
        }
    }

    pub(super) fn finish(&mut self) -> Result<()> {
        self.check()?;
        self.send_batch(false);
        let partition = self.partition();
        self.link.tell(Message::Finished(partition));
        Ok(())
    }

    /// The writer hears first, so that it never learns of a snapshot before a write batch that is
    /// in it. `is_requested` says that the upload schedule has asked for the batch.
    pub(super) fn send_batch(&mut self, is_requested: bool) {
        if let Some(batch) = self.take_batch(false) {
            self.link.tell(Message::WriteBatch { batch: batch.clone(), is_requested });
            self.link.memtable.send(Command::Write(batch));
        }
    }

    fn take_batch(&mut self, at_barrier: bool) -> Option<Arc<WriteBatch>> {
        let Link { budget, metrics, .. } = &*self.link;
        let mut stats = metrics.stats.lock();
        stats.lookups += std::mem::take(&mut self.entries.lookups);
        stats.misses += std::mem::take(&mut self.entries.misses);
        drop(stats);
        self.maintenance.reported_buffer_len = 0;
        let batch = self.entries.write_buffer.take_batch(at_barrier)?;
        budget.unlogged.add(batch.footprint());
        budget.unflushed.add(batch.footprint());
        Some(Arc::new(batch))
    }

    /// The sequence number of the last write batch.
    pub(super) fn get_sent_sequence(&self) -> SequenceNumber {
        self.entries.write_buffer.sequence() - 1
    }

    /// The sequence number that has all changes so far.
    pub(super) fn get_pending_sequence(&self) -> SequenceNumber {
        self.get_sent_sequence() + SequenceNumber::from(self.entries.write_buffer.bytes() > 0)
    }

    pub(super) fn is_changed(&self) -> bool {
        let awaited = self.link.signals.snapshot_awaits_checkpoint.load(Ordering::Relaxed);
        self.has_own_changes() || self.last_barrier.unwrap_or(0) < awaited
    }

    fn has_own_changes(&self) -> bool {
        self.get_pending_sequence() > self.checkpointed || self.operator_states.changed
    }

    fn partition(&mut self) -> Partition {
        self.checkpointed = self.get_sent_sequence();
        self.catalog.record_expired(&mut self.clock);
        self.publish_catalog();
        Partition {
            backend: self.id,
            operator: self.operator.clone(),
            subtask: self.subtask,
            carried: false,
            sequence: self.get_sent_sequence(),
            next_element: self.next_element,
            keyed: self.catalog.stored.clone(),
            operator_states: self.operator_states.for_marker(self.subtask),
        }
    }

    /// Tells the tree the names of its states, for the job's figures.
    pub(super) fn publish_catalog(&self) {
        *self.entries.tree.catalog.lock() = self.catalog.stored.clone();
    }

    fn warn_of_unopened_states(&self) {
        let states = self.unopened_states();
        if !states.is_empty() {
            let operator = &*self.operator;
            tracing::warn!(
                operator,
                ?states,
                "restored state is not open; it is kept until dropped"
            );
        }
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        let budget = &self.link.budget;
        budget.working.remove(self.maintenance.reported_bytes);
        budget.restorable.remove(self.maintenance.restorable);
        budget.backends.fetch_sub(1, Ordering::Relaxed);
        let changed_operator = self.has_own_changes().then(|| self.operator.clone());
        self.link.tell(Message::Dropped { backend: self.id, changed_operator });
    }
}
