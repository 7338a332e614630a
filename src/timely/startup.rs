//! The order of a start: build the dataflow, validate it, and only then open the job.
//!
//! Every worker builds its dataflow without a job, and reports its [`Plan`] to the runner's thread.
//! The first worker of each process validates states and connectors against the checkpoint before
//! it reports. Process 0 fences the running job once all plans of all processes agree.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};

use super::failure::Failure;
use super::network::Network;
use super::pace::HEARTBEAT;
use super::plan::Plan;
use crate::executor::closed;
use crate::job::PreparedJob;
use crate::{Job, Result};

/// A worker's end. Each channel carries at most two messages.
pub(super) struct WorkerStartup {
    /// Only the first worker has it, until it reports.
    pub prepared: Option<PreparedJob>,
    reports: Sender<(Plan, Option<PreparedJob>)>,
    job: Receiver<Job>,
}

/// The runner's end, for one worker.
pub(super) struct RunnerStartup {
    reports: Receiver<(Plan, Option<PreparedJob>)>,
    job: Sender<Job>,
    plan: Plan,
}

pub(super) fn connect_worker(prepared: Option<PreparedJob>) -> (WorkerStartup, RunnerStartup) {
    let ((report_sender, reports), (job_sender, job)) = (channel(), channel());
    let runner = RunnerStartup { reports, job: job_sender, plan: Plan::default() };
    (WorkerStartup { prepared, reports: report_sender, job }, runner)
}

impl WorkerStartup {
    /// Reports `plan`, and waits for the job. After an incomplete plan, report the complete one too.
    pub fn report(&mut self, plan: Plan) -> Result<Job> {
        // If the runner has gone, its error is the one that counts.
        self.reports.send((plan, self.prepared.take())).map_err(|_| closed())?;
        self.job.recv().map_err(|_| closed())
    }
}

/// Opens the job once all plans agree, and calls `on_open`. Workers whose plans are complete get
/// the job when all plans are.
pub(super) fn open_job(
    workers: &mut [RunnerStartup],
    network: &mut Network,
    failure: &Failure,
    on_open: impl FnOnce(&Job),
) -> Result<Job> {
    let (prepared, mut is_complete) = collect_plans(workers, network, failure)?;
    let job = network.open(prepared.ok_or_else(closed)?, failure)?;
    on_open(&job);
    while !is_complete {
        let waiting = workers.iter().filter(|worker| !worker.plan.is_complete);
        waiting.for_each(|worker| _ = worker.job.send(job.clone()));
        // A failure also frees the workers that are restoring.
        let collected = collect_plans(workers, network, failure);
        is_complete = collected.inspect_err(|cause| job.process().executor.fail(cause.clone()))?.1;
    }
    workers.iter().for_each(|worker| _ = worker.job.send(job.clone()));
    Ok(job)
}

/// Receives the next plan of each worker and process whose last one was incomplete, and compares
/// them. Returns what the first worker has handed back, and whether all plans are complete.
fn collect_plans(
    workers: &mut [RunnerStartup],
    network: &mut Network,
    failure: &Failure,
) -> Result<(Option<PreparedJob>, bool)> {
    let mut prepared = None;
    for worker in workers.iter_mut().filter(|worker| !worker.plan.is_complete) {
        let (plan, handed_back) = receive(&worker.reports, failure)?;
        (worker.plan, prepared) = (plan, prepared.or(handed_back));
    }
    let mut plan = workers[0].plan.clone();
    for (index, worker) in workers.iter().enumerate() {
        plan.check_worker(&worker.plan, &format!("worker {index}"))?;
        plan.is_complete &= worker.plan.is_complete;
    }
    Ok((prepared, network.exchange_plans(plan, failure)?))
}

/// Waits for a message, or for any thread of the process to fail.
pub(super) fn receive<T>(receiver: &Receiver<T>, failure: &Failure) -> Result<T> {
    loop {
        match receiver.recv_timeout(HEARTBEAT) {
            Ok(message) => return Ok(message),
            Err(RecvTimeoutError::Timeout) => failure.check()?,
            // The sender is about to set the failure.
            Err(RecvTimeoutError::Disconnected) => {
                failure.check()?;
                std::thread::yield_now();
            }
        }
    }
}
