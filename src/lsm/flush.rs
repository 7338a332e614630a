//! Turns frozen memtables, and the log that a restore has replayed, into sorted runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::channel::oneshot;

use super::compaction::MAX_RUN_COUNT;
use super::version::Runs;
use super::{
    Compactor, Destination, Level, RestoredGroups, RunBuilder, SpillFile, TableStore, Tree, Version,
};
use crate::Result;
use crate::format::sort::sort_changes;
use crate::format::{BackendId, Extent, SequenceNumber};
use crate::key_group::Group;

type Trees = BTreeMap<BackendId, Arc<Tree>>;

pub(super) enum FlushTask {
    Open(Arc<Tree>, Option<RestoredGroups>),
    Flush(FrozenMemtable),
    Reply(Trees, oneshot::Sender<Trees>),
}

/// What takes a tree from its last flush to `sequence`.
pub(super) struct FrozenMemtable {
    pub tree: Arc<Tree>,
    pub sequence: SequenceNumber,
    pub groups: BTreeMap<Group, GroupChanges>,
}

/// Records of one key group, in log order. They count against the budget until they are released.
#[derive(Default)]
pub(super) struct GroupChanges {
    pub spilled: Vec<(Arc<SpillFile>, Extent)>,
    /// The later ones.
    pub records: Vec<u8>,
}

pub(super) struct Flusher {
    pub compactor: Compactor,
}

impl Flusher {
    pub fn handle(&self, task: FlushTask) -> Result<()> {
        match task {
            FlushTask::Open(tree, None) => tree.install_restored(None),
            FlushTask::Open(tree, Some(groups)) => self.open(tree, groups)?,
            FlushTask::Flush(memtable) => self.flush(memtable)?,
            FlushTask::Reply(trees, reply) => drop(reply.send(trees)),
        }
        Ok(())
    }

    /// Installs the restored state, and starts to bring all its tables into the local store.
    fn open(&self, tree: Arc<Tree>, groups: RestoredGroups) -> Result<()> {
        let version = Version::from_restored(&tree.store, groups)?;
        let tables = version.tables().cloned().collect();
        tree.install_restored(Some(version));
        let (executor, compactor) = (tree.store.executor.clone(), self.compactor.clone());
        executor.spawn(&executor.background, async move {
            tree.store.download_in_background(tables, || tree.is_forgotten()).await?;
            if tree.is_forgotten() {
                return Ok(());
            }
            tree.finish_download();
            compactor.schedule(&tree);
            let store = tree.store.clone();
            let clean_up = move || store.delete_unreferenced().and_then(|()| store.flush_local());
            tree.store.executor.compute(clean_up).await
        });
        Ok(())
    }

    fn flush(&self, memtable: FrozenMemtable) -> Result<()> {
        let FrozenMemtable { tree, sequence, groups } = memtable;
        let (store, executor) = (&tree.store, &tree.store.executor);
        if !executor.inline {
            // One pass may leave a group full, so each look asks for another.
            let has_room = || {
                let is_full = |runs: &Runs| runs.len() >= MAX_RUN_COUNT;
                let is_blocked = tree.versions.read().current.groups.values().any(is_full);
                if is_blocked {
                    self.compactor.schedule(&tree);
                }
                !is_blocked
            };
            pollster::block_on(executor.until(|| !tree.is_local() || has_room()))?;
        }
        let (mut flushed, mut gathered) = (BTreeMap::new(), Vec::new());
        for (group, changes) in groups {
            // Only the flusher adds runs, so a group that has none keeps having none.
            let (old_count, mut runs) =
                (tree.get_runs(group).map_or(0, |runs| runs.len()), Vec::new());
            changes.try_for_each_part(store, &mut gathered, |records| {
                let level = Level::above(old_count + runs.len());
                let mut builder = RunBuilder::new(store, level, Destination::Store);
                builder.extend(sort_changes(records))?;
                runs.extend(builder.finish()?);
                Ok(())
            })?;
            changes.release(store);
            flushed.insert(group, runs);
        }
        store.metrics.stats.lock().folds += 1;
        tree.install_flush(sequence, flushed);
        self.compactor.schedule(&tree);
        store.delete_unreferenced()?;
        store.flush_local()
    }
}

impl GroupChanges {
    pub fn get_spilled_bytes(&self) -> usize {
        self.spilled.iter().map(|(_, extent)| extent.raw_len as usize).sum()
    }

    pub fn release(self, store: &TableStore) {
        let (spilled_bytes, memory_bytes) = (self.get_spilled_bytes(), self.records.len());
        drop(self);
        if spilled_bytes > 0 {
            store.budget.spilled.remove(spilled_bytes);
            store.executor.notify();
        }
        store.release_unflushed(memory_bytes);
    }

    /// Visits the records in as few parts as memory allows, since each part becomes a run.
    fn try_for_each_part(
        &self,
        store: &TableStore,
        gathered: &mut Vec<u8>,
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let max_len = store.budget.unflushed.limit / 8;
        gathered.clear();
        for (file, extent) in &self.spilled {
            extent.decompress_onto(&file.read(*extent)?, gathered)?;
            if gathered.len() > max_len {
                visit(gathered)?;
                gathered.clear();
            }
        }
        if gathered.is_empty() || self.records.len() > max_len {
            return visit(gathered).and_then(|()| visit(&self.records));
        }
        gathered.extend_from_slice(&self.records);
        visit(gathered)
    }
}
