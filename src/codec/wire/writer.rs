//! Values to bytes.

use std::convert::Infallible;
use std::fmt::Display;

use postcard::ser_flavors::Flavor;
use serde::ser::{self, Serialize, Serializer};

use super::{Failure, check_length, deeper};

type Result<T = ()> = std::result::Result<T, Failure>;
type Name = &'static str;

/// Has postcard append to a borrowed buffer.
struct Append<'a>(&'a mut Vec<u8>);

impl Flavor for Append<'_> {
    type Output = ();
    type PushError = Infallible;
    type FinalizeError = Infallible;

    #[inline]
    fn try_push(&mut self, byte: u8) -> std::result::Result<(), Infallible> {
        self.0.push(byte);
        Ok(())
    }

    #[inline]
    fn try_extend(&mut self, bytes: &[u8]) -> std::result::Result<(), Infallible> {
        crate::short::append(self.0, bytes);
        Ok(())
    }

    fn finalize(self) -> std::result::Result<(), Infallible> {
        Ok(())
    }
}

/// Writes one value. It is passed by value, so the depth is a constant unless the type recurses.
pub struct Writer<'a, F> {
    out: &'a mut Vec<u8>,
    on_field: &'a mut F,
    depth: u32,
    is_canonical: bool,
}

/// A list or map that is being written.
pub struct Collection<'a, F> {
    writer: Writer<'a, F>,
    elements: usize,
    start: usize,
}

impl<'a, F: FnMut(Name)> Writer<'a, F> {
    #[inline]
    pub fn new(out: &'a mut Vec<u8>, is_canonical: bool, on_field: &'a mut F) -> Self {
        Self { out, on_field, depth: 0, is_canonical }
    }

    #[inline]
    fn postcard(&mut self) -> postcard::Serializer<Append<'_>> {
        postcard::Serializer::from_flavor(Append(self.out))
    }

    #[inline]
    fn part<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        let (depth, is_canonical) = (deeper(self.depth as usize)? as u32, self.is_canonical);
        value.serialize(Writer {
            out: self.out,
            on_field: &mut *self.on_field,
            depth,
            is_canonical,
        })
    }

    /// Writes a variant's index, a length or another unsigned number. These make up most keys, and
    /// postcard's loop would branch on each byte.
    #[inline(always)]
    fn prefixed(mut self, prefix: u64) -> Result<Self> {
        match prefix >> 56 {
            0 => crate::short::append_varint(self.out, prefix),
            _ => self.huge(prefix)?,
        }
        Ok(self)
    }

    #[inline(never)]
    fn huge(&mut self, number: u64) -> Result {
        self.postcard().serialize_u64(number).map_err(Failure::new)
    }

    #[inline]
    fn collection(self, elements: Option<usize>) -> Result<Collection<'a, F>> {
        let elements = elements.ok_or_else(|| {
            Failure::new("a list or map does not know its length: collect it before it is written")
        })?;
        let writer = self.prefixed(elements as u64)?;
        Ok(Collection { start: writer.out.len(), writer, elements })
    }
}

macro_rules! scalars {
    ($($method:ident($type:ty))*) => {$(
        #[inline]
        fn $method(mut self, value: $type) -> Result {
            self.postcard().$method(value).map_err(Failure::new)
        }
    )*};
}

macro_rules! floats {
    ($($method:ident($type:ident))*) => {$(
        #[inline]
        fn $method(mut self, value: $type) -> Result {
            let value = match self.is_canonical {
                true if value.is_nan() => $type::NAN,
                true if value == 0.0 => 0.0,
                _ => value,
            };
            self.postcard().$method(value).map_err(Failure::new)
        }
    )*};
}

