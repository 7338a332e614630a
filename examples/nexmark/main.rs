//! Nexmark queries over the events of an auction site, exactly once. Kill it and run it again,
//! with any number of workers, and it goes on from its last checkpoint.
//!
//!     cargo run --release --example nexmark -- q5 --folder /tmp/q5 --workers 2

mod queries;

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use tidelog::Job;
use tidelog::connect::FileSink;
use tidelog::timely::{Runner, ToSink};

/// Runs a Nexmark query, or resumes it.
#[derive(Parser)]
struct Args {
    /// q3 (a join), q5 (sliding windows) or q11 (sessions)
    #[arg(value_parser = queries::by_name)]
    query: queries::Query,
    /// Where to keep checkpoints/ and output/
    #[arg(long)]
    folder: PathBuf,
    /// How many events to generate; 10,000 are one second of event time
    #[arg(long, default_value_t = 2_000_000)]
    events: u64,
    /// Worker threads
    #[arg(long, default_value_t = 1)]
    workers: u32,
    /// The time between checkpoints
    #[arg(long, default_value = "200ms", value_parser = humantime::parse_duration)]
    interval: Duration,
}

fn main() -> anyhow::Result<()> {
    let Args { query, folder, events, workers, interval } = Args::parse();
    let output = folder.join("output");
    Runner::new(Job::builder(folder.join("checkpoints")))
        .workers(workers)
        .interval(interval)
        .on_checkpoint(|done, _| eprintln!("checkpoint {} took {:.1?}", done.id, done.latency))
        .run(|flow| {
            let events = flow.source("events", queries::events(events, 10_000))?;
            query(flow, events)?.to_sink(flow, "results", FileSink::lines(&output))
        })?;
    println!("The results are in {}", output.join("part-*").display());
    Ok(())
}
