//! All garbage goes, and nothing else.

use tidelog::Deterministic;

use crate::dfs::{Fault, Op, ProcessFault};
use crate::ms;
use crate::scene::{KEYS, Worker, checkpoint_all, play, rest, start_processes, versions};

// FLINK-7268
#[test]
fn a_delete_that_is_pending_across_a_restart_hits_nothing_live() {
    play(async |scene| {
        let slow = scene.dfs.trap(Op::Delete, "", Fault::Slow, 2);
        let mut worker = Worker::start(scene.job()).await?;
        worker.move_on(0..8, 1).await?;
        worker.move_on(0..8, 3).await?;
        slow.sprung().await;
        drop(worker);
        // The new run uses the same segment and snapshot numbers.
        Worker::start(scene.job()).await?.commit(0..4, 5).await?;
        slow.lift();
        scene.dfs.settle().await;
        assert_eq!(scene.restorable(None).await?, versions([(0..8, 3), (0..4, 5)]));
        Ok(())
    });
}

// FLINK-25511
#[test]
fn an_upload_that_is_in_no_checkpoint_is_collected() {
    play(async |scene| {
        let mut worker = Worker::start(scene.job()).await?;
        worker.commit(0..8, 1).await?;
        worker.job.materialize().await?;
        drop(worker);
        let orphans = scene.data("snapshots");
        assert!(!orphans.is_empty());
        let mut worker = Worker::start(scene.job()).await?;
        worker.commit(0..4, 2).await?;
        rest().await;
        assert!(!orphans.iter().any(|path| scene.holds(path)));
        Ok(())
    });
}

// FLINK-26485
#[test]
fn a_duplicate_that_lands_after_its_collection_is_collected_again() {
    play(async |scene| {
        let mut worker = Worker::start(scene.job()).await?;
        let late = scene.dfs.trap(Op::Put, "/log/", Fault::Straggler, 1);
        worker.move_on(0..8, 1).await?;
        let first = scene.dfs.requests(Op::Put, "/log/").remove(0).path;
        rest().await;
        assert!(!scene.holds(&first));
        late.lift();
        scene.dfs.settle().await;
        assert!(scene.holds(&first));
        assert_eq!(scene.restorable(None).await?, versions([(0..8, 1)]));
        worker.move_on(0..8, 3).await?;
        rest().await;
        assert!(!scene.holds(&first));
        Ok(())
    });
}

// FLINK-38347
#[test]
fn lost_completion_notices_only_delay_the_cleanup() {
    play(async |scene| {
        let builder = || scene.job().checkpoint_timeout(ms(1000)).retained_checkpoints(2);
        let mut workers = start_processes(builder, 2).await?;
        // Writer 1 hears of these, and writer 0 does not.
        let mut complete = Vec::new();
        for id in 1..=2 {
            workers.iter_mut().try_for_each(|worker| worker.write(0..16, id))?;
            let part = workers[0].backend.checkpoint(id).durable().await?;
            workers[1].job.acknowledge(part)?;
            complete.push(workers[1].backend.checkpoint(id).await?.name());
            for worker in &workers {
                worker.job.materialize().await?;
            }
        }
        let early = scene.data("log");
        checkpoint_all(&mut workers, 3).await?;
        checkpoint_all(&mut workers, 4).await?;
        rest().await;
        assert!(!early.iter().any(|path| scene.holds(path)));
        assert!(scene.restorable(Some(complete[1])).await.is_err());
        assert_eq!(scene.restorable(None).await?, versions([(0..16, 2)]));
        Ok(())
    });
}

// Arroyo 1086
#[test]
fn the_next_run_finishes_a_collection_that_died_half_way() {
    play(async |scene| {
        let client = scene.dfs.client();
        client.inject_fault(ProcessFault::Crash, Some(Op::Delete), 3);
        let mut worker = Worker::start(scene.job_at(&client, "job")).await?;
        for id in 1..=8 {
            worker.commit(0..8, id).await?;
        }
        worker.move_on(0..8, 9).await?;
        client.crashed.cancelled().await;
        scene.dfs.settle().await;
        assert_eq!(scene.dfs.requests(Op::Delete, "").len(), 4);

        let left = scene.data("log");
        Worker::start(scene.job()).await?.commit(0..4, 11).await?;
        let mut worker = Worker::start(scene.job()).await?;
        worker.commit(0..2, 12).await?;
        rest().await;
        assert!(!left.iter().any(|path| scene.holds(path)));
        assert_eq!(worker.read()?, versions([(0..8, 9), (0..4, 11), (0..2, 12)]));
        Ok(())
    });
}

#[test]
fn a_download_follows_a_table_whose_pack_is_collected() {
    play(async |scene| {
        // The state exceeds the budget, and a pack takes several requests.
        let builder = || scene.job().memory(512 << 10);
        Worker::start(builder()).await?.move_on(KEYS, 1).await?;
        let pack = scene.data("snapshots").remove(0);
        Deterministic::set_lazy_restore(true);
        let slow = scene.dfs.trap(Op::Get, &pack, Fault::Slow, 1);
        let mut worker = Worker::start(builder()).await?;
        slow.sprung().await;
        // The pack's other tables are compacted away, so a snapshot moves the one that is late.
        for id in [3, 5, 7] {
            worker.move_on(KEYS, id).await?;
        }
        rest().await;
        assert!(!scene.holds(&pack));
        slow.lift();
        rest().await;
        worker.commit(0..4, 9).await?;
        assert_eq!(worker.read()?, versions([(KEYS, 7), (0..4, 9)]));
        Ok(())
    });
}
