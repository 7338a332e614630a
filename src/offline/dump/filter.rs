//! Which entries are selected, and which key groups have to be read for them.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Entry;
use crate::codec::{Codec, Schema};
use crate::format::Descriptor;
use crate::key_group::{Groups, group_of, overlap};
use crate::recovery::RestoredCheckpoint;
use crate::{Error, Result};

/// What [`dump`](super::dump()) selects. The default is everything.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Only this operator. One that does not exist is an error.
    pub operator: Option<String>,
    /// Only states of this name. One that does not exist is an error.
    pub state: Option<String>,
    /// Only this key: plain text such as `alice` or `42`, a UUID, or the JSON that a dump shows.
    /// For a string, an integer or bytes, only one key group is read.
    pub key: Option<String>,
}

pub(super) struct Selection {
    filter: Filter,
    /// All that the text of the key may mean.
    keys: Vec<Value>,
}

impl Selection {
    pub fn new(filter: Filter) -> Self {
        let meanings = |text: &String| {
            // A UUID is stored as bytes, which are shown in hex.
            let uuid = text.replace('-', "").to_lowercase();
            let uuid = (text.len() == 36 && uuid.len() == 32).then(|| uuid.into());
            [Some(text.as_str().into()), serde_json::from_str(text).ok(), uuid]
        };
        Self { keys: filter.key.iter().flat_map(meanings).flatten().collect(), filter }
    }

    pub fn has_state(&self, state: &Descriptor) -> bool {
        self.filter.state.as_ref().is_none_or(|name| *name == state.name)
            && (self.keys.is_empty() || state.key.is_some())
    }

    pub fn has_key(&self, entry: &Entry) -> bool {
        self.keys.is_empty() || entry.key.as_ref().is_some_and(|key| self.keys.contains(key))
    }

    /// Takes the parts and key groups that hold nothing selected out of the checkpoint.
    pub fn narrow(&self, checkpoint: &mut RestoredCheckpoint) -> Result<()> {
        if let Some(operator) = &self.filter.operator {
            check_known("operator", operator, checkpoint.operators())?;
            checkpoint.parts.retain(|part| *part.partition.operator == **operator);
        }
        if let Some(state) = &self.filter.state {
            let states = checkpoint.parts.iter().flat_map(|part| part.partition.descriptors());
            check_known("state", state, states.map(|state| &*state.name).collect())?;
        }
        for part in &mut checkpoint.parts {
            let selected = part.partition.keyed.iter().filter(|s| self.has_state(&s.descriptor));
            let ranges = selected.filter_map(|state| {
                let of_key = self.groups(state.descriptor.key.as_ref()?, checkpoint.key_groups);
                overlap(&of_key.unwrap_or(state.groups.clone()), &part.groups)
            });
            part.groups = ranges.reduce(span).unwrap_or_default();
            part.snapshot.groups.retain(|group, _| part.groups.contains(group));
            part.log.take_if(|_| part.groups.is_empty());
        }
        Ok(())
    }

    /// Where the key is, if that can be told. It tries the encodings of the common key types, and
    /// believes one that the schema decodes back to the same.
    fn groups(&self, schema: &Schema, key_groups: u32) -> Option<Groups> {
        fn encode(key: Option<impl Codec>) -> Option<Vec<u8>> {
            let mut bytes = Vec::new();
            key?.encode(&mut bytes).ok().map(|()| bytes)
        }
        let found = self.keys.iter().flat_map(|key| {
            let guesses = [
                encode(key.as_str().map(str::to_owned)),
                encode(key.as_str().and_then(|text| hex::decode(text).ok())),
                encode(key.as_u64()),
                encode(key.as_i64()),
            ];
            let is_right = |bytes: &Vec<u8>| schema.to_json(bytes).is_ok_and(|back| back == *key);
            guesses.into_iter().flatten().filter(is_right)
        });
        found.map(|bytes| group_of(&bytes, key_groups)).map(|group| group..group + 1).reduce(span)
    }
}

fn span(a: Groups, b: Groups) -> Groups {
    a.start.min(b.start)..a.end.max(b.end)
}

fn check_known(what: &str, name: &str, known: BTreeSet<&str>) -> Result<()> {
    if known.contains(name) {
        return Ok(());
    }
    let known = Vec::from_iter(known);
    Err(Error::invalid(format_args!("there is no {what} {name:?}: choose from {known:?}")))
}
