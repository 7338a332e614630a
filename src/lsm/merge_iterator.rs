//! Merges sorted runs, holding one block of each. Lookups, compaction and restore all use it.

use std::cmp::Ordering;
use std::collections::binary_heap::{BinaryHeap, PeekMut};
use std::ops::ControlFlow;

use super::table::RunCursor;
use crate::Result;
use crate::format::sort::sort_prefix;
use crate::store::Change;

#[derive(Default)]
pub(super) struct MergeIterator<'a> {
    heap: BinaryHeap<Box<Input<'a>>>,
    /// The collection of the latest clear, and the rank of the run that has it. Collections do not
    /// nest, so no other clear can cover a key.
    cleared: (Vec<u8>, usize),
    /// It ends at the first key that does not start with this, before that key's value is read.
    key_prefix: Option<&'a [u8]>,
}

struct Input<'a> {
    cursor: RunCursor<'a>,
    /// The run's index in its key group. Higher is newer.
    rank: usize,
    /// Of the current key.
    prefix: u128,
}

impl<'a> MergeIterator<'a> {
    pub fn within(key_prefix: &'a [u8]) -> Self {
        Self { key_prefix: Some(key_prefix), ..Self::default() }
    }

    pub fn add_run(&mut self, rank: usize, cursor: Option<RunCursor<'a>>) {
        self.heap.extend(
            cursor
                .map(|cursor| Box::new(Input { prefix: sort_prefix(cursor.key()), cursor, rank })),
        );
    }

    /// Notes a clear that the cursors start after.
    pub fn add_clear(&mut self, collection: &[u8], rank: usize) {
        self.cleared = (collection.to_vec(), rank);
    }

    /// Visits, in key order, the changes that one run in place of all would hold. If the oldest is
    /// a base, the puts among them are the state.
    pub fn try_for_each(
        mut self,
        mut visit: impl FnMut(Change) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        let (mut last_key, mut last_prefix, (mut cleared, mut cleared_by)) =
            (Vec::new(), 0, self.cleared);
        while let Some(mut input) = self.heap.peek_mut() {
            let (key, rank) = (input.cursor.key(), input.rank);
            if self.key_prefix.is_some_and(|prefix| !key.starts_with(prefix)) {
                break;
            }
            let is_overwritten = input.prefix == last_prefix && key == last_key;
            if !is_overwritten && !(rank < cleared_by && key.starts_with(&cleared)) {
                last_key.clear();
                crate::short::append(&mut last_key, key);
                last_prefix = input.prefix;
                let change = input.cursor.read_change()?;
                if let Change::Clear(collection) = change {
                    collection.clone_into(&mut cleared);
                    cleared_by = rank;
                }
                if visit(change)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
            match input.cursor.advance()? {
                true => input.prefix = sort_prefix(input.cursor.key()),
                false => drop(PeekMut::pop(input)),
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}

/// The greatest input has the least key, and among equal keys the newest run.
impl Ord for Input<'_> {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        (other.prefix.cmp(&self.prefix))
            .then_with(|| other.cursor.key().cmp(self.cursor.key()))
            .then(self.rank.cmp(&other.rank))
    }
}

impl PartialOrd for Input<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Input<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Input<'_> {}
