//! Kills, signals, fencing and loss.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::site::{Run, Site, run, running_count};

/// Kills the job `kills` times, while it starts or while it commits, and then lets it finish.
pub fn kill_at_random(site: &Site, kills: usize) {
    let (mut random, mut seen) = (fastrand::Rng::with_seed(kills as u64), BTreeMap::new());
    for _ in 0..kills {
        let store = random.choice(["sled", "fjall", "memory"]).unwrap();
        let memory = random.choice(["256KiB", "64MiB"]).unwrap();
        let flags = format!("--store {store} --memory {memory} --workers {}", random.u8(1..=3));
        let mut job = site.start(&format!("--local local --rate 20000 {flags}"));
        if random.bool() {
            site.await_output(&mut job);
        }
        std::thread::sleep(Duration::from_micros(random.u64(..120_000)));
        job.crash();
        if random.u8(..3) == 0 && site.path("local").exists() {
            fs::remove_dir_all(site.path("local")).unwrap();
        }
        let parts = site.parts();
        assert!(seen.iter().all(|(name, bytes)| parts.get(name) == Some(bytes)), "a file changed");
        seen = parts;
    }
    site.finish("--local local");
}

#[test]
fn output_is_exact_after_kills_at_random_moments() {
    let site = Site::new(150_000);
    kill_at_random(&site, 40);
    assert_eq!(fs::read_dir(site.path("output/_staged")).unwrap().count(), 0);
}

#[test]
fn a_signal_ends_the_job_with_all_that_it_read_committed() {
    let site = Site::new(100_000);
    let mut words = 0;
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let mut job = site.start("--rate 500");
        site.await_output(&mut job);
        job.signal(signal);
        let ended = job.wait().succeeded();
        assert!(ended.stdout.contains("stopped"), "{ended:?}");
        words += ended.words();
        let committed = site.committed();
        assert_eq!(committed.lines().count(), words);
        assert!(running_count(&site.text).starts_with(&committed));
    }
    site.finish("");
}

#[test]
fn a_newer_run_fences_the_older() {
    let site = Site::new(100_000);
    let mut older = site.start("--rate 500");
    site.await_output(&mut older);
    site.finish("");
    older.wait().failed(3, &["newer run"]);
    site.assert_exact();
}

#[test]
fn a_run_that_was_paused_through_a_takeover_adds_nothing() {
    let site = Site::new(100_000);
    let mut older = site.start("--rate 500");
    site.await_output(&mut older);
    older.signal(Signal::SIGSTOP);
    site.finish("");
    older.signal(Signal::SIGCONT);
    older.wait().failed(3, &["newer run"]);
    site.assert_exact();
}

#[test]
fn losing_the_last_log_objects_never_repeats_output() {
    let site = Site::new(100_000);
    let mut job =
        Run::start(&mut site.job("input.txt --rate 500 --interval 20ms --materialize-interval 1h"));
    (0..8).for_each(|_| site.await_output(&mut job));
    job.crash();
    let (before, log) = (site.parts(), site.path("checkpoints/log"));
    let log = fs::read_dir(log).unwrap().next().unwrap().unwrap().path().join("0");
    let mut segments: Vec<_> =
        fs::read_dir(log).unwrap().map(|segment| segment.unwrap().path()).collect();
    segments.sort();
    // Far enough back that the checkpoint of some committed file is among them.
    segments[3..].iter().for_each(|segment| fs::remove_file(segment).unwrap());

    for _ in 0..2 {
        run(site.job("input.txt")).failed(1, &["would repeat output"]);
        assert_eq!(site.parts(), before);
    }
    fs::remove_dir_all(site.path("checkpoints")).unwrap();
    run(site.job("input.txt")).failed(1, &["would repeat output"]);
    assert_eq!(site.parts(), before);
}
