//! What a connector is told when it is opened.

use std::task::Waker;

use futures::FutureExt;
use futures::future::BoxFuture;

use crate::job::RunInfo;
use crate::{Restored, Result, Subtask};

/// Work that goes on elsewhere. The worker polls it, so it must never block: get one from
/// [`Start::spawn`], or box the receiving end of a channel from a thread of your own.
pub type Task<T> = BoxFuture<'static, Result<T>>;

/// The circumstances in which one subtask of a connector starts.
#[derive(Clone)]
#[non_exhaustive]
pub struct Start {
    /// Which of the connector's parallel instances this is.
    pub subtask: Subtask,
    /// The run's [generation](crate::Job::generation). It is `u64::MAX` in a validation that comes
    /// before the run.
    pub generation: u64,
    /// The checkpoint that the job started from.
    pub restored: Option<Restored>,
    /// For a sink, the [lineage](super::Pending::lineage) that it has in that checkpoint.
    pub restored_lineage: Option<u64>,
    /// For a sink, the lineage of this run's batches.
    pub lineage: u64,
    /// Makes the worker poll this connector again.
    pub waker: Waker,
    /// For a sink, whether the restored checkpoint records that this lineage has committed output.
    pub(super) has_committed: bool,
    pub(super) operator: String,
    pub(crate) run: RunInfo,
}

impl Start {
    pub(crate) fn new(run: &RunInfo, operator: &str, subtask: Subtask, waker: Waker) -> Self {
        Self {
            subtask,
            generation: run.generation.number,
            restored: run.restored,
            restored_lineage: None,
            lineage: run.new_lineage(operator),
            waker,
            has_committed: false,
            operator: operator.to_owned(),
            run: run.clone(),
        }
    }

    /// Whether the user asked for the restored checkpoint, so that later output is repeated.
    pub(crate) fn is_roll_back(&self) -> bool {
        self.restored.is_some_and(|restored| restored.requested)
    }

    /// Starts `work` at once on the job's tokio runtime. It fails if the job stops first.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Task<T> {
        let executor = self.run.dfs.executor.clone();
        let mut task = async move { executor.run(work).await }.boxed();
        // The first poll is what spawns it.
        match (&mut task).now_or_never() {
            Some(outcome) => std::future::ready(outcome).boxed(),
            None => task,
        }
    }
}

impl std::fmt::Debug for Start {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Start({}, generation {})", self.subtask, self.generation)
    }
}
