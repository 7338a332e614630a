//! The first error in a process, which stops all its threads.

use std::sync::{Arc, OnceLock};

use crate::{Error, Result};

#[derive(Clone, Default)]
pub(super) struct Failure(Arc<OnceLock<Error>>);

impl Failure {
    /// Later errors are mostly consequences of the first, and are dropped.
    pub fn set(&self, cause: Error) {
        let _ = self.0.set(cause);
    }

    /// The value, or else the error is set.
    pub fn note<T>(&self, result: Result<T>) -> Option<T> {
        result.map_err(|cause| self.set(cause)).ok()
    }

    pub fn check(&self) -> Result<()> {
        self.0.get().cloned().map_or(Ok(()), Err)
    }
}
