//! The directory on this machine. Nothing in it is trusted without a checksum from the DFS.
//!
//! It holds state, so every subdirectory is accessible to its owner only.

use std::fs::{self, File, TryLockError};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use tempfile::TempDir;
use walkdir::{DirEntry, WalkDir};

use super::removal::Removal;
use crate::{Error, ErrorKind, Result};

const LOCK: &str = "tidelog.lock";
const SCRATCH: &str = "tidelog-cache";
/// A file in a store's directory with the name of its format, while the next process may reuse it.
const REUSE_MARKER: &str = "reusable";
const STORE_PREFIX: &str = "tidelog-store-";
const TEMPORARY_PREFIX: &str = "tidelog-local-";

/// A directory that this process has to itself. It touches only names that start with `tidelog`.
pub(crate) struct LocalDirectory {
    path: PathBuf,
    temporary: Option<TempDir>,
    removals: Mutex<Vec<Removal>>,
    _lock: File,
}

impl LocalDirectory {
    /// Locks `path`, or makes a temporary directory.
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else {
            let parent = std::env::temp_dir();
            return Self::temporary(&parent).map_err(|cause| Error::local(&parent, cause));
        };
        let failed = |cause| Error::local(path, cause).context("local directory");
        create_private_directory(path).map_err(failed)?;
        let lock = open_private_file(&path.join(LOCK)).map_err(failed)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(cause)) => return Err(failed(cause)),
            Err(TryLockError::WouldBlock) => {
                let path = path.display();
                let message =
                    format!("local directory {path} is in use by another job: give each its own");
                return Err(Error::new(ErrorKind::Local, message));
            }
        }
        let _ = fs::remove_dir_all(path.join(SCRATCH));
        create_private_directory(&path.join(SCRATCH)).map_err(failed)?;
        let path = std::path::absolute(path).map_err(failed)?;
        Ok(Self { path, temporary: None, removals: Mutex::default(), _lock: lock })
    }

    fn temporary(parent: &Path) -> io::Result<Self> {
        // A killed process cannot remove its directory, but it does release its lock.
        let removal = remove_abandoned(parent, TEMPORARY_PREFIX, |directory| {
            File::open(directory.join(LOCK)).is_ok_and(|lock| lock.try_lock().is_ok())
        });
        let directory = create_temporary_directory(parent, TEMPORARY_PREFIX)?;
        create_private_directory(&directory.path().join(SCRATCH))?;
        // Locked before it has its name, so that no other process takes it for abandoned.
        let lock = tempfile::NamedTempFile::new_in(&directory)?;
        lock.as_file().lock()?;
        let lock = lock.persist(directory.path().join(LOCK))?;
        let (path, removals) = (directory.path().to_owned(), Mutex::new(vec![removal]));
        Ok(Self { path, temporary: Some(directory), removals, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// For files that do not outlive the process.
    pub fn get_scratch_directory(&self) -> PathBuf {
        self.path.join(SCRATCH)
    }

    /// Returns a directory for the store, and whether it holds the files of an earlier store whose
    /// format has `reuse_name`. All other stores are deleted.
    ///
    /// It has a new name each time, since a dropped store's threads can outlive it.
    pub fn open_store_directory(&self, reuse_name: Option<&str>) -> Result<(StoreDirectory, bool)> {
        let to_error = |cause| Error::local(&self.path, cause);
        let path = create_temporary_directory(&self.path, STORE_PREFIX).map_err(to_error)?.keep();
        // The marker goes first, so that a store which crashes the process is not tried again.
        let try_reuse = |old: &Path| {
            let marker = old.join(REUSE_MARKER);
            fs::read_to_string(&marker).is_ok_and(|name| Some(&*name) == reuse_name)
                && fs::remove_file(marker).and_then(|()| fs::rename(old, &path)).is_ok()
        };
        let mut is_old = false;
        let removal = remove_abandoned(&self.path, STORE_PREFIX, |old| {
            let is_reused = !is_old && old != path && try_reuse(old);
            is_old |= is_reused;
            !is_reused && old != path
        });
        self.removals.lock().push(removal);
        Ok((StoreDirectory { path, may_outlive_process: self.temporary.is_none() }, is_old))
    }
}

/// Deleted when it is dropped, unless the next process may reuse it.
pub(crate) struct StoreDirectory {
    path: PathBuf,
    may_outlive_process: bool,
}

impl StoreDirectory {
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn clear(&self) -> Result<()> {
        let cleared =
            fs::remove_dir_all(&self.path).and_then(|()| create_private_directory(&self.path));
        cleared.map_err(|cause| Error::local(&self.path, cause))
    }

    pub fn permit_reuse(&self, name: &str) -> Result<()> {
        let write = || fs::write(self.path.join(REUSE_MARKER), name);
        let written = if self.may_outlive_process { write() } else { Ok(()) };
        written.map_err(|cause| Error::local(&self.path, cause))
    }

    pub fn forbid_reuse(&self) {
        let _ = fs::remove_file(self.path.join(REUSE_MARKER));
    }
}

impl Drop for StoreDirectory {
    fn drop(&mut self) {
        if !self.path.join(REUSE_MARKER).exists() {
            // What cannot be removed now only takes space, until the next start.
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}

/// Creates `path` and its missing ancestors, with access for their owner only.
fn create_private_directory(path: &Path) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    builder.mode(0o700);
    builder.recursive(true).create(path)
}

/// Opens `path` for writing. A new file is accessible to its owner only.
fn open_private_file(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    options.mode(0o600);
    options.write(true).create(true).truncate(false).open(path)
}

fn create_temporary_directory(parent: &Path, prefix: &str) -> io::Result<TempDir> {
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(fs::Permissions::from_mode(0o700));
    builder.prefix(prefix).tempdir_in(parent)
}

/// The space that the store takes in a local directory. Files may go while it counts.
pub(crate) fn measure_disk_use(directory: &Path) -> u64 {
    let is_ours = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        entry.depth() != 1 || name.starts_with(STORE_PREFIX)
    };
    let entries = WalkDir::new(directory).into_iter().filter_entry(is_ours).flatten();
    let files = entries.filter_map(|entry| entry.path().symlink_metadata().ok());
    let files = files.filter(fs::Metadata::is_file);
    // A sparse file's length says too much.
    #[cfg(unix)]
    return files.map(|file| std::os::unix::fs::MetadataExt::blocks(&file) * 512).sum();
    #[cfg(not(unix))]
    return files.map(|file| file.len()).sum();
}

/// Starts to remove the directories in `parent` that have `prefix` and are abandoned.
fn remove_abandoned(
    parent: &Path,
    prefix: &str,
    mut is_abandoned: impl FnMut(&Path) -> bool,
) -> Removal {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let entries = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    Removal::start(entries.map(|entry| entry.path()).filter(|path| is_abandoned(path)).collect())
}
