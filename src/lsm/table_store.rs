//! All tables of a process: it reads their parts from memory, the local store or the DFS, and
//! deletes the local copies that nothing refers to.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use memmap2::MmapMut;
use parking_lot::Mutex;

use super::part_cache::PartCache;
use super::remote::RemoteReader;
use super::table::{LocalCopy, RemoteCopy};
use super::{LocalStore, SpillFile, Table};
use crate::Result;
use crate::budget::{Budget, Gauge};
use crate::dfs::Dfs;
use crate::executor::{Executor, random_id};
use crate::format::{Generation, PackedTable, TableId, TableMetadata};
use crate::metrics::Recorder;
use crate::process::Process;
use crate::store::clamp;

/// How much of a whole table is read from the store at once.
const READ_LEN: usize = 64 << 10;
/// A spill file is freed only with its last table, so a new one is begun at this length.
const MAX_SPILL_FILE_LEN: u64 = 256 << 20;

/// Where a table's bytes go when they are built or downloaded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Destination {
    Store,
    /// Memory while there is room, and then a spill file, so that a restore never waits for the store.
    Buffer,
}

pub(crate) struct TableStore {
    pub executor: Arc<Executor>,
    pub budget: Arc<Budget>,
    pub metrics: Arc<Recorder>,
    /// For files that have no name.
    pub scratch_directory: PathBuf,
    pub(super) local: Arc<LocalStore>,
    pub(super) cache: Mutex<PartCache>,
    pub(super) remote: RemoteReader,
    next_id: AtomicU64,
    spill_file: Mutex<Weak<SpillFile>>,
    open_tables: Mutex<BTreeMap<TableId, Weak<Table>>>,
    dropped: Arc<Mutex<Vec<TableId>>>,
    /// The restored checkpoint's tables, for as long as a backend may yet open them.
    reserved: Mutex<BTreeSet<TableId>>,
    /// Set once the tables that an earlier process left are among those to delete.
    has_swept_inherited: Mutex<bool>,
}

impl TableStore {
    /// `owner` is the run that reads: if that is fenced, a missing pack is no damage.
    pub fn new(
        process: &Process,
        local: Arc<LocalStore>,
        scratch_directory: PathBuf,
        owner: Option<(Dfs, Generation)>,
    ) -> Arc<Self> {
        let Process { executor, budget, metrics, .. } = process.clone();
        let cache = Mutex::new(PartCache::unbounded_with_hasher(Default::default()));
        let next_id = AtomicU64::new(random_id());
        Arc::new_cyclic(|store| Self {
            remote: RemoteReader::new(store.clone(), owner),
            executor,
            budget,
            metrics,
            scratch_directory,
            local,
            cache,
            next_id,
            spill_file: Mutex::default(),
            open_tables: Mutex::default(),
            dropped: Arc::default(),
            reserved: Mutex::default(),
            has_swept_inherited: Mutex::default(),
        })
    }

    /// Ids rise from a random start, so that a sorted store appends.
    pub(super) fn allocate_table_id(&self) -> TableId {
        self.next_id.fetch_add(1, Relaxed)
    }

    /// Adds a table that was built here.
    pub(super) fn insert(
        &self,
        metadata: TableMetadata,
        bytes: Bytes,
        destination: Destination,
    ) -> Result<Arc<Table>> {
        let table = self.register(&metadata);
        self.put_local(&table, bytes, destination).map(|()| table)
    }

    /// Returns the table of a manifest at `dfs`, without reading any of it.
    pub fn open_table(&self, dfs: &Arc<Dfs>, packed: &PackedTable) -> Arc<Table> {
        let table = self.register(&packed.metadata);
        *table.remote.lock() =
            Some(RemoteCopy { dfs: dfs.clone(), pack: packed.pack, offset: packed.offset });
        table
    }

    fn register(&self, metadata: &TableMetadata) -> Arc<Table> {
        let mut open_tables = self.open_tables.lock();
        let known = open_tables.entry(metadata.id).or_default();
        known.upgrade().unwrap_or_else(|| {
            let table = Arc::new(Table {
                metadata: metadata.clone(),
                local: Mutex::new(LocalCopy::Unverified),
                remote: Mutex::default(),
                pinned: Default::default(),
                is_requested: false.into(),
                dropped: self.dropped.clone(),
            });
            *known = Arc::downgrade(&table);
            table
        })
    }

    /// Keeps the verified `bytes` of a table on this machine.
    pub(super) fn put_local(
        &self,
        table: &Table,
        bytes: Bytes,
        destination: Destination,
    ) -> Result<()> {
        let copy = match destination {
            Destination::Store => {
                self.local.write(table.metadata.id, &bytes).map(|()| LocalCopy::Stored)?
            }
            Destination::Buffer if self.budget.buffered_tables.is_full() => {
                let file = self.get_spill_file()?;
                file.append(&bytes).map(|offset| LocalCopy::Spilled(file, offset))?
            }
            Destination::Buffer => {
                LocalCopy::Buffered(self.count_bytes(bytes, |budget| &budget.buffered_tables))
            }
        };
        *table.local.lock() = copy;
        Ok(())
    }

