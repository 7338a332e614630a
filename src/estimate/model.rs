//! How long a restore takes, as a pure function of what there is to restore and of measured rates.
//!
//! The terms follow the steps of `crate::recovery`. All times are in seconds and all sizes in bytes.

use std::ops::{Add, Mul, Sub};
use std::time::Duration;

/// How many log objects a restore asks for at once. High, since there may be thousands of tiny
/// ones.
pub(crate) const PARALLEL_OBJECTS: usize = 64;
/// How many ranges it downloads at once.
pub(crate) const PARALLEL_DOWNLOADS: usize = 32;

/// Starting a generation reads its predecessor's records, the log's end, a marker and a manifest,
/// and writes a claim, a seal and a start record, nearly all one after another.
const STARTING_READS: f64 = 7.0;
const STARTING_WRITES: f64 = 3.0;
/// Many requests at once end with the slowest, which takes about this many times the median.
const SLOWEST_OF_MANY: f64 = 2.5;
/// How many transfers a network is taken to carry, each as fast as one alone.
const STREAMS: f64 = 16.0;
/// How much faster two threads replay than one.
const TWO_THREADS: f64 = 1.9;
/// Receiving a byte, checking it and writing it to a local file.
const RECEIVE_COST: f64 = 1.1e-9;
/// Mapping and zeroing a byte of a cache.
const ALLOCATE_COST: f64 = 0.3e-9;
/// About what a cache takes for an entry beside its record.
const ENTRY_OVERHEAD: f64 = 40.0;

/// An amount of log or of snapshot.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Size {
    pub stored: f64,
    /// Before compression.
    pub raw: f64,
    pub objects: f64,
}

/// What the DFS takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Network {
    /// A small request.
    pub read: f64,
    pub write: f64,
    /// Each byte of a large one.
    pub transfer: f64,
}

/// What this machine takes for each byte, as samples of the log measure it. The bytes are the job's
/// own, so the rates include what their records cost, be they few and large or many and small.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Costs<T = f64> {
    /// Finding the dead records of a log.
    pub collapse: T,
    /// Sorting the others.
    pub sort: T,
    /// Compressing sorted records into a table.
    pub encode: T,
    /// Checking and decompressing records.
    pub decode: T,
    /// Not a time, but the number of records.
    pub records: T,
}

impl Costs {
    /// Until they are measured: records of 100 bytes on a modest server.
    pub const NOMINAL: Self =
        Self { collapse: 0.5e-9, sort: 1e-9, encode: 3e-9, decode: 1e-9, records: 0.01 };
}

/// What a restore brings into the caches.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fill {
    pub resident: f64,
    /// If not, the backends also wait until all of the log is in tables.
    pub is_whole_state: bool,
}

/// All that an estimate depends on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Model {
    pub network: Network,
    pub costs: Costs,
    /// Opening the local store and the clients.
    pub startup: f64,
    /// Whether there is a second core, to sort half of the log, and to merge while the first fills.
    pub parallel: bool,
    /// If not, a log object holds much that it has no use for, and it reads the index first.
    pub is_only_process: bool,
    /// The size of one ranged download.
    pub download: f64,
    /// Sorted records beyond this many bytes become tables.
    pub sort_memory: f64,
    /// `None` if a restore leaves the caches empty, and so does not read the snapshot.
    pub fill: Option<Fill>,
    pub snapshot: Size,
    pub log: Size,
    /// How much log a second has brought of late.
    pub growth: Size,
    pub checkpoint_gap: f64,
}

impl Model {
    /// A restore as things are.
    pub fn now(&self) -> Duration {
        duration(self.restore(self.log))
    }

    /// A restore of today's snapshot and of the log that `span` brings.
    pub fn after(&self, span: Duration) -> Duration {
        duration(self.restore(self.growth * span.as_secs_f64()))
    }

    /// A restore of nothing.
    pub fn fixed(&self) -> f64 {
        self.startup + STARTING_READS * self.network.read + STARTING_WRITES * self.network.write
    }

    pub fn restore(&self, log: Size) -> f64 {
        let Some(Fill { resident, is_whole_state }) = self.fill else {
            let replay = self.replay(log, log.raw, log.raw);
            return self.fixed() + self.fetch(Size::default(), log) + replay;
        };
        // The size of the cached state as records. No more of the log is live than the whole state.
        let state = resident / (1.0 + ENTRY_OVERHEAD * self.costs.records);
        let live = if is_whole_state { log.raw.min(state) } else { log.raw };
        let replay = self.replay(log, live, (live - self.sort_memory).max(0.0));
        // A fill that stops early merges only part of the snapshot.
        let (merged, flushed) = match is_whole_state {
            true => (self.snapshot.raw, 0.0),
            false => (self.snapshot.raw.min(state), live.min(self.sort_memory)),
        };
        let Costs { sort, encode, decode, .. } = self.costs;
        // Inserting a record into a cache takes about as long as sorting it.
        let (merge, insert) = (merged * decode, state * sort + resident * ALLOCATE_COST);
        let fill = if self.parallel { merge.max(insert) } else { merge + insert };
        self.fixed() + self.fetch(self.snapshot, log) + replay + fill + flushed * encode
    }

    /// The snapshot and the log are asked for side by side, and share the network.
    fn fetch(&self, snapshot: Size, log: Size) -> f64 {
        let ranges = (snapshot.stored / self.download).ceil();
        let first_trips = ranges.max(log.objects).min(SLOWEST_OF_MANY);
        let first_read = if self.is_only_process { self.download / 2.0 } else { 0.0 };
        let steps = if log.stored > log.objects * first_read { 2.0 } else { 1.0 };
        let waves = (log.objects / PARALLEL_OBJECTS as f64).ceil();
        let later_trips = (ranges / PARALLEL_DOWNLOADS as f64).max(steps * waves - 1.0);
        let bytes = snapshot.stored + log.stored;
        let transfer = (bytes / STREAMS).max(bytes.min(self.download)) * self.network.transfer;
        // This machine receives the bytes of some requests while it waits for others.
        let later = (later_trips * self.network.read + transfer).max(bytes * RECEIVE_COST);
        first_trips * self.network.read + later
    }

    /// Of the log, `live` bytes are sorted, and `encoded` bytes of those become tables.
    fn replay(&self, log: Size, live: f64, encoded: f64) -> f64 {
        let Costs { collapse, sort, encode, decode, .. } = self.costs;
        (log.raw * (decode + collapse) + live * sort + encoded * encode) / self.get_speed()
    }

    fn get_speed(&self) -> f64 {
        if self.parallel { TWO_THREADS } else { 1.0 }
    }
}

pub(crate) fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}

impl Add for Size {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            stored: self.stored + other.stored,
            raw: self.raw + other.raw,
            objects: self.objects + other.objects,
        }
    }
}

impl Sub for Size {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + other * -1.0
    }
}

impl Mul<f64> for Size {
    type Output = Self;

    fn mul(self, by: f64) -> Self {
        Self { stored: self.stored * by, raw: self.raw * by, objects: self.objects * by }
    }
}
