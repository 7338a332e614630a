//! A restart finds the newest checkpoint, whole, and the run before it is over.

use tidelog::ErrorKind;
use tidelog::store::File;
use tokio::time::Instant;

use crate::dfs::{Fault, Op, ProcessFault};
use crate::ms;
use crate::scene::{KEYS, Worker, checkpoint_all, play, play_once, rest, versions};

// FLINK-22494
#[test]
fn a_write_whose_reply_was_lost_counts_once() {
    play(async |scene| {
        // The claim, the start record and the checkpoint.
        let lost = ["/generations/", "/starts/", "/log/"]
            .map(|directory| scene.dfs.trap(Op::Put, directory, Fault::LostReply, 1));
        let mut worker = Worker::start(scene.job()).await?;
        worker.commit(0..8, 1).await?;
        lost.iter().for_each(|trap| trap.lift());
        rest().await;
        assert_eq!((worker.job.generation(), worker.job.stats().checkpoints_completed), (1, 1));
        assert_eq!(scene.data("log").len(), 1);
        assert_eq!(scene.dfs.requests(Op::Delete, ""), []);
        assert_eq!(scene.restorable(None).await?, versions([(0..8, 1)]));
        Ok(())
    });
}

// FLINK-22502
#[test]
fn an_unreadable_newest_checkpoint_is_waited_for_or_fails_the_restore() {
    play(async |scene| {
        let mut worker = Worker::start(scene.job().retained_checkpoints(2)).await?;
        worker.commit(0..8, 1).await?;
        worker.commit(0..8, 2).await?;
        let newest = scene.data("log").pop().unwrap();
        drop(worker);

        let for_long = scene.dfs.trap(Op::Get, &newest, Fault::Error, usize::MAX);
        let refusal = scene.job().open().await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Unavailable);
        assert!(refusal.to_string().contains(&newest), "{refusal}");
        for_long.lift();

        let for_a_moment = scene.dfs.trap(Op::Get, &newest, Fault::Error, 6);
        assert_eq!(Worker::start(scene.job()).await?.read()?, versions([(0..8, 2)]));
        for_a_moment.lift();
        Ok(())
    });
}

// FLINK-34667
#[test]
fn local_state_that_is_only_a_part_is_not_taken_for_the_whole() {
    play(async |scene| {
        let directory = scene.empty_directory();
        let leader = scene.job().writers(2).local_folder(&directory).store(File).open().await?;
        let member = scene.job().join(leader.ticket(), 1).open().await?;
        let mut halves = [
            Worker::open(&leader, "totals", 0, 2).await?,
            Worker::open(&member, "totals", 1, 2).await?,
        ];
        halves.iter_mut().try_for_each(|half| half.write(KEYS, 1))?;
        checkpoint_all(&mut halves, 1).await?;
        futures::try_join!(leader.materialize(), member.materialize())?;
        checkpoint_all(&mut halves, 2).await?;
        drop((halves, leader, member));
        rest().await;

        let mut whole = Worker::start(scene.job().local_folder(&directory).store(File)).await?;
        assert_eq!(whole.read()?, versions([(KEYS, 1)]));
        let (downloaded, stored) = (whole.job.stats().bytes_downloaded, scene.traffic(Op::Put) / 2);
        assert!((stored / 3..stored * 2 / 3).contains(&downloaded), "{downloaded} of {stored}");
        Ok(())
    });
}

// SlateDB 1622
#[test]
fn a_writer_paused_through_a_takeover_and_a_collection_acknowledges_nothing_more() {
    play(async |scene| {
        let client = scene.dfs.client();
        let mut paused = Worker::start(scene.job_at(&client, "job")).await?;
        paused.commit(0..8, 1).await?;
        // Only the seal may tell it, and not its look for a successor.
        scene.dfs.trap(Op::Get, "generations/00000002", Fault::Slow, 1);
        rest().await;
        client.inject_fault(ProcessFault::Pause(ms(60_000)), Some(Op::Put), 0);
        paused.write(0..8, 2)?;
        let (pending, old_log) = (paused.backend.checkpoint(2), scene.data("log"));

        let mut successor = Worker::start(scene.job()).await?;
        successor.move_on(0..4, 7).await?;
        rest().await;
        assert!(!old_log.iter().any(|path| scene.holds(path)));
        assert_eq!(pending.await.unwrap_err().kind(), ErrorKind::Fenced);
        assert_eq!(scene.restorable(None).await?, versions([(0..8, 1), (0..4, 7)]));
        Ok(())
    });
}

// SlateDB 684
#[test]
fn thousands_of_tiny_log_objects_are_restored_in_few_round_trips() {
    play_once(0, async |scene| {
        let mut worker = Worker::start(scene.job()).await?;
        for id in 1..2000 {
            worker.commit(0..1, id).await?;
        }
        drop(worker);
        assert_eq!(scene.data("log").len(), 1999);
        // Time is simulated, and each round trip now takes exactly 2 ms of it.
        scene.dfs.lock().conditions.latency = 1;
        let began = Instant::now();
        assert_eq!(Worker::start(scene.job()).await?.read()?, versions([(0..1, 1999)]));
        let round_trips = began.elapsed().as_millis() / 2;
        assert!(round_trips < 50, "{round_trips}");
        Ok(())
    });
}
