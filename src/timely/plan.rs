//! A description of one worker's dataflow, by which workers and processes check that they agree.

use serde::{Deserialize, Serialize};

use crate::backend::Declarations;
use crate::{Error, Result};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Plan {
    /// In the order of building.
    items: Vec<Item>,
    /// It is incomplete if the program needed the open job in order to build the rest.
    pub is_complete: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Item {
    structure: String,
    /// What a source reads. The workers of one process may differ in it, and processes may not.
    input: String,
}

impl Plan {
    pub fn push(&mut self, structure: String, input: String) {
        self.items.push(Item { structure, input });
    }

    /// Refuses the plan of another worker of this process if it differs.
    pub fn check_worker(&self, other: &Self, name: &str) -> Result<()> {
        self.check(other, name, |item| item.structure.clone())
    }

    /// Refuses the plan of another process if it differs.
    pub fn check_process(&self, other: &Self, name: &str) -> Result<()> {
        self.check(other, name, |Item { structure, input }| match &**input {
            "" => structure.clone(),
            _ => format!("{structure} that reads {input}"),
        })
    }

    fn check(&self, other: &Self, name: &str, show: impl Fn(&Item) -> String) -> Result<()> {
        // A complete plan ends with an item that no other position has, so lengths need no check.
        let mut pairs = other.items.iter().map(&show).zip(self.items.iter().map(&show));
        pairs.find(|(theirs, own)| theirs != own).map_or(Ok(()), |(theirs, own)| {
            Err(Error::invalid(format_args!(
                "{name} has {theirs}, where this one has {own}: all must run the same dataflow, \
                 with the same connectors"
            )))
        })
    }
}

/// Lists the names, kinds and types of an operator's states.
pub(super) fn describe_states(declarations: &Declarations) -> String {
    let states = declarations.openings.iter().map(|opening| {
        let state = &opening.descriptor;
        let schemas = [&state.key, &state.namespace, &state.map_key, &state.value];
        let schemas: Vec<_> = schemas.into_iter().flatten().map(ToString::to_string).collect();
        let ttl = opening.ttl.map(|ttl| format!(" with {ttl:?}")).unwrap_or_default();
        format!("{:?}: {} of {}{ttl}", state.name, state.kind, schemas.join(", "))
    });
    states.collect::<Vec<_>>().join("; ")
}
