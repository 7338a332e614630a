//! The benchmark's storage: a store that counts its traffic and can be as slow as a cloud.
//!
//! The SlateDB peer in `benches/compare` includes this file, so it imports nothing from this crate.
//! The Flink peer has the same model in `ModelFileSystem.java`: change both or neither.

use std::fmt::{self, Display};
use std::ops::Sub;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result, UploadPart,
};
use rand::{Rng, RngExt};
use rand_distr::StandardNormal;
use tokio::sync::Semaphore;
use tokio::time::Instant;

/// How many requests move data at once. Any number may wait for their first byte.
const LANES: usize = 16;
/// How many objects one LIST request returns.
const PAGE: usize = 1000;

/// What a local directory is made to behave like.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Profile {
    /// The local disk, with files and directories synced
    Disk,
    /// A model of S3: PUT 30 ms, GET 25 ms, 90 MiB/s a request
    S3,
    /// A model of S3 Express: PUT 6.5 ms, GET 2.5 ms, 100 MiB/s a request
    Express,
}

impl Profile {
    fn model(self) -> Option<Model> {
        let (put_ms, get_ms, mib_per_s) = match self {
            Self::Disk => return None,
            Self::S3 => (30.0, 25.0, 90.0),
            Self::Express => (6.5, 2.5, 100.0),
        };
        Some(Model { put_ms, get_ms, mib_per_s, lanes: Semaphore::new(LANES) })
    }
}

/// Requests and bytes so far. Subtract two readings for a period.
///
/// A request counts when it starts, so a hedge that is cancelled counts too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// With copies, and each step of a multipart upload.
    pub puts: u64,
    pub bytes_put: u64,
    /// With HEAD and LIST.
    pub gets: u64,
}

impl Sub for Traffic {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            puts: self.puts - earlier.puts,
            bytes_put: self.bytes_put - earlier.bytes_put,
            gets: self.gets - earlier.gets,
        }
    }
}

/// A metered store. Clones share the meter.
#[derive(Clone, Debug)]
pub struct Storage {
    store: Arc<dyn ObjectStore>,
    link: Arc<Link>,
}

impl Storage {
    /// `directory`, which must exist, behaving as `profile`.
    pub fn modelled(profile: Profile, directory: &std::path::Path) -> Result<Self> {
        let store =
            LocalFileSystem::new_with_prefix(directory)?.with_fsync(profile == Profile::Disk);
        Ok(Self::new(Arc::new(store), profile.model()))
    }

    /// A real store, at its own speed.
    pub fn real(store: Arc<dyn ObjectStore>) -> Self {
        Self::new(store, None)
    }

    fn new(store: Arc<dyn ObjectStore>, model: Option<Model>) -> Self {
        Self { store, link: Arc::new(Link { model, ..Link::default() }) }
    }

    pub fn traffic(&self) -> Traffic {
        Traffic {
            puts: self.link.puts.load(Relaxed),
            bytes_put: self.link.bytes_put.load(Relaxed),
            gets: self.link.gets.load(Relaxed),
        }
    }

    /// Charges a request for the first page, even an empty one, and for each further page.
    fn paged(&self, listing: Listing) -> Listing {
        let link = self.link.clone();
        let first = self.link.clone();
        let pages = listing.enumerate().then(move |(index, object)| {
            let link = link.clone();
            async move {
                if index > 0 && index % PAGE == 0 {
                    link.ask().await;
                }
                object
            }
        });
        stream::once(async move { first.ask().map(|_| pages).await }).flatten().boxed()
    }
}

type Listing = BoxStream<'static, Result<ObjectMeta>>;

/// The way to the store: every request is counted and delayed here.
#[derive(Debug, Default)]
struct Link {
    model: Option<Model>,
    puts: AtomicU64,
    bytes_put: AtomicU64,
    gets: AtomicU64,
}

impl Link {
    /// The whole wait of a write. It comes before the write itself, so that, as on S3, nobody
    /// sees an object whose upload is still under way.
    async fn send(&self, bytes: usize) {
        self.puts.fetch_add(1, Relaxed);
        self.bytes_put.fetch_add(bytes as u64, Relaxed);
        if let Some(model) = &self.model {
            let first_byte = Instant::now() + latency(model.put_ms, &mut rand::rng());
            pause_until(first_byte).await;
            model.transfer(first_byte, bytes as u64).await;
        }
    }

