//! A store in memory that counts what is done to it, and can be slow or refuse.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tidelog::Location;
use tidelog::object_store::memory::InMemory;
use tidelog::object_store::path::Path;
use tidelog::object_store::{
    CopyOptions, Error, GetOptions, GetRange, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

pub type Objects = BTreeMap<String, Bytes>;

/// One client's view of a bucket.
#[derive(Debug, Default)]
pub struct Bucket {
    store: Arc<InMemory>,
    /// Puts and deletes that were asked for.
    pub writes: AtomicU64,
    pub pack_bytes_read: AtomicU64,
    /// The reads of packs that began while no other was in flight.
    pub pack_read_rounds: AtomicU64,
    /// Reads of packs share a link that takes this long for each byte.
    pub pack_byte_time: Duration,
    /// A longer read of a pack is never answered.
    pub max_pack_read: Option<u64>,
    /// This many of the next reads of packs that would be answered are not.
    pub lost_read_count: AtomicU64,
    link: tokio::sync::Mutex<()>,
    /// A read of a log object takes this long, if its segment is a multiple of 100.
    pub straggler_time: Duration,
    /// Refuses all puts after this many.
    pub puts_allowed: Option<u64>,
    pub refuses_deletes: bool,
}

impl Bucket {
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    pub async fn holding(objects: &Objects) -> Arc<Self> {
        let bucket = Self::new();
        for (name, bytes) in objects {
            bucket.store.put(&name.as_str().into(), bytes.clone().into()).await.unwrap();
        }
        bucket
    }

    /// Another client of the same objects, with counters of its own.
    pub fn client(&self, set_up: impl FnOnce(&mut Self)) -> Arc<Self> {
        let mut client = Self { store: self.store.clone(), ..Self::default() };
        set_up(&mut client);
        Arc::new(client)
    }

    pub fn at(self: &Arc<Self>) -> Location {
        Location::from_store(self.clone(), "")
    }

    pub async fn objects(&self) -> Objects {
        let mut objects = Objects::new();
        for listed in self.store.list(None).try_collect::<Vec<_>>().await.unwrap() {
            let found = self.store.get(&listed.location).await.unwrap();
            objects.insert(listed.location.into(), found.bytes().await.unwrap());
        }
        objects
    }
}

pub fn is_pack(name: &str) -> bool {
    name.starts_with("snapshots/") && !name.ends_with(".manifest")
}

fn refusal(path: &Path) -> Error {
    Error::PermissionDenied { path: path.to_string(), source: "not allowed".into() }
}

impl std::fmt::Display for Bucket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("bucket")
    }
}

#[async_trait]
impl ObjectStore for Bucket {
    async fn put_opts(&self, path: &Path, data: PutPayload, opts: PutOptions) -> Result<PutResult> {
        let earlier = self.writes.fetch_add(1, Relaxed);
        if self.puts_allowed.is_some_and(|allowed| earlier >= allowed) {
            return Err(refusal(path));
        }
        self.store.put_opts(path, data, opts).await
    }

    async fn get_opts(&self, path: &Path, opts: GetOptions) -> Result<GetResult> {
        let is_straggler = path.as_ref().starts_with("log/") && path.as_ref().ends_with("00");
        if is_straggler && !self.straggler_time.is_zero() {
            tokio::time::sleep(self.straggler_time).await;
        }
        if !is_pack(path.as_ref()) {
            return self.store.get_opts(path, opts).await;
        }
        if let (Some(max_len), Some(GetRange::Bounded(range))) = (self.max_pack_read, &opts.range)
            && range.end - range.start > max_len
        {
            std::future::pending::<()>().await;
        }
        if self.lost_read_count.try_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok() {
            std::future::pending::<()>().await;
        }
        self.pack_read_rounds.fetch_add(self.link.try_lock().is_ok().into(), Relaxed);
        let _turn = self.link.lock().await;
        let found = self.store.get_opts(path, opts).await?;
        let len = found.range.end - found.range.start;
        if !self.pack_byte_time.is_zero() {
            tokio::time::sleep(self.pack_byte_time * len as u32).await;
        }
        self.pack_bytes_read.fetch_add(len, Relaxed);
        Ok(found)
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.writes.fetch_add(1, Relaxed);
        if self.refuses_deletes {
            return paths.map(|path| Err(refusal(&path?))).boxed();
        }
        self.store.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.store.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.store.list_with_delimiter(prefix).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        Err(refusal(path))
    }

    async fn copy_opts(&self, _: &Path, to: &Path, _: CopyOptions) -> Result<()> {
        Err(refusal(to))
    }
}
