//! What a worker does between two steps of its dataflow.

use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use timely::Bincode;
use timely::communication::{Pull, Push};
use timely::worker::Worker;

use super::checkpoints::Checkpoints;
use super::leader::Leader;
use super::reports::{Promise, Report, Reports, Status};
use super::window::Window;
use super::{Checkpoint, HEARTBEAT, Input, Message, Settings, StoredWatermark, Tick};
use crate::connect::Polled;
use crate::timely::Epoch;
use crate::timely::flow::OpenFlow;
use crate::timely::shared::Shared;
use crate::{Job, Result};

/// Records read from one source between two steps: few enough to stay in the processor's cache.
const BATCH: usize = 1024;
/// How often a source that had nothing is asked again.
const IDLE_POLL: Duration = Duration::from_millis(2);
/// How often operators run without input, to clean up and to look at the clock.
const UPKEEP: Duration = Duration::from_millis(250);

pub(in crate::timely) struct Pacer<'a> {
    job: Job,
    shared: Rc<Shared>,
    settings: &'a Settings,
    inputs: Vec<Box<dyn Input>>,
    to_all: Box<dyn Push<Bincode<Message>>>,
    from_all: Box<dyn Pull<Bincode<Message>>>,

    /// The open epoch, and when it is to end.
    epoch: Epoch,
    due: Option<Instant>,
    window: Window,
    stopping: bool,
    reported: Option<Status>,
    announced_need: u64,
    upkeep_at: Instant,

    reports: Reports,
    /// The first one shows that all workers have opened their backends.
    last_tick: Option<Tick>,
    stored: StoredWatermark,
    checkpoints: Option<Checkpoints>,
    leader: Option<Leader>,

    has_reported_drained: bool,
    awaits_settling: bool,
    has_unfired_timers: bool,
}

impl<'a> Pacer<'a> {
    /// No operator has this address, so activating it only ends the worker's sleep.
    pub const ADDRESS: [usize; 1] = [usize::MAX];

    pub fn new(
        worker: &Worker,
        shared: Rc<Shared>,
        flow: OpenFlow,
        settings: &'a Settings,
        observer: SyncSender<Checkpoint>,
    ) -> Result<Self> {
        let (to_all, from_all) = worker.broadcast(worker.new_identifier(), Self::ADDRESS.into());
        let (subtask, epoch, now) = (shared.subtask, flow.first_epoch(), Instant::now());
        let OpenFlow { job, watermark: stored, inputs } = flow;
        let is_first_here = subtask.index.is_multiple_of(settings.workers);
        let has_peers = subtask.count > settings.workers;
        let create_leader = || {
            let (options, processes) =
                (settings.checkpoints.clone(), subtask.count / settings.workers);
            let has_sinks = shared.ending.sinks.get() > 0;
            Leader::new(options, epoch.checkpoint, processes, subtask.count, has_sinks)
        };
        let leader = (subtask.index == 0).then(create_leader).transpose()?;
        Ok(Self {
            job,
            shared,
            settings,
            inputs: inputs.into_inner(),
            to_all,
            from_all,
            epoch,
            due: Some(now),
            window: Window::new(settings.pacing.clone()),
            stopping: false,
            reported: None,
            announced_need: 0,
            upkeep_at: now,
            reports: Reports::new(worker.peers(), epoch, stored.watermark),
            last_tick: None,
            stored,
            checkpoints: is_first_here.then(|| Checkpoints::new(observer, has_peers)),
            leader,
            has_reported_drained: false,
            awaits_settling: false,
            has_unfired_timers: false,
        })
    }

    pub fn has_ended(&self) -> bool {
        self.shared.ending.has_ended.get()
    }

    pub fn was_stopped(&self) -> bool {
        self.has_unfired_timers || self.last_tick.is_some_and(|tick| tick.has_more)
    }

    /// Does all that is due, and says for how long the worker may sleep.
    pub fn step(&mut self) -> Result<Duration> {
        let now = Instant::now();
        while let Some(message) = self.from_all.recv() {
            if !self.has_ended() {
                self.on_message(message.payload, now)?;
            }
        }
        self.inputs.iter_mut().try_for_each(|input| input.follow())?;
        if self.has_ended() {
            return Ok(HEARTBEAT);
        }
        self.stopping |= self.settings.stop.load(Ordering::Relaxed);
        let pause = self.read(now)?;
        self.end_epoch_if_due(now)?;
        self.announce();
        self.lead(now)?;
        if now >= self.upkeep_at {
            self.upkeep_at = now + UPKEEP;
            self.shared.activate_all();
        }
        let leader = self.leader.as_ref().filter(|_| self.last_tick.is_some());
        let wakes = self.due.into_iter().chain(leader.and_then(Leader::wake_at));
        Ok(wakes.map(|at| at.saturating_duration_since(now)).fold(pause, Duration::min))
    }

