//! How keys and values become bytes.
//!
//! Any serde type is a [`Codec`], in [postcard]'s compact and stable wire format. That format has
//! no field names, so a state also records the [`Schema`] of its types, and refuses to open with
//! types of another structure.
//!
//! # Types that are refused
//!
//! [`Codec::schema`] refuses a type that could be written but not read back:
//!
//! | Cause | Way out |
//! |---|---|
//! | `untagged`, `tag = "…"`, `flatten`, `serde_json::Value` | a plain enum or field, or JSON in a `String` |
//! | `skip_serializing`, `skip_deserializing`, `skip_serializing_if` | remove it, or use `skip` |
//! | a skipped variant ahead of others | move it to the end |
//!
//! The last two are found by writing sample values and reading them back. That cannot reach a last
//! variant marked `skip_deserializing`, or a type whose validation rejects every sample. Whatever
//! the samples showed, [`Codec::encode`] fails when `skip_serializing_if` omits a named field.
//!
//! # Limits
//!
//! A value nests at most 512 levels deep, and a collection whose elements take no bytes has at most
//! 65,536 of them.

mod schema;
mod trace;
mod wire;

#[cfg(test)]
mod tests;

use std::borrow::Borrow;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;
pub use schema::Schema;

/// A type that can be stored.
///
/// Every serde type is one. For an encoding of your own, implement it on a type that is not:
///
/// ```
/// use tidelog::codec::{Codec, Schema};
/// use tidelog::{Error, ErrorKind, Result};
///
/// struct Celsius(f32);
///
/// impl Codec for Celsius {
///     fn encode(&self, out: &mut Vec<u8>) -> Result<()> {
///         out.extend_from_slice(&self.0.to_be_bytes());
///         Ok(())
///     }
///
///     fn decode(bytes: &[u8]) -> Result<Self> {
///         let bytes = bytes.try_into().map_err(|cause| Error::new(ErrorKind::Damaged, cause))?;
///         Ok(Self(f32::from_be_bytes(bytes)))
///     }
///
///     fn schema() -> Result<Schema> {
///         Ok(Schema::custom("celsius, big-endian f32"))
///     }
/// }
/// ```
pub trait Codec: Sized + 'static {
    /// Appends this value to `out`. A serde type that fails leaves `out` as it was.
    fn encode(&self, out: &mut Vec<u8>) -> Result<()>;

    /// Reads a value from all of `bytes`. Bytes left over are an error.
    fn decode(bytes: &[u8]) -> Result<Self>;

    /// Describes the encoding, or refuses a type that cannot be read back.
    ///
    /// It is called once, when a state is opened.
    fn schema() -> Result<Schema>;

    /// Like [`encode`](Self::encode), with one encoding for all values that are equal.
    #[doc(hidden)]
    #[inline(always)]
    fn encode_canonical(&self, out: &mut Vec<u8>) -> Result<()> {
        self.encode(out)
    }

    /// Like [`schema`](Self::schema), for a key type. It refuses one that has no canonical
    /// encoding, and also returns the number of sorted sets and floats in the type.
    #[doc(hidden)]
    fn key_schema() -> Result<(Schema, u32)> {
        Ok((Self::schema()?, 0))
    }
}

impl<T: Serialize + DeserializeOwned + 'static> Codec for T {
    #[inline(always)]
    fn encode(&self, out: &mut Vec<u8>) -> Result<()> {
        wire::write(self, out)
    }

    #[inline]
    fn decode(bytes: &[u8]) -> Result<Self> {
        wire::read(bytes)
    }

    fn schema() -> Result<Schema> {
        trace::schema_of::<T>()
    }

    #[inline(always)]
    fn encode_canonical(&self, out: &mut Vec<u8>) -> Result<()> {
        wire::write_canonical(self, out)
    }

    fn key_schema() -> Result<(Schema, u32)> {
        trace::key_schema_of::<T>()
    }
}

/// A type that state can be keyed by: any [`Codec`], `str` or `[u8]`.
///
/// Equal keys have the same bytes, and so share their state: `-0.0` is stored as `0.0`, and every
/// NaN as one. A type for which that cannot hold is refused when a state is opened:
///
/// | A key that contains | Use |
/// |---|---|
/// | `HashSet`, `IndexSet` or `BinaryHeap` | `BTreeSet`, or a sorted `Vec` |
/// | a map | a sorted list of pairs |
/// | `PathBuf` | `String`, or [`Verbatim`] |
pub trait Key: 'static {
    /// What a stored key is read back as. It has the same bytes.
    type Owned: Codec + Borrow<Self>;

    /// Appends this key to `out`.
    fn encode_key(&self, out: &mut Vec<u8>) -> Result<()>;
}

impl<T: Codec> Key for T {
    type Owned = T;

    #[inline(always)]
    fn encode_key(&self, out: &mut Vec<u8>) -> Result<()> {
        self.encode_canonical(out)
    }
}

/// A key that is compared by the bytes of `T` as a value, and not by `T`'s equality.
///
/// It has the schema of `T`, so it opens state that was stored with keys of type `T`. With it,
/// `0.0` and `-0.0` are two keys, and so are the paths `a/b` and `a//b`.
#[derive(Clone, Copy, Debug)]
pub struct Verbatim<T>(pub T);

impl<T: Codec> Codec for Verbatim<T> {
    fn encode(&self, out: &mut Vec<u8>) -> Result<()> {
        self.0.encode(out)
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        T::decode(bytes).map(Self)
    }

    fn schema() -> Result<Schema> {
        T::schema()
    }
}

impl Key for str {
    type Owned = String;

    #[inline]
    fn encode_key(&self, out: &mut Vec<u8>) -> Result<()> {
        self.as_bytes().encode_key(out)
    }
}

impl Key for [u8] {
    type Owned = Vec<u8>;

    #[inline]
    fn encode_key(&self, out: &mut Vec<u8>) -> Result<()> {
        self.len().encode(out)?;
        crate::short::append(out, self);
        Ok(())
    }
}
