//! Opening state of each kind.

use std::marker::PhantomData;
use std::sync::Arc;

use super::{
    Aggregate, AggregatingState, BroadcastState, EventTime, ListState, MapState, OperatorList,
    ProcessingTime, ReducingState, Spec, Timers, Types, ValueState,
};
use crate::backend::{Core, Declarations, Handle, KeyCheck, Opening};
use crate::codec::{Codec, Key, Schema};
use crate::format::{Descriptor, StateKind};
use crate::{Backend, Error, Result};

/// The longest name of a state or an operator.
pub(crate) const MAX_NAME_BYTES: usize = 1024;

pub(crate) fn check_name(name: &str) -> Result<()> {
    if (1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Ok(());
    }
    Err(Error::invalid(format_args!("a name has {} bytes, not 1 to {MAX_NAME_BYTES}", name.len())))
}

/// Opens the states of an operator with keys `K`, and namespaces `N`.
///
/// Opening a stored state with another kind or type fails as
/// [`Incompatible`](crate::ErrorKind::Incompatible), and shows the difference. A type that cannot be
/// read back fails as [`Invalid`](crate::ErrorKind::Invalid).
pub struct States<'a, K: ?Sized, N: ?Sized = ()> {
    target: Target<'a>,
    types: Types<K, N>,
}

enum Target<'a> {
    Backend(&'a mut Core),
    /// Only notes what would be opened.
    Declared(&'a mut Declarations),
}

impl<'a, K: Key + ?Sized> States<'a, K> {
    pub(crate) fn declared(declarations: &'a mut Declarations) -> Self {
        Self { target: Target::Declared(declarations), types: PhantomData }
    }
}

impl<K: Key + ?Sized, N: Key + ?Sized> States<'_, K, N> {
    /// For keyed state that is kept apart by a namespace, such as a window. Select one with
    /// [`Keyed::within`](crate::Keyed::within).
    pub fn namespaced<M: Key + ?Sized>(&mut self) -> States<'_, K, M> {
        let target = match &mut self.target {
            Target::Backend(core) => Target::Backend(core),
            Target::Declared(declarations) => Target::Declared(declarations),
        };
        States { target, types: PhantomData }
    }

    /// One value for each key.
    pub fn value<V: Codec>(&mut self, spec: impl Into<Spec<V>>) -> Result<ValueState<V, N>> {
        self.open(StateKind::Value, spec.into(), None).map(ValueState::new)
    }

    /// A list for each key.
    pub fn list<V: Codec>(&mut self, spec: impl Into<Spec<V>>) -> Result<ListState<V, N>> {
        self.open(StateKind::List, spec.into(), None).map(ListState::new)
    }

    /// A map for each key.
    pub fn map<M: Key + ?Sized, V: Codec>(
        &mut self,
        spec: impl Into<Spec<V>>,
    ) -> Result<MapState<M, V, N>> {
        self.open(StateKind::Map, spec.into(), Some(KeyType::of::<M>)).map(MapState::new)
    }

    /// A value for each key, into which `reduce(stored, new)` folds what is added.
    pub fn reducing<V: Codec>(
        &mut self,
        spec: impl Into<Spec<V>>,
        reduce: impl Fn(V, V) -> V + Send + Sync + 'static,
    ) -> Result<ReducingState<V, N>> {
        let value = ValueState::new(self.open(StateKind::Reducing, spec.into(), None)?);
        Ok(ReducingState { value, reduce: Arc::new(reduce) })
    }

    /// An accumulator for each key.
    pub fn aggregating<A: Aggregate>(
        &mut self,
        spec: impl Into<Spec<A::Accumulator>>,
        aggregate: A,
    ) -> Result<AggregatingState<A, N>> {
        let accumulator = ValueState::new(self.open(StateKind::Aggregating, spec.into(), None)?);
        Ok(AggregatingState { accumulator, aggregate: Arc::new(aggregate) })
    }

    /// Timers that fire as the durable count passes them.
    pub fn event_timers(&mut self, name: &str) -> Result<Timers<EventTime, N>> {
        self.open(StateKind::EventTimers, Spec::<()>::new(name), None).map(Timers::new)
    }

    /// Timers that fire as the job's clock passes them.
    pub fn processing_timers(&mut self, name: &str) -> Result<Timers<ProcessingTime, N>> {
        self.open(StateKind::ProcessingTimers, Spec::<()>::new(name), None).map(Timers::new)
    }

    /// A list of this subtask's own. On a rescale the items of all are dealt out evenly.
    pub fn split_list<V: Codec>(&mut self, spec: impl Into<Spec<V>>) -> Result<OperatorList<V>> {
        self.open(StateKind::SplitList, spec.into(), None).map(OperatorList::new)
    }

    /// A list of this subtask's own. On every restore each subtask gets the items of all, and
    /// should keep only those that it now owns.
    pub fn union_list<V: Codec>(&mut self, spec: impl Into<Spec<V>>) -> Result<OperatorList<V>> {
        self.open(StateKind::UnionList, spec.into(), None).map(OperatorList::new)
    }

    /// A map that every subtask must change in the same way. Only subtask 0 stores it.
    pub fn broadcast<M: Key + ?Sized, V: Codec>(
        &mut self,
        spec: impl Into<Spec<V>>,
    ) -> Result<BroadcastState<M, V>> {
        self.open(StateKind::Broadcast, spec.into(), Some(KeyType::of::<M>))
            .map(BroadcastState::new)
    }

    fn open<V: Codec>(
        &mut self,
        kind: StateKind,
        Spec { name, ttl, migrations, .. }: Spec<V>,
        map_key: Option<fn() -> Result<KeyType>>,
    ) -> Result<Handle> {
        check_name(&name)?;
        let is_keyed =
            !matches!(kind, StateKind::SplitList | StateKind::UnionList | StateKind::Broadcast);
        let is_timers = matches!(kind, StateKind::EventTimers | StateKind::ProcessingTimers);
        let describe = || {
            if ttl.is_some() && !is_keyed {
                return Err(Error::invalid("only keyed state can have a TTL"));
            }
            let key_types = [
                is_keyed.then(KeyType::of::<K>).transpose()?,
                is_keyed.then(KeyType::of::<N>).transpose()?,
                map_key.map(|describe| describe()).transpose()?,
            ];
            let key_check = KeyCheck {
                canonical_parts: key_types.iter().flatten().map(|key| key.canonical_parts).sum(),
                is_canonical: key_types.each_ref().map(|key| Some(key.as_ref()?.is_canonical)),
            };
            let [key, namespace, map_key] = key_types.map(|key| key.map(|key| key.schema));
            let value = (!is_timers).then(V::schema).transpose()?;
            if migrations.iter().any(|migration| migration.from.as_ref().ok() == value.as_ref()) {
                return Err(Error::invalid(
                    "`migrate_from` names a type that has the structure of the new one, so the \
                     migration could never run: give the new type a field with another name",
                ));
            }
            let (name, timestamps) = (name.clone(), ttl.is_some());
            Ok((Descriptor { name, kind, key, namespace, map_key, value, timestamps }, key_check))
        };
        let (descriptor, key_check) =
            describe().map_err(|cause| cause.context(format_args!("state {name:?}")))?;
        let opening = Opening { descriptor: Arc::new(descriptor), ttl, migrations, key_check };
        match &mut self.target {
            Target::Backend(core) => core.open_state(&opening),
            Target::Declared(declarations) => declarations.add(opening),
        }
    }
}

