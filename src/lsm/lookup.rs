//! Reads a tree by key or by prefix. Where tables are not local yet, it fetches what a batch of
//! lookups needs in two rounds of concurrent requests.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::merge_iterator::MergeIterator;
use super::part_cache::{FooterBytes, FooterPart};
use super::remote::RemotePart;
use super::table::{FilterKey, Index, RunCursor, may_contain, prefetch_filter};
use super::{Run, Table, Tree};
use crate::Result;
use crate::format::TableMetadata;
use crate::format::record::{self, StateId};
use crate::key_group::Group;
use crate::store::Change;

impl Tree {
    /// Returns the value of the entry with this whole `key`.
    pub fn get(&self, group: Group, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.prefetch([(group, key)])?;
        let Some(runs) = self.get_runs(group) else { return Ok(None) };
        let (collection, name) = record::split_key(key);
        let filter_key = FilterKey::of_collection(collection);
        let filters = self.load_filters(&runs, key, filter_key)?;
        for (run, filter) in runs.iter().zip(filters).rev() {
            if filter.is_some_and(|filter| may_contain(&filter, filter_key))
                && let Some(mut cursor) = RunCursor::seek(&self.store, &run.tables, key)?
                && cursor.key() == key
            {
                return Ok(cursor.read_change()?.entry().map(|(_, value)| value.to_vec()));
            }
            if !name.is_empty() && self.has_clear(run, collection)? {
                break;
            }
        }
        Ok(None)
    }

    /// Visits, in order, the entries whose keys start with `prefix` and are not less than `from`.
    /// The prefix is a state's id or a collection.
    pub fn scan(
        &self,
        group: Group,
        prefix: &[u8],
        from: &[u8],
        mut visit: impl FnMut(&[u8], &[u8]) -> ControlFlow<()>,
    ) -> Result<()> {
        let from = from.max(prefix);
        self.prefetch([(group, from)])?;
        let Some(runs) = self.get_runs(group) else { return Ok(()) };
        let is_collection = prefix.len() > size_of::<StateId>();
        let (filter_key, mut merge) =
            (FilterKey::of_collection(prefix), MergeIterator::within(prefix));
        let (first_collection, first_name) = record::split_key(from);
        let filters =
            self.load_filters(if is_collection { &runs } else { &[] }, from, filter_key)?;
        let mut is_cleared = false;
        for (rank, run) in runs.iter().enumerate().rev() {
            let may_have_prefix = match is_collection {
                true => {
                    filters[rank].as_ref().is_some_and(|filter| may_contain(filter, filter_key))
                }
                false => run.find_table(from).is_some_and(|it| it.metadata.has_state_of(prefix)),
            };
            if may_have_prefix {
                merge.add_run(rank, RunCursor::seek(&self.store, &run.tables, from)?);
            }
            // Older runs are left out of a cleared collection, or their dead entries would be read.
            let may_skip = is_collection || !first_name.is_empty();
            if !is_cleared && may_skip && rank > 0 && self.has_clear(run, first_collection)? {
                is_cleared = true;
                merge.add_clear(first_collection, rank);
            }
            if is_cleared && is_collection {
                break;
            }
        }
        let visit_change = |change: Change| {
            Ok(match change {
                Change::Put(key, value) => visit(key, value),
                Change::Delete(_) | Change::Clear(_) => ControlFlow::Continue(()),
            })
        };
        merge.try_for_each(visit_change).map(drop)
    }

    /// Fetches from the DFS what lookups that start at these keys will read first. It blocks. If memory
    /// cannot hold the indexes and filters for all keys, it returns how many keys it has served.
    #[inline]
    pub fn prefetch<'a>(
        &self,
        keys: impl IntoIterator<Item = (Group, &'a [u8])>,
    ) -> Result<Option<usize>> {
        if self.is_local() { Ok(None) } else { self.prefetch_remote(keys.into_iter().collect()) }
    }

