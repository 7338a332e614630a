//! The store on plain files: one file for each entry, and so for each table.
//!
//! A file is named by a hash of its partition and key. It holds their length (4 bytes,
//! little-endian), the partition and key, and then the value.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read, Write};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::ops::{Bound, Range};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;
use positioned_io::{RandomAccessFile, ReadAt};
use quick_cache::sync::Cache;
use xxhash_rust::xxh3::xxh3_128;

use super::{Change, OpenStore, PARTITION_LEN, StateStore, Visitor, prefix_end, prepend_partition};
use crate::{Error, Result};

/// Keeps each of the snapshot's tables in a file, and reads it through the operating system's page
/// cache. It is the fastest store for state that does not fit in memory.
///
/// It keeps up to a quarter of the process's limit of files open.
#[derive(Clone, Copy, Debug, Default)]
pub struct File;

const MAX_OPEN_FILES: u64 = 16 << 10;
const LENGTH_LEN: usize = size_of::<u32>();

impl OpenStore for File {
    fn open(&self, directory: &Path, _memory: u64) -> Result<Box<dyn StateStore>> {
        let directory = directory.join("files");
        let keys = read_keys(&directory).map_err(|cause| Error::local(&directory, cause))?;
        let open_files = Cache::new((get_file_limit() / 4).clamp(1, MAX_OPEN_FILES) as usize);
        Ok(Box::new(FileStore { directory, keys: keys.into(), open_files }))
    }

    fn reuse_name(&self) -> Option<&'static str> {
        Some("file")
    }
}

fn get_file_limit() -> u64 {
    cfg_select! {
        unix => rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX),
        _ => u64::MAX,
    }
}

/// Returns the keys of the files in `directory`, and deletes those whose header is torn.
fn read_keys(directory: &Path) -> io::Result<BTreeSet<Vec<u8>>> {
    let read_key = |path: &Path| {
        let (mut file, mut len, mut key) = (fs::File::open(path)?, [0; LENGTH_LEN], Vec::new());
        file.read_exact(&mut len)?;
        file.take(u32::from_le_bytes(len).into()).read_to_end(&mut key).map(|_| key)
    };
    fs::create_dir_all(directory)?;
    let mut keys = BTreeSet::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        match read_key(&path) {
            Ok(key) if path == to_path(directory, xxh3_128(&key)) => drop(keys.insert(key)),
            _ => fs::remove_file(path)?,
        }
    }
    Ok(keys)
}

fn to_path(directory: &Path, hash: u128) -> PathBuf {
    directory.join(format!("{hash:032x}"))
}

/// The keys here start with their partition.
struct FileStore {
    directory: PathBuf,
    /// Files are opened under the read lock, and replaced or deleted under the write lock.
    keys: RwLock<BTreeSet<Vec<u8>>>,
    open_files: Cache<u128, Arc<OpenFile>>,
}

struct OpenFile {
    file: RandomAccessFile,
    value_len: usize,
}

impl FileStore {
    fn to_error(&self, cause: io::Error) -> Error {
        Error::local(&self.directory, cause)
    }

    fn open_file(&self, key: &[u8]) -> io::Result<Option<Arc<OpenFile>>> {
        let hash = xxh3_128(key);
        if let Some(open) = self.open_files.get(&hash) {
            return Ok(Some(open));
        }
        let keys = self.keys.read();
        if !keys.contains(key) {
            return Ok(None);
        }
        let file = fs::File::open(to_path(&self.directory, hash))?;
        let value_len = (file.metadata()?.len() as usize).saturating_sub(LENGTH_LEN + key.len());
        let open = Arc::new(OpenFile { file: RandomAccessFile::try_new(file)?, value_len });
        self.open_files.insert(hash, open.clone());
        Ok(Some(open))
    }

    /// Appends `range` of the value to `out`, and says whether the key has one.
    fn read(&self, key: &[u8], range: Range<usize>, out: &mut Vec<u8>) -> Result<bool> {
        let Some(open) = self.open_file(key).map_err(|cause| self.to_error(cause))? else {
            return Ok(false);
        };
        let (start, offset) = (out.len(), LENGTH_LEN + key.len() + range.start);
        out.resize(start + range.end.min(open.value_len).saturating_sub(range.start), 0);
        let read = open.file.read_exact_at(offset as u64, &mut out[start..]);
        read.map(|()| true).map_err(|cause| self.to_error(cause))
    }

    fn find_key(&self, start: Bound<&[u8]>, end: &Bound<Vec<u8>>) -> Option<Vec<u8>> {
        let first = self.keys.read().range::<[u8], _>((start, Unbounded)).next().cloned();
        first.filter(|key| !matches!(end, Excluded(end) if key >= end))
    }

    fn put(&self, key: Vec<u8>, value: &[u8]) -> io::Result<()> {
        let (hash, partial) = (xxh3_128(&key), self.directory.join("partial"));
        let mut file = fs::File::create(&partial)?;
        file.write_all(&[&(key.len() as u32).to_le_bytes(), &key[..]].concat())?;
        file.write_all(value)?;
        let mut keys = self.keys.write();
        fs::rename(partial, to_path(&self.directory, hash))?;
        self.open_files.remove(&hash);
        keys.insert(key);
        Ok(())
    }

    fn delete(&self, key: &[u8]) -> io::Result<()> {
        let hash = xxh3_128(key);
        if !self.keys.write().remove(key) {
            return Ok(());
        }
        self.open_files.remove(&hash);
        let removed = fs::remove_file(to_path(&self.directory, hash));
        removed.or_else(|e| if e.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(e) })
    }

    fn clear(&self, prefix: &[u8]) -> io::Result<()> {
        let end = prefix_end(prefix);
        while let Some(key) = self.find_key(Included(prefix), &end) {
            self.delete(&key)?;
        }
        Ok(())
    }
}

impl StateStore for FileStore {
    fn get(&self, partition: u32, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let mut value = Vec::new();
        let is_found = self.read(&prepend_partition(partition, key), 0..usize::MAX, &mut value)?;
        Ok(is_found.then_some(value))
    }

    fn scan(&self, partition: u32, prefix: &[u8], from: &[u8], visit: &mut Visitor) -> Result<()> {
        let end = prefix_end(&prepend_partition(partition, prefix));
        let mut next =
            self.find_key(Included(&prepend_partition(partition, from.max(prefix))), &end);
        while let Some(key) = next {
            let mut value = Vec::new();
            if self.read(&key, 0..usize::MAX, &mut value)?
                && visit(&key[PARTITION_LEN..], &value).is_break()
            {
                break;
            }
            next = self.find_key(Excluded(&key), &end);
        }
        Ok(())
    }

    fn apply(&self, partition: u32, batch: &[Change]) -> Result<()> {
        let applied = batch.iter().try_for_each(|&change| {
            let key = prepend_partition(partition, change.key());
            match change {
                Change::Put(_, value) => self.put(key, value),
                Change::Delete(_) => self.delete(&key),
                Change::Clear(_) => self.clear(&key),
            }
        });
        applied.map_err(|cause| self.to_error(cause))
    }

    fn value_len(&self) -> usize {
        16 << 20
    }

    fn read_range(
        &self,
        partition: u32,
        key: &[u8],
        range: Range<usize>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        self.read(&prepend_partition(partition, key), range, out).map(drop)
    }

    fn seek_key(&self, partition: u32, from: &[u8]) -> Result<Option<Vec<u8>>> {
        let end = prefix_end(&partition.to_be_bytes());
        let key = self.find_key(Included(&prepend_partition(partition, from)), &end);
        Ok(key.map(|key| key[PARTITION_LEN..].to_vec()))
    }
}
