//! The explicit ways on from a refusal.

use std::collections::BTreeSet;
use std::sync::mpsc::{Sender, channel};
use std::task::Waker;

use futures::FutureExt;
use futures::future::{pending, ready};
use tidelog::codec::Verbatim;
use tidelog::connect::{
    Committed, Pending, Polled, Sequence, Sink, SinkDriver, Source, SourceDriver, Start, Task,
};
use tidelog::offline::{self, Editor};
use tidelog::state::{KeyedState, Spec, States};
use tidelog::timely::{Batch, Context, Runner, Stateful};
use tidelog::{ErrorKind, JobBuilder, Result, Subtask, block_on};

use crate::dataflow::{Counter, Endless, Site, counts, keys, sorted, stop_after, wait_until};
use crate::deployments::{create_counted_site, run_counts};
use crate::event_time::{DAY_MS, MINUTE_MS, count_minutes, get_recent_minute};
use crate::support::{
    HOUR, assert_fails, build_job, count_generations, create_memory_location, run_cluster, run_once,
};

#[test]
fn a_renaming_keeps_the_state_and_may_stay_in_the_program() -> Result<()> {
    let site = create_counted_site();
    let job =
        || site.job().rename_operator("count", "totals").rename_state("totals", "count", "total");
    for record_count in [200, 300] {
        run_counts::<u64>(&site, job(), ["totals", "total"], record_count)?;
        assert_eq!(site.lines(), counts(record_count));
    }
    for names in [["count", "total"], ["totals", "count"]] {
        assert_fails(
            run_counts::<u64>(&site, job(), names, 400),
            ErrorKind::Invalid,
            &["at every start"],
        );
    }
    Ok(())
}

#[test]
fn every_kind_of_state_can_be_renamed() -> Result<()> {
    let location = create_memory_location();
    run_once::<u8, _>(build_job(&location), |backend| {
        backend.list("list")?.extend(&mut backend.key(&1), [1u8, 2])?;
        backend.map::<str, u8>("map")?.put(&mut backend.key(&1), "a", &3)?;
        backend.states().event_timers("timers")?.set(&mut backend.key(&1), 4)?;
        backend.states().split_list("items")?.push(backend, &5u8)
    })?;
    let rename = |job: JobBuilder, name| job.rename_state("operator", name, &format!("new {name}"));
    for _ in 0..2 {
        let job = ["list", "map", "timers", "items"].into_iter().fold(build_job(&location), rename);
        run_once::<u8, _>(job, |backend| {
            assert_eq!(backend.list::<u8>("new list")?.get(&mut backend.key(&1))?, [1, 2]);
            assert_eq!(backend.map::<str, u8>("new map")?.get(&mut backend.key(&1), "a")?, Some(3));
            assert_eq!(backend.states().event_timers("new timers")?.next_time(backend)?, Some(4));
            assert_eq!(backend.states().split_list::<u8>("new items")?.get(backend)?, [5]);
            assert_eq!(backend.unopened_states(), [""; 0]);
            Ok(())
        })?;
    }
    let onto_existing = build_job(&location).rename_state("operator", "new list", "new map");
    assert_fails(block_on(onto_existing.open()), ErrorKind::Incompatible, &["exists too"]);
    assert_eq!(block_on(build_job(&location).open())?.generation(), 4);
    Ok(())
}

#[test]
fn kept_state_can_be_opened_later_and_dropped_state_is_gone() -> Result<()> {
    type Configure = fn(JobBuilder) -> JobBuilder;
    let cases: [(Configure, _, _); 5] = [
        (|job| job.keep_operator("count"), ["other", "count"], true),
        (|job| job.keep_state("count", "count"), ["count", "other"], true),
        (JobBuilder::keep_unopened, ["other", "count"], true),
        (|job| job.drop_operator("count"), ["other", "count"], false),
        (|job| job.drop_state("count", "count"), ["count", "other"], false),
    ];
    for (configure, names, is_kept) in cases {
        let site = create_counted_site();
        run_counts::<u64>(&site, configure(site.job()), names, 100)?;
        run_counts::<u64>(&site, site.job().keep_unopened(), ["count", "count"], 200)?;
        assert_eq!(site.lines() == counts(200), is_kept, "{names:?}");
    }
    Ok(())
}

