//! Brings one process of a job up: its generation, and its tasks.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::sync::mpsc::unbounded_channel;
use tokio_util::sync::CancellationToken;

use super::builder::Role;
use super::collector::Collector;
use super::lead::{Clients, lead};
use super::prepared::Resources;
use super::{Inner, Job, JobBuilder, PreparedJob, RunInfo, Ticket};
use crate::backend::Link;
use crate::changelog::{Event, Signals, Writer, WriterSetup};
use crate::dfs::Dfs;
use crate::executor::{Threads, count_spare_cores};
use crate::format;
use crate::lsm::{Command, Compactor, Memtable, TableStore};
use crate::materialize::{Inheritance, Request, Scheduler, SchedulerSetup};
use crate::protocol::{check_newest, is_claimed, or_fenced};
use crate::recovery::RestoredCheckpoint;
use crate::{Error, Result};

/// The run that a process has started or joined.
struct Membership {
    ticket: Ticket,
    writer: u32,
    checkpoint: Option<RestoredCheckpoint>,
}

pub(super) async fn launch(prepared: PreparedJob) -> Result<Job> {
    let PreparedJob { setup, resources, is_validated, threads } = prepared;
    setup.check()?;
    let (process, local_directory) = (resources.process.clone(), resources.local.path().to_owned());
    let (clients, log_dfs) = (resources.clients.clone(), resources.log_dfs.clone());
    let membership =
        process.executor.run(enter_run(setup.clone(), clients, log_dfs, is_validated)).await?;
    process.estimator.lock().is_only_process = membership.ticket.writers() == 1;
    let job = start_tasks(setup, resources, threads, membership)?;
    process.start_reporting(&job.labels(), local_directory);
    Ok(job)
}

async fn enter_run(
    setup: JobBuilder,
    clients: Clients,
    log_dfs: Dfs,
    is_validated: bool,
) -> Result<Membership> {
    let (ticket, writer, checkpoint) = match &setup.role {
        Role::Leader { writers } => {
            let (ticket, checkpoint) = lead(&setup, &clients, *writers, is_validated).await?;
            (ticket, 0, checkpoint)
        }
        Role::Member { ticket, writer } => {
            let clients = clients.with_tolerated_outage(setup.tolerated_outage);
            ((**ticket).clone(), *writer, join(&setup, &clients, ticket, *writer).await?)
        }
    };
    log_dfs.prepare(ticket.start.generation.log(writer)).await?;
    Ok(Membership { ticket, writer, checkpoint })
}

async fn join(
    setup: &JobBuilder,
    clients: &Clients,
    ticket: &Ticket,
    writer: u32,
) -> Result<Option<RestoredCheckpoint>> {
    let (dfs, generation) = (&clients.own, ticket.claim.generation);
    if !is_claimed(dfs, generation).await? {
        let why = "the ticket is for a job elsewhere: all writers need the same location";
        return Err(Error::invalid(why).context(&dfs.location));
    }
    let own_log = dfs.list(format::ObjectPrefix::Log(generation.log(writer)));
    let (own_log, ()) = futures::try_join!(own_log, check_newest(dfs, generation))?;
    // A second process would begin at segment 0, and acknowledge what no restore ever reads.
    if !own_log.is_empty() {
        check_newest(dfs, generation).await?;
        let why = format!("writer {writer} has been in this run before: start a new run");
        return Err(Error::invalid(why).context(&dfs.location));
    }
    or_fenced(dfs, generation, ticket.read_checkpoint(setup, clients, writer).await).await
}

