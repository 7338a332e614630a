//! Channels from every subtask of one stage to every subtask of the next, bounded by credit.

use std::sync::Arc;

use tidelog::runtime::Message;
use tidelog::{Result, Router};
use tokio::sync::{Semaphore, mpsc};

/// A key and a number.
pub type Record = (u64, u64);

/// An input's index, and what arrived on it.
type Delivery = (usize, Message<Record>);

pub struct Inbox {
    pub messages: mpsc::UnboundedReceiver<Delivery>,
    /// One for each input.
    pub credits: Vec<Arc<Semaphore>>,
}

pub struct Outbox {
    input: usize,
    router: Router,
    edges: Vec<Edge>,
}

struct Edge {
    messages: mpsc::UnboundedSender<Delivery>,
    credits: Arc<Semaphore>,
    holds_credit: bool,
}

pub fn exchange(
    key_groups: u32,
    senders: u32,
    receivers: u32,
) -> Result<(Vec<Outbox>, Vec<Inbox>)> {
    let router = Router::new(key_groups, receivers)?;
    let outbox = |input| Outbox { input, router: router.clone(), edges: Vec::new() };
    let mut outboxes: Vec<_> = (0..senders as usize).map(outbox).collect();
    let inbox = |_| {
        let (sender, messages) = mpsc::unbounded_channel();
        let credits: Vec<_> = (0..senders).map(|_| Arc::new(Semaphore::new(0))).collect();
        for (outbox, credits) in outboxes.iter_mut().zip(credits.clone()) {
            outbox.edges.push(Edge { messages: sender.clone(), credits, holds_credit: false });
        }
        Inbox { messages, credits }
    };
    let inboxes = (0..receivers).map(inbox).collect();
    Ok((outboxes, inboxes))
}

impl Outbox {
    /// Whether one record can be sent, whatever its key.
    pub fn has_room(&self) -> bool {
        self.edges.iter().all(|edge| edge.holds_credit)
    }

    /// Waits until it has room. Cancelling loses nothing.
    pub async fn room(&mut self) {
        for edge in self.edges.iter_mut().filter(|edge| !edge.holds_credit) {
            edge.credits.acquire().await.expect("it is never closed").forget();
            edge.holds_credit = true;
        }
    }

    pub fn send(&mut self, record: Record) -> Result<()> {
        let edge = &mut self.edges[self.router.subtask(&record.0)? as usize];
        edge.holds_credit = false;
        // A receiver that has gone has reported why.
        let _ = edge.messages.send((self.input, Message::Record(record)));
        Ok(())
    }

    pub fn broadcast(&self, message: Message<Record>) {
        for edge in &self.edges {
            let _ = edge.messages.send((self.input, message.clone()));
        }
    }
}
