//! Turns sorted changes into the tables of one run.

use std::sync::Arc;

use bytes::Bytes;

use super::filter::{FilterKey, build_filter};
use super::index::IndexBuilder;
use crate::Result;
use crate::format::record::{self, StateId};
use crate::format::{Compressor, Counts, Effort, Extent, TableMetadata};
use crate::lsm::{Destination, Run, Table, TableStore};
use crate::store::Change;

/// What a run is to its key group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Level {
    /// The oldest run. It has nothing to remove, so it holds only puts. It has no filter, since
    /// most lookups that get this far find their key.
    Base,
    Delta,
}

impl Level {
    /// The level of a run that goes on top of `run_count` others.
    pub fn above(run_count: usize) -> Self {
        if run_count == 0 { Self::Base } else { Self::Delta }
    }
}

/// Takes changes in key order, with no key twice.
pub(crate) struct RunBuilder {
    store: Arc<TableStore>,
    level: Level,
    destination: Destination,
    tables: Vec<Arc<Table>>,
    table: TableBuilder,
}

#[derive(Default)]
struct TableBuilder {
    bytes: Vec<u8>,
    raw_len: usize,
    /// The records of the open block, and where the last of them starts.
    block: Vec<u8>,
    last_record: usize,
    last_key: Vec<u8>,
    index: IndexBuilder,
    filter_keys: Vec<FilterKey>,
    states: Vec<(StateId, Counts)>,
}

impl RunBuilder {
    pub fn new(store: &Arc<TableStore>, level: Level, destination: Destination) -> Self {
        let (tables, table) = Default::default();
        Self { store: store.clone(), level, destination, tables, table }
    }

    #[inline]
    pub fn push(&mut self, change: Change) -> Result<()> {
        match self.level {
            Level::Base if change.entry().is_none() => return Ok(()),
            Level::Base => {}
            Level::Delta => self.table.add_to_filter(change),
        }
        let (table, budget) = (&mut self.table, &self.store.budget);
        table.count(change);
        match change {
            Change::Put(key, value) if value.len() >= budget.table_block => {
                table.push_large_put(key, value)?;
            }
            _ => table.push(change, budget.table_block)?,
        }
        if table.raw_len as u64 >= budget.pack { self.finish_table() } else { Ok(()) }
    }

    pub fn extend<'a>(&mut self, changes: impl IntoIterator<Item = Change<'a>>) -> Result<()> {
        changes.into_iter().try_for_each(|change| self.push(change))
    }

    /// Returns the run, unless it is empty.
    pub fn finish(mut self) -> Result<Option<Arc<Run>>> {
        self.finish_table()?;
        Ok((!self.tables.is_empty()).then(|| Run::new(self.tables)))
    }

    fn finish_table(&mut self) -> Result<()> {
        self.store.executor.check()?;
        let table = std::mem::take(&mut self.table);
        if !table.states.is_empty() {
            let (metadata, bytes) = table.finish(self.store.allocate_table_id())?;
            self.tables.push(self.store.insert(metadata, bytes, self.destination)?);
        }
        Ok(())
    }
}

impl TableBuilder {
    #[inline]
    fn count(&mut self, change: Change) {
        let state = change.key().first_chunk().copied().unwrap_or_default();
        if self.states.last().is_none_or(|(last, _)| *last != state) {
            self.states.push((state, Counts::default()));
        }
        self.states.last_mut().into_iter().for_each(|(_, counts)| counts.add_change(change));
    }

    #[inline]
    fn push(&mut self, change: Change, block_len: usize) -> Result<()> {
        self.last_record = self.block.len();
        record::push(&mut self.block, &[], change);
        if self.block.len() >= block_len { self.finish_block() } else { Ok(()) }
    }

    /// Gives the put a block of its own, which a reader loads only if it needs the value.
    fn push_large_put(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.finish_block()?;
        let (header, bytes) = (&mut self.block, &mut self.bytes);
        record::push_put_header(header, key, value.len());
        let block =
            Compressor::with(|zstd| zstd.append_parts(header, value, Effort::Normal, bytes))?;
        key.clone_into(&mut self.last_key);
        self.add_block(block, true);
        Ok(())
    }

    fn add_block(&mut self, block: Extent, is_single_put: bool) {
        self.index.push(&self.last_key, self.bytes.len(), block.checksum, is_single_put);
        self.raw_len += block.raw_len as usize;
        self.block.clear();
    }

    #[inline]
    fn add_to_filter(&mut self, change: Change) {
        let key = FilterKey::of_collection(record::split_key(change.key()).0);
        if let Change::Clear(collection) = change {
            self.filter_keys.push(FilterKey::of_clear(collection));
        }
        if self.filter_keys.last() != Some(&key) {
            self.filter_keys.push(key);
        }
    }

    fn finish_block(&mut self) -> Result<()> {
        if self.block.is_empty() {
            return Ok(());
        }
        let block =
            Compressor::with(|zstd| zstd.append(&self.block, Effort::Normal, &mut self.bytes))?;
        record::first(&self.block[self.last_record..]).key().clone_into(&mut self.last_key);
        self.add_block(block, false);
        Ok(())
    }

    fn finish(mut self, id: u64) -> Result<(TableMetadata, Bytes)> {
        self.finish_block()?;
        let Self { mut bytes, last_key, index, filter_keys, states, .. } = self;
        let mut append =
            |raw: Vec<u8>| Compressor::with(|zstd| zstd.append(&raw, Effort::Least, &mut bytes));
        let (index, filter) = (append(index.finish())?, append(build_filter(&filter_keys))?);
        let (checksum, last_key) = (crc32fast::hash(&bytes), last_key.into());
        bytes.shrink_to_fit();
        Ok((TableMetadata { id, index, filter, checksum, last_key, states }, bytes.into()))
    }
}
