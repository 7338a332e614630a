//! The one task of a process that writes its log.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesOrdered;
use futures::{FutureExt, StreamExt};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep_until};

use super::hedge::Uploader;
use super::segments::SegmentQueue;
use super::upload::{Durable, upload_segment};
use super::upload_model::UploadHistory;
use super::{LogSender, Message, Signals, Snapshot, WriteBatch};
use crate::budget::Budget;
use crate::checkpoint::{Acknowledgement, Adoption, Bases, CheckpointTracker, Reply, Rounds};
use crate::dfs::Dfs;
use crate::estimate::{RestoreEstimator, Size};
use crate::executor::Executor;
use crate::format::{BackendId, Base, CheckpointName, LogId, Marker, Outcome, STORED_OUTCOMES};
use crate::metrics::Recorder;
use crate::process::Process;
use crate::{Error, ErrorKind, Options, Result, protocol};

const MOST_IN_FLIGHT: usize = 16;
/// How long a change of the oldest retained checkpoint waits for a segment to record it, before it
/// gets one of its own.
const RETENTION_FLUSH_DELAY: Duration = Duration::from_secs(2);
/// How long a write batch that is due waits for those of the other backends, and for their marker.
const BATCH_GATHER_DELAY: Duration = Duration::from_millis(1);

/// What the writer has for the rest of the process.
pub(crate) enum Event {
    /// These are all the backends. Markers wait for a snapshot of what they restored.
    Adopt(Vec<(BackendId, Arc<str>)>),
    /// A snapshot is asked for, or else the log to replay has passed a bound.
    Materialize(Option<Reply<()>>),
    /// No marker will name this backend.
    Forget(BackendId),
    /// A durable object records that a checkpoint is given up, which frees something.
    Collect,
}

pub(crate) struct WriterSetup {
    pub log: LogId,
    pub writers: u32,
    /// Of earlier generations, oldest first.
    pub retained: VecDeque<CheckpointName>,
    /// Whether there is restored state to adopt.
    pub restored: bool,
    pub options: Options,
    pub signals: Arc<Signals>,
}

pub(crate) struct Writer {
    executor: Arc<Executor>,
    budget: Arc<Budget>,
    metrics: Arc<Recorder>,
    estimator: Arc<RestoreEstimator>,
    log: LogId,
    options: Options,
    uploader: Arc<Uploader>,
    signals: Arc<Signals>,
    own_inbox: LogSender,
    events: Box<dyn Fn(Event) + Send>,

    rounds: Rounds,
    segments: SegmentQueue,
    /// Yields in segment order, which is the only order in which anything may be acknowledged.
    in_flight: FuturesOrdered<BoxFuture<'static, Result<Durable>>>,
    tracker: CheckpointTracker,
    trouble: Option<Error>,

    adoption: Adoption,
    forgotten: Vec<BackendId>,
    bases: Bases,
    snapshot_requested: bool,
    /// The id of the last marker, and the snapshot that it names.
    last_marker: (u64, Option<u64>),
    /// The oldest retained checkpoint in the last object sent, and the base of that in the last one
    /// durable.
    sent_oldest_retained: Option<CheckpointName>,
    collected_base: Option<Base>,

    upload_history: UploadHistory,
    last_barrier_batch_at: Option<Instant>,
    flush_batches_at: Option<Instant>,
    flush_retention_at: Option<Instant>,
    closing: Option<Reply<()>>,
}

