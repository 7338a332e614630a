//! All processes of a job that runs the workload.

use std::ops::RangeInclusive;
use std::time::Duration;

use tidelog::store::Memory;
use tidelog::{CheckpointName, Job, JobBuilder, Location, ManualClock, Result, Subtask};

use crate::workload::{Contents, OPERATOR, Worker};

pub const KEY_GROUPS: u32 = 8;
/// The time on every job's clock, which is after all timers.
pub const NOW: Duration = Duration::from_secs(1000);

pub fn clock(time: Duration) -> ManualClock {
    let clock = ManualClock::default();
    clock.advance(time);
    clock
}

/// A job that materializes only when it is told to.
pub fn job(location: impl Into<Location>) -> JobBuilder {
    let job = Job::builder(location).store(Memory).clock(clock(NOW)).key_groups(KEY_GROUPS);
    job.materialize_interval(Duration::from_secs(1_000_000))
}

/// What a job that starts from `source` holds. The source stays as it is.
pub async fn contents_of(source: impl Into<Location>) -> Result<Contents> {
    Fleet::single(job(crate::bucket::Bucket::new().at()).start_from(source)).await?.read()
}

/// Dropping it is a crash.
pub struct Fleet {
    pub jobs: Vec<Job>,
    workers: Vec<Worker>,
}

impl Fleet {
    pub async fn single(job: JobBuilder) -> Result<Self> {
        Self::open(job, 1, 1).await
    }

    pub async fn open(job: JobBuilder, writers: u32, subtasks: u32) -> Result<Self> {
        let mut jobs = vec![job.clone().writers(writers).open().await?];
        for writer in 1..writers {
            jobs.push(job.clone().join(jobs[0].ticket(), writer).open().await?);
        }
        let mut workers = Vec::new();
        for index in 0..subtasks {
            let job = &jobs[(index * writers / subtasks) as usize];
            let backend = job.subtask_backend(OPERATOR, Subtask { index, count: subtasks }).await?;
            workers.push(Worker::open(backend, job.key_groups())?);
        }
        Ok(Self { jobs, workers })
    }

    /// Plays each round, and takes the checkpoint of that id. Returns the last.
    pub async fn play(&mut self, rounds: RangeInclusive<u64>) -> Result<CheckpointName> {
        let mut last = None;
        for round in rounds {
            let mut pending = Vec::new();
            for worker in &mut self.workers {
                worker.play(round)?;
                pending.push(worker.backend.checkpoint(round));
            }
            for part in &mut pending {
                let part = part.durable().await?;
                self.jobs.iter().try_for_each(|job| job.acknowledge(part.clone()))?;
            }
            for part in pending {
                last = Some(part.await?.name());
            }
        }
        Ok(last.expect("a round"))
    }

    pub async fn materialize(&self) -> Result<()> {
        for job in &self.jobs {
            job.materialize().await?;
        }
        Ok(())
    }

    /// Rounds 1 to 6, which leave a snapshot chain and a log after it.
    pub async fn play_history(&mut self) -> Result<CheckpointName> {
        self.play(1..=2).await?;
        self.materialize().await?;
        self.play(3..=3).await?;
        self.materialize().await?;
        self.play(4..=6).await
    }

    /// Like [`Self::play_history`], over two runs with two writers, so that the second one's
    /// snapshots use packs of the first.
    pub async fn with_history(job: JobBuilder) -> Result<Self> {
        let mut first = Self::open(job.clone(), 2, 2).await?;
        first.play(1..=1).await?;
        first.materialize().await?;
        first.play(2..=2).await?;
        drop(first);
        let mut second = Self::open(job, 2, 3).await?;
        second.play(3..=3).await?;
        second.materialize().await?;
        second.play(4..=6).await?;
        Ok(second)
    }

    pub fn read(&mut self) -> Result<Contents> {
        let mut all = Contents::default();
        self.workers.iter_mut().try_for_each(|worker| worker.read(&mut all))?;
        Ok(all)
    }

    pub async fn close(self) -> Result<()> {
        for job in self.jobs.into_iter().rev() {
            job.close().await?;
        }
        Ok(())
    }
}
