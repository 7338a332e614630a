//! Output in two phases: staged at a barrier, and committed once the checkpoint is complete.

use futures::FutureExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Start, Task};
use crate::Result;
use crate::state::Spec;

/// One subtask's writer of output that readers see only when it is committed.
///
/// No method may wait: slow work goes into a [`Task`]. A task should retry through an outage,
/// since its error stops the job. A [`SinkDriver`](super::SinkDriver) makes the calls:
///
/// 1. On subtask 0, [`validate`](Self::validate). On all, [`open`](Self::open).
/// 2. On subtask 0 alone, once it is valid and one after the other: [`committed`](Self::committed),
///    [`commit`](Self::commit) of what *all* subtasks had pending in the restored checkpoint, and
///    [`discard`](Self::discard). No subtask is asked to commit anything else until that is over.
/// 3. From the start and all along, [`write`](Self::write) and [`stage`](Self::stage). Then
///    [`commit`](Self::commit), one at a time, in the order of the checkpoints.
pub trait Sink {
    /// What it takes.
    type Record;
    /// What a commit needs, and the checkpoint keeps: a staged file's name, or the records.
    type Staged: Serialize + DeserializeOwned + 'static;

    /// Says in a line where it writes, with no secrets. The workers of a timely job refuse each
    /// other if their descriptions differ.
    fn describe(&self) -> String {
        String::new()
    }

    /// Names what it needs for itself alone. A timely job refuses two sinks for which this is the
    /// same, unless it is empty.
    fn describe_exclusive_resource(&self) -> String {
        self.describe()
    }

    /// Adds a [migration](Spec::migrate_from) for each earlier type of [`Staged`](Self::Staged),
    /// with [`Pending::map`]. None is needed if the checkpoint has no pending batch.
    fn add_migrations(pending: Spec<Pending<Self::Staged>>) -> Spec<Pending<Self::Staged>>
    where
        Self: Sized,
    {
        pending
    }

    /// Checks that this job may write to the output and can commit its `pending` batches, and
    /// changes nothing. It may return what [`committed`](Self::committed) would. The timely runner
    /// also calls it in each process before it fences the running job.
    fn validate(&self, start: &Start, pending: &[Pending<Self::Staged>]) -> Task<Vec<Committed>> {
        let _ = (start, pending);
        std::future::ready(Ok(Vec::new())).boxed()
    }

    /// Called once, before all the methods below.
    fn open(&mut self, start: &Start) -> Result<()>;

    /// Whether it has room. After `false` it [wakes](Start::waker) the worker when it has.
    ///
    /// The runtime then holds its sources back. It still delivers barriers, and the records that
    /// are ahead of them, since it may take a checkpoint to make room.
    fn is_ready(&mut self) -> Result<bool>;

    /// Takes a record, also when it is not ready.
    fn write(&mut self, record: Self::Record) -> Result<()>;

    /// Ends the batch of the records written since the last call. The task gives what a commit
    /// needs, or `None` for an empty batch, once all that this refers to is durable. Whatever is
    /// staged outside the checkpoint must have [`Start::generation`] in its name.
    fn stage(&mut self) -> Task<Option<Self::Staged>>;

    /// Makes these batches visible, in order. Any of them may have been committed before, wholly or
    /// in part, by a run that died or that is still at it; readers must see each record once.
    fn commit(&mut self, batches: &[Pending<Self::Staged>]) -> Task<()>;

    /// Looks up the newest committed batch of each lineage in the output, or at least of
    /// [`Start::lineage`]. More do no harm.
    fn committed(&mut self) -> Task<Vec<Committed>>;

    /// Deletes what lower generations have staged. It must leave this and higher ones alone.
    fn discard(&mut self) -> Task<()>;
}

/// A batch that is staged, and not known to be committed. Its lineage, checkpoint and subtask
/// together are a name that no other committed batch has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pending<T> {
    /// A number for one unbroken history of output, in which checkpoint ids only rise. It
    /// lasts across restarts, and is new after a [requested](crate::Restored::requested) restore.
    pub lineage: u64,
    /// The checkpoint whose barrier ended the batch.
    pub checkpoint: u64,
    /// The index of the subtask that staged it.
    pub subtask: u32,
    /// The generation that staged it.
    pub generation: u64,
    /// What [`Sink::stage`] gave.
    pub staged: T,
}

impl<T> Pending<T> {
    /// Converts what is staged, for a [migration](Sink::add_migrations).
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Pending<U> {
        let Self { lineage, checkpoint, subtask, generation, staged } = self;
        Pending { lineage, checkpoint, subtask, generation, staged: convert(staged) }
    }
}

/// A batch that is in the output, by the fields that it had as a [`Pending`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Committed {
    /// Its [`Pending::lineage`].
    pub lineage: u64,
    /// Its [`Pending::checkpoint`].
    pub checkpoint: u64,
}
