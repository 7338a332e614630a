//! The protocol of `design/protocol.md`, checked in every interleaving at a small size.
//!
//! The writers of generation 1 fill their logs, a collector trims them, and successors take over,
//! checkpoint once and collect. Each step is about one request. A process may wait for any time
//! between two steps, which covers pauses and crashes.

mod collector;
mod log;
mod protocol;
mod successor;

use stateright::{Checker, Model};

use protocol::{NOTHING_DAMAGED, NOTHING_LOST, Protocol, Rule};

fn holds(writers: usize, segments: &'static str, successors: usize) {
    let protocol = Protocol { writers, segments, successors, broken: None };
    let checker = protocol.checker().threads(2).spawn_dfs().join();
    checker.assert_properties();
    println!("{protocol:?} holds in all {} states", checker.unique_state_count());
}

#[test]
fn holds_for_two_writers_and_two_successors() {
    holds(2, "dm", 2);
    holds(2, "mmd", 2);
}

#[test]
fn holds_for_a_longer_log() {
    holds(1, "mdmd", 2);
}

#[test]
fn fails_without_any_one_rule() {
    for (rule, writers, segments, successors, property) in [
        (Rule::KeepSeals, 1, "m", 1, NOTHING_LOST),
        (Rule::AcknowledgeInOrder, 1, "mm", 1, NOTHING_LOST),
        (Rule::DeleteBelowDurableCount, 1, "dm", 1, NOTHING_LOST),
        (Rule::DecideThenCheck, 1, "dm", 1, NOTHING_LOST),
        (Rule::CheckBeforeStarting, 1, "m", 2, NOTHING_LOST),
        (Rule::SealUnstarted, 1, "m", 2, NOTHING_LOST),
        (Rule::SealFromDurableCount, 1, "dm", 1, NOTHING_LOST),
        (Rule::AdvanceRetentionOnProof, 2, "mmd", 1, NOTHING_DAMAGED),
        (Rule::KeepFromOldestRetained, 2, "mm", 1, NOTHING_DAMAGED),
    ] {
        let protocol = Protocol { writers, segments, successors, broken: Some(rule) };
        let until_found = stateright::HasDiscoveries::AnyOf([property].into());
        let checker = protocol.checker().finish_when(until_found).spawn_bfs().join();
        let Some(path) = checker.discovery(property) else { panic!("{rule:?} is not needed") };
        println!("without {rule:?}: {:?}", path.into_actions());
    }
}
