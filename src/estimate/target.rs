//! When to materialize, so that a restore stays within a target.

use std::fmt;
use std::time::Duration;

use super::model::duration;
use super::{Model, Recent, Size};

/// The share of the target that an estimate may reach. A restore that takes 30% longer than its
/// estimate is still in time.
const AIM: f64 = 0.75;
/// Expired entries are found in tables and purged from snapshots, so even an idle job flushes.
pub(crate) const LONGEST_PERIOD: Duration = Duration::from_secs(600);
const SHORTEST_PERIOD: f64 = 1.0;
/// Where the target is out of reach, a restore may take this many times the best possible.
const FALLBACK_FACTOR: f64 = 1.5;
const SHORTEST_FALLBACK_PERIOD: f64 = 10.0;

pub(crate) struct Target {
    limit: f64,
    materializations: Recent<3>,
}

/// The quickest restore that can be promised, by its parts in seconds.
#[derive(Debug)]
pub(crate) struct MinimumRestore {
    fixed: f64,
    state: f64,
    log: f64,
}

impl Target {
    pub fn new(limit: Duration) -> Self {
        Self { limit: limit.as_secs_f64(), materializations: Recent::default() }
    }

    pub fn materialized(&mut self, took: Duration) {
        self.materializations.add(took);
    }

    /// As things stand, the time from the start of the last materialization to that of the next.
    pub fn period(&self, model: &Model) -> Duration {
        let (minimum, took) = (self.minimum(model).total(), self.materializations.median());
        let took = took.unwrap_or(0.0);
        let (threshold, shortest) = if minimum <= self.limit {
            // Near the minimum, the margin gives way, so that some log can gather.
            let least = minimum + (self.limit - minimum) / 4.0;
            (least.max(self.limit * AIM), SHORTEST_PERIOD.max(took))
        } else {
            (minimum * FALLBACK_FACTOR, SHORTEST_FALLBACK_PERIOD.max(2.0 * took))
        };
        let is_due = model.restore(model.log + self.meanwhile(model)) >= threshold;
        if is_due { duration(shortest).min(LONGEST_PERIOD) } else { LONGEST_PERIOD }
    }

    /// Why the target cannot be met, if it cannot.
    pub fn out_of_reach(&self, model: &Model) -> Option<MinimumRestore> {
        Some(self.minimum(model)).filter(|minimum| minimum.total() > self.limit)
    }

    fn minimum(&self, model: &Model) -> MinimumRestore {
        let (fixed, bare) = (model.fixed(), model.restore(Size::default()));
        MinimumRestore {
            fixed,
            state: bare - fixed,
            log: model.restore(self.meanwhile(model)) - bare,
        }
    }

    /// The log that is added until a snapshot begun now is named by a checkpoint.
    fn meanwhile(&self, model: &Model) -> Size {
        // The first one does about what a restore does, and then compresses and uploads.
        let first = || 2.0 * (model.restore(model.log) - model.fixed());
        let took = self.materializations.longest().unwrap_or_else(first);
        model.growth * (took + model.checkpoint_gap)
    }
}

impl MinimumRestore {
    fn total(&self) -> f64 {
        self.fixed + self.state + self.log
    }
}

impl fmt::Display for MinimumRestore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [total, fixed, state, log] =
            [self.total(), self.fixed, self.state, self.log].map(duration);
        write!(
            f,
            "a restore takes {total:.1?} at best: {fixed:.1?} to start, {state:.1?} for the state, \
             and {log:.1?} for the log that one materialization and one checkpoint interval bring"
        )
    }
}
