//! Checkpoints on a store that is slow or away.

use tidelog::ErrorKind;
use tokio::time::{Instant, timeout};

use crate::dfs::{Fault, Op};
use crate::ms;
use crate::scene::{Worker, checkpoint_all, play, rest, start_processes, versions};

#[test]
fn concurrent_checkpoints_complete_in_order_and_keep_their_own_contents() {
    play(async |scene| {
        let mut worker = Worker::start(scene.job().retained_checkpoints(4)).await?;
        let slow = scene.dfs.trap(Op::Put, "/000000000000", Fault::Slow, usize::MAX);
        let mut pending = Vec::new();
        for id in 1..=4 {
            worker.write(0..4, id)?;
            pending.push(worker.backend.checkpoint(id));
        }
        rest().await;
        assert_eq!(scene.data("log").len(), 3, "the later ones are not held up");
        assert!(pending.iter_mut().all(|checkpoint| checkpoint.try_wait().is_none()));
        slow.lift();
        for (id, checkpoint) in (1..).zip(pending) {
            let name = checkpoint.await?.name();
            assert_eq!(scene.restorable(Some(name)).await?, versions([(0..4, id)]));
        }
        Ok(())
    });
}

#[test]
fn an_outage_times_checkpoints_out_and_holds_the_worker_back_until_it_ends() {
    const MEMORY: u64 = 1 << 20;
    play(async |scene| {
        let builder = scene.job().memory(MEMORY).checkpoint_timeout(ms(5000));
        let mut worker = Worker::start(builder).await?;
        scene.dfs.lock().down_until = Instant::now() + ms(60_000);
        let timed_out = worker.commit(0..8, 1).await.unwrap_err();
        assert_eq!(timed_out.kind(), ErrorKind::Aborted);
        assert!(timed_out.to_string().contains("503"), "it names the cause: {timed_out}");

        let mut version = 1;
        while timeout(ms(1000), worker.backend.ready()).await.is_ok() {
            version += 1;
            worker.write(version as u32..version as u32 + 1, version)?;
            drop(worker.backend.checkpoint(version));
            assert!(worker.job.stats().queued_bytes <= MEMORY / 8);
        }
        worker.backend.ready().await?;
        worker.commit(0..1, version + 1).await?;
        assert_eq!(scene.restorable(None).await?, worker.read()?);
        Ok(())
    });
}

#[test]
fn a_hedge_overtakes_a_stuck_upload() {
    play(async |scene| {
        let mut worker = Worker::start(scene.job()).await?;
        for id in 1..=20 {
            worker.commit(0..1, id).await?;
        }
        let (stuck, hedges) =
            (scene.dfs.trap(Op::Put, "/log/", Fault::Slow, 1), worker.job.stats().hedges);
        worker.commit(0..1, 21).await?;
        assert!(worker.job.stats().hedges > hedges);
        stuck.lift();
        scene.dfs.settle().await;
        assert_eq!(scene.restorable(None).await?, versions([(0..1, 21)]));
        Ok(())
    });
}

#[test]
fn the_first_upload_of_a_run_is_hedged() {
    play(async |scene| {
        let mut worker = Worker::start(scene.job().checkpoint_timeout(ms(500))).await?;
        let _stuck = scene.dfs.trap(Op::Put, "/log/", Fault::Slow, 1);
        worker.commit(0..1, 1).await?;
        assert!(worker.job.stats().hedges > 0);
        Ok(())
    });
}

#[test]
fn hedges_stay_within_their_budget_when_every_upload_is_slower_than_the_last() {
    play(async |scene| {
        let mut worker = Worker::start(scene.job()).await?;
        for id in 1..=200 {
            scene.dfs.lock().conditions.latency = id * id / 10 + 1;
            worker.commit(0..1, id).await?;
        }
        let uploads = scene.dfs.requests(Op::Put, "/log/").len();
        assert!((220..=232).contains(&uploads), "{uploads} uploads for 200 checkpoints");
        Ok(())
    });
}

#[test]
fn a_checkpoint_is_retained_although_one_writer_never_heard_of_it() {
    play(async |scene| {
        let mut workers = start_processes(|| scene.job().retained_checkpoints(3), 2).await?;
        let part = workers[0].backend.checkpoint(1).durable().await?;
        workers[1].job.acknowledge(part)?;
        let first = workers[1].backend.checkpoint(1).await?.name();
        checkpoint_all(&mut workers, 2).await?;
        checkpoint_all(&mut workers, 3).await?;
        scene.restorable(Some(first)).await.map(drop)
    });
}
