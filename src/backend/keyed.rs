//! The current key and namespace, and what typed state needs to reach its bytes.

use std::marker::PhantomData;

use super::expiry::Expiry;
use super::{Core, Handle};
use crate::cache::{CollectionRef, Entries};
use crate::codec::{Codec, Key};
use crate::format::record::{self, StateId};
use crate::key_group::{Group, group_of};
use crate::{Error, Result};

/// The most bytes that an encoded key, namespace and map key may have together: 63 KiB.
pub const MAX_KEY_BYTES: usize = 63 << 10;
/// The most bytes that one encoded value, list element or map value may have: 65 MiB.
pub const MAX_VALUE_BYTES: usize = 65 << 20;
/// The state id, the lengths, and a timer's or element's number.
const KEY_OVERHEAD: usize = 32;
/// A buffer that a large value has grown past this is given back.
const KEPT_BUFFER: usize = 2 << 20;

/// Buffers that every access reuses.
#[derive(Default)]
pub(super) struct Scratch {
    /// The current collection: room for a state id, the key and the namespace.
    pub collection: Vec<u8>,
    namespace_at: usize,
    group: Group,
    name: Vec<u8>,
    value: Vec<u8>,
}

impl Scratch {
    pub fn release_large_value(&mut self) {
        if self.value.capacity() > KEPT_BUFFER {
            self.value = Vec::new();
        }
    }
}

/// A backend with a key selected, and a namespace of type `N` (a window, say).
pub struct Keyed<'a, N: ?Sized = ()> {
    pub(crate) core: &'a mut Core,
    /// Reported by the first access, so that selecting a key needs no `?`.
    problem: Option<Error>,
    namespace: PhantomData<fn(&N)>,
}

impl<'a> Keyed<'a> {
    #[inline]
    pub(super) fn new<K: Key + ?Sized>(core: &'a mut Core, key: &K) -> Self {
        let problem = core.select_key(|out| key.encode_key(out)).err();
        Self { core, problem, namespace: PhantomData }
    }
}

