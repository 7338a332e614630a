//! Two sources of numbers, then two keyed stages that tally them. The last stage is slow.

#[path = "exchange.rs"]
mod exchange;

use std::time::{Duration, Instant};

use exchange::{Inbox, Outbox, Record, exchange};
use futures::StreamExt;
use futures::future::OptionFuture;
use futures::stream::FuturesUnordered;
use tidelog::runtime::{
    Coordinator, CoordinatorOptions, Decision, Event, Gate, GateOptions, Message,
};
use tidelog::state::ValueState;
use tidelog::{Backend, Job, Result, Subtask};
use tokio::sync::watch;
use tokio::task::JoinSet;

const SOURCES: u32 = 2;
/// Number `n` has key `n % KEYS`. Each key comes from one source, so its numbers have an order.
pub const KEYS: u64 = 32;

/// How many numbers a key has had, and a digest that depends on their order.
pub type Tally = (u64, u64);

pub fn add((count, digest): Tally, number: u64) -> Tally {
    (count + 1, digest.wrapping_mul(31).wrapping_add(number))
}

pub struct Pipeline {
    pub numbers: u64,
    /// The subtasks of each keyed stage.
    pub parallelism: u32,
    /// What the last stage waits for each record.
    pub delay: Duration,
    pub gate: GateOptions,
    pub coordinator: CoordinatorOptions,
}

impl Pipeline {
    /// Runs until all numbers are in a checkpoint, and reports each checkpoint's latency.
    pub async fn run(&self, job: &Job, mut report: impl FnMut(Duration)) -> Result<()> {
        let (barriers, _) = watch::channel(0);
        let mut tasks = self.spawn(job, &barriers).await?;
        let first_id = job.next_checkpoint_id();
        let mut coordinator = Coordinator::new(self.coordinator.clone(), first_id, now())?;
        let (mut checkpoints, mut last) = (FuturesUnordered::new(), None);
        while last.is_none() || coordinator.last_complete() < last {
            // These sources always have more.
            coordinator.note_activity();
            while let Some(decision) = coordinator.poll(now())? {
                // After an abort, the next barrier releases the gates.
                let Decision::Start(id) = decision else { continue };
                let (pending, started) = (job.checkpoint(id), now());
                checkpoints.push(async move { (id, started, pending.await) });
                barriers.send_replace(id);
            }
            tokio::select! {
                biased;
                Some(ended) = tasks.join_next() => {
                    ended.expect("a task panicked")?;
                    last = tasks.is_empty().then(|| coordinator.request());
                }
                Some((id, started, outcome)) = checkpoints.next() => match outcome {
                    Ok(_) => {
                        coordinator.completed(id, now());
                        report(now() - started);
                    }
                    Err(cause) => coordinator.failed(id, &cause, now())?,
                },
                () = sleep_until(coordinator.wake_at()) => {}
            }
        }
        Ok(())
    }

    async fn spawn(&self, job: &Job, barriers: &watch::Sender<u64>) -> Result<JoinSet<Result<()>>> {
        let (mut tasks, count) = (JoinSet::new(), self.parallelism);
        let (from_sources, to_fast) = exchange(job.key_groups(), SOURCES, count)?;
        let (from_fast, to_slow) = exchange(job.key_groups(), count, count)?;
        for (index, outbox) in (0..).zip(from_sources) {
            let backend = job.subtask_backend("source", Subtask { index, count: SOURCES }).await?;
            tasks.spawn(source(backend, self.numbers, barriers.subscribe(), outbox));
        }
        for (index, (inbox, outbox)) in (0..).zip(to_fast.into_iter().zip(from_fast)) {
            let (backend, gate) = self.open(job, "fast", index, &inbox).await?;
            tasks.spawn(stage(
                backend,
                gate,
                barriers.subscribe(),
                inbox,
                Some(outbox),
                Duration::ZERO,
            ));
        }
        for (index, inbox) in (0..).zip(to_slow) {
            let (backend, gate) = self.open(job, "slow", index, &inbox).await?;
            tasks.spawn(stage(backend, gate, barriers.subscribe(), inbox, None, self.delay));
        }
        Ok(tasks)
    }

    async fn open(
        &self,
        job: &Job,
        name: &str,
        index: u32,
        inbox: &Inbox,
    ) -> Result<(Backend<u64>, Gate<Record>)> {
        let (subtask, inputs) = (Subtask { index, count: self.parallelism }, inbox.credits.len());
        let gate = Gate::open(job, name, subtask, inputs, self.gate.clone(), |r: &Record| &r.0);
        Ok((job.subtask_backend(name, subtask).await?, gate.await?))
    }
}

async fn source(
    mut backend: Backend<()>,
    numbers: u64,
    mut barriers: watch::Receiver<u64>,
    mut outbox: Outbox,
) -> Result<()> {
    let position = backend.states().split_list::<u64>("next")?;
    let mut next = position.get(&backend)?.pop().unwrap_or(backend.subtask().index.into());
    while next < numbers {
        tokio::select! {
            biased;
            Ok(()) = barriers.changed() => {
                let id = *barriers.borrow_and_update();
                position.replace(&mut backend, [next])?;
                drop(backend.checkpoint(id));
                outbox.broadcast(Message::Barrier(id));
            }
            () = outbox.room() => {
                outbox.send((next % KEYS, next))?;
                next += u64::from(SOURCES);
            }
        }
    }
    position.replace(&mut backend, [next])?;
    outbox.broadcast(Message::End);
    backend.finish()
}

async fn stage(
    mut backend: Backend<u64>,
    mut gate: Gate<Record>,
    mut barriers: watch::Receiver<u64>,
    mut inbox: Inbox,
    mut outbox: Option<Outbox>,
    delay: Duration,
) -> Result<()> {
    let tally: ValueState<Tally> = backend.value("tally")?;
    loop {
        while let Ok((input, message)) = inbox.messages.try_recv() {
            gate.push(input, message, now())?;
        }
        gate.announce(*barriers.borrow_and_update(), now());
        // Without room for output it takes no record, but barriers still get through.
        let has_room = outbox.as_ref().is_none_or(Outbox::has_room);
        let event = if has_room { gate.poll(now())? } else { gate.poll_barriers(now())? };
        while let Some((input, credit)) = gate.next_credit() {
            inbox.credits[input].add_permits(credit as usize);
        }
        match event {
            Some(Event::Record((key, number))) => {
                backend.ready().await?;
                tally.update(&mut backend.key(&key), |old| add(old.unwrap_or_default(), number))?;
                match &mut outbox {
                    Some(outbox) => outbox.send((key, number))?,
                    None => tokio::time::sleep(delay).await,
                }
            }
            Some(Event::Cut(id)) => {
                // The coordinator waits for the outcome.
                drop(backend.checkpoint(id));
                outbox.iter().for_each(|outbox| outbox.broadcast(Message::Barrier(id)));
            }
            Some(Event::End) => {
                outbox.iter().for_each(|outbox| outbox.broadcast(Message::End));
                return gate.finish().and_then(|()| backend.finish());
            }
            Some(Event::Watermark(_) | Event::Declined(_)) => {}
            None => tokio::select! {
                biased;
                Some((input, message)) = inbox.messages.recv() => gate.push(input, message, now())?,
                Some(()) = OptionFuture::from(outbox.as_mut().map(Outbox::room)), if !has_room => {}
                Ok(()) = barriers.changed() => {}
                () = sleep_until(gate.wake_at()) => {}
            },
        }
    }
}

/// Tokio's time, which a test can pause.
fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}
