//! The records in a file sink's output that have a content.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Enveloped, Generation};

/// Says which run of which job owns the output.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct OutputOwner {
    pub run: Generation,
    /// The job's location, for messages.
    pub location: String,
    /// The name of the sink.
    pub operator: String,
    /// Every lineage that has owned the output. The value is the newest checkpoint whose files
    /// were there when the output got its first owner record.
    pub lineages: BTreeMap<u64, Option<u64>>,
}

impl Enveloped for OutputOwner {
    const KIND: u8 = b'O';
    type V1 = Self;
}

/// The names of the staged files that an owner has deleted uncommitted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct DiscardedFiles(pub BTreeSet<String>);

impl Enveloped for DiscardedFiles {
    const KIND: u8 = b'D';
    type V1 = Self;
}
