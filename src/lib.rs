//! A changelog state backend for stream processors.
//!
//! Every change to state goes to a log on a distributed file system, so a checkpoint only has to
//! flush the log's tail: one request, however large the state. In the background the changes are
//! flushed into a local store and into snapshots, behind which the log is deleted.
//!
//! ```
//! use tidelog::{Job, block_on};
//!
//! # let directory = tempfile::tempdir().unwrap();
//! # let location = directory.path();
//! for run in 1..=2 {
//!     // Restores the newest checkpoint, if there is one.
//!     let job = block_on(Job::builder(location).open())?;
//!     let mut backend = block_on(job.backend::<str>("totals"))?;
//!     let total = backend.value::<u64>("total")?;
//!
//!     let sum = total.update(&mut backend.key("alice"), |sum| sum.unwrap_or(0) + 10)?;
//!     assert_eq!(sum, run * 10);
//!
//!     backend.checkpoint(job.next_checkpoint_id()).wait()?;
//!     block_on(job.close())?;
//! }
//! # Ok::<(), tidelog::Error>(())
//! ```
//!
//! Start at [`Job`] and [`Backend`]; [`state`] has the kinds of state.

// Each group below imports only from the groups after it.
#[cfg(feature = "kafka")]
pub mod kafka;
#[cfg(feature = "timely")]
pub mod timely;

pub mod connect;
#[cfg(feature = "ui")]
pub mod monitor;
pub mod offline;
pub mod runtime;

#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod decoders;

mod job;
pub mod state;

mod backend;
mod cache;

mod materialize;
mod recovery;

mod lsm;

mod changelog;

mod checkpoint;
mod protocol;

mod dfs;

mod process;

mod estimate;
mod executor;
mod metrics;
pub mod store;

mod format;

mod allocator;
mod budget;
mod clock;
pub mod codec;
mod error;
mod key_group;
mod options;
mod short;

pub use self::metrics::{CheckpointRecord, StateSize, Stats};
pub use backend::{Backend, Keyed, MAX_KEY_BYTES, MAX_OPERATOR_STATE_BYTES, MAX_VALUE_BYTES};
pub use bytesize::ByteSize;
pub use checkpoint::{Acknowledgement, Complete, PendingCheckpoint};
pub use clock::{Clock, ManualClock};
pub use dfs::location::{Access, Location};
pub use error::{Error, ErrorKind, Result};
pub use executor::{Deterministic, deterministic};
pub use format::{CheckpointName, StateKind};
pub use job::{Job, JobBuilder, MAX_BACKENDS, Restored, Ticket};
pub use key_group::{MAX_KEY_GROUPS, Router, Subtask};
pub use object_store;
pub use options::Options;
/// Waits for a future on this thread, for programs that have no async runtime.
pub use pollster::block_on;

#[cfg(all(doctest, feature = "timely"))]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/storage.md")]
struct Storage;
