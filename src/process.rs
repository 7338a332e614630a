//! Creates what the parts of one process share, and reports the process's figures.
//!
//! A part takes the members that it needs in its constructor, and does not keep the whole.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::budget::Budget;
use crate::estimate::RestoreEstimator;
use crate::executor::{Executor, Threads, count_spare_cores};
use crate::metrics::{Labels, Recorder};
use crate::store::measure_disk_use;
use crate::{ErrorKind, Result, Stats};

const PUBLISH_INTERVAL: Duration = Duration::from_secs(1);
const DISK_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Process {
    pub executor: Arc<Executor>,
    pub budget: Arc<Budget>,
    pub metrics: Arc<Recorder>,
    pub estimator: Arc<RestoreEstimator>,
}

impl Process {
    /// The process runs until its [`Threads`] are dropped.
    pub fn start(memory: u64) -> Result<(Self, Threads)> {
        crate::allocator::fix_mmap_threshold();
        let ((executor, threads), budget) = (Executor::start()?, Arc::new(Budget::new(memory)));
        let is_parallel = count_spare_cores(executor.inline) > 0;
        let estimator = Arc::new(RestoreEstimator::new(budget.clone(), is_parallel));
        Ok((Self { executor, budget, metrics: Arc::new(Recorder::new()), estimator }, threads))
    }

    /// Returns the counters, and the figures that are computed only on request.
    pub fn get_stats(&self) -> Stats {
        let (counted, failure) = (self.metrics.get_counted(), self.executor.check().err());
        Stats {
            queued_bytes: self.budget.unlogged.get() as u64,
            checkpoints_pending: if failure.is_some() { 0 } else { counted.checkpoints_pending },
            estimated_restore: self.estimator.get_model().now(),
            fenced: failure.is_some_and(|cause| cause.kind() == ErrorKind::Fenced),
            ..counted
        }
    }

    /// Publishes the figures to the `metrics` crate every second, and when the process stops.
    pub fn start_reporting(&self, labels: &Labels, local_directory: PathBuf) {
        let (executor, process) = (&self.executor, self.clone());
        self.metrics.register(labels);
        let publish = move || process.metrics.publish(|| process.get_stats());
        executor.set_stop_hook(publish.clone());
        // A replayable run must not depend on the size of files, nor wake for nothing.
        if executor.inline {
            return;
        }
        executor.spawn(&executor.background, async move {
            loop {
                publish();
                sleep(PUBLISH_INTERVAL).await;
            }
        });
        let process = self.clone();
        executor.spawn(&executor.background, async move {
            loop {
                let directory = local_directory.clone();
                let measure = move || Ok(measure_disk_use(&directory));
                let bytes = process.executor.compute(measure).await?;
                process.metrics.stats.lock().local_disk_bytes = bytes;
                sleep(DISK_INTERVAL).await;
            }
        });
    }
}
