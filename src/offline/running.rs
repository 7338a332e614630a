//! Savepoints that a job takes of itself.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Saved, savepoint};
use crate::options::check_duration;
use crate::protocol::CheckpointListing;
use crate::{Job, Location, Result};

/// Savepoints. They are made from the DFS alone, so they hold no backend up, and in a job of
/// several processes any one can take them for all.
impl Job {
    /// Writes the newest complete checkpoint to `target` as a
    /// [savepoint](crate::offline::savepoint()), and says which that was. It takes no checkpoint:
    /// wait for one first, and the savepoint holds that or a later one.
    pub async fn savepoint(&self, target: impl Into<Location>) -> Result<Saved> {
        savepoint(&*self.dfs().location, target).await
    }

    /// [Closes](Self::close) the job, and writes its last checkpoint to `target` as a savepoint.
    /// If that fails, the checkpoint is still at the job's location.
    pub async fn close_with_savepoint(self, target: impl Into<Location>) -> Result<Saved> {
        let location = self.dfs().location.clone();
        self.close().await?;
        savepoint(&*location, target).await
    }

    /// Until the job stops, waits for `interval` and then writes a savepoint, unless there is no
    /// new checkpoint. Each goes to a new subdirectory of `directory`, and later names sort higher.
    ///
    /// `report` hears of each attempt, on a background thread. A failure does not stop the job or
    /// the schedule. Deleting old savepoints is up to you.
    pub fn savepoint_every(
        &self,
        interval: Duration,
        directory: impl Into<Location>,
        report: impl FnMut(&Location, Result<Saved>) + Send + 'static,
    ) -> Result<()> {
        check_duration("the interval of savepoints", interval)?;
        let (dfs, directory, generation) =
            (self.dfs().clone(), directory.into(), self.generation());
        let (executor, report) = (dfs.executor.clone(), Arc::new(Mutex::new(report)));
        let schedule = async move {
            let mut last = None;
            for number in 1u64.. {
                tokio::time::sleep(interval).await;
                // If the location cannot be read, the attempt reports that.
                if let Ok(Some(listing)) = CheckpointListing::observe(&dfs).await
                    && listing.retained.last().map(|newest| newest.name()) <= last
                {
                    continue;
                }
                let target = directory.join(&format!("savepoint-{generation:08}-{number:08}"));
                let outcome = savepoint(&*dfs.location, &target).await;
                last = outcome.as_ref().ok().map(|saved| saved.checkpoint).or(last);
                let report = report.clone();
                let tell = move || {
                    report.lock()(&target, outcome);
                    Ok(())
                };
                dfs.executor.compute(tell).await?;
            }
            Ok(())
        };
        executor.spawn(&executor.background, schedule);
        executor.check()
    }
}
