//! Checkpoint latency behind a slow operator, from the coordinator's decision to completion.
//!
//!     cargo bench --bench back_pressure
//!
//! Sources run flat out into a stage that waits for each record, so every buffer is full.
//! Checkpoints go to a temporary directory, synced.

#[path = "../examples/tokio_pipeline/pipeline.rs"]
mod pipeline;

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use pipeline::Pipeline;
use tidelog::Job;
use tidelog::connect::Sequence;
use tidelog::runtime::{CoordinatorOptions, GateOptions, Mode};
use tidelog::timely::{Runner, Stateful};

const RUN: Duration = Duration::from_secs(5);
const INTERVAL: Duration = Duration::from_millis(200);
/// Tokio's timer rounds this up to about 2 ms.
const DELAY: Duration = Duration::from_millis(1);
/// The same wait, for a thread.
const THREAD_DELAY: Duration = Duration::from_millis(2);
const BUFFER: u32 = 64;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    println!("| Barriers | Checkpoints | Median, ms | Slowest, ms |\n|---|---|---|---|");
    for (name, mode) in [
        ("aligned", Mode::Aligned),
        ("at least once", Mode::AtLeastOnce),
        ("unaligned after 50 ms", Mode::UnalignedAfter(Duration::from_millis(50))),
        ("unaligned", Mode::Unaligned),
    ] {
        print_row(name, gated(mode).await?);
    }
    print_row("timely's frontiers", tokio::task::block_in_place(timely)?);
    Ok(())
}

async fn gated(mode: Mode) -> Result<Vec<Duration>, Box<dyn Error>> {
    let mut gate = GateOptions::new(mode);
    gate.buffer = BUFFER;
    let coordinator = CoordinatorOptions::every(INTERVAL);
    let pipeline = Pipeline { numbers: u64::MAX, parallelism: 2, delay: DELAY, gate, coordinator };
    let (directory, mut latencies) = (tempfile::tempdir()?, Vec::new());
    let job = Job::builder(directory.path()).open().await?;
    let run = pipeline.run(&job, |latency| latencies.push(latency));
    // The sources never end, so only a failure comes before the timeout.
    tokio::time::timeout(RUN, run).await.unwrap_or(Ok(()))?;
    Ok(latencies)
}

/// Timely has no barrier that could overtake records. The adapter keeps the backlog short instead.
fn timely() -> Result<Vec<Duration>, Box<dyn Error>> {
    let (directory, mut latencies) = (tempfile::tempdir()?, Vec::new());
    let (stop, started) = (Arc::<AtomicBool>::default(), Instant::now());
    let runner = Runner::new(Job::builder(directory.path())).workers(2).interval(INTERVAL);
    let runner = runner.stop_on(stop.clone()).on_checkpoint(|checkpoint, _| {
        // The last checkpoint has no pressure behind it.
        if !stop.fetch_or(started.elapsed() >= RUN, Ordering::Relaxed) {
            latencies.push(checkpoint.latency);
        }
    });
    runner.run(|flow| {
        let keys = flow.source("keys", Sequence::new(u64::MAX, |n| n % 1000))?;
        let slow = keys.keyed_unary::<_, (), _>(
            flow,
            "slow",
            |key| key,
            |states| states.reducing("count", |a: u64, b| a + b),
            |count, mut keys, cx| {
                keys.try_for_each(|key| {
                    std::thread::sleep(THREAD_DELAY);
                    count.add(&mut cx.state.key(&key), 1).map(drop)
                })
            },
        );
        slow.map(drop)
    })?;
    Ok(latencies)
}

fn print_row(name: &str, mut latencies: Vec<Duration>) {
    latencies.sort();
    let [median, slowest] = [latencies.get(latencies.len() / 2), latencies.last()]
        .map(|latency| latency.map_or("none".into(), |l| format!("{:.1}", l.as_secs_f64() * 1e3)));
    println!("| {name} | {} | {median} | {slowest} |", latencies.len());
}
