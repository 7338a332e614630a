//! Gathers the barriers of a writer's backends into one marker for each checkpoint. No I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::format::{BackendId, Base, Partition};
use crate::key_group::Subtask;
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(crate) struct Rounds {
    members: BTreeMap<BackendId, Member>,
    /// No backend may join any more.
    fixed: bool,
    open: BTreeMap<u64, Round>,
    last_assembled: Option<u64>,
}

struct Member {
    operator: Arc<str>,
    subtask: Subtask,
    last_barrier: Option<u64>,
    status: Status,
}

enum Status {
    Restoring,
    Running,
    /// Its last write batch stands for it in every later checkpoint.
    Finished(Partition),
    /// Dropped without finishing, so no later checkpoint can be whole.
    Lost,
}

#[derive(Default)]
pub(crate) struct Round {
    /// Chosen at the first barrier, so that the snapshot is older than every backend's write batch.
    pub base: Option<Base>,
    pub partitions: BTreeMap<BackendId, Partition>,
}

/// What became of a round.
pub(crate) type Settled = (u64, Result<Round>);

impl Rounds {
    pub fn register(&mut self, id: BackendId, operator: Arc<str>, subtask: Subtask) -> Result<()> {
        let clashes = |member: &&Member| {
            member.operator == operator
                && (member.subtask.index == subtask.index || member.subtask.count != subtask.count)
        };
        if self.fixed {
            return Err(Error::invalid(format_args!(
                "operator {operator:?} is opened too late: open all backends before the first \
                 checkpoint or materialization"
            )));
        }
        if let Some(Member { subtask: open, .. }) = self.members.values().find(clashes) {
            return Err(Error::invalid(format_args!("{operator:?} is already open, as {open}")));
        }
        let member = Member { operator, subtask, last_barrier: None, status: Status::Restoring };
        self.members.insert(id, member);
        Ok(())
    }

    pub fn restored(&mut self, id: BackendId) {
        self.set_status(id, Status::Running);
    }

    pub fn declined(&mut self, backend: BackendId, id: u64) {
        if let Some(member) = self.members.get_mut(&backend) {
            member.last_barrier = Some(id);
        }
    }

    pub fn finished(&mut self, partition: Partition) {
        self.set_status(partition.backend, Status::Finished(partition));
    }

    /// Whether the backend is gone as if it had never been opened.
    pub fn dropped(&mut self, id: BackendId) -> bool {
        match self.members.get(&id).map(|member| &member.status) {
            None | Some(Status::Finished(_)) => false,
            Some(_) if self.fixed => {
                self.set_status(id, Status::Lost);
                false
            }
            Some(_) => self.members.remove(&id).is_some(),
        }
    }

    fn set_status(&mut self, id: BackendId, status: Status) {
        if let Some(member) = self.members.get_mut(&id) {
            member.status = status;
        }
    }

    pub fn fix(&mut self) {
        self.fixed = true;
    }

    /// The backends and their operators, once they are fixed and all restored.
    pub fn get_final_backends(&self) -> Option<Vec<(BackendId, Arc<str>)>> {
        let restoring = self.members.values().any(|m| matches!(m.status, Status::Restoring));
        let roster = self.members.iter().map(|(&id, member)| (id, member.operator.clone()));
        (self.fixed && !restoring).then(|| roster.collect())
    }

    pub fn barrier(&mut self, id: u64, partition: Option<Partition>, base: Base) {
        self.fix();
        let round = self.open.entry(id).or_default();
        if let Some(partition) = partition {
            if let Some(member) = self.members.get_mut(&partition.backend) {
                member.last_barrier = Some(id);
            }
            round.base.get_or_insert(base);
            round.partitions.insert(partition.backend, partition);
        }
    }

    pub fn abandon(&mut self, id: u64) {
        self.open.remove(&id);
    }

    /// Takes the rounds that have all their backends or never will, in the order of their ids.
    pub fn settle(&mut self) -> Vec<Settled> {
        let mut settled = Vec::new();
        for (id, mut round) in std::mem::take(&mut self.open) {
            match self.is_whole(id, &round) {
                Ok(false) => drop(self.open.insert(id, round)),
                Ok(true) => {
                    for (&backend, member) in &self.members {
                        if let Status::Finished(last) = &member.status {
                            round.partitions.entry(backend).or_insert_with(|| last.clone());
                        }
                    }
                    self.last_assembled = Some(id);
                    settled.push((id, Ok(round)));
                }
                Err(cause) => settled.push((id, Err(cause))),
            }
        }
        settled
    }

    fn is_whole(&self, id: u64, round: &Round) -> Result<bool> {
        let declined = |why| Err(Error::new(ErrorKind::Aborted, format!("it was declined: {why}")));
        if self.last_assembled >= Some(id) {
            return declined("it, or a later one, has been taken already".to_owned());
        }
        let mut whole = true;
        for (backend, member) in &self.members {
            let Member { operator, subtask, last_barrier, status } = member;
            match status {
                _ if round.partitions.contains_key(backend) => {}
                _ if *last_barrier >= Some(id) => {
                    return declined(format!("{operator:?}, {subtask}, has gone past it"));
                }
                Status::Lost => {
                    return Err(Error::invalid(format_args!(
                        "the backend of {operator:?}, {subtask}, was dropped without `finish`"
                    )));
                }
                Status::Restoring | Status::Running => whole = false,
                Status::Finished(_) => {}
            }
        }
        Ok(whole)
    }
}
