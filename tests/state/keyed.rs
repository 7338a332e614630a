//! Value, list, map, reducing and aggregating state.

use std::collections::BTreeMap;

use tidelog::state::{Aggregate, KeyedState};
use tidelog::{Backend, Result, block_on};

use crate::site::{Site, Store, keys_of};

on_each_store!(
    a_value_is_absent_until_it_is_set,
    a_list_keeps_its_order,
    appends_after_a_restore_go_to_the_end,
    a_map_tells_none_from_no_entry,
    reducing_keeps_the_first_value_as_it_is,
    aggregating_stores_the_accumulator,
    merging_moves_the_sources_into_the_target,
    keys_and_states_are_kept_apart,
    empty_keys_and_values_are_legal,
    all_keys_can_be_changed_during_a_visit,
    each_checkpoint_has_what_was_written_before_its_cut,
);

/// The mean of strings' lengths: input, accumulator and output all differ in type.
pub struct MeanLength;

impl Aggregate for MeanLength {
    type Input = &'static str;
    type Accumulator = (u32, u32);
    type Output = f64;

    fn empty(&self) -> (u32, u32) {
        (0, 0)
    }

    fn add(&self, accumulator: &mut (u32, u32), input: &str) {
        *accumulator = self.merge(*accumulator, (input.len() as u32, 1));
    }

    fn merge(&self, a: (u32, u32), b: (u32, u32)) -> (u32, u32) {
        (a.0 + b.0, a.1 + b.1)
    }

    fn output(&self, (sum, count): (u32, u32)) -> f64 {
        f64::from(sum) / f64::from(count)
    }
}

fn a_value_is_absent_until_it_is_set(store: Store) -> Result<()> {
    let write = |b: &mut Backend<str>| {
        let value = b.value::<u32>("value")?;
        for key in ["set", "updated", "cleared", "taken"] {
            assert_eq!(value.get(&mut b.key(key))?, None);
            value.set(&mut b.key(key), &1)?;
        }
        assert_eq!(value.update(&mut b.key("updated"), |old| old.unwrap_or(0) + 300)?, 301);
        assert_eq!(value.take(&mut b.key("taken"))?, Some(1));
        value.clear(&mut b.key("cleared"))
    };
    Site::new(store).throughout(write, |b| {
        let value = b.value::<u32>("value")?;
        let found = ["set", "updated", "cleared", "taken", "new"].map(|k| value.get(&mut b.key(k)));
        assert_eq!(found.map(Result::unwrap), [Some(1), Some(301), None, None, None]);
        assert_eq!(keys_of(&value, b)?, [("set".into(), ()), ("updated".into(), ())]);
        Ok(())
    })
}

fn a_list_keeps_its_order(store: Store) -> Result<()> {
    let write = |b: &mut Backend<str>| {
        let list = b.list::<u32>("list")?;
        for key in ["long", "replaced", "replaced by nothing", "cleared"] {
            list.push(&mut b.key(key), &7)?;
            list.extend(&mut b.key(key), (0..300).rev())?;
        }
        list.replace(&mut b.key("replaced"), [2, 1, 2])?;
        list.replace(&mut b.key("replaced by nothing"), [0; 0])?;
        list.extend(&mut b.key("extended by nothing"), [0; 0])?;
        list.clear(&mut b.key("cleared"))
    };
    Site::new(store).throughout(write, |b| {
        let (list, long) = (b.list::<u32>("list")?, [7].into_iter().chain((0..300).rev()));
        assert_eq!(list.get(&mut b.key("long"))?, Vec::from_iter(long.clone()));
        assert!(list.iter(&mut b.key("long")).map(Result::unwrap).eq(long));
        assert_eq!(list.get(&mut b.key("replaced"))?, [2, 1, 2]);
        assert!(list.is_empty(&mut b.key("cleared"))? && !list.is_empty(&mut b.key("long"))?);
        assert_eq!(keys_of(&list, b)?, [("long".into(), ()), ("replaced".into(), ())]);
        Ok(())
    })
}

fn appends_after_a_restore_go_to_the_end(store: Store) -> Result<()> {
    let site = Site::new(store);
    for start in [0, 200, 400] {
        site.throughout(
            |b: &mut Backend<str>| {
                b.list::<u32>("list")?.extend(&mut b.key("a"), start..start + 200)
            },
            |b| {
                let found = b.list::<u32>("list")?.get(&mut b.key("a"))?;
                assert_eq!(found, Vec::from_iter(0..start + 200));
                Ok(())
            },
        )?;
    }
    Ok(())
}

