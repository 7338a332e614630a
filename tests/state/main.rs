//! What state does, as a user of the library sees it.

#[macro_use]
mod site;

mod catalog;
mod compaction;
mod evolution;
mod keyed;
mod model;
mod operator;
mod refusals;
mod rescale;
mod resources;
mod reuse;
mod spills;
mod timers;
mod ttl;
