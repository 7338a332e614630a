//! How a run hands a type its parts.

use std::marker::PhantomData;

use serde::de::value::U32Deserializer;
use serde::de::{self, DeserializeSeed, Deserializer, Visitor};

use super::graph::Names;
use super::probe::{Goal, Name, Result, Run, stop};
use crate::codec::wire::Failure;

/// Makes a seed of a visitor, so that every part is read by a seed whose type identifies it.
pub enum Inside<V> {
    Some(V),
    Newtype(V),
    Tuple(usize, V),
    Struct(Names, V),
}

impl<'de, V: Visitor<'de>> DeserializeSeed<'de> for Inside<V> {
    type Value = V::Value;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> std::result::Result<V::Value, D::Error> {
        match self {
            Self::Some(visitor) => visitor.visit_some(from),
            Self::Newtype(visitor) => visitor.visit_newtype_struct(from),
            Self::Tuple(len, visitor) => from.deserialize_tuple(len, visitor),
            Self::Struct(names, visitor) => from.deserialize_struct("", names, visitor),
        }
    }
}

/// The parts of a tuple, list or map, up to the one on the path.
pub struct InOrder<'a> {
    pub run: Run<'a>,
    pub next: usize,
}

impl<'de> de::SeqAccess<'de> for InOrder<'_> {
    type Error = Failure;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        de::MapAccess::next_key_seed(self, seed)
    }
}

impl<'de> de::MapAccess<'de> for InOrder<'_> {
    type Error = Failure;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.next_value_seed(seed).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        self.next += 1;
        self.run.part(self.next - 1, seed)
    }

    /// Maps that ask for both at once show their value even if no key can be made.
    fn next_entry_seed<K, V>(&mut self, key: K, value: V) -> Result<Option<(K::Value, V::Value)>>
    where
        K: DeserializeSeed<'de>,
        V: DeserializeSeed<'de>,
    {
        match self.run.path {
            [0, ..] => self.run.part(0, key).and_then(|_| stop()),
            _ => self.run.part(1, value).and_then(|_| stop()),
        }
    }
}

/// A struct, presented as a map that starts with the selected field.
pub struct OneField<'a> {
    pub run: Run<'a>,
    pub name: Option<Name>,
}

impl<'de> de::MapAccess<'de> for OneField<'_> {
    type Error = Failure;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.name.take().map_or_else(stop, |name| self.run.identify(name, seed).map(Some))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        self.run.next_part(seed)
    }
}

impl<'de> de::EnumAccess<'de> for Run<'_> {
    type Error = Failure;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(mut self, seed: S) -> Result<(S::Value, Self)> {
        let variant = match (self.path, self.goal) {
            ([next, ..], _) => seed.deserialize(U32Deserializer::new(*next as u32)),
            ([], Goal::Identify(name)) => self.identify(name, seed),
            _ => stop(),
        };
        Ok((variant?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Run<'_> {
    type Error = Failure;

    fn unit_variant(mut self) -> Result<()> {
        self.next_part(PhantomData)
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(mut self, seed: S) -> Result<S::Value> {
        self.next_part(seed)
    }

    fn tuple_variant<V: Visitor<'de>>(mut self, len: usize, visitor: V) -> Result<V::Value> {
        self.next_part(Inside::Tuple(len, visitor))
    }

    fn struct_variant<V: Visitor<'de>>(mut self, names: Names, visitor: V) -> Result<V::Value> {
        self.next_part(Inside::Struct(names, visitor))
    }
}
