//! Reading a checkpoint or a savepoint: first its markers and manifests, then the key groups that
//! someone asks for.

mod log_reader;
mod replay;
mod v1;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::SystemTime;

use futures::future::try_join_all;

use crate::dfs::Dfs;
use crate::format::{
    BackendSnapshot, CheckpointAt, CheckpointName, GroupSnapshot, Items, LogId, Manifest, Marker,
    Object, PackId, Partition, Savepoint, SegmentNumber, TableId,
};
use crate::key_group::{Groups, overlap};
use crate::lsm::{RestoredGroups, Run, TableStore};
use crate::protocol::read_markers;
use crate::{Error, Result};
use log_reader::LogReader;
use replay::Replay;
pub(crate) use replay::ReplayOutput;

/// A checkpoint, with all but its keyed data in memory.
pub(crate) struct RestoredCheckpoint {
    pub name: CheckpointName,
    pub time_ms: u64,
    pub key_groups: u32,
    /// Sorted by operator and subtask.
    pub parts: Vec<Part>,
    /// The size of each pack that the parts use.
    pub packs: BTreeMap<PackId, u64>,
    pub dfs: Arc<Dfs>,
    log: LogReader,
}

/// One backend of the job that took the checkpoint.
pub(crate) struct Part {
    /// With all operator state inline.
    pub partition: Partition,
    pub groups: Groups,
    pub snapshot: BackendSnapshot,
    /// Where its write batches after the snapshot are, if there are any.
    pub log: Option<(LogId, RangeInclusive<SegmentNumber>)>,
}

impl RestoredCheckpoint {
    /// `share` is the key groups that this process will probably ask for. Their log is fetched
    /// together, so that many backends do not each make a request for each object.
    pub async fn of_checkpoint(
        dfs: &Dfs,
        checkpoint: &CheckpointAt,
        key_groups: u32,
        share: Groups,
    ) -> Result<Self> {
        let markers = read_markers(dfs, checkpoint).await?;
        let manifests = checkpoint.markers().zip(&markers).map(|((log, _), marker)| async move {
            match marker.base.snapshot {
                Some(snapshot) => dfs.read(Object::Manifest(log, snapshot)).await,
                None => Ok(Manifest::default()),
            }
        });
        let manifests: Vec<Manifest> = try_join_all(manifests).await?;
        let time_ms = markers.iter().map(|marker| marker.time_ms).max().unwrap_or(0);
        let mut restored = Self::empty(dfs, checkpoint.name(), time_ms, key_groups, share);
        let partitions = partitions_of(&markers);
        for (writer, ((log, segment), mut manifest)) in
            checkpoint.markers().zip(manifests).enumerate()
        {
            for &(_, partition) in partitions.iter().filter(|(owner, _)| *owner == writer) {
                let mut partition = partition.clone();
                for state in &mut partition.operator_states {
                    if let Items::Logged { segment, blob } = state.items {
                        state.items =
                            Items::Inline(restored.log.read_blob(log, segment, blob).await?);
                    }
                }
                let segments = markers[writer].base.replay_from..=segment;
                restored.add(
                    partition,
                    &mut manifest,
                    Some((log, segments)),
                    Object::Segment(log, segment),
                )?;
            }
            restored.packs.append(&mut manifest.packs);
        }
        Ok(restored.sorted())
    }

    pub fn of_savepoint(dfs: &Dfs, savepoint: Savepoint) -> Result<Self> {
        let Savepoint { checkpoint, time_ms, key_groups, partitions, mut manifest, .. } = savepoint;
        let mut restored = Self::empty(dfs, checkpoint, time_ms, key_groups, 0..0);
        for partition in partitions {
            restored.add(partition, &mut manifest, None, Object::Savepoint)?;
        }
        restored.packs = manifest.packs;
        Ok(restored.sorted())
    }

    fn empty(
        dfs: &Dfs,
        name: CheckpointName,
        time_ms: u64,
        key_groups: u32,
        share: Groups,
    ) -> Self {
        let (log, dfs) = (LogReader::new(dfs.clone(), share, key_groups), Arc::new(dfs.clone()));
        Self { name, time_ms, key_groups, parts: Vec::new(), packs: BTreeMap::new(), dfs, log }
    }

    fn add(
        &mut self,
        partition: Partition,
        manifest: &mut Manifest,
        log: Option<(LogId, RangeInclusive<SegmentNumber>)>,
        found_in: Object,
    ) -> Result<()> {
        let snapshot = manifest.backends.remove(&partition.backend).unwrap_or_default();
        let base = snapshot.sequence.max(crate::format::RESTORED);
        let log = log.filter(|_| base < partition.sequence);
        if partition.subtask.check(self.key_groups).is_err()
            || (log.is_none() && base != partition.sequence)
        {
            let why = Error::damaged("it does not agree with its snapshot");
            return Err(why.context(self.dfs.name(found_in)));
        }
        let groups = partition.subtask.groups(self.key_groups);
        let snapshot = BackendSnapshot { sequence: base, ..snapshot };
        self.parts.push(Part { partition, groups, snapshot, log });
        Ok(())
    }

