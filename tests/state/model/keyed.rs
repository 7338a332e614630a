//! Random operations on keyed state, each done to the backend and to the plain maps.

use bytes::Bytes;
use fastrand::Rng;
use tidelog::{Keyed, Result};

use super::plain::{Address, Kind, Plain};
use super::worker::Family;

pub const NAMESPACES: u8 = 3;
const MAP_KEYS: u32 = 3000;

/// One address, on both sides.
pub struct Step<'a> {
    pub family: &'a Family,
    pub key: Keyed<'a, u8>,
    pub at: &'a Address,
    pub plain: &'a mut Plain,
    pub now: u64,
    pub rng: &'a mut Rng,
    /// Values are cut from it.
    pub noise: &'a Bytes,
}

impl Step<'_> {
    pub fn anything(&mut self) -> Result<()> {
        match (self.rng.u8(..100), self.at.kind) {
            (0..15, _) => self.compare(),
            (15..19, _) => self.clear(),
            (19..24, Kind::List | Kind::Reducing | Kind::Aggregating) => self.merge(),
            (_, Kind::Value) => self.value(),
            (_, Kind::List) => self.list(),
            (_, Kind::Map) => self.map(),
            (_, Kind::Reducing | Kind::Aggregating) => self.fold(),
        }
    }

    /// Reads all that is at the address.
    pub fn compare(&mut self) -> Result<()> {
        let Self { family, key, at, .. } = self;
        let mut expected = self.plain.read(at, None, self.now);
        let found: Vec<Bytes> = match at.kind {
            Kind::Value => family.value.get(key)?.into_iter().collect(),
            Kind::Reducing => family.reducing.get(key)?.into_iter().collect(),
            Kind::Aggregating => family.aggregating.get(key)?.into_iter().map(Into::into).collect(),
            Kind::List => {
                assert_eq!(family.list.is_empty(key)?, expected.is_empty(), "{at:?}");
                match self.rng.bool() {
                    true => family.list.get(key)?,
                    false => family.list.iter(key).collect::<Result<_>>()?,
                }
            }
            Kind::Map => {
                assert_eq!(family.map.is_empty(key)?, expected.is_empty(), "{at:?}");
                let mut entries = family.map.iter(key).collect::<Result<Vec<_>>>()?;
                entries.sort_by_key(|entry| entry.0);
                assert!(entries.iter().map(|e| e.0).eq(expected.iter().map(|e| e.0)), "{at:?}");
                entries.into_iter().map(|entry| entry.1).collect()
            }
        };
        assert_eq!(found.len(), expected.len(), "{at:?}");
        assert!(expected.drain(..).map(|entry| entry.1).eq(found), "other values at {at:?}");
        Ok(())
    }

    /// Adds many elements or entries to a list or map.
    pub fn grow(&mut self, count: usize, len: usize) -> Result<()> {
        (0..count).try_for_each(|_| {
            let (name, value) = (self.rng.u32(..MAP_KEYS), self.bytes_of(len));
            if self.at.kind == Kind::Map { self.put(name, value) } else { self.push(value) }
        })
    }

    fn clear(&mut self) -> Result<()> {
        let Self { family, key, .. } = self;
        self.plain.at(self.at).clear();
        match self.at.kind {
            Kind::Value => family.value.clear(key),
            Kind::List => family.list.clear(key),
            Kind::Map => family.map.clear(key),
            Kind::Reducing => family.reducing.clear(key),
            Kind::Aggregating => family.aggregating.clear(key),
        }
    }

    /// The sources may repeat, be empty, or be the target.
    fn merge(&mut self) -> Result<()> {
        let sources: Vec<_> = (0..self.rng.u8(..4)).map(|_| self.rng.u8(..NAMESPACES)).collect();
        for &namespace in sources.iter().filter(|&&source| source != self.at.namespace) {
            let source = Address { namespace, ..self.at.clone() };
            for entry in std::mem::take(self.plain.at(&source)).into_values() {
                match self.at.kind {
                    Kind::List => self.plain.append(self.at, entry),
                    _ => self.plain.fold(self.at, entry.0, self.now),
                }
            }
        }
        match self.at.kind {
            Kind::List => self.family.list.merge(&mut self.key, sources),
            Kind::Reducing => self.family.reducing.merge(&mut self.key, sources),
            _ => self.family.aggregating.merge(&mut self.key, sources),
        }
    }

    fn value(&mut self) -> Result<()> {
        let (state, new) = (self.family.value, self.bytes());
        let old = self.plain.at(self.at).insert(0, (new.clone(), self.now)).map(|old| old.0);
        match self.rng.u8(..8) {
            0 => {
                self.plain.at(self.at).clear();
                assert!(state.take(&mut self.key)? == old, "{:?}", self.at);
                Ok(())
            }
            1..4 => state.update(&mut self.key, expecting(self.at, old, new)).map(drop),
            _ => state.set(&mut self.key, &new),
        }
    }

    fn list(&mut self) -> Result<()> {
        match self.rng.u8(..24) {
            0 => {
                let elements: Vec<_> = (0..self.rng.u8(..4)).map(|_| self.bytes()).collect();
                self.plain.at(self.at).clear();
                for element in &elements {
                    self.plain.append(self.at, (element.clone(), self.now));
                }
                self.family.list.replace(&mut self.key, &elements)
            }
            // About as many as are packed into one record.
            1 => self.grow(30, 4),
            _ => {
                let element = self.bytes();
                self.push(element)
            }
        }
    }

    fn push(&mut self, element: Bytes) -> Result<()> {
        self.family.list.push(&mut self.key, &element)?;
        self.plain.append(self.at, (element, self.now));
        Ok(())
    }

    fn map(&mut self) -> Result<()> {
        let (state, at, new) = (self.family.map, self.at, self.bytes());
        let mut name = self.rng.u32(..MAP_KEYS);
        if self.rng.u8(..3) > 0 {
            name = self.plain.at(at).range(name..).next().map_or(0, |entry| *entry.0);
        }
        match self.rng.u8(..32) {
            0 => self.grow(30, 4)?,
            1 => {
                let divisor = self.rng.u32(1..4);
                self.plain.at(at).retain(|name, _| name % divisor != 0);
                state.retain(&mut self.key, |name, _| name % divisor != 0)?;
            }
            2..8 => {
                self.plain.at(at).remove(&name);
                state.remove(&mut self.key, &name)?;
            }
            8..14 => {
                let expected = self.plain.read(at, Some(name), self.now).pop().map(|entry| entry.1);
                assert_eq!(state.contains(&mut self.key, &name)?, expected.is_some(), "{at:?}");
                assert!(state.get(&mut self.key, &name)? == expected, "{name} at {at:?}");
            }
            14..20 => {
                let old = self.plain.at(at).insert(name, (new.clone(), self.now)).map(|old| old.0);
                state.update(&mut self.key, &name, expecting(at, old, new))?;
            }
            _ => self.put(name, new)?,
        }
        Ok(())
    }

    fn put(&mut self, name: u32, value: Bytes) -> Result<()> {
        self.family.map.put(&mut self.key, &name, &value)?;
        self.plain.at(self.at).insert(name, (value, self.now));
        Ok(())
    }

    fn fold(&mut self) -> Result<()> {
        let len = self.rng.usize(..60);
        let input = self.bytes_of(len);
        self.plain.fold(self.at, input.clone(), self.now);
        match self.at.kind {
            Kind::Reducing => self.family.reducing.add(&mut self.key, input).map(drop),
            _ => self.family.aggregating.add(&mut self.key, input),
        }
    }

    /// Often of the same size, which is overwritten in place, and now and then very large.
    fn bytes(&mut self) -> Bytes {
        let len = match self.rng.u16(..1000) {
            0 => self.rng.usize(..self.noise.len()),
            1..30 => self.rng.usize(..6000),
            30..500 => self.rng.usize(..300),
            _ => 8,
        };
        self.bytes_of(len)
    }

    fn bytes_of(&mut self, len: usize) -> Bytes {
        let start = self.rng.usize(..=self.noise.len() - len);
        self.noise.slice(start..start + len)
    }
}

/// An update to `new` that must find `old`.
fn expecting(at: &Address, old: Option<Bytes>, new: Bytes) -> impl FnOnce(Option<Bytes>) -> Bytes {
    move |found| {
        assert!(found == old, "another value at {at:?}");
        new
    }
}
