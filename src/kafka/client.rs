//! What the source and the sink share: settings, errors, retries and threads.

use std::time::{Duration, Instant};

use rdkafka::ClientConfig;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

use crate::connect::Task;
use crate::{Error, ErrorKind, Result};

pub(super) const DEFAULT_OUTAGE: Duration = Duration::from_secs(300);
/// How long one request may take.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// A cluster that has never answered is more likely misspelt than down.
const FIRST_CONTACT: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

impl From<KafkaError> for Error {
    fn from(error: KafkaError) -> Self {
        let code = match &error {
            KafkaError::Transaction(error) => Some(error.code()),
            KafkaError::ClientConfig(_, why, name, _) => {
                // Its own message has the value, which may be a password.
                return Self::invalid(format_args!("the Kafka setting {name:?}: {why}"));
            }
            KafkaError::ClientCreation(_) | KafkaError::Nul(_) => return Self::invalid(error),
            other => other.rdkafka_error_code(),
        };
        let kind = match code {
            Some(
                Code::Authentication
                | Code::SaslAuthenticationFailed
                | Code::ClusterAuthorizationFailed
                | Code::GroupAuthorizationFailed
                | Code::TopicAuthorizationFailed
                | Code::TransactionalIdAuthorizationFailed,
            ) => ErrorKind::Refused,
            Some(
                Code::InvalidTopic
                | Code::InvalidRecord
                | Code::InvalidTimestamp
                | Code::InvalidTransactionTimeout
                | Code::MessageSizeTooLarge,
            ) => ErrorKind::Invalid,
            Some(Code::NotImplemented | Code::UnsupportedFeature) => ErrorKind::Incompatible,
            Some(Code::BadMessage | Code::BadCompression) => ErrorKind::Damaged,
            _ => ErrorKind::Unavailable,
        };
        Self::new(kind, error)
    }
}

/// `config` with the settings that exactly-once rests on. It may not have others in their place.
pub(super) fn require(config: &ClientConfig, settings: &[(&str, &str)]) -> Result<ClientConfig> {
    let mut config = config.clone();
    if config.get("bootstrap.servers").or(config.get("metadata.broker.list")).is_none() {
        return Err(Error::invalid("the Kafka setting \"bootstrap.servers\" is missing"));
    }
    for &(name, value) in settings {
        if config.get(name).is_some_and(|own| own != value) {
            return Err(Error::invalid(format_args!("leave the Kafka setting {name:?} unset")));
        }
        config.set(name, value);
    }
    Ok(config)
}

/// How many partitions `topic` has. A missing topic is `Unavailable`, since a broker that is
/// starting says the same.
pub(super) fn count_partitions(consumer: &BaseConsumer, topic: &str) -> Result<i32> {
    let metadata = consumer.fetch_metadata(Some(topic), REQUEST_TIMEOUT)?;
    let found = metadata.topics().first();
    match (found.and_then(|topic| topic.error()), found.map_or(0, |t| t.partitions().len())) {
        (Some(error), _) => Err(KafkaError::MetadataFetch(error.into()).into()),
        (None, 0) => Err(KafkaError::MetadataFetch(Code::UnknownTopicOrPartition).into()),
        (None, count) => Ok(count as i32),
    }
}

/// Decides how long to go on through failures that may pass.
#[derive(Clone)]
pub(super) struct RetryPolicy {
    outage: Duration,
    limit: Duration,
    failing_since: Option<Instant>,
}

impl RetryPolicy {
    pub fn new(outage: Duration) -> Self {
        Self { outage, limit: outage.min(FIRST_CONTACT), failing_since: None }
    }

    /// Makes one attempt, and gives `None` if it has failed and may be repeated.
    pub fn attempt<T>(&mut self, attempt: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        let since = *self.failing_since.get_or_insert_with(Instant::now);
        match attempt() {
            Ok(done) => {
                (self.limit, self.failing_since) = (self.outage, None);
                Ok(Some(done))
            }
            Err(cause) if cause.kind() != ErrorKind::Unavailable => Err(cause),
            Err(cause) if since.elapsed() >= self.limit => {
                let limit = humantime::format_duration(self.limit);
                Err(cause.context(format_args!("gave up after {limit}")))
            }
            Err(cause) => {
                tracing::warn!(%cause, "a request to Kafka failed; trying on");
                std::thread::sleep(RETRY_PAUSE);
                Ok(None)
            }
        }
    }
}

/// librdkafka's calls block, so each connector has a thread. It ends when its channel closes.
pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop).map_err(Error::no_thread)
}

pub(super) fn not_running() -> Error {
    Error::new(ErrorKind::Closed, "the Kafka connector is not open, or its thread has ended")
}

/// Repeats `attempt` on a thread of its own until it succeeds, or until the first contact times out.
pub(super) fn spawn_check<T: Send + 'static>(
    tolerated_outage: Duration,
    mut attempt: impl FnMut() -> Result<T> + Send + 'static,
) -> Task<T> {
    let (reply, outcome) = futures::channel::oneshot::channel();
    let spawned = spawn("tidelog-kafka-check", move || {
        let mut retries = RetryPolicy::new(tolerated_outage);
        while !reply.is_canceled() {
            if let Some(outcome) = retries.attempt(&mut attempt).transpose() {
                let _ = reply.send(outcome);
                return;
            }
        }
    });
    Box::pin(async move {
        spawned?;
        outcome.await.unwrap_or_else(|_| Err(not_running()))
    })
}