    fn on_message(&mut self, message: Message, now: Instant) -> Result<()> {
        if let Some(leader) = &mut self.leader {
            leader.on_message(&message, now)?;
        }
        match message {
            Message::Report(report) => self.on_report(report, now)?,
            Message::Durable(part) => {
                if self.checkpoints.is_some() && part.writer() != self.job.writer() {
                    self.job.acknowledge(part)?;
                }
            }
            Message::End => {
                self.inputs.iter_mut().for_each(|input| input.close());
                self.shared.ending.has_ended.set(true);
                self.shared.activate_all();
            }
            Message::Drained { has_unfired_timers } => {
                self.has_unfired_timers |= has_unfired_timers
            }
            Message::Settle => self.awaits_settling = true,
            Message::Needs(_) | Message::Complete(_) | Message::Failed(..) | Message::Settled => {}
        }
        Ok(())
    }

    fn on_report(&mut self, report: Report, now: Instant) -> Result<()> {
        self.stopping |= report.status.stopping;
        // This worker has followed all the sender's earlier reports, so it is at most one behind.
        if report.epoch.next(report.barrier) > self.epoch {
            self.end_epoch(report.barrier, now)?;
        }
        self.reports.push(report);
        while let Some(tick) = self.reports.next_tick() {
            self.on_tick(tick, now)?;
        }
        Ok(())
    }

    fn on_tick(&mut self, tick: Tick, now: Instant) -> Result<()> {
        self.last_tick = Some(tick);
        let pending = self.stored.on_tick(&tick)?;
        if let Some((checkpoints, pending)) = self.checkpoints.as_mut().zip(pending) {
            checkpoints.follow(pending, now);
        }
        self.shared.publish(tick);
        Ok(())
    }

    /// Gives each source a turn, and says how soon they want the next.
    fn read(&mut self, now: Instant) -> Result<Duration> {
        self.window.release(|epoch| !self.shared.probe.less_equal(epoch), now);
        // Equal shares, so that no source starves another.
        let unfinished = self.inputs.iter().filter(|input| !input.is_finished()).count();
        let share = self.window.room().div_ceil(unfinished.max(1));
        let (record_limit, mut pause) = (share.min(BATCH), HEARTBEAT);
        if self.stopping || self.last_tick.is_none() || record_limit == 0 {
            return Ok(pause);
        }
        for input in self.inputs.iter_mut().filter(|input| !input.is_finished()) {
            let (records, polled) = input.read(record_limit, now)?;
            self.window.add(records);
            if polled == Polled::Idle {
                pause = pause.min(IDLE_POLL);
            } else {
                pause = Duration::ZERO;
                self.shared.note_change(self.epoch);
                self.due.get_or_insert(now + self.settings.pacing.epoch_time);
            }
        }
        Ok(pause)
    }

    fn status(&self) -> Status {
        let idle_timeout = self.settings.pacing.idle_timeout;
        let promises = self.inputs.iter().map(|input| input.promise(idle_timeout));
        Status {
            promise: promises.fold(Promise::Finished, Promise::merge),
            has_more: self.inputs.iter().any(|input| !input.is_finished()),
            stopping: self.stopping,
        }
    }

    fn end_epoch_if_due(&mut self, now: Instant) -> Result<()> {
        if self.shared.spontaneous_output.take() || self.reported != Some(self.status()) {
            self.due.get_or_insert(now + self.settings.pacing.epoch_time);
        }
        if self.window.is_epoch_full() || self.due.is_some_and(|due| due <= now) {
            self.end_epoch(false, now)?;
        }
        Ok(())
    }

    fn end_epoch(&mut self, barrier: bool, now: Instant) -> Result<()> {
        let (epoch, status) = (self.epoch, self.status());
        self.inputs.iter_mut().try_for_each(|input| input.end_epoch(epoch, barrier))?;
        self.window.end(epoch, now);
        (self.epoch, self.due, self.reported) = (epoch.next(barrier), None, Some(status));
        if let Some(checkpoints) = self.checkpoints.as_mut().filter(|_| barrier) {
            checkpoints.on_barrier(now);
        }
        let worker = self.shared.subtask.index as usize;
        self.send(Message::Report(Report { worker, epoch, barrier, status }));
        Ok(())
    }

    fn announce(&mut self) {
        let needed = self.shared.needed_checkpoint.get();
        if std::mem::replace(&mut self.announced_need, needed) < needed {
            self.send(Message::Needs(needed));
        }
        let ending = &self.shared.ending;
        let is_drained = self.last_tick.is_some_and(|tick| tick.is_last)
            && ending.undrained_operators.get() == 0;
        if is_drained && !std::mem::replace(&mut self.has_reported_drained, true) {
            let has_unfired_timers = ending.has_unfired_timers.get();
            self.to_all.send(Message::Drained { has_unfired_timers }.into());
        }
        if ending.unsettled_sinks.get() == 0 && std::mem::take(&mut self.awaits_settling) {
            self.to_all.send(Message::Settled.into());
        }
        if let Some(checkpoints) = &mut self.checkpoints {
            checkpoints.poll(&self.shared.waker, |message| self.to_all.send(message.into()));
        }
    }

    fn lead(&mut self, now: Instant) -> Result<()> {
        let (Some(leader), Some(_)) = (&mut self.leader, self.last_tick) else { return Ok(()) };
        if let Some(message) = leader.advance() {
            self.send(message);
        } else if leader.starts_checkpoint(now)? {
            self.end_epoch(true, now)?;
        }
        Ok(())
    }

    fn send(&mut self, message: Message) {
        self.to_all.send(message.into());
    }
}
