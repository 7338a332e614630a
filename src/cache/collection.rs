//! Collections of named entries. A small one is packed whole into its record; a large one is an
//! overlay on the store, so that no operation on one entry depends on its size.

use std::ops::{ControlFlow, Range};

use super::{CollectionRef, Entries, Visit};
use crate::Result;
use crate::cache::working_set::{Found, Overlay, Record, RecordKind, WriteSequence};
use crate::format::{SequenceNumber, record};
use crate::store::Change;

pub(super) const MOST_PACKED_BYTES: usize = 4 << 10;
/// How much of a large collection's start is kept in memory: more than a reader's first page.
const MIN_LOADED_ENTRIES: usize = 33;
const MAX_LOADED_BYTES: usize = 256 << 10;

impl Entries {
    pub fn entry(&mut self, at: CollectionRef, name: &[u8]) -> Result<Option<&[u8]>> {
        let found = self.load(at, false)?;
        if self.resident_entry(found, name).is_none() {
            let value = self.tree.get(at.group, &[at.collection, name].concat())?;
            self.misses += 1;
            self.work += name.len() + value.as_ref().map_or(0, Vec::len);
            self.set.edit_overlay(found, |overlay| _ = overlay.write(name, value.as_deref(), 0));
        }
        Ok(self.resident_entry(found, name).flatten())
    }

    pub(super) fn resident_entry(&self, found: Found, name: &[u8]) -> Option<Option<&[u8]>> {
        let Some(record) = self.set.get(found) else { return (!self.set.partial).then_some(None) };
        match record.kind {
            RecordKind::Value => Some(Some(record.body)),
            RecordKind::Overlay => {
                let overlay = self.set.overlay(record);
                overlay
                    .get(name)
                    .map(|cell| cell.value())
                    .or(overlay.is_complete_at(name).then_some(None))
            }
            _ => Some(packed(record.body).find(|entry| entry.0 == name).map(|entry| entry.1)),
        }
    }

    /// Sets an entry, or deletes it.
    pub fn write_entry(
        &mut self,
        at: CollectionRef,
        name: &[u8],
        value: Option<&[u8]>,
    ) -> Result<()> {
        self.write(at, name, value, false)
    }

    #[inline]
    pub(super) fn write(
        &mut self,
        at: CollectionRef,
        name: &[u8],
        value: Option<&[u8]>,
        is_last: bool,
    ) -> Result<()> {
        let found = self.load(at, false)?;
        if value.is_none() && self.resident_entry(found, name) == Some(None) {
            return Ok(());
        }
        let sequence = self.write_buffer.sequence();
        let previous_write = self.edit(found, at.collection, name, value, sequence, is_last)?;
        let change = value.map_or(Change::Delete(name), |value| Change::Put(name, value));
        // The entry that it replaces is taken to be as large as this one.
        let dead = at.collection.len() + name.len() + value.map_or(0, <[u8]>::len);
        self.log(
            at.group,
            at.collection,
            change,
            if previous_write == Some(sequence) { dead } else { 0 },
        );
        Ok(())
    }

    /// Changes an entry in memory. If it was there, says when it may last have been written.
    #[inline]
    pub(super) fn edit(
        &mut self,
        mut found: Found,
        collection: &[u8],
        name: &[u8],
        value: Option<&[u8]>,
        sequence: SequenceNumber,
        is_last: bool,
    ) -> Result<Option<SequenceNumber>> {
        let written = WriteSequence::new(sequence, 0);
        let old =
            self.set.get(found).unwrap_or(Record { kind: RecordKind::EMPTY, written, body: &[] });
        if let RecordKind::Packed(count) = old.kind {
            let end = old.body.len();
            let range = if is_last { end..end } else { place_of(old.body, name) };
            let previous_write = (!range.is_empty()).then_some(old.written.sequence());
            let count = count + u8::from(value.is_some()) - u8::from(!range.is_empty());
            let len = end - range.len() + value.map_or(0, |value| name.len() + value.len());
            if value.is_none() || count <= RecordKind::MOST_PACKED && len <= MOST_PACKED_BYTES {
                self.scratch.clear();
                if let Some(value) = value {
                    record::push(&mut self.scratch, &[], Change::Put(name, value));
                }
                let logged = old.written.logged_in(sequence).unwrap_or(0);
                let written =
                    WriteSequence::new(sequence, logged + collection.len() + self.scratch.len());
                let new = Record { kind: RecordKind::Packed(count), written, body: &self.scratch };
                self.set.splice(&mut found, collection, range, new)?;
                return Ok(previous_write);
            }
            let mut overlay = Overlay::whole(old.written.sequence());
            for (name, value) in packed(old.body) {
                overlay.write(name, Some(value), old.written.sequence());
            }
            self.set.set_overlay(&mut found, collection, overlay, written)?;
        }
        let (mut previous_write, mut emptied) = (None, false);
        self.set.edit_overlay(found, |overlay| {
            previous_write = overlay.write(name, value, sequence);
            emptied = overlay.is_whole() && overlay.is_empty();
        });
        if emptied {
            self.set.set(
                &mut found,
                collection,
                Record { kind: RecordKind::EMPTY, written, body: &[] },
            )?;
        }
        Ok(previous_write)
    }

