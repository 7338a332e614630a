//! postcard's wire format, with guards.
//!
//! postcard reads and writes the scalars. The nesting around them is done here, because postcard
//! alone writes a struct with a skipped field that it cannot read back, recurses as deep as its
//! input says, and drops the messages of validating types. The writer and the reader keep the same
//! limits, so what was written can be read.

mod reader;
mod writer;

use std::fmt::{self, Display};

use postcard::{DecodeError, DeserializerError, UnexpectedEnd};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};
pub(super) use reader::Reader;
use writer::Writer;

/// Keeps a recursive type within a thread's stack.
pub(super) const MAX_DEPTH: usize = 512;

/// The input's size bounds the length of every collection but one of empty elements.
pub(super) const MAX_EMPTY_ELEMENTS: usize = 1 << 16;

#[inline(always)]
pub(super) fn write<T: Serialize>(value: &T, out: &mut Vec<u8>) -> Result<()> {
    write_watched(value, out, |_| ())
}

/// Writes a key: `-0.0` as `0.0`, and every NaN as the same one.
#[inline(always)]
pub(super) fn write_canonical<T: Serialize>(value: &T, out: &mut Vec<u8>) -> Result<()> {
    write_with(value, out, true, |_| ())
}

/// Tells `on_field` the name of each field that is written.
#[inline(always)]
pub(super) fn write_watched<T: Serialize>(
    value: &T,
    out: &mut Vec<u8>,
    on_field: impl FnMut(&'static str),
) -> Result<()> {
    write_with(value, out, false, on_field)
}

#[inline(always)]
fn write_with<T: Serialize>(
    value: &T,
    out: &mut Vec<u8>,
    is_canonical: bool,
    mut on_field: impl FnMut(&'static str),
) -> Result<()> {
    let start = out.len();
    value.serialize(Writer::new(out, is_canonical, &mut on_field)).map_err(|failure| {
        out.truncate(start);
        Error::invalid(format_args!("cannot encode a value: {failure}"))
    })
}

#[inline]
pub(super) fn read<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<T> {
    let value = T::deserialize(Reader::new(&mut bytes)).map_err(Failure::undecodable)?;
    expect_end(bytes).map_err(Failure::undecodable)?;
    Ok(value)
}

#[inline]
pub(super) fn expect_end(rest: &[u8]) -> Result<(), Failure> {
    match rest.len() {
        0 => Ok(()),
        left => Err(Failure::new(format_args!("{left} bytes are left over"))),
    }
}

/// The depth inside one more level of nesting.
#[inline]
pub(super) fn deeper(depth: usize) -> Result<usize, Failure> {
    if depth == MAX_DEPTH {
        return Err(Failure::new(format_args!("it nests more than {MAX_DEPTH} levels deep")));
    }
    Ok(depth + 1)
}

/// Checks a collection's length against the bytes that hold its elements.
#[inline]
fn check_length(elements: usize, bytes: usize) -> Result<(), Failure> {
    if elements > MAX_EMPTY_ELEMENTS && elements > bytes {
        return Err(Failure::new(format_args!(
            "a collection has {elements} elements in {bytes} bytes, \
             and at most {MAX_EMPTY_ELEMENTS} may be empty"
        )));
    }
    Ok(())
}

/// The error that serde sees: one pointer wide, so that results stay in registers.
#[derive(Debug)]
pub struct Failure(Error);

impl Failure {
    #[cold]
    pub fn new(message: impl Display) -> Self {
        Self(Error::damaged(message))
    }

    /// Describes an error of postcard's decoder, whose own text is only a variant's name.
    #[cold]
    fn malformed<F>(cause: DeserializerError<UnexpectedEnd, F>) -> Self {
        match cause {
            DeserializerError::Decode(DecodeError::Pop(_)) => Self::new("the input is truncated"),
            cause => Self::new(format_args!("the input is malformed ({cause})")),
        }
    }

    #[cold]
    pub fn undecodable(self) -> Error {
        self.0.context("cannot decode a value")
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Failure {}

impl serde::ser::Error for Failure {
    fn custom<T: Display>(message: T) -> Self {
        Self::new(message)
    }
}

impl serde::de::Error for Failure {
    fn custom<T: Display>(message: T) -> Self {
        Self::new(message)
    }
}
