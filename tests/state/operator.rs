//! State that belongs to a subtask. Dealing it out on a rescale is tested with keyed state's.

use bytes::Bytes;
use tidelog::{Backend, Result, block_on};

use crate::site::{KIB, MIB, Site, Store, checkpoint, noise, subtasks};

on_each_store!(
    lists_and_broadcast_state_can_be_changed,
    a_split_list_is_untouched_at_equal_parallelism,
    unopened_operator_state_survives_rescaling,
    large_state_is_uploaded_only_when_it_has_changed,
    broadcast_state_is_stored_once,
);

fn lists_and_broadcast_state_can_be_changed(store: Store) -> Result<()> {
    let write = |b: &mut Backend<str>| {
        let (kept, cleared) = (b.states().split_list("kept")?, b.states().union_list("cleared")?);
        kept.push(b, &0u8)?;
        kept.replace(b, [3, 1])?;
        kept.push(b, &2)?;
        cleared.push(b, &1u8)?;
        cleared.clear(b)?;
        let rules = b.states().broadcast::<str, u8>("rules")?;
        rules.put(b, "cleared", &0)?;
        rules.clear(b)?;
        for (name, rule) in [("a", 1), ("removed", 2), ("a", 3), ("", 4)] {
            rules.put(b, name, &rule)?;
        }
        rules.remove(b, "removed")
    };
    Site::new(store).throughout(write, |b| {
        assert_eq!(b.states().split_list::<u8>("kept")?.get(b)?, [3, 1, 2]);
        assert_eq!(b.states().union_list::<u8>("cleared")?.get(b)?, [0; 0]);
        let rules = b.states().broadcast::<str, u8>("rules")?;
        assert_eq!(rules.entries(b)?, [("".into(), 4), ("a".into(), 3)]);
        assert_eq!((rules.get(b, "a")?, rules.get(b, "removed")?), (Some(3), None));
        assert!(rules.contains(b, "")? && !rules.contains(b, "cleared")?);
        Ok(())
    })
}

/// Runs a job in which each of `count` subtasks does `work` before one checkpoint.
pub fn run(
    site: &Site,
    count: u32,
    mut work: impl FnMut(&mut Backend<u32>, u32) -> Result<()>,
) -> Result<()> {
    let job = block_on(site.builder().open())?;
    let mut backends = subtasks(&job, count)?;
    backends.iter_mut().zip(0..).try_for_each(|(backend, index)| work(backend, index))?;
    checkpoint(&mut backends, job.next_checkpoint_id())?;
    block_on(job.close())
}

fn a_split_list_is_untouched_at_equal_parallelism(store: Store) -> Result<()> {
    let (site, shares) = (Site::new(store), [vec![5u8, 1, 4, 2], vec![], vec![3]]);
    run(&site, 3, |b, i| b.states().split_list::<u8>("list")?.replace(b, &shares[i as usize]))?;
    run(&site, 3, |b, index| {
        assert_eq!(b.states().split_list::<u8>("list")?.get(b)?, shares[index as usize]);
        Ok(())
    })
}

fn unopened_operator_state_survives_rescaling(store: Store) -> Result<()> {
    let site = Site::new(store);
    run(&site, 3, |b, index| {
        b.states().split_list("split")?.push(b, &index)?;
        b.states().union_list("union")?.push(b, &index)?;
        b.states().broadcast("rules")?.put(b, "rule", &7u8)
    })?;
    [3, 5, 2].into_iter().try_for_each(|count| run(&site, count, |_, _| Ok(())))?;
    run(&site, 3, |b, index| {
        assert_eq!(b.states().split_list::<u32>("split")?.get(b)?, [index]);
        assert_eq!(b.states().union_list::<u32>("union")?.get(b)?, [0, 1, 2]);
        assert_eq!(b.states().broadcast("rules")?.get(b, "rule")?, Some(7u8));
        Ok(())
    })
}

fn large_state_is_uploaded_only_when_it_has_changed(store: Store) -> Result<()> {
    let (site, large) = (Site::new(store), [noise(1, MIB), noise(2, MIB)]);
    let mut run = site.start::<str>()?;
    let mut states = run.backend.states();
    let (list, rules) = (states.split_list::<Bytes>("list")?, states.broadcast("rules")?);
    let offset = states.split_list::<u32>("offset")?;
    for round in 0..10 {
        list.replace(&mut run.backend, [&large[0]])?;
        rules.put(&mut run.backend, "rule", &large[1])?;
        offset.replace(&mut run.backend, [round])?;
        run.materialize()?;
    }
    let uploaded = run.job.stats().log_bytes_uploaded;
    assert!((2 * MIB..2 * MIB + 50 * KIB).contains(&uploaded), "{uploaded}");

    list.push(&mut run.backend, &large[1])?;
    run.materialize()?;
    // The log around the one upload of the rules has been collected.
    run.close()?;
    let b = &mut site.start::<str>()?.backend;
    assert!(b.states().split_list::<Bytes>("list")?.get(b)? == large);
    assert!(b.states().broadcast("rules")?.get(b, "rule")? == Some(large[1].clone()));
    Ok(())
}

fn broadcast_state_is_stored_once(store: Store) -> Result<()> {
    let (site, rule) = (Site::new(store), noise(1, 4 * MIB));
    run(&site, 4, |b, _| b.states().broadcast("rules")?.put(b, "rule", &rule))?;
    assert!(site.usage().1 < 5 * MIB, "{:?}", site.usage());
    run(&site, 7, |b, _| {
        assert!(b.states().broadcast("rules")?.get(b, "rule")? == Some(rule.clone()));
        Ok(())
    })?;
    assert!(site.usage().1 < 5 * MIB, "{:?}", site.usage());
    Ok(())
}
