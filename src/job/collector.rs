//! Collects garbage and watches for a successor, off the commit path.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, Notify};
use tokio::time::sleep;

use super::Ticket;
use super::source::delete_claimed;
use crate::dfs::Dfs;
use crate::format::Object;
use crate::metrics::Recorder;
use crate::protocol::{Garbage, Scope, check_newest, or_fenced};
use crate::{ErrorKind, Result};

/// A seal is what fences a writer. But one that writes faster than its successor can probe would
/// never meet a seal, and an idle one would never hear, so each also looks for the successor.
const WATCH_INTERVAL: Duration = Duration::from_secs(2);
const COLLECT_RETRY: Duration = Duration::from_secs(5);

pub(super) struct Collector {
    pub dfs: Dfs,
    /// Woken when something may have become garbage.
    pub due: Notify,
    metrics: Arc<Recorder>,
    ticket: Ticket,
    writer: u32,
    /// A source that is still to be deleted. The lock also keeps collections apart.
    claimed: Mutex<Option<Dfs>>,
}

impl Collector {
    pub fn new(
        dfs: Dfs,
        metrics: Arc<Recorder>,
        ticket: Ticket,
        writer: u32,
        claimed: Option<Dfs>,
    ) -> Self {
        let due = Notify::new();
        if ticket.start.generation.number > 1 && writer == 0 {
            // Runs that end before their first checkpoint leave objects too.
            due.notify_one();
        }
        Self { dfs, due, metrics, ticket, writer, claimed: Mutex::new(claimed) }
    }

    /// Ends only by being fenced.
    pub async fn run(self: Arc<Self>) -> Result<()> {
        let is_fenced =
            |result: &Result<()>| result.as_ref().is_err_and(|e| e.kind() == ErrorKind::Fenced);
        let watch = async {
            loop {
                sleep(WATCH_INTERVAL).await;
                let newest = check_newest(&self.dfs, self.ticket.start.generation).await;
                if is_fenced(&newest) {
                    return newest;
                }
            }
        };
        let collect = async {
            loop {
                self.due.notified().await;
                let collected = self.collect().await;
                if is_fenced(&collected) {
                    return collected;
                }
                if collected.is_err() {
                    sleep(COLLECT_RETRY).await;
                    self.due.notify_one();
                }
            }
        };
        futures::future::try_join(watch, collect).await.map(drop)
    }

    pub async fn collect(&self) -> Result<()> {
        let collected =
            or_fenced(&self.dfs, self.ticket.start.generation, self.try_collect().await).await;
        if let Err(cause) = &collected
            && cause.kind() != ErrorKind::Fenced
        {
            tracing::warn!(%cause, "old objects could not be deleted");
            self.metrics.stats.lock().collector_failures += 1;
        }
        collected
    }

    async fn try_collect(&self) -> Result<()> {
        let (mut claimed, Ticket { claim, start, .. }) = (self.claimed.lock().await, &self.ticket);
        let garbage = Garbage::find(&self.dfs, claim, start, Scope::Writer(self.writer)).await?;
        garbage.delete(&self.dfs).await?;
        self.count(&garbage);
        if let (Some(source), Some(origin)) = (&*claimed, &start.origin)
            && (garbage.retains_only_own || !start.retained.is_empty())
        {
            delete_claimed(source, origin.identity).await?;
            *claimed = None;
        }
        Ok(())
    }

    fn count(&self, deleted: &Garbage) {
        tracing::debug!(objects = deleted.objects.len(), "old objects are deleted");
        let own = self.ticket.start.generation.log(self.writer);
        let mut stats = self.metrics.stats.lock();
        stats.objects_collected += deleted.objects.len() as u64;
        for listed in &deleted.objects {
            if let Object::Segment(log, _) = listed.object {
                stats.log_bytes_truncated += listed.size;
                stats.own_log_bytes_truncated += if log == own { listed.size } else { 0 };
            }
        }
    }
}