    fn sorted(mut self) -> Self {
        self.sort_parts();
        self
    }

    fn sort_parts(&mut self) {
        self.parts.sort_by_key(|part| (part.partition.operator.clone(), part.partition.subtask));
    }

    /// Does nothing if there is no operator `name`.
    pub fn rename_operator(&mut self, name: &str, new_name: &str) -> Result<()> {
        if [name, new_name].iter().all(|operator| self.parts_of(operator).next().is_some()) {
            return Err(Error::incompatible(format_args!(
                "operator {name:?} cannot be renamed to {new_name:?}, which has state too"
            )));
        }
        for part in self.parts.iter_mut().filter(|part| *part.partition.operator == *name) {
            part.partition.operator = new_name.into();
        }
        self.sort_parts();
        Ok(())
    }

    pub fn time(&self) -> SystemTime {
        crate::clock::printable_time(self.time_ms)
    }

    pub fn operators(&self) -> BTreeSet<&str> {
        self.parts.iter().map(|part| &*part.partition.operator).collect()
    }

    pub fn parts_of<'a>(&'a self, operator: &'a str) -> impl Iterator<Item = &'a Part> + Clone {
        self.parts.iter().filter(move |part| *part.partition.operator == *operator)
    }

    pub fn get_table_ids(&self) -> BTreeSet<TableId> {
        let groups = self.parts.iter().flat_map(|part| part.snapshot.groups.values());
        groups.flat_map(GroupSnapshot::tables).map(|table| table.metadata.id).collect()
    }

    /// Opens the snapshot of an operator's `groups`. No table is read, but runs of format 1 are
    /// downloaded and converted.
    pub async fn open_snapshot(
        &self,
        store: &Arc<TableStore>,
        operator: &str,
        groups: &Groups,
    ) -> Result<RestoredGroups> {
        let parts = self.parts_of(operator);
        let stored = parts
            .filter_map(|part| Some(part.snapshot.groups.range(overlap(&part.groups, groups)?)));
        let stored = Vec::from_iter(stored.flatten());
        let open_run = |tables: &Vec<_>| {
            Run::new(tables.iter().map(|packed| store.open_table(&self.dfs, packed)).collect())
        };
        let mut opened = v1::convert_groups(&self.dfs, store, &stored).await?;
        for (&group, snapshot) in stored {
            opened.entry(group).or_default().runs.extend(snapshot.runs.iter().map(open_run));
        }
        Ok(opened)
    }

    /// Adds the log of an operator's `groups` to their `snapshot`. Two threads sort half each.
    pub async fn replay_log(
        &self,
        store: &Arc<TableStore>,
        operator: &str,
        groups: Groups,
        mut snapshot: RestoredGroups,
        output: ReplayOutput,
    ) -> Result<RestoredGroups> {
        let parts = self.parts_of(operator);
        let logs = parts
            .filter_map(|part| Some(self.log.fetch(store, part, overlap(&part.groups, &groups)?)));
        let frames = Arc::new(Vec::from_iter(try_join_all(logs).await?.into_iter().flatten()));
        // A reader that names no share may ask for any.
        let own_group_count = match self.log.share.len() {
            0 => self.key_groups as usize,
            share => share.max(groups.len()),
        };
        let logged = self.parts.iter().filter(|part| part.log.is_some());
        let operators = BTreeSet::from_iter(logged.map(|part| &part.partition.operator));
        // The process's memory for sorting is divided among all key groups that it will restore.
        let share = (own_group_count * operators.len().max(1)) as f64;
        let bytes_per_group = store.budget.unflushed.limit as f64 / share;
        let middle = groups.start.midpoint(groups.end);
        let upper = snapshot.split_off(&middle);
        let halves = [(groups.start..middle, snapshot), (middle..groups.end, upper)];
        let replays = halves.map(|(groups, restored)| {
            let max_bytes = (bytes_per_group * groups.len() as f64) as usize;
            let dfs = self.dfs.clone();
            let replay = Replay { store: store.clone(), dfs, groups, max_bytes, output };
            let frames = frames.clone();
            store.executor.compute(move || replay.run(restored, &frames))
        });
        Ok(try_join_all(replays).await?.into_iter().flatten().collect())
    }

    /// Downloads a part's log, and leaves the sorting for later.
    pub async fn fetch_log(&self, store: &Arc<TableStore>, part: &Part) -> Result<()> {
        self.log.fetch(store, part, part.groups.clone()).await.map(drop)
    }
}

/// The partitions that make up a checkpoint, each with its writer. A carried one counts only if
/// no writer had its operator open.
pub(crate) fn partitions_of(markers: &[Marker]) -> Vec<(usize, &Partition)> {
    let all =
        || markers.iter().enumerate().flat_map(|(w, m)| m.partitions.iter().map(move |p| (w, p)));
    let open: BTreeSet<_> = all().filter(|(_, p)| !p.carried).map(|(_, p)| &p.operator).collect();
    all().filter(|(_, p)| !p.carried || !open.contains(&p.operator)).collect()
}
