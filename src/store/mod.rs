//! The local store, which holds a full copy of the snapshot's tables so that state can outgrow
//! memory.

pub mod conformance;
mod directory;
mod file;
#[cfg(feature = "fjall")]
mod fjall;
mod memory;
mod removal;
mod sled;

use std::ops::{Bound, ControlFlow, Range};
use std::path::Path;

pub(crate) use self::directory::{LocalDirectory, StoreDirectory, measure_disk_use};
pub use self::file::File;
#[cfg(feature = "fjall")]
pub use self::fjall::Fjall;
pub use self::memory::Memory;
pub use self::sled::Sled;
use crate::Result;
pub use crate::format::record::Change;

/// Receives the entries of a [scan](StateStore::scan), and says whether to go on.
pub type Visitor<'a> = dyn FnMut(&[u8], &[u8]) -> ControlFlow<()> + 'a;

/// An ordered map of byte strings, in independent partitions.
///
/// tidelog stores immutable tables in it, each cut into values of [`value_len`](Self::value_len)
/// bytes. Keys have 1 to 65,000 bytes, and values up to a little over 65 MiB. A store need not be
/// durable: all that is read from it is checked against a checksum.
///
/// One thread writes at a time, while any number read. A reader may see a batch in part, but must
/// see every entry that the batch does not touch, exactly once.
pub trait StateStore: Send + Sync + 'static {
    /// The value of `key`.
    fn get(&self, partition: u32, key: &[u8]) -> Result<Option<Vec<u8>>>;

    /// Visits, in order, the entries whose keys start with `prefix` and are not less than `from`.
    fn scan(&self, partition: u32, prefix: &[u8], from: &[u8], visit: &mut Visitor) -> Result<()>;

    /// Applies changes that are sorted by key, no key twice. A clear therefore precedes the puts
    /// under its prefix, and they survive it. No clear's prefix starts with another's.
    fn apply(&self, partition: u32, batch: &[Change]) -> Result<()>;

    /// Adds sorted entries whose keys are all above those that the partition holds.
    ///
    /// Readers need not see the entries before the next [`apply`](Self::apply), to any partition.
    fn load(&self, partition: u32, entries: &[(&[u8], &[u8])]) -> Result<()> {
        let puts = entries.iter().map(|&(key, value)| Change::Put(key, value));
        self.apply(partition, &puts.collect::<Vec<_>>())
    }

    /// The length of the values that it is given, from 1 KiB to 16 MiB. A lookup needs about 2 KiB,
    /// so a store should raise this only if it overrides [`read_range`](Self::read_range).
    fn value_len(&self) -> usize {
        4 << 10
    }

    /// Appends to `out` as much of `range` as the value of `key` has. A missing key has nothing.
    fn read_range(
        &self,
        partition: u32,
        key: &[u8],
        range: Range<usize>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        out.extend_from_slice(clamp(&self.get(partition, key)?.unwrap_or_default(), range));
        Ok(())
    }

    /// The first key that is not less than `from`.
    fn seek_key(&self, partition: u32, from: &[u8]) -> Result<Option<Vec<u8>>> {
        let mut found = None;
        self.scan(partition, &[], from, &mut |key, _| {
            found = Some(key.to_vec());
            ControlFlow::Break(())
        })?;
        Ok(found)
    }
}

/// Makes the store of a process.
pub trait OpenStore: Send + Sync + 'static {
    /// Makes a store in `directory`, which uses about `memory` bytes for its caches and buffers.
    /// The directory is empty, unless the store has a [`reuse_name`](Self::reuse_name).
    fn open(&self, directory: &Path, memory: u64) -> Result<Box<dyn StateStore>>;

    /// Names the store's file format, if it can open what an earlier process left in the local
    /// directory. The files may be torn. If `open` then fails, it is given an empty directory.
    fn reuse_name(&self) -> Option<&'static str> {
        None
    }
}

/// Returns as much of `range` as `value` has.
#[inline]
pub(crate) fn clamp(value: &[u8], range: Range<usize>) -> &[u8] {
    value.get(range.start..range.end.min(value.len())).unwrap_or_default()
}

/// Returns `key` behind the number of its partition, for stores that have one key space.
fn prepend_partition(partition: u32, key: &[u8]) -> Vec<u8> {
    [&partition.to_be_bytes(), key].concat()
}

const PARTITION_LEN: usize = size_of::<u32>();

/// Where the keys that start with `prefix` end.
pub(crate) fn prefix_end(prefix: &[u8]) -> Bound<Vec<u8>> {
    match prefix.iter().rposition(|&byte| byte < u8::MAX) {
        Some(last) => Bound::Excluded([&prefix[..last], &[prefix[last] + 1]].concat()),
        None => Bound::Unbounded,
    }
}
