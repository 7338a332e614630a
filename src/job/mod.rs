//! A job: everything that is checkpointed together, as one process sees it.

mod builder;
mod collector;
mod launch;
mod lead;
mod mapping;
mod prepared;
#[cfg(feature = "timely")]
mod preview;
mod run_info;
mod source;
mod state_sizes;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedSender;
use tokio_util::sync::CancellationToken;

pub use builder::JobBuilder;
use collector::Collector;
pub use lead::Ticket;
pub(crate) use prepared::PreparedJob;
#[cfg(feature = "timely")]
pub(crate) use preview::Preview;
pub(crate) use run_info::RunInfo;
pub(crate) use source::Source;

use crate::backend::{Core, Link};
use crate::changelog::Message;
use crate::checkpoint::Waiter;
use crate::codec::Key;
use crate::executor::closed;
use crate::format::BackendId;
use crate::lsm::Tree;
use crate::materialize::Request;
use crate::process::Process;
use crate::recovery::RestoredCheckpoint;
use crate::{
    Acknowledgement, Backend, CheckpointName, CheckpointRecord, Error, ErrorKind, Location,
    Options, PendingCheckpoint, Result, Stats, Subtask, protocol,
};

/// The most backends that one process may open.
pub const MAX_BACKENDS: u32 = BackendId::MAX as u32 / 2;

/// A running job, or one process's part of it. Clones are cheap and are the same job.
///
/// It has threads of its own, and its futures run on any executor: without one, use
/// [`block_on`](crate::block_on). Dropping the job and its backends stops it at once, as a crash
/// would; no complete checkpoint is lost by that.
#[derive(Clone)]
pub struct Job(Arc<Inner>);

struct Inner {
    link: Arc<Link>,
    process: Process,
    setup: JobBuilder,
    ticket: Ticket,
    writer: u32,
    run: RunInfo,
    /// The materializer lets it go once no backend can be opened any more.
    checkpoint: Weak<RestoredCheckpoint>,
    unopened: Mutex<BTreeSet<String>>,
    backends: AtomicU32,
    trees: Mutex<Vec<Weak<Tree>>>,
    scheduler: UnboundedSender<Request>,
    stop_scheduler: CancellationToken,
    collector: Arc<Collector>,
}

/// The checkpoint that a job started from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restored {
    /// Its name, in the job that took it.
    pub name: CheckpointName,
    /// When it was taken.
    pub time: SystemTime,
    /// Whether it was asked for, as an older checkpoint, a savepoint or another job's. Sinks may
    /// then find output that was committed after it.
    pub requested: bool,
}

impl Job {
    /// Begins to open the job at `location`: a directory, a URL or any [object
    /// store](Location::from_store).
    pub fn builder(location: impl Into<Location>) -> JobBuilder {
        JobBuilder::new(location.into())
    }

    /// The backend of an operator that is not parallel, with its restored state.
    ///
    /// The name identifies the operator across restarts. Open all backends before the first
    /// checkpoint. An operator that has no keys can use `()` for `K`.
    pub async fn backend<K: Key + ?Sized>(&self, operator: &str) -> Result<Backend<K>> {
        self.subtask_backend(operator, Subtask::ONLY).await
    }

    /// The backend of one subtask of a parallel operator. The number of subtasks may differ from
    /// that in the restored checkpoint.
    pub async fn subtask_backend<K: Key + ?Sized>(
        &self,
        operator: &str,
        subtask: Subtask,
    ) -> Result<Backend<K>> {
        let Inner { link, checkpoint, backends, collector, setup, .. } = &*self.0;
        crate::state::check_name(operator)?;
        setup.mapping.check_operator_name(operator)?;
        subtask.check(link.key_groups)?;
        let next = backends.try_update(Ordering::Relaxed, Ordering::Relaxed, |n| {
            (n < MAX_BACKENDS).then_some(n + 1)
        });
        let id = next.map_err(|_| {
            Error::invalid(format_args!("a process may open {MAX_BACKENDS} backends"))
        })?;
        let open = Core::open(
            link.clone(),
            id as BackendId,
            operator.into(),
            subtask,
            checkpoint.upgrade(),
        );
        let (dfs, generation) = (collector.dfs.clone(), self.0.ticket.start.generation);
        let mapping = setup.mapping.changes_states_of(operator).then(|| setup.mapping.clone());
        let name = operator.to_owned();
        let core = link.executor.run(async move {
            let mut core = protocol::or_fenced(&dfs, generation, open.await).await?;
            let Some(mapping) = mapping else { return Ok(core) };
            // The work below would otherwise wait for downloads on a thread that those need.
            let tree = core.entries.tree.clone();
            dfs.executor.until(|| tree.is_local()).await?;
            dfs.executor
                .compute(move || mapping.apply_to_backend(&name, &mut core).map(|()| core))
                .await
        });
        let mut core = core.await?;
        let JobBuilder { mapping, declared, coverage, .. } = setup;
        core.restrict_state_names(mapping.list_accepted_states(operator, declared, *coverage));
        self.0.trees.lock().push(Arc::downgrade(&core.entries.tree));
        let backend = Backend::new(core);
        self.0.unopened.lock().remove(operator);
        Ok(backend)
    }

    /// What was restored, or `None` if the job started empty.
    pub fn restored(&self) -> Option<Restored> {
        self.0.run.restored
    }

    /// The lowest id that this run's checkpoints may have.
    pub fn next_checkpoint_id(&self) -> u64 {
        self.0.link.restored_id.map_or(1, |id| id.saturating_add(1))
    }

