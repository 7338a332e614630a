//! Walks all of one state in the store, a page at a time, past the working set.

use std::ops::{Bound, ControlFlow};

use super::Entries;
use crate::Result;
use crate::format::record::{self, StateId};
use crate::key_group::{Group, Groups};
use crate::store::prefix_end;

const PAGE_BYTES: usize = 256 << 10;
/// What a key group with nothing in it counts for, in entries, since asking the store takes time.
const SEEK_COST: usize = 8;

pub(crate) struct StoreCursor {
    state: StateId,
    /// Those that are not finished.
    groups: Groups,
    from: Vec<u8>,
}

/// An entry as the store had it.
pub(crate) struct Stored {
    pub group: Group,
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

impl StoreCursor {
    pub fn new(state: StateId, groups: Groups) -> Self {
        Self { state, groups, from: Vec::new() }
    }

    pub fn is_finished(&self) -> bool {
        self.groups.is_empty()
    }

    /// Looks at about `effort` entries, and returns those that `is_selected` accepts.
    pub fn page(
        &mut self,
        entries: &Entries,
        mut effort: usize,
        mut is_selected: impl FnMut(&[u8], &[u8]) -> bool,
    ) -> Result<Vec<Stored>> {
        let (mut page, mut bytes) = (Vec::new(), 0);
        while effort > 0 && !self.is_finished() {
            let (group, mut resume) = (self.groups.start, None);
            entries.tree.scan(group, &self.state, &self.from, |key, value| {
                if effort == 0 {
                    resume = Some(key.to_vec());
                    return ControlFlow::Break(());
                }
                if is_selected(key, value) {
                    page.push(Stored { group, key: key.to_vec(), value: value.to_vec() });
                }
                bytes += key.len() + value.len();
                effort = if bytes > PAGE_BYTES { 0 } else { effort - 1 };
                ControlFlow::Continue(())
            })?;
            self.groups.start += Group::from(resume.is_none());
            self.from = resume.unwrap_or_default();
            effort = effort.saturating_sub(SEEK_COST);
        }
        Ok(page)
    }

    /// Jumps over the rest of `collection`, if that is where the cursor is.
    pub fn skip(&mut self, collection: &[u8]) {
        if record::split_key(&self.from).0 == collection
            && let Bound::Excluded(end) = prefix_end(collection)
        {
            self.from = end;
        }
    }
}
