//! One job's storage is used by another.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use tidelog::connect::{FileSink, Sequence};
use tidelog::timely::{Runner, ToSink};
use tidelog::{ErrorKind, Job, Result, block_on, offline};
use tokio::time::{sleep, timeout};

use crate::cli::{self, Run};
use crate::dataflow::{Site, counts, keys, sorted};
use crate::faulty_store::FaultyStore;
use crate::support::{assert_fails, build_job, copy_directory, count_generations, run_cluster};

#[test]
fn a_job_is_refused_the_output_of_another() {
    let (owner, mut other) = (cli::Site::new(60_000), cli::Site::new(1000));
    other.finish("");
    other.finish("");
    let mut running = owner.start("--rate 15000");
    owner.await_output(&mut running);
    other.output.clone_from(&owner.output);
    other.start("").wait().failed(1, &["belongs to the job at", &owner.checkpoints]);
    running.wait().succeeded();
    owner.finish("");
}

#[test]
fn of_two_new_jobs_on_one_output_one_is_refused() {
    let site = cli::Site::new(20_000);
    let runs = ["a", "b"].map(|name| {
        Run::start(&mut site.tidelog(&format!(
            "run input.txt --checkpoints {name} --output output --interval 1s --rate 20000"
        )))
    });
    let statuses = runs.map(|run| run.wait().status);
    assert!(statuses == [Some(0), Some(1)] || statuses == [Some(1), Some(0)], "{statuses:?}");
    site.assert_exact();
}

#[tokio::test(start_paused = true)]
async fn a_job_whose_location_is_deleted_stops_and_names_the_cause() -> Result<()> {
    let (_seeded, store) = (tidelog::deterministic(1), Arc::<FaultyStore>::default());
    let job = build_job(&store.location("job")).open().await?;
    job.checkpoint(1).await?;
    store.delete_all().await;
    let cause = timeout(Duration::from_secs(5), job.stopped()).await.expect("the job goes on");
    assert_fails::<()>(Err(cause), ErrorKind::Fenced, &["deleted or replaced"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_collector_deletes_nothing_of_the_next_job_at_its_location() -> Result<()> {
    let (_seeded, store) = (tidelog::deterministic(1), Arc::<FaultyStore>::default());
    let builder = || build_job(&store.location("job"));
    builder().open().await?;
    let old = builder().open().await?;
    store.delete_all().await;
    let new = builder().open().await?;
    new.checkpoint(1).await?;
    let expected = store.list_paths().await;

    let _ = old.checkpoint(1).await;
    let _ = old.close().await;
    sleep(Duration::from_secs(10)).await;
    let remaining = store.list_paths().await;
    assert!(expected.iter().all(|path| remaining.contains(path)), "{remaining:?}");
    assert_eq!(builder().open().await?.restored().map(|restored| restored.name.id), Some(1));
    Ok(())
}

#[test]
fn a_start_from_a_savepoint_works_once_at_each_location() -> Result<()> {
    let (site, directory) = (Site::new(), tempfile::tempdir().unwrap());
    let path = |name| directory.path().join(name);
    site.runner(1).run(|flow| site.count(flow, keys(100)))?;
    block_on(offline::savepoint(site.checkpoints(), path("savepoint")))?;
    let start_at = |name| {
        let job = Job::builder(path(name)).start_from(path("savepoint"));
        Runner::new(job).run(|flow| site.count(flow, keys(200)))
    };
    start_at("second")?;
    start_at("second")?;
    assert_eq!(site.lines(), counts(200));

    fs::remove_dir_all(path("second")).unwrap();
    assert_fails(start_at("second"), ErrorKind::Damaged, &["deleted or replaced", "new location"]);
    let former_owner = site.runner(1).run(|flow| site.count(flow, keys(200)));
    assert_fails(former_owner, ErrorKind::Invalid, &["belongs to the job at"]);
    assert_eq!(site.lines(), counts(200));

    start_at("third")?;
    let repeated = counts(200).into_iter().filter(|line| !counts(100).contains(line));
    assert_eq!(site.lines(), sorted(counts(200).into_iter().chain(repeated)));
    Ok(())
}

#[test]
fn a_roll_back_that_stays_in_the_program_is_refused() -> Result<()> {
    let site = Site::new();
    let job = || site.job().retained_checkpoints(100);
    Runner::new(job()).run(|flow| site.count(flow, keys(100)))?;
    let target = block_on(offline::inspect(site.checkpoints()))?.checkpoints.pop().unwrap().name;
    Runner::new(job()).run(|flow| site.count(flow, keys(200)))?;
    let go_back = || Runner::new(job().go_back_to(target)).run(|flow| site.count(flow, keys(200)));
    go_back()?;
    assert_fails(
        go_back(),
        ErrorKind::Invalid,
        &["generation 3 already went back", "repeat_roll_back(3)"],
    );
    assert_eq!(site.lines().len(), 300);
    Ok(())
}

#[test]
fn a_copy_of_a_job_and_the_original_do_not_both_write() -> Result<()> {
    let site = Site::new();
    let copy = site.checkpoints().with_file_name("copy");
    site.runner(1).run(|flow| site.count(flow, keys(100)))?;
    copy_directory(&site.checkpoints(), &copy);
    // Its checkpoint ids pass those that the copy is going to use.
    (0..3).try_for_each(|_| site.runner(1).run(|flow| site.count(flow, keys(100))).map(drop))?;
    let copied = Runner::new(Job::builder(copy)).run(|flow| site.count(flow, keys(200)));
    assert_fails(copied, ErrorKind::Invalid, &["belongs to the job at"]);
    site.runner(1).run(|flow| site.count(flow, keys(200)))?;
    assert_eq!(site.lines(), counts(200));
    Ok(())
}

#[test]
fn processes_with_different_connectors_are_refused_before_the_job_is_touched() {
    for (outputs, record_counts, expected) in
        [(["a", "b"], [100, 100], "files in"), (["a", "a"], [100, 200], "200 records")]
    {
        let site = Site::new();
        let results = run_cluster(|index, cluster| {
            site.runner(1).cluster(cluster).run(|flow| {
                let numbers = flow.source("numbers", Sequence::new(record_counts[index], |n| n))?;
                numbers.to_sink(flow, "output", FileSink::lines(site.output().join(outputs[index])))
            })
        });
        for result in results {
            assert_fails(result, ErrorKind::Invalid, &["the same dataflow", expected]);
        }
        assert_eq!(count_generations(&site.checkpoints()), 0);
    }
}
