//! A snapshot: a manifest that lists the sorted runs of each key group.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    BackendId, CheckpointName, Enveloped, Generation, PackId, Partition, SequenceNumber,
    TableMetadata, v1,
};
use crate::key_group::Group;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub backends: BTreeMap<BackendId, BackendSnapshot>,
    /// The size of each pack that a table is in.
    pub packs: BTreeMap<PackId, u64>,
}

impl Enveloped for Manifest {
    const KIND: u8 = b'M';
    type V1 = v1::Manifest;
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct BackendSnapshot {
    pub sequence: SequenceNumber,
    pub groups: BTreeMap<Group, GroupSnapshot>,
}

/// The sorted runs of one key group, oldest first. Each holds changes to those before it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct GroupSnapshot {
    /// Each run's tables are in key order, and no key is in a run twice.
    pub runs: Vec<Vec<PackedTable>>,
    /// A manifest of format 1 has these instead.
    #[serde(skip)]
    pub v1_runs: Vec<v1::Run>,
}

/// A table, and where it is on the DFS.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PackedTable {
    pub pack: PackId,
    pub offset: u64,
    pub metadata: TableMetadata,
}

impl GroupSnapshot {
    pub fn tables(&self) -> impl Iterator<Item = &PackedTable> {
        self.runs.iter().flatten()
    }

    pub fn v1_blocks(&self) -> impl Iterator<Item = &v1::Block> {
        self.v1_runs.iter().flat_map(|run| &run.blocks)
    }

    /// Returns how many bytes of the packs are this group's.
    pub fn stored_bytes(&self) -> u64 {
        let blocks = self.v1_blocks().map(|block| u64::from(block.extent.len));
        self.tables().map(|table| table.metadata.stored_len()).chain(blocks).sum()
    }
}

/// A checkpoint that needs no log: its partitions, and a snapshot at their sequence numbers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Savepoint {
    /// Names its packs. The number is 0, which no job uses.
    pub identity: Generation,
    /// The checkpoint that it was made from.
    pub checkpoint: CheckpointName,
    pub time_ms: u64,
    pub key_groups: u32,
    /// With all operator state inline.
    pub partitions: Vec<Partition>,
    pub manifest: Manifest,
}

impl Enveloped for Savepoint {
    const KIND: u8 = b'P';
    type V1 = super::v1::Savepoint;
}
