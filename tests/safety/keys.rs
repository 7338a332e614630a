//! Keys that are equal, and that serde would encode differently.

use std::collections::{BTreeSet, BinaryHeap, HashSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tidelog::codec::Key;
use tidelog::{ErrorKind, Result, Router};

use crate::support::{assert_fails, build_job, create_memory_location, run_once};

#[track_caller]
fn assert_refused<K: Key>(expected_text: &str) {
    let builder = || build_job(&create_memory_location());
    for result in [
        run_once::<K, _>(builder(), |backend| backend.value::<u8>("state").map(drop)),
        run_once::<u8, _>(builder(), |backend| {
            backend.namespaced::<K>().value::<u8>("state").map(drop)
        }),
        run_once::<u8, _>(builder(), |backend| backend.map::<K, u8>("state").map(drop)),
        run_once::<u8, _>(builder(), |backend| {
            backend.states().broadcast::<K, u8>("state").map(drop)
        }),
    ] {
        assert_fails(result, ErrorKind::Invalid, &[expected_text]);
    }
}

#[test]
fn a_key_type_without_a_canonical_encoding_is_refused() {
    #[derive(Serialize, Deserialize)]
    struct Nested {
        id: u64,
        tags: Option<Box<(u8, HashSet<u8>)>>,
    }

    assert_refused::<HashSet<String>>("`HashSet`");
    assert_refused::<Nested>("`.tags.1` has a `HashSet`");
    assert_refused::<BinaryHeap<u32>>("`BinaryHeap`");
    assert_refused::<PathBuf>("`PathBuf`");
    assert_refused::<Vec<Box<Path>>>("`PathBuf`");
}

#[test]
fn equal_floats_are_one_key_and_stay_distinct_values() -> Result<()> {
    let mut router = Router::new(1 << 15, 1)?;
    run_once::<(f32, f64), _>(build_job(&create_memory_location()), |backend| {
        let (count, values) =
            (backend.value::<u8>("count")?, backend.states().split_list::<f64>("values")?);
        for keys in [[(0.0, -0.0), (-0.0, 0.0)], [(f32::NAN, f64::NAN), (-f32::NAN, -f64::NAN)]] {
            assert_eq!(router.key_group(&keys[0])?, router.key_group(&keys[1])?);
            let counts =
                keys.map(|key| count.update(&mut backend.key(&key), |n| n.unwrap_or(0) + 1));
            assert_eq!(counts.map(Result::unwrap), [1, 2]);
        }
        values.push(backend, &-0.0)?;
        assert!(values.get(backend)?[0].is_sign_negative());
        Ok(())
    })
}

#[test]
fn stored_keys_that_a_sorted_set_would_never_find_are_reported() -> Result<()> {
    type Open<K> = fn(&mut tidelog::Backend<K>, &K) -> Result<()>;
    fn get_openers<K: Key>() -> [Open<K>; 5] {
        [
            |backend, key| backend.value("state")?.set(&mut backend.key(key), &0u8),
            |backend, key| {
                backend
                    .namespaced::<K>()
                    .value("state")?
                    .set(&mut backend.key(key).within(key), &0u8)
            },
            |backend, key| backend.map::<K, u8>("state")?.put(&mut backend.key(key), key, &0),
            |backend, key| backend.states().event_timers("state")?.set(&mut backend.key(key), 1),
            |backend, key| backend.states().broadcast::<K, u8>("state")?.put(backend, key, &0),
        ]
    }

    // A `Vec` has the bytes and the schema of a `HashSet` that iterates in its order.
    for (as_list, as_set) in
        get_openers::<Vec<u32>>().into_iter().zip(get_openers::<BTreeSet<u32>>())
    {
        for (stored, is_sorted) in [(vec![1, 2, 3], true), (vec![3, 1, 2], false)] {
            let location = create_memory_location();
            run_once(build_job(&location), |backend| as_list(backend, &stored))?;
            let result =
                run_once(build_job(&location), |backend| as_set(backend, &[1, 2, 3].into()));
            match is_sorted {
                true => result?,
                false => {
                    assert_fails(result, ErrorKind::Incompatible, &["no lookup would find it"])
                }
            }
        }
    }
    Ok(())
}