impl<'a, F: FnMut(Name)> Serializer for Writer<'a, F> {
    type Ok = ();
    type Error = Failure;
    type SerializeSeq = Collection<'a, F>;
    type SerializeMap = Collection<'a, F>;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    scalars! {
        serialize_bool(bool) serialize_char(char) serialize_str(&str) serialize_bytes(&[u8])
        serialize_u8(u8) serialize_u16(u16)
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64)
        serialize_u128(u128) serialize_i128(i128)
        serialize_unit_struct(Name)
    }

    floats!(serialize_f32(f32) serialize_f64(f64));

    #[inline(always)]
    fn serialize_u32(self, value: u32) -> Result {
        self.serialize_u64(value.into())
    }

    #[inline(always)]
    fn serialize_u64(self, value: u64) -> Result {
        self.prefixed(value).map(drop)
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }

    #[inline]
    fn collect_str<T: Display + ?Sized>(mut self, value: &T) -> Result {
        self.postcard().collect_str(value).map_err(Failure::new)
    }

    #[inline]
    fn serialize_unit(self) -> Result {
        Ok(())
    }

    #[inline]
    fn serialize_none(self) -> Result {
        self.serialize_bool(false)
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        self.prefixed(1)?.part(value)
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(mut self, _: Name, value: &T) -> Result {
        self.part(value)
    }

    #[inline]
    fn serialize_seq(self, len: Option<usize>) -> Result<Collection<'a, F>> {
        self.collection(len)
    }

    #[inline]
    fn serialize_map(self, len: Option<usize>) -> Result<Collection<'a, F>> {
        self.collection(len)
    }

    #[inline]
    fn serialize_tuple(self, _: usize) -> Result<Self> {
        Ok(self)
    }

    #[inline]
    fn serialize_tuple_struct(self, _: Name, _: usize) -> Result<Self> {
        Ok(self)
    }

    #[inline]
    fn serialize_struct(self, _: Name, _: usize) -> Result<Self> {
        Ok(self)
    }

    #[inline]
    fn serialize_unit_variant(self, _: Name, index: u32, _: Name) -> Result {
        self.serialize_u32(index)
    }

    #[inline]
    fn serialize_newtype_variant<T>(self, _: Name, index: u32, _: Name, value: &T) -> Result
    where
        T: Serialize + ?Sized,
    {
        self.prefixed(index.into())?.part(value)
    }

    #[inline]
    fn serialize_tuple_variant(self, _: Name, index: u32, _: Name, _: usize) -> Result<Self> {
        self.prefixed(index.into())
    }

    #[inline]
    fn serialize_struct_variant(self, _: Name, index: u32, _: Name, _: usize) -> Result<Self> {
        self.prefixed(index.into())
    }
}

macro_rules! collections {
    ($($trait:ident: $($method:ident)*;)*) => {$(
        impl<F: FnMut(Name)> ser::$trait for Collection<'_, F> {
            type Ok = ();
            type Error = Failure;

            $(#[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
                self.writer.part(value)
            })*

            #[inline]
            fn end(self) -> Result {
                check_length(self.elements, self.writer.out.len() - self.start)
            }
        }
    )*};
}

collections! {
    SerializeSeq: serialize_element;
    SerializeMap: serialize_key serialize_value;
}

macro_rules! tuples {
    ($($trait:ident: $method:ident;)*) => {$(
        impl<F: FnMut(Name)> ser::$trait for Writer<'_, F> {
            type Ok = ();
            type Error = Failure;

            #[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
                self.part(value)
            }

            #[inline]
            fn end(self) -> Result {
                Ok(())
            }
        }
    )*};
}

tuples! {
    SerializeTuple: serialize_element;
    SerializeTupleStruct: serialize_field;
    SerializeTupleVariant: serialize_field;
}

macro_rules! structs {
    ($($trait:ident)*) => {$(
        impl<F: FnMut(Name)> ser::$trait for Writer<'_, F> {
            type Ok = ();
            type Error = Failure;

            #[inline]
            fn serialize_field<T: Serialize + ?Sized>(&mut self, name: Name, value: &T) -> Result {
                (self.on_field)(name);
                self.part(value)
            }

            fn skip_field(&mut self, name: Name) -> Result {
                Err(Failure::new(format_args!(
                    "`skip_serializing_if` omits the field `{name}`, so the value could not be \
                     read back: remove that attribute"
                )))
            }

            #[inline]
            fn end(self) -> Result {
                Ok(())
            }
        }
    )*};
}

structs!(SerializeStruct SerializeStructVariant);
