//! Keeps indexes and filters in memory, and the blocks that lookups have fetched from the DFS.

use std::collections::BTreeSet;
use std::ops::{Deref, Range};
use std::sync::Arc;

use bytes::Bytes;
use foldhash::fast::FixedState;
use lru::LruCache;

use super::{Table, TableStore};
use crate::Result;
use crate::format::{Extent, TableId};

/// What a cached item takes beside its bytes.
const ITEM_OVERHEAD: usize = 128;

/// A table, and the offset of a part in it.
type CacheKey = (TableId, u64);

/// It evicts strictly by recency, since all that a prefetch fetches must stay until its lookups have
/// come. The budget's gauge counts its bytes.
pub(super) type PartCache = LruCache<CacheKey, Bytes, FixedState>;

/// What follows a table's data blocks.
#[derive(Clone, Copy)]
pub(super) enum FooterPart {
    Index,
    Filter,
}

impl FooterPart {
    #[inline]
    pub fn get_extent(self, table: &Table) -> Extent {
        match self {
            Self::Index => table.metadata.index,
            Self::Filter => table.metadata.filter,
        }
    }
}

/// A decompressed index or filter. A pinned one costs a lookup no lock and no reference count.
pub(super) enum FooterBytes<'a> {
    Pinned(&'a [u8]),
    Cached(Bytes),
}

impl Deref for FooterBytes<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Pinned(bytes) => bytes,
            Self::Cached(bytes) => bytes,
        }
    }
}

impl TableStore {
    /// Returns a table's index or filter. It blocks if that is only on the DFS.
    #[inline]
    pub(super) fn get_footer_part<'a>(
        &self,
        table: &'a Arc<Table>,
        part: FooterPart,
    ) -> Result<FooterBytes<'a>> {
        match self.find_footer_part(table, part)? {
            Some(bytes) => Ok(bytes),
            None => self.read_remote_footer_part(table, part).map(FooterBytes::Cached),
        }
    }

    /// Returns a table's index or filter, if that needs no request to the DFS.
    #[inline]
    fn find_footer_part<'a>(
        &self,
        table: &'a Table,
        part: FooterPart,
    ) -> Result<Option<FooterBytes<'a>>> {
        match table.pinned[part as usize].get() {
            Some(bytes) => Ok(Some(FooterBytes::Pinned(bytes))),
            None if part.get_extent(table).raw_len == 0 => Ok(Some(FooterBytes::Pinned(&[]))),
            None => self.find_unpinned(table, part),
        }
    }

    /// Returns a table's index and filter, if that needs no request to the DFS.
    pub(super) fn find_footer<'a>(
        &self,
        table: &'a Table,
    ) -> Result<Option<(FooterBytes<'a>, FooterBytes<'a>)>> {
        let index = self.find_footer_part(table, FooterPart::Index)?;
        Ok(index.zip(self.find_footer_part(table, FooterPart::Filter)?))
    }

    fn find_unpinned<'a>(
        &self,
        table: &'a Table,
        part: FooterPart,
    ) -> Result<Option<FooterBytes<'a>>> {
        let (extent, mut stored) = (part.get_extent(table), Vec::new());
        // A part is pinned as soon as there is room, even if the cache has it.
        if let Some(bytes) = self.get_cached((table.metadata.id, extent.offset)) {
            return Ok(Some(self.try_pin(table, part, bytes)));
        }
        self.read_local(table, extent.range(), &mut stored);
        extent.check(&stored).ok().map(|()| self.keep_footer_part(table, part, &stored)).transpose()
    }

    /// Decompresses an index or a filter whose checksum has passed, and keeps it in memory.
    pub(super) fn keep_footer_part<'a>(
        &self,
        table: &'a Table,
        part: FooterPart,
        stored: &[u8],
    ) -> Result<FooterBytes<'a>> {
        let extent = part.get_extent(table);
        let bytes = extent.decompress(stored).map_err(|cause| table.add_context(cause))?;
        let kept = self.try_pin(table, part, bytes.into());
        if let FooterBytes::Cached(bytes) = &kept {
            self.cache_part((table.metadata.id, extent.offset), bytes.clone());
        }
        Ok(kept)
    }

    fn try_pin<'a>(&self, table: &'a Table, part: FooterPart, bytes: Bytes) -> FooterBytes<'a> {
        if self.budget.pinned_footers.is_full() {
            return FooterBytes::Cached(bytes);
        }
        self.evict(table, part);
        let count = || self.count_bytes(bytes, |budget| &budget.pinned_footers);
        FooterBytes::Pinned(table.pinned[part as usize].get_or_init(count))
    }

    /// Returns how many bytes of indexes and filters a prefetch may use: those that can still be
    /// pinned, and half of the cache.
    pub(super) fn get_footer_capacity(&self) -> usize {
        let (pinned, cache) = (&self.budget.pinned_footers, &self.budget.table_cache);
        pinned.limit.saturating_sub(pinned.get()) + cache.limit / 2
    }

    /// Whether a part at `range` is small enough for the cache to take it.
    pub(super) fn can_cache(&self, range: &Range<u64>) -> bool {
        range.end.saturating_sub(range.start) <= self.budget.table_cache.limit as u64 / 4
    }

    pub(super) fn get_cached(&self, key: CacheKey) -> Option<Bytes> {
        self.cache.lock().get(&key).cloned()
    }

    pub(super) fn cache_part(&self, key: CacheKey, part: Bytes) {
        if !self.can_cache(&(0..part.len() as u64)) {
            return;
        }
        let (mut cache, gauge) = (self.cache.lock(), &self.budget.table_cache);
        gauge.add(part.len() + ITEM_OVERHEAD);
        self.count_evicted(cache.put(key, part));
        while gauge.is_full() && !cache.is_empty() {
            self.count_evicted(cache.pop_lru().map(|(_, part)| part));
        }
    }

    /// Frees the cache of a table that no lookup will read again.
    pub(super) fn evict_footer(&self, table: &Table) {
        self.evict(table, FooterPart::Index);
        self.evict(table, FooterPart::Filter);
    }

    /// Frees the cache of all that was fetched of `tables`, which are local now.
    pub(super) fn evict_tables(&self, tables: &[Arc<Table>]) {
        let ids = BTreeSet::from_iter(tables.iter().map(|table| table.metadata.id));
        let mut cache = self.cache.lock();
        let keys = cache.iter().map(|(key, _)| *key).filter(|(id, _)| ids.contains(id));
        Vec::from_iter(keys).iter().for_each(|key| self.count_evicted(cache.pop(key)));
    }

    fn evict(&self, table: &Table, part: FooterPart) {
        let mut cache = self.cache.lock();
        self.count_evicted(cache.pop(&(table.metadata.id, part.get_extent(table).offset)));
    }

    fn count_evicted(&self, part: Option<Bytes>) {
        self.budget.table_cache.remove(part.map_or(0, |part| part.len() + ITEM_OVERHEAD));
    }
}
