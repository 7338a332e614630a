//! What crashes, restarts and deletions leave on the DFS.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tidelog::{Backend, Job, Result, deterministic, offline};
use tokio::time::sleep;

use crate::bucket::Bucket;
use crate::fleet::job;
use crate::savepoints::noise;

const VALUE_LEN: usize = 300;
const KEY_COUNT: u64 = 2000;
const STATE_BYTES: usize = KEY_COUNT as usize * VALUE_LEN;

async fn start(bucket: &Arc<Bucket>) -> Result<(Job, Backend<u64>)> {
    let job = job(bucket.at()).memory(4 << 20).open().await?;
    job.backend("blobs").await.map(|backend| (job, backend))
}

fn write(backend: &mut Backend<u64>, keys: Range<u64>, version: u64) -> Result<()> {
    let blob = backend.value::<Vec<u8>>("blob")?;
    keys.into_iter().try_for_each(|key| {
        blob.set(&mut backend.key(&key), &noise(version << 32 | key, VALUE_LEN))
    })
}

async fn count_bytes(bucket: &Bucket, prefix: &str) -> usize {
    let objects = bucket.objects().await;
    objects.iter().filter(|(name, _)| name.starts_with(prefix)).map(|(_, bytes)| bytes.len()).sum()
}

#[tokio::test(start_paused = true)]
async fn runs_that_die_before_a_checkpoint_leave_nothing_to_pile_up() -> Result<()> {
    let (_seeded, bucket) = (deterministic(1), Bucket::new());
    for run in 0..20 {
        let (_job, mut backend) = start(&bucket).await?;
        write(&mut backend, 0..KEY_COUNT, run)?;
        sleep(Duration::from_secs(1)).await;
        let stored = count_bytes(&bucket, "").await;
        assert!(
            (STATE_BYTES / 2..2 * STATE_BYTES).contains(&stored),
            "{stored} bytes in run {run}"
        );
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn runs_of_one_checkpoint_each_leave_at_most_three_times_the_state() -> Result<()> {
    let _seeded = deterministic(1);
    for (closes_cleanly, changed_count) in
        [(false, KEY_COUNT), (true, KEY_COUNT), (false, KEY_COUNT / 3)]
    {
        let bucket = Bucket::new();
        for run in 0..24 {
            let (job, mut backend) = start(&bucket).await?;
            write(&mut backend, 0..if run == 0 { KEY_COUNT } else { changed_count }, run)?;
            backend.checkpoint(job.next_checkpoint_id()).await?;
            if closes_cleanly {
                job.close().await?;
            } else {
                drop((job, backend));
            }
            let snapshot =
                offline::inspect(bucket.at()).await?.checkpoints.pop().unwrap().snapshot_bytes
                    as usize;
            assert!(snapshot <= 3 * STATE_BYTES, "{snapshot} bytes after run {run}");
        }
        // The previous checkpoint goes when a run hears that the next is complete.
        let _run = start(&bucket).await?;
        sleep(Duration::from_secs(1)).await;
        let stored = count_bytes(&bucket, "snapshots").await;
        assert!(stored <= 3 * STATE_BYTES, "{stored} bytes");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_deleted_value_leaves_the_dfs_with_the_hourly_purge() -> Result<()> {
    let (_seeded, bucket) = (deterministic(1), Bucket::new());
    let is_stored = async |key: u64| {
        let (value, objects) = (noise(key, VALUE_LEN), bucket.objects().await);
        objects.values().any(|bytes| bytes.windows(32).any(|window| window == &value[100..132]))
    };
    let job = job(bucket.at()).materialize_interval(Duration::from_secs(600)).open().await?;
    let mut backend = job.backend("blobs").await?;
    write(&mut backend, 0..KEY_COUNT, 0)?;
    backend.checkpoint(1).await?;
    job.materialize().await?;
    backend.value::<Vec<u8>>("blob")?.clear(&mut backend.key(&7))?;
    for id in 2..=8 {
        assert!(is_stored(7).await);
        backend.checkpoint(id).await?;
        sleep(Duration::from_secs(530)).await;
    }
    backend.checkpoint(9).await?;
    sleep(Duration::from_secs(10)).await;
    assert!(!is_stored(7).await && is_stored(8).await);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_size_of_each_state_is_in_the_stats_and_in_an_inspection() -> Result<()> {
    let (_seeded, bucket) = (deterministic(1), Bucket::new());
    let (job, mut backend) = start(&bucket).await?;
    write(&mut backend, 0..100, 0)?;
    backend.list::<u8>("list")?.extend(&mut backend.key(&0), [1, 2, 3])?;
    backend.checkpoint(1).await?;
    job.materialize().await?;
    backend.checkpoint(2).await?;
    // A collection has 7 bytes here, a value's length 2, and an element's name 1 or 2.
    let expected = [
        ("blob".to_owned(), 100, 100 * (7 + 2 + VALUE_LEN as u64)),
        ("list".to_owned(), 3, 3 * (7 + 1) + 5),
    ];
    assert_eq!(
        Vec::from_iter(job.stats().states.into_iter().map(|it| (it.state, it.entries, it.bytes))),
        expected
    );
    let states =
        offline::inspect(bucket.at()).await?.checkpoints.pop().unwrap().operators.remove(0).states;
    assert_eq!(
        Vec::from_iter(states.into_iter().map(|it| (
            it.name,
            it.entries.unwrap(),
            it.bytes.unwrap()
        ))),
        expected
    );
    Ok(())
}
