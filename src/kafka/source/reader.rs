//! The thread that owns a subtask's consumer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{Offset, TopicPartitionList};

use super::partitions::{Partitions, Progress};
use super::{Offsets, Settings, owns};
use crate::connect::WatermarkLimit;
use crate::kafka::Consumed;
use crate::kafka::client::{REQUEST_TIMEOUT, RetryPolicy, count_partitions, require};
use crate::{Error, Result, Subtask};

const BATCH_RECORDS: usize = 1024;
const BATCH_BYTES: usize = 1 << 20;
/// How long to wait for a record before seeing to the rest.
const WAIT: Duration = Duration::from_millis(50);

pub(super) struct Batch {
    pub records: Vec<Consumed>,
    /// After these records.
    pub progress: Progress,
}

pub(super) struct Reader {
    settings: Settings,
    subtask: Subtask,
    consumer: BaseConsumer,
    limit: WatermarkLimit,
    restored: Offsets,
    partitions: Partitions,
    /// Its other holder is the source, so it also shows when that is gone.
    to_report: Arc<Mutex<Option<Offsets>>>,
}

fn create_consumer(settings: &Settings) -> Result<BaseConsumer> {
    let required = [
        ("enable.auto.commit", "false"),
        ("auto.offset.reset", "error"),
        ("enable.partition.eof", "true"),
    ];
    let mut config = require(&settings.config, &required)?;
    // librdkafka wants a group even to assign partitions by hand. And after its queue was full
    // it would pause a partition for a second.
    for (name, default) in [("group.id", "tidelog"), ("fetch.queue.backoff.ms", "10")] {
        config.set(name, settings.config.get(name).unwrap_or(default));
    }
    Ok(config.create()?)
}

/// Checks the client's settings, and that the topic exists.
pub(super) fn check_topic(settings: &Settings) -> Result<()> {
    count_partitions(&create_consumer(settings)?, &settings.topic).map(drop)
}

impl Reader {
    pub fn new(
        settings: &Settings,
        subtask: Subtask,
        restored: &Offsets,
        to_report: &Arc<Mutex<Option<Offsets>>>,
    ) -> Result<Self> {
        Ok(Self {
            settings: settings.clone(),
            subtask,
            consumer: create_consumer(settings)?,
            limit: WatermarkLimit::new(settings.max_clock_lead),
            restored: restored.clone(),
            partitions: Partitions::default(),
            to_report: to_report.clone(),
        })
    }

    /// Reads until it fails or the source is dropped, which `send` tells by giving `false`.
    pub fn run(mut self, send: impl Fn(Result<Batch>) -> bool) {
        if let Err(cause) = self.read(&send) {
            send(Err(cause.context(format_args!("Kafka topic {:?}", self.settings.topic))));
        }
        self.report();
    }

    fn read(&mut self, send: &impl Fn(Result<Batch>) -> bool) -> Result<()> {
        let mut retries = RetryPolicy::new(self.settings.tolerated_outage);
        let (mut discover_at, mut sent) = (None, Progress::default());
        while Arc::strong_count(&self.to_report) > 1 {
            self.report();
            if sent.is_finished {
                std::thread::sleep(WAIT);
                continue;
            }
            if discover_at.is_none_or(|at| at <= Instant::now()) {
                let is_first = discover_at.is_none();
                if retries.attempt(|| self.discover(is_first))?.is_none() {
                    if is_first {
                        continue;
                    }
                    self.partitions.doubt_idleness();
                }
                // Also after a failure: one broker that is down must not stop the others' records.
                discover_at = Some(Instant::now() + self.settings.discovery_interval);
            }
            let records = self.poll()?;
            let progress = self.partitions.progress(self.settings.until_end);
            if progress != sent {
                sent = progress.clone();
                if !send(Ok(Batch { records, progress })) {
                    break;
                }
            }
        }
        Ok(())
    }

    fn poll(&mut self) -> Result<Vec<Consumed>> {
        let (mut records, mut bytes, now) = (Vec::new(), 0, Instant::now());
        let lag = u64::try_from(self.settings.out_of_orderness.as_millis()).unwrap_or(u64::MAX);
        for count in 0..BATCH_RECORDS {
            match self.consumer.poll(if count == 0 { WAIT } else { Duration::ZERO }) {
                None => break,
                Some(Ok(message)) => {
                    let read = Consumed::copy_of(&message);
                    let time =
                        (self.settings.event_time)(&read).and_then(|time| self.limit.admit(time));
                    let watermark = time.and_then(|time| time.checked_sub(lag)?.checked_sub(1));
                    bytes += read.record.size();
                    if self.partitions.read(read.partition, read.offset, watermark, now) {
                        records.push(read);
                    }
                }
                Some(Err(KafkaError::PartitionEOF(id))) if self.settings.until_end => {
                    self.partitions.advance(id, i64::MAX);
                }
                Some(Err(error)) => self.tolerate(error)?,
            }
            if bytes >= BATCH_BYTES {
                break;
            }
        }
        for element in self.consumer.position()?.elements() {
            if let Offset::Offset(next) = element.offset() {
                self.partitions.advance(element.partition(), next);
            }
        }
        Ok(records)
    }