    #[cold]
    fn prefetch_remote(&self, keys: Vec<(Group, &[u8])>) -> Result<Option<usize>> {
        let (store, mut served_count) = (&self.store, None);
        let mut candidates: Vec<(Arc<Table>, &[u8])> = Vec::new();
        let (mut footers, mut seen_ids) = (Vec::new(), BTreeSet::new());
        let mut free_bytes = store.get_footer_capacity();
        for (index, (group, key)) in keys.into_iter().enumerate() {
            if free_bytes == 0 {
                served_count = Some(index);
                break;
            }
            let runs = self.get_runs(group).unwrap_or_default();
            let tables = runs.iter().filter_map(|run| run.find_table(key));
            for table in tables.filter(|it| it.metadata.has_state_of(key) && !it.is_local()) {
                candidates.push((table.clone(), key));
                let TableMetadata { id, index, filter, .. } = &table.metadata;
                if free_bytes == 0 || !seen_ids.insert(*id) {
                    continue;
                }
                match store.find_footer(table)? {
                    Some((FooterBytes::Pinned(_), FooterBytes::Pinned(_))) => continue,
                    // It has to stay in the cache while the others arrive.
                    Some(_) => {}
                    None => footers.push((table.clone(), RemotePart::Footer)),
                }
                let footer_len = index.raw_len as usize + filter.raw_len as usize;
                free_bytes = free_bytes.saturating_sub(footer_len);
            }
        }
        store.fetch_parts(footers)?;

        let (mut blocks, mut stored) = (BTreeMap::new(), Vec::new());
        for (table, key) in candidates {
            let Some((index, filter)) = store.find_footer(&table)? else { continue };
            let (index, collection) = (Index::parse(&index)?, record::split_key(key).0);
            let block = index.get(index.seek(key));
            let Some(block) =
                block.filter(|_| may_contain(&filter, FilterKey::of_collection(collection)))
            else {
                continue;
            };
            let address = (table.metadata.id, block.range.start);
            if !store.can_cache(&block.range) {
                continue;
            }
            store.read_local(&table, block.range.clone(), &mut stored);
            if crc32fast::hash(&stored) != block.checksum && store.get_cached(address).is_none() {
                blocks.insert(address, (table.clone(), RemotePart::Block(block)));
            }
        }
        store.prefetch_blocks(blocks.into_values()).map(|()| served_count)
    }

    /// Returns each run's filter for `from`, and starts to load the part of it that `filter_key`
    /// needs, so that those cache misses overlap.
    #[inline]
    fn load_filters<'a>(
        &self,
        runs: &'a [Arc<Run>],
        from: &[u8],
        filter_key: FilterKey,
    ) -> Result<SmallVec<Option<FooterBytes<'a>>, 16>> {
        let mut filters = SmallVec::new();
        for run in runs {
            let filter = self.find_filter(run, from)?;
            filter.iter().for_each(|filter| prefetch_filter(filter, filter_key));
            filters.push(filter);
        }
        Ok(filters)
    }

    /// Returns the filter that says whether `run` has a key from `from` on in the same collection.
    /// If the table at `from` has none, its last key is beyond that collection, and so are all later
    /// tables.
    #[inline]
    fn find_filter<'a>(&self, run: &'a Run, from: &[u8]) -> Result<Option<FooterBytes<'a>>> {
        let table = run.find_table(from).filter(|table| table.metadata.has_state_of(from));
        table.map(|table| self.store.get_footer_part(table, FooterPart::Filter)).transpose()
    }

    fn has_clear(&self, run: &Run, collection: &[u8]) -> Result<bool> {
        let is_accepted =
            |filter: FooterBytes| may_contain(&filter, FilterKey::of_clear(collection));
        let is_possible =
            run.counts.removals > 0 && self.find_filter(run, collection)?.is_some_and(is_accepted);
        if is_possible
            && let Some(mut cursor) = RunCursor::seek(&self.store, &run.tables, collection)?
            && cursor.key() == collection
        {
            return Ok(matches!(cursor.read_change()?, Change::Clear(_)));
        }
        Ok(false)
    }
}
