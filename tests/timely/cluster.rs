//! Several processes over loopback TCP. Here each is a thread with a runner of its own.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tidelog::timely::timely::dataflow::operators::Inspect;
use tidelog::timely::{Cluster, Outcome};
use tidelog::{Error, ErrorKind, Result};

use crate::support::{Counter, Endless, Site, counts, hosts, keys, stop_after, wait_until};

/// Runs `process` for each member of a cluster, the highest first.
fn together<T: Send>(count: usize, process: impl Fn(usize, Cluster) -> T + Sync) -> Vec<T> {
    let (hosts, process) = (&hosts(count), &process);
    thread::scope(|scope| {
        let start = |index| {
            let cluster = Cluster::new(hosts, index).peer_timeout(Duration::from_secs(60));
            scope.spawn(move || process(index, cluster))
        };
        let threads: Vec<_> = (0..count).rev().map(start).collect();
        threads.into_iter().rev().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
fn assert_fails(result: &Result<Outcome>, kind: ErrorKind, text: &str) {
    let error = result.as_ref().unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
}

#[test]
fn a_job_moves_between_clusters_of_different_sizes() {
    let site = Site::new();
    for (processes, workers, records) in [(2, 2, 5000), (1, 3, 9000), (3, 1, 14_000)] {
        for outcome in together(processes, |_, cluster| {
            site.runner(workers).cluster(cluster).run(|flow| site.count(flow, keys(records)))
        }) {
            assert!(!outcome.unwrap().stopped);
        }
        assert_eq!(site.lines(), counts(records));
    }
}

#[test]
fn a_stop_request_in_one_process_stops_all() {
    let site = Site::new();
    let outcomes = stop_after(
        || wait_until(|| !site.lines().is_empty()),
        |stop| {
            together(2, |index, cluster| {
                let runner = site.runner(2).cluster(cluster);
                let runner = if index == 1 { runner.stop_on(stop.clone()) } else { runner };
                runner.run(|flow| site.count(flow, Endless(keys(30_000))))
            })
        },
    );
    assert!(outcomes.into_iter().all(|outcome| outcome.unwrap().stopped));
    site.runner(1).run(|flow| site.count(flow, keys(30_000))).unwrap();
    assert_eq!(site.lines(), counts(30_000));
}

#[test]
fn an_error_in_one_process_reaches_all_with_its_kind() {
    let site = Site::new();
    let results = together(3, |index, cluster| {
        site.runner(1).cluster(cluster).run(|flow| match index {
            1 => Err(Error::new(ErrorKind::Refused, "no entry")),
            _ => site.count(flow, Endless(keys(1000))),
        })
    });
    results.iter().for_each(|result| assert_fails(result, ErrorKind::Refused, "no entry"));
    assert_fails(&results[0], ErrorKind::Refused, "process 1 (127.0.0.1:");
}

#[test]
fn different_numbers_of_workers_are_refused_before_the_job_is_touched() {
    let site = Site::new();
    let results = together(2, |index, cluster| {
        site.runner(2 + index as u32).cluster(cluster).run(|flow| site.count(flow, keys(10)))
    });
    assert_fails(&results[0], ErrorKind::Invalid, "has 3 worker(s), and this one 2");
    assert_fails(&results[1], ErrorKind::Invalid, "has 2 worker(s), and this one 3");
    assert!(!site.checkpoints().exists());
}

#[test]
fn the_wait_for_a_process_that_never_starts_is_bounded() {
    let site = Site::new();
    // The other process's port is taken, and nothing answers there.
    let absent = TcpListener::bind("127.0.0.1:0").unwrap();
    for process in 0..2 {
        let mut hosts = hosts(2);
        hosts[1 - process] = absent.local_addr().unwrap().to_string();
        let cluster = Cluster::new(hosts, process).connect_timeout(Duration::from_millis(200));
        let result = site.runner(1).cluster(cluster).run(|_| Ok(()));
        assert_fails(&result, ErrorKind::Unavailable, "has not joined within 200ms");
    }
}

#[test]
fn a_caller_that_is_no_peer_is_ignored() {
    let (site, hosts) = (Site::new(), hosts(2));
    let run = |process| {
        let runner = site.runner(1).cluster(Cluster::new(&hosts, process));
        runner.run(|flow| site.count(flow, keys(100))).unwrap();
    };
    thread::scope(|scope| {
        scope.spawn(|| run(0));
        let ask = |mut socket: TcpStream| socket.write_all(b"GET /health HTTP/1.1\r\n\r\n");
        wait_until(|| TcpStream::connect(&hosts[0]).and_then(ask).is_ok());
        run(1);
    });
    assert_eq!(site.lines(), counts(100));
}

#[test]
fn a_process_whose_workers_are_busy_is_not_taken_for_silent() {
    let (site, timeout, naps) = (Site::new(), Duration::from_secs(3), Counter::default());
    for outcome in together(2, |_, cluster| {
        site.runner(1).cluster(cluster.peer_timeout(timeout)).run(|flow| {
            let naps = naps.clone();
            flow.keep_pace_with(flow.source("naps", keys(1))?.inspect(move |_| {
                naps.add(1);
                thread::sleep(timeout * 3 / 2);
            }));
            Ok(())
        })
    }) {
        outcome.unwrap();
    }
    assert_eq!(naps.get(), 1);
}

/// Runs two processes whose connection passes `bytes` from the second to the first, and then is cut
/// or goes silent. The third run shows that nothing was lost.
fn lose_connection(bytes: u64, is_cut: bool, peer_timeout: Duration) -> Vec<Result<Outcome>> {
    let (site, hosts) = (Site::new(), hosts(2));
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let by_relay = [relay.local_addr().unwrap().to_string(), hosts[1].clone()];
    let run = |hosts: &[String], process| {
        let runner =
            site.runner(2).cluster(Cluster::new(hosts, process).peer_timeout(peer_timeout));
        runner.run(|flow| site.count(flow, Endless(keys(50_000))))
    };
    let results = thread::scope(|scope| {
        let processes = [scope.spawn(|| run(&hosts, 0)), scope.spawn(|| run(&by_relay, 1))];
        let (second, mut first) = (Arc::new(relay.accept().unwrap().0), None);
        wait_until(|| TcpStream::connect(&hosts[0]).map(|socket| first = Some(socket)).is_ok());
        let first = Arc::new(first.unwrap());
        let (from, to) = (first.clone(), second.clone());
        scope.spawn(move || std::io::copy(&mut &*from, &mut &*to));
        std::io::copy(&mut (&*second).take(bytes), &mut &*first).unwrap();
        let cut = || [&first, &second].map(|socket| socket.shutdown(Shutdown::Both));
        is_cut.then(cut);
        let results = processes.map(|process| process.join().unwrap());
        let _ = cut();
        results.into()
    });
    site.runner(3).run(|flow| site.count(flow, keys(50_000))).unwrap();
    assert_eq!(site.lines(), counts(50_000));
    results
}

#[test]
fn a_connection_that_breaks_within_a_message_is_an_error_on_both_sides() {
    let results = lose_connection(70_001, true, Duration::from_secs(60));
    results.iter().for_each(|result| assert_fails(result, ErrorKind::Unavailable, "has gone"));
}

#[test]
fn a_peer_that_goes_silent_is_given_up() {
    let results = lose_connection(70_001, false, Duration::from_secs(2));
    assert_fails(&results[0], ErrorKind::Unavailable, "has been silent for 2s");
    assert_fails(&results[1], ErrorKind::Unavailable, "process 0");
}
