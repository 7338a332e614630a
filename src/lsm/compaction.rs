//! Merges the runs of one key group at a time.
//!
//! A *major* compaction merges all of a group's runs into a new base, which bounds the space that
//! dead entries take. A *minor* one merges its newest runs, which bounds what a lookup reads. Each
//! kind has a thread, so that neither waits for the other. A flush waits only once a group has
//! [`MAX_RUN_COUNT`] runs.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::tree::Versions;
use super::version::{Runs, merge_runs};
use super::{Destination, Level, Run, RunBuilder, Table, Tree};
use crate::Result;
use crate::executor::{Executor, WorkerThread};
use crate::format::Counts;
use crate::key_group::Group;

/// A minor compaction is due when a group has this many runs above its base.
const MINOR_TRIGGER: usize = 10;
/// Flushes wait at this many runs in a group, since compaction has fallen far behind.
pub(super) const MAX_RUN_COUNT: usize = 48;
/// A restored group with more runs is compacted ahead of the first checkpoint.
const OVERDUE_RUN_COUNT: usize = 64;

/// A major compaction is due when the deltas reach this percentage of the base. State that fits in
/// memory is rewritten later, which uploads less; larger state sooner, which takes less disk.
const IN_MEMORY_DELTA_PERCENT: u64 = 100;
const LARGE_DELTA_PERCENT: u64 = 50;
/// A restored group in memory is overdue at this percentage.
const OVERDUE_DELTA_PERCENT: u64 = 150;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CompactionKind {
    Minor,
    Major,
}

/// The two compaction threads of a process.
#[derive(Clone)]
pub(crate) struct Compactor([WorkerThread<Arc<Tree>>; 2]);

impl Compactor {
    pub fn start(executor: &Arc<Executor>) -> Result<Self> {
        let start = |name, kind| {
            WorkerThread::start(executor.clone(), name, move |tree: Arc<Tree>| {
                tree.is_queued[kind as usize].store(false, Relaxed);
                tree.compact(kind)
            })
        };
        let minor = start("tidelog-minor", CompactionKind::Minor)?;
        Ok(Self([minor, start("tidelog-major", CompactionKind::Major)?]))
    }

    /// Has both threads look at `tree`. Each queue holds a tree at most once.
    pub fn schedule(&self, tree: &Arc<Tree>) {
        for (thread, is_queued) in self.0.iter().zip(&tree.is_queued).rev() {
            if !is_queued.swap(true, Relaxed) {
                thread.send(tree.clone());
            }
        }
    }
}

/// Neighbouring runs of a group, which no other compaction may take until this is dropped.
pub(crate) struct Compaction {
    group: Group,
    inputs: Vec<Arc<Run>>,
    level: Level,
    /// Whether they were all the group's runs at a time when its purge had been requested.
    completes_purge: bool,
}

impl Compaction {
    /// It is called under the tree's write lock.
    fn claim(group: Group, runs: &[Arc<Run>], range: Range<usize>, is_purge: bool) -> Option<Self> {
        let (level, inputs) = (Level::above(range.start), &runs[range]);
        if inputs.iter().any(|run| run.is_compacting.load(Relaxed)) {
            return None;
        }
        inputs.iter().for_each(|run| run.is_compacting.store(true, Relaxed));
        let completes_purge = is_purge && inputs.len() == runs.len();
        Some(Self { group, inputs: inputs.to_vec(), level, completes_purge })
    }

    pub fn tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.inputs.iter().flat_map(|run| &run.tables)
    }
}

impl Drop for Compaction {
    fn drop(&mut self) {
        self.inputs.iter().for_each(|run| run.is_compacting.store(false, Relaxed));
    }
}

impl Tree {
    /// Makes one pass over the groups, and does each compaction of this `kind` that is due. It
    /// passes over runs that are not local yet or that another thread has. It blocks.
    pub fn compact(&self, kind: CompactionKind) -> Result<()> {
        let groups = Vec::from_iter(self.versions.read().current.groups.keys().copied());
        let mut has_compacted = false;
        for group in groups {
            if let Some(compaction) = self.claim_due(group, kind) {
                self.run_compaction(compaction)?;
                has_compacted = true;
            }
        }
        if has_compacted { self.store.flush_local() } else { Ok(()) }
    }

    /// Waits for the compactions that are under way now.
    pub async fn wait_for_compactions(&self) -> Result<()> {
        let groups = self.get_version().groups;
        let runs = groups.values().flat_map(|runs| runs.iter());
        let busy: Vec<_> = runs.filter(|run| run.is_compacting.load(Relaxed)).cloned().collect();
        drop(groups);
        self.store.executor.until(|| busy.iter().all(|run| !run.is_compacting.load(Relaxed))).await
    }

