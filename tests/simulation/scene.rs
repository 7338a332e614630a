//! Shorthand for tests that stage one scenario by hand.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use tempfile::TempDir;
use tidelog::store::Memory;
use tidelog::{Backend, CheckpointName, Job, JobBuilder, Result, Router, Subtask};
use tokio::time::sleep;

use crate::dfs::{Client, Dfs, Op, SEAL_BYTES};
use crate::{ms, scratch, simulate};

/// The keys that [`Worker`]s have between them.
pub const KEYS: Range<u32> = 0..256;

/// By key, the version that its value was made from.
pub type Versions = BTreeMap<u32, u64>;

pub struct Scene {
    pub dfs: Dfs,
    root: TempDir,
    directories: Cell<u32>,
}

/// Plays a scenario several times, each with other latencies.
pub fn play(scenario: impl AsyncFn(&Scene) -> Result<()>) {
    for seed in 0..3 {
        play_once(seed, &scenario);
    }
}

pub fn play_once(seed: u64, scenario: impl AsyncFn(&Scene) -> Result<()>) {
    let played = simulate(seed, async {
        scenario(&Scene { dfs: Dfs::new(seed), root: scratch(), directories: Cell::new(0) }).await
    });
    played.unwrap();
}

impl Scene {
    /// A new process of the job in the directory `job`.
    pub fn job(&self) -> JobBuilder {
        self.job_at(&self.dfs.client(), "job")
    }

    pub fn job_at(&self, client: &Client, directory: &str) -> JobBuilder {
        let builder = Job::builder(client.at(directory)).store(Memory).memory(16 << 20);
        builder.local_folder(self.empty_directory()).materialize_interval(ms(3_600_000))
    }

    pub fn empty_directory(&self) -> PathBuf {
        self.root.path().join(self.directories.replace(self.directories.get() + 1).to_string())
    }

    /// What a restore would find now. It works on a copy of the store, and so fences no one.
    pub async fn restorable(&self, checkpoint: Option<CheckpointName>) -> Result<Versions> {
        let builder = self.job_at(&self.dfs.fork().client(), "job");
        let builder = checkpoint.into_iter().fold(builder, JobBuilder::go_back_to);
        Worker::start(builder).await?.read()
    }

    /// The job's objects in a directory, without seals.
    pub fn data(&self, directory: &str) -> Vec<String> {
        let objects = self.dfs.objects(&format!("job/{directory}")).into_iter();
        objects.filter(|(_, size)| *size != SEAL_BYTES).map(|(path, _)| path).collect()
    }

    pub fn holds(&self, path: &str) -> bool {
        self.dfs.objects("").contains_key(path)
    }

    /// The bytes that all requests of one kind have moved.
    pub fn traffic(&self, op: Op) -> u64 {
        self.dfs.requests(op, "").iter().map(|request| request.bytes).sum()
    }
}

/// Lets all background work that can end, end.
pub async fn rest() {
    sleep(ms(10_000)).await;
}

/// One backend, with one value for each key.
pub struct Worker {
    pub job: Job,
    pub backend: Backend<u32>,
    keys: Vec<u32>,
}

impl Worker {
    pub async fn start(builder: JobBuilder) -> Result<Self> {
        Self::open(&builder.open().await?, "totals", 0, 1).await
    }

    pub async fn open(job: &Job, operator: &str, index: u32, count: u32) -> Result<Self> {
        let backend = job.subtask_backend(operator, Subtask { index, count }).await?;
        let mut router = Router::new(job.key_groups(), count)?;
        let keys = KEYS.filter(|key| router.subtask(key).unwrap() == index).collect();
        Ok(Self { job: job.clone(), backend, keys })
    }

    /// Sets those of `keys` that are its own, each to about a kilobyte.
    pub fn write(&mut self, keys: Range<u32>, version: u64) -> Result<()> {
        let state = self.backend.value::<(u64, String)>("value")?;
        for key in self.keys.iter().filter(|key| keys.contains(key)) {
            let mut rng = fastrand::Rng::with_seed(version << 32 | u64::from(*key));
            state
                .set(&mut self.backend.key(key), &(version, crate::world::text(&mut rng, 1400)))?;
        }
        Ok(())
    }

    pub fn read(&mut self) -> Result<Versions> {
        let (state, mut found) = (self.backend.value::<(u64, String)>("value")?, Versions::new());
        for key in &self.keys {
            found
                .extend(state.get(&mut self.backend.key(key))?.map(|(version, _)| (*key, version)));
        }
        Ok(found)
    }

    /// Writes version `id`, and completes checkpoint `id`.
    pub async fn commit(&mut self, keys: Range<u32>, id: u64) -> Result<CheckpointName> {
        self.write(keys, id)?;
        Ok(self.backend.checkpoint(id).await?.name())
    }

    /// Rewrites `keys` in checkpoint `id`, takes a snapshot, and names that in the next checkpoint.
    /// All that came before is then garbage.
    pub async fn move_on(&mut self, keys: Range<u32>, id: u64) -> Result<()> {
        self.commit(keys, id).await?;
        self.job.materialize().await?;
        self.backend.checkpoint(id + 1).await.map(drop)
    }
}

/// Completes a checkpoint of workers that may be in different processes.
pub async fn checkpoint_all(workers: &mut [Worker], id: u64) -> Result<()> {
    let mut pending: Vec<_> = workers.iter_mut().map(|w| w.backend.checkpoint(id)).collect();
    for pending in &mut pending {
        let part = pending.durable().await?;
        workers.iter().try_for_each(|worker| worker.job.acknowledge(part.clone()))?;
    }
    futures::future::try_join_all(pending).await.map(drop)
}

/// One subtask in each of `count` processes.
pub async fn start_processes(builder: impl Fn() -> JobBuilder, count: u32) -> Result<Vec<Worker>> {
    let leader = builder().writers(count).open().await?;
    let mut workers = vec![Worker::open(&leader, "totals", 0, count).await?];
    for index in 1..count {
        let job = builder().join(leader.ticket(), index).open().await?;
        workers.push(Worker::open(&job, "totals", index, count).await?);
    }
    Ok(workers)
}

/// The outcome of these writes, in their order.
pub fn versions<const N: usize>(writes: [(Range<u32>, u64); N]) -> Versions {
    writes.into_iter().flat_map(|(keys, version)| keys.map(move |key| (key, version))).collect()
}
