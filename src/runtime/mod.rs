#![doc = include_str!("../../docs/runtimes.md")]

mod coordinator;
mod gate;

pub use coordinator::{Coordinator, CoordinatorOptions, Decision};
pub use gate::{Event, Gate, GateOptions, Message, Mode};
