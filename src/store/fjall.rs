//! The store on fjall: one keyspace, with the partition in front of each key.

use std::ops::Bound::Included;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use fjall::config::{CompressionPolicy, PartitioningPolicy};
use fjall::{CompressionType, Database, Iter, Keyspace, KeyspaceCreateOptions, PersistMode};

use super::{Change, OpenStore, PARTITION_LEN, StateStore, Visitor, prefix_end, prepend_partition};
use crate::{Error, Result};

/// Keeps the snapshot's tables in [fjall](https://docs.rs/fjall), a log-structured merge tree.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fjall;

/// What an entry takes in memory beside its key and value.
const ENTRY_BYTES: usize = 96;

/// How many full memtables may wait to be flushed.
const SEALED_MEMTABLES: usize = 2;

impl OpenStore for Fjall {
    fn open(&self, directory: &Path, memory: u64) -> Result<Box<dyn StateStore>> {
        let failed = |cause| Error::local(directory, cause);
        let database = Database::builder(directory.join("fjall"))
            .temporary(true)
            .manual_journal_persist(true)
            .journal_compression(CompressionType::None)
            .max_journaling_size(64 << 20)
            .cache_size(memory / 8 * 5)
            // With two, one spins for as long as the other compacts.
            .worker_threads(1)
            .open()
            .map_err(failed)?;
        let options = || {
            KeyspaceCreateOptions::default()
                .manual_journal_persist(true)
                .max_memtable_size(u64::MAX)
                .data_block_compression_policy(CompressionPolicy::disabled())
                // A miss in the cache should not read a whole index.
                .index_block_partitioning_policy(PartitioningPolicy::all(true))
                .expect_point_read_hits(true)
        };
        let entries = database.keyspace("state", options).map_err(failed)?;
        Ok(Box::new(FjallStore {
            entries,
            database,
            directory: directory.into(),
            unsealed_bytes: AtomicUsize::new(0),
            memtable_bytes: (memory / 8).clamp(1 << 20, 64 << 20) as usize,
        }))
    }
}

struct FjallStore {
    entries: Keyspace,
    database: Database,
    directory: PathBuf,
    /// The bytes in the memtable that takes writes.
    unsealed_bytes: AtomicUsize,
    memtable_bytes: usize,
}

impl FjallStore {
    fn to_error(&self, cause: fjall::Error) -> Error {
        Error::local(&self.directory, cause)
    }

    fn iterate(&self, partition: u32, prefix: &[u8], from: &[u8]) -> Iter {
        let end = prefix_end(&prepend_partition(partition, prefix));
        self.entries.range((Included(prepend_partition(partition, from)), end))
    }

    /// Starts a new memtable. Left to itself, fjall does that on the thread that compacts, and so
    /// lets a memtable grow for as long as a compaction lasts.
    fn seal(&self) -> fjall::Result<()> {
        while self.entries.sealed_memtable_count() >= SEALED_MEMTABLES {
            // This fails if the flush that we wait for has failed.
            self.database.persist(PersistMode::Buffer)?;
            thread::sleep(Duration::from_millis(1));
        }
        self.entries.rotate_memtable().map(drop)
    }

    /// Puts a key that starts with its partition, or deletes it if there is no value.
    fn write(&self, key: &[u8], value: Option<&[u8]>) -> fjall::Result<()> {
        let bytes = ENTRY_BYTES + key.len() + value.map_or(0, <[u8]>::len);
        if self.unsealed_bytes.fetch_add(bytes, Relaxed) > self.memtable_bytes {
            self.unsealed_bytes.store(bytes, Relaxed);
            self.seal()?;
        }
        match value {
            Some(value) => self.entries.insert(key, value),
            None => self.entries.remove(key),
        }
    }
}

impl StateStore for FjallStore {
    fn get(&self, partition: u32, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let value = self.entries.get(prepend_partition(partition, key));
        Ok(value.map_err(|cause| self.to_error(cause))?.map(|value| value.to_vec()))
    }

    fn scan(&self, partition: u32, prefix: &[u8], from: &[u8], visit: &mut Visitor) -> Result<()> {
        let from = from.max(prefix);
        if !from.starts_with(prefix) {
            return Ok(());
        }
        for entry in self.iterate(partition, prefix, from) {
            let (key, value) = entry.into_inner().map_err(|cause| self.to_error(cause))?;
            if visit(&key[PARTITION_LEN..], &value).is_break() {
                break;
            }
        }
        Ok(())
    }

    fn apply(&self, partition: u32, batch: &[Change]) -> Result<()> {
        let applied = batch.iter().try_for_each(|&change| match change {
            Change::Put(key, value) => self.write(&prepend_partition(partition, key), Some(value)),
            Change::Delete(key) => self.write(&prepend_partition(partition, key), None),
            Change::Clear(prefix) => self
                .iterate(partition, prefix, prefix)
                .try_for_each(|entry| self.write(&entry.key()?, None)),
        });
        applied.map_err(|cause| self.to_error(cause))
    }
}