impl Writer {
    pub fn new(
        process: &Process,
        dfs: Dfs,
        WriterSetup { log, writers, retained, restored, options, signals }: WriterSetup,
        own_inbox: LogSender,
        events: impl Fn(Event) + Send + 'static,
    ) -> Self {
        let Process { executor, budget, metrics, estimator } = process.clone();
        let tracker = CheckpointTracker::new(process, log, writers, retained, &options);
        let upload_history = UploadHistory::new(estimator.lock().get_write_latency());
        signals.schedule.lock().model = upload_history.model;
        Self {
            segments: SegmentQueue::new(log, budget.log_object),
            uploader: Arc::new(Uploader::new(dfs, metrics.clone(), options.hedging)),
            sent_oldest_retained: tracker.oldest_retained(),
            executor,
            budget,
            metrics,
            estimator,
            log,
            options,
            signals,
            own_inbox,
            events: Box::new(events),
            rounds: Rounds::default(),
            in_flight: FuturesOrdered::new(),
            tracker,
            trouble: None,
            adoption: Adoption::new(restored),
            forgotten: Vec::new(),
            bases: Bases::new(restored),
            snapshot_requested: false,
            last_marker: (0, restored.then_some(0)),
            collected_base: None,
            upload_history,
            last_barrier_batch_at: None,
            flush_batches_at: None,
            flush_retention_at: None,
            closing: None,
        }
    }

    pub async fn run(mut self, mut inbox: UnboundedReceiver<Message>) -> Result<()> {
        // Recorded before the waiters are dropped, or they would only hear that the job is closed.
        self.serve(&mut inbox).await.inspect_err(|cause| self.executor.fail(cause.clone()))
    }

    async fn serve(&mut self, inbox: &mut UnboundedReceiver<Message>) -> Result<()> {
        loop {
            let timeout = self.tracker.next_timeout().map(|(at, _)| at);
            let timer = [timeout, self.flush_batches_at, self.flush_retention_at]
                .into_iter()
                .flatten()
                .min();
            tokio::select! {
                biased;
                Some(durable) = self.in_flight.next() => self.on_durable(durable?),
                Some(message) = inbox.recv() => self.on_message(message),
                () = sleep_until(timer.unwrap_or_else(Instant::now)), if timer.is_some() => {
                    self.on_timer();
                }
            }
            self.assemble_markers();
            while self.segments.is_due() && self.in_flight.len() < MOST_IN_FLIGHT {
                self.send();
            }
            if self.closing.is_some() && self.is_quiet() {
                if self.sent_oldest_retained == self.tracker.oldest_retained() {
                    let sealed =
                        protocol::seal_own(&self.uploader.dfs, self.log, self.segments.next);
                    let sealed = sealed.await;
                    let _ = self.closing.take().map(|reply| reply.send(sealed));
                    return Ok(());
                }
                self.send();
            }
        }
    }

    fn on_message(&mut self, message: Message) {
        match message {
            Message::Register { backend, operator, subtask, reply } => {
                let _ = reply.send(self.rounds.register(backend, operator, subtask));
            }
            Message::Restored(backend) => self.rounds.restored(backend),
            Message::WriteBatch { batch, is_requested } => {
                self.segments.push_batch(batch, None);
                if is_requested {
                    self.schedule_flush();
                }
            }
            Message::Barrier { id, partition, batch, waiter } => {
                if let Some(batch) = batch {
                    self.queue_barrier_batch(batch);
                }
                if self.tracker.wait(id, waiter) || partition.is_some() {
                    self.rounds.barrier(id, partition, self.bases.current);
                }
            }
            Message::Declined(backend, id) => self.rounds.declined(backend, id),
            Message::Finished(partition) => self.rounds.finished(partition),
            Message::Dropped { backend, changed_operator } => {
                if self.rounds.dropped(backend) {
                    changed_operator.into_iter().for_each(|name| self.adoption.require(name));
                    self.forget(backend);
                }
            }
            Message::Acknowledged(part) => self.acknowledge(part),
            Message::Materialize(reply) => {
                self.rounds.fix();
                (self.events)(Event::Materialize(Some(reply)));
            }
            Message::Snapshot(snapshot) => self.on_snapshot(snapshot),
            Message::Trouble(cause) => {
                // Retries go on, but no one should sit out a timeout to hear of a full disk.
                if cause.kind() == ErrorKind::Refused {
                    self.tracker.pending().into_iter().for_each(|id| self.give_up(id, &cause));
                }
                if self.trouble.replace(cause.clone()).is_none() {
                    tracing::warn!(%cause, "the log cannot be written; trying on");
                }
            }
            Message::Close(reply) => self.closing = Some(reply),
        }
    }

