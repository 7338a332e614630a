//! Generation 1's collector, or a `gc` beside it: `src/protocol/collect.rs`.
//!
//! Each marker is taken to have a snapshot of all before it, so that as much as possible goes.

use crate::log::{Set, below, highest, members};
use crate::protocol::{Protocol, Rule, State, Step};

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq)]
pub enum Collector {
    #[default]
    Idle,
    Decided {
        writer: usize,
        garbage: Set,
    },
    Deleting {
        writer: usize,
        garbage: Set,
    },
}

pub fn steps(protocol: &Protocol, state: &State, step: &mut impl FnMut(Step, State)) {
    let with = |collector| State { collector, ..*state };
    match state.collector {
        Collector::Idle => {
            for writer in 0..protocol.writers {
                let garbage = garbage(protocol, state, writer);
                let decided = match protocol.keeps(Rule::DecideThenCheck) {
                    true => Collector::Decided { writer, garbage },
                    // As if it had checked first, when there was no successor yet.
                    false => Collector::Deleting { writer, garbage },
                };
                if garbage != 0 {
                    step(Step::Decide { writer }, with(decided));
                }
            }
        }
        Collector::Decided { writer, garbage } if state.newest() == 1 => {
            step(
                Step::CheckNewest { generation: 1 },
                with(Collector::Deleting { writer, garbage }),
            );
        }
        Collector::Decided { .. } => {}
        Collector::Deleting { writer, garbage } => {
            for segment in members(garbage) {
                let garbage = garbage & !(1 << segment);
                let mut next = with(match garbage {
                    0 => Collector::Idle,
                    _ => Collector::Deleting { writer, garbage },
                });
                next.delete(writer, segment);
                step(Step::Delete { writer, segment }, next);
            }
        }
    }
}

fn garbage(protocol: &Protocol, state: &State, writer: usize) -> Set {
    let log = &state.logs[writer];
    let Some(view) = log.view(protocol, log.listed_end(true)) else { return 0 };
    let mut kept_from = highest(view.markers).unwrap_or(0);
    if protocol.keeps(Rule::DeleteBelowDurableCount) {
        kept_from = kept_from.min(view.last.durable_count);
    }
    let roots = if protocol.keeps(Rule::KeepFromOldestRetained) { view.markers } else { 0 };
    log.data & below(kept_from) & !roots
}
