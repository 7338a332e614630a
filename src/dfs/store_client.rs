//! Requests to the store at one location, with timeouts, retries and errors that name the path.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{
    Error as StoreError, GetOptions, GetResult, GetResultPayload, ObjectStore, ObjectStoreExt,
    PutMode, PutPayload,
};
use tokio::time::Instant;

use super::location::{Access, Connection, Location, Phase, convert_error};
use super::retry::{SHORT_RETRY_TIMEOUT, retry};
use super::{Network, directory};
use crate::estimate::Direction;
use crate::{Error, ErrorKind, Result};

/// S3's limit for one request.
const MAX_DELETES: usize = 1000;

/// Paths are relative to the location. A method retries while the storage is unavailable, unless
/// its name ends in `once`.
#[derive(Clone)]
pub(crate) struct StoreClient {
    pub location: Arc<Location>,
    pub network: Arc<Network>,
    store: Arc<dyn ObjectStore>,
    /// How long a request may make no progress.
    idle_timeout: Duration,
    retry_timeout: Duration,
    phase: Phase,
}

/// The outcome of a create-if-absent.
pub(crate) enum Created {
    /// The object has the bytes that were sent.
    Ours,
    /// It has these other bytes.
    Taken(Bytes),
}

impl StoreClient {
    /// Makes a client with a connection pool of its own. It reports failures within seconds.
    pub async fn connect(network: &Arc<Network>, at: &Location, access: Access) -> Result<Self> {
        let location = Arc::new(at.clone());
        let to_connect = location.clone();
        let Connection { store, idle_timeout } =
            network.executor.compute(move || to_connect.connect_without_timeout(access)).await?;
        let (network, retry_timeout) = (network.clone(), SHORT_RETRY_TIMEOUT);
        Ok(Self { location, network, store, idle_timeout, retry_timeout, phase: Phase::Starting })
    }

    /// Returns a clone for a job that has fenced its predecessor. It treats expired credentials as
    /// an outage, since they may be refreshed.
    pub fn for_running_job(&self) -> Self {
        Self { phase: Phase::Running, ..self.clone() }
    }

    /// Like [`Self::for_running_job`], and each request is retried for `tolerated_outage`.
    pub fn with_tolerated_outage(&self, tolerated_outage: Duration) -> Self {
        Self { retry_timeout: tolerated_outage, ..self.for_running_job() }
    }

    /// Reads an object, or as much of `range` as it has. Returns `None` if it does not exist.
    pub async fn get(&self, path: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        self.retry(|| async {
            let (failure, range) = match (self.get_once(path, range.clone()).await, &range) {
                (Err(failure), Some(range)) => (failure, range),
                (result, _) => return result,
            };
            // Stores report a range past the end as they would any failure.
            match self.await_reply(path, self.store.head(&path.into())).await {
                Ok(Ok(found)) if found.size <= range.start => Ok(Some(Bytes::new())),
                _ => Err(failure),
            }
        })
        .await
    }

    /// Returns the size of an object, or `None` if it does not exist.
    pub async fn get_size(&self, path: &str) -> Result<Option<u64>> {
        self.retry(|| async {
            match self.await_reply(path, self.store.head(&path.into())).await? {
                Ok(found) => Ok(Some(found.size)),
                Err(StoreError::NotFound { .. }) => Ok(None),
                // The reply to a HEAD has no error code, so a GET has to classify the failure.
                Err(_) => Ok(self.start_get(path, None).await?.map(|found| found.meta.size)),
            }
        })
        .await
    }

    async fn start_get(&self, path: &str, range: Option<Range<u64>>) -> Result<Option<GetResult>> {
        let options = GetOptions { range: range.map(Into::into), ..GetOptions::default() };
        self.find(path, self.store.get_opts(&path.into(), options)).await
    }

