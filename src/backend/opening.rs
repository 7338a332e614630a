//! A request to open a state, and whether stored state can meet it.

use std::sync::Arc;

use super::catalog::new_owner_id;
use super::{Handle, Ttl};
use crate::codec::Schema;
use crate::format::{Descriptor, record};
use crate::{Error, Result, StateKind};

/// Rewrites one encoded value of an old type as the current one.
#[derive(Clone)]
pub(crate) struct Migration {
    pub from: Result<Schema>,
    pub convert: Arc<Convert>,
}

type Convert = dyn Fn(&[u8], &mut Vec<u8>) -> Result<()> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Opening {
    pub descriptor: Arc<Descriptor>,
    pub ttl: Option<Ttl>,
    pub migrations: Vec<Migration>,
    pub key_check: KeyCheck,
}

type IsCanonical = fn(&[u8]) -> bool;

/// Tells whether stored keys are encoded as the opened types encode them.
#[derive(Clone, Copy)]
pub(crate) struct KeyCheck {
    /// The number of sorted sets and floats in the key types. Only those have other encodings.
    pub canonical_parts: u32,
    /// For the key, the namespace and the map key.
    pub is_canonical: [Option<IsCanonical>; 3],
}

/// The states that an operator will open. Their handles work on the backend that
/// [opens them](super::Core::open_declared).
#[derive(Clone)]
pub(crate) struct Declarations {
    pub(super) owner: u64,
    pub openings: Vec<Opening>,
}

impl Declarations {
    pub fn new() -> Self {
        Self { owner: new_owner_id(), openings: Vec::new() }
    }

    pub fn add(&mut self, opening: Opening) -> Result<Handle> {
        let (name, is_keyed) = (opening.descriptor.name.clone(), opening.descriptor.key.is_some());
        match self.find(&name) {
            Some(known) => opening.check_same(&known.descriptor, known.ttl)?,
            None => self.openings.push(opening),
        }
        let descriptors = self.openings.iter().map(|opening| &opening.descriptor);
        let earlier = descriptors.take_while(|descriptor| descriptor.name != name);
        let index = earlier.filter(|descriptor| descriptor.key.is_some() == is_keyed).count();
        Ok(Handle { owner: self.owner, index })
    }

    pub fn find(&self, name: &str) -> Option<&Opening> {
        self.openings.iter().find(|opening| opening.descriptor.name == name)
    }
}

impl Opening {
    /// Refuses a second opening of a state that differs from the first.
    pub(super) fn check_same(&self, descriptor: &Descriptor, ttl: Option<Ttl>) -> Result<()> {
        if *self.descriptor == *descriptor && self.ttl == ttl {
            return Ok(());
        }
        let name = &descriptor.name;
        Err(Error::invalid(format!("state {name:?} is already open, with another type or TTL")))
    }

    /// Refuses a stored record whose key, namespace or map key is not in its canonical form.
    pub(super) fn check_record_key(&self, record_key: &[u8]) -> Result<()> {
        let malformed = || Error::damaged("a record has a malformed key");
        let record::KeyParts { mut key, mut namespace, name } =
            record::parse_key(record_key).ok_or_else(malformed)?;
        match self.descriptor.kind {
            StateKind::Map => self.check_map_key(name.get(1..).ok_or_else(malformed)?)?,
            StateKind::EventTimers | StateKind::ProcessingTimers => {
                let mut fields = name.get(size_of::<u64>()..).ok_or_else(malformed)?;
                key = record::pop_field(&mut fields).ok_or_else(malformed)?;
                namespace = record::pop_field(&mut fields).ok_or_else(malformed)?;
            }
            _ => {}
        }
        self.check_key_part(0, key).and_then(|()| self.check_key_part(1, namespace))
    }

    pub(super) fn check_map_key(&self, map_key: &[u8]) -> Result<()> {
        self.check_key_part(2, map_key)
    }

    fn check_key_part(&self, index: usize, encoded: &[u8]) -> Result<()> {
        let KeyCheck { canonical_parts, is_canonical } = self.key_check;
        if canonical_parts == 0 || is_canonical[index].is_none_or(|check| check(encoded)) {
            return Ok(());
        }
        Err(Error::incompatible(format_args!(
            "state {:?} has a stored {} that its type encodes differently (an unsorted set, -0.0 \
             or a NaN), so no lookup would find it: open the state with `Vec` in place of the set, \
             or with the type inside `codec::Verbatim`, and move such entries to their equal keys",
            self.descriptor.name,
            ["key", "namespace", "map key"][index]
        )))
    }

    /// Refuses a `stored` state that this cannot open. One without items may change its types.
    pub fn check_restorable(&self, stored: &Descriptor, has_items: bool) -> Result<()> {
        if !has_items && stored.kind == self.descriptor.kind {
            return Ok(());
        }
        self.migration(stored).map(drop)
    }

    /// The migration that `stored` needs, if any, or an error that shows the difference.
    pub fn migration(&self, stored: &Descriptor) -> Result<Option<&Convert>> {
        let opened = &*self.descriptor;
        let refuse =
            |why: String| Err(Error::incompatible(format!("state {:?} {why}", opened.name)));
        if stored.kind != opened.kind {
            return refuse(format!(
                "is stored as {}, and is opened as {}",
                stored.kind, opened.kind
            ));
        }
        for (part, stored, opened) in [
            ("key", &stored.key, &opened.key),
            ("namespace", &stored.namespace, &opened.namespace),
            ("map key", &stored.map_key, &opened.map_key),
        ] {
            if let Some(difference) = difference(stored, opened.as_ref()) {
                return refuse(format!("has another {part} type: {difference}"));
            }
        }
        let Some(changed) = difference(&stored.value, opened.value.as_ref()) else {
            return Ok(None);
        };
        for Migration { from, convert } in &self.migrations {
            if difference(&stored.value, Some(from.as_ref().map_err(Error::clone)?)).is_none() {
                return Ok(Some(&**convert));
            }
        }
        refuse(format!("has another value type: {changed}; add `migrate_from` for the stored type"))
    }
}

fn difference(stored: &Option<Schema>, opened: Option<&Schema>) -> Option<String> {
    match (stored, opened) {
        (Some(stored), Some(opened)) => stored.difference(opened),
        (None, None) => None,
        _ => Some("only one of the two has it".to_owned()),
    }
}

/// Operators and states whose names start so belong to tidelog's own adapters.
pub(crate) const RESERVED_PREFIX: &str = "tidelog.";

pub(crate) fn retired_state_error(name: &str) -> Error {
    Error::invalid(format_args!(
        "state {name:?} is dropped or renamed, and also opened, which would lose it at every \
         start: remove that call, or open a state with another name"
    ))
}
