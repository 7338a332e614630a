//! Merges the workers' reports into one account of each epoch. No I/O.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::timely::Epoch;

/// A worker's sources have ended an epoch.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Report {
    pub worker: usize,
    pub epoch: Epoch,
    /// It also ends all later epochs of its checkpoint, which other workers may have begun.
    pub barrier: bool,
    pub status: Status,
}

/// What holds for a worker's records in all later epochs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Status {
    pub promise: Promise,
    /// Its sources have not all finished.
    pub has_more: bool,
    /// It reads no more in this run, and asks the same of all.
    pub stopping: bool,
}

/// What some sources say of the event times of their later records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::timely) enum Promise {
    /// They are above this watermark.
    Active(Option<u64>),
    /// The same, but it should hold no other source back.
    Idle(Option<u64>),
    /// There are none.
    Finished,
}

impl Promise {
    pub fn merge(self, other: Self) -> Self {
        match (self, other) {
            (Self::Active(a), Self::Active(b)) => Self::Active(a.min(b)),
            // The result must not depend on which went idle last.
            (Self::Idle(a), Self::Idle(b)) => Self::Idle(a.max(b)),
            (Self::Active(_), _) | (_, Self::Finished) => self,
            (_, Self::Active(_)) | (Self::Finished, _) => other,
        }
    }
}

/// All sources have ended an epoch. An operator acts on this once it has had all the epoch's records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::timely) struct Tick {
    pub epoch: Epoch,
    pub barrier: bool,
    /// For all later epochs. It never falls.
    pub watermark: Option<u64>,
    /// No later epoch has records.
    pub is_last: bool,
    /// Some source has not finished.
    pub has_more: bool,
    /// Some worker has been asked to stop.
    pub is_stopping: bool,
}

pub(super) struct Reports {
    /// By worker.
    queues: Vec<VecDeque<Report>>,
    epoch: Epoch,
    watermark: Option<u64>,
}

impl Reports {
    pub fn new(workers: usize, epoch: Epoch, watermark: Option<u64>) -> Self {
        Self { queues: vec![VecDeque::new(); workers], epoch, watermark }
    }

    pub fn push(&mut self, report: Report) {
        self.queues[report.worker].push_back(report);
    }

    /// The next epoch's tick, once every worker has ended that epoch.
    pub fn next_tick(&mut self) -> Option<Tick> {
        let (mut barrier, mut is_last, mut has_more) = (true, true, false);
        let (mut promise, mut is_stopping) = (Promise::Finished, false);
        for queue in &self.queues {
            let Report { barrier: its_barrier, status, .. } = queue.front()?;
            barrier &= its_barrier;
            is_last &= status.stopping || !status.has_more;
            has_more |= status.has_more;
            is_stopping |= status.stopping;
            promise = promise.merge(status.promise);
        }
        for queue in &mut self.queues {
            queue.pop_front_if(|report| report.barrier == barrier);
        }
        self.watermark = self.watermark.max(match promise {
            Promise::Active(watermark) | Promise::Idle(watermark) => watermark,
            Promise::Finished => Some(u64::MAX),
        });
        let epoch = self.epoch;
        self.epoch = epoch.next(barrier);
        Some(Tick { epoch, barrier, watermark: self.watermark, is_last, has_more, is_stopping })
    }
}

#[cfg(test)]
mod tests {
    use super::Promise::{Active, Finished, Idle};
    use super::*;

    fn report(worker: usize, step: u64, barrier: bool, promise: Promise) -> Report {
        let status = Status { promise, has_more: true, stopping: false };
        Report { worker, epoch: Epoch { checkpoint: 1, step }, barrier, status }
    }

    #[test]
    fn an_early_barrier_stands_for_the_epochs_that_others_have_begun() {
        let mut reports = Reports::new(2, Epoch::first_of(1), None);
        reports.push(report(0, 0, true, Active(Some(25))));
        assert_eq!(reports.next_tick(), None);
        for step in 0..3 {
            reports.push(report(1, step, step == 2, Active(Some(10 * (step + 1)))));
        }
        let ticks = std::iter::from_fn(|| reports.next_tick());
        let ticks: Vec<_> = ticks.map(|t| (t.epoch.step, t.barrier, t.watermark)).collect();
        assert_eq!(ticks, [(0, false, Some(10)), (1, false, Some(20)), (2, true, Some(25))]);
    }

    #[test]
    fn the_watermark_is_that_of_the_slowest_active_source_and_never_falls() {
        for (a, b, expected) in [
            (Active(Some(8)), Active(Some(9)), 8),
            (Active(None), Active(Some(9)), 5),
            (Active(Some(2)), Finished, 5),
            (Idle(Some(6)), Active(Some(9)), 9),
            (Idle(Some(9)), Active(Some(6)), 6),
            (Idle(Some(6)), Idle(Some(7)), 7),
            (Idle(None), Finished, 5),
            (Finished, Finished, u64::MAX),
        ] {
            for first in 0..2 {
                let mut reports = Reports::new(2, Epoch::first_of(1), Some(5));
                reports.push(report(first, 0, false, a));
                reports.push(report(1 - first, 0, false, b));
                assert_eq!(reports.next_tick().unwrap().watermark, Some(expected), "{a:?}, {b:?}");
            }
        }
    }
}
