//! One run of a job, with the test as its runtime: it starts the processes, feeds the subtasks,
//! sends barriers and passes acknowledgements on.

use std::rc::Rc;

use fastrand::Rng;
use futures::future::{join_all, try_join_all};
use tidelog::{CheckpointName, ErrorKind, Job, JobBuilder, PendingCheckpoint, Result, Subtask};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::state::{Content, State, Task, state_of};
use super::{Site, World};
use crate::ms;

pub const OPERATORS: [&str; 2] = ["orders", "users"];

/// How a run is deployed.
pub struct Layout {
    /// One for each process.
    pub builders: Vec<JobBuilder>,
    /// How many subtasks each operator has. With none it stays unopened.
    pub subtasks: [u32; 2],
    pub go_back_to: Option<CheckpointName>,
    /// Whether to read all state before the first step. Otherwise steps check parts of it.
    pub reads_all: bool,
}

pub struct Run {
    world: Rc<World>,
    site: Rc<Site>,
    rng: Rng,
    pub jobs: Vec<Job>,
    tasks: Vec<Task>,
    /// The restored state of the operators that are not open.
    carried: State,
    /// The id of the next checkpoint, and that of each task's next barrier.
    next_id: u64,
    next_barriers: Vec<u64>,
    waiters: JoinSet<()>,
}

impl Run {
    /// Starts all processes, and checks what they restored.
    pub async fn start(world: &Rc<World>, site: &Rc<Site>, layout: Layout) -> Result<Self> {
        let (mut rng, writers) = (world.rng(), layout.builders.len());
        let mut builders = layout.builders.into_iter();
        let mut leader = builders.next().unwrap().writers(writers as u32);
        // An operator that any process opens may be kept too, and is then carried at first.
        for (operator, count) in OPERATORS.into_iter().zip(layout.subtasks) {
            if count == 0 || rng.bool() {
                leader = leader.keep_operator(operator);
            }
        }
        if let Some(checkpoint) = layout.go_back_to {
            leader = leader.go_back_to(checkpoint).repeat_roll_back(u64::MAX);
        }
        let leader = leader.open().await?;
        let mut expected = site.started(&leader, layout.go_back_to);
        let members = (1..).zip(builders).map(|(n, b)| b.join(leader.ticket(), n).open());
        let jobs = [vec![leader.clone()], try_join_all(members).await?].concat();

        let subtasks = OPERATORS.into_iter().zip(layout.subtasks).flat_map(|(operator, count)| {
            (0..count).map(move |index| (operator, Subtask { index, count }))
        });
        let homes = jobs.iter().cycle().skip(rng.usize(..writers));
        let empty = Content::default();
        let open = |((operator, subtask), job)| {
            let assumed = (!layout.reads_all).then(|| expected.get(operator).unwrap_or(&empty));
            Task::open(job, operator, subtask, world.size.keys, assumed)
        };
        let tasks = try_join_all(subtasks.zip(homes).map(open)).await?;
        for (operator, found) in state_of(&tasks) {
            let right = expected.remove(operator).unwrap_or_default();
            assert!(found == right, "restored state is wrong: {operator} in {leader:?}");
        }
        let next_id = leader.next_checkpoint_id();
        Ok(Self {
            world: world.clone(),
            site: site.clone(),
            rng,
            jobs,
            next_barriers: vec![next_id; tasks.len()],
            tasks,
            carried: expected,
            next_id,
            waiters: JoinSet::new(),
        })
    }

    /// Does whatever a runtime might do next.
    pub async fn step(&mut self) -> Result<()> {
        let task = self.rng.usize(..self.tasks.len());
        match self.rng.u32(..100) {
            0..10 => self.tasks[task].check_key(&mut self.rng).await?,
            10..35 => self.feed(task).await?,
            35..60 => self.checkpoint(),
            60..68 => self.barrier(task, true),
            // Subtasks reach this one at different times.
            68..72 => self.begin_checkpoint(),
            72..74 => self.barrier(task, false),
            74..75 => self.finish(task)?,
            _ => {
                let job = self.rng.choice(&self.jobs).unwrap().clone();
                self.waiters.spawn_local(async move { drop(job.materialize().await) });
            }
        }
        if self.rng.bool() {
            sleep(ms(self.rng.u64(..8 * self.world.conditions.latency))).await;
        }
        self.reap();
        Ok(())
    }

    async fn feed(&mut self, task: usize) -> Result<()> {
        let (task, size) = (&mut self.tasks[task], self.world.size);
        if let Some(backend) = &mut task.backend {
            backend.ready().await?;
        }
        (0..self.rng.u32(1..=size.batch)).try_for_each(|_| task.change(&mut self.rng, size.value))
    }

    /// A subtask writes enough to send a batch without a barrier, and a snapshot takes that in.
    /// Either the subtask is past a barrier that the others have yet to reach, or a checkpoint
    /// follows while the upload of that batch may still be under way.
    pub async fn rush(&mut self) -> Result<()> {
        let (task, is_ahead) = (self.rng.usize(..self.tasks.len()), self.rng.u8(..4) == 0);
        if is_ahead {
            self.begin_checkpoint();
            self.catch_up(task);
        }
        (0..16).try_for_each(|_| self.tasks[task].set(&mut self.rng, 500))?;
        try_join_all(self.jobs.iter().map(Job::materialize)).await?;
        if !is_ahead {
            self.checkpoint();
        }
        Ok(())
    }

