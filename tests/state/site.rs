//! A place to run jobs in, one after another.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use tidelog::codec::Key;
use tidelog::object_store::ObjectStore;
use tidelog::object_store::memory::InMemory;
use tidelog::state::KeyedState;
use tidelog::store::{File, Fjall, Memory, OpenStore, Sled, StateStore};
use tidelog::{
    Backend, ErrorKind, Job, JobBuilder, Location, ManualClock, Result, Subtask, block_on,
};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;

/// Makes a test for each store of each function that takes a [`Store`].
macro_rules! on_each_store {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::site::Store;

            #[test]
            fn memory() -> tidelog::Result<()> {
                super::$test(Store::Memory)
            }

            #[test]
            fn sled() -> tidelog::Result<()> {
                super::$test(Store::Sled)
            }

            #[test]
            fn file() -> tidelog::Result<()> {
                super::$test(Store::File)
            }

            #[test]
            fn fjall() -> tidelog::Result<()> {
                super::$test(Store::Fjall)
            }
        }
    )*};
}

#[derive(Clone, Copy, Debug)]
pub enum Store {
    Memory,
    Sled,
    File,
    Fjall,
}

impl Store {
    pub fn another(self) -> Self {
        match self {
            Self::Memory => Self::Sled,
            Self::Sled => Self::File,
            Self::File => Self::Fjall,
            Self::Fjall => Self::Memory,
        }
    }
}

impl OpenStore for Store {
    fn open(&self, directory: &Path, memory: u64) -> Result<Box<dyn StateStore>> {
        match self {
            Self::Memory => Memory.open(directory, memory),
            Self::Sled => Sled.open(directory, memory),
            Self::File => File.open(directory, memory),
            Self::Fjall => Fjall.open(directory, memory),
        }
    }
}

/// A DFS and a clock that outlive jobs, and the settings of the next job.
pub struct Site {
    pub dfs: Arc<InMemory>,
    pub clock: ManualClock,
    pub store: Store,
    pub memory: u64,
    pub key_groups: u32,
}

impl Site {
    pub fn new(store: Store) -> Self {
        let (dfs, clock) = Default::default();
        Self { dfs, clock, store, memory: 16 * MIB, key_groups: 8 }
    }

    pub fn builder(&self) -> JobBuilder {
        Job::builder(Location::from_store(self.dfs.clone(), "job"))
            .store(self.store)
            .clock(self.clock.clone())
            .memory(self.memory)
            .key_groups(self.key_groups)
            .materialize_interval(Duration::from_secs(3600))
    }

    pub fn advance(&self, millis: u64) {
        self.clock.advance(Duration::from_millis(millis));
    }
}

/// All backends of an operator.
pub fn subtasks<K: Key + ?Sized>(job: &Job, count: u32) -> Result<Vec<Backend<K>>> {
    let open = |index| block_on(job.subtask_backend("operator", Subtask { index, count }));
    (0..count).map(open).collect()
}

/// Takes checkpoint `id` on all `backends`, and waits for it.
pub fn checkpoint<'a, K: Key + ?Sized>(
    backends: impl IntoIterator<Item = &'a mut Backend<K>>,
    id: u64,
) -> Result<()> {
    let pending: Vec<_> = backends.into_iter().map(|backend| backend.checkpoint(id)).collect();
    pending.into_iter().try_for_each(|pending| pending.wait().map(drop))
}

/// A job of one backend.
pub struct Single<K: ?Sized> {
    pub backend: Backend<K>,
    pub job: Job,
    next_id: u64,
}

impl Site {
    pub fn start<K: Key + ?Sized>(&self) -> Result<Single<K>> {
        let job = block_on(self.builder().open())?;
        let (backend, next_id) = (block_on(job.backend("operator"))?, job.next_checkpoint_id());
        Ok(Single { backend, job, next_id })
    }

    /// Has `write` fill a job, and `check` look at it at every later stage of that state's life.
    pub fn throughout<K: Key + ?Sized>(
        &self,
        write: impl FnOnce(&mut Backend<K>) -> Result<()>,
        mut check: impl FnMut(&mut Backend<K>) -> Result<()>,
    ) -> Result<()> {
        let mut check = |stage: &str, run: &mut Single<K>| {
            println!("{stage}");
            check(&mut run.backend)
        };
        let mut run = self.start()?;
        write(&mut run.backend)?;
        check("live", &mut run)?;
        run.checkpoint()?;
        check("after a checkpoint", &mut run)?;
        run = self.restart(run)?;
        check("restored from the log", &mut run)?;
        run.materialize()?;
        check("after a materialization", &mut run)?;
        run = self.restart(run)?;
        check("restored from a snapshot", &mut run)
    }

    /// Crashes a job, and starts the next.
    pub fn restart<K: Key + ?Sized>(&self, run: Single<K>) -> Result<Single<K>> {
        drop(run);
        self.start()
    }

    /// The number of objects on the DFS, and their bytes.
    pub fn usage(&self) -> (usize, u64) {
        let objects: Vec<_> = block_on(self.dfs.list(None).try_collect()).expect("a listing");
        (objects.len(), objects.iter().map(|object| object.size).sum())
    }
}

impl<K: Key + ?Sized> Single<K> {
    pub fn checkpoint(&mut self) -> Result<()> {
        self.next_id += 1;
        checkpoint([&mut self.backend], self.next_id - 1)
    }

    /// Puts all state into a snapshot, and takes a checkpoint that starts from it.
    pub fn materialize(&mut self) -> Result<()> {
        self.checkpoint()?;
        block_on(self.job.materialize())?;
        self.checkpoint()
    }

    /// Takes a last checkpoint, and collects.
    pub fn close(mut self) -> Result<()> {
        self.checkpoint()?;
        block_on(self.job.close())
    }
}

/// All keys and namespaces of a state, sorted.
pub fn keys_of<S: KeyedState, K: Key<Owned: Ord> + ?Sized>(
    state: &S,
    backend: &mut Backend<K>,
) -> Result<Vec<(K::Owned, Namespace<S>)>>
where
    Namespace<S>: Ord,
{
    let mut visit = state.keys(backend)?;
    let keys = std::iter::from_fn(|| visit.next(backend).transpose());
    let mut keys = keys.collect::<Result<Vec<_>>>()?;
    keys.sort();
    Ok(keys)
}

type Namespace<S> = <<S as KeyedState>::Namespace as Key>::Owned;

/// Bytes that do not compress.
pub fn noise(seed: u64, len: u64) -> Bytes {
    let mut bytes = vec![0; len as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, kind: ErrorKind, says: &str) {
    let Err(error) = result else { panic!("expected an error that says {says:?}") };
    assert!(error.kind() == kind && error.to_string().contains(says), "{error:?}");
}
