//! Which keyed states a backend has, and opening them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::expiry::Sweep;
use super::timer_queue::TimerQueue;
use super::{Core, Opening, RESERVED_PREFIX, Ttl, retired_state_error};
use crate::clock::BackendClock;
use crate::format::record::StateId;
use crate::format::{Descriptor, Expired, KeyedState};
use crate::{Error, Result};

/// An open state of one backend. Keyed states and operator states are numbered separately, in the
/// order of their opening.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Handle {
    pub(super) owner: u64,
    pub(super) index: usize,
}

/// Returns a number that tells one backend's handles from those of every other.
pub(super) fn new_owner_id() -> u64 {
    static OWNERS: AtomicU64 = AtomicU64::new(1);
    OWNERS.fetch_add(1, Ordering::Relaxed)
}

pub(super) struct Catalog {
    owner: u64,
    /// As markers have it, open or not.
    pub stored: Arc<Vec<KeyedState>>,
    pub open: Vec<OpenState>,
    /// The states of either class that were dropped in this run.
    pub dropped: Vec<Descriptor>,
    /// The names that the job drops or renames at every start.
    retired: Vec<String>,
    /// If set, the only names that may be opened, besides the reserved ones.
    declared: Option<Vec<String>>,
}

pub(super) struct OpenState {
    descriptor: Arc<Descriptor>,
    pub id: StateId,
    pub ttl: Option<Ttl>,
    /// As of the restored checkpoint.
    pub expired: Expired,
    /// Whether a value has been decoded right after it was encoded.
    pub read_back: bool,
    pub sweep: Sweep,
    pub timers: Option<TimerQueue>,
}

impl Catalog {
    pub fn new() -> Self {
        let (stored, open, dropped, retired, declared) = Default::default();
        Self { owner: new_owner_id(), stored, open, dropped, retired, declared }
    }

    #[inline]
    pub fn index(&self, handle: Handle) -> Result<usize> {
        if handle.owner == self.owner {
            return Ok(handle.index);
        }
        Err(Error::invalid("this state was opened on another backend: open it on each"))
    }

    #[inline]
    pub fn open_state(&mut self, handle: Handle) -> Result<&mut OpenState> {
        let index = self.index(handle)?;
        Ok(&mut self.open[index])
    }

    pub fn is_open(&self, name: &str) -> bool {
        self.open.iter().any(|state| state.descriptor.name == name)
    }

    pub fn named(&self, name: &str) -> Vec<KeyedState> {
        self.stored.iter().filter(|state| state.descriptor.name == name).cloned().collect()
    }

    /// Refuses a state whose id is that of a stored state with another name.
    pub fn check_id(&self, descriptor: &Descriptor) -> Result<()> {
        let (name, id) = (&descriptor.name, descriptor.id());
        let mut others = self.stored.iter().map(|state| &state.descriptor);
        others.find(|other| other.name != *name && other.id() == id).map_or(Ok(()), |other| {
            let other = &other.name;
            let why = format!("the names {name:?} and {other:?} have the same hash: rename one");
            Err(Error::invalid(why))
        })
    }

    /// Records in `stored` what has expired by now, for a checkpoint.
    pub fn record_expired(&mut self, clock: &mut BackendClock) {
        for open in &self.open {
            let Some(ttl) = open.ttl else { continue };
            let mut stored = Arc::make_mut(&mut self.stored).iter_mut();
            if let Some(state) = stored.find(|state| state.descriptor.name == open.descriptor.name)
            {
                state.expired = ttl.evaluate(clock, open.expired).to_expired();
            }
        }
    }
}

impl Core {
    /// Opens the declared states, so that their handles work. No state may be open yet.
    #[cfg(feature = "timely")]
    pub(crate) fn open_declared(&mut self, declarations: &super::Declarations) -> Result<()> {
        self.catalog.owner = declarations.owner;
        declarations.openings.iter().try_for_each(|opening| self.open_state(opening).map(drop))
    }

