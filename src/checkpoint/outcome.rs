//! What a caller waits on after a barrier, and what it learns.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::channel::oneshot;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Reply;
use crate::executor::Executor;
use crate::format::{CheckpointName, LogId};
use crate::key_group::Subtask;
use crate::{Error, Result};

/// Proof that a checkpoint is complete: every restore from now on starts from it or a later one,
/// so sinks may commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Complete(pub(super) CheckpointName);

impl Complete {
    /// The id that was given to the checkpoint.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Its name among all of the job's checkpoints.
    pub fn name(&self) -> CheckpointName {
        self.0
    }
}

/// One process's part of a checkpoint is durable. That does not make it complete: in a job of
/// several processes, pass this to [`Job::acknowledge`](crate::Job::acknowledge) in all others.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Acknowledgement {
    pub(crate) log: LogId,
    pub(crate) id: u64,
    pub(crate) backends: Vec<(Arc<str>, Subtask)>,
    pub(crate) required: Vec<Arc<str>>,
}

impl Acknowledgement {
    /// The checkpoint's id.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The writer that it comes from.
    pub fn writer(&self) -> u32 {
        self.log.writer
    }
}

/// A checkpoint under way. Await it on any executor, [poll](Self::try_wait) it, or
/// [block](Self::wait) on it. Dropping it does not stop the checkpoint.
///
/// After an error the checkpoint may still become complete, so roll nothing back.
#[must_use = "a sink may commit only once the checkpoint is complete"]
pub struct PendingCheckpoint {
    id: u64,
    durable: Answer<Acknowledgement>,
    complete: Answer<Complete>,
}

/// The writer's end of a [`PendingCheckpoint`].
pub(crate) struct Waiter {
    pub(super) durable: Option<Reply<Acknowledgement>>,
    pub(super) complete: Reply<Complete>,
    pub(super) began: Instant,
    /// When the backend had swapped its write buffer. `None` if it is no backend that waits.
    pub batch_taken_at: Option<Instant>,
}

impl Waiter {
    pub fn new(id: u64, executor: &Arc<Executor>) -> (Self, PendingCheckpoint) {
        let ((durable, is_durable), (complete, is_complete)) = (answer(executor), answer(executor));
        let pending = PendingCheckpoint { id, durable: is_durable, complete: is_complete };
        (
            Self { durable: Some(durable), complete, began: Instant::now(), batch_taken_at: None },
            pending,
        )
    }

    pub fn fail(self, cause: &Error) {
        let _ = self.durable.map(|durable| durable.send(Err(cause.clone())));
        let _ = self.complete.send(Err(cause.clone()));
    }
}

impl PendingCheckpoint {
    /// The id that was given to the checkpoint.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Blocks this thread until the checkpoint is complete.
    pub fn wait(self) -> Result<Complete> {
        pollster::block_on(self)
    }

    /// The outcome, if there is one yet.
    pub fn try_wait(&mut self) -> Option<Result<Complete>> {
        self.now_or_never()
    }

    /// Waits only for this process's part. A job of one process has no use for this.
    pub fn durable(&mut self) -> impl Future<Output = Result<Acknowledgement>> + Unpin + Send {
        &mut self.durable
    }
}

impl Future for PendingCheckpoint {
    type Output = Result<Complete>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.complete.poll_unpin(context)
    }
}

impl std::fmt::Debug for PendingCheckpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PendingCheckpoint").field("id", &self.id).finish_non_exhaustive()
    }
}

/// A reply that can be asked for again, and that is the job's failure if it never comes.
struct Answer<T> {
    receiver: oneshot::Receiver<Result<T>>,
    received: Option<Result<T>>,
    executor: Arc<Executor>,
}

fn answer<T>(executor: &Arc<Executor>) -> (Reply<T>, Answer<T>) {
    let (sender, receiver) = oneshot::channel();
    (sender, Answer { receiver, received: None, executor: executor.clone() })
}

impl<T: Clone + Unpin> Future for Answer<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        if let Some(received) = &self.received {
            return Poll::Ready(received.clone());
        }
        let reply = std::task::ready!(self.receiver.poll_unpin(context));
        let reply = reply.unwrap_or_else(|_| Err(self.executor.failure()));
        Poll::Ready(self.received.insert(reply).clone())
    }
}
