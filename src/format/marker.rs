//! The record that says "checkpoint N is here", and all that it knows of each backend.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::record::StateId;
use super::{BackendId, SegmentNumber, SequenceNumber};
use crate::codec::Schema;
use crate::key_group::{Groups, Subtask};
use crate::{Error, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Marker {
    pub id: u64,
    /// When it was taken, in milliseconds since the Unix epoch.
    pub time_ms: u64,
    pub base: Base,
    pub partitions: Vec<Partition>,
    /// Operators whose state this writer has neither open nor carries. The checkpoint is complete
    /// only if other writers have them open.
    pub required: Vec<Arc<str>>,
}

impl Marker {
    /// The segments that a restore reads, if the marker is in `segment`: the log, and large
    /// operator state.
    pub fn segments(
        &self,
        segment: SegmentNumber,
    ) -> impl Iterator<Item = RangeInclusive<SegmentNumber>> {
        let states = self.partitions.iter().flat_map(|partition| &partition.operator_states);
        let logged = states.filter_map(|state| match state.items {
            Items::Logged { segment, .. } => Some(segment..=segment),
            Items::Inline(_) => None,
        });
        logged.chain(std::iter::once(self.base.replay_from.min(segment)..=segment))
    }
}

/// What a marker's log is replayed onto. It never moves back from one marker to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Base {
    /// The number of a snapshot by the same writer, or `None` for empty state.
    pub snapshot: Option<u64>,
    /// No earlier segment holds a write batch that the snapshot lacks.
    pub replay_from: SegmentNumber,
}

/// One backend at a checkpoint.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Partition {
    pub backend: BackendId,
    pub operator: Arc<str>,
    pub subtask: Subtask,
    /// Writer 0 did not open this operator, and keeps its state in case no other writer did.
    pub carried: bool,
    pub sequence: SequenceNumber,
    /// Above the number of every list element.
    pub next_element: u64,
    pub keyed: Arc<Vec<KeyedState>>,
    pub operator_states: Vec<OperatorState>,
}

impl Partition {
    pub fn descriptors(&self) -> impl Iterator<Item = &Descriptor> {
        let keyed = self.keyed.iter().map(|state| &*state.descriptor);
        keyed.chain(self.operator_states.iter().map(|state| &*state.descriptor))
    }
}

/// The types of a keyed state in some key groups. They can differ between groups when only some
/// subtasks have opened the state and migrated it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct KeyedState {
    pub descriptor: Arc<Descriptor>,
    pub groups: Groups,
    pub expired: Expired,
    /// The stored keys are known to be in the canonical form of key types that have this many
    /// sorted sets and floats.
    pub canonical_parts: u32,
}

/// The entries of a state with a TTL that had expired at a checkpoint. They stay expired under any
/// later TTL.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Expired {
    /// The entries that were written before this time.
    pub before_ms: u64,
    /// The clock's time when `before_ms` was computed.
    pub as_of_ms: u64,
}

impl Expired {
    /// Returns `before_ms`, lowered by as much as the clock was ahead of `now_ms`.
    #[inline]
    pub fn corrected_before_ms(self, now_ms: u64) -> u64 {
        self.before_ms.saturating_sub(self.as_of_ms.saturating_sub(now_ms))
    }
}

impl KeyedState {
    /// Whether a stored `value` of this state had expired at the checkpoint, for a reader whose
    /// clock is at `now_ms`.
    pub fn has_expired(&self, value: &[u8], now_ms: u64) -> bool {
        let written = value.first_chunk().filter(|_| self.descriptor.timestamps);
        written.is_some_and(|ms| u64::from_le_bytes(*ms) < self.expired.corrected_before_ms(now_ms))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct OperatorState {
    pub descriptor: Arc<Descriptor>,
    pub items: Items,
}

/// The encoded items of a list, or the keys and values of a map in turn.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Items {
    Inline(Arc<Vec<Bytes>>),
    /// A blob in the marker's own log.
    Logged {
        segment: SegmentNumber,
        blob: u32,
    },
}

/// What a state is. A schema is `None` where the kind has no such part.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Descriptor {
    pub name: String,
    pub kind: StateKind,
    pub key: Option<Schema>,
    pub namespace: Option<Schema>,
    pub map_key: Option<Schema>,
    pub value: Option<Schema>,
    /// Whether values start with the time at which they were written, for TTL.
    pub timestamps: bool,
}

