//! Encoded values to offer to a type.
//!
//! Which elements of a tuple can be seen depends on these lists, so they are part of the stored
//! format: a new sample can change the schema of a type that has not changed.

use serde::Serialize;

use super::graph::{Graph, Shape, Slot};
use crate::codec::schema::Scalar;

const INTEGERS: [i32; 9] = [0, 1, 2, 10, 100, 1024, 2001, 1_000_000, -1];
const FLOATS: [f32; 4] = [0.0, 1.0, 0.5, -1.0];
const BYTE_LENGTHS: [usize; 10] = [0, 1, 4, 6, 8, 12, 16, 20, 32, 64];
const STRINGS: [&str; 20] = [
    "",
    "a",
    "1",
    "US",
    "USD",
    "UTC",
    "Mon",
    "Jan",
    "1s",
    "1.0.0",
    "abcdefgh",
    "a@example.com",
    "https://example.com/",
    "192.0.2.1",
    "2001-02-03",
    "04:05:06",
    "2001-02-03T04:05:06",
    "2001-02-03T04:05:06Z",
    "01234567-89ab-4def-8123-456789abcdef",
    "01ARZ3NDEKTSV4RRFFQ69G5FAV",
];

/// Values of a type's shape, made of samples that its parts have accepted.
pub fn candidates(graph: &Graph, id: usize) -> Vec<Vec<u8>> {
    let this = &graph.types[id];
    let around = |index, limit| {
        let samples = samples_at(graph, (id, index)).iter().take(limit);
        samples.filter_map(move |sample| surround(graph, (id, index), sample))
    };
    match &this.shape {
        Shape::Unknown => Vec::new(),
        Shape::Scalar(scalar) => scalars(*scalar),
        Shape::Newtype => around(0, usize::MAX).collect(),
        Shape::Option | Shape::List | Shape::Map => {
            [vec![0]].into_iter().chain(around(0, usize::MAX)).collect()
        }
        Shape::Enum(variants) => (0..variants.len()).flat_map(|index| around(index, 1)).collect(),
        Shape::Tuple(_) | Shape::Struct { .. } => {
            let parts: Vec<_> = (0..this.parts.len()).map(|i| samples_at(graph, (id, i))).collect();
            if parts.iter().any(|samples| samples.is_empty()) {
                return Vec::new();
            }
            let rows = parts.iter().map(|samples| samples.len()).max().unwrap_or(1);
            let row = |row: usize, stagger: usize| {
                let parts = parts.iter().enumerate();
                parts
                    .flat_map(|(i, part)| &part[(row + i * stagger) % part.len()])
                    .copied()
                    .collect()
            };
            // Staggered rows have parts that differ, as a start and an end may have to.
            (0..rows).flat_map(|index| [row(index, 0), row(index, 1)]).collect()
        }
    }
}

/// A value of the type around `slot` that has `sample` there, if its other parts have samples.
pub fn surround(graph: &Graph, slot: Slot, sample: &[u8]) -> Option<Vec<u8>> {
    let (outer, index) = slot;
    let this = &graph.types[outer];
    let mut bytes = match this.shape {
        Shape::Enum(_) => return Some([&encoded(index)?, sample].concat()),
        Shape::Option | Shape::List | Shape::Map => vec![1],
        _ => Vec::new(),
    };
    for i in 0..this.parts.len() {
        bytes.extend(if i == index { sample } else { samples_at(graph, (outer, i)).first()? });
    }
    Some(bytes)
}

fn samples_at(graph: &Graph, (outer, index): Slot) -> &[Vec<u8>] {
    graph.types[outer].parts[index].map_or(&[], |part| &graph.types[part].samples)
}

fn scalars(scalar: Scalar) -> Vec<Vec<u8>> {
    match scalar {
        Scalar::Unit => all([()]),
        Scalar::Bool => all([false, true]),
        Scalar::U8 => integers::<u8>(),
        Scalar::U16 => integers::<u16>(),
        Scalar::U32 | Scalar::U64 | Scalar::U128 => integers::<u32>(),
        Scalar::I8 => integers::<i8>(),
        Scalar::I16 => integers::<i16>(),
        Scalar::I32 | Scalar::I64 | Scalar::I128 => integers::<i32>(),
        Scalar::F32 => all(FLOATS),
        Scalar::F64 => all(FLOATS.map(f64::from)),
        Scalar::Char => all(['a', 'A', '1']),
        Scalar::String => all(STRINGS),
        Scalar::Bytes => all(BYTE_LENGTHS.map(|len| vec![1u8; len])),
    }
}

fn integers<T: TryFrom<i32> + Serialize>() -> Vec<Vec<u8>> {
    all(INTEGERS.into_iter().filter_map(|integer| T::try_from(integer).ok()))
}

fn all(values: impl IntoIterator<Item: Serialize>) -> Vec<Vec<u8>> {
    values.into_iter().filter_map(encoded).collect()
}

fn encoded(value: impl Serialize) -> Option<Vec<u8>> {
    postcard::to_vec(&value).ok()
}
