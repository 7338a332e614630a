//! State that is restored and not opened, and dropping it.

use tidelog::{Backend, ErrorKind, Result, block_on};

use crate::site::{Site, Store, assert_fails, keys_of};

on_each_store!(
    unopened_state_survives,
    an_unopened_operator_survives_until_it_is_dropped,
    unopened_state_can_be_dropped,
    a_dropped_name_can_serve_another_kind,
);

const NAMES: [&str; 5] = ["broadcast", "list", "split", "timers", "value"];

fn fill(backend: &mut Backend<str>) -> Result<()> {
    backend.value("value")?.set(&mut backend.key("a"), &1u32)?;
    backend.list::<u32>("list")?.extend(&mut backend.key("a"), 0..100)?;
    backend.states().event_timers("timers")?.set(&mut backend.key("a"), 3)?;
    backend.states().split_list("split")?.push(backend, &4u32)?;
    backend.states().broadcast("broadcast")?.put(backend, "rule", &5u32)
}

/// One number from each state that `fill` writes.
fn read(backend: &mut Backend<str>) -> Result<[Option<u64>; 5]> {
    Ok([
        backend.value::<u32>("value")?.get(&mut backend.key("a"))?.map(u64::from),
        backend.list::<u32>("list")?.get(&mut backend.key("a"))?.pop().map(u64::from),
        backend.states().event_timers("timers")?.next_time(backend)?,
        backend.states().split_list::<u32>("split")?.get(backend)?.pop().map(u64::from),
        backend.states().broadcast::<str, u32>("broadcast")?.get(backend, "rule")?.map(u64::from),
    ])
}

const FILLED: [Option<u64>; 5] = [Some(1), Some(99), Some(3), Some(4), Some(5)];

fn filled(store: Store) -> Result<Site> {
    let site = Site::new(store);
    let mut run = site.start()?;
    fill(&mut run.backend)?;
    run.close().map(|()| site)
}

fn unopened_state_survives(store: Store) -> Result<()> {
    let site = filled(store)?;
    site.throughout(
        |_: &mut Backend<str>| Ok(()),
        |backend| {
            assert_eq!(backend.unopened_states(), NAMES);
            Ok(())
        },
    )?;
    let mut run = site.start()?;
    assert_eq!(read(&mut run.backend)?, FILLED);
    assert!(run.backend.unopened_states().is_empty());
    Ok(())
}

fn an_unopened_operator_survives_until_it_is_dropped(store: Store) -> Result<()> {
    let site = filled(store)?;
    let kept = (site.builder().keep_operator("operator"), FILLED);
    for (builder, expected) in [kept, (site.builder().drop_operator("operator"), [None; 5])] {
        let job = block_on(builder.open())?;
        let mut other = block_on(job.backend::<()>("other"))?;
        other.checkpoint(job.next_checkpoint_id()).wait()?;
        block_on(job.close())?;
        assert_eq!(read(&mut site.start()?.backend)?, expected);
    }
    Ok(())
}

fn unopened_state_can_be_dropped(store: Store) -> Result<()> {
    let site = filled(store)?;
    site.throughout(
        |backend: &mut Backend<str>| {
            NAMES.iter().chain(&["never there"]).try_for_each(|n| backend.drop_state(n))
        },
        |backend| {
            assert!(backend.unopened_states().is_empty());
            Ok(())
        },
    )?;
    let mut run = site.start()?;
    assert_eq!(read(&mut run.backend)?, [None; 5]);
    for name in NAMES {
        assert_fails(run.backend.drop_state(name), ErrorKind::Invalid, "is open");
    }
    Ok(())
}

/// A value has the key under which a list is cleared, so neither change may hide the other.
fn a_dropped_name_can_serve_another_kind(store: Store) -> Result<()> {
    let site = filled(store)?;
    site.throughout(
        |backend: &mut Backend<str>| {
            backend.drop_state("list")?;
            backend.drop_state("value")?;
            backend.value("list")?.set(&mut backend.key("a"), &7u32)?;
            backend.list("value")?.push(&mut backend.key("a"), &8u32)
        },
        |backend| {
            assert_eq!(backend.value::<u32>("list")?.get(&mut backend.key("a"))?, Some(7));
            assert_eq!(backend.list::<u32>("value")?.get(&mut backend.key("a"))?, [8]);
            Ok(())
        },
    )?;
    site.throughout(
        |backend: &mut Backend<str>| backend.drop_state("list"),
        |backend| {
            let list = backend.list::<u32>("list")?;
            assert_eq!(list.get(&mut backend.key("a"))?, [0; 0]);
            assert_eq!(keys_of(&list, backend)?, []);
            Ok(())
        },
    )
}
