//! State that belongs to a subtask and not to a key. It is in memory, and whole in each marker.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::Opening;
use crate::format::{Descriptor, Items, OperatorState, Partition, StateKind};
use crate::{Error, Result, Subtask};

/// The most bytes that one operator state of one subtask may have: 256 MiB.
pub const MAX_OPERATOR_STATE_BYTES: usize = 256 << 20;
/// What an item counts for besides its bytes, so that empty ones are bounded too.
const ITEM_OVERHEAD: usize = size_of::<Bytes>();

#[derive(Default)]
pub(crate) struct OperatorStates {
    open: Vec<OperatorContent>,
    unopened: Vec<Restored>,
    /// Since the last marker.
    pub(super) changed: bool,
}

pub(crate) struct OperatorContent {
    descriptor: Arc<Descriptor>,
    /// A marker shares this allocation, by which the writer sees that nothing has changed. For a
    /// broadcast state it is made from `map` when a marker needs it.
    pub items: Arc<Vec<Bytes>>,
    /// Its order does not depend on the hasher, so the same changes give the same marker.
    pub map: IndexMap<Bytes, Bytes, RandomState>,
    map_changed: bool,
    bytes: usize,
}

/// All that the old subtasks had of one state and type.
struct Restored {
    descriptor: Arc<Descriptor>,
    all: Vec<Bytes>,
    /// This subtask's part. It is what stays in checkpoints if the state is not opened.
    share: Arc<Vec<Bytes>>,
}

impl OperatorStates {
    /// `old` are all partitions of the operator, in the order of their subtasks.
    pub(super) fn restore(old: &[&Partition], subtask: Subtask) -> Self {
        let mut unopened: Vec<Restored> = Vec::new();
        for partition in old {
            for OperatorState { descriptor, items } in &partition.operator_states {
                let Items::Inline(items) = items else { continue };
                let known = unopened.iter().position(|state| state.descriptor == *descriptor);
                let index = known.unwrap_or_else(|| {
                    let (descriptor, share) = (descriptor.clone(), Arc::default());
                    unopened.push(Restored { descriptor, all: Vec::new(), share });
                    unopened.len() - 1
                });
                unopened[index].all.extend_from_slice(items);
                if partition.subtask == subtask {
                    unopened[index].share = items.clone();
                }
            }
        }
        if old.first().is_some_and(|partition| partition.subtask.count != subtask.count) {
            for Restored { descriptor, all, share } in &mut unopened {
                let (index, count) = (subtask.index as usize, subtask.count as usize);
                *share = Arc::new(match descriptor.kind {
                    StateKind::Broadcast => all.iter().filter(|_| index == 0).cloned().collect(),
                    _ => all[(index * all.len()).div_ceil(count)
                        ..((index + 1) * all.len()).div_ceil(count)]
                        .to_vec(),
                });
            }
        }
        Self { open: Vec::new(), unopened, changed: false }
    }

    pub(super) fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Descriptor> {
        let open = self.open.iter().map(|state| &*state.descriptor);
        let all = open.chain(self.unopened.iter().map(|state| &*state.descriptor));
        all.filter(move |descriptor| descriptor.name == name)
    }

    /// Refuses an opening that does not fit the states that have its name.
    pub(super) fn check_compatible(&self, opening: &Opening) -> Result<()> {
        let open = self.open.iter().map(|state| (&state.descriptor, true));
        let unopened = self.unopened.iter().map(|state| (&state.descriptor, !state.all.is_empty()));
        let mut named = open.chain(unopened).filter(|(it, _)| it.name == opening.descriptor.name);
        named.try_for_each(|(stored, has_items)| opening.check_restorable(stored, has_items))
    }

    pub(super) fn rename_unopened(&mut self, name: &str, new_name: &str) {
        for state in self.unopened.iter_mut().filter(|state| state.descriptor.name == name) {
            Arc::make_mut(&mut state.descriptor).name = new_name.to_owned();
            self.changed = true;
        }
    }

    pub(super) fn is_open(&self, name: &str) -> bool {
        self.open.iter().any(|state| state.descriptor.name == name)
    }

    pub(super) fn unopened(&self) -> impl Iterator<Item = &String> {
        self.unopened.iter().map(|state| &state.descriptor.name)
    }

    pub(super) fn drop_unopened(&mut self, name: &str) {
        self.changed |= self.unopened.extract_if(.., |s| s.descriptor.name == name).count() > 0;
    }

