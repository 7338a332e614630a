//! Uploads one log object, and sends it again if it is slower than most.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use object_store::PutPayload;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::Error;
use crate::dfs::{Created, Dfs};
use crate::format::Object;
use crate::metrics::Recorder;

/// The hedges that each upload earns.
const CREDIT_PER_UPLOAD: f64 = 0.14;
/// A run's first uploads end a failover, so they must not have to earn their hedges.
const INITIAL_CREDIT: f64 = 4.0;
const MAX_CREDIT: f64 = 16.0;
const MAX_COPY_COUNT: usize = 3;

pub(super) struct Uploader {
    pub dfs: Dfs,
    metrics: Arc<Recorder>,
    is_hedging: bool,
    credit: Mutex<f64>,
}

impl Uploader {
    pub fn new(dfs: Dfs, metrics: Arc<Recorder>, is_hedging: bool) -> Self {
        // A second write to the same disk only delays the first.
        let is_hedging = is_hedging && dfs.location.folder().is_none();
        Self { dfs, metrics, is_hedging, credit: INITIAL_CREDIT.into() }
    }

    /// Retries until the store answers, and passes each failure to `report_failure`. It sends another
    /// copy after each `hedge_delay`.
    pub async fn upload(
        &self,
        object: Object,
        payload: &PutPayload,
        hedge_delay: Duration,
        report_failure: impl Fn(Error),
    ) -> Created {
        let mut hedge_at = Instant::now() + hedge_delay;
        let mut copies = FuturesUnordered::new();
        copies.push(self.dfs.persist(object, payload, &report_failure));
        let created = loop {
            tokio::select! {
                biased;
                created = copies.select_next_some() => break created,
                () = sleep_until(hedge_at), if self.is_hedging && copies.len() < MAX_COPY_COUNT => {
                    hedge_at = Instant::now() + hedge_delay;
                    if self.try_spend_credit() {
                        tracing::debug!(%object, "an upload is slow; sending it again");
                        self.metrics.stats.lock().hedges += 1;
                        copies.push(self.dfs.persist(object, payload, &report_failure));
                    }
                }
            }
        };
        let mut credit = self.credit.lock();
        *credit = MAX_CREDIT.min(*credit + CREDIT_PER_UPLOAD);
        created
    }

    fn try_spend_credit(&self) -> bool {
        let mut credit = self.credit.lock();
        let is_affordable = *credit >= 1.0;
        *credit -= f64::from(is_affordable);
        is_affordable
    }
}
