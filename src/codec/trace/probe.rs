//! One run: a deserializer that steers a type to one of its parts.

use std::any::type_name;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{DeserializeSeed, Deserializer, Visitor};

use super::access::{InOrder, Inside, OneField};
use super::graph::{Graph, Names, Shape};
use crate::codec::schema::Scalar;
use crate::codec::wire::{Failure, Reader};

pub type Result<T> = std::result::Result<T, Failure>;
pub type Name = &'static str;

/// A schema lists every element of a tuple or array.
const MAX_TUPLE: usize = 1 << 16;

const NOT_SELF_DESCRIBING: &str = "needs a self-describing format, as `#[serde(untagged)]`, \
    `#[serde(tag)]`, `#[serde(flatten)]` and `serde_json::Value` do: use a plain enum or field, \
    keep JSON in a `String`, or implement `Codec` on a wrapper";

/// What to do at the end of the path.
#[derive(Clone, Copy)]
pub enum Goal<'a> {
    /// Nothing: the parts on the way have been linked.
    Reach,
    Describe,
    /// Have a struct or enum parse the name of a member.
    Identify(Name),
    Offer(&'a [u8]),
}

pub enum Finding {
    Shape(Shape),
    Fields(Names),
    Variants(Names),
    Unreadable(&'static str),
    /// Equal for the names of one member.
    Identifier(u64),
    Accepted,
}

pub struct Run<'a> {
    pub graph: &'a mut Graph,
    /// The type that is being deserialized, and the parts to take from there.
    pub at: usize,
    pub path: &'a [usize],
    pub goal: Goal<'a>,
    pub finding: &'a mut Option<Finding>,
}

pub fn stop<T>() -> Result<T> {
    Err(Failure::new("traced"))
}

fn replay<'de, S: DeserializeSeed<'de>>(seed: S, mut sample: &[u8]) -> Result<S::Value> {
    let value = seed.deserialize(Reader::new(&mut sample))?;
    if sample.is_empty() { Ok(value) } else { stop() }
}

impl Run<'_> {
    /// Continues in the type that `seed` reads.
    pub fn enter<'de, S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value> {
        let finding = match (self.path, self.goal) {
            ([], Goal::Reach) => return stop(),
            ([], Goal::Offer(sample)) => replay(seed, sample).map(|_| Finding::Accepted)?,
            ([], Goal::Describe) => {
                seed.deserialize(Run { graph: self.graph, finding: self.finding, ..self })?;
                // It made a value without reading anything.
                Finding::Shape(Shape::Scalar(Scalar::Unit))
            }
            _ => return seed.deserialize(self).and_then(|_| stop()),
        };
        self.finding.get_or_insert(finding);
        stop()
    }

    /// Reads the part at `index`: along the path if it leads there, or else from a sample.
    pub fn part<'de, S: DeserializeSeed<'de>>(
        &mut self,
        index: usize,
        seed: S,
    ) -> Result<S::Value> {
        let Some((&next, path)) = self.path.split_first() else { return stop() };
        let Some(at) = self.graph.link::<S>((self.at, index)) else { return stop() };
        if index == next {
            return Run { graph: self.graph, at, path, goal: self.goal, finding: self.finding }
                .enter(seed);
        }
        match self.graph.types[at].samples.first() {
            Some(sample) if index < next => replay(seed, sample),
            _ => stop(),
        }
    }

    /// Reads the part that the path leads to.
    pub fn next_part<'de, S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        self.path.first().map_or_else(stop, |&next| self.part(next, seed))
    }

    fn found<T>(self, finding: Finding) -> Result<T> {
        self.finding.get_or_insert(finding);
        stop()
    }

    /// Reports `shape` at the end of the path, and goes on with `descend` before it.
    fn nested<T>(self, shape: Shape, descend: impl FnOnce(Self) -> Result<T>) -> Result<T> {
        if self.path.is_empty() { self.found(Finding::Shape(shape)) } else { descend(self) }
    }

    /// Has `seed` parse the name of a member.
    pub fn identify<'de, S: DeserializeSeed<'de>>(
        &mut self,
        name: Name,
        seed: S,
    ) -> Result<S::Value> {
        let identifier = seed.deserialize(BorrowedStrDeserializer::<Failure>::new(name))?;
        // Derived identifiers are enums without data. A discriminant tells nothing about others.
        if self.path.is_empty() && size_of::<S::Value>() <= 2 {
            let mut hasher = DefaultHasher::new();
            std::mem::discriminant(&identifier).hash(&mut hasher);
            self.finding.get_or_insert(Finding::Identifier(hasher.finish()));
        }
        Ok(identifier)
    }
}

