//! What a restart downloads, with and without its local directory, and what it waits for.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tidelog::state::KeyedState;
use tidelog::store::{File, Sled};
use tidelog::{Deterministic, ErrorKind, Job, JobBuilder, Result, deterministic};
use tokio::time::Instant;

use crate::bucket::Bucket;
use crate::fleet::job;
use crate::savepoints::noise;

const MEMORY: u64 = 256 << 10;
const VALUE: usize = 1024;
/// Ten times the budget.
const KEYS: u64 = 10 * MEMORY / VALUE as u64;

/// Leaves all keys in a snapshot, but for ten that are in the log.
async fn fill(job: &JobBuilder) -> Result<()> {
    let job = job.clone().open().await?;
    let mut backend = job.backend::<u64>("blobs").await?;
    let blob = backend.value::<Vec<u8>>("blob")?;
    for key in 0..KEYS {
        if key == KEYS - 10 {
            backend.checkpoint(1).await?;
            job.materialize().await?;
        }
        backend.ready().await?;
        blob.set(&mut backend.key(&key), &noise(key, VALUE))?;
    }
    backend.checkpoint(2).await.map(drop)
}

/// Fills a bucket, and restores its job through a client to which no table ever arrives whole.
async fn restore_without_whole_tables() -> Result<(Arc<Bucket>, Job)> {
    let bucket = Bucket::new();
    fill(&job(bucket.at()).memory(4 * MEMORY)).await?;
    let client = bucket.client(|client| client.max_pack_read = Some(8 * VALUE as u64));
    let job = job(client.at()).memory(4 * MEMORY).open().await?;
    Ok((client, job))
}