    /// Writes to most keys and takes a snapshot, so that later runs have much to download.
    pub async fn preload(&mut self) -> Result<()> {
        let size = self.world.size;
        for _ in 0..2 * size.keys {
            self.rng.choice(&mut self.tasks).unwrap().set(&mut self.rng, size.value)?;
        }
        self.checkpoint();
        try_join_all(self.jobs.iter().map(Job::materialize)).await?;
        self.checkpoint();
        Ok(())
    }

    /// Changes something in every subtask.
    pub fn touch_all(&mut self) -> Result<()> {
        self.tasks.iter_mut().try_for_each(|task| task.set(&mut self.rng, 8))
    }

    /// Takes all subtasks through a new checkpoint, and through any that they had yet to reach.
    pub fn checkpoint(&mut self) {
        self.begin_checkpoint();
        (0..self.tasks.len()).for_each(|task| self.catch_up(task));
    }

    fn begin_checkpoint(&mut self) {
        let id = self.next_id;
        self.next_id += 1;
        self.site.history.borrow_mut().contents.insert(self.name(id), self.carried.clone());
        for writer in 0..self.jobs.len() {
            self.follow(writer, self.jobs[writer].checkpoint(id));
        }
        for task in 0..self.tasks.len() {
            if self.tasks[task].backend.is_none() {
                self.catch_up(task);
            }
        }
    }

    fn catch_up(&mut self, task: usize) {
        (self.next_barriers[task]..self.next_id).for_each(|_| self.barrier(task, true));
    }

    /// A task reaches its next barrier, and takes part in that checkpoint or declines it.
    fn barrier(&mut self, index: usize, takes_part: bool) {
        let id = self.next_barriers[index];
        if id == self.next_id {
            return;
        }
        self.next_barriers[index] += 1;
        let (name, task) = (self.name(id), &mut self.tasks[index]);
        if !takes_part && let Some(backend) = &mut task.backend {
            return backend.decline(id);
        }
        let mut history = self.site.history.borrow_mut();
        let state = history.contents.get_mut(&name).unwrap();
        state.entry(task.operator).or_default().add(&task.model);
        drop(task.backend.as_mut().map(|backend| backend.checkpoint(id)));
    }

    fn finish(&mut self, task: usize) -> Result<()> {
        let Some(backend) = self.tasks[task].backend.take() else { return Ok(()) };
        self.world.count("subtasks finished", 1);
        self.catch_up(task);
        backend.finish()
    }

    /// Passes one process's part on to the others, more or less, and notes the outcome.
    fn follow(&mut self, writer: usize, mut pending: PendingCheckpoint) {
        let (world, site, mut rng) = (self.world.clone(), self.site.clone(), self.rng.fork());
        let mut others = self.jobs.clone();
        let generation = others.remove(writer).generation();
        self.waiters.spawn_local(async move {
            if let Ok(part) = pending.durable().await {
                for other in others {
                    sleep(ms(rng.u64(..=world.conditions.latency))).await;
                    let repeats = if world.is_injecting_faults() && rng.u8(..8) == 0 {
                        rng.u8(..3)
                    } else {
                        1
                    };
                    world.count("acknowledgements lost", u64::from(repeats == 0));
                    (0..repeats).for_each(|_| drop(other.acknowledge(part.clone())));
                }
            }
            match pending.await {
                Ok(complete) => {
                    world.count("checkpoints reported complete", 1);
                    site.history.borrow_mut().promise(complete.name(), generation);
                }
                Err(cause) if cause.kind() == ErrorKind::Aborted && world.is_injecting_faults() => {
                    world.count("checkpoints timed out or declined", 1);
                }
                Err(cause) => world.check_excused(&site, &cause),
            }
        });
    }

    /// Waits for the outcome of all that was begun.
    pub async fn drain(&mut self) {
        (0..self.tasks.len()).for_each(|task| self.catch_up(task));
        std::mem::take(&mut self.waiters).join_all().await;
    }

    /// Passes on the panics of waiters that have ended.
    pub fn reap(&mut self) {
        std::iter::from_fn(|| self.waiters.try_join_next()).for_each(super::rethrow);
    }

    pub async fn check_live_state(&mut self) -> Result<()> {
        for task in &mut self.tasks {
            assert!(task.read().await? == task.model, "live state is wrong: {}", task.operator);
        }
        Ok(())
    }

    /// Writer 0 goes last, so that it knows what all writers retain when it collects earlier
    /// generations.
    pub async fn close(&mut self) -> Result<()> {
        let members = join_all(self.jobs[1..].iter().map(|job| job.clone().close())).await;
        self.jobs[0].clone().close().await?;
        members.into_iter().collect()
    }

    fn name(&self, id: u64) -> CheckpointName {
        CheckpointName { generation: self.jobs[0].generation(), id }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        for stats in self.jobs.iter().map(Job::stats) {
            self.world.count("materializations", stats.materializations);
            self.world.count("reads of evicted state", stats.misses);
            self.world.count("hedged uploads", stats.hedges);
            self.world.count("objects collected by jobs", stats.objects_collected);
        }
        for task in &self.tasks {
            self.world.count("reads that waited for the DFS", task.wait_count);
        }
        if !std::thread::panicking() {
            self.reap();
        }
    }
}
