//! Deploys runs, one after another or on top of each other, and injects their faults.

use std::rc::Rc;

use fastrand::Rng;
use futures::FutureExt;
use futures::future::select_all;
use tidelog::store::{File, Memory};
use tidelog::{ByteSize, Deterministic, ErrorKind, Options, Result};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::run::{Layout, Run};
use super::{Site, Source, World, audit, rethrow, tools};
use crate::dfs::{Client, Op, ProcessFault};
use crate::ms;

pub struct FaultInjector {
    world: Rc<World>,
    rng: Rng,
    actors: JoinSet<()>,
    subtasks: [u32; 2],
    reuses_stores: bool,
}

impl FaultInjector {
    pub fn new(world: &Rc<World>) -> Self {
        let mut rng = world.rng();
        Deterministic::set_lazy_restore(rng.u8(..4) > 0);
        let reuses_stores = rng.bool();
        Self { world: world.clone(), rng, actors: JoinSet::new(), subtasks: [1, 1], reuses_stores }
    }

    pub async fn run_deployments(&mut self, site: &Rc<Site>) {
        let mut replaced = false;
        for _ in 0..self.rng.u32(2..=4) {
            let latency = self.world.conditions.latency;
            let stalled = self.deploy(site, replaced);
            if self.rng.u8(..8) == 0 {
                self.outage();
            }
            while self.rng.u8(..3) == 0 {
                self.tool(site);
            }
            // A supervisor may take a run for dead at any time, even one that is only starting.
            let suspicion_ms = match self.rng.u8(..8) {
                0 | 1 => self.rng.u64(..10 * latency),
                2 | 3 => self.rng.u64(..80 * latency),
                _ => 60_000,
            };
            replaced = timeout(ms(suspicion_ms), stalled).await.is_err();
            self.world.count("runs replaced while healthy", replaced.into());
            std::iter::from_fn(|| self.actors.try_join_next()).for_each(rethrow);
        }
    }

    /// Waits for all processes to end, and for all their requests to land.
    pub async fn end(&mut self) {
        while let Some(ended) = self.actors.join_next().await {
            rethrow(ended);
        }
        self.world.dfs.settle().await;
    }

    /// Sometimes, what another job is to start from.
    pub async fn source(&mut self, site: &Rc<Site>) -> Option<Source> {
        if self.rng.u8(..5) > 0 || site.history.borrow().promised().is_empty() {
            return None;
        }
        let claim = self.rng.bool();
        self.world.count(if claim { "sources claimed" } else { "sources copied" }, 1);
        if self.rng.u8(..3) == 0 {
            let saved = tools::savepoint(&self.world, site, &self.world.dfs.client()).await;
            saved.unwrap_or_else(|cause| self.world.check_excused(site, &cause));
        }
        if let Some(saved) = self.world.savepoints.borrow_mut().pop() {
            self.world.count("sources that were savepoints", 1);
            return Some(Source { claim, ..saved });
        }
        if claim {
            site.claimed.set(true);
        } else {
            // A job that goes on would delete the checkpoint that is being copied.
            self.end().await;
        }
        Some(Source { site: site.clone(), directory: site.directory.into(), saved: None, claim })
    }

    /// A process that may crash or be paused, at any of its first `requests`.
    fn create_faulty_client(&mut self, requests: usize) -> Client {
        let (client, rng) = (self.world.dfs.client(), &mut self.rng);
        let process_fault = match rng.u8(..8) {
            0 | 1 => ProcessFault::Crash,
            2..=4 => ProcessFault::Pause(ms(rng.u64(20..400) * self.world.conditions.latency)),
            _ => return client,
        };
        // Writes are few among the requests, and the moments before them matter most.
        match rng.u8(..4) {
            0 => client.inject_fault(process_fault, Some(Op::Put), rng.usize(..4)),
            1 => client.inject_fault(
                process_fault,
                rng.choice([Op::Put, Op::Delete, Op::List]),
                rng.usize(..12),
            ),
            _ => client.inject_fault(process_fault, None, rng.usize(..requests)),
        }
        client
    }

    fn tool(&mut self, site: &Rc<Site>) {
        let (world, site, client) =
            (self.world.clone(), site.clone(), self.create_faulty_client(30));
        let start = ms(self.rng.u64(..60 * world.conditions.latency));
        self.actors.spawn_local(async move {
            sleep(start).await;
            client.crashed.run_until_cancelled(tools::run_any(&world, &site, &client)).await;
        });
    }

    fn outage(&mut self) {
        let (world, start) =
            (self.world.clone(), self.rng.u64(..100 * self.world.conditions.latency));
        let length = ms(self.rng.u64(..6000));
        self.actors.spawn_local(async move {
            sleep(ms(start)).await;
            world.count("outages", 1);
            world.dfs.lock().down_until = Instant::now() + length;
            sleep(length).await;
        });
    }