impl Descriptor {
    /// A hash of the name, so that all subtasks agree on it, whose lowest bit is set unless the
    /// state has single values. A put of a value and a clear of a collection thus never have the
    /// same key, even if a dropped state's name is used again: the put would hide the clear.
    pub fn id(&self) -> StateId {
        use StateKind::{Aggregating, Reducing, Value};
        let hash = xxhash_rust::xxh3::xxh3_64(self.name.as_bytes()) as u32;
        let has_entries = !matches!(self.kind, Value | Reducing | Aggregating);
        (hash & !1 | u32::from(has_entries)).to_le_bytes()
    }
}

/// The kind of a state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StateKind {
    /// [`ValueState`](crate::state::ValueState).
    Value,
    /// [`ListState`](crate::state::ListState).
    List,
    /// [`MapState`](crate::state::MapState).
    Map,
    /// [`ReducingState`](crate::state::ReducingState).
    Reducing,
    /// [`AggregatingState`](crate::state::AggregatingState).
    Aggregating,
    /// [`Timers`](crate::state::Timers) in event time.
    EventTimers,
    /// [`Timers`](crate::state::Timers) in processing time.
    ProcessingTimers,
    /// An [`OperatorList`](crate::state::OperatorList) that is dealt out on rescale.
    SplitList,
    /// An [`OperatorList`](crate::state::OperatorList) that every subtask restores whole.
    UnionList,
    /// [`BroadcastState`](crate::state::BroadcastState).
    Broadcast,
}

impl fmt::Display for StateKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Value => "value state",
            Self::List => "list state",
            Self::Map => "map state",
            Self::Reducing => "reducing state",
            Self::Aggregating => "aggregating state",
            Self::EventTimers => "event-time timers",
            Self::ProcessingTimers => "processing-time timers",
            Self::SplitList => "split list state",
            Self::UnionList => "union list state",
            Self::Broadcast => "broadcast state",
        })
    }
}

/// Checks that each operator among `backends` has every one of its subtasks exactly once, and that
/// all `required` operators are among them.
pub(crate) fn check_coverage<'a>(
    backends: impl IntoIterator<Item = (&'a str, Subtask)>,
    required: impl IntoIterator<Item = &'a Arc<str>>,
) -> Result<()> {
    let mut operators: BTreeMap<&str, Vec<Subtask>> = BTreeMap::new();
    for (operator, subtask) in backends {
        operators.entry(operator).or_default().push(subtask);
    }
    if let Some(unopened) = required.into_iter().find(|name| !operators.contains_key(&***name)) {
        return Err(unopened_operator_error(unopened));
    }
    for (operator, mut open) in operators {
        open.sort();
        let count = open[0].count;
        if !open.iter().copied().eq((0..count).map(|index| Subtask { index, count })) {
            let open: Vec<_> = open.iter().map(Subtask::to_string).collect();
            return Err(Error::invalid(format_args!(
                "operator {operator:?} needs each of its subtasks open once, and has: {}",
                open.join(", ")
            )));
        }
    }
    Ok(())
}

pub(crate) fn unopened_operator_error(operator: &str) -> Error {
    Error::incompatible(format_args!(
        "operator {operator:?} has state, and nothing opens it: open it, or rename, drop or keep \
         its state with `JobBuilder::rename_operator`, `drop_operator` or `keep_operator`"
    ))
}
