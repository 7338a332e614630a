//! Deploys the job, rolls it back, and makes mistakes with it, while earlier runs may still be going.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;
use tidelog::{CheckpointName, ErrorKind, offline};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Scenario;
use super::dataflow::{Deployment, Version};
use crate::dfs::{Conditions, Dfs, ProcessFault};
use crate::ms;
use crate::world::rethrow;

pub struct Operator {
    scenario: Rc<Scenario>,
    rng: Rng,
    runs: JoinSet<()>,
    /// The job's deployments, of which the last is current, and then those of unrelated jobs.
    deployments: Vec<Deployment>,
    intruders: Vec<Deployment>,
    /// The checkpoints that were reported complete, by location.
    checkpoints: Rc<RefCell<BTreeMap<String, Vec<CheckpointName>>>>,
    savepoints: Vec<String>,
    /// A location, and the store as it was at its backup.
    backup: Option<(String, Dfs)>,
    name_count: u64,
    /// Whether checkpoints were destroyed, or hand-overs may have raced. Otherwise a job must finish.
    may_be_stuck: bool,
}

impl Operator {
    pub fn new(scenario: &Rc<Scenario>) -> Self {
        Self {
            scenario: scenario.clone(),
            rng: scenario.fork_rng(),
            runs: JoinSet::new(),
            deployments: vec![Deployment { location: "job".into(), ..Deployment::default() }],
            intruders: Vec::new(),
            checkpoints: Rc::default(),
            savepoints: Vec::new(),
            backup: None,
            name_count: 0,
            may_be_stuck: false,
        }
    }

    pub async fn make_mistakes(&mut self) {
        self.scenario.dfs.lock().conditions = self.scenario.conditions;
        let has_eager_consumer = self.rng.bool();
        self.start(self.get_current());
        for _ in 0..self.rng.u32(3..=9) {
            let step_count = self.rng.choice([1, 10, 60, 120]).unwrap();
            for _ in 0..step_count {
                sleep(ms(self.rng.u64(..2 * self.scenario.conditions.latency))).await;
                if has_eager_consumer {
                    self.scenario.consumer.borrow_mut().take_files();
                }
            }
            self.act().await;
            std::iter::from_fn(|| self.runs.try_join_next()).for_each(rethrow);
        }
        while let Some(ended) = self.runs.join_next().await {
            rethrow(ended);
        }
        self.scenario.dfs.settle().await;
    }

    async fn act(&mut self) {
        let (current, dfs) = (self.get_current(), self.scenario.dfs.clone());
        let reported =
            self.checkpoints.borrow().get(&current.location).cloned().unwrap_or_default();
        match self.rng.u32(..100) {
            0..12 => self.start(current),
            12..22 => {
                self.count("second jobs on the output");
                let intruder =
                    Deployment { location: self.create_name("job"), ..Deployment::default() };
                self.intruders.push(intruder.clone());
                self.start(intruder);
            }
            22..30 => {
                self.count("restarts of any earlier deployment");
                let all = [&self.deployments[..], &self.intruders].concat();
                let deployment = self.rng.choice(all).unwrap();
                self.start(deployment);
            }
            30..40 if !reported.is_empty() => {
                self.count("wrong versions");
                let versions =
                    [Version::RenamedOperator, Version::WrongType, Version::DropsItsOperator];
                let version = self.rng.choice(versions).unwrap();
                self.start(Deployment { version, ..current });
            }
            40..52 => self.take_savepoint(&current.location).await,
            52..64 if !reported.is_empty() => {
                self.count("hand-overs");
                let source = self.rng.choice(self.savepoints.clone()).unwrap_or(current.location);
                let source = Some((source.clone(), source.starts_with("job") && self.rng.bool()));
                let location = self.create_name("job");
                let roll_back = 2 * self.deployments.len() as u64;
                self.roll_back(Deployment { location, source, roll_back, ..Deployment::default() });
            }
            64..70 if !reported.is_empty() && current.go_back_to.is_none() => {
                self.count("requests to go back that stay in the program");
                let go_back_to = self.rng.choice(reported.into_iter().rev().take(3));
                self.roll_back(Deployment { go_back_to, ..current });
            }
            70..76 => {
                self.count("locations deleted");
                dfs.objects(&current.location).keys().for_each(|path| dfs.remove(path));
                self.lose_checkpoints(current);
            }
            76..92 => match self.backup.take() {
                None => self.backup = Some((current.location, dfs.fork())),
                Some((location, backup)) => self.restore_backup(&location, &backup),
            },
            _ => self.scenario.consumer.borrow_mut().take_files(),
        }
    }

