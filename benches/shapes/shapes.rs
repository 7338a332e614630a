//! The shapes of state. Each entry is written once, so that no write collapses in the tail.

use std::borrow::Borrow;
use std::marker::PhantomData;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use compact_str::CompactString;
use tidelog::codec::{Codec, Key};
use tidelog::state::{self, EventTime, MapState, Spec, Ttl, ValueState};
use tidelog::{Backend, block_on};

use crate::driver::{ClusterOf, Driver, Shape};

/// How many entries a check reads, about.
const SAMPLE: u64 = 50;

/// Checks numbers across `0..size`, with the last one, which only the last checkpoint has.
fn sample(size: u64, mut is_right: impl FnMut(u64) -> Result<bool>) -> Result<()> {
    for number in (0..size).rev().step_by(size.div_ceil(SAMPLE) as usize) {
        ensure!(is_right(number)?, "entry {number} is wrong");
    }
    Ok(())
}

/// The factor is a prime, so this permutes the numbers below `size`.
fn scatter(number: u64, size: u64) -> u64 {
    number * 611_953 % size
}

/// A type of key that has one for each number.
pub trait Numbered: Key {
    fn nth(number: u64) -> impl Borrow<Self>;
}

impl Numbered for u64 {
    fn nth(number: u64) -> impl Borrow<Self> {
        number
    }
}

impl Numbered for str {
    /// It has 24 bytes. `format!` would take a good part of the time that is measured.
    fn nth(number: u64) -> impl Borrow<Self> {
        let mut key = CompactString::const_new("customer-");
        key.push_str(itoa::Buffer::new().format(10u64.pow(14) + number));
        key
    }
}

/// Sets a value for each key.
struct Values<K: ?Sized, F> {
    value: F,
    key: PhantomData<K>,
}

pub fn numbers<K: Numbered + ?Sized>() -> impl Shape {
    Values { value: |number| number, key: PhantomData::<K> }
}

/// Values of `len` bytes that do not compress.
pub fn blobs(len: usize) -> impl Shape {
    // The bytes recur only from further off than the compressor looks.
    const PERIOD: usize = 16 << 20;
    let mut random = vec![0; PERIOD + len];
    fastrand::Rng::with_seed(1).fill(&mut random);
    let random = Bytes::from(random);
    let value = move |number| {
        let start = number as usize * (len + 1) % PERIOD;
        random.slice(start..start + len)
    };
    Values { value, key: PhantomData::<u64> }
}

impl<K, V, F> Shape for Values<K, F>
where
    K: Numbered + ?Sized,
    V: Codec + PartialEq,
    F: Fn(u64) -> V + 'static,
{
    type Key = K;
    type Handle = ValueState<V>;

    fn open(backend: &mut Backend<K>) -> tidelog::Result<Self::Handle> {
        backend.value("state")
    }

    fn work(&self, driver: &mut Driver<Self>, size: u64) -> Result<()> {
        driver.each(0..size, |cluster, number| {
            let key = K::nth(number);
            let (state, backend) = cluster.owner(key.borrow())?;
            Ok(state.set(&mut backend.key(key.borrow()), &(self.value)(number))?)
        })
    }

    fn check(&self, cluster: &mut ClusterOf<Self>, size: u64) -> Result<()> {
        sample(size, |number| {
            let key = K::nth(number);
            let (state, backend) = cluster.owner(key.borrow())?;
            Ok(state.get(&mut backend.key(key.borrow()))? == Some((self.value)(number)))
        })
    }
}

/// Puts entries into maps of at most `len`, in a scattered order.
pub struct Maps {
    pub len: u64,
}

impl Maps {
    /// The key and the map key of an entry.
    fn place(&self, number: u64, size: u64) -> (u64, u64) {
        let scattered = scatter(number, size);
        (scattered / self.len, scattered % self.len)
    }
}

impl Shape for Maps {
    type Key = u64;
    type Handle = MapState<u64, u64>;

