//! One input's queue. Barriers are not in it: they are kept as positions, so that they can overtake.

use std::collections::VecDeque;

pub(super) enum Item<T> {
    Record(T),
    Watermark(u64),
}

pub(super) struct Input<T> {
    queue: VecDeque<Item<T>>,
    /// How many items have left the queue.
    taken: u64,
    /// The records that the sender may still send.
    pub credit: u32,
    /// Room that the sender has not been told of.
    pub freed: u32,
    /// The last that has left the queue.
    pub watermark: Option<u64>,
    pub last_barrier: Option<u64>,
    pub ended: bool,
}

impl<T> Input<T> {
    pub fn new(buffer: u32) -> Self {
        Self {
            queue: VecDeque::new(),
            taken: 0,
            credit: 0,
            freed: buffer,
            watermark: None,
            last_barrier: None,
            ended: false,
        }
    }

    /// How many items have entered the queue.
    pub fn arrived(&self) -> u64 {
        self.taken + self.queue.len() as u64
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether a barrier has arrived, and all that was ahead of it has left.
    pub fn has_reached(&self, barrier: Option<u64>) -> bool {
        barrier.is_some_and(|position| position <= self.taken)
    }

    pub fn push_record(&mut self, record: T) {
        self.queue.push_back(Item::Record(record));
    }

    /// Watermarks need no credit, so neighbours merge to keep the queue bounded.
    pub fn push_watermark(&mut self, time: u64) {
        match self.queue.back_mut() {
            Some(Item::Watermark(last)) => *last = time.max(*last),
            _ => self.queue.push_back(Item::Watermark(time)),
        }
    }

    pub fn pop(&mut self) -> Option<Item<T>> {
        self.queue.pop_front().inspect(|_| self.taken += 1)
    }

    /// The queued records ahead of a barrier at `position`, or all if it has not arrived.
    pub fn records_before(&self, position: Option<u64>) -> impl Iterator<Item = &T> {
        let count = position.map_or(usize::MAX, |end| end.saturating_sub(self.taken) as usize);
        self.queue.iter().take(count).filter_map(|item| match item {
            Item::Record(record) => Some(record),
            Item::Watermark(_) => None,
        })
    }
}
