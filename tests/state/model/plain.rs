//! What state should hold, in plain maps.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

pub const TTL_MILLIS: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Value,
    List,
    Map,
    Reducing,
    Aggregating,
}

pub const KINDS: [Kind; 5] =
    [Kind::Value, Kind::List, Kind::Map, Kind::Reducing, Kind::Aggregating];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Life {
    Forever,
    AfterWrite,
    AfterAccess,
}

pub const LIVES: [Life; 3] = [Life::Forever, Life::AfterWrite, Life::AfterAccess];

/// One key and namespace of one state.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub kind: Kind,
    pub life: Life,
    pub key: String,
    pub namespace: u8,
}

/// Values and the times of their writing: under a map key, a list position, or 0.
pub type Collection = BTreeMap<u32, (Bytes, u64)>;

#[derive(Clone, Default)]
pub struct Plain {
    pub keyed: BTreeMap<Address, Collection>,
    /// By time, key and namespace: in event time, and in processing time.
    pub timers: [BTreeSet<(u64, String, u8)>; 2],
    /// Of each subtask.
    pub split: Vec<Vec<u32>>,
    pub union: Vec<Vec<u32>>,
    pub broadcast: BTreeMap<u8, Bytes>,
}

impl Plain {
    pub fn at(&mut self, address: &Address) -> &mut Collection {
        self.keyed.entry(address.clone()).or_default()
    }

    pub fn expire(&mut self, now: u64) {
        self.keyed.retain(|address, collection| {
            if address.life != Life::Forever {
                collection.retain(|_, (_, written)| *written + TTL_MILLIS > now);
            }
            !collection.is_empty()
        });
    }

    /// Reads one entry, or all.
    pub fn read(&mut self, address: &Address, only: Option<u32>, now: u64) -> Vec<(u32, Bytes)> {
        let names = only.map_or(0..=u32::MAX, |name| name..=name);
        let entries = self.at(address).range_mut(names).map(|(&name, (value, written))| {
            if address.life == Life::AfterAccess {
                *written = now;
            }
            (name, value.clone())
        });
        entries.collect()
    }

    pub fn append(&mut self, address: &Address, element: (Bytes, u64)) {
        let list = self.at(address);
        list.insert(list.last_key_value().map_or(0, |(last, _)| last + 1), element);
    }

    pub fn fold(&mut self, address: &Address, new: Bytes, now: u64) {
        let cell = self.at(address);
        let folded = match cell.remove(&0) {
            Some((old, _)) => join(old, new),
            None => new,
        };
        cell.insert(0, (folded, now));
    }
}

/// A fold whose result shows the order of its inputs, and changes its size.
pub fn join(old: Bytes, new: Bytes) -> Bytes {
    let both = Bytes::from([old, new].concat());
    both.slice(both.len().saturating_sub(200)..)
}