/// The type of a key, a namespace or a map key.
struct KeyType {
    schema: Schema,
    canonical_parts: u32,
    is_canonical: fn(&[u8]) -> bool,
}

impl KeyType {
    fn of<K: Key + ?Sized>() -> Result<Self> {
        let (schema, canonical_parts) = K::Owned::key_schema()?;
        schema.check_key()?;
        let is_canonical = |stored: &[u8]| {
            let mut encoded = Vec::with_capacity(stored.len());
            let result =
                K::Owned::decode(stored).and_then(|key| key.encode_canonical(&mut encoded));
            result.is_ok() && encoded == stored
        };
        Ok(Self { schema, canonical_parts, is_canonical })
    }
}

impl<K: ?Sized, N: ?Sized> std::fmt::Debug for States<'_, K, N> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("States").finish_non_exhaustive()
    }
}

/// Opening state. The most common kinds have a shortcut here.
impl<K: Key + ?Sized> Backend<K> {
    /// Opens state of any kind.
    pub fn states(&mut self) -> States<'_, K> {
        self.namespaced()
    }

    /// Opens keyed state that is kept apart by a namespace. See [`States::namespaced`].
    pub fn namespaced<N: Key + ?Sized>(&mut self) -> States<'_, K, N> {
        States { target: Target::Backend(&mut self.core), types: PhantomData }
    }

    /// See [`States::value`].
    pub fn value<V: Codec>(&mut self, spec: impl Into<Spec<V>>) -> Result<ValueState<V>> {
        self.states().value(spec)
    }

    /// See [`States::list`].
    pub fn list<V: Codec>(&mut self, spec: impl Into<Spec<V>>) -> Result<ListState<V>> {
        self.states().list(spec)
    }

    /// See [`States::map`].
    pub fn map<M: Key + ?Sized, V: Codec>(
        &mut self,
        spec: impl Into<Spec<V>>,
    ) -> Result<MapState<M, V>> {
        self.states().map(spec)
    }
}
