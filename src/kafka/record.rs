use bytes::Bytes;
use rdkafka::message::{BorrowedMessage, Header, Headers, Message};
use rdkafka::producer::BaseRecord;
use serde::{Deserialize, Serialize};

/// A Kafka record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// It picks the partition.
    pub key: Option<Bytes>,
    /// `None` is a tombstone.
    pub value: Option<Bytes>,
    /// Names and values.
    pub headers: Vec<(String, Option<Bytes>)>,
    /// In milliseconds. A record written without one gets the time of its commit.
    pub timestamp: Option<u64>,
}

/// A record that was read, and its place in the topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Consumed {
    /// Its partition.
    pub partition: i32,
    /// Its offset there.
    pub offset: i64,
    /// The record itself.
    pub record: Record,
}

impl Record {
    /// A record of a key and a value.
    pub fn new(key: impl Into<Bytes>, value: impl Into<Bytes>) -> Self {
        Self { key: Some(key.into()), value: Some(value.into()), ..Self::default() }
    }

    /// No less than it takes in a request, alone in its batch, or in a checkpoint.
    pub(super) fn size(&self) -> usize {
        let field = |bytes: &Option<Bytes>| 10 + bytes.as_ref().map_or(0, Bytes::len);
        let headers = self.headers.iter().map(|(name, value)| name.len() + field(value));
        100 + field(&self.key) + field(&self.value) + headers.sum::<usize>()
    }

    pub(super) fn to_produce<'a>(&'a self, topic: &'a str) -> BaseRecord<'a, [u8], [u8]> {
        let mut record = BaseRecord::to(topic);
        (record.key, record.payload) = (self.key.as_deref(), self.value.as_deref());
        record.timestamp = self.timestamp.and_then(|time| time.try_into().ok());
        for (key, value) in &self.headers {
            let headers = record.headers.take().unwrap_or_default();
            record.headers = Some(headers.insert(Header { key, value: value.as_deref() }));
        }
        record
    }
}

impl Consumed {
    pub(super) fn copy_of(message: &BorrowedMessage) -> Self {
        let copy = |bytes: Option<&[u8]>| bytes.map(Bytes::copy_from_slice);
        let headers = message.headers().into_iter().flat_map(Headers::iter);
        let record = Record {
            key: copy(message.key()),
            value: copy(message.payload()),
            headers: headers.map(|header| (header.key.to_owned(), copy(header.value))).collect(),
            timestamp: message.timestamp().to_millis().and_then(|time| time.try_into().ok()),
        };
        Self { partition: message.partition(), offset: message.offset(), record }
    }
}
