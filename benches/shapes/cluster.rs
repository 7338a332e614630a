//! All writers and backends of one run of a job, in this process.

use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use futures::future::try_join_all;
use tidelog::codec::Key;
use tidelog::{
    Backend, Clock, Job, JobBuilder, Location, ManualClock, PendingCheckpoint, Router, Subtask,
    block_on,
};

use crate::storage::{Profile, Storage};

/// The budget of each writer, where several share this machine.
const WRITER_MEMORY: u64 = 32 << 20;
/// How long the threads of a dropped job get to end, so that they slow nothing that is timed.
const WIND_DOWN: Duration = Duration::from_millis(300);

/// One operator's subtasks, dealt out to the writers in turn.
#[derive(Clone, Copy)]
pub struct Layout {
    writers: u32,
    subtasks: u32,
}

impl Layout {
    /// All on one writer.
    pub fn backends(count: u32) -> Self {
        Self { writers: 1, subtasks: count }
    }

    /// With one backend each.
    pub fn writers(count: u32) -> Self {
        Self { writers: count, subtasks: count }
    }

    /// Each writer has its own link to the storage, as it would on its own machine.
    fn builder(self, directory: &Path, clock: &ManualClock) -> Result<JobBuilder> {
        let storage = Arc::new(Storage::modelled(Profile::S3, directory)?);
        let builder = Job::builder(Location::from_store(storage, "")).clock(Ahead(clock.clone()));
        Ok(if self.writers > 1 { builder.memory(WRITER_MEMORY) } else { builder })
    }
}

/// The system's time plus an offset, so that a write with a TTL still pays for reading the clock.
struct Ahead(ManualClock);

impl Clock for Ahead {
    fn now_ms(&self) -> u64 {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64 + self.0.now_ms()
    }
}

/// Keys are of type `K`, and each backend has a state with a handle of type `H`.
pub struct Cluster<K: ?Sized, H> {
    jobs: Vec<Job>,
    subtasks: Vec<(H, Backend<K>)>,
    router: Router,
    next_id: u64,
    /// How far this run's clock is ahead of the system's.
    pub clock: ManualClock,
}

impl<K: Key + ?Sized, H> Cluster<K, H> {
    /// Restores the job in `directory`, if there is one.
    pub async fn open(
        directory: &Path,
        layout: Layout,
        open_state: impl Fn(&mut Backend<K>) -> tidelog::Result<H>,
    ) -> Result<Self> {
        let (Layout { writers, subtasks: count }, clock) = (layout, ManualClock::default());
        let leader = layout.builder(directory, &clock)?.writers(writers).open().await?;
        let members = try_join_all((1..writers).map(async |writer| {
            anyhow::Ok(
                layout.builder(directory, &clock)?.join(leader.ticket(), writer).open().await?,
            )
        }))
        .await?;
        let (router, next_id) =
            (Router::new(leader.key_groups(), count)?, leader.next_checkpoint_id());
        let jobs: Vec<_> = [leader].into_iter().chain(members).collect();
        let subtasks = try_join_all((0..count).map(async |index| {
            let job = &jobs[(index % writers) as usize];
            let mut backend = job.subtask_backend("shape", Subtask { index, count }).await?;
            anyhow::Ok((open_state(&mut backend)?, backend))
        }))
        .await?;
        Ok(Self { jobs, subtasks, router, next_id, clock })
    }

    /// The subtask that has `key`.
    pub fn owner(&mut self, key: &K) -> Result<&mut (H, Backend<K>)> {
        let index = if self.subtasks.len() > 1 { self.router.subtask(key)? } else { 0 };
        Ok(&mut self.subtasks[index as usize])
    }

    /// The subtask of a job that has no other.
    pub fn only(&mut self) -> &mut (H, Backend<K>) {
        assert_eq!(self.subtasks.len(), 1, "this shape needs a layout of one backend");
        &mut self.subtasks[0]
    }

    /// Cuts all backends. A thread follows the checkpoint and times it, since the worker may be
    /// blocked in a write when it completes.
    pub fn checkpoint(&mut self) -> JoinHandle<Result<Duration>> {
        let (barrier, id, jobs) = (Instant::now(), self.next_id, self.jobs.clone());
        self.next_id += 1;
        let pending = self.subtasks.iter_mut().map(|(_, backend)| backend.checkpoint(id)).collect();
        thread::spawn(move || block_on(complete(&jobs, pending)).map(|()| barrier.elapsed()))
    }

    /// Brings all that has been cut into the stores and into a snapshot.
    pub fn materialize(&self) -> Result<()> {
        block_on(try_join_all(self.jobs.iter().map(Job::materialize)))?;
        Ok(())
    }

    pub fn crash(self) {
        drop(self);
        thread::sleep(WIND_DOWN);
    }
}

/// `pending` is by subtask, so it starts with one of each writer's.
async fn complete(jobs: &[Job], mut pending: Vec<PendingCheckpoint>) -> Result<()> {
    let announcements = pending[..jobs.len()].iter_mut().map(|pending| async move {
        let part = pending.durable().await?;
        let mut others = jobs.iter().filter(|job| job.writer() != part.writer());
        others.try_for_each(|job| job.acknowledge(part.clone()))
    });
    try_join_all(announcements).await?;
    try_join_all(pending).await?;
    Ok(())
}
