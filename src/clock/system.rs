//! The system's clock, checked against the monotonic one.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;

use super::{Clock, JUMP_THRESHOLD_MS, millis, system_time_ms};

/// Ignores a jump of the system's time until it has lasted for [`JUMP_THRESHOLD_MS`], since expired
/// entries and fired timers cannot be brought back when the jump is corrected.
pub(crate) struct SystemClock {
    /// The last reading that the filter accepted. It saves the lock within one millisecond.
    accepted_ms: AtomicU64,
    filter: Mutex<JumpFilter>,
}

impl SystemClock {
    pub fn new() -> Self {
        let now_ms = system_time_ms();
        let filter = JumpFilter { accepted: (now_ms, Instant::now()), jumped_at: None };
        Self { accepted_ms: now_ms.into(), filter: filter.into() }
    }
}

impl Clock for SystemClock {
    fn now_ms(&self) -> u64 {
        let reading_ms = system_time_ms();
        if reading_ms == self.accepted_ms.load(Relaxed) {
            return reading_ms;
        }
        let mut filter = self.filter.lock();
        let now_ms = filter.apply(reading_ms, Instant::now());
        self.accepted_ms.store(filter.accepted.0, Relaxed);
        now_ms
    }
}

struct JumpFilter {
    /// The last reading that was believed, and when it was taken.
    accepted: (u64, Instant),
    jumped_at: Option<Instant>,
}

impl JumpFilter {
    fn apply(&mut self, reading_ms: u64, now: Instant) -> u64 {
        let expected_ms = self.accepted.0.saturating_add(millis(now - self.accepted.1));
        if reading_ms.abs_diff(expected_ms) > JUMP_THRESHOLD_MS
            && millis(now - *self.jumped_at.get_or_insert(now)) < JUMP_THRESHOLD_MS
        {
            return expected_ms;
        }
        (self.accepted, self.jumped_at) = ((reading_ms, now), None);
        reading_ms
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_jump_in_either_direction_is_followed_only_once_it_has_lasted() {
        const START: u64 = 1 << 40;
        for jumped in [START + (1 << 35), START - (1 << 35)] {
            let start = Instant::now();
            let mut filter = JumpFilter { accepted: (START, start), jumped_at: None };
            for (elapsed_ms, base, expected_base) in [
                (1_000, jumped, START),
                (59_000, jumped, START),
                (62_000, START, START),
                (63_000, jumped, START),
                (122_000, jumped, START),
                (123_000, jumped, jumped),
                (124_000, jumped, jumped),
            ] {
                let now = start + Duration::from_millis(elapsed_ms);
                assert_eq!(filter.apply(base + elapsed_ms, now), expected_base + elapsed_ms);
            }
        }
    }
}