    /// Visits a collection's entries in order, starting at the name `from`.
    #[inline]
    pub fn scan(&mut self, at: CollectionRef, from: &[u8], mut visit: impl Visit) -> Result<()> {
        let found = self.load(at, false)?;
        if from.is_empty() && self.set.partial {
            self.load_first_entries(at, found)?;
        }
        match self.set.get(found) {
            None => Ok(()),
            Some(record) if record.kind == RecordKind::Overlay => {
                let overlay = self.set.overlay(record);
                self.misses += u64::from(!overlay.is_whole());
                self.scan_overlay(at, overlay, from, visit)
            }
            Some(record) => {
                let is_early = |entry: &(&[u8], _)| !from.is_empty() && entry.0 < from;
                for (name, value) in packed(record.body).skip_while(is_early) {
                    if visit(name, value)?.is_break() {
                        break;
                    }
                }
                Ok(())
            }
        }
    }

    /// Brings a large collection's first entries into its overlay. Otherwise a program that takes
    /// them one by one would step over the tombstones of all that it has taken, each time.
    #[cold]
    fn load_first_entries(&mut self, at: CollectionRef, found: Found) -> Result<()> {
        let Some(record) = self.set.get(found).filter(|record| record.kind == RecordKind::Overlay)
        else {
            return Ok(());
        };
        let overlay = self.set.overlay(record);
        let Some(from) = overlay.get_complete_end() else { return Ok(()) };
        let mut bytes = 0;
        let mut is_enough = |count: usize, len: usize| {
            bytes += len;
            count >= MIN_LOADED_ENTRIES || bytes > MAX_LOADED_BYTES
        };
        let complete = overlay.range(&[]).take_while(|(name, _)| *name < from).enumerate();
        if complete
            .into_iter()
            .any(|(count, (_, cell))| is_enough(count, cell.value().map_or(0, <[u8]>::len)))
        {
            return Ok(());
        }
        let (mut entries, mut end, mut is_full) = (Vec::new(), None, false);
        self.scan_overlay(at, overlay, from, |name: &[u8], value: &[u8]| {
            if is_full {
                end = Some(name.to_vec());
                return Ok(ControlFlow::Break(()));
            }
            is_full = is_enough(entries.len(), value.len());
            entries.push((name.to_vec(), value.to_vec()));
            Ok(ControlFlow::Continue(()))
        })?;
        self.misses += 1;
        self.work += entries.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>();
        self.set.edit_overlay(found, |overlay| overlay.extend_complete(&entries, end.as_deref()));
        Ok(())
    }

    /// A flush may be changing the tree meanwhile, but only entries that the overlay hides.
    fn scan_overlay(
        &self,
        at: CollectionRef,
        overlay: &Overlay,
        from: &[u8],
        mut visit: impl Visit,
    ) -> Result<()> {
        let mut cells = overlay.range(from).peekable();
        let mut outcome = Ok(ControlFlow::Continue(()));
        let mut offer = |name: &[u8], value: Option<&[u8]>| {
            if let (Ok(ControlFlow::Continue(())), Some(value)) = (&outcome, value) {
                outcome = visit(name, value);
            }
            outcome.as_ref().map_or(ControlFlow::Break(()), |flow| *flow)
        };
        if let Some(end) = overlay.get_complete_end() {
            let mut complete = std::iter::from_fn(|| cells.next_if(|cell| cell.0 < end));
            if complete.try_for_each(|(name, cell)| offer(name, cell.value())).is_continue() {
                let from = [at.collection, from.max(end)].concat();
                self.tree.scan(at.group, at.collection, &from, |key, value| {
                    let name = &key[at.collection.len()..];
                    while let Some((earlier, cell)) = cells.next_if(|cell| cell.0 < name) {
                        offer(earlier, cell.value())?;
                    }
                    let cell = cells.next_if(|cell| cell.0 == name);
                    offer(name, cell.map_or(Some(value), |(_, cell)| cell.value()))
                })?;
            }
        }
        let _ = cells.try_for_each(|(name, cell)| offer(name, cell.value()));
        outcome.map(drop)
    }
}

#[inline]
fn packed(body: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    record::iter(body).filter_map(Change::entry)
}

/// Where an entry is in a packed body, or the empty range where it would go.
fn place_of(body: &[u8], name: &[u8]) -> Range<usize> {
    let mut rest = body;
    loop {
        let start = body.len() - rest.len();
        match record::pop(&mut rest).map(|entry| entry.key().cmp(name)) {
            Some(std::cmp::Ordering::Less) => {}
            Some(std::cmp::Ordering::Equal) => return start..body.len() - rest.len(),
            _ => return start..start,
        }
    }
}
