//! Keeps the job's watermark in checkpoints, so that a record that was late before a restore is
//! late after it.

use super::Tick;
use crate::state::BroadcastState;
use crate::{Backend, Job, PendingCheckpoint, Result, Subtask, block_on};

pub(in crate::timely) struct StoredWatermark {
    backend: Backend<()>,
    state: BroadcastState<(), u64>,
    /// Never `u64::MAX`: the end of one run's input says nothing of the next run's.
    pub watermark: Option<u64>,
    /// The watermark to which this run has reset the restored one.
    pub reset_to: Option<u64>,
}

impl StoredWatermark {
    pub const OPERATOR: &str = "tidelog.timely";

    /// Applies `reset` unless the restored checkpoint records that it has been applied.
    pub fn open(job: &Job, subtask: Subtask, reset: Option<u64>) -> Result<Self> {
        let mut backend = block_on(job.subtask_backend(Self::OPERATOR, subtask))?;
        let state = backend.states().broadcast("watermark")?;
        let (mut watermark, mut reset_to) = (state.get(&backend, &())?, None);
        if let Some(reset) = reset {
            let applied = backend.states().broadcast::<u64, ()>("watermark resets")?;
            if !applied.contains(&backend, &reset)? {
                applied.put(&mut backend, &reset, &())?;
                (watermark, reset_to) = (watermark.min(Some(reset)), Some(reset));
            }
        }
        Ok(Self { backend, state, watermark, reset_to })
    }

    pub(super) fn on_tick(&mut self, tick: &Tick) -> Result<Option<PendingCheckpoint>> {
        self.watermark = tick.watermark.filter(|&time| time < u64::MAX).or(self.watermark);
        if let Some(watermark) = self.watermark.filter(|_| tick.barrier) {
            self.state.put(&mut self.backend, &(), &watermark)?;
        }
        Ok(tick.barrier.then(|| self.backend.checkpoint(tick.epoch.checkpoint)))
    }
}
