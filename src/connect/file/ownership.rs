//! Who owns an output, and how far it is committed. `design/protocol.md` gives the rules.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};

use super::CONCURRENT_REQUESTS;
use super::names::{self, COMMITS, PART, Record};
use crate::connect::{Committed, Start};
use crate::dfs::{Created, StoreClient};
use crate::format::{DiscardedFiles, Enveloped, OutputOwner};
use crate::protocol::{fenced, is_claimed};
use crate::{Error, ErrorKind, Result};

/// The records of an output, as one listing found them.
pub(super) struct OutputRecords {
    /// The newest owner record, and its number.
    owner: Option<(u64, OutputOwner)>,
    /// Sorted.
    records: Vec<Record>,
    /// Without an owner, the lineages that files and commit records show, each with the newest
    /// checkpoint among its files.
    found_lineages: BTreeMap<u64, Option<u64>>,
}

/// Proof that a run was the owner of an output when it looked.
pub(super) struct Ownership {
    number: u64,
}

impl OutputRecords {
    pub async fn read(client: &StoreClient) -> Result<Self> {
        let mut records = Self::read_without_files(client).await?;
        if records.owner.is_none() {
            // The output is new or of format 1, or a clean-up by age has deleted its owner record.
            records.found_lineages = records.get_commits().map(|commit| (commit.0, None)).collect();
            for file in client.list("", Some(PART), 1, |path, _| names::parse_part(path)).await? {
                let newest = records.found_lineages.entry(file.lineage).or_default();
                *newest = Some(file.checkpoint).max(*newest);
            }
        }
        Ok(records)
    }

    pub async fn read_without_files(client: &StoreClient) -> Result<Self> {
        let mut records = client.list(COMMITS, None, 1, |path, _| Record::parse(path)).await?;
        records.sort();
        let newest = records.iter().rev().find_map(|record| match record {
            Record::Owner(number) => Some(*number),
            _ => None,
        });
        let owner = match newest {
            Some(number) => Some((number, read_record(client, Record::Owner(number)).await?)),
            None => None,
        };
        Ok(Self { owner, records, found_lineages: BTreeMap::new() })
    }

    /// Returns how far each lineage is committed.
    pub fn get_committed(&self) -> Vec<Committed> {
        let adopted = self.get_lineages().iter().filter_map(|(&id, &newest)| Some((id, newest?)));
        let recorded = self.get_commits().map(|(lineage, _, checkpoint)| (lineage, checkpoint));
        adopted
            .chain(recorded)
            .map(|(lineage, checkpoint)| Committed { lineage, checkpoint })
            .collect()
    }

    /// Whether the commit of a batch has begun, so that a consumer may have taken its files. It is
    /// `None` if the lineage has never owned this output.
    pub fn is_commit_begun(&self, lineage: u64, subtask: u32, checkpoint: u64) -> Option<bool> {
        let mut own =
            self.get_commits().filter(|commit| (commit.0, commit.1) == (lineage, subtask));
        if own.any(|commit| commit.2 >= checkpoint) {
            return Some(true);
        }
        Some(*self.owner.as_ref()?.1.lineages.get(&lineage)? >= Some(checkpoint))
    }

    /// Reads the names of all staged files that were deleted uncommitted.
    pub async fn read_discarded(&self, client: &StoreClient) -> Result<BTreeSet<String>> {
        let records = self.records.iter().filter(|record| matches!(record, Record::Discarded(_)));
        let reads: Vec<_> = records.map(|&record| read_record(client, record)).collect();
        let lists = stream::iter(reads).buffered(CONCURRENT_REQUESTS);
        lists.map_ok(|DiscardedFiles(names)| names).try_concat().await
    }

    /// Returns the commit records that a later one of the same subtask replaces.
    pub fn get_superseded(&self) -> Vec<Record> {
        let superseded = self.records.array_windows().filter(|pair| {
            matches!(pair, [
                Record::Commit { lineage, subtask, .. },
                Record::Commit { lineage: next_lineage, subtask: next_subtask, .. },
            ] if (lineage, subtask) == (next_lineage, next_subtask))
        });
        superseded.map(|[record, _]| *record).collect()
    }

    /// Returns the proof if the run of `start` is the owner.
    pub fn get_ownership(&self, start: &Start) -> Result<Option<Ownership>> {
        match &self.owner {
            Some((_, owner)) if owner.run != start.run.generation => Ok(None),
            Some((_, owner)) if owner.operator != start.operator => Err(shared_output_error(owner)),
            owner => Ok(owner.as_ref().map(|(number, _)| Ownership { number: *number })),
        }
    }

    /// Refuses a run that may not follow the owner, if there is one.
    pub async fn check_owner(&self, start: &Start) -> Result<()> {
        let Some((_, owner)) = &self.owner else { return Ok(()) };
        if self.get_ownership(start)?.is_some() {
            return Ok(());
        }
        let dfs = start.run.dfs.clone();
        let dfs = start.run.tolerated_outage.map_or(dfs.clone(), |t| dfs.with_tolerated_outage(t));
        if is_claimed(&dfs, owner.run).await? {
            return if owner.run.number > start.generation { Err(fenced(&dfs)) } else { Ok(()) };
        }
        // A start from a source hands the output over, once.
        let is_successor = start.run.is_foreign
            && start.restored_lineage.is_some_and(|lineage| self.has_lineage(lineage))
            && !self.has_lineage(start.lineage);
        if is_successor { Ok(()) } else { Err(self.other_owner_error(start, owner)) }
    }

