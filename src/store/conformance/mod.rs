//! Checks that a store keeps the contract of [`StateStore`](super::StateStore).
//!
//! ```no_run
//! # use tidelog::store::Memory as MyStore;
//! tidelog::store::conformance::check(&MyStore)?;
//! # Ok::<(), tidelog::Error>(())
//! ```

mod cases;
mod model;
mod readers;

use self::model::Checked;
use super::OpenStore;
use crate::{Error, Result};

type Case = fn(&mut Checked) -> Result<()>;

const CASES: [(&str, Case); 8] = [
    ("prefixes", cases::prefixes),
    ("partitions", cases::partitions),
    ("loads", cases::loads),
    ("wide clears", cases::wide_clears),
    ("random changes", cases::random_changes),
    ("long keys", cases::long_keys),
    ("readers beside a writer", readers::beside_a_writer),
    ("a large value", cases::large_value),
];

/// So little that a store has to use its files.
const MEMORY: u64 = 64 << 10;

/// Compares stores made by `open` with a plain map, each in a temporary directory of its own.
///
/// The cases are seeded. They cover the edges of prefixes and partitions, the longest keys, a value
/// of 64 MiB, wide clears, and readers beside a writer.
///
/// # Errors
///
/// The first difference, or the store's first error, after the name of the case.
pub fn check(open: &dyn OpenStore) -> Result<()> {
    CASES.iter().try_for_each(|(name, case)| {
        let directory = tempfile::tempdir().map_err(|e| Error::local(&std::env::temp_dir(), e))?;
        open.open(directory.path(), MEMORY)
            .and_then(|store| case(&mut Checked::new(store)))
            .map_err(|error| error.context(name))
    })
}
