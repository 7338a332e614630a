//! The time as one backend sees it.

use std::sync::Arc;

use super::{Clock, JUMP_THRESHOLD_MS};

/// Follows a [`Clock`], and moves back only when that is corrected: when it returns from a forward
/// jump, or keeps running behind. Any other step back would revive expired entries, and make new
/// ones expire early.
pub(crate) struct BackendClock {
    clock: Arc<dyn Clock>,
    latest_ms: u64,
    /// The time before the last forward jump.
    before_jump_ms: Option<u64>,
    /// The first of the consecutive readings that were far behind.
    first_behind_ms: Option<u64>,
    corrected_at_ms: u64,
}

impl BackendClock {
    pub fn new(clock: Arc<dyn Clock>) -> Self {
        let now_ms = clock.now_ms().min(clock.now_ms());
        let (before_jump_ms, first_behind_ms) = (None, None);
        Self { clock, latest_ms: now_ms, before_jump_ms, first_behind_ms, corrected_at_ms: now_ms }
    }

    #[inline]
    pub fn now(&mut self) -> u64 {
        let reading_ms = self.clock.now_ms();
        if reading_ms.abs_diff(self.latest_ms) <= JUMP_THRESHOLD_MS {
            (self.latest_ms, self.first_behind_ms) = (self.latest_ms.max(reading_ms), None);
        } else {
            self.handle_jump(reading_ms);
        }
        self.latest_ms
    }

    /// The time of the last correction, or of the backend's opening. An entry whose timestamp lies
    /// in the future was written before then.
    pub fn corrected_at_ms(&self) -> u64 {
        self.corrected_at_ms
    }

    #[cold]
    fn handle_jump(&mut self, reading_ms: u64) {
        if reading_ms > self.latest_ms {
            // A second reading discards a single wrong one.
            let confirmed_ms = reading_ms.min(self.clock.now_ms()).max(self.latest_ms);
            if confirmed_ms - self.latest_ms > JUMP_THRESHOLD_MS {
                self.before_jump_ms = Some(self.latest_ms);
            }
            (self.latest_ms, self.first_behind_ms) = (confirmed_ms, None);
            return;
        }
        let tolerant_ms = reading_ms.saturating_add(JUMP_THRESHOLD_MS);
        let undone_jump = self.before_jump_ms.filter(|&before_ms| before_ms <= tolerant_ms);
        let behind_for_ms = reading_ms.abs_diff(*self.first_behind_ms.get_or_insert(reading_ms));
        if undone_jump.is_some() || behind_for_ms >= JUMP_THRESHOLD_MS {
            self.latest_ms = reading_ms.max(undone_jump.unwrap_or(0));
            self.corrected_at_ms = self.latest_ms;
            (self.before_jump_ms, self.first_behind_ms) = (None, None);
        }
    }
}
