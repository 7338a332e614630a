//! Decides when to take a snapshot, and takes one at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep_until};

use super::{Priority, Uploader, describe_version};
use crate::changelog::{LogSender, Message, Snapshot};
use crate::checkpoint::{Reply, Unopened};
use crate::clock::millis;
use crate::dfs::{Dfs, retry_while_unavailable};
use crate::estimate::{LONGEST_PERIOD, RestoreEstimator, Size, Target};
use crate::executor::WorkerThread;
use crate::format::{
    BackendId, Counts, LogId, Manifest, Partition, RESTORED, SequenceNumber, TableId,
};
use crate::lsm::{
    Command, CompactionKind, Compactor, Destination, Table, TableStore, Tree, Version,
    estimate_min_cache_bytes,
};
use crate::recovery::{Part, ReplayOutput, RestoredCheckpoint};
use crate::{Error, Options, Result};

/// About this often a snapshot leaves out all deleted data, however little of it there is.
const PURGE_INTERVAL: Duration = Duration::from_secs(3600);
/// How long a target has to be out of reach before that is reported, so that a burst is not.
const TARGET_WARNING_DELAY: Duration = Duration::from_secs(5);
/// The longest time between snapshots while a purge is under way.
const PURGE_PERIOD: Duration = Duration::from_secs(10);
/// A requested snapshot of state beyond memory waits for compactions only up to this size.
const MAX_AWAITED_COMPACTION_BYTES: u64 = 256 << 20;

type Versions = BTreeMap<BackendId, Version>;

pub(crate) enum Request {
    /// Snapshot what these backends restored. They are all that this writer has.
    Adopt(Vec<(BackendId, Arc<str>)>),
    Now(Option<Reply<()>>),
    Interval(Duration),
    Forget(BackendId),
}

/// The checkpoint that a generation started from.
pub(crate) struct Inheritance {
    pub checkpoint: Arc<RestoredCheckpoint>,
    /// It is at another location, so all its tables have to be copied.
    pub foreign: bool,
    /// Other writers may take over tables of the same packs.
    pub shared: bool,
    /// Whether this writer answers for the operators that it does not open.
    pub carries: bool,
    /// The operators whose state is kept if no writer opens them.
    pub kept: BTreeSet<Arc<str>>,
}

pub(crate) struct SchedulerSetup {
    pub dfs: Dfs,
    pub log_id: LogId,
    pub store: Arc<TableStore>,
    pub estimator: Arc<RestoreEstimator>,
    pub memtable: WorkerThread<Command>,
    pub compactor: Compactor,
    pub log: LogSender,
    pub inheritance: Option<Inheritance>,
}

pub(crate) struct Scheduler {
    store: Arc<TableStore>,
    estimator: Arc<RestoreEstimator>,
    memtable: WorkerThread<Command>,
    compactor: Compactor,
    log: LogSender,
    uploader: Uploader,
    /// While there is one, the target is not looked at.
    interval: Option<Duration>,
    target: Target,
    out_of_reach_since: Option<Instant>,
    warned: bool,
    /// Until it is adopted, no other snapshot is taken.
    inheritance: Option<Inheritance>,
    /// The state of the operators that are kept, and not open.
    carried: Versions,
    forgotten: Vec<BackendId>,
    /// What the newest snapshot has of each backend.
    uploaded: BTreeMap<BackendId, (SequenceNumber, Vec<TableId>)>,
    /// A purge waits for compactions, and then rewrites packs.
    is_purge_compacting: bool,
}

impl Scheduler {
    pub fn new(setup: SchedulerSetup, options: &Options) -> Self {
        let SchedulerSetup { dfs, log_id, store, estimator, memtable, compactor, log, inheritance } =
            setup;
        Self {
            uploader: Uploader::for_job(dfs, store.clone(), log_id),
            store,
            estimator,
            memtable,
            compactor,
            log,
            interval: options.materialize_interval,
            target: Target::new(options.max_restore),
            out_of_reach_since: None,
            warned: false,
            inheritance,
            carried: Versions::new(),
            forgotten: Vec::new(),
            uploaded: BTreeMap::new(),
            is_purge_compacting: false,
        }
    }

