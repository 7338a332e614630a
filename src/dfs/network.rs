//! What all clients of one process share.

use std::sync::Arc;

use super::upload_timeout::UploadTimeout;
use crate::budget::Budget;
use crate::estimate::RestoreEstimator;
use crate::executor::Executor;
use crate::metrics::Recorder;
use crate::process::Process;

/// The link to the storage: its transfers share a timeout, a budget and their measurements.
pub(crate) struct Network {
    pub(super) executor: Arc<Executor>,
    pub(super) budget: Arc<Budget>,
    pub(super) metrics: Arc<Recorder>,
    pub estimator: Arc<RestoreEstimator>,
    pub(super) upload_timeout: UploadTimeout,
}

impl Network {
    pub fn new(process: &Process) -> Arc<Self> {
        let Process { executor, budget, metrics, estimator } = process.clone();
        Arc::new(Self { executor, budget, metrics, estimator, upload_timeout: Default::default() })
    }
}
