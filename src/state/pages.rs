//! Reads a list or map a page at a time, so that it may be larger than memory.

use std::ops::ControlFlow;

use crate::backend::{Expiry, Handle};
use crate::{Keyed, Result};

/// Each page is twice as long as the last, so that a look at the first few entries is cheap.
const FIRST_PAGE: usize = 32;
const LONGEST_PAGE: usize = 1024;
const PAGE_BYTES: usize = 256 << 10;

pub(super) struct Pages {
    handle: Handle,
    /// The name that the next page starts at. `None` at the end.
    from: Option<Vec<u8>>,
    len: usize,
}

/// An entry that has not expired.
pub(super) struct Entry<'a> {
    pub name: &'a [u8],
    pub value: &'a [u8],
    /// With the time of its writing, if it has one.
    pub stored: &'a [u8],
}

impl Pages {
    #[inline]
    pub fn new(handle: Handle) -> Self {
        Self { handle, from: Some(Vec::new()), len: FIRST_PAGE }
    }

    #[inline]
    pub fn is_finished(&self) -> bool {
        self.from.is_none()
    }

    /// Adds what `read` makes of each entry of the next page. With `refresh` that counts as a
    /// read for TTL. After an error there are no more pages.
    #[inline]
    pub fn next<N: ?Sized, T>(
        &mut self,
        key: &mut Keyed<N>,
        refresh: bool,
        page: &mut Vec<T>,
        mut read: impl FnMut(Entry) -> Result<T>,
    ) -> Result<()> {
        let Some(from) = self.from.take() else { return Ok(()) };
        let access = key.access(self.handle)?;
        let (mut left, mut bytes, mut rest, mut refreshed) = (self.len, 0, None, Vec::new());
        let refreshing = access.expiry.filter(|_| refresh);
        access.entries.scan(access.at, &from, |name: &[u8], stored: &[u8]| {
            if left == 0 || bytes > PAGE_BYTES {
                rest = Some(name.to_vec());
                return Ok(ControlFlow::Break(()));
            }
            (left, bytes) = (left - 1, bytes + name.len() + stored.len());
            if let Some(value) = Expiry::live(access.expiry, stored) {
                page.push(read(Entry { name, value, stored })?);
                let renewed = Expiry::refreshed(refreshing, Some(stored), access.value);
                refreshed.extend(renewed.map(|renewed| (name.to_vec(), renewed.to_vec())));
            }
            Ok(ControlFlow::Continue(()))
        })?;
        for (name, renewed) in refreshed {
            access.entries.write_entry(access.at, &name, Some(&renewed))?;
        }
        (self.from, self.len) = (rest, LONGEST_PAGE.min(self.len * 2));
        Ok(())
    }

    #[inline]
    pub fn iter<N: ?Sized, T>(
        mut self,
        key: &mut Keyed<N>,
        mut read: impl FnMut(Entry) -> Result<T>,
    ) -> impl Iterator<Item = Result<T>> {
        let mut page = Vec::new().into_iter();
        std::iter::from_fn(move || {
            while page.len() == 0 && !self.is_finished() {
                let mut next = Vec::new();
                if let Err(cause) = self.next(key, true, &mut next, &mut read) {
                    return Some(Err(cause));
                }
                page = next.into_iter();
            }
            page.next().map(Ok)
        })
    }
}
