//! The two-phase commit and its recovery, written once for all sinks and runtimes.

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

use futures::FutureExt;

use super::{Committed, Pending, Sink, Start, Task, UnderWay};
use crate::protocol::or_fenced;
use crate::state::{OperatorList, Spec, States};
use crate::{Backend, Error, Job, Result, Subtask};

/// Ties a [`Sink`] to checkpoints. A runtime has one for each subtask. It passes on records and
/// barriers, and calls [`poll`](Self::poll) when woken; the driver sees by itself which checkpoints
/// are complete.
pub struct SinkDriver<S: Sink> {
    sink: S,
    start: Start,
    backend: Backend<()>,
    states: SinkStates<S::Staged>,
    has_committed: bool,
    /// Barriers that the backend takes once their batches are durable.
    staging: VecDeque<(u64, Task<Option<S::Staged>>)>,
    /// In the order of their checkpoints.
    pending: Vec<Pending<S::Staged>>,
    under_way: UnderWay,
    complete: Option<u64>,
    step: Step,
    written: bool,
}

const PENDING: &str = "pending";
const LINEAGE: &str = "lineage";
const HAS_COMMITTED: &str = "has committed";

pub(crate) struct SinkStates<T> {
    pending: OperatorList<Pending<T>>,
    /// Subtask 0 has the only item.
    lineage: OperatorList<u64>,
    has_committed: OperatorList<bool>,
}

/// What the sink is doing besides staging. The first four are recovery.
enum Step {
    Validate(Task<()>),
    CheckProgress(Task<()>),
    Recommit(Task<()>),
    Discard(Task<()>),
    Rest,
    /// Of that many pending batches.
    Commit(usize, Task<()>),
    Failed(Error),
}

impl<S: Sink> SinkDriver<S> {
    /// Opens the backend of `operator`, and `sink`. Recovery goes on in the background. `waker`
    /// must make the worker call [`poll`](Self::poll).
    pub async fn open(
        job: &Job,
        operator: &str,
        subtask: Subtask,
        mut sink: S,
        waker: Waker,
    ) -> Result<Self> {
        let mut backend = job.subtask_backend(operator, subtask).await?;
        let states = Self::open_states(&mut backend.states())?;
        let start = Start::new(job.run_info(), operator, subtask, waker);
        let start =
            inherit(start, states.lineage.get(&backend)?, states.has_committed.get(&backend)?);
        // One subtask recovers for all, so that none discards what another has yet to commit. It
        // takes no barrier meanwhile, which keeps the others from committing.
        let recovers = subtask.index == 0;
        states.lineage.replace(&mut backend, recovers.then_some(start.lineage))?;
        let mut pending = if recovers { states.pending.get(&backend)? } else { Vec::new() };
        pending.sort_by_key(|batch| (batch.checkpoint, batch.subtask));
        let step = match recovers {
            true => Step::Validate(check_committed(&start, sink.validate(&start, &pending))),
            false => Step::Rest,
        };
        sink.open(&start)?;
        let mut driver = Self {
            sink,
            has_committed: start.has_committed,
            start,
            backend,
            states,
            staging: VecDeque::new(),
            pending,
            under_way: UnderWay::default(),
            complete: None,
            step,
            written: false,
        };
        driver.poll().map(|()| driver)
    }

    pub(crate) fn open_states(states: &mut States<()>) -> Result<SinkStates<S::Staged>> {
        Ok(SinkStates {
            pending: states.union_list(S::add_migrations(Spec::new(PENDING)))?,
            lineage: states.union_list(LINEAGE)?,
            has_committed: states.union_list(HAS_COMMITTED)?,
        })
    }

    /// Validates `sink` against the checkpoint that a start would restore. A job that is running
    /// commits output beyond `preview`, so what is found is compared with a later one if need be.
    #[cfg(feature = "timely")]
    pub(crate) async fn validate(
        sink: &S,
        preview: &crate::job::Preview,
        declarations: &crate::backend::Declarations,
        start: &Start,
        get_later_preview: impl AsyncFnOnce() -> Result<crate::job::Preview>,
    ) -> Result<()> {
        let operator = &start.operator;
        let get_start = |preview: &crate::job::Preview| -> Result<Start> {
            Ok(inherit(
                Start::new(&preview.run, operator, start.subtask, start.waker.clone()),
                preview.read_list(operator, declarations, LINEAGE)?,
                preview.read_list(operator, declarations, HAS_COMMITTED)?,
            ))
        };
        let (start, pending) =
            (get_start(preview)?, preview.read_list(operator, declarations, PENDING)?);
        let committed = sink.validate(&start, &pending).await?;
        match check_progress(&start, &committed) {
            Ok(()) => Ok(()),
            Err(_) => check_progress(&get_start(&get_later_preview().await?)?, &committed),
        }
    }

    /// Whether the sink [has room](Sink::is_ready). If not, hold the sources back.
    pub fn is_ready(&mut self) -> Result<bool> {
        self.sink.is_ready()
    }

    /// Passes on a record, which belongs before the next barrier.
    pub fn write(&mut self, record: S::Record) -> Result<()> {
        self.written = true;
        self.sink.write(record)
    }

    /// Starts this subtask's part of checkpoint `id`. Later records may follow at once.
    pub fn barrier(&mut self, id: u64) -> Result<()> {
        self.written = false;
        self.staging.push_back((id, self.sink.stage()));
        self.poll()
    }

    /// Does what has become possible, without waiting. An error is final: stop the job.
    pub fn poll(&mut self) -> Result<()> {
        self.advance().inspect_err(|error| self.step = Step::Failed(error.clone()))
    }

