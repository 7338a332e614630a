//! Entries that expire.

use std::time::Duration;

use bytes::Bytes;
use tidelog::state::{Spec, Ttl};
use tidelog::{Backend, ErrorKind, Result};

use crate::keyed::MeanLength;
use crate::site::{KIB, MIB, Single, Site, Store, assert_fails, keys_of, noise};

on_each_store!(
    every_kind_expires_exactly_on_time,
    elements_and_entries_expire_one_by_one,
    reads_refresh_but_never_revive,
    the_longest_duration_never_ends,
    the_duration_is_the_running_jobs,
    ttl_can_be_turned_on_and_off,
    expired_data_leaves_the_dfs_of_an_idle_job,
    expired_data_leaves_the_dfs_under_a_trickle_of_writes,
    cleanup_leaves_the_working_set_alone,
);

fn after_write(millis: u64) -> Option<Ttl> {
    Some(Ttl::after_write(Duration::from_millis(millis)))
}

fn spec<V>(name: &str, ttl: Option<Ttl>) -> Spec<V> {
    ttl.into_iter().fold(Spec::new(name), Spec::ttl)
}

fn write_each_kind(b: &mut Backend<str>, ttl: Option<Ttl>) -> Result<()> {
    b.value(spec("value", ttl))?.set(&mut b.key("a"), &1u8)?;
    b.list(spec("list", ttl))?.push(&mut b.key("a"), &2u8)?;
    b.map(spec("map", ttl))?.put(&mut b.key("a"), "entry", &3u8)?;
    b.states().reducing(spec("reducing", ttl), u8::max)?.add(&mut b.key("a"), 4)?;
    b.states().aggregating(spec("aggregating", ttl), MeanLength)?.add(&mut b.key("a"), "abcde")
}

/// Reads what `write_each_kind` wrote, and expects all of it or nothing.
fn expect(is_live: bool, ttl: Option<Ttl>) -> impl Fn(&mut Backend<str>) -> Result<()> {
    move |b| {
        let (value, list) = (b.value::<u8>(spec("value", ttl))?, b.list(spec("list", ttl))?);
        let map = b.map::<str, u8>(spec("map", ttl))?;
        let reducing = b.states().reducing(spec("reducing", ttl), u8::max)?;
        let aggregating = b.states().aggregating(spec("aggregating", ttl), MeanLength)?;
        for keys in [keys_of(&value, b)?, keys_of(&list, b)?, keys_of(&map, b)?] {
            assert_eq!(keys.len(), usize::from(is_live));
        }
        let key = &mut b.key("a");
        assert_eq!([list.is_empty(key)?, map.is_empty(key)?], [!is_live; 2]);
        let found = [
            value.get(key)?,
            list.get(key)?.pop(),
            map.get(key, "entry")?,
            reducing.get(key)?,
            aggregating.get(key)?.map(|mean| mean as u8),
        ];
        assert_eq!(found, [1, 2, 3, 4, 5].map(|written| is_live.then_some(written)));
        Ok(())
    }
}

/// Lets time pass, and then checks at every stage.
fn later(site: &Site, millis: u64, check: impl Fn(&mut Backend<str>) -> Result<()>) -> Result<()> {
    site.advance(millis);
    site.throughout(|_| Ok(()), check)
}

fn every_kind_expires_exactly_on_time(store: Store) -> Result<()> {
    let (site, ttl) = (Site::new(store), after_write(100));
    site.advance(1000);
    site.throughout(|b| write_each_kind(b, ttl), expect(true, ttl))?;
    later(&site, 99, expect(true, ttl))?;
    later(&site, 1, expect(false, ttl))
}

fn elements_and_entries_expire_one_by_one(store: Store) -> Result<()> {
    let (site, ttl) = (Site::new(store), after_write(100));
    let write = |b: &mut Backend<str>| {
        let (list, map) = (b.list(spec("list", ttl))?, b.map(spec("map", ttl))?);
        for time in 0..100u32 {
            list.push(&mut b.key("a"), &time)?;
            map.put(&mut b.key("a"), &(time % 90), &time)?;
            site.advance(1);
        }
        site.advance(39);
        Ok(())
    };
    site.throughout(write, |b| {
        let (list, map) = (b.list::<u32>(spec("list", ttl))?, b.map::<u32, u32>(spec("map", ttl))?);
        assert_eq!(list.get(&mut b.key("a"))?, Vec::from_iter(40..100));
        let times: Vec<_> = map.iter(&mut b.key("a")).map(|entry| entry.unwrap().1).collect();
        assert_eq!(times, Vec::from_iter((90..100).chain(40..90)));
        Ok(())
    })
}

