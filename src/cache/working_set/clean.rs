//! Empties the oldest segment: what is dead or evicted goes, and the rest moves to the newest.

use super::arena::Address;
use super::header::{Header, RecordKind};
use super::{WorkingSet, overlay_place};
use crate::Result;
use crate::format::SequenceNumber;

/// How many records ahead the index is prefetched.
const PREFETCH_DISTANCE: usize = 12;

/// How much a cleaning takes away besides what is dead.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cleaning {
    /// Collections keep room to grow, or the next append to each would move it again.
    Gentle,
    /// All spare room goes.
    Tight,
    /// So do records that the store has, unless they were used since the last pass.
    Evicting,
}

impl WorkingSet {
    pub fn segments(&self) -> usize {
        self.arena.segments()
    }

    /// Whether over half of the segments' bytes are dead, and writes have earned a cleaning.
    /// Without the second condition, tombstones that must stay would be moved in circles.
    #[inline]
    pub fn is_worth_compacting(&self) -> bool {
        let segment = self.arena.segment_size();
        self.debt >= segment / 2 && self.arena.allocated() > 2 * (self.held_bytes + segment)
    }

    /// The least that will bring the set well within `allowance`.
    pub fn cleaning_for(&self, allowance: usize) -> Cleaning {
        let spare_room = self.held_bytes - self.tight_bytes;
        if self.live_bytes() > allowance / 8 * 7 {
            Cleaning::Evicting
        } else if self.live_bytes() + spare_room > allowance / 4 * 3 {
            Cleaning::Tight
        } else {
            Cleaning::Gentle
        }
    }

    /// Cleans one segment. The store has all changes up to `flushed`. Says whether most records had
    /// to stay for lack of a flush.
    pub fn clean(&mut self, cleaning: Cleaning, flushed: SequenceNumber) -> Result<bool> {
        let evict = cleaning == Cleaning::Evicting;
        if evict && flushed < self.whole_until {
            return Ok(true);
        }
        let Some((segment, bytes)) = self.arena.take_oldest() else { return Ok(false) };
        self.debt = 0;
        let (mut unflushed, mut total) = (0, 0);
        let mut ahead = records(&bytes[..segment.len]).skip(PREFETCH_DISTANCE);
        for (offset, header) in records(&bytes[..segment.len]) {
            if let Some((offset, header)) = ahead.next() {
                self.prefetch_index(&bytes[offset..][header.key()]);
            }
            let (record, address) = (&bytes[offset..], Address::new(segment.number, offset));
            let (collection, body) = (&record[header.key()], &record[header.body()]);
            let mut in_store = header.written.sequence() <= flushed;
            let (mut size, to_evict) = (header.size(), evict && !header.used);
            if header.kind == RecordKind::Overlay && to_evict {
                let place = overlay_place(body);
                total += self.overlays[place].bytes();
                self.edit_overlay_at(place, |overlay| overlay.evict(flushed));
                size += self.overlays[place].bytes();
                in_store &= !self.overlays[place].is_needed(flushed);
                if in_store {
                    self.free_overlay(place);
                }
            }
            total += header.size();
            unflushed += if in_store { 0 } else { size };
            let moved = if in_store && (to_evict || header.kind.is_vacant()) {
                self.partial |= !header.kind.is_vacant();
                None
            } else if header.kind.is_vacant() && !evict && !self.partial {
                self.whole_until = self.whole_until.max(header.written.sequence());
                None
            } else {
                let keeps_room =
                    cleaning == Cleaning::Gentle && matches!(header.kind, RecordKind::Packed(_));
                let mut kept = header.with_room(if keeps_room { body.len() } else { 0 });
                kept.used &= !evict;
                Some(self.place(kept, collection, &[body])?)
            };
            self.discount(header);
            self.index.replace(self.hash(collection), address, moved)?;
        }
        drop(ahead);
        self.arena.retire(segment, bytes);
        Ok(unflushed * 2 > total)
    }
}

/// The offset and header of each record that has not moved.
fn records(segment: &[u8]) -> impl Iterator<Item = (usize, Header)> {
    let at = |offset: usize| {
        (offset < segment.len()).then(|| (offset, Header::read(&segment[offset..])))
    };
    let all = std::iter::successors(at(0), move |(offset, header)| at(offset + header.size()));
    all.filter(|(_, header)| header.kind != RecordKind::Dead)
}
