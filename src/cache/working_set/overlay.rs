//! A large list, map or timer queue: the part of it that is in memory, in order.

use std::collections::BTreeMap;
use std::ops::Bound;

use smallvec::SmallVec;

use crate::format::SequenceNumber;

type Inline = SmallVec<u8, 24>;

/// An entry's share of a tree whose nodes are half full, as those of one filled in order are.
const ENTRY_BYTES: usize = 2 * size_of::<(Inline, Cell)>();
/// The first node.
const EMPTY_BYTES: usize = 6 * ENTRY_BYTES;

/// The entries of an overlay that was cleared, still to be freed.
pub(super) type Remains = std::collections::btree_map::IntoIter<Inline, Cell>;

/// Entries that override the store's. It has every change that the store may still lack.
#[derive(Default)]
pub(crate) struct Overlay {
    entries: BTreeMap<Inline, Cell>,
    bytes: usize,
    /// Below this name these are all the entries, and the tree is not asked. `None` if they are all.
    complete_end: Option<Inline>,
    /// Removals there need no tombstones, so the tree can be relied on again only once it has
    /// reached this sequence number.
    complete_until: SequenceNumber,
}

pub(crate) struct Cell {
    value: Option<Inline>,
    pub sequence: SequenceNumber,
}

impl Cell {
    /// `None` for a tombstone.
    pub fn value(&self) -> Option<&[u8]> {
        self.value.as_deref()
    }

    fn bytes(&self, name: &[u8]) -> usize {
        let on_heap = |bytes: &[u8]| if bytes.len() > 24 { bytes.len() + 16 } else { 0 };
        ENTRY_BYTES + on_heap(name) + self.value().map_or(0, on_heap)
    }
}

impl Overlay {
    /// For a collection that has nothing but what will be put here, as of `sequence`.
    pub fn whole(sequence: SequenceNumber) -> Self {
        Self { complete_end: None, complete_until: sequence, ..Self::partial() }
    }

    pub fn partial() -> Self {
        Self {
            entries: BTreeMap::new(),
            bytes: EMPTY_BYTES,
            complete_end: Some(Inline::new()),
            complete_until: 0,
        }
    }

    pub fn is_whole(&self) -> bool {
        self.complete_end.is_none()
    }

    /// Returns the name from which on the tree may have more entries, unless it has none.
    pub fn get_complete_end(&self) -> Option<&[u8]> {
        self.complete_end.as_deref()
    }

    /// Whether an entry `name` that is not here does not exist.
    #[inline]
    pub fn is_complete_at(&self, name: &[u8]) -> bool {
        self.get_complete_end().is_none_or(|end| name < end)
    }

    /// Whether dropping it would lose a change that the tree lacks at `flushed`, or any entry.
    pub fn is_needed(&self, flushed: SequenceNumber) -> bool {
        !self.is_empty() || self.is_whole() || self.complete_until > flushed
    }

    /// Takes in all live `entries` from the end of the complete part up to `end`, or all the rest.
    pub fn extend_complete(&mut self, entries: &[(Vec<u8>, Vec<u8>)], end: Option<&[u8]>) {
        let start = Bound::Included(self.complete_end.take().unwrap_or_default());
        self.complete_end = end.map(Inline::from);
        let range = (start, self.complete_end.clone().map_or(Bound::Unbounded, Bound::Excluded));
        for (name, tombstone) in self.entries.extract_if(range, |_, cell| cell.value.is_none()) {
            self.complete_until = self.complete_until.max(tombstone.sequence);
            self.bytes -= tombstone.bytes(&name);
        }
        for (name, value) in entries {
            if self.get(name).is_none() {
                self.write(name, Some(value), 0);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn into_remains(self) -> Remains {
        self.entries.into_iter()
    }

    pub fn get(&self, name: &[u8]) -> Option<&Cell> {
        self.entries.get(name)
    }

    pub fn range(&self, from: &[u8]) -> impl Iterator<Item = (&[u8], &Cell)> {
        let entries = self.entries.range::<[u8], _>((Bound::Included(from), Bound::Unbounded));
        entries.map(|(name, cell)| (&name[..], cell))
    }

    /// Sets or removes an entry, and returns when it was last written.
    pub fn write(
        &mut self,
        name: &[u8],
        value: Option<&[u8]>,
        sequence: SequenceNumber,
    ) -> Option<SequenceNumber> {
        let old = match value {
            None if self.is_complete_at(name) => {
                self.complete_until = sequence.max(self.complete_until);
                self.entries.remove(name)
            }
            _ => {
                let cell = Cell { value: value.map(Inline::from), sequence };
                self.bytes += cell.bytes(name);
                self.entries.insert(Inline::from(name), cell)
            }
        }?;
        self.bytes -= old.bytes(name);
        Some(old.sequence)
    }

    /// Leaves to the store all that it has, which is everything up to `flushed`.
    pub fn evict(&mut self, flushed: SequenceNumber) {
        if self.complete_until > flushed {
            return;
        }
        // What has been taken from the start of the collection stays known to be gone.
        let first = self.entries.keys().next().cloned();
        let end = first.into_iter().chain(self.complete_end.take()).min();
        self.complete_end = Some(end.unwrap_or_default());
        self.entries.retain(|name, cell| {
            self.bytes -= if cell.sequence > flushed { 0 } else { cell.bytes(name) };
            cell.sequence > flushed
        });
    }
}
