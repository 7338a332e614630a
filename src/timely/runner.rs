//! The entry point: connects the processes, opens the job and runs the workers.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use super::failure::Failure;
use super::network::Network;
use super::pace::{HEARTBEAT, Settings};
use super::startup::{self, RunnerStartup};
use super::{Checkpoint, Cluster, Flow, Pacing, worker};
use crate::job::PreparedJob;
use crate::options::within;
use crate::runtime::CoordinatorOptions;
use crate::{Error, ErrorKind, Job, JobBuilder, Result, Stats, block_on};

/// The most worker threads that one process may have.
pub const MAX_WORKERS: u32 = 1024;

/// How many complete checkpoints may wait for the observer before a worker does.
const UNOBSERVED: usize = 1024;

/// Runs a checkpointed dataflow on this process's threads, alone or in a [`Cluster`].
#[must_use]
pub struct Runner<'a> {
    job: JobBuilder,
    settings: Settings,
    cluster: Option<Cluster>,
    on_start: Box<dyn FnMut(&Job) + 'a>,
    on_checkpoint: Box<OnCheckpoint<'a>>,
}

type OnCheckpoint<'a> = dyn FnMut(Checkpoint, &Job) + 'a;

/// How a run has ended. All output up to its last checkpoint is committed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// Whether it was [asked to stop](Runner::stop_on) before its input had ended.
    pub stopped: bool,
    /// What this process has done.
    pub stats: Stats,
}

impl<'a> Runner<'a> {
    /// One worker, and a checkpoint every second. The runner sets `job`'s
    /// [`writers`](JobBuilder::writers), [`join`](JobBuilder::join) and
    /// [`tolerated_outage`](JobBuilder::tolerated_outage) itself.
    pub fn new(job: JobBuilder) -> Self {
        let settings = Settings {
            workers: 1,
            checkpoints: CoordinatorOptions::default(),
            pacing: Pacing::default(),
            stop: Arc::default(),
            watermark_reset: None,
            restore_options: String::new(),
        };
        let (on_start, on_checkpoint) = (Box::new(|_: &Job| {}), Box::new(|_, _: &Job| {}));
        Self { job, settings, cluster: None, on_start, on_checkpoint }
    }

    /// The number of worker threads, which must be the same in all processes. It may differ from
    /// one run to the next.
    pub fn workers(mut self, count: u32) -> Self {
        self.settings.workers = count;
        self
    }

    /// Sets [`CoordinatorOptions::interval`].
    pub fn interval(mut self, interval: Duration) -> Self {
        self.settings.checkpoints.interval = interval;
        self
    }

    /// When to take checkpoints, and when to give up. It replaces the [`interval`](Self::interval).
    ///
    /// Those of process 0 count, but each process also applies its own `tolerated_outage` to its
    /// restore, its log and its file sinks.
    pub fn checkpoints(mut self, options: CoordinatorOptions) -> Self {
        self.settings.checkpoints = options;
        self
    }

    /// How far the sources may run ahead, and when one counts as idle.
    pub fn pacing(mut self, pacing: Pacing) -> Self {
        self.settings.pacing = pacing;
        self
    }

    /// Lowers the restored watermark to `watermark`, after wrong event times have advanced it.
    /// Windows after that time open again, so those that have fired may fire a second time.
    ///
    /// It has its effect once for each value, so the call may stay in the program.
    pub fn reset_watermark(mut self, watermark: u64) -> Self {
        self.settings.watermark_reset = Some(watermark);
        self
    }

    /// Makes this process one of several.
    pub fn cluster(mut self, cluster: Cluster) -> Self {
        self.cluster = Some(cluster);
        self
    }

    /// Once `flag` is set, by a signal handler say, all processes stop on a last checkpoint. Timers
    /// that have not fired stay in it.
    pub fn stop_on(mut self, flag: Arc<AtomicBool>) -> Self {
        self.settings.stop = flag;
        self
    }

    /// Is called on this thread once the job is open. A clone of the job gives its
    /// [`stats`](Job::stats) on any thread.
    pub fn on_start(mut self, observe: impl FnMut(&Job) + 'a) -> Self {
        self.on_start = Box::new(observe);
        self
    }

    /// Is called on this thread for each checkpoint that completes.
    pub fn on_checkpoint(mut self, observe: impl FnMut(Checkpoint, &Job) + 'a) -> Self {
        self.on_checkpoint = Box::new(observe);
        self
    }

