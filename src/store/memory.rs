//! The store that keeps everything on the heap.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use parking_lot::RwLock;

use super::{Change, OpenStore, StateStore, Visitor, clamp};
use crate::Result;

/// Keeps the full copy of the state in memory, whatever the memory budget, and writes no file.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory;

impl OpenStore for Memory {
    fn open(&self, _directory: &Path, _memory: u64) -> Result<Box<dyn StateStore>> {
        Ok(Box::<MemoryStore>::default())
    }
}

type Partition = Arc<RwLock<BTreeMap<Arc<[u8]>, Arc<[u8]>>>>;

#[derive(Default)]
struct MemoryStore(RwLock<BTreeMap<u32, Partition>>);

/// How many entries are read or written before other threads get a turn.
const ENTRIES_PER_LOCK: usize = 256;

impl MemoryStore {
    fn partition(&self, partition: u32) -> Option<Partition> {
        self.0.read().get(&partition).cloned()
    }
}

impl StateStore for MemoryStore {
    fn get(&self, partition: u32, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let Some(entries) = self.partition(partition) else { return Ok(None) };
        Ok(entries.read().get(key).map(|value| value.to_vec()))
    }

    fn value_len(&self) -> usize {
        1 << 20
    }

    fn read_range(
        &self,
        partition: u32,
        key: &[u8],
        range: Range<usize>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let value = self.partition(partition).and_then(|entries| entries.read().get(key).cloned());
        out.extend_from_slice(clamp(&value.unwrap_or_default(), range));
        Ok(())
    }

    fn scan(&self, partition: u32, prefix: &[u8], from: &[u8], visit: &mut Visitor) -> Result<()> {
        let Some(entries) = self.partition(partition) else { return Ok(()) };
        let mut start = Included(Arc::from(prefix.max(from)));
        loop {
            // The visitor runs without the lock: it may be slow, or read the store.
            let some: Vec<_> = entries
                .read()
                .range((start, Unbounded))
                .take_while(|(key, _)| key.starts_with(prefix))
                .take(ENTRIES_PER_LOCK)
                .map(|(key, value)| (Arc::clone(key), Arc::clone(value)))
                .collect();
            let flow = some.iter().try_for_each(|(key, value)| visit(key, value));
            match some.get(ENTRIES_PER_LOCK - 1) {
                Some((last, _)) if flow.is_continue() => start = Excluded(Arc::clone(last)),
                _ => return Ok(()),
            }
        }
    }

    fn apply(&self, partition: u32, batch: &[Change]) -> Result<()> {
        let entries = Arc::clone(self.0.write().entry(partition).or_default());
        for changes in batch.chunks(ENTRIES_PER_LOCK) {
            let mut entries = entries.write();
            for &change in changes {
                match change {
                    Change::Put(key, value) => drop(entries.insert(key.into(), value.into())),
                    Change::Delete(key) => drop(entries.remove(key)),
                    Change::Clear(prefix) => {
                        let end = super::prefix_end(prefix).map(Arc::from);
                        let range = (Included(Arc::from(prefix)), end);
                        entries.extract_if(range, |_, _| true).for_each(drop);
                    }
                }
            }
        }
        Ok(())
    }
}
