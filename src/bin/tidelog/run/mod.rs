//! `tidelog run`: a running count of words, exactly once from input to output.

mod blocks;
mod count;
mod files;
mod input;
mod locations;
mod progress;
mod throttle;
mod words;
mod workers;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::ArgGroup;
use tidelog::monitor::{Address, Monitor};
use tidelog::timely::Runner;
use tidelog::{Job, JobBuilder, Location};

use crate::args::{self, LocationParser, StoreArgs};
use crate::signals::Stop;
use input::{Input, StoredInput};
use locations::Locations;
use progress::Progress;
use throttle::Throttle;
use words::Reading;
use workers::WorkerArgs;

/// How long the last checkpoint may take after Ctrl-C or SIGTERM.
const STOP_DEADLINE: Duration = Duration::from_secs(10);
const GENERATED_WORDS_A_SECOND: u64 = 200_000;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("location").args(["checkpoints", "output"]).multiple(true)))]
pub struct Args {
    /// UTF-8 text files [default: five seconds of generated words]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Where the job keeps its state; a job found there is resumed [default: OUTPUT/_checkpoints]
    #[arg(long, value_name = "LOCATION", value_parser = LocationParser)]
    checkpoints: Option<Location>,
    /// Where the files part-* go [default: CHECKPOINTS/output, or a new temporary directory]
    #[arg(long, value_name = "LOCATION", value_parser = LocationParser)]
    output: Option<Location>,
    /// The directory for the store, which may be lost at any time [default: a temporary one]
    #[arg(long, value_name = "DIR")]
    local: Option<PathBuf>,
    /// Time between checkpoints
    #[arg(long, value_name = "D", default_value = "200ms", value_parser = args::interval)]
    interval: Duration,
    /// Time between materializations [default: 10s, or 1s for generated words]
    #[arg(long, value_name = "D", value_parser = args::interval)]
    materialize_interval: Option<Duration>,
    /// In place of an interval, materialize as late as a restore within this time allows
    #[arg(long, value_name = "D", value_parser = args::interval, conflicts_with = "materialize_interval")]
    max_restore: Option<Duration>,
    /// At most this many words a second in this process; 0 is flat out [default: 0, or 200000 for generated words]
    #[arg(long, value_name = "N")]
    rate: Option<u64>,
    #[command(flatten)]
    workers: WorkerArgs,
    #[command(flatten)]
    store: StoreArgs,
    /// Start from a savepoint or another job's checkpoint, unless this job has one of its own
    #[arg(long, value_name = "LOCATION", value_parser = LocationParser)]
    from: Option<Location>,
    /// Take that source over: stop its job for good, and delete its state once it is copied
    #[arg(long, requires = "from")]
    claim: bool,
    /// Serve the monitoring page and /metrics; a bare port is on loopback
    #[arg(long, value_name = "ADDR")]
    ui: Option<Address>,
}

pub fn main(args: Args) -> Result<()> {
    args.workers.check().unwrap_or_else(|usage| usage.exit());
    // Opening the job fences one that is running, so all that a typo can break comes first.
    let given = Locations::from_args(args.checkpoints.clone(), args.output.clone());
    let started = Instant::now();
    let stored = StoredInput::read(given.iter().map(|it| &it.checkpoints).chain(&args.from))?;
    let (read_time, input) = (started.elapsed(), Input::check(&args.files, &stored)?);
    let monitor = args.ui.map(Monitor::bind).transpose().context("--ui")?;
    monitor.iter().for_each(|page| tracing::info!("monitoring at http://{}", page.address()));
    let stop = Stop::on_signal()?;
    stop.exit_after(STOP_DEADLINE);
    let Locations { checkpoints, output, mut temporary } =
        given.map_or_else(Locations::create_temporary, Ok)?;

    let keeps_output = temporary.is_none() || !args.files.is_empty();
    let rate = args.rate.or(args.files.is_empty().then_some(GENERATED_WORDS_A_SECOND));
    let reading = Arc::new(Reading {
        progress: Progress::new(input.blocks().is_some())?,
        throttle: rate.filter(|&rate| rate > 0).map(Throttle::new),
        input,
    });
    let runner = Runner::new(input::declare(args.job(checkpoints, read_time)))
        .interval(args.interval)
        .stop_on(stop.flag())
        .on_start(|job| monitor.iter().for_each(|page| page.show(job)))
        .on_checkpoint(|checkpoint, _| {
            reading.progress.add_checkpoint(checkpoint.id, checkpoint.latency);
            temporary.iter_mut().for_each(|directory| directory.disable_cleanup(keeps_output));
        });
    let outcome = args.workers.apply(runner, reading.input.signature()).run(|flow| {
        if args.workers.is_first_of_process(flow.subtask().index) {
            let reading = reading.clone();
            flow.on_open(move |job| reading.input.pin(job))?;
        }
        count::build(flow, &reading, count::sink(&output).memory(args.output_memory()))
    })?;

    let output = match (keeps_output, outcome.stopped) {
        (false, _) => "not kept: give --output".to_owned(),
        (true, false) => format!("{output}, complete"),
        (true, true) => format!("{output}, stopped: run again on it to go on"),
    };
    reading.progress.summarize(&outcome.stats, &output)
}

impl Args {
    /// For each worker's output that waits for its upload: together, an eighth of the budget.
    fn output_memory(&self) -> usize {
        let share = self.store.memory.0 / 8 / u64::from(self.workers.workers);
        share.clamp(256 << 10, 32 << 20) as usize
    }

    /// Each start takes `read_time` for its stored input, which counts against the restore target.
    fn job(&self, checkpoints: Location, read_time: Duration) -> JobBuilder {
        let default = Duration::from_secs(if self.files.is_empty() { 1 } else { 10 });
        let job = self.store.apply(Job::builder(checkpoints));
        let mut job = match self.max_restore {
            Some(target) => job.max_restore(target - read_time.min(target / 2)),
            None => job.materialize_interval(self.materialize_interval.unwrap_or(default)),
        };
        if let Some(local) = &self.local {
            job = job.local_folder(local);
        }
        match &self.from {
            Some(source) if self.claim => job.claim(source),
            Some(source) => job.start_from(source),
            None => job,
        }
    }
}