    /// This run's number, which rises with each start. A sink can put it in the names of what it
    /// stages, to tell that from an earlier run's.
    pub fn generation(&self) -> u64 {
        self.0.ticket.start.generation.number
    }

    pub(crate) fn run_info(&self) -> &RunInfo {
        &self.0.run
    }

    pub(crate) fn process(&self) -> &Process {
        &self.0.process
    }

    /// The number of key groups, for a [`Router`](crate::Router).
    pub fn key_groups(&self) -> u32 {
        self.0.link.key_groups
    }

    /// The operators that were restored and that this process has not opened. No checkpoint
    /// completes unless each is open in another process, or [kept](JobBuilder::keep_operator).
    pub fn unopened_operators(&self) -> Vec<String> {
        self.0.unopened.lock().iter().cloned().collect()
    }

    /// Waits for checkpoint `id` without being one of its backends. In a process whose backends
    /// have all finished, or that has none, this is also what takes the checkpoint.
    pub fn checkpoint(&self, id: u64) -> PendingCheckpoint {
        let link = &self.0.link;
        let (waiter, pending) = Waiter::new(id, &link.executor);
        if Some(id) <= link.restored_id {
            waiter.fail(&Error::invalid(format_args!(
                "checkpoint {id} is not after the restored one"
            )));
        } else {
            link.tell(Message::Barrier { id, partition: None, batch: None, waiter });
        }
        pending
    }

    /// What the other processes of a job of [several](JobBuilder::writers) need to
    /// [join](JobBuilder::join) this run.
    pub fn ticket(&self) -> Ticket {
        self.0.ticket.clone()
    }

    /// Which of the job's processes this is, from 0.
    pub fn writer(&self) -> u32 {
        self.0.writer
    }

    /// Counts another process's part of a checkpoint. With the parts of all, the checkpoint is
    /// complete here too, and older ones can be deleted. Repeats and losses do no harm.
    pub fn acknowledge(&self, part: Acknowledgement) -> Result<()> {
        let claim = &self.0.ticket.claim;
        if part.log.generation != claim.generation || part.writer() >= claim.writers {
            return Err(Error::invalid("the acknowledgement is from another run of the job"));
        }
        self.0.link.tell(Message::Acknowledged(part));
        self.0.link.executor.check()
    }

    /// Takes a snapshot of all changes that the backends have handed over, and waits until it is on
    /// the DFS. The log behind it is deleted once the retained checkpoints are newer. No backend
    /// can be opened afterwards.
    pub async fn materialize(&self) -> Result<()> {
        self.0.link.ask(Message::Materialize).await
    }

    /// How long a restore of this process would take with `span` of log to replay, at the pace at
    /// which the log was last written. [`Stats::estimated_restore`] is for the log that there is.
    pub fn estimate_restore(&self, span: Duration) -> Duration {
        self.process().estimator.get_model().after(span)
    }

    /// Sets [`Options::materialize_interval`] for this process, in place of any restore target.
    pub fn set_materialize_interval(&self, interval: Duration) -> Result<()> {
        crate::options::check_duration("materialize_interval", interval)?;
        self.0
            .scheduler
            .send(Request::Interval(interval))
            .map_err(|_| self.0.link.executor.failure())
    }

    /// The options that it was opened with.
    pub fn options(&self) -> &Options {
        &self.0.setup.options
    }

    pub(crate) fn dfs(&self) -> &crate::dfs::Dfs {
        &self.0.collector.dfs
    }

    /// What this process has done so far.
    pub fn stats(&self) -> Stats {
        let trees = Vec::from_iter(self.0.trees.lock().iter().filter_map(Weak::upgrade));
        Stats { states: state_sizes::measure(&trees), ..self.process().get_stats() }
    }

    /// The last 4,096 checkpoints that completed or failed in this process, oldest first.
    pub fn history(&self) -> Vec<CheckpointRecord> {
        self.process().metrics.history.lock().records.clone().into()
    }

    pub(crate) fn labels(&self) -> crate::metrics::Labels {
        [("location", self.dfs().location.to_string()), ("writer", self.writer().to_string())]
    }

    /// Resolves when the job stops, with the cause: it was fenced or closed, or its local store
    /// failed. An unreachable DFS does not stop it.
    pub async fn stopped(&self) -> Error {
        self.0.link.executor.stopped().await
    }

    /// Finishes the checkpoints that all local backends have taken, deletes what is no longer
    /// needed, and stops. It takes no checkpoint itself, and waits at most the checkpoint timeout.
    pub async fn close(self) -> Result<()> {
        let (job, link) = (self.0.clone(), &self.0.link);
        let finish = async move {
            job.link.ask(Message::Close).await?;
            job.stop_scheduler.cancel();
            // The checkpoints are safe by now, and the next run does what fails here.
            let _ = job.collector.collect().await;
            Ok(())
        };
        let timeout = self.0.setup.options.checkpoint_timeout;
        let closing = link.executor.run(async move {
            let timed_out =
                || Error::new(ErrorKind::Unavailable, "the log was not written in time to close");
            tokio::time::timeout(timeout, finish).await.map_err(|_| timed_out())?
        });
        let result = closing.await;
        link.executor.fail(closed());
        link.local.lock().take();
        result
    }
}

impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (location, generation) = (&self.0.collector.dfs.location, self.generation());
        write!(f, "Job({location}, generation {generation}, writer {})", self.writer())
    }
}
