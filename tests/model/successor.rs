//! Generations 2 and 3: `src/protocol/start.rs`, then one checkpoint and a collection.

use crate::log::{Set, below, has, highest, members};
use crate::protocol::{Checkpoint, Protocol, Rule, State, Step};

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq)]
pub struct Successor {
    pub phase: Phase,
    /// Its start record: what it restored, if anything.
    pub start: Option<Option<Checkpoint>>,
    /// Its own log has one segment, for a marker or a seal.
    pub has_checkpoint: bool,
    is_sealed: bool,
}

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq)]
pub enum Phase {
    #[default]
    Unclaimed,
    /// Generation 3 deals with generation 2 first.
    SealingSecond,
    ReadingSecond,
    Listing(Found),
    Sealing(Found, u8),
    Reading(Found, u8),
    Checking(Option<Checkpoint>),
    Starting(Option<Checkpoint>),
    Running,
    /// Its oldest retained checkpoint is its own checkpoint, so all of generation 1 is garbage.
    Deleting,
    /// It misses an object, and no successor can have collected that.
    Damaged,
    Stopped,
}

/// What the logs before `writer`'s have in common.
#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub struct Found {
    writer: usize,
    markers: Set,
    oldest_retained: Option<u8>,
}

const FIRST: Phase = Phase::Listing(Found { writer: 0, markers: Set::MAX, oldest_retained: None });

pub fn steps(
    protocol: &Protocol,
    state: &State,
    generation: u8,
    step: &mut impl FnMut(Step, State),
) {
    let (index, is_newest) = (usize::from(generation - 2), state.newest() == generation);
    let (own, second, mut next) = (state.successors[index], state.successors[0], *state);
    let if_newest = |phase| if is_newest { phase } else { Phase::Stopped };
    let (name, phase) = match own.phase {
        Phase::Unclaimed if state.newest() + 1 == generation => {
            (Step::Claim { generation }, if index == 0 { FIRST } else { Phase::SealingSecond })
        }
        Phase::SealingSecond => {
            next.successors[0].is_sealed =
                second.start.is_some() || protocol.keeps(Rule::SealUnstarted);
            (Step::Seal { generation }, Phase::ReadingSecond)
        }
        Phase::ReadingSecond => {
            let newest = second.checkpoint(2);
            (
                Step::Read { generation },
                second.start.map_or(FIRST, |start| Phase::Checking(newest.or(start))),
            )
        }
        Phase::Listing(found) => {
            let end =
                state.logs[found.writer].listed_end(protocol.keeps(Rule::SealFromDurableCount));
            (Step::List { generation }, Phase::Sealing(found, end))
        }
        Phase::Sealing(found, segment) if has(state.logs[found.writer].data, segment) => {
            (Step::Seal { generation }, Phase::Sealing(found, segment + 1))
        }
        Phase::Sealing(found, segment) => {
            next.logs[found.writer].seals |= 1 << segment;
            (Step::Seal { generation }, Phase::Reading(found, segment))
        }
        Phase::Reading(found, end) => {
            let phase = read(protocol, state, found, end);
            (Step::Read { generation }, phase.unwrap_or(if_newest(Phase::Damaged)))
        }
        Phase::Checking(chosen) if protocol.keeps(Rule::CheckBeforeStarting) => {
            (Step::CheckNewest { generation }, if_newest(Phase::Starting(chosen)))
        }
        Phase::Checking(chosen) | Phase::Starting(chosen) => {
            next.successors[index].start = Some(chosen);
            (Step::Start { generation }, Phase::Running)
        }
        Phase::Running if own.has_checkpoint => {
            (Step::CheckNewest { generation }, if_newest(Phase::Deleting))
        }
        Phase::Running if !own.is_sealed => {
            next.successors[index].has_checkpoint = true;
            (Step::Checkpoint { generation }, Phase::Running)
        }
        Phase::Deleting => return delete_any(protocol, state, step),
        Phase::Unclaimed | Phase::Running | Phase::Damaged | Phase::Stopped => return,
    };
    next.successors[index].phase = phase;
    step(name, next);
}

impl Successor {
    pub fn checkpoint(&self, generation: u8) -> Option<Checkpoint> {
        self.has_checkpoint.then_some(Checkpoint { generation, id: 0 })
    }
}

/// Reads one sealed log, and after the last chooses a checkpoint. `None` if something is missing.
fn read(protocol: &Protocol, state: &State, found: Found, end: u8) -> Option<Phase> {
    let view = state.logs[found.writer].view(protocol, end)?;
    let oldest_retained = found.oldest_retained.max(view.last.oldest_retained);
    let markers = found.markers & view.markers & !below(oldest_retained.unwrap_or(0));
    if found.writer + 1 < protocol.writers {
        return Some(Phase::Listing(Found { writer: found.writer + 1, markers, oldest_retained }));
    }
    let newest = highest(markers).map(|id| Checkpoint { generation: 1, id });
    oldest_retained
        .is_none_or(|oldest_retained| has(markers, oldest_retained))
        .then_some(Phase::Checking(newest))
}

fn delete_any(protocol: &Protocol, state: &State, step: &mut impl FnMut(Step, State)) {
    for (writer, log) in state.logs.iter().enumerate() {
        let seals = if protocol.keeps(Rule::KeepSeals) { 0 } else { log.seals };
        for segment in members(log.data | seals) {
            let mut next = *state;
            next.delete(writer, segment);
            step(Step::Delete { writer, segment }, next);
        }
    }
}
