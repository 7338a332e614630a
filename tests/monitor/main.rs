//! Stats, history, metrics and the server. `scripts/browser-test` tests the page itself.

mod facade;
mod figures;
mod server;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tidelog::object_store::memory::InMemory;
use tidelog::store::Memory;
use tidelog::{Backend, Job, JobBuilder, Location, Result};

fn in_memory(prefix: &str) -> Location {
    Location::from_store(Arc::new(InMemory::new()), prefix)
}

fn job(location: impl Into<Location>) -> JobBuilder {
    Job::builder(location).store(Memory)
}

/// Opens the job, and takes `count` checkpoints that each change a hundred keys.
async fn run(builder: JobBuilder, count: u64) -> Result<(Job, Backend<u64>)> {
    let job = builder.open().await?;
    let mut backend = job.backend::<u64>("totals").await?;
    let total = backend.value::<u64>("total")?;
    for id in (job.next_checkpoint_id()..).take(count as usize) {
        for key in 0..100 {
            total.update(&mut backend.key(&key), |sum| sum.unwrap_or(key) + id)?;
        }
        backend.checkpoint(id).await?;
    }
    Ok((job, backend))
}

/// The deadline only turns a hang into a failure.
#[track_caller]
fn until(condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(120), "it hangs");
        std::thread::sleep(Duration::from_millis(10));
    }
}
