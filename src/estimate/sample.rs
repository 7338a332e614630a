//! Measures what a replay costs, by doing its work on a sample of the job's own records.

use super::RestoreEstimator;
use super::meters::CpuTimer;
use crate::Result;
use crate::format::sort::{find_live_records, sort_live_records};
use crate::format::{Compressor, Effort, record};

const FIRST_SAMPLE_BYTES: usize = 256 << 10;
const MAX_SAMPLE_LEN: usize = 512 << 10;
/// Samples are at most this far apart, so that they are under 1% of the log.
const MAX_SAMPLE_GAP: usize = 128 * MAX_SAMPLE_LEN;

/// Takes a sample each time the log has doubled, and later at a fixed distance.
#[derive(Default)]
pub(crate) struct ReplaySampler {
    logged_bytes: usize,
    bytes_since_sample: usize,
}

impl ReplaySampler {
    /// Counts `len` more bytes of log, and says whether a sample is due.
    pub fn is_due_after(&mut self, len: usize) -> bool {
        self.bytes_since_sample += len;
        let is_due =
            self.bytes_since_sample >= self.logged_bytes.clamp(FIRST_SAMPLE_BYTES, MAX_SAMPLE_GAP);
        if is_due {
            self.logged_bytes += std::mem::take(&mut self.bytes_since_sample);
        }
        is_due
    }
}

impl RestoreEstimator {
    /// Sorts, compresses and decompresses the first of one key group's `records`, which are in log order.
    pub fn measure_replay(&self, records: &[u8]) -> Result<()> {
        let sample = record::split_into_blocks(records, MAX_SAMPLE_LEN).next().unwrap_or_default();
        // A very large value would take memory that the budget does not have.
        if sample.len() > 4 * MAX_SAMPLE_LEN {
            return Ok(());
        }
        let (mut stored, mut timer) = (Vec::new(), CpuTimer::start());
        let live = find_live_records(sample);
        let (collapse_seconds, live_count) = (timer.restart(), live.len());
        let sorted = sort_live_records(sample, live);
        let (sort_seconds, mut blocks) = (timer.restart(), Vec::new());
        for block in record::split_into_blocks(&sorted, self.budget.table_block) {
            blocks.push(Compressor::with(|zstd| zstd.append(block, Effort::Normal, &mut stored))?);
        }
        let encode_seconds = timer.restart();
        for block in blocks {
            block.decode_records(&stored[block.offset as usize..][..block.len as usize])?;
        }
        let (decode_seconds, costs) = (timer.restart(), &mut self.lock().costs);
        costs.collapse.add(collapse_seconds, sample.len());
        costs.sort.add(sort_seconds, sorted.len());
        costs.encode.add(encode_seconds, sorted.len());
        costs.records.add(live_count as f64, sorted.len());
        costs.decode.add(decode_seconds, sorted.len());
        Ok(())
    }
}