    /// Puts a backup in place of its location, or at a new one beside it.
    fn restore_backup(&mut self, location: &str, backup: &Dfs) {
        let dfs = self.scenario.dfs.clone();
        let mut deployment =
            self.deployments.iter().rfind(|it| it.location == location).unwrap().clone();
        // At another location, the same source would be a new and deliberate roll-back.
        if deployment.source.is_none() && deployment.go_back_to.is_none() && self.rng.bool() {
            self.count("backups started beside their job");
            deployment.location = self.create_name("job");
            self.intruders.push(deployment.clone());
        } else {
            self.count("locations restored from a backup");
            dfs.objects(location).keys().for_each(|path| dfs.remove(path));
        }
        for path in backup.objects(location).keys() {
            dfs.plant(&path.replacen(location, &deployment.location, 1), backup.read(path));
        }
        self.lose_checkpoints(deployment);
    }

    fn lose_checkpoints(&mut self, deployment: Deployment) {
        self.may_be_stuck = true;
        if self.rng.u8(..4) > 0 {
            self.start(deployment);
        }
    }

    fn roll_back(&mut self, deployment: Deployment) {
        self.may_be_stuck |= self.deployments.len() > 1;
        self.deployments.push(deployment.clone());
        self.start(deployment);
    }

    async fn take_savepoint(&mut self, location: &str) {
        let (client, name) = (self.scenario.dfs.client(), self.create_name("savepoint"));
        if offline::savepoint(client.at(location), client.at(&name)).await.is_ok() {
            self.savepoints.push(name);
        }
    }

    /// Starts a run that may crash or be paused at any request, and that ends after some steps.
    fn start(&mut self, deployment: Deployment) {
        let (scenario, checkpoints) = (self.scenario.clone(), self.checkpoints.clone());
        let (client, step_count) = (scenario.dfs.client(), self.rng.u32(20..150));
        let pause = ProcessFault::Pause(ms(self.rng.u64(20..400) * scenario.conditions.latency));
        if let Some(&fault) = [ProcessFault::Crash, pause].get(self.rng.usize(..4)) {
            client.inject_fault(fault, None, self.rng.usize(..200));
        }
        self.runs.spawn_local(async move {
            let on_checkpoint = |name| {
                assert_eq!(
                    deployment.version,
                    Version::Correct,
                    "a wrong version has a checkpoint"
                );
                checkpoints.borrow_mut().entry(deployment.location.clone()).or_default().push(name);
            };
            let run = deployment.run(&scenario, &client, step_count, on_checkpoint);
            let event = match client.crashed.run_until_cancelled(run).await {
                None => "runs crashed",
                Some(Ok(_)) => "runs stopped or finished",
                Some(Err(cause)) if cause.kind() == ErrorKind::Fenced => "runs fenced",
                Some(Err(cause)) if cause.kind() == ErrorKind::Local => panic!("{cause:?}"),
                Some(Err(_)) => "runs refused",
            };
            scenario.count(event, 1);
        });
    }

    /// Without faults, runs every deployment until it finishes or is refused. If all are refused,
    /// it rolls back to a savepoint, as the refusals advise.
    pub async fn finish_job(&mut self) {
        self.scenario.dfs.lock().conditions = Conditions::HEALTHY;
        let mut candidates = [&self.intruders[..], &self.deployments].concat();
        // The operator removes a request to go back once it is refused.
        let without_request = self.deployments.iter().filter(|it| it.go_back_to.is_some());
        candidates.extend(without_request.map(|it| Deployment { go_back_to: None, ..it.clone() }));
        let mut refusals = Vec::new();
        for deployment in &candidates {
            refusals.extend(self.run_to_end(deployment).await.err());
        }
        if refusals.len() < candidates.len() {
            return self.count("jobs finished");
        }
        assert!(self.may_be_stuck, "no deployment can run: {refusals:#?}");
        self.count("jobs refused in every deployment");
        if let Some(savepoint) = self.savepoints.first().cloned() {
            let (location, source) = (self.create_name("job"), Some((savepoint, false)));
            let deployment =
                Deployment { location, source, roll_back: 1000, ..Deployment::default() };
            let has_finished = self.run_to_end(&deployment).await.is_ok();
            self.scenario.count("of those, finished by a roll-back", has_finished.into());
        }
    }

    async fn run_to_end(&self, deployment: &Deployment) -> tidelog::Result<()> {
        let client = self.scenario.dfs.client();
        let run = timeout(ms(3_600_000), deployment.run(&self.scenario, &client, u32::MAX, |_| ()));
        run.await.expect("a run neither finishes nor is refused").map(drop)
    }

    fn get_current(&self) -> Deployment {
        self.deployments.last().unwrap().clone()
    }

    fn create_name(&mut self, kind: &str) -> String {
        self.name_count += 1;
        format!("{kind}-{}", self.name_count)
    }

    fn count(&self, event: &'static str) {
        self.scenario.count(event, 1);
    }
}
