//! What goes into a gate, and what comes out.

use serde::{Deserialize, Serialize};

/// What travels from one subtask to another, in order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message<T> {
    /// It uses up one [credit](super::Gate::next_credit). The others need none.
    Record(T),
    /// Later records have event times above this one.
    Watermark(u64),
    /// The sender has cut this checkpoint. Ids must rise.
    Barrier(u64),
    /// The sender has [finished](crate::Backend::finish), which stands for all later barriers.
    End,
}

/// What the operator behind a [`Gate`](super::Gate) has to do next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event<T> {
    /// Process this record.
    Record(T),
    /// All inputs have reached this watermark. One that has ended is at `u64::MAX`.
    Watermark(u64),
    /// [Checkpoint](crate::Backend::checkpoint) the operator's backend and send the barrier on,
    /// before anything else.
    Cut(u64),
    /// The gate has aborted this checkpoint and all earlier ones that it had under way. In a job of
    /// several processes, tell the coordinator, to spare it the timeout.
    Declined(u64),
    /// All inputs have ended and are drained. Finish the backend and [the gate](super::Gate::finish).
    End,
}
