//! Runs the `value` workload of `tidelog bench` on SlateDB and prints one line of JSON.

#[allow(dead_code, reason = "the peer needs only a part of it")]
#[path = "../../../../src/bin/tidelog/bench/storage.rs"]
mod storage;
mod workload;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Parser;
use humantime::parse_duration;
use slatedb::config::{CompressionCodec, ObjectStoreCacheOptions};
use slatedb::db_cache::foyer::{FoyerCache, FoyerCacheOptions};
use slatedb::{BlockCachePolicy, CacheTarget, Db, Settings};
use tokio::time::{Instant, MissedTickBehavior};

use storage::{Profile, Storage};
use workload::Workload;

#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u64).range(1..))]
    keys: u64,
    /// Events a second; 0 is flat out
    #[arg(long, default_value_t = 50_000)]
    rate: u64,
    #[arg(long, default_value = "s3")]
    storage: Profile,
    /// Time between commits
    #[arg(long, default_value = "200ms", value_parser = parse_duration)]
    interval: Duration,
    /// Also flush the write-ahead log this often, as SlateDB does every 100 ms by default
    #[arg(long, value_parser = parse_duration)]
    flush_interval: Option<Duration>,
    /// Compress tables with LZ4
    #[arg(long)]
    lz4: bool,
    #[arg(long, default_value = "5s", value_parser = parse_duration)]
    warmup: Duration,
    #[arg(long, default_value = "30s", value_parser = parse_duration)]
    duration: Duration,
    /// The size of the block cache; memtables come on top
    #[arg(long, default_value = "512MiB")]
    memory: ByteSize,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    let (remote, local) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let storage = Storage::modelled(options.storage, remote.path())?;
    let db = Arc::new(open(&options, storage.clone(), local.path()).await?);

    let mut workload = Workload::load(db.clone(), options.keys, options.rate).await?;
    db.flush().await?;
    run(&db, &mut workload, options.interval, options.warmup).await?;

    let (start, events, traffic) = (Instant::now(), workload.events(), storage.traffic());
    let (end, commit_ms) = run(&db, &mut workload, options.interval, options.duration).await?;
    let (seconds, events) = ((end - start).as_secs_f64(), (workload.events() - events) as f64);
    let traffic = storage.traffic() - traffic;
    let figures = serde_json::json!({
        "events_per_s": events / seconds,
        "puts_per_s": traffic.puts as f64 / seconds,
        "gets_per_s": traffic.gets as f64 / seconds,
        "bytes_put_per_event": traffic.bytes_put as f64 / events,
        "checkpoints": commit_ms.len(),
        "commit_ms_samples": commit_ms,
    });
    println!("{figures}");
    Ok(db.close().await?)
}

async fn open(options: &Options, storage: Storage, local: &Path) -> Result<Db> {
    let mut settings = Settings {
        flush_interval: options.flush_interval,
        compression_codec: options.lz4.then_some(CompressionCodec::Lz4),
        // tidelog and Flink read from a local disk, so SlateDB should not have to ask the store.
        object_store_cache_options: ObjectStoreCacheOptions {
            root_folder: Some(local.into()),
            cache_on_flush: true,
            cache_on_compaction: true,
            ..Default::default()
        },
        ..Default::default()
    };
    if let Some(compactor) = &mut settings.compactor_options {
        // By default a compaction waits 5 s twice, and meanwhile a full level 0 stalls writes.
        compactor.poll_interval = Duration::from_secs(1);
        if let Some(worker) = &mut compactor.worker {
            worker.compactions_poll_interval = Duration::from_secs(1);
            worker.compression_codec = settings.compression_codec;
        }
    }
    let cache = FoyerCacheOptions { max_capacity: options.memory.as_u64(), ..Default::default() };
    // By default each compaction leaves the cache cold.
    let warm = BlockCachePolicy::default().with_compaction_output_targets(&CacheTarget::all());
    Ok(Db::builder("db", Arc::new(storage))
        .with_settings(settings)
        .with_db_cache(Arc::new(FoyerCache::new_with_opts(cache)), 0)
        .with_block_cache_policy(warm)
        .build()
        .await?)
}

/// Feeds events for `duration` and commits beside them. Returns when the feeding ended, and the
/// latencies in milliseconds.
async fn run(
    db: &Arc<Db>,
    workload: &mut Workload,
    interval: Duration,
    duration: Duration,
) -> Result<(Instant, Vec<f64>)> {
    let deadline = Instant::now() + duration;
    let commits = tokio::spawn(commit_until(db.clone(), interval, deadline));
    workload.feed_until(deadline).await?;
    Ok((Instant::now(), commits.await??))
}

/// A commit lasts from `flush` until all earlier writes are durable. As in Flink, one runs at a time.
async fn commit_until(db: Arc<Db>, interval: Duration, deadline: Instant) -> Result<Vec<f64>> {
    let mut ticks = tokio::time::interval_at(Instant::now() + interval, interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut latencies = Vec::new();
    while ticks.tick().await < deadline {
        let start = Instant::now();
        db.flush().await?;
        latencies.push(start.elapsed().as_secs_f64() * 1e3);
    }
    Ok(latencies)
}
