//! Estimates from table metadata whether a snapshot may fit in a cache.

use std::sync::Arc;

use super::Run;
use crate::format::{Counts, TableMetadata, record};

/// What a value takes in the cache beside its key and its bytes, at least.
const VALUE_OVERHEAD: u64 = 16;

/// Each group has at least the entries of its largest run, less those that any run removes.
pub(crate) fn estimate_min_cache_bytes<'a>(groups: impl Iterator<Item = &'a [Arc<Run>]>) -> u64 {
    let sizes = groups.filter_map(|runs| {
        let largest = runs.iter().max_by_key(|run| run.counts.raw_bytes)?;
        let removals = runs.iter().map(|run| run.counts).sum::<Counts>().removals;
        let tables = largest.tables.iter().map(|table| estimate_table(&table.metadata));
        let (bytes, puts) = (tables.fold(0, u64::saturating_add), largest.counts.puts);
        Some(bytes.checked_div(puts)?.saturating_mul(puts.saturating_sub(removals)))
    });
    sizes.fold(0, u64::saturating_add)
}

fn estimate_table(TableMetadata { last_key, states, .. }: &TableMetadata) -> u64 {
    // The entries of a list or a map share their collection in the cache.
    let shared_len = record::split_key(last_key).0.len() as u64;
    let estimate_state = |&(id, Counts { raw_bytes, puts, .. }): &(_, _)| {
        if record::has_single_values(id) {
            raw_bytes.saturating_add(puts.saturating_mul(VALUE_OVERHEAD))
        } else {
            raw_bytes.saturating_sub(puts.saturating_mul(shared_len))
        }
    };
    states.iter().map(estimate_state).fold(0, u64::saturating_add)
}
