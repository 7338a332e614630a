//! Timers in order of time.
//!
//! Each key group has one collection of timers, whose entry names are the time, the key and the
//! namespace. So they are logged, stored and rescaled like all else. This queue only caches the
//! earliest few of each group.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::{Core, Handle};
use crate::Result;
use crate::cache::{CollectionRef, Entries};
use crate::format::record::StateId;
use crate::key_group::Group;

type Name = SmallVec<u8, 24>;

/// How many of a group's timers are read at a time, and cached at most.
const PAGE: usize = 32;

pub(super) struct TimerQueue {
    state: StateId,
    /// Only of the groups that have had a timer.
    heads: HashMap<Group, Head>,
    /// The earliest time of each group that has any timer.
    order: BTreeSet<(u64, Group)>,
}

/// A group's earliest timers. It is empty only if the group has none.
#[derive(Clone, Default)]
struct Head {
    /// Latest first, so that the next to fire is popped.
    names: Vec<Name>,
    /// If the group has more timers, they are all at or above this name.
    rest_from: Option<Name>,
}

/// A timer's entry name, for the key and namespace of `collection`.
pub(crate) fn timer_name(time: u64, collection: &[u8]) -> Name {
    let mut name = Name::from(&time.to_be_bytes());
    name.extend(&collection[size_of::<StateId>()..]);
    name
}

fn time_of(name: &[u8]) -> u64 {
    name.first_chunk().map_or(0, |time| u64::from_be_bytes(*time))
}

/// The key is the group's number, and the namespace is empty.
fn collection([a, b, c, d]: StateId, group: Group) -> [u8; 8] {
    let [high, low] = group.to_be_bytes();
    [a, b, c, d, 2, high, low, 0]
}

impl TimerQueue {
    fn load(state: StateId, entries: &mut Entries) -> Result<Self> {
        let groups = entries.groups.clone();
        if entries.set.partial {
            let collections = Vec::from_iter(groups.clone().map(|group| collection(state, group)));
            entries.tree.prefetch(groups.clone().zip(collections.iter().map(|it| &it[..])))?;
        }
        let mut queue = Self { state, heads: HashMap::default(), order: BTreeSet::new() };
        for group in groups {
            if entries
                .may_have_collection(CollectionRef { group, collection: &collection(state, group) })
            {
                queue.heads.insert(group, Head { names: Vec::new(), rest_from: Some(Name::new()) });
                queue.edit(entries, group, |_| {})?;
            }
        }
        Ok(queue)
    }

    /// Changes a group's head, refills it if that empties it, and keeps the order right.
    fn edit(
        &mut self,
        entries: &mut Entries,
        group: Group,
        edit: impl FnOnce(&mut Head),
    ) -> Result<()> {
        let head = self.heads.entry(group).or_default();
        let earliest = |head: &Head| head.names.last().map(|name| (time_of(name), group));
        let before = earliest(head);
        edit(head);
        if let Some(from) = head.rest_from.take_if(|_| head.names.is_empty()) {
            let at = CollectionRef { group, collection: &collection(self.state, group) };
            entries.scan(at, &from, |name: &[u8], _: &[u8]| {
                if head.names.len() == PAGE {
                    head.rest_from = Some(name.into());
                    return Ok(ControlFlow::Break(()));
                }
                head.names.push(name.into());
                Ok(ControlFlow::Continue(()))
            })?;
            head.names.reverse();
        }
        if before != earliest(head) {
            before.map(|before| self.order.remove(&before));
            self.order.extend(earliest(head));
        }
        Ok(())
    }

    fn write(
        &mut self,
        entries: &mut Entries,
        group: Group,
        name: Name,
        is_set: bool,
    ) -> Result<()> {
        // The head comes first, so that a read which fails leaves the timer as it was.
        self.edit(entries, group, |head| {
            if head.rest_from.as_ref().is_some_and(|rest| name >= *rest) {
                return;
            }
            match (head.names.binary_search_by(|cached| name.cmp(cached)), is_set) {
                (Ok(index), false) => drop(head.names.remove(index)),
                (Err(index), true) => head.names.insert(index, name.clone()),
                _ => {}
            }
            if head.names.len() > PAGE {
                head.rest_from = Some(head.names.remove(0));
            }
        })?;
        let at = CollectionRef { group, collection: &collection(self.state, group) };
        entries.write_entry(at, &name, is_set.then_some(&[]))
    }
}

impl Core {
    /// Sets or deletes a timer.
    pub(crate) fn write_timer(
        &mut self,
        state: Handle,
        group: Group,
        name: Name,
        is_set: bool,
    ) -> Result<()> {
        self.with_timers(state, |queue, entries| queue.write(entries, group, name, is_set))
    }

    pub(crate) fn next_timer(&mut self, state: Handle) -> Result<Option<u64>> {
        self.with_timers(state, |queue, _| Ok(queue.order.first().map(|&(time, _)| time)))
    }

    /// Removes the earliest timer if it is due at `now`, and returns what `read` makes of its time
    /// and its encoded key and namespace.
    pub(crate) fn pop_timer<T>(
        &mut self,
        state: Handle,
        now: u64,
        read: impl FnOnce(u64, &[u8]) -> Result<T>,
    ) -> Result<Option<T>> {
        self.run_maintenance_if_due()?;
        self.with_timers(state, |queue, entries| {
            let due = queue.order.first().copied().filter(|&(time, _)| time <= now);
            let Some((time, group)) = due else { return Ok(None) };
            let head = queue.heads.get(&group);
            let name = head.and_then(|head| head.names.last()).cloned().unwrap_or_default();
            let timer = read(time, name.get(size_of::<u64>()..).unwrap_or_default())?;
            queue.write(entries, group, name, false).map(|()| Some(timer))
        })
    }

    /// After an error the queue may be out of step, so it is dropped and read again.
    fn with_timers<T>(
        &mut self,
        state: Handle,
        work: impl FnOnce(&mut TimerQueue, &mut Entries) -> Result<T>,
    ) -> Result<T> {
        let open = self.catalog.open_state(state)?;
        let queue = match &mut open.timers {
            Some(queue) => queue,
            none => none.insert(TimerQueue::load(open.id, &mut self.entries)?),
        };
        work(queue, &mut self.entries).inspect_err(|_| open.timers = None)
    }
}
