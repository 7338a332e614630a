//! The pieces for the author of a runtime.

mod coordinator;
mod crashes;
mod gate;
mod gate_model;
#[path = "../../examples/tokio_pipeline/pipeline.rs"]
mod pipeline;

use std::sync::Arc;

use tidelog::object_store::memory::InMemory;
use tidelog::store::Memory;
use tidelog::{Job, Location, Result};

fn new_location() -> Location {
    Location::from_store(Arc::new(InMemory::new()), "job")
}

async fn open(location: &Location) -> Result<Job> {
    Job::builder(location.clone()).store(Memory).open().await
}
