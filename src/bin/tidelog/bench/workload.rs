//! The three workloads, through the public typed API.

use anyhow::Result;
use clap::ValueEnum;
use tidelog::codec::{Codec, Schema};
use tidelog::state::{KeyedState, ListState, ValueState};
use tidelog::{Backend, Error, ErrorKind, Job, block_on};

/// How many keys are prefetched together.
pub const BATCH: usize = 64;

#[derive(Clone, Copy, ValueEnum)]
pub enum Kind {
    /// Read a 100-byte value, and write a new one
    Value,
    /// Add 1 to a counter, with Zipf-like keys
    Count,
    /// Append 100 bytes to a list; every fourth event also reads and clears it
    Window,
}

#[derive(Clone, Copy)]
enum State {
    Value(ValueState<Payload>),
    Count(ValueState<u64>),
    Window(ListState<Payload>),
}

pub struct Workload {
    pub backend: Backend<u64>,
    pub keys: u64,
    state: State,
    prefetch: bool,
    /// How many events there have been, the first write of each key included.
    pub events: u64,
    /// The sum over all keys of a weight times the key's counters, kept from the events alone.
    pub digest: u64,
}

impl Workload {
    pub fn open(job: &Job, kind: Kind, keys: u64, prefetch: bool) -> Result<Self> {
        let mut backend = block_on(job.backend("bench"))?;
        let state = match kind {
            Kind::Value => State::Value(backend.value("value")?),
            Kind::Count => State::Count(backend.value("count")?),
            Kind::Window => State::Window(backend.list("window")?),
        };
        Ok(Self { backend, keys, state, prefetch, events: 0, digest: 0 })
    }

    /// Writes the next `count` keys for the first time. A value needs no read for that, which would
    /// take minutes for a state beyond memory.
    pub fn load(&mut self, count: u64) -> tidelog::Result<()> {
        (self.events..self.events + count).try_for_each(|key| {
            let State::Value(value) = self.state else { return self.handle(key) };
            self.events += 1;
            self.digest = self.digest.wrapping_add(weight(key));
            value.set(&mut self.backend.key(&key), &Payload::new(1, self.events))
        })
    }

    /// Handles the next `count` events, once all keys are loaded.
    pub fn process(&mut self, count: u64) -> Result<()> {
        let (end, mut batch) = (self.events + count, [0; BATCH]);
        while self.events < end {
            let batch = &mut batch[..BATCH.min((end - self.events) as usize)];
            (self.events..).zip(batch.iter_mut()).for_each(|(event, key)| *key = self.key(event));
            if self.prefetch {
                match self.state {
                    State::Value(state) => state.prefetch(&mut self.backend, &*batch),
                    State::Count(state) => state.prefetch(&mut self.backend, &*batch),
                    State::Window(state) => state.prefetch(&mut self.backend, &*batch),
                }
            }
            batch.iter().try_for_each(|&key| self.handle(key))?;
        }
        Ok(())
    }

    fn key(&self, event: u64) -> u64 {
        let u = (splitmix64(event.wrapping_sub(self.keys)) >> 11) as f64 / (1u64 << 53) as f64;
        match self.state {
            State::Count(_) => (self.keys as f64).powf(u) as u64 - 1,
            State::Value(_) | State::Window(_) => (u * self.keys as f64) as u64,
        }
    }

    #[inline(always)]
    fn handle(&mut self, key: u64) -> tidelog::Result<()> {
        self.events += 1;
        let (event, keyed) = (self.events, &mut self.backend.key(&key));
        let added = match self.state {
            State::Value(value) => {
                value.update(keyed, |old| {
                    Payload::new(old.map_or(0, |old| old.counter()) + 1, event)
                })?;
                1
            }
            State::Count(count) => count.update(keyed, |old| old.unwrap_or(0) + 1).map(|_| 1)?,
            State::Window(window) => {
                window.push(keyed, &Payload::new(event, event))?;
                let mut drained = 0;
                if event.is_multiple_of(4) {
                    drained = sum_of_counters(window.get(keyed)?);
                    window.clear(keyed)?;
                }
                event.wrapping_sub(drained)
            }
        };
        self.digest = self.digest.wrapping_add(weight(key).wrapping_mul(added));
        Ok(())
    }

    /// What [`Self::digest`] should be, from all the state that there is.
    pub fn digest_of_state(&mut self) -> Result<u64> {
        let backend = &mut self.backend;
        let mut keys = match self.state {
            State::Value(state) => state.keys(backend)?,
            State::Count(state) => state.keys(backend)?,
            State::Window(state) => state.keys(backend)?,
        };
        let mut digest = 0u64;
        while let Some((key, ())) = keys.next(backend)? {
            let keyed = &mut backend.key(&key);
            let sum = match self.state {
                State::Value(value) => sum_of_counters(value.get(keyed)?),
                State::Count(count) => count.get(keyed)?.unwrap_or(0),
                State::Window(window) => sum_of_counters(window.get(keyed)?),
            };
            digest = digest.wrapping_add(weight(key).wrapping_mul(sum));
        }
        Ok(digest)
    }
}

fn sum_of_counters(payloads: impl IntoIterator<Item = Payload>) -> u64 {
    payloads.into_iter().fold(0, |sum, payload| sum.wrapping_add(payload.counter()))
}

fn weight(key: u64) -> u64 {
    splitmix64(key) | 1
}

fn splitmix64(x: u64) -> u64 {
    let x = x.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let x = (x ^ x >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let x = (x ^ x >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ x >> 31
}

/// A counter, 48 random bytes, and zeros. It is stored as it is, as Flink stores a byte array.
#[repr(align(8))]
struct Payload([u8; 100]);

impl Payload {
    fn new(counter: u64, event: u64) -> Self {
        let mut bytes = [0; 100];
        let random = (0..6).map(|word| splitmix64(!(event * 8 + word)));
        for (place, word) in
            bytes.as_chunks_mut().0.iter_mut().zip([counter].into_iter().chain(random))
        {
            *place = word.to_be_bytes();
        }
        Self(bytes)
    }

    fn counter(&self) -> u64 {
        u64::from_be_bytes(self.0.as_chunks().0[0])
    }
}

impl Codec for Payload {
    fn encode(&self, out: &mut Vec<u8>) -> tidelog::Result<()> {
        out.extend_from_slice(&self.0);
        Ok(())
    }

    fn decode(bytes: &[u8]) -> tidelog::Result<Self> {
        bytes.try_into().map(Self).map_err(|cause| Error::new(ErrorKind::Damaged, cause))
    }

    fn schema() -> tidelog::Result<Schema> {
        Ok(Schema::custom("payload"))
    }
}
