//! What a location holds, from its markers and manifests alone.

use std::collections::BTreeSet;
use std::time::SystemTime;

use futures::future::try_join;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::scan::snapshot_bytes;
use crate::codec::Schema;
use crate::dfs::{Dfs, Listed};
use crate::format::{CheckpointAt, Counts, Descriptor, Items, Object, ObjectPrefix};
use crate::job::Source;
use crate::protocol::beside_live_job;
use crate::recovery::{Part, RestoredCheckpoint};
use crate::{CheckpointName, CheckpointRecord, Location, Result, StateKind};

const PARALLEL_CHECKPOINTS: usize = 8;

/// What [`inspect()`] found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Inspection {
    /// `None` for a savepoint.
    pub job: Option<JobInfo>,
    /// The number of key groups.
    pub key_groups: u32,
    /// How many log and snapshot objects are stored, needed or not.
    pub stored_objects: u64,
    /// Their total size.
    pub stored_bytes: u64,
    /// A job's retained checkpoints, oldest first, or the one that a savepoint holds.
    pub checkpoints: Vec<CheckpointInfo>,
}

/// The job at a location.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JobInfo {
    /// The newest run that has started.
    pub generation: u64,
    /// How many processes took its newest checkpoint, or 0 if it has none.
    pub writers: u32,
    /// The savepoint or other job that its first state came from.
    pub started_from: Option<String>,
    /// The last ten checkpoints that completed or failed in that run's writer 0, oldest first. A
    /// record is stored with the next log object, so the very last may be missing.
    pub history: Vec<CheckpointRecord>,
}

/// A complete checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CheckpointInfo {
    /// What [`go_back_to`](crate::JobBuilder::go_back_to) takes.
    pub name: CheckpointName,
    /// When it was taken.
    #[serde(with = "humantime_serde")]
    pub time: SystemTime,
    /// The size of its snapshot.
    pub snapshot_bytes: u64,
    /// How many log objects a restore replays.
    pub log_objects: u64,
    /// Their total size.
    pub log_bytes: u64,
    /// By name.
    pub operators: Vec<OperatorInfo>,
}

/// An operator in a checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OperatorInfo {
    /// The name that its backends are opened with.
    pub name: String,
    /// Its parallelism.
    pub subtasks: u32,
    /// The run that took the checkpoint did not open it, and only kept its state.
    pub unopened: bool,
    /// Its part of the snapshot.
    pub snapshot_bytes: u64,
    /// By name. A state that only some subtasks have migrated appears once for each type.
    pub states: Vec<StateInfo>,
}

/// A state of an operator. A type is `None` where the kind has no such part.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StateInfo {
    /// The name that it is opened with.
    pub name: String,
    /// Its kind.
    pub kind: StateKind,
    /// The type of its keys.
    pub key: Option<String>,
    /// The type of its namespaces.
    pub namespace: Option<String>,
    /// The type of a map's keys.
    pub map_key: Option<String>,
    /// The type of its values.
    pub value: Option<String>,
    /// Whether it has a time to live.
    pub ttl: bool,
    /// Its size over all subtasks, before compression. For keyed state that is its size in the
    /// snapshot, as in [`StateSize`](crate::StateSize). A snapshot of format 1 does not record it.
    pub bytes: Option<u64>,
    /// For keyed state, its entries in the snapshot.
    pub entries: Option<u64>,
}

/// Describes the retained checkpoints or the savepoint at `location`, without reading keyed state.
pub async fn inspect(location: impl Into<Location>) -> Result<Inspection> {
    super::reading(super::MEMORY, location.into(), |reader| async move {
        beside_live_job(|| once(&reader.dfs)).await
    })
    .await
}

