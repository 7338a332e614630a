//! An operator's input, sorted into epochs.

use std::collections::{BTreeMap, VecDeque};
use std::vec::IntoIter;

use timely::dataflow::channels::pact::ParallelizationContract;

use super::Builder;
use crate::timely::{Epoch, Stream};

/// The most records in a batch: as many as a prefetch can overlap.
const BATCH: usize = 64;

type Queued<D> = BTreeMap<Epoch, VecDeque<Vec<D>>>;
type Receive<D> = dyn FnMut(&mut Queued<D>);

pub(super) struct Inbox<D> {
    receive: Box<Receive<D>>,
    queued: Queued<D>,
    current: IntoIter<D>,
}

impl<D: 'static> Inbox<D> {
    pub fn new<'scope>(
        builder: &mut Builder<'scope>,
        stream: Stream<'scope, D>,
        pact: impl ParallelizationContract<Epoch, Vec<D>>,
    ) -> Self {
        let mut input = builder.new_input(stream, pact);
        let receive = Box::new(move |queued: &mut Queued<D>| {
            input.for_each(|time, records| {
                let epoch = time.least().copied().unwrap_or_default();
                queued.entry(epoch).or_default().push_back(std::mem::take(records));
            });
        });
        Self { receive, queued: BTreeMap::new(), current: IntoIter::default() }
    }

    /// Takes in what has arrived, which lets the frontier pass it.
    pub fn receive(&mut self) {
        (self.receive)(&mut self.queued);
    }

    /// The next records up to `epoch`, as they were sent.
    pub fn pop(&mut self, epoch: Epoch) -> Option<Vec<D>> {
        let mut first = self.queued.first_entry().filter(|first| *first.key() <= epoch)?;
        let records = first.get_mut().pop_front();
        if first.get().is_empty() {
            first.remove();
        }
        records
    }

    /// The next few records up to `epoch`. It is empty only if there are none.
    #[inline]
    pub fn batch(&mut self, epoch: Epoch) -> Batch<'_, D> {
        if self.current.len() == 0 {
            self.receive();
            let mut queued = std::iter::from_fn(|| self.pop(epoch));
            self.current =
                queued.find(|records| !records.is_empty()).unwrap_or_default().into_iter();
        }
        Batch::new(&mut self.current, BATCH)
    }
}

/// Records for an operator's logic: an iterator that can also be read as a slice, to
/// [prefetch](crate::state::KeyedState::prefetch) their state. Those not taken are dropped.
pub struct Batch<'a, D> {
    records: &'a mut IntoIter<D>,
    left: usize,
}

impl<'a, D> Batch<'a, D> {
    pub(super) fn new(records: &'a mut IntoIter<D>, most: usize) -> Self {
        Self { left: records.len().min(most), records }
    }

    /// The records that have not been taken yet.
    #[inline]
    pub fn as_slice(&self) -> &[D] {
        &self.records.as_slice()[..self.left]
    }
}

impl<D> Iterator for Batch<'_, D> {
    type Item = D;

    #[inline]
    fn next(&mut self) -> Option<D> {
        self.left = self.left.checked_sub(1)?;
        self.records.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl<D> ExactSizeIterator for Batch<'_, D> {}

impl<D> Drop for Batch<'_, D> {
    fn drop(&mut self) {
        self.for_each(drop);
    }
}

impl<D: std::fmt::Debug> std::fmt::Debug for Batch<'_, D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.as_slice().fmt(f)
    }
}
