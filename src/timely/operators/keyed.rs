//! The loop of every stateful operator: records, then timers, then the end of the epoch.
//!
//! An epoch's timers fire before it ends, so that their output is ahead of the same watermark at
//! the next operator. A barrier or a stop interrupts a long series of them. The operator then holds
//! back the watermark of all that were built after it, until it has fired the rest.

use std::time::{Duration, Instant};

use futures::FutureExt;
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::channels::pushers::Output;
use timely::dataflow::operators::Capability;

use super::event_time::EventTimeTracker;
use super::inbox::Inbox;
use super::{Builder, Context, Cursor, Frontiers, Unstarted};
use crate::backend::Declarations;
use crate::codec::Key;
use crate::timely::flow::OpenFlow;
use crate::timely::pace::Tick;
use crate::timely::{Epoch, Flow, Stream};
use crate::{Result, block_on};

/// How long an operator fires timers while a barrier or a stop waits.
const MAX_BARRIER_DELAY: Duration = Duration::from_millis(20);
/// How long an operator runs before the worker's other work has a turn.
const TURN: Duration = Duration::from_millis(2);
/// How soon a backend that has no room is asked again.
const RETRY: Duration = Duration::from_millis(2);
/// Output is sent when there is this much, and at the end of a turn.
const OUTPUT_BATCH: usize = 1024;
/// How long a backend goes without cleanup while there is little to do.
const MAINTENANCE: Duration = Duration::from_millis(200);

/// Calls the user's logic once, with the next records of an epoch, and says whether there were
/// any. The flag says that all the epoch's records have arrived.
type Feed<K, O> = dyn FnMut(Epoch, bool, &mut Context<K, O>) -> Result<bool>;

/// The worker that it is for, and the highest watermark that its operator may take in this epoch.
pub(in crate::timely) type WatermarkHold = (u32, Option<u64>);

struct Operator<K: ?Sized, O> {
    cursor: Cursor,
    context: Context<K, O>,
    feed: Box<Feed<K, O>>,
    output: Output<Epoch, Vec<O>>,
    holds_in: Option<Inbox<WatermarkHold>>,
    holds_out: Output<Epoch, Vec<WatermarkHold>>,
    /// For the current epoch: those of the output and the holds, then the one that the sources wait for.
    capabilities: Vec<Capability<Epoch>>,
    /// The lowest hold that has arrived for the current epoch.
    upstream_hold: Option<Option<u64>>,
    /// The watermark up to which all timers have fired.
    fired_watermark: Option<u64>,
    /// How long timers have kept the next barrier or the stop waiting.
    barrier_delay: Duration,
    /// It has passed an epoch with timers left, and has not fired them all since.
    is_behind: bool,
    /// The last records have passed. No timer may make output that the last checkpoint lacks.
    is_drained: bool,
    /// The activation that is already arranged, so that they do not pile up.
    alarm: Option<Instant>,
    maintain_at: Instant,
}

pub(super) fn build<'scope, K: Key + ?Sized, O: 'static>(
    flow: &Flow<'scope>,
    mut builder: Builder<'scope>,
    name: String,
    declarations: Declarations,
    feed: Box<Feed<K, O>>,
) -> Result<Stream<'scope, O>> {
    let to_worker = Exchange::new(|(worker, _): &WatermarkHold| u64::from(*worker));
    let holds_in = flow.holds.take().map(|holds| Inbox::new(&mut builder, holds, to_worker));
    let ((output, stream), (holds_out, holds)) = (builder.new_output(), builder.new_output());
    flow.holds.replace(Some(holds));
    flow.shared.ending.undrained_operators.update(|count| count + 1);
    let (unstarted, subtask) = (Unstarted::build(flow, builder, Operator::turn), flow.subtask());
    let open = move |flow: &OpenFlow| {
        let mut backend = block_on(flow.job.subtask_backend::<K>(&name, subtask))?;
        backend.core.open_declared(&declarations)?;
        let event_time = EventTimeTracker::restore(&mut backend, &flow.watermark)?;
        unstarted.start(flow, |cursor, capabilities| Operator {
            cursor,
            context: Context::new(backend, event_time),
            feed,
            output,
            holds_in,
            holds_out,
            capabilities,
            upstream_hold: None,
            fired_watermark: None,
            barrier_delay: Duration::ZERO,
            is_behind: false,
            is_drained: false,
            alarm: None,
            maintain_at: Instant::now(),
        });
        Ok(())
    };
    flow.add_node(Box::new(open)).map(|()| stream)
}

