//! The size of each keyed state, from the metadata of its tables.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::StateSize;
use crate::format::Counts;
use crate::lsm::Tree;

/// Adds up the subtasks of each operator.
pub(super) fn measure(trees: &[Arc<Tree>]) -> Vec<StateSize> {
    let mut states = BTreeMap::<_, Counts>::new();
    for tree in trees {
        let (mut counts, catalog) =
            (tree.get_version().count_by_state(), tree.catalog.lock().clone());
        for descriptor in catalog.iter().map(|state| &state.descriptor) {
            let total =
                states.entry((tree.operator.to_string(), descriptor.name.clone())).or_default();
            *total += counts.remove(&descriptor.id()).unwrap_or_default();
        }
    }
    let to_size = |((operator, state), counts): (_, Counts)| StateSize {
        operator,
        state,
        bytes: counts.raw_bytes,
        entries: counts.puts,
    };
    states.into_iter().map(to_size).collect()
}
