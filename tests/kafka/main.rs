//! The Kafka connectors, on librdkafka's mock cluster behind a model of transactions. Under
//! `scripts/kafka`, input comes from a real broker where the test allows.

mod cluster;
mod coordinator;
#[allow(dead_code)]
#[path = "../../examples/kafka_counts.rs"]
mod example;
mod kills;
mod sink;
mod source;

use std::time::{Duration, Instant};

use tidelog::store::Memory;
use tidelog::{Job, Result, block_on};

/// Only a test that hangs gets this far.
const DEADLINE: Duration = Duration::from_secs(120);

/// Repeats `step` until it says that it is done.
#[track_caller]
fn until(mut step: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !step()? {
        assert!(start.elapsed() < DEADLINE, "it did not happen");
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

fn open(directory: &tempfile::TempDir) -> Result<Job> {
    block_on(Job::builder(directory.path()).store(Memory).open())
}

fn create_directory() -> tempfile::TempDir {
    tempfile::tempdir().unwrap()
}
