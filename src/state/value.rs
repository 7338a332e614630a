use super::common::{clear, decode, keyed_state};
use super::{Types, handle};
use crate::backend::{Expiry, Handle};
use crate::codec::Codec;
use crate::{Keyed, Result};

/// One value for each key and namespace.
pub struct ValueState<V, N: ?Sized = ()> {
    pub(super) handle: Handle,
    types: Types<V, N>,
}

handle!(ValueState<V, N: ?Sized>);
keyed_state!([V] ValueState<V, N>, |state| state.handle, is_value: true);

impl<V: Codec, N: ?Sized> ValueState<V, N> {
    /// The value, if there is one.
    #[inline]
    pub fn get(&self, key: &mut Keyed<N>) -> Result<Option<V>> {
        let access = key.access(self.handle)?;
        let found = access.entries.load(access.at, true)?;
        let stored = access.entries.value(found);
        let value = decode(access.expiry, stored)?;
        if let Some(refreshed) = Expiry::refreshed(access.expiry, stored, access.value) {
            access.entries.put_value(access.at, found, refreshed)?;
        }
        Ok(value)
    }

    /// Sets the value, without reading the old one.
    #[inline]
    pub fn set(&self, key: &mut Keyed<N>, value: &V) -> Result<()> {
        let mut access = key.access(self.handle)?;
        access.encode(value)?;
        let found = access.entries.find(access.at)?;
        access.entries.put_value(access.at, found, access.value)
    }

    /// Replaces the value by what `change` makes of it, in one lookup, and returns the new one.
    #[inline]
    pub fn update(&self, key: &mut Keyed<N>, change: impl FnOnce(Option<V>) -> V) -> Result<V> {
        let mut access = key.access(self.handle)?;
        let found = access.entries.load(access.at, true)?;
        let value = change(decode(access.expiry, access.entries.value(found))?);
        access.encode(&value)?;
        access.entries.put_value(access.at, found, access.value)?;
        Ok(value)
    }

    /// Removes the value and returns it.
    pub fn take(&self, key: &mut Keyed<N>) -> Result<Option<V>> {
        let access = key.access(self.handle)?;
        let found = access.entries.load(access.at, true)?;
        let value = decode(access.expiry, access.entries.value(found))?;
        access.entries.remove(access.at, found, true).map(|()| value)
    }

    /// Removes the value.
    #[inline]
    pub fn clear(&self, key: &mut Keyed<N>) -> Result<()> {
        clear(key.access(self.handle)?, true)
    }
}
