//! Transactional sinks.

use std::task::Waker;

use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Capability;

use super::inbox::Inbox;
use super::{Builder, Cursor, Frontiers, Unstarted};
use crate::backend::Declarations;
use crate::connect::{Sink, SinkDriver, Start};
use crate::job::{PreparedJob, Preview};
use crate::state::States;
use crate::timely::flow::{Node, OpenFlow};
use crate::timely::shared::waker;
use crate::timely::{Epoch, Flow, Stream};
use crate::{Result, block_on};

/// Ends a stream in a [`Sink`].
pub trait ToSink<'scope, D> {
    /// Writes each record exactly once: it is committed when its checkpoint is complete. Every
    /// worker has an instance of `sink`, which gets that worker's records.
    fn to_sink<S>(self, flow: &Flow<'scope>, name: &str, sink: S) -> Result<()>
    where
        S: Sink<Record = D> + 'static;
}

impl<'scope, D: 'static> ToSink<'scope, D> for Stream<'scope, D> {
    fn to_sink<S>(self, flow: &Flow<'scope>, name: &str, sink: S) -> Result<()>
    where
        S: Sink<Record = D> + 'static,
    {
        // All that can fail comes first, since timely panics if an operator is left unfinished.
        let (mut declarations, description) = (Declarations::new(), sink.describe());
        SinkDriver::<S>::open_states(&mut States::declared(&mut declarations))?;
        flow.declare(
            name,
            &declarations,
            &format!("a sink that writes {description:?}"),
            String::new(),
        )?;
        flow.declare_output(&sink.describe_exclusive_resource())?;
        let mut builder = Builder::new(name.to_owned(), flow.scope);
        let inbox = Inbox::new(&mut builder, self, Pipeline);
        let address = builder.operator_info().address.to_vec();
        let waker = waker(flow.scope.worker().sync_activator_for(address));
        let unstarted = Unstarted::build(flow, builder, Operator::turn);
        let ending = &flow.shared.ending;
        [&ending.sinks, &ending.unsettled_sinks].iter().for_each(|count| count.update(|n| n + 1));
        let name = name.to_owned();
        flow.add_node(Box::new(SinkNode { name, sink, declarations, inbox, waker, unstarted }))
    }
}

struct SinkNode<S: Sink> {
    name: String,
    sink: S,
    declarations: Declarations,
    inbox: Inbox<S::Record>,
    waker: Waker,
    unstarted: Unstarted<Operator<S>>,
}

impl<S: Sink<Record: 'static> + 'static> Node for SinkNode<S> {
    fn validate(&self, preview: &Preview, prepared: &mut PreparedJob) -> Result<()> {
        let subtask = self.unstarted.cursor.shared.subtask;
        let start = Start::new(&preview.run, &self.name, subtask, self.waker.clone());
        let get_later_preview = async || prepared.preview().await;
        block_on(SinkDriver::validate(
            &self.sink,
            preview,
            &self.declarations,
            &start,
            get_later_preview,
        ))
        .map_err(|cause| cause.context(format_args!("sink {:?}", self.name)))
    }

    fn open(self: Box<Self>, flow: &OpenFlow) -> Result<()> {
        let Self { name, sink, inbox, waker, unstarted, .. } = *self;
        let subtask = unstarted.cursor.shared.subtask;
        let driver = block_on(SinkDriver::open(&flow.job, &name, subtask, sink, waker))?;
        unstarted.start(flow, |cursor, mut capabilities| Operator {
            cursor,
            inbox,
            driver,
            credit: capabilities.pop(),
            is_settled: false,
        });
        Ok(())
    }
}

struct Operator<S: Sink> {
    cursor: Cursor,
    inbox: Inbox<S::Record>,
    driver: SinkDriver<S>,
    /// The sources wait for this. It stays behind while the sink is full, but records and barriers
    /// still go in, since it may take a checkpoint to make room.
    credit: Option<Capability<Epoch>>,
    /// As the worker's count of unsettled sinks has it.
    is_settled: bool,
}

impl<S: Sink<Record: 'static>> Operator<S> {
    fn turn(&mut self, frontiers: &Frontiers) -> Result<()> {
        self.driver.poll()?;
        if self.cursor.shared.ending.has_ended.get() {
            self.credit.take_if(|_| self.driver.is_settled());
            return Ok(());
        }
        self.inbox.receive();
        loop {
            while let Some(records) = self.inbox.pop(self.cursor.epoch) {
                records.into_iter().try_for_each(|record| self.driver.write(record))?;
            }
            let Some(tick) = self.cursor.end(frontiers) else { break };
            if tick.barrier {
                self.driver.barrier(tick.epoch.checkpoint)?;
            }
            self.cursor.pass(tick);
        }
        if let Some(credit) = &mut self.credit
            && self.driver.is_ready()?
        {
            credit.downgrade(&self.cursor.epoch);
        }
        let was_settled = std::mem::replace(&mut self.is_settled, self.driver.is_settled());
        let unsettled = &self.cursor.shared.ending.unsettled_sinks;
        unsettled.update(|count| count + usize::from(was_settled) - usize::from(self.is_settled));
        Ok(())
    }
}
