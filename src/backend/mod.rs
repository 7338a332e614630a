//! The state of one operator on one subtask.

mod catalog;
mod core;
mod expiry;
mod keyed;
mod maintenance;
mod opening;
mod operator_states;
mod prefetch;
mod restore;
mod rewrite;
mod timer_queue;

use std::marker::PhantomData;

pub(crate) use self::core::{Core, Link};
pub(crate) use catalog::Handle;
pub(crate) use expiry::Expiry;
pub use expiry::Ttl;
pub(crate) use keyed::{Access, check_read_back};
pub use keyed::{Keyed, MAX_KEY_BYTES, MAX_VALUE_BYTES};
pub(crate) use opening::{
    Declarations, KeyCheck, Migration, Opening, RESERVED_PREFIX, retired_state_error,
};
pub use operator_states::MAX_OPERATOR_STATE_BYTES;
pub(crate) use operator_states::OperatorContent;
#[cfg(feature = "timely")]
pub(crate) use operator_states::read_operator_state;
pub(crate) use timer_queue::timer_name;

use crate::codec::Key;
use crate::{PendingCheckpoint, Result, Subtask};

/// The state of one operator on one subtask, with keys of type `K`. Get it from
/// [`Job::backend`](crate::Job::backend).
///
/// One thread uses it at a time, and all access is synchronous. State in memory is read and
/// written without a lock. A call waits only for a read of the store, or when uploads or the store
/// have fallen behind by their share of the memory; an async caller avoids the second with
/// [`ready`](Self::ready).
///
/// It must take part in every checkpoint until it is [finished](Self::finish).
pub struct Backend<K: ?Sized> {
    pub(crate) core: Box<Core>,
    key: PhantomData<fn(&K)>,
}

impl<K: Key + ?Sized> Backend<K> {
    pub(crate) fn new(core: Core) -> Self {
        Self { core: Box::new(core), key: PhantomData }
    }

    /// Selects a key, for the methods of keyed state. If it cannot be encoded, is too long or
    /// belongs to another subtask, those methods say so.
    #[inline]
    pub fn key(&mut self, key: &K) -> Keyed<'_> {
        Keyed::new(&mut self.core, key)
    }

    /// Takes this backend's part of checkpoint `id`: all changes so far are in it, and no later
    /// one is. It swaps the write buffer, and waits for nothing. A backend that has been quiet
    /// since its last checkpoint also does a step of [`maintain`](Self::maintain).
    ///
    /// Ids must rise, from [`Job::next_checkpoint_id`](crate::Job::next_checkpoint_id). Skipping
    /// one declines that checkpoint. Several may be under way at once.
    pub fn checkpoint(&mut self, id: u64) -> PendingCheckpoint {
        self.core.checkpoint(id)
    }

    /// Aborts the checkpoints up to `id` that this backend has not taken.
    pub fn decline(&mut self, id: u64) {
        self.core.decline(id);
    }

    /// Ends the backend, whose state as it is now goes into all checkpoints after the last that it
    /// took or [declined](Self::decline). So decline any whose barrier it has let pass.
    pub fn finish(mut self) -> Result<()> {
        self.core.finish()
    }

    /// Whether a checkpoint is useful: state has changed since this backend's last one, or a
    /// materialization has finished, which frees storage only once a checkpoint refers to it.
    pub fn is_changed(&self) -> bool {
        self.core.is_changed()
    }

    /// Waits until there is room for more changes. An async task that awaits this between batches
    /// of records is held back here, and not blocked in a write.
    pub async fn ready(&mut self) -> Result<()> {
        self.core.ready().await
    }

    /// Does a bounded step of cleanup, and says whether more is due. Writes and checkpoints do this
    /// by themselves; call it when there are neither, so that expired data still goes.
    pub fn maintain(&mut self) -> Result<bool> {
        self.core.maintain()
    }

    /// The processing time in milliseconds, by the job's [`Clock`](crate::Clock). It moves back
    /// only when a clock that was over a minute ahead is corrected.
    pub fn now(&mut self) -> u64 {
        self.core.clock.now()
    }

    /// Which of its operator's subtasks this is.
    pub fn subtask(&self) -> Subtask {
        self.core.subtask
    }

    /// The names of states that were restored and are not open. They stay in every checkpoint.
    pub fn unopened_states(&self) -> Vec<String> {
        self.core.unopened_states()
    }

    /// Deletes a state that was restored and is not open. Does nothing if there is none.
    ///
    /// Opening it afterwards with the same types is refused, since such a program would erase the
    /// state at every start.
    pub fn drop_state(&mut self, name: &str) -> Result<()> {
        self.core.drop_state(name)
    }
}

impl<K: ?Sized> std::fmt::Debug for Backend<K> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Backend({:?}, {})", self.core.operator, self.core.subtask)
    }
}
