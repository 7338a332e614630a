//! Checkpoints and output on S3. `scripts/minio cargo test` runs these.

use std::env;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::{Mutex, MutexGuard};

use crate::crashes::kill_at_random;
use crate::site::{Run, Site, run};

/// The test bucket, for one test at a time, since some stop its server.
pub fn bucket() -> Option<(String, MutexGuard<'static, ()>)> {
    static TURN: Mutex<()> = Mutex::new(());
    let bucket = env::var("TIDELOG_TEST_S3").ok();
    if bucket.is_none() {
        eprintln!("skipped on S3: TIDELOG_TEST_S3 is not set");
    }
    bucket.map(|bucket| (bucket, TURN.lock()))
}

/// Stops the server until it is dropped.
struct Outage(Pid);

impl Outage {
    fn begin() -> Self {
        let server = Pid::from_raw(env::var("TIDELOG_TEST_MINIO_PID").unwrap().parse().unwrap());
        kill(server, Signal::SIGSTOP).unwrap();
        Self(server)
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        kill(self.0, Signal::SIGCONT).unwrap();
    }
}

#[test]
fn output_is_exact_after_kills() {
    let Some((bucket, _turn)) = bucket() else { return };
    kill_at_random(&Site::new(80_000).in_bucket(&bucket), 15);
}

#[test]
fn the_job_continues_after_an_outage() {
    let Some((bucket, _turn)) = bucket() else { return };
    let site = Site::new(100_000).in_bucket(&bucket);
    // Requests time out within the outage, so they are repeated and not only slow.
    let mut job = site.job("input.txt --rate 20000 --interval 20ms --memory 1MiB");
    let mut job = Run::start(job.env("AWS_TIMEOUT", "2s"));
    site.await_output(&mut job);
    let outage = Outage::begin();
    std::thread::sleep(Duration::from_secs(7));
    assert!(!job.has_ended());
    drop(outage);
    job.wait().succeeded();
    site.assert_exact();
}

#[test]
fn a_signal_ends_the_job_in_an_outage_too() {
    let Some((bucket, _turn)) = bucket() else { return };
    let site = Site::new(100_000).in_bucket(&bucket);
    let mut job = site.start("--rate 500");
    site.await_output(&mut job);
    let outage = Outage::begin();
    job.signal(Signal::SIGTERM);
    job.wait().failed(1, &["no last checkpoint"]);
    drop(outage);
    site.finish("");
}

#[test]
fn wrong_credentials_and_a_missing_bucket_are_named() {
    let Some((bucket, _turn)) = bucket() else { return };
    let site = Site::new(10);
    for (flag, other) in [("--checkpoints", "--output"), ("--output", "--checkpoints")] {
        let mut wrong = site.tidelog(&format!("run input.txt {flag} {bucket}/wrong {other} here"));
        wrong.env("AWS_SECRET_ACCESS_KEY", "not-the-secret");
        run(wrong).failed(1, &[&bucket, "SignatureDoesNotMatch"]);
        let missing = format!("run input.txt {flag} s3://no-such-bucket/job {other} here");
        run(site.tidelog(&missing)).failed(1, &["s3://no-such-bucket/job", "NoSuchBucket"]);
    }
}
