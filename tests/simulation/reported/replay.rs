//! The log, replayed onto a snapshot, gives the state at the checkpoint.

use tidelog::state::{Spec, Ttl};
use tidelog::{Backend, ManualClock, Result, Router, Subtask};

use crate::ms;
use crate::scene::{Scene, play};

async fn backend(scene: &Scene) -> Result<Backend<u32>> {
    scene.job().open().await?.backend("windows").await
}

/// Fires all timers, and returns their keys in order.
fn fire_all(backend: &mut Backend<u32>) -> Result<Vec<u32>> {
    let (timers, mut keys) = (backend.states().event_timers("timers")?, Vec::new());
    while let Some(timer) = timers.fire(backend, u64::MAX)? {
        keys.push(timer.key);
    }
    keys.sort();
    Ok(keys)
}

// FLINK-26062
#[test]
fn of_timers_that_share_a_time_exactly_the_fired_one_is_gone() {
    play(async |scene| {
        let mut first = backend(scene).await?;
        let timers = first.states().event_timers("timers")?;
        (0..20).try_for_each(|key| timers.set(&mut first.key(&key), 100))?;
        first.checkpoint(1).await?;
        let fired = timers.fire(&mut first, 100)?.unwrap().key;
        first.checkpoint(2).await?;
        let others: Vec<_> = (0..20).filter(|&key| key != fired).collect();
        assert_eq!(fire_all(&mut backend(scene).await?)?, others);
        Ok(())
    });
}

// FLINK-26063
#[test]
fn a_fired_timer_is_removed_from_its_own_key_group() {
    play(async |scene| {
        let mut router = Router::new(128, 2)?;
        let keys =
            [0, 1].map(|half| (0..).find(|key| router.subtask(key).unwrap() == half).unwrap());
        let mut first = backend(scene).await?;
        let timers = first.states().event_timers("timers")?;
        timers.set(&mut first.key(&keys[0]), 100)?;
        first.checkpoint(1).await?;
        timers.set(&mut first.key(&keys[1]), 200)?;
        assert_eq!(timers.fire(&mut first, 100)?.unwrap().key, keys[0]);
        first.checkpoint(2).await?;

        let job = scene.job().open().await?;
        for (index, left) in [(0, &keys[..0]), (1, &keys[1..])] {
            let mut half = job.subtask_backend("windows", Subtask { index, count: 2 }).await?;
            assert_eq!(fire_all(&mut half)?, left);
        }
        Ok(())
    });
}

// FLINK-25492
#[test]
fn writes_on_either_side_of_a_materialization_apply_once() {
    // Appends show a repeat. The bits say at which of three moments there is one.
    for moments in 0..8 {
        play(async |scene| {
            let job = scene.job().open().await?;
            let mut first = job.backend::<u32>("windows").await?;
            let list = first.list::<u8>("list")?;
            let appended: Vec<u8> = (0..3).filter(|moment| moments >> moment & 1 == 1).collect();
            for moment in 0..3 {
                list.extend(&mut first.key(&7), appended.iter().filter(|&&m| m == moment))?;
                match moment {
                    0 => drop(first.checkpoint(1).await?),
                    1 => job.materialize().await?,
                    _ => drop(first.checkpoint(2).await?),
                }
            }
            let mut restored = backend(scene).await?;
            assert_eq!(restored.list::<u8>("list")?.get(&mut restored.key(&7))?, appended);
            Ok(())
        });
    }
}

// FLINK-23277
#[test]
fn a_ttl_holds_for_state_that_is_only_in_the_log() {
    play(async |scene| {
        let clock = ManualClock::default();
        let open = async || -> Result<_> {
            let job = scene.job().clock(clock.clone()).open().await?;
            let mut backend = job.backend::<u32>("sessions").await?;
            let state = backend.value(Spec::<u8>::new("seen").ttl(Ttl::after_write(ms(100))))?;
            Ok((backend, state))
        };
        let (mut first, state) = open().await?;
        state.set(&mut first.key(&7), &1)?;
        first.checkpoint(1).await?;
        assert_eq!(scene.data("snapshots"), [""; 0]);
        for (later, expected) in [(99, Some(1)), (1, None)] {
            clock.advance(ms(later));
            let (mut restored, state) = open().await?;
            assert_eq!(state.get(&mut restored.key(&7))?, expected);
        }
        Ok(())
    });
}
