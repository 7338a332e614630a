//! How much of a busy job's log is left for a barrier to upload, and what that costs in requests.

use bytes::Bytes;
use tidelog::{ByteSize, Options, Result};
use tokio::time::sleep;

use crate::dfs::Op;
use crate::ms;
use crate::scene::{Scene, Worker, play_once};

const MIB: u64 = 1 << 20;
const INTERVAL_MS: u64 = 200;
const CHECKPOINT_COUNT: u64 = 8;
/// Each millisecond writes one value, which does not compress: 6.25 MiB in an interval.
const VALUE_LEN: usize = 32 << 10;

async fn start_workers(scene: &Scene, count: u32, requests_per_mib: u32) -> Result<Vec<Worker>> {
    let mut options = Options::default();
    (options.memory, options.hedging) = (ByteSize::gib(1), false);
    options.log_requests_per_mib = requests_per_mib;
    scene.dfs.lock().conditions.latency = 10;
    let builder = scene.job().options(options).local_folder(scene.empty_directory());
    let (job, mut workers) = (builder.open().await?, Vec::new());
    for index in 0..count {
        workers.push(Worker::open(&job, &format!("operator {index}"), 0, 1).await?);
    }
    Ok(workers)
}

fn write_value(worker: &mut Worker, key: u32) -> Result<()> {
    let mut value = vec![0; VALUE_LEN];
    fastrand::Rng::with_seed(key.into()).fill(&mut value);
    let state = worker.backend.value::<Bytes>("blob")?;
    state.set(&mut worker.backend.key(&key), &value.into())
}

fn get_log_sizes(scene: &Scene) -> Vec<u64> {
    scene.dfs.requests(Op::Put, "/log/").iter().map(|request| request.bytes).collect()
}

/// Has `workers` write round-robin, and returns the bytes that the last barrier had to upload.
async fn run_steady_load(scene: &Scene, workers: &mut [Worker]) -> Result<u64> {
    let (mut uploaded_count, mut pending) = (0, Vec::new());
    for step in 1..=CHECKPOINT_COUNT * INTERVAL_MS {
        write_value(&mut workers[step as usize % workers.len()], step as u32)?;
        sleep(ms(1)).await;
        if step.is_multiple_of(INTERVAL_MS) {
            uploaded_count = get_log_sizes(scene).len();
            pending.extend(workers.iter_mut().map(|it| it.backend.checkpoint(step / INTERVAL_MS)));
        }
    }
    futures::future::try_join_all(pending).await?;
    Ok(get_log_sizes(scene)[uploaded_count..].iter().sum())
}

#[test]
fn a_barrier_finds_little_to_upload_and_the_requests_stay_within_their_budget() {
    for backend_count in [1, 3] {
        play_once(1, async |scene| {
            let mut workers = start_workers(scene, backend_count, 1).await?;
            let barrier_bytes = run_steady_load(scene, &mut workers).await?;
            assert!(
                barrier_bytes < MIB * 5 / 4,
                "{backend_count} backends left {barrier_bytes} bytes"
            );
            let sizes = get_log_sizes(scene);
            let budget = CHECKPOINT_COUNT * INTERVAL_MS / 100 + sizes.iter().sum::<u64>() / MIB;
            assert!(sizes.len() as u64 <= budget, "{} requests, over {budget}", sizes.len());
            Ok(())
        });
    }
}

#[test]
fn markers_that_wait_for_another_operator_do_not_double_the_requests() {
    play_once(1, async |scene| {
        let mut workers = start_workers(scene, 2, 0).await?;
        for id in 1..=100 {
            (0..30).try_for_each(|key| write_value(&mut workers[0], key))?;
            drop(workers[0].backend.checkpoint(id));
            sleep(ms(20)).await;
            drop(workers[1].backend.checkpoint(id));
            sleep(ms(80)).await;
        }
        // The credit that a job starts with pays for a few.
        assert!(get_log_sizes(scene).len() <= 116, "{} requests", get_log_sizes(scene).len());
        Ok(())
    });
}

#[test]
fn a_burst_that_a_barrier_finds_is_split_over_parallel_uploads() {
    play_once(1, async |scene| {
        let worker = &mut start_workers(scene, 1, 0).await?[0];
        (0..200).try_for_each(|key| write_value(worker, key))?;
        worker.backend.checkpoint(1).await?;
        let requests = scene.dfs.requests(Op::Put, "/log/");
        assert!((2..=8).contains(&requests.len()), "{} requests", requests.len());
        assert!(requests.iter().all(|request| request.millis == requests[0].millis));
        Ok(())
    });
}

#[test]
fn a_barrier_uploads_its_changes_while_the_marker_waits_for_another_operator() {
    play_once(1, async |scene| {
        let mut workers = start_workers(scene, 2, 1).await?;
        (0..50).try_for_each(|key| write_value(&mut workers[0], key))?;
        let pending = workers[0].backend.checkpoint(1);
        sleep(ms(10)).await;
        assert!(get_log_sizes(scene).iter().sum::<u64>() > 50 * VALUE_LEN as u64);
        workers[1].backend.checkpoint(1).await?;
        pending.await.map(drop)
    });
}
