//! The job's own runtimes, so that it works the same under any executor or none.

use std::cell::{Cell, RefCell};
use std::hash::{BuildHasher, RandomState};
use std::marker::PhantomData;
use std::sync::Arc;

use tokio::runtime::{Builder, Handle, Runtime};

use super::{Executor, closed};
use crate::{Error, Result};

/// Of each runtime, for compression and files. Tokio would add one at every new peak of load and
/// keep them all in turn, each with buffers of its own.
const BLOCKING_THREADS: usize = 8;

thread_local!(static SEEDED: RefCell<Option<fastrand::Rng>> = const { RefCell::new(None) });
thread_local!(static RESTORES_LAZILY: Cell<bool> = const { Cell::new(false) });

/// Makes jobs on this thread replayable, for simulation tests, until the guard is dropped.
///
/// They start no threads: all work runs on the current tokio runtime, which should be a
/// single-threaded one with paused time, and their random ids come from `seed`. Since nothing may
/// block there, back-pressure reaches a worker only through
/// [`Backend::ready`](crate::Backend::ready), and a backend opens only when its state is downloaded.
pub fn deterministic(seed: u64) -> Deterministic {
    SEEDED.set(Some(fastrand::Rng::with_seed(seed)));
    Deterministic(PhantomData)
}

/// The guard of [`deterministic`].
#[must_use]
#[derive(Debug)]
pub struct Deterministic(PhantomData<*const ()>);

impl Deterministic {
    /// Sets whether backends open before their state is downloaded, as they do outside a simulation.
    /// A read that would wait for the DFS then starts its request and fails as
    /// [`Unavailable`](crate::ErrorKind::Unavailable), so repeat it after a sleep.
    pub fn set_lazy_restore(is_lazy: bool) {
        RESTORES_LAZILY.set(is_lazy);
    }

    pub(crate) fn restores_lazily() -> bool {
        RESTORES_LAZILY.get()
    }
}

impl Drop for Deterministic {
    fn drop(&mut self) {
        SEEDED.set(None);
        RESTORES_LAZILY.set(false);
    }
}

/// At most half of a runtime's blocking threads, which also have snapshots to serve.
pub(crate) fn count_spare_cores(inline: bool) -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    if inline { 0 } else { (cores - 1).min(BLOCKING_THREADS / 2) }
}

pub(crate) fn random_id() -> u64 {
    let seeded = SEEDED.with_borrow_mut(|rng| rng.as_mut().map(|rng| rng.u64(..)));
    // The standard hasher is keyed by the operating system, so racing processes differ.
    seeded.unwrap_or_else(|| RandomState::new().hash_one(0))
}

/// Keeps a process running. Dropping it stops all work at once, as a crash would.
pub(crate) struct Threads {
    executor: Arc<Executor>,
    runtimes: Vec<Runtime>,
}

impl Threads {
    pub(super) fn start(
        executor: impl FnOnce(Handle, Handle, bool) -> Executor,
    ) -> Result<(Arc<Executor>, Self)> {
        let (executor, runtimes) = if SEEDED.with_borrow(Option::is_some) {
            let current = Handle::try_current().map_err(Error::invalid)?;
            (executor(current.clone(), current, true), Vec::new())
        } else {
            let commit = runtime("tidelog-commit")?;
            let background = match runtime("tidelog-back") {
                Ok(background) => background,
                Err(cause) => {
                    commit.shutdown_background();
                    return Err(cause);
                }
            };
            let executor = executor(commit.handle().clone(), background.handle().clone(), false);
            (executor, vec![commit, background])
        };
        let executor = Arc::new(executor);
        Ok((executor.clone(), Self { executor, runtimes }))
    }
}

pub(crate) fn runtime(name: &str) -> Result<Runtime> {
    let runtime = Builder::new_multi_thread()
        .worker_threads(1)
        .max_blocking_threads(BLOCKING_THREADS)
        .thread_name(name)
        .enable_all()
        .build();
    runtime.map_err(Error::no_thread)
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.executor.fail(closed());
        // A plain drop would block, which panics on an async thread.
        self.runtimes.drain(..).for_each(Runtime::shutdown_background);
    }
}
