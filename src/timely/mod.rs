#![doc = include_str!("../../docs/timely.md")]

mod epoch;
mod failure;
mod flow;
mod network;
mod operators;
mod pace;
mod plan;
mod runner;
mod shared;
mod startup;
mod worker;

pub use epoch::Epoch;
pub use flow::{Flow, Stream};
pub use network::Cluster;
pub use operators::{Batch, Context, Stateful, ToSink};
pub use pace::{Checkpoint, Pacing};
pub use runner::{MAX_WORKERS, Outcome, Runner};
/// The version of timely that this is built on, for its own operators.
pub use timely;
