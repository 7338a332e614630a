//! `--rate`: one allowance of words for all workers of a process.

use std::time::Instant;

use parking_lot::Mutex;

/// How many seconds' worth may be saved up. A pause is not made up for beyond this.
const BURST: f64 = 0.05;

pub struct Throttle {
    per_second: f64,
    /// What was allowed and not taken, and as of when.
    saved: Mutex<(f64, Instant)>,
}

impl Throttle {
    pub fn new(per_second: u64) -> Self {
        Self { per_second: per_second as f64, saved: Mutex::new((0.0, Instant::now())) }
    }

    /// How many of `max_count` words may be read now. They come in lots, or a worker would spin.
    pub fn take(&self, max_count: usize) -> usize {
        let (saved, since) = &mut *self.saved.lock();
        let earned =
            std::mem::replace(since, Instant::now()).elapsed().as_secs_f64() * self.per_second;
        let lot = max_count.min((self.per_second / 200.0).ceil() as usize);
        *saved = (*saved + earned).min(lot as f64 + self.per_second * BURST);
        if *saved < lot as f64 {
            return 0;
        }
        *saved -= lot as f64;
        lot
    }
}