async fn check_all(job: &JobBuilder) -> Result<()> {
    let mut backend = job.clone().open().await?.backend::<u64>("blobs").await?;
    let blob = backend.value::<Vec<u8>>("blob")?;
    for key in 0..KEYS {
        assert_eq!(blob.get(&mut backend.key(&key))?, Some(noise(key, VALUE)));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_restart_downloads_only_what_its_store_lacks() -> Result<()> {
    let _seeded = deterministic(1);
    for is_sled in [false, true] {
        let (bucket, local) = (Bucket::new(), tempfile::tempdir().unwrap());
        let job = job(bucket.at()).memory(MEMORY).local_folder(local.path());
        let job = if is_sled { job.store(Sled) } else { job.store(File) };
        fill(&job).await?;
        // Each run ends in a crash. It returns the bytes of packs that it has read.
        let restart = async || {
            // The last run's tasks close its store.
            tokio::time::sleep(Duration::from_secs(1)).await;
            bucket.pack_bytes_read.store(0, Relaxed);
            check_all(&job).await.map(|()| bucket.pack_bytes_read.load(Relaxed))
        };
        assert_eq!([restart().await?, restart().await?], [0, 0]);

        let entries = walkdir::WalkDir::new(local.path()).into_iter().flatten();
        let files =
            entries.filter(|entry| entry.file_type().is_file()).map(|entry| entry.into_path());
        let largest = files.max_by_key(|path| path.metadata().unwrap().len()).unwrap();
        let mut bytes = fs::read(&largest).unwrap();
        bytes[100..].reverse();
        fs::write(largest, &bytes).unwrap();
        assert!((1..=bytes.len() as u64).contains(&restart().await?));

        fs::remove_dir_all(local.path()).unwrap();
        assert!(restart().await? > 9 * MEMORY);
    }
    Ok(())
}

#[tokio::test]
async fn reads_and_a_checkpoint_do_not_wait_for_the_download() -> Result<()> {
    let (_, job) = restore_without_whole_tables().await?;
    let mut backend = job.backend::<u64>("blobs").await?;
    let blob = backend.value::<Vec<u8>>("blob")?;
    let keys = Vec::from_iter((0..KEYS).step_by(97));
    blob.prefetch(&mut backend, &keys);
    for key in keys.into_iter().chain([1, KEYS - 1]) {
        assert_eq!(blob.get(&mut backend.key(&key))?, Some(noise(key, VALUE)));
    }
    backend.checkpoint(3).await?;
    let stats = job.stats();
    assert!(
        stats.bytes_downloaded < MEMORY && stats.snapshot_bytes_uploaded < MEMORY / 4,
        "{stats:?}"
    );
    Ok(())
}

#[tokio::test]
async fn a_lookup_repeats_a_request_that_is_not_answered() -> Result<()> {
    let (client, job) = restore_without_whole_tables().await?;
    let mut backend = job.backend::<u64>("blobs").await?;
    let blob = backend.value::<Vec<u8>>("blob")?;
    client.lost_read_count.store(1, Relaxed);
    assert_eq!(blob.get(&mut backend.key(&1))?, Some(noise(1, VALUE)));
    // A request that times out would count as a retry.
    assert_eq!((client.lost_read_count.load(Relaxed), job.stats().retries), (0, 0));
    Ok(())
}

#[tokio::test]
async fn a_prefetch_from_the_dfs_stays_within_the_cache() -> Result<()> {
    const LARGE_VALUE: usize = 12 << 10;
    let (bucket, keys) = (Bucket::new(), Vec::from_iter(0..200));
    {
        let job = job(bucket.at()).memory(4 * MEMORY).key_groups(1).open().await?;
        let mut backend = job.backend::<u64>("blobs").await?;
        let blob = backend.value::<Vec<u8>>("blob")?;
        for &key in &keys {
            blob.set(&mut backend.key(&key), &noise(key, LARGE_VALUE))?;
        }
        backend.checkpoint(1).await?;
        job.materialize().await?;
        backend.checkpoint(2).await?;
    }
    let client = bucket.client(|client| client.max_pack_read = Some(LARGE_VALUE as u64 + 100));
    let job = job(client.at()).memory(4 * MEMORY).key_groups(1).open().await?;
    let mut backend = job.backend::<u64>("blobs").await?;
    let blob = backend.value::<Vec<u8>>("blob")?;
    blob.prefetch(&mut backend, &keys);
    assert!(job.stats().bytes_downloaded < MEMORY, "{:?}", job.stats());
    assert_eq!(blob.get(&mut backend.key(&199))?, Some(noise(199, LARGE_VALUE)));
    Ok(())
}

#[tokio::test]
async fn a_prefetch_stays_concurrent_when_its_indexes_exceed_the_cache() -> Result<()> {
    // An index has a key for every sixth record, so these make it a sixth of its table.
    let to_key = |number: u64| (number.to_be_bytes(), noise(number, 500));
    let bucket = Bucket::new();
    {
        let job = job(bucket.at()).memory(16 * MEMORY).key_groups(1).open().await?;
        let mut backend = job.backend::<([u8; 8], Vec<u8>)>("numbers").await?;
        let state = backend.value::<u64>("number")?;
        (0..32_000).try_for_each(|number| state.set(&mut backend.key(&to_key(number)), &number))?;
        backend.checkpoint(1).await?;
        job.materialize().await?;
        backend.checkpoint(2).await?;
    }
    let client = bucket.client(|client| {
        (client.max_pack_read, client.pack_byte_time) = (Some(32 << 10), Duration::from_nanos(100));
    });
    let job = job(client.at()).memory(16 * MEMORY).key_groups(1).open().await?;
    let mut backend = job.backend::<([u8; 8], Vec<u8>)>("numbers").await?;
    let state = backend.value::<u64>("number")?;
    let numbers = Vec::from_iter((0..32_000).step_by(320));
    state.prefetch(&mut backend, numbers.iter().map(|&number| to_key(number)));
    for number in numbers {
        assert_eq!(state.get(&mut backend.key(&to_key(number)))?, Some(number));
    }
    let round_count = client.pack_read_rounds.load(Relaxed);
    assert!(round_count < 30, "100 lookups took {round_count} round trips");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_download_ends_with_a_backend_that_is_dropped_unused() -> Result<()> {
    let (_seeded, bucket) = (deterministic(1), Bucket::new());
    fill(&job(bucket.at()).memory(MEMORY)).await?;
    Deterministic::set_lazy_restore(true);
    let client = bucket.client(|client| client.pack_byte_time = Duration::from_micros(1));
    let job = job(client.at()).memory(MEMORY).open().await?;
    drop(job.backend::<u64>("blobs").await?);
    tokio::time::sleep(Duration::from_secs(60)).await;
    assert!(client.pack_bytes_read.load(Relaxed) < MEMORY);
    Ok(())
}

#[tokio::test]
async fn damage_that_no_lookup_reads_stops_the_job_and_names_the_pack() -> Result<()> {
    let bucket = Bucket::new();
    fill(&job(bucket.at()).memory(MEMORY)).await?;
    let mut objects = bucket.objects().await;
    let (name, bytes) = objects.iter_mut().rfind(|(name, _)| name.ends_with(".3")).unwrap();
    let (name, mut flipped) = (name.clone(), bytes.to_vec());
    flipped[1000] ^= 1;
    *bytes = flipped.into();
    let job = job(Bucket::holding(&objects).await.at()).memory(MEMORY).open().await?;
    let _backend = job.backend::<u64>("blobs").await;
    let cause = job.stopped().await;
    assert!(cause.kind() == ErrorKind::Damaged && cause.to_string().contains(&name), "{cause}");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn slow_log_objects_are_awaited_together_and_replayed_in_order() -> Result<()> {
    const CHECKPOINTS: u64 = 350;
    let _seeded = deterministic(1);
    let bucket = Bucket::new();
    {
        let job = job(bucket.at()).open().await?;
        let mut backend = job.backend::<u64>("ids").await?;
        let last = backend.value::<u64>("last")?;
        for id in 1..=CHECKPOINTS {
            last.set(&mut backend.key(&0), &id)?;
            backend.checkpoint(id).await?;
        }
    }

    let straggler_time = Duration::from_secs(1);
    let job = job(bucket.client(|client| client.straggler_time = straggler_time).at());
    let (job, started) = (job.open().await?, Instant::now());
    let mut backend = job.backend::<u64>("ids").await?;
    // By the paused clock, which only the stragglers move.
    assert_eq!(started.elapsed(), straggler_time);
    assert_eq!(backend.value::<u64>("last")?.get(&mut backend.key(&0))?, Some(CHECKPOINTS));
    Ok(())
}