    pub async fn run(mut self, mut requests: UnboundedReceiver<Request>) -> Result<()> {
        let estimator = self.estimator.clone();
        let restored_ms = self.inheritance.as_ref().map(|inherited| inherited.checkpoint.time_ms);
        let mut last = Instant::now();
        let mut next_purge = last + until_first_purge(restored_ms, self.store.executor.now_ms());
        let (mut is_requested, mut replies) = (false, Vec::new());
        loop {
            let due = if is_requested { last } else { last + self.get_period() };
            tokio::select! {
                biased;
                Some(request) = requests.recv() => match request {
                    Request::Adopt(backends) => self.adopt(&backends).await?,
                    Request::Now(reply) => {
                        is_requested = true;
                        replies.extend(reply);
                    }
                    Request::Interval(interval) => self.interval = Some(interval),
                    Request::Forget(backend) => self.forgotten.push(backend),
                },
                () = sleep_until(due), if self.inheritance.is_none() => {
                    (is_requested, last) = (false, Instant::now());
                    let purge = last >= next_purge;
                    next_purge = if purge { last + PURGE_INTERVAL } else { next_purge };
                    self.snapshot(purge, std::mem::take(&mut replies)).await?;
                }
                () = estimator.changed.notified(), if self.interval.is_none() => {}
                else => return Ok(()),
            }
        }
    }

    /// From the start of one snapshot to that of the next.
    fn get_period(&mut self) -> Duration {
        let period = self.get_usual_period();
        let is_purging = self.is_purge_compacting || self.uploader.is_purging();
        if is_purging { period.min(PURGE_PERIOD) } else { period }
    }

    fn get_usual_period(&mut self) -> Duration {
        if let Some(interval) = self.interval {
            return interval;
        }
        let model = self.estimator.get_model();
        match self.target.out_of_reach(&model) {
            Some(minimum) if !self.warned => {
                let since = self.out_of_reach_since.get_or_insert_with(Instant::now);
                self.warned = since.elapsed() >= TARGET_WARNING_DELAY;
                if self.warned {
                    tracing::warn!("max_restore cannot be met, since {minimum}; staying near that");
                }
            }
            _ => self.out_of_reach_since = None,
        }
        self.target.period(&model)
    }

    async fn get_trees(&self, should_flush: bool) -> Result<BTreeMap<BackendId, Arc<Tree>>> {
        let send = |reply| self.memtable.send(Command::GetTrees { should_flush, reply });
        let mut trees = self.store.executor.ask(send).await?;
        trees.retain(|backend, _| !self.forgotten.contains(backend));
        Ok(trees)
    }

    async fn snapshot(&mut self, purge: bool, replies: Vec<Reply<()>>) -> Result<()> {
        let (started, trees) = (Instant::now(), self.get_trees(true).await?);
        self.is_purge_compacting |= purge;
        self.carried.retain(|backend, _| !self.forgotten.contains(backend));
        let mut versions = self.carried.clone();
        for (&backend, tree) in &trees {
            if purge {
                tree.request_purge();
            }
            // Where that takes little time, a run that is about to be compacted is never uploaded.
            let is_small = || {
                let counts: Counts = tree.get_version().count_by_state().into_values().sum();
                counts.raw_bytes <= MAX_AWAITED_COMPACTION_BYTES
            };
            if tree.fits_in_memory() || !replies.is_empty() && is_small() {
                compact_now(tree).await?;
            } else if tree.is_purging() {
                self.compactor.schedule(tree);
            }
            versions.insert(backend, tree.get_version());
        }
        if self.is_purge_compacting && !trees.values().any(|tree| tree.is_purging()) {
            self.is_purge_compacting = false;
            versions.extend(trees.iter().map(|(&backend, tree)| (backend, tree.get_version())));
            self.uploader.request_purge(&list_tables(&versions));
        }
        // Even with no change the writer is told, since it can then truncate a log of bare markers.
        if summarize(&versions) != self.uploaded || self.uploader.is_purging() {
            self.upload(versions, Priority::Background).await?;
            self.target.materialized(started.elapsed());
        }
        self.announce(None, replies);
        Ok(())
    }