#[test]
fn a_program_that_needs_the_job_while_it_builds_is_built_once_and_still_checked() -> Result<()> {
    let (site, build_count) = (create_counted_site(), Counter::default());
    let run = |record_count: u64| {
        run_cluster(|index, cluster| {
            site.runner(2).cluster(cluster).run(|flow| {
                build_count.add(1);
                if flow.subtask().index % 3 == 0 {
                    assert!(flow.job().restored().is_some());
                }
                site.count(flow, keys(record_count + index as u64 * (record_count / 300)))
            })
        })
    };
    run(200).into_iter().try_for_each(|result| result.map(drop))?;
    assert_eq!((build_count.get(), site.lines()), (4, counts(200)));
    run(300)
        .into_iter()
        .for_each(|result| assert_fails(result, ErrorKind::Invalid, &["301 records"]));

    let unopenable = Runner::new(site.job().key_groups(7)).run(|flow| {
        flow.job();
        unreachable!("the job was opened")
    });
    assert_fails(unopenable, ErrorKind::Incompatible, &["key_groups"]);
    assert_eq!(site.lines(), counts(200));
    Ok(())
}

#[test]
fn a_roll_back_can_be_repeated_on_purpose() -> Result<()> {
    let location = create_memory_location();
    let builder = || build_job(&location).retained_checkpoints(10);
    let increment = |builder| {
        run_once::<u8, _>(builder, |b| {
            b.value::<u8>("n")?.update(&mut b.key(&0), |n| n.unwrap_or(0) + 1)
        })
    };
    increment(builder())?;
    let target = block_on(offline::inspect(&location))?.checkpoints[0].name;
    increment(builder())?;
    assert_eq!(increment(builder().go_back_to(target))?, 2);
    let again = || builder().go_back_to(target).repeat_roll_back(3);
    assert_eq!(increment(again())?, 2);
    assert_fails(increment(again()), ErrorKind::Invalid, &["repeat_roll_back(4)"]);
    Ok(())
}

#[test]
fn a_watermark_reset_has_its_effect_once() -> Result<()> {
    let (site, start) = (Site::new(), get_recent_minute());
    let clicks = |record_count, lead_ms| {
        let clicks = Sequence::new(record_count, move |n| (0, start + 100 * n));
        clicks
            .event_time(move |n| start + 100 * n + if n < 600 { 0 } else { lead_ms })
            .max_clock_lead(48 * HOUR)
    };
    stop_after(
        || wait_until(|| !site.lines().is_empty()),
        |stop| {
            site.runner(1)
                .stop_on(stop)
                .run(|flow| count_minutes(&site, flow, Endless(clicks(600, DAY_MS))))
        },
    )?;
    // The second run ends within a window, which the third must not open again.
    for record_count in [1500, 2400] {
        let runner = site.runner(2).reset_watermark(start + MINUTE_MS - 1);
        runner.run(|flow| count_minutes(&site, flow, clicks(record_count, 0)))?;
    }
    let windows = [(1, 600), (2, 600), (3, 300), (4, 600)];
    assert_eq!(
        site.lines(),
        sorted(windows.map(|(minute, n)| format!("0 {} {n}", start + minute * MINUTE_MS - 1)))
    );
    assert_eq!(count_generations(&site.checkpoints()), 3);
    Ok(())
}

/// A connector whose positions and staged batches are of type `T`, and were once of type `u32`. It
/// reports those that it is given at a restore, and never finishes a commit of its own.
struct Versioned<T> {
    value: T,
    restored: Sender<T>,
}

impl<T: Stored> Source for Versioned<T> {
    type Record = ();
    type Position = T;

    fn add_migrations(positions: Spec<T>) -> Spec<T> {
        if size_of::<T>() > 4 { positions.migrate_from(|old: u32| old.into()) } else { positions }
    }

    fn open(&mut self, _: &Start, positions: Vec<T>) -> Result<()> {
        positions.into_iter().for_each(|position| self.restored.send(position).unwrap());
        Ok(())
    }

    fn poll(&mut self, _: &mut Vec<()>) -> Result<Polled> {
        Ok(Polled::Idle)
    }

    fn positions(&mut self, _: u64) -> Result<Vec<T>> {
        Ok(vec![self.value])
    }
}

impl<T: Stored> Sink for Versioned<T> {
    type Record = ();
    type Staged = T;

    fn add_migrations(spec: Spec<Pending<T>>) -> Spec<Pending<T>> {
        if size_of::<T>() > 4 {
            spec.migrate_from(|old: Pending<u32>| old.map(T::from))
        } else {
            spec
        }
    }

    fn open(&mut self, _: &Start) -> Result<()> {
        Ok(())
    }

    fn is_ready(&mut self) -> Result<bool> {
        Ok(true)
    }

    fn write(&mut self, (): ()) -> Result<()> {
        Ok(())
    }

    fn stage(&mut self) -> Task<Option<T>> {
        ready(Ok(Some(self.value))).boxed()
    }

    fn commit(&mut self, batches: &[Pending<T>]) -> Task<()> {
        let restored = batches.iter().filter(|batch| batch.staged != self.value);
        restored.for_each(|batch| self.restored.send(batch.staged).unwrap());
        if batches.is_empty() { ready(Ok(())).boxed() } else { pending().boxed() }
    }

