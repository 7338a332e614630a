//! Several workers, and several processes over loopback TCP.

use std::collections::BTreeSet;
use std::fs;
use std::net::TcpListener;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::s3::bucket;
use crate::site::{Run, Site, until};

/// Two free addresses, from below the ports that outgoing connections are given.
fn hosts() -> String {
    let ports = std::iter::repeat_with(|| fastrand::u16(10_000..30_000));
    let free = ports.filter_map(|port| TcpListener::bind(("127.0.0.1", port)).ok());
    let held: Vec<_> = free.take(2).collect();
    held.iter().map(|held| held.local_addr().unwrap().to_string()).collect::<Vec<_>>().join(",")
}

/// Two processes of two workers each, of which `first` starts first.
fn start_pair(site: &Site, first: usize, flags: &str) -> [Run; 2] {
    let hosts = hosts();
    let mut pair = [first, 1 - first].map(|process| {
        std::thread::sleep(Duration::from_millis(30));
        site.start(&format!(
            "--workers 2 --hosts {hosts} --process {process} --local local{process} {flags}"
        ))
    });
    pair.swap(0, first);
    pair
}

#[test]
fn output_is_exact_after_kills_and_changes_of_shape() {
    let (bucket, site) = (bucket(), Site::new(200_000));
    let site = match &bucket {
        Some((bucket, _turn)) => site.in_bucket(bucket),
        None => site,
    };
    let mut random = fastrand::Rng::with_seed(5);
    for round in 0..18 {
        let mut runs = match round % 3 {
            1 => vec![site.start("--workers 3 --local local0 --rate 10000")],
            _ => start_pair(&site, random.usize(..2), "--rate 5000").into(),
        };
        if round == 0 || random.u8(..4) > 0 {
            site.await_output(&mut runs[0]);
        }
        std::thread::sleep(Duration::from_micros(random.u64(..150_000)));
        random.shuffle(&mut runs);
        // The second is killed while it may be finding out about the first.
        runs.remove(0).crash();
        drop(runs);
        if random.bool() {
            let _ = fs::remove_dir_all(site.path(&format!("local{}", random.u8(..2))));
        }
    }
    start_pair(&site, 1, "").into_iter().for_each(|run| drop(run.wait().succeeded()));
    site.assert_exact();
}

#[test]
fn one_file_is_shared_among_all_workers() {
    let site = Site::new(100_000);
    let words = start_pair(&site, 1, "").map(|run| run.wait().succeeded().words());
    assert!(
        words[0] + words[1] == 100_000 && words.iter().all(|&words| words > 30_000),
        "{words:?}"
    );
    let names = site.part_names();
    let writers: BTreeSet<_> = names.iter().map(|name| name.split('-').nth(3)).collect();
    assert_eq!(writers.len(), 4);
    site.assert_exact();
}

#[test]
fn a_signal_to_one_process_stops_all_on_a_last_checkpoint() {
    let (site, mut words) = (Site::new(100_000), 0);
    for signalled in 0..2 {
        let mut pair = start_pair(&site, 0, "--rate 500");
        site.await_output(&mut pair[0]);
        pair[signalled].signal(Signal::SIGTERM);
        for ended in pair.map(|run| run.wait().succeeded()) {
            assert!(ended.stdout.contains("stopped"), "{ended:?}");
            words += ended.words();
        }
        assert_eq!(site.committed().lines().count(), words);
    }
    site.finish("");
}

#[test]
fn a_peer_that_dies_or_goes_silent_is_named() {
    let site = Site::new(100_000);
    for (lost, signal) in
        [(0, Signal::SIGKILL), (1, Signal::SIGKILL), (0, Signal::SIGSTOP), (1, Signal::SIGSTOP)]
    {
        let mut pair = Vec::from(start_pair(&site, 0, "--rate 500 --peer-timeout 3s"));
        site.await_output(&mut pair[0]);
        pair[lost].signal(signal);
        pair.remove(1 - lost).wait().failed(1, &[&format!("process {lost} (127.0.0.1:")]);
    }
    site.finish("--workers 3");
}

#[test]
fn a_newer_run_fences_all_processes() {
    let site = Site::new(100_000);
    let mut pair = start_pair(&site, 0, "--rate 500");
    site.await_output(&mut pair[0]);
    site.finish("");
    pair.into_iter().for_each(|run| run.wait().failed(3, &["newer run"]));
    site.assert_exact();
}

#[test]
fn processes_with_different_input_do_not_start() {
    let (site, hosts) = (Site::new(100), hosts());
    fs::write(site.path("other.txt"), "other").unwrap();
    let start = |(file, process)| {
        Run::start(&mut site.job(&format!("{file} --hosts {hosts} --process {process}")))
    };
    for run in [("input.txt", 0), ("other.txt", 1)].map(start) {
        run.wait().failed(1, &["a count of 1 file(s) with the hash"]);
    }
    assert!(!site.path("checkpoints").exists());
}

/// At one word a second, most workers have read nothing when a checkpoint completes.
#[test]
fn the_input_of_a_worker_that_has_made_no_progress_is_not_skipped() {
    let site = Site::new(100_000);
    let job = site.start("--workers 8 --rate 1");
    until(|| !site.part_names().is_empty());
    job.crash();
    site.finish("--workers 3");
}