    fn open(backend: &mut Backend<u64>) -> tidelog::Result<Self::Handle> {
        backend.map("state")
    }

    fn work(&self, driver: &mut Driver<Self>, size: u64) -> Result<()> {
        driver.each(0..size, |cluster, number| {
            let (key, entry) = self.place(number, size);
            let (state, backend) = cluster.owner(&key)?;
            Ok(state.put(&mut backend.key(&key), &entry, &number)?)
        })
    }

    fn check(&self, cluster: &mut ClusterOf<Self>, size: u64) -> Result<()> {
        sample(size, |number| {
            let (key, entry) = self.place(number, size);
            let (state, backend) = cluster.owner(&key)?;
            Ok(state.get(&mut backend.key(&key), &entry)? == Some(number))
        })
    }
}

/// Sets a timer for each key, at scattered times, and fires half. The rest are left to restore.
pub struct Timers;

impl Timers {
    fn fire(cluster: &mut ClusterOf<Self>, time: u64, size: u64) -> Result<()> {
        let (timers, backend) = cluster.only();
        let timer = timers.fire(backend, time)?.with_context(|| format!("no timer at {time}"))?;
        ensure!(timer.time == time && scatter(timer.key, size) == time, "{timer:?} at {time}");
        Ok(())
    }
}

impl Shape for Timers {
    type Key = u64;
    type Handle = state::Timers<EventTime>;

    fn open(backend: &mut Backend<u64>) -> tidelog::Result<Self::Handle> {
        backend.states().event_timers("state")
    }

    fn work(&self, driver: &mut Driver<Self>, size: u64) -> Result<()> {
        driver.each(0..size, |cluster, key| {
            let (timers, backend) = cluster.only();
            Ok(timers.set(&mut backend.key(&key), scatter(key, size))?)
        })?;
        driver.each(0..size / 2, |cluster, time| Self::fire(cluster, time, size))
    }

    fn check(&self, cluster: &mut ClusterOf<Self>, size: u64) -> Result<()> {
        (size / 2..size).take(SAMPLE as usize).try_for_each(|time| Self::fire(cluster, time, size))
    }
}

/// Sets values with a TTL while the sweep deletes as many. An operation is one of each.
pub struct Expiring;

impl Expiring {
    const TTL: Duration = Duration::from_secs(300);

    fn set(cluster: &mut ClusterOf<Self>, key: u64) -> Result<()> {
        let (state, backend) = cluster.only();
        Ok(state.set(&mut backend.key(&key), &key)?)
    }
}

impl Shape for Expiring {
    type Key = u64;
    type Handle = ValueState<u64>;

    fn open(backend: &mut Backend<u64>) -> tidelog::Result<Self::Handle> {
        backend.value(Spec::new("state").ttl(Ttl::after_write(Self::TTL)))
    }

    /// The sweep sees only the store, which a run this short would not reach by itself.
    fn prepare(&self, driver: &mut Driver<Self>, size: u64) -> Result<()> {
        driver.each(0..size, Self::set)?;
        driver.commit()?;
        driver.cluster.materialize()?;
        driver.cluster.clock.advance(Self::TTL);
        Ok(())
    }

    fn work(&self, driver: &mut Driver<Self>, size: u64) -> Result<()> {
        driver.each(size..2 * size, Self::set)?;
        loop {
            let (_, backend) = driver.cluster.only();
            // Without room, `maintain` would report that nothing is due.
            block_on(backend.ready())?;
            if !backend.maintain()? {
                return Ok(());
            }
            driver.checkpoint_if_due()?;
        }
    }

    /// The restored run's clock is not ahead, so an entry that the sweep missed is alive again.
    fn check(&self, cluster: &mut ClusterOf<Self>, size: u64) -> Result<()> {
        let (state, backend) = cluster.only();
        sample(2 * size, |key| {
            Ok(state.get(&mut backend.key(&key))? == (key >= size).then_some(key))
        })
    }
}
