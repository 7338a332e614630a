//! Which snapshot new markers name, how much log follows it, and which one is still retained. No I/O.

use std::collections::{BTreeMap, VecDeque};

use crate::estimate::Size;
use crate::format::{Base, Marker, SegmentNumber};

pub(crate) struct Bases {
    /// For new markers.
    pub current: Base,
    /// The size of each durable segment from `current.replay_from` on.
    to_replay: VecDeque<(SegmentNumber, Size)>,
    /// Their sum, which is what a restore would replay.
    pub replay: Size,
    /// Of the markers that were sent, from the oldest retained checkpoint on.
    by_checkpoint: BTreeMap<u64, Base>,
}

impl Bases {
    /// A restored job's first snapshot is of what it restored.
    pub fn new(restored: bool) -> Self {
        let current = Base { snapshot: restored.then_some(0), replay_from: 0 };
        Self {
            current,
            to_replay: VecDeque::new(),
            replay: Size::default(),
            by_checkpoint: BTreeMap::new(),
        }
    }

    pub fn advance(&mut self, base: Base) {
        self.current = base;
        self.to_replay.retain(|&(segment, _)| segment >= base.replay_from);
        self.replay = self.to_replay.iter().fold(Size::default(), |sum, &(_, size)| sum + size);
    }

    pub fn sent(&mut self, markers: &[Marker]) {
        self.by_checkpoint.extend(markers.iter().map(|marker| (marker.id, marker.base)));
    }

    pub fn durable(&mut self, segment: SegmentNumber, size: Size) {
        if segment >= self.current.replay_from {
            self.to_replay.push_back((segment, size));
            self.replay = self.replay + size;
        }
    }

    /// Returns the base of the oldest retained checkpoint, `id`. Those before it are forgotten.
    pub fn get_oldest(&mut self, id: u64) -> Option<Base> {
        self.by_checkpoint = self.by_checkpoint.split_off(&id);
        self.by_checkpoint.get(&id).copied()
    }
}
