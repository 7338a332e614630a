//! Whatever goes wrong comes back from `run`, and nothing is lost.

use std::thread;

use tidelog::connect::Sequence;
use tidelog::timely::{Cluster, Runner, Stateful};
use tidelog::{Error, ErrorKind, block_on};

use crate::support::{Endless, Site, counts, keys, wait_until};

#[test]
fn an_error_in_an_operator_stops_all_workers() {
    let site = Site::new();
    let result = site.runner(3).run(|flow| {
        let numbers = flow.source("numbers", Sequence::new(u64::MAX / 2, |n| n))?;
        let lines = numbers.keyed_unary(
            flow,
            "picky",
            |n| n,
            |_| Ok(()),
            |(), mut numbers, _| match numbers.find(|&n| n == 5000) {
                Some(n) => Err(Error::new(ErrorKind::Refused, format_args!("not {n}"))),
                None => Ok(()),
            },
        )?;
        site.write(flow, lines)
    });
    assert_eq!(format!("{:?}", result.unwrap_err()), r#"Refused: operator "picky": not 5000"#);
}

#[test]
fn a_panic_is_an_error_and_the_next_run_is_exact() {
    let site = Site::new();
    let faulty = |n| if n == 20_000 { panic!("bad record") } else { n % 37 };
    let result = site.runner(2).run(|flow| site.count(flow, Sequence::new(30_000, faulty)));
    assert_eq!(result.unwrap_err().to_string(), "worker 0 panicked: bad record");

    site.runner(3).run(|flow| site.count(flow, keys(30_000))).unwrap();
    assert_eq!(site.lines(), counts(30_000));
}

#[test]
fn an_idle_job_learns_that_it_is_fenced() {
    let site = Site::new();
    thread::scope(|scope| {
        let old = scope.spawn(|| site.runner(2).run(|flow| site.count(flow, Endless(keys(100)))));
        wait_until(|| site.lines() == counts(100));
        let _successor = block_on(site.job().open()).unwrap();
        assert_eq!(old.join().unwrap().unwrap_err().kind(), ErrorKind::Fenced);
    });
}

#[test]
fn state_of_another_type_is_refused() {
    let site = Site::new();
    site.runner(1).run(|flow| site.count(flow, keys(100))).unwrap();
    let result = site.runner(2).run(|flow| {
        let keys = flow.source("keys", keys(100))?;
        let open = |states: &mut tidelog::state::States<u64>| states.value::<String>("count");
        site.write(flow, keys.keyed_unary(flow, "count", |key| key, open, |_, _, _| Ok(()))?)
    });
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Incompatible);
}

#[test]
fn a_name_that_is_used_twice_is_refused() {
    let site = Site::new();
    let result = site
        .runner(2)
        .run(|flow| site.write(flow, flow.source("output", Sequence::new(10, |n| n.to_string()))?));
    assert!(result.unwrap_err().to_string().contains(r#""output" is already open"#));
}

#[test]
fn bad_settings_are_refused_before_the_job_is_touched() {
    let site = Site::new();
    let cluster =
        |hosts: &[&str], process| site.runner(1).cluster(Cluster::new(hosts.to_vec(), process));
    for (runner, message) in [
        (site.runner(0), "workers is 0"),
        (Runner::new(site.job()).interval(Default::default()), "interval is 0"),
        (cluster(&["127.0.0.1:0"], 1), "there is no process 1"),
        (cluster(&["127.0.0.1"], 0), "is not host:port"),
        (cluster(&["127.0.0.1:0", "127.0.0.1:0"], 0), "is listed twice"),
    ] {
        let error = runner.run(|_| Ok(())).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
    assert!(!site.checkpoints().exists());
}

#[test]
fn more_workers_than_key_groups_do_not_fence_the_running_job() {
    let site = Site::new();
    let running = block_on(site.job().key_groups(4).open()).unwrap();
    running.checkpoint(1).wait().unwrap();
    let error = site.runner(5).run(|flow| site.count(flow, keys(10))).unwrap_err();
    assert_eq!(error.to_string(), "5 subtasks are more than the job's 4 key groups");
    running.checkpoint(2).wait().unwrap();
}
