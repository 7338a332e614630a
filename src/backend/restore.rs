//! Opening a backend: joining the writer, and taking its key groups' part of the checkpoint.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::mpsc::sync_channel;

use super::operator_states::OperatorStates;
use super::{Core, Link};
use crate::budget::Budget;
use crate::changelog::Message;
use crate::executor::panicked;
use crate::format::{BackendId, KeyedState, RESTORED, record};
use crate::key_group::overlap;
use crate::lsm::{Command, Destination, RestoredGroups, TableStore, estimate_min_cache_bytes};
use crate::recovery::{ReplayOutput, RestoredCheckpoint};
use crate::store::Change;
use crate::{Deterministic, Error, Result, Subtask};

/// Bytes restored between two looks at the memory budget.
const BUDGET_PERIOD: usize = 4 << 10;
/// How many entries ahead the index is prefetched.
const PREFETCH_DISTANCE: usize = 16;

impl Core {
    pub(crate) async fn open(
        link: Arc<Link>,
        id: BackendId,
        operator: Arc<str>,
        subtask: Subtask,
        checkpoint: Option<Arc<RestoredCheckpoint>>,
    ) -> Result<Self> {
        // Made first, so that on any way out its drop takes it off the writer's list.
        let mut core = Self::new(link.clone(), id, operator.clone(), subtask);
        let register =
            |reply| Message::Register { backend: id, operator: operator.clone(), subtask, reply };
        link.ask(register).await?;
        let (tree, mut restored) = (core.entries.tree.clone(), None);
        let checkpoint =
            checkpoint.filter(|checkpoint| checkpoint.parts_of(&operator).next().is_some());
        let group_count = checkpoint.as_ref().map_or(0, |_| core.entries.groups.len() as u64);
        link.metrics.stats.lock().groups_to_restore += group_count;
        let mut counted_groups = 0;
        if let Some(checkpoint) = checkpoint {
            core.inherit(&checkpoint)?;
            let groups;
            (core, groups, counted_groups) = core.restore_groups(&checkpoint).await?;
            restored = Some(groups);
        }
        // Until the first eviction, nothing reads the tree, so it is built in the background.
        link.memtable.send(Command::Open(id, tree.clone(), restored));
        if link.executor.inline && !Deterministic::restores_lazily() {
            link.executor.until(|| tree.is_local()).await?;
        } else if core.entries.set.partial {
            link.executor.until(|| tree.get_flushed() >= RESTORED).await?;
        }
        link.metrics.stats.lock().groups_restored += group_count - counted_groups;
        let fits_in_memory = !core.entries.set.partial;
        tracing::debug!(%operator, %subtask, fits_in_memory, "a backend is ready");
        link.tell(Message::Restored(id));
        Ok(core)
    }

    /// Replays the log. If the state may fit in memory, it also downloads the snapshot and fills
    /// the cache. With the groups comes the number of those that it has counted as restored.
    async fn restore_groups(
        mut self,
        checkpoint: &RestoredCheckpoint,
    ) -> Result<(Self, RestoredGroups, u64)> {
        let (store, groups) = (self.link.store.clone(), self.entries.groups.clone());
        let snapshot = checkpoint.open_snapshot(&store, &self.operator, &groups).await?;
        let min_bytes = estimate_min_cache_bytes(snapshot.values().map(|group| &group.runs[..]));
        let fits = min_bytes <= Budget::get_fill_limit(self.allowance()) as u64;
        let tables = snapshot.values().flat_map(|group| group.tables()).filter(|_| fits);
        let download = store.download(tables.cloned().collect(), Destination::Buffer);
        let output = if fits { ReplayOutput::Records } else { ReplayOutput::Tables };
        let replay = checkpoint.replay_log(&store, &self.operator, groups, snapshot, output);
        let (groups, ()) = futures::try_join!(replay, download)?;
        if !fits {
            self.entries.set.partial = true;
            self.report_cache_size();
            return Ok((self, groups, 0));
        }
        let executor = store.executor.clone();
        executor
            .compute(move || self.fill(&store, &groups).map(|count| (self, groups, count)))
            .await
    }

