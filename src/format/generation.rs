//! The two records that begin a generation.

use serde::{Deserialize, Serialize};

use super::{CheckpointName, Enveloped, Generation, LogId, SegmentNumber};

/// The most processes that a job may have.
pub(crate) const MAX_WRITERS: u32 = 4096;

/// Reserves a generation's number, and tells successors which logs to seal.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub generation: Generation,
    pub writers: u32,
    /// Another job has claimed this one's state, and no generation may follow.
    pub last: bool,
}

impl Claim {
    pub fn logs(&self) -> impl Iterator<Item = LogId> + use<> {
        let generation = self.generation;
        (0..self.writers).map(move |writer| generation.log(writer))
    }
}

impl Enveloped for Claim {
    const KIND: u8 = b'G';
    type V1 = Self;
}

/// Says that all earlier logs are sealed, and what was in them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Start {
    pub generation: Generation,
    /// The job's identity: a random number that each start copies from its predecessor.
    pub job_id: u64,
    pub key_groups: u32,
    /// Oldest first. The generation restored the last.
    pub retained: Vec<CheckpointAt>,
    /// Where the job's first state came from, if not from nothing.
    pub origin: Option<Origin>,
    /// The generation in which the user went back to the restored checkpoint, if none has
    /// completed since.
    pub went_back_in: Option<Generation>,
}

/// The savepoint or other job that a job was started from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Origin {
    /// For messages only: no reference leaves a location.
    pub location: String,
    /// Tells the source from whatever is put at its location later.
    pub identity: Generation,
}

impl Enveloped for Start {
    const KIND: u8 = b'S';
    type V1 = super::v1::Start;
}

/// A complete checkpoint, and where its markers are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CheckpointAt {
    pub generation: Generation,
    pub id: u64,
    /// By writer.
    pub segments: Vec<SegmentNumber>,
}

impl CheckpointAt {
    pub fn name(&self) -> CheckpointName {
        CheckpointName { generation: self.generation.number, id: self.id }
    }

    pub fn markers(&self) -> impl Iterator<Item = (LogId, SegmentNumber)> {
        (0..).map(|writer| self.generation.log(writer)).zip(self.segments.iter().copied())
    }
}
