//! Runs the tasks of one process, and stops them all at its first failure.

mod threads;
mod worker_thread;

use std::future::Future;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};

use event_listener::Event;
use futures::FutureExt;
use futures::channel::oneshot;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

#[cfg(feature = "ui")]
pub(crate) use threads::runtime;
pub use threads::{Deterministic, deterministic};
pub(crate) use threads::{Threads, count_spare_cores, random_id};
pub(crate) use worker_thread::WorkerThread;

use crate::clock::system_time_ms;
use crate::{Error, ErrorKind, Result};

pub(crate) struct Executor {
    /// For the log, which never queues behind anything else.
    pub commit: Handle,
    /// For snapshots, collection and restore.
    pub background: Handle,
    /// All work runs on the caller's one thread, so nothing may block. See [`deterministic`].
    pub inline: bool,
    failure: OnceLock<Error>,
    stop_hook: Mutex<Option<Box<dyn FnOnce() + Send>>>,
    stop: CancellationToken,
    progress: Event,
}

impl Executor {
    /// It runs until its [`Threads`] are dropped.
    pub fn start() -> Result<(Arc<Self>, Threads)> {
        Threads::start(|commit, background, inline| {
            let (failure, stop_hook, stop, progress) = Default::default();
            Self { commit, background, inline, failure, stop_hook, stop, progress }
        })
    }

    /// Has `hook` called once the failure is known, and before any task hears of it.
    pub fn set_stop_hook(&self, hook: impl FnOnce() + Send + 'static) {
        let mut stop_hook = self.stop_hook.lock();
        *stop_hook = self.failure.get().is_none().then(|| Box::new(hook) as _);
    }

    /// Stops all tasks. The first cause is the one that callers see.
    pub fn fail(&self, cause: Error) {
        if self.failure.set(cause.clone()).is_ok() && cause.kind() != ErrorKind::Closed {
            tracing::debug!(%cause, "the job has stopped");
        }
        self.stop_hook.lock().take().into_iter().for_each(|hook| hook());
        self.stop.cancel();
        self.notify();
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// The wall-clock time for what is stored, which a replayable run must not see.
    pub fn now_ms(&self) -> u64 {
        if self.inline { 0 } else { system_time_ms() }
    }

    /// Why a task went away without an answer.
    pub fn failure(&self) -> Error {
        self.check().err().unwrap_or_else(closed)
    }

    /// Sends a question to one of the process's tasks, and waits for the answer.
    pub async fn ask<T>(&self, send: impl FnOnce(oneshot::Sender<T>)) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        send(reply);
        match answer.await {
            Ok(answer) => Ok(answer),
            // The task that dropped the reply is about to stop the process, with the cause.
            Err(_) => Err(self.stopped().await),
        }
    }

    /// Waits for the process to stop, and says why it has.
    pub async fn stopped(&self) -> Error {
        self.until(|| false).await.err().unwrap_or_else(closed)
    }

    /// Wakes all who are in [`Self::until`].
    pub fn notify(&self) {
        self.progress.notify(usize::MAX);
    }

    /// Waits for a condition that comes true before a call of [`Self::notify`], or for failure.
    pub async fn until(&self, condition: impl Fn() -> bool) -> Result<()> {
        loop {
            let progress = self.progress.listen();
            self.check()?;
            if condition() {
                return Ok(());
            }
            progress.await;
        }
    }

    /// Starts a task that the job cannot live without: its error or panic stops the process.
    pub fn spawn(
        self: &Arc<Self>,
        on: &Handle,
        task: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        let executor = self.clone();
        on.spawn(async move {
            if let Err(cause) = executor.guard(task).await {
                executor.fail(cause);
            }
        });
    }

    /// Runs a task in the background for a caller on any executor, and ends it if the caller goes.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (executor, (answer, answered)) = (self.clone(), oneshot::channel());
        self.background.spawn(async move {
            let mut answer = answer;
            tokio::select! {
                biased;
                () = answer.cancellation() => {}
                result = executor.guard(task) => drop(answer.send(result)),
            }
        });
        answered.await.unwrap_or_else(|_| Err(self.failure()))
    }

    /// Runs work that computes or blocks, beside the runtime that the caller is on.
    pub async fn compute<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if self.inline {
            return work();
        }
        tokio::task::spawn_blocking(work).await.unwrap_or_else(|failure| {
            Err(if failure.is_panic() { panicked() } else { self.failure() })
        })
    }

    async fn guard<T>(&self, task: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.stop.cancelled() => Err(self.failure()),
            result = AssertUnwindSafe(task).catch_unwind() => result.unwrap_or_else(|_| Err(panicked())),
        }
    }
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the job is closed")
}

pub(crate) fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(panicked()))
}

pub(crate) fn panicked() -> Error {
    Error::new(ErrorKind::Local, "a background thread of tidelog panicked")
}
