//! The storage engine: a log-structured merge tree for each backend, whose tables are the snapshot.
//!
//! Write batches gather in the memtable. A flush turns them into one sorted run for each key group,
//! and compaction merges a group's runs. A table is read in place, from the local store or the DFS.

mod cache_size;
mod compaction;
mod flush;
mod local_store;
mod lookup;
mod memtable;
mod merge_iterator;
mod part_cache;
mod remote;
mod spill;
pub(crate) mod table;
mod table_store;
mod tree;
mod version;

pub(crate) use cache_size::estimate_min_cache_bytes;
pub(crate) use compaction::{CompactionKind, Compactor};
pub(crate) use local_store::LocalStore;
pub(crate) use memtable::{Command, Memtable};
pub(crate) use spill::SpillFile;
pub(crate) use table::{Level, RunBuilder, Table};
pub(crate) use table_store::{Destination, TableStore};
pub(crate) use tree::Tree;
pub(crate) use version::{RestoredGroup, RestoredGroups, Run, Version};
