//! The encoding of a change, which is the same in the write buffer, the log and snapshots, and the
//! layout of its key.
//!
//! A key is a *collection* (state id, key, namespace) and then a *name*. A value state's only
//! entry has the empty name, and entries of lists, maps and timers never do. No collection is a
//! prefix of another.

use crate::{Error, Result, short};

/// The longest key of a record, as stores are promised.
pub(crate) const MAX_RECORD_KEY: usize = 65_000;

/// The first bytes of every key. See [`Descriptor::id`](super::Descriptor::id).
pub(crate) type StateId = [u8; 4];

/// Whether each collection of the state is one value.
pub(crate) fn has_single_values(state: StateId) -> bool {
    state[0] & 1 == 0
}

const PUT: usize = 0;
const DELETE: usize = 1;
const CLEAR: usize = 2;

/// One step of a batch for [`StateStore::apply`](crate::store::StateStore::apply).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change<'a> {
    /// Sets a key to a value.
    Put(&'a [u8], &'a [u8]),
    /// Removes a key, if it is there.
    Delete(&'a [u8]),
    /// Removes every key that starts with these bytes. With none, it empties the partition.
    Clear(&'a [u8]),
}

impl<'a> Change<'a> {
    /// The key, or the prefix of a clear.
    #[inline]
    pub fn key(&self) -> &'a [u8] {
        match *self {
            Self::Put(key, _) | Self::Delete(key) | Self::Clear(key) => key,
        }
    }

    /// The key and value of a put.
    #[inline]
    pub(crate) fn entry(self) -> Option<(&'a [u8], &'a [u8])> {
        match self {
            Self::Put(key, value) => Some((key, value)),
            Self::Delete(_) | Self::Clear(_) => None,
        }
    }
}

/// Appends a change, with `prefix` in front of its key.
#[inline(always)]
pub(crate) fn push(out: &mut Vec<u8>, prefix: &[u8], change: Change) {
    let operation = match change {
        Change::Put(..) => PUT,
        Change::Delete(_) => DELETE,
        Change::Clear(_) => CLEAR,
    };
    push_length(out, (prefix.len() + change.key().len()) << 2 | operation);
    short::append(out, prefix);
    short::append(out, change.key());
    if let Change::Put(_, value) = change {
        push_length(out, value.len());
        short::append(out, value);
    }
}

/// Appends all of a put but the `value_len` bytes of its value.
pub(crate) fn push_put_header(out: &mut Vec<u8>, key: &[u8], value_len: usize) {
    push_length(out, key.len() << 2 | PUT);
    out.extend_from_slice(key);
    push_length(out, value_len);
}

/// Takes the first change off `bytes`. `None` at their end, or if they are malformed.
#[inline(always)]
pub(crate) fn pop<'a>(bytes: &mut &'a [u8]) -> Option<Change<'a>> {
    let mut rest = *bytes;
    let head = pop_length(&mut rest)?;
    let key = rest.split_off(..head >> 2)?;
    let change = match head & 3 {
        PUT => Change::Put(key, pop_field(&mut rest)?),
        DELETE => Change::Delete(key),
        CLEAR => Change::Clear(key),
        _ => return None,
    };
    *bytes = rest;
    Some(change)
}

/// The change that `bytes` are known to start with.
#[inline(always)]
pub(crate) fn first(mut bytes: &[u8]) -> Change<'_> {
    pop(&mut bytes).unwrap_or(Change::Delete(&[]))
}

/// The changes in bytes that this process wrote, or that have passed [`check`].
pub(crate) fn iter(mut bytes: &[u8]) -> impl Iterator<Item = Change<'_>> {
    std::iter::from_fn(move || pop(&mut bytes))
}

/// Splits `records` after each record that brings a part to `block_len` bytes.
pub(crate) fn split_into_blocks(
    mut records: &[u8],
    block_len: usize,
) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let block = records;
        while block.len() - records.len() < block_len && pop(&mut records).is_some() {}
        Some(&block[..block.len() - records.len()]).filter(|block| !block.is_empty())
    })
}

/// Checks that bytes from storage are nothing but whole changes.
pub(crate) fn check(mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        if !pop(&mut bytes).is_some_and(|change| (1..=MAX_RECORD_KEY).contains(&change.key().len()))
        {
            return Err(malformed_error());
        }
    }
    Ok(())
}

#[cold]
pub(crate) fn malformed_error() -> Error {
    Error::damaged("it holds a malformed record")
}

/// Splits a key into its collection and its name.
#[inline]
pub(crate) fn split_key(key: &[u8]) -> (&[u8], &[u8]) {
    let name_len = parse_key(key).map_or(0, |parts| parts.name.len());
    key.split_at(key.len() - name_len)
}

/// The user's part of a key, still encoded.
pub(crate) struct KeyParts<'a> {
    pub key: &'a [u8],
    pub namespace: &'a [u8],
    pub name: &'a [u8],
}

#[inline(always)]
pub(crate) fn parse_key(key: &[u8]) -> Option<KeyParts<'_>> {
    let mut rest = key.get(size_of::<StateId>()..)?;
    Some(KeyParts { key: pop_field(&mut rest)?, namespace: pop_field(&mut rest)?, name: rest })
}

/// Appends what `write` appends, with its length in front, and returns that length.
#[inline(always)]
pub(crate) fn push_field(
    out: &mut Vec<u8>,
    write: impl FnOnce(&mut Vec<u8>) -> Result<()>,
) -> Result<usize> {
    let start = out.len();
    out.push(0);
    write(out)?;
    let len = out.len().saturating_sub(start + 1);
    if len < 0x80 {
        out[start] = len as u8;
    } else {
        widen_length(out, start, len);
    }
    Ok(len)
}

#[cold]
fn widen_length(out: &mut Vec<u8>, at: usize, len: usize) {
    let mut length = Vec::new();
    push_length(&mut length, len);
    out.splice(at..=at, length);
}

#[inline]
pub(crate) fn pop_field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = pop_length(bytes)?;
    bytes.split_off(..len)
}

#[inline]
fn push_length(out: &mut Vec<u8>, mut len: usize) {
    while len >= 0x80 {
        out.push(len as u8 | 0x80);
        len >>= 7;
    }
    out.push(len as u8);
}

#[inline]
fn pop_length(bytes: &mut &[u8]) -> Option<usize> {
    let mut len = 0;
    for shift in [0, 7, 14, 21] {
        let byte = *bytes.split_off_first()?;
        len |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(len);
        }
    }
    None
}
