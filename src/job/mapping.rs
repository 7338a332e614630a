//! What to do with restored state that the program does not open under its stored name, and the
//! check of a checkpoint against the states that the program declares. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::backend::{Core, Declarations, RESERVED_PREFIX};
use crate::format::{Items, unopened_operator_error};
use crate::recovery::RestoredCheckpoint;
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Action {
    Rename(String),
    Drop,
    Keep,
}

/// Every action has an effect only once, so it may stay in the program. That holds because a name
/// that is dropped or renamed away cannot be opened.
#[derive(Clone, Debug, Default)]
pub(crate) struct StateMapping {
    pub(super) operators: BTreeMap<String, Action>,
    /// By the operator's name after any renaming, and the state's.
    pub(super) states: BTreeMap<String, BTreeMap<String, Action>>,
    pub(super) keeps_unopened: bool,
    /// For a job that runs only once, and so cannot erase its new state at a second start.
    pub(super) allows_reuse: bool,
}

/// How much of the program a list of declarations describes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Coverage {
    /// Some states of some operators.
    Partial,
    /// All states of some operators.
    #[cfg_attr(not(feature = "timely"), expect(dead_code))]
    WholeOperators,
    /// All states of all operators.
    WholeJob,
}

impl StateMapping {
    /// Refuses new names that are invalid or that another action also uses.
    pub(super) fn check(&self) -> Result<()> {
        for actions in self.states.values().chain([&self.operators]) {
            let mut new_names = BTreeSet::new();
            for (name, action) in actions {
                let Action::Rename(new_name) = action else { continue };
                crate::state::check_name(new_name)?;
                if !new_names.insert(new_name) || is_retired(actions.get(new_name)) {
                    return Err(Error::invalid(format_args!(
                        "{name:?} is renamed to {new_name:?}, which is itself renamed, dropped or \
                         the new name of another: rename each old name to its final one"
                    )));
                }
            }
        }
        Ok(())
    }

    /// Refuses to open an operator whose state would be erased or moved away at every start.
    pub(super) fn check_operator_name(&self, operator: &str) -> Result<()> {
        if self.allows_reuse || !is_retired(self.operators.get(operator)) {
            return Ok(());
        }
        Err(Error::invalid(format_args!(
            "operator {operator:?} is dropped or renamed, and also opened, which would lose its \
             state at every start: remove that call, or open an operator with another name"
        )))
    }

    /// Drops and renames the operators of `checkpoint`.
    pub(super) fn apply_to_checkpoint(&self, checkpoint: &mut RestoredCheckpoint) -> Result<()> {
        checkpoint
            .parts
            .retain(|part| self.operators.get(&*part.partition.operator) != Some(&Action::Drop));
        for (name, action) in &self.operators {
            if let Action::Rename(new_name) = action {
                checkpoint.rename_operator(name, new_name)?;
            }
        }
        for (operator, actions) in &self.states {
            let stored =
                || checkpoint.parts_of(operator).flat_map(|part| part.partition.descriptors());
            for (name, action) in actions {
                if let Action::Rename(new_name) = action
                    && [name, new_name].iter().all(|n| stored().any(|state| state.name == **n))
                {
                    return Err(Error::incompatible(format_args!(
                        "operator {operator:?}: state {name:?} cannot be renamed to {new_name:?}, \
                         which exists too"
                    )));
                }
            }
        }
        Ok(())
    }

    pub(super) fn has_renames(&self) -> bool {
        let mut actions = self.states.values().chain([&self.operators]).flat_map(BTreeMap::values);
        actions.any(|action| matches!(action, Action::Rename(_)))
    }

    pub(super) fn changes_states_of(&self, operator: &str) -> bool {
        self.states.get(operator).is_some_and(|states| states.values().any(|a| *a != Action::Keep))
    }

    /// Drops and renames the states of a backend that has none open yet. It blocks.
    pub(super) fn apply_to_backend(&self, operator: &str, core: &mut Core) -> Result<()> {
        for (name, action) in self.states.get(operator).into_iter().flatten() {
            match action {
                Action::Rename(new_name) => core.rename_state(name, new_name)?,
                Action::Drop => core.drop_state(name)?,
                Action::Keep => continue,
            }
            if !self.allows_reuse {
                core.retire_state_name(name);
            }
        }
        Ok(())
    }

