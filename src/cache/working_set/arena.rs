//! Segments of anonymous memory that records are appended to.

use std::collections::VecDeque;

use memmap2::MmapMut;

use crate::{Error, ErrorKind, Result};

pub(super) const ALIGNMENT: usize = 8;
const SMALLEST_SEGMENT: usize = 4 << 10;
/// A huge page, so that a large working set is not bound by address translation.
const LARGEST_SEGMENT: usize = 2 << 20;
/// A larger record gets a segment of its own, which wastes nothing.
const LARGEST_SHARER: usize = LARGEST_SEGMENT / 16;
const OFFSET_BITS: u32 = (LARGEST_SEGMENT / ALIGNMENT).ilog2();
pub(super) const ADDRESS_BITS: u32 = 36;

/// A segment's number, from 1, and an offset in it. Never 0.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Address(pub u64);

impl Address {
    pub fn new(segment: usize, offset: usize) -> Self {
        Self((segment as u64 + 1) << OFFSET_BITS | (offset / ALIGNMENT) as u64)
    }

    #[inline]
    fn parts(self) -> (usize, usize) {
        let offset = (self.0 & ((1 << OFFSET_BITS) - 1)) as usize * ALIGNMENT;
        ((self.0 >> OFFSET_BITS) as usize - 1, offset)
    }
}

#[derive(Default)]
pub(super) struct Arena {
    maps: Vec<Option<MmapMut>>,
    free_numbers: Vec<usize>,
    /// Oldest first.
    full: VecDeque<Filled>,
    head: Option<Filled>,
    /// The last segment that was cleaned. Reusing it spares the page faults of a new one.
    spare: Option<MmapMut>,
    allocated: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Filled {
    pub number: usize,
    pub len: usize,
}

impl Arena {
    #[inline]
    pub fn allocated(&self) -> usize {
        self.allocated
    }

    pub fn segments(&self) -> usize {
        self.full.len() + usize::from(self.head.is_some())
    }

    /// Grows with the set, so that small backends stay small.
    pub fn segment_size(&self) -> usize {
        let share = self.allocated / 16;
        share.next_power_of_two().clamp(SMALLEST_SEGMENT, LARGEST_SEGMENT)
    }

    /// From a record's first byte to the end of its segment.
    #[inline]
    pub fn bytes(&self, address: Address) -> &[u8] {
        let (segment, offset) = address.parts();
        &self.maps[segment].as_deref().unwrap_or_default()[offset..]
    }

    #[inline]
    pub fn bytes_mut(&mut self, address: Address) -> &mut [u8] {
        let (segment, offset) = address.parts();
        &mut self.maps[segment].as_deref_mut().unwrap_or_default()[offset..]
    }

    #[inline]
    pub fn allocate(&mut self, size: usize) -> Result<Address> {
        if let Some(head) = &mut self.head
            && self.maps[head.number].as_ref().is_some_and(|map| head.len + size <= map.len())
        {
            head.len += size;
            return Ok(Address::new(head.number, head.len - size));
        }
        self.allocate_in_new_segment(size)
    }

    #[cold]
    fn allocate_in_new_segment(&mut self, size: usize) -> Result<Address> {
        let own = size > LARGEST_SHARER;
        let map_size =
            if own { size } else { self.segment_size().max((4 * size).next_power_of_two()) };
        let filled = Filled { number: self.map(map_size)?, len: size };
        self.full.extend(if own { Some(filled) } else { self.head.replace(filled) });
        Ok(Address::new(filled.number, 0))
    }

    fn map(&mut self, size: usize) -> Result<usize> {
        let spare = self.spare.take().filter(|spare| spare.len() == size);
        let map = spare.map_or_else(|| map_memory(size), Ok)?;
        self.allocated += size;
        let number = self.free_numbers.pop().unwrap_or_else(|| {
            self.maps.push(None);
            self.maps.len() - 1
        });
        self.maps[number] = Some(map);
        Ok(number)
    }

    /// Takes the oldest segment out. Its addresses stay reserved until it is [returned](Self::retire).
    pub fn take_oldest(&mut self) -> Option<(Filled, MmapMut)> {
        let filled = self.full.pop_front().or_else(|| self.head.take())?;
        Some((filled, self.maps[filled.number].take()?))
    }

    pub fn retire(&mut self, filled: Filled, map: MmapMut) {
        self.allocated -= map.len();
        self.free_numbers.push(filled.number);
        self.spare = Some(map).filter(|map| map.len() == self.segment_size());
    }
}

/// Zeroed memory, in huge pages where it is large enough and the kernel agrees.
pub(super) fn map_memory(size: usize) -> Result<MmapMut> {
    let failed =
        |cause| Error::new(ErrorKind::Local, cause).context("no memory for the working set");
    let map = MmapMut::map_anon(size).map_err(failed)?;
    #[cfg(target_os = "linux")]
    if size >= LARGEST_SEGMENT {
        let _ = map.advise(memmap2::Advice::HugePage);
    }
    Ok(map)
}
