//! Tables in memory: their metadata, and where their bytes are. `design/formats.md` has the layout.

mod builder;
mod cursor;
mod filter;
mod index;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;

pub(crate) use builder::{Level, RunBuilder};
pub(crate) use cursor::RunCursor;
pub(crate) use filter::{FilterKey, may_contain, prefetch_filter};
pub(crate) use index::{BlockHandle, Index};

use super::SpillFile;
use crate::dfs::Dfs;
use crate::format::{
    Object, PackId, PackedTable, TableId, TableMetadata, check_bytes, decompress_frame, record,
};
use crate::{Error, Result};

pub(crate) struct Table {
    pub metadata: TableMetadata,
    pub(super) local: Mutex<LocalCopy>,
    /// `None` until it is uploaded. It changes when the table moves to another pack.
    pub remote: Mutex<Option<RemoteCopy>>,
    /// Its index and its filter, if the budget had room for them when they were read.
    pub(super) pinned: [OnceLock<Bytes>; 2],
    /// Whether a download of the whole table has begun.
    pub(super) is_requested: AtomicBool,
    /// Where its drop reports that the local copy can be deleted.
    pub(super) dropped: Arc<Mutex<Vec<TableId>>>,
}

/// The table's bytes on this machine.
#[derive(Clone)]
pub(super) enum LocalCopy {
    /// There are none, or only what an earlier process left in the store.
    Unverified,
    /// They are in memory, and have yet to be written to the store.
    Buffered(Bytes),
    /// Likewise, but they are at this offset of a file.
    Spilled(Arc<SpillFile>, u64),
    Stored,
}

#[derive(Clone)]
pub(crate) struct RemoteCopy {
    /// The job's own location, or the one that it starts from.
    pub dfs: Arc<Dfs>,
    pub pack: PackId,
    pub offset: u64,
}

impl RemoteCopy {
    /// Converts a range of the table to one of its pack.
    pub fn to_pack_range(&self, range: Range<u64>) -> Range<u64> {
        self.offset.saturating_add(range.start)..self.offset.saturating_add(range.end)
    }
}

impl Table {
    /// Whether all of it can be read without the DFS.
    pub fn is_local(&self) -> bool {
        !matches!(*self.local.lock(), LocalCopy::Unverified)
    }

    /// Whether it is on this machine, but has yet to be written to the store.
    pub(super) fn is_buffered(&self) -> bool {
        matches!(*self.local.lock(), LocalCopy::Buffered(_) | LocalCopy::Spilled(..))
    }

    /// Notes that the disk has failed a read of it, so that it is downloaded again.
    pub(super) fn forget_stored_copy(&self) {
        let mut local = self.local.lock();
        if matches!(*local, LocalCopy::Stored | LocalCopy::Spilled(..)) {
            *local = LocalCopy::Unverified;
            self.is_requested.store(false, Relaxed);
        }
    }

    /// Returns its entry in a manifest, if it is uploaded.
    pub fn to_packed(&self) -> Option<PackedTable> {
        let RemoteCopy { pack, offset, .. } = self.remote.lock().clone()?;
        Some(PackedTable { pack, offset, metadata: self.metadata.clone() })
    }

    /// Names the table's pack in an error about damage.
    pub(super) fn add_context(&self, cause: Error) -> Error {
        match &*self.remote.lock() {
            Some(remote) => cause.context_if_damaged(remote.dfs.name(Object::Pack(remote.pack))),
            None => cause,
        }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.dropped.lock().push(self.metadata.id);
    }
}

/// Decodes every part of a whole table, and returns the first damage.
pub(crate) fn verify_table(metadata: &TableMetadata, bytes: &[u8]) -> Result<()> {
    metadata.verify(bytes)?;
    let decode = |range: Range<u64>, checksum| {
        let stored = crate::store::clamp(bytes, range.start as usize..range.end as usize);
        let mut raw = Vec::new();
        check_bytes(stored, range, checksum)?;
        decompress_frame(stored, &mut raw).map(|()| raw)
    };
    decode(metadata.filter.range(), metadata.filter.checksum)?;
    let index = decode(metadata.index.range(), metadata.index.checksum)?;
    let mut blocks = Index::parse(&index)?.blocks();
    blocks.try_for_each(|block| record::check(&decode(block.range, block.checksum)?))
}
