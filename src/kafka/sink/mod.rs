//! Keeps output in the checkpoint, and writes it in a transaction once that is complete.

mod committer;
mod session;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Sender, channel};
use std::task::Waker;
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::ready;
use rdkafka::ClientConfig;

use super::Record;
use super::client::{DEFAULT_OUTAGE, not_running, require, spawn, spawn_check};
use crate::connect::{Committed, Pending, Sink, Start, Task};
use crate::options::within;
use crate::{ByteSize, Error, Result};
use committer::Committer;

/// The rest of the limit on operator state is for the records that are under way when a sink fills.
const MOST_PENDING: ByteSize = ByteSize::mib(128);

type Work = Box<dyn FnOnce(&mut Committer) + Send>;

/// One subtask's exactly-once writer to a topic, for consumers that read only committed records.
pub struct KafkaSink {
    settings: Settings,
    max_pending: ByteSize,
    max_record_bytes: usize,
    batch: Vec<Record>,
    /// The size of the records that this run has written and not committed.
    pending_bytes: Arc<AtomicUsize>,
    /// It holds one piece at most, since the driver waits for each.
    work: Option<Sender<Work>>,
    waker: Waker,
    restored_id: Option<u64>,
}

#[derive(Clone)]
struct Settings {
    config: ClientConfig,
    topic: String,
    name: String,
    offsets_retention: Duration,
    forgotten: Forgotten,
    tolerated_outage: Duration,
}

/// What to do with a restored checkpoint's output when Kafka may have forgotten whether it was
/// committed. See [`KafkaSink::offsets_retention`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Forgotten {
    /// Stop the job.
    #[default]
    Fail,
    /// Write it, perhaps for the second time.
    Repeat,
    /// Leave it out. That is right if the job had stopped cleanly.
    Skip,
}

impl KafkaSink {
    /// Writes to `topic`, which must exist. `name` begins its transactional ids and the names of
    /// its consumer groups: keep it across restarts. Any other job that uses it is refused.
    pub fn new(config: &ClientConfig, topic: impl Into<String>, name: impl Into<String>) -> Self {
        let settings = Settings {
            config: config.clone(),
            topic: topic.into(),
            name: name.into(),
            offsets_retention: Duration::from_secs(7 * 24 * 3600),
            forgotten: Forgotten::default(),
            tolerated_outage: DEFAULT_OUTAGE,
        };
        Self {
            settings,
            max_pending: ByteSize::mib(32),
            max_record_bytes: 0,
            batch: Vec::new(),
            pending_bytes: Arc::default(),
            work: None,
            waker: Waker::noop().clone(),
            restored_id: None,
        }
    }

    /// Holds the sources back while this much output is not committed, counting 120 bytes more for
    /// each record. At most 128 MiB. Default 32 MiB.
    pub fn max_pending(mut self, bytes: ByteSize) -> Self {
        self.max_pending = bytes;
        self
    }

    /// The brokers' `offsets.retention.minutes`, 7 days by default, and what to do when restoring
    /// an older checkpoint than that. The record of a commit is a group's offset, and expires so.
    pub fn offsets_retention(mut self, retention: Duration, forgotten: Forgotten) -> Self {
        (self.settings.offsets_retention, self.settings.forgotten) = (retention, forgotten);
        self
    }

    /// How long Kafka may be unreachable before the job stops. Default 5 minutes, and at most 30
    /// seconds before its first answer.
    pub fn tolerated_outage(mut self, outage: Duration) -> Self {
        self.settings.tolerated_outage = outage;
        self
    }

    /// Returns the size of the largest record that the client sends.
    fn check_settings(&self) -> Result<usize> {
        within("max_pending", self.max_pending, ByteSize(1), MOST_PENDING)?;
        within("the length of a Kafka sink's name", self.settings.name.len(), 1, 200)?;
        let config = require(&self.settings.config, &[("transactional.id", &self.settings.name)])?;
        config.create_native_config()?.get("message.max.bytes")?.parse().map_err(Error::invalid)
    }

