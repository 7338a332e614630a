//! Writing a checkpoint out as a savepoint: one run of live entries for each key group.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::try_join;
use serde::{Deserialize, Serialize};

use super::Reader;
use super::scan::{HeldTables, Hold, Scan};
use crate::clock::system_time_ms;
use crate::dfs::{Created, Dfs};
use crate::executor::random_id;
use crate::format::{
    BackendId, Enveloped, Generation, KeyedState, LogId, Manifest, Object, ObjectPrefix, Partition,
    RESTORED, Savepoint,
};
use crate::job::Source;
use crate::lsm::{Destination, Level, RestoredGroups, RunBuilder, TableStore, Version};
use crate::materialize::{Priority, Uploader, describe_version};
use crate::protocol::beside_live_job;
use crate::store::Change;
use crate::{Access, CheckpointName, Error, ErrorKind, Location, Result};

/// A savepoint that was written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Saved {
    /// The checkpoint that it holds.
    pub checkpoint: CheckpointName,
    /// How many entries of keyed state it holds. Each list element, map entry and timer is one.
    pub entries: u64,
    /// The size of its objects.
    pub bytes: u64,
}

/// Writes the newest checkpoint at `location` to `target` as a savepoint, or copies a savepoint.
///
/// The savepoint holds only live data, refers to nothing outside `target`, and belongs to you: no
/// job deletes it unless it is [claimed](crate::JobBuilder::claim). A target that already holds a
/// job or a savepoint is refused.
///
/// If a running job deletes the checkpoint during the copy, this goes on with a newer one. The
/// temporary directory needs room for the log and 1 GiB of the snapshot, and in that case for all
/// of the snapshot.
pub async fn savepoint(
    location: impl Into<Location>,
    target: impl Into<Location>,
) -> Result<Saved> {
    let target = target.into();
    super::reading(super::MEMORY, location.into(), |reader| copy(reader, target)).await
}

pub(super) async fn copy(reader: Reader, target: Location) -> Result<Saved> {
    // First, so that a wrong source leaves no empty directory at the target.
    Source::observe(&reader.dfs).await?.checkpoint(&reader.dfs)?;
    let target = Target::open(&reader, &target).await?;
    let (retrying, held) = (AtomicBool::new(false), HeldTables::default());
    beside_live_job(|| async {
        let scan = Scan::open(&reader).await?;
        let is_retry = retrying.swap(true, Ordering::Relaxed);
        scan.hold(if is_retry { Hold::Always } else { Hold::IfSmall }, &held).await?;
        target.write(&scan).await
    })
    .await
}

struct Target(Dfs);

impl Target {
    async fn open(reader: &Reader, location: &Location) -> Result<Self> {
        let target = Self(Dfs::connect(reader.dfs.network(), location, Access::Write).await?);
        let savepoint = target.0.get_range(Object::Savepoint, 0..1);
        match try_join(target.0.list(ObjectPrefix::Claims), savepoint).await? {
            (_, Some(_)) => Err(target.taken("a savepoint")),
            (claims, _) if !claims.is_empty() => Err(target.taken("a job")),
            _ => Ok(target),
        }
    }

    fn taken(&self, by: &str) -> Error {
        Error::invalid(format_args!("it already holds {by}: choose a new target"))
            .context(&self.0.location)
    }

    async fn write(&self, scan: &Scan) -> Result<Saved> {
        let (dfs, log) = (&self.0, Generation { number: 0, id: random_id() }.log(0));
        let cause = match self.write_packs(scan, log).await {
            Ok((savepoint, mut saved)) => {
                let bytes = savepoint.encode()?;
                saved.bytes += bytes.len() as u64;
                match dfs.create(Object::Savepoint, &bytes.into()).await {
                    Ok(Created::Ours) => {
                        // What killed attempts left can never be named now.
                        self.remove(move |other| other.generation.number == 0 && other != log)
                            .await;
                        return Ok(saved);
                    }
                    Ok(Created::Taken(_)) => self.taken("a savepoint"),
                    // The request may yet arrive, and then the savepoint has to be whole.
                    Err(cause) if cause.kind() == ErrorKind::Unavailable => return Err(cause),
                    Err(cause) => cause,
                }
            }
            Err(cause) => cause,
        };
        self.remove(move |other| other == log).await;
        Err(cause)
    }

