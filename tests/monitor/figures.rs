//! The figures are the true ones. Where time is compared, it is simulated.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use futures::TryStreamExt;
use tidelog::object_store::ObjectStore;
use tidelog::object_store::memory::InMemory;
use tidelog::object_store::throttle::{ThrottleConfig, ThrottledStore};
use tidelog::{CheckpointRecord, Job, Location, Result, block_on, deterministic, offline};
use tokio::time::sleep;

use crate::{in_memory, job, run, until};

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn with_puts_of(wait_put_per_call: Duration) -> Location {
    let config = ThrottleConfig { wait_put_per_call, ..Default::default() };
    Location::from_store(Arc::new(ThrottledStore::new(InMemory::new(), config)), "job")
}

fn outcomes(history: &[CheckpointRecord]) -> Vec<(u64, bool)> {
    history.iter().map(|record| (record.id, record.failure.is_none())).collect()
}

#[tokio::test(start_paused = true)]
async fn a_duration_runs_from_the_first_barrier_and_its_upload_from_the_last() -> Result<()> {
    let _seeded = deterministic(1);
    let job = job(with_puts_of(ms(30))).open().await?;
    let (mut early, mut late) = (job.backend::<u64>("a").await?, job.backend::<u64>("b").await?);
    let first = early.checkpoint(1);
    sleep(ms(200)).await;
    assert_eq!(job.stats().checkpoints_pending, 1);
    late.checkpoint(1).await.and(first.await)?;
    sleep(ms(700)).await;

    let (record, stats) = (job.history().remove(0), job.stats());
    assert_eq!((record.duration, record.asynchronous), (ms(230), ms(30)));
    assert_eq!(record.time, UNIX_EPOCH, "a replayable run sees no wall clock");
    assert_eq!((stats.checkpoints_pending, stats.last_checkpoint_age), (0, ms(700)));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn sizes_are_those_of_the_stored_objects() -> Result<()> {
    let _seeded = deterministic(1);
    let store = Arc::new(InMemory::new());
    let sizes = async |directory: &str| -> Vec<u64> {
        let listed = store.list(Some(&format!("job/{directory}").into()));
        let mut objects: Vec<_> = listed.try_collect().await.unwrap();
        objects.retain(|object| object.location.extension() != Some("manifest"));
        objects.iter().map(|object| object.size).collect()
    };
    let (job, mut backend) = run(job(Location::from_store(store.clone(), "job")), 3).await?;
    let (log, history) = (sizes("log").await, job.history());
    assert_eq!(Vec::from_iter(history.iter().map(|record| record.incremental_bytes)), log);
    assert_eq!(history[2].full_bytes, log.iter().sum::<u64>());

    job.materialize().await?;
    backend.checkpoint(4).await?;
    sleep(ms(10_000)).await;
    let (record, stats) = (job.history().remove(3), job.stats());
    let snapshot: u64 = sizes("snapshots").await.iter().sum();
    assert_eq!(record.full_bytes, snapshot + record.incremental_bytes);
    assert_eq!(stats.own_log_bytes_truncated, log.iter().sum::<u64>());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_checkpoint_that_completes_after_its_timeout_has_both_records() -> Result<()> {
    let _seeded = deterministic(1);
    let (job, mut backend) = run(job(with_puts_of(ms(900))).checkpoint_timeout(ms(500)), 0).await?;
    backend.checkpoint(1).await.unwrap_err();
    sleep(ms(1000)).await;
    let history = job.history();
    assert_eq!(outcomes(&history), [(1, false), (1, true)]);
    assert_eq!((history[0].duration, history[1].duration), (ms(500), ms(900)));
    assert!(history[0].failure.as_ref().unwrap().contains("timed out"));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_history_is_bounded() -> Result<()> {
    let _seeded = deterministic(1);
    let (job, mut backend) = run(job(in_memory("job")), 0).await?;
    backend.decline(5000);
    for id in 1..=5000 {
        job.checkpoint(id).await.unwrap_err();
    }
    let history = job.history();
    assert_eq!((history.len(), history[0].id, job.stats().checkpoints_failed), (4096, 905, 5000));
    Ok(())
}

#[tokio::test]
async fn the_last_records_outlive_a_crash() -> Result<()> {
    let location = in_memory("job");
    let (job, mut backend) = run(job(&location), 12).await?;
    backend.decline(13);
    job.checkpoint(13).await.unwrap_err();
    backend.checkpoint(14).await?;
    let known = job.history();
    drop((job, backend));

    let stored = offline::inspect(&location).await?.job.unwrap().history;
    let facts = |record: &CheckpointRecord| {
        let times = [record.duration, record.synchronous, record.asynchronous];
        let sizes = (record.incremental_bytes, record.full_bytes);
        (record.id, record.time, times.map(|t| t.as_micros()), sizes, record.failure.clone())
    };
    assert!(stored.iter().map(facts).eq(known[3..13].iter().map(facts)), "{stored:?}");
    assert!(stored[9].failure.as_ref().unwrap().contains("declined"));
    Ok(())
}

#[tokio::test]
async fn a_successor_reports_its_restore_and_the_old_run_that_it_is_fenced() -> Result<()> {
    let location = in_memory("job");
    let (old, _backend) = run(job(&location).key_groups(16), 1).await?;
    let (new, _backend) = run(job(&location), 0).await?;
    old.stopped().await;
    let seen = [old, new]
        .map(|job| job.stats())
        .map(|s| (s.fenced, s.groups_to_restore, s.groups_restored));
    assert_eq!(seen, [(true, 0, 0), (false, 16, 16)]);
    Ok(())
}

#[test]
fn local_disk_use_leaves_out_the_files_of_others() -> Result<()> {
    const FOREIGN: usize = 16 << 20;
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("foreign"), vec![1; FOREIGN]).unwrap();
    let (job, _backend) =
        block_on(run(Job::builder(in_memory("job")).local_folder(directory.path()), 1))?;
    block_on(job.materialize())?;
    until(|| job.stats().local_disk_bytes >= job.stats().snapshot_bytes.max(1));
    assert!(job.stats().local_disk_bytes < FOREIGN as u64);
    Ok(())
}
