//! What all kinds of keyed state but timers can do.

use std::borrow::Borrow;
use std::marker::PhantomData;
use std::ops::ControlFlow;

use super::Types;
use crate::backend::{Access, Expiry, Handle};
use crate::cache::{StoreCursor, Stored};
use crate::codec::{Codec, Key};
use crate::format::{SequenceNumber, record};
use crate::{Backend, Error, Keyed, Result};

const KEYS_PAGE: usize = 256;

pub(super) mod sealed {
    /// Keeps a private type out of the public trait.
    #[derive(Debug)]
    pub struct Parts {
        pub(in crate::state) handle: crate::backend::Handle,
        pub(in crate::state) is_value: bool,
    }

    pub trait Sealed {
        fn parts(&self) -> Parts;
    }
}

/// Value, list, map, reducing and aggregating state.
pub trait KeyedState: sealed::Sealed {
    /// The type of its namespaces, or `()`.
    type Namespace: Key + ?Sized;

    /// Starts loading the state of keys that are about to be used.
    ///
    /// An access to a large state mostly waits for memory. Calling this for each batch of 32 to
    /// 64 records lets those waits overlap, which can multiply throughput. Keys that only the store
    /// has are read here, by several threads if cores are spare. It changes no result.
    #[inline]
    fn prefetch<K: Key + ?Sized>(
        &self,
        backend: &mut Backend<K>,
        keys: impl IntoIterator<Item = impl Borrow<K>>,
    ) where
        Self: KeyedState<Namespace = ()>,
    {
        self.prefetch_within(backend, keys.into_iter().map(|key| (key, ())));
    }

    /// Like [`prefetch`](Self::prefetch), for keys with their namespaces.
    #[inline]
    fn prefetch_within<K: Key + ?Sized>(
        &self,
        backend: &mut Backend<K>,
        keys: impl IntoIterator<Item = (impl Borrow<K>, impl Borrow<Self::Namespace>)>,
    ) {
        let sealed::Parts { handle, is_value } = self.parts();
        backend.core.prefetch::<K, Self::Namespace>(handle, is_value, keys.into_iter());
    }

    /// Begins a visit of all keys and namespaces that have anything in this state, in no useful
    /// order. State may be changed meanwhile: a key that is cleared before its turn is left out,
    /// and a new one may or may not be seen.
    ///
    /// It first waits for the store to catch up, so it is for occasional use.
    fn keys<K: Key + ?Sized>(&self, backend: &mut Backend<K>) -> Result<Keys<K, Self::Namespace>> {
        let (sealed::Parts { handle, is_value }, core) = (self.parts(), &mut backend.core);
        let cursor = StoreCursor::new(core.state_id(handle)?, core.entries.groups.clone());
        core.flush_and_download()?;
        Ok(Keys { handle, is_value, cursor, page: Vec::new(), read_at: 0, types: PhantomData })
    }
}

/// Makes a state a [`KeyedState`].
macro_rules! keyed_state {
    ([$($bounds:tt)*] $state:ty, |$it:ident| $handle:expr, is_value: $is_value:expr) => {
        impl<$($bounds)*, N: ?Sized> super::common::sealed::Sealed for $state {
            #[inline]
            fn parts(&self) -> super::common::sealed::Parts {
                let $it = self;
                super::common::sealed::Parts { handle: $handle, is_value: $is_value }
            }
        }

        impl<$($bounds)*, N: crate::codec::Key + ?Sized> super::KeyedState for $state {
            type Namespace = N;
        }
    };
}
pub(super) use keyed_state;

/// A visit of all keys of a state. It does not borrow the backend, so state can be used meanwhile.
pub struct Keys<K: ?Sized, N: ?Sized = ()> {
    handle: Handle,
    is_value: bool,
    cursor: StoreCursor,
    /// The first entry of each collection.
    page: Vec<Stored>,
    /// The sequence number that the store had before the page was read.
    read_at: SequenceNumber,
    types: Types<K, N>,
}

impl<K: Key + ?Sized, N: Key + ?Sized> Keys<K, N> {
    /// The next key and namespace.
    pub fn next(&mut self, backend: &mut Backend<K>) -> Result<Option<(K::Owned, N::Owned)>> {
        let core = &mut *backend.core;
        core.state_id(self.handle)?;
        loop {
            let Some(Stored { group, key, value }) = self.page.pop() else {
                if self.cursor.is_finished() {
                    return Ok(None);
                }
                let mut last = Vec::new();
                self.read_at = core.flushed();
                self.page = self.cursor.page(&core.entries, KEYS_PAGE, |key, _| {
                    let collection = record::split_key(key).0;
                    let is_first = collection != last;
                    collection.clone_into(&mut last);
                    is_first
                })?;
                self.cursor.skip(&last);
                continue;
            };
            core.run_maintenance_if_due()?;
            // A value that is not in memory is as the page has it, unless a later flush let it go.
            if self.is_value && core.flushed() == self.read_at {
                core.entries.remember_value(&key, value)?;
            }
            let mut keyed = Keyed::<N>::stored(core, group, record::split_key(&key).0);
            if has_data(&mut keyed.access(self.handle)?, self.is_value)? {
                return decode_address::<K, N>(&key[size_of::<record::StateId>()..]).map(Some);
            }
        }
    }
}

impl<K: ?Sized, N: ?Sized> std::fmt::Debug for Keys<K, N> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Keys").finish_non_exhaustive()
    }
}

/// Decodes the key and the namespace that `fields` start with.
pub(super) fn decode_address<K: Key + ?Sized, N: Key + ?Sized>(
    mut fields: &[u8],
) -> Result<(K::Owned, N::Owned)> {
    let mut next =
        || record::pop_field(&mut fields).ok_or_else(|| Error::damaged("a malformed key"));
    Ok((K::Owned::decode(next()?)?, N::Owned::decode(next()?)?))
}

/// Whether anything there has not expired. It refreshes nothing.
pub(super) fn has_data(access: &mut Access, is_value: bool) -> Result<bool> {
    let Access { entries, at, expiry, .. } = access;
    let is_live = |stored: &[u8]| Expiry::live(*expiry, stored).is_some();
    if is_value {
        let found = entries.load(*at, true)?;
        return Ok(entries.value(found).is_some_and(is_live));
    }
    let mut any = false;
    entries.scan(*at, &[], |_: &[u8], stored: &[u8]| {
        any = is_live(stored);
        Ok(if any { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    })?;
    Ok(any)
}

#[inline]
pub(super) fn clear(access: Access, is_value: bool) -> Result<()> {
    let found = access.entries.find(access.at)?;
    access.entries.remove(access.at, found, is_value)
}

/// Decodes a stored value, unless there is none or it has expired.
#[inline]
pub(super) fn decode<V: Codec>(expiry: Option<Expiry>, stored: Option<&[u8]>) -> Result<Option<V>> {
    stored.and_then(|stored| Expiry::live(expiry, stored)).map(V::decode).transpose()
}
