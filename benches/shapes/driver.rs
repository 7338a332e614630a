//! One measurement: a start, work between checkpoints, a crash and a restore.

use std::ops::Range;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tidelog::codec::Key;
use tidelog::{Backend, block_on};

use crate::cluster::{Cluster, Layout};

const INTERVAL: Duration = Duration::from_millis(200);
/// The most operations between two looks at the clock.
const BURST: u64 = 256;

/// A kind of state, and what is done with it. The size is a number of entries.
pub trait Shape: Sized + 'static {
    type Key: Key + ?Sized;
    type Handle;

    fn open(backend: &mut Backend<Self::Key>) -> tidelog::Result<Self::Handle>;

    /// What comes before the work, and is not timed.
    fn prepare(&self, _driver: &mut Driver<Self>, _size: u64) -> Result<()> {
        Ok(())
    }

    fn work(&self, driver: &mut Driver<Self>, size: u64) -> Result<()>;

    /// Fails unless a sample of the state is as the work left it.
    fn check(&self, cluster: &mut ClusterOf<Self>, size: u64) -> Result<()>;
}

pub type ClusterOf<S> = Cluster<<S as Shape>::Key, <S as Shape>::Handle>;

pub struct Figures {
    pub start: Duration,
    pub total: Duration,
    pub operations: u64,
    /// Fastest first, and never empty.
    pub commits: Vec<Duration>,
    pub restore: Duration,
}

pub fn measure<S: Shape>(
    shape: &S,
    layout: Layout,
    pace: Option<Duration>,
    size: u64,
) -> Result<Figures> {
    let directory = tempfile::tempdir()?;
    let open = || {
        let started = Instant::now();
        let cluster = block_on(Cluster::open(directory.path(), layout, S::open))?;
        anyhow::Ok((cluster, started.elapsed()))
    };

    let (cluster, start) = open()?;
    let mut driver = Driver::new(cluster, None);
    shape.prepare(&mut driver, size)?;
    driver.await_commit()?;

    let (mut driver, started) = (Driver::new(driver.cluster, pace), Instant::now());
    shape.work(&mut driver, size)?;
    driver.commit()?;
    let (total, Driver { cluster, operations, mut commits, .. }) = (started.elapsed(), driver);
    commits.sort();
    cluster.crash();

    let (mut cluster, restore) = open().context("cannot restore")?;
    shape.check(&mut cluster, size).context("after the restore")?;
    cluster.crash();
    Ok(Figures { start, total, operations, commits, restore })
}

/// Runs operations, and takes a checkpoint at each interval.
pub struct Driver<S: Shape> {
    pub cluster: ClusterOf<S>,
    /// The time over which `each` spreads its operations. Without one they run flat out.
    pace: Option<Duration>,
    next_barrier: Instant,
    /// One at a time, as with the coordinator's defaults.
    pending: Option<JoinHandle<Result<Duration>>>,
    operations: u64,
    commits: Vec<Duration>,
}

impl<S: Shape> Driver<S> {
    fn new(cluster: ClusterOf<S>, pace: Option<Duration>) -> Self {
        let next_barrier = Instant::now() + INTERVAL;
        Self { cluster, pace, next_barrier, pending: None, operations: 0, commits: Vec::new() }
    }

    /// Does one operation for each number.
    pub fn each(
        &mut self,
        numbers: Range<u64>,
        operation: impl Fn(&mut ClusterOf<S>, u64) -> Result<()>,
    ) -> Result<()> {
        let (started, count) = (Instant::now(), numbers.end - numbers.start);
        // Where there are few operations each is slow, and a full burst would delay the barrier.
        let burst = (count / 1000).clamp(1, BURST);
        for first in numbers.clone().step_by(burst as usize) {
            let end = numbers.end.min(first + burst);
            (first..end).try_for_each(|number| operation(&mut self.cluster, number))?;
            if let Some(pace) = self.pace {
                let due = pace.mul_f64((end - numbers.start) as f64 / count as f64);
                thread::sleep(due.saturating_sub(started.elapsed()));
            }
            self.checkpoint_if_due()?;
        }
        self.operations += count;
        Ok(())
    }

    /// Takes a checkpoint now, and waits for it.
    pub fn commit(&mut self) -> Result<()> {
        self.barrier()?;
        self.await_commit()
    }

    pub fn checkpoint_if_due(&mut self) -> Result<()> {
        let now = Instant::now();
        if now >= self.next_barrier && self.pending.as_ref().is_none_or(JoinHandle::is_finished) {
            self.next_barrier = now + INTERVAL;
            self.barrier()?;
        }
        Ok(())
    }

    fn barrier(&mut self) -> Result<()> {
        self.await_commit()?;
        self.pending = Some(self.cluster.checkpoint());
        Ok(())
    }

    fn await_commit(&mut self) -> Result<()> {
        if let Some(pending) = self.pending.take() {
            self.commits.push(pending.join().expect("following a checkpoint does not panic")?);
        }
        Ok(())
    }
}