    async fn get_once(&self, path: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        let started = Instant::now();
        let bytes = match self.start_get(path, range).await? {
            Some(GetResult { payload: GetResultPayload::Stream(mut body), .. }) => {
                let mut chunks = Vec::new();
                while let Some(chunk) = self.send(path, body.try_next()).await? {
                    chunks.push(chunk);
                }
                Some(PutPayload::from_iter(chunks).into())
            }
            Some(file) => Some(self.send(path, file.bytes()).await?),
            None => None,
        };
        let size = bytes.as_ref().map_or(0, Bytes::len);
        self.network.estimator.lock().request(Direction::Read, size, started.elapsed());
        Ok(bytes)
    }

    /// Lists the objects under `prefix`, from the path `offset` on, and returns what `parse` makes
    /// of their paths and sizes. A local directory is searched only `depth` levels deep.
    pub async fn list<T: Send + 'static>(
        &self,
        prefix: &str,
        offset: Option<&str>,
        depth: usize,
        parse: fn(&str, u64) -> Option<T>,
    ) -> Result<Vec<T>> {
        self.retry(|| async {
            if let Some(root) = self.location.folder() {
                let (root, owned_prefix) = (root.to_owned(), prefix.to_owned());
                let list = move || directory::list(&root, &owned_prefix, depth, parse);
                let listed = self.network.executor.compute(list);
                return self.await_reply(prefix, listed).await?;
            }
            let (mut objects, mut parsed) = match offset {
                Some(offset) => {
                    (self.store.list_with_offset(Some(&prefix.into()), &offset.into()), Vec::new())
                }
                None => (self.store.list(Some(&prefix.into())), Vec::new()),
            };
            while let Some(object) = self.send(prefix, objects.try_next()).await? {
                parsed.extend(parse(object.location.as_ref(), object.size));
            }
            Ok(parsed)
        })
        .await
    }

    /// Writes an object, and replaces any that has its path.
    pub async fn put(&self, path: &str, payload: &PutPayload) -> Result<()> {
        self.retry(|| self.put_once(path, payload, PutMode::Overwrite)).await.map(drop)
    }

    /// Creates an object unless its path is taken. Repeating this with the same bytes is safe, so
    /// it also resolves an attempt whose outcome is unknown.
    pub async fn create(&self, path: &str, payload: &PutPayload) -> Result<Created> {
        self.retry(|| async {
            if self.put_once(path, payload, PutMode::Create).await? {
                return Ok(Created::Ours);
            }
            // S3 also reports a conflict with a write that is in progress, and may still fail.
            let found = self.get_once(path, None).await?.ok_or_else(|| {
                Error::new(ErrorKind::Unavailable, "writes conflict").context(self.resolve(path))
            })?;
            self.make_durable(path).await?;
            Ok(if found == Bytes::from(payload.clone()) {
                Created::Ours
            } else {
                Created::Taken(found)
            })
        })
        .await
    }

    /// Refuses a store that lets the object at `path`, which has these bytes, be created again.
    pub async fn prove_exclusive(&self, path: &str, payload: &PutPayload) -> Result<()> {
        if self.retry(|| self.put_once(path, payload, PutMode::Create)).await? {
            let why = "it ignores create-if-absent (If-None-Match), which fencing relies on: \
                       use a store that honours conditional writes";
            return Err(Error::new(ErrorKind::Refused, why).context(&self.location));
        }
        Ok(())
    }

    /// Makes one attempt to write an object. Returns `false` if `mode` is create-if-absent and the
    /// path is taken.
    pub async fn put_once(&self, path: &str, payload: &PutPayload, mode: PutMode) -> Result<bool> {
        let (started, size) = (Instant::now(), payload.content_length());
        let (target, is_create) = (path.into(), mode == PutMode::Create);
        let put = self.store.put_opts(&target, payload.clone(), mode.into());
        let reply = self.network.upload_timeout.run(size as u64, self.idle_timeout, put).await;
        match reply.ok_or_else(|| self.timeout_error(path))? {
            Ok(_) => {
                self.network.estimator.lock().request(Direction::Write, size, started.elapsed());
                Ok(true)
            }
            Err(StoreError::AlreadyExists { .. }) if is_create => Ok(false),
            Err(cause) => Err(convert_error(self.resolve(path), &cause, self.phase)),
        }
    }

    /// Makes one attempt to copy an object within the store. Returns `false` if `from` is missing.
    pub async fn copy_once(&self, from: &str, to: &str) -> Result<bool> {
        Ok(self.find(to, self.store.copy(&from.into(), &to.into())).await?.is_some())
    }

    /// Makes one attempt to rename an object. Returns `false` if `from` is missing.
    pub async fn rename_once(&self, from: &str, to: &str) -> Result<bool> {
        Ok(self.find(to, self.store.rename(&from.into(), &to.into())).await?.is_some())
    }

    /// Deletes objects. Those that do not exist are no error.
    pub async fn delete(&self, paths: &[String]) -> Result<()> {
        if let Some(root) = self.location.folder().filter(|_| paths.iter().any(|p| p.contains('#')))
        {
            // A local store writes `name#1` first, and refuses such a path. What cannot be removed
            // only takes space, so errors are ignored.
            let partial = paths.iter().filter(|path| path.contains('#'));
            let partial: Vec<_> = partial.map(|path| root.join(path)).collect();
            let remove = move || {
                partial.iter().for_each(|file| _ = std::fs::remove_file(file));
                Ok(())
            };
            self.network.executor.compute(remove).await?;
        }
        for batch in paths.chunks(MAX_DELETES) {
            self.retry(|| async {
                let paths: Vec<_> = batch.iter().map(|path| Ok(Path::from(&**path))).collect();
                let mut results = self.store.delete_stream(stream::iter(paths).boxed());
                while self.find("", results.try_next()).await? != Some(None) {}
                Ok(())
            })
            .await?;
        }
        Ok(())
    }

    /// Syncs the parent of `path` in a local directory, where an object is visible before it is
    /// durable. Call it before acting on an object that was found and not created.
    pub async fn make_durable(&self, path: &str) -> Result<()> {
        let Some(file) = self.resolve(path).folder().map(ToOwned::to_owned) else { return Ok(()) };
        self.network.executor.compute(move || directory::sync_parent(&file)).await
    }

    /// Creates a subdirectory of a local directory. Of two uploads that race to create one, either
    /// could return before the subdirectory is durable.
    pub async fn create_directory(&self, path: &str) -> Result<()> {
        if self.location.folder().is_none() {
            return Ok(());
        }
        let directory = self.resolve(path);
        self.network.executor.compute(move || directory.connect(Access::Write).map(drop)).await
    }

    /// Returns the full location of `path`.
    pub fn resolve(&self, path: &str) -> Location {
        if path.is_empty() { (*self.location).clone() } else { self.location.join(path) }
    }

    /// Repeats `attempt` while the storage is unavailable, up to this client's retry timeout.
    pub async fn retry<T, F>(&self, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        retry(self.retry_timeout, || self.network.metrics.stats.lock().retries += 1, attempt).await
    }

    async fn send<T>(
        &self,
        path: &str,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T> {
        let reply = self.await_reply(path, request).await?;
        reply.map_err(|cause| convert_error(self.resolve(path), &cause, self.phase))
    }

    /// Like [`Self::send`], with `None` for a missing object.
    async fn find<T>(
        &self,
        path: &str,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<Option<T>> {
        let request = async {
            match request.await {
                Err(StoreError::NotFound { .. }) => Ok(None),
                reply => reply.map(Some),
            }
        };
        self.send(path, request).await
    }

    async fn await_reply<T>(&self, path: &str, request: impl Future<Output = T>) -> Result<T> {
        tokio::time::timeout(self.idle_timeout, request).await.map_err(|_| self.timeout_error(path))
    }

    fn timeout_error(&self, path: &str) -> Error {
        Error::new(ErrorKind::Unavailable, "timed out with no answer").context(self.resolve(path))
    }
}
