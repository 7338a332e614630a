//! One process's way to the store. A process is paused or killed by cutting it off here.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, ObjectStoreExt, PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult,
    RenameOptions, Result,
};
use parking_lot::Mutex;
use tidelog::Location;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{Dfs, Fault, Op, Request, Shared, at_once};

#[derive(Clone, Copy, Debug)]
pub enum ProcessFault {
    /// The request is on its way, and the process sends and hears nothing more.
    Crash,
    /// The request, all later ones and all replies are held up for this long.
    Pause(Duration),
}

#[derive(Clone)]
pub struct Client {
    pub id: usize,
    pub crashed: CancellationToken,
    pub paused: CancellationToken,
    dfs: Dfs,
    health: Arc<Mutex<Health>>,
}

#[derive(Default)]
struct Health {
    /// And after how many more requests, of one kind or of any.
    process_fault: Option<(ProcessFault, Option<Op>, usize)>,
    wakes_at: Option<Instant>,
}

impl Dfs {
    pub fn client(&self) -> Client {
        let mut shared = self.lock();
        shared.clients += 1;
        let (crashed, paused, health) = Default::default();
        Client { id: shared.clients, crashed, paused, dfs: self.clone(), health }
    }
}

impl Client {
    pub fn at(&self, directory: &str) -> Location {
        Location::from_store(Arc::new(self.clone()), directory)
    }

    /// Lets `requests` pass, of one kind or of any, and strikes at the next.
    pub fn inject_fault(&self, process_fault: ProcessFault, op: Option<Op>, requests: usize) {
        self.health.lock().process_fault = Some((process_fault, op, requests));
    }

    /// Counts a request towards the fault, and says whether it is the process's last.
    fn meets_crash(&self, op: Op) -> bool {
        let mut health = self.health.lock();
        let counts = |kind: Option<Op>| kind.is_none_or(|kind| kind == op);
        match health.process_fault.take_if(|(_, kind, _)| counts(*kind)) {
            Some((ProcessFault::Crash, _, 0)) => return true,
            Some((ProcessFault::Pause(length), _, 0)) => {
                health.wakes_at = Some(Instant::now() + length);
                self.paused.cancel();
            }
            Some((process_fault, kind, left)) => {
                health.process_fault = Some((process_fault, kind, left - 1))
            }
            None => {}
        }
        false
    }

    async fn running(&self) {
        let wakes_at = self.health.lock().wakes_at;
        if let Some(time) = wakes_at.filter(|&time| time > Instant::now()) {
            sleep_until(time).await;
        }
        if self.crashed.is_cancelled() {
            std::future::pending::<()>().await;
        }
    }

