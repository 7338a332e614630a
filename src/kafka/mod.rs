#![doc = include_str!("../../docs/kafka.md")]

mod client;
mod record;
mod sink;
mod source;

/// The version of rdkafka that this is built on, for its `ClientConfig`.
pub use rdkafka;
pub use record::{Consumed, Record};
pub use sink::{Forgotten, KafkaSink};
pub use source::{KafkaSource, Position};
