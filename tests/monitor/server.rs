//! The server, over loopback.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::Value;
use tidelog::monitor::{Address, Monitor};
use tidelog::{Result, block_on};

use crate::{in_memory, job, run, until};

/// The status and the body.
fn request(monitor: &Monitor, line: &str, host: &str) -> (u16, String) {
    let (mut stream, mut answer) = (TcpStream::connect(monitor.address()).unwrap(), String::new());
    stream.write_all(format!("{line} HTTP/1.1\r\nHost: {host}\r\n\r\n").as_bytes()).unwrap();
    stream.read_to_string(&mut answer).unwrap();
    (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.to_owned())
}

fn status(monitor: &Monitor) -> Value {
    serde_json::from_str(&request(monitor, "GET /status.json", "localhost").1).unwrap()
}

#[test]
#[cfg(unix)]
fn prometheus_text_has_the_jobs_figures_and_its_name_stays_a_label() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let (job, _backend) = block_on(run(job(directory.path().join("a\"} 1\nb\\")), 5))?;
    let (code, text) = request(&job.monitor(0)?, "GET /metrics", "localhost");
    assert_eq!(code, 200);
    let labels = format!(r#"location="{}/a\"}} 1\nb\\",writer="0""#, directory.path().display());
    let slowest = job.history().iter().map(|record| record.duration).max().unwrap().as_secs_f64();
    let uploaded: u64 = job.history().iter().map(|record| record.incremental_bytes).sum();
    for line in [
        "# TYPE tidelog_checkpoints_completed_total counter".to_owned(),
        format!("tidelog_checkpoints_completed_total{{{labels}}} 5"),
        format!("tidelog_checkpoint_duration_seconds{{{labels},quantile=\"1\"}} {slowest}"),
        format!("tidelog_checkpoint_incremental_bytes_sum{{{labels}}} {uploaded}"),
        format!("tidelog_checkpoint_incremental_bytes_count{{{labels}}} 5"),
    ] {
        assert!(text.lines().any(|found| found == line), "{line} in {text}");
    }
    assert!(text.lines().all(|line| line.starts_with("# ") || line.starts_with("tidelog_")));
    Ok(())
}

#[test]
fn it_waits_for_a_job_and_does_not_keep_it_running() -> Result<()> {
    let monitor = Monitor::bind(0)?;
    assert_eq!(request(&monitor, "GET /metrics", "localhost").0, 503);
    let (job, mut backend) = block_on(run(job(in_memory("job")), 2))?;
    monitor.show(&job);
    backend.decline(u64::MAX);
    job.checkpoint(u64::MAX).wait().unwrap_err();
    let running = status(&monitor);
    assert_eq!(running["stopped"], Value::Null);
    assert_eq!(running["latest_completed"]["id"], "2");
    assert_eq!(running["latest_failed"]["id"], u64::MAX.to_string());
    assert_eq!(running["summary"]["checkpoint_full_bytes"]["count"], 2);
    drop((job, backend));
    until(|| status(&monitor)["stopped"] == "the job is closed");
    Ok(())
}

#[test]
fn it_is_read_only_and_answers_only_to_loopback_names() -> Result<()> {
    let monitor = Monitor::bind(0)?;
    for (line, host, expected) in [
        ("GET /", "localhost:9000", 200),
        ("GET /", "127.0.0.1", 200),
        ("HEAD /", "[::1]:80", 200),
        ("GET /", "example.test", 403),
        ("GET /metrics", "localhost.example.test", 403),
        ("GET /", "", 403),
        ("POST /", "localhost", 405),
        ("GET /missing", "localhost", 404),
    ] {
        assert_eq!(request(&monitor, line, host).0, expected, "{line} at {host}");
    }
    Ok(())
}

#[test]
fn silent_clients_give_up_their_places() -> Result<()> {
    let monitor = Monitor::bind(0)?;
    let mut silent =
        Vec::from_iter((0..32).map(|_| TcpStream::connect(monitor.address()).unwrap()));
    assert_eq!(request(&monitor, "GET /", "localhost").0, 200);
    let is_closed = |stream: &mut TcpStream| {
        stream.set_nonblocking(true).unwrap();
        matches!(stream.read(&mut [0]), Ok(0))
    };
    assert!(silent.iter_mut().any(is_closed), "it was served beyond the limit");
    Ok(())
}

#[test]
fn addresses_are_checked() -> Result<()> {
    let loopback = Address::from(SocketAddr::from(([127, 0, 0, 1], 8081)));
    for text in ["8081", "localhost:8081", "127.0.0.1:8081"] {
        assert_eq!(text.parse::<Address>()?, loopback);
    }
    for text in ["", "65536", "localhost", "127.0.0.1", "example.test:80"] {
        assert!(text.parse::<Address>().is_err(), "{text}");
    }
    let first = Monitor::bind(0)?;
    let taken = Monitor::bind(first.address()).unwrap_err().to_string();
    assert!(taken.contains(&first.address().to_string()), "{taken}");
    Ok(())
}
