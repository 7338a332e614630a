//! Checks that a type's `Serialize` writes what its `Deserialize` reads.

use std::collections::HashSet;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::graph::{Graph, Names, Shape};
use super::{attempt, samples};
use crate::codec::wire;

/// Takes every part and every variant through a round trip, inside a value of the whole type.
pub fn check<T: Serialize + DeserializeOwned>(graph: &Graph) -> Result<(), String> {
    let mut checked = HashSet::new();
    for id in 0..graph.types.len() {
        for sample in samples::candidates(graph, id) {
            let surround = |inner: Vec<u8>, slot| samples::surround(graph, slot, &inner);
            if let Some(whole) = graph.enclosing(id).try_fold(sample, surround)
                && checked.insert(whole.clone())
            {
                attempt(|| round_trip::<T>(graph, &whole)).unwrap_or(Ok(()))?;
            }
        }
    }
    Ok(())
}

fn round_trip<T>(graph: &Graph, sample: &[u8]) -> Result<(), String>
where
    T: Serialize + DeserializeOwned,
{
    // Validation may reject the whole although it accepted each part.
    let Ok(value) = wire::read::<T>(sample) else { return Ok(()) };
    let (mut bytes, mut written) = (Vec::new(), Vec::new());
    wire::write_watched(&value, &mut bytes, |field| written.push(field))
        .map_err(|error| error.to_string())?;
    if bytes == sample {
        return Ok(());
    }
    if let Some(field) = written.iter().find(|&field| !is_read(graph, field)) {
        return Err(format!(
            "the field `{field}` is written but never read: remove `skip_deserializing` or `tag`, \
             or use `skip`"
        ));
    }
    // Other bytes are no fault as such: a type may normalize what it reads.
    let Err(error) = wire::read::<T>(&bytes) else { return Ok(()) };
    Err(match unwritten_field(graph, &written) {
        Some(field) => format!(
            "the field `{field}` is read but not written: remove `skip_serializing`, or use `skip`"
        ),
        None => format!(
            "it does not read what it writes ({error}): remove `skip_serializing`, \
             `skip_serializing_if` and `skip_deserializing`, put skipped variants last, \
             and give `serialize_with` a matching `deserialize_with`"
        ),
    })
}

fn structs(graph: &Graph) -> impl Iterator<Item = &[Names]> {
    graph.types.iter().filter_map(|this| match &this.shape {
        Shape::Struct { fields, .. } => Some(fields.as_slice()),
        _ => None,
    })
}

fn is_read(graph: &Graph, field: &str) -> bool {
    structs(graph).flatten().any(|names| names.contains(&field))
}

/// A field that is missing from a struct whose other fields were written.
fn unwritten_field(graph: &Graph, written: &[&str]) -> Option<String> {
    let was_written = |names: &&Names| names.iter().any(|name| written.contains(name));
    structs(graph).find_map(|fields| {
        let (present, missing): (Vec<Names>, Vec<Names>) = fields.iter().partition(was_written);
        (missing.len() == 1 && !present.is_empty()).then(|| missing[0].join("|"))
    })
}
