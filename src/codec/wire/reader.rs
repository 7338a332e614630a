//! Bytes to values.

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IntoDeserializer, Visitor};

use super::{Failure, check_length, deeper};

type Result<T> = std::result::Result<T, Failure>;
type Name = &'static str;
type Names = &'static [Name];

/// Reads one value from the front of a slice. Stored types own their data, so it lends them none.
pub struct Reader<'a, 'b> {
    rest: &'a mut &'b [u8],
    depth: usize,
}

/// The parts of a struct or tuple, or the elements of a collection.
struct Parts<'a, 'b> {
    reader: Reader<'a, 'b>,
    left: usize,
}

impl<'a, 'b> Reader<'a, 'b> {
    #[inline]
    pub fn new(rest: &'a mut &'b [u8]) -> Self {
        Self { rest, depth: 0 }
    }

    #[inline]
    pub fn scalar<T: Deserialize<'b>>(&mut self) -> Result<T> {
        let (value, rest) = postcard::take_from_bytes(self.rest).map_err(Failure::malformed)?;
        *self.rest = rest;
        Ok(value)
    }

    /// The length of a list or map.
    #[inline]
    pub fn length(&mut self) -> Result<usize> {
        let elements = self.scalar()?;
        check_length(elements, self.rest.len())?;
        Ok(elements)
    }

    #[inline]
    fn part(&mut self) -> Result<Reader<'_, 'b>> {
        Ok(Reader { depth: deeper(self.depth)?, rest: self.rest })
    }
}

macro_rules! scalars {
    ($($method:ident $visit:ident,)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value> {
            visitor.$visit(self.scalar()?)
        }
    )*};
}

macro_rules! tuples {
    ($($method:ident($($argument:tt: $type:ty),*) $len:expr;)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value> {
            visitor.visit_seq(Parts { reader: self, left: $len })
        }
    )*};
}

impl<'de> Deserializer<'de> for Reader<'_, '_> {
    type Error = Failure;

    scalars! {
        deserialize_bool visit_bool, deserialize_char visit_char,
        deserialize_u8 visit_u8, deserialize_u16 visit_u16, deserialize_u32 visit_u32,
        deserialize_i8 visit_i8, deserialize_i16 visit_i16, deserialize_i32 visit_i32,
        deserialize_u64 visit_u64, deserialize_u128 visit_u128, deserialize_f32 visit_f32,
        deserialize_i64 visit_i64, deserialize_i128 visit_i128, deserialize_f64 visit_f64,
        deserialize_str visit_str, deserialize_string visit_str,
        deserialize_bytes visit_bytes, deserialize_byte_buf visit_bytes,
    }

    tuples! {
        deserialize_tuple(len: usize) len;
        deserialize_tuple_struct(_: Name, len: usize) len;
        deserialize_struct(_: Name, fields: Names) fields.len();
    }

    serde::forward_to_deserialize_any!(identifier ignored_any);

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value> {
        Err(Failure::new("its type needs a self-describing format"))
    }

    #[inline]
    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    #[inline]
    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: Name, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value> {
        if self.scalar()? { visitor.visit_some(self.part()?) } else { visitor.visit_none() }
    }

    #[inline]
    fn deserialize_newtype_struct<V>(mut self, _: Name, visitor: V) -> Result<V::Value>
    where
        V: Visitor<'de>,
    {
        visitor.visit_newtype_struct(self.part()?)
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(Parts { left: self.length()?, reader: self })
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value> {
        visitor.visit_map(Parts { left: self.length()?, reader: self })
    }

    #[inline]
    fn deserialize_enum<V: Visitor<'de>>(self, _: Name, _: Names, visitor: V) -> Result<V::Value> {
        visitor.visit_enum(self)
    }
}

impl<'de> de::SeqAccess<'de> for Parts<'_, '_> {
    type Error = Failure;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if self.left == 0 {
            return Ok(None);
        }
        self.left -= 1;
        seed.deserialize(self.reader.part()?).map(Some)
    }

    /// Callers allocate by it, so it promises no more than the input can hold.
    #[inline]
    fn size_hint(&self) -> Option<usize> {
        (self.left <= self.reader.rest.len()).then_some(self.left)
    }
}

impl<'de> de::MapAccess<'de> for Parts<'_, '_> {
    type Error = Failure;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(self.reader.part()?)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        de::SeqAccess::size_hint(self)
    }
}

impl<'de> de::EnumAccess<'de> for Reader<'_, '_> {
    type Error = Failure;
    type Variant = Self;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(mut self, seed: S) -> Result<(S::Value, Self)> {
        let index: u32 = self.scalar()?;
        Ok((seed.deserialize(IntoDeserializer::<Failure>::into_deserializer(index))?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Reader<'_, '_> {
    type Error = Failure;

    tuples! {
        tuple_variant(len: usize) len;
        struct_variant(fields: Names) fields.len();
    }

    #[inline]
    fn unit_variant(self) -> Result<()> {
        Ok(())
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(self.part()?)
    }
}
