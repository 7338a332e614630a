//! A location that state is read from: a savepoint, or a job's checkpoint.

use futures::future::try_join;

use crate::dfs::Dfs;
use crate::format::{CheckpointAt, Claim, Generation, Object, ObjectPrefix, SEAL_LEN, Savepoint};
use crate::key_group::Groups;
use crate::protocol::{CheckpointListing, Lineage, beside_live_job, end_job};
use crate::recovery::RestoredCheckpoint;
use crate::{Error, Result};

pub(crate) enum Source {
    Savepoint(Box<Savepoint>),
    Job(CheckpointListing),
}

impl Source {
    /// Only reads, so a job that runs there goes on.
    pub async fn observe(dfs: &Dfs) -> Result<Self> {
        // A job may start, and take its first snapshot, between two of the reads.
        beside_live_job(|| Self::observe_once(dfs)).await
    }

    async fn observe_once(dfs: &Dfs) -> Result<Self> {
        // A listing shows a missing bucket, where a read would only find nothing.
        match try_join(dfs.find(Object::Savepoint), CheckpointListing::observe(dfs)).await? {
            (Some(savepoint), _) => Ok(Self::Savepoint(Box::new(savepoint))),
            (None, Some(listing)) => Ok(Self::Job(listing)),
            (None, None) if dfs.list(ObjectPrefix::AllSnapshots).await?.is_empty() => {
                Err(Error::invalid("it holds no job and no savepoint").context(&dfs.location))
            }
            (None, None) => Err(dfs.missing(Object::Savepoint)),
        }
    }

    /// Ends a job that is there, so that its newest checkpoint stays its newest.
    pub(super) async fn claim(dfs: &Dfs) -> Result<Self> {
        if let Some(newest) = Lineage::newest(dfs).await?
            && let Some(listing) = end_job(dfs, newest).await?
        {
            return Ok(Self::Job(listing));
        }
        Self::observe(dfs).await
    }

    /// The newest checkpoint of a job, and `None` for a savepoint.
    pub fn checkpoint(&self, dfs: &Dfs) -> Result<Option<&CheckpointAt>> {
        match self {
            Self::Savepoint(_) => Ok(None),
            Self::Job(listing) => newest(listing, dfs).map(Some),
        }
    }

    pub fn key_groups(&self) -> u32 {
        match self {
            Self::Savepoint(savepoint) => savepoint.key_groups,
            Self::Job(listing) => listing.start.key_groups,
        }
    }

    /// Reads the savepoint or the newest checkpoint.
    pub async fn read_checkpoint(&self, dfs: &Dfs, share: Groups) -> Result<RestoredCheckpoint> {
        match self {
            Self::Savepoint(savepoint) => {
                RestoredCheckpoint::of_savepoint(dfs, (**savepoint).clone())
            }
            Self::Job(listing) => {
                let at = newest(listing, dfs)?;
                RestoredCheckpoint::of_checkpoint(dfs, at, self.key_groups(), share).await
            }
        }
    }
}

fn newest<'a>(listing: &'a CheckpointListing, dfs: &Dfs) -> Result<&'a CheckpointAt> {
    let none = || Error::invalid("the job there has no checkpoint yet").context(&dfs.location);
    listing.retained.last().ok_or_else(none)
}

/// Tells what is at a location from all that was or will be there.
pub(super) async fn identity(dfs: &Dfs) -> Result<Option<Generation>> {
    let savepoint = dfs.find::<Savepoint>(Object::Savepoint);
    let (savepoint, first) = try_join(savepoint, dfs.find::<Claim>(Object::Claim(1))).await?;
    Ok(savepoint.map(|savepoint| savepoint.identity).or(first.map(|claim| claim.generation)))
}

/// Deletes a claimed source, if it is still the one that was claimed. Of a job the claims and
/// seals stay, since they are what keeps it from running again.
pub(super) async fn delete_claimed(dfs: &Dfs, claimed: Generation) -> Result<()> {
    let still_runs = Lineage::newest(dfs).await?.is_some_and(|newest| !newest.claim.last);
    if still_runs || identity(dfs).await? != Some(claimed) {
        return Ok(());
    }
    let (mut listed, snapshots) =
        try_join(dfs.list(ObjectPrefix::Logs), dfs.list(ObjectPrefix::AllSnapshots)).await?;
    listed.retain(|listed| listed.size != SEAL_LEN);
    dfs.delete(&listed.iter().chain(&snapshots).map(|listed| listed.object).collect::<Vec<_>>())
        .await?;
    // Last, so that a run that dies before this still knows the source and finishes the work.
    dfs.delete(&[Object::Savepoint]).await?;
    dfs.remove_stale_files(|_| true).await
}
