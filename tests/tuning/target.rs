//! Jobs on a paused clock, where the estimate is the same on every machine.

use std::sync::Arc;
use std::time::Duration;

use tidelog::object_store::memory::InMemory;
use tidelog::object_store::throttle::{ThrottleConfig, ThrottledStore};
use tidelog::state::ValueState;
use tidelog::store::Memory;
use tidelog::{Backend, Deterministic, Job, JobBuilder, Location, deterministic};
use tokio::time::sleep;

struct Worker {
    job: Job,
    backend: Backend<u32>,
    value: ValueState<String>,
    next_id: u64,
    _clock: Deterministic,
}

impl Worker {
    async fn start(builder: JobBuilder) -> Self {
        let _clock = deterministic(1);
        let job = builder.open().await.unwrap();
        let mut backend = job.backend("values").await.unwrap();
        let value = backend.value("value").unwrap();
        Self { next_id: job.next_checkpoint_id(), job, backend, value, _clock }
    }

    /// Logs 100 kB and takes a checkpoint each second. Returns the highest estimate.
    async fn work(&mut self, seconds: u32) -> Duration {
        let (text, mut highest) = ("x".repeat(1000), Duration::ZERO);
        for _ in 0..seconds {
            sleep(Duration::from_secs(1)).await;
            for key in 0..100 {
                self.value.set(&mut self.backend.key(&key), &text).unwrap();
            }
            self.backend.checkpoint(self.next_id).await.unwrap();
            self.next_id += 1;
            highest = highest.max(self.job.stats().estimated_restore);
        }
        highest
    }

    fn materializations(&self) -> u64 {
        self.job.stats().materializations
    }
}

fn job() -> JobBuilder {
    Job::builder(Location::from_store(Arc::new(InMemory::new()), "job")).store(Memory)
}

#[tokio::test(start_paused = true)]
async fn a_job_materializes_as_late_as_its_target_allows() {
    for target in [10, 30].map(Duration::from_millis) {
        let mut worker = Worker::start(job().max_restore(target)).await;
        worker.work(60).await;
        let highest = worker.work(60).await;
        assert!(target / 2 < highest && highest < target, "{highest:?} for {target:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_job_materializes_after_ten_minutes() {
    let mut worker = Worker::start(job()).await;
    worker.work(1).await;
    sleep(Duration::from_secs(590)).await;
    assert_eq!(worker.materializations(), 0);
    sleep(Duration::from_secs(20)).await;
    assert_eq!((worker.materializations(), worker.job.stats().folds), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn an_interval_replaces_the_target() {
    let mut worker = Worker::start(job().max_restore(Duration::from_millis(5))).await;
    worker.job.set_materialize_interval(Duration::from_secs(25)).unwrap();
    worker.work(60).await;
    assert_eq!(worker.materializations(), 2);
}

#[tokio::test(start_paused = true)]
async fn the_estimate_for_a_span_is_what_that_span_then_shows() {
    let mut worker = Worker::start(job()).await;
    worker.work(10).await;
    let foreseen = worker.job.estimate_restore(Duration::from_secs(50));
    let reached = worker.work(40).await;
    assert!((foreseen.div_duration_f64(reached) - 1.0).abs() < 0.02, "{foreseen:?}, {reached:?}");
}

#[tokio::test(start_paused = true)]
async fn a_target_out_of_reach_is_reported_once_and_not_chased() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
    let _logging = tracing::subscriber::set_default(subscriber);
    // Starting alone takes three writes.
    let slow = ThrottleConfig { wait_put_per_call: Duration::from_millis(1), ..Default::default() };
    let far = Location::from_store(Arc::new(ThrottledStore::new(InMemory::new(), slow)), "job");
    let builder = Job::builder(far).store(Memory).max_restore(Duration::from_millis(1));
    let mut worker = Worker::start(builder).await;
    worker.work(65).await;
    let log = std::fs::read_to_string(log.path()).unwrap();
    assert_eq!(log.matches("max_restore cannot be met").count(), 1, "{log}");
    assert!(log.contains("3.0ms to start"), "{log}");
    assert!((5..=7).contains(&worker.materializations()), "{}", worker.materializations());
}
