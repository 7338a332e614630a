//! Uploads the tables that the DFS lacks, in a few large packs, and then a manifest.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::PutPayload;

use crate::dfs::{Dfs, retry_while_unavailable};
use crate::format::{BackendSnapshot, Enveloped, GroupSnapshot, LogId, Manifest, Object, PackId};
use crate::lsm::table::RemoteCopy;
use crate::lsm::{Table, TableStore, Version};
use crate::{Error, Result};

/// Few, so that the log's uploads find the network free.
const PARALLEL_PACKS: usize = 3;
/// An awaited snapshot is spread over this many packs, down to this length.
const AWAITED_PARALLEL_PACKS: usize = 16;
const MIN_AWAITED_PACK_LEN: u64 = 1 << 20;
/// How many tables of one pack are read at once. Those of another location take a request each.
const PARALLEL_TABLES: usize = 16;
/// The most packs that one snapshot rewrites for a purge.
const MAX_PURGED_PACKS: usize = 64;

/// Whether a checkpoint waits for a snapshot's upload.
#[derive(Clone, Copy)]
pub(crate) enum Priority {
    Background,
    Awaited,
}

/// One writer's series of snapshots.
pub(crate) struct Uploader {
    dfs: Arc<Dfs>,
    store: Arc<TableStore>,
    next_pack: PackId,
    /// The size of each pack that a snapshot may refer to.
    pub packs: BTreeMap<PackId, u64>,
    /// For inherited packs that other writers use too, how much of each was this writer's.
    shares: BTreeMap<PackId, u64>,
    /// The packs that may hold deleted data, and whose tables are to move.
    to_purge: BTreeSet<PackId>,
    /// Whether it retries through an outage, or reports it.
    is_persistent: bool,
}

impl Uploader {
    pub fn for_job(dfs: Dfs, store: Arc<TableStore>, log: LogId) -> Self {
        Self { is_persistent: true, ..Self::for_savepoint(dfs, store, log) }
    }

    pub fn for_savepoint(dfs: Dfs, store: Arc<TableStore>, log: LogId) -> Self {
        let (next_pack, (packs, shares, to_purge)) =
            (PackId { log, snapshot: 0, part: 0 }, Default::default());
        Self { dfs: Arc::new(dfs), store, next_pack, packs, shares, to_purge, is_persistent: false }
    }

    /// The number of the last snapshot, if there is one.
    pub fn get_last_number(&self) -> Option<u64> {
        self.next_pack.snapshot.checked_sub(1)
    }

    /// Lets snapshots refer to these `packs` of earlier generations. Tables in any others are
    /// copied. If other writers share them, `own_tables` are this writer's part.
    pub fn inherit(&mut self, packs: &BTreeMap<PackId, u64>, own_tables: Option<&[Arc<Table>]>) {
        self.packs.clone_from(packs);
        self.shares = count_live_bytes(own_tables.unwrap_or_default());
    }

    /// Has the next snapshots rewrite each pack that holds anything but `tables`.
    pub fn request_purge(&mut self, tables: &[Arc<Table>]) {
        let live_bytes = count_live_bytes(tables);
        let has_dead_bytes = |(pack, size): &(&PackId, &u64)| live_bytes.get(pack) < Some(size);
        self.to_purge = self.packs.iter().filter(has_dead_bytes).map(|(&pack, _)| pack).collect();
    }

    pub fn is_purging(&self) -> bool {
        !self.to_purge.is_empty()
    }

    /// Gives up the packs that are less than half used by `tables`, and some that are to be purged.
    /// The next upload then moves their tables.
    pub fn release_sparse_packs(&mut self, tables: &[Arc<Table>]) {
        let live_bytes = count_live_bytes(tables);
        // The first checkpoint waits for a run's first snapshot, so that moves little.
        let mut movable_bytes = self.get_last_number().map_or(self.store.budget.pack, |_| u64::MAX);
        self.packs.retain(|pack, size| {
            let Some(&live) = live_bytes.get(pack) else { return false };
            let is_moved =
                live * 2 < *self.shares.get(pack).unwrap_or(size) && live <= movable_bytes;
            movable_bytes -= if is_moved { live } else { 0 };
            !is_moved
        });
        self.to_purge.retain(|pack| self.packs.contains_key(pack));
        for pack in std::iter::from_fn(|| self.to_purge.pop_first()).take(MAX_PURGED_PACKS) {
            self.packs.remove(&pack);
        }
    }