    pub(crate) fn open_state(&mut self, opening: &Opening) -> Result<Handle> {
        self.check()?;
        let index = self.check_and_open(opening);
        let index = index.map_err(|e| e.context(format_args!("operator {:?}", self.operator)))?;
        Ok(Handle { owner: self.catalog.owner, index })
    }

    fn check_and_open(&mut self, opening: &Opening) -> Result<usize> {
        let name = &opening.descriptor.name;
        if self.catalog.dropped.contains(&opening.descriptor) || self.catalog.retired.contains(name)
        {
            return Err(retired_state_error(name));
        }
        if self.catalog.declared.as_ref().is_some_and(|declared| !declared.contains(name))
            && !name.starts_with(RESERVED_PREFIX)
        {
            return Err(Error::invalid(format_args!(
                "state {name:?} is not declared, so a restart would refuse it: open it in the \
                 operator's closure for states, or name it with `JobBuilder::declare`"
            )));
        }
        let keyed = self.catalog.named(name);
        // One name space serves all kinds, so this also refuses a keyed state's name for an operator's.
        keyed.iter().try_for_each(|state| opening.migration(&state.descriptor).map(drop))?;
        self.operator_states.check_compatible(opening)?;
        match opening.descriptor.key {
            Some(_) => self.open_keyed(opening, &keyed),
            None => self.operator_states.open(opening),
        }
    }

    fn open_keyed(&mut self, opening: &Opening, stored: &[KeyedState]) -> Result<usize> {
        let Opening { descriptor, ttl, key_check, .. } = opening;
        let name = &descriptor.name;
        if let Some(index) = self.catalog.open.iter().position(|s| s.descriptor.name == *name) {
            let open = &self.catalog.open[index];
            return opening.check_same(&open.descriptor, open.ttl).map(|()| index);
        }
        self.catalog.check_id(descriptor)?;
        stored.iter().try_for_each(|old| self.check_stored_keys(old, opening))?;
        self.all_or_broken(name, |core| {
            stored.iter().try_for_each(|old| core.convert(old, opening))
        })?;
        let as_of_ms = self.clock.now();
        let cutoffs = stored.iter().map(|old| old.expired.corrected_before_ms(as_of_ms));
        let expired = Expired { before_ms: cutoffs.max().unwrap_or(0), as_of_ms };
        let catalog = Arc::make_mut(&mut self.catalog.stored);
        catalog.retain(|state| state.descriptor.name != *name);
        catalog.push(KeyedState {
            descriptor: descriptor.clone(),
            groups: self.entries.groups.clone(),
            expired: if ttl.is_some() { expired } else { Expired::default() },
            canonical_parts: key_check.canonical_parts,
        });
        self.catalog.open.push(OpenState {
            descriptor: descriptor.clone(),
            id: descriptor.id(),
            ttl: *ttl,
            expired,
            read_back: false,
            sweep: Sweep::default(),
            timers: None,
        });
        Ok(self.catalog.open.len() - 1)
    }

    /// Refuses any later opening of a state with this name.
    pub(crate) fn retire_state_name(&mut self, name: &str) {
        self.catalog.retired.push(name.to_owned());
    }

    /// Refuses any later opening of a state that is not among `names`.
    pub(crate) fn restrict_state_names(&mut self, names: Option<Vec<String>>) {
        self.catalog.declared = names;
    }

    pub(super) fn unopened_states(&self) -> Vec<String> {
        let keyed = self.catalog.stored.iter().map(|state| &state.descriptor.name);
        let keyed = keyed.filter(|name| !self.catalog.is_open(name));
        let mut names: Vec<_> = keyed.chain(self.operator_states.unopened()).cloned().collect();
        names.sort();
        names.dedup();
        names
    }

    pub(crate) fn state_id(&mut self, handle: Handle) -> Result<StateId> {
        Ok(self.catalog.open_state(handle)?.id)
    }

    /// Where an operator state's handle points.
    pub(crate) fn operator_index(&self, handle: Handle) -> Result<usize> {
        self.catalog.index(handle)
    }
}
