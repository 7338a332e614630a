//! The worker's loop: events at the asked rate, and a checkpoint at each interval.

use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::FutureExt;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tidelog::{Job, PendingCheckpoint};

use super::workload::{BATCH, Workload};
use crate::signals::Stop;

/// The most events between two looks at the clock, as in the source of the Flink driver.
const BURST: u64 = 1024;
const IDLE: Duration = Duration::from_millis(1);

pub struct Driver {
    workload: Workload,
    interval: Duration,
    rate: u64,
    next_barrier: Instant,
    checkpoints: u64,
    /// One at a time, as in Flink by default.
    pending: Option<(Instant, PendingCheckpoint)>,
    waker: Waker,
    stop: Stop,
}

/// What the worker saw in one phase.
#[derive(Default)]
pub struct Timed {
    pub events: u64,
    /// From the barrier until the worker knows that the checkpoint is complete.
    pub commits: Vec<Duration>,
    pub holds: Vec<Duration>,
}

/// What the worker saw after a restart. The times count from the start of opening.
pub struct Recovery {
    pub first_event: Duration,
    pub first_commit: Duration,
    pub event_count: u64,
}

/// All that has been fed to the workload.
pub struct Fed {
    pub events: u64,
    pub digest: u64,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Driver {
    pub fn new(workload: Workload, interval: Duration, rate: u64, stop: Stop) -> Self {
        let (next_barrier, waker) =
            (Instant::now() + interval, Arc::new(Unpark(thread::current())).into());
        Self { workload, interval, rate, next_barrier, checkpoints: 0, pending: None, waker, stop }
    }

    /// Numbers its checkpoints after the one that `job` restored.
    pub fn after(self, job: &Job) -> Self {
        Self { checkpoints: job.next_checkpoint_id() - 1, ..self }
    }

    /// Writes each key once.
    pub fn load(&mut self) -> Result<()> {
        let progress = progress("loading", self.workload.keys)?;
        while self.workload.events < self.workload.keys {
            self.workload.load(BURST.min(self.workload.keys - self.workload.events))?;
            self.checkpoint_if_due(&mut Timed::default())?;
            progress.set_position(self.workload.events);
        }
        Ok(())
    }

    pub fn run(&mut self, phase: &'static str, duration: Duration) -> Result<Timed> {
        self.run_until(
            |elapsed| elapsed >= duration,
            &progress(phase, duration.as_millis() as u64)?,
        )
    }

    /// Advances `progress` by the milliseconds that it runs.
    pub fn run_until(
        &mut self,
        is_over: impl Fn(Duration) -> bool,
        progress: &ProgressBar,
    ) -> Result<Timed> {
        let (started, mut timed, before) = (Instant::now(), Timed::default(), progress.position());
        while !is_over(started.elapsed()) {
            self.checkpoint_if_due(&mut timed)?;
            self.feed(started.elapsed(), BURST, &mut timed)?;
            progress.set_position(before + started.elapsed().as_millis() as u64);
        }
        Ok(timed)
    }

    /// Feeds events until `duration` after `opened_at`, and until a checkpoint is complete. The
    /// rate and the checkpoint interval also count from `opened_at`, as for input that kept coming.
    pub fn recover(&mut self, opened_at: Instant, duration: Duration) -> Result<Recovery> {
        self.workload.process(1)?;
        let (first_event, mut timed) =
            (opened_at.elapsed(), Timed { events: 1, ..Timed::default() });
        let (mut first_commit, mut event_count) = (None, 0);
        self.next_barrier = opened_at + self.interval;
        loop {
            self.checkpoint_if_due(&mut timed)?;
            let elapsed = opened_at.elapsed();
            first_commit = first_commit.or((!timed.commits.is_empty()).then_some(elapsed));
            match first_commit {
                _ if elapsed < duration => event_count = timed.events,
                Some(first_commit) => {
                    return Ok(Recovery { first_event, first_commit, event_count });
                }
                None => {}
            }
            // A batch may wait for the DFS, so the clock is read after each.
            self.feed(elapsed, BATCH as u64, &mut timed)?;
        }
    }

    pub fn into_workload(self) -> Workload {
        self.workload
    }

    /// Handles up to `max_count` of the events that are due after `elapsed`, or waits for more.
    fn feed(&mut self, elapsed: Duration, max_count: u64, timed: &mut Timed) -> Result<()> {
        let due = (elapsed.as_secs_f64() * self.rate as f64) as u64;
        let count = if self.rate == 0 {
            max_count
        } else {
            max_count.min(due.saturating_sub(timed.events))
        };
        self.workload.process(count)?;
        timed.events += count;
        if count < max_count {
            thread::park_timeout(IDLE.min(self.next_barrier - Instant::now()).max(IDLE / 10));
        }
        Ok(())
    }

    /// Takes a checkpoint that is not timed, waits for it, and returns what its state must hold.
    pub fn checkpoint(&mut self) -> Result<Fed> {
        (self.checkpoints, self.pending) = (self.checkpoints + 1, None);
        self.workload.backend.checkpoint(self.checkpoints).wait()?;
        Ok(Fed { events: self.workload.events, digest: self.workload.digest })
    }

    fn checkpoint_if_due(&mut self, timed: &mut Timed) -> Result<()> {
        ensure!(!self.stop.is_requested(), "interrupted");
        let now = Instant::now();
        if self.pending.is_none() && now >= self.next_barrier {
            self.checkpoints += 1;
            self.pending = Some((now, self.workload.backend.checkpoint(self.checkpoints)));
            timed.holds.push(now.elapsed());
            self.next_barrier = (self.next_barrier + self.interval).max(now);
        }
        if let Some((barrier, pending)) = &mut self.pending
            && let Poll::Ready(complete) = pending.poll_unpin(&mut Context::from_waker(&self.waker))
        {
            timed.commits.push(barrier.elapsed());
            self.pending = None;
            complete?;
        }
        Ok(())
    }
}

pub fn progress(phase: &'static str, length: u64) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{msg:10} {wide_bar} {percent:>3}%")?;
    Ok(ProgressBar::new(length)
        .with_style(style)
        .with_message(phase)
        .with_finish(ProgressFinish::AndClear))
}
