//! Reading from the store what is not in memory, one collection or a batch at a time.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use tokio::sync::Semaphore;

use super::collection::MOST_PACKED_BYTES;
use super::{CollectionRef, Entries};
use crate::Result;
use crate::cache::working_set::{Found, Overlay, Record, RecordKind, WriteSequence};
use crate::format::record;
use crate::key_group::Group;
use crate::lsm::Tree;
use crate::store::Change;

/// Fewer reads are done before another thread would have woken.
const READS_PER_THREAD: usize = 8;

/// A collection's record, as the store gives it.
struct Fetched {
    kind: RecordKind,
    body: Vec<u8>,
}

/// The misses of a batch, which several threads take turns at.
struct Reads {
    tree: Arc<Tree>,
    is_value: bool,
    collections: Vec<(Group, Vec<u8>)>,
    next: AtomicUsize,
    /// Large values end the batch early, since all that is read is held at once.
    bytes: AtomicUsize,
    max_bytes: usize,
}

impl Entries {
    /// Looks a value or another collection up, and brings it into memory if only the store has it.
    #[inline(always)]
    pub fn load(&mut self, at: CollectionRef, is_value: bool) -> Result<Found> {
        let found = self.find(at)?;
        if self.is_miss(found) { self.read(at, found, is_value) } else { Ok(found) }
    }

    #[cold]
    fn read(&mut self, at: CollectionRef, found: Found, is_value: bool) -> Result<Found> {
        let fetched = fetch(&self.tree, at.group, at.collection, is_value)?;
        self.admit(found, at.collection, &fetched)
    }

    /// Brings collections into memory with the help of other threads, so that the store's latencies
    /// overlap. With few misses or no thread free it reads them alone. One that cannot be read is
    /// left for its access to report.
    pub fn load_together<'a>(
        &mut self,
        helper_permits: &Arc<Semaphore>,
        collections: impl Iterator<Item = CollectionRef<'a>>,
        is_value: bool,
    ) -> Result<()> {
        let misses = collections.filter(|at| self.is_miss(self.set.peek(at.collection)));
        let own = |at: CollectionRef| (at.group, at.collection.to_vec());
        let mut collections = Vec::from_iter(misses.map(own));
        let mut free_bytes = self.tree.store.budget.get_batch_len();
        while !collections.is_empty() && free_bytes > 0 {
            let keys = collections.iter().map(|(group, collection)| (*group, &collection[..]));
            let served_count = self.tree.prefetch(keys)?.unwrap_or(collections.len());
            let rest = collections.split_off(served_count);
            let read_len =
                self.read_concurrently(helper_permits, collections, is_value, free_bytes)?;
            free_bytes = free_bytes.saturating_sub(read_len);
            collections = rest;
        }
        Ok(())
    }

    /// Stops once it has read `max_bytes`, and returns how many bytes it has read.
    fn read_concurrently(
        &mut self,
        helper_permits: &Arc<Semaphore>,
        collections: Vec<(Group, Vec<u8>)>,
        is_value: bool,
        max_bytes: usize,
    ) -> Result<usize> {
        let (tree, executor) = (self.tree.clone(), self.tree.store.executor.clone());
        let permits = std::iter::from_fn(|| helper_permits.clone().try_acquire_owned().ok());
        let helpers =
            Vec::from_iter(permits.take((collections.len() / READS_PER_THREAD).saturating_sub(1)));
        let (next, bytes) = Default::default();
        let reads = Arc::new(Reads { tree, is_value, collections, next, bytes, max_bytes });
        let (sender, results) = mpsc::channel();
        for permit in helpers {
            let (reads, sender) = (reads.clone(), sender.clone());
            executor.background.spawn_blocking(move || {
                reads.take_turns(&sender);
                drop(permit);
            });
        }
        let started = Instant::now();
        let own_count = reads.take_turns(&sender);
        drop(sender);
        // A helper that takes longer has been preempted, and its read is left to the access.
        let timeout = 2 * started.elapsed() / own_count.max(1);
        // Only reads that have begun are waited for: a helper may still be in a queue.
        let begun = reads.next.swap(reads.collections.len(), Relaxed).min(reads.collections.len());
        for (index, fetched) in
            std::iter::from_fn(|| results.recv_timeout(timeout).ok()).take(begun)
        {
            if let Some(fetched) = fetched {
                self.admit_if_missing(&reads.collections[index].1, &fetched)?;
            }
        }
        Ok(reads.bytes.load(Relaxed))
    }

    /// Takes in a value that was read from the store some other way, unless memory knows better.
    pub fn remember_value(&mut self, collection: &[u8], body: Vec<u8>) -> Result<()> {
        self.admit_if_missing(collection, &Fetched { kind: RecordKind::Value, body })
    }

    fn admit_if_missing(&mut self, collection: &[u8], fetched: &Fetched) -> Result<()> {
        let found = self.set.peek(collection);
        if self.is_miss(found) { self.admit(found, collection, fetched).map(drop) } else { Ok(()) }
    }

    fn admit(&mut self, mut found: Found, collection: &[u8], fetched: &Fetched) -> Result<Found> {
        let (&Fetched { kind, ref body }, written) = (fetched, WriteSequence::STORED);
        self.misses += 1;
        self.work += collection.len() + body.len();
        match kind {
            RecordKind::Overlay => {
                self.set.set_overlay(&mut found, collection, Overlay::partial(), written)
            }
            _ => self.set.set(&mut found, collection, Record { kind, written, body }),
        }?;
        Ok(found)
    }
}

impl Reads {
    /// Returns how many reads this thread has done.
    fn take_turns(&self, results: &mpsc::Sender<(usize, Option<Fetched>)>) -> u32 {
        let mut count = 0;
        while self.bytes.load(Relaxed) < self.max_bytes {
            let index = self.next.fetch_add(1, Relaxed);
            let Some((group, collection)) = self.collections.get(index) else { break };
            // A panic in a user's store is left for the access too.
            let read = || fetch(&self.tree, *group, collection, self.is_value).ok();
            let fetched = catch_unwind(AssertUnwindSafe(read)).unwrap_or_default();
            self.bytes.fetch_add(fetched.as_ref().map_or(0, |it| it.body.len()), Relaxed);
            let _ = results.send((index, fetched));
            count += 1;
        }
        count
    }
}

/// Of a list or map it reads just enough to pack it, or to know that it is large.
fn fetch(tree: &Tree, group: Group, collection: &[u8], is_value: bool) -> Result<Fetched> {
    if is_value {
        let value = tree.get(group, collection)?;
        let kind = if value.is_some() { RecordKind::Value } else { RecordKind::EMPTY };
        return Ok(Fetched { kind, body: value.unwrap_or_default() });
    }
    let (mut body, mut count, mut large) = (Vec::new(), 0, false);
    tree.scan(group, collection, collection, |key, value| {
        let name = &key[collection.len()..];
        large = count == RecordKind::MOST_PACKED
            || body.len() + name.len() + value.len() > MOST_PACKED_BYTES;
        if large {
            return ControlFlow::Break(());
        }
        record::push(&mut body, &[], Change::Put(name, value));
        count += 1;
        ControlFlow::Continue(())
    })?;
    Ok(Fetched { kind: if large { RecordKind::Overlay } else { RecordKind::Packed(count) }, body })
}
