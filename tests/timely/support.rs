//! Jobs in temporary directories, and sources that tests control.

use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use tidelog::connect::{FileSink, Polled, Sequence, Source, Start};
use tidelog::timely::{Flow, Runner, Stateful, Stream, ToSink};
use tidelog::{Job, JobBuilder, Result};

pub const INTERVAL: Duration = Duration::from_millis(20);
const KEYS: u64 = 37;

/// A directory with a job's checkpoints and output.
pub struct Site(TempDir);

impl Site {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn checkpoints(&self) -> PathBuf {
        self.0.path().join("checkpoints")
    }

    pub fn job(&self) -> JobBuilder {
        Job::builder(self.checkpoints())
    }

    pub fn runner<'a>(&self, workers: u32) -> Runner<'a> {
        Runner::new(self.job()).workers(workers).interval(INTERVAL)
    }

    pub fn output(&self) -> PathBuf {
        self.0.path().join("output")
    }

    pub fn write<'s>(&self, flow: &Flow<'s>, lines: Stream<'s, String>) -> Result<()> {
        lines.to_sink(flow, "output", FileSink::lines(self.output()))
    }

    /// The committed lines, sorted.
    pub fn lines(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.output()).into_iter().flatten().map(Result::unwrap);
        let parts =
            entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("part-"));
        let texts: Vec<_> =
            parts.map(|part| std::fs::read_to_string(part.path()).unwrap()).collect();
        sorted(texts.iter().flat_map(|text| text.lines()).map(str::to_owned))
    }

    /// Writes each key with its count so far.
    pub fn count<S>(&self, flow: &Flow, keys: S) -> Result<()>
    where
        S: Source<Record = u64> + 'static,
    {
        let keys = flow.source("keys", keys)?;
        let counts = keys.keyed_unary(
            flow,
            "count",
            |key| key,
            |states| states.value::<u64>("count"),
            |count, keys, cx| {
                for key in keys {
                    let n = count.update(&mut cx.state.key(&key), |n| n.unwrap_or(0) + 1)?;
                    cx.output.push(format!("{key} {n}"));
                }
                Ok(())
            },
        )?;
        self.write(flow, counts)
    }
}

pub fn keys(count: u64) -> impl Source<Record = u64> {
    Sequence::new(count, |n| n % KEYS)
}

/// What [`Site::count`] makes of [`keys`].
pub fn counts(count: u64) -> Vec<String> {
    sorted((0..count).map(|n| format!("{} {}", n % KEYS, n / KEYS + 1)))
}

pub fn sorted(lines: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut lines: Vec<_> = lines.into_iter().collect();
    lines.sort();
    lines
}

/// A source that has nothing more for now, where the inner one has finished.
pub struct Endless<S>(pub S);

impl<S: Source> Source for Endless<S> {
    type Record = S::Record;
    type Position = S::Position;

    fn open(&mut self, start: &Start, positions: Vec<S::Position>) -> Result<()> {
        self.0.open(start, positions)
    }

    fn poll(&mut self, batch: &mut Vec<S::Record>) -> Result<Polled> {
        let polled = self.0.poll(batch)?;
        Ok(if polled == Polled::Finished { Polled::Idle } else { polled })
    }

    fn watermark(&self) -> Option<u64> {
        self.0.watermark()
    }

    fn is_caught_up(&self) -> bool {
        true
    }

    fn positions(&mut self, id: u64) -> Result<Vec<S::Position>> {
        self.0.positions(id)
    }
}

/// A number that threads share.
#[derive(Clone, Default)]
pub struct Counter(Arc<AtomicU64>);

impl Counter {
    /// Gives the new value.
    pub fn add(&self, count: u64) -> u64 {
        self.0.fetch_add(count, Ordering::SeqCst) + count
    }

    pub fn raise_to(&self, value: u64) {
        self.0.fetch_max(value, Ordering::SeqCst);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::SeqCst)
    }
}

/// Runs `job` until `script` is over, and then asks it to stop.
pub fn stop_after<T>(script: impl FnOnce() + Send, job: impl FnOnce(Arc<AtomicBool>) -> T) -> T {
    struct SetOnDrop(Arc<AtomicBool>);

    impl Drop for SetOnDrop {
        fn drop(&mut self) {
            self.0.store(true, Ordering::SeqCst);
        }
    }

    let stop = Arc::<AtomicBool>::default();
    let guard = SetOnDrop(stop.clone());
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let _guard = guard;
            script();
        });
        job(stop)
    })
}

/// The limit is only there so that a fault fails the test and does not hang it.
#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never came true");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Loopback addresses that were free a moment ago.
pub fn hosts(count: usize) -> Vec<String> {
    let listeners: Vec<_> = (0..count).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
    listeners.iter().map(|listener| listener.local_addr().unwrap().to_string()).collect()
}
