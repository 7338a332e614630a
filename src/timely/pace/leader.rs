//! What worker 0 decides for the whole job: when to take a checkpoint, and when to end. No I/O.

use std::collections::BTreeMap;
use std::time::Instant;

use super::Message;
use crate::runtime::{Coordinator, CoordinatorOptions, Decision};
use crate::{Error, Result};

pub(super) struct Leader {
    coordinator: Coordinator,
    processes: u32,
    /// How many processes know each checkpoint to be complete. Only when all do will all sinks
    /// commit without a further one.
    complete: BTreeMap<u64, u32>,
    next_id: u64,
    workers: u32,
    has_sinks: bool,
    phase: Phase,
}

/// The steps to the end of a run.
#[derive(Clone, Copy)]
enum Phase {
    /// This many workers have drained their operators.
    Running(u32),
    /// This checkpoint, or any later one, has all output.
    Committing(u64),
    /// This many workers have committed all output.
    Settling(u32),
    /// This checkpoint, or any later one, lists no pending batch. So the next run needs neither the
    /// staged output nor a migration of its type.
    Ending(u64),
    Ended,
}

impl Leader {
    pub fn new(
        options: CoordinatorOptions,
        first_id: u64,
        processes: u32,
        workers: u32,
        has_sinks: bool,
    ) -> Result<Self> {
        let coordinator = Coordinator::new(options, first_id, Instant::now())?;
        let (complete, phase) = (BTreeMap::new(), Phase::Running(0));
        Ok(Self { coordinator, processes, complete, next_id: first_id, workers, has_sinks, phase })
    }

    pub fn on_message(&mut self, message: &Message, now: Instant) -> Result<()> {
        match *message {
            Message::Needs(id) if id >= self.next_id => self.coordinator.note_activity(),
            Message::Complete(id) => {
                let count = self.complete.entry(id).or_default();
                *count += 1;
                if *count == self.processes {
                    self.complete.retain(|&other, _| other > id);
                    self.coordinator.completed(id, now);
                }
            }
            Message::Failed(id, kind, ref cause) => {
                self.coordinator.failed(id, &Error::new(kind, cause), now)?;
            }
            Message::Drained { .. } | Message::Settled => {
                if let Phase::Running(count) | Phase::Settling(count) = &mut self.phase {
                    *count += 1;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Takes the next step to the end of the run if it can, and returns what to tell all workers.
    pub fn advance(&mut self) -> Option<Message> {
        let is_complete = |id| self.coordinator.last_complete() >= Some(id);
        let message;
        (self.phase, message) = match self.phase {
            Phase::Running(count) if count == self.workers && self.has_sinks => {
                (Phase::Committing(self.coordinator.request()), None)
            }
            Phase::Committing(id) if is_complete(id) => (Phase::Settling(0), Some(Message::Settle)),
            Phase::Running(count) | Phase::Settling(count) if count == self.workers => {
                (Phase::Ending(self.coordinator.request()), None)
            }
            Phase::Ending(id) if is_complete(id) => (Phase::Ended, Some(Message::End)),
            unchanged => (unchanged, None),
        };
        message
    }

    /// Whether to end the open epoch with a barrier now.
    pub fn starts_checkpoint(&mut self, now: Instant) -> Result<bool> {
        while !self.awaits_last() {
            match self.coordinator.poll(now)? {
                Some(Decision::Start(id)) => {
                    self.next_id = id + 1;
                    return Ok(true);
                }
                // No input is blocked for a checkpoint, so there is none to release.
                Some(Decision::Abort(_)) => {}
                None => break,
            }
        }
        Ok(false)
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.coordinator.wake_at().filter(|_| !self.awaits_last())
    }

    /// No checkpoint starts beside the last, for the end of the job would cut it short. The job's
    /// own timeout still applies.
    fn awaits_last(&self) -> bool {
        match self.phase {
            Phase::Ending(id) => id < self.next_id && self.coordinator.pending() > 0,
            phase => matches!(phase, Phase::Ended),
        }
    }
}
