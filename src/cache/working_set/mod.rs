//! The state that a backend has in memory: a hash table from a collection to its record.
//!
//! A worker is bound by cache misses, so a record is one run of bytes that holds the key and the
//! value or small collection, and is found with one miss in the index. Records live in segments,
//! which are cleaned oldest first. That one mechanism compacts and evicts, and leaves no
//! fragmentation that the memory budget cannot see.

mod arena;
mod clean;
mod header;
mod index;
mod overlay;

use std::hash::{BuildHasher, Hasher};
use std::ops::Range;

use foldhash::fast::RandomState;
use prefetch_index::prefetch_index;

use crate::format::SequenceNumber;
use crate::{Result, short};
use arena::{Address, Arena};
pub(crate) use clean::Cleaning;
use header::{HEADER_LEN, Header, WriteSequenceMut};
pub(crate) use header::{RecordKind, WriteSequence};
use index::Index;
pub(crate) use overlay::Overlay;

/// More entries than a worker can add between two rounds of maintenance.
const FREED_AT_ONCE: usize = 1024;

#[derive(Default)]
pub(crate) struct WorkingSet {
    arena: Arena,
    index: Index,
    hasher: RandomState,
    /// A record of [`RecordKind::Overlay`] holds its place here.
    overlays: Vec<Overlay>,
    free_overlays: Vec<u32>,
    overlay_bytes: usize,
    /// Freeing a large overlay at once would stall the worker.
    remains: Vec<overlay::Remains>,
    /// What the records that hold anything would take without their spare room, and do take.
    tight_bytes: usize,
    held_bytes: usize,
    /// Bytes allocated for writes and not yet paid for by cleaning.
    debt: usize,
    /// Whether the store may have collections that are not here.
    pub partial: bool,
    /// While it has everything, a removal leaves no trace. So it may begin to rely on the store
    /// only once that has reached this sequence number.
    whole_until: SequenceNumber,
    moved: Vec<u8>,
}

/// The result of a lookup. It is valid until the next cleaning, or a write to that collection
/// through another.
#[derive(Clone, Copy, Default)]
pub(crate) struct Found {
    hash: u64,
    address: Option<Address>,
}

impl Found {
    #[inline]
    pub fn is_resident(&self) -> bool {
        self.address.is_some()
    }
}

/// A collection in memory.
#[derive(Clone, Copy)]
pub(crate) struct Record<'a> {
    pub kind: RecordKind,
    pub written: WriteSequence,
    pub body: &'a [u8],
}

