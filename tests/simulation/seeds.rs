//! Many lives of a job. `TIDELOG_SEEDS=first..end` chooses others than the usual ones.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::dfs::Request;
use crate::mistakes::Scenario;
use crate::simulate;
use crate::world::{Counts, World};

const USUAL_SEEDS: Range<u64> = 0..300;

type Life = (Counts, Vec<Request>);

fn live(seed: u64, crash_at: Option<usize>) -> Life {
    try_live(seed, crash_at).unwrap_or_else(|| panic!("seed {seed} fails, crash at {crash_at:?}"))
}

fn try_live(seed: u64, crash_at: Option<usize>) -> Option<Life> {
    let mut world = None;
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        simulate(seed, async {
            let world = world.insert(World::new(seed));
            world.dfs.lock().crash_at = crash_at;
            world.live().await;
        });
    }));
    let world = world.unwrap();
    let trace = std::mem::take(&mut world.dfs.lock().trace);
    print_trace(&trace);
    outcome.ok().map(|()| (world.counts.take(), trace))
}

#[test]
fn faults_lose_nothing() {
    run_seeds(|seed| try_live(seed, None).map(|(counts, _)| counts));
}

#[test]
fn mistakes_give_exact_output_or_a_refusal() {
    run_seeds(|seed| {
        let mut scenario = None;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            simulate(seed, async { scenario.insert(Scenario::new(seed)).run().await });
        }));
        let scenario = scenario.unwrap();
        print_trace(&scenario.dfs.lock().trace);
        outcome.ok().map(|()| scenario.counts.take())
    });
}

fn print_trace(trace: &[Request]) {
    if std::env::var_os("TIDELOG_TRACE").is_some() {
        trace.iter().for_each(|request| println!("{request}"));
    }
}

/// `try_seed` returns what a seed has exercised, or `None` if it fails.
fn run_seeds(try_seed: impl Fn(u64) -> Option<Counts>) {
    let seeds = std::env::var("TIDELOG_SEEDS").map_or(USUAL_SEEDS, |range| {
        let (first, end) = range.split_once("..").expect("TIDELOG_SEEDS is first..end");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let (mut totals, mut failed) = (Counts::new(), Vec::new());
    for seed in seeds.clone() {
        let Some(counts) = try_seed(seed) else {
            println!("seed {seed} fails");
            failed.push(seed);
            if std::env::var_os("TIDELOG_KEEP_GOING").is_some() { continue } else { break }
        };
        for (what, count) in counts {
            *totals.entry(what).or_default() += count;
        }
    }
    assert!(failed.is_empty(), "seeds {failed:?} fail: `scripts/simulate SEED` replays one");
    println!("seeds {seeds:?} hold");
    totals.iter().for_each(|(what, count)| println!("{count:>12} {what}"));
    if seeds == USUAL_SEEDS {
        assert!(totals.values().all(|&count| count > 0), "something is never exercised");
    }
}

#[test]
fn a_crash_at_any_request_loses_nothing() {
    // The first short life that restores several writers and collects.
    let is_telling = |(counts, trace): &Life| {
        let happened = |what| counts.get(what) > Some(&0);
        trace.len() < 300 && happened("restores of several writers") && happened("materializations")
    };
    let mut lives = (0..).map(|seed| (seed, live(seed, None)));
    let (seed, (_, trace)) = lives.find(|(_, life)| is_telling(life)).unwrap();
    for request in 0..trace.len() {
        live(seed, Some(request));
    }
}

#[test]
fn a_seed_replays_every_request() {
    for seed in 0..40 {
        assert!(live(seed, None) == live(seed, None), "seed {seed} does not replay");
    }
}
