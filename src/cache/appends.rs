//! Appends that are in the log and not yet in memory.
//!
//! An append reads nothing, so it need not wait for its list to arrive in the processor's cache.
//! A few are gathered, and their lists are then loaded together. A lookup
//! [catches up](Entries::catch_up) first. So does maintenance: were a list evicted, an append that
//! waits would become all of it.

use std::ops::Range;

use super::{CollectionRef, Entries};
use crate::cache::working_set::Found;
use crate::format::SequenceNumber;
use crate::store::Change;
use crate::{Result, short};

/// About as many cache misses as a processor can have under way.
const MOST_WAITING: usize = 16;
/// Copying a longer element once more costs as much as the miss.
const LONGEST_ELEMENT: usize = 1 << 10;

#[derive(Default)]
pub(super) struct Appends {
    bytes: Vec<u8>,
    waiting: Vec<Append>,
}

struct Append {
    collection: Range<usize>,
    name: Range<usize>,
    value: Range<usize>,
    /// Of the write batch that logs it.
    sequence: SequenceNumber,
    /// What a prefetch knows of its list so far.
    found: Found,
}

impl Entries {
    /// Adds an entry whose name is above all others.
    #[inline]
    pub fn append_entry(&mut self, at: CollectionRef, name: &[u8], value: &[u8]) -> Result<()> {
        // Beyond memory the list may have to be read, and that can fail.
        if self.set.partial || value.len() > LONGEST_ELEMENT {
            return self.write(at, name, Some(value), true);
        }
        if self.appends.waiting.len() == MOST_WAITING {
            self.apply_appends()?;
        }
        let found = self.set.prefetch_index(at.collection);
        let Appends { bytes, waiting } = &mut self.appends;
        let mut keep = |part: &[u8]| {
            short::append(bytes, part);
            bytes.len() - part.len()..bytes.len()
        };
        waiting.push(Append {
            collection: keep(at.collection),
            name: keep(name),
            value: keep(value),
            sequence: self.write_buffer.sequence(),
            found,
        });
        self.count_lookup();
        self.log(at.group, at.collection, Change::Put(name, value), 0);
        Ok(())
    }

    /// Brings the working set up to the log.
    #[inline(always)]
    pub fn catch_up(&mut self) -> Result<()> {
        if self.appends.waiting.is_empty() { Ok(()) } else { self.apply_appends() }
    }

    /// After an error the rest still waits, so no read gets past it.
    #[inline(never)]
    fn apply_appends(&mut self) -> Result<()> {
        debug_assert!(!self.set.partial);
        let Appends { mut bytes, mut waiting } = std::mem::take(&mut self.appends);
        waiting.iter_mut().for_each(|append| self.set.prefetch_record(&mut append.found));
        waiting.iter().for_each(|append| _ = self.set.prefetch_rest(append.found));
        let mut applied = 0;
        let outcome = waiting.iter().try_for_each(|append| {
            let [collection, name, value] =
                [&append.collection, &append.name, &append.value].map(|part| &bytes[part.clone()]);
            let found = self.set.peek(collection);
            self.edit(found, collection, name, Some(value), append.sequence, true)?;
            applied += 1;
            Ok(())
        });
        waiting.drain(..applied);
        if waiting.is_empty() {
            bytes.clear();
        }
        self.appends = Appends { bytes, waiting };
        outcome
    }
}
