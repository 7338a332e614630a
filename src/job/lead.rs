//! Writer 0's part in a start: choosing what to restore, and beginning the generation.

use std::time::Duration;

use futures::future::try_join;
use serde::{Deserialize, Serialize};

use super::JobBuilder;
use super::source::{Source, identity};
use crate::dfs::Dfs;
use crate::format::{CheckpointAt, Claim, Generation, Object, Origin, Savepoint, Start};
use crate::key_group::Groups;
use crate::protocol::{
    CheckpointListing, Lineage, Takeover, beside_live_job, check_newest, or_fenced,
};
use crate::recovery::RestoredCheckpoint;
use crate::{Error, ErrorKind, Result, Subtask};

const DEFAULT_KEY_GROUPS: u32 = 128;

/// Says which run of a job a process joins, and what that run restored. Writer 0 gets it from
/// [`Job::ticket`](crate::Job::ticket); send it to the others in any serde format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ticket {
    pub(super) claim: Claim,
    pub(super) start: Start,
    pub(super) restores: Restores,
    /// The absolute name of the location, as writer 0 has it.
    pub(super) location: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Restores {
    Nothing,
    /// The last of the retained checkpoints.
    Own,
    OtherJob(CheckpointAt),
    Savepoint,
}

/// Of the job's own location, and of its source.
#[derive(Clone)]
pub(super) struct Clients {
    pub own: Dfs,
    pub source: Option<Result<Dfs>>,
}

impl Clients {
    pub fn for_running_job(&self) -> Self {
        self.map(Dfs::for_running_job)
    }

    pub fn with_tolerated_outage(&self, tolerated_outage: Duration) -> Self {
        self.map(|dfs| dfs.with_tolerated_outage(tolerated_outage))
    }

    fn map(&self, change: impl Fn(&Dfs) -> Dfs) -> Self {
        Self {
            own: change(&self.own),
            source: self.source.clone().map(|it| it.map(|dfs| change(&dfs))),
        }
    }
}

impl Ticket {
    /// How many processes the run has.
    pub fn writers(&self) -> u32 {
        self.claim.writers
    }

    pub(super) fn is_foreign(&self) -> bool {
        matches!(self.restores, Restores::OtherJob(_) | Restores::Savepoint)
    }

    /// Reads what the run restores, and checks it against what this process has declared.
    pub(super) async fn read_checkpoint(
        &self,
        setup: &JobBuilder,
        clients: &Clients,
        writer: u32,
    ) -> Result<Option<RestoredCheckpoint>> {
        let key_groups = self.start.key_groups;
        // A guess, right when subtasks are dealt out to processes in order.
        let share: Groups = Subtask { index: writer, count: self.claim.writers }.groups(key_groups);
        let source = || {
            let why = "writer 0 starts from a source: give this writer the same with `start_from`";
            clients.source.clone().unwrap_or_else(|| Err(Error::invalid(why)))
        };
        let mut checkpoint = match (&self.restores, self.start.retained.last()) {
            (Restores::Own, Some(at)) => {
                RestoredCheckpoint::of_checkpoint(&clients.own, at, key_groups, share).await?
            }
            (Restores::OtherJob(at), _) => {
                RestoredCheckpoint::of_checkpoint(&source()?, at, key_groups, share).await?
            }
            (Restores::Savepoint, _) => {
                let dfs = source()?;
                let savepoint: Savepoint = dfs.read(Object::Savepoint).await?;
                if self
                    .start
                    .origin
                    .as_ref()
                    .is_none_or(|origin| origin.identity != savepoint.identity)
                {
                    return Err(
                        Error::invalid("it is not writer 0's savepoint").context(&dfs.location)
                    );
                }
                RestoredCheckpoint::of_savepoint(&dfs, savepoint)?
            }
            _ => return Ok(None),
        };
        setup.mapping.apply_to_checkpoint(&mut checkpoint)?;
        setup
            .mapping
            .check_checkpoint(&checkpoint, &setup.declared, setup.coverage)
            .map(|()| Some(checkpoint))
    }
}

