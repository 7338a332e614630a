//! Keyed operators with one and two inputs.

use std::marker::PhantomData;
use std::rc::Rc;

use timely::ExchangeData;
use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::vec::{Broadcast, Map};

use super::inbox::Inbox;
use super::{Batch, Builder, Context, keyed};
use crate::backend::Declarations;
use crate::codec::{Codec, Key};
use crate::state::States;
use crate::timely::shared::Shared;
use crate::timely::{Epoch, Flow, Stream};
use crate::{Error, Result, Router};

/// Operators with checkpointed state.
///
/// Each sends a record to the worker that owns its key. On every worker, `open` opens the
/// operator's [state](crate::state). `logic` is then called with those handles and each batch of
/// records, and with an empty batch when a timer may be due. Whatever it must remember belongs in
/// that state: its own variables are in no checkpoint.
///
/// Records travel between processes in a format without field names, so on any number of processes
/// their types must be [ones that state can hold](crate::codec#types-that-are-refused).
pub trait Stateful<'scope, D> {
    /// An operator with one input.
    fn keyed_unary<K, O, S>(
        self,
        flow: &Flow<'scope>,
        name: &str,
        key: impl Fn(&D) -> &K + 'static,
        open: impl FnOnce(&mut States<K>) -> Result<S>,
        logic: impl FnMut(&S, Batch<D>, &mut Context<K, O>) -> Result<()> + 'static,
    ) -> Result<Stream<'scope, O>>
    where
        K: Key + ?Sized,
        O: 'static,
        S: 'static;

    /// An operator with two inputs, whose records meet by key: a join, say. `keys` picks the key
    /// from a record of each.
    fn keyed_binary<D2, K, O, S>(
        self,
        other: Stream<'scope, D2>,
        flow: &Flow<'scope>,
        name: &str,
        keys: (impl Fn(&D) -> &K + 'static, impl Fn(&D2) -> &K + 'static),
        open: impl FnOnce(&mut States<K>) -> Result<S>,
        logic: impl FnMut(&S, Batch<D>, Batch<D2>, &mut Context<K, O>) -> Result<()> + 'static,
    ) -> Result<Stream<'scope, O>>
    where
        D2: ExchangeData,
        K: Key + ?Sized,
        O: 'static,
        S: 'static;

    /// An operator whose second input goes to every worker, to be kept in
    /// [broadcast state](crate::state::BroadcastState).
    ///
    /// All workers get those records in the same order, and ahead of the keyed records of the same
    /// epoch, which wait for the epoch to end.
    fn keyed_with_broadcast<B, K, O, S>(
        self,
        broadcast: Stream<'scope, B>,
        flow: &Flow<'scope>,
        name: &str,
        key: impl Fn(&D) -> &K + 'static,
        open: impl FnOnce(&mut States<K>) -> Result<S>,
        logic: impl FnMut(&S, Batch<D>, Batch<B>, &mut Context<K, O>) -> Result<()> + 'static,
    ) -> Result<Stream<'scope, O>>
    where
        B: ExchangeData + Clone,
        K: Key + ?Sized,
        O: 'static,
        S: 'static;
}