    pub(super) fn open(&mut self, opening: &Opening) -> Result<usize> {
        let descriptor = opening.descriptor.clone();
        let Descriptor { name, kind, .. } = &*descriptor;
        if let Some(index) = self.open.iter().position(|state| state.descriptor.name == *name) {
            return opening.check_same(&self.open[index].descriptor, None).map(|()| index);
        }
        let (is_map, mut items) = (*kind == StateKind::Broadcast, Vec::<Bytes>::new());
        let stored = self.unopened.iter().filter(|state| state.descriptor.name == *name);
        for old in stored.filter(|state| !state.all.is_empty()) {
            let migration = opening.migration(&old.descriptor)?;
            let own = if *kind == StateKind::SplitList { &old.share } else { &old.all };
            for (index, item) in own.iter().enumerate() {
                if is_map && index % 2 == 0 {
                    opening.check_map_key(item)?;
                }
                items.push(match migration.filter(|_| !is_map || index % 2 == 1) {
                    Some(convert) => {
                        let mut new = Vec::new();
                        convert(item, &mut new)
                            .map_err(|e| e.context(format_args!("state {name:?}")))?;
                        new.into()
                    }
                    None => item.clone(),
                });
            }
        }
        self.unopened.retain(|state| state.descriptor.name != *name);
        let pairs = items.as_chunks::<2>().0.iter().filter(|_| is_map);
        let map = pairs.map(|[key, value]| (key.clone(), value.clone())).collect();
        let (bytes, items) = (size_of_items(&items), Arc::new(items));
        self.open.push(OperatorContent { descriptor, items, map, map_changed: false, bytes });
        Ok(self.open.len() - 1)
    }

    pub fn get(&self, index: usize) -> &OperatorContent {
        &self.open[index]
    }

    /// For a change that puts `added` in place of `removed`, unless that passes the limit.
    pub fn change<'a>(
        &mut self,
        index: usize,
        added: impl IntoIterator<Item = &'a Bytes>,
        removed: impl FnOnce(&OperatorContent) -> usize,
    ) -> Result<&mut OperatorContent> {
        let content = &mut self.open[index];
        let bytes = content.bytes.saturating_sub(removed(content)) + size_of_items(added);
        if bytes > MAX_OPERATOR_STATE_BYTES.max(content.bytes) {
            return Err(Error::invalid(format_args!(
                "state {:?} would have {bytes} bytes; the limit is {MAX_OPERATOR_STATE_BYTES}: use keyed state",
                content.descriptor.name
            )));
        }
        (content.bytes, self.changed) = (bytes, true);
        content.map_changed = content.descriptor.kind == StateKind::Broadcast;
        Ok(content)
    }

    pub(super) fn for_marker(&mut self, subtask: Subtask) -> Vec<OperatorState> {
        self.changed = false;
        let open = self.open.iter_mut().map(|content| {
            if content.descriptor.kind == StateKind::Broadcast && subtask.index != 0 {
                // All subtasks have the same, so it is stored once.
                return (&content.descriptor, Arc::<Vec<Bytes>>::default());
            }
            if std::mem::take(&mut content.map_changed) {
                let pairs =
                    content.map.iter().flat_map(|(key, value)| [key.clone(), value.clone()]);
                content.items = Arc::new(pairs.collect());
            }
            (&content.descriptor, content.items.clone())
        });
        let unopened = self.unopened.iter().map(|state| (&state.descriptor, state.share.clone()));
        let state = |(descriptor, items): (&Arc<Descriptor>, _)| OperatorState {
            descriptor: descriptor.clone(),
            items: Items::Inline(items),
        };
        open.chain(unopened).map(state).collect()
    }
}

/// Returns the items that all `partitions` have of an operator state, after any migration.
#[cfg(feature = "timely")]
pub(crate) fn read_operator_state(
    partitions: &[&Partition],
    opening: &Opening,
) -> Result<Arc<Vec<Bytes>>> {
    let mut states = OperatorStates::restore(partitions, Subtask::ONLY);
    states.open(opening).map(|index| states.get(index).items.clone())
}

impl OperatorContent {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// What a broadcast state's entry counts for, if it is there.
    pub fn entry_bytes(&self, key: &Bytes) -> usize {
        self.map.get(key).map_or(0, |value| size_of_items([key, value]))
    }
}

fn size_of_items<'a>(items: impl IntoIterator<Item = &'a Bytes>) -> usize {
    items.into_iter().map(|item| item.len() + ITEM_OVERHEAD).sum()
}