async fn once(dfs: &Dfs) -> Result<Inspection> {
    let source = Source::observe(dfs).await?;
    let (log, snapshots) =
        try_join(dfs.list(ObjectPrefix::Logs), dfs.list(ObjectPrefix::AllSnapshots)).await?;
    let (key_groups, stored) = (source.key_groups(), [log, snapshots].concat());
    let (job, checkpoints) = match &source {
        Source::Savepoint(_) => {
            (None, vec![describe(&source.read_checkpoint(dfs, 0..0).await?, &stored)])
        }
        Source::Job(listing) => {
            let read = async |at: &CheckpointAt| {
                let checkpoint = RestoredCheckpoint::of_checkpoint(dfs, at, key_groups, 0..0).await;
                checkpoint.map(|checkpoint| describe(&checkpoint, &stored))
            };
            let reads: Vec<_> = listing.retained.iter().map(read).collect();
            let job = JobInfo {
                generation: listing.start.generation.number,
                writers: listing.retained.last().map_or(0, |at| at.markers().count() as u32),
                started_from: listing.start.origin.as_ref().map(|origin| origin.location.clone()),
                history: listing.history.iter().map(CheckpointRecord::from).collect(),
            };
            (Some(job), stream::iter(reads).buffered(PARALLEL_CHECKPOINTS).try_collect().await?)
        }
    };
    let stored_bytes = stored.iter().map(|listed| listed.size).sum();
    Ok(Inspection {
        job,
        key_groups,
        stored_objects: stored.len() as u64,
        stored_bytes,
        checkpoints,
    })
}

fn describe(checkpoint: &RestoredCheckpoint, stored: &[Listed]) -> CheckpointInfo {
    let logs = checkpoint.parts.iter().filter_map(|part| part.log.as_ref());
    let logs: BTreeSet<_> =
        logs.map(|(log, segments)| (*log, *segments.start(), *segments.end())).collect();
    let is_replayed = |listed: &&Listed| {
        logs.iter().any(|&(log, first, last)| {
            (Object::Segment(log, first)..=Object::Segment(log, last)).contains(&listed.object)
        })
    };
    let operators = checkpoint.parts.chunk_by(|a, b| a.partition.operator == b.partition.operator);
    CheckpointInfo {
        name: checkpoint.name,
        time: checkpoint.time(),
        snapshot_bytes: checkpoint.parts.iter().map(snapshot_bytes).sum(),
        log_objects: stored.iter().filter(is_replayed).count() as u64,
        log_bytes: stored.iter().filter(is_replayed).map(|listed| listed.size).sum(),
        operators: operators.map(describe_operator).collect(),
    }
}

fn describe_operator(parts: &[Part]) -> OperatorInfo {
    let mut descriptors: Vec<&Descriptor> = Vec::new();
    for descriptor in parts.iter().flat_map(|part| part.partition.descriptors()) {
        if !descriptors.contains(&descriptor) {
            descriptors.push(descriptor);
        }
    }
    descriptors.sort_by_key(|descriptor| &descriptor.name);
    let groups = || parts.iter().flat_map(|part| part.snapshot.groups.values());
    let has_counts = groups().all(|group| group.v1_runs.is_empty());
    let describe_state = |descriptor: &Descriptor| {
        let (id, is_keyed) = (descriptor.id(), descriptor.key.is_some());
        let states = groups().flat_map(|group| group.tables()).flat_map(|it| &it.metadata.states);
        let counts = (is_keyed && has_counts)
            .then(|| states.filter(|it| it.0 == id).map(|it| it.1).sum::<Counts>());
        let all = parts.iter().flat_map(|part| &part.partition.operator_states);
        let sizes = all.filter(|s| *s.descriptor == *descriptor).map(|state| match &state.items {
            Items::Inline(items) => items.iter().map(|item| item.len() as u64).sum(),
            Items::Logged { .. } => 0,
        });
        let show = |schema: &Option<Schema>| schema.as_ref().map(Schema::to_string);
        StateInfo {
            name: descriptor.name.clone(),
            kind: descriptor.kind,
            key: show(&descriptor.key),
            namespace: show(&descriptor.namespace),
            map_key: show(&descriptor.map_key),
            value: show(&descriptor.value),
            ttl: descriptor.timestamps,
            bytes: counts.map(|it| it.raw_bytes).or(sizes.reduce(|a: u64, b| a + b)),
            entries: counts.map(|it| it.puts),
        }
    };
    let first = &parts[0].partition;
    OperatorInfo {
        name: first.operator.to_string(),
        subtasks: first.subtask.count,
        unopened: first.carried,
        snapshot_bytes: parts.iter().map(snapshot_bytes).sum(),
        states: descriptors.into_iter().map(describe_state).collect(),
    }
}
