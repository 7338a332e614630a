//! What is stored, and under which names. `design/formats.md` gives the bytes.
//!
//! Structures are encoded with postcard, so the order of fields and variants is part of the format.

mod envelope;
mod extent;
mod generation;
mod history;
mod log;
mod marker;
mod names;
mod output;
pub(crate) mod record;
mod snapshot;
pub(crate) mod sort;
mod table;
pub(crate) mod v1;

pub(crate) use envelope::{Enveloped, SEAL_LEN, envelope_len, is_seal, seal};
pub(crate) use extent::{Compressor, Effort, Extent, check_bytes, decompress_frame};
pub(crate) use generation::{CheckpointAt, Claim, MAX_WRITERS, Origin, Start};
pub(crate) use history::{Outcome, STORED_OUTCOMES};
pub(crate) use log::{Frame, Header, MarkerAt};
pub use marker::StateKind;
pub(crate) use marker::{
    Base, Descriptor, Expired, Items, KeyedState, Marker, OperatorState, Partition, check_coverage,
    unopened_operator_error,
};
pub use names::CheckpointName;
pub(crate) use names::{Generation, LogId, Object, ObjectPrefix, PackId};
pub(crate) use output::{DiscardedFiles, OutputOwner};
pub(crate) use snapshot::{BackendSnapshot, GroupSnapshot, Manifest, PackedTable, Savepoint};
pub(crate) use table::{Counts, TableId, TableMetadata};

/// A backend's number among those of its writer.
pub(crate) type BackendId = u16;

/// Numbers a backend's write batches. State at a sequence number holds all batches up to that one.
pub(crate) type SequenceNumber = u64;

/// The sequence number of the state that a backend starts from. Its first write batch has the next.
pub(crate) const RESTORED: SequenceNumber = 1;

/// An object's number in a writer's log.
pub(crate) type SegmentNumber = u64;
