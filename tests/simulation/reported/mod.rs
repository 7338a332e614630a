//! Faults that were reported against other systems, each staged from the description of its fix.

mod collecting;
mod failover;
mod replay;
mod sharing;
