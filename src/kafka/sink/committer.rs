//! Decides which batches are still to be written. It runs on the sink's thread.

use std::collections::BTreeMap;

use super::session::{Mark, Owner, Session, is_mark_of};
use super::{Forgotten, Settings};
use crate::connect::{Committed, Pending, Start};
use crate::kafka::Record;
use crate::kafka::client::{RetryPolicy, count_partitions};
use crate::{Error, ErrorKind, Result};

type Batch = Pending<Vec<Record>>;

pub(super) struct Committer {
    settings: Settings,
    start: Start,
    retries: RetryPolicy,
    /// Opened only when there is something to commit. By then recovery is over, which uses the
    /// transactional ids of all subtasks.
    session: Option<Session>,
}

impl Committer {
    pub fn new(settings: &Settings, start: &Start) -> Self {
        let retries = RetryPolicy::new(settings.tolerated_outage);
        Self { settings: settings.clone(), start: start.clone(), retries, session: None }
    }

    /// See [`RetryPolicy::attempt`].
    pub fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        let mut retries = self.retries.clone();
        let outcome = retries.attempt(|| work(self));
        self.retries = retries;
        outcome.map_err(|cause| self.add_topic(cause))
    }

    pub fn add_topic(&self, cause: Error) -> Error {
        cause.context(format_args!("Kafka topic {:?}", self.settings.topic))
    }

    /// Makes this run's lineage the owner of the sink's name, and returns its marks.
    pub fn take_over(&mut self) -> Result<Vec<Committed>> {
        let (found, lineage) = (self.read_committed()?, self.start.lineage);
        // The driver refuses a lineage that is new and has marks, so that one takes nothing over.
        let is_refused = self.start.restored_lineage != Some(lineage) && !found.is_empty();
        if !is_refused
            && !Mark::of_owner(&self.settings, "read_uncommitted")?
                .read()?
                .is_some_and(|mark| is_mark_of(mark, lineage))
        {
            // Holding subtask 0's transactional id makes the read and the write one atomic step.
            let session = Session::open(&self.settings, Owner { lineage, subtask: 0 })?;
            self.check_owner(session.sink_owner)?;
            session.take_over(&self.settings)?;
        }
        Ok(found)
    }

    /// Only a roll-back takes the name over, and only to a lineage that has had it.
    fn check_owner(&self, mark: Option<u64>) -> Result<()> {
        let Some(mark) = mark.filter(|&mark| !is_mark_of(mark, self.start.lineage)) else {
            return Ok(());
        };
        if let Some(restored) = self.start.restored_lineage.filter(|_| self.start.is_roll_back())
            && (is_mark_of(mark, restored) || !self.read_marks(restored)?.is_empty())
        {
            return Ok(());
        }
        Err(Error::invalid(format_args!(
            "the sink's name {:?} belongs to another job: give this sink a name of its own, or take \
             that one over by starting from the job or its savepoint at a new location",
            self.settings.name
        )))
    }

    /// The marks of this run's lineage, or for a new sink the sink's own. None is waited for: an
    /// open transaction may be a dead producer's.
    pub fn read_committed(&self) -> Result<Vec<Committed>> {
        let of_sink = Mark::of_sink(&self.settings)?;
        count_partitions(&of_sink.consumer, &self.settings.topic)?;
        let is_new_sink = self.start.restored_lineage.is_none() && !self.start.is_roll_back();
        if is_new_sink && let Some(checkpoint) = of_sink.read()? {
            return Ok(vec![Committed { lineage: 0, checkpoint }]);
        }
        self.check_owner(Mark::of_owner(&self.settings, "read_uncommitted")?.read()?)?;
        self.read_marks(self.start.lineage)
    }

    fn read_marks(&self, lineage: u64) -> Result<Vec<Committed>> {
        let mut found = Vec::new();
        // An earlier run may have had more subtasks.
        for subtask in 0.. {
            let owner = Owner { lineage, subtask };
            match Mark::of_subtask(&self.settings, owner, "read_uncommitted")?.read()? {
                Some(checkpoint) => found.push(Committed { lineage, checkpoint }),
                None if subtask >= self.start.subtask.count => break,
                None => {}
            }
        }
        Ok(found)
    }

    /// One transaction for each subtask that staged any of `batches`. Their keys do not overlap,
    /// since all are from one run.
    pub fn commit(&mut self, batches: &[Batch]) -> Result<()> {
        let mut by_owner = BTreeMap::<_, Vec<_>>::new();
        for batch in batches {
            let owner = Owner { lineage: batch.lineage, subtask: batch.subtask };
            by_owner.entry(owner).or_default().push(batch);
        }
        for (owner, mut batches) in by_owner {
            let session = match self.session.take().filter(|session| session.owner == owner) {
                Some(session) => session,
                None => Session::open(&self.settings, owner)?,
            };
            if session.sink_owner.is_some_and(|mark| !is_mark_of(mark, self.start.lineage)) {
                let why = "another job, or a roll-back of this one, has taken the sink's name over";
                return Err(Error::new(ErrorKind::Fenced, why));
            }
            batches.retain(|batch| Some(batch.checkpoint) > session.committed);
            self.session = Some(match batches.last() {
                Some(last) if session.committed.is_some() || self.is_due_unmarked(last)? => {
                    session.commit(batches.iter().flat_map(|b| &b.staged), last.checkpoint)?
                }
                _ => session,
            });
        }
        Ok(())
    }

    /// Whether to write a batch whose owner has no mark. A mark for a restored batch could have
    /// expired only if its checkpoint is about as old as the retention.
    fn is_due_unmarked(&self, batch: &Batch) -> Result<bool> {
        let restored = self.start.restored.filter(|restored| batch.checkpoint <= restored.name.id);
        let age = restored.and_then(|restored| restored.time.elapsed().ok());
        if age.is_none_or(|age| age < self.settings.offsets_retention) {
            return Ok(true);
        }
        match self.settings.forgotten {
            Forgotten::Repeat => Ok(true),
            Forgotten::Skip => Ok(false),
            Forgotten::Fail => Err(Error::damaged(format_args!(
                "checkpoint {} is older than Kafka keeps offsets, so it is unknown whether its \
                 output was committed: choose with `KafkaSink::offsets_retention`",
                batch.checkpoint
            ))),
        }
    }
}
