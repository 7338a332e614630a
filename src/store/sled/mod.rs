//! The store on sled: one tree, with the partition in front of each key.

mod reclamation;

use std::ops::Bound::Included;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use self::reclamation::Reclamation;
use super::{
    Change, OpenStore, PARTITION_LEN, StateStore, Visitor, clamp, prefix_end, prepend_partition,
};
use crate::{Error, Result};

/// Keeps the snapshot's tables in [sled](https://docs.rs/sled).
///
/// sled evicts late, so a large state takes about 50 MiB, however little memory is granted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sled;

/// sled reads a whole leaf, of eight values, to get one. Its cache rounds a leaf's size up to a
/// power of two, so this keeps a leaf just below 32 KiB. Smaller values make lookups no faster, and
/// writes and deletes several times slower.
const VALUE_LEN: usize = 4000;
/// A shard of sled's cache evicts only after 64 accesses, so leaves that are accessed once would
/// pile up. A read of part of a value accesses its leaf this many times more.
const EXTRA_ACCESS_COUNT: usize = 4;
/// sled queues writes without a bound, so the writer waits for them after this many bytes.
const MAX_QUEUED_BYTES: usize = 4 << 20;

impl OpenStore for Sled {
    fn open(&self, directory: &Path, memory: u64) -> Result<Box<dyn StateStore>> {
        let path = create_data_path(directory).map_err(|cause| Error::local(directory, cause))?;
        let config = sled::Config::new()
            .path(path)
            // Together these turn every sync off.
            .temporary(true)
            .flush_every_ms(None)
            .cache_capacity((memory / 2).max(1 << 10));
        Ok(Box::new(SledStore {
            database: call_sled(directory, || config.open())?,
            directory: directory.into(),
            reclamation: Reclamation::default(),
            queued_bytes: AtomicUsize::new(0),
        }))
    }

    fn reuse_name(&self) -> Option<&'static str> {
        Some("sled-0.34")
    }
}

/// A temporary database deletes its path when it is dropped. That path is a link, so the files stay.
#[cfg(unix)]
fn create_data_path(directory: &Path) -> std::io::Result<PathBuf> {
    std::fs::create_dir_all(directory.join("sled"))?;
    let link = directory.join("link");
    if !link.is_symlink() {
        std::os::unix::fs::symlink("sled", &link)?;
    }
    Ok(link)
}

#[cfg(not(unix))]
fn create_data_path(directory: &Path) -> std::io::Result<PathBuf> {
    Ok(directory.join("sled"))
}

struct SledStore {
    database: sled::Db,
    directory: PathBuf,
    reclamation: Reclamation,
    queued_bytes: AtomicUsize,
}

impl SledStore {
    fn read(&self, key: &[u8]) -> Result<Option<sled::IVec>> {
        call_sled(&self.directory, || self.database.get(key))
    }

    /// A delete counts as a whole value, since it makes sled merge and move leaves.
    fn count_write(&self, value_len: usize) -> sled::Result<()> {
        self.reclamation.count_operation();
        if self.queued_bytes.fetch_add(value_len, Relaxed) > MAX_QUEUED_BYTES {
            self.queued_bytes.store(0, Relaxed);
            self.database.flush()?;
        }
        Ok(())
    }

    fn write(&self, partition: u32, change: Change) -> sled::Result<()> {
        let key = prepend_partition(partition, change.key());
        let delete = |key: &[u8]| {
            self.count_write(VALUE_LEN)?;
            self.database.remove(key).map(drop)
        };
        match change {
            Change::Put(_, value) => {
                self.count_write(key.len() + value.len())?;
                self.database.insert(&key, value).map(drop)
            }
            Change::Delete(_) => delete(&key),
            Change::Clear(_) => {
                self.database.scan_prefix(key).keys().try_for_each(|key| delete(&key?))
            }
        }
    }
}

impl StateStore for SledStore {
    fn get(&self, partition: u32, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.reclamation.count_operation();
        Ok(self.read(&prepend_partition(partition, key))?.map(|value| value.to_vec()))
    }

    fn scan(&self, partition: u32, prefix: &[u8], from: &[u8], visit: &mut Visitor) -> Result<()> {
        let from = from.max(prefix);
        if !from.starts_with(prefix) {
            return Ok(());
        }
        let end = prefix_end(&prepend_partition(partition, prefix));
        let mut entries = self.database.range((Included(prepend_partition(partition, from)), end));
        while let Some((key, value)) = call_sled(&self.directory, || entries.next().transpose())?
            && visit(&key[PARTITION_LEN..], &value).is_continue()
        {}
        Ok(())
    }

    fn apply(&self, partition: u32, batch: &[Change]) -> Result<()> {
        let write_all = || batch.iter().try_for_each(|&change| self.write(partition, change));
        // An empty batch makes all earlier ones outlive the process.
        call_sled(&self.directory, || match batch {
            [] => self.database.flush().map(drop),
            _ => write_all(),
        })
    }

    fn value_len(&self) -> usize {
        VALUE_LEN
    }

    fn read_range(
        &self,
        partition: u32,
        key: &[u8],
        range: Range<usize>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        self.reclamation.count_operation();
        let key = prepend_partition(partition, key);
        let value = self.read(&key)?.unwrap_or_default();
        let part = clamp(&value, range);
        out.extend_from_slice(part);
        let extra_count = if part.len() < value.len() { EXTRA_ACCESS_COUNT } else { 0 };
        (0..extra_count).try_for_each(|_| self.read(&key).map(drop))
    }
}

/// sled answers some kinds of damage with a panic.
fn call_sled<T>(directory: &Path, call: impl FnOnce() -> sled::Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call))
        .map_err(|_| Error::local(directory, "sled panicked, perhaps over a damaged file"))?
        .map_err(|cause| Error::local(directory, cause))
}
