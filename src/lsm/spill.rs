//! A local file without a name, for changes that wait for a flush or a replay, and for tables that
//! wait for the store.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use positioned_io::ReadAt;

use super::TableStore;
use crate::format::Extent;
use crate::metrics::Recorder;
use crate::{Error, Result};

/// Its space is freed when it is dropped.
pub(crate) struct SpillFile {
    file: File,
    len: Mutex<u64>,
    directory: PathBuf,
    metrics: Arc<Recorder>,
}

impl SpillFile {
    pub fn create(store: &TableStore) -> Result<Arc<Self>> {
        let (directory, metrics) = (store.scratch_directory.clone(), store.metrics.clone());
        let file = tempfile::tempfile_in(&directory).map_err(|e| Error::local(&directory, e))?;
        Ok(Arc::new(Self { file, len: Mutex::new(0), directory, metrics }))
    }

    pub fn get_len(&self) -> u64 {
        *self.len.lock()
    }

    /// Returns the offset of `bytes` in the file.
    pub fn append(&self, bytes: &[u8]) -> Result<u64> {
        let mut len = self.len.lock();
        // An append that failed may have moved the file's position.
        let mut file = &self.file;
        let written = file.seek(SeekFrom::Start(*len)).and_then(|_| file.write_all(bytes));
        written.map_err(|cause| Error::local(&self.directory, cause))?;
        *len += bytes.len() as u64;
        self.metrics.spill_file_bytes.fetch_add(bytes.len() as u64, Relaxed);
        Ok(*len - bytes.len() as u64)
    }

    /// Reads and checks the stored bytes of an extent.
    pub fn read(&self, extent: Extent) -> Result<Vec<u8>> {
        let mut stored = Vec::new();
        self.read_range(extent.range(), &mut stored)?;
        extent.check(&stored).map(|()| stored).map_err(|cause| Error::local(&self.directory, cause))
    }

    /// Reads `range` in place of what `out` held.
    pub fn read_range(&self, range: Range<u64>, out: &mut Vec<u8>) -> Result<()> {
        out.resize(range.end.saturating_sub(range.start) as usize, 0);
        let read = self.file.read_exact_at(range.start, out);
        read.map_err(|cause| Error::local(&self.directory, cause))
    }
}

impl Drop for SpillFile {
    fn drop(&mut self) {
        self.metrics.spill_file_bytes.fetch_sub(*self.len.get_mut(), Relaxed);
    }
}
