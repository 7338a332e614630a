//! Clock jumps, and changes of a TTL.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tidelog::state::{Spec, Ttl, ValueState};
use tidelog::{Backend, Clock, JobBuilder, Result, block_on, offline};

use crate::support::{HOUR, build_job, create_memory_location, run_once};

const HOUR_MS: u64 = HOUR.as_millis() as u64;
const YEAR_MS: u64 = 365 * 24 * HOUR_MS;
const START_MS: u64 = 50 * YEAR_MS;

#[derive(Clone)]
struct SettableClock(Arc<AtomicU64>);

impl SettableClock {
    fn new() -> Self {
        Self(Arc::new(START_MS.into()))
    }

    fn set(&self, time_ms: u64) {
        self.0.store(time_ms, Relaxed);
    }
}

impl Clock for SettableClock {
    fn now_ms(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

fn open_state(backend: &mut Backend<u8>, ttl: Option<Duration>) -> Result<ValueState<u64>> {
    backend.value(ttl.map(Ttl::after_write).into_iter().fold(Spec::new("state"), Spec::ttl))
}

fn find_live_keys(backend: &mut Backend<u8>, state: &ValueState<u64>) -> Vec<u8> {
    (0..4).filter(|key| state.get(&mut backend.key(key)).unwrap().is_some()).collect()
}

#[test]
fn a_corrected_jump_of_the_clock_has_no_lasting_effect() -> Result<()> {
    for wrong_ms in [START_MS + YEAR_MS, START_MS - YEAR_MS] {
        let clock = SettableClock::new();
        run_once(build_job(&create_memory_location()).clock(clock.clone()), |backend| {
            let state = open_state(backend, Some(HOUR))?;
            let timers = backend.states().processing_timers("timers")?;
            state.set(&mut backend.key(&0), &0)?;
            timers.set(&mut backend.key(&0), START_MS + HOUR_MS)?;
            clock.set(wrong_ms);
            state.set(&mut backend.key(&1), &0)?;
            clock.set(START_MS + 1);
            state.set(&mut backend.key(&2), &0)?;
            assert_eq!(backend.now(), START_MS + 1);
            assert_eq!(
                (find_live_keys(backend, &state), timers.fire(backend)?),
                (vec![0, 1, 2], None)
            );
            clock.set(START_MS + 1 + HOUR_MS);
            assert!(find_live_keys(backend, &state).is_empty() && timers.fire(backend)?.is_some());
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn an_entry_from_the_near_future_does_not_expire_and_return() -> Result<()> {
    let clock = SettableClock::new();
    run_once(build_job(&create_memory_location()).clock(clock.clone()), |backend| {
        let state = open_state(backend, Some(HOUR))?;
        clock.set(START_MS + HOUR_MS + HOUR_MS / 6);
        state.set(&mut backend.key(&0), &0)?;
        let mut live_keys: Vec<_> = (0..180)
            .map(|minute| {
                clock.set(START_MS + minute * 60_000);
                find_live_keys(backend, &state)
            })
            .collect();
        live_keys.dedup();
        assert_eq!(live_keys, [vec![0], vec![]]);
        Ok(())
    })
}

#[test]
fn a_checkpoint_that_is_taken_under_a_wrong_clock_expires_nothing() -> Result<()> {
    let (location, clock) = (create_memory_location(), SettableClock::new());
    let builder = || build_job(&location).clock(clock.clone());
    run_once(builder(), |backend| {
        open_state(backend, Some(HOUR))?.set(&mut backend.key(&0), &0)?;
        clock.set(START_MS + YEAR_MS);
        Ok(())
    })?;
    clock.set(START_MS + 1);
    assert_eq!(read_live_keys(builder(), Some(HOUR))?, [0]);
    Ok(())
}

fn read_live_keys(builder: JobBuilder, ttl: Option<Duration>) -> Result<Vec<u8>> {
    run_once(builder, |backend| {
        open_state(backend, ttl).map(|state| find_live_keys(backend, &state))
    })
}

#[test]
fn what_had_expired_at_the_checkpoint_stays_expired() -> Result<()> {
    for new_ttl in [Some(24 * HOUR), None] {
        let (location, clock) = (create_memory_location(), SettableClock::new());
        let builder = || build_job(&location).clock(clock.clone());
        run_once(builder(), |backend| {
            let state = open_state(backend, Some(HOUR))?;
            state.set(&mut backend.key(&0), &0)?;
            clock.set(START_MS + 2 * HOUR_MS);
            state.set(&mut backend.key(&1), &0)?;
            assert_eq!(find_live_keys(backend, &state), [1]);
            Ok(())
        })?;
        assert_eq!(block_on(offline::savepoint(&location, create_memory_location()))?.entries, 1);
        let dumped = Arc::new(AtomicU64::new(0));
        let count = dumped.clone();
        block_on(offline::dump(&location, Default::default(), move |_| {
            count.fetch_add(1, Relaxed);
            ControlFlow::Continue(())
        }))?;
        assert_eq!(dumped.load(Relaxed), 1);

        // Entry 1 was live at the checkpoint, so the new TTL applies to it.
        clock.set(START_MS + 5 * HOUR_MS);
        for _ in 0..2 {
            assert_eq!(read_live_keys(builder(), new_ttl)?, [1]);
        }
    }
    Ok(())
}

#[test]
fn a_longer_ttl_revives_no_entry() -> Result<()> {
    let (location, clock) = (create_memory_location(), SettableClock::new());
    let builder = || build_job(&location).clock(clock.clone());
    run_once(builder(), |backend| {
        open_state(backend, Some(HOUR))?.set(&mut backend.key(&0), &0)?;
        clock.set(START_MS + 2 * HOUR_MS);
        Ok(())
    })?;
    // A run in between that does not open the state passes that knowledge on.
    run_once::<u8, _>(builder(), |_| Ok(()))?;
    assert_eq!(read_live_keys(builder(), Some(24 * HOUR))?, [0; 0]);
    Ok(())
}
