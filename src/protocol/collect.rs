//! Mark and sweep. It works from the DFS alone, so a writer and `gc` share it, and one that dies
//! half way leaves nothing to repair.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use futures::future::{try_join, try_join_all};

use super::log_end::{LogView, observe};
use super::{beside_live_job, check_newest, read_markers};
use crate::Result;
use crate::dfs::{Dfs, Listed};
use crate::format::{
    CheckpointName, Claim, LogId, Manifest, Marker, Object, ObjectPrefix, PackId, SEAL_LEN,
    SegmentNumber, Start,
};

/// Whose objects to look at.
#[derive(Clone, Copy)]
pub(crate) enum Scope {
    /// One writer's. Writer 0 also takes those of earlier generations.
    Writer(u32),
    All,
}

/// What no retained or future checkpoint needs.
pub(crate) struct Garbage {
    pub objects: Vec<Listed>,
    /// Whether all retained checkpoints are this generation's.
    pub retains_only_own: bool,
    start: Start,
}

impl Garbage {
    /// Decides what to delete, for a generation that has started.
    pub async fn find(dfs: &Dfs, claim: &Claim, start: &Start, scope: Scope) -> Result<Self> {
        beside_live_job(|| Self::find_once(dfs, claim, start, scope)).await
    }

    async fn find_once(dfs: &Dfs, claim: &Claim, start: &Start, scope: Scope) -> Result<Self> {
        let generation = start.generation;
        let (logs, snapshots) = match scope {
            Scope::Writer(0) | Scope::All => (ObjectPrefix::Logs, ObjectPrefix::AllSnapshots),
            Scope::Writer(writer) => (
                ObjectPrefix::Log(generation.log(writer)),
                ObjectPrefix::Snapshots(generation.log(writer)),
            ),
        };
        let (mut objects, snapshots) = try_join(dfs.list(logs), dfs.list(snapshots)).await?;
        // A seal stays for ever: a paused writer may wake at any time.
        objects.retain(|listed| listed.size != SEAL_LEN);
        objects.extend(snapshots);

        let is_earlier = |log: LogId| log.generation.number < generation.number;
        let inherited = objects.iter().any(|listed| listed.object.log().is_some_and(is_earlier));
        let in_scope = |log: LogId| !matches!(scope, Scope::Writer(own) if own != log.writer);
        // Any writer may need an earlier generation's objects.
        let to_read = claim.logs().filter(|&log| inherited || in_scope(log));
        let views = try_join_all(to_read.map(|log| observe(dfs, log))).await?;

        let mut needs = Needs::default();
        for view in &views {
            needs.add_log(view);
            if view.end > 0 {
                dfs.make_durable(Object::Segment(view.log, view.end - 1)).await?;
            }
        }
        if inherited {
            dfs.make_durable(Object::Start(generation.number)).await?;
            let oldest_retained = views.iter().map(|view| view.oldest_retained).min().flatten();
            for checkpoint in start.retained.iter().filter(|c| Some(c.name()) >= oldest_retained) {
                let markers = read_markers(dfs, checkpoint).await?;
                for ((log, segment), marker) in checkpoint.markers().zip(&markers) {
                    needs.add_marker(log, segment, marker);
                }
            }
        }
        needs.add_packs(dfs).await?;

        objects.retain(|listed| {
            let ours = |log| is_earlier(log) || log.generation == generation && in_scope(log);
            listed.object.log().is_some_and(ours) && !needs.has(listed.object)
        });
        let is_own =
            |oldest_retained: CheckpointName| oldest_retained.generation == generation.number;
        let retains_only_own =
            views.iter().filter(|v| in_scope(v.log)).all(|v| v.oldest_retained.is_some_and(is_own));
        Ok(Self { objects, retains_only_own, start: start.clone() })
    }

    /// Checks that its generation is the newest, and only then deletes. A successor that comes
    /// later sees the segment headers that this decision rests on.
    pub async fn delete(&self, dfs: &Dfs) -> Result<()> {
        let generation = self.start.generation;
        check_newest(dfs, generation).await?;
        dfs.delete(&self.objects.iter().map(|listed| listed.object).collect::<Vec<_>>()).await?;
        dfs.remove_stale_files(move |log| log.generation.number < generation.number).await
    }
}

#[derive(Default)]
struct Needs {
    objects: BTreeSet<Object>,
    segments: BTreeMap<LogId, Vec<RangeInclusive<SegmentNumber>>>,
    /// From this number on, a writer's snapshots may yet be named.
    future_snapshots: BTreeMap<LogId, u64>,
}

impl Needs {
    fn add_log(&mut self, view: &LogView) {
        for (segment, marker) in &view.markers {
            self.add_marker(view.log, *segment, marker);
        }
        // Bases never move back, so a later marker needs nothing before the newest one's base.
        let base = view.markers.last().map(|(_, marker)| marker.base).unwrap_or_default();
        // A segment at or above the durable count, if deleted, would be taken for the log's end.
        let kept_from = base.replay_from.min(view.durable_count);
        self.segments.entry(view.log).or_default().push(kept_from..=SegmentNumber::MAX);
        if !view.sealed {
            self.future_snapshots.insert(view.log, base.snapshot.map_or(0, |named| named + 1));
        }
    }

    fn add_marker(&mut self, log: LogId, segment: SegmentNumber, marker: &Marker) {
        self.segments.entry(log).or_default().extend(marker.segments(segment));
        self.objects.extend(marker.base.snapshot.map(|snapshot| Object::Manifest(log, snapshot)));
    }

    async fn add_packs(&mut self, dfs: &Dfs) -> Result<()> {
        let named = self.objects.iter().filter(|object| matches!(object, Object::Manifest(..)));
        for manifest in try_join_all(named.map(|&object| dfs.read::<Manifest>(object))).await? {
            self.objects.extend(manifest.packs.into_keys().map(Object::Pack));
        }
        Ok(())
    }

    fn has(&self, object: Object) -> bool {
        self.objects.contains(&object)
            || match object {
                Object::Segment(log, segment) => self
                    .segments
                    .get(&log)
                    .is_some_and(|kept| kept.iter().any(|r| r.contains(&segment))),
                Object::Manifest(log, snapshot) | Object::Pack(PackId { log, snapshot, .. }) => {
                    self.future_snapshots.get(&log).is_some_and(|&first| snapshot >= first)
                }
                Object::Claim(_) | Object::Start(_) | Object::Savepoint => true,
            }
    }
}
