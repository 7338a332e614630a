//! A source, as the pacer drives it.

use std::time::{Duration, Instant};

use timely::dataflow::InputHandleVec;

use super::reports::Promise;
use crate::Result;
use crate::connect::{Polled, Source, SourceDriver};
use crate::timely::Epoch;

/// The most polls in one turn, for a source that gets on without giving records.
const POLLS: usize = 64;

/// A [`Reader`] of any type.
pub(in crate::timely) trait Input {
    /// Sends about `max_count` records into the dataflow, and says how many they were.
    fn read(&mut self, max_count: usize, now: Instant) -> Result<(usize, Polled)>;
    fn follow(&mut self) -> Result<()>;
    /// Makes a timeless source count for the watermark, in a job that has no other kind.
    fn hold_watermark(&mut self);
    fn promise(&self, idle_timeout: Duration) -> Promise;
    fn is_finished(&self) -> bool;
    fn end_epoch(&mut self, epoch: Epoch, barrier: bool) -> Result<()>;
    fn close(&mut self);
}

pub(in crate::timely) struct Reader<S: Source<Record: Clone + 'static>> {
    driver: SourceDriver<S>,
    handle: Option<InputHandleVec<Epoch, S::Record>>,
    batch: Vec<S::Record>,
    is_timed: bool,
    /// It holds the watermark back until it has finished, although it is timeless.
    holds_watermark: bool,
    is_finished: bool,
    has_read: bool,
    /// It is caught up without having read, and has no split.
    is_unassigned: bool,
    /// The first and the last of the polls in a row that found nothing. Time in which the source
    /// was held back, and not asked, does not make it idle.
    quiet: Option<(Instant, Instant)>,
}

impl<S: Source<Record: Clone + 'static>> Reader<S> {
    pub fn new(
        driver: SourceDriver<S>,
        handle: InputHandleVec<Epoch, S::Record>,
        is_timed: bool,
    ) -> Self {
        let (handle, batch) = (Some(handle), Vec::new());
        Self {
            driver,
            handle,
            batch,
            is_timed,
            holds_watermark: false,
            is_finished: false,
            has_read: false,
            is_unassigned: false,
            quiet: None,
        }
    }
}

impl<S: Source<Record: Clone + 'static>> Input for Reader<S> {
    fn read(&mut self, max_count: usize, now: Instant) -> Result<(usize, Polled)> {
        let watermark = self.driver.watermark();
        let mut polled = self.driver.poll(&mut self.batch)?;
        let got_on = polled != Polled::Idle || !self.batch.is_empty();
        for _ in 1..POLLS {
            if polled != Polled::Records || self.batch.len() >= max_count {
                break;
            }
            polled = self.driver.poll(&mut self.batch)?;
        }
        self.is_finished = polled == Polled::Finished;
        let is_quiet =
            !got_on && watermark == self.driver.watermark() && self.driver.source().is_caught_up();
        self.quiet = is_quiet.then(|| (self.quiet.map_or(now, |(first, _)| first), now));
        let records = self.batch.len();
        self.has_read |= records > 0 || watermark.is_some();
        self.is_unassigned = is_quiet && !self.has_read && !self.driver.has_splits()?;
        if let Some(handle) = self.handle.as_mut().filter(|_| records > 0) {
            handle.send_batch(&mut self.batch);
            self.batch.clear();
            self.batch.reserve(records);
        }
        Ok((records, if got_on && !self.is_finished { Polled::Records } else { polled }))
    }

    fn follow(&mut self) -> Result<()> {
        self.driver.follow()
    }

    fn hold_watermark(&mut self) {
        self.holds_watermark = true;
    }

    fn promise(&self, idle_timeout: Duration) -> Promise {
        let watermark = self.driver.watermark();
        let is_idle = self.quiet.is_some_and(|(first, last)| last - first >= idle_timeout);
        if self.holds_watermark && !self.is_finished {
            Promise::Active(None)
        } else if !self.is_timed || watermark == Some(u64::MAX) {
            Promise::Finished
        } else if is_idle || self.is_unassigned {
            Promise::Idle(watermark)
        } else {
            Promise::Active(watermark)
        }
    }

    fn is_finished(&self) -> bool {
        self.is_finished
    }

    fn end_epoch(&mut self, epoch: Epoch, barrier: bool) -> Result<()> {
        if let Some(handle) = &mut self.handle {
            handle.advance_to(epoch.next(barrier));
        }
        if barrier { self.driver.barrier(epoch.checkpoint) } else { Ok(()) }
    }

    fn close(&mut self) {
        self.handle = None;
    }
}
