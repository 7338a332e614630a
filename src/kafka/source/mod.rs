//! Reads a topic from the offsets in the checkpoint.

mod partitions;
mod reader;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rdkafka::ClientConfig;
use serde::{Deserialize, Serialize};

use super::Consumed;
use super::client::{DEFAULT_OUTAGE, not_running, spawn, spawn_check};
use crate::clock::millis;
use crate::connect::{DEFAULT_MAX_CLOCK_LEAD, Polled, Source, Start, Task};
use crate::options::check_duration;
use crate::state::Spec;
use crate::{Error, Result, Subtask};
use reader::{Batch, Reader};

/// How many batches the reader may be ahead of the worker.
const BATCHES_AHEAD: usize = 4;
/// The most checkpoints whose offsets wait to be reported. Only monitoring needs them.
const UNREPORTED: usize = 1000;

/// The next offset to read, by partition.
type Offsets = BTreeMap<i32, i64>;

type EventTime = Arc<dyn Fn(&Consumed) -> Option<u64> + Send + Sync>;

/// How far a partition has been read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    topic: String,
    partition: i32,
    next: i64,
    /// The earliest [`KafkaSource::start_at`] of any run, in milliseconds since the Unix epoch.
    start_at_ms: Option<u64>,
}

/// A [`Position`] as format 1 stored it.
#[derive(Serialize, Deserialize)]
struct PositionV1 {
    topic: String,
    partition: i32,
    next: i64,
}

/// One subtask's reader of a topic. Partition `p` belongs to subtask `p % count`.
///
/// It joins no consumer group, and reads only committed records unless `isolation.level` says
/// otherwise.
pub struct KafkaSource {
    settings: Settings,
    batches: Option<Receiver<Result<Batch>>>,
    offsets: Offsets,
    watermark: Option<u64>,
    is_caught_up: bool,
    unreported: VecDeque<(u64, Offsets)>,
    /// The newest complete checkpoint's offsets, until the reader takes them.
    to_report: Arc<Mutex<Option<Offsets>>>,
}

#[derive(Clone)]
struct Settings {
    config: ClientConfig,
    topic: String,
    start_at_ms: Option<u64>,
    until_end: bool,
    skip_expired: bool,
    event_time: EventTime,
    out_of_orderness: Duration,
    max_clock_lead: Duration,
    idle_timeout: Duration,
    discovery_interval: Duration,
    tolerated_outage: Duration,
}

impl KafkaSource {
    /// Reads `topic` from its beginning, without end. If `config` has a `group.id`, each complete
    /// checkpoint's offsets are committed to that group, for lag monitoring; they are never read.
    pub fn new(config: &ClientConfig, topic: impl Into<String>) -> Self {
        let settings = Settings {
            config: config.clone(),
            topic: topic.into(),
            start_at_ms: None,
            until_end: false,
            skip_expired: false,
            event_time: Arc::new(|consumed| consumed.record.timestamp),
            out_of_orderness: Duration::ZERO,
            max_clock_lead: DEFAULT_MAX_CLOCK_LEAD,
            idle_timeout: Duration::from_secs(10),
            discovery_interval: Duration::from_secs(5),
            tolerated_outage: DEFAULT_OUTAGE,
        };
        Self {
            settings,
            batches: None,
            offsets: Offsets::new(),
            watermark: None,
            is_caught_up: false,
            unreported: VecDeque::new(),
            to_report: Arc::default(),
        }
    }

    /// Starts each partition that the checkpoint does not have at its first record from this time
    /// on. For only new records, give the present: a later run keeps the first run's time, so it
    /// skips nothing in a partition that was added meanwhile.
    pub fn start_at(mut self, time: SystemTime) -> Self {
        self.settings.start_at_ms =
            Some(time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, millis));
        self
    }

    /// Finishes where the partitions ended when this run started.
    pub fn until_end(mut self) -> Self {
        self.settings.until_end = true;
        self
    }

    /// Goes on from a partition's oldest record if the restored offset has expired, in place of
    /// failing. The records between are lost to the job.
    pub fn skip_expired(mut self) -> Self {
        self.settings.skip_expired = true;
        self
    }

    /// A record's event time in milliseconds, in place of its Kafka timestamp.
    pub fn event_time(
        mut self,
        time: impl Fn(&Consumed) -> Option<u64> + Send + Sync + 'static,
    ) -> Self {
        self.settings.event_time = Arc::new(time);
        self
    }

    /// How far a record's event time may be behind the newest in its partition. Default zero.
    pub fn out_of_orderness(mut self, bound: Duration) -> Self {
        self.settings.out_of_orderness = bound;
        self
    }

    /// How far a record's event time may be ahead of the system's clock and still advance the
    /// watermark. Default 15 minutes.
    pub fn max_clock_lead(mut self, lead: Duration) -> Self {
        self.settings.max_clock_lead = lead;
        self
    }

    /// A partition that is read to its end, and has had no record for this long, stops holding the
    /// watermark back. Its next records may then be late. Default 10 seconds.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.settings.idle_timeout = timeout;
        self
    }

    /// How often to look for new partitions and idle ones. Default 5 seconds.
    pub fn discovery_interval(mut self, interval: Duration) -> Self {
        self.settings.discovery_interval = interval;
        self
    }

    /// How long Kafka may be unreachable before the job stops. Default 5 minutes, and at most 30
    /// seconds before its first answer.
    pub fn tolerated_outage(mut self, outage: Duration) -> Self {
        self.settings.tolerated_outage = outage;
        self
    }
}

