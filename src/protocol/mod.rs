//! The rules by which processes share one location. `design/protocol.md` says why each is there.

mod collect;
mod listing;
mod log_end;
mod start;

pub(crate) use collect::{Garbage, Scope};
pub(crate) use listing::{CheckpointListing, Lineage, read_marker, read_markers};
pub(crate) use log_end::seal_own;
pub(crate) use start::{Takeover, end_job};

use futures::future::try_join;

use crate::dfs::Dfs;
use crate::format::{Claim, Generation, Object};
use crate::{Error, ErrorKind, Result};

/// Fails as [`ErrorKind::Fenced`] unless `generation` is the newest at this location: its own claim
/// is there, and the next number is free. Numbers are dense, so two reads decide it.
pub(crate) async fn check_newest(dfs: &Dfs, generation: Generation) -> Result<()> {
    let successor = dfs.get(Object::Claim(generation.number + 1));
    match try_join(is_claimed(dfs, generation), successor).await? {
        (true, None) => Ok(()),
        (true, Some(_)) => Err(fenced(dfs)),
        (false, _) => Err(location_replaced(dfs, generation)),
    }
}

/// Whether `generation` is a run of the job that is at this location now.
pub(crate) async fn is_claimed(dfs: &Dfs, generation: Generation) -> Result<bool> {
    let claim = dfs.find::<Claim>(Object::Claim(generation.number)).await?;
    Ok(claim.is_some_and(|claim| claim.generation == generation))
}

fn location_replaced(dfs: &Dfs, generation: Generation) -> Error {
    let why = format_args!(
        "the job's location was deleted or replaced while it ran: {} is missing or belongs to \
         another job",
        Object::Claim(generation.number)
    );
    Error::new(ErrorKind::Fenced, why).context(&dfs.location)
}

pub(crate) fn fenced(dfs: &Dfs) -> Error {
    Error::new(ErrorKind::Fenced, "a newer run has taken this job over").context(&dfs.location)
}

/// A successor collects what its predecessor reads, so to a slow one that looks like damage.
pub(crate) async fn or_fenced<T>(
    dfs: &Dfs,
    generation: Generation,
    result: Result<T>,
) -> Result<T> {
    if result.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::Damaged) {
        check_newest(dfs, generation).await?;
    }
    result
}

/// Reads beside a live job, whose collector may delete an object just before it is read. A new
/// attempt then needs other objects, so only the same failure twice in a row is damage.
pub(crate) async fn beside_live_job<T, F: Future<Output = Result<T>>>(
    mut attempt: impl FnMut() -> F,
) -> Result<T> {
    let mut previous = String::new();
    for _ in 0..100 {
        match attempt().await {
            Err(cause) if cause.kind() == ErrorKind::Damaged && cause.to_string() != previous => {
                previous = cause.to_string();
            }
            result => return result,
        }
    }
    Err(Error::new(ErrorKind::Unavailable, previous)
        .context("the job moves on too fast to be read"))
}