    /// The operators of `checkpoint` that checkpoints go on holding if no process opens them.
    pub(super) fn kept_operators(&self, checkpoint: &RestoredCheckpoint) -> BTreeSet<Arc<str>> {
        let operators = checkpoint.parts.iter().map(|part| &part.partition.operator);
        let is_kept = |operator: &&Arc<str>| {
            self.keeps_unopened
                || self.operators.get(&***operator) == Some(&Action::Keep)
                || operator.starts_with(RESERVED_PREFIX)
                || checkpoint.parts_of(operator).all(|p| p.partition.descriptors().next().is_none())
        };
        operators.filter(is_kept).cloned().collect()
    }

    /// Refuses declarations that open a name which is dropped or renamed.
    pub(super) fn check_names(&self, declared: &[(String, Declarations)]) -> Result<()> {
        for (operator, declarations) in declared {
            self.check_operator_name(operator)?;
            let mut names = declarations.openings.iter().map(|opening| &opening.descriptor.name);
            if let Some(name) = names.find(|name| is_retired(self.get_action(operator, name))) {
                let cause = crate::backend::retired_state_error(name);
                return Err(cause.context(format_args!("operator {operator:?}")));
            }
        }
        Ok(())
    }

    /// Returns the states of `operator` that [`Self::check_checkpoint`] accepts, unless that is any.
    pub(super) fn list_accepted_states(
        &self,
        operator: &str,
        declared: &[(String, Declarations)],
        coverage: Coverage,
    ) -> Option<Vec<String>> {
        let mut own = declared.iter().filter(|(name, _)| name == operator).peekable();
        own.peek().filter(|_| coverage != Coverage::Partial && !self.keeps_unopened)?;
        let opened = own.flat_map(|(_, it)| &it.openings).map(|opening| &opening.descriptor.name);
        // Those that are dropped or renamed have a refusal of their own.
        let mapped = self.states.get(operator).into_iter().flat_map(BTreeMap::keys);
        Some(opened.chain(mapped).cloned().collect())
    }

    /// Refuses an `checkpoint`, to which this mapping is applied, that the `declared` states cannot
    /// restore, or that holds state which they would leave out.
    pub(super) fn check_checkpoint(
        &self,
        checkpoint: &RestoredCheckpoint,
        declared: &[(String, Declarations)],
        coverage: Coverage,
    ) -> Result<()> {
        let kept = self.kept_operators(checkpoint);
        for partition in checkpoint.parts.iter().map(|part| &part.partition) {
            let operator = &*partition.operator;
            let own = || declared.iter().filter(|(name, _)| name == operator).map(|(_, it)| it);
            if own().next().is_none() {
                if coverage == Coverage::WholeJob && !kept.contains(operator) {
                    return Err(unopened_operator_error(operator));
                }
                continue;
            }
            let keyed = partition.keyed.iter().map(|state| (&state.descriptor, true));
            let operator_states = partition.operator_states.iter().map(|state| {
                (&state.descriptor, !matches!(&state.items, Items::Inline(all) if all.is_empty()))
            });
            for (stored, has_items) in keyed.chain(operator_states) {
                let action = self.get_action(operator, &stored.name);
                let name = match action {
                    Some(Action::Drop) => continue,
                    Some(Action::Rename(new_name)) => new_name,
                    Some(Action::Keep) | None => &stored.name,
                };
                let may_stay_unopened = coverage == Coverage::Partial
                    || self.keeps_unopened
                    || action == Some(&Action::Keep)
                    || name.starts_with(RESERVED_PREFIX)
                    || !has_items;
                match own().find_map(|declarations| declarations.find(name)) {
                    Some(opening) => opening.check_restorable(stored, has_items),
                    None if may_stay_unopened => Ok(()),
                    None => Err(Error::incompatible(format_args!(
                        "state {name:?} is stored, and nothing opens it: open or declare it, or \
                         rename, drop or keep it, with `JobBuilder::declare`, `rename_state`, \
                         `drop_state` or `keep_state`"
                    ))),
                }
                .map_err(|cause| cause.context(format_args!("operator {operator:?}")))?;
            }
        }
        Ok(())
    }

    fn get_action(&self, operator: &str, state: &str) -> Option<&Action> {
        self.states.get(operator)?.get(state)
    }
}

fn is_retired(action: Option<&Action>) -> bool {
    matches!(action, Some(Action::Drop | Action::Rename(_)))
}
