//! One subtask's transactions.
//!
//! Each also commits its checkpoint's id as the offset of a consumer group: the subtask's *mark*.
//! A session first fences every earlier producer of the subtask, which settles their transactions,
//! and only then reads the mark. So whoever holds the transactional id knows exactly what has been
//! committed, and a zombie that takes it back can only do work that was due anyway.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseProducer, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientContext, Offset, TopicPartitionList};

use super::Settings;
use crate::kafka::Record;
use crate::kafka::client::REQUEST_TIMEOUT;
use crate::{Error, Result};

/// librdkafka's default `transaction.timeout.ms`.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(60);
/// How often subtask 0 writes the owner's mark again, so that it does not expire.
const OWNER_REFRESH_INTERVAL: Duration = Duration::from_secs(600);
const POLL: Duration = Duration::from_millis(1);

/// An offset has 63 bits, so the owner's mark is its lineage without the lowest bit.
fn to_mark(lineage: u64) -> u64 {
    lineage >> 1
}

pub(super) fn is_mark_of(mark: u64, lineage: u64) -> bool {
    mark == to_mark(lineage)
}

/// A consumer group whose offset in the topic's partition 0 is a checkpoint's id, or a lineage.
pub(super) struct Mark {
    pub consumer: BaseConsumer,
    topic: String,
}

impl Mark {
    /// What any subtask of any lineage committed last. It only shows that there is output.
    pub fn of_sink(settings: &Settings) -> Result<Self> {
        Self::new(settings, &settings.name, "read_uncommitted")
    }

    /// The lineage that owns the sink's name.
    pub fn of_owner(settings: &Settings, isolation: &str) -> Result<Self> {
        Self::new(settings, &format!("{}-owner", settings.name), isolation)
    }

    /// Read committed, it waits for any open transaction that would move it.
    pub fn of_subtask(settings: &Settings, owner: Owner, isolation: &str) -> Result<Self> {
        let group = format!("{}-{:016x}-{}", settings.name, owner.lineage, owner.subtask);
        Self::new(settings, &group, isolation)
    }

    fn new(settings: &Settings, group: &str, isolation: &str) -> Result<Self> {
        let mut config = settings.config.clone();
        config.set("group.id", group).set("isolation.level", isolation);
        config.set("enable.auto.commit", "false");
        Ok(Self { consumer: config.create()?, topic: settings.topic.clone() })
    }

    pub fn read(&self) -> Result<Option<u64>> {
        let found = self.consumer.committed_offsets(self.at(Offset::Invalid)?, REQUEST_TIMEOUT)?;
        let element = found.find_partition(&self.topic, 0);
        let element = element.ok_or(KafkaError::OffsetFetch(Code::UnknownPartition))?;
        element.error()?;
        Ok(element.offset().to_raw().and_then(|offset| offset.try_into().ok()))
    }

    fn write(&self, producer: &BaseProducer<FirstFailure>, checkpoint: u64) -> Result<()> {
        let offsets = self.at(Offset::Offset(checkpoint.try_into().map_err(Error::invalid)?))?;
        let group = self.consumer.group_metadata();
        let group = group.ok_or_else(|| Error::invalid("a mark has no consumer group"))?;
        Ok(producer.send_offsets_to_transaction(&offsets, &group, REQUEST_TIMEOUT)?)
    }

    fn at(&self, offset: Offset) -> Result<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(&self.topic, 0, offset)?;
        Ok(list)
    }
}

/// Who staged a batch. Among one owner's batches, checkpoint ids only rise.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Owner {
    pub lineage: u64,
    pub subtask: u32,
}

/// Why a record was not delivered. The transaction's own errors then say only that it has failed.
#[derive(Default)]
struct FirstFailure(OnceLock<KafkaError>);

impl ClientContext for FirstFailure {}

impl ProducerContext for FirstFailure {
    type DeliveryOpaque = ();

    fn delivery(&self, outcome: &DeliveryResult<'_>, (): ()) {
        if let Err((error, _)) = outcome {
            self.0.get_or_init(|| error.clone());
        }
    }
}

