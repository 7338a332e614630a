//! One writer of generation 1, and its log on the DFS.

use crate::protocol::{Protocol, Rule};

pub const MOST_SLOTS: usize = 4;

/// A set of segments, or of checkpoints: the marker in segment `n` is that of checkpoint `n`.
pub type Set = u8;

/// The numbers below `end`.
pub fn below(end: u8) -> Set {
    (1 << end) - 1
}

pub fn has(set: Set, number: u8) -> bool {
    set >> number & 1 == 1
}

pub fn members(set: Set) -> impl Iterator<Item = u8> + Clone {
    (0..=MOST_SLOTS as u8).filter(move |&number| has(set, number))
}

pub fn highest(set: Set) -> Option<u8> {
    set.checked_ilog2().map(|number| number as u8)
}

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq)]
pub struct Header {
    pub durable_count: u8,
    pub oldest_retained: Option<u8>,
}

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq)]
pub struct Log {
    pub data: Set,
    pub seals: Set,
    /// The segments that the writer has ever created. It may hear so at once, late or never.
    written: Set,
    headers: [Header; MOST_SLOTS],
}

/// What a reader finds in the segments below some end.
#[derive(Default)]
pub struct View {
    pub last: Header,
    /// From the oldest retained checkpoint on.
    pub markers: Set,
}

impl Log {
    /// All that the writer may have acknowledged by now.
    pub fn acknowledged(&self, protocol: &Protocol) -> Set {
        let in_order = below(self.written.trailing_ones() as u8);
        protocol.markers()
            & if protocol.keeps(Rule::AcknowledgeInOrder) { in_order } else { self.written }
    }

    /// The headers with which an upload to `segment` may land now. It may have been sent at any
    /// earlier time, and replies and other writers' acknowledgements may have been lost, so it
    /// records anything up to what is true. A retry or a hedge has the same bytes, however late.
    pub fn uploads(&self, protocol: &Protocol, segment: u8, complete: Set) -> Vec<Header> {
        if has(self.data | self.seals, segment) {
            return Vec::new();
        } else if has(self.written, segment) {
            return vec![self.headers[segment as usize]];
        }
        let proven = if protocol.keeps(Rule::AdvanceRetentionOnProof) {
            complete
        } else {
            protocol.markers()
        };
        let mut headers = Vec::new();
        for durable_count in 0..=self.written.trailing_ones() as u8 {
            let oldest_retained_ids =
                members(proven & below(durable_count)).map(Some).chain([None]);
            headers.extend(
                oldest_retained_ids
                    .map(|oldest_retained| Header { durable_count, oldest_retained }),
            );
        }
        // Segments are sent in order, and a writer forgets nothing.
        let precedes = |a: &Header, b: &Header| {
            a.durable_count <= b.durable_count && a.oldest_retained <= b.oldest_retained
        };
        headers.retain(|new| {
            members(self.written).all(|other| {
                let old = &self.headers[other as usize];
                if other < segment { precedes(old, new) } else { precedes(new, old) }
            })
        });
        headers
    }

    pub fn land(&mut self, segment: u8, header: Header) {
        self.data |= 1 << segment;
        self.written |= 1 << segment;
        self.headers[segment as usize] = header;
    }

    /// How far a listing proves that the log is written.
    pub fn listed_end(&self, from_durable_count: bool) -> u8 {
        let start = match highest(self.data | self.seals) {
            Some(segment) if has(self.seals, segment) => segment,
            Some(segment) if from_durable_count => self.headers[segment as usize].durable_count,
            _ => 0,
        };
        start + (self.data >> start).trailing_ones() as u8
    }

    /// `None` if an object that it has to read is missing.
    pub fn view(&self, protocol: &Protocol, end: u8) -> Option<View> {
        let Some(segment) = end.checked_sub(1) else { return Some(View::default()) };
        let last = self.headers[segment as usize];
        let markers = protocol.markers() & below(end) & !below(last.oldest_retained.unwrap_or(0));
        ((markers | 1 << segment) & !self.data == 0).then_some(View { last, markers })
    }
}
