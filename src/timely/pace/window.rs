//! Flow control. Timely's channels are unbounded, so the sources must hold back. No I/O.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::options::{check_duration, within};
use crate::timely::Epoch;

/// How many of a worker's epochs may have records in the dataflow. With more than one, no worker
/// stands still while the end of an epoch travels.
const EPOCHS_AHEAD: usize = 4;
/// The size at which epochs start, and below which they do not shrink.
const LEAST_RECORDS: usize = 16;

/// How a dataflow's sources are paced. It can be loaded with serde: durations read `"10ms"`, and
/// an unknown key is refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Pacing {
    /// An epoch ends once a worker's sources have read this many records in it, and a worker has
    /// at most four epochs in the dataflow. Each source's last poll may go beyond. Default 16,384.
    pub epoch_records: usize,
    /// An epoch ends this long after its first record. The watermark moves only then.
    /// Default 10 ms.
    #[serde(with = "humantime_serde")]
    pub epoch_time: Duration,
    /// Epochs shrink while they take longer than this to pass through the dataflow, which keeps
    /// checkpoints quick behind a slow operator. It should be several times the network's round
    /// trip. Default 100 ms.
    #[serde(with = "humantime_serde")]
    pub backlog: Duration,
    /// A source that has been [caught up](crate::connect::Source::is_caught_up) for this long stops
    /// holding the watermark back, so what it reads afterwards may be late. Default 1 minute.
    #[serde(with = "humantime_serde")]
    pub idle_timeout: Duration,
}

impl Default for Pacing {
    fn default() -> Self {
        Self {
            epoch_records: 16_384,
            epoch_time: Duration::from_millis(10),
            backlog: Duration::from_millis(100),
            idle_timeout: Duration::from_secs(60),
        }
    }
}

impl Pacing {
    pub(in crate::timely) fn check(&self) -> Result<()> {
        within("epoch_records", self.epoch_records, 1, 1 << 30)?;
        check_duration("epoch_time", self.epoch_time)?;
        check_duration("backlog", self.backlog)?;
        check_duration("idle_timeout", self.idle_timeout)
    }
}

/// The records that one worker has read and the dataflow has not finished with.
pub(super) struct Window {
    pacing: Pacing,
    /// How many records end an epoch now.
    size: usize,
    open: usize,
    /// Each epoch that had records, their number, and when it ended.
    ended: VecDeque<(Epoch, usize, Instant)>,
}

impl Window {
    pub fn new(pacing: Pacing) -> Self {
        let size = LEAST_RECORDS.min(pacing.epoch_records);
        Self { pacing, size, open: 0, ended: VecDeque::new() }
    }

    /// How many more records may be read now.
    pub fn room(&self) -> usize {
        if self.ended.len() < EPOCHS_AHEAD { self.size.saturating_sub(self.open) } else { 0 }
    }

    pub fn add(&mut self, records: usize) {
        self.open += records;
    }

    pub fn is_epoch_full(&self) -> bool {
        self.open >= self.size
    }

    pub fn end(&mut self, epoch: Epoch, now: Instant) {
        if self.open > 0 {
            self.ended.push_back((epoch, std::mem::take(&mut self.open), now));
        }
    }

    /// Forgets the epochs that have passed, and sizes the next ones by how long those took.
    pub fn release(&mut self, has_passed: impl Fn(&Epoch) -> bool, now: Instant) {
        while let Some((_, records, at)) = self.ended.pop_front_if(|(epoch, ..)| has_passed(epoch))
        {
            let (took, target) = (now - at, self.pacing.backlog);
            let fitting = (records as f64 * target.div_duration_f64(took)) as usize;
            let size = match took > target {
                true => self.size.min(fitting),
                false => self.size.max(fitting.min(2 * records)),
            };
            self.size = size.max(LEAST_RECORDS).min(self.pacing.epoch_records);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The epochs' size after a while behind an operator that takes `cost` for each record.
    fn settled_size(window: &mut Window, cost: Duration) -> usize {
        let mut now = Instant::now();
        for _ in 0..20 {
            let records = window.room();
            window.add(records);
            window.end(Epoch::default(), now);
            now += cost * records as u32;
            window.release(|_| true, now);
        }
        window.room()
    }

    #[test]
    fn epochs_follow_the_speed_of_the_dataflow() {
        let window = &mut Window::new(Pacing::default());
        assert_eq!(settled_size(window, Duration::from_nanos(100)), 16_384);
        assert!((99..=100).contains(&settled_size(window, Duration::from_millis(1))));
        assert_eq!(settled_size(window, Duration::from_secs(1)), LEAST_RECORDS);
        assert_eq!(settled_size(window, Duration::ZERO), 16_384);
    }
}