impl WorkingSet {
    #[inline(always)]
    pub fn hash(&self, collection: &[u8]) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        match short::digest(collection) {
            Some(digest) => hasher.write_u128(digest),
            None => hasher.write(collection),
        }
        hasher.finish()
    }

    /// Looks a collection up without counting that as a use.
    #[inline(always)]
    pub fn peek(&self, collection: &[u8]) -> Found {
        let hash = self.hash(collection);
        let address = self.index.find(
            hash,
            #[inline(always)]
            |address| {
                let bytes = self.arena.bytes(address);
                // The header will say if the record goes on, but only after a miss of its own.
                for ahead in [64, 127] {
                    prefetch_index(bytes, ahead);
                }
                short::equal(&bytes[Header::read(bytes).key()], collection)
            },
        );
        Found { hash, address }
    }

    #[inline(always)]
    pub fn find(&mut self, collection: &[u8]) -> Found {
        let found = self.peek(collection);
        // Only a set that has had to evict needs to know what is in use.
        if let (Some(address), true) = (found.address, self.partial) {
            Header::mark_used(self.arena.bytes_mut(address));
        }
        found
    }

    #[inline]
    pub fn get(&self, found: Found) -> Option<Record<'_>> {
        let bytes = self.arena.bytes(found.address?);
        let header = Header::read(bytes);
        Some(Record { kind: header.kind, written: header.written, body: &bytes[header.body()] })
    }

    /// The first step of a prefetch: starts loading the index.
    #[inline]
    pub fn prefetch_index(&self, collection: &[u8]) -> Found {
        let hash = self.hash(collection);
        self.index.prefetch(hash);
        Found { hash, address: None }
    }

    /// The second step: finds what is most likely the record, and starts loading it.
    #[inline]
    pub fn prefetch_record(&self, found: &mut Found) {
        found.address = self.index.find(found.hash, |_| true);
        if let Some(address) = found.address {
            for line in [0, HEADER_LEN + 12] {
                prefetch_index(self.arena.bytes(address), line);
            }
        }
    }

    /// The third step: starts loading the rest of it, and the room that an append would take.
    #[inline]
    pub fn prefetch_rest(&self, found: Found) -> Option<Record<'_>> {
        let bytes = self.arena.bytes(found.address?);
        let header = Header::read(bytes);
        let end = header.size().min(header.body().end + 128);
        if end > HEADER_LEN + 12 {
            (end.saturating_sub(768).max(64)..end)
                .step_by(64)
                .for_each(|at| prefetch_index(bytes, at));
            prefetch_index(bytes, end - 1);
        }
        self.get(found)
    }

    /// Replaces a value by one of the same length, and lends its write sequence. Does nothing for
    /// any other record.
    #[inline(always)]
    pub fn overwrite(&mut self, found: Found, value: &[u8]) -> Option<WriteSequenceMut<'_>> {
        let bytes = self.arena.bytes_mut(found.address?);
        let header = Header::read(bytes);
        if header.kind != RecordKind::Value || header.body().len() != value.len() {
            return None;
        }
        short::copy(&mut bytes[header.body()], value);
        bytes.first_chunk_mut().map(WriteSequenceMut)
    }

    /// Adds a collection that is known not to be there.
    #[inline]
    pub fn insert(&mut self, collection: &[u8], record: Record) -> Result<()> {
        self.add(self.hash(collection), collection, record).map(drop)
    }

    #[inline]
    fn add(
        &mut self,
        hash: u64,
        collection: &[u8],
        Record { kind, written, body }: Record,
    ) -> Result<Address> {
        let header = Header::new(collection.len(), body.len(), body.len(), kind, written);
        let address = self.place(header, collection, &[body])?;
        self.debt += header.size();
        self.index.insert(hash, address).map(|()| address)
    }

    /// Gives a collection a new body.
    #[inline]
    pub fn set(&mut self, found: &mut Found, collection: &[u8], record: Record) -> Result<()> {
        let old = self.get(*found);
        let len = old.map_or(0, |old| old.body.len());
        if let Some(Record { kind: RecordKind::Overlay, body, .. }) = old {
            self.free_overlay(overlay_place(body));
        }
        self.splice(found, collection, 0..len, record)
    }

    /// Replaces `range` of a collection's body, which is empty if it has no record yet.
    pub fn splice(
        &mut self,
        found: &mut Found,
        collection: &[u8],
        range: Range<usize>,
        Record { kind, written, body: new }: Record,
    ) -> Result<()> {
        let Some(address) = found.address else {
            found.address =
                Some(self.add(found.hash, collection, Record { kind, written, body: new })?);
            return Ok(());
        };
        let bytes = self.arena.bytes_mut(address);
        let old = Header::read(bytes);
        let (body, len) = (old.body(), old.body().len() - range.len() + new.len());
        if len <= old.capacity() {
            let at = body.start + range.start;
            if body.start + range.end < body.end {
                bytes.copy_within(body.start + range.end..body.end, at + new.len());
            }
            short::copy(&mut bytes[at..at + new.len()], new);
            let header = old.with(len, kind, written);
            header.write(bytes);
            self.account(header);
        } else {
            let mut moved = std::mem::take(&mut self.moved);
            moved.clear();
            moved.extend_from_slice(&bytes[body.start..body.start + range.start]);
            moved.extend_from_slice(&bytes[body.start + range.end..body.end]);
            // What has grown once will grow again, and collections most of all.
            let room = if matches!(kind, RecordKind::Packed(_)) { len } else { len / 8 };
            let header = Header::new(collection.len(), len, len + room, kind, written);
            let (before, after) = moved.split_at(range.start);
            let grown = self.place(header, collection, &[before, new, after])?;
            self.debt += header.size();
            self.moved = moved;
            old.with(0, RecordKind::Dead, written).write(self.arena.bytes_mut(address));
            self.index.replace(found.hash, address, Some(grown))?;
            found.address = Some(grown);
        }
        self.discount(old);
        Ok(())
    }

    /// Makes `overlay` the collection's record.
    pub fn set_overlay(
        &mut self,
        found: &mut Found,
        collection: &[u8],
        overlay: Overlay,
        written: WriteSequence,
    ) -> Result<()> {
        let place = self.free_overlays.pop().unwrap_or_else(|| {
            self.overlays.push(Overlay::default());
            self.overlays.len() as u32 - 1
        });
        self.set(
            found,
            collection,
            Record { kind: RecordKind::Overlay, written, body: &place.to_le_bytes() },
        )?;
        self.overlay_bytes += overlay.bytes();
        self.overlays[place as usize] = overlay;
        Ok(())
    }

    /// The overlay that a record of [`RecordKind::Overlay`] stands for.
    #[inline]
    pub fn overlay(&self, record: Record) -> &Overlay {
        &self.overlays[overlay_place(record.body)]
    }

    /// Changes the overlay that was found, if that is what it is.
    pub fn edit_overlay(&mut self, found: Found, edit: impl FnOnce(&mut Overlay)) {
        if let Some(Record { kind: RecordKind::Overlay, body, .. }) = self.get(found) {
            self.edit_overlay_at(overlay_place(body), edit);
        }
    }

    fn edit_overlay_at(&mut self, place: usize, edit: impl FnOnce(&mut Overlay)) {
        let overlay = &mut self.overlays[place];
        self.overlay_bytes -= overlay.bytes();
        edit(overlay);
        self.overlay_bytes += overlay.bytes();
    }

    fn free_overlay(&mut self, place: usize) {
        let overlay = std::mem::take(&mut self.overlays[place]);
        self.overlay_bytes -= overlay.bytes();
        self.remains.extend(Some(overlay.into_remains()).filter(|rest| rest.len() > FREED_AT_ONCE));
        self.free_overlays.push(place as u32);
    }

    /// Frees a part of what was cleared.
    pub fn free_some(&mut self) {
        self.remains.pop_if(|rest| rest.nth(FREED_AT_ONCE).is_none());
    }

    /// All the memory that it holds.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.arena.allocated() + self.index.bytes() + self.overlay_bytes
    }

    /// What it would hold after compaction.
    pub fn live_bytes(&self) -> usize {
        self.tight_bytes + self.index.bytes() + self.overlay_bytes
    }

    #[inline]
    fn place(&mut self, header: Header, collection: &[u8], body: &[&[u8]]) -> Result<Address> {
        let address = self.arena.allocate(header.size())?;
        let bytes = self.arena.bytes_mut(address);
        header.write(bytes);
        let mut at = HEADER_LEN;
        for part in std::iter::once(&collection).chain(body) {
            short::copy(&mut bytes[at..at + part.len()], part);
            at += part.len();
        }
        self.account(header);
        Ok(address)
    }

    #[inline]
    fn account(&mut self, header: Header) {
        if !header.kind.is_vacant() {
            self.tight_bytes += header.with_room(0).size();
            self.held_bytes += header.size();
        }
    }

    #[inline]
    fn discount(&mut self, header: Header) {
        if !header.kind.is_vacant() {
            self.tight_bytes -= header.with_room(0).size();
            self.held_bytes -= header.size();
        }
    }
}

#[inline]
fn overlay_place(body: &[u8]) -> usize {
    body.first_chunk().map_or(0, |place| u32::from_le_bytes(*place) as usize)
}
