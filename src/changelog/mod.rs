//! The durable short-term log: from a backend's write buffer to durable segments on the DFS.

mod encode;
mod hedge;
mod schedule;
mod segments;
mod signals;
mod upload;
mod upload_model;
mod write_buffer;
mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) use signals::Signals;
pub(crate) use write_buffer::{WriteBatch, WriteBuffer};
pub(crate) use writer::{Event, Writer, WriterSetup};

use crate::Error;
use crate::checkpoint::{Acknowledgement, Reply, Unopened, Waiter};
use crate::format::{BackendId, Partition, SequenceNumber};
use crate::key_group::Subtask;

/// The writer's inbox. Write batches in it count against the memory budget, which bounds it.
pub(crate) type LogSender = tokio::sync::mpsc::UnboundedSender<Message>;

pub(crate) enum Message {
    Register {
        backend: BackendId,
        operator: Arc<str>,
        subtask: Subtask,
        reply: Reply<()>,
    },
    /// The materializer has been given the backend's restored state.
    Restored(BackendId),
    /// `is_requested` says that the upload schedule has asked for it.
    WriteBatch {
        batch: Arc<WriteBatch>,
        is_requested: bool,
    },
    /// A backend has reached a barrier, or the job itself has if there is no partition. The write
    /// batch comes in the same message so that it and the marker share an object.
    Barrier {
        id: u64,
        partition: Option<Partition>,
        batch: Option<Arc<WriteBatch>>,
        waiter: Waiter,
    },
    /// A backend takes no part in checkpoints up to this one.
    Declined(BackendId, u64),
    Finished(Partition),
    /// `changed_operator` is set if the backend had changes, which no checkpoint may leave out.
    Dropped {
        backend: BackendId,
        changed_operator: Option<Arc<str>>,
    },
    Acknowledged(Acknowledgement),
    /// Someone wants a snapshot now.
    Materialize(Reply<()>),
    Snapshot(Snapshot),
    /// An upload keeps failing.
    Trouble(Error),
    Close(Reply<()>),
}

/// A snapshot that is on the DFS.
pub(crate) struct Snapshot {
    pub number: Option<u64>,
    pub sequences: BTreeMap<BackendId, SequenceNumber>,
    /// Set for the snapshot of the restored state.
    pub unopened: Option<Unopened>,
    /// Those who asked for it.
    pub replies: Vec<Reply<()>>,
}
