//! Helpers that several groups of tests share.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tidelog::codec::Key;
use tidelog::object_store::memory::InMemory;
use tidelog::store::Memory;
use tidelog::timely::Cluster;
use tidelog::{Backend, ErrorKind, Job, JobBuilder, Location, Result, block_on};

use crate::dataflow::hosts;

pub const HOUR: Duration = Duration::from_secs(3600);

pub fn create_memory_location() -> Location {
    Location::from_store(Arc::new(InMemory::new()), "job")
}

pub fn build_job(location: &Location) -> JobBuilder {
    Job::builder(location).store(Memory)
}

/// Opens a job with the one operator `"operator"`, calls `work`, and takes a checkpoint.
pub fn run_once<K: Key + ?Sized, T>(
    builder: JobBuilder,
    work: impl FnOnce(&mut Backend<K>) -> Result<T>,
) -> Result<T> {
    let job = block_on(builder.open())?;
    let mut backend = block_on(job.backend("operator"))?;
    let result = work(&mut backend)?;
    backend.checkpoint(job.next_checkpoint_id()).wait()?;
    block_on(job.close()).map(|()| result)
}

/// Runs `process` for both members of a cluster, on threads.
pub fn run_cluster<T: Send>(process: impl Fn(usize, Cluster) -> T + Sync) -> [T; 2] {
    let (hosts, process) = (&hosts(2), &process);
    std::thread::scope(|scope| {
        let threads =
            [0, 1].map(|index| scope.spawn(move || process(index, Cluster::new(hosts, index))));
        threads.map(|thread| thread.join().unwrap())
    })
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, expected_kind: ErrorKind, expected_texts: &[&str]) {
    let Err(error) = result else { panic!("expected an error that says {expected_texts:?}") };
    let has_texts = expected_texts.iter().all(|text| error.to_string().contains(text));
    assert!(error.kind() == expected_kind && has_texts, "{error:?}");
}

/// Returns how many runs have been started at a location, each of which fenced the one before.
pub fn count_generations(location: &Path) -> usize {
    fs::read_dir(location.join("generations")).into_iter().flatten().count()
}

/// Moves all committed files away, as a consumer does.
pub fn take_parts(output: &Path, destination: &Path) {
    fs::create_dir_all(destination).unwrap();
    for entry in fs::read_dir(output).into_iter().flatten().map(Result::unwrap) {
        if entry.file_name().to_string_lossy().starts_with("part-") {
            let target = destination.join(entry.file_name());
            assert!(!target.exists(), "{} was committed twice", target.display());
            fs::rename(entry.path(), target).unwrap();
        }
    }
}

pub fn copy_directory(from: &Path, to: &Path) {
    let status = std::process::Command::new("cp").arg("-R").args([from, to]).status();
    assert!(status.unwrap().success());
}