pub(super) async fn lead(
    setup: &JobBuilder,
    clients: &Clients,
    writers: u32,
    is_validated: bool,
) -> Result<(Ticket, Option<RestoredCheckpoint>)> {
    let dfs = &clients.own;
    let (newest, savepoint) =
        try_join(Lineage::newest(dfs), dfs.get_range(Object::Savepoint, 0..1)).await?;
    if savepoint.is_some() {
        let why = "it is a savepoint: give the job a location of its own, and start from this one";
        return Err(Error::invalid(why).context(&dfs.location));
    }
    if !is_validated && could_be_refused(setup, newest.as_ref()) {
        rehearse(setup, clients, writers).await?;
    }
    // The claim stops the running job, so from here on giving up would leave none.
    let clients = &clients.with_tolerated_outage(setup.tolerated_outage);
    let dfs = &clients.own;
    let Takeover { claim, found } = Takeover::begin(dfs, newest, writers).await?;
    let found_count = found.as_ref().map_or(0, |found| found.retained.len());
    let ticket = choose(setup, clients, claim, found, setup.claim).await;
    if ticket.is_err() {
        // A successor may have deleted the source that both claim.
        check_newest(dfs, claim.generation).await?;
    }
    let ticket = ticket?;
    let gives_any_up = setup.checkpoint.is_some() || ticket.start.retained.len() < found_count;
    let (checkpoint, ()) = try_join(
        async {
            or_fenced(dfs, claim.generation, ticket.read_checkpoint(setup, clients, 0).await).await
        },
        async {
            // A start that keeps all retained checkpoints need not wait to see them read.
            // Giving some up must, or an unreadable choice would lose the readable ones.
            if !gives_any_up { Takeover::commit(dfs, &ticket.start).await } else { Ok(()) }
        },
    )
    .await?;
    if gives_any_up {
        Takeover::commit(dfs, &ticket.start).await?;
    }
    Ok((ticket, checkpoint))
}

/// Writes nothing, so that a bad deployment does not fence a healthy job.
pub(super) async fn rehearse(
    setup: &JobBuilder,
    clients: &Clients,
    writers: u32,
) -> Result<(Ticket, Option<RestoredCheckpoint>)> {
    let dfs = &clients.own;
    // Later than every generation that exists.
    let generation = Generation { number: u64::MAX, id: crate::executor::random_id() };
    let claim = Claim { generation, writers, last: false };
    let attempt = || async {
        let ticket =
            choose(setup, clients, claim, CheckpointListing::observe(dfs).await?, false).await?;
        ticket.read_checkpoint(setup, clients, 0).await.map(|checkpoint| (ticket, checkpoint))
    };
    match beside_live_job(attempt).await {
        // A racing run may have deleted the source, and has then left a checkpoint here.
        Err(cause) if setup.claim && cause.kind() == ErrorKind::Invalid => {
            beside_live_job(attempt).await
        }
        // What a claim has deleted is not damage.
        Err(cause) if cause.kind() == ErrorKind::Damaged => {
            Lineage::newest(dfs).await?.map_or(Ok(()), |newest| newest.check_unclaimed(dfs))?;
            Err(cause)
        }
        result => result,
    }
}

/// Whether a rehearsal is worth its requests.
fn could_be_refused(setup: &JobBuilder, newest: Option<&Lineage>) -> bool {
    if setup.source.is_some() || setup.checkpoint.is_some() {
        return true;
    }
    let Some(newest) = newest else { return false };
    // What an earlier generation has is not known yet.
    let Some(start) = &newest.start else { return true };
    let asked = setup.options.key_groups;
    let needs_source = start.origin.is_some() && start.retained.is_empty();
    needs_source
        || !setup.declared.is_empty()
        || setup.mapping.has_renames()
        || asked.is_some_and(|asked| asked != start.key_groups)
        || setup.parallelism > start.key_groups.min(asked.unwrap_or(DEFAULT_KEY_GROUPS))
}