    async fn adopt(&mut self, backends: &[(BackendId, Arc<str>)]) -> Result<()> {
        let Some(Inheritance { checkpoint, foreign, shared, carries, kept }) =
            self.inheritance.take()
        else {
            return Ok(());
        };
        // From the top, where no backend's number is.
        let mut numbers = (BackendId::MAX / 2 + 1..=BackendId::MAX).rev();
        let unopened_parts = checkpoint.parts.iter().filter(|part| {
            carries && backends.iter().all(|(_, operator)| *operator != part.partition.operator)
        });
        let mut unopened = Unopened::default();
        for part in unopened_parts {
            let operator = &part.partition.operator;
            if !kept.contains(operator) {
                unopened.required.push(operator.clone());
                continue;
            }
            let backend =
                numbers.next().ok_or_else(|| Error::invalid("too many unopened backends"))?;
            let version =
                retry_while_unavailable(|| restore_unopened(&self.store, &checkpoint, part))
                    .await?;
            self.carried.insert(backend, version);
            let old = part.partition.clone();
            unopened.carried.push(Partition { backend, carried: true, sequence: RESTORED, ..old });
        }
        let mut versions = self.carried.clone();
        for (backend, tree) in self.get_trees(false).await? {
            // All of a source is copied, and the tree is downloading it already.
            self.store
                .executor
                .until(|| !foreign || tree.is_local() || tree.is_forgotten())
                .await?;
            compact_overdue(&tree).await?;
            versions.extend(tree.take_restored().map(|version| (backend, version)));
        }
        if !foreign {
            self.uploader
                .inherit(&checkpoint.packs, shared.then(|| list_tables(&versions)).as_deref());
        }
        self.upload(versions, Priority::Awaited).await?;
        self.store.reserve(BTreeSet::new());
        self.announce(Some(unopened), Vec::new());
        Ok(())
    }

    async fn upload(&mut self, versions: Versions, priority: Priority) -> Result<()> {
        let tables = list_tables(&versions);
        let mut size = Size::default();
        for metadata in tables.iter().map(|table| &table.metadata) {
            size.stored += metadata.stored_len() as f64;
            size.raw += metadata.states.iter().map(|it| it.1).sum::<Counts>().raw_bytes as f64;
        }
        self.uploader.release_sparse_packs(&tables);
        self.uploader.upload_tables(tables, priority).await?;
        let backends =
            versions.iter().map(|(&backend, version)| Ok((backend, describe_version(version)?)));
        let manifest = Manifest {
            backends: backends.collect::<Result<_>>()?,
            packs: self.uploader.packs.clone(),
        };
        self.uploader.upload_manifest(&manifest).await?;
        self.uploaded = summarize(&versions);
        let groups = versions.values().flat_map(|version| version.groups.values());
        let min_cache_bytes = estimate_min_cache_bytes(groups.map(|runs| &runs[..]));
        self.estimator.update(|it| (it.snapshot, it.min_cache_bytes) = (size, min_cache_bytes));
        // Tables that were compacted during the upload can go now.
        drop(versions);
        let store = self.store.clone();
        let delete = async move {
            store.executor.clone().compute(move || store.delete_unreferenced()).await
        };
        self.store.executor.spawn(&self.store.executor.background, delete);
        Ok(())
    }

    fn announce(&self, unopened: Option<Unopened>, replies: Vec<Reply<()>>) {
        let sequences =
            self.uploaded.iter().map(|(&backend, (sequence, _))| (backend, *sequence)).collect();
        let number = self.uploader.get_last_number();
        let _ = self.log.send(Message::Snapshot(Snapshot { number, sequences, unopened, replies }));
    }
}