    /// A read's wait for its first byte.
    async fn ask(&self) {
        self.gets.fetch_add(1, Relaxed);
        if let Some(model) = &self.model {
            let first_byte = Instant::now() + latency(model.get_ms, &mut rand::rng());
            pause_until(first_byte).await;
        }
    }

    /// A read's wait for the rest.
    async fn receive(&self, bytes: u64) {
        if let Some(model) = &self.model {
            model.transfer(Instant::now(), bytes).await;
        }
    }
}

#[derive(Debug)]
struct Model {
    put_ms: f64,
    get_ms: f64,
    mib_per_s: f64,
    lanes: Semaphore,
}

impl Model {
    /// Moves `bytes`, from `ready` or from when a lane is free.
    async fn transfer(&self, ready: Instant, bytes: u64) {
        if bytes == 0 {
            return;
        }
        let (_lane, start) = match self.lanes.try_acquire() {
            Ok(lane) => (Ok(lane), ready),
            Err(_) => (self.lanes.acquire().await, Instant::now()),
        };
        let seconds = bytes as f64 / (self.mib_per_s * f64::from(1 << 20));
        pause_until(start + Duration::from_secs_f64(seconds)).await;
    }
}

/// Time to first byte: log-normal around the median, and five times that for one request in 100.
fn latency(median_ms: f64, random: &mut impl Rng) -> Duration {
    let straggle = if random.random_ratio(1, 100) { 5.0 } else { 1.0 };
    let spread = (0.3 * random.sample::<f64, _>(StandardNormal)).exp();
    Duration::from_secs_f64(median_ms * spread * straggle / 1e3)
}

/// tokio rounds both a deadline and its own sleep up to a millisecond, and an `express` GET takes only
/// 2.5. The Flink peer parks a thread precisely, so here too a thread sleeps the last stretch.
async fn pause_until(deadline: Instant) {
    const TIMER_ERROR: Duration = Duration::from_millis(2);
    if deadline > Instant::now() + TIMER_ERROR {
        tokio::time::sleep_until(deadline - TIMER_ERROR).await;
    }
    let rest = deadline - Instant::now();
    if !rest.is_zero() {
        // This fails only while the runtime shuts down.
        let _ = tokio::task::spawn_blocking(move || std::thread::sleep(rest)).await;
    }
}

impl Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(&self.store, f)
    }
}

#[async_trait]
impl ObjectStore for Storage {
    async fn put_opts(&self, path: &Path, data: PutPayload, opts: PutOptions) -> Result<PutResult> {
        self.link.send(data.content_length()).await;
        self.store.put_opts(path, data, opts).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        opts: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.link.send(0).await;
        let upload = self.store.put_multipart_opts(path, opts).await?;
        Ok(Box::new(Upload { upload, link: self.link.clone() }))
    }

    async fn get_opts(&self, path: &Path, opts: GetOptions) -> Result<GetResult> {
        let has_body = !opts.head;
        self.link.ask().await;
        let found = self.store.get_opts(path, opts).await?;
        if has_body {
            self.link.receive(found.range.end - found.range.start).await;
        }
        Ok(found)
    }

    /// Not delayed, as in the Flink peer.
    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.store.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> Listing {
        self.paged(self.store.list(prefix))
    }

    fn list_with_offset(&self, prefix: Option<&Path>, offset: &Path) -> Listing {
        self.paged(self.store.list_with_offset(prefix, offset))
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.link.ask().await;
        let found = self.store.list_with_delimiter(prefix).await?;
        for _ in 1..(found.objects.len() + found.common_prefixes.len()).div_ceil(PAGE) {
            self.link.ask().await;
        }
        Ok(found)
    }

    async fn copy_opts(&self, from: &Path, to: &Path, opts: CopyOptions) -> Result<()> {
        self.link.send(0).await;
        self.store.copy_opts(from, to, opts).await
    }
}

#[derive(Debug)]
struct Upload {
    upload: Box<dyn MultipartUpload>,
    link: Arc<Link>,
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, data: PutPayload) -> UploadPart {
        let (link, bytes) = (self.link.clone(), data.content_length());
        let part = self.upload.put_part(data);
        async move { link.send(bytes).then(|()| part).await }.boxed()
    }

    async fn complete(&mut self) -> Result<PutResult> {
        self.link.send(0).await;
        self.upload.complete().await
    }

    async fn abort(&mut self) -> Result<()> {
        self.upload.abort().await
    }
}

#[cfg(test)]
#[path = "storage_tests.rs"]
mod tests;