    fn get_spill_file(&self) -> Result<Arc<SpillFile>> {
        let mut shared = self.spill_file.lock();
        let file = shared.upgrade().filter(|file| file.get_len() < MAX_SPILL_FILE_LEN);
        let file = file.map_or_else(|| SpillFile::create(self), Ok)?;
        *shared = Arc::downgrade(&file);
        Ok(file)
    }

    /// Counts `bytes` against a gauge until their last reader is done.
    pub(super) fn count_bytes(&self, bytes: Bytes, gauge: fn(&Budget) -> &Gauge) -> Bytes {
        gauge(&self.budget).add(bytes.len());
        Bytes::from_owner(CountedBytes { bytes, budget: self.budget.clone(), gauge })
    }

    /// Writes a buffered table to the store. A damaged copy is left for its next reader to find.
    pub fn store_buffered(&self, table: &Table) -> Result<()> {
        let bytes = table.is_buffered().then(|| self.read_whole_local(table)).flatten();
        bytes.map_or(Ok(()), |bytes| self.put_local(table, bytes, Destination::Store))
    }

    /// Reads `range` of a table's local copy into `out`. The caller verifies the bytes, and reads
    /// the DFS if they are wrong, so a failure of the store only makes them too few.
    pub(super) fn read_local(&self, table: &Table, range: Range<u64>, out: &mut Vec<u8>) {
        let copy = table.local.lock().clone();
        let read = match copy {
            LocalCopy::Buffered(bytes) => {
                return clamp(&bytes, range.start as usize..range.end as usize).clone_into(out);
            }
            LocalCopy::Spilled(file, offset) => {
                let end = range.end.min(table.metadata.stored_len());
                file.read_range(offset.saturating_add(range.start)..offset + end, out)
            }
            _ => self.local.read(table.metadata.id, range, out),
        };
        if let Err(cause) = read {
            tracing::debug!(%cause, "the local store cannot be read");
        }
    }

    /// Returns all bytes of a table's local copy, if they are right.
    pub(super) fn read_whole_local(&self, table: &Table) -> Option<Bytes> {
        if let LocalCopy::Buffered(bytes) = &*table.local.lock() {
            return Some(bytes.clone());
        }
        let (len, mut part) = (table.metadata.stored_len(), Vec::new());
        if len <= READ_LEN as u64 {
            self.read_local(table, 0..len, &mut part);
            return table.metadata.verify(&part).is_ok().then(|| part.into());
        }
        // Mapped, since an allocator would keep this much for each thread that has ever read a table.
        let mut bytes = MmapMut::map_anon(len as usize).ok()?;
        for (offset, chunk) in (0..).step_by(READ_LEN).zip(bytes.chunks_mut(READ_LEN)) {
            self.read_local(table, offset..offset + chunk.len() as u64, &mut part);
            chunk.copy_from_slice(part.get(..chunk.len())?);
        }
        table.metadata.verify(&bytes).is_ok().then(|| Bytes::from_owner(bytes))
    }

    /// Keeps the local copies of `ids` even while no table is open for them. It replaces the
    /// earlier reservation.
    pub fn reserve(&self, ids: BTreeSet<TableId>) {
        let released = std::mem::replace(&mut *self.reserved.lock(), ids);
        self.dropped.lock().extend(released);
    }

    /// Deletes the local copies that nothing refers to. It blocks.
    pub fn delete_unreferenced(&self) -> Result<()> {
        let Some(inherited) = self.local.get_inherited() else { return Ok(()) };
        let mut ids = std::mem::take(&mut *self.dropped.lock());
        if !std::mem::replace(&mut *self.has_swept_inherited.lock(), true) {
            ids.extend(inherited);
        }
        for id in ids {
            // Tables are also dropped when the job stops, and those are for the next process.
            self.executor.check()?;
            let mut open_tables = self.open_tables.lock();
            if open_tables.get(&id).is_none_or(|table| table.strong_count() == 0) {
                open_tables.remove(&id);
                drop(open_tables);
                if !self.reserved.lock().contains(&id) {
                    self.local.delete(id)?;
                }
            }
        }
        Ok(())
    }

    /// Gives back the memory of changes that were in no table.
    pub(super) fn release_unflushed(&self, bytes: usize) {
        if bytes > 0 {
            self.budget.unflushed.remove(bytes);
            self.executor.notify();
        }
    }

    /// See [`LocalStore::flush`]. It does nothing while an old store recovers.
    pub fn flush_local(&self) -> Result<()> {
        self.local.get_inherited().map_or(Ok(()), |_| self.local.flush())
    }
}

struct CountedBytes {
    bytes: Bytes,
    budget: Arc<Budget>,
    gauge: fn(&Budget) -> &Gauge,
}

impl AsRef<[u8]> for CountedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for CountedBytes {
    fn drop(&mut self) {
        (self.gauge)(&self.budget).remove(self.bytes.len());
    }
}
