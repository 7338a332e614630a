use super::common::decode_address;
use super::{Types, handle};
use crate::backend::{Handle, timer_name};
use crate::codec::Key;
use crate::{Backend, Keyed, Result};

/// Marks [`Timers`] that go by the durable count.
#[derive(Debug)]
pub enum EventTime {}

/// Marks [`Timers`] that go by the job's clock, in milliseconds.
#[derive(Debug)]
pub enum ProcessingTime {}

/// A set of timers: the same key, namespace and time fires once. They are checkpointed like all
/// keyed state and move with their keys. The runtime asks for those that are due.
pub struct Timers<Domain, N: ?Sized = ()> {
    handle: Handle,
    types: Types<Domain, N>,
}

handle!(Timers<Domain, N: ?Sized>);

/// A timer that has fired.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timer<K, N = ()> {
    /// The time that it was set for.
    pub time: u64,
    /// The key that was selected then.
    pub key: K,
    /// The namespace that was selected then.
    pub namespace: N,
}

type Fired<K, N> = Result<Option<Timer<<K as Key>::Owned, <N as Key>::Owned>>>;

impl<Domain, N: Key + ?Sized> Timers<Domain, N> {
    /// Sets a timer for the selected key and namespace.
    pub fn set(&self, key: &mut Keyed<N>, time: u64) -> Result<()> {
        self.write(key, time, true)
    }

    /// Deletes a timer, if it is set.
    pub fn delete(&self, key: &mut Keyed<N>, time: u64) -> Result<()> {
        self.write(key, time, false)
    }

    fn write(&self, key: &mut Keyed<N>, time: u64, is_set: bool) -> Result<()> {
        let at = key.access(self.handle)?.at;
        let (group, name) = (at.group, timer_name(time, at.collection));
        key.core.write_timer(self.handle, group, name, is_set)
    }

    /// The time of the earliest timer.
    pub fn next_time<K: ?Sized>(&self, backend: &mut Backend<K>) -> Result<Option<u64>> {
        backend.core.next_timer(self.handle)
    }

    fn pop<K: Key + ?Sized>(&self, backend: &mut Backend<K>, now: u64) -> Fired<K, N> {
        backend.core.pop_timer(self.handle, now, |time, address| {
            decode_address::<K, N>(address).map(|(key, namespace)| Timer { time, key, namespace })
        })
    }
}

impl<N: Key + ?Sized> Timers<EventTime, N> {
    /// Removes and returns the earliest timer, if it is at or before `durable_count`.
    pub fn fire<K: Key + ?Sized>(
        &self,
        backend: &mut Backend<K>,
        durable_count: u64,
    ) -> Fired<K, N> {
        self.pop(backend, durable_count)
    }
}

impl<N: Key + ?Sized> Timers<ProcessingTime, N> {
    /// Removes and returns the earliest timer, if it is at or before [`Backend::now`].
    pub fn fire<K: Key + ?Sized>(&self, backend: &mut Backend<K>) -> Fired<K, N> {
        let now = backend.now();
        self.pop(backend, now)
    }
}
