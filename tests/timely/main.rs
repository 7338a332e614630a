//! The timely adapter, through its public API.

#[expect(dead_code, reason = "only its outage is needed here")]
#[path = "../connect/bucket.rs"]
mod bucket;
mod cluster;
mod errors;
mod nexmark;
mod operators;
mod pressure;
mod support;
mod time;
