//! Limits and misuse: each gets an error that names its cause, and changes nothing.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidelog::ErrorKind::Invalid;
use tidelog::codec::{Codec, Schema};
use tidelog::state::{KeyedState, Spec};
use tidelog::{
    Backend, Error, ErrorKind, MAX_KEY_BYTES, MAX_OPERATOR_STATE_BYTES, MAX_VALUE_BYTES, Result,
    block_on,
};

use crate::site::{Site, Store, assert_fails, keys_of};

on_each_store!(keys_work_up_to_their_limit, values_work_up_to_their_limit);

fn keys_work_up_to_their_limit(store: Store) -> Result<()> {
    // A string of this size is encoded with three bytes for its length.
    let (longest, too_long) = ("k".repeat(MAX_KEY_BYTES - 3), "k".repeat(MAX_KEY_BYTES - 2));
    let half = "h".repeat(MAX_KEY_BYTES / 2 - 3);
    let write = |b: &mut Backend<str>| {
        b.value("value")?.set(&mut b.key(&longest), &1u8)?;
        b.list("list")?.push(&mut b.key(&longest), &2u8)?;
        b.map("map")?.put(&mut b.key(&half), &*half, &3u8)?;
        b.namespaced().event_timers("timers")?.set(&mut b.key(&half).within(&*half), 4)
    };
    Site::new(store).throughout(write, |b| {
        let (value, map) = (b.value::<u8>("value")?, b.map::<str, u8>("map")?);
        let (timers, limit) = (b.namespaced().event_timers("timers")?, "the limit is 64512");
        assert_fails(value.set(&mut b.key(&too_long), &0), Invalid, limit);
        assert_fails(map.put(&mut b.key(&half), &longest, &0), Invalid, limit);
        assert_fails(timers.set(&mut b.key(&half).within(&*longest), 0), Invalid, limit);

        assert!(keys_of(&value, b)? == [(longest.clone(), ())]);
        assert_eq!(value.get(&mut b.key(&longest))?, Some(1));
        assert_eq!(b.list::<u8>("list")?.get(&mut b.key(&longest))?, [2]);
        assert_eq!(map.get(&mut b.key(&half), &half)?, Some(3));
        assert_eq!(timers.next_time(b)?, Some(4));
        Ok(())
    })
}

fn values_work_up_to_their_limit(store: Store) -> Result<()> {
    // Four bytes are for the length. The value is larger than the memory budget, too.
    let too_large = Bytes::from(b"abc".repeat(MAX_VALUE_BYTES / 3)).slice(..MAX_VALUE_BYTES - 3);
    let (largest, site) = (too_large.slice(1..), Site::new(store));
    let mut run = site.start::<str>()?;
    let b = &mut run.backend;
    let (value, list) = (b.value("value")?, b.list::<Bytes>("list")?);
    value.set(&mut b.key("a"), &largest)?;
    assert_fails(value.set(&mut b.key("a"), &too_large), Invalid, "the limit is 68157440");
    list.push(&mut b.key("a"), &"kept".into())?;
    assert_fails(list.replace(&mut b.key("a"), [Bytes::new(), too_large]), Invalid, "the limit");
    run.materialize()?;

    let b = &mut site.restart(run)?.backend;
    assert!(b.value("value")?.get(&mut b.key("a"))? == Some(largest));
    assert_eq!(b.list::<Bytes>("list")?.get(&mut b.key("a"))?, ["kept"]);
    Ok(())
}

#[test]
fn operator_state_has_a_limit() -> Result<()> {
    let b = &mut Site::new(Store::Memory).start::<str>()?.backend;
    let list = b.states().split_list::<Bytes>("list")?;
    let item = Bytes::from(vec![0; MAX_OPERATOR_STATE_BYTES / 8 - 100]);
    (0..8).try_for_each(|_| list.push(b, &item))?;
    assert_fails(list.push(b, &item.slice(..1000)), Invalid, "the limit is 268435456");
    list.clear(b)?;
    list.push(b, &item)
}

struct WriteOnly;

impl Codec for WriteOnly {
    fn encode(&self, _: &mut Vec<u8>) -> Result<()> {
        Ok(())
    }

    fn decode(_: &[u8]) -> Result<Self> {
        Err(Error::new(ErrorKind::Damaged, "no bytes"))
    }

    fn schema() -> Result<Schema> {
        Ok(Schema::custom("write only"))
    }
}

#[test]
fn a_type_that_cannot_be_read_back_is_never_stored() -> Result<()> {
    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Untagged {
        Number(u32),
    }
    let site = Site::new(Store::Memory);
    let mut run = site.start::<str>()?;
    let b = &mut run.backend;
    assert_fails(b.value::<Untagged>("untagged"), Invalid, "untagged");

    let (value, why) = (b.value("value")?, "cannot be read back: no bytes");
    assert_fails(value.set(&mut b.key("a"), &WriteOnly), Invalid, why);
    assert_eq!(keys_of(&value, b)?, []);
    assert_fails(b.states().split_list("list")?.push(b, &WriteOnly), Invalid, why);
    assert_fails(b.states().broadcast("rules")?.put(b, &WriteOnly, &()), Invalid, why);

    b.value("old")?.set(&mut b.key("a"), &1u8)?;
    run.close()?;
    let migrated = Spec::new("old").migrate_from(|_: u8| WriteOnly);
    assert_fails(site.start::<str>()?.backend.value(migrated), Invalid, why);
    let b = &mut site.start::<str>()?.backend;
    assert_eq!(b.value("old")?.get(&mut b.key("a"))?, Some(1u8));
    Ok(())
}

#[test]
fn a_handle_works_only_on_its_own_backend() -> Result<()> {
    let mut run = Site::new(Store::Memory).start::<str>()?;
    let other = &mut block_on(run.job.backend::<str>("other"))?;
    other.value::<u8>("value")?;
    let mut states = run.backend.states();
    let (value, timers) = (states.value::<u8>("value")?, states.event_timers("timers")?);
    let (list, why) = (states.split_list::<u8>("list")?, "opened on another backend");
    assert_fails(value.get(&mut other.key("a")), Invalid, why);
    assert_fails(value.keys(other), Invalid, why);
    assert_fails(value.keys(&mut run.backend)?.next(other), Invalid, why);
    assert_fails(timers.fire(other, 0), Invalid, why);
    assert_fails(list.push(other, &1), Invalid, why);
    Ok(())
}

#[test]
fn names_have_1_to_1024_bytes() -> Result<()> {
    let b = &mut Site::new(Store::Memory).start::<str>()?.backend;
    b.value::<u8>("n".repeat(1024))?;
    assert_fails(b.value::<u8>("n".repeat(1025)), Invalid, "not 1 to 1024");
    assert_fails(b.value::<u8>(""), Invalid, "not 1 to 1024");
    Ok(())
}
