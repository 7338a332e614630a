use super::common::{clear, decode, has_data, keyed_state};
use super::pages::{Entry, Pages};
use super::{Types, handle};
use crate::backend::{Expiry, Handle};
use crate::codec::{Codec, Key};
use crate::{Keyed, Result};

/// A map from `M` to `V` for each key and namespace. Each entry is logged by itself, and one map
/// may be larger than memory.
pub struct MapState<M: ?Sized, V, N: ?Sized = ()> {
    handle: Handle,
    types: Types<M, V, N>,
}

handle!(MapState<M: ?Sized, V, N: ?Sized>);
keyed_state!([M: ?Sized, V] MapState<M, V, N>, |state| state.handle, is_value: false);

impl<M: Key + ?Sized, V: Codec, N: ?Sized> MapState<M, V, N> {
    /// The value of an entry.
    #[inline]
    pub fn get(&self, key: &mut Keyed<N>, entry: &M) -> Result<Option<V>> {
        self.read(key, entry, decode)
    }

    /// Whether there is such an entry.
    pub fn contains(&self, key: &mut Keyed<N>, entry: &M) -> Result<bool> {
        self.read(key, entry, |expiry, stored| {
            Ok(stored.and_then(|s| Expiry::live(expiry, s)).is_some())
        })
    }

    #[inline]
    fn read<T>(
        &self,
        key: &mut Keyed<N>,
        entry: &M,
        read: impl FnOnce(Option<Expiry>, Option<&[u8]>) -> Result<T>,
    ) -> Result<T> {
        let mut access = key.access(self.handle)?;
        access.name_key(entry)?;
        let stored = access.entries.entry(access.at, access.name)?;
        let result = read(access.expiry, stored)?;
        if let Some(refreshed) = Expiry::refreshed(access.expiry, stored, access.value) {
            access.entries.write_entry(access.at, access.name, Some(refreshed))?;
        }
        Ok(result)
    }

    /// Sets an entry.
    #[inline]
    pub fn put(&self, key: &mut Keyed<N>, entry: &M, value: &V) -> Result<()> {
        let mut access = key.access(self.handle)?;
        access.name_key(entry)?;
        access.encode(value)?;
        access.entries.write_entry(access.at, access.name, Some(access.value))
    }

    /// Replaces an entry's value by what `change` makes of it, and returns the new one.
    #[inline]
    pub fn update(
        &self,
        key: &mut Keyed<N>,
        entry: &M,
        change: impl FnOnce(Option<V>) -> V,
    ) -> Result<V> {
        let mut access = key.access(self.handle)?;
        access.name_key(entry)?;
        let value = change(decode(access.expiry, access.entries.entry(access.at, access.name)?)?);
        access.encode(&value)?;
        access.entries.write_entry(access.at, access.name, Some(access.value)).map(|()| value)
    }

    /// Removes an entry, if it is there.
    #[inline]
    pub fn remove(&self, key: &mut Keyed<N>, entry: &M) -> Result<()> {
        let mut access = key.access(self.handle)?;
        access.name_key(entry)?;
        access.entries.write_entry(access.at, access.name, None)
    }

    /// The entries, read a few at a time, in the order of their encoded keys.
    pub fn iter<'a, 'k>(
        &self,
        key: &'a mut Keyed<'k, N>,
    ) -> impl Iterator<Item = Result<(M::Owned, V)>> + use<'a, 'k, M, V, N> {
        Pages::new(self.handle).iter(key, |entry| Self::decode_entry(&entry))
    }

    /// Removes the entries for which `keep` is false. It refreshes no TTL.
    pub fn retain(
        &self,
        key: &mut Keyed<N>,
        mut keep: impl FnMut(M::Owned, V) -> bool,
    ) -> Result<()> {
        let (mut pages, mut page) = (Pages::new(self.handle), Vec::new());
        while !pages.is_finished() {
            pages
                .next(key, false, &mut page, |e| Ok((e.name.to_vec(), Self::decode_entry(&e)?)))?;
            for (name, (entry, value)) in page.drain(..) {
                if !keep(entry, value) {
                    let access = key.access(self.handle)?;
                    access.entries.write_entry(access.at, &name, None)?;
                }
            }
        }
        Ok(())
    }

    /// Whether it has no entries.
    pub fn is_empty(&self, key: &mut Keyed<N>) -> Result<bool> {
        Ok(!has_data(&mut key.access(self.handle)?, false)?)
    }

    /// Removes all entries, in one small log record.
    pub fn clear(&self, key: &mut Keyed<N>) -> Result<()> {
        clear(key.access(self.handle)?, false)
    }

    fn decode_entry(entry: &Entry) -> Result<(M::Owned, V)> {
        Ok((M::Owned::decode(entry.name.get(1..).unwrap_or_default())?, V::decode(entry.value)?))
    }
}
