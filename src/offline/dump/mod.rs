//! Reading state as JSON, by its stored schemas.

mod entry;
mod filter;

use std::ops::ControlFlow;

pub use entry::Entry;
pub use filter::Filter;
use filter::Selection;

use super::Reader;
use super::scan::{HeldTables, Hold, Scan};
use crate::clock::system_time_ms;
use crate::dfs::Dfs;
use crate::format::{Items, Partition};
use crate::job::Source;
use crate::lsm::RestoredGroups;
use crate::protocol::beside_live_job;
use crate::{CheckpointName, Error, ErrorKind, Location, Result};

/// Hands `visit` each entry of the savepoint or newest checkpoint at `location` that `filter`
/// selects, until it breaks. Returns which checkpoint that was.
///
/// `visit` runs on a background thread, and may block. A list's elements come in order. Entries
/// that had expired at the checkpoint are left out.
///
/// Up to 1 GiB of snapshot is downloaded first, so that a running job cannot take it away. Beyond
/// that it can, and this fails as [`Unavailable`](ErrorKind::Unavailable): dump a savepoint then.
pub async fn dump(
    location: impl Into<Location>,
    filter: Filter,
    visit: impl FnMut(Entry) -> ControlFlow<()> + Send + 'static,
) -> Result<CheckpointName> {
    super::reading(super::MEMORY, location.into(), |reader| read(reader, filter, visit)).await
}

pub(super) async fn read(
    reader: Reader,
    filter: Filter,
    visit: impl FnMut(Entry) -> ControlFlow<()> + Send + 'static,
) -> Result<CheckpointName> {
    let (selection, held) = (Selection::new(filter), HeldTables::default());
    let scan = beside_live_job(|| async {
        let mut scan = Scan::open(&reader).await?;
        selection.narrow(&mut scan.checkpoint)?;
        scan.hold(Hold::IfSmall, &held).await.map(|()| scan)
    });
    let scan = scan.await?;
    match (Dumper { reader: reader.clone(), selection, visit }).run(&scan).await {
        Err(cause) if is_overtaken(&cause, &reader.dfs, scan.checkpoint.name).await? => {
            let why = "the job deleted the checkpoint that was being read: dump a savepoint";
            Err(Error::new(ErrorKind::Unavailable, why).context(&reader.dfs.location))
        }
        dumped => dumped.map(|()| scan.checkpoint.name),
    }
}

async fn is_overtaken(cause: &Error, dfs: &Dfs, read: CheckpointName) -> Result<bool> {
    Ok(cause.kind() == ErrorKind::Damaged
        && matches!(Source::observe(dfs).await?, Source::Job(now)
            if now.retained.iter().all(|checkpoint| checkpoint.name() != read)))
}

struct Dumper<V> {
    reader: Reader,
    selection: Selection,
    visit: V,
}

impl<V: FnMut(Entry) -> ControlFlow<()> + Send + 'static> Dumper<V> {
    async fn run(mut self, scan: &Scan) -> Result<()> {
        let executor = self.reader.dfs.executor.clone();
        for part in &scan.checkpoint.parts {
            // The first step has no key groups, and is for the operator state.
            for batch in [None].into_iter().chain(scan.batches(part).into_iter().map(Some)) {
                let groups = match batch {
                    Some(batch) => Some(scan.gather(part, batch).await?),
                    None => None,
                };
                let partition = part.partition.clone();
                let step = move || {
                    let flow = match groups {
                        Some(groups) => self.keyed(&partition, &groups)?,
                        None => self.operator_state(&partition)?,
                    };
                    Ok(flow.is_continue().then_some(self))
                };
                let Some(next) = executor.compute(step).await? else { return Ok(()) };
                self = next;
            }
        }
        Ok(())
    }

    fn operator_state(&mut self, partition: &Partition) -> Result<ControlFlow<()>> {
        for state in &partition.operator_states {
            let Items::Inline(items) = &state.items else { continue };
            let width = if state.descriptor.map_key.is_some() { 2 } else { 1 };
            for item in items.chunks(width).filter(|_| self.selection.has_state(&state.descriptor))
            {
                if (self.visit)(Entry::of_item(partition, &state.descriptor, item)?).is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn keyed(&mut self, partition: &Partition, groups: &RestoredGroups) -> Result<ControlFlow<()>> {
        for (group, restored) in groups {
            let states = partition.keyed.iter().filter(|s| s.groups.contains(group));
            let states: Vec<_> = states.map(|s| (s.descriptor.id(), s)).collect();
            let now_ms = system_time_ms();
            let flow = restored.try_for_each_entry(&self.reader.store, |key, value| {
                let Some((_, state)) = states.iter().find(|(id, _)| key.starts_with(id)) else {
                    let why = format!("an entry of {:?} belongs to no state", partition.operator);
                    return Err(Error::damaged(why).context(&self.reader.dfs.location));
                };
                if !self.selection.has_state(&state.descriptor) || state.has_expired(value, now_ms)
                {
                    return Ok(ControlFlow::Continue(()));
                }
                let entry = Entry::of_record(partition, &state.descriptor, key, value)?;
                Ok(match self.selection.has_key(&entry) {
                    true => (self.visit)(entry),
                    false => ControlFlow::Continue(()),
                })
            })?;
            if flow.is_break() {
                return Ok(flow);
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}