    /// Has the committer's thread make `attempt` until it succeeds or is given up.
    fn persist<T: Send + 'static>(
        &self,
        mut attempt: impl FnMut(&mut Committer) -> Result<T> + Send + 'static,
    ) -> Task<T> {
        let (reply, outcome) = oneshot::channel();
        let work = move |committer: &mut Committer| {
            while !reply.is_canceled() {
                if let Some(outcome) = committer.attempt(&mut attempt).transpose() {
                    let _ = reply.send(outcome);
                    return;
                }
            }
        };
        // Without a thread the work is dropped, and its reply with it.
        let _ = self.work.as_ref().map(|thread| thread.send(Box::new(work)));
        outcome.map(|outcome| outcome.unwrap_or_else(|_| Err(not_running()))).boxed()
    }
}

impl Sink for KafkaSink {
    type Record = Record;
    type Staged = Vec<Record>;

    fn describe(&self) -> String {
        let Settings { topic, name, .. } = &self.settings;
        format!("Kafka topic {topic:?} under the name {name:?}")
    }

    fn describe_exclusive_resource(&self) -> String {
        let Settings { config, name, .. } = &self.settings;
        let brokers = config.get("bootstrap.servers").unwrap_or_default();
        format!("Kafka transactions named {name:?} at {brokers:?}")
    }

    fn validate(&self, start: &Start, _: &[Pending<Vec<Record>>]) -> Task<Vec<Committed>> {
        if !start.run.is_preview() {
            // `committed` is about to do the same.
            return ready(Ok(Vec::new())).boxed();
        }
        let (checked, committer) = (self.check_settings(), Committer::new(&self.settings, start));
        spawn_check(self.settings.tolerated_outage, move || {
            checked.clone()?;
            committer.read_committed().map_err(|cause| committer.add_topic(cause))
        })
    }

    fn open(&mut self, start: &Start) -> Result<()> {
        self.max_record_bytes = self.check_settings()?;
        self.waker = start.waker.clone();
        self.restored_id = start.restored.map(|restored| restored.name.id);
        let (mut committer, (sender, work)) = (Committer::new(&self.settings, start), channel());
        self.work = Some(sender);
        spawn("tidelog-kafka-out", move || work.iter().for_each(|work| work(&mut committer)))
    }

    fn is_ready(&mut self) -> Result<bool> {
        Ok((self.pending_bytes.load(Relaxed) as u64) < self.max_pending.0)
    }

    /// Refuses now what librdkafka would refuse later: once in a complete checkpoint, a record that
    /// cannot be written stops every later run.
    fn write(&mut self, record: Record) -> Result<()> {
        let (size, limit) = (record.size(), self.max_record_bytes);
        if size > limit {
            return Err(Error::invalid(format_args!(
                "a record for Kafka topic {:?} takes {size} bytes, and message.max.bytes is {limit}",
                self.settings.topic
            )));
        }
        self.pending_bytes.fetch_add(size, Relaxed);
        self.batch.push(record);
        Ok(())
    }

    fn stage(&mut self) -> Task<Option<Vec<Record>>> {
        ready(Ok(Some(std::mem::take(&mut self.batch)).filter(|batch| !batch.is_empty()))).boxed()
    }

    fn commit(&mut self, batches: &[Pending<Vec<Record>>]) -> Task<()> {
        let own = batches.iter().filter(|batch| Some(batch.checkpoint) > self.restored_id);
        let size: usize = own.flat_map(|batch| &batch.staged).map(Record::size).sum();
        let (pending_bytes, waker) = (self.pending_bytes.clone(), self.waker.clone());
        let batches = batches.to_vec();
        self.persist(move |committer| {
            committer.commit(&batches)?;
            pending_bytes.update(Relaxed, Relaxed, |pending| pending.saturating_sub(size));
            waker.wake_by_ref();
            Ok(())
        })
    }

    fn committed(&mut self) -> Task<Vec<Committed>> {
        self.persist(Committer::take_over)
    }

    /// Nothing is staged outside the checkpoint.
    fn discard(&mut self) -> Task<()> {
        ready(Ok(())).boxed()
    }
}

impl std::fmt::Debug for KafkaSink {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "KafkaSink({:?})", self.settings.topic)
    }
}