    /// Claims what the first snapshot should not inherit. Without this, a job whose runs all end
    /// after their first checkpoint would add a run each time, and never upload a compaction.
    pub fn claim_overdue(&self) -> Vec<Compaction> {
        let versions = self.versions.write();
        let groups = versions.restored.iter().flat_map(|restored| &restored.groups);
        groups
            .filter_map(|(&group, runs)| {
                Compaction::claim(group, runs, self.select_overdue(runs)?, false)
            })
            .collect()
    }

    pub fn has_overdue(&self) -> bool {
        let versions = self.versions.read();
        let mut groups = versions.restored.iter().flat_map(|restored| restored.groups.values());
        groups.any(|runs| self.select_overdue(runs).is_some())
    }

    fn select_overdue(&self, runs: &[Arc<Run>]) -> Option<Range<usize>> {
        let has_too_many = runs.len() > OVERDUE_RUN_COUNT;
        match (has_too_many || self.fits_in_memory()) && is_major_due(runs, OVERDUE_DELTA_PERCENT) {
            true => Some(0..runs.len()),
            false => has_too_many.then_some(1..runs.len()),
        }
    }

    pub fn run_compaction(&self, compaction: Compaction) -> Result<()> {
        let Compaction { group, inputs, level, completes_purge } = &compaction;
        let mut builder = RunBuilder::new(&self.store, *level, Destination::Store);
        let merge = merge_runs(&self.store, inputs)?;
        merge.try_for_each(|change| builder.push(change).map(ControlFlow::Continue)).map(drop)?;
        let output = builder.finish()?;
        {
            let Versions { current, restored, to_purge } = &mut *self.versions.write();
            for version in restored.iter_mut().chain([&mut *current]) {
                version.replace_runs(*group, inputs, output.clone());
            }
            let runs = current.groups.get(group).map_or(&[][..], |runs| runs);
            if *completes_purge || runs.iter().all(|run| run.counts.removals == 0) {
                to_purge.remove(group);
            }
        }
        compaction.tables().for_each(|table| self.store.evict_footer(table));
        drop(compaction);
        self.store.executor.notify();
        self.store.delete_unreferenced()
    }

    fn claim_due(&self, group: Group, kind: CompactionKind) -> Option<Compaction> {
        let percent =
            if self.fits_in_memory() { IN_MEMORY_DELTA_PERCENT } else { LARGE_DELTA_PERCENT };
        let versions = self.versions.write();
        let runs = versions.current.groups.get(&group)?;
        let is_purge = versions.to_purge.contains(&group);
        let range = match kind {
            CompactionKind::Minor => select_minor(runs)?,
            CompactionKind::Major if is_purge || is_major_due(runs, percent) => {
                // The restored runs go first, so that the first snapshot gains from the result too.
                let restored = versions.restored.as_ref().and_then(|it| it.groups.get(&group));
                let is_prefix = |old: &&_| is_prefix_of(old, runs) && is_major_due(old, percent);
                let idle = runs.iter().take_while(|run| !run.is_compacting.load(Relaxed)).count();
                Some(0..restored.filter(is_prefix).map_or(idle, |old| old.len()))
                    .filter(|it| it.len() > 1 || *it == (0..runs.len()))?
            }
            CompactionKind::Major => return None,
        };
        let is_local =
            runs[range.clone()].iter().flat_map(|run| &run.tables).all(|it| it.is_local());
        Compaction::claim(group, runs, is_local.then_some(range)?, is_purge)
    }
}

fn is_prefix_of(prefix: &Runs, runs: &[Arc<Run>]) -> bool {
    prefix.len() <= runs.len() && prefix.iter().zip(runs).all(|(a, b)| Arc::ptr_eq(a, b))
}

/// A rewrite costs a small multiple of the deltas, so uploads stay in step with what changed.
fn is_major_due(runs: &[Arc<Run>], delta_percent: u64) -> bool {
    let [base, deltas @ ..] = runs else { return false };
    let (base, deltas) = (base.counts, deltas.iter().map(|run| run.counts).sum::<Counts>());
    // A removal is small, but stands for a whole dead entry, or for many.
    deltas.raw_bytes.saturating_mul(100) > base.raw_bytes.saturating_mul(delta_percent)
        || deltas.removals.saturating_mul(4) > base.puts
}

/// Selects the newest runs. One joins only if those above it are together as large, so a record is
/// rewritten a logarithmic number of times.
fn select_minor(runs: &[Arc<Run>]) -> Option<Range<usize>> {
    let last_busy = runs.iter().rposition(|run| run.is_compacting.load(Relaxed));
    let first = last_busy.unwrap_or(0) + 1;
    if runs.len().saturating_sub(first) < MINOR_TRIGGER {
        return None;
    }
    let sum_bytes = |runs: &[Arc<Run>]| runs.iter().map(|run| run.counts).sum::<Counts>().raw_bytes;
    let mut starts = first..runs.len() - 2;
    let start = starts.find(|&index| runs[index].counts.raw_bytes <= sum_bytes(&runs[index + 1..]));
    Some(start.unwrap_or(runs.len() - 2)..runs.len())
}
