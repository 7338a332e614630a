//! Input that can be read again from a position.

use std::task::Waker;

use futures::FutureExt;

use super::{Start, Task, UnderWay};
use crate::codec::Codec;
use crate::state::{OperatorList, Spec, States};
use crate::{Backend, Job, Result, Subtask};

/// One subtask's reader of an input that is made of *splits*: files, or a topic's partitions.
pub trait Source {
    /// What it yields.
    type Record;
    /// A split's name, and how far it has been read.
    type Position: Codec;

    /// Says in a line what it reads, with no secrets. The processes of a timely cluster refuse each
    /// other if their descriptions differ.
    fn describe(&self) -> String {
        String::new()
    }

    /// Adds a [migration](Spec::migrate_from) for each earlier type of [`Position`](Self::Position).
    fn add_migrations(positions: Spec<Self::Position>) -> Spec<Self::Position>
    where
        Self: Sized,
    {
        positions
    }

    /// Checks that the input can be read from `positions`, and changes nothing. The timely runner
    /// calls it in each process before it fences the running job.
    fn validate(&self, start: &Start, positions: &[Self::Position]) -> Task<()> {
        let _ = (start, positions);
        std::future::ready(Ok(())).boxed()
    }

    /// Called once, before all the methods below. `positions` are those of *all* subtasks in the restored checkpoint,
    /// whose number may have been another. Each subtask picks its own splits, by a rule that gives
    /// every split one owner. A split that has no position starts from its beginning.
    fn open(&mut self, start: &Start, positions: Vec<Self::Position>) -> Result<()>;

    /// Appends a bounded number of records to `batch`, without waiting for any.
    fn poll(&mut self, batch: &mut Vec<Self::Record>) -> Result<Polled>;

    /// A promise that later records have event times above this one, in milliseconds. `None`
    /// promises nothing.
    fn watermark(&self) -> Option<u64> {
        None
    }

    /// Whether it knows that it has read all that there is for now. Only then may its silence stop
    /// holding the watermark back: what waits behind an outage would come out late.
    fn is_caught_up(&self) -> bool {
        false
    }

    /// For checkpoint `id`: where each of this subtask's splits, finished ones too, stands after
    /// the records polled so far.
    ///
    /// A source that is caught up before its first record is also asked ahead of the barrier. If it
    /// has no position then, it has no split, and does not hold the watermark back.
    fn positions(&mut self, id: u64) -> Result<Vec<Self::Position>>;

    /// Checkpoint `id` is complete, so nothing before its positions will be read again. Calls may
    /// be left out, so correctness must not rest on them.
    fn complete(&mut self, id: u64) -> Result<()> {
        let _ = id;
        Ok(())
    }
}

/// What a poll of a [`Source`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polled {
    /// It got on, and may have more at once.
    Records,
    /// There is nothing now. The runtime asks again when [woken](Start::waker), or after a few
    /// milliseconds.
    Idle,
    /// There will be no more records than the batch now has.
    Finished,
}

/// Keeps a [`Source`]'s positions in checkpoints. A runtime has one for each subtask.
pub struct SourceDriver<S: Source> {
    source: S,
    backend: Backend<()>,
    positions: OperatorList<S::Position>,
    under_way: UnderWay,
    waker: Waker,
    finished: bool,
    next_checkpoint: u64,
    /// As of the last call of [`Source::positions`].
    has_splits: Option<bool>,
}

const POSITIONS: &str = "positions";

impl<S: Source> SourceDriver<S> {
    /// Opens the backend of `operator`, and `source` at the restored positions. `waker` must make
    /// the worker call [`poll`](Self::poll) or [`follow`](Self::follow).
    pub async fn open(
        job: &Job,
        operator: &str,
        subtask: Subtask,
        mut source: S,
        waker: Waker,
    ) -> Result<Self> {
        let mut backend = job.subtask_backend(operator, subtask).await?;
        let positions = Self::open_states(&mut backend.states())?;
        let start = Start::new(job.run_info(), operator, subtask, waker.clone());
        source.open(&start, positions.get(&backend)?)?;
        Ok(Self {
            source,
            backend,
            positions,
            under_way: UnderWay::default(),
            waker,
            finished: false,
            next_checkpoint: job.next_checkpoint_id(),
            has_splits: None,
        })
    }

    pub(crate) fn open_states(states: &mut States<()>) -> Result<OperatorList<S::Position>> {
        states.union_list(S::add_migrations(Spec::new(POSITIONS)))
    }

    /// Validates `source` against the checkpoint that a start would restore.
    #[cfg(feature = "timely")]
    pub(crate) fn validate(
        source: &S,
        preview: &crate::job::Preview,
        declarations: &crate::backend::Declarations,
        start: &Start,
    ) -> Result<Task<()>> {
        Ok(source.validate(start, &preview.read_list(&start.operator, declarations, POSITIONS)?))
    }

    /// Whether this subtask has any split to read. Ask once the source is
    /// [caught up](Source::is_caught_up): without a split, it should not hold the watermark back.
    pub fn has_splits(&mut self) -> Result<bool> {
        if self.has_splits.is_none() {
            self.has_splits = Some(!self.source.positions(self.next_checkpoint)?.is_empty());
        }
        Ok(self.has_splits == Some(true))
    }

    /// Appends the next records to `batch`. They belong before the next barrier.
    pub fn poll(&mut self, batch: &mut Vec<S::Record>) -> Result<Polled> {
        self.follow()?;
        let polled = if self.finished { Polled::Finished } else { self.source.poll(batch)? };
        self.finished = polled == Polled::Finished;
        Ok(polled)
    }

    /// Tells the source of complete checkpoints, without reading from it.
    pub fn follow(&mut self) -> Result<()> {
        self.under_way.newly_complete(&self.waker)?.map_or(Ok(()), |id| self.source.complete(id))
    }

    /// The source's [watermark](Source::watermark), and the end of time once it has finished.
    pub fn watermark(&self) -> Option<u64> {
        if self.finished { Some(u64::MAX) } else { self.source.watermark() }
    }

    /// Takes this subtask's part of checkpoint `id`. Call it for every checkpoint, also after the
    /// source has finished.
    pub fn barrier(&mut self, id: u64) -> Result<()> {
        let positions = self.source.positions(id)?;
        (self.has_splits, self.next_checkpoint) =
            (Some(!positions.is_empty()), id.saturating_add(1));
        self.positions.replace(&mut self.backend, positions)?;
        self.under_way.0.push_back(self.backend.checkpoint(id));
        Ok(())
    }

    /// The source itself.
    pub fn source(&self) -> &S {
        &self.source
    }
}