fn reads_refresh_but_never_revive(store: Store) -> Result<()> {
    let (site, ttl) = (Site::new(store), Some(Ttl::after_access(Duration::from_millis(100))));
    site.throughout(|b| write_each_kind(b, ttl), expect(true, ttl))?;
    later(&site, 99, expect(true, ttl))?;
    later(&site, 99, expect(true, ttl))?;
    later(&site, 100, expect(false, ttl))
}

fn the_longest_duration_never_ends(store: Store) -> Result<()> {
    let (site, ttl) = (Site::new(store), Some(Ttl::after_write(Duration::MAX)));
    site.advance(1000);
    site.throughout(|b| write_each_kind(b, ttl), expect(true, ttl))?;
    later(&site, u64::MAX - 2000, expect(true, ttl))
}

fn the_duration_is_the_running_jobs(store: Store) -> Result<()> {
    let site = Site::new(store);
    site.throughout(|b| write_each_kind(b, after_write(100)), expect(true, after_write(100)))?;
    later(&site, 500, expect(true, after_write(501)))?;
    later(&site, 0, expect(false, after_write(500)))
}

fn ttl_can_be_turned_on_and_off(store: Store) -> Result<()> {
    let (site, ttl) = (Site::new(store), after_write(100));
    site.throughout(|b| write_each_kind(b, None), expect(true, None))?;
    later(&site, 1000, expect(true, ttl))?;
    later(&site, 99, expect(true, None))?;
    later(&site, 1000, expect(true, ttl))?;
    later(&site, 99, expect(true, ttl))?;
    later(&site, 1, expect(false, ttl))
}

#[test]
fn operator_state_has_no_ttl() -> Result<()> {
    let mut run = Site::new(Store::Memory).start::<str>()?;
    let opened = run.backend.states().split_list::<u8>(spec("list", after_write(1)));
    assert_fails(opened, ErrorKind::Invalid, "only keyed state");
    Ok(())
}

/// A job whose DFS holds 2,000 entries of 1 KiB, of all forms, that are to expire in 100 ms.
fn filled(site: &Site) -> Result<Single<u64>> {
    let (mut run, ttl) = (site.start()?, after_write(100));
    let b = &mut run.backend;
    let value = b.value::<Bytes>(spec("value", ttl))?;
    let (list, map) = (b.list(spec("list", ttl))?, b.map(spec("map", ttl))?);
    for n in 0..1000 {
        value.set(&mut b.key(&n), &noise(n, KIB))?;
        match n % 2 {
            0 => list.push(&mut b.key(&(n % 3)), &noise(n + 1000, KIB))?,
            _ => map.put(&mut b.key(&(n / 4)), &n, &noise(n + 1000, KIB))?,
        }
    }
    run.materialize()?;
    assert!(site.usage().1 > 2000 * KIB);
    Ok(run)
}

/// Takes a few checkpoints, with `between` them, and reads nothing.
fn expect_cleanup(store: Store, between: fn(&mut Backend<u64>, u64) -> Result<()>) -> Result<()> {
    let site = Site::new(store);
    let mut run = filled(&site)?;
    site.advance(100);
    for round in 0..8 {
        between(&mut run.backend, round)?;
        run.checkpoint()?;
    }
    tidelog::block_on(run.job.materialize())?;
    run.close()?;
    assert!(site.usage().1 < 20 * KIB, "{:?}", site.usage());
    Ok(())
}

fn expired_data_leaves_the_dfs_of_an_idle_job(store: Store) -> Result<()> {
    expect_cleanup(store, |_, _| Ok(()))
}

fn expired_data_leaves_the_dfs_under_a_trickle_of_writes(store: Store) -> Result<()> {
    expect_cleanup(store, |b, round| b.value("other")?.set(&mut b.key(&0), &round))
}

fn cleanup_leaves_the_working_set_alone(store: Store) -> Result<()> {
    let site = Site { memory: MIB, ..Site::new(store) };
    let mut run = filled(&site)?;
    let read_hot_keys = |run: &mut Single<u64>| {
        let hot = run.backend.value::<u64>("hot")?;
        (0..200).try_for_each(|key| hot.get(&mut run.backend.key(&key)).map(drop))
    };
    let hot = run.backend.value::<u64>("hot")?;
    (0..200).try_for_each(|key| hot.set(&mut run.backend.key(&key), &key))?;
    // The next pass is then a whole one, and the tree has all entries.
    run.materialize()?;
    while run.backend.maintain()? {}
    read_hot_keys(&mut run)?;
    run.checkpoint()?;
    let before = run.job.stats();

    site.advance(100);
    while run.backend.maintain()? {}
    run.materialize()?;
    read_hot_keys(&mut run)?;
    run.checkpoint()?;
    let after = run.job.stats();
    assert!(before.snapshot_bytes > 2000 * KIB && after.snapshot_bytes < 20 * KIB, "{after:?}");
    assert_eq!(after.misses, before.misses);
    Ok(())
}