    /// Starts a run. The future ends when the run does, or when one of its processes stands still.
    fn deploy(&mut self, site: &Rc<Site>, has_rival: bool) -> impl Future<Output = ()> + use<> {
        let (world, site) = (self.world.clone(), site.clone());
        let writers = self.rng.choice([1, 1, 1, 2, 2, 3]).unwrap();
        let clients: Vec<_> = (0..writers).map(|_| self.create_faulty_client(60)).collect();
        if has_rival && self.rng.bool() {
            // After its claim and its proof: just before a seal, or before its start record.
            let pause = ProcessFault::Pause(ms(self.rng.u64(20..400) * world.conditions.latency));
            clients[0].inject_fault(pause, Some(Op::Put), self.rng.usize(2..=3));
        }
        let directories: Vec<_> = clients.iter().map(|_| world.directories.take(&world)).collect();
        let builders = clients.iter().zip(&directories).map(|(client, directory)| {
            let builder = site.builder(client).options(self.options()).local_folder(directory);
            if self.reuses_stores { builder.store(File) } else { builder.store(Memory) }
        });
        let builders = builders.collect();
        let recent = site.history.borrow().promised().into_iter().rev().take(3);
        let go_back_to = self.rng.choice(recent).filter(|_| self.rng.u8(..6) == 0);
        site.going_back.borrow_mut().extend(go_back_to.map(|target| (clients[0].id, target)));
        let before = self.subtasks;
        if self.rng.bool() {
            self.subtasks = [self.rng.u32(1..=3), self.rng.u32(0..=2)];
        }
        let layout =
            Layout { builders, subtasks: self.subtasks, go_back_to, reads_all: self.rng.bool() };

        let ended = CancellationToken::new();
        let crashes: Vec<_> = clients.iter().map(|client| client.crashed.clone()).collect();
        let pauses: Vec<_> = clients.iter().map(|client| client.paused.clone()).collect();
        let stalled = any([&crashes[..], &pauses, std::slice::from_ref(&ended)].concat());
        // The other processes of a run outlive the one that crashes.
        let grace = ms(self.rng.u64(..50 * world.conditions.latency));
        self.actors.spawn_local(async move {
            let _ended = ended.drop_guard();
            tokio::select! {
                biased;
                () = any(crashes).then(|()| sleep(grace)) => world.count("crashes", 1),
                result = work(&world, &site, layout, before) => if let Err(cause) = result {
                    world.count("runs fenced", (cause.kind() == ErrorKind::Fenced).into());
                    // Whether it had to be retained is for the audit to say.
                    if go_back_to.is_none() || !cause.to_string().contains("not among those") {
                        world.check_excused(&site, &cause);
                    }
                }
            }
            world.count("pauses", pauses.iter().filter(|p| p.is_cancelled()).count() as u64);
            // By then its tasks have let go of the directories.
            sleep(ms(1)).await;
            world.directories.give_back(directories);
        });
        stalled
    }

    fn options(&mut self) -> Options {
        let (mut options, rng) = (Options::default(), &mut self.rng);
        options.memory = ByteSize::kib(rng.choice([64, 64, 256]).unwrap());
        options.key_groups = Some(self.world.key_groups);
        options.retained_checkpoints = self.world.retained;
        options.checkpoint_timeout =
            ms(rng.choice([20, 200, 500]).unwrap() * self.world.conditions.latency);
        options.materialize_interval = rng.choice([Some(ms(300)), None]).unwrap();
        options.max_log_objects = rng.choice([4, 2000]).unwrap();
        options
    }
}

async fn work(world: &Rc<World>, site: &Rc<Site>, layout: Layout, before: [u32; 2]) -> Result<()> {
    let (mut rng, subtasks, went_back) =
        (world.rng(), layout.subtasks, layout.go_back_to.is_some());
    let mut run = Run::start(world, site, layout).await?;
    if run.jobs[0].restored().is_some() {
        world.count("restores", 1);
        world.count("restores at another scale", (subtasks != before).into());
        world.count("restores of several writers", (run.jobs.len() > 1).into());
        world.count("restores with an unopened operator", subtasks.contains(&0).into());
        world.count("restores that went back", went_back.into());
    } else if world.size.value > 1000 {
        run.preload().await?;
    }
    for _ in 0..rng.u32(world.size.steps / 4..=world.size.steps) {
        run.step().await?;
        if rng.u32(..2 * world.size.steps) == 0 {
            audit::probe(world, site).await;
        }
    }
    match rng.u8(..4) {
        // Dropped with work under way.
        0 => return Ok(()),
        1 => run.check_live_state().await?,
        2 => run.close().await?,
        _ => {
            run.rush().await?;
            run.drain().await;
            audit::probe(world, site).await;
        }
    }
    run.drain().await;
    Ok(())
}

async fn any(signals: Vec<CancellationToken>) {
    select_all(signals.iter().map(|signal| Box::pin(signal.cancelled()))).await;
}
