//! The whole system, its rules, and what has to hold.

use stateright::{Model, Property};

use crate::collector::{self, Collector};
use crate::log::{Header, Log, Set, has, highest};
use crate::successor::{self, Phase, Successor};

pub const NOTHING_LOST: &str = "every start restores all that earlier generations acknowledge";
pub const NOTHING_DAMAGED: &str = "the newest generation finds all that it needs";

#[derive(Clone, Copy, Debug)]
pub struct Protocol {
    pub writers: usize,
    /// What each writer sends: `m` is a segment with a marker, `d` one with only data.
    pub segments: &'static str,
    pub successors: usize,
    pub broken: Option<Rule>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    KeepSeals,
    AcknowledgeInOrder,
    DeleteBelowDurableCount,
    DecideThenCheck,
    CheckBeforeStarting,
    SealUnstarted,
    SealFromDurableCount,
    AdvanceRetentionOnProof,
    KeepFromOldestRetained,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub struct Checkpoint {
    pub generation: u8,
    pub id: u8,
}

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq)]
pub struct State {
    pub logs: [Log; 2],
    pub collector: Collector,
    pub successors: [Successor; 2],
}

/// Names a transition, for the account of a failure.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Upload { writer: usize, segment: u8, header: Header },
    Decide { writer: usize },
    Delete { writer: usize, segment: u8 },
    Claim { generation: u8 },
    List { generation: u8 },
    Seal { generation: u8 },
    Read { generation: u8 },
    CheckNewest { generation: u8 },
    Start { generation: u8 },
    Checkpoint { generation: u8 },
}

/// A step, and where it leads.
#[derive(Clone, PartialEq)]
pub struct Transition(Step, State);

impl std::fmt::Debug for Transition {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl State {
    /// The highest generation that is claimed.
    pub fn newest(&self) -> u8 {
        let claimed = |index: usize| u8::from(self.successors[index].phase != Phase::Unclaimed);
        1 + claimed(0) + claimed(1)
    }

    /// A delete hits whatever has the name by then.
    pub fn delete(&mut self, writer: usize, segment: u8) {
        self.logs[writer].data &= !(1 << segment);
        self.logs[writer].seals &= !(1 << segment);
    }
}

impl Protocol {
    pub fn keeps(&self, rule: Rule) -> bool {
        self.broken != Some(rule)
    }

    pub fn markers(&self) -> Set {
        self.segments.bytes().rfold(0, |set, kind| set << 1 | Set::from(kind == b'm'))
    }

    /// The checkpoints of generation 1 that sinks may have committed.
    fn complete(&self, state: &State) -> Set {
        state.logs[..self.writers].iter().fold(Set::MAX, |all, log| all & log.acknowledged(self))
    }

    fn nothing_lost(&self, state: &State) -> bool {
        let [second, third] = state.successors;
        let first = highest(self.complete(state)).map(|id| Checkpoint { generation: 1, id });
        // What a generation has restored, its sinks commit.
        let up_to_second = first.max(second.start.flatten()).max(second.checkpoint(2));
        second.start.is_none_or(|restored| restored >= first)
            && third.start.is_none_or(|restored| restored >= up_to_second)
    }

    fn nothing_damaged(&self, state: &State) -> bool {
        let Some(newest) = state.newest().checked_sub(2) else { return true };
        match state.successors[usize::from(newest)] {
            Successor { phase: Phase::Damaged, .. } => false,
            Successor { start: Some(Some(restored)), has_checkpoint: false, .. } => {
                restored.generation > 1
                    || state.logs[..self.writers].iter().all(|log| has(log.data, restored.id))
            }
            _ => true,
        }
    }
}

impl Model for Protocol {
    type State = State;
    type Action = Transition;

    fn init_states(&self) -> Vec<State> {
        vec![State::default()]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Transition>) {
        let (step, complete) =
            (&mut |step, next| actions.push(Transition(step, next)), self.complete(state));
        for writer in 0..self.writers {
            for segment in 0..self.segments.len() as u8 {
                for header in state.logs[writer].uploads(self, segment, complete) {
                    let mut next = *state;
                    next.logs[writer].land(segment, header);
                    step(Step::Upload { writer, segment, header }, next);
                }
            }
        }
        collector::steps(self, state, step);
        for generation in 2..2 + self.successors as u8 {
            successor::steps(self, state, generation, step);
        }
    }

    fn next_state(&self, _: &State, Transition(_, next): Transition) -> Option<State> {
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(NOTHING_LOST, Self::nothing_lost),
            Property::always(NOTHING_DAMAGED, Self::nothing_damaged),
            Property::sometimes(
                "the last successor restores and collects",
                |protocol: &Self, state: &State| {
                    let last = state.successors[protocol.successors - 1];
                    last.start.flatten().is_some() && state.logs[0].data == 0
                },
            ),
        ]
    }
}
