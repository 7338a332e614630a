//! A new version is deployed that does not fit the stored state.

use std::marker::PhantomData;

use futures::FutureExt;
use futures::future::ready;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tidelog::codec::Codec;
use tidelog::connect::{Committed, FileSink, Pending, Sequence, Sink, Start, Task};
use tidelog::timely::{Flow, Outcome, Runner, Stateful, ToSink};
use tidelog::{ErrorKind, JobBuilder, Result, block_on};

use crate::dataflow::{Site, counts, keys};
use crate::support::{
    assert_fails, build_job, count_generations, create_memory_location, run_cluster, run_once,
};

/// Runs the dataflow of [`Site::count`], with these names and with counts of type `T`.
pub fn run_counts<T>(
    site: &Site,
    job: JobBuilder,
    [operator, state]: [&str; 2],
    record_count: u64,
) -> Result<Outcome>
where
    T: Codec + Copy + Default + From<u8> + std::ops::Add<Output = T> + std::fmt::Display,
{
    Runner::new(job).workers(2).run(|flow| {
        let lines = flow.source("keys", keys(record_count))?.keyed_unary(
            flow,
            operator,
            |key| key,
            |states| states.value::<T>(state),
            |count, keys, cx| {
                for key in keys {
                    let n = count
                        .update(&mut cx.state.key(&key), |n| n.unwrap_or_default() + 1.into())?;
                    cx.output.push(format!("{key} {n}"));
                }
                Ok(())
            },
        )?;
        site.write(flow, lines)
    })
}

/// Returns a site whose job has counted 100 records, in one run.
pub fn create_counted_site() -> Site {
    let site = Site::new();
    run_counts::<u64>(&site, site.job(), ["count", "count"], 100).unwrap();
    site
}

#[track_caller]
fn assert_untouched(site: &Site) {
    assert_eq!((count_generations(&site.checkpoints()), site.lines()), (1, counts(100)));
}

#[test]
fn a_renamed_operator_or_state_is_refused_before_the_fence() {
    let site = create_counted_site();
    for (names, expected) in [
        (["totals", "count"], ["rename_operator", "drop_operator", "keep_operator"]),
        (["count", "total"], ["rename_state", "drop_state", "keep_state"]),
    ] {
        assert_fails(
            run_counts::<u64>(&site, site.job(), names, 200),
            ErrorKind::Incompatible,
            &expected,
        );
        assert_untouched(&site);
    }
}

#[test]
fn no_checkpoint_completes_without_a_restored_operator() -> Result<()> {
    for writer_count in [1, 2] {
        let location = create_memory_location();
        run_once::<u8, _>(build_job(&location), |b| b.value("count")?.set(&mut b.key(&1), &7u64))?;
        let mut jobs = vec![block_on(build_job(&location).writers(writer_count).open())?];
        for writer in 1..writer_count {
            jobs.push(block_on(build_job(&location).join(jobs[0].ticket(), writer).open())?);
        }
        let mut renamed = block_on(jobs[0].backend::<u8>("renamed"))?;
        let mut pending = vec![renamed.checkpoint(2)];
        pending.extend(jobs[1..].iter().map(|job| job.checkpoint(2)));
        for checkpoint in &mut pending {
            let part = block_on(checkpoint.durable())?;
            jobs.iter().try_for_each(|job| job.acknowledge(part.clone()))?;
        }
        for checkpoint in pending {
            assert_fails(
                checkpoint.wait(),
                ErrorKind::Incompatible,
                &["\"operator\"", "keep_operator"],
            );
        }
        // All its markers are stored, and still no restore takes it for complete.
        assert_eq!(block_on(build_job(&location).open())?.next_checkpoint_id(), 2);
    }
    Ok(())
}

#[test]
fn no_checkpoint_completes_without_a_backend_that_failed_after_a_write() -> Result<()> {
    let job = block_on(build_job(&create_memory_location()).open())?;
    let (mut source, mut failed) =
        (block_on(job.backend::<()>("source"))?, block_on(job.backend::<u8>("failed"))?);
    failed.value("count")?.set(&mut failed.key(&1), &7u64)?;
    drop(failed);
    assert_fails(source.checkpoint(1).wait(), ErrorKind::Incompatible, &["\"failed\""]);
    Ok(())
}

#[test]
fn a_wrong_state_type_is_refused_before_the_fence() {
    let site = create_counted_site();
    let result = run_counts::<i64>(&site, site.job(), ["count", "count"], 200);
    assert_fails(result, ErrorKind::Incompatible, &["u64 became i64"]);
    assert_untouched(&site);
}