impl<'scope, D: ExchangeData> Stateful<'scope, D> for Stream<'scope, D> {
    fn keyed_unary<K, O, S>(
        self,
        flow: &Flow<'scope>,
        name: &str,
        key: impl Fn(&D) -> &K + 'static,
        open: impl FnOnce(&mut States<K>) -> Result<S>,
        mut logic: impl FnMut(&S, Batch<D>, &mut Context<K, O>) -> Result<()> + 'static,
    ) -> Result<Stream<'scope, O>>
    where
        K: Key + ?Sized,
        O: 'static,
        S: 'static,
    {
        let (mut draft, states) = Draft::declare(flow, name, &[describe_records::<D>], open)?;
        let mut inbox = draft.route(self, key);
        draft.finish(flow, move |epoch, _, context| {
            let batch = inbox.batch(epoch);
            let any = batch.len() > 0;
            logic(&states, batch, context).map(|()| any)
        })
    }

    fn keyed_binary<D2, K, O, S>(
        self,
        other: Stream<'scope, D2>,
        flow: &Flow<'scope>,
        name: &str,
        (key, other_key): (impl Fn(&D) -> &K + 'static, impl Fn(&D2) -> &K + 'static),
        open: impl FnOnce(&mut States<K>) -> Result<S>,
        mut logic: impl FnMut(&S, Batch<D>, Batch<D2>, &mut Context<K, O>) -> Result<()> + 'static,
    ) -> Result<Stream<'scope, O>>
    where
        D2: ExchangeData,
        K: Key + ?Sized,
        O: 'static,
        S: 'static,
    {
        let (mut draft, states) =
            Draft::declare(flow, name, &[describe_records::<D>, describe_records::<D2>], open)?;
        let (mut left, mut right) = (draft.route(self, key), draft.route(other, other_key));
        draft.finish(flow, move |epoch, _, context| {
            let (left, right) = (left.batch(epoch), right.batch(epoch));
            let any = left.len() + right.len() > 0;
            logic(&states, left, right, context).map(|()| any)
        })
    }

    fn keyed_with_broadcast<B, K, O, S>(
        self,
        broadcast: Stream<'scope, B>,
        flow: &Flow<'scope>,
        name: &str,
        key: impl Fn(&D) -> &K + 'static,
        open: impl FnOnce(&mut States<K>) -> Result<S>,
        mut logic: impl FnMut(&S, Batch<D>, Batch<B>, &mut Context<K, O>) -> Result<()> + 'static,
    ) -> Result<Stream<'scope, O>>
    where
        B: ExchangeData + Clone,
        K: Key + ?Sized,
        O: 'static,
        S: 'static,
    {
        let (mut draft, states) =
            Draft::declare(flow, name, &[describe_records::<D>, describe_records::<B>], open)?;
        let sender = flow.subtask().index;
        let broadcast = broadcast.map(move |record| (sender, record)).broadcast();
        let mut keyed = draft.route(self, key);
        let mut for_all = Inbox::new(&mut draft.builder, broadcast, Pipeline);
        draft.finish(flow, move |epoch, is_whole, context| {
            keyed.receive();
            for_all.receive();
            // Each sender's records arrive in order, but the senders interleave differently on
            // every worker.
            let arrived = std::iter::from_fn(|| is_whole.then(|| for_all.pop(epoch))?);
            let mut sent: Vec<_> = arrived.flatten().collect();
            sent.sort_by_key(|&(sender, _)| sender);
            let records: Vec<_> = sent.into_iter().map(|(_, record)| record).collect();
            let (mut records, mut none) = (records.into_iter(), Default::default());
            let keyed = match is_whole && records.len() == 0 {
                true => keyed.batch(epoch),
                false => Batch::new(&mut none, 0),
            };
            let any = keyed.len() + records.len() > 0;
            logic(&states, keyed, Batch::new(&mut records, usize::MAX), context).map(|()| any)
        })
    }
}

/// An operator that has declared its state, and lacks its inputs.
struct Draft<'scope, K: ?Sized> {
    name: String,
    builder: Builder<'scope>,
    declarations: Declarations,
    shared: Rc<Shared>,
    key: PhantomData<fn(&K)>,
}

impl<'scope, K: Key + ?Sized> Draft<'scope, K> {
    /// Does all that can fail first, since timely panics if an operator is left unfinished.
    fn declare<S>(
        flow: &Flow<'scope>,
        name: &str,
        describe_inputs: &[fn() -> Result<String>],
        open: impl FnOnce(&mut States<K>) -> Result<S>,
    ) -> Result<(Self, S)> {
        let inputs: Result<Vec<_>> = describe_inputs.iter().map(|describe| describe()).collect();
        let inputs = inputs.map_err(|cause| blame(name, cause))?.join(" and ");
        let mut declarations = Declarations::new();
        let states = open(&mut States::declared(&mut declarations));
        let states = states.map_err(|cause| blame(name, cause))?;
        flow.declare(
            name,
            &declarations,
            &format!("an operator on records of {inputs}"),
            String::new(),
        )?;
        let (builder, shared) = (Builder::new(name.to_owned(), flow.scope), flow.shared.clone());
        Ok((
            Self { name: name.to_owned(), builder, declarations, shared, key: PhantomData },
            states,
        ))
    }

    /// With one worker, timely passes whole batches on and no key is hashed.
    fn route<D: ExchangeData>(
        &mut self,
        stream: Stream<'scope, D>,
        key: impl Fn(&D) -> &K + 'static,
    ) -> Inbox<D> {
        let (shared, mut router) = (self.shared.clone(), None);
        let owner = move |record: &D| {
            if router.is_none() {
                router = Router::new(shared.key_groups.get(), shared.subtask.count).ok();
            }
            // A key that cannot be encoded goes to worker 0, whose backend says why.
            router.as_mut().and_then(|router| router.subtask(key(record)).ok()).map_or(0, u64::from)
        };
        Inbox::new(&mut self.builder, stream, Exchange::new(owner))
    }

    fn finish<O: 'static>(
        self,
        flow: &Flow<'scope>,
        mut feed: impl FnMut(Epoch, bool, &mut Context<K, O>) -> Result<bool> + 'static,
    ) -> Result<Stream<'scope, O>> {
        let Self { name, builder, declarations, .. } = self;
        let blamed = name.clone();
        let feed = move |epoch, is_whole, context: &mut Context<K, O>| {
            feed(epoch, is_whole, context).map_err(|cause| blame(&blamed, cause))
        };
        keyed::build(flow, builder, name, declarations, Box::new(feed))
    }
}

/// Refuses a record type that timely could not send to another process, even where there is none.
fn describe_records<D: ExchangeData>() -> Result<String> {
    let schema = D::schema().map_err(|e| e.context("its records cannot pass between processes"))?;
    Ok(schema.to_string())
}

fn blame(operator: &str, cause: Error) -> Error {
    cause.context(format_args!("operator {operator:?}"))
}
