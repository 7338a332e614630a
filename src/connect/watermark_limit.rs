//! Keeps an event time that is far ahead of the clock from advancing a watermark.

use std::time::Duration;

use crate::clock::{JUMP_THRESHOLD_MS, millis, system_time_ms};

pub(crate) const DEFAULT_MAX_CLOCK_LEAD: Duration = Duration::from_secs(15 * 60);

/// A watermark never falls, so one wrong timestamp would make all records late until that time.
#[derive(Clone)]
pub(crate) struct WatermarkLimit {
    max_clock_lead: Duration,
    /// As of the last reading of the clock, which is repeated only for a time beyond it.
    limit_ms: u64,
    has_warned: bool,
}

impl WatermarkLimit {
    pub fn new(max_clock_lead: Duration) -> Self {
        Self { max_clock_lead, limit_ms: 0, has_warned: false }
    }

    /// Whether `time_ms` is at most `max_clock_lead` ahead of the system's clock.
    #[inline]
    fn contains(&mut self, time_ms: u64) -> bool {
        if time_ms > self.limit_ms {
            let limit_ms = system_time_ms().saturating_add(millis(self.max_clock_lead));
            // A wrong reading of the clock is not relied on for long.
            self.limit_ms = limit_ms.min(time_ms.saturating_add(JUMP_THRESHOLD_MS));
        }
        time_ms <= self.limit_ms
    }

    /// Returns `time_ms` if it may advance a watermark. The first that may not is logged.
    #[inline]
    pub fn admit(&mut self, time_ms: u64) -> Option<u64> {
        let is_admitted = self.contains(time_ms);
        if !is_admitted && !std::mem::replace(&mut self.has_warned, true) {
            let max_clock_lead = humantime::format_duration(self.max_clock_lead);
            tracing::warn!(
                time_ms,
                %max_clock_lead,
                "an event time is far ahead of the clock; such times do not advance the watermark"
            );
        }
        is_admitted.then_some(time_ms)
    }
}
