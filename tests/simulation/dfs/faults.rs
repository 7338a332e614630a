//! What goes wrong with a request: by chance, or because a test has set a trap for it.

use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{Dfs, Op, Shared};
use crate::ms;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It fails, and has no effect.
    Error,
    /// It has its effect, and fails.
    LostReply,
    /// S3's 409: a create is told that the object exists, whether or not it does.
    Conflict,
    /// It takes very long to arrive, and others overtake it.
    Slow,
    /// It fails at once, and has its effect much later.
    Straggler,
}

/// How the store behaves by itself.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// Each way takes from 1 to this many milliseconds.
    pub latency: u64,
    /// The share of requests that meet a fault.
    pub faults: f64,
    /// The share of the log's uploads that lag, by up to twenty round trips.
    pub stragglers: f64,
}

impl Conditions {
    pub const HEALTHY: Self = Self { latency: 5, faults: 0.0, stragglers: 0.0 };
}

/// Gives chosen requests a fault. Slow ones and stragglers land when it is lifted.
#[derive(Clone)]
pub struct Trap {
    op: Op,
    part: String,
    fault: Fault,
    left: usize,
    sprung: CancellationToken,
    lifted: CancellationToken,
}

impl Trap {
    pub async fn sprung(&self) {
        self.sprung.cancelled().await;
    }

    pub fn lift(&self) {
        assert!(self.sprung.is_cancelled(), "no {:?} of {} came", self.op, self.part);
        self.lifted.cancel();
    }
}

impl Dfs {
    /// Catches the next `count` requests of one kind whose path holds `part`.
    pub fn trap(&self, op: Op, part: &str, fault: Fault, count: usize) -> Trap {
        let (sprung, lifted) = Default::default();
        let trap = Trap { op, part: part.to_owned(), fault, left: count, sprung, lifted };
        self.lock().traps.push(trap.clone());
        trap
    }
}

pub(super) struct Fate {
    pub fault: Option<Fault>,
    pub there: Duration,
    pub back: Duration,
    /// It does not land before this is cancelled.
    pub held: Option<CancellationToken>,
}

impl Shared {
    pub(super) fn fate(&mut self, op: Op, path: &str) -> Fate {
        use Fault::*;
        let mut way = || ms(self.rng.u64(1..=self.conditions.latency));
        let mut fate = Fate { fault: None, there: way(), back: way(), held: None };
        let catches = |trap: &&mut Trap| {
            trap.op == op
                && path.contains(&trap.part)
                && trap.left > 0
                && !trap.lifted.is_cancelled()
        };
        if let Some(trap) = self.traps.iter_mut().find(catches) {
            trap.left -= 1;
            trap.sprung.cancel();
            fate.fault = Some(trap.fault);
            fate.held = matches!(trap.fault, Slow | Straggler).then(|| trap.lifted.clone());
        } else if Instant::now() < self.down_until {
            fate.fault = Some(Error);
        } else if self.rng.f64() < self.conditions.faults {
            let possible: &[Fault] = match op {
                Op::Put => &[Error, LostReply, Conflict, Slow, Straggler],
                Op::Delete => &[Error, LostReply, Slow, Straggler],
                Op::Get | Op::List => &[Error, Slow],
            };
            fate.fault = self.rng.choice(possible).copied();
            if matches!(fate.fault, Some(Slow | Straggler)) {
                let longest = 50 << self.rng.u32(0..8);
                fate.there += ms(self.rng.u64(0..longest));
            }
        } else if op == Op::Put
            && path.contains("/log/")
            && self.rng.f64() < self.conditions.stragglers
        {
            fate.there += ms(self.rng.u64(..20 * self.conditions.latency));
        }
        fate
    }
}