    fn on_timer(&mut self) {
        let now = Instant::now();
        if self.flush_batches_at.take_if(|at| *at <= now).is_some() {
            self.flush_batches();
        }
        if self.flush_retention_at.take_if(|at| *at <= now).is_some()
            && self.in_flight.len() < MOST_IN_FLIGHT
        {
            self.send();
        }
        while let Some((_, id)) = self.tracker.next_timeout().filter(|(at, _)| *at <= now) {
            let why = self.tracker.timed_out(id);
            let cause = match &self.trouble {
                Some(trouble) => Error::new(ErrorKind::Aborted, trouble).context(why),
                None => Error::new(ErrorKind::Aborted, why),
            };
            self.give_up(id, &cause);
        }
    }

    /// Deletes nothing: a marker that has been sent may still complete its checkpoint.
    fn give_up(&mut self, id: u64, cause: &Error) {
        self.tracker.fail(id, cause);
        self.rounds.abandon(id);
        self.segments.withdraw(id);
        self.adoption.withdraw(id);
    }

    fn assemble_markers(&mut self) {
        if self.adoption.is_due
            && let Some(backends) = self.rounds.get_final_backends()
        {
            self.adoption.is_due = false;
            (self.events)(Event::Adopt(backends));
        }
        for (id, round) in self.rounds.settle() {
            let round = match round {
                Ok(round) => round,
                Err(cause) => {
                    self.tracker.fail(id, &cause);
                    continue;
                }
            };
            let marker = Marker {
                id,
                time_ms: self.executor.now_ms(),
                base: round.base.unwrap_or(self.bases.current),
                partitions: round.partitions.into_values().collect(),
                required: Vec::new(),
            };
            self.last_marker = (id, marker.base.snapshot);
            self.publish_unnamed_snapshot();
            let barrier_at = self.last_barrier_batch_at.take().unwrap_or_else(Instant::now);
            self.signals.schedule.lock().record_barrier(barrier_at);
            self.adoption.admit(marker).into_iter().for_each(|m| self.segments.push_marker(m));
        }
    }

    /// A large write batch is split over parallel objects. It waits only briefly for its marker,
    /// which may wait for a sink or a slower operator.
    fn queue_barrier_batch(&mut self, batch: Arc<WriteBatch>) {
        self.segments.push_batch(batch, Some(2 * self.get_min_object_len()));
        self.last_barrier_batch_at = Some(Instant::now());
        self.flush_batches_at.get_or_insert(Instant::now() + BATCH_GATHER_DELAY);
    }

    fn schedule_flush(&mut self) {
        match self.budget.get_backend_count() {
            1 => self.flush_batches(),
            _ => _ = self.flush_batches_at.get_or_insert(Instant::now() + BATCH_GATHER_DELAY),
        }
    }

    /// Bytes below the schedule's minimum wait for a later object, which keeps the requests within
    /// their budget.
    fn flush_batches(&mut self) {
        if self.segments.queued_bytes >= self.get_min_object_len() {
            self.segments.flush();
        }
    }

    fn get_min_object_len(&self) -> usize {
        self.signals.schedule.lock().get_min_object_len()
    }

    fn send(&mut self) {
        self.sent_oldest_retained = self.tracker.oldest_retained();
        self.flush_retention_at = None;
        let mut pending = self.segments.pending(self.sent_oldest_retained);
        pending.header.history =
            self.metrics.history.lock().newest(STORED_OUTCOMES).map(Outcome::from).collect();
        self.bases.sent(&pending.header.markers);
        self.signals.schedule.lock().record_segment(Instant::now(), pending.footprint());
        let upload = upload_segment(
            pending,
            self.oldest_base(),
            self.upload_history.model,
            self.uploader.clone(),
            self.budget.clone(),
            self.own_inbox.clone(),
        );
        self.in_flight.push_back(upload.boxed());
    }

