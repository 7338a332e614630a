//! Operators that take part in checkpoints.

mod context;
mod event_time;
mod inbox;
mod keyed;
mod sink;
mod stateful;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::mpsc::Receiver;

use timely::dataflow::operators::Capability;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::progress::frontier::MutableAntichain;
use timely::scheduling::Activator;

pub use context::Context;
pub use inbox::Batch;
pub(super) use keyed::WatermarkHold;
pub use sink::ToSink;
pub use stateful::Stateful;

use super::flow::OpenFlow;
use super::pace::Tick;
use super::shared::Shared;
use super::{Epoch, Flow};
use crate::Result;

type Builder<'scope> = OperatorBuilder<'scope, Epoch>;
type Frontiers = [MutableAntichain<Epoch>];

/// An operator's place in the sequence of epochs. It works through them one at a time, and leaves
/// later records in its inboxes, so that no checkpoint has a record from beyond its barrier.
struct Cursor {
    shared: Rc<Shared>,
    activator: Activator,
    epoch: Epoch,
    ticks: Receiver<Tick>,
    tick: Option<Tick>,
}

/// An operator that timely has, and that does nothing until it is [started](Self::start).
struct Unstarted<T> {
    cursor: Cursor,
    /// One for each output. The sources wait for the last, whose output carries no records.
    capabilities: Vec<Capability<Epoch>>,
    slot: Rc<RefCell<Option<T>>>,
}

impl<T: 'static> Unstarted<T> {
    /// Finishes `builder`. Once the operator is started, timely calls `turn` to schedule it.
    fn build<'scope>(
        flow: &Flow<'scope>,
        mut builder: Builder<'scope>,
        turn: fn(&mut T, &Frontiers) -> Result<()>,
    ) -> Self {
        flow.keep_pace_with(builder.new_output::<Vec<()>>().1);
        let shared = flow.shared.clone();
        let activator = flow.scope.activator_for(builder.operator_info().address);
        let (ticks, failure) = (shared.subscribe(activator.clone()), shared.failure.clone());
        let (mut capabilities, slot) = (Vec::new(), Rc::new(RefCell::new(None)));
        let operator = slot.clone();
        builder.build(|initial| {
            capabilities = initial;
            move |frontiers| {
                if let Some(operator) = &mut *operator.borrow_mut() {
                    // After an error the state may have half a record, and must not reach a barrier.
                    failure.note(failure.check().and_then(|()| turn(operator, frontiers)));
                }
            }
        });
        let cursor = Cursor { epoch: Epoch::default(), shared, activator, ticks, tick: None };
        Self { cursor, capabilities, slot }
    }

    fn start(mut self, flow: &OpenFlow, make: impl FnOnce(Cursor, Vec<Capability<Epoch>>) -> T) {
        self.cursor.epoch = flow.first_epoch();
        self.capabilities
            .iter_mut()
            .for_each(|capability| capability.downgrade(&self.cursor.epoch));
        *self.slot.borrow_mut() = Some(make(self.cursor, self.capabilities));
    }
}

impl Cursor {
    /// The current epoch's tick, once all its records have arrived.
    fn end(&mut self, frontiers: &Frontiers) -> Option<Tick> {
        self.tick = self.tick.or_else(|| self.ticks.try_recv().ok());
        self.tick.filter(|_| frontiers.iter().all(|frontier| !frontier.less_equal(&self.epoch)))
    }

    fn pass(&mut self, tick: Tick) {
        (self.epoch, self.tick) = (tick.epoch.next(tick.barrier), None);
    }
}
