//! From a hash to a record's address, by linear probing.
//!
//! A slot is one word with part of the hash and the address, so a lookup misses the cache once, at
//! a place that can be prefetched. Library tables miss twice and do not say where.

use memmap2::MmapMut;

use super::arena::{ADDRESS_BITS, Address, map_memory};
use crate::Result;

/// Each shard grows by itself, so no write has to rehash the whole set. More shards would each be
/// too small for a huge page.
const SHARDS: usize = 8;
const ADDRESS_MASK: u64 = (1 << ADDRESS_BITS) - 1;
const FREE: u64 = 0;
/// One page. It is not counted, so that the least budget still has room for records.
const FEWEST_SLOTS: usize = 512;

type Slot = [u8; 8];

#[derive(Default)]
pub(super) struct Index {
    shards: [Shard; SHARDS],
    bytes: usize,
}

#[derive(Default)]
struct Shard {
    /// A power of two of slots.
    map: Option<MmapMut>,
    len: usize,
}

impl Index {
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn prefetch(&self, hash: u64) {
        let slots = self.shards[hash as usize % SHARDS].slots();
        prefetch_index::prefetch_index(slots, home(slots, hash));
    }

    /// The first address with this hash that `is_it` accepts.
    #[inline(always)]
    pub fn find(&self, hash: u64, is_it: impl Fn(Address) -> bool) -> Option<Address> {
        position(self.shards[hash as usize % SHARDS].slots(), hash, is_it).map(|found| found.1)
    }

    #[inline]
    pub fn insert(&mut self, hash: u64, address: Address) -> Result<()> {
        let shard = &mut self.shards[hash as usize % SHARDS];
        if (shard.len + 1) * 8 > shard.slots().len() * 5 {
            shard.resize(shard.len + 1, &mut self.bytes)?;
        }
        shard.len += 1;
        put(shard.slots_mut(), hash & !ADDRESS_MASK | address.0);
        Ok(())
    }

    /// Points a record's slot at its new address, or frees it.
    pub fn replace(&mut self, hash: u64, old: Address, new: Option<Address>) -> Result<()> {
        let shard = &mut self.shards[hash as usize % SHARDS];
        let slots = shard.slots_mut();
        let Some((at, _)) = position(slots, hash, |address| address == old) else { return Ok(()) };
        if let Some(new) = new {
            slots[at] = (hash & !ADDRESS_MASK | new.0).to_ne_bytes();
            return Ok(());
        }
        remove(slots, at);
        let size = slots.len();
        shard.len -= 1;
        if size > FEWEST_SLOTS.max(shard.len * 8) {
            shard.resize(shard.len, &mut self.bytes)?;
        }
        Ok(())
    }
}

impl Shard {
    #[inline]
    fn slots(&self) -> &[Slot] {
        self.map.as_deref().unwrap_or_default().as_chunks().0
    }

    #[inline]
    fn slots_mut(&mut self) -> &mut [Slot] {
        self.map.as_deref_mut().unwrap_or_default().as_chunks_mut().0
    }

    #[cold]
    fn resize(&mut self, records: usize, total: &mut usize) -> Result<()> {
        let size = (records * 7 / 4).next_power_of_two().max(FEWEST_SLOTS);
        let mut new = Self { map: Some(map_memory(size * size_of::<Slot>())?), len: self.len };
        // A page that is read before it is written faults twice, and may not become a huge one.
        new.slots_mut().fill(FREE.to_ne_bytes());
        let taken = self.slots().iter().map(|slot| u64::from_ne_bytes(*slot));
        taken.filter(|&slot| slot != FREE).for_each(|slot| put(new.slots_mut(), slot));
        let counted = |slots: usize| slots.saturating_sub(FEWEST_SLOTS) * size_of::<Slot>();
        *total = *total + counted(size) - counted(self.slots().len());
        *self = new;
        Ok(())
    }
}

/// Where probing starts, for a hash or for a slot that holds its high bits.
#[inline]
fn home(slots: &[Slot], hash: u64) -> usize {
    (hash >> ADDRESS_BITS) as usize & slots.len().wrapping_sub(1)
}

#[inline]
fn next(slots: &[Slot], at: usize) -> usize {
    (at + 1) & (slots.len() - 1)
}

#[inline]
fn taken(slots: &[Slot], at: usize) -> Option<u64> {
    Some(u64::from_ne_bytes(*slots.get(at)?)).filter(|&slot| slot != FREE)
}

#[inline(always)]
fn position(
    slots: &[Slot],
    hash: u64,
    is_it: impl Fn(Address) -> bool,
) -> Option<(usize, Address)> {
    let mut at = home(slots, hash);
    loop {
        let slot = taken(slots, at)?;
        if (slot ^ hash) >> ADDRESS_BITS == 0 && is_it(Address(slot & ADDRESS_MASK)) {
            return Some((at, Address(slot & ADDRESS_MASK)));
        }
        at = next(slots, at);
    }
}

#[inline]
fn put(slots: &mut [Slot], slot: u64) {
    let mut at = home(slots, slot);
    while taken(slots, at).is_some() {
        at = next(slots, at);
    }
    slots[at] = slot.to_ne_bytes();
}

/// Moves later slots back into the hole, so that no tombstones lengthen probes.
fn remove(slots: &mut [Slot], mut hole: usize) {
    let (mask, mut at) = (slots.len() - 1, next(slots, hole));
    while let Some(slot) = taken(slots, at) {
        if at.wrapping_sub(home(slots, slot)) & mask >= at.wrapping_sub(hole) & mask {
            slots[hole] = slots[at];
            hole = at;
        }
        at = next(slots, at);
    }
    slots[hole] = FREE.to_ne_bytes();
}