impl Settings {
    fn check(&self, positions: &[Position]) -> Result<()> {
        check_duration("discovery_interval", self.discovery_interval)?;
        let topic = &self.topic;
        positions.iter().find(|position| position.topic != *topic).map_or(Ok(()), |stored| {
            Err(Error::incompatible(format_args!(
                "the checkpoint has offsets of topic {:?}, not {topic:?}: to read another topic, \
                 give the source another name, and drop the old one",
                stored.topic
            )))
        })
    }
}

fn owns(subtask: Subtask, partition: i32) -> bool {
    partition.unsigned_abs() % subtask.count == subtask.index
}

impl Source for KafkaSource {
    type Record = Consumed;
    type Position = Position;

    fn describe(&self) -> String {
        format!("Kafka topic {:?}", self.settings.topic)
    }

    fn add_migrations(positions: Spec<Position>) -> Spec<Position> {
        positions.migrate_from(|PositionV1 { topic, partition, next }| Position {
            topic,
            partition,
            next,
            start_at_ms: None,
        })
    }

    fn validate(&self, _: &Start, positions: &[Position]) -> Task<()> {
        let (settings, checked) = (self.settings.clone(), self.settings.check(positions));
        let description = self.describe();
        spawn_check(settings.tolerated_outage, move || {
            checked.clone()?;
            reader::check_topic(&settings).map_err(|cause| cause.context(&description))
        })
    }

    fn open(&mut self, start: &Start, positions: Vec<Position>) -> Result<()> {
        self.settings.check(&positions)?;
        let earlier = positions.iter().filter_map(|position| position.start_at_ms);
        self.settings.start_at_ms =
            self.settings.start_at_ms.map(|own| earlier.fold(own, u64::min));
        let own = positions.iter().filter(|position| owns(start.subtask, position.partition));
        self.offsets = own.map(|position| (position.partition, position.next)).collect();
        let reader = Reader::new(&self.settings, start.subtask, &self.offsets, &self.to_report)?;
        let ((sender, batches), waker) = (sync_channel(BATCHES_AHEAD), start.waker.clone());
        self.batches = Some(batches);
        spawn("tidelog-kafka-in", move || {
            reader.run(|batch| sender.send(batch).map(|()| waker.wake_by_ref()).is_ok());
        })
    }

    fn poll(&mut self, records: &mut Vec<Consumed>) -> Result<Polled> {
        let batch = match self.batches.as_ref().ok_or_else(not_running)?.try_recv() {
            Ok(batch) => batch?,
            Err(TryRecvError::Empty) => return Ok(Polled::Idle),
            Err(TryRecvError::Disconnected) => return Err(not_running()),
        };
        (self.offsets, self.watermark) = (batch.progress.offsets, batch.progress.watermark);
        self.is_caught_up = batch.progress.is_caught_up;
        records.extend(batch.records);
        Ok(if batch.progress.is_finished { Polled::Finished } else { Polled::Records })
    }

    fn watermark(&self) -> Option<u64> {
        self.watermark
    }

    fn is_caught_up(&self) -> bool {
        self.is_caught_up
    }

    fn positions(&mut self, id: u64) -> Result<Vec<Position>> {
        if self.unreported.len() == UNREPORTED {
            self.unreported.pop_front();
        }
        self.unreported.push_back((id, self.offsets.clone()));
        let Settings { ref topic, start_at_ms, .. } = self.settings;
        let position =
            |(&partition, &next)| Position { topic: topic.clone(), partition, next, start_at_ms };
        Ok(self.offsets.iter().map(position).collect())
    }

    fn complete(&mut self, id: u64) -> Result<()> {
        while let Some((_, offsets)) = self.unreported.pop_front_if(|(taken, _)| *taken <= id) {
            *self.to_report.lock() = Some(offsets);
        }
        Ok(())
    }
}

impl std::fmt::Debug for KafkaSource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "KafkaSource({:?})", self.settings.topic)
    }
}
