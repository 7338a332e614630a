//! What connectors need to know of a run, or of the preview of one.

use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Restored, Ticket};
use crate::dfs::Dfs;
use crate::format::Generation;
use crate::recovery::RestoredCheckpoint;

#[derive(Clone)]
pub(crate) struct RunInfo {
    /// The job's location.
    pub dfs: Dfs,
    pub generation: Generation,
    pub restored: Option<Restored>,
    /// Whether the restored checkpoint is a savepoint or another job's.
    pub is_foreign: bool,
    /// Whether the job's first state came from a savepoint or another job.
    pub has_origin: bool,
    /// `None` in a preview, which waits out no outage.
    pub tolerated_outage: Option<Duration>,
    lineage_seed: u64,
}

impl RunInfo {
    pub(super) fn new(
        dfs: Dfs,
        ticket: &Ticket,
        checkpoint: Option<&RestoredCheckpoint>,
        tolerated_outage: Option<Duration>,
    ) -> Self {
        let (start, is_foreign) = (&ticket.start, ticket.is_foreign());
        let requested = is_foreign || start.went_back_in.is_some();
        let restored = checkpoint.map(|checkpoint| Restored {
            name: checkpoint.name,
            time: checkpoint.time(),
            requested,
        });
        let lineage_seed = match &start.origin {
            Some(origin) if is_foreign => {
                xxh3_64_with_seed(ticket.location.as_bytes(), origin.identity.id)
            }
            _ => start.went_back_in.map_or(start.job_id, |generation| generation.id),
        };
        let (generation, has_origin) = (start.generation, start.origin.is_some());
        Self { dfs, generation, restored, is_foreign, has_origin, tolerated_outage, lineage_seed }
    }

    /// Whether the job that is running has not been fenced yet.
    pub fn is_preview(&self) -> bool {
        self.tolerated_outage.is_none()
    }

    /// Returns the lineage of a sink that begins a new history of output in this run.
    ///
    /// It follows from the request for the roll-back: the source and this location, or the
    /// generation that went back. So a request that takes effect a second time, because the
    /// checkpoints after it were lost, finds its own output and is refused.
    pub fn new_lineage(&self, sink: &str) -> u64 {
        xxh3_64_with_seed(sink.as_bytes(), self.lineage_seed)
    }
}
