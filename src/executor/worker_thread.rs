//! A thread that handles its messages one at a time.

use std::sync::{Arc, mpsc};

use parking_lot::Mutex;

use super::{Executor, catch_panic};
use crate::{Error, Result};

/// Its sender bounds the queue: write batches count against the budget, and trees are queued once.
pub(crate) enum WorkerThread<M> {
    Thread(mpsc::Sender<M>),
    /// For a [deterministic](crate::deterministic) process: the sender does the work.
    Inline(Arc<Mutex<dyn FnMut(M) + Send>>),
}

impl<M: Send + 'static> WorkerThread<M> {
    /// An error or a panic in `handle` stops the process.
    pub fn start(
        executor: Arc<Executor>,
        name: &str,
        mut handle: impl FnMut(M) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let inline = executor.inline;
        let mut guarded = move |message| {
            let outcome = catch_panic(|| executor.check().and_then(|()| handle(message)));
            outcome.map_err(|cause| executor.fail(cause))
        };
        if inline {
            return Ok(Self::Inline(Arc::new(Mutex::new(move |message| _ = guarded(message)))));
        }
        let (sender, messages) = mpsc::channel();
        let work = move || messages.iter().try_for_each(guarded);
        std::thread::Builder::new().name(name.into()).spawn(work).map_err(Error::no_thread)?;
        Ok(Self::Thread(sender))
    }

    /// A thread that has gone has left its cause with the process.
    pub fn send(&self, message: M) {
        match self {
            Self::Thread(sender) => drop(sender.send(message)),
            Self::Inline(handle) => handle.lock()(message),
        }
    }
}

impl<M> Clone for WorkerThread<M> {
    fn clone(&self) -> Self {
        match self {
            Self::Thread(sender) => Self::Thread(sender.clone()),
            Self::Inline(handle) => Self::Inline(handle.clone()),
        }
    }
}
