//! Which storage errors stop a job, and which it waits out.

use std::sync::Arc;
use std::time::Duration;

use tidelog::{ErrorKind, Result};
use tokio::time::Instant;

use crate::cli::{self, Run, assert_same_lines, running_count, until};
use crate::faulty_store::FaultyStore;
use crate::mock_s3::MockS3;
use crate::support::{assert_fails, build_job};

fn build_command(site: &cli::Site, mock: &MockS3, flags: &str) -> std::process::Command {
    let locations = "--checkpoints s3://bucket/job --output s3://bucket/output";
    let mut command = site.tidelog(&format!("run input.txt {locations} {flags}"));
    mock.configure(&mut command);
    command
}

#[test]
fn a_running_job_retries_throttling_expired_credentials_and_clock_skew() {
    let (site, mock) = (cli::Site::new(30_000), MockS3::start());
    let mut run = Run::start(&mut build_command(&site, &mock, "--interval 20ms --rate 5000"));
    until(|| run.has_ended() || !mock.read_text("output/part-").is_empty());
    for request in ["PUT job/log", "PUT output/_staged", "PUT output/part-"] {
        let errors =
            [(400, "ThrottlingException"), (400, "ExpiredToken"), (403, "RequestTimeTooSkewed")];
        mock.errors.lock().extend(errors.map(|(status, code)| (request, status, code)));
    }
    run.wait().succeeded();
    assert!(mock.errors.lock().is_empty());
    assert_same_lines(&mock.read_text("output/part-"), &running_count(&site.text));
}

#[test]
fn wrong_credentials_fail_a_start_without_retries() {
    for (status, code) in [(400, "ExpiredToken"), (403, "InvalidAccessKeyId")] {
        let (site, mock) = (cli::Site::new(10), MockS3::start());
        mock.errors.lock().extend([("", status, code); 100]);
        let ended = cli::run(build_command(&site, &mock, ""));
        assert!(!ended.stderr.contains("gave up"), "{ended:?}");
        ended.failed(1, &[code]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_fails_a_start_before_the_fence_and_is_waited_out_after_it() -> Result<()> {
    let (_seeded, store) = (tidelog::deterministic(1), Arc::<FaultyStore>::default());
    let builder = || build_job(&store.location("job"));
    let job = builder().open().await?;
    let mut backend = job.backend::<u8>("operator").await?;
    backend.value("state")?.set(&mut backend.key(&1), &7u8)?;
    backend.checkpoint(1).await?;

    store.inject_fault(|_| Some("503 Slow Down"));
    assert_fails(builder().open().await, ErrorKind::Unavailable, &["503"]);
    let mut claimed_at = None;
    store.inject_fault(move |path| {
        let is_down = claimed_at.is_some_and(|at: Instant| at.elapsed() < Duration::from_secs(10));
        if path.ends_with("generations/00000002") {
            claimed_at.get_or_insert_with(Instant::now);
        }
        is_down.then_some("503 Slow Down")
    });
    let mut backend = builder().open().await?.backend::<u8>("operator").await?;
    assert_eq!(backend.value::<u8>("state")?.get(&mut backend.key(&1))?, Some(7));
    Ok(())
}

#[test]
fn an_upload_that_takes_longer_than_the_timeout_finishes() {
    // One file of 3 MB, on a link of 1 MB/s.
    let text = format!("{} ", "x".repeat(60_000)).repeat(50);
    let (site, mock) = (cli::Site::with_text(text), MockS3::start());
    *mock.upload_rate.lock() = Some(1_000_000);
    let mut command = build_command(&site, &mock, "--interval 1h");
    Run::start(command.env("AWS_TIMEOUT", "1s")).wait().succeeded();
    assert_same_lines(&mock.read_text("output/part-"), &running_count(&site.text));
}

#[tokio::test(start_paused = true)]
async fn permission_and_quota_errors_that_arrive_as_text_are_refusals() {
    let _seeded = tidelog::deterministic(1);
    for (text, expected_kind) in [
        (
            "RPC error: org.apache.hadoop.security.AccessControlException: Permission denied",
            ErrorKind::Refused,
        ),
        ("RPC error: org.apache.hadoop.hdfs.protocol.DSQuotaExceededException", ErrorKind::Refused),
        ("RPC error: org.apache.hadoop.hdfs.protocol.NSQuotaExceededException", ErrorKind::Refused),
        (
            "RPC error: org.apache.hadoop.hdfs.server.namenode.SafeModeException",
            ErrorKind::Unavailable,
        ),
        ("Bulk delete request failed for key a: Forbidden (code: 403)", ErrorKind::Refused),
        ("Bulk delete request failed for key a: Server busy (code: 503)", ErrorKind::Unavailable),
        (
            "DeleteObjects request failed for key a: Access Denied (code: AccessDenied)",
            ErrorKind::Refused,
        ),
        (
            "DeleteObjects request failed for key a: Try again (code: InternalError)",
            ErrorKind::Unavailable,
        ),
    ] {
        let store = Arc::<FaultyStore>::default();
        store.inject_fault(move |_| Some(text));
        assert_fails(build_job(&store.location("job")).open().await, expected_kind, &[text]);
    }
}