impl<'a, N: ?Sized> Keyed<'a, N> {
    /// Selects a namespace, for state that was opened [with one](crate::Backend::namespaced).
    #[inline]
    pub fn within<M: Key + ?Sized>(self, namespace: &M) -> Keyed<'a, M> {
        let Self { core, problem, .. } = self;
        let problem =
            problem.or_else(|| core.select_namespace(|out| namespace.encode_key(out)).err());
        Keyed { core, problem, namespace: PhantomData }
    }

    /// Selects a collection that the store has.
    pub(crate) fn stored(core: &'a mut Core, group: Group, collection: &[u8]) -> Self {
        collection.clone_into(&mut core.scratch.collection);
        core.scratch.group = group;
        Self { core, problem: None, namespace: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn access(&mut self, state: Handle) -> Result<Access<'_>> {
        if let Some(problem) = &self.problem {
            return Err(problem.clone());
        }
        let core = &mut *self.core;
        core.run_maintenance_if_due()?;
        let open = core.catalog.open_state(state)?;
        let Scratch { collection, group, name, value, .. } = &mut core.scratch;
        collection[..size_of::<StateId>()].copy_from_slice(&open.id);
        Ok(Access {
            entries: &mut core.entries,
            at: CollectionRef { group: *group, collection },
            name,
            value,
            expiry: open.ttl.map(|ttl| ttl.evaluate(&mut core.clock, open.expired)),
            next_element: &mut core.next_element,
            read_back: &mut open.read_back,
        })
    }

    /// Runs `work` in another namespace of the same key, unless that is the current one.
    pub(crate) fn in_other<T>(
        &mut self,
        namespace: &N,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>>
    where
        N: Key,
    {
        self.problem.clone().map_or(Ok(()), Err)?;
        let own = self.core.scratch.collection.clone();
        let selected = self.core.select_namespace(|out| namespace.encode_key(out));
        let is_other = self.core.scratch.collection != own;
        let result = selected.and_then(|()| is_other.then(|| work(self)).transpose());
        self.core.scratch.collection = own;
        result
    }
}

impl Core {
    #[inline(always)]
    fn select_key(&mut self, encode: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<()> {
        let Scratch { collection, namespace_at, group, .. } = &mut self.scratch;
        collection.clear();
        collection.extend_from_slice(&StateId::default());
        let len = record::push_field(collection, encode)?;
        *namespace_at = collection.len();
        *group = group_of(&collection[*namespace_at - len..], self.key_groups);
        collection.push(0);
        if self.entries.groups.contains(group) && len <= MAX_KEY_BYTES {
            return Ok(());
        }
        check_key_len(len + KEY_OVERHEAD)?;
        Err(self.foreign_key())
    }

    #[cold]
    fn foreign_key(&self) -> Error {
        Error::invalid(format_args!(
            "the key is in key group {}, and {:?}, {}, has {:?}: route records with `Router`",
            self.scratch.group, self.operator, self.subtask, self.entries.groups
        ))
    }

    #[inline]
    fn select_namespace(&mut self, encode: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<()> {
        let collection = &mut self.scratch.collection;
        collection.truncate(self.scratch.namespace_at);
        record::push_field(collection, encode)?;
        check_key_len(collection.len())
    }
}

#[inline]
fn check_key_len(with_overhead: usize) -> Result<()> {
    if with_overhead <= MAX_KEY_BYTES + KEY_OVERHEAD {
        return Ok(());
    }
    Err(Error::invalid(format_args!(
        "a key, with its namespace and map key, has about {with_overhead} bytes; the limit is {MAX_KEY_BYTES}"
    )))
}

/// One state at the current key and namespace.
pub(crate) struct Access<'a> {
    pub entries: &'a mut Entries,
    pub at: CollectionRef<'a>,
    /// The entry's name and value, as last encoded.
    pub name: &'a mut Vec<u8>,
    pub value: &'a mut Vec<u8>,
    pub expiry: Option<Expiry>,
    next_element: &'a mut u64,
    read_back: &'a mut bool,
}

impl Access<'_> {
    /// Encodes a value for writing now.
    #[inline]
    pub fn encode<V: Codec>(&mut self, value: &V) -> Result<()> {
        self.value.clear();
        if let Some(expiry) = self.expiry {
            expiry.stamp(self.value);
        }
        let start = self.value.len();
        value.encode(self.value)?;
        check_value_len(self.value.len().saturating_sub(start))?;
        if !*self.read_back {
            check_read_back::<V>(self.value.get(start..).unwrap_or_default())?;
            *self.read_back = true;
        }
        Ok(())
    }

    /// Names the entry for a map key. The first byte keeps an empty key's name from being empty.
    #[inline]
    pub fn name_key<K: Key + ?Sized>(&mut self, key: &K) -> Result<()> {
        self.name.clear();
        self.name.push(0);
        key.encode_key(self.name)?;
        check_key_len(self.at.collection.len() + self.name.len())
    }

    /// Names a new list element. One counter serves all lists, so an append need not know a
    /// list's length. The name is the number's length and then its bytes, which sorts as it does.
    #[inline]
    pub fn name_next_element(&mut self) {
        let number = *self.next_element;
        *self.next_element = number.wrapping_add(1);
        let len = 8 - number.leading_zeros() as usize / 8;
        self.name.clear();
        self.name.push(len as u8);
        self.name.extend_from_slice(&number.to_be_bytes()[8 - len..]);
    }
}

#[inline]
pub(super) fn check_value_len(len: usize) -> Result<()> {
    if len <= MAX_VALUE_BYTES {
        return Ok(());
    }
    Err(Error::invalid(format_args!("a value has {len} bytes; the limit is {MAX_VALUE_BYTES}")))
}

/// A schema cannot show everything about a type, nor anything about a user's codec.
pub(crate) fn check_read_back<V: Codec>(encoded: &[u8]) -> Result<()> {
    V::decode(encoded)
        .map(drop)
        .map_err(|e| Error::invalid(e).context("the value cannot be read back"))
}
