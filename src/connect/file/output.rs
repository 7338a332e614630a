//! One subtask's writes to its output. None is made before the run owns the output.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use object_store::{PutMode, PutPayload};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};

use super::names::{self, COMMITS, Record, STAGED};
use super::ownership::{OutputRecords, Ownership};
use super::recovery::{FileStatus, locate_files, lost_file_error};
use super::{CONCURRENT_REQUESTS, FILES_IN_MEMORY, StagedFile};
use crate::connect::{Committed, Start};
use crate::dfs::StoreClient;
use crate::dfs::location::AtomicMove;
use crate::{Access, Error, Location, Result};

/// The bounds of the interval at which a subtask looks for subtask 0 to take the output over.
const MIN_OWNER_POLL: Duration = Duration::from_millis(5);
const MAX_OWNER_POLL: Duration = Duration::from_millis(500);

pub(super) struct Output {
    location: Location,
    pub start: Start,
    client: OnceCell<StoreClient>,
    ownership: tokio::sync::SetOnce<Ownership>,
    next_file_number: AtomicU64,
    /// The paths that the next commit deletes: the last commit's records, and failed uploads.
    obsolete: Mutex<Vec<String>>,
    is_discard_deferred: AtomicBool,
}

impl Output {
    pub fn new(location: Location, start: Start) -> Self {
        let (client, ownership, next_file_number, obsolete, is_discard_deferred) =
            Default::default();
        Self { location, start, client, ownership, next_file_number, obsolete, is_discard_deferred }
    }

    /// Makes this run the owner, and returns how far the output is committed. Only subtask 0 calls
    /// it.
    pub async fn take_over(&self) -> Result<Vec<Committed>> {
        let (client, start) = (self.get_client().await?, &self.start);
        let ownership = loop {
            let records = OutputRecords::read(client).await?;
            records.check_owner(start).await.map_err(|cause| cause.context(&self.location))?;
            if let Some(ownership) = records.get_ownership(start)? {
                break ownership;
            }
            client.create_directory(COMMITS).await?;
            client.create_directory(STAGED).await?;
            if let Some(ownership) = records.try_take_over(client, start).await? {
                break ownership;
            }
        };
        let _ = self.ownership.set(ownership);
        // Read again: the previous owner completes the commits that it recorded before the takeover.
        Ok(OutputRecords::read_without_files(client).await?.get_committed())
    }

    /// Uploads a file, and returns its staged name.
    pub async fn stage(&self, file: PutPayload) -> Result<String> {
        let client = self.get_client().await?;
        self.wait_for_ownership().await?;
        // Each attempt has its own name, so that one that lands late cannot stage a committed file
        // again.
        let upload = client.retry(|| async {
            let name = names::staged(&self.start, self.next_file_number.fetch_add(1, Relaxed));
            let path = names::staged_path(&name);
            let uploaded = client.put_once(&path, &file, PutMode::Overwrite).await;
            uploaded.map(|_| name).inspect_err(|_| self.obsolete.lock().push(path))
        });
        upload.await
    }

    /// Moves staged files to their final names. They are all of this run, or all restored.
    pub async fn commit(&self, files: Vec<StagedFile>) -> Result<()> {
        let Some(first) = files.first() else { return Ok(()) };
        let (client, ownership) = (self.get_client().await?, self.wait_for_ownership().await?);
        let is_own = first.staged.starts_with(&names::staged_path(&names::staged_by(&self.start)));
        let statuses = match is_own {
            true => vec![FileStatus::Staged; files.len()],
            false => locate_files(client, &self.start, &files).await?,
        };
        let with_status =
            |status| files.iter().zip(&statuses).filter(move |(_, it)| **it == status);
        let staged: Vec<_> = with_status(FileStatus::Staged).map(|(file, _)| file).collect();

        // The record comes before the check, so that a new owner either sees it or stops this commit.
        let records = get_commit_records(&staged);
        let (paths, empty) = (to_paths(&records), PutPayload::new());
        let creates: Vec<_> = paths.iter().map(|path| client.create(path, &empty)).collect();
        let permission = async {
            let creates = stream::iter(creates).buffered(CONCURRENT_REQUESTS);
            creates.try_for_each(async |_| Ok(())).await?;
            ownership.check(client, &self.start).await
        };
        let (permission, atomic_move) = (permission.shared(), self.location.atomic_move());
        if !is_own {
            // The previous owner may still be committing these files, so they are read late.
            permission.clone().await?;
        }
        let moves: Vec<_> = staged
            .iter()
            .map(|file| self.publish(client, file, atomic_move, permission.clone()))
            .collect();
        let concurrency =
            if atomic_move == AtomicMove::Upload { FILES_IN_MEMORY } else { CONCURRENT_REQUESTS };
        let moves = stream::iter(moves).buffered(concurrency).try_collect::<Vec<_>>();
        let ((), were_found) = futures::try_join!(permission, moves)?;
        if let Some(index) = were_found.iter().position(|was_found| is_own && !was_found) {
            // Only a new owner may touch this run's files. Without the record, the next run also
            // sees that the file is lost.
            ownership.check(client, &self.start).await?;
            client.delete(&paths).await?;
            return Err(lost_file_error(client, staged[index]));
        }
        if !is_own {
            client.make_durable(&first.part).await?;
        }

        let mut obsolete = Vec::new();
        if is_own {
            obsolete = std::mem::replace(&mut *self.obsolete.lock(), paths);
        }
        if atomic_move != AtomicMove::Rename || !is_own {
            obsolete.extend(files.iter().map(|file| file.staged.clone()));
        }
        client.delete(&obsolete).await?;
        if is_own && self.is_discard_deferred.swap(false, Relaxed) {
            self.delete_leftovers().await?;
        }
        Ok(())
    }