    /// Whether recovery is over, every barrier is taken and every record is committed. A job that
    /// ends takes checkpoints until one is complete, and then polls until this holds. One more
    /// checkpoint then records that nothing is pending.
    pub fn is_settled(&self) -> bool {
        let is_empty = !self.written && self.staging.is_empty() && self.pending.is_empty();
        is_empty && matches!(self.step, Step::Rest)
    }

    /// The sink itself.
    pub fn sink(&self) -> &S {
        &self.sink
    }

    fn advance(&mut self) -> Result<()> {
        while self.next_step()? {}
        if matches!(self.step, Step::Rest | Step::Commit(..)) {
            self.take_barriers()?;
            self.complete = self.complete.max(self.under_way.newly_complete(&self.start.waker)?);
            while self.next_step()? {}
        }
        Ok(())
    }

    /// Says whether the step has changed.
    fn next_step(&mut self) -> Result<bool> {
        let waker = &self.start.waker;
        self.step = match &mut self.step {
            Step::Validate(task) => {
                let Some(()) = outcome(task, waker)? else { return Ok(false) };
                Step::CheckProgress(check_committed(&self.start, self.sink.committed()))
            }
            Step::CheckProgress(task) => {
                let Some(()) = outcome(task, waker)? else { return Ok(false) };
                Step::Recommit(self.sink.commit(&self.pending))
            }
            Step::Recommit(task) => {
                let Some(()) = outcome(task, waker)? else { return Ok(false) };
                self.has_committed |=
                    self.pending.drain(..).any(|b| b.lineage == self.start.lineage);
                Step::Discard(self.sink.discard())
            }
            Step::Discard(task) => {
                let Some(()) = outcome(task, waker)? else { return Ok(false) };
                Step::Rest
            }
            Step::Rest => {
                match self.pending.partition_point(|b| Some(b.checkpoint) <= self.complete) {
                    0 => return Ok(false),
                    due => Step::Commit(due, self.sink.commit(&self.pending[..due])),
                }
            }
            Step::Commit(count, task) => {
                let Some(()) = outcome(task, waker)? else { return Ok(false) };
                self.pending.drain(..*count);
                self.has_committed = true;
                Step::Rest
            }
            Step::Failed(error) => return Err(error.clone()),
        };
        Ok(true)
    }

    fn take_barriers(&mut self) -> Result<()> {
        while let Some((id, task)) = self.staging.front_mut() {
            let Some(staged) = outcome(task, &self.start.waker)? else { break };
            let (lineage, checkpoint) = (self.start.lineage, *id);
            let (subtask, generation) = (self.start.subtask.index, self.start.generation);
            self.staging.pop_front();
            self.pending.extend(staged.map(|staged| Pending {
                lineage,
                checkpoint,
                subtask,
                generation,
                staged,
            }));
            self.states.pending.replace(&mut self.backend, &self.pending)?;
            self.states
                .has_committed
                .replace(&mut self.backend, self.has_committed.then_some(true))?;
            self.under_way.0.push_back(self.backend.checkpoint(checkpoint));
        }
        Ok(())
    }
}

/// Completes `start` with the restored items of a sink's states.
fn inherit(mut start: Start, lineages: Vec<u64>, has_committed: Vec<bool>) -> Start {
    start.restored_lineage = lineages.first().copied();
    if let Some(lineage) = start.restored_lineage.filter(|_| !start.is_roll_back()) {
        (start.lineage, start.has_committed) = (lineage, !has_committed.is_empty());
    }
    start
}

fn check_committed(start: &Start, committed: Task<Vec<Committed>>) -> Task<()> {
    let start = start.clone();
    Box::pin(async move {
        let Err(refusal) = committed.await.and_then(|found| check_progress(&start, &found)) else {
            return Ok(());
        };
        // To a run that is slow to start, its successor's output looks like lost checkpoints.
        let run = start.run.clone();
        start.spawn(async move { or_fenced(&run.dfs, run.generation, Err(refusal)).await }).await
    })
}

/// Refuses output that is committed beyond the restored checkpoint. The loss of a log's last
/// objects looks like a crash, except that their output is there.
fn check_progress(start: &Start, committed: &[Committed]) -> Result<()> {
    let is_new_sink = start.restored_lineage.is_none() && !start.is_roll_back();
    let own = committed.iter().filter(|batch| is_new_sink || batch.lineage == start.lineage);
    let Some(newest) = own.map(|batch| batch.checkpoint).max() else { return Ok(()) };
    let cause = match start.restored {
        Some(restored) if restored.requested => format!(
            "the job has already been rolled back to {}, and has lost its later checkpoints",
            restored.name
        ),
        Some(restored) if !is_new_sink && newest <= restored.name.id => return Ok(()),
        Some(restored) if !is_new_sink => format!("the job is back at {}", restored.name.id),
        _ => "this job has no checkpoint that wrote it".into(),
    };
    Err(Error::damaged(format_args!(
        "output is committed up to checkpoint {newest}, but {cause}, so going on would repeat \
         output: bring the lost checkpoints back, start afresh with an empty output, or roll back \
         on purpose by starting from a savepoint at a new location"
    )))
}

fn outcome<T>(task: &mut Task<T>, waker: &Waker) -> Result<Option<T>> {
    match task.poll_unpin(&mut Context::from_waker(waker)) {
        Poll::Ready(outcome) => outcome.map(Some),
        Poll::Pending => Ok(None),
    }
}
