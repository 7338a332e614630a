//! The structures whose layout in format 1 differs from the current one, and their conversions.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use super::{
    BackendId, BackendSnapshot, Base, CheckpointAt, CheckpointName, Counts, Descriptor, Expired,
    Extent, Frame, Generation, GroupSnapshot, LogId, MarkerAt, OperatorState, Origin, Outcome,
    PackId, SegmentNumber, SequenceNumber,
};
use crate::key_group::{Group, Groups, Subtask};

#[derive(Deserialize)]
pub(crate) struct Start {
    generation: Generation,
    key_groups: u32,
    retained: Vec<CheckpointAt>,
    origin: Option<Origin>,
    went_back: bool,
}

impl From<Start> for super::Start {
    fn from(Start { generation, key_groups, retained, origin, went_back }: Start) -> Self {
        let went_back_in = went_back.then_some(generation);
        Self { generation, job_id: generation.id, key_groups, retained, origin, went_back_in }
    }
}

#[derive(Deserialize)]
pub(crate) struct Header {
    log: LogId,
    segment: SegmentNumber,
    durable_count: SegmentNumber,
    oldest_retained: Option<CheckpointName>,
    previous_marker: Option<MarkerAt>,
    markers: Vec<Marker>,
    frames: Vec<Frame>,
    blobs: Vec<Extent>,
    history: Vec<Outcome>,
}

impl From<Header> for super::Header {
    fn from(old: Header) -> Self {
        Self {
            log: old.log,
            segment: old.segment,
            durable_count: old.durable_count,
            oldest_retained: old.oldest_retained,
            previous_marker: old.previous_marker,
            markers: convert_all(old.markers),
            frames: old.frames,
            blobs: old.blobs,
            history: old.history,
        }
    }
}

#[derive(Deserialize)]
pub(crate) struct Savepoint {
    identity: Generation,
    checkpoint: CheckpointName,
    time_ms: u64,
    key_groups: u32,
    partitions: Vec<Partition>,
    manifest: Manifest,
}

impl From<Savepoint> for super::Savepoint {
    fn from(old: Savepoint) -> Self {
        let Savepoint { identity, checkpoint, time_ms, key_groups, partitions, manifest } = old;
        let (partitions, manifest) = (convert_all(partitions), manifest.into());
        Self { identity, checkpoint, time_ms, key_groups, partitions, manifest }
    }
}

#[derive(Deserialize)]
pub(crate) struct Manifest {
    backends: BTreeMap<BackendId, (SequenceNumber, BTreeMap<Group, Vec<Run>>)>,
    packs: BTreeMap<PackId, u64>,
}

/// Records in key order, with no index.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Run {
    _counts: Counts,
    pub blocks: Vec<Block>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub(crate) struct Block {
    pub pack: PackId,
    pub extent: Extent,
}

impl From<Manifest> for super::Manifest {
    fn from(Manifest { backends, packs }: Manifest) -> Self {
        let convert_group = |(group, v1_runs)| (group, GroupSnapshot { runs: Vec::new(), v1_runs });
        let backends = backends.into_iter().map(|(backend, (sequence, groups))| {
            let groups = groups.into_iter().map(convert_group).collect();
            (backend, BackendSnapshot { sequence, groups })
        });
        Self { backends: backends.collect(), packs }
    }
}

#[derive(Deserialize)]
struct Marker {
    id: u64,
    time_ms: u64,
    base: Base,
    partitions: Vec<Partition>,
}

impl From<Marker> for super::Marker {
    fn from(Marker { id, time_ms, base, partitions }: Marker) -> Self {
        Self { id, time_ms, base, partitions: convert_all(partitions), required: Vec::new() }
    }
}

#[derive(Deserialize)]
struct Partition {
    backend: BackendId,
    operator: Arc<str>,
    subtask: Subtask,
    carried: bool,
    sequence: SequenceNumber,
    next_element: u64,
    keyed: Vec<KeyedState>,
    operator_states: Vec<OperatorState>,
}

impl From<Partition> for super::Partition {
    fn from(old: Partition) -> Self {
        Self {
            backend: old.backend,
            operator: old.operator,
            subtask: old.subtask,
            carried: old.carried,
            sequence: old.sequence,
            next_element: old.next_element,
            keyed: Arc::new(convert_all(old.keyed)),
            operator_states: old.operator_states,
        }
    }
}

#[derive(Deserialize)]
struct KeyedState {
    descriptor: Arc<Descriptor>,
    groups: Groups,
}

impl From<KeyedState> for super::KeyedState {
    fn from(KeyedState { descriptor, groups }: KeyedState) -> Self {
        Self { descriptor, groups, expired: Expired::default(), canonical_parts: 0 }
    }
}

fn convert_all<Old: Into<New>, New>(items: Vec<Old>) -> Vec<New> {
    items.into_iter().map(Into::into).collect()
}
