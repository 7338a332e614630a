//! One worker thread.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::mpsc::SyncSender;
use std::time::Instant;

use timely::WorkerConfig;
use timely::worker::Worker;

use super::failure::Failure;
use super::network::Seat;
use super::pace::{Pacer, Settings};
use super::shared::{Shared, waker};
use super::startup::WorkerStartup;
use super::{Checkpoint, Flow};
use crate::{Error, Result, Subtask};

/// Says whether the run was stopped before its input ended. An error goes to `failure`.
pub(super) fn run(
    seat: Seat,
    startup: WorkerStartup,
    settings: &Settings,
    failure: &Failure,
    completed: SyncSender<Checkpoint>,
    build: &dyn Fn(&Flow) -> Result<()>,
) -> bool {
    // It outlives a panic: timely's queues, if dropped in one, make every other thread panic too.
    let mut worker = Worker::new(WorkerConfig::default(), seat(), Some(Instant::now()));
    let (index, mut pacer) = (worker.index(), None);
    let work = AssertUnwindSafe(|| {
        let subtask = Subtask { index: index as u32, count: worker.peers() as u32 };
        let waker = waker(worker.sync_activator_for(Pacer::ADDRESS.into()));
        let shared = Rc::new(Shared::new(subtask, failure.clone(), waker));
        let flow = worker.dataflow(|scope| {
            let flow = Flow::new(scope, shared.clone(), startup, settings);
            build(&flow)?;
            flow.finish()
        })?;
        let pacer = pacer.insert(Pacer::new(&worker, shared, flow, settings, completed)?);
        loop {
            failure.check()?;
            let pause = pacer.step()?;
            if pacer.has_ended() && !worker.has_dataflows() {
                return Ok(pacer.was_stopped());
            }
            worker.step_or_park(Some(pause));
        }
    });
    let result = catch_unwind(work).unwrap_or_else(|panic| {
        Err(Error::invalid(format_args!("worker {index} panicked: {}", message(&*panic))))
    });
    failure.note(result).unwrap_or(false)
}

fn message(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("with no message")
}
