//! TTL: what has expired, and the sweep that deletes it unread.

use std::time::Duration;

use super::Core;
use crate::Result;
use crate::cache::{CollectionRef, StoreCursor, Stored};
use crate::clock::{BackendClock, JUMP_THRESHOLD_MS, millis};
use crate::format::record::{self, StateId};
use crate::format::{Expired, RESTORED, SequenceNumber};

/// How long a state's entries live. List elements and map entries expire one by one.
///
/// An entry has expired when `written + ttl <= now`. It is then never returned, and the worker's
/// sweep deletes it: see [`Backend::maintain`](crate::Backend::maintain). A restored job may use
/// another duration, under which the entries that had expired at the checkpoint stay expired.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ttl {
    millis: u64,
    refresh_on_read: bool,
}

impl Ttl {
    /// Entries live for `duration` after they were last written.
    pub fn after_write(duration: Duration) -> Self {
        Self { millis: millis(duration), refresh_on_read: false }
    }

    /// Entries live for `duration` after they were last written or read. Reads are then logged as
    /// writes.
    pub fn after_access(duration: Duration) -> Self {
        Self { millis: millis(duration), refresh_on_read: true }
    }

    /// Reads the clock, and returns what is live now in a state that was restored with `expired`.
    #[inline]
    pub(super) fn evaluate(self, clock: &mut BackendClock, expired: Expired) -> Expiry {
        let now = clock.now();
        let oldest_live = now.saturating_add(1).saturating_sub(self.millis);
        let oldest_live = oldest_live.max(expired.corrected_before_ms(now));
        // A timestamp in the future comes from a wrong clock, and counts as that of its correction.
        let newest_live = match clock.corrected_at_ms() >= oldest_live {
            true => u64::MAX,
            false => now.saturating_add(JUMP_THRESHOLD_MS).saturating_add(self.millis),
        };
        Expiry { now, oldest_live, newest_live, refresh_on_read: self.refresh_on_read }
    }
}

/// A TTL at one moment. Under it, a stored value starts with the time of its writing.
#[derive(Clone, Copy)]
pub(crate) struct Expiry {
    now: u64,
    /// The range of the timestamps of live entries.
    oldest_live: u64,
    newest_live: u64,
    refresh_on_read: bool,
}

impl Expiry {
    /// What a checkpoint records of it.
    pub(super) fn to_expired(self) -> Expired {
        Expired { before_ms: self.oldest_live.min(self.now), as_of_ms: self.now }
    }

    #[inline]
    pub(super) fn stamp(self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.now.to_le_bytes());
    }

    /// The user's bytes of a stored value, unless it has expired.
    #[inline]
    pub fn live(expiry: Option<Self>, stored: &[u8]) -> Option<&[u8]> {
        let Some(Self { oldest_live, newest_live, .. }) = expiry else { return Some(stored) };
        let (written, value) = stored.split_first_chunk()?;
        (oldest_live..=newest_live).contains(&u64::from_le_bytes(*written)).then_some(value)
    }

    /// What to write back after reading a live value, if reads refresh it. It is made in `buffer`.
    #[inline]
    pub fn refreshed<'b>(
        expiry: Option<Self>,
        stored: Option<&[u8]>,
        buffer: &'b mut Vec<u8>,
    ) -> Option<&'b [u8]> {
        let expiry = expiry.filter(|expiry| expiry.refresh_on_read)?;
        let stale = stored.filter(|stored| !stored.starts_with(&expiry.now.to_le_bytes()))?;
        let value = Self::live(Some(expiry), stale)?;
        buffer.clear();
        expiry.stamp(buffer);
        buffer.extend_from_slice(value);
        Some(buffer)
    }
}

/// One state's passes through the store. What is not there yet will be after the next flush.
pub(super) struct Sweep {
    pass: Option<StoreCursor>,
    /// The next pass waits for this time, and for the store to have the last pass's deletes, or the
    /// flush that was asked for.
    next_pass: (u64, SequenceNumber),
    /// Once for each pass, or that sequence number would keep moving.
    has_requested_flush: bool,
}

impl Default for Sweep {
    fn default() -> Self {
        Self { pass: None, next_pass: (0, RESTORED), has_requested_flush: false }
    }
}

impl Core {
    /// Looks at about `effort` entries of each state with a TTL. Says whether a pass is under way,
    /// or about to be.
    pub(super) fn sweep(&mut self, effort: usize) -> Result<bool> {
        let mut under_way = false;
        for index in 0..self.catalog.open.len() {
            let state = &mut self.catalog.open[index];
            if let Some(ttl) = state.ttl {
                let (id, mut sweep) = (state.id, std::mem::take(&mut state.sweep));
                let expiry = ttl.evaluate(&mut self.clock, state.expired);
                self.sweep_state(id, ttl, expiry, &mut sweep, effort)?;
                under_way |= sweep.pass.is_some() || sweep.has_requested_flush;
                self.catalog.open[index].sweep = sweep;
            }
        }
        Ok(under_way)
    }

    fn sweep_state(
        &mut self,
        id: StateId,
        ttl: Ttl,
        expiry: Expiry,
        sweep: &mut Sweep,
        effort: usize,
    ) -> Result<()> {
        let (now, period) = (expiry.now, (ttl.millis / 2).max(1));
        // It is further off only after a correction of the clock.
        sweep.next_pass.0 = sweep.next_pass.0.min(now.saturating_add(period));
        let is_due = sweep.pass.is_none() && now >= sweep.next_pass.0;
        // Once changes spill, the next flush may be far off.
        if is_due && !sweep.has_requested_flush && self.link.budget.spilled.get() > 0 {
            (sweep.next_pass.1, sweep.has_requested_flush) = (self.request_flush(), true);
        }
        if is_due && self.flushed() >= sweep.next_pass.1 && self.entries.tree.is_local() {
            sweep.has_requested_flush = false;
            sweep.pass = Some(StoreCursor::new(id, self.entries.groups.clone()));
            sweep.next_pass.0 = now.saturating_add(period);
        }
        let Some(pass) = sweep.pass.as_mut().filter(|_| effort > 0) else { return Ok(()) };
        // Reads hide an entry from the future only while the sweep has a whole TTL left to delete
        // it. Otherwise it could come back when the clock reaches its timestamp.
        let mut expiry = expiry;
        if expiry.newest_live < u64::MAX {
            expiry.newest_live -= ttl.millis;
        }
        let is_expired = |stored: &[u8]| Expiry::live(Some(expiry), stored).is_none();
        for Stored { group, key, .. } in pass.page(&self.entries, effort, |_, v| is_expired(v))? {
            let (collection, name) = record::split_key(&key);
            let at = CollectionRef { group, collection };
            // Memory may have a newer value. If it knows nothing, the store's is the newest.
            if self.entries.resident(at, name).is_none_or(|value| value.is_some_and(is_expired)) {
                self.entries.discard(at, name)?;
                sweep.next_pass.1 = self.get_pending_sequence();
            }
        }
        sweep.pass.take_if(|pass| pass.is_finished());
        Ok(())
    }
}
