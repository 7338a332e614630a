//! Sorts downloaded log frames by key group.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::log_reader::{LocalFrame, has_any_group};
use crate::dfs::Dfs;
use crate::format::record;
use crate::format::sort::{collapse, sort_changes, sort_records};
use crate::key_group::{Group, Groups};
use crate::lsm::{Destination, RestoredGroups, TableStore};
use crate::{Error, Result};

/// A frame that spans two passes is decompressed twice, so a pass takes at least this many frames
/// of the average write batch.
const MIN_FRAMES_PER_PASS: usize = 4;

/// The form in which the caller needs the sorted log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReplayOutput {
    /// Records, as far as memory allows, for a caller that merges them at once.
    Records,
    Tables,
}

pub(super) struct Replay {
    pub store: Arc<TableStore>,
    pub dfs: Arc<Dfs>,
    pub groups: Groups,
    /// The most records that it holds unsorted, and the most that it returns outside tables.
    pub max_bytes: usize,
    pub output: ReplayOutput,
}

impl Replay {
    /// Takes a few key groups in each pass over `frames`, so that a long log reuses a little memory.
    pub fn run(
        self,
        mut restored: RestoredGroups,
        frames: &[LocalFrame],
    ) -> Result<RestoredGroups> {
        let own_frames =
            Vec::from_iter(frames.iter().filter(|it| has_any_group(&it.frame, &self.groups)));
        let batch_count = own_frames.chunk_by(|a, b| a.frame.sequence == b.frame.sequence).count();
        let pass_count = (own_frames.len() / batch_count.max(1) / MIN_FRAMES_PER_PASS).max(1);
        let pass_len = self.groups.len().div_ceil(pass_count);
        let mut free_bytes = if self.output == ReplayOutput::Records { self.max_bytes } else { 0 };
        for start in self.groups.clone().step_by(pass_len.max(1)) {
            let groups = start..self.groups.end.min(start + pass_len as Group);
            for (group, records) in self.read_groups(&groups, &own_frames, &mut restored)? {
                let (group, sorted) = (restored.entry(group).or_default(), sort_records(&records));
                if sorted.len() <= free_bytes {
                    free_bytes -= sorted.len();
                    group.newest = sorted.into();
                } else {
                    group.push_run(&self.store, Destination::Buffer, record::iter(&sorted))?;
                }
            }
        }
        Ok(restored)
    }

    /// Returns the records of `groups` in log order. Whenever they exceed `max_bytes`, it drops the
    /// dead ones. If that frees little, the others become a run of each group in `restored`.
    fn read_groups(
        &self,
        groups: &Groups,
        frames: &[&LocalFrame],
        restored: &mut RestoredGroups,
    ) -> Result<BTreeMap<Group, Vec<u8>>> {
        let (mut unsorted, mut unsorted_bytes, mut raw) =
            (BTreeMap::<_, Vec<u8>>::new(), 0, Vec::new());
        let frames = frames.iter().filter(|it| has_any_group(&it.frame, groups));
        for LocalFrame { object, file, frame } in frames {
            let add_name = |cause: Error| cause.context(self.dfs.name(object));
            raw.clear();
            frame.extent.decompress_onto(&file.read(frame.extent)?, &mut raw).map_err(add_name)?;
            let mut rest = &raw[..];
            for &(group, len) in &frame.groups {
                let records = rest.split_off(..len as usize);
                let records =
                    records.ok_or_else(|| add_name(Error::damaged("a frame is truncated")))?;
                if groups.contains(&group) {
                    record::check(records).map_err(add_name)?;
                    unsorted.entry(group).or_default().extend_from_slice(records);
                    unsorted_bytes += records.len();
                }
            }
            if unsorted_bytes <= self.max_bytes {
                continue;
            }
            unsorted.values_mut().for_each(collapse);
            unsorted_bytes = unsorted.values().map(Vec::len).sum();
            if unsorted_bytes > self.max_bytes / 4 * 3 {
                unsorted_bytes = 0;
                for (group, records) in std::mem::take(&mut unsorted) {
                    let group = restored.entry(group).or_default();
                    group.push_run(&self.store, Destination::Buffer, sort_changes(&records))?;
                }
            }
        }
        Ok(unsorted)
    }
}