    /// Gives a staged file its final name, once `permission` has succeeded. Returns `false` if
    /// something else has removed it.
    async fn publish(
        &self,
        client: &StoreClient,
        file: &StagedFile,
        how: AtomicMove,
        permission: impl Future<Output = Result<()>>,
    ) -> Result<bool> {
        let StagedFile { staged, part, .. } = file;
        let download = async {
            if how == AtomicMove::Upload { client.get(staged, None).await } else { Ok(None) }
        };
        let (downloaded, ()) = futures::try_join!(download, permission)?;
        match how {
            AtomicMove::Rename => {
                // An attempt that failed may have renamed it all the same.
                let is_retry = AtomicBool::new(false);
                let rename = client.retry(|| async {
                    let was_attempted = is_retry.swap(true, Relaxed);
                    let was_found = client.rename_once(staged, part).await?;
                    if !was_found {
                        client.make_durable(part).await?;
                    }
                    Ok(was_found || was_attempted)
                });
                rename.await
            }
            AtomicMove::Copy => client.retry(|| client.copy_once(staged, part)).await,
            AtomicMove::Upload => match downloaded {
                Some(bytes) => client.put(part, &bytes.into()).await.map(|()| true),
                None => Ok(false),
            },
        }
    }

    /// The job that this one was started from is not fenced, and may complete another checkpoint.
    /// Until this job has its own, a restart restores that one, and needs its staged files.
    pub async fn discard(&self) -> Result<()> {
        self.is_discard_deferred.store(self.start.run.is_foreign, Relaxed);
        if self.start.run.is_foreign { Ok(()) } else { self.delete_leftovers().await }
    }

    /// Deletes the files that earlier owners have staged, and their superseded commit records.
    async fn delete_leftovers(&self) -> Result<()> {
        let (client, ownership) = (self.get_client().await?, self.wait_for_ownership().await?);
        let staged =
            client.list(STAGED, None, 1, |path, _| Some(names::parse_staged(path)?.to_owned()));
        let (staged, records) =
            futures::try_join!(staged, OutputRecords::read_without_files(client))?;
        let own_prefix = names::staged_by(&self.start);
        let old: BTreeSet<_> =
            staged.into_iter().filter(|name| !name.starts_with(&own_prefix)).collect();
        let mut obsolete = to_paths(&records.get_superseded());
        obsolete.extend(old.iter().map(|name| names::staged_path(name)));
        if obsolete.is_empty() {
            return Ok(());
        }
        // This check comes after the listing, so that no listed file is a later owner's.
        ownership.check(client, &self.start).await?;
        if !old.is_empty() {
            ownership.record_discarded(client, old).await?;
            // A new owner either sees the record or stops the deletion.
            ownership.check(client, &self.start).await?;
        }
        client.delete(&obsolete).await
    }

    /// Only subtask 0 takes the output over. So a subtask that was given another output, or a
    /// directory that its machine does not share, writes nothing there.
    async fn wait_for_ownership(&self) -> Result<&Ownership> {
        let (started, mut interval) = (Instant::now(), MIN_OWNER_POLL);
        while self.start.subtask.index != 0 && !self.ownership.initialized() {
            let records = OutputRecords::read_without_files(self.get_client().await?).await?;
            records.check_owner(&self.start).await.map_err(|e| e.context(&self.location))?;
            if let Some(ownership) = records.get_ownership(&self.start)? {
                let _ = self.ownership.set(ownership);
            } else if Some(started.elapsed()) > self.start.run.tolerated_outage {
                let why = "subtask 0 has not taken it over: give all subtasks the same output, on \
                           storage that they share";
                return Err(Error::invalid(why).context(&self.location));
            } else {
                sleep(interval).await;
                interval = MAX_OWNER_POLL.min(interval * 2);
            }
        }
        Ok(self.ownership.wait().await)
    }

    async fn get_client(&self) -> Result<&StoreClient> {
        self.client.get_or_try_init(|| connect(&self.location, &self.start)).await
    }
}

pub(super) async fn connect(location: &Location, start: &Start) -> Result<StoreClient> {
    let client = StoreClient::connect(start.run.dfs.network(), location, Access::Write).await?;
    Ok(super::with_outage_of(client, start.run.tolerated_outage))
}

/// Returns the record of the newest of `files` for each lineage and subtask.
fn get_commit_records(files: &[&StagedFile]) -> Vec<Record> {
    let mut newest = BTreeMap::new();
    for file in files {
        let checkpoint = newest.entry((file.lineage, file.subtask)).or_default();
        *checkpoint = file.checkpoint.max(*checkpoint);
    }
    let to_record =
        |((lineage, subtask), checkpoint)| Record::Commit { lineage, subtask, checkpoint };
    newest.into_iter().map(to_record).collect()
}

fn to_paths(records: &[Record]) -> Vec<String> {
    records.iter().map(Record::to_string).collect()
}