    /// Takes over what the old subtasks' markers say.
    fn inherit(&mut self, checkpoint: &RestoredCheckpoint) -> Result<()> {
        let mut catalog: Vec<KeyedState> = Vec::new();
        for part in checkpoint.parts_of(&self.operator) {
            self.next_element = self.next_element.max(part.partition.next_element);
            for state @ KeyedState { descriptor, groups, .. } in part.partition.keyed.iter() {
                let Some(groups) = overlap(groups, &self.entries.groups) else { continue };
                let last = catalog.iter_mut().rfind(|s| s.descriptor.id() == descriptor.id());
                match last {
                    Some(last) if last.descriptor.name != descriptor.name => {
                        return Err(Error::incompatible(format_args!(
                            "the names {:?} and {:?} have the same hash: drop one before rescaling",
                            last.descriptor.name, descriptor.name
                        )));
                    }
                    Some(last)
                        if last.descriptor == *descriptor
                            && last.canonical_parts == state.canonical_parts
                            && last.groups.end == groups.start =>
                    {
                        last.expired =
                            std::cmp::max_by_key(last.expired, state.expired, |e| e.before_ms);
                        last.groups.end = groups.end;
                    }
                    _ => catalog.push(KeyedState { groups, ..state.clone() }),
                }
            }
        }
        self.catalog.stored = Arc::new(catalog);
        self.publish_catalog();
        let old: Vec<_> = checkpoint.parts_of(&self.operator).map(|part| &part.partition).collect();
        self.operator_states = OperatorStates::restore(&old, self.subtask);
        Ok(())
    }

    /// Fills the working set, as far as the budget allows, while another thread merges ahead.
    /// Returns how many groups it has counted as restored, which is never all.
    fn fill(&mut self, store: &TableStore, groups: &RestoredGroups) -> Result<u64> {
        let merge = |visit: &mut dyn FnMut(&[u8]) -> Result<ControlFlow<()>>| {
            let (mut batch, mut count) = (Vec::new(), 0);
            for (index, group) in groups.values().enumerate() {
                count += u64::from(index > 0);
                store.metrics.stats.lock().groups_restored += u64::from(index > 0);
                let flow = group.try_for_each_entry(store, |key, value| {
                    record::push(&mut batch, &[], Change::Put(key, value));
                    if batch.len() < 2 * store.budget.buffer {
                        return Ok(ControlFlow::Continue(()));
                    }
                    store.executor.check().and_then(|()| visit(&batch)).inspect(|_| batch.clear())
                })?;
                if flow.is_break() {
                    return Ok(count);
                }
            }
            visit(&batch).map(|_| count)
        };
        let count = if self.link.executor.inline {
            merge(&mut |batch| self.fill_batch(batch))?
        } else {
            let (sender, batches) = sync_channel::<Vec<u8>>(4);
            let mut send = move |batch: &[u8]| {
                Ok(sender
                    .send(batch.to_vec())
                    .map_or(ControlFlow::Break(()), ControlFlow::Continue))
            };
            std::thread::scope(|scope| {
                let merging =
                    std::thread::Builder::new().spawn_scoped(scope, move || merge(&mut send));
                let merging = merging.map_err(Error::no_thread)?;
                for batch in batches {
                    if self.fill_batch(&batch)?.is_break() {
                        break;
                    }
                }
                merging.join().unwrap_or_else(|_| Err(panicked()))
            })?
        };
        self.report_cache_size();
        Ok(count)
    }

    fn fill_batch(&mut self, batch: &[u8]) -> Result<ControlFlow<()>> {
        let entries = || record::iter(batch).filter_map(Change::entry);
        let mut ahead = entries().skip(PREFETCH_DISTANCE);
        for (key, value) in entries() {
            if let Some((key, _)) = ahead.next() {
                self.entries.set.prefetch_index(record::split_key(key).0);
            }
            if self.entries.work >= BUDGET_PERIOD {
                self.entries.work = 0;
                if self.entries.set.bytes() > Budget::get_fill_limit(self.allowance()) {
                    return self.entries.stop_restoring(key).map(ControlFlow::Break);
                }
            }
            self.entries.restore(key, value)?;
        }
        Ok(ControlFlow::Continue(()))
    }
}
