//! The dataflow's timestamp.

use serde::{Deserialize, Serialize};
use timely::order::{PartialOrder, TotalOrder};
use timely::progress::timestamp::Refines;
use timely::progress::{PathSummary, Timestamp};

/// The timestamp of a checkpointed dataflow: a bounded stretch of input. It is not event time.
///
/// A checkpoint's barrier has reached an operator when its frontier has passed all that
/// checkpoint's epochs.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Epoch {
    /// The first checkpoint that will have these records.
    pub checkpoint: u64,
    /// How many epochs have ended since the checkpoint before.
    pub step: u64,
}

impl Epoch {
    pub(super) fn first_of(checkpoint: u64) -> Self {
        Self { checkpoint, step: 0 }
    }

    /// The epoch after this one, if that does or does not end with a barrier.
    pub(super) fn next(self, barrier: bool) -> Self {
        match barrier {
            true => Self::first_of(self.checkpoint.saturating_add(1)),
            false => Self { step: self.step + 1, ..self },
        }
    }
}

impl PartialOrder for Epoch {
    #[inline]
    fn less_equal(&self, other: &Self) -> bool {
        self <= other
    }
}

impl TotalOrder for Epoch {}

impl Timestamp for Epoch {
    /// No path moves a record to a later epoch, which could take it across a barrier.
    type Summary = ();

    fn minimum() -> Self {
        Self::default()
    }
}

impl PathSummary<Epoch> for () {
    fn results_in(&self, epoch: &Epoch) -> Option<Epoch> {
        Some(*epoch)
    }

    fn followed_by(&self, (): &()) -> Option<()> {
        Some(())
    }
}

impl Refines<()> for Epoch {
    fn to_inner((): ()) -> Self {
        Self::minimum()
    }

    fn to_outer(self) {}

    fn summarize((): ()) {}
}
