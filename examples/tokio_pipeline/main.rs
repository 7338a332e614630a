//! A small runtime of tokio tasks and channels, with unaligned checkpoints behind a slow operator.
//!
//!     cargo run --example tokio_pipeline -- DIRECTORY [PARALLELISM]
//!
//! Kill it and start it again, with any parallelism: it ends with each number counted once.

mod pipeline;

use std::error::Error;
use std::time::Duration;

use pipeline::{KEYS, Pipeline, Tally};
use tidelog::Job;
use tidelog::runtime::{CoordinatorOptions, GateOptions, Mode};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1);
    let directory = args.next().ok_or("usage: tokio_pipeline DIRECTORY [PARALLELISM]")?;
    let pipeline = Pipeline {
        numbers: 10_000,
        parallelism: args.next().map_or(Ok(2), |count| count.parse())?,
        delay: Duration::from_millis(1),
        gate: GateOptions::new(Mode::Unaligned),
        coordinator: CoordinatorOptions::every(Duration::from_millis(500)),
    };
    let job = Job::builder(directory.as_str()).open().await?;
    pipeline.run(&job, |latency| println!("a checkpoint took {latency:.1?}")).await?;
    job.close().await?;

    let job = Job::builder(directory.as_str()).open().await?;
    let mut backend = job.backend::<u64>("slow").await?;
    let (tally, mut counted) = (backend.value::<Tally>("tally")?, 0);
    for key in 0..KEYS {
        counted += tally.get(&mut backend.key(&key))?.unwrap_or_default().0;
    }
    println!("counted {counted} of {} numbers", pipeline.numbers);
    Ok(job.close().await?)
}
