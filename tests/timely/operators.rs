//! Keyed operators across restarts and rescaling.

use tidelog::Result;
use tidelog::connect::Sequence;
use tidelog::state::KeyedState;
use tidelog::timely::timely::dataflow::operators::vec::Map;
use tidelog::timely::{Flow, Stateful};

use crate::support::{Endless, Site, counts, keys, sorted, stop_after, wait_until};

#[test]
fn state_and_positions_follow_their_keys_through_rescaling() -> Result<()> {
    let site = Site::new();
    for (workers, records) in [(1, 3001), (3, 9000), (2, 9000), (4, 15_555), (1, 20_000)] {
        let outcome = site.runner(workers).run(|flow| site.count(flow, keys(records)))?;
        assert!(!outcome.stopped);
        assert_eq!(site.lines(), counts(records), "{workers} workers");
    }
    Ok(())
}

#[test]
fn a_stop_in_full_flow_commits_all_that_was_read() -> Result<()> {
    let site = Site::new();
    let outcome = stop_after(
        || wait_until(|| !site.lines().is_empty()),
        |stop| site.runner(3).stop_on(stop).run(|flow| site.count(flow, Endless(keys(60_000)))),
    )?;
    assert!(outcome.stopped);
    site.runner(2).run(|flow| site.count(flow, keys(60_000)))?;
    assert_eq!(site.lines(), counts(60_000));
    Ok(())
}

#[test]
fn two_inputs_meet_by_key_across_restarts() -> Result<()> {
    let site = Site::new();
    let join = |flow: &Flow, lefts, rights| {
        let left = flow.source("left", Sequence::new(lefts, |n| (n % 50, n)))?;
        let right = flow.source("right", Sequence::new(rights, |n| (n % 60, format!("r{n}"))))?;
        let pairs = left.keyed_binary(
            right,
            flow,
            "join",
            (|l| &l.0, |r| &r.0),
            |states| Ok((states.list::<u64>("lefts")?, states.list::<String>("rights")?)),
            |(lefts, rights), left, right, cx| {
                lefts.prefetch(&mut cx.state, left.as_slice().iter().map(|l| l.0));
                for (key, l) in left {
                    let key = &mut cx.state.key(&key);
                    cx.output.extend(rights.get(key)?.into_iter().map(|r| (l, r)));
                    lefts.push(key, &l)?;
                }
                for (key, r) in right {
                    let key = &mut cx.state.key(&key);
                    cx.output.extend(lefts.get(key)?.into_iter().map(|l| (l, r.clone())));
                    rights.push(key, &r)?;
                }
                Ok(())
            },
        )?;
        site.write(flow, pairs.map(|(l, r)| format!("{l} {r}")))
    };
    site.runner(2).run(|flow| join(flow, 300, 100))?;
    site.runner(3).run(|flow| join(flow, 500, 400))?;

    let all = (0..500).flat_map(|l| (0..400).map(move |r| (l, r)));
    let expected = all.filter(|(l, r)| l % 50 == r % 60).map(|(l, r)| format!("{l} r{r}"));
    assert_eq!(site.lines(), sorted(expected));
    Ok(())
}

#[test]
fn broadcast_state_is_the_same_on_every_worker_before_and_after_rescaling() -> Result<()> {
    let site = Site::new();
    let digest = |flow: &Flow, records| {
        let rules = flow.timeless_source("rules", Sequence::new(2000, |n| n))?;
        let records = flow.source("records", Sequence::new(records, |n| n))?;
        let lines = records.keyed_with_broadcast(
            rules,
            flow,
            "digest",
            |n| n,
            |states| {
                // How many rules there were, and a hash that depends on their order.
                let digest = states.broadcast::<(), (u64, u64)>("digest")?;
                Ok((digest, states.event_timers("ends")?))
            },
            |(digest, ends), records, rules, cx| {
                let (mut count, mut hash) = digest.get(&cx.state, &())?.unwrap_or_default();
                for rule in rules {
                    (count, hash) = (count + 1, hash.wrapping_mul(31).wrapping_add(rule));
                }
                digest.put(&mut cx.state, &(), &(count, hash))?;
                for record in records {
                    ends.set(&mut cx.state.key(&record), 0)?;
                }
                while count == 2000 && cx.fire(ends)?.is_some() {
                    cx.output.push(format!("{count} {hash}"));
                }
                Ok(())
            },
        )?;
        site.write(flow, lines)
    };
    site.runner(3).run(|flow| digest(flow, 100))?;
    site.runner(4).run(|flow| digest(flow, 200))?;

    let lines = site.lines();
    assert_eq!(lines, vec![lines[0].clone(); 200]);
    Ok(())
}
