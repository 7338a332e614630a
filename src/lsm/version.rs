//! The sorted runs of one backend's key groups at one sequence number.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bytes::Bytes;

use super::merge_iterator::MergeIterator;
use super::table::RunCursor;
use super::{Destination, Level, RunBuilder, Table, TableStore};
use crate::Result;
use crate::format::record::{self, StateId};
use crate::format::{Counts, RESTORED, SequenceNumber};
use crate::key_group::Group;
use crate::store::Change;

/// Tables in key order, with no key twice.
pub(crate) struct Run {
    pub tables: Vec<Arc<Table>>,
    pub counts: Counts,
    /// Whether a compaction has it as an input.
    pub(super) is_compacting: AtomicBool,
}

impl Run {
    pub fn new(tables: Vec<Arc<Table>>) -> Arc<Self> {
        let counts = tables.iter().flat_map(|table| &table.metadata.states).map(|it| it.1).sum();
        Arc::new(Self { tables, counts, is_compacting: AtomicBool::new(false) })
    }

    /// Returns the table that has the first key not less than `key`, or else the last.
    #[inline]
    pub(super) fn find_table(&self, key: &[u8]) -> Option<&Arc<Table>> {
        let (_, others) = self.tables.split_last()?;
        self.tables.get(others.partition_point(|table| *table.metadata.last_key < *key))
    }
}

/// The runs of one key group, oldest first.
pub(crate) type Runs = Arc<[Arc<Run>]>;

#[derive(Clone, Default)]
pub(crate) struct Version {
    pub sequence: SequenceNumber,
    /// Only the groups that have a run.
    pub groups: BTreeMap<Group, Runs>,
}

impl Version {
    /// Adds a run to each group for the log that it has in memory.
    pub fn from_restored(store: &Arc<TableStore>, groups: RestoredGroups) -> Result<Self> {
        let mut version = Self { sequence: RESTORED, groups: BTreeMap::new() };
        for (group, mut restored) in groups {
            let newest = std::mem::take(&mut restored.newest);
            restored.push_run(store, Destination::Buffer, record::iter(&newest))?;
            version.set_runs(group, restored.runs);
        }
        Ok(version)
    }

    pub fn tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.groups.values().flat_map(|runs| runs.iter()).flat_map(|run| &run.tables)
    }

    pub fn count_by_state(&self) -> BTreeMap<StateId, Counts> {
        let mut states = BTreeMap::<_, Counts>::new();
        for &(state, counts) in self.tables().flat_map(|table| &table.metadata.states) {
            *states.entry(state).or_default() += counts;
        }
        states
    }

    pub fn set_runs(&mut self, group: Group, runs: impl IntoIterator<Item = Arc<Run>>) {
        match Runs::from_iter(runs) {
            runs if runs.is_empty() => self.groups.remove(&group),
            runs => self.groups.insert(group, runs),
        };
    }

    /// Puts `output` in place of the neighbouring runs `inputs`, if the group has them all.
    pub(super) fn replace_runs(
        &mut self,
        group: Group,
        inputs: &[Arc<Run>],
        output: Option<Arc<Run>>,
    ) {
        let Some(runs) = self.groups.get(&group) else { return };
        let is_inputs =
            |window: &[Arc<Run>]| window.iter().zip(inputs).all(|(a, b)| Arc::ptr_eq(a, b));
        if let Some(start) = runs.windows(inputs.len()).position(is_inputs) {
            let mut runs = runs.to_vec();
            runs.splice(start..start + inputs.len(), output);
            self.set_runs(group, runs);
        }
    }
}

/// The key groups of an operator that have any state.
pub(crate) type RestoredGroups = BTreeMap<Group, RestoredGroup>;

/// One key group of a checkpoint.
#[derive(Clone, Default)]
pub(crate) struct RestoredGroup {
    /// The snapshot's runs, and then those of the log that did not fit in memory.
    pub runs: Vec<Arc<Run>>,
    /// The rest of the log, as sorted records.
    pub newest: Bytes,
}

impl RestoredGroup {
    pub fn tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.runs.iter().flat_map(|run| &run.tables)
    }

    /// Visits the live entries in key order.
    pub fn try_for_each_entry(
        &self,
        store: &TableStore,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        let mut merge = merge_runs(store, &self.runs)?;
        merge.add_run(self.runs.len(), RunCursor::over_records(store, self.newest.clone())?);
        merge.try_for_each(|change| {
            change.entry().map_or(Ok(ControlFlow::Continue(())), |(key, value)| visit(key, value))
        })
    }

    /// Adds a run of sorted `changes` on top.
    pub fn push_run<'a>(
        &mut self,
        store: &Arc<TableStore>,
        destination: Destination,
        changes: impl IntoIterator<Item = Change<'a>>,
    ) -> Result<()> {
        let mut builder = RunBuilder::new(store, Level::above(self.runs.len()), destination);
        builder.extend(changes)?;
        self.runs.extend(builder.finish()?);
        Ok(())
    }
}

/// Returns an iterator over all of `runs`.
pub(super) fn merge_runs<'a>(
    store: &'a TableStore,
    runs: &'a [Arc<Run>],
) -> Result<MergeIterator<'a>> {
    let mut merge = MergeIterator::default();
    for (rank, run) in runs.iter().enumerate() {
        merge.add_run(rank, RunCursor::seek(store, &run.tables, &[])?);
    }
    Ok(merge)
}