    fn on_durable(&mut self, durable: Durable) {
        let size = Size { stored: durable.size as f64, raw: durable.raw as f64, objects: 1.0 };
        self.estimator.lock().logged(size, !durable.acknowledgements.is_empty());
        self.bases.durable(self.segments.durable_count, size);
        self.segments.durable_count += 1;
        if self.trouble.take().is_some() {
            tracing::info!("the log is being written again");
        }
        self.measure_replay();
        let full_bytes = {
            let mut stats = self.metrics.stats.lock();
            stats.log_uploads += 1;
            stats.log_bytes_uploaded += durable.size;
            stats.snapshot_bytes + stats.replay_bytes
        };
        let markers = durable.acknowledgements.iter().map(Acknowledgement::id);
        self.tracker.stopwatch.durable(durable.size, markers, full_bytes);
        durable.acknowledgements.into_iter().for_each(|own| self.acknowledge(own));
        self.upload_history.record_upload(durable.footprint, durable.size, durable.upload_duration);
        self.signals.schedule.lock().model = self.upload_history.model;
        if durable.oldest_base != self.collected_base {
            self.collected_base = durable.oldest_base;
            (self.events)(Event::Collect);
        }
    }

    fn acknowledge(&mut self, part: Acknowledgement) {
        let before = self.oldest_base();
        let Some(parts) = self.tracker.acknowledge(part) else { return };
        self.adoption.hand_over(&parts).into_iter().for_each(|backend| self.forget(backend));
        if self.oldest_base().map(|base| base.snapshot) != before.map(|base| base.snapshot)
            && self.oldest_base() != Some(Base::default())
        {
            self.flush_retention_at.get_or_insert(Instant::now() + RETENTION_FLUSH_DELAY);
        }
    }

    fn on_snapshot(&mut self, snapshot: Snapshot) {
        if let Some(unopened) = snapshot.unopened {
            self.adoption.finish(unopened).into_iter().for_each(|m| self.segments.push_marker(m));
        } else {
            let replay_from = self.segments.replay_from(&snapshot.sequences, &self.forgotten);
            self.bases.advance(Base { snapshot: snapshot.number, replay_from });
            self.snapshot_requested = false;
            self.measure_replay();
            self.publish_unnamed_snapshot();
        }
        snapshot.replies.into_iter().for_each(|reply| drop(reply.send(Ok(()))));
    }

    /// A snapshot frees nothing until a checkpoint names it, so an idle job has to take one.
    fn publish_unnamed_snapshot(&self) {
        let (id, named) = self.last_marker;
        let next_id = if named == self.bases.current.snapshot { 0 } else { id.saturating_add(1) };
        self.signals.snapshot_awaits_checkpoint.store(next_id, Ordering::Relaxed);
    }

    fn measure_replay(&mut self) {
        let replay = self.bases.replay;
        self.estimator.update(|measured| measured.log = replay);
        let (bytes, objects) = (replay.stored as u64, replay.objects as u64);
        let mut stats = self.metrics.stats.lock();
        (stats.replay_bytes, stats.replay_objects) = (bytes, objects);
        drop(stats);
        let too_long =
            bytes > self.options.max_log_bytes.0 || objects > self.options.max_log_objects;
        if too_long && !std::mem::replace(&mut self.snapshot_requested, true) {
            (self.events)(Event::Materialize(None));
        }
    }

    fn forget(&mut self, backend: BackendId) {
        self.forgotten.push(backend);
        (self.events)(Event::Forget(backend));
    }

    /// `None` while the oldest retained checkpoint is an earlier generation's.
    fn oldest_base(&mut self) -> Option<Base> {
        let oldest_retained = self
            .tracker
            .oldest_retained()
            .filter(|f| f.generation == self.log.generation.number)?;
        self.bases.get_oldest(oldest_retained.id)
    }

    /// Whether every marker that was assembled is durable.
    fn is_quiet(&self) -> bool {
        self.in_flight.is_empty() && !self.adoption.holds_markers()
    }
}
