//! Beginning a generation: claim, seal, check, choose, record.

use futures::future::{try_join, try_join_all};

use super::log_end::Prefix;
use super::{
    CheckpointListing, Lineage, beside_live_job, check_newest, is_claimed, location_replaced,
    or_fenced,
};
use crate::Result;
use crate::dfs::{Created, Dfs};
use crate::executor::random_id;
use crate::format::{Claim, Enveloped, Generation, Object, Start};

/// A generation that has fenced all earlier ones, and has not started yet.
pub(crate) struct Takeover {
    pub claim: Claim,
    /// What its predecessors left. No later checkpoint of theirs can become complete.
    pub found: Option<CheckpointListing>,
}

impl Takeover {
    /// Steps 1 and 2. `newest` is what the caller has seen; later generations are found here.
    pub async fn begin(dfs: &Dfs, newest: Option<Lineage>, writers: u32) -> Result<Self> {
        let (claim, previous) = claim(dfs, newest, writers, false).await?;
        Self::seal(dfs, claim, previous).await
    }

    async fn seal(dfs: &Dfs, claim: Claim, previous: Option<Lineage>) -> Result<Self> {
        let found = seal_predecessors(dfs, &claim, previous).await;
        Ok(Self { claim, found: or_fenced(dfs, claim.generation, found).await? })
    }

    /// Steps 3 and 5. Only after this may the generation write its log.
    pub async fn commit(dfs: &Dfs, start: &Start) -> Result<()> {
        check_newest(dfs, start.generation).await?;
        let object = Object::Start(start.generation.number);
        dfs.expect_ours(object, dfs.create(object, &start.encode()?.into()).await?)
    }
}

/// Stops a job for good, so that another can have its state, and returns what it left.
pub(crate) async fn end_job(dfs: &Dfs, newest: Lineage) -> Result<Option<CheckpointListing>> {
    let (claim, previous) = claim(dfs, Some(newest), 0, true).await?;
    Ok(Takeover::seal(dfs, claim, previous).await?.found)
}

/// Takes the first free number, and returns the claim with the generation before it.
async fn claim(
    dfs: &Dfs,
    mut previous: Option<Lineage>,
    writers: u32,
    last: bool,
) -> Result<(Claim, Option<Lineage>)> {
    loop {
        if let Some(ended) = previous.as_ref().filter(|previous| last && previous.claim.last) {
            // An earlier or a racing attempt has ended the job, and may not have sealed it.
            return Ok((ended.claim, ended.previous(dfs).await?));
        }
        previous.as_ref().map_or(Ok(()), |previous| previous.check_unclaimed(dfs))?;
        let number = previous.as_ref().map_or(1, |previous| previous.claim.generation.number + 1);
        let claim = Claim { generation: Generation { number, id: random_id() }, writers, last };
        match dfs.create(Object::Claim(number), &claim.encode()?.into()).await? {
            Created::Ours => return Ok((claim, previous)),
            Created::Taken(_) => previous = Some(Lineage::read(dfs, number).await?),
        }
    }
}

async fn seal_predecessors(
    dfs: &Dfs,
    claim: &Claim,
    mut previous: Option<Lineage>,
) -> Result<Option<CheckpointListing>> {
    // On a store that overwrites, a seal could replace an acknowledged object. So the proof has to
    // come before the first seal, but reading need not wait for it.
    let (object, bytes) = (Object::Claim(claim.generation.number), claim.encode()?.into());
    // The location may also have been emptied since `previous` was read, and hold another job.
    let predecessor = previous.as_ref().map(|previous| previous.claim.generation);
    let proof = async {
        let is_same_job = async {
            match predecessor {
                Some(generation) if !is_claimed(dfs, generation).await? => {
                    Err(location_replaced(dfs, generation))
                }
                _ => Ok(()),
            }
        };
        try_join(dfs.prove_exclusive(object, &bytes), is_same_job).await.map(drop)
    };
    let proof = futures::FutureExt::shared(proof);
    while let Some(lineage) = previous {
        let logs = lineage.claim.logs().map(|log| {
            let proof = proof.clone();
            async move {
                let listed = beside_live_job(|| Prefix::listed(dfs, log));
                try_join(listed, proof).await?.0.seal(dfs).await?.view(dfs).await
            }
        });
        // A generation without a start record may be about to write one, so it is sealed as well.
        if let Some(listing) = lineage.list_checkpoints(dfs, &try_join_all(logs).await?).await? {
            return Ok(Some(listing));
        }
        previous = lineage.previous(dfs).await?;
    }
    proof.await.map(|()| None)
}
