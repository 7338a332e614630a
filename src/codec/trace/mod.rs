//! Learning a type's structure from its `Deserialize`.
//!
//! A type shows itself only by what it asks of a deserializer, and one call takes one path through
//! it. So it is called many times. Each [run](probe) follows a path to one part, learns one thing
//! there, and fails on purpose.
//!
//! A field, a variant or a map's value can be asked for directly, so validation elsewhere cannot
//! hide it. Only a tuple must be given its earlier elements first. For those, and for the
//! [round trips](round_trip), each type is offered [samples] and keeps the ones that it accepts.

mod access;
mod equality;
mod graph;
mod probe;
mod round_trip;
mod samples;

use std::any::type_name;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Schema;
use crate::{Error, Result};
use graph::{Graph, Shape};
use probe::{Finding, Goal, Run};

/// A type stops being offered samples when it has accepted this many.
const ENOUGH_SAMPLES: usize = 32;

/// Samples of recursive types keep growing. One this large is of use only as the first.
const LARGE_SAMPLE: usize = 1024;

pub(super) fn schema_of<T: Serialize + DeserializeOwned>() -> Result<Schema> {
    Ok(trace::<T>()?.schema())
}

/// Returns the schema of a key type, and the number of its sorted sets and floats.
pub(super) fn key_schema_of<T: Serialize + DeserializeOwned>() -> Result<(Schema, u32)> {
    let graph = trace::<T>()?;
    let canonical_parts = equality::count_canonical_parts(&graph).map_err(|cause| {
        Error::invalid(format_args!("the type {} cannot be a key: {cause}", type_name::<T>()))
    })?;
    Ok((graph.schema(), canonical_parts))
}

fn trace<T: Serialize + DeserializeOwned>() -> Result<Graph> {
    let mut tracer = Tracer { graph: Graph::new(), start: |run| drop(run.enter(PhantomData::<T>)) };
    let checked = tracer.trace().and_then(|()| round_trip::check::<T>(&tracer.graph));
    checked.map_err(|cause| {
        Error::invalid(format_args!("the type {} cannot be stored: {cause}", type_name::<T>()))
    })?;
    Ok(tracer.graph)
}

/// Calls a user's code with made-up input. Code that unwraps rejects it by panicking.
fn attempt<T>(call: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(call)).ok()
}

struct Tracer {
    graph: Graph,
    start: fn(Run<'_>),
}

impl Tracer {
    /// Ends, since a program has finitely many types and each gets its first sample once.
    fn trace(&mut self) -> Result<(), String> {
        loop {
            let known = self.graph.progress();
            let mut id = 0;
            while id < self.graph.types.len() {
                self.describe(id)?;
                self.find_parts(id);
                id += 1;
            }
            // Parts are mostly found after the types that are made of them.
            (0..id).rev().for_each(|id| self.offer_samples(id));
            if self.graph.progress() == known {
                return Ok(());
            }
        }
    }

    fn run(&mut self, path: &[usize], goal: Goal<'_>) -> Option<Finding> {
        let mut finding = None;
        let run = Run { graph: &mut self.graph, at: 0, path, goal, finding: &mut finding };
        attempt(|| (self.start)(run));
        finding
    }

    fn describe(&mut self, id: usize) -> Result<(), String> {
        if self.graph.types[id].shape != Shape::Unknown {
            return Ok(());
        }
        let path = self.graph.path(id);
        let shape = match self.run(&path, Goal::Describe) {
            Some(Finding::Shape(shape)) => shape,
            Some(Finding::Fields(names)) => match self.group_aliases(&path, names) {
                Some(fields) => Shape::Struct { fields, by_name: true },
                None => Shape::Struct { fields: ungrouped(names), by_name: false },
            },
            Some(Finding::Variants(names)) => {
                Shape::Enum(self.group_aliases(&path, names).unwrap_or_else(|| ungrouped(names)))
            }
            Some(Finding::Unreadable(cause)) => {
                return Err(format!("{} {cause}", self.graph.place(id)));
            }
            _ => return Ok(()),
        };
        self.graph.types[id].set_shape(shape);
        Ok(())
    }

    /// serde lists aliases among the names, next to each other. Those of one member are parsed to
    /// the same identifier. `None` if a hand-written type does not take names.
    fn group_aliases(&mut self, path: &[usize], names: graph::Names) -> Option<Vec<graph::Names>> {
        let mut identifiers = Vec::new();
        for name in names {
            match self.run(path, Goal::Identify(name))? {
                Finding::Identifier(identifier) => identifiers.push(identifier),
                _ => return None,
            }
        }
        let mut rest = names;
        identifiers.chunk_by(|a, b| a == b).map(|group| rest.split_off(..group.len())).collect()
    }

    fn find_parts(&mut self, id: usize) {
        let this = &self.graph.types[id];
        let mut missing: Vec<_> =
            (0..this.parts.len()).filter(|&slot| this.parts[slot].is_none()).collect();
        if let Shape::Tuple(_) = this.shape {
            // The way to the last element passes all the others.
            missing = Vec::from_iter(missing.pop());
        }
        for slot in missing {
            self.run(&[self.graph.path(id), vec![slot]].concat(), Goal::Reach);
        }
    }

    fn offer_samples(&mut self, id: usize) {
        if self.graph.types[id].samples.len() >= ENOUGH_SAMPLES {
            return;
        }
        let path = self.graph.path(id);
        for sample in samples::candidates(&self.graph, id) {
            let this = &mut self.graph.types[id];
            let selected = this.samples.is_empty()
                || (this.samples.len() < ENOUGH_SAMPLES && sample.len() < LARGE_SAMPLE);
            if selected
                && this.offered.insert(sample.clone())
                && let Some(Finding::Accepted) = self.run(&path, Goal::Offer(&sample))
            {
                self.graph.types[id].samples.push(sample);
            }
        }
    }
}

fn ungrouped(names: graph::Names) -> Vec<graph::Names> {
    names.chunks(1).collect()
}