    /// Calls `build` once on each worker, restores the job, and runs until the input ends or a stop
    /// is asked for.
    ///
    /// A job that is running is fenced only once all workers have built the same dataflow, and that
    /// fits the checkpoint and the outputs.
    ///
    /// The first error or panic on any worker of any process stops them all, and is returned.
    pub fn run(mut self, build: impl Fn(&Flow) -> Result<()> + Sync) -> Result<Outcome> {
        within("workers", self.settings.workers, 1, MAX_WORKERS)?;
        self.settings.checkpoints.check()?;
        self.settings.pacing.check()?;
        let failure = Failure::default();
        let mut network = Network::connect(self.cluster.as_ref(), &self.settings, &failure)?;
        let ran = failure.note(self.run_connected(&mut network, &failure, &build));
        drop(network);
        failure.check()?;
        let (job, stopped) = ran.ok_or_else(crate::executor::closed)?;
        block_on(job.clone().close())?;
        Ok(Outcome { stopped, stats: job.stats() })
    }

    fn run_connected(
        &mut self,
        network: &mut Network,
        failure: &Failure,
        build: &(dyn Fn(&Flow) -> Result<()> + Sync),
    ) -> Result<(Job, bool)> {
        let worker_count = self.settings.workers;
        let builder = self.job.clone().tolerated_outage(self.settings.checkpoints.tolerated_outage);
        let parallelism = network.count_processes().saturating_mul(worker_count);
        let prepared = block_on(PreparedJob::new(builder.parallelism(parallelism)))?;
        self.settings.restore_options = format!(
            "the watermark reset {:?} and {:?}",
            self.settings.watermark_reset,
            prepared.mapping()
        );
        let (seats, _threads) = network.seats(worker_count)?;
        let (settings, mut prepared) = (&self.settings, Some(prepared));
        thread::scope(|scope| {
            let (completed, observed) = sync_channel(UNOBSERVED);
            let (mut workers, mut startups) = (Vec::new(), Vec::<RunnerStartup>::new());
            for (index, seat) in seats.into_iter().enumerate() {
                let (startup, runner_end) = startup::connect_worker(prepared.take());
                let completed = completed.clone();
                let work = move || worker::run(seat, startup, settings, failure, completed, build);
                let thread = thread::Builder::new().name(format!("tidelog-worker-{index}"));
                let spawned = thread.spawn_scoped(scope, work).map_err(Error::no_thread);
                workers.extend(failure.note(spawned));
                startups.push(runner_end);
            }
            drop(completed);
            // The failure is set before `startups` is dropped, which makes the workers fail too.
            let (_unwinding, mut blocked_since) = (StopOnPanic(failure), None);
            let job = startup::open_job(&mut startups, network, failure, &mut self.on_start);
            let job = job.inspect_err(|cause| failure.set(cause.clone()))?;
            loop {
                match observed.recv_timeout(HEARTBEAT) {
                    Ok(checkpoint) => (self.on_checkpoint)(checkpoint, &job),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => break,
                }
                failure.note(job.process().executor.check());
                failure.note(check_outage(&job, settings, &mut blocked_since));
                // This frees workers that are restoring, or waiting for the store.
                stop_if_failed(&job, failure);
            }
            let stopped = workers.into_iter().any(|worker| worker.join().is_ok_and(|it| it));
            // The caller may have kept a clone, which would keep the job running.
            stop_if_failed(&job, failure);
            Ok((job, stopped))
        })
    }
}

/// The coordinator runs on a worker, and cannot give up while a write has blocked that.
fn check_outage(job: &Job, settings: &Settings, since: &mut Option<(Instant, u64)>) -> Result<()> {
    let uploads = job.process().metrics.stats.lock().log_uploads;
    let is_blocked = job.process().budget.may_block_on_log();
    since.take_if(|(_, seen)| !is_blocked || *seen != uploads);
    let blocked = since.get_or_insert_with(|| (Instant::now(), uploads)).0.elapsed();
    if !is_blocked || blocked <= settings.checkpoints.tolerated_outage {
        return Ok(());
    }
    let why = format!("the log could not be written for {blocked:.0?}");
    Err(Error::new(ErrorKind::Unavailable, why).context(&job.dfs().location))
}

fn stop_if_failed(job: &Job, failure: &Failure) {
    if let Err(cause) = failure.check() {
        job.process().executor.fail(cause);
    }
}

/// An observer's panic goes on to the caller only once the workers have ended.
struct StopOnPanic<'a>(&'a Failure);

impl Drop for StopOnPanic<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.set(Error::invalid("an observer of the job panicked"));
        }
    }
}

impl std::fmt::Debug for Runner<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut f = f.debug_struct("Runner");
        f.field("job", &self.job).field("cluster", &self.cluster).finish_non_exhaustive()
    }
}
