//! `tidelog bench`: one scenario of `docs/benchmarks.md`.

pub mod driver;
pub mod report;
pub mod scenario;
pub mod storage;
pub mod workload;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tidelog::Options;

use crate::args;
use crate::signals::Stop;
use driver::Driver;
use report::{Reading, Report};
use scenario::Scenario;
use storage::Storage;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scenario: Scenario,
    /// Time between materializations
    #[arg(long, value_name = "D", default_value = "10s", value_parser = args::interval)]
    materialize_interval: Duration,
    /// In place of an interval, materialize as late as a restore within this time allows
    #[arg(long, value_name = "D", value_parser = args::interval, conflicts_with = "materialize_interval")]
    max_restore: Option<Duration>,
    /// How long the timed part is
    #[arg(long, value_name = "D", default_value = "30s", value_parser = args::interval)]
    duration: Duration,
    /// Go on feeding events for this long after the restore has begun
    #[arg(long, value_name = "D", value_parser = args::interval)]
    recovery_duration: Option<Duration>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> Result<()> {
    args.scenario.on_storage(|storage| measure(&args, storage)?.print(args.json))
}

fn measure(args: &Args, storage: &Arc<Storage>) -> Result<Report> {
    let (scenario, mut options) = (&args.scenario, Options::default());
    match args.max_restore {
        Some(target) => options.max_restore = target,
        None => options.materialize_interval = Some(args.materialize_interval),
    }
    let stop = Stop::on_signal()?;
    let (job, workload) = scenario.open(storage, options)?;
    let mut driver = Driver::new(workload, scenario.interval, scenario.rate, stop.clone());
    driver.load()?;
    driver.run("warming up", scenario.warmup)?;
    let start = Reading::take(&job, storage)?;
    let timed = driver.run("measuring", args.duration)?;
    let mut report = Report::new(&start, &Reading::take(&job, storage)?, timed)?;
    let fed = driver.checkpoint()?;
    report.add_retained(&job.stats());
    drop(driver);

    let (job, mut restored, restore) = scenario.restart(storage, job)?;
    (restored.events, restored.digest) = (fed.events, fed.digest);
    if let Some(duration) = args.recovery_duration {
        let mut driver = Driver::new(restored, scenario.interval, scenario.rate, stop).after(&job);
        report.add_recovery(&driver.recover(Instant::now() - restore, duration)?);
        restored = driver.into_workload();
    }
    let is_exact = restored.digest_of_state()? == restored.digest;
    ensure!(is_exact, "the restored state is not what the events made");
    report.add_restore(restore, &Reading::take(&job, storage)?);
    Ok(report)
}
