//! What must hold once the faults are over.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use futures::future::try_join_all;
use tidelog::offline::{self, Sweep};
use tidelog::store::Memory;
use tidelog::{CheckpointName, JobBuilder, Result};

use super::run::{Layout, Run};
use super::{STRANGERS, Site, World};
use crate::dfs::{Conditions, Fault, Op, Request, SEAL_BYTES};

pub async fn audit(world: &Rc<World>, site: &Rc<Site>) {
    {
        let mut shared = world.dfs.lock();
        (shared.conditions, shared.crash_at) = (Conditions::HEALTHY, None);
    }
    // What a restore needs is judged by what it has read when it opens.
    tidelog::Deterministic::set_lazy_restore(false);
    let (count, gone_back) = (world.retained as usize, site.gone_back());
    let mut older = site.history.borrow().surely_retained(count, &gone_back);
    // The calm run restores the newest.
    older.pop();
    restore_each(world, site, &older).await;

    for savepoint in world.savepoints.take() {
        let site = Site::new(&world.dfs.fork(), "probe", Some(savepoint));
        restore(world, &site, None).await.expect("a savepoint does not restore");
    }

    let writers = calm_run(world, site).await.expect("the job does not recover");
    world.dfs.settle().await;
    site.history.borrow().check_nothing_lost(&gone_back);
    if let Some(source) = &site.source {
        source.site.history.borrow().check_nothing_lost(&source.site.gone_back());
        check_source(world, site);
    }

    let retained = site.history.borrow().surely_retained(count, &gone_back);
    assert_eq!(retained.len(), count);
    let needed = restore_each(world, site, &retained).await;
    let mut unneeded = data_in(world, site.directory);
    unneeded.retain(|path| !needed.contains(path));
    // A starter reads where each log ends, so only what waits for a durable count may be unread.
    assert!(unneeded.len() <= writers, "unneeded objects remain: {unneeded:#?}");
    let newest = format!("/log/{:08}-", retained[0].generation);
    assert!(unneeded.iter().all(|p| p.contains(&newest)), "unneeded objects remain: {unneeded:#?}");
}

/// What if all processes died now, and `gc` ran? It is tried on a copy of the store.
pub async fn probe(world: &Rc<World>, site: &Site) {
    let Some(&owed) = site.history.borrow().binding(u64::MAX, &site.gone_back()).last() else {
        return;
    };
    if site.claimed.get() {
        return;
    }
    let fork = site.fork();
    offline::gc(fork.dfs().client().at(site.directory), Sweep::Delete).await.expect("gc fails");
    restore(world, &fork, None).await.expect("the job does not restore after gc");
    let restored = fork.history.borrow().promised().pop();
    assert!(restored >= Some(owed), "a checkpoint is lost: {restored:?} is restored, not {owed}");
    world.count("restores of a copy, after gc", 1);
}

/// A run without faults, which replaces all retained checkpoints. Returns how many writers it had.
async fn calm_run(world: &Rc<World>, site: &Rc<Site>) -> Result<usize> {
    let mut rng = world.rng();
    let (writers, subtasks) = (rng.usize(1..=2), [1, rng.u32(1..=2)]);
    let builders =
        (0..writers).map(|_| builder(world, site).local_folder(world.directories.take(world)));
    let layout =
        Layout { builders: builders.collect(), subtasks, go_back_to: None, reads_all: true };
    let mut run = Run::start(world, site, layout).await?;
    if writers > 1 || rng.bool() {
        // Only from a checkpoint does writer 0 learn that it need not carry the others' operators.
        run.checkpoint();
        run.drain().await;
        try_join_all(run.jobs.iter().map(|job| job.materialize())).await?;
    }
    for _ in 0..world.retained {
        run.touch_all()?;
        run.checkpoint();
        run.drain().await;
    }
    run.close().await?;
    assert!(run.jobs.iter().all(|job| job.stats().collector_failures == 0), "a collection failed");
    Ok(writers)
}

/// Restores each on a copy of the store and with no local files. Returns the objects that it read.
async fn restore_each(
    world: &Rc<World>,
    site: &Site,
    checkpoints: &[CheckpointName],
) -> BTreeSet<String> {
    let mut read = BTreeSet::new();
    for &checkpoint in checkpoints {
        let fork = site.fork();
        restore(world, &fork, Some(checkpoint)).await.expect("a retained checkpoint is lost");
        read.extend(fork.dfs().requests(Op::Get, "").into_iter().map(|request| request.path));
    }
    read
}

async fn restore(
    world: &Rc<World>,
    site: &Rc<Site>,
    go_back_to: Option<CheckpointName>,
) -> Result<()> {
    let builders = vec![builder(world, site).local_folder(world.directories.empty())];
    Run::start(world, site, Layout { builders, subtasks: [1, 1], go_back_to, reads_all: true })
        .await
        .map(drop)
}

fn builder(world: &World, site: &Site) -> JobBuilder {
    let builder = site.builder(&site.dfs().client()).store(Memory).memory(64 << 10);
    builder.key_groups(world.key_groups).retained_checkpoints(world.retained)
}

/// A claimed source is gone, and any other was only read.
fn check_source(world: &World, site: &Site) {
    let Some(source) = &site.source else { return };
    if source.claim {
        // An upload that lands after its object was deleted there has no one left to collect it.
        let came_back = |path: &String| {
            let is_late = |put: &Request| matches!(put.fault, Some(Fault::Slow | Fault::Straggler));
            world.dfs.requests(Op::Put, path).iter().any(is_late)
                && world.dfs.requests(Op::Delete, path).iter().any(|delete| delete.took_effect)
        };
        let mut left = data_in(world, &source.directory);
        left.retain(|path| !came_back(path));
        assert_eq!(left, [""; 0], "a claimed source remains");
        return;
    }
    let (own, theirs) = (format!("{}/", site.directory), format!("{}/", source.directory));
    let mut by_client = BTreeMap::<_, (bool, bool)>::new();
    for request in &world.dfs.lock().trace {
        let (runs_job, writes_source) = by_client.entry(request.client).or_default();
        *runs_job |= request.path.starts_with(&own);
        *writes_source |=
            request.path.starts_with(&theirs) && matches!(request.op, Op::Put | Op::Delete);
    }
    assert!(!by_client.values().any(|&both| both == (true, true)), "the source was touched");
}

/// All of tidelog's objects but those that stay for ever: claims, start records and seals.
fn data_in(world: &World, directory: &str) -> Vec<String> {
    let mut objects = world.dfs.objects(directory);
    objects.retain(|path, size| {
        let is_record = path.contains("/generations/") || path.contains("/starts/");
        !is_record && *size != SEAL_BYTES && !STRANGERS.contains(&path.as_str())
    });
    objects.into_keys().collect()
}