/// Returns all tables, those of base runs first, so that tables which die together share packs.
fn list_tables(versions: &Versions) -> Vec<Arc<Table>> {
    let groups = || versions.values().flat_map(|version| version.groups.values());
    let runs =
        groups().flat_map(|runs| runs.first()).chain(groups().flat_map(|runs| runs.iter().skip(1)));
    runs.flat_map(|run| run.tables.clone()).collect()
}

/// A backend that a manifest lacks is empty, so those that still are do not count.
fn summarize(versions: &Versions) -> BTreeMap<BackendId, (SequenceNumber, Vec<TableId>)> {
    let used = versions.iter().filter(|(_, it)| it.sequence > RESTORED || !it.groups.is_empty());
    let get_ids = |version: &Version| version.tables().map(|table| table.metadata.id).collect();
    used.map(|(&backend, version)| (backend, (version.sequence, get_ids(version)))).collect()
}

async fn compact_now(tree: &Arc<Tree>) -> Result<()> {
    let own_tree = tree.clone();
    let compact = move || {
        [CompactionKind::Major, CompactionKind::Minor]
            .into_iter()
            .try_for_each(|kind| own_tree.compact(kind))
    };
    tree.store.executor.compute(compact).await?;
    tree.wait_for_compactions().await
}

async fn compact_overdue(tree: &Arc<Tree>) -> Result<()> {
    let compactions = tree.claim_overdue();
    let tables = Vec::from_iter(compactions.iter().flat_map(|it| it.tables().cloned()));
    retry_while_unavailable(|| tree.store.download(tables.clone(), Destination::Buffer)).await?;
    let own_tree = tree.clone();
    let compact = move || compactions.into_iter().try_for_each(|it| own_tree.run_compaction(it));
    tree.store.executor.compute(compact).await?;
    if tree.has_overdue() { tree.wait_for_compactions().await } else { Ok(()) }
}

/// The snapshot's tables stay on the DFS, and the log becomes new ones.
async fn restore_unopened(
    store: &Arc<TableStore>,
    checkpoint: &RestoredCheckpoint,
    part: &Part,
) -> Result<Version> {
    let (operator, groups) = (&part.partition.operator, part.groups.clone());
    let snapshot = checkpoint.open_snapshot(store, operator, &groups).await?;
    let replay = checkpoint.replay_log(store, operator, groups, snapshot, ReplayOutput::Tables);
    let (restored, own_store) = (replay.await?, store.clone());
    let build = move || {
        let version = Version::from_restored(&own_store, restored)?;
        version.tables().try_for_each(|table| own_store.store_buffered(table))?;
        Ok(version)
    };
    store.executor.compute(build).await
}

/// A restored job purges when the hour of its checkpoint is over. Counting from its own start, one
/// that restarts often never would.
fn until_first_purge(restored_ms: Option<u64>, now_ms: u64) -> Duration {
    let Some(restored_ms) = restored_ms else { return PURGE_INTERVAL };
    // A run that stopped early in an hour may not have had a snapshot in it.
    let restored_ms = restored_ms.saturating_sub(millis(LONGEST_PERIOD));
    let hour_began = restored_ms - restored_ms % millis(PURGE_INTERVAL);
    PURGE_INTERVAL.saturating_sub(Duration::from_millis(now_ms.saturating_sub(hour_began)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn restarts_do_not_put_a_purge_off() {
        let wait = |restored: Option<u64>, now: u64| {
            until_first_purge(restored.map(|minute| minute * 60_000), now * 60_000).as_secs() / 60
        };
        assert_eq!(wait(None, 650), 60);
        assert_eq!(wait(Some(645), 650), 10);
        assert_eq!(wait(Some(655), 665), 0);
        assert_eq!(wait(Some(662), 663), 0);
        assert_eq!(wait(Some(900), 650), 60);
    }
}
