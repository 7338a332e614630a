//! How far a subtask's partitions have been read, and the watermark that follows. No I/O.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::Offsets;

#[derive(Default)]
pub(super) struct Partitions {
    all: BTreeMap<i32, Partition>,
    watermark: Option<u64>,
}

struct Partition {
    next: i64,
    /// Where to stop, if anywhere.
    end: Option<i64>,
    watermark: Option<u64>,
    last_record: Instant,
    is_idle: bool,
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct Progress {
    pub offsets: Offsets,
    pub watermark: Option<u64>,
    pub is_finished: bool,
    /// No partition holds the watermark back.
    pub is_caught_up: bool,
}

impl Partition {
    fn is_finished(&self) -> bool {
        self.end.is_some_and(|end| self.next >= end)
    }
}

impl Partitions {
    pub fn ids(&self) -> impl Iterator<Item = i32> {
        self.all.keys().copied()
    }

    pub fn contains(&self, id: i32) -> bool {
        self.all.contains_key(&id)
    }

    pub fn add(&mut self, id: i32, next: i64, end: Option<i64>, now: Instant) {
        self.all
            .insert(id, Partition { next, end, watermark: None, last_record: now, is_idle: false });
    }

    /// Notes a record and what it promises, and says whether it is to be passed on.
    pub fn read(&mut self, id: i32, offset: i64, watermark: Option<u64>, now: Instant) -> bool {
        let Some(partition) = self.all.get_mut(&id) else { return false };
        let is_in_range = (partition.next..partition.end.unwrap_or(i64::MAX)).contains(&offset);
        if is_in_range {
            partition.watermark = partition.watermark.max(watermark);
            (partition.last_record, partition.is_idle) = (now, false);
        }
        self.advance(id, offset.saturating_add(1));
        is_in_range
    }

    /// Moves past offsets that hold nothing to read, such as the markers of transactions.
    pub fn advance(&mut self, id: i32, to: i64) {
        if let Some(partition) = self.all.get_mut(&id) {
            partition.next = partition.next.max(to.min(partition.end.unwrap_or(to)));
        }
    }

    /// Takes the broker's word for where a partition ends. One that is merely not being served, or
    /// whose records wait behind others, is not idle.
    pub fn note_end(&mut self, id: i32, end: i64, idle_timeout: Duration, now: Instant) {
        if let Some(partition) = self.all.get_mut(&id) {
            partition.is_idle =
                partition.next >= end && now - partition.last_record >= idle_timeout;
        }
    }

    /// While the broker cannot be asked, records may be piling up in any partition.
    pub fn doubt_idleness(&mut self) {
        self.all.values_mut().for_each(|partition| partition.is_idle = false);
    }

    pub fn progress(&mut self, until_end: bool) -> Progress {
        let active = self.all.values().filter(|p| !p.is_idle && !p.is_finished());
        let is_caught_up = active.clone().next().is_none();
        // With none active, the result must not depend on which fell idle last.
        let furthest = || self.all.values().filter_map(|partition| partition.watermark).max();
        let lowest = active.map(|partition| partition.watermark).min().unwrap_or_else(furthest);
        self.watermark = self.watermark.max(lowest);
        Progress {
            offsets: self.all.iter().map(|(&id, partition)| (id, partition.next)).collect(),
            watermark: self.watermark,
            is_caught_up,
            is_finished: until_end && self.all.values().all(Partition::is_finished),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: Duration = Duration::from_secs(10);

    #[test]
    fn only_a_partition_that_is_quiet_and_read_to_its_end_stops_holding_the_watermark() {
        let (mut partitions, start) = (Partitions::default(), Instant::now());
        (0..2).for_each(|id| partitions.add(id, 0, None, start));
        partitions.read(0, 0, Some(50), start);
        for (end, now, watermark) in
            [(0, start, None), (1, start + IDLE, None), (0, start + IDLE, Some(50))]
        {
            partitions.note_end(1, end, IDLE, now);
            assert_eq!(partitions.progress(false).watermark, watermark);
        }
        partitions.read(1, 0, Some(20), start + IDLE);
        partitions.read(0, 1, Some(90), start + IDLE);
        assert_eq!(partitions.progress(false).watermark, Some(50));
        partitions.note_end(0, 2, IDLE, start + 2 * IDLE);
        partitions.note_end(1, 1, IDLE, start + 2 * IDLE);
        assert_eq!(partitions.progress(false).watermark, Some(90));
    }

    #[test]
    fn records_past_the_end_are_left_for_the_next_run() {
        let (mut partitions, now) = (Partitions::default(), Instant::now());
        partitions.add(0, 0, Some(2), now);
        assert!(partitions.read(0, 0, None, now) && !partitions.progress(true).is_finished);
        assert!(!partitions.read(0, 5, None, now));
        let progress = partitions.progress(true);
        assert_eq!((progress.offsets[&0], progress.is_finished), (2, true));
    }
}
