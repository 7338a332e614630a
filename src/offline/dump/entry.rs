//! From stored bytes to JSON, for each kind of state.

use bytes::Bytes;
use serde::Serialize;
use serde_json::Value;

use crate::codec::Schema;
use crate::format::record::{self, KeyParts};
use crate::format::{Descriptor, Partition};
use crate::{Error, Result, StateKind};

/// One value, list element, map entry or timer. A field is `None`, and left out when serialized,
/// where the kind has no such part. [`Schema::to_json`] says how types are shown.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Entry {
    /// The operator's name.
    pub operator: String,
    /// The state's name.
    pub state: String,
    /// The state's kind.
    pub kind: StateKind,
    /// For operator state, the index of the subtask that stored it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subtask: Option<u32>,
    /// For keyed state and timers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<Value>,
    /// For state that has namespaces.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<Value>,
    /// For map and broadcast state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub map_key: Option<Value>,
    /// For all but timers. Aggregating state shows its accumulator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<Value>,
    /// The time that a timer is set for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<u64>,
    /// For state with a TTL, when this was written, in milliseconds by the job's clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub written_ms: Option<u64>,
}

impl Entry {
    /// An item of an operator's list, or a key and a value of its map.
    pub(super) fn of_item(of: &Partition, state: &Descriptor, item: &[Bytes]) -> Result<Self> {
        Self::new(of, state, |entry| {
            entry.subtask = Some(of.subtask.index);
            entry.map_key = json(&state.map_key, item.first().map(|key| &key[..]))?;
            entry.value = json(&state.value, item.last().map(|value| &value[..]))?;
            Ok(())
        })
    }

    pub(super) fn of_record(
        of: &Partition,
        state: &Descriptor,
        key: &[u8],
        mut value: &[u8],
    ) -> Result<Self> {
        Self::new(of, state, |entry| {
            let KeyParts { mut key, mut namespace, mut name } =
                record::parse_key(key).ok_or_else(malformed)?;
            if matches!(state.kind, StateKind::EventTimers | StateKind::ProcessingTimers) {
                entry.time = Some(u64::from_be_bytes(pop_number(&mut name)?));
                key = record::pop_field(&mut name).ok_or_else(malformed)?;
                namespace = record::pop_field(&mut name).ok_or_else(malformed)?;
            }
            if state.timestamps {
                entry.written_ms = Some(u64::from_le_bytes(pop_number(&mut value)?));
            }
            entry.key = json(&state.key, Some(key))?;
            entry.namespace = json(&state.namespace, Some(namespace))?
                .filter(|shown| !(shown.is_null() && namespace.is_empty()));
            entry.map_key = json(&state.map_key, name.get(1..))?;
            entry.value = json(&state.value, Some(value))?;
            Ok(())
        })
    }

    fn new(
        of: &Partition,
        state: &Descriptor,
        fill: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Self> {
        let mut entry = Self {
            operator: of.operator.to_string(),
            state: state.name.clone(),
            kind: state.kind,
            subtask: None,
            key: None,
            namespace: None,
            map_key: None,
            value: None,
            time: None,
            written_ms: None,
        };
        fill(&mut entry).map_err(|cause| {
            cause.context(format_args!("operator {:?}, state {:?}", of.operator, state.name))
        })?;
        Ok(entry)
    }
}

fn json(schema: &Option<Schema>, bytes: Option<&[u8]>) -> Result<Option<Value>> {
    schema.as_ref().map(|schema| schema.to_json(bytes.ok_or_else(malformed)?)).transpose()
}

fn pop_number(bytes: &mut &[u8]) -> Result<[u8; 8]> {
    let (number, rest) = bytes.split_first_chunk().ok_or_else(malformed)?;
    *bytes = rest;
    Ok(*number)
}

fn malformed() -> Error {
    Error::damaged("an entry is malformed")
}
