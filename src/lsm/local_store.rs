//! Tables as values of a [`StateStore`], and the reuse of a store that an earlier process left.
//!
//! A value's key is the table's id and the value's index in the table, both big-endian.

use std::ops::Range;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use parking_lot::FairMutex;

use crate::format::TableId;
use crate::process::Process;
use crate::store::{Change, OpenStore, StateStore};
use crate::store::{LocalDirectory, StoreDirectory};
use crate::{Error, Result};

const PARTITION: u32 = 0;
/// How long a start waits for an old store to open. After that it reads the DFS meanwhile.
const REOPEN_TIMEOUT: Duration = Duration::from_millis(100);
/// Small values are written in batches of this many bytes, so that writers take turns.
const BATCH_LEN: usize = 256 << 10;

pub(crate) struct LocalStore {
    opened: OnceLock<Result<OpenedStore>>,
    write_lock: FairMutex<()>,
}

struct OpenedStore {
    store: Box<dyn StateStore>,
    value_len: usize,
    /// The tables that an earlier process left, whole or not. Sorted.
    inherited: Vec<TableId>,
    directory: StoreDirectory,
}

impl LocalStore {
    /// Opens a new store at once. An old one may have to recover, which goes on in the background.
    pub fn open(
        process: &Process,
        local: &LocalDirectory,
        opener: Arc<dyn OpenStore>,
    ) -> Result<Arc<Self>> {
        let (directory, is_old) = local.open_store_directory(opener.reuse_name())?;
        let store = Arc::new(Self { opened: OnceLock::new(), write_lock: FairMutex::new(()) });
        let (memory, opening, (done, is_done)) =
            (process.budget.store, store.clone(), mpsc::channel());
        let executor = process.executor.clone();
        let open = move || {
            opening.opened.get_or_init(|| OpenedStore::open(&*opener, directory, is_old, memory));
            executor.notify();
            let _ = done.send(());
        };
        if is_old && !process.executor.inline {
            let thread = std::thread::Builder::new().name("tidelog-reopen".into());
            thread.spawn(open).map_err(Error::no_thread)?;
            let _ = is_done.recv_timeout(REOPEN_TIMEOUT);
        } else {
            open();
            store.wait_until_open()?;
        }
        Ok(store)
    }

    /// Returns the tables that an earlier process left, once the store is open.
    pub fn get_inherited(&self) -> Option<&[TableId]> {
        Some(&self.opened.get()?.as_ref().ok()?.inherited)
    }

    /// Whether it is open, or has failed to open. Otherwise a write blocks.
    pub fn has_recovered(&self) -> bool {
        self.opened.get().is_some()
    }

    /// Reads `range` of a table in place of what `out` held. The caller verifies the bytes: they
    /// are too few if the store lacks them, or is not open yet.
    pub fn read(&self, id: TableId, range: Range<u64>, out: &mut Vec<u8>) -> Result<()> {
        out.clear();
        let Some(Ok(OpenedStore { store, value_len, .. })) = self.opened.get() else {
            return Ok(());
        };
        let (start, end) = (range.start as usize, range.end as usize);
        (start / value_len..end.div_ceil(*value_len)).try_for_each(|index| {
            let offset = index * value_len;
            let within = start.saturating_sub(offset)..(end - offset).min(*value_len);
            store.read_range(PARTITION, &to_key(id, index), within, out)
        })
    }

    pub fn write(&self, id: TableId, bytes: &[u8]) -> Result<()> {
        let value_len = self.wait_until_open()?.value_len;
        let values = bytes.chunks(value_len).enumerate();
        let values: Vec<_> = values.map(|(index, value)| (to_key(id, index), value)).collect();
        values.chunks(BATCH_LEN.div_ceil(value_len)).try_for_each(|batch| {
            self.apply(&Vec::from_iter(batch.iter().map(|(key, value)| Change::Put(key, value))))
        })
    }

    pub fn delete(&self, id: TableId) -> Result<()> {
        self.apply(&[Change::Clear(&id.to_be_bytes())])
    }

    /// Has the store hand what it has buffered to the operating system, for the next process.
    pub fn flush(&self) -> Result<()> {
        self.apply(&[])
    }

    fn apply(&self, batch: &[Change]) -> Result<()> {
        let (opened, _lock) = (self.wait_until_open()?, self.write_lock.lock());
        // A store that fails may be damaged, and must not stop the next process too.
        opened.store.apply(PARTITION, batch).inspect_err(|_| opened.directory.forbid_reuse())
    }

    fn wait_until_open(&self) -> Result<&OpenedStore> {
        self.opened.wait().as_ref().map_err(Error::clone)
    }
}

impl OpenedStore {
    fn open(
        opener: &dyn OpenStore,
        directory: StoreDirectory,
        is_old: bool,
        memory: u64,
    ) -> Result<Self> {
        let open = || -> Result<_> {
            let store = opener.open(directory.path(), memory)?;
            let inherited = if is_old { list_tables(&*store)? } else { Vec::new() };
            Ok((store, inherited))
        };
        let guarded = || crate::executor::catch_panic(open);
        let (store, inherited) = match guarded() {
            Err(cause) if is_old => {
                tracing::warn!(%cause, "the local store cannot be reused; starting with an empty one");
                directory.clear().and_then(|()| guarded())?
            }
            opened => opened?,
        };
        opener.reuse_name().map_or(Ok(()), |name| directory.permit_reuse(name))?;
        let value_len = store.value_len().clamp(1 << 10, 16 << 20);
        Ok(Self { store, value_len, inherited, directory })
    }
}

fn list_tables(store: &dyn StateStore) -> Result<Vec<TableId>> {
    let (mut ids, mut from) = (Vec::new(), Some(0u64));
    while let Some(first) = from
        && let Some(key) = store.seek_key(PARTITION, &first.to_be_bytes())?
    {
        let id = key.first_chunk().map(|id| TableId::from_be_bytes(*id)).filter(|&id| id >= first);
        ids.extend(id);
        from = id.and_then(|id| id.checked_add(1));
    }
    Ok(ids)
}

fn to_key(id: TableId, index: usize) -> [u8; 12] {
    let mut key = [0; 12];
    key[..8].copy_from_slice(&id.to_be_bytes());
    key[8..].copy_from_slice(&(index as u32).to_be_bytes());
    key
}
