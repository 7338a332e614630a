//! State that belongs to a subtask. It is held in memory, outside the memory budget. Up to 16 KiB
//! it is in every checkpoint's upload; a larger one is uploaded, whole, only when it has changed.

use std::borrow::Borrow;
use std::sync::Arc;

use bytes::Bytes;

use super::{Types, handle};
use crate::backend::{Handle, OperatorContent, check_read_back};
use crate::codec::{Codec, Key};
use crate::{Backend, Result};

/// A subtask's list: a source's offsets, say, or a sink's staged files.
pub struct OperatorList<V> {
    handle: Handle,
    types: Types<V>,
}

handle!(OperatorList<V>);

impl<V: Codec> OperatorList<V> {
    /// All items, in order.
    pub fn get<K: ?Sized>(&self, backend: &Backend<K>) -> Result<Vec<V>> {
        content(backend, self.handle)?.items.iter().map(|item| V::decode(item)).collect()
    }

    /// Appends an item.
    pub fn push<K: ?Sized>(&self, backend: &mut Backend<K>, item: &V) -> Result<()> {
        let (index, item) = (backend.core.operator_index(self.handle)?, encode_item(item)?);
        Arc::make_mut(&mut backend.core.operator_states.change(index, [&item], |_| 0)?.items)
            .push(item);
        Ok(())
    }

    /// Makes these the only items. The same items again count as no change.
    pub fn replace<K: ?Sized>(
        &self,
        backend: &mut Backend<K>,
        items: impl IntoIterator<Item = impl Borrow<V>>,
    ) -> Result<()> {
        let items: Vec<_> =
            items.into_iter().map(|i| encode_item::<V>(i.borrow())).collect::<Result<_>>()?;
        if *content(backend, self.handle)?.items != items {
            let index = backend.core.operator_index(self.handle)?;
            let content =
                backend.core.operator_states.change(index, &items, OperatorContent::bytes)?;
            content.items = Arc::new(items);
        }
        Ok(())
    }

    /// Removes all items.
    pub fn clear<K: ?Sized>(&self, backend: &mut Backend<K>) -> Result<()> {
        self.replace(backend, std::iter::empty::<V>())
    }
}

/// A map of which every subtask has the same copy: rules or reference data, say.
pub struct BroadcastState<M: ?Sized, V> {
    handle: Handle,
    types: Types<M, V>,
}

handle!(BroadcastState<M: ?Sized, V>);

impl<M: Key + ?Sized, V: Codec> BroadcastState<M, V> {
    /// The value of an entry.
    pub fn get<K: ?Sized>(&self, backend: &Backend<K>, entry: &M) -> Result<Option<V>> {
        let found = content(backend, self.handle)?.map.get(&*encode(entry)?);
        found.map(|value| V::decode(value)).transpose()
    }

    /// Whether there is such an entry.
    pub fn contains<K: ?Sized>(&self, backend: &Backend<K>, entry: &M) -> Result<bool> {
        Ok(content(backend, self.handle)?.map.contains_key(&*encode(entry)?))
    }

    /// All entries, in the order of their encoded keys.
    pub fn entries<K: ?Sized>(&self, backend: &Backend<K>) -> Result<Vec<(M::Owned, V)>> {
        let mut entries = Vec::from_iter(&content(backend, self.handle)?.map);
        entries.sort_unstable();
        entries
            .into_iter()
            .map(|(key, value)| Ok((M::Owned::decode(key)?, V::decode(value)?)))
            .collect()
    }

    /// Sets an entry.
    pub fn put<K: ?Sized>(&self, backend: &mut Backend<K>, entry: &M, value: &V) -> Result<()> {
        let (key, value) = (to_item::<M::Owned>(encode(entry)?)?, encode_item(value)?);
        if content(backend, self.handle)?.map.get(&key) != Some(&value) {
            let (index, states) =
                (backend.core.operator_index(self.handle)?, &mut backend.core.operator_states);
            states
                .change(index, [&key, &value], |old| old.entry_bytes(&key))?
                .map
                .insert(key, value);
        }
        Ok(())
    }

    /// Removes an entry, if it is there.
    pub fn remove<K: ?Sized>(&self, backend: &mut Backend<K>, entry: &M) -> Result<()> {
        let key = Bytes::from(encode(entry)?);
        if content(backend, self.handle)?.map.contains_key(&key) {
            let (index, states) =
                (backend.core.operator_index(self.handle)?, &mut backend.core.operator_states);
            states.change(index, [], |old| old.entry_bytes(&key))?.map.swap_remove(&key);
        }
        Ok(())
    }

    /// Removes all entries.
    pub fn clear<K: ?Sized>(&self, backend: &mut Backend<K>) -> Result<()> {
        if !content(backend, self.handle)?.map.is_empty() {
            let index = backend.core.operator_index(self.handle)?;
            backend.core.operator_states.change(index, [], OperatorContent::bytes)?.map.clear();
        }
        Ok(())
    }
}

fn content<K: ?Sized>(backend: &Backend<K>, handle: Handle) -> Result<&OperatorContent> {
    Ok(backend.core.operator_states.get(backend.core.operator_index(handle)?))
}

fn encode<T: Key + ?Sized>(value: &T) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    value.encode_key(&mut bytes).map(|()| bytes)
}

fn encode_item<V: Codec>(item: &V) -> Result<Bytes> {
    let mut bytes = Vec::new();
    item.encode(&mut bytes)?;
    to_item::<V>(bytes)
}

/// Operator state is read only at a restore, which is too late to learn that it cannot be.
fn to_item<V: Codec>(bytes: Vec<u8>) -> Result<Bytes> {
    // Spare capacity would be memory that the limit does not count.
    check_read_back::<V>(&bytes).map(|()| bytes.into_boxed_slice().into())
}
