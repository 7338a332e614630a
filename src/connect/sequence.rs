//! A source whose records are a function of their number.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use super::{DEFAULT_MAX_CLOCK_LEAD, Polled, Source, Start, WatermarkLimit};
use crate::Result;

/// Numbers are dealt to the splits in runs of this length. Both are part of the stored positions.
const RUN: u64 = 16;
const SPLITS: u64 = 128;

/// Generates the records numbered `0..count`, shared among up to 128 subtasks. It suits examples,
/// tests and benchmarks. The same number must always give the same record; `count` may grow from
/// one run to the next.
///
/// ```
/// // A reading every 10 ms of event time.
/// let readings = tidelog::connect::Sequence::new(1000, |n| (10 * n, n % 7)).event_time(|n| 10 * n);
/// ```
pub struct Sequence<F> {
    count: u64,
    make: F,
    event_time: Option<Box<dyn FnMut(u64) -> u64 + Send>>,
    /// The next number of each of this subtask's splits.
    next: BinaryHeap<Reverse<u64>>,
    watermark: Option<u64>,
    limit: WatermarkLimit,
}

impl<T, F: FnMut(u64) -> T> Sequence<F> {
    /// `make` gives the record with a number.
    pub fn new(count: u64, make: F) -> Self {
        let limit = WatermarkLimit::new(DEFAULT_MAX_CLOCK_LEAD);
        Self { count, make, event_time: None, next: BinaryHeap::new(), watermark: None, limit }
    }

    /// Gives it a watermark: no record from number `n` on has an event time below `earliest(n)`.
    #[must_use]
    pub fn event_time(mut self, earliest: impl FnMut(u64) -> u64 + Send + 'static) -> Self {
        self.event_time = Some(Box::new(earliest));
        self
    }

    /// How far an event time may be ahead of the system's clock and still advance the watermark.
    /// Default 15 minutes.
    #[must_use]
    pub fn max_clock_lead(mut self, lead: Duration) -> Self {
        self.limit = WatermarkLimit::new(lead);
        self
    }
}

impl<T, F: FnMut(u64) -> T> Source for Sequence<F> {
    type Record = T;
    /// A split's next number, which also says which split it is.
    type Position = u64;

    fn describe(&self) -> String {
        format!("a sequence of {} records", self.count)
    }

    fn open(&mut self, start: &Start, positions: Vec<u64>) -> Result<()> {
        let own = (start.subtask.index.into()..SPLITS).step_by(start.subtask.count as usize);
        let restored = |split| positions.iter().copied().find(|next| next / RUN % SPLITS == split);
        self.next = own.map(|split| Reverse(restored(split).unwrap_or(split * RUN))).collect();
        Ok(())
    }

    fn poll(&mut self, batch: &mut Vec<T>) -> Result<Polled> {
        let Some(mut lowest) = self.next.peek_mut().filter(|next| next.0 < self.count) else {
            return Ok(Polled::Finished);
        };
        let run_end = (lowest.0 / RUN + 1) * RUN;
        batch.extend((lowest.0..run_end.min(self.count)).map(&mut self.make));
        lowest.0 = if self.count < run_end { self.count } else { run_end + (SPLITS - 1) * RUN };
        drop(lowest);
        if let Some((earliest, next)) = self.event_time.as_mut().zip(self.next.peek()) {
            let time = self.limit.admit(earliest(next.0.min(self.count)));
            self.watermark = time.map_or(self.watermark, |time| time.checked_sub(1));
        }
        Ok(Polled::Records)
    }

    fn watermark(&self) -> Option<u64> {
        self.watermark
    }

    fn positions(&mut self, _: u64) -> Result<Vec<u64>> {
        Ok(self.next.iter().map(|next| next.0).collect())
    }
}

impl<F> std::fmt::Debug for Sequence<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sequence").field("count", &self.count).finish_non_exhaustive()
    }
}
