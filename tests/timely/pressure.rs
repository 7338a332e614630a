//! Slow operators, full sinks and storage that is away.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::Duration;

use futures::FutureExt;
use tidelog::connect::{Committed, FileSink, Pending, Sequence, Sink, Start, Task};
use tidelog::object_store::memory::InMemory;
use tidelog::object_store::throttle::{ThrottleConfig, ThrottledStore};
use tidelog::runtime::CoordinatorOptions;
use tidelog::timely::{Flow, Pacing, Runner, Stateful, Stream, ToSink};
use tidelog::{Error, ErrorKind, Job, JobBuilder, Location, Result};

use crate::bucket::Bucket;
use crate::support::{Counter, Endless, INTERVAL, Site, counts, keys, stop_after, wait_until};

const WORKERS: u32 = 3;
const EPOCH_RECORDS: u64 = 100;
/// Four epochs on each worker, of which each may be over by one poll.
const MOST_IN_FLIGHT: u64 = WORKERS as u64 * 4 * (EPOCH_RECORDS + 16);
const NEVER: Duration = Duration::from_secs(3600);

fn paced(site: &Site) -> Runner<'_> {
    let mut pacing = Pacing::default();
    pacing.epoch_records = EPOCH_RECORDS as usize;
    site.runner(WORKERS).pacing(pacing)
}

#[test]
fn sources_wait_for_a_slow_operator_also_when_no_checkpoint_is_due() -> Result<()> {
    let (site, [read, done, most]) = (Site::new(), <[Counter; 3]>::default());
    let outcome = paced(&site).interval(NEVER).run(|flow| {
        let (read, done, most) = (read.clone(), done.clone(), most.clone());
        let (done_so_far, one_key) = (done.clone(), ());
        let source = Sequence::new(20_000, move |_| {
            most.raise_to(read.add(1).saturating_sub(done_so_far.get()));
            one_key
        });
        let lines = flow.source("fast", source)?.keyed_unary(
            flow,
            "slow",
            |key| key,
            |_| Ok(()),
            move |(), records, _| {
                thread::sleep(Duration::from_micros(50) * records.len() as u32);
                done.add(records.len() as u64);
                Ok(())
            },
        )?;
        site.write(flow, lines)
    })?;
    // One checkpoint has the output, and one records that it is committed.
    assert_eq!((done.get(), outcome.stats.checkpoints_completed), (20_000, 2));
    assert!(most.get() <= MOST_IN_FLIGHT, "{} records were in flight", most.get());
    Ok(())
}

/// Holds records until they are committed, and is full with a few.
#[derive(Clone, Default)]
struct SmallSink {
    unstaged: u64,
    held: Counter,
    most: Counter,
    committed: Counter,
}

impl SmallSink {
    const ROOM: u64 = 50;

    fn holding(&self) -> u64 {
        self.held.get().saturating_sub(self.committed.get())
    }
}

impl Sink for SmallSink {
    type Record = u64;
    type Staged = u64;

    fn open(&mut self, _: &Start) -> Result<()> {
        Ok(())
    }

    fn is_ready(&mut self) -> Result<bool> {
        Ok(self.holding() < Self::ROOM)
    }

    fn write(&mut self, _: u64) -> Result<()> {
        self.unstaged += 1;
        self.held.add(1);
        self.most.raise_to(self.holding());
        Ok(())
    }

    fn stage(&mut self) -> Task<Option<u64>> {
        std::future::ready(Ok(Some(std::mem::take(&mut self.unstaged)))).boxed()
    }

    fn commit(&mut self, batches: &[Pending<u64>]) -> Task<()> {
        self.committed.add(batches.iter().map(|batch| batch.staged).sum());
        async { Ok(()) }.boxed()
    }

    fn committed(&mut self) -> Task<Vec<Committed>> {
        async { Ok(Vec::new()) }.boxed()
    }

    fn discard(&mut self) -> Task<()> {
        async { Ok(()) }.boxed()
    }
}

#[test]
fn a_full_sink_holds_the_sources_back_and_still_gets_the_checkpoint_that_empties_it() -> Result<()>
{
    let (site, sink) = (Site::new(), SmallSink::default());
    paced(&site)
        .run(|flow| flow.source("keys", keys(20_000))?.to_sink(flow, "small", sink.clone()))?;
    assert_eq!(sink.committed.get(), 20_000);
    assert!(sink.most.get() <= SmallSink::ROOM + MOST_IN_FLIGHT, "it held {}", sink.most.get());
    Ok(())
}

#[test]
fn checkpoints_time_out_while_storage_is_away_and_the_job_goes_on() -> Result<()> {
    let site = Site::new();
    let store = Arc::new(ThrottledStore::new(InMemory::new(), ThrottleConfig::default()));
    let location = Location::from_store(store.clone(), "job");
    let job = Job::builder(location).checkpoint_timeout(Duration::from_secs(1));
    let delay_puts = |delay| store.config_mut(|config| config.wait_put_per_call = delay);
    let (started, opened) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || {
            let job: Job = opened.recv().unwrap();
            wait_until(|| job.stats().checkpoints_failed > 0);
            delay_puts(Duration::ZERO);
        });
        let runner = Runner::new(job).workers(2).interval(INTERVAL).on_start(move |job| {
            delay_puts(Duration::from_secs(3));
            started.send(job.clone()).unwrap();
        });
        runner.run(|flow| site.count(flow, keys(10_000)))
    })?;
    assert_eq!(site.lines(), counts(10_000));
    Ok(())
}