    fn committed(&mut self) -> Task<Vec<Committed>> {
        ready(Ok(Vec::new())).boxed()
    }

    fn discard(&mut self) -> Task<()> {
        ready(Ok(())).boxed()
    }
}

trait Stored:
    Copy + PartialEq + From<u32> + serde::Serialize + serde::de::DeserializeOwned + Send + 'static
{
}
impl Stored for u32 {}
impl Stored for i64 {}

type Drivers<T> = (SourceDriver<Versioned<T>>, SinkDriver<Versioned<T>>);

#[test]
fn pending_batches_and_positions_can_be_migrated() -> Result<()> {
    fn open_connectors<T: Stored>(
        job: &tidelog::Job,
        [position, staged]: [T; 2],
        restored: &Sender<T>,
    ) -> Result<Drivers<T>> {
        let make = |value| Versioned { value, restored: restored.clone() };
        let source =
            SourceDriver::open(job, "source", Subtask::ONLY, make(position), Waker::noop().clone());
        let sink =
            SinkDriver::open(job, "sink", Subtask::ONLY, make(staged), Waker::noop().clone());
        Ok((block_on(source)?, block_on(sink)?))
    }

    let location = create_memory_location();
    let job = block_on(build_job(&location).open())?;
    let (mut source, mut sink) = open_connectors(&job, [7u32, 8], &channel().0)?;
    source.barrier(1)?;
    sink.barrier(1)?;
    wait_until(|| job.stats().checkpoints_completed == 1);

    let (restored, received) = channel();
    open_connectors(&block_on(build_job(&location).open())?, [0i64, 0], &restored)?;
    assert_eq!(received.try_iter().collect::<Vec<_>>(), [7, 8]);
    Ok(())
}

#[test]
fn a_stored_negative_zero_is_reported_and_stays_reachable() -> Result<()> {
    let location = create_memory_location();
    let increment = |key| {
        run_once(build_job(&location), |b| {
            b.value::<u8>("n")?.update(&mut b.key(&Verbatim(key)), |n| n.unwrap_or(0) + 1)
        })
    };
    let open_plain =
        || run_once::<f64, _>(build_job(&location), |backend| backend.value::<u8>("n"));
    increment(0.0)?;
    open_plain()?;
    increment(-0.0)?;
    assert_fails(open_plain(), ErrorKind::Incompatible, &["Verbatim"]);
    assert_eq!(increment(-0.0)?, 2);
    Ok(())
}

#[test]
fn entries_under_unsorted_sets_can_be_merged_in_the_editor() -> Result<()> {
    let (location, repaired) = (create_memory_location(), create_memory_location());
    run_once::<Vec<u8>, _>(build_job(&location), |backend| {
        let count = backend.value::<u64>("count")?;
        [vec![1, 2], vec![2, 1]].iter().try_for_each(|key| count.set(&mut backend.key(key), &5))
    })?;

    let mut editor = block_on(Editor::open(location))?;
    let backend = block_on(editor.backend::<Vec<u8>>("operator"))?;
    let count = backend.value::<u64>("count")?;
    let mut keys = count.keys(backend)?;
    while let Some((mut key, ())) = keys.next(backend)? {
        let moved = count.take(&mut backend.key(&key))?.unwrap_or(0);
        key.sort_unstable();
        count.update(&mut backend.key(&key), |n| n.unwrap_or(0) + moved)?;
    }
    block_on(editor.save(&repaired))?;

    let job = build_job(&create_memory_location()).start_from(repaired);
    let merged =
        run_once(job, |b| b.value::<u64>("count")?.get(&mut b.key(&BTreeSet::from([1u8, 2]))))?;
    assert_eq!(merged, Some(10));
    Ok(())
}

#[test]
fn a_state_that_the_logic_opens_must_be_declared_from_the_first_run() -> Result<()> {
    let site = Site::new();
    let run = |job: JobBuilder| {
        Runner::new(job).run(|flow| {
            let logic = |(): &(), keys: Batch<u64>, cx: &mut Context<u64, ()>| {
                let seen = cx.state.value::<bool>("seen")?;
                keys.into_iter().try_for_each(|key| seen.set(&mut cx.state.key(&key), &true))
            };
            let keys = flow.source("keys", Sequence::new(10, |n| n))?;
            keys.keyed_unary(flow, "operator", |key| key, |_| Ok(()), logic).map(drop)
        })
    };
    assert_fails(run(site.job()), ErrorKind::Invalid, &["\"seen\"", "JobBuilder::declare"]);
    for _ in 0..2 {
        run(site
            .job()
            .declare("operator", |states: &mut States<u64>| states.value::<bool>("seen")))?;
    }
    Ok(())
}
