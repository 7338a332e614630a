//! Processing time, and the filters that keep a wrong clock reading from having a lasting effect.

mod backend_clock;
mod system;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

pub(crate) use backend_clock::BackendClock;
pub(crate) use system::SystemClock;

/// A clock that differs by more than this from the expected time has jumped, and one that stays
/// there for this long is believed.
pub(crate) const JUMP_THRESHOLD_MS: u64 = 60_000;

/// The processing time that TTL and timers go by.
pub trait Clock: Send + Sync + 'static {
    /// Milliseconds since the Unix epoch.
    fn now_ms(&self) -> u64;
}

/// Returns the system's time in milliseconds since the Unix epoch, unfiltered.
pub(crate) fn system_time_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, millis)
}

/// A clock for tests, which starts at 0 and moves only when told to. Clones share their time.
#[derive(Clone, Debug, Default)]
pub struct ManualClock(Arc<AtomicU64>);

impl ManualClock {
    /// Moves the time forward.
    pub fn advance(&self, by: Duration) {
        self.0.store(self.now_ms().saturating_add(millis(by)), Ordering::Relaxed);
    }
}

impl Clock for ManualClock {
    fn now_ms(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// A stored time, held to the year 9999, since later ones cannot be printed.
pub(crate) fn printable_time(time_ms: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(time_ms.min(253_402_300_799_000))
}

pub(crate) fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
