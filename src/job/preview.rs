//! Validates a whole program against the checkpoint that a start would restore, before the start.

use std::sync::Arc;

use super::lead::rehearse;
use super::mapping::{Coverage, StateMapping};
use super::{Job, JobBuilder, PreparedJob, RunInfo};
use crate::Result;
use crate::backend::{Declarations, read_operator_state};
use crate::codec::Codec;
use crate::recovery::RestoredCheckpoint;

/// What a start would restore at one moment. A job that is running moves on from it.
pub(crate) struct Preview {
    pub run: RunInfo,
    checkpoint: Option<RestoredCheckpoint>,
}

impl PreparedJob {
    /// Adds the states of a dataflow, which describe all of the job if `is_complete`.
    pub fn declare(&mut self, declared: Vec<(String, Declarations)>, is_complete: bool) {
        self.setup.declared.extend(declared);
        self.setup.coverage =
            if is_complete { Coverage::WholeJob } else { Coverage::WholeOperators };
    }

    /// Changes the role of this process, and nothing else.
    pub fn set_role(mut self, set: impl FnOnce(JobBuilder) -> JobBuilder) -> Self {
        self.setup = set(self.setup);
        self
    }

    pub fn mapping(&self) -> &StateMapping {
        &self.setup.mapping
    }

    /// Reads the checkpoint, and checks it against the declared states. It writes nothing.
    pub async fn preview(&mut self) -> Result<Preview> {
        self.setup.check()?;
        let (setup, clients) = (self.setup.clone(), self.resources.clients.clone());
        let preview = self.resources.process.executor.run(async move {
            let (ticket, checkpoint) = rehearse(&setup, &clients, 1).await?;
            let run = RunInfo::new(clients.own.clone(), &ticket, checkpoint.as_ref(), None);
            Ok(Preview { run, checkpoint })
        });
        preview.await.inspect(|_| self.is_validated = true)
    }
}

impl Preview {
    /// Returns the items that all subtasks of `operator` have in the declared operator state `name`.
    pub fn read_list<V: Codec>(
        &self,
        operator: &str,
        declarations: &Declarations,
        name: &str,
    ) -> Result<Vec<V>> {
        let (Some(checkpoint), Some(opening)) = (&self.checkpoint, declarations.find(name)) else {
            return Ok(Vec::new());
        };
        let partitions: Vec<_> =
            checkpoint.parts_of(operator).map(|part| &part.partition).collect();
        read_operator_state(&partitions, opening)?.iter().map(|item| V::decode(item)).collect()
    }
}

impl Job {
    /// Refuses restored states of the `declared` operators that nothing opens. It serves operators
    /// that were declared after the job was opened.
    pub(crate) fn check_declared(&self, mut declared: Vec<(String, Declarations)>) -> Result<()> {
        let (setup, checkpoint): (_, Option<Arc<RestoredCheckpoint>>) =
            (&self.0.setup, self.0.checkpoint.upgrade());
        let is_in_dataflow = |name: &String| declared.iter().any(|(other, _)| other == name);
        let extra = setup.declared.iter().filter(|(name, _)| is_in_dataflow(name));
        declared.extend(extra.cloned().collect::<Vec<_>>());
        checkpoint.map_or(Ok(()), |checkpoint| {
            setup.mapping.check_checkpoint(&checkpoint, &declared, Coverage::WholeOperators)
        })
    }
}
