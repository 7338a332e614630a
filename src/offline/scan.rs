//! Reading all keyed state of a checkpoint, a few key groups at a time.

use std::sync::Arc;

use super::Reader;
use crate::Result;
use crate::format::GroupSnapshot;
use crate::job::Source;
use crate::key_group::{Group, Groups};
use crate::lsm::{Destination, RestoredGroups, Table, TableStore};
use crate::recovery::{Part, ReplayOutput, RestoredCheckpoint};

/// A small snapshot has at most this many batches: 1 GiB.
const SMALL_BATCHES: u64 = 16;

/// When to download a snapshot whole before reading it, in place of a batch at a time.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Hold {
    IfSmall,
    Always,
}

/// The savepoint or newest checkpoint at a location.
pub(super) struct Scan {
    pub checkpoint: RestoredCheckpoint,
    pub store: Arc<TableStore>,
}

/// The tables that stay on this machine. A later checkpoint shares most of them.
pub(super) type HeldTables = parking_lot::Mutex<Vec<Arc<Table>>>;

impl Scan {
    pub async fn open(Reader { dfs, store }: &Reader) -> Result<Self> {
        let source = Source::observe(dfs).await?;
        let checkpoint = source.read_checkpoint(dfs, 0..source.key_groups() as Group).await?;
        Ok(Self { checkpoint, store: store.clone() })
    }

    /// Downloads what a running job could take away: first the log, which goes soonest.
    pub async fn hold(&self, snapshot: Hold, held: &HeldTables) -> Result<()> {
        let (RestoredCheckpoint { parts, dfs, .. }, store) = (&self.checkpoint, &self.store);
        for part in parts {
            self.checkpoint.fetch_log(store, part).await?;
        }
        let size: u64 = parts.iter().map(snapshot_bytes).sum();
        if snapshot == Hold::IfSmall && size > SMALL_BATCHES * self.batch_bytes() {
            return Ok(());
        }
        let packed = parts
            .iter()
            .flat_map(|part| part.snapshot.groups.values())
            .flat_map(GroupSnapshot::tables);
        let tables = Vec::from_iter(packed.map(|packed| store.open_table(dfs, packed)));
        held.lock().clone_from(&tables);
        store.download(tables, Destination::Store).await
    }

    /// About how many stored bytes of a snapshot are worked on at once: 64 MiB.
    pub fn batch_bytes(&self) -> u64 {
        4 * self.store.budget.pack
    }

    /// A part's key groups, in ranges of about [`Self::batch_bytes`].
    pub fn batches(&self, part: &Part) -> Vec<Groups> {
        let (mut batches, mut start, mut bytes) = (Vec::new(), part.groups.start, 0);
        for (&group, snapshot) in part.snapshot.groups.range(part.groups.clone()) {
            if bytes >= self.batch_bytes() {
                batches.push(start..group);
                (start, bytes) = (group, 0);
            }
            bytes += snapshot.stored_bytes();
        }
        batches.extend(Some(start..part.groups.end).filter(|last| !last.is_empty()));
        batches
    }

    /// Brings one of a part's batches here, in place of earlier ones that are not held.
    pub async fn gather(&self, part: &Part, batch: Groups) -> Result<RestoredGroups> {
        let (checkpoint, store, operator) =
            (&self.checkpoint, self.store.clone(), &part.partition.operator);
        self.store.executor.compute(move || store.delete_unreferenced()).await?;
        let snapshot = checkpoint.open_snapshot(&self.store, operator, &batch).await?;
        let tables = snapshot.values().flat_map(|group| group.tables()).cloned().collect();
        let download = self.store.download(tables, Destination::Buffer);
        let replay =
            checkpoint.replay_log(&self.store, operator, batch, snapshot, ReplayOutput::Records);
        futures::try_join!(replay, download).map(|(groups, ())| groups)
    }
}

/// How much of the snapshot's packs is a part's.
pub(super) fn snapshot_bytes(part: &Part) -> u64 {
    part.snapshot.groups.values().map(GroupSnapshot::stored_bytes).sum()
}