    async fn write_packs(&self, scan: &Scan, log: LogId) -> Result<(Savepoint, Saved)> {
        let (dfs, restored) = (&self.0, &scan.checkpoint);
        if dfs.location.folder().is_some() {
            // As for a writer: the directory is durable before uploads race to make it.
            Dfs::connect(dfs.network(), &dfs.name(ObjectPrefix::Snapshots(log)), Access::Write)
                .await?;
        }
        let mut uploader = Uploader::for_savepoint(dfs.clone(), scan.store.clone(), log);
        let (mut partitions, mut manifest, mut entries) = (Vec::new(), Manifest::default(), 0);
        let (mut waiting, mut waiting_bytes) = (Vec::new(), 0);
        for part in &restored.parts {
            let backend = BackendId::try_from(partitions.len()).map_err(|_| {
                Error::invalid(format_args!("a savepoint holds {} backends", partitions.len()))
            })?;
            let partition = part.partition.clone();
            partitions.push(Partition { backend, carried: false, sequence: RESTORED, ..partition });
            for batch in scan.batches(part) {
                let (groups, store) = (scan.gather(part, batch).await?, scan.store.clone());
                let states = part.partition.keyed.clone();
                let version =
                    dfs.executor.compute(move || build_live_runs(&store, &states, groups)).await?;
                entries += version.count_by_state().values().map(|counts| counts.puts).sum::<u64>();
                waiting_bytes += version.tables().map(|it| it.metadata.stored_len()).sum::<u64>();
                waiting.push((backend, version));
                if waiting_bytes >= scan.batch_bytes() {
                    upload_versions(&mut uploader, std::mem::take(&mut waiting), &mut manifest)
                        .await?;
                    waiting_bytes = 0;
                }
            }
        }
        upload_versions(&mut uploader, waiting, &mut manifest).await?;
        manifest.packs = uploader.packs;
        let checkpoint = restored.name;
        let saved = Saved { checkpoint, entries, bytes: manifest.packs.values().sum() };
        let (identity, time_ms, key_groups) =
            (log.generation, restored.time_ms, restored.key_groups);
        Ok((Savepoint { identity, checkpoint, time_ms, key_groups, partitions, manifest }, saved))
    }

    /// Packs that stay only take space, so a failure here hides no outcome.
    async fn remove(&self, is_obsolete: impl Fn(LogId) -> bool + Copy + Send + Sync + 'static) {
        let remove = async {
            let listed = self.0.list(ObjectPrefix::AllSnapshots).await?;
            let mut objects: Vec<_> = listed.iter().map(|listed| listed.object).collect();
            objects.retain(|object| object.log().is_some_and(is_obsolete));
            self.0.delete(&objects).await?;
            self.0.remove_stale_files(is_obsolete).await
        };
        if let Err(cause) = remove.await {
            tracing::warn!(%cause, "an unfinished savepoint could not be deleted");
        }
    }
}

/// Uploads the tables of `versions`, and adds their groups to `manifest`.
async fn upload_versions(
    uploader: &mut Uploader,
    versions: Vec<(BackendId, Version)>,
    manifest: &mut Manifest,
) -> Result<()> {
    uploader
        .upload_tables(
            versions.iter().flat_map(|(_, it)| it.tables().cloned()).collect(),
            Priority::Background,
        )
        .await?;
    for (backend, version) in versions {
        let snapshot = manifest.backends.entry(backend).or_default();
        snapshot.sequence = version.sequence;
        snapshot.groups.extend(describe_version(&version)?.groups);
    }
    Ok(())
}

/// Builds one run for each key group, without the entries that had expired at the checkpoint.
fn build_live_runs(
    store: &Arc<TableStore>,
    states: &[KeyedState],
    groups: RestoredGroups,
) -> Result<Version> {
    let (mut version, now_ms) =
        (Version { sequence: RESTORED, ..Version::default() }, system_time_ms());
    for (group, restored) in groups {
        let expiring =
            states.iter().filter(|s| s.descriptor.timestamps && s.groups.contains(&group));
        let expiring: Vec<_> = expiring.map(|state| (state.descriptor.id(), state)).collect();
        let mut builder = RunBuilder::new(store, Level::Base, Destination::Buffer);
        let _ = restored.try_for_each_entry(store, |key, value| {
            if expiring.iter().any(|(id, s)| key.starts_with(id) && s.has_expired(value, now_ms)) {
                return Ok(ControlFlow::Continue(()));
            }
            builder.push(Change::Put(key, value)).map(ControlFlow::Continue)
        })?;
        version.set_runs(group, builder.finish()?);
    }
    Ok(version)
}
