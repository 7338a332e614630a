//! State that folds what is added into one value. The log has the results, so a restore never
//! runs the user's function.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use super::ValueState;
use super::common::keyed_state;
use crate::codec::{Codec, Key};
use crate::{Keyed, Result};

/// A value for each key and namespace, into which a function folds what is added.
pub struct ReducingState<V, N: ?Sized = ()> {
    pub(super) value: ValueState<V, N>,
    pub(super) reduce: Arc<dyn Fn(V, V) -> V + Send + Sync>,
}

keyed_state!([V] ReducingState<V, N>, |state| state.value.handle, is_value: true);

impl<V: Codec, N: Key + ?Sized> ReducingState<V, N> {
    /// Folds a value in, and returns the result. The first is kept as it is.
    #[inline]
    pub fn add(&self, key: &mut Keyed<N>, value: V) -> Result<V> {
        fold_in(self.value, key, value, &*self.reduce)
    }

    /// The result so far, if anything was added.
    pub fn get(&self, key: &mut Keyed<N>) -> Result<Option<V>> {
        self.value.get(key)
    }

    /// Forgets all that was added.
    pub fn clear(&self, key: &mut Keyed<N>) -> Result<()> {
        self.value.clear(key)
    }

    /// Folds the key's values in the `sources` into its selected namespace, and removes them.
    pub fn merge(
        &self,
        key: &mut Keyed<N>,
        sources: impl IntoIterator<Item = impl Borrow<N>>,
    ) -> Result<()> {
        merge(self.value, key, sources, &*self.reduce)
    }
}

/// How an [`AggregatingState`] accumulates.
pub trait Aggregate: Send + Sync + 'static {
    /// What is added.
    type Input;
    /// What is stored.
    type Accumulator: Codec;
    /// What is read.
    type Output;

    /// The accumulator before any input.
    fn empty(&self) -> Self::Accumulator;
    /// Adds one input.
    fn add(&self, accumulator: &mut Self::Accumulator, input: Self::Input);
    /// Joins two accumulators, when namespaces merge.
    fn merge(&self, a: Self::Accumulator, b: Self::Accumulator) -> Self::Accumulator;
    /// The result.
    fn output(&self, accumulator: Self::Accumulator) -> Self::Output;
}

/// An accumulator for each key and namespace.
pub struct AggregatingState<A: Aggregate, N: ?Sized = ()> {
    pub(super) accumulator: ValueState<A::Accumulator, N>,
    pub(super) aggregate: Arc<A>,
}

keyed_state!([A: Aggregate] AggregatingState<A, N>, |state| state.accumulator.handle, is_value: true);

impl<A: Aggregate, N: Key + ?Sized> AggregatingState<A, N> {
    /// Adds an input.
    #[inline]
    pub fn add(&self, key: &mut Keyed<N>, input: A::Input) -> Result<()> {
        let add = |stored: Option<_>| {
            let mut accumulator = stored.unwrap_or_else(|| self.aggregate.empty());
            self.aggregate.add(&mut accumulator, input);
            accumulator
        };
        self.accumulator.update(key, add).map(drop)
    }

    /// The output so far, if anything was added.
    pub fn get(&self, key: &mut Keyed<N>) -> Result<Option<A::Output>> {
        Ok(self.accumulator.get(key)?.map(|accumulator| self.aggregate.output(accumulator)))
    }

    /// Forgets all that was added.
    pub fn clear(&self, key: &mut Keyed<N>) -> Result<()> {
        self.accumulator.clear(key)
    }

    /// Merges the key's accumulators in the `sources` into its selected namespace, and removes them.
    pub fn merge(
        &self,
        key: &mut Keyed<N>,
        sources: impl IntoIterator<Item = impl Borrow<N>>,
    ) -> Result<()> {
        merge(self.accumulator, key, sources, &|a, b| self.aggregate.merge(a, b))
    }
}

#[inline]
fn fold_in<V: Codec, N: ?Sized>(
    state: ValueState<V, N>,
    key: &mut Keyed<N>,
    value: V,
    join: &dyn Fn(V, V) -> V,
) -> Result<V> {
    state.update(key, |stored| match stored {
        Some(stored) => join(stored, value),
        None => value,
    })
}

fn merge<V: Codec, N: Key + ?Sized>(
    state: ValueState<V, N>,
    key: &mut Keyed<N>,
    sources: impl IntoIterator<Item = impl Borrow<N>>,
    join: &dyn Fn(V, V) -> V,
) -> Result<()> {
    for source in sources {
        if let Some(value) = key.in_other(source.borrow(), |source| state.get(source))?.flatten() {
            // Removed last, so that a result that is refused loses nothing.
            fold_in(state, key, value, join)?;
            key.in_other(source.borrow(), |source| state.clear(source))?;
        }
    }
    Ok(())
}

impl<V, N: ?Sized> Clone for ReducingState<V, N> {
    fn clone(&self) -> Self {
        Self { value: self.value, reduce: self.reduce.clone() }
    }
}

impl<A: Aggregate, N: ?Sized> Clone for AggregatingState<A, N> {
    fn clone(&self) -> Self {
        Self { accumulator: self.accumulator, aggregate: self.aggregate.clone() }
    }
}

impl<V, N: ?Sized> fmt::Debug for ReducingState<V, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReducingState").field(&self.value.handle).finish()
    }
}

impl<A: Aggregate, N: ?Sized> fmt::Debug for AggregatingState<A, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AggregatingState").field(&self.accumulator.handle).finish()
    }
}
