//! A data object of the log: a header in an envelope, then the extents that it lists.

use serde::{Deserialize, Serialize};

use super::{
    BackendId, CheckpointName, Enveloped, Extent, LogId, Marker, Outcome, SegmentNumber,
    SequenceNumber,
};
use crate::key_group::Group;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Header {
    /// With `segment`, exposes an object that was copied to the wrong name.
    pub log: LogId,
    pub segment: SegmentNumber,
    /// How many segments were known to be durable when this one was sent.
    pub durable_count: SegmentNumber,
    /// The oldest retained checkpoint.
    pub oldest_retained: Option<CheckpointName>,
    /// The newest marker in an earlier segment, so that a reader need not scan for it.
    pub previous_marker: Option<MarkerAt>,
    /// In the order of their ids.
    pub markers: Vec<Marker>,
    /// In the order in which they are replayed. Offsets count from the end of the envelope.
    pub frames: Vec<Frame>,
    /// Operator state that is too large for a marker.
    pub blobs: Vec<Extent>,
    /// The last checkpoints that had ended when this was sent, oldest first.
    pub history: Vec<Outcome>,
}

impl Enveloped for Header {
    const KIND: u8 = b'L';
    type V1 = super::v1::Header;
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct MarkerAt {
    pub id: u64,
    pub segment: SegmentNumber,
}

/// The changes of one write batch to some neighbouring key groups.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Frame {
    pub backend: BackendId,
    pub sequence: SequenceNumber,
    /// Each key group, and how many bytes of records it has in the extent.
    pub groups: Vec<(Group, u32)>,
    pub extent: Extent,
}