pub(super) struct Session {
    pub owner: Owner,
    /// The newest checkpoint whose batch is in the topic.
    pub committed: Option<u64>,
    /// The owner's mark, when the session began.
    pub sink_owner: Option<u64>,
    producer: BaseProducer<FirstFailure>,
    marks: [Mark; 2],
    /// Only a session of the owner's subtask 0 has it, since a takeover fences only that.
    owner_mark: Option<(Mark, Option<Instant>)>,
}

impl Session {
    pub fn open(settings: &Settings, owner: Owner) -> Result<Self> {
        let id = format!("{}-{}", settings.name, owner.subtask);
        let mut config = settings.config.clone();
        let producer: BaseProducer<_> =
            config.set("transactional.id", id).create_with_context(FirstFailure::default())?;
        let marks =
            [Mark::of_subtask(settings, owner, "read_committed")?, Mark::of_sink(settings)?];
        producer.init_transactions(TRANSACTION_TIMEOUT)?;
        let owner_mark = Mark::of_owner(settings, "read_committed")?;
        let (committed, sink_owner) = (marks[0].read()?, owner_mark.read()?);
        let is_owner = sink_owner.is_none_or(|mark| is_mark_of(mark, owner.lineage));
        let owner_mark = (owner.subtask == 0 && is_owner).then_some((owner_mark, None));
        Ok(Self { owner, committed, sink_owner, producer, marks, owner_mark })
    }

    /// Makes the session's lineage the owner of the sink's name.
    pub fn take_over(self, settings: &Settings) -> Result<()> {
        self.producer.begin_transaction()?;
        Mark::of_owner(settings, "read_committed")?
            .write(&self.producer, to_mark(self.owner.lineage))?;
        Ok(self.producer.commit_transaction(TRANSACTION_TIMEOUT)?)
    }

    /// Writes the records up to `checkpoint` in one transaction. A failure leaves its outcome
    /// unknown, and so ends the session.
    pub fn commit<'a>(
        mut self,
        records: impl Iterator<Item = &'a Record>,
        checkpoint: u64,
    ) -> Result<Self> {
        self.producer.begin_transaction()?;
        let sent = self.send(records);
        if let Some(cause) = self.producer.context().0.get() {
            return Err(cause.clone().into());
        }
        sent?;
        self.marks.iter().try_for_each(|mark| mark.write(&self.producer, checkpoint))?;
        if let Some((mark, written_at)) = &mut self.owner_mark
            && written_at.is_none_or(|at| at.elapsed() >= OWNER_REFRESH_INTERVAL)
        {
            mark.write(&self.producer, to_mark(self.owner.lineage))?;
            *written_at = Some(Instant::now());
        }
        self.producer.commit_transaction(TRANSACTION_TIMEOUT)?;
        self.committed = Some(checkpoint);
        // Connection events would pile up in consumers that are never polled.
        for mark in self.marks.iter().chain(self.owner_mark.iter().map(|(mark, _)| mark)) {
            while mark.consumer.poll(Duration::ZERO).is_some() {}
        }
        Ok(self)
    }

    /// Returns once each record that was queued is delivered or has failed.
    fn send<'a>(&self, mut records: impl Iterator<Item = &'a Record>) -> Result<()> {
        let deadline = Instant::now() + TRANSACTION_TIMEOUT;
        let queued = records.try_for_each(|record| {
            let mut unsent = record.to_produce(&self.marks[0].topic);
            while let Err((error, back)) = self.producer.send(unsent) {
                if error.rdkafka_error_code() != Some(Code::QueueFull) {
                    return Err(error.into());
                }
                unsent = back;
                self.wait(deadline)?;
            }
            Ok(())
        });
        // `flush` would wait in steps of 100 ms.
        while self.producer.in_flight_count() > 0 {
            self.wait(deadline)?;
        }
        queued
    }

    fn wait(&self, deadline: Instant) -> Result<()> {
        if Instant::now() >= deadline {
            return Err(KafkaError::Flush(Code::OperationTimedOut).into());
        }
        self.producer.poll(POLL);
        Ok(())
    }
}
