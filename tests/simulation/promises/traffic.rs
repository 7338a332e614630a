//! Requests and bytes follow processes and changes, and not backends or the size of the state.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use tokio::time::Instant;

use crate::dfs::Op;
use crate::ms;
use crate::scene::{KEYS, Worker, checkpoint_all, play, rest};

#[test]
fn a_checkpoint_is_one_put_and_one_round_trip() {
    play(async |scene| {
        // Time is simulated, and each way takes exactly 1 ms of it.
        scene.dfs.lock().conditions.latency = 1;
        let mut worker = Worker::start(scene.job()).await?;
        for id in 1..=20 {
            let began = Instant::now();
            worker.commit(0..32, id).await?;
            assert_eq!(began.elapsed(), ms(2));
        }
        assert_eq!(scene.dfs.requests(Op::Put, "/log/").len(), 20);
        assert_eq!(scene.dfs.requests(Op::Put, "/snapshots/"), []);
        Ok(())
    });
}

#[test]
fn sixty_four_backends_upload_as_few_objects_as_one() {
    play(async |scene| {
        let mut objects = Vec::new();
        for count in [1, 64] {
            let directory = format!("of-{count}");
            let job = scene.job_at(&scene.dfs.client(), &directory).open().await?;
            let open = (0..count).map(|index| Worker::open(&job, "totals", index, count));
            let mut workers = try_join_all(open).await?;
            for id in 1..=4 {
                workers.iter_mut().try_for_each(|worker| worker.write(0..128, id))?;
                checkpoint_all(&mut workers, id).await?;
                job.materialize().await?;
            }
            let paths = scene.dfs.requests(Op::Put, &directory).into_iter().map(|it| it.path);
            objects.push(BTreeSet::from_iter(paths).len());
        }
        assert_eq!(objects[0], objects[1]);
        Ok(())
    });
}

#[test]
fn a_quarter_of_the_key_groups_costs_little_more_than_a_quarter_of_the_download() {
    play(async |scene| {
        let mut worker = Worker::start(scene.job().memory(1 << 30)).await?;
        // Part in a snapshot, and part in a log object.
        worker.move_on(KEYS, 1).await?;
        worker.commit(KEYS, 3).await?;
        rest().await;
        drop(worker);
        let mut downloads = Vec::new();
        for count in [1, 4] {
            let before = scene.traffic(Op::Get);
            let job = scene.job().writers(count).open().await?;
            let keys = Worker::open(&job, "totals", 0, count).await?.read()?.len();
            downloads.push((scene.traffic(Op::Get) - before) as f64 / keys as f64);
        }
        // Headers are read in pieces of 16 KiB, and the log in frames of 32 KiB.
        assert!(downloads[1] < downloads[0] * 1.5, "bytes for each key: {downloads:?}");
        Ok(())
    });
}

#[test]
fn a_restart_uploads_little() {
    play(async |scene| {
        Worker::start(scene.job()).await?.move_on(KEYS, 1).await?;
        let state = scene.dfs.objects("job/snapshots").values().sum::<u64>();
        for id in [3, 5, 7] {
            let before = scene.traffic(Op::Put);
            Worker::start(scene.job()).await?.move_on(0..1, id).await?;
            let uploaded = scene.traffic(Op::Put) - before;
            assert!(uploaded < state / 20, "{uploaded} of {state} bytes");
        }
        Ok(())
    });
}
