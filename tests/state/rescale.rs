//! Restoring with another number of subtasks.

use tidelog::{Backend, ErrorKind, Job, Result, Router, block_on};

use crate::site::{MIB, Site, Store, assert_fails, checkpoint, keys_of, subtasks};

on_each_store!(from_4_to_2, from_2_to_4, from_15_to_77, from_77_to_15);

fn from_4_to_2(store: Store) -> Result<()> {
    rescale(store, 4, 2)
}

fn from_2_to_4(store: Store) -> Result<()> {
    rescale(store, 2, 4)
}

fn from_15_to_77(store: Store) -> Result<()> {
    rescale(store, 15, 77)
}

fn from_77_to_15(store: Store) -> Result<()> {
    rescale(store, 77, 15)
}

const KEYS: u64 = 200;

/// Where the materialization falls, among two rounds of writes and the checkpoint that is restored.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Moment {
    Never,
    BetweenTheRounds,
    BeforeTheCheckpoint,
    AfterTheCheckpoint,
}

struct Parallel {
    backends: Vec<Backend<u64>>,
    job: Job,
    router: Router,
    next_id: u64,
}

fn rescale(store: Store, from: u32, to: u32) -> Result<()> {
    use Moment::*;
    for moment in [Never, BetweenTheRounds, BeforeTheCheckpoint, AfterTheCheckpoint] {
        println!("materialized: {moment:?}");
        let site = Site { key_groups: 128, memory: 64 * MIB, ..Site::new(store) };
        let mut old = Parallel::start(&site, from)?;
        old.write(0)?;
        old.materialize_if(moment == BetweenTheRounds)?;
        old.write(1)?;
        old.materialize_if(moment == BeforeTheCheckpoint)?;
        old.checkpoint()?;
        if moment == AfterTheCheckpoint {
            old.write(2)?;
            old.backends.drain(..).try_for_each(Backend::finish)?;
            block_on(old.job.materialize())?;
        }
        drop(old);

        let mut new = Parallel::start(&site, to)?;
        new.expect(2, from)?;
        new.write(2)?;
        new.materialize_if(moment == Never)?;
        new.checkpoint()?;
        drop(new);
        Parallel::start(&site, from)?.expect(3, to)?;
    }
    Ok(())
}

impl Parallel {
    fn start(site: &Site, count: u32) -> Result<Self> {
        let job = block_on(site.builder().open())?;
        let (backends, router) = (subtasks(&job, count)?, Router::new(job.key_groups(), count)?);
        Ok(Self { backends, router, next_id: job.next_checkpoint_id(), job })
    }

    fn checkpoint(&mut self) -> Result<()> {
        self.next_id += 1;
        checkpoint(&mut self.backends, self.next_id - 1)
    }

    fn materialize_if(&mut self, condition: bool) -> Result<()> {
        self.checkpoint()?;
        if condition { block_on(self.job.materialize()) } else { Ok(()) }
    }

    fn write(&mut self, round: u64) -> Result<()> {
        for b in &mut self.backends {
            let (value, list, map) = (b.value("value")?, b.list("list")?, b.map("map")?);
            let (timers, index) = (b.states().event_timers("timers")?, b.subtask().index);
            let split = b.states().split_list("split")?;
            for number in (0..KEYS).filter(|key| self.router.subtask(key).unwrap() == index) {
                let key = &mut b.key(&number);
                value.set(key, &(number + round))?;
                list.push(key, &round)?;
                map.clear(key)?;
                map.put(key, &round, &number)?;
                timers.delete(key, round * KEYS + number)?;
                timers.set(key, (round + 1) * KEYS + number)?;
                split.push(b, &(round * KEYS + number))?;
            }
            b.states().union_list::<u32>("union")?.replace(b, [index])?;
            b.states().broadcast("broadcast")?.put(b, &round, &round)?;
        }
        Ok(())
    }

    /// Each subtask has its own part of what `writers` subtasks left after so many `rounds`.
    fn expect(&mut self, rounds: u64, writers: u32) -> Result<()> {
        let (last, mut dealt) = (rounds - 1, Vec::new());
        for b in &mut self.backends {
            let (value, list) = (b.value::<u64>("value")?, b.list::<u64>("list")?);
            let (map, index) = (b.map::<u64, u64>("map")?, b.subtask().index);
            let timers = b.states().event_timers("timers")?;
            let own: Vec<_> =
                (0..KEYS).filter(|key| self.router.subtask(key).unwrap() == index).collect();
            assert!(keys_of(&value, b)?.iter().map(|(key, ())| key).eq(&own));
            for &number in &own {
                let key = &mut b.key(&number);
                assert_eq!(value.get(key)?, Some(number + last));
                assert_eq!(list.get(key)?, Vec::from_iter(0..rounds));
                assert_eq!(map.iter(key).collect::<Result<Vec<_>>>()?, [(last, number)]);
                let fired = timers.fire(b, u64::MAX)?.map(|timer| (timer.time, timer.key));
                assert_eq!(fired, Some((rounds * KEYS + number, number)));
            }
            assert_eq!(timers.next_time(b)?, None);

            dealt.push(b.states().split_list::<u64>("split")?.get(b)?);
            assert_eq!(b.states().union_list::<u32>("union")?.get(b)?, Vec::from_iter(0..writers));
            let rules = b.states().broadcast::<u64, u64>("broadcast")?.entries(b)?;
            assert_eq!(rules, Vec::from_iter((0..rounds).zip(0..)));
        }
        let even = (rounds * KEYS) as usize / dealt.len();
        assert!(dealt.iter().all(|share| (even..=even + 1).contains(&share.len())), "{dealt:?}");
        let mut all = dealt.concat();
        all.sort();
        assert_eq!(all, Vec::from_iter(0..rounds * KEYS));
        Ok(())
    }
}

#[test]
fn a_key_of_another_subtask_is_an_error() -> Result<()> {
    let mut run = Parallel::start(&Site { key_groups: 128, ..Site::new(Store::Memory) }, 3)?;
    for (b, groups) in run.backends.iter_mut().zip([0..=42, 43..=85, 86..=127]) {
        let value = b.value("value")?;
        for key in 0..2000 {
            let written = value.set(&mut b.key(&key), &key);
            match groups.contains(&run.router.key_group(&key)?) {
                true => written?,
                false => assert_fails(written, ErrorKind::Invalid, "key group"),
            }
        }
    }
    Ok(())
}
