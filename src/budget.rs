//! How one memory budget is divided, and the sizes that follow from it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::{Semaphore, SemaphorePermit};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Of one backend. Its addresses and its index have room for about twice as much.
const LARGEST_WORKING_SET: usize = (16 * KIB).saturating_mul(MIB);

pub(crate) struct Budget {
    /// The working sets of all backends: a half.
    pub working: Gauge,
    /// What they would take after a restore. One that has evicted counts in full.
    pub restorable: Gauge,
    /// Write batches that are in no table yet: a quarter.
    pub unflushed: Gauge,
    /// More such batches, in a local file and counted before compression: four times the budget.
    pub spilled: Gauge,
    /// Write batches that the DFS does not have yet: an eighth.
    pub unlogged: Gauge,
    /// Tables that a restore holds in memory until the store has them: an eighth.
    pub buffered_tables: Gauge,
    /// The indexes and filters that stay with their tables: up to three sixteenths. The working sets
    /// give up what these take.
    pub pinned_footers: Gauge,
    /// The cache of the others: up to an eighth, likewise.
    pub table_cache: Gauge,
    /// The store's own cache: a sixteenth.
    pub store: u64,
    /// The bytes that downloads have in flight: an eighth. So have the uploads of snapshots.
    pub downloads: TransferLimit,
    pub uploads: TransferLimit,
    /// A permit for each download that is being stored, and each table of an earlier process that is
    /// being verified. A slow store must leave blocking threads for lookups and checkpoints.
    pub download_handlers: Semaphore,
    /// How many backends share the budget.
    pub backends: AtomicUsize,
    /// Uncompressed bytes in a log object. It bounds what a barrier can find left to upload.
    pub log_object: usize,
    /// Uncompressed bytes in a table's block, which is what a lookup reads.
    pub table_block: usize,
    /// Bytes that sequential work reads or writes at once. A merge holds this for each run.
    pub buffer: usize,
    /// Bytes in a snapshot object, and uncompressed bytes in a table.
    pub pack: u64,
    /// Bytes in one ranged download.
    pub download: u64,
}

impl Budget {
    pub fn new(memory: u64) -> Self {
        let memory = usize::try_from(memory).unwrap_or(usize::MAX);
        Self {
            working: Gauge::new(memory / 2),
            restorable: Gauge::new(memory / 2),
            unflushed: Gauge::new(memory / 4),
            spilled: Gauge::new(memory.saturating_mul(4)),
            unlogged: Gauge::new(memory / 8),
            buffered_tables: Gauge::new(memory / 8),
            pinned_footers: Gauge::new(memory / 16 * 3),
            table_cache: Gauge::new(memory / 8),
            store: memory as u64 / 16,
            downloads: TransferLimit::new(memory / 8),
            uploads: TransferLimit::new(memory / 8),
            download_handlers: Semaphore::new(2),
            backends: AtomicUsize::new(0),
            log_object: (memory / 64).min(8 * MIB),
            table_block: (memory / 256).min(3 * KIB),
            buffer: (memory / 1024).clamp(256, 256 * KIB),
            pack: (memory / 32).min(16 * MIB) as u64,
            download: (memory / 256).clamp(4 * KIB, 2 * MIB) as u64,
        }
    }

    /// The size at which a backend hands over its write buffer.
    pub fn get_batch_len(&self) -> usize {
        self.log_object / self.get_backend_count()
    }

    /// The size at which it hands over even a write buffer that it would rather hold.
    pub fn get_max_held_len(&self) -> usize {
        self.unlogged.limit / 2 / self.get_backend_count()
    }

    /// Whether a backend may go on to write about `next_len` bytes.
    pub fn has_room(&self, next_len: usize) -> bool {
        let fits = self.unlogged.get() + next_len <= self.unlogged.limit;
        (fits || !self.may_block_on_log()) && !self.unflushed.is_full()
    }

    /// Whether the log is so far behind that a write may have to wait for it.
    pub fn may_block_on_log(&self) -> bool {
        self.unlogged.get() > self.unlogged.limit / 4
    }

    /// Whether both queues would stay well below the limits at which writes block, if each backend
    /// sent `bytes` more.
    pub fn has_margin(&self, bytes: usize) -> bool {
        let more = bytes * self.get_backend_count();
        self.unlogged.get() + more <= self.unlogged.limit / 4 * 3
            && self.unflushed.get() + more <= self.unflushed.limit / 8 * 7
    }

    /// How much of an `allowance` a restore fills, so that the first writes evict nothing.
    pub fn get_fill_limit(allowance: usize) -> usize {
        allowance / 8 * 7
    }

    /// Whether the working sets are far from evicting, for which they need the store up to date.
    pub fn state_fits(&self) -> bool {
        self.restorable.get() < self.working_room() / 4 * 3
    }

    /// The most that the working sets can hold together.
    pub fn working_room(&self) -> usize {
        self.working.limit.min(LARGEST_WORKING_SET.saturating_mul(self.get_backend_count()))
    }

    /// How large a working set that now has `own` bytes may be. It can use whatever the others
    /// leave. One above its even share keeps a gap open, into which the smaller ones can grow.
    pub fn allowance(&self, own: usize) -> usize {
        let footer_bytes = self.table_cache.get() + self.pinned_footers.get();
        let limit = self.working.limit.saturating_sub(footer_bytes);
        let (even, left) =
            (limit / self.get_backend_count(), (limit + own).saturating_sub(self.working.get()));
        let allowance =
            if own > even { left.saturating_sub(limit / 16).max(even) } else { left.max(even / 4) };
        allowance.min(LARGEST_WORKING_SET)
    }

    pub fn get_backend_count(&self) -> usize {
        self.backends.load(Relaxed).max(1)
    }
}

/// Bytes in use, against a limit at which their producers have to wait.
pub(crate) struct Gauge {
    used: AtomicUsize,
    pub limit: usize,
}

impl Gauge {
    fn new(limit: usize) -> Self {
        Self { used: AtomicUsize::new(0), limit }
    }

    pub fn get(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn add(&self, bytes: usize) {
        self.used.fetch_add(bytes, Relaxed);
    }

    pub fn remove(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
    }

    pub fn is_full(&self) -> bool {
        self.get() > self.limit
    }
}

/// Bounds the bytes in flight, with a permit for each KiB.
pub(crate) struct TransferLimit {
    permits: Semaphore,
    max_kib: u32,
}

impl TransferLimit {
    fn new(max_bytes: usize) -> Self {
        let max_kib = max_bytes.min(256 * MIB) / KIB;
        Self { permits: Semaphore::new(max_kib), max_kib: max_kib as u32 }
    }

    /// Waits until `len` more bytes may be in flight. A larger transfer than fits waits to be alone.
    pub async fn reserve(&self, len: u64) -> Option<SemaphorePermit<'_>> {
        let kib = len.div_ceil(KIB as u64).min(self.max_kib.into());
        self.permits.acquire_many(kib as u32).await.ok()
    }
}
