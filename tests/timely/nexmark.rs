//! The example's queries, killed and rescaled, against plain computations of their results.

#[path = "../../examples/nexmark/queries/mod.rs"]
mod queries;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use nexmark::event::{Bid, Event};
use serde::{Deserialize, Serialize};
use tidelog::Job;
use tidelog::connect::FileSink;
use tidelog::timely::timely::dataflow::operators::Inspect;
use tidelog::timely::{Cluster, Runner, ToSink};

use crate::support::{Counter, Endless, INTERVAL, Site, hosts, sorted};

const EVENTS: u64 = 30_000;
/// Few enough events in a second that many windows and sessions end.
const RATE: usize = 200;
const PLAN: &str = "TIDELOG_NEXMARK_PLAN";

fn events() -> impl Iterator<Item = Event> {
    queries::generator(RATE).take(EVENTS as usize)
}

fn bids() -> impl Iterator<Item = Bid> {
    events().filter_map(|event| if let Event::Bid(bid) = event { Some(bid) } else { None })
}

#[test]
fn q3_joins_sellers_and_auctions() {
    let (mut people, mut auctions, mut rows) = (Vec::new(), Vec::new(), Vec::new());
    for event in events() {
        match event {
            Event::Person(person) => people.push(person),
            Event::Auction(auction) => auctions.push(auction),
            Event::Bid(_) => {}
        }
    }
    for p in people.iter().filter(|p| matches!(&*p.state, "or" | "id" | "ca")) {
        for auction in auctions.iter().filter(|a| a.seller == p.id && a.category == 10) {
            rows.push(format!("{}\t{}\t{}\t{}", p.name, p.city, p.state, auction.id));
        }
    }
    check("q3", rows);
}

#[test]
fn q5_finds_the_hottest_auctions_of_each_window() {
    let (bids, mut rows) = (Vec::from_iter(bids()), Vec::new());
    let (first, last) = (bids[0].date_time, bids[bids.len() - 1].date_time);
    for end in (first.next_multiple_of(2000)..=last + 10_000).step_by(2000) {
        let mut counts = BTreeMap::<_, u64>::new();
        for bid in bids.iter().filter(|bid| (end - 10_000..end).contains(&bid.date_time)) {
            *counts.entry(bid.auction).or_default() += 1;
        }
        let most = counts.values().max();
        let hottest = counts.iter().filter(|(_, count)| Some(*count) == most);
        rows.extend(hottest.map(|(auction, count)| format!("{end}\t{auction}\t{count}")));
    }
    check("q5", rows);
}

#[test]
fn q11_counts_the_bids_of_each_session() {
    let (mut times, mut rows) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    bids().for_each(|bid| times.entry(bid.bidder).or_default().push(bid.date_time));
    for (bidder, times) in &times {
        for session in times.chunk_by(|earlier, later| later - earlier < 10_000) {
            let (start, end) = (session[0], session[session.len() - 1] + 10_000);
            rows.push(format!("{bidder}\t{}\t{start}\t{end}", session.len()));
        }
    }
    assert!(rows.len() > times.len(), "some bidders must have several sessions");
    check("q11", rows);
}

/// What a child process is to do.
#[derive(Serialize, Deserialize)]
struct Plan {
    query: String,
    checkpoints: PathBuf,
    output: PathBuf,
    hosts: Vec<String>,
    process: usize,
    workers: u32,
    /// It reads no further and never ends, so the kill cannot come too late.
    events: u64,
    /// It speaks up at a checkpoint after this event time.
    kill_from: u64,
}

fn check(query: &str, expected: Vec<String>) {
    let (site, mut random) = (Site::new(), fastrand::Rng::with_seed(expected.len() as u64));
    let shapes = [(1, 1), (1, 3), (2, 2), (1, 2), (3, 1)];
    for (round, (processes, workers)) in (1..).zip(shapes) {
        let (hosts, share) = (hosts(processes), EVENTS / (shapes.len() as u64 + 1));
        let plan = |process| Plan {
            query: query.into(),
            checkpoints: site.checkpoints(),
            output: site.output(),
            hosts: hosts.clone(),
            process,
            workers,
            events: round * share + share / 2,
            kill_from: queries::generator(RATE).with_offset(round * share - share / 3).timestamp(),
        };
        let mut children: Vec<_> = (0..processes).map(|process| spawn(&plan(process))).collect();
        let mut victim = children.swap_remove(random.usize(..processes));
        let mut lines = BufReader::new(victim.0.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains("kill me")), "round {round} failed");
        std::thread::sleep(Duration::from_millis(random.u64(..40)));
        drop(victim);
        for mut survivor in children {
            let said = std::io::read_to_string(survivor.0.stdout.take().unwrap()).unwrap();
            assert!(said.contains("Unavailable") && said.contains("has gone"), "{said}");
            assert!(survivor.0.wait().unwrap().success(), "it must not panic");
        }
    }
    let before_the_end = site.lines().len();
    let query = queries::by_name(query).unwrap();
    let finished = site.runner(4).run(|flow| {
        site.write(flow, query(flow, flow.source("events", queries::events(EVENTS, RATE))?)?)
    });
    finished.unwrap();
    assert!((1..expected.len()).contains(&before_the_end), "{before_the_end} results were early");
    assert_eq!(site.lines(), sorted(expected));
}

/// Gets SIGKILL when it is dropped.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

fn spawn(plan: &Plan) -> Process {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["nexmark::child", "--exact", "--ignored", "--nocapture"]).stdout(Stdio::piped());
    // A killed process leaves its temporary directory behind.
    command.env("TMPDIR", plan.output.parent().unwrap());
    Process(command.env(PLAN, serde_json::to_string(plan).unwrap()).spawn().unwrap())
}

#[test]
#[ignore = "the process that the other tests start and kill"]
fn child() {
    let Ok(plan) = std::env::var(PLAN) else { return };
    let plan: Plan = serde_json::from_str(&plan).unwrap();
    let (query, time) = (queries::by_name(&plan.query).unwrap(), Counter::default());
    let job = Job::builder(&plan.checkpoints).materialize_interval(Duration::from_millis(100));
    let mut checkpoints = tidelog::runtime::CoordinatorOptions::every(INTERVAL);
    checkpoints.skip_idle = false;
    let result = Runner::new(job)
        .workers(plan.workers)
        .cluster(Cluster::new(&plan.hosts, plan.process).peer_timeout(Duration::from_secs(60)))
        .checkpoints(checkpoints)
        .on_checkpoint(|_, _| {
            if time.get() >= plan.kill_from {
                println!("kill me");
            }
        })
        .run(|flow| {
            let time = time.clone();
            let events = flow.source("events", Endless(queries::events(plan.events, RATE)))?;
            let events = events.inspect(move |event| time.raise_to(event.timestamp()));
            query(flow, events)?.to_sink(flow, "output", FileSink::lines(&plan.output))
        });
    println!("{result:?}");
}
