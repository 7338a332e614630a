//! Starting from a savepoint or another job, going back, and state that nobody opens.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tidelog::offline::{self, Sweep};
use tidelog::{CheckpointName, ErrorKind, Result, deterministic};

use crate::bucket::Bucket;
use crate::failure;
use crate::fleet::{Fleet, contents_of, job};
use crate::workload::{Contents, OPERATOR};

/// A running job after round 6, and a savepoint of it.
async fn sources() -> Result<(Fleet, [Arc<Bucket>; 2])> {
    let (running, saved) = (Bucket::new(), Bucket::new());
    let fleet = Fleet::with_history(job(running.at())).await?;
    offline::savepoint(running.at(), saved.at()).await?;
    Ok((fleet, [running, saved]))
}

async fn let_collectors_run() {
    tokio::time::sleep(Duration::from_secs(30)).await;
}

/// All but the few bytes that keep a claimed job from running again.
async fn data_objects(bucket: &Bucket) -> Vec<String> {
    let mut objects = bucket.objects().await;
    objects.retain(|name, bytes| {
        let is_seal = name.starts_with("log/") && bytes.len() == 19;
        !(is_seal || name.starts_with("generations/") || name.starts_with("starts/"))
    });
    objects.into_keys().collect()
}

#[tokio::test(start_paused = true)]
async fn without_a_claim_the_source_is_only_read_and_can_go_after_a_checkpoint() -> Result<()> {
    let _seeded = deterministic(1);
    let (mut original, sources) = sources().await?;
    for source in &sources {
        let (own, source) = (Bucket::new(), source.client(|_| {}));
        let from_source = job(own.at()).start_from(source.at());
        drop(Fleet::single(from_source.clone()).await?);
        // After a crash before the first checkpoint, an empty start would lose all state.
        let forgotten = failure(job(own.at()).open().await, ErrorKind::Invalid);
        assert!(forgotten.contains("start from that again"), "{forgotten}");

        let mut fleet = Fleet::open(from_source, 2, 4).await?;
        assert!(fleet.jobs[0].restored().is_some_and(|from| from.requested && from.name.id == 6));
        fleet.play(7..=7).await?;
        let crashed = Bucket::holding(&own.objects().await).await;
        fleet.materialize().await?;
        fleet.play(8..=9).await?;
        fleet.close().await?;
        offline::gc(own.at(), Sweep::Delete).await?;
        assert_eq!(source.writes.load(Relaxed), 0);

        let source_is_gone = job(crashed.at()).start_from(Bucket::new().at());
        assert_eq!(Fleet::single(source_is_gone).await?.read()?, Contents::after(7));
    }
    original.play(7..=7).await.map(drop)
}

