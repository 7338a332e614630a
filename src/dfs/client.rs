//! Requests for the objects of a job or a savepoint, by their typed names.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use object_store::PutPayload;

use super::location::{Access, Location};
use super::retry::MAX_BACKOFF;
use super::{Created, Network, StoreClient, directory};
use crate::executor::Executor;
use crate::format::{
    Enveloped, Header, LogId, Object, ObjectPrefix, SegmentNumber, envelope_len, is_seal,
};
use crate::{Error, Result};

/// Holds nearly every header.
const HEADER_GUESS: u64 = 16 << 10;

#[derive(Clone)]
pub(crate) struct Dfs {
    client: StoreClient,
    pub location: Arc<Location>,
    /// Runs the blocking part of a request, and the decoding of its reply.
    pub executor: Arc<Executor>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Listed {
    pub object: Object,
    pub size: u64,
}

/// The start of a log's data object.
pub(crate) struct Head {
    pub header: Header,
    /// Where its extents begin.
    pub body_at: u64,
    /// All that was downloaded, from the object's first byte.
    pub bytes: Bytes,
}

impl Dfs {
    /// Each call makes a client with connections of its own.
    pub async fn connect(network: &Arc<Network>, at: &Location, access: Access) -> Result<Self> {
        let client = StoreClient::connect(network, at, access).await?;
        Ok(Self { location: client.location.clone(), executor: network.executor.clone(), client })
    }

    pub fn network(&self) -> &Arc<Network> {
        &self.client.network
    }

    /// See [`StoreClient::for_running_job`].
    pub fn for_running_job(&self) -> Self {
        Self { client: self.client.for_running_job(), ..self.clone() }
    }

    /// See [`StoreClient::with_tolerated_outage`].
    pub fn with_tolerated_outage(&self, tolerated_outage: Duration) -> Self {
        Self { client: self.client.with_tolerated_outage(tolerated_outage), ..self.clone() }
    }

    /// An object's or directory's full name, for messages.
    pub fn name(&self, path: impl Display) -> Location {
        self.location.join(&path.to_string())
    }

    pub fn missing(&self, object: Object) -> Error {
        Error::damaged("it is missing").context(self.name(object))
    }

    pub async fn get(&self, object: Object) -> Result<Option<Bytes>> {
        self.client.get(&object.to_string(), None).await
    }

    /// As much of `range` as the object has.
    pub async fn get_range(&self, object: Object, range: Range<u64>) -> Result<Option<Bytes>> {
        self.client.get(&object.to_string(), Some(range)).await
    }

    pub async fn find<T: Enveloped>(&self, object: Object) -> Result<Option<T>> {
        let found = self.get(object).await?.map(|bytes| T::decode(&bytes));
        found.transpose().map_err(|cause| cause.context(self.name(object)))
    }

    pub async fn read<T: Enveloped>(&self, object: Object) -> Result<T> {
        self.find(object).await?.ok_or_else(|| self.missing(object))
    }

    /// The header of a segment that must hold data.
    pub async fn header(&self, log: LogId, segment: SegmentNumber) -> Result<Header> {
        Ok(self.head(log, segment, HEADER_GUESS).await?.header)
    }

    /// Like [`Self::header`], but downloads at least `length` bytes of the object.
    pub async fn head(&self, log: LogId, segment: SegmentNumber, length: u64) -> Result<Head> {
        let object = Object::Segment(log, segment);
        let named = |cause: Error| cause.context(self.name(object));
        let first = async |length| {
            self.get_range(object, 0..length).await?.ok_or_else(|| self.missing(object))
        };
        let mut bytes = first(length.max(HEADER_GUESS)).await?;
        if is_seal(&bytes) {
            // A slow starter may seal a segment that was collected.
            return Err(self.missing(object));
        }
        let body_at = envelope_len(&bytes).map_err(named)? as u64;
        if body_at > bytes.len() as u64 {
            bytes = first(body_at).await?;
        }
        let header = Header::decode(&bytes).map_err(named)?;
        let earlier = header.previous_marker.is_none_or(|marker| marker.segment < segment);
        if (header.log, header.segment) != (log, segment)
            || header.durable_count > segment
            || !earlier
        {
            return Err(named(Error::damaged("it belongs under another name")));
        }
        Ok(Head { header, body_at, bytes })
    }

    /// Lists tidelog's objects under a prefix, sorted.
    pub async fn list(&self, prefix: ObjectPrefix) -> Result<Vec<Listed>> {
        let parse = |path: &str, size| Some(Listed { object: Object::parse(path)?, size });
        let mut listed = self.client.list(&prefix.to_string(), None, prefix.depth(), parse).await?;
        listed.sort();
        Ok(listed)
    }

    /// See [`StoreClient::create`].
    pub async fn create(&self, object: Object, payload: &PutPayload) -> Result<Created> {
        self.client.create(&object.to_string(), payload).await
    }

    /// Like [`Self::create`], but never gives up. It tells `trouble` why it is taking long.
    pub async fn persist(
        &self,
        object: Object,
        payload: &PutPayload,
        trouble: impl Fn(Error),
    ) -> Created {
        loop {
            match self.create(object, payload).await {
                Ok(created) => return created,
                Err(cause) => trouble(cause),
            }
            tokio::time::sleep(MAX_BACKOFF).await;
        }
    }

    /// Refuses the outcome of a create if the name was taken, where only this writer may use it.
    pub fn expect_ours(&self, object: Object, created: Created) -> Result<()> {
        match created {
            Created::Ours => Ok(()),
            Created::Taken(_) => Err(Error::invalid(format_args!(
                "{} was written by another process: give each one its own writer number",
                self.name(object)
            ))),
        }
    }

    /// See [`StoreClient::prove_exclusive`].
    pub async fn prove_exclusive(&self, object: Object, payload: &PutPayload) -> Result<()> {
        self.client.prove_exclusive(&object.to_string(), payload).await
    }

    /// Deletes objects. Those that are already gone are no error.
    pub async fn delete(&self, objects: &[Object]) -> Result<()> {
        self.client.delete(&objects.iter().map(Object::to_string).collect::<Vec<_>>()).await
    }

    /// See [`StoreClient::make_durable`]. It covers the object's siblings too.
    pub async fn make_durable(&self, object: Object) -> Result<()> {
        self.client.make_durable(&object.to_string()).await
    }

    /// In a local directory, creates a writer's subdirectories before its first object.
    pub async fn prepare(&self, log: LogId) -> Result<()> {
        self.client.create_directory(&ObjectPrefix::Log(log).to_string()).await?;
        self.client.create_directory(&ObjectPrefix::Snapshots(log).to_string()).await
    }

    /// In a local directory, removes the partial files and empty directories of finished writers.
    pub async fn remove_stale_files(
        &self,
        finished: impl Fn(LogId) -> bool + Send + 'static,
    ) -> Result<()> {
        let Some(root) = self.location.folder().map(ToOwned::to_owned) else { return Ok(()) };
        let remove_stale_files = move || {
            directory::remove_stale_files(&root, &finished);
            Ok(())
        };
        self.executor.compute(remove_stale_files).await
    }
}
