//! Work on all entries of a stored state: migrating, renaming, dropping and checking its keys.
//!
//! The changes are ordinary puts and deletes, and the next marker is the first to name the new
//! state, so a crash in between loses nothing.

use std::sync::Arc;

use super::keyed::check_value_len;
use super::{Core, Opening};
use crate::cache::{CollectionRef, StoreCursor, Stored};
use crate::format::record::{self, StateId};
use crate::format::{Descriptor, KeyedState};
use crate::{Error, Result};

const REWRITE_PAGE: usize = 1024;

impl Core {
    /// Rewrites stored values for a new type, or with TTL turned on or off.
    pub(super) fn convert(&mut self, old: &KeyedState, opening: &Opening) -> Result<()> {
        let migration = opening.migration(&old.descriptor)?;
        let (had_time, has_time) = (old.descriptor.timestamps, opening.descriptor.timestamps);
        if migration.is_none() && had_time == has_time {
            return Ok(());
        }
        let (now_ms, mut new) = (self.clock.now(), Vec::new());
        let now = now_ms.to_le_bytes();
        self.for_each_stored(old, |core, entry| {
            if old.has_expired(&entry.value, now_ms) {
                let (collection, name) = record::split_key(&entry.key);
                return core
                    .entries
                    .discard(CollectionRef { group: entry.group, collection }, name);
            }
            let stamped = entry.value.split_first_chunk().filter(|_| had_time);
            let (written, value) = stamped.unwrap_or((&now, &entry.value));
            new.clear();
            new.extend(written.iter().filter(|_| has_time));
            let start = new.len();
            match migration {
                Some(convert) => convert(value, &mut new)?,
                None => new.extend_from_slice(value),
            }
            check_value_len(new.len().saturating_sub(start))?;
            core.entries.put(entry.group, &entry.key, &new)
        })
    }

    /// Refuses stored keys that the opened key types would encode differently, and so never find.
    pub(super) fn check_stored_keys(&mut self, old: &KeyedState, opening: &Opening) -> Result<()> {
        if [0, old.canonical_parts].contains(&opening.key_check.canonical_parts) {
            return Ok(());
        }
        self.for_each_stored(old, |_, entry| opening.check_record_key(&entry.key))
    }

    /// Deletes a state that is not open.
    pub(crate) fn drop_state(&mut self, name: &str) -> Result<()> {
        self.check()?;
        if self.catalog.is_open(name) || self.operator_states.is_open(name) {
            return Err(Error::invalid(format_args!(
                "state {name:?} is open, so cannot be dropped"
            )));
        }
        let stored = self.catalog.named(name);
        let keyed = stored.iter().map(|state| &*state.descriptor);
        self.catalog.dropped.extend(keyed.chain(self.operator_states.named(name)).cloned());
        self.operator_states.drop_unopened(name);
        let remove = |core: &mut Self, Stored { group, key, .. }| {
            let (collection, entry) = record::split_key(&key);
            let at = CollectionRef { group, collection };
            let found = core.entries.find(at)?;
            core.entries.remove(at, found, entry.is_empty())
        };
        self.all_or_broken(name, |core| {
            stored.iter().try_for_each(|state| core.for_each_stored(state, remove))
        })?;
        Arc::make_mut(&mut self.catalog.stored).retain(|state| state.descriptor.name != name);
        Ok(())
    }

    /// Gives a state that is not open a name that no state has. A keyed state's id is a hash of
    /// its name, so its entries are copied.
    pub(crate) fn rename_state(&mut self, name: &str, new_name: &str) -> Result<()> {
        self.operator_states.rename_unopened(name, new_name);
        for old in self.catalog.named(name) {
            let descriptor = Descriptor { name: new_name.to_owned(), ..(*old.descriptor).clone() };
            self.catalog.check_id(&descriptor)?;
            let id = descriptor.id();
            self.all_or_broken(name, |core| {
                core.for_each_stored(&old, |core, Stored { group, mut key, value }| {
                    key[..size_of::<StateId>()].copy_from_slice(&id);
                    core.entries.put(group, &key, &value)
                })
            })?;
            let renamed = KeyedState { descriptor: Arc::new(descriptor), ..old };
            Arc::make_mut(&mut self.catalog.stored).push(renamed);
        }
        self.drop_state(name)
    }

    fn for_each_stored(
        &mut self,
        state: &KeyedState,
        mut visit: impl FnMut(&mut Self, Stored) -> Result<()>,
    ) -> Result<()> {
        self.flush_and_download()?;
        let mut cursor = StoreCursor::new(state.descriptor.id(), state.groups.clone());
        while !cursor.is_finished() {
            for entry in cursor.page(&self.entries, REWRITE_PAGE, |_, _| true)? {
                self.run_maintenance_if_due()?;
                visit(self, entry)?;
            }
        }
        Ok(())
    }

    /// Marks the backend first, so that even a panic in a user's migration leaves it broken.
    pub(super) fn all_or_broken(
        &mut self,
        name: &str,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let why = format!("state {name:?} is half rewritten: open the job again");
        self.broken = Some(Error::invalid(why));
        work(self).map_err(|cause| cause.context(format_args!("state {name:?}")))?;
        self.broken = None;
        Ok(())
    }
}
