//! Which checkpoints a location holds.

use futures::future::{try_join, try_join_all};

use super::log_end::{LogView, observe};
use crate::dfs::{Dfs, Listed};
use crate::format::{
    CheckpointAt, CheckpointName, Claim, LogId, MAX_WRITERS, Marker, Object, ObjectPrefix, Outcome,
    SegmentNumber, Start, check_coverage,
};
use crate::{Error, ErrorKind, Result};

/// The newest generation, and whether it has started.
#[derive(Clone)]
pub(crate) struct Lineage {
    pub claim: Claim,
    pub start: Option<Start>,
}

impl Lineage {
    /// `None` if the location holds no job.
    pub async fn newest(dfs: &Dfs) -> Result<Option<Self>> {
        let (claims, starts) =
            try_join(dfs.list(ObjectPrefix::Claims), dfs.list(ObjectPrefix::Starts)).await?;
        // Starts count too, so that a lost claim is an error and not a step back in time.
        let numbers = claims.into_iter().chain(starts).filter_map(|listed| match listed {
            Listed { object: Object::Claim(number) | Object::Start(number), .. } => Some(number),
            _ => None,
        });
        match numbers.max() {
            Some(number) => Self::read(dfs, number).await.map(Some),
            None => Ok(None),
        }
    }

    pub(super) async fn read(dfs: &Dfs, number: u64) -> Result<Self> {
        let claim = dfs.read::<Claim>(Object::Claim(number));
        let (claim, start) = try_join(claim, dfs.find(Object::Start(number))).await?;
        if claim.generation.number != number {
            let why = Error::damaged("it belongs under another name");
            return Err(why.context(dfs.name(Object::Claim(number))));
        }
        if claim.writers > MAX_WRITERS {
            let why = Error::damaged(format_args!("it claims {} writers", claim.writers));
            return Err(why.context(dfs.name(Object::Claim(number))));
        }
        Ok(Self { claim, start })
    }

    pub fn check_unclaimed(&self, dfs: &Dfs) -> Result<()> {
        let why = "another job has claimed this one's state: run that job, or use a new location";
        if self.claim.last { Err(Error::invalid(why).context(&dfs.location)) } else { Ok(()) }
    }

    pub(super) async fn previous(&self, dfs: &Dfs) -> Result<Option<Self>> {
        match self.claim.generation.number {
            ..=1 => Ok(None),
            number => Self::read(dfs, number - 1).await.map(Some),
        }
    }

    /// What the generation holds, given its logs. `None` if it never started.
    pub(super) async fn list_checkpoints(
        &self,
        dfs: &Dfs,
        logs: &[LogView],
    ) -> Result<Option<CheckpointListing>> {
        let object = Object::Start(self.claim.generation.number);
        // It may have started while its logs were read, and has if any holds data.
        let start = match &self.start {
            Some(start) => start.clone(),
            None => match dfs.find(object).await? {
                Some(start) => start,
                None if logs.iter().all(|log| log.end == 0) => return Ok(None),
                None => return Err(dfs.missing(object)),
            },
        };
        if start.generation != self.claim.generation {
            return Err(Error::damaged("it belongs to another job").context(dfs.name(object)));
        }
        let retained = retained(dfs, &start, logs)?;
        let history = logs.first().map(|log| log.history.clone()).unwrap_or_default();
        Ok(Some(CheckpointListing { start, retained, history }))
    }

    /// Walks back to the newest generation that has started, without writing anything.
    pub async fn observe(&self, dfs: &Dfs) -> Result<Option<CheckpointListing>> {
        let mut next = Some(self.clone());
        while let Some(lineage) = next {
            let logs = try_join_all(lineage.claim.logs().map(|log| observe(dfs, log))).await?;
            if let Some(listing) = lineage.list_checkpoints(dfs, &logs).await? {
                return Ok(Some(listing));
            }
            next = lineage.previous(dfs).await?;
        }
        Ok(None)
    }
}

/// The newest generation that has started, and the checkpoints that can be restored.
pub(crate) struct CheckpointListing {
    pub start: Start,
    /// Oldest first.
    pub retained: Vec<CheckpointAt>,
    /// What writer 0 last recorded of its checkpoints.
    pub history: Vec<Outcome>,
}

