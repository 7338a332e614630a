//! Drives a worker's sources, and agrees with the other workers on epochs and checkpoints.
//!
//! Any worker may end the open epoch, and tells all in a [`Report`]; the others follow when they
//! hear of it. Nobody waits for an answer. Once all have reported, operators get the epoch's
//! [`Tick`]. Worker 0 is the first to end an epoch with a barrier.

mod checkpoints;
mod input;
mod leader;
mod pacer;
mod reports;
mod stored_watermark;
mod window;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use checkpoints::Checkpoint;
pub(super) use input::{Input, Reader};
pub(super) use pacer::Pacer;
use reports::Report;
pub(super) use reports::Tick;
pub(super) use stored_watermark::StoredWatermark;
pub use window::Pacing;

use crate::runtime::CoordinatorOptions;
use crate::{Acknowledgement, ErrorKind};

/// The longest that a thread sleeps before it looks for a stop request or a failure.
pub(super) const HEARTBEAT: Duration = Duration::from_millis(50);

pub(super) struct Settings {
    /// In each process.
    pub workers: u32,
    pub checkpoints: CoordinatorOptions,
    pub pacing: Pacing,
    pub stop: Arc<AtomicBool>,
    pub watermark_reset: Option<u64>,
    /// Describes the options that change what is restored, which all processes must share.
    pub restore_options: String,
}

/// From one worker to all, itself included. Those of one sender stay in order.
#[derive(Clone, Serialize, Deserialize)]
enum Message {
    Report(Report),
    /// The sender has changes for this checkpoint.
    Needs(u64),
    /// The sender's process has its part of a checkpoint on the DFS.
    Durable(Acknowledgement),
    /// The sender's process knows that this checkpoint is complete, so its sinks commit.
    Complete(u64),
    Failed(u64, ErrorKind, String),
    /// The sender's operators produce no more output.
    Drained {
        has_unfired_timers: bool,
    },
    /// A checkpoint that has all output is complete in every process.
    Settle,
    /// The sender's sinks have committed all output.
    Settled,
    /// The last checkpoint is complete in every process.
    End,
}
