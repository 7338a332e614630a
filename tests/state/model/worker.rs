//! One subtask with a state of every kind.

use std::time::Duration;

use bytes::Bytes;
use tidelog::state::{
    Aggregate, AggregatingState, BroadcastState, EventTime, KeyedState, ListState, MapState,
    OperatorList, ProcessingTime, ReducingState, Spec, Timers, Ttl, ValueState,
};
use tidelog::{Backend, Result};

use super::plain::{Kind, LIVES, Life, TTL_MILLIS, join};

pub struct Joined;

impl Aggregate for Joined {
    type Input = Bytes;
    type Accumulator = Bytes;
    type Output = Vec<u8>;

    fn empty(&self) -> Bytes {
        Bytes::new()
    }

    fn add(&self, accumulator: &mut Bytes, input: Bytes) {
        *accumulator = join(accumulator.clone(), input);
    }

    fn merge(&self, a: Bytes, b: Bytes) -> Bytes {
        join(a, b)
    }

    fn output(&self, accumulator: Bytes) -> Vec<u8> {
        accumulator.into()
    }
}

/// The keyed kinds, all with the same TTL.
pub struct Family {
    pub value: ValueState<Bytes, u8>,
    pub list: ListState<Bytes, u8>,
    pub map: MapState<u32, Bytes, u8>,
    pub reducing: ReducingState<Bytes, u8>,
    pub aggregating: AggregatingState<Joined, u8>,
}

pub struct Worker {
    pub backend: Backend<str>,
    /// By [`Life`].
    pub families: Vec<Family>,
    pub event_timers: Timers<EventTime, u8>,
    pub processing_timers: Timers<ProcessingTime, u8>,
    pub split: OperatorList<u32>,
    pub union: OperatorList<u32>,
    pub broadcast: BroadcastState<u8, Bytes>,
}

impl Worker {
    pub fn open(mut backend: Backend<str>) -> Result<Self> {
        let mut states = backend.namespaced::<u8>();
        let family = |life| {
            let (name, duration) =
                (|kind| format!("{kind} {life:?}"), Duration::from_millis(TTL_MILLIS));
            let spec = |kind| match life {
                Life::Forever => Spec::new(name(kind)),
                Life::AfterWrite => Spec::new(name(kind)).ttl(Ttl::after_write(duration)),
                Life::AfterAccess => Spec::new(name(kind)).ttl(Ttl::after_access(duration)),
            };
            Ok(Family {
                value: states.value(spec("value"))?,
                list: states.list(spec("list"))?,
                map: states.map(spec("map"))?,
                reducing: states.reducing(spec("reducing"), join)?,
                aggregating: states.aggregating(spec("aggregating"), Joined)?,
            })
        };
        Ok(Self {
            families: LIVES.into_iter().map(family).collect::<Result<_>>()?,
            event_timers: states.event_timers("event timers")?,
            processing_timers: states.processing_timers("processing timers")?,
            split: states.split_list("split")?,
            union: states.union_list("union")?,
            broadcast: states.broadcast("broadcast")?,
            backend,
        })
    }

    /// The keys and namespaces that a visit finds.
    pub fn visit(&mut self, kind: Kind, life: Life) -> Result<Vec<(String, u8)>> {
        let (family, backend) = (&self.families[life as usize], &mut self.backend);
        let mut keys = match kind {
            Kind::Value => family.value.keys(backend),
            Kind::List => family.list.keys(backend),
            Kind::Map => family.map.keys(backend),
            Kind::Reducing => family.reducing.keys(backend),
            Kind::Aggregating => family.aggregating.keys(backend),
        }?;
        std::iter::from_fn(|| keys.next(backend).transpose()).collect()
    }
}