impl<K: Key + ?Sized, O: 'static> Operator<K, O> {
    fn turn(&mut self, frontiers: &Frontiers) -> Result<()> {
        if self.cursor.shared.ending.has_ended.get() {
            self.capabilities.clear();
            return Ok(());
        }
        let started = Instant::now();
        if started >= self.maintain_at && !self.is_drained {
            let more = self.context.state.maintain()?;
            self.maintain_at = started + if more { RETRY } else { MAINTENANCE };
            if more {
                self.wake_after(RETRY);
            }
        }
        self.holds_in.iter_mut().for_each(Inbox::receive);
        let mut step_started = started;
        while self.step(frontiers, started + TURN)? {
            let now = Instant::now();
            if self.context.fired > 0 && self.is_urgent() {
                self.barrier_delay += now - step_started;
            }
            if now - started >= TURN {
                self.cursor.activator.activate();
                break;
            }
            step_started = now;
        }
        self.flush();
        if self.context.state.is_changed() {
            self.cursor.shared.note_change(self.cursor.epoch);
        }
        Ok(())
    }

    /// Does one small piece of work, and says whether there may be more.
    fn step(&mut self, frontiers: &Frontiers, turn_end: Instant) -> Result<bool> {
        let is_interrupted = self.barrier_delay >= MAX_BARRIER_DELAY;
        let end = self.cursor.end(frontiers);
        if !self.is_drained {
            // A write would block the worker. This holds the sources back instead.
            if self.context.state.ready().now_or_never().transpose()?.is_none() {
                self.wake_after(RETRY);
                return Ok(false);
            }
            self.context.timer_deadline = (!is_interrupted).then_some(turn_end);
            if self.call_logic(end.is_some())? {
                return Ok(true);
            }
            if !is_interrupted {
                self.fired_watermark = self.context.watermark();
                // Only the end of an epoch releases the operators that it has held back.
                if std::mem::take(&mut self.is_behind) {
                    self.cursor.shared.spontaneous_output.set(true);
                    self.downgrade_capabilities();
                }
            }
        }
        match end {
            Some(tick) => {
                if self.is_drained || !self.advance_watermark(tick) {
                    self.is_behind |= is_interrupted && !self.is_drained;
                    self.pass(tick)?;
                }
            }
            None => {
                if let Some(time) = self.context.next_timer.take() {
                    let wait = time.saturating_sub(self.context.state.now());
                    self.wake_after(Duration::from_millis(wait).min(MAINTENANCE));
                }
            }
        }
        Ok(end.is_some())
    }

    /// Says whether the logic had records or timers, so that it must be called again.
    fn call_logic(&mut self, is_whole: bool) -> Result<bool> {
        let context = &mut self.context;
        (context.fired, context.next_timer) = (0, None);
        let had_records = (self.feed)(self.cursor.epoch, is_whole, context)?;
        let had_timers = context.fired > 0;
        if had_timers && !context.output.is_empty() {
            self.cursor.shared.spontaneous_output.set(true);
        }
        if context.output.len() >= OUTPUT_BATCH {
            self.flush();
        }
        Ok(had_records || had_timers)
    }

    /// Whether a barrier or a stop waits for this operator.
    fn is_urgent(&self) -> bool {
        Some(self.cursor.epoch) <= self.cursor.shared.urgent_epoch.get()
    }

    /// Takes the epoch's watermark, as far as no hold is below it. Says whether it has risen.
    fn advance_watermark(&mut self, tick: Tick) -> bool {
        while let Some(holds) = self.holds_in.as_mut().and_then(|inbox| inbox.pop(tick.epoch)) {
            let watermarks = holds.into_iter().map(|(_, watermark)| watermark);
            self.upstream_hold = watermarks.chain(self.upstream_hold).min();
        }
        let watermark = self.upstream_hold.map_or(tick.watermark, |hold| hold.min(tick.watermark));
        self.context.event_time.advance(watermark)
    }

    fn pass(&mut self, tick: Tick) -> Result<()> {
        self.flush();
        let own_hold = self.is_behind.then_some(self.fired_watermark);
        let hold = self.upstream_hold.take().into_iter().chain(own_hold).min();
        let shared = &self.cursor.shared;
        if let Some(watermark) = hold.filter(|_| !self.is_drained) {
            let mut holds = (0..shared.subtask.count).map(|worker| (worker, watermark)).collect();
            self.holds_out.activate().give(&self.capabilities[1], &mut holds);
        }
        self.context.event_time.observe_job_watermark(tick.watermark);
        if tick.barrier {
            self.context.event_time.store(&mut self.context.state)?;
            // The pacer follows the outcome for the whole process.
            drop(self.context.state.checkpoint(tick.epoch.checkpoint));
        }
        if tick.barrier && !tick.is_stopping {
            self.barrier_delay = Duration::ZERO;
        }
        // At the end of input all timers fire first, unless the job is asked to stop.
        if tick.is_last && (hold.is_none() || tick.is_stopping) && !self.is_drained {
            self.is_drained = true;
            shared.ending.undrained_operators.update(|count| count - 1);
            shared.ending.has_unfired_timers.update(|has| has | hold.is_some());
        }
        self.cursor.pass(tick);
        self.downgrade_capabilities();
        Ok(())
    }

    /// The sources go on waiting while timers are left, or due timers would grow without bound.
    fn downgrade_capabilities(&mut self) {
        let count = self.capabilities.len() - usize::from(self.is_behind);
        let epoch = self.cursor.epoch;
        self.capabilities[..count].iter_mut().for_each(|capability| capability.downgrade(&epoch));
    }

    fn flush(&mut self) {
        let records = &mut self.context.output;
        let count = records.len();
        if count > 0 {
            self.output.activate().give(&self.capabilities[0], records);
            records.clear();
            records.reserve(count.min(2 * OUTPUT_BATCH));
            self.cursor.shared.note_change(self.cursor.epoch);
        }
    }

    fn wake_after(&mut self, delay: Duration) {
        let now = Instant::now();
        if self.alarm.is_none_or(|alarm| alarm <= now || now + delay < alarm) {
            self.alarm = Some(now + delay);
            self.cursor.activator.activate_after(delay);
        }
    }
}