fn start_tasks(
    setup: JobBuilder,
    resources: Resources,
    threads: Threads,
    Membership { ticket, writer, checkpoint }: Membership,
) -> Result<Job> {
    let Resources { process, local, store, clients, log_dfs } = resources;
    let (clients, log_dfs) = (clients.for_running_job(), log_dfs.for_running_job());
    let (id, options, checkpoint) =
        (ticket.start.generation.log(writer), &setup.options, checkpoint.map(Arc::new));
    let tolerated_outage = Some(setup.tolerated_outage);
    let run = RunInfo::new(clients.own.clone(), &ticket, checkpoint.as_deref(), tolerated_outage);
    let unopened = checkpoint
        .iter()
        .flat_map(|checkpoint| checkpoint.operators())
        .map(str::to_owned)
        .collect();
    let weak_checkpoint = checkpoint.as_ref().map(Arc::downgrade).unwrap_or_default();

    let ((log, log_inbox), (scheduler, requests)) = (unbounded_channel(), unbounded_channel());
    let owner = Some((clients.own.clone(), id.generation));
    let store = TableStore::new(&process, store, local.get_scratch_directory(), owner);
    store.reserve(
        checkpoint.as_ref().map(|checkpoint| checkpoint.get_table_ids()).unwrap_or_default(),
    );
    let compactor = Compactor::start(&process.executor)?;
    let signals = Arc::new(Signals::new(options, &process.budget));
    let memtable = Memtable::start(store.clone(), compactor.clone(), process.estimator.clone())?;
    let claimed = clients.source.and_then(Result::ok).filter(|_| setup.claim && writer == 0);
    let collector = Arc::new(Collector::new(
        clients.own.clone(),
        process.metrics.clone(),
        ticket.clone(),
        writer,
        claimed,
    ));

    let (to_scheduler, to_memtable, to_collector) =
        (scheduler.clone(), memtable.clone(), collector.clone());
    let events = move |event| {
        let request = match event {
            Event::Adopt(backends) => Request::Adopt(backends),
            Event::Materialize(reply) => Request::Now(reply),
            Event::Forget(backend) => {
                to_memtable.send(Command::Forget(backend));
                Request::Forget(backend)
            }
            Event::Collect => return to_collector.due.notify_one(),
        };
        let _ = to_scheduler.send(request);
    };
    let writer_setup = WriterSetup {
        log: id,
        writers: ticket.claim.writers,
        retained: ticket.start.retained.iter().map(|checkpoint| checkpoint.name()).collect(),
        restored: checkpoint.is_some(),
        options: options.clone(),
        signals: signals.clone(),
    };
    process.executor.spawn(
        &process.executor.commit,
        Writer::new(&process, log_dfs, writer_setup, log.clone(), events).run(log_inbox),
    );

    let inheritance = checkpoint.map(|checkpoint| Inheritance {
        kept: setup.mapping.kept_operators(&checkpoint),
        checkpoint,
        foreign: ticket.is_foreign(),
        shared: ticket.claim.writers > 1,
        carries: writer == 0,
    });
    let scheduler_setup = SchedulerSetup {
        dfs: clients.own,
        log_id: id,
        store: store.clone(),
        estimator: process.estimator.clone(),
        memtable: memtable.clone(),
        compactor,
        log: log.clone(),
        inheritance,
    };
    let schedule = Scheduler::new(scheduler_setup, options).run(requests);
    let stop_scheduler = CancellationToken::new();
    let schedule = stop_scheduler.clone().run_until_cancelled_owned(schedule);
    let dfs = collector.dfs.clone();
    process.executor.spawn(&process.executor.background, async move {
        or_fenced(&dfs, id.generation, schedule.await.unwrap_or(Ok(()))).await
    });
    process.executor.spawn(&process.executor.background, collector.clone().run());

    let link = Arc::new(Link {
        _threads: threads,
        helper_permits: Arc::new(Semaphore::new(count_spare_cores(process.executor.inline))),
        signals,
        executor: process.executor.clone(),
        budget: process.budget.clone(),
        metrics: process.metrics.clone(),
        log,
        memtable,
        store,
        clock: setup.clock.clone(),
        key_groups: ticket.start.key_groups,
        restored_id: run.restored.map(|restored| restored.name.id),
        local: Mutex::new(Some(local)),
    });
    Ok(Job(Arc::new(Inner {
        link,
        process,
        setup,
        ticket,
        writer,
        run,
        checkpoint: weak_checkpoint,
        unopened: Mutex::new(unopened),
        backends: Default::default(),
        trees: Mutex::default(),
        scheduler,
        stop_scheduler,
        collector,
    })))
}
