use std::borrow::Borrow;

use super::common::{clear, has_data, keyed_state};
use super::pages::Pages;
use super::{Types, handle};
use crate::backend::Handle;
use crate::codec::{Codec, Key};
use crate::{Keyed, Result};

/// A list for each key and namespace. An append costs the same however long it is, and one list
/// may be larger than memory.
pub struct ListState<V, N: ?Sized = ()> {
    handle: Handle,
    types: Types<V, N>,
}

handle!(ListState<V, N: ?Sized>);
keyed_state!([V] ListState<V, N>, |state| state.handle, is_value: false);

impl<V: Codec, N: Key + ?Sized> ListState<V, N> {
    /// Appends an element.
    #[inline]
    pub fn push(&self, key: &mut Keyed<N>, element: &V) -> Result<()> {
        let mut access = key.access(self.handle)?;
        access.encode(element)?;
        access.name_next_element();
        access.entries.append_entry(access.at, access.name, access.value)
    }

    /// Appends elements. If one is refused, those before it stay.
    pub fn extend(
        &self,
        key: &mut Keyed<N>,
        elements: impl IntoIterator<Item = impl Borrow<V>>,
    ) -> Result<()> {
        elements.into_iter().try_for_each(|element| self.push(key, element.borrow()))
    }

    /// Makes these the only elements. If one is refused, the list is left as it was.
    pub fn replace(
        &self,
        key: &mut Keyed<N>,
        elements: impl IntoIterator<Item = impl Borrow<V>>,
    ) -> Result<()> {
        let mut access = key.access(self.handle)?;
        let mut encode = |element: &V| access.encode(element).map(|()| access.value.clone());
        let stored: Vec<_> =
            elements.into_iter().map(|e| encode(e.borrow())).collect::<Result<_>>()?;
        self.clear(key)?;
        self.append_stored(key, stored)
    }

    /// All elements, in order.
    #[inline]
    pub fn get(&self, key: &mut Keyed<N>) -> Result<Vec<V>> {
        let (mut pages, mut elements) = (Pages::new(self.handle), Vec::new());
        while !pages.is_finished() {
            pages.next(key, true, &mut elements, |entry| V::decode(entry.value))?;
        }
        Ok(elements)
    }

    /// The elements in order, read a few at a time.
    #[inline]
    pub fn iter<'a, 'k>(
        &self,
        key: &'a mut Keyed<'k, N>,
    ) -> impl Iterator<Item = Result<V>> + use<'a, 'k, V, N> {
        Pages::new(self.handle).iter(key, |entry| V::decode(entry.value))
    }

    /// Whether it has no elements.
    pub fn is_empty(&self, key: &mut Keyed<N>) -> Result<bool> {
        Ok(!has_data(&mut key.access(self.handle)?, false)?)
    }

    /// Removes all elements, in one small log record.
    #[inline]
    pub fn clear(&self, key: &mut Keyed<N>) -> Result<()> {
        clear(key.access(self.handle)?, false)
    }

    /// Moves the key's lists in the `sources` to the end of the one in its selected namespace.
    /// Elements keep their age for TTL.
    pub fn merge(
        &self,
        key: &mut Keyed<N>,
        sources: impl IntoIterator<Item = impl Borrow<N>>,
    ) -> Result<()> {
        for source in sources {
            let (source, mut pages, mut page) =
                (source.borrow(), Pages::new(self.handle), Vec::new());
            while !pages.is_finished() {
                let read = |source: &mut Keyed<N>| {
                    pages.next(source, false, &mut page, |e| Ok(e.stored.to_vec()))
                };
                if key.in_other(source, read)?.is_none() {
                    break;
                }
                self.append_stored(key, page.drain(..))?;
            }
            key.in_other(source, |source| self.clear(source))?;
        }
        Ok(())
    }

    fn append_stored(
        &self,
        key: &mut Keyed<N>,
        stored: impl IntoIterator<Item = Vec<u8>>,
    ) -> Result<()> {
        stored.into_iter().try_for_each(|stored| {
            let mut access = key.access(self.handle)?;
            access.name_next_element();
            access.entries.append_entry(access.at, access.name, &stored)
        })
    }
}
