//! An object that several have a use for lives until the last is done.

use tidelog::{ErrorKind, offline};

use crate::dfs::{Fault, Op};
use crate::ms;
use crate::scene::{KEYS, Worker, checkpoint_all, play, rest, start_processes, versions};

// FLINK-28440
#[test]
fn a_log_object_of_several_backends_stays_until_all_are_free_of_it() {
    play(async |scene| {
        let job = scene.job().open().await?;
        let mut both =
            [Worker::open(&job, "other", 0, 1).await?, Worker::open(&job, "totals", 0, 1).await?];
        // The snapshot has the first backend's cut, and the second cuts only after it.
        both[0].write(0..8, 1)?;
        both[1].write(0..8, 1)?;
        let early = both[0].backend.checkpoint(1);
        job.materialize().await?;
        both[1].backend.checkpoint(1).await?;
        early.await?;
        let [shared] = &scene.data("log")[..] else { panic!("the cuts are in two objects") };
        checkpoint_all(&mut both, 2).await?;
        rest().await;
        assert!(scene.holds(shared));
        assert_eq!(scene.restorable(None).await?, versions([(0..8, 1)]));

        job.materialize().await?;
        checkpoint_all(&mut both, 3).await?;
        rest().await;
        assert!(!scene.holds(shared));
        Ok(())
    });
}

// FLINK-28440
#[test]
fn a_pending_checkpoint_outlives_many_materializations() {
    play(async |scene| {
        let mut worker = Worker::start(scene.job()).await?;
        worker.move_on(0..8, 1).await?;
        rest().await;
        let slow = scene.dfs.trap(Op::Put, "/log/", Fault::Slow, usize::MAX);
        worker.write(0..4, 3)?;
        let pending = worker.backend.checkpoint(3);
        for version in 4..9 {
            // Enough to be cut without a barrier.
            worker.write(KEYS, version)?;
            worker.job.materialize().await?;
            offline::gc(scene.dfs.client().at("job"), offline::Sweep::Delete).await?;
        }
        assert!(worker.job.stats().materializations > 3);
        slow.lift();
        pending.await?;
        rest().await;
        assert_eq!(scene.restorable(None).await?, versions([(0..8, 1), (0..4, 3)]));
        Ok(())
    });
}

// FLINK-24611
#[test]
fn the_uploads_of_an_aborted_checkpoint_stay_for_the_next() {
    play(async |scene| {
        let mut worker = Worker::start(scene.job().checkpoint_timeout(ms(500))).await?;
        let slow = scene.dfs.trap(Op::Put, "/log/", Fault::Slow, usize::MAX);
        assert_eq!(worker.commit(0..8, 1).await.unwrap_err().kind(), ErrorKind::Aborted);
        slow.lift();
        worker.commit(8..9, 2).await?;
        worker.job.close().await?;
        assert_eq!(scene.restorable(None).await?, versions([(0..8, 1), (8..9, 2)]));
        Ok(())
    });
}

// FLINK-26101
#[test]
fn a_snapshot_shared_after_a_scale_out_lives_until_its_last_user_is_done() {
    play(async |scene| {
        Worker::start(scene.job()).await?.move_on(KEYS, 1).await?;
        let pack = scene.data("snapshots").remove(0);
        let mut workers = start_processes(|| scene.job(), 2).await?;
        checkpoint_all(&mut workers, 3).await?;
        for (index, id) in [(0, 4), (1, 8)] {
            assert!(scene.holds(&pack));
            workers[index].write(KEYS, 4)?;
            checkpoint_all(&mut workers, id).await?;
            // A key group is stored anew once it has changed by more than its size.
            for id in id + 1..id + 4 {
                workers[index].write(KEYS, id)?;
                workers[index].write(KEYS, 4)?;
                workers[index].job.materialize().await?;
                workers[0].job.materialize().await?;
                checkpoint_all(&mut workers, id).await?;
                rest().await;
            }
            let restored = scene.restorable(None).await?;
            assert_eq!(restored.len(), KEYS.len());
            assert_eq!(restored.values().all(|&version| version == 4), index == 1);
        }
        assert!(!scene.holds(&pack));
        Ok(())
    });
}

// FLINK-26985
#[test]
fn a_source_that_is_not_claimed_is_never_touched() {
    play(async |scene| {
        let client = || scene.dfs.client();
        Worker::start(scene.job_at(&client(), "source")).await?.move_on(0..8, 1).await?;
        rest().await;
        let before = scene.dfs.objects("source");
        for id in [3, 5] {
            let mut worker = Worker::start(scene.job().start_from(client().at("source"))).await?;
            worker.move_on(0..4, id).await?;
            rest().await;
        }
        assert_eq!(scene.dfs.objects("source"), before);
        before.keys().for_each(|path| scene.dfs.remove(path));
        assert_eq!(scene.restorable(None).await?, versions([(0..8, 1), (0..4, 5)]));
        Ok(())
    });
}

// FLINK-21351, FLINK-40302
#[test]
fn a_savepoint_replaces_no_checkpoint_and_stops_no_materialization() {
    play(async |scene| {
        let (mut worker, client) = (Worker::start(scene.job()).await?, scene.dfs.client());
        let retained = worker.commit(0..8, 1).await?;
        offline::savepoint(client.at("job"), client.at("saved")).await?;
        rest().await;
        assert_eq!(scene.restorable(Some(retained)).await?, versions([(0..8, 1)]));

        let first = scene.data("log").remove(0);
        worker.move_on(0..8, 2).await?;
        rest().await;
        assert!(!scene.holds(&first));
        let from_savepoint = scene.job_at(&client, "other").start_from(client.at("saved"));
        assert_eq!(Worker::start(from_savepoint).await?.read()?, versions([(0..8, 1)]));
        Ok(())
    });
}
