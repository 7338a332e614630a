//! Starts that are refused, and starts that race.

use tidelog::{ErrorKind, offline};
use tokio::task::spawn_local;

use crate::dfs::{Fault, Op, ProcessFault};
use crate::ms;
use crate::scene::{Worker, checkpoint_all, play, play_once, rest, start_processes, versions};

#[test]
fn a_store_that_ignores_create_if_absent_is_refused_before_any_seal() {
    play(async |scene| {
        for has_job in [false, true] {
            scene.dfs.lock().ignores_create_if_absent = true;
            let refusal = scene.job().open().await.unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::Refused);
            assert!(refusal.to_string().contains("create-if-absent"), "{refusal}");
            scene.dfs.settle().await;
            assert_eq!(scene.dfs.objects("job/log").len(), if has_job { 2 } else { 0 });
            scene.dfs.lock().ignores_create_if_absent = false;
            let mut worker = Worker::start(scene.job()).await?;
            worker.commit(0..8, worker.job.next_checkpoint_id()).await?;
        }
        Ok(())
    });
}

#[test]
fn a_bad_deployment_does_not_fence_the_healthy_job() {
    play(async |scene| {
        let directory = scene.empty_directory();
        let mut healthy = Worker::start(scene.job().local_folder(&directory)).await?;
        let gone = healthy.commit(0..8, 1).await?;
        healthy.move_on(0..8, 2).await?;
        let other_type = scene.job().declare::<u32, _>("totals", |s| s.value::<bool>("value"));
        for (id, (bad, kind, cause)) in (4..).zip([
            (scene.job().key_groups(64), ErrorKind::Incompatible, "key_groups"),
            (other_type, ErrorKind::Incompatible, "another value type"),
            (scene.job().local_folder(&directory), ErrorKind::Local, "in use"),
            (scene.job().go_back_to(gone), ErrorKind::Invalid, "not among those retained"),
        ]) {
            let refusal = bad.open().await.unwrap_err();
            assert!(refusal.kind() == kind && refusal.to_string().contains(cause), "{refusal:?}");
            rest().await;
            healthy.commit(0..8, id).await?;
        }
        Ok(())
    });
}

#[test]
fn a_writer_cannot_join_the_same_run_twice() {
    play(async |scene| {
        let mut workers = start_processes(|| scene.job(), 2).await?;
        checkpoint_all(&mut workers, 1).await?;
        workers.pop();
        let refusal = scene.job().join(workers[0].job.ticket(), 1).open().await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Invalid);
        assert!(refusal.to_string().contains("start a new run"), "{refusal}");
        Ok(())
    });
}

#[test]
fn a_slow_starter_does_not_take_a_collected_log_for_an_empty_one() {
    play(async |scene| {
        let mut first = Worker::start(scene.job()).await?;
        // It has seen the log empty, and its seal is on the way to segment 0.
        let slow = scene.dfs.trap(Op::Put, "/log/", Fault::Slow, 1);
        let slow_starter = spawn_local(scene.job().open());
        slow.sprung().await;
        first.commit(0..8, 1).await?;
        let mut third = Worker::start(scene.job()).await?;
        third.commit(0..4, 2).await?;
        rest().await;
        slow.lift();
        assert_eq!(slow_starter.await.unwrap().unwrap_err().kind(), ErrorKind::Fenced);
        Ok(())
    });
}

#[test]
fn the_newer_of_two_starters_that_claim_one_source_gets_it() {
    play(async |scene| {
        let client = scene.dfs.client();
        Worker::start(scene.job_at(&client, "source")).await?.commit(0..8, 1).await?;
        let mut starters = Vec::new();
        for _ in 0..2 {
            let slow = scene.dfs.trap(Op::Put, "source/generations/", Fault::Slow, 1);
            let starter = spawn_local(Worker::start(scene.job().claim(client.at("source"))));
            slow.sprung().await;
            starters.push((slow, starter));
        }
        let mut outcomes = Vec::new();
        for (slow, starter) in starters {
            slow.lift();
            outcomes.push(starter.await.unwrap().and_then(|mut w| w.read()).map_err(|e| e.kind()));
        }
        assert_eq!(outcomes, [Err(ErrorKind::Fenced), Ok(versions([(0..8, 1)]))]);
        Ok(())
    });
}

#[test]
fn a_starter_that_sleeps_through_a_claim_is_not_told_of_damage() {
    // It is a run of the source, or one more of the job that claims it.
    for directory in ["source", "job"] {
        for requests in 0..24 {
            play_once(0, async |scene| {
                let client = scene.dfs.client();
                Worker::start(scene.job_at(&client, "source")).await?.move_on(0..8, 1).await?;
                let sleeper = scene.dfs.client();
                sleeper.inject_fault(ProcessFault::Pause(ms(5000)), None, requests);
                let builder =
                    scene.job_at(&sleeper, directory).declare::<u32, _>("totals", |_| Ok(()));
                let builder =
                    if directory == "job" { builder.claim(sleeper.at("source")) } else { builder };
                let starter = spawn_local(Worker::start(builder));
                sleeper.paused.cancelled().await;
                Worker::start(scene.job().claim(client.at("source")))
                    .await?
                    .commit(0..4, 3)
                    .await?;
                Worker::start(scene.job().claim(client.at("source")))
                    .await?
                    .move_on(0..4, 4)
                    .await?;
                scene.job().claim(client.at("source")).open().await?.close().await?;
                assert_eq!(scene.dfs.objects("source/snapshots").len(), 0);
                match starter.await.unwrap() {
                    Ok(_) => {}
                    Err(cause) if cause.kind() == ErrorKind::Fenced => {}
                    Err(cause) => assert!(
                        directory == "source" && cause.to_string().contains("claimed"),
                        "{cause:?}"
                    ),
                }
                Ok(())
            });
        }
    }
}

#[test]
fn a_job_that_starts_under_a_reader_is_not_taken_for_damage() {
    play(async |scene| {
        let slow = scene.dfs.trap(Op::Get, "job/savepoint", Fault::Slow, 1);
        let reader = spawn_local(offline::verify(scene.dfs.client().at("job")));
        rest().await;
        Worker::start(scene.job()).await?.move_on(0..8, 1).await?;
        slow.lift();
        assert_eq!(reader.await.unwrap()?.damage, [""; 0]);
        Ok(())
    });
}
