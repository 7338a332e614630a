//! Timers in event time and processing time.

use tidelog::state::{EventTime, Timer, Timers};
use tidelog::{Backend, Result};

use crate::site::{KIB, Site, Store};

on_each_store!(
    timers_are_a_set_that_fires_earliest_first,
    exactly_the_fired_one_is_gone_after_a_restore,
    overdue_timers_fire_after_a_restore,
    more_timers_than_fit_in_memory_fire_in_order,
);

fn open(backend: &mut Backend<str>) -> Result<Timers<EventTime, u8>> {
    backend.namespaced().event_timers("timers")
}

/// Fires all that are due, and sets them again for the next look.
fn due(backend: &mut Backend<str>, watermark: u64) -> Result<Vec<(u64, String, u8)>> {
    let timers = open(backend)?;
    let fired = std::iter::from_fn(|| timers.fire(backend, watermark).transpose());
    let fired = fired.collect::<Result<Vec<_>>>()?;
    let again = |Timer { time, key, namespace }: Timer<String, u8>| {
        timers.set(&mut backend.key(&key).within(&namespace), time)?;
        Ok((time, key, namespace))
    };
    fired.into_iter().map(again).collect()
}

fn timers_are_a_set_that_fires_earliest_first(store: Store) -> Result<()> {
    let set = [(0, "c", 0), (255, "a", 1), (256, "b", 0), (257, "a", 0), (u64::MAX, "", 0)];
    let write = |b: &mut Backend<str>| {
        let timers = open(b)?;
        assert_eq!(timers.next_time(b)?, None);
        for (time, key, window) in set.into_iter().rev().chain(set).chain([(5, "a", 0)]) {
            timers.set(&mut b.key(key).within(&window), time)?;
        }
        // Only the first is there: the others differ from a timer in one part each.
        for (time, key, window) in [(5, "a", 0), (255, "a", 0), (256, "a", 0), (1, "c", 0)] {
            timers.delete(&mut b.key(key).within(&window), time)?;
        }
        Ok(())
    };
    Site::new(store).throughout(write, |b| {
        let expected = set.map(|(time, key, window)| (time, key.to_owned(), window));
        assert_eq!(open(b)?.next_time(b)?, Some(0));
        assert_eq!(due(b, 256)?, expected[..3]);
        assert_eq!(due(b, u64::MAX)?, expected);
        Ok(())
    })
}

fn exactly_the_fired_one_is_gone_after_a_restore(store: Store) -> Result<()> {
    let left = std::cell::RefCell::new(Vec::new());
    let write = |b: &mut Backend<str>| {
        let (timers, mut left) = (open(b)?, left.borrow_mut());
        for key in ('a'..='z').map(String::from) {
            timers.set(&mut b.key(&key).within(&0), 10)?;
            left.push((10, key, 0));
        }
        // The key that was selected last has no bearing on whose timer is removed.
        for _ in 0..5 {
            let fired = timers.fire(b, 10)?.expect("one is due");
            left.retain(|(_, key, _)| *key != fired.key);
        }
        Ok(())
    };
    Site::new(store).throughout(write, |b| {
        let mut found = due(b, 10)?;
        found.sort();
        assert_eq!((found.len(), &found), (21, &*left.borrow()));
        Ok(())
    })
}

fn overdue_timers_fire_after_a_restore(store: Store) -> Result<()> {
    let site = Site::new(store);
    let write = |b: &mut Backend<str>| {
        let timers = b.states().processing_timers("timers")?;
        [30, 10, 20, 31].into_iter().try_for_each(|time| timers.set(&mut b.key("a"), time))
    };
    site.throughout(write, |b| {
        let timers = b.states().processing_timers("timers")?;
        assert_eq!((timers.fire(b)?, timers.next_time(b)?), (None, Some(10)));
        Ok(())
    })?;
    site.advance(30);
    let b = &mut site.start::<str>()?.backend;
    let timers = b.states().processing_timers("timers")?;
    let fired = std::iter::from_fn(|| timers.fire(b).unwrap()).map(|timer| timer.time);
    assert_eq!(fired.collect::<Vec<_>>(), [10, 20, 30]);
    Ok(())
}

fn more_timers_than_fit_in_memory_fire_in_order(store: Store) -> Result<()> {
    const COUNT: u64 = 4000;
    let site = Site { memory: 256 * KIB, ..Site::new(store) };
    let mut run = site.start::<u64>()?;
    let timers = run.backend.states().event_timers("timers")?;
    for time in (0..COUNT).map(|n| n * 1237 % COUNT) {
        timers.set(&mut run.backend.key(&(time % 100)), time)?;
    }
    for times in [0..COUNT / 2, COUNT / 2..COUNT] {
        let timers = run.backend.states().event_timers("timers")?;
        for time in times {
            let expected = Timer { time, key: time % 100, namespace: () };
            assert_eq!(timers.fire(&mut run.backend, u64::MAX)?, Some(expected));
        }
        run.materialize()?;
        assert!(run.job.stats().misses > 0);
        run = site.restart(run)?;
    }
    assert_eq!(run.backend.states().event_timers("timers")?.next_time(&mut run.backend)?, None);
    Ok(())
}
