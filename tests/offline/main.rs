//! Savepoints, starting from them, the offline tools, and what damage does to all of these.

mod bucket;
#[cfg(feature = "cli")]
mod commands;
mod damage;
mod dump;
mod editor;
mod fixtures;
mod fleet;
mod growth;
mod local_recovery;
mod savepoints;
mod starting;
mod workload;

use tidelog::{ErrorKind, Result};

/// The message of a failure that must be of this kind.
#[track_caller]
fn failure<T>(result: Result<T>, kind: ErrorKind) -> String {
    let Err(error) = result else { panic!("it succeeded, and should have failed as {kind:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    error.to_string()
}