    /// Refuses an output other than the one that the restored lineage has written to.
    pub fn check_lineage(&self, start: &Start, has_pending_files: bool) -> Result<()> {
        // Whether a new sink or a roll-back may go on depends only on what is committed.
        let is_continued = start.restored_lineage.is_some() && !start.is_roll_back();
        // In format 1, the output shows a roll-back only from its first commit on. Pending files
        // are looked for afterwards, which decides it.
        let may_follow_others = self.owner.is_none() && (has_pending_files || start.run.has_origin);
        if !is_continued || self.has_lineage(start.lineage) {
            Ok(())
        } else if start.has_committed || !(may_follow_others || self.get_committed().is_empty()) {
            Err(Error::damaged(format_args!(
                "it is not the output that sink {:?} has written to, or its {COMMITS} is gone: \
                 give the job the output that it had. To move on to another output, start a job \
                 from this one at a new location",
                start.operator
            )))
        } else {
            Ok(())
        }
    }

    /// Makes the run of `start` the owner, unless another has become that since the listing.
    pub async fn try_take_over(
        &self,
        client: &StoreClient,
        start: &Start,
    ) -> Result<Option<Ownership>> {
        let mut lineages = self.get_lineages().clone();
        if self.owner.is_none()
            && let Some((lineage, restored)) = start.restored_lineage.zip(start.restored)
        {
            // The validation has accounted for the files of the restored checkpoint.
            let newest = lineages.entry(lineage).or_default();
            *newest = Some(restored.name.id).max(*newest);
        }
        lineages.entry(start.lineage).or_default();
        let owner = OutputOwner {
            run: start.run.generation,
            location: start.run.dfs.location.absolute_name(),
            operator: start.operator.clone(),
            lineages,
        };
        let number = self.owner.as_ref().map_or(1, |(number, _)| number.saturating_add(1));
        let created =
            client.create(&Record::Owner(number).to_string(), &owner.encode()?.into()).await?;
        Ok(matches!(created, Created::Ours).then_some(Ownership { number }))
    }

    fn get_lineages(&self) -> &BTreeMap<u64, Option<u64>> {
        self.owner.as_ref().map_or(&self.found_lineages, |(_, owner)| &owner.lineages)
    }

    fn has_lineage(&self, lineage: u64) -> bool {
        self.get_lineages().contains_key(&lineage)
    }

    fn get_commits(&self) -> impl Iterator<Item = (u64, u32, u64)> {
        self.records.iter().filter_map(|record| match *record {
            Record::Commit { lineage, subtask, checkpoint } => Some((lineage, subtask, checkpoint)),
            _ => None,
        })
    }

    fn other_owner_error(&self, start: &Start, owner: &OutputOwner) -> Error {
        let OutputOwner { location, run, .. } = owner;
        if *location != start.run.dfs.location.absolute_name() {
            let takeover = match start.run.is_foreign && start.restored_lineage.is_none() {
                true => {
                    "stop that job and delete the output's _commits, since the restored \
                         checkpoint has no state of this sink"
                }
                false => {
                    "take this one over by starting from that job or its savepoint at a new \
                          location"
                }
            };
            return Error::invalid(format_args!(
                "the output belongs to the job at {location}: give this job an output of its own, \
                 or {takeover}"
            ));
        }
        let progress = match self.get_committed().iter().map(|batch| batch.checkpoint).max() {
            Some(newest) => format!("output is committed up to checkpoint {newest}"),
            None => "the output is owned".to_owned(),
        };
        Error::damaged(format_args!(
            "{progress} by generation {} of a job at {location}, which is no longer there: its \
             checkpoints were deleted or replaced, so going on would repeat output. Bring them \
             back, start afresh with an empty output, or roll back on purpose by starting from a \
             savepoint at a new location",
            run.number
        ))
    }
}

impl Ownership {
    /// Records the `names` of staged files that are about to be deleted. A savepoint of a checkpoint
    /// that was given up may list one, and a commit record alone would make it look committed.
    pub async fn record_discarded(
        &self,
        client: &StoreClient,
        names: BTreeSet<String>,
    ) -> Result<()> {
        let (path, bytes) =
            (Record::Discarded(self.number).to_string(), DiscardedFiles(names).encode()?);
        client.create(&path, &bytes.into()).await.map(drop)
    }

    /// Fails unless the run of `start` is still the owner. Numbers are dense, so two reads decide it.
    pub async fn check(&self, client: &StoreClient, start: &Start) -> Result<()> {
        let next = Record::Owner(self.number.saturating_add(1)).to_string();
        let (owner, next) = futures::try_join!(
            read_record::<OutputOwner>(client, Record::Owner(self.number)),
            client.get(&next, None)
        )?;
        if owner.run == start.run.generation && next.is_none() {
            return Ok(());
        }
        let why = "a newer run, of this job or another, has taken the output over";
        Err(Error::new(ErrorKind::Fenced, why).context(&client.location))
    }
}

async fn read_record<T: Enveloped>(client: &StoreClient, record: Record) -> Result<T> {
    let path = record.to_string();
    let decoded = client.get(&path, None).await?.map_or_else(
        || Err(Error::damaged("it is missing: the output was deleted while the job ran")),
        |bytes| T::decode(&bytes),
    );
    decoded.map_err(|cause| cause.context(client.resolve(&path)))
}

fn shared_output_error(owner: &OutputOwner) -> Error {
    Error::invalid(format_args!(
        "another sink of this job, {:?}, writes there: give each its own location",
        owner.operator
    ))
}
