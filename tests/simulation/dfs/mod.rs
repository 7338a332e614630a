//! An object store in memory that delays, reorders, fails and records requests.

mod client;
mod faults;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures::{FutureExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::{ObjectStore, ObjectStoreExt};
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

pub use client::{Client, ProcessFault};
pub use faults::{Conditions, Fault, Trap};

/// The size of a seal, by the format.
pub const SEAL_BYTES: u64 = 19;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Put,
    Get,
    List,
    Delete,
}

/// A request as it was sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub millis: u128,
    pub client: usize,
    pub op: Op,
    pub path: String,
    /// Sent by a PUT, or received by a GET.
    pub bytes: u64,
    pub fault: Option<Fault>,
    /// Whether it has reached the store and succeeded there.
    pub took_effect: bool,
}

/// Clones are the same store.
#[derive(Clone)]
pub struct Dfs(Arc<Mutex<Shared>>);

pub struct Shared {
    pub conditions: Conditions,
    /// All requests fail until then.
    pub down_until: Instant,
    /// Whoever sends the request with this number crashes.
    pub crash_at: Option<usize>,
    pub ignores_create_if_absent: bool,
    pub trace: Vec<Request>,
    objects: InMemory,
    traps: Vec<Trap>,
    rng: fastrand::Rng,
    began: Instant,
    clients: usize,
    /// Requests that have been sent and have yet to land.
    under_way: usize,
}

impl Dfs {
    /// An empty store without faults.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Shared {
            conditions: Conditions::HEALTHY,
            down_until: Instant::now(),
            crash_at: None,
            ignores_create_if_absent: false,
            trace: Vec::new(),
            objects: InMemory::new(),
            traps: Vec::new(),
            rng: fastrand::Rng::with_seed(seed),
            began: Instant::now(),
            clients: 0,
            under_way: 0,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Shared> {
        self.0.lock()
    }

    /// Another store, without faults, with the objects that this one has now.
    pub fn fork(&self) -> Self {
        let fork = Self::new(0);
        fork.lock().objects = self.lock().objects.fork();
        fork
    }

    /// The size of each object below a directory.
    pub fn objects(&self, directory: &str) -> BTreeMap<String, u64> {
        let listed = self.lock().objects.list(Some(&directory.into()));
        at_once(listed.map_ok(|found| (found.location.into(), found.size)).try_collect()).unwrap()
    }

    pub fn plant(&self, path: &str, bytes: impl Into<Bytes>) {
        at_once(self.lock().objects.put(&path.into(), bytes.into().into())).unwrap();
    }

    pub fn read(&self, path: &str) -> Bytes {
        let found = at_once(self.lock().objects.get(&path.into())).unwrap();
        at_once(found.bytes()).unwrap()
    }

    pub fn remove(&self, path: &str) {
        at_once(self.lock().objects.delete(&path.into())).unwrap();
    }

    /// The requests of one kind whose path holds `part`.
    pub fn requests(&self, op: Op, part: &str) -> Vec<Request> {
        let matches = |request: &&Request| request.op == op && request.path.contains(part);
        self.lock().trace.iter().filter(matches).cloned().collect()
    }

    /// Waits until every request has landed, also those whose sender is gone.
    pub async fn settle(&self) {
        while self.lock().under_way > 0 {
            tokio::time::sleep(crate::ms(500)).await;
        }
    }
}

fn at_once<T>(request: impl Future<Output = T>) -> T {
    request.now_or_never().expect("a store in memory never waits")
}

impl std::fmt::Display for Request {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { millis, client, op, path, bytes, fault, took_effect } = self;
        let outcome = if *took_effect { "done" } else { "no effect" };
        write!(f, "{millis:>7} ms, client {client}: {op:?} {path}, {bytes} B, {outcome}")?;
        fault.map_or(Ok(()), |fault| write!(f, ", {fault:?}"))
    }
}
