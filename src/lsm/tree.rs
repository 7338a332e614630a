//! One backend's keyed state below its cache: the current version, and how it changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::{Mutex, RwLock};

use super::version::Runs;
use super::{Run, TableStore, Version};
use crate::format::{KeyedState, RESTORED, SequenceNumber};
use crate::key_group::Group;

pub(crate) struct Tree {
    pub store: Arc<TableStore>,
    pub operator: Arc<str>,
    /// The states as of the backend's last checkpoint, which name the ids in the tables.
    pub catalog: Mutex<Arc<Vec<KeyedState>>>,
    pub(super) versions: RwLock<Versions>,
    /// That of the current version, or 0 until the restored one is installed.
    flushed: AtomicU64,
    /// Whether lookups may need the DFS.
    is_downloading: AtomicBool,
    /// Whether the backend's cache lacks some of the state, so that it makes lookups.
    is_read: AtomicBool,
    /// Whether its backend has gone, so that no snapshot keeps its packs.
    is_forgotten: AtomicBool,
    /// Whether a compaction thread has it in its queue, for each of the two.
    pub(super) is_queued: [AtomicBool; 2],
}

#[derive(Default)]
pub(super) struct Versions {
    pub current: Version,
    /// The state that the backend started from, until the run's first snapshot takes it.
    pub restored: Option<Version>,
    /// The groups that are to lose their deleted data.
    pub to_purge: BTreeSet<Group>,
}

impl Tree {
    pub fn new(store: Arc<TableStore>, operator: Arc<str>) -> Arc<Self> {
        Arc::new(Self {
            store,
            operator,
            catalog: Mutex::default(),
            versions: RwLock::default(),
            flushed: AtomicU64::new(0),
            is_downloading: false.into(),
            is_read: false.into(),
            is_forgotten: false.into(),
            is_queued: Default::default(),
        })
    }

    /// The sequence number up to which lookups see the backend's changes.
    #[inline]
    pub fn get_flushed(&self) -> SequenceNumber {
        self.flushed.load(Ordering::Acquire)
    }

    /// Whether the restored state is installed, and all of it is on this machine.
    pub fn is_local(&self) -> bool {
        self.get_flushed() >= RESTORED && !self.is_downloading.load(Ordering::Acquire)
    }

    /// Notes that the backend's cache no longer has all the state.
    pub fn mark_read(&self) {
        self.is_read.store(true, Ordering::Relaxed);
    }

    /// Ends its download.
    pub(super) fn forget(&self) {
        self.is_forgotten.store(true, Ordering::Release);
        self.store.executor.notify();
    }

    pub fn is_forgotten(&self) -> bool {
        self.is_forgotten.load(Ordering::Acquire)
    }

    pub fn fits_in_memory(&self) -> bool {
        !self.is_read.load(Ordering::Relaxed)
    }

    pub fn has_group(&self, group: Group) -> bool {
        self.versions.read().current.groups.contains_key(&group)
    }

    pub fn get_version(&self) -> Version {
        self.versions.read().current.clone()
    }

    /// Returns the state that the backend started from, once. It is `None` if that was empty.
    pub fn take_restored(&self) -> Option<Version> {
        self.versions.write().restored.take()
    }

    /// Has every group that holds deleted data compacted.
    pub fn request_purge(&self) {
        let Versions { current, to_purge, .. } = &mut *self.versions.write();
        let has_removals = |runs: &Runs| runs.iter().any(|run| run.counts.removals > 0);
        to_purge
            .extend(current.groups.iter().filter(|(_, runs)| has_removals(runs)).map(|it| it.0));
    }

    pub fn is_purging(&self) -> bool {
        !self.versions.read().to_purge.is_empty()
    }

    #[inline]
    pub(super) fn get_runs(&self, group: Group) -> Option<Runs> {
        self.versions.read().current.groups.get(&group).cloned()
    }

    pub(super) fn install_restored(&self, restored: Option<Version>) {
        self.is_downloading.store(restored.is_some(), Ordering::Release);
        let current = Version { sequence: RESTORED, ..restored.clone().unwrap_or_default() };
        *self.versions.write() = Versions { current, restored, to_purge: BTreeSet::new() };
        self.publish(RESTORED);
    }

    pub(super) fn finish_download(&self) {
        self.is_downloading.store(false, Ordering::Release);
        self.store.executor.notify();
    }

    /// Adds the runs of one flush to all their groups at once, so that a version is never between
    /// two sequence numbers.
    pub(super) fn install_flush(
        &self,
        sequence: SequenceNumber,
        flushed: BTreeMap<Group, Vec<Arc<Run>>>,
    ) {
        let mut versions = self.versions.write();
        for (group, new_runs) in flushed {
            let old_runs = versions.current.groups.get(&group).cloned().unwrap_or_default();
            versions.current.set_runs(group, old_runs.iter().cloned().chain(new_runs));
        }
        versions.current.sequence = sequence;
        drop(versions);
        self.publish(sequence);
    }

    fn publish(&self, sequence: SequenceNumber) {
        self.flushed.store(sequence, Ordering::Release);
        self.store.executor.notify();
    }
}
