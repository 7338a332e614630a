//! Running measurements that follow change, in bounded memory.

use std::collections::VecDeque;
use std::time::Duration;

use cpu_time::ThreadTime;
use tokio::time::Instant;

use super::Size;

/// The last few durations of something, in seconds.
#[derive(Default)]
pub(crate) struct Recent<const N: usize>(VecDeque<f64>);

impl<const N: usize> Recent<N> {
    pub fn add(&mut self, took: Duration) {
        self.0.truncate(N - 1);
        self.0.push_front(took.as_secs_f64());
    }

    pub fn median(&self) -> Option<f64> {
        let mut sorted = Vec::from(self.0.clone());
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len().saturating_sub(1) / 2).copied()
    }

    pub fn longest(&self) -> Option<f64> {
        self.0.iter().copied().reduce(f64::max)
    }
}

/// An amount for each byte. Large samples count for more than small ones, and new for more than old.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rate {
    amount: f64,
    bytes: f64,
}

impl Rate {
    /// A smaller sample would measure the overhead of taking it.
    const LEAST_BYTES: usize = 4 << 10;
    const KEPT: f64 = 7.0 / 8.0;

    pub fn add(&mut self, amount: f64, bytes: usize) {
        if bytes >= Self::LEAST_BYTES {
            self.amount = self.amount * Self::KEPT + amount;
            self.bytes = self.bytes * Self::KEPT + bytes as f64;
        }
    }

    pub fn or(self, unmeasured: f64) -> f64 {
        if self.bytes > 0.0 { self.amount / self.bytes } else { unmeasured }
    }
}

/// Measures this thread's CPU time, since a restore does not compete with the running job.
pub(super) struct CpuTimer(Option<ThreadTime>);

impl CpuTimer {
    pub fn start() -> Self {
        Self(ThreadTime::try_now().ok())
    }

    /// Returns the seconds since the last start.
    pub fn restart(&mut self) -> f64 {
        let start = std::mem::replace(self, Self::start()).0;
        start.zip(self.0).map_or(0.0, |(start, now)| now.duration_since(start).as_secs_f64())
    }
}

/// How fast the log grows.
pub(super) struct Growth {
    total: Size,
    /// Earlier totals, oldest first. Only the first is older than the window.
    past: VecDeque<(Instant, Size)>,
    pub per_second: Size,
}

impl Growth {
    const WINDOW: Duration = Duration::from_secs(5);
    const STEP: Duration = Duration::from_millis(100);

    pub fn new(now: Instant) -> Self {
        let nothing = Size::default();
        Self { total: nothing, past: [(now, nothing)].into(), per_second: nothing }
    }

    pub fn add(&mut self, now: Instant, size: Size) {
        self.total = self.total + size;
        while self.past.get(1).is_some_and(|&(at, _)| now - at >= Self::WINDOW) {
            self.past.pop_front();
        }
        if let Some(&(since, before)) = self.past.front() {
            self.per_second = (self.total - before) * (now - since).as_secs_f64().max(1.0).recip();
        }
        match self.past.back_mut() {
            Some((at, total)) if now - *at < Self::STEP => *total = self.total,
            _ => self.past.push_back((now, self.total)),
        }
    }
}
