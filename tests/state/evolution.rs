//! Opening stored state with other types, and migrating it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::{Deserialize, Serialize};
use tidelog::ErrorKind::{Incompatible, Invalid};
use tidelog::state::Spec;
use tidelog::{Backend, Result, Router, block_on};

use crate::keyed::MeanLength;
use crate::operator::run;
use crate::site::{KIB, Site, Store, assert_fails};

on_each_store!(
    a_changed_field_is_an_error_that_shows_the_difference,
    another_kind_or_key_is_an_error,
    a_migration_converts_every_kind_once,
    a_crash_in_a_migration_loses_nothing,
    a_migration_goes_on_after_a_rescale,
);

macro_rules! types {
    ($($item:item)*) => { $(#[derive(Debug, PartialEq, Serialize, Deserialize)] $item)* };
}

fn a_changed_field_is_an_error_that_shows_the_difference(store: Store) -> Result<()> {
    types! {
        struct Point { x: u32, y: u32 }
        struct Renamed { x: u32, y: u32 }
        struct Added { x: u32, y: u32, z: u32 }
        struct Removed { x: u32 }
        struct Reordered { y: u32, x: u32 }
        struct Retyped { x: u32, y: i32 }
    }
    let write = |b: &mut Backend<str>| b.value("at")?.set(&mut b.key("a"), &Point { x: 1, y: 2 });
    Site::new(store).throughout(write, |b| {
        assert_fails(b.value::<Added>("at"), Incompatible, "the field `z` was added");
        assert_fails(b.value::<Removed>("at"), Incompatible, "the field `y` was removed");
        assert_fails(b.value::<Reordered>("at"), Incompatible, "`y` was moved ahead of `x`");
        assert_fails(b.value::<Retyped>("at"), Incompatible, "at `.y`, u32 became i32");
        assert_eq!(b.value("at")?.get(&mut b.key("a"))?, Some(Renamed { x: 1, y: 2 }));
        Ok(())
    })
}

fn another_kind_or_key_is_an_error(store: Store) -> Result<()> {
    let site = Site::new(store);
    let write = |b: &mut Backend<str>| {
        b.map("map")?.put(&mut b.key("a"), &1u32, &2u32)?;
        b.states().event_timers("timers")?;
        b.states().split_list("split")?.push(b, &3u32)
    };
    site.throughout(write, |b| {
        assert_fails(b.list::<u32>("map"), Incompatible, "stored as map state");
        assert_fails(b.states().broadcast::<u32, u32>("map"), Incompatible, "stored as map state");
        assert_fails(b.map::<u64, u32>("map"), Incompatible, "another map key type");
        assert_fails(b.namespaced::<u8>().map::<u32, u32>("map"), Incompatible, "namespace type");
        assert_fails(b.states().processing_timers("timers"), Incompatible, "event-time timers");
        assert_fails(b.states().union_list::<u32>("split"), Incompatible, "stored as split list");
        assert_fails(b.states().aggregating("split", MeanLength), Incompatible, "as split list");
        assert_fails(b.states().split_list::<i32>("split"), Incompatible, "u32 became i32");
        assert_eq!(b.map("map")?.get(&mut b.key("a"), &1u32)?, Some(2u32));
        Ok(())
    })?;
    assert_fails(site.start::<u64>()?.backend.map::<u32, u32>("map"), Incompatible, "key type");
    Ok(())
}

fn as_text(name: &str) -> Spec<String> {
    Spec::new(name)
        .migrate_from(|_: bool| unreachable!("nothing is stored as that"))
        .migrate_from(|old: u32| format!("was {old}"))
}

fn a_migration_converts_every_kind_once(store: Store) -> Result<()> {
    let site = Site::new(store);
    let mut old = site.start::<str>()?;
    let b = &mut old.backend;
    b.value("value")?.set(&mut b.key("a"), &0u32)?;
    b.list::<u32>("list")?.extend(&mut b.key("a"), 0..100)?;
    b.map("map")?.put(&mut b.key("a"), &9u32, &1u32)?;
    b.states().reducing("reducing", u32::max)?.add(&mut b.key("a"), 2)?;
    b.states().split_list("split")?.push(b, &3u32)?;
    b.states().union_list("union")?.push(b, &4u32)?;
    b.states().broadcast("rules")?.put(b, &9u32, &5u32)?;
    old.close()?;

    let check = |b: &mut Backend<str>, spec: fn(&str) -> Spec<String>| {
        let found = [
            b.value(spec("value"))?.get(&mut b.key("a"))?,
            b.map(spec("map"))?.get(&mut b.key("a"), &9u32)?,
            b.states().reducing(spec("reducing"), String::max)?.get(&mut b.key("a"))?,
            b.states().split_list(spec("split"))?.get(b)?.pop(),
            b.states().union_list(spec("union"))?.get(b)?.pop(),
            b.states().broadcast(spec("rules"))?.get(b, &9u32)?,
        ];
        let expected: Vec<_> = (0..100).map(|old| format!("was {old}")).collect();
        assert_eq!(found.map(Option::unwrap), expected[..6]);
        assert_eq!(b.list(spec("list"))?.get(&mut b.key("a"))?, expected);
        Ok(())
    };
    site.throughout(|b| check(b, as_text), |b| check(b, |name| Spec::new(name)))
}

fn a_crash_in_a_migration_loses_nothing(store: Store) -> Result<()> {
    const KEYS: u32 = 5000;
    // So small that converted values reach the log and the store before the crash.
    let site = Site { memory: 128 * KIB, ..Site::new(store) };
    run(&site, 1, |b, _| (0..KEYS).try_for_each(|n| b.value("value")?.set(&mut b.key(&n), &n)))?;

    let mut crashing = site.start::<u32>()?;
    crashing.checkpoint()?;
    let (left, uploads) = (std::sync::Mutex::new(0..KEYS / 2), crashing.job.stats().log_uploads);
    let spec = Spec::new("value").migrate_from(move |old: u32| {
        left.lock().unwrap().next().map(|_| old.to_string()).expect("the crash")
    });
    assert!(catch_unwind(AssertUnwindSafe(|| crashing.backend.value(spec))).is_err());
    block_on(crashing.job.materialize())?;
    assert!(crashing.job.stats().log_uploads > uploads);
    assert_fails(crashing.checkpoint(), Invalid, "half rewritten");
    drop(crashing);

    run(&site, 1, |b, _| {
        let value = b.value(as_text("value"))?;
        for n in 0..KEYS {
            assert_eq!(value.get(&mut b.key(&n))?, Some(format!("was {n}")));
        }
        Ok(())
    })
}

fn a_migration_goes_on_after_a_rescale(store: Store) -> Result<()> {
    let site = Site::new(store);
    let own = |b: &Backend<u32>| {
        let (subtask, mut keys) = (b.subtask(), Vec::from_iter(0..100));
        let mut router = Router::new(site.key_groups, subtask.count).unwrap();
        keys.retain(|key| router.subtask(key).unwrap() == subtask.index);
        keys
    };
    run(&site, 4, |b, index| {
        b.states().split_list("split")?.push(b, &index)?;
        own(b).iter().try_for_each(|n| b.value("value")?.set(&mut b.key(n), n))
    })?;
    run(&site, 4, |b, index| {
        if index % 2 == 1 {
            b.value(as_text("value"))?;
            b.states().split_list(as_text("split"))?;
        }
        Ok(())
    })?;
    run(&site, 3, |_, _| Ok(()))?;

    let mut items = Vec::new();
    run(&site, 2, |b, _| {
        assert_fails(b.value::<u32>("value"), Incompatible, "another value type");
        assert_fails(b.value::<String>("value"), Incompatible, "another value type");
        let value = b.value(as_text("value"))?;
        for n in own(b) {
            assert_eq!(value.get(&mut b.key(&n))?, Some(format!("was {n}")));
        }
        items.extend(b.states().split_list(as_text("split"))?.get(b)?);
        Ok(())
    })?;
    items.sort();
    assert_eq!(items, ["was 0", "was 1", "was 2", "was 3"]);
    Ok(())
}
