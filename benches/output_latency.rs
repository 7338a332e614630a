//! The time from a barrier until its output is visible, through the timely runner and a file sink.
//!
//!     cargo bench --bench output_latency
//!
//! Each event updates a 100-byte value among a million, and writes 16 bytes of output. Checkpoints
//! and output are on one model of S3, and a consumer takes each file as it appears. "Bare requests"
//! are the five that exactly-once output needs, made one after another with no job: staging the
//! file, the log's marker, the commit record, the check of the owner, and the move.

#[allow(dead_code, unused_imports, reason = "this needs only a part of it, and not its tests")]
#[path = "../src/bin/tidelog/bench/storage.rs"]
mod storage;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use object_store::ObjectStoreExt;
use storage::{Profile, Storage};
use tidelog::connect::{FileSink, Polled, Source, Start};
use tidelog::state::KeyedState;
use tidelog::timely::{Runner, Stateful, ToSink};
use tidelog::{Job, Location};

const KEY_COUNT: u64 = 1_000_000;
const OUTPUT_LEN: usize = 16;
const INTERVAL: Duration = Duration::from_millis(200);
const DURATION: Duration = Duration::from_secs(25);
const WARMUP_CHECKPOINT_COUNT: u64 = 15;
const BARE_SAMPLE_COUNT: usize = 200;
const CONSUMER_POLL_INTERVAL: Duration = Duration::from_micros(250);

fn main() -> Result<()> {
    println!("| Events/s | The store | Complete, p50 | Visible, p50 | p99 | Bare requests, p50 |");
    println!("|---|---|---|---|---|---|");
    for (rate, has_rename) in [(50_000, true), (400_000, true), (50_000, false)] {
        let (mut complete, mut visible) = measure_job(rate, has_rename)?;
        let mut bare = measure_bare_requests(rate)?;
        println!(
            "| {rate} | {} | {:.0} ms | {:.0} ms | {:.0} ms | {:.0} ms |",
            if has_rename { "moves files" } else { "cannot move files" },
            find_percentile_ms(&mut complete, 50)?,
            find_percentile_ms(&mut visible, 50)?,
            find_percentile_ms(&mut visible, 99)?,
            find_percentile_ms(&mut bare, 50)?,
        );
    }
    Ok(())
}

/// Returns, for each checkpoint, the times from its barrier until it was complete and visible.
fn measure_job(rate: u64, has_rename: bool) -> Result<(Vec<Duration>, Vec<Duration>)> {
    let directory = tempfile::tempdir()?;
    let store = Arc::new(Storage::modelled(Profile::S3, directory.path())?);
    let output = Location::from_store(store.clone(), "output");
    let output = if has_rename { output.with_atomic_rename() } else { output };
    let (mut barriers, has_ended) = (Vec::new(), AtomicBool::new(false));
    let job = Job::builder(Location::from_store(store, "job"));
    let runner = Runner::new(job.materialize_interval(Duration::from_secs(10))).interval(INTERVAL);
    let runner = runner.on_checkpoint(|checkpoint, _| {
        barriers.push((checkpoint.id, Instant::now() - checkpoint.latency, checkpoint.latency));
    });
    let visible_at = std::thread::scope(|scope| {
        let consumer = scope.spawn(|| consume_files(&directory.path().join("output"), &has_ended));
        let outcome = run_job(runner, rate, &output);
        has_ended.store(true, Relaxed);
        outcome?;
        consumer.join().ok().context("the consumer has panicked")?
    })?;
    let timed = barriers.into_iter().filter(|(id, ..)| *id > WARMUP_CHECKPOINT_COUNT);
    Ok(timed.filter_map(|(id, at, latency)| Some((latency, *visible_at.get(&id)? - at))).unzip())
}

