//! One operator's watermark, and what its checkpoints keep of it.
//!
//! It is the job's watermark, except while an operator upstream has due timers left. The end of
//! input fires timers ahead of it. Their times stay closed in later runs, each on its own: as a
//! watermark, one distant timer would make all records late until its time.

use std::collections::BTreeSet;

use crate::codec::Key;
use crate::state::OperatorList;
use crate::timely::pace::StoredWatermark;
use crate::{Backend, Result};

const STATE: &str = "tidelog.event_time";
/// The most times that stay closed. The earliest are kept.
const MAX_CLOSED_TIMES: usize = 10_000;

/// A watermark, and the times beyond it that are closed.
type Stored = (Option<u64>, BTreeSet<u64>);

pub(super) struct EventTimeTracker {
    /// `u64::MAX` at the end of input.
    watermark: Option<u64>,
    /// The last watermark before the end of input, of this operator and of the job.
    finite: Option<u64>,
    job_finite: Option<u64>,
    /// The times of the timers that the end of input has fired beyond `finite`.
    closed: BTreeSet<u64>,
    /// Opened only when there is something to store.
    state: Option<OperatorList<Stored>>,
}

impl EventTimeTracker {
    pub fn restore<K: Key + ?Sized>(
        backend: &mut Backend<K>,
        job: &StoredWatermark,
    ) -> Result<Self> {
        let is_stored = backend.unopened_states().iter().any(|name| name == STATE);
        let state = is_stored.then(|| backend.states().union_list::<Stored>(STATE)).transpose()?;
        let stored = state.as_ref().map_or(Ok(Vec::new()), |state| state.get(backend))?;
        let mut watermark = stored.iter().map(|own| own.0).max().unwrap_or(job.watermark);
        let mut closed: BTreeSet<_> = stored.into_iter().flat_map(|own| own.1).collect();
        if job.reset_to.is_some() {
            (watermark, closed) = (watermark.min(job.reset_to), BTreeSet::new());
        }
        let closed = closed.into_iter().take(MAX_CLOSED_TIMES).collect();
        Ok(Self { watermark, finite: watermark, job_finite: job.watermark, closed, state })
    }

    #[inline]
    pub fn watermark(&self) -> Option<u64> {
        self.watermark
    }

    #[inline]
    pub fn is_late(&self, time: u64) -> bool {
        Some(time) <= self.watermark || self.closed.contains(&time)
    }

    /// Raises the watermark to `watermark`, and says whether that was higher.
    pub fn advance(&mut self, watermark: Option<u64>) -> bool {
        self.finite = self.finite.max(watermark.filter(|&time| time < u64::MAX));
        let is_higher = watermark > self.watermark;
        self.watermark = self.watermark.max(watermark);
        is_higher
    }

    pub fn observe_job_watermark(&mut self, watermark: Option<u64>) {
        self.job_finite = watermark.filter(|&time| time < u64::MAX).or(self.job_finite);
    }

    #[inline]
    pub fn note_fired(&mut self, time: u64) {
        if Some(time) > self.finite
            && self.closed.insert(time)
            && self.closed.len() > MAX_CLOSED_TIMES
        {
            self.closed.pop_last();
        }
    }

    /// Writes what the next run needs, ahead of a checkpoint.
    pub fn store<K: Key + ?Sized>(&mut self, backend: &mut Backend<K>) -> Result<()> {
        self.closed.retain(|&time| Some(time) > self.finite);
        // `finite` is the same in all subtasks. So if any stores a watermark below the job's, all do.
        let differs = self.finite != self.job_finite || !self.closed.is_empty();
        if differs && self.state.is_none() {
            self.state = Some(backend.states().union_list(STATE)?);
        }
        let stored = differs.then(|| (self.finite, self.closed.clone()));
        self.state.as_ref().map_or(Ok(()), |state| state.replace(backend, stored))
    }
}
