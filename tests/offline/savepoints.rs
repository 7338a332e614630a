//! Writing savepoints.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tidelog::offline::{self, Sweep};
use tidelog::store::{Fjall, Memory, Sled};
use tidelog::{ErrorKind, Job, Result, Router, deterministic};

use crate::bucket::{Bucket, Objects, is_pack};
use crate::failure;
use crate::fleet::{Fleet, contents_of, job};
use crate::workload::Contents;

#[tokio::test]
async fn a_savepoint_moves_between_directories_stores_and_parallelisms() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let at = |name: &str, hop: u64| directory.path().join(format!("{name}{hop}"));
    let mut fleet = Fleet::open(job(at("job", 6)).store(Sled), 2, 3).await?;
    let mut newest = fleet.play_history().await?;
    for (round, writers, subtasks) in [(7, 1, 1), (8, 3, 8), (9, 2, 2)] {
        let saved = offline::savepoint(at("job", round - 1), at("written", round)).await?;
        assert_eq!(saved.checkpoint, newest);
        fleet.close().await?;
        std::fs::remove_dir_all(at("job", round - 1)).unwrap();
        std::fs::rename(at("written", round), at("moved", round)).unwrap();

        let next = job(at("job", round)).start_from(at("moved", round));
        let next = match round {
            7 => next.store(Fjall),
            8 => next.store(Memory),
            _ => next.store(Sled),
        };
        fleet = Fleet::open(next, writers, subtasks).await?;
        assert_eq!(fleet.read()?, Contents::after(round - 1));
        newest = fleet.play(round..=round).await?;
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn reading_a_running_job_writes_nothing_and_fences_nobody() -> Result<()> {
    let _seeded = deterministic(1);
    let (bucket, target) = (Bucket::new(), Bucket::new());
    let mut fleet = Fleet::open(job(bucket.at()), 2, 2).await?;
    let newest = fleet.play_history().await?;

    let reader = bucket.client(|_| {});
    assert_eq!(offline::inspect(reader.at()).await?.checkpoints.last().unwrap().name, newest);
    assert_eq!(offline::verify(reader.at()).await?.damage, [""; 0]);
    assert_eq!(offline::savepoint(reader.at(), target.at()).await?.checkpoint, newest);
    offline::gc(reader.at(), Sweep::DryRun).await?;
    assert_eq!(reader.writes.load(Relaxed), 0);

    offline::gc(bucket.at(), Sweep::Delete).await?;
    fleet.play(7..=8).await?;
    assert_eq!(contents_of(bucket.at()).await?, Contents::after(8));
    assert_eq!(contents_of(target.at()).await?, Contents::after(6));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_savepoint_holds_only_live_data() -> Result<()> {
    let _seeded = deterministic(1);
    let (bucket, target) = (Bucket::new(), Bucket::new());
    let job = job(bucket.at()).open().await?;
    let mut backend = job.backend::<u64>("blobs").await?;
    let blob = backend.value::<Vec<u8>>("blob")?;
    for key in 0..100 {
        blob.set(&mut backend.key(&key), &noise(key, 1000))?;
    }
    backend.checkpoint(1).await?;
    job.materialize().await?;
    (2..100).try_for_each(|key| blob.clear(&mut backend.key(&key)))?;
    backend.checkpoint(2).await?;

    let saved = offline::savepoint(bucket.at(), target.at()).await?;
    assert_eq!(saved.entries, 2);
    assert_eq!(saved.bytes, target.objects().await.values().map(|o| o.len() as u64).sum::<u64>());
    assert!((2000..2500).contains(&saved.bytes), "{saved:?}");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_target_that_holds_a_job_or_a_savepoint_is_refused_and_untouched() -> Result<()> {
    let _seeded = deterministic(1);
    let (bucket, saved) = (Bucket::new(), Bucket::new());
    Fleet::single(job(bucket.at())).await?.play_history().await?;
    offline::savepoint(bucket.at(), saved.at()).await?;
    for (target, what) in [(&bucket, "holds a job"), (&saved, "holds a savepoint")] {
        let target = target.client(|_| {});
        let refused = offline::savepoint(bucket.at(), target.at()).await;
        assert!(failure(refused, ErrorKind::Invalid).contains(what));
        assert_eq!(target.writes.load(Relaxed), 0);
    }
    assert!(failure(job(saved.at()).open().await, ErrorKind::Invalid).contains("is a savepoint"));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_failed_savepoint_leaves_nothing_and_a_killed_one_is_cleared_by_the_next() -> Result<()> {
    let _seeded = deterministic(1);
    let (bucket, target) = (Bucket::new(), Bucket::new());
    Fleet::single(job(bucket.at())).await?.play_history().await?;
    for puts in 0..2 {
        let failing = target.client(|client| client.puts_allowed = Some(puts));
        failure(offline::savepoint(bucket.at(), failing.at()).await, ErrorKind::Refused);
        assert_eq!(target.objects().await, Objects::new());
    }

    let killed = target.client(|c| (c.puts_allowed, c.refuses_deletes) = (Some(1), true));
    failure(offline::savepoint(bucket.at(), killed.at()).await, ErrorKind::Refused);
    let left: Vec<_> = target.objects().await.into_keys().collect();
    assert!(matches!(&left[..], [pack] if is_pack(pack)), "{left:?}");
    assert!(failure(contents_of(target.at()).await, ErrorKind::Damaged).contains("savepoint"));

    offline::savepoint(bucket.at(), target.at()).await?;
    assert!(!target.objects().await.contains_key(&left[0]));
    assert_eq!(contents_of(target.at()).await?, Contents::after(6));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_slow_copy_spans_many_materializations_and_keeps_what_it_fetched() -> Result<()> {
    const KEYS: u64 = 2000;
    let _seeded = deterministic(1);
    let (bucket, target) = (Bucket::new(), Bucket::new());
    let job = job(bucket.at()).key_groups(128).memory(1 << 20).open().await?;
    let mut backend = job.backend::<u64>("blobs").await?;
    let blob = backend.value::<Vec<u8>>("blob")?;
    for key in 0..KEYS {
        backend.ready().await?;
        blob.set(&mut backend.key(&key), &noise(key, 500))?;
    }
    backend.checkpoint(1).await?;
    job.materialize().await?;
    backend.checkpoint(2).await?;

    // The state takes 100 s to read. Meanwhile checkpoint `id` replaces key group `id`, so the
    // packs of the first checkpoint go one after another.
    let mut router = Router::new(job.key_groups(), 1)?;
    let groups: Vec<_> = (0..KEYS).map(|key| router.key_group(&key)).collect::<Result<_>>()?;
    let group = |key: u64| u64::from(groups[key as usize]);
    let slow = bucket.client(|client| client.pack_byte_time = Duration::from_micros(100));
    let run = async {
        for id in 3.. {
            tokio::time::sleep(Duration::from_secs(3)).await;
            for key in (0..KEYS).filter(|&key| group(key) == id) {
                blob.set(&mut backend.key(&key), &noise(key, 501))?;
            }
            backend.checkpoint(id).await?;
            job.materialize().await?;
        }
        Ok(())
    };
    let saved = tokio::select! {
        saved = offline::savepoint(slow.at(), target.at()) => saved?,
        failed = run => return failed,
    };
    assert!(saved.checkpoint.id > 20 && job.stats().materializations > 20, "{saved:?}");
    let read = slow.pack_bytes_read.load(Relaxed);
    assert!(read < saved.bytes / 4 * 5, "it read {read} bytes for {saved:?}");

    let copy = Job::builder(Bucket::new().at()).store(Memory).start_from(target.at());
    let mut backend = copy.open().await?.backend::<u64>("blobs").await?;
    let blob = backend.value::<Vec<u8>>("blob")?;
    for key in 0..KEYS {
        let len = if (3..=saved.checkpoint.id).contains(&group(key)) { 501 } else { 500 };
        assert_eq!(blob.get(&mut backend.key(&key))?, Some(noise(key, len)));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_job_saves_itself_on_request_on_a_schedule_and_as_it_stops() -> Result<()> {
    const MINUTE: Duration = Duration::from_secs(60);
    let _seeded = deterministic(1);
    let saves = Bucket::new().at();
    let mut fleet = Fleet::single(job(Bucket::new().at())).await?;
    let (job, (report, reports)) = (fleet.jobs[0].clone(), std::sync::mpsc::channel());
    let early = failure(job.savepoint(saves.join("early")).await, ErrorKind::Invalid);
    assert!(early.contains("no checkpoint yet"), "{early}");
    job.savepoint_every(MINUTE, saves.join("timed"), move |at, saved| {
        report.send((at.clone(), saved)).unwrap();
    })?;

    let second = fleet.play(1..=2).await?;
    assert_eq!(job.savepoint(saves.join("asked")).await?.checkpoint, second);
    tokio::time::sleep(MINUTE * 5).await;
    fleet.play(3..=3).await?;
    tokio::time::sleep(MINUTE * 5).await;
    let last = fleet.play(4..=4).await?;
    assert_eq!(job.close_with_savepoint(saves.join("last")).await?.checkpoint, last);
    tokio::time::sleep(MINUTE * 5).await;

    assert_eq!(contents_of(saves.join("asked")).await?, Contents::after(2));
    assert_eq!(contents_of(saves.join("last")).await?, Contents::after(4));
    let timed: Vec<_> = reports.try_iter().collect();
    assert_eq!(timed.len(), 2, "one for each new checkpoint, and none after the close");
    for ((at, saved), round) in timed.into_iter().zip([2, 3]) {
        assert_eq!(saved?.checkpoint.id, round);
        assert_eq!(contents_of(at).await?, Contents::after(round));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_failing_schedule_is_reported_and_does_not_stop_the_job() -> Result<()> {
    let _seeded = deterministic(1);
    let full = Bucket::new().client(|client| client.puts_allowed = Some(0));
    let mut fleet = Fleet::single(job(Bucket::new().at())).await?;
    let (report, reports) = std::sync::mpsc::channel();
    fleet.jobs[0].savepoint_every(Duration::from_secs(60), full.at(), move |_, saved| {
        report.send(saved.map_err(|cause| cause.kind())).unwrap();
    })?;
    fleet.play(1..=1).await?;
    tokio::time::sleep(Duration::from_secs(150)).await;
    assert_eq!(Vec::from_iter(reports.try_iter()), vec![Err(ErrorKind::Refused); 2]);
    fleet.play(2..=2).await.map(drop)
}

/// Bytes that do not compress.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
