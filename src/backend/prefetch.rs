//! Starts loading the records of many keys at once, so that their cache misses overlap, and so do
//! their reads of the store.

use std::borrow::Borrow;
use std::ops::Range;

use super::{Core, Handle, MAX_KEY_BYTES};
use crate::cache::working_set::{Found, RecordKind};
use crate::cache::{CollectionRef, Entries};
use crate::codec::Key;
use crate::format::record;
use crate::key_group::{Group, group_of};

/// Keys beyond this many are ignored: they would push the first ones out of the cache again.
const BATCH: usize = 256;

/// Buffers that every prefetch reuses.
#[derive(Default)]
pub(super) struct Batch {
    collections: Vec<u8>,
    keys: Vec<PrefetchedKey>,
}

struct PrefetchedKey {
    collection: Range<usize>,
    group: Group,
    /// What is known of it so far.
    found: Found,
}

impl Core {
    /// A key that is in error is passed over, and so is any other error: the access will report it.
    #[inline]
    pub(crate) fn prefetch<K: Key + ?Sized, N: Key + ?Sized>(
        &mut self,
        state: Handle,
        is_value: bool,
        requested: impl Iterator<Item = (impl Borrow<K>, impl Borrow<N>)>,
    ) {
        let Ok(id) = self.catalog.open_state(state).map(|open| open.id) else { return };
        let Batch { collections, keys } = &mut self.batch;
        collections.clear();
        keys.clear();
        for (key, namespace) in requested.take(BATCH) {
            let start = collections.len();
            collections.extend_from_slice(&id);
            let key = record::push_field(collections, |out| key.borrow().encode_key(out));
            let Ok(key_len) = key else { continue };
            let group = group_of(&collections[collections.len() - key_len..], self.key_groups);
            let namespace =
                record::push_field(collections, |out| namespace.borrow().encode_key(out));
            let collection = start..collections.len();
            if namespace.is_ok()
                && collection.len() <= MAX_KEY_BYTES
                && self.entries.groups.contains(&group)
            {
                keys.push(PrefetchedKey { collection, group, found: Found::default() });
            }
        }
        self.prefetch_from_memory();
        if self.entries.set.partial {
            self.prefetch_from_store(is_value);
        }
    }

    /// Each loop gives the loads of the one before time to arrive.
    fn prefetch_from_memory(&mut self) {
        let (Batch { collections, keys }, Entries { set, write_buffer, .. }) =
            (&mut self.batch, &self.entries);
        for key in keys.iter_mut() {
            key.found = set.prefetch_index(&collections[key.collection.clone()]);
        }
        keys.iter_mut().for_each(|key| set.prefetch_record(&mut key.found));
        for key in keys {
            if let Some(record) = set.prefetch_rest(key.found)
                && record.kind == RecordKind::Value
                && let Some(end) = record.written.logged_in(write_buffer.sequence())
            {
                write_buffer.prefetch(key.group, end, record.body.len());
            }
        }
    }

    #[cold]
    fn prefetch_from_store(&mut self, is_value: bool) {
        if self.run_maintenance_if_due().is_err() {
            return;
        }
        let Batch { collections, keys } = &self.batch;
        let at = |key: &PrefetchedKey| CollectionRef {
            group: key.group,
            collection: &collections[key.collection.clone()],
        };
        let _ =
            self.entries.load_together(&self.link.helper_permits, keys.iter().map(at), is_value);
    }
}