#[tokio::test(start_paused = true)]
async fn a_claim_ends_the_source_and_deletes_it_after_the_first_checkpoint() -> Result<()> {
    let _seeded = deterministic(1);
    let (mut original, sources) = sources().await?;
    for source in &sources {
        let own = Bucket::new();
        let mut fleet = Fleet::open(job(own.at()).claim(source.at()), 2, 2).await?;
        let_collectors_run().await;
        assert_eq!(contents_of(source.at()).await?, Contents::after(6));
        fleet.play(7..=7).await?;
        let_collectors_run().await;
        assert_eq!(data_objects(source).await, [""; 0]);
        assert_eq!(contents_of(own.at()).await?, Contents::after(7));
    }
    failure(original.play(7..=7).await, ErrorKind::Fenced);
    let ended = sources[0].at();
    for refused in [job(&ended).open().await.map(drop), offline::inspect(&ended).await.map(drop)] {
        assert!(failure(refused, ErrorKind::Invalid).contains("claimed"));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_claim_is_finished_after_crashes_before_and_after_the_first_checkpoint() -> Result<()> {
    let _seeded = deterministic(1);
    for source in sources().await?.1 {
        let own = Bucket::new();
        drop(Fleet::single(job(own.at()).claim(source.at())).await?);

        let undeletable = source.client(|client| client.refuses_deletes = true);
        let mut fleet = Fleet::single(job(own.at()).claim(undeletable.at())).await?;
        assert_eq!(fleet.read()?, Contents::after(6));
        fleet.play(7..=7).await?;
        let_collectors_run().await;
        drop(fleet);
        assert_ne!(data_objects(&source).await, [""; 0]);

        let mut fleet = Fleet::single(job(own.at()).claim(source.at())).await?;
        assert_eq!(fleet.read()?, Contents::after(7));
        fleet.play(8..=8).await?;
        let_collectors_run().await;
        assert_eq!(data_objects(&source).await, [""; 0]);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_claim_leaves_alone_what_was_put_at_the_source_later() -> Result<()> {
    let _seeded = deterministic(1);
    let (own, (_, [_, saved])) = (Bucket::new(), sources().await?);
    let mut fleet = Fleet::single(job(own.at()).claim(saved.at())).await?;
    fleet.play(7..=7).await?;
    fleet.close().await?;
    offline::savepoint(own.at(), saved.at()).await?;

    let mut fleet = Fleet::single(job(own.at()).claim(saved.at())).await?;
    fleet.play(8..=8).await?;
    fleet.close().await?;
    assert_eq!(contents_of(saved.at()).await?, Contents::after(7));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_cannot_work_does_not_end_the_source() -> Result<()> {
    let _seeded = deterministic(1);
    let (mut original, [running, _]) = sources().await?;
    let claim = job(Bucket::new().at()).claim(running.at());
    failure(claim.clone().key_groups(16).open().await, ErrorKind::Incompatible);
    let wrong_type = claim.declare::<str, _>(OPERATOR, |states| states.value::<String>("totals"));
    failure(wrong_type.open().await, ErrorKind::Incompatible);
    original.play(7..=7).await.map(drop)
}

#[tokio::test(start_paused = true)]
async fn going_back_gives_up_the_later_checkpoints() -> Result<()> {
    let _seeded = deterministic(1);
    let own = Bucket::new();
    let job = job(own.at()).retained_checkpoints(5);
    let retained = async || {
        let found = offline::inspect(own.at()).await?.checkpoints;
        Result::<Vec<_>>::Ok(found.iter().map(|c| (c.name.generation, c.name.id)).collect())
    };
    let mut fleet = Fleet::with_history(job.clone()).await?;
    let_collectors_run().await;
    assert!(retained().await?.ends_with(&[(1, 2), (2, 3), (2, 4), (2, 5), (2, 6)]));

    fleet.play(7..=7).await?;
    let too_old = job.clone().go_back_to(CheckpointName { generation: 1, id: 1 });
    assert!(failure(too_old.open().await, ErrorKind::Invalid).contains("not among those retained"));
    // The refusal has fenced nobody.
    fleet.play(8..=8).await?;
    fleet.close().await?;

    for id in [6, 4] {
        let back = job.clone().go_back_to(CheckpointName { generation: 2, id });
        assert_eq!(Fleet::open(back, 1, 5).await?.read()?, Contents::after(id));
    }
    assert_eq!(retained().await?, [(2, 4)]);
    offline::gc(own.at(), Sweep::Delete).await?;
    let mut fleet = Fleet::single(job).await?;
    assert_eq!(fleet.read()?, Contents::after(4));
    fleet.play(5..=5).await?;
    assert_eq!(retained().await?, [(2, 4), (5, 5)]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_unopened_operator_is_reported_and_kept_until_it_is_dropped() -> Result<()> {
    let _seeded = deterministic(1);
    let (own, resaved, (_, [_, saved])) = (Bucket::new(), Bucket::new(), sources().await?);
    let other = job(own.at()).start_from(saved.at()).keep_operator(OPERATOR).open().await?;
    let mut backend = other.backend::<str>("other").await?;
    assert_eq!(other.unopened_operators(), [OPERATOR]);
    backend.checkpoint(7).await?;
    other.close_with_savepoint(resaved.at()).await?;

    let operators = async || {
        let found = offline::inspect(own.at()).await?.checkpoints.pop().unwrap().operators;
        Result::<Vec<_>>::Ok(found.into_iter().map(|op| (op.name, op.unopened)).collect())
    };
    assert_eq!(operators().await?, [(OPERATOR.to_owned(), true), ("other".to_owned(), false)]);
    assert_eq!(contents_of(own.at()).await?, Contents::after(6));
    assert_eq!(contents_of(resaved.at()).await?, Contents::after(6));

    let dropping = job(own.at()).drop_operator(OPERATOR).open().await?;
    dropping.backend::<str>("other").await?.checkpoint(8).await?;
    assert_eq!(dropping.unopened_operators(), [""; 0]);
    dropping.close().await?;
    assert_eq!(operators().await?, [("other".to_owned(), false)]);
    assert!(!own.objects().await.keys().any(|name| crate::bucket::is_pack(name)));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn unopened_states_are_reported_and_kept_until_they_are_dropped() -> Result<()> {
    let _seeded = deterministic(1);
    let (own, (_, [_, saved])) = (Bucket::new(), sources().await?);
    let job = job(own.at()).start_from(saved.at()).open().await?;
    let mut backend = job.backend::<str>(OPERATOR).await?;
    backend.value::<u64>("totals")?;
    let unopened = backend.unopened_states().join(" ");
    assert_eq!(
        unopened,
        "deadlines largest offsets orders reminders rounds rules sums tags windows"
    );
    backend.checkpoint(7).await?;
    assert_eq!(contents_of(own.at()).await?, Contents::after(6));

    ["tags", "deadlines", "rules"].into_iter().try_for_each(|name| backend.drop_state(name))?;
    backend.checkpoint(8).await?;
    let (tags, deadlines, rules) = Default::default();
    let rest = Contents { tags, deadlines, rules, ..Contents::after(6) };
    assert_eq!(contents_of(own.at()).await?, rest);
    Ok(())
}