#[test]
fn a_wrong_output_is_refused_before_the_fence() {
    let site = create_counted_site();
    let result = site.runner(1).run(|flow| {
        let open = |states: &mut tidelog::state::States<u64>| states.value::<u64>("count");
        flow.source("keys", keys(100))?
            .keyed_unary(flow, "count", |key| key, open, |_, _, _| Ok(()))?
            .to_sink(flow, "output", FileSink::<u64>::lines(site.output().join("typo")))
    });
    assert_fails(result, ErrorKind::Damaged, &["give the job the output that it had"]);
    assert_untouched(&site);
}

/// A sink that stages the default of `T` for each batch, and commits nothing.
#[derive(Default)]
struct NullSink<T> {
    has_records: bool,
    staged: PhantomData<T>,
}

impl<T: Default + Serialize + DeserializeOwned + Send + 'static> Sink for NullSink<T> {
    type Record = u64;
    type Staged = T;

    fn open(&mut self, _: &Start) -> Result<()> {
        Ok(())
    }

    fn is_ready(&mut self) -> Result<bool> {
        Ok(true)
    }

    fn write(&mut self, _: u64) -> Result<()> {
        self.has_records = true;
        Ok(())
    }

    fn stage(&mut self) -> Task<Option<T>> {
        ready(Ok(std::mem::take(&mut self.has_records).then(T::default))).boxed()
    }

    fn commit(&mut self, _: &[Pending<T>]) -> Task<()> {
        ready(Ok(())).boxed()
    }

    fn committed(&mut self) -> Task<Vec<Committed>> {
        ready(Ok(Vec::new())).boxed()
    }

    fn discard(&mut self) -> Task<()> {
        ready(Ok(())).boxed()
    }
}

#[test]
fn a_sinks_staged_type_may_change_after_a_clean_stop() -> Result<()> {
    #[derive(Default, Serialize, Deserialize)]
    struct Old {
        name: String,
    }
    #[derive(Default, Serialize, Deserialize)]
    struct New {
        name: String,
        size: u64,
    }

    let site = Site::new();
    site.runner(2).run(|flow| {
        flow.source("keys", keys(100))?.to_sink(flow, "out", NullSink::<Old>::default())
    })?;
    site.runner(1).run(|flow| {
        flow.source("keys", keys(200))?.to_sink(flow, "out", NullSink::<New>::default())
    })?;
    Ok(())
}

#[test]
fn an_operator_that_is_dropped_and_opened_is_refused() {
    let site = create_counted_site();
    let result =
        run_counts::<u64>(&site, site.job().drop_operator("count"), ["count", "count"], 200);
    assert_fails(result, ErrorKind::Invalid, &["at every start"]);
    assert_untouched(&site);

    let job = build_job(&create_memory_location()).drop_operator("operator");
    assert_fails(run_once::<u8, _>(job, |_| Ok(())), ErrorKind::Invalid, &["at every start"]);
}

#[test]
fn a_state_that_is_dropped_and_opened_with_the_same_type_is_refused() -> Result<()> {
    let location = create_memory_location();
    let reset = || {
        run_once::<u8, _>(build_job(&location), |backend| {
            backend.drop_state("count")?;
            backend.value("count")?.set(&mut backend.key(&1), &7u64)
        })
    };
    reset()?;
    assert_fails(reset(), ErrorKind::Invalid, &["at every start"]);
    Ok(())
}

#[test]
fn a_migration_that_could_never_run_is_refused() {
    #[derive(Serialize, Deserialize)]
    struct Cents(u64);

    let result = run_once::<u8, _>(build_job(&create_memory_location()), |backend| {
        backend
            .value(tidelog::state::Spec::new("price").migrate_from(|euros: u64| Cents(euros * 100)))
    });
    assert_fails(result, ErrorKind::Invalid, &["could never run"]);
}

#[test]
fn records_that_cannot_pass_between_processes_are_refused_on_any_topology() {
    fn build(flow: &Flow) -> Result<()> {
        let records = Sequence::new(100, |n| (n, serde_json::json!({ "n": n })));
        let records = flow.source("records", records)?;
        records
            .keyed_unary::<_, (), _>(flow, "json", |(key, _)| key, |_| Ok(()), |(), _, _| Ok(()))
            .map(drop)
    }

    let site = Site::new();
    let [first, second] = run_cluster(|_, cluster| site.runner(1).cluster(cluster).run(build));
    for result in [site.runner(4).run(build), first, second] {
        assert_fails(
            result,
            ErrorKind::Invalid,
            &["cannot pass between processes", "serde_json::Value"],
        );
    }
    assert_eq!(count_generations(&site.checkpoints()), 0);
}