fn run_job(runner: Runner, rate: u64, output: &Location) -> tidelog::Result<()> {
    let outcome = runner.run(|flow| {
        let events = flow.source("events", PacedKeys { rate, started: None, count: 0 })?;
        let updated = events.keyed_unary(
            flow,
            "values",
            |key| key,
            |states| states.value::<Bytes>("value"),
            |value, keys, context| {
                value.prefetch(&mut context.state, keys.as_slice());
                for key in keys {
                    let mut payload = vec![0; 100];
                    fastrand::fill(&mut payload[..56]);
                    value.set(&mut context.state.key(&key), &payload.into())?;
                    context.output.push(u128::from(key));
                }
                Ok(())
            },
        )?;
        let encode = |record: &u128, file: &mut Vec<u8>| file.extend(record.to_le_bytes());
        updated.to_sink(flow, "output", FileSink::new(output.clone(), encode))
    });
    outcome.map(drop)
}

/// Deletes the files in `output_directory`, and returns when those of each checkpoint appeared.
fn consume_files(
    output_directory: &Path,
    has_ended: &AtomicBool,
) -> Result<BTreeMap<u64, Instant>> {
    std::fs::create_dir_all(output_directory)?;
    let mut visible_at = BTreeMap::new();
    while !has_ended.load(Relaxed) {
        for entry in std::fs::read_dir(output_directory)? {
            let entry = entry?;
            // The model's directory has a `#` in the name of a file that is being written.
            if let Some(name) = entry.file_name().to_str().filter(|name| !name.contains('#'))
                && let ["part", id, ..] = name.split('-').collect::<Vec<_>>()[..]
            {
                visible_at.insert(id.parse()?, Instant::now());
                std::fs::remove_file(entry.path())?;
            }
        }
        std::thread::sleep(CONSUMER_POLL_INTERVAL);
    }
    Ok(visible_at)
}

/// The samples overlap, since the model delays each request by itself.
fn measure_bare_requests(rate: u64) -> Result<Vec<Duration>> {
    let directory = tempfile::tempdir()?;
    let store = &Storage::modelled(Profile::S3, directory.path())?;
    let file_len = (rate as f64 * INTERVAL.as_secs_f64()) as usize * OUTPUT_LEN;
    let file = &Bytes::from(vec![0; file_len]);
    let measure = |index: usize| async move {
        tokio::time::sleep(INTERVAL / 10 * index as u32).await;
        let [staged, marker, record, part] =
            ["staged", "marker", "record", "part"].map(|name| format!("{name}-{index}").into());
        let started = Instant::now();
        store.put(&staged, file.clone().into()).await?;
        store.put(&marker, "marker".into()).await?;
        store.put(&record, "".into()).await?;
        store.get(&marker).await?;
        store.copy(&staged, &part).await?;
        anyhow::Ok(started.elapsed())
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(futures::future::try_join_all((0..BARE_SAMPLE_COUNT).map(measure)))
}

fn find_percentile_ms(samples: &mut [Duration], percent: usize) -> Result<f64> {
    samples.sort();
    let rank = (samples.len() * percent).div_ceil(100).checked_sub(1).context("no samples")?;
    Ok(samples[rank].as_secs_f64() * 1e3)
}

/// Random keys at a fixed `rate`, for [`DURATION`].
struct PacedKeys {
    rate: u64,
    started: Option<Instant>,
    count: u64,
}

impl Source for PacedKeys {
    type Record = u64;
    type Position = u64;

    fn open(&mut self, _: &Start, _: Vec<u64>) -> tidelog::Result<()> {
        Ok(())
    }

    fn poll(&mut self, batch: &mut Vec<u64>) -> tidelog::Result<Polled> {
        const BATCH_LEN: u64 = 64;
        let elapsed = self.started.get_or_insert_with(Instant::now).elapsed();
        if elapsed > DURATION {
            return Ok(Polled::Finished);
        }
        if ((elapsed.as_secs_f64() * self.rate as f64) as u64) < self.count + BATCH_LEN {
            return Ok(Polled::Idle);
        }
        self.count += BATCH_LEN;
        batch.extend((0..BATCH_LEN).map(|_| fastrand::u64(..KEY_COUNT)));
        Ok(Polled::Records)
    }

    fn positions(&mut self, _: u64) -> tidelog::Result<Vec<u64>> {
        Ok(vec![self.count])
    }
}
