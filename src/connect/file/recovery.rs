//! Finds out what has become of the files that a restored checkpoint lists. It only reads.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};

use super::ownership::OutputRecords;
use super::{CONCURRENT_REQUESTS, StagedFile, names};
use crate::connect::Start;
use crate::dfs::StoreClient;
use crate::{Access, Error, ErrorKind, Location, Result};

/// How often, and at what interval, to look for a job that is still running to commit a file.
const ELSEWHERE_ATTEMPTS: u32 = 10;
const ELSEWHERE_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FileStatus {
    /// It is staged, and not whole under its final name.
    Staged,
    /// It is under its final name, or was until a consumer took it.
    Committed,
    /// It is not in this output, under either name.
    Absent,
}

/// Returns the status of each of `files`, or refuses one that is lost.
pub(super) async fn locate_files(
    client: &StoreClient,
    start: &Start,
    files: &[StagedFile],
) -> Result<Vec<FileStatus>> {
    let lookups: Vec<_> = files.iter().map(|file| get_status(client, file)).collect();
    let mut statuses: Vec<_> =
        stream::iter(lookups).buffered(CONCURRENT_REQUESTS).try_collect().await?;
    if !statuses.contains(&FileStatus::Absent) && !start.is_roll_back() {
        return Ok(statuses);
    }
    // Read second, since a commit writes its record before it removes the staged file.
    let records = OutputRecords::read_without_files(client).await?;
    // Only a roll-back can restore a checkpoint whose files a later run has given up.
    let discarded = match start.is_roll_back() {
        true => records.read_discarded(client).await?,
        false => Default::default(),
    };
    for (file, status) in files.iter().zip(&mut statuses) {
        if *status != FileStatus::Committed {
            check_not_discarded(client, &discarded, file)?;
        }
        if *status != FileStatus::Absent {
            continue;
        }
        let is_of_other_output = file.output != client.location.absolute_name();
        match records.is_commit_begun(file.lineage, file.subtask, file.checkpoint) {
            Some(true) => *status = FileStatus::Committed,
            is_begun if start.is_roll_back() && (is_begun.is_none() || is_of_other_output) => {
                check_other_output(client, start, file).await?;
            }
            _ => return Err(lost_file_error(client, file)),
        }
    }
    Ok(statuses)
}

pub(super) fn lost_file_error(client: &StoreClient, file: &StagedFile) -> Error {
    let why = "it is neither committed nor staged: give the job the output that it had";
    Error::damaged(why).context(client.resolve(&file.part))
}

fn check_not_discarded(
    client: &StoreClient,
    discarded: &BTreeSet<String>,
    file: &StagedFile,
) -> Result<()> {
    if names::parse_staged(&file.staged).is_some_and(|name| discarded.contains(name)) {
        let why = "a later run discarded it uncommitted: start from an earlier savepoint";
        return Err(Error::damaged(why).context(client.resolve(&file.part)));
    }
    Ok(())
}

async fn get_status(client: &StoreClient, file: &StagedFile) -> Result<FileStatus> {
    // In this order, a file that is renamed in between is not missed.
    Ok(match (client.get_size(&file.staged).await?, client.get_size(&file.part).await?) {
        (None, None) => FileStatus::Absent,
        // A copy that is not atomic may have left a part of the file.
        (Some(staged_size), part_size) if part_size != Some(staged_size) => FileStatus::Staged,
        _ => FileStatus::Committed,
    })
}

/// The job that this one started from had another output. A file that it did not commit is in
/// neither output, and this job's sources go on after it.
async fn check_other_output(client: &StoreClient, start: &Start, file: &StagedFile) -> Result<()> {
    let output = Location::from(&*file.output);
    // The outer error is a failure to read that output, and the inner one is the refusal.
    let checked = async {
        let other = StoreClient::connect(&client.network, &output, Access::Read).await?;
        let other = super::with_outage_of(other, start.run.tolerated_outage);
        for _ in 0..ELSEWHERE_ATTEMPTS {
            if get_status(&other, file).await? != FileStatus::Staged {
                let records = OutputRecords::read_without_files(&other).await?;
                let discarded = records.read_discarded(&other).await?;
                return Ok(check_not_discarded(&other, &discarded, file));
            }
            tokio::time::sleep(ELSEWHERE_INTERVAL).await;
        }
        Ok::<_, Error>(Err(Error::invalid(format_args!(
            "{} was staged for the restored checkpoint and never committed: give this job that \
             output, or rename the file to {}",
            output.join(&file.staged),
            output.join(&file.part)
        ))))
    };
    match checked.await {
        Ok(outcome) => outcome,
        Err(cause) if cause.kind() == ErrorKind::Unavailable => Err(cause),
        // A savepoint outlives its job's output, and may have moved to another account.
        Err(cause) => {
            tracing::warn!(%cause, "the output of the source job cannot be checked for staged files");
            Ok(())
        }
    }
}
