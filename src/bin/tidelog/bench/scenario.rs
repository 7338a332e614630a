//! A workload on some storage, as `bench` and `tune` both set it up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use tidelog::object_store::ObjectStore;
use tidelog::{Access, Job, Location, Options, block_on};

use super::storage::{Profile, Storage};
use super::workload::{Kind, Workload};
use crate::args::{self, LocationParser, StoreArgs};

#[derive(clap::Args)]
pub struct Scenario {
    /// What each event does
    #[arg(long, value_enum, default_value_t = Kind::Value)]
    pub workload: Kind,
    /// How many keys there are; each is written once first
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = clap::value_parser!(u64).range(1..=1 << 40))]
    pub keys: u64,
    /// Events a second; 0 is flat out
    #[arg(long, value_name = "N", default_value_t = 50_000)]
    pub rate: u64,
    /// A synced local directory, or a model of S3 or S3 Express over one
    #[arg(long, value_enum, default_value_t = Profile::S3)]
    pub storage: Profile,
    /// Measure a real store, under a new prefix that is removed afterwards
    #[arg(long, value_name = "LOCATION", conflicts_with = "storage", value_parser = LocationParser)]
    pub checkpoints: Option<Location>,
    /// Time between checkpoints
    #[arg(long, value_name = "D", default_value = "200ms", value_parser = args::interval)]
    pub interval: Duration,
    /// How long to run before the timed part
    #[arg(long, value_name = "D", default_value = "5s", value_parser = args::duration)]
    pub warmup: Duration,
    /// Requests that the log may make for each MiB, to upload ahead of a barrier
    #[arg(long, value_name = "N", default_value_t = Options::default().log_requests_per_mib)]
    log_requests_per_mib: u32,
    #[command(flatten)]
    pub store: StoreArgs,
    /// Access keys one by one, without prefetching each batch
    #[arg(long)]
    no_prefetch: bool,
}

impl Scenario {
    /// Runs `work` on empty storage, which is removed afterwards.
    pub fn on_storage(&self, work: impl FnOnce(&Arc<Storage>) -> Result<()>) -> Result<()> {
        let directory = crate::args::create_temporary_directory("tidelog-bench-")?;
        let prefix = directory.path().file_name().unwrap_or_default().to_string_lossy();
        let real = self.checkpoints.as_ref().map(|location| location.join(&prefix));
        let outcome = work(&Arc::new(match &real {
            Some(location) => Storage::real(location.connect(Access::Write)?),
            None => Storage::modelled(self.storage, directory.path())?,
        }));
        outcome.and(real.map_or(Ok(()), |location| remove(&location)))
    }

    /// Opens the job and its state, with no local files.
    pub fn open(&self, storage: &Arc<Storage>, mut options: Options) -> Result<(Job, Workload)> {
        // The meter hides from the library that this is a directory, where it would not hedge.
        options.hedging = match &self.checkpoints {
            Some(location) => location.folder().is_none(),
            None => !matches!(self.storage, Profile::Disk),
        };
        options.log_requests_per_mib = self.log_requests_per_mib;
        let builder = Job::builder(Location::from_store(storage.clone(), "")).options(options);
        let job = block_on(self.store.apply(builder).open())?;
        let workload = Workload::open(&job, self.workload, self.keys, !self.no_prefetch)?;
        Ok((job, workload))
    }

    /// Stops a job as a crash would, and times its restore.
    pub fn restart(&self, storage: &Arc<Storage>, job: Job) -> Result<(Job, Workload, Duration)> {
        let options = job.options().clone();
        drop(job);
        tracing::debug!("the job is stopped for its restore");
        // A restarted process would not share the machine with the last one's dying threads.
        std::thread::sleep(Duration::from_millis(500));
        let started = Instant::now();
        let (job, workload) = self.open(storage, options)?;
        Ok((job, workload, started.elapsed()))
    }
}

fn remove(location: &Location) -> Result<()> {
    let failed = || format!("cannot remove {location}");
    if let Some(directory) = location.folder() {
        return std::fs::remove_dir_all(directory).with_context(failed);
    }
    let store = location.connect(Access::Write)?;
    let deletes = store.delete_stream(store.list(None).map_ok(|found| found.location).boxed());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(deletes.try_for_each(async |_| Ok(()))).with_context(failed)
}
