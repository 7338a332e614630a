//! One run of a job, from its restore to its crash.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use tidelog::state::KeyedState;
use tidelog::{Clock, Job, Result, Router, block_on};

use super::keyed::{NAMESPACES, Step};
use super::plain::{Address, KINDS, Kind, LIVES, Life, Plain, TTL_MILLIS};
use super::worker::Worker;
use crate::site::{MIB, Site, checkpoint, subtasks};

/// The checkpoints that a restore may find: the last complete one, and those begun after it.
type Restorable = Vec<(u64, Plain)>;

pub struct Run<'a> {
    site: &'a Site,
    pub job: Job,
    workers: Vec<Worker>,
    router: Router,
    plain: Plain,
    restorable: Restorable,
    next_id: u64,
    rng: Rng,
    noise: Bytes,
}

impl<'a> Run<'a> {
    pub fn restore(site: &'a Site, old: Restorable, mut rng: Rng, noise: Bytes) -> Result<Self> {
        let (job, count) = (block_on(site.builder().open())?, rng.u32(1..=4));
        let workers = subtasks(&job, count)?.into_iter().map(Worker::open);
        let workers = workers.collect::<Result<Vec<_>>>()?;
        let next_id = job.next_checkpoint_id();
        let restored = old.into_iter().find(|(id, _)| id + 1 == next_id);
        let (id, mut plain) = restored.expect("a checkpoint older than a complete one is restored");
        let restorable = vec![(id, plain.clone())];

        let split = workers.iter().map(|worker| worker.split.get(&worker.backend));
        let split = split.collect::<Result<Vec<_>>>()?;
        assert_eq!(split.concat(), plain.split.concat());
        if split.len() != plain.split.len() {
            plain.split = split;
        }
        plain.union = vec![plain.union.concat(); workers.len()];
        plain.expire(site.clock.now_ms());

        // In some runs, materializations also come at moments of their own.
        if rng.bool() {
            job.set_materialize_interval(Duration::from_millis(100))?;
        }
        let router = Router::new(job.key_groups(), count)?;
        Ok(Self { site, job, workers, router, plain, restorable, next_id, rng, noise })
    }

    pub fn crash(mut self) -> Restorable {
        if self.rng.bool() {
            self.begin_checkpoint();
        }
        self.restorable
    }

    pub fn step(&mut self) -> Result<()> {
        let (at, index) = (self.address(), self.rng.usize(..self.workers.len()));
        match self.rng.u16(..1000) {
            0..4 => self.checkpoint()?,
            4..7 => self.begin_checkpoint(),
            7..9 => block_on(self.job.materialize())?,
            9..11 => self.compare_keys(at.kind, at.life)?,
            11..20 => {
                self.site.advance(self.rng.u64(..TTL_MILLIS / 4));
                self.plain.expire(self.site.clock.now_ms());
            }
            20..25 => drop(self.workers[index].backend.maintain()?),
            25..35 => {
                // Keys of other subtasks too, which it has to pass over.
                let keys: Vec<_> = (0..8).map(|_| self.address()).collect();
                let Worker { families, backend, .. } = &mut self.workers[index];
                let keys = keys.iter().map(|at| (&*at.key, at.namespace));
                families[at.life as usize].value.prefetch_within(backend, keys);
            }
            35..55 => self.change_operator_state(index)?,
            55..70 => self.fire_timers(index)?,
            70..170 => self.change_timers(&at)?,
            _ => self.at(&at)?.anything()?,
        }
        Ok(())
    }

    /// Makes one list and one map larger than a small budget.
    pub fn outgrow_memory(&mut self) -> Result<()> {
        let len = self.site.memory.min(MIB) as usize / 300;
        for kind in [Kind::List, Kind::Map] {
            let at = Address { kind, key: String::new(), ..self.address() };
            self.at(&at)?.grow(400, len)?;
        }
        self.checkpoint()
    }

    pub fn compare_all(&mut self) -> Result<()> {
        for at in self.plain.keyed.keys().cloned().collect::<Vec<_>>() {
            self.at(&at)?.compare()?;
        }
        for (kind, life) in KINDS.into_iter().flat_map(|kind| LIVES.map(|life| (kind, life))) {
            self.compare_keys(kind, life)?;
        }
        for (index, Worker { backend, split, union, broadcast, .. }) in (0..).zip(&self.workers) {
            assert_eq!(split.get(backend)?, self.plain.split[index]);
            assert_eq!(union.get(backend)?, self.plain.union[index]);
            assert_eq!(BTreeMap::from_iter(broadcast.entries(backend)?), self.plain.broadcast);
        }
        (0..self.workers.len()).try_for_each(|index| self.fire_timers(index))
    }

    /// A few keys are hot, so that their collections grow. Some keys begin with others.
    fn address(&mut self) -> Address {
        let rng = &mut self.rng;
        let number = if rng.bool() { rng.u32(..2) } else { rng.u32(..60) };
        Address {
            kind: KINDS[rng.usize(..KINDS.len())],
            life: LIVES[rng.usize(..LIVES.len())],
            key: if number == 0 { String::new() } else { number.to_string() },
            namespace: rng.u8(..NAMESPACES),
        }
    }