#[test]
fn sources_wait_while_state_cannot_be_uploaded_and_go_on_afterwards() -> Result<()> {
    const RECORDS: u64 = 20_000;
    let (site, read, most_queued) = (Site::new(), Counter::default(), Counter::default());
    let store = Arc::new(ThrottledStore::new(InMemory::new(), ThrottleConfig::default()));
    let job = Job::builder(Location::from_store(store.clone(), "job")).memory(2 << 20);
    let delay_puts = |delay| store.config_mut(|config| config.wait_put_per_call = delay);
    let outage = || {
        wait_until(|| read.get() > 0);
        thread::sleep(Duration::from_secs(1));
        delay_puts(Duration::ZERO);
    };
    thread::scope(|scope| {
        scope.spawn(outage);
        let runner = Runner::new(job).workers(2).interval(NEVER);
        runner.on_start(|_| delay_puts(Duration::from_secs(2))).run(|flow| {
            let (read, most_queued, job) = (read.clone(), most_queued.clone(), flow.job().clone());
            let source = Sequence::new(RECORDS, move |n| {
                read.add(1);
                most_queued.raise_to(job.stats().queued_bytes);
                n
            });
            let lines = flow.source("numbers", source)?.keyed_unary(
                flow,
                "hoard",
                |n| n,
                |states| states.value::<String>("payload"),
                |payload, mut numbers, cx| {
                    numbers.try_for_each(|n| {
                        cx.output.push(n.to_string());
                        payload.set(&mut cx.state.key(&n), &format!("{n:1000}"))
                    })
                },
            )?;
            site.write(flow, lines)
        })
    })?;
    assert_eq!(site.lines().len() as u64, RECORDS);
    assert!(most_queued.get() <= 2 << 20, "{} bytes waited for upload", most_queued.get());
    Ok(())
}

/// Runs a job that tolerates next to no outage, and gives the error that ends it.
fn give_up(
    job: JobBuilder,
    on_start: impl FnMut(&Job) + Send + 'static,
    build: impl Fn(&Flow) -> Result<()> + Send + Sync + 'static,
) -> Error {
    let mut options = CoordinatorOptions::every(NEVER);
    options.tolerated_outage = Duration::from_millis(10);
    let run =
        thread::spawn(move || Runner::new(job).checkpoints(options).on_start(on_start).run(build));
    wait_until(|| run.is_finished());
    let error = run.join().unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
    error
}

#[test]
fn the_runner_gives_up_while_an_outage_blocks_the_worker_that_coordinates() {
    let store = Arc::new(ThrottledStore::new(InMemory::new(), ThrottleConfig::default()));
    let job = Job::builder(Location::from_store(store.clone(), "job")).memory(2 << 20);
    let outage = move |_: &Job| store.config_mut(|config| config.wait_put_per_call = NEVER);
    let error = give_up(job, outage, |flow| {
        // One call of the logic writes several times the budget, so it cannot be held back.
        let _: Stream<()> = flow.source("one", keys(1))?.keyed_unary(
            flow,
            "hoard",
            |n| n,
            |states| states.value::<String>("payload"),
            |payload, records, cx| {
                let mut numbers = 0..10_000 * records.len() as u64;
                numbers.try_for_each(|n| payload.set(&mut cx.state.key(&n), &format!("{n:1000}")))
            },
        )?;
        Ok(())
    });
    assert!(error.to_string().contains("the log could not be written"), "{error}");
}

#[test]
fn a_file_sink_tolerates_the_outage_that_the_runner_does() {
    let (site, output) = (Site::new(), Arc::<Bucket>::default());
    let write = move |flow: &Flow| {
        let failing = output.clone();
        flow.on_open(move |_| {
            failing.is_down.store(true, Ordering::Relaxed);
            Ok(())
        })?;
        flow.source("keys", keys(10))?.to_sink(flow, "output", FileSink::lines(output.at()))
    };
    let error = give_up(site.job(), |_| {}, write);
    assert!(error.to_string().starts_with("gave up after 10ms: output/"), "{error}");
}

#[test]
fn an_idle_job_takes_no_checkpoints_and_the_observer_sees_each_one() -> Result<()> {
    let (site, newest, mut ids) = (Site::new(), Counter::default(), Vec::new());
    let script = || {
        wait_until(|| site.lines() == counts(1000));
        // However slowly the threads run, there are few checkpoints. On an idle machine this would
        // be time for fifty.
        let before = newest.get();
        thread::sleep(50 * INTERVAL);
        assert!(newest.get() <= before + 2, "from {before} to {}", newest.get());
    };
    let outcome = stop_after(script, |stop| {
        let runner = site.runner(2).stop_on(stop).on_checkpoint(|checkpoint, _| {
            ids.push(checkpoint.id);
            newest.raise_to(checkpoint.id);
        });
        runner.run(|flow| site.count(flow, Endless(keys(1000))))
    })?;
    assert_eq!(ids, Vec::from_iter(1..=outcome.stats.checkpoints_completed));
    Ok(())
}