fn a_map_tells_none_from_no_entry(store: Store) -> Result<()> {
    let write = |b: &mut Backend<str>| {
        let map = b.map::<u32, Option<u32>>("map")?;
        for key in ["kept", "cleared", "emptied"] {
            (0..100).try_for_each(|entry| map.put(&mut b.key(key), &entry, &Some(entry)))?;
        }
        let kept = &mut b.key("kept");
        map.retain(kept, |entry, value| entry < 4 && value == Some(entry))?;
        map.put(kept, &0, &None)?;
        map.update(kept, &1, |old| old.flatten().map(|old| old + 10))?;
        map.remove(kept, &2)?;
        map.remove(kept, &1000)?;
        map.clear(&mut b.key("cleared"))?;
        (0..100).try_for_each(|entry| map.remove(&mut b.key("emptied"), &entry))
    };
    Site::new(store).throughout(write, |b| {
        let map = b.map::<u32, Option<u32>>("map")?;
        let kept = &mut b.key("kept");
        assert_eq!((map.get(kept, &0)?, map.contains(kept, &0)?), (Some(None), true));
        assert_eq!((map.get(kept, &2)?, map.contains(kept, &2)?), (None, false));
        let entries: BTreeMap<_, _> = map.iter(kept).collect::<Result<_>>()?;
        assert_eq!(entries, [(0, None), (1, Some(11)), (3, Some(3))].into());
        assert!(!map.is_empty(kept)? && map.is_empty(&mut b.key("emptied"))?);
        assert_eq!(keys_of(&map, b)?, [("kept".into(), ())]);
        Ok(())
    })
}

fn reducing_keeps_the_first_value_as_it_is(store: Store) -> Result<()> {
    let write = |b: &mut Backend<str>| {
        let state = b.states().reducing("state", |a: String, b| format!("({a} {b})"))?;
        for (key, word) in [("one", "x"), ("all", "x"), ("all", "y"), ("all", "z"), ("none", "x")] {
            state.add(&mut b.key(key), word.into())?;
        }
        state.clear(&mut b.key("none"))
    };
    Site::new(store).throughout(write, |b| {
        let state = b.states().reducing::<String>("state", |_, _| panic!("results are logged"))?;
        assert_eq!(state.get(&mut b.key("one"))?.as_deref(), Some("x"));
        assert_eq!(state.get(&mut b.key("all"))?.as_deref(), Some("((x y) z)"));
        assert_eq!(state.get(&mut b.key("none"))?, None);
        Ok(())
    })
}

fn aggregating_stores_the_accumulator(store: Store) -> Result<()> {
    let site = Site::new(store);
    for (word, mean) in [("a", 1.0), ("bc", 1.5), ("defghi", 3.0)] {
        let write = |b: &mut Backend<str>| {
            let state = b.states().aggregating("state", MeanLength)?;
            state.add(&mut b.key("kept"), word)?;
            state.add(&mut b.key("cleared"), word)?;
            state.clear(&mut b.key("cleared"))
        };
        site.throughout(write, |b| {
            let state = b.states().aggregating("state", MeanLength)?;
            assert_eq!(state.get(&mut b.key("kept"))?, Some(mean));
            assert_eq!(state.get(&mut b.key("cleared"))?, None);
            Ok(())
        })?;
    }
    Ok(())
}

fn merging_moves_the_sources_into_the_target(store: Store) -> Result<()> {
    let open = |b: &mut Backend<str>| -> Result<_> {
        let mut states = b.namespaced::<u8>();
        let list = states.list::<String>("list")?;
        let text = states.reducing("text", |a: String, b| a + &b)?;
        Ok((list, text, states.aggregating("mean", MeanLength)?))
    };
    let write = |b: &mut Backend<str>| {
        let (list, text, mean) = open(b)?;
        for (window, word) in [(1, "a"), (2, "bb"), (3, "cccccc"), (4, "d"), (5, "e")] {
            let key = &mut b.key("user").within(&window);
            list.push(key, &word.into())?;
            text.add(key, word.into())?;
            mean.add(key, word)?;
        }
        // Into one that is there, from missing and repeated sources and itself; into one that is
        // not; and from nothing.
        for (target, sources) in [(2, &[3, 9, 1, 2, 3][..]), (6, &[4]), (7, &[9]), (8, &[])] {
            let key = &mut b.key("user").within(&target);
            list.merge(key, sources)?;
            text.merge(key, sources)?;
            mean.merge(key, sources)?;
        }
        Ok(())
    };
    Site::new(store).throughout(write, |b| {
        let (list, text, mean) = open(b)?;
        for (window, words, length) in [(2, &["bb", "cccccc", "a"][..], 3.0), (6, &["d"], 1.0)] {
            let key = &mut b.key("user").within(&window);
            assert_eq!(list.get(key)?, words);
            assert_eq!((text.get(key)?, mean.get(key)?), (Some(words.concat()), Some(length)));
        }
        for found in [keys_of(&list, b)?, keys_of(&text, b)?, keys_of(&mean, b)?] {
            assert_eq!(found, [2, 5, 6].map(|window| ("user".into(), window)));
        }
        Ok(())
    })
}

/// A codec with no length or end mark, so that one value's bytes can be a prefix of another's.
#[derive(Debug, PartialEq)]
struct Raw(Vec<u8>);

impl tidelog::codec::Codec for Raw {
    fn encode(&self, out: &mut Vec<u8>) -> Result<()> {
        out.extend_from_slice(&self.0);
        Ok(())
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        Ok(Self(bytes.into()))
    }

    fn schema() -> Result<tidelog::codec::Schema> {
        Ok(tidelog::codec::Schema::custom("raw"))
    }
}

