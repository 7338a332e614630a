//! What one worker's operators and its pacer have in common.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{Wake, Waker};

use timely::dataflow::ProbeHandle;
use timely::scheduling::{Activator, SyncActivator};

use super::Epoch;
use super::failure::Failure;
use super::pace::Tick;
use crate::Subtask;

pub(super) struct Shared {
    pub subtask: Subtask,
    pub failure: Failure,
    /// Makes the worker's loop go round.
    pub waker: Waker,
    /// How far the slowest operator or sink on any worker has come.
    pub probe: ProbeHandle<Epoch>,
    /// Known once the job is open, and so before any record flows.
    pub key_groups: Cell<u32>,
    /// The checkpoint that would have this worker's newest change.
    pub needed_checkpoint: Cell<u64>,
    /// An operator has news for those downstream, so the open epoch should end although no source
    /// has read.
    pub spontaneous_output: Cell<bool>,
    /// A barrier or a stop waits for the operators to pass this epoch.
    pub urgent_epoch: Cell<Option<Epoch>>,
    pub ending: Ending,
    operators: RefCell<Vec<(Sender<Tick>, Activator)>>,
}

/// How far this worker's operators are from the end of the run.
#[derive(Default)]
pub(super) struct Ending {
    /// The number of keyed operators that may still produce output.
    pub undrained_operators: Cell<usize>,
    /// A stop has left timers that were due.
    pub has_unfired_timers: Cell<bool>,
    pub sinks: Cell<usize>,
    /// The number of sinks that have output which is not committed.
    pub unsettled_sinks: Cell<usize>,
    /// The last checkpoint is complete everywhere.
    pub has_ended: Cell<bool>,
}

impl Shared {
    pub fn new(subtask: Subtask, failure: Failure, waker: Waker) -> Self {
        Self {
            subtask,
            failure,
            waker,
            probe: ProbeHandle::default(),
            key_groups: Cell::default(),
            needed_checkpoint: Cell::default(),
            spontaneous_output: Cell::default(),
            urgent_epoch: Cell::default(),
            ending: Ending::default(),
            operators: RefCell::default(),
        }
    }

    pub fn note_change(&self, epoch: Epoch) {
        self.needed_checkpoint.update(|needed| needed.max(epoch.checkpoint));
    }

    /// The ends of all epochs, in order. Flow control keeps the queue short.
    pub fn subscribe(&self, activator: Activator) -> Receiver<Tick> {
        let (sender, receiver) = channel();
        self.operators.borrow_mut().push((sender, activator));
        receiver
    }

    pub fn publish(&self, tick: Tick) {
        if tick.barrier || tick.is_stopping {
            self.urgent_epoch.set(Some(tick.epoch));
        }
        for (ticks, activator) in &*self.operators.borrow() {
            let _ = ticks.send(tick);
            activator.activate();
        }
    }

    pub fn activate_all(&self) {
        self.operators.borrow().iter().for_each(|(_, activator)| activator.activate());
    }
}

pub(super) fn waker(activator: SyncActivator) -> Waker {
    struct Activate(SyncActivator);

    impl Wake for Activate {
        fn wake(self: Arc<Self>) {
            // A worker that has gone has nothing left to do.
            let _ = self.0.activate();
        }
    }

    Arc::new(Activate(activator)).into()
}