    fn at<'s>(&'s mut self, at: &'s Address) -> Result<Step<'s>> {
        let worker = &mut self.workers[self.router.subtask(&*at.key)? as usize];
        Ok(Step {
            family: &worker.families[at.life as usize],
            key: worker.backend.key(&at.key).within(&at.namespace),
            at,
            plain: &mut self.plain,
            now: self.site.clock.now_ms(),
            rng: &mut self.rng,
            noise: &self.noise,
        })
    }

    fn checkpoint(&mut self) -> Result<()> {
        checkpoint(self.workers.iter_mut().map(|worker| &mut worker.backend), self.next_id)?;
        self.restorable = vec![(self.next_id, self.plain.clone())];
        self.next_id += 1;
        Ok(())
    }

    fn begin_checkpoint(&mut self) {
        for worker in &mut self.workers {
            drop(worker.backend.checkpoint(self.next_id));
        }
        self.restorable.push((self.next_id, self.plain.clone()));
        self.next_id += 1;
    }

    fn compare_keys(&mut self, kind: Kind, life: Life) -> Result<()> {
        let visits = self.workers.iter_mut().map(|worker| worker.visit(kind, life));
        let mut found = visits.collect::<Result<Vec<_>>>()?.concat();
        found.sort();
        let expected = (self.plain.keyed.iter())
            .filter(|(at, entries)| (at.kind, at.life) == (kind, life) && !entries.is_empty())
            .map(|(at, _)| (at.key.clone(), at.namespace));
        assert_eq!(found, expected.collect::<Vec<_>>(), "keys of {kind:?}, {life:?}");
        Ok(())
    }

    fn change_operator_state(&mut self, index: usize) -> Result<()> {
        let Worker { backend, split, union, .. } = &mut self.workers[index];
        let (item, entry) = (self.rng.u32(..), self.rng.u8(..8));
        match self.rng.u8(..5) {
            0 | 1 => {
                split.push(backend, &item)?;
                self.plain.split[index].push(item);
            }
            2 => {
                union.replace(backend, [item])?;
                self.plain.union[index] = vec![item];
            }
            3 => {
                let value = self.noise.slice(..item as usize % self.noise.len() / 4);
                for Worker { backend, broadcast, .. } in &mut self.workers {
                    broadcast.put(backend, &entry, &value)?;
                }
                self.plain.broadcast.insert(entry, value);
            }
            _ => {
                for Worker { backend, broadcast, .. } in &mut self.workers {
                    broadcast.remove(backend, &entry)?;
                }
                self.plain.broadcast.remove(&entry);
            }
        }
        Ok(())
    }

    fn change_timers(&mut self, at: &Address) -> Result<()> {
        let worker = &mut self.workers[self.router.subtask(&*at.key)? as usize];
        let key = &mut worker.backend.key(&at.key).within(&at.namespace);
        for _ in 0..self.rng.u8(1..8) {
            let time = self.site.clock.now_ms() + self.rng.u64(..3 * TTL_MILLIS);
            let (domain, is_set) = (self.rng.usize(..2), self.rng.u8(..3) > 0);
            let (timers, timer) =
                (&mut self.plain.timers[domain], (time, at.key.clone(), at.namespace));
            _ = if is_set { timers.insert(timer) } else { timers.remove(&timer) };
            match (domain, is_set) {
                (0, true) => worker.event_timers.set(key, time),
                (0, false) => worker.event_timers.delete(key, time),
                (_, true) => worker.processing_timers.set(key, time),
                (_, false) => worker.processing_timers.delete(key, time),
            }?;
        }
        Ok(())
    }

    /// Fires all that are due on one subtask. Those of the same time may come in any order.
    fn fire_timers(&mut self, index: usize) -> Result<()> {
        let Worker { backend, event_timers, processing_timers, .. } = &mut self.workers[index];
        let now = self.site.clock.now_ms();
        for (domain, timers) in self.plain.timers.iter_mut().enumerate() {
            loop {
                let mut own = timers.iter().filter(|(_, key, _)| {
                    self.router.subtask(&**key).is_ok_and(|owner| owner as usize == index)
                });
                let earliest = own.next().map(|timer| timer.0);
                let (next_time, fired) = match domain {
                    0 => (event_timers.next_time(backend)?, event_timers.fire(backend, now)?),
                    _ => (processing_timers.next_time(backend)?, processing_timers.fire(backend)?),
                };
                assert_eq!(next_time, earliest);
                assert_eq!(fired.as_ref().map(|t| t.time), earliest.filter(|&time| time <= now));
                let Some(timer) = fired else { break };
                assert!(
                    timers.remove(&(timer.time, timer.key.clone(), timer.namespace)),
                    "{timer:?}"
                );
            }
        }
        Ok(())
    }
}