    /// Uploads those of `tables` that are in none of the packs, in this order.
    pub async fn upload_tables(
        &mut self,
        mut tables: Vec<Arc<Table>>,
        priority: Priority,
    ) -> Result<()> {
        tables.retain(|table| get_pack(table).is_none_or(|pack| !self.packs.contains_key(&pack)));
        let (pack_len, parallel_count) = match priority {
            Priority::Background => (self.store.budget.pack, PARALLEL_PACKS),
            Priority::Awaited => {
                let total_len: u64 = tables.iter().map(|it| it.metadata.stored_len()).sum();
                let len = (total_len / AWAITED_PARALLEL_PACKS as u64).max(MIN_AWAITED_PACK_LEN);
                (len.min(self.store.budget.pack), AWAITED_PARALLEL_PACKS)
            }
        };
        let mut packs: Vec<(PackId, Vec<_>)> = Vec::new();
        for table in tables {
            let max_len = pack_len.saturating_sub(table.metadata.stored_len() / 2);
            if packs.last().is_none_or(|(pack, _)| self.packs[pack] >= max_len) {
                packs.push((self.next_pack, Vec::new()));
                self.next_pack.part += 1;
            }
            if let Some((pack, tables)) = packs.last_mut() {
                *self.packs.entry(*pack).or_default() += table.metadata.stored_len();
                tables.push(table);
            }
        }
        let uploads =
            Vec::from_iter(packs.into_iter().map(|(pack, tables)| self.upload_pack(pack, tables)));
        stream::iter(uploads).buffer_unordered(parallel_count).try_collect().await
    }

    /// Ends a snapshot, all of whose tables are uploaded.
    pub async fn upload_manifest(&mut self, manifest: &Manifest) -> Result<()> {
        let PackId { log, snapshot, .. } = self.next_pack;
        self.create(Object::Manifest(log, snapshot), manifest.encode()?.into()).await?;
        self.next_pack = PackId { log, snapshot: snapshot + 1, part: 0 };
        let bytes: u64 = manifest.packs.values().sum();
        tracing::debug!(number = snapshot, bytes, "a snapshot is written");
        let mut stats = self.store.metrics.stats.lock();
        stats.materializations += 1;
        stats.snapshot_bytes = bytes;
        Ok(())
    }

    async fn upload_pack(&self, pack: PackId, tables: Vec<Arc<Table>>) -> Result<()> {
        let _permit = self.store.budget.uploads.reserve(self.packs[&pack]).await;
        let read_all = || self.store.read_whole(&tables, PARALLEL_TABLES);
        let parts = if self.is_persistent {
            retry_while_unavailable(read_all).await
        } else {
            read_all().await
        };
        self.create(Object::Pack(pack), parts?.into_iter().collect()).await?;
        let mut offset = 0;
        for table in tables {
            *table.remote.lock() = Some(RemoteCopy { dfs: self.dfs.clone(), pack, offset });
            offset += table.metadata.stored_len();
        }
        Ok(())
    }

    async fn create(&self, object: Object, payload: PutPayload) -> Result<()> {
        let warn = |cause| tracing::warn!(%cause, "a snapshot cannot be written; trying on");
        let created = match self.is_persistent {
            true => self.dfs.persist(object, &payload, warn).await,
            false => self.dfs.create(object, &payload).await?,
        };
        self.store.metrics.stats.lock().snapshot_bytes_uploaded += payload.content_length() as u64;
        self.dfs.expect_ours(object, created)
    }
}

/// Returns a manifest's entry for a version whose tables are uploaded.
pub(crate) fn describe_version(version: &Version) -> Result<BackendSnapshot> {
    let groups = version.groups.iter().map(|(&group, runs)| {
        let runs =
            runs.iter().map(|run| run.tables.iter().map(|table| table.to_packed()).collect());
        Some((group, GroupSnapshot { runs: runs.collect::<Option<_>>()?, v1_runs: Vec::new() }))
    });
    let groups = groups.collect::<Option<_>>();
    let groups =
        groups.ok_or_else(|| Error::invalid("a snapshot has a table that is not uploaded"))?;
    Ok(BackendSnapshot { sequence: version.sequence, groups })
}

fn get_pack(table: &Table) -> Option<PackId> {
    table.remote.lock().as_ref().map(|remote| remote.pack)
}

fn count_live_bytes(tables: &[Arc<Table>]) -> BTreeMap<PackId, u64> {
    let mut live_bytes = BTreeMap::new();
    for (pack, table) in tables.iter().filter_map(|table| Some((get_pack(table)?, table))) {
        *live_bytes.entry(pack).or_default() += table.metadata.stored_len();
    }
    live_bytes
}