fn keys_and_states_are_kept_apart(store: Store) -> Result<()> {
    const PARTS: [&[u8]; 5] = [b"", b"\0", b"\0\0", b"\xff", b"\xff\xff"];
    let addresses = || {
        let pairs = PARTS.into_iter().flat_map(|key| PARTS.map(|namespace| (key, namespace)));
        let all = pairs.flat_map(|(k, n)| ["s", "s\0"].map(|s| (s, Raw(k.into()), Raw(n.into()))));
        (0u32..).zip(all)
    };
    let write = |b: &mut Backend<Raw>| {
        for (number, (state, key, namespace)) in addresses() {
            let map = b.namespaced().map(state)?;
            let key = &mut b.key(&key).within(&namespace);
            PARTS.iter().try_for_each(|&entry| map.put(key, &Raw(entry.into()), &number))?;
        }
        addresses().step_by(3).try_for_each(|(_, (state, key, namespace))| {
            b.namespaced().map::<Raw, u32>(state)?.clear(&mut b.key(&key).within(&namespace))
        })
    };
    Site { key_groups: 1, ..Site::new(store) }.throughout(write, |b| {
        for (number, (state, key, namespace)) in addresses() {
            let map = b.namespaced().map::<Raw, u32>(state)?;
            let found: Vec<_> =
                map.iter(&mut b.key(&key).within(&namespace)).collect::<Result<_>>()?;
            let expected = PARTS.map(|entry| (Raw(entry.into()), number));
            assert_eq!(found, if number % 3 == 0 { &[][..] } else { &expected });
        }
        Ok(())
    })
}

fn empty_keys_and_values_are_legal(store: Store) -> Result<()> {
    let write = |b: &mut Backend<()>| {
        b.value("value")?.set(&mut b.key(&()), &())?;
        b.list::<()>("list")?.extend(&mut b.key(&()), [(); 2])?;
        b.map("map")?.put(&mut b.key(&()), &(), &())
    };
    Site::new(store).throughout(write, |b| {
        assert_eq!(b.value("value")?.get(&mut b.key(&()))?, Some(()));
        assert_eq!(b.list::<()>("list")?.get(&mut b.key(&()))?, [(); 2]);
        assert_eq!(b.map("map")?.get(&mut b.key(&()), &())?, Some(()));
        Ok(())
    })
}

fn all_keys_can_be_changed_during_a_visit(store: Store) -> Result<()> {
    // Whichever of a pair comes first clears the other, which must then be left out.
    let write = |b: &mut Backend<u32>| {
        let list = b.list::<u32>("list")?;
        (0..600).try_for_each(|key| list.extend(&mut b.key(&key), 0..key % 7 + 1))?;
        let mut visit = list.keys(b)?;
        while let Some((key, ())) = visit.next(b)? {
            assert_eq!(list.get(&mut b.key(&key))?, Vec::from_iter(0..key % 7 + 1));
            list.replace(&mut b.key(&key), [key])?;
            list.clear(&mut b.key(&(key ^ 1)))?;
        }
        Ok(())
    };
    Site { key_groups: 2, ..Site::new(store) }.throughout(write, |b| {
        let list = b.list::<u32>("list")?;
        let keys = keys_of(&list, b)?;
        assert!(keys.iter().map(|(key, ())| key / 2).eq(0..300));
        for (key, ()) in keys {
            assert_eq!(list.get(&mut b.key(&key))?, [key]);
        }
        Ok(())
    })
}

fn each_checkpoint_has_what_was_written_before_its_cut(store: Store) -> Result<()> {
    for expected in 1..=3 {
        let site = Site::new(store);
        let job = block_on(site.builder().retained_checkpoints(3).open())?;
        let mut b = block_on(job.backend::<str>("operator"))?;
        let (last, all) = (b.value::<u64>("last")?, b.list::<u64>("all")?);
        let (offset, mut pending) = (b.states().split_list::<u64>("offset")?, Vec::new());
        for id in 1..=4 {
            last.set(&mut b.key("a"), &id)?;
            all.push(&mut b.key("a"), &id)?;
            offset.replace(&mut b, [id])?;
            pending.extend((id < 4).then(|| b.checkpoint(id)));
            if id % 2 == 0 {
                block_on(job.materialize())?;
            }
        }
        let complete = pending.into_iter().map(|p| p.wait()).collect::<Result<Vec<_>>>()?;
        assert_eq!(all.get(&mut b.key("a"))?, [1, 2, 3, 4]);
        block_on(job.close())?;

        let job =
            block_on(site.builder().go_back_to(complete[expected as usize - 1].name()).open())?;
        let mut b = block_on(job.backend::<str>("operator"))?;
        assert_eq!(b.value("last")?.get(&mut b.key("a"))?, Some(expected));
        assert_eq!(b.list::<u64>("all")?.get(&mut b.key("a"))?, Vec::from_iter(1..=expected));
        assert_eq!(b.states().split_list::<u64>("offset")?.get(&b)?, [expected]);
    }
    Ok(())
}
