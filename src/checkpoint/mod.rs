//! From the backends' barriers to a complete checkpoint, and which checkpoints are retained. No I/O.

mod adoption;
mod bases;
mod outcome;
mod rounds;
mod stopwatch;
mod tracker;

use futures::channel::oneshot;

pub(crate) use adoption::{Adoption, Unopened};
pub(crate) use bases::Bases;
pub(crate) use outcome::Waiter;
pub use outcome::{Acknowledgement, Complete, PendingCheckpoint};
pub(crate) use rounds::Rounds;
pub(crate) use tracker::CheckpointTracker;

pub(crate) type Reply<T> = oneshot::Sender<crate::Result<T>>;