    /// Lets pass only what is known to skip no records: librdkafka reports a batch that it cannot
    /// decode, and then goes on behind it.
    fn tolerate(&self, error: KafkaError) -> Result<()> {
        match error {
            KafkaError::PartitionEOF(_) => Ok(()),
            KafkaError::MessageConsumption(
                Code::AllBrokersDown
                | Code::BrokerTransportFailure
                | Code::OperationTimedOut
                | Code::RequestTimedOut
                | Code::Resolve
                | Code::UnknownPartition
                | Code::UnknownTopicOrPartition,
            ) => {
                tracing::warn!(%error, topic = self.settings.topic, "reading from Kafka is held up");
                Ok(())
            }
            KafkaError::MessageConsumption(Code::AutoOffsetReset) => Err(Error::damaged(
                "an offset that was to be read is gone: it has expired, or the topic was truncated \
                 or made anew. A restart names expired offsets",
            )),
            error => Err(error.into()),
        }
    }

    fn discover(&mut self, is_first: bool) -> Result<()> {
        let count = count_partitions(&self.consumer, &self.settings.topic)?;
        if is_first || !self.settings.until_end {
            let own = (0..count).filter(|&id| owns(self.subtask, id));
            let new: Vec<_> = own.filter(|&id| !self.partitions.contains(id)).collect();
            if let Some(id) = self.restored.keys().find(|&&id| is_first && id >= count) {
                return Err(Error::damaged(format_args!(
                    "the checkpoint has an offset of partition {id}, but there are only {count}"
                )));
            }
            self.assign(&new)?;
        }
        let (ids, now) = (Vec::from_iter(self.partitions.ids()), Instant::now());
        for (id, end) in self.look_up(&ids, Offset::End)? {
            self.partitions.note_end(id, end, self.settings.idle_timeout, now);
        }
        Ok(())
    }

    fn assign(&mut self, ids: &[i32]) -> Result<()> {
        let (oldest, ends) =
            (self.look_up(ids, Offset::Beginning)?, self.look_up(ids, Offset::End)?);
        let firsts = match self.settings.start_at_ms {
            Some(millis) => {
                self.look_up(ids, Offset::Offset(millis.try_into().unwrap_or(i64::MAX)))?
            }
            None => oldest.clone(),
        };
        let mut starts = Offsets::new();
        for &id in ids {
            let (Some(&oldest), Some(&end)) = (oldest.get(&id), ends.get(&id)) else {
                return Err(KafkaError::MetadataFetch(Code::OffsetNotAvailable).into());
            };
            let start = match self.restored.get(&id) {
                Some(&next) => self.resume(id, next, oldest)?,
                // The end was looked up first, so no record of that time can be before it.
                None => firsts.get(&id).copied().unwrap_or(end),
            };
            starts.insert(id, start);
        }
        if !starts.is_empty() {
            self.consumer.incremental_assign(&self.list(&starts)?)?;
        }
        for (id, start) in starts {
            let end = ends.get(&id).copied().filter(|_| self.settings.until_end);
            self.partitions.add(id, start, end, Instant::now());
        }
        Ok(())
    }

    fn resume(&self, id: i32, next: i64, oldest: i64) -> Result<i64> {
        if next < oldest {
            let lost = format!("offsets {next} to {} of partition {id} have expired", oldest - 1);
            if !self.settings.skip_expired {
                return Err(Error::damaged(format_args!(
                    "{lost} and were never read: to go on without them, use `skip_expired`"
                )));
            }
            tracing::warn!(topic = self.settings.topic, "{lost} and are skipped");
        }
        Ok(next.max(oldest))
    }

    /// The offsets at an end or a time, of those partitions that have one.
    fn look_up(&self, ids: &[i32], at: Offset) -> Result<Offsets> {
        let (mut list, mut offsets) = (TopicPartitionList::new(), Offsets::new());
        if ids.is_empty() {
            return Ok(offsets);
        }
        ids.iter().try_for_each(|&id| list.add_partition_offset(&self.settings.topic, id, at))?;
        for element in self.consumer.offsets_for_times(list, REQUEST_TIMEOUT)?.elements() {
            element.error()?;
            if let Offset::Offset(offset) = element.offset() {
                offsets.insert(element.partition(), offset);
            }
        }
        Ok(offsets)
    }

    fn list(&self, offsets: &Offsets) -> Result<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for (&id, &offset) in offsets {
            list.add_partition_offset(&self.settings.topic, id, Offset::Offset(offset))?;
        }
        Ok(list)
    }

    fn report(&self) {
        let offsets = self.to_report.lock().take().filter(|offsets| !offsets.is_empty());
        if let Some(offsets) = offsets
            && self.settings.config.get("group.id").is_some()
        {
            let commit = |list| Ok(self.consumer.commit(&list, CommitMode::Async)?);
            if let Err(cause) = self.list(&offsets).and_then(commit) {
                tracing::warn!(%cause, "offsets were not reported to Kafka");
            }
        }
    }
}
