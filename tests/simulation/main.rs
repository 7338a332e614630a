//! The real code, on one thread and in simulated time, over an object store that misbehaves.
//!
//! `world` makes up a job's life from a seed and judges it; `mistakes` does the same for a job with
//! a sink, whose operator makes mistakes. `seeds` runs many of both.
//! `scripts/simulate` runs more, or replays one. `reported` and `promises` stage single scenarios.

mod dfs;
mod mistakes;
mod promises;
mod reported;
mod scene;
mod seeds;
mod world;

/// Runs `test` so that all that it does follows from `seed`.
fn simulate<T>(seed: u64, test: impl Future<Output = T>) -> T {
    let _replayable = tidelog::deterministic(seed);
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().unwrap();
    let a_day = std::time::Duration::from_secs(86_400);
    tokio::task::LocalSet::new()
        .block_on(&runtime, async { tokio::time::timeout(a_day, test).await.expect("it hangs") })
}

/// A directory that is in memory, where the system has such a place.
fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

fn ms(millis: u64) -> std::time::Duration {
    std::time::Duration::from_millis(millis)
}