impl CheckpointListing {
    /// Reads a location that may be live. `None` if no job has started there.
    pub async fn observe(dfs: &Dfs) -> Result<Option<Self>> {
        super::beside_live_job(|| async {
            match Lineage::newest(dfs).await? {
                Some(newest) => match newest.observe(dfs).await {
                    // What a claim has deleted is not damage.
                    Err(cause) if cause.kind() == ErrorKind::Damaged => {
                        newest.check_unclaimed(dfs).and(Err(cause))
                    }
                    observed => observed,
                },
                None => Ok(None),
            }
        })
        .await
    }

    /// The retained checkpoints up to `name`, or all of them.
    pub fn through(
        retained: &[CheckpointAt],
        name: Option<CheckpointName>,
    ) -> Result<&[CheckpointAt]> {
        let Some(name) = name else { return Ok(retained) };
        let found = retained.iter().position(|checkpoint| checkpoint.name() == name);
        found.map(|index| &retained[..=index]).ok_or_else(|| {
            let names: Vec<_> = retained.iter().map(|c| c.name().to_string()).collect();
            Error::invalid(format_args!(
                "{name} is not among those retained: [{}]",
                names.join(", ")
            ))
        })
    }
}

/// The complete checkpoints that no log has given up.
fn retained(dfs: &Dfs, start: &Start, logs: &[LogView]) -> Result<Vec<CheckpointAt>> {
    let oldest_retained = logs.iter().filter_map(|log| log.oldest_retained).max();
    let ids = logs.iter().take(1).flat_map(|log| &log.markers).map(|(_, marker)| marker.id);
    let own = ids.filter_map(|id| complete(start, logs, id));
    let all = start.retained.iter().cloned().chain(own);
    let retained: Vec<_> =
        all.filter(|checkpoint| Some(checkpoint.name()) >= oldest_retained).collect();
    match oldest_retained {
        Some(oldest_retained)
            if retained.first().is_none_or(|oldest| oldest.name() != oldest_retained) =>
        {
            let lacks =
                |log: &&LogView| log.markers.iter().all(|(_, m)| m.id != oldest_retained.id);
            let short = logs.iter().find(lacks).unwrap_or(&logs[0]);
            let cause = dfs.missing(Object::Segment(short.log, short.end));
            Err(cause.context(format_args!("{oldest_retained} was complete")))
        }
        _ => Ok(retained),
    }
}

/// A checkpoint is complete when every writer's marker is in the gapless prefix of its log.
fn complete(start: &Start, logs: &[LogView], id: u64) -> Option<CheckpointAt> {
    let found = logs.iter().map(|log| {
        let index = log.markers.binary_search_by_key(&id, |(_, marker)| marker.id).ok()?;
        Some(&log.markers[index])
    });
    let found: Vec<_> = found.collect::<Option<_>>()?;
    let open = found.iter().flat_map(|(_, marker)| &marker.partitions).filter(|p| !p.carried);
    let required = found.iter().flat_map(|(_, marker)| &marker.required);
    check_coverage(open.map(|partition| (&*partition.operator, partition.subtask)), required)
        .ok()?;
    let segments = found.iter().map(|(segment, _)| *segment).collect();
    Some(CheckpointAt { generation: start.generation, id, segments })
}

/// A checkpoint's markers, by writer.
pub(crate) async fn read_markers(dfs: &Dfs, checkpoint: &CheckpointAt) -> Result<Vec<Marker>> {
    let name = checkpoint.name();
    try_join_all(checkpoint.markers().map(|(log, segment)| read_marker(dfs, name, log, segment)))
        .await
}

pub(crate) async fn read_marker(
    dfs: &Dfs,
    name: CheckpointName,
    log: LogId,
    segment: SegmentNumber,
) -> Result<Marker> {
    let markers = dfs.header(log, segment).await?.markers;
    markers.into_iter().find(|marker| marker.id == name.id).ok_or_else(|| {
        Error::damaged(format_args!("it lacks the marker of {name}"))
            .context(dfs.name(Object::Segment(log, segment)))
    })
}