macro_rules! scalars {
    ($($method:ident $scalar:ident,)*) => {$(
        fn $method<V: Visitor<'de>>(self, _: V) -> Result<V::Value> {
            self.graph.types[self.at].visited_type = type_name::<V::Value>();
            self.found(Finding::Shape(Shape::Scalar(Scalar::$scalar)))
        }
    )*};
}

impl<'de> Deserializer<'de> for Run<'_> {
    type Error = Failure;

    scalars! {
        deserialize_unit Unit, deserialize_bool Bool, deserialize_char Char,
        deserialize_u8 U8, deserialize_u16 U16, deserialize_u32 U32, deserialize_u64 U64,
        deserialize_i8 I8, deserialize_i16 I16, deserialize_i32 I32, deserialize_i64 I64,
        deserialize_u128 U128, deserialize_i128 I128, deserialize_f32 F32, deserialize_f64 F64,
        deserialize_str String, deserialize_string String,
        deserialize_bytes Bytes, deserialize_byte_buf Bytes,
    }

    serde::forward_to_deserialize_any!(identifier ignored_any);

    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value> {
        self.found(Finding::Unreadable(NOT_SELF_DESCRIBING))
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: Name, visitor: V) -> Result<V::Value> {
        self.deserialize_unit(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.nested(Shape::Option, |mut run| run.part(0, Inside::Some(visitor)))
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: Name, visitor: V) -> Result<V::Value> {
        self.nested(Shape::Newtype, |mut run| run.part(0, Inside::Newtype(visitor)))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.graph.types[self.at].visited_type = type_name::<V::Value>();
        self.nested(Shape::List, |run| visitor.visit_seq(InOrder { run, next: 0 }))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.nested(Shape::Map, |run| visitor.visit_map(InOrder { run, next: 0 }))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value> {
        if len > MAX_TUPLE {
            return self.found(Finding::Unreadable("has over 65,536 elements: use a `Vec`"));
        }
        self.nested(Shape::Tuple(len), |run| visitor.visit_seq(InOrder { run, next: 0 }))
    }

    fn deserialize_tuple_struct<V>(self, _: Name, len: usize, visitor: V) -> Result<V::Value>
    where
        V: Visitor<'de>,
    {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_struct<V>(self, _: Name, names: Names, visitor: V) -> Result<V::Value>
    where
        V: Visitor<'de>,
    {
        let name = match (self.path, self.goal, &self.graph.types[self.at].shape) {
            ([], Goal::Identify(name), _) => name,
            ([], ..) => return self.found(Finding::Fields(names)),
            ([next, ..], _, Shape::Struct { fields, by_name: true }) => fields[*next][0],
            _ => return visitor.visit_seq(InOrder { run: self, next: 0 }),
        };
        visitor.visit_map(OneField { run: self, name: Some(name) })
    }

    fn deserialize_enum<V>(self, _: Name, names: Names, visitor: V) -> Result<V::Value>
    where
        V: Visitor<'de>,
    {
        match (self.path, self.goal) {
            ([], Goal::Describe) => self.found(Finding::Variants(names)),
            _ => visitor.visit_enum(self),
        }
    }
}
