//! A broker or a mock of one, and plain clients to fill and read its topics.

use std::sync::Arc;
use std::time::Duration;

use tidelog::kafka::Record;
use tidelog::kafka::rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use tidelog::kafka::rdkafka::client::DefaultClientContext;
use tidelog::kafka::rdkafka::consumer::{BaseConsumer, Consumer};
use tidelog::kafka::rdkafka::error::KafkaError;
use tidelog::kafka::rdkafka::mocking::MockCluster;
use tidelog::kafka::rdkafka::producer::{
    BaseProducer, BaseRecord, DefaultProducerContext, Producer,
};
use tidelog::kafka::rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use tidelog::{Result, block_on};

use crate::coordinator::{Coordinator, VERSIONS};
use crate::{DEADLINE, until};

pub struct Cluster {
    pub address: String,
    pub config: ClientConfig,
    mock: Option<(Mock, Arc<Coordinator>)>,
}

type Mock = MockCluster<'static, DefaultProducerContext>;

impl Cluster {
    pub fn mock() -> Self {
        let mock = MockCluster::new(1).unwrap();
        for (api, version) in VERSIONS {
            mock.apiversion(api, Some(0), Some(version)).unwrap();
        }
        let coordinator = Coordinator::start(mock.bootstrap_servers().parse().unwrap());
        Self::at(coordinator.address.to_string(), Some((mock, coordinator)))
    }

    pub fn faults(&self) -> &Mock {
        &self.mock.as_ref().unwrap().0
    }

    pub fn coordinator(&self) -> &Coordinator {
        &self.mock.as_ref().unwrap().1
    }

    /// A broker if there is one. It serves only for input, since tansu cannot end a transaction.
    pub fn any() -> Self {
        std::env::var("TIDELOG_TEST_KAFKA").map_or_else(|_| Self::mock(), |at| Self::at(at, None))
    }

    pub fn broker() -> Option<Self> {
        let broker = std::env::var("TIDELOG_TEST_KAFKA").ok().map(|at| Self::at(at, None));
        if broker.is_none() {
            eprintln!("skipped: it needs a broker, which scripts/kafka starts");
        }
        broker
    }

    fn at(address: String, mock: Option<(Mock, Arc<Coordinator>)>) -> Self {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &address).set("fetch.wait.max.ms", "50");
        Self { address, config, mock }
    }

    pub fn with(&self, name: &str, value: &str) -> ClientConfig {
        self.config.clone().set(name, value).clone()
    }

    pub fn new_topic(&self, partitions: i32) -> String {
        let topic = format!("topic-{:016x}", fastrand::u64(..));
        if self.mock.is_some() {
            self.faults().create_topic(&topic, partitions, 1).unwrap();
        } else {
            let admin: AdminClient<DefaultClientContext> = self.config.create().unwrap();
            let new = NewTopic::new(&topic, partitions, TopicReplication::Fixed(1));
            block_on(admin.create_topics([&new], &AdminOptions::new())).unwrap().remove(0).unwrap();
        }
        topic
    }

    /// Each record is a batch, since tansu skips the rest of a batch that a fetch starts within.
    pub fn producer(&self) -> BaseProducer {
        self.with("batch.num.messages", "1").set("enable.idempotence", "true").create().unwrap()
    }

    pub fn produce(&self, topic: &str, records: impl IntoIterator<Item = (i32, Record)>) {
        let producer = self.producer();
        records
            .into_iter()
            .for_each(|(partition, record)| send(&producer, topic, partition, &record));
        producer.flush(DEADLINE).unwrap();
    }

    /// The keys and values that a read-committed consumer gets.
    pub fn read(&self, topic: &str, partitions: i32) -> Result<Vec<(String, String)>> {
        let mut config = self.with("isolation.level", "read_committed");
        config.set("group.id", "reader").set("enable.auto.commit", "false");
        let consumer: BaseConsumer = config.set("enable.partition.eof", "true").create()?;
        let mut all = TopicPartitionList::new();
        (0..partitions).try_for_each(|p| all.add_partition_offset(topic, p, Offset::Offset(0)))?;
        consumer.assign(&all)?;
        let (mut messages, mut ended) = (Vec::new(), vec![false; partitions as usize]);
        until(|| {
            while let Some(polled) = consumer.poll(Duration::from_millis(10)) {
                match polled {
                    Err(KafkaError::PartitionEOF(partition)) => ended[partition as usize] = true,
                    message => messages.push(message?.detach()),
                }
            }
            Ok(!ended.contains(&false))
        })?;
        let text = |bytes: Option<&[u8]>| String::from_utf8(bytes.unwrap().to_vec()).unwrap();
        Ok(messages.iter().map(|m| (text(m.key()), text(m.payload()))).collect())
    }

    /// A group's committed offsets, with 0 for none.
    pub fn offsets(&self, group: &str, topic: &str, partitions: i32) -> Result<Vec<i64>> {
        let consumer: BaseConsumer = self.with("group.id", group).create()?;
        let mut all = TopicPartitionList::new();
        all.add_partition_range(topic, 0, partitions - 1);
        let found = consumer.committed_offsets(all, DEADLINE)?;
        Ok(found.elements().iter().map(|e| e.offset().to_raw().unwrap().max(0)).collect())
    }
}

pub fn send(producer: &BaseProducer, topic: &str, partition: i32, record: &Record) {
    let mut message = BaseRecord::<[u8], [u8]>::to(topic).partition(partition);
    (message.key, message.payload) = (record.key.as_deref(), record.value.as_deref());
    message.timestamp = record.timestamp.map(|time| time as i64);
    producer.send(message).map_err(|(error, _)| error).unwrap();
}
