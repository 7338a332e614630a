//! What a writer owes to the checkpoint that it restored. No I/O.
//!
//! No marker refers to another generation's log, so a restored job's first marker waits for a
//! snapshot that has that log flushed in. That snapshot also holds the operators that are not open
//! here and are to be kept, which every marker carries until another writer is known to have them.
//! Every marker requires the other unopened operators of another writer.

use std::sync::Arc;

use super::Acknowledgement;
use crate::format::{BackendId, Marker, Partition};

/// The operators that have state, and that no backend of this writer has open.
#[derive(Default)]
pub(crate) struct Unopened {
    /// Those that the user keeps. The snapshot of the restored state has them.
    pub carried: Vec<Partition>,
    /// The others. No checkpoint completes unless another writer has them open.
    pub required: Vec<Arc<str>>,
}

pub(crate) struct Adoption {
    /// Nobody has asked for the snapshot yet.
    pub is_due: bool,
    /// The markers that wait for it. `None` once it is on the DFS.
    held: Option<Vec<Marker>>,
    unopened: Unopened,
}

impl Adoption {
    pub fn new(restored: bool) -> Self {
        Self { is_due: restored, held: restored.then(Vec::new), unopened: Unopened::default() }
    }

    /// Returns the marker, made whole, unless it has to wait.
    pub fn admit(&mut self, mut marker: Marker) -> Option<Marker> {
        if let Some(held) = &mut self.held {
            held.push(marker);
            return None;
        }
        marker.partitions.extend(self.unopened.carried.iter().cloned());
        marker.required.clone_from(&self.unopened.required);
        Some(marker)
    }

    /// Makes every checkpoint depend on `operator` being open in some writer.
    pub fn require(&mut self, operator: Arc<str>) {
        if !self.unopened.required.contains(&operator) {
            self.unopened.required.push(operator);
        }
    }

    pub fn withdraw(&mut self, id: u64) {
        self.held.iter_mut().for_each(|held| held.retain(|marker| marker.id != id));
    }

    pub fn holds_markers(&self) -> bool {
        self.held.as_ref().is_some_and(|held| !held.is_empty())
    }

    /// The snapshot is on the DFS. Returns the markers that waited for it.
    pub fn finish(&mut self, unopened: Unopened) -> Vec<Marker> {
        self.unopened.carried = unopened.carried;
        unopened.required.into_iter().for_each(|operator| self.require(operator));
        let held = self.held.take().unwrap_or_default();
        held.into_iter().filter_map(|marker| self.admit(marker)).collect()
    }

    /// Stops carrying the operators that were open in a complete checkpoint.
    pub fn hand_over(&mut self, parts: &[Acknowledgement]) -> Vec<BackendId> {
        let open = || parts.iter().flat_map(|part| &part.backends);
        let is_open = |carried: &mut Partition| open().any(|(name, _)| *name == carried.operator);
        self.unopened.carried.extract_if(.., is_open).map(|partition| partition.backend).collect()
    }
}