    /// `effect` runs at the store, whatever has become of the sender by then.
    async fn send<T: Send + 'static>(
        &self,
        op: Op,
        path: &Path,
        bytes: u64,
        effect: impl FnOnce(&mut Shared, usize) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let is_last = self.meets_crash(op);
        self.running().await;
        let (fate, number) = {
            let (mut shared, path) = (self.dfs.lock(), path.to_string());
            let (fate, number) = (shared.fate(op, &path), shared.trace.len());
            let (millis, client, fault) = (shared.began.elapsed().as_millis(), self.id, fate.fault);
            shared.trace.push(Request {
                millis,
                client,
                op,
                path,
                bytes,
                fault,
                took_effect: false,
            });
            shared.under_way += 1;
            if is_last || shared.crash_at == Some(number) {
                self.crashed.cancel();
            }
            (fate, number)
        };
        let dfs = self.dfs.clone();
        let landing = tokio::spawn(async move {
            sleep(fate.there).await;
            if let Some(held) = fate.held {
                held.cancelled().await;
            }
            let mut shared = dfs.lock();
            shared.under_way -= 1;
            let result = match fate.fault {
                Some(Fault::Error) => Err(failure()),
                Some(Fault::Conflict) => {
                    Err(Error::AlreadyExists { path: String::new(), source: "409".into() })
                }
                _ => effect(&mut shared, number),
            };
            shared.trace[number].took_effect = result.is_ok();
            result
        });
        let result = match fate.fault {
            Some(Fault::Straggler) => Err(failure()),
            Some(Fault::LostReply) => landing.map(|_| Err(failure())).await,
            _ => landing.await.unwrap(),
        };
        sleep(fate.back).await;
        self.running().await;
        result
    }

    /// Unsorted, and not of one moment: what comes or goes meanwhile may or may not be in it.
    async fn listing(self, directory: Path) -> Result<Vec<ObjectMeta>> {
        let present = |shared: &Shared, directory: &Path| -> BTreeMap<Path, ObjectMeta> {
            let found = shared.objects.list(Some(directory));
            at_once(found.map_ok(|meta| (meta.location.clone(), meta)).try_collect()).unwrap()
        };
        self.running().await;
        let (mut before, path) = (present(&self.dfs.lock(), &directory), directory.clone());
        let list = move |shared: &mut Shared, _| {
            let mut listed = Vec::new();
            for (path, meta) in present(shared, &directory) {
                if before.remove(&path).is_some() || shared.rng.bool() {
                    listed.push(meta);
                }
            }
            listed.extend(before.into_values().filter(|_| shared.rng.bool()));
            shared.rng.shuffle(&mut listed);
            Ok(listed)
        };
        self.send(Op::List, &path, 0, list).await
    }
}

fn failure() -> Error {
    Error::Generic { store: "simulated", source: "503 Slow Down".into() }
}

#[async_trait]
impl ObjectStore for Client {
    async fn put_opts(&self, path: &Path, data: PutPayload, opts: PutOptions) -> Result<PutResult> {
        let is_output = path.as_ref().starts_with("output/");
        assert!(is_output || opts.mode == PutMode::Create, "every object of a job is immutable");
        let (bytes, at) = (data.content_length() as u64, path.clone());
        let put = move |shared: &mut Shared, _| {
            let opts = if shared.ignores_create_if_absent { PutOptions::default() } else { opts };
            at_once(shared.objects.put_opts(&at, data, opts))
        };
        self.send(Op::Put, path, bytes, put).await
    }

    async fn get_opts(&self, path: &Path, opts: GetOptions) -> Result<GetResult> {
        let at = path.clone();
        let get = move |shared: &mut Shared, number: usize| {
            let found = at_once(shared.objects.get_opts(&at, opts))?;
            shared.trace[number].bytes = found.range.end - found.range.start;
            Ok(found)
        };
        self.send(Op::Get, path, 0, get).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let client = self.clone();
        let delete = move |path: Path| {
            let (client, at) = (client.clone(), path.clone());
            let delete = move |shared: &mut Shared, _| at_once(shared.objects.delete(&at));
            async move { client.send(Op::Delete, &path, 0, delete).await.map(|()| path) }
        };
        paths.map_ok(delete).try_buffered(8).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let listing = self.clone().listing(prefix.cloned().unwrap_or_default());
        listing.map_ok(|listed| stream::iter(listed).map(Ok)).try_flatten_stream().boxed()
    }

    async fn put_multipart_opts(
        &self,
        _: &Path,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        panic!("a store need not offer multipart uploads")
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> Result<ListResult> {
        panic!("a store need not offer directories")
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        panic!("a store need not offer copies")
    }

    /// It is atomic.
    async fn rename_opts(&self, from: &Path, to: &Path, opts: RenameOptions) -> Result<()> {
        let (source, target) = (from.clone(), to.clone());
        let rename = move |shared: &mut Shared, _| {
            at_once(shared.objects.rename_opts(&source, &target, opts))
        };
        self.send(Op::Put, to, 0, rename).await
    }
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("dfs")
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Client({})", self.id)
    }
}