/// Step 4: the job's own checkpoint if it has one, else its source, else nothing.
async fn choose(
    setup: &JobBuilder,
    clients: &Clients,
    claim: Claim,
    found: Option<CheckpointListing>,
    claim_source: bool,
) -> Result<Ticket> {
    let (dfs, asked) = (&clients.own, setup.options.key_groups);
    let all = found.as_ref().map_or(&[][..], |found| &found.retained);
    let mut retained = CheckpointListing::through(all, setup.checkpoint)?.to_vec();
    if let (Some(target), Some(given_up)) = (retained.last(), all.get(retained.len())) {
        check_first_roll_back(setup, dfs, target, given_up).await?;
    }
    // A run that ends after one checkpoint never records that this replaces the one before.
    let excess_count = retained.len().saturating_sub(setup.options.retained_checkpoints as usize);
    let is_superseded = |it: &&CheckpointAt| {
        setup.checkpoint.is_none() && Some(it.generation) != all.last().map(|last| last.generation)
    };
    retained.drain(..all[..excess_count].iter().take_while(is_superseded).count());
    // Sinks must go on accepting the output of the checkpoints that were given up.
    let still_back = found.as_ref().filter(|found| found.start.retained.last() == all.last());
    let still_back = still_back.and_then(|found| found.start.went_back_in);
    let went_back_in = match setup.checkpoint {
        Some(_) if retained.len() == all.len() => still_back.or(Some(claim.generation)),
        Some(_) => Some(claim.generation),
        None => still_back,
    };
    let job_id = found.as_ref().map_or(claim.generation.id, |found| found.start.job_id);
    let (key_groups, origin, restores) = match (found.map(|found| found.start), &clients.source) {
        (Some(start), _) if !retained.is_empty() => (start.key_groups, start.origin, Restores::Own),
        (_, Some(source)) => {
            let from = &source.clone()?;
            let source = if claim_source {
                Source::claim(from).await?
            } else {
                Source::observe(from).await?
            };
            let restores =
                source.checkpoint(from)?.cloned().map_or(Restores::Savepoint, Restores::OtherJob);
            let identity = identity(from).await?.ok_or_else(|| from.missing(Object::Claim(1)))?;
            (
                source.key_groups(),
                Some(Origin { location: from.location.to_string(), identity }),
                restores,
            )
        }
        (Some(Start { origin: Some(origin), .. }), None) => {
            return Err(Error::invalid(format_args!(
                "{}: the job was started from {} and has no checkpoint yet: start from that again",
                dfs.location, origin.location
            )));
        }
        _ => (asked.unwrap_or(DEFAULT_KEY_GROUPS), None, Restores::Nothing),
    };
    if let Some(asked) = asked.filter(|&asked| asked != key_groups) {
        let why = format!(
            "key_groups is {asked}, and the state to restore has {key_groups}: leave it unset"
        );
        return Err(Error::incompatible(why));
    }
    Subtask { index: 0, count: setup.parallelism }.check(key_groups)?;
    Ok(Ticket {
        claim,
        start: Start {
            generation: claim.generation,
            job_id,
            key_groups,
            retained,
            origin,
            went_back_in,
        },
        restores,
        location: dfs.location.absolute_name(),
    })
}

/// Refuses to go back to `target` if the next checkpoint, `given_up`, is itself the result of going
/// back to it. The request has then stayed in the program.
async fn check_first_roll_back(
    setup: &JobBuilder,
    dfs: &Dfs,
    target: &CheckpointAt,
    given_up: &CheckpointAt,
) -> Result<()> {
    let start: Start = dfs.read(Object::Start(given_up.generation.number)).await?;
    match start.went_back_in.filter(|_| start.retained.last() == Some(target)) {
        Some(Generation { number, .. }) if number > setup.repeatable_roll_back => {
            Err(Error::invalid(format_args!(
                "generation {number} already went back to {}, and the job has moved on since: \
                 remove `go_back_to`, or add `repeat_roll_back({number})` to go back once more",
                target.name()
            )))
        }
        _ => Ok(()),
    }
}
