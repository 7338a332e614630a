//! What the log writer and the backends of its process share.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::schedule::UploadSchedule;
use crate::Options;
use crate::budget::Budget;

pub(crate) struct Signals {
    pub(super) schedule: Mutex<UploadSchedule>,
    /// Raised to request a write batch from all backends, ahead of a barrier.
    pub batch_request_number: AtomicU64,
    /// While the newest snapshot is in no marker, the id after that of the last marker. Otherwise 0.
    pub snapshot_awaits_checkpoint: AtomicU64,
}

impl Signals {
    pub fn new(options: &Options, budget: &Budget) -> Self {
        let schedule =
            UploadSchedule::new(Instant::now(), options.log_requests_per_mib, budget.log_object);
        let (batch_request_number, snapshot_awaits_checkpoint) = Default::default();
        Self { schedule: schedule.into(), batch_request_number, snapshot_awaits_checkpoint }
    }

    /// Counts `len` more bytes in a write buffer, and requests all write batches if they are due.
    pub fn report_writes(&self, len: usize) {
        let now = Instant::now();
        if self.schedule.lock().record_writes(now, len) {
            self.batch_request_number.fetch_add(1, Relaxed);
        }
    }

    /// See [`UploadSchedule::may_hold_buffers`].
    pub fn may_hold_buffers(&self) -> bool {
        let now = Instant::now();
        self.schedule.lock().may_hold_buffers(now)
    }
}
