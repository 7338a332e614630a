//! A backend's keyed state as bytes: three mutations, and reads through the working set.
//!
//! Every mutation goes to the write buffer and to the working set. A collection leaves the working
//! set only once the store has its last write, so what is not in memory is right in the store. Only
//! the delete of an expired entry may skip memory, since no reader would return that.

mod appends;
mod collection;
mod cursor;
mod misses;
mod value;
pub(crate) mod working_set;

use std::ops::ControlFlow;
use std::sync::Arc;

use appends::Appends;
pub(crate) use cursor::{StoreCursor, Stored};

use crate::Result;
use crate::cache::working_set::{Found, Overlay, Record, RecordKind, WorkingSet, WriteSequence};
use crate::changelog::WriteBuffer;
use crate::format::{BackendId, RESTORED, record};
use crate::key_group::{Group, Groups};
use crate::lsm::Tree;
use crate::store::Change;

/// What an access adds to [`Entries::work`] besides its bytes.
const ACCESS_WORK: usize = 16;

pub(crate) struct Entries {
    pub set: WorkingSet,
    pub write_buffer: WriteBuffer,
    pub groups: Groups,
    pub tree: Arc<Tree>,
    /// About how many bytes have been handled since the last maintenance.
    pub work: usize,
    pub lookups: u64,
    pub misses: u64,
    appends: Appends,
    scratch: Vec<u8>,
}

/// A collection and its key group.
#[derive(Clone, Copy)]
pub(crate) struct CollectionRef<'a> {
    pub group: Group,
    pub collection: &'a [u8],
}

impl Entries {
    pub fn new(backend: BackendId, groups: Groups, tree: Arc<Tree>) -> Self {
        let (set, write_buffer) =
            (WorkingSet::default(), WriteBuffer::new(backend, groups.clone()));
        Self {
            set,
            write_buffer,
            groups,
            tree,
            work: 0,
            lookups: 0,
            misses: 0,
            appends: Appends::default(),
            scratch: Vec::new(),
        }
    }

    /// Looks only in memory, which is enough for a write that needs no old value.
    #[inline(always)]
    pub fn find(&mut self, at: CollectionRef) -> Result<Found> {
        self.catch_up()?;
        self.count_lookup();
        Ok(self.set.find(at.collection))
    }

    #[inline(always)]
    fn count_lookup(&mut self) {
        self.lookups += 1;
        self.work += ACCESS_WORK;
    }

    /// Whether only the store can say what the collection holds.
    #[inline]
    fn is_miss(&self, found: Found) -> bool {
        !found.is_resident() && self.set.partial
    }

    /// Whether the collection is in memory, or its group has any table that may have to be read.
    pub fn may_have_collection(&self, at: CollectionRef) -> bool {
        self.set.peek(at.collection).is_resident()
            || self.set.partial && self.tree.has_group(at.group)
    }

    /// Removes a whole collection, or with `is_value` a value, without reading it.
    #[inline]
    pub fn remove(&mut self, at: CollectionRef, mut found: Found, is_value: bool) -> Result<()> {
        let old = self.set.get(found);
        if old.map_or(!self.set.partial, |old| old.kind == RecordKind::EMPTY) {
            return Ok(());
        }
        let sequence = self.write_buffer.sequence();
        let dead = match old {
            Some(old) if old.kind == RecordKind::Overlay => usize::MAX,
            Some(Record { kind: RecordKind::Packed(_), written, .. }) => {
                written.logged_in(sequence).unwrap_or(0)
            }
            Some(old) if old.written.sequence() == sequence => at.collection.len() + old.body.len(),
            _ => 0,
        };
        let empty =
            Record { kind: RecordKind::EMPTY, written: WriteSequence::new(sequence, 0), body: &[] };
        self.set.set(&mut found, at.collection, empty)?;
        let change =
            if is_value { Change::Delete(at.collection) } else { Change::Clear(at.collection) };
        let retracted = if dead > 0 && !is_value {
            self.write_buffer.retract(at.group, at.collection)
        } else {
            0
        };
        self.log(at.group, &[], change, dead.saturating_sub(retracted));
        Ok(())
    }

    /// What memory knows of an entry, without counting as a use. `None` if the store has to be
    /// asked.
    pub fn resident(&self, at: CollectionRef, name: &[u8]) -> Option<Option<&[u8]>> {
        self.resident_entry(self.set.peek(at.collection), name)
    }

    /// Deletes an entry that no reader would return anyway. If it is not in memory it stays out,
    /// so that cleanup does not push the working set out.
    pub fn discard(&mut self, at: CollectionRef, name: &[u8]) -> Result<()> {
        match self.resident(at, name) {
            None => _ = self.log(at.group, at.collection, Change::Delete(name), 0),
            Some(_) if name.is_empty() => self.remove(at, self.set.peek(at.collection), true)?,
            Some(_) => self.write_entry(at, name, None)?,
        }
        Ok(())
    }

    /// Sets the entry that a whole key names, whatever kind of state it is.
    pub fn put(&mut self, group: Group, key: &[u8], value: &[u8]) -> Result<()> {
        let (collection, name) = record::split_key(key);
        let at = CollectionRef { group, collection };
        if name.is_empty() {
            let found = self.find(at)?;
            self.put_value(at, found, value)
        } else {
            self.write_entry(at, name, Some(value))
        }
    }

    /// Adds a restored entry, in key order, without logging it.
    #[inline]
    pub fn restore(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let (collection, name) = record::split_key(key);
        self.work += key.len() + value.len();
        if name.is_empty() {
            let record = Record {
                kind: RecordKind::Value,
                written: WriteSequence::new(RESTORED, 0),
                body: value,
            };
            return self.set.insert(collection, record);
        }
        self.edit(self.set.peek(collection), collection, name, Some(value), RESTORED, true)
            .map(drop)
    }

    /// Leaves the rest of a restore, from `key` on, to the store.
    pub fn stop_restoring(&mut self, key: &[u8]) -> Result<()> {
        self.set.partial = true;
        let collection = record::split_key(key).0;
        let mut found = self.set.peek(collection);
        if found.is_resident() {
            self.set.set_overlay(
                &mut found,
                collection,
                Overlay::partial(),
                WriteSequence::STORED,
            )?;
        }
        Ok(())
    }

    #[inline]
    fn log(&mut self, group: Group, prefix: &[u8], change: Change, dead: usize) -> usize {
        let before = self.write_buffer.bytes();
        let end = self.write_buffer.push(group, prefix, change, dead);
        self.work += self.write_buffer.bytes() - before;
        end
    }
}

/// Receives entries by name, and says whether to go on.
pub(crate) trait Visit: FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>> {}
impl<F: FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>> Visit for F {}
