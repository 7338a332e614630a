//! Follows a process's checkpoints to their end.

use std::collections::VecDeque;
use std::sync::mpsc::SyncSender;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures::FutureExt;

use super::Message;
use crate::PendingCheckpoint;

/// A checkpoint that has completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkpoint {
    /// Its id.
    pub id: u64,
    /// From its barrier at this process's sources until this process knew it to be complete.
    pub latency: Duration,
}

/// Each process has one, on its first worker.
pub(super) struct Checkpoints {
    /// When the barriers that have had no tick yet left the sources.
    started: VecDeque<Instant>,
    under_way: Vec<UnderWay>,
    observer: SyncSender<Checkpoint>,
    has_peers: bool,
}

struct UnderWay {
    pending: PendingCheckpoint,
    started: Instant,
    owes_acknowledgement: bool,
}

impl Checkpoints {
    pub fn new(observer: SyncSender<Checkpoint>, has_peers: bool) -> Self {
        Self { started: VecDeque::new(), under_way: Vec::new(), observer, has_peers }
    }

    pub fn on_barrier(&mut self, now: Instant) {
        self.started.push_back(now);
    }

    pub fn follow(&mut self, pending: PendingCheckpoint, now: Instant) {
        let started = self.started.pop_front().unwrap_or(now);
        self.under_way.push(UnderWay { pending, started, owes_acknowledgement: self.has_peers });
    }

    /// Sends what has become known.
    pub fn poll(&mut self, waker: &Waker, mut send: impl FnMut(Message)) {
        let context = &mut Context::from_waker(waker);
        self.under_way.retain_mut(|UnderWay { pending, started, owes_acknowledgement }| {
            let (id, outcome) = (pending.id(), pending.poll_unpin(context));
            // Asked second, since a checkpoint that is complete here is durable here.
            if *owes_acknowledgement
                && let Poll::Ready(part) = pending.durable().poll_unpin(context)
            {
                *owes_acknowledgement = false;
                part.into_iter().for_each(|part| send(Message::Durable(part)));
            }
            match &outcome {
                Poll::Pending => {}
                Poll::Ready(Ok(_)) => {
                    send(Message::Complete(id));
                    let _ = self.observer.send(Checkpoint { id, latency: started.elapsed() });
                }
                Poll::Ready(Err(cause)) => {
                    send(Message::Failed(id, cause.kind(), cause.to_string()))
                }
            }
            outcome.is_pending()
        });
    }
}
