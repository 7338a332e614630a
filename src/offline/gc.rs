//! The collector, run from outside a job.

use serde::{Deserialize, Serialize};

use crate::dfs::Dfs;
use crate::job::Source;
use crate::protocol::{Garbage, Lineage, Scope, or_fenced};
use crate::{Access, ErrorKind, Location, Result};

/// How often the job may restart under a collection before that gives up.
const ATTEMPTS: usize = 5;

/// What [`gc()`] does with the objects that it finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sweep {
    /// Deletes them.
    Delete,
    /// Only reports them.
    DryRun,
}

/// What [`gc()`] deleted, or would delete.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Collected {
    /// Their paths within the location.
    pub objects: Vec<String>,
    /// Their total size.
    pub bytes: u64,
}

/// Deletes what no retained checkpoint needs, and nothing that tidelog did not write.
///
/// A running job does this by itself, and is not disturbed by it. While a run is starting, and in
/// a savepoint, there is nothing to delete.
pub async fn gc(location: impl Into<Location>, sweep: Sweep) -> Result<Collected> {
    super::reading(super::MEMORY, location.into(), move |reader| async move {
        for _ in 1..ATTEMPTS {
            match collect(&reader.dfs, sweep).await {
                Err(cause) if cause.kind() == ErrorKind::Fenced => {}
                result => return result,
            }
        }
        collect(&reader.dfs, sweep).await
    })
    .await
}

async fn collect(dfs: &Dfs, sweep: Sweep) -> Result<Collected> {
    let (claim, start) = match Lineage::newest(dfs).await? {
        Some(Lineage { claim, start: Some(start) }) => (claim, start),
        Some(Lineage { start: None, .. }) => return Ok(Collected::default()),
        None => return Source::observe(dfs).await.map(|_| Collected::default()),
    };
    // Where a log's end is damaged, what looks like garbage may be all that is left to restore.
    Source::observe(dfs).await?;
    let garbage = Garbage::find(dfs, &claim, &start, Scope::All).await;
    let garbage = or_fenced(dfs, start.generation, garbage).await?;
    if sweep == Sweep::Delete {
        garbage.delete(&Dfs::connect(dfs.network(), &dfs.location, Access::Write).await?).await?;
    }
    Ok(Collected {
        objects: garbage.objects.iter().map(|listed| listed.object.to_string()).collect(),
        bytes: garbage.objects.iter().map(|listed| listed.size).sum(),
    })
}
