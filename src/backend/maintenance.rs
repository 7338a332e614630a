//! What a worker does between accesses, after every few kilobytes: send a batch, sweep, clean, and
//! wait if the background is too far behind.

use std::sync::atomic::Ordering;
use std::time::Instant;

use super::{Core, Link};
use crate::Result;
use crate::budget::Budget;
use crate::cache::working_set::Cleaning;
use crate::format::SequenceNumber;
use crate::lsm::Command;

/// Bytes of work between two rounds.
const PERIOD: usize = 4 << 10;
/// Bytes of work between two reports to the upload schedule, whose lock all backends share.
const REPORT_PERIOD: usize = 4 * PERIOD;
/// Entries that TTL cleanup looks at in a round, and in a step of an idle backend. A round follows
/// at most 256 writes, so cleanup outpaces them.
const SWEEP_EFFORT: usize = 512;
const IDLE_SWEEP_EFFORT: usize = 4096;
/// A working set is never pressed below a few of its smallest segments.
const LEAST_ALLOWANCE: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Maintenance {
    /// What the process's budget has been told of the working set.
    pub reported_bytes: usize,
    pub restorable: usize,
    /// Whether there has been a round since the last checkpoint.
    pub has_swept: bool,
    /// The last request for write batches that the backend has seen.
    batch_request_number: u64,
    /// The length of the write buffer at the last report to the upload schedule, and the work since.
    pub reported_buffer_len: usize,
    unreported_work: usize,
    unready_since: Option<Instant>,
    /// Eviction found little that the store has, and pauses until it has this sequence number.
    awaited_flush: SequenceNumber,
}

impl Core {
    #[inline]
    pub(crate) fn run_maintenance_if_due(&mut self) -> Result<()> {
        if self.entries.work < PERIOD { Ok(()) } else { self.run_maintenance() }
    }

    /// After an error `work` stays due, so that every later access fails too.
    #[cold]
    pub(super) fn run_maintenance(&mut self) -> Result<()> {
        self.link.executor.check()?;
        self.scratch.release_large_value();
        self.entries.catch_up()?;
        self.sweep(SWEEP_EFFORT)?;
        self.maintenance.has_swept = true;
        self.maintenance.unreported_work += self.entries.work;
        if self.maintenance.unreported_work >= REPORT_PERIOD {
            self.report_writes();
        }
        self.send_batch_if_due();
        if let Some(sequence) = self.shrink_cache()? {
            self.block_until(|_| self.flushed() >= sequence)?;
            self.shrink_cache()?;
        }
        // The next write may be as large as the last, and the log holds it twice while it is sent.
        self.block_until(|budget| budget.has_room(self.entries.work))?;
        self.entries.work = 0;
        Ok(())
    }

    fn report_writes(&mut self) {
        let len = self.entries.write_buffer.bytes();
        let reported_len = std::mem::replace(&mut self.maintenance.reported_buffer_len, len);
        self.maintenance.unreported_work = 0;
        self.link.signals.report_writes(len.saturating_sub(reported_len));
    }

    fn send_batch_if_due(&mut self) {
        let number = self.link.signals.batch_request_number.load(Ordering::Relaxed);
        let is_requested =
            std::mem::replace(&mut self.maintenance.batch_request_number, number) != number;
        if is_requested || self.is_buffer_full() {
            self.send_batch(is_requested);
        }
    }

    /// A write buffer may outgrow a batch while more of the same keys are likely to come: each write
    /// in place is one that is never compressed, uploaded, flushed or replayed.
    fn is_buffer_full(&mut self) -> bool {
        let (budget, write_buffer) = (&self.link.budget, &mut self.entries.write_buffer);
        if write_buffer.bytes() < budget.get_batch_len() {
            return false;
        }
        let max_held_len = budget.get_max_held_len();
        let hold = write_buffer.bytes() < max_held_len
            && budget.has_margin(write_buffer.bytes())
            && write_buffer.would_collapse_at(max_held_len)
            && self.link.signals.may_hold_buffers();
        write_buffer.is_held |= hold;
        !hold
    }

    pub(super) async fn ready(&mut self) -> Result<()> {
        self.check()?;
        // Ahead of the limits at which a write would block, so that a batch still fits.
        let behind = self.entries.set.bytes() > self.allowance();
        let (awaited, tree) =
            (if behind { self.maintenance.awaited_flush } else { 0 }, &self.entries.tree);
        let Link { executor, budget, metrics, .. } = &*self.link;
        let has_margin = || budget.has_margin(0) && tree.get_flushed() >= awaited;
        // Kept here, since a caller may poll once, drop this, and ask again later.
        if !has_margin() {
            self.maintenance.unready_since.get_or_insert_with(Instant::now);
            executor.until(has_margin).await?;
        }
        if let Some(since) = self.maintenance.unready_since.take() {
            metrics.stats.lock().back_pressure += since.elapsed();
        }
        Ok(())
    }

    pub(super) fn maintain(&mut self) -> Result<bool> {
        self.check()?;
        self.scratch.release_large_value();
        self.entries.catch_up()?;
        // While the background is behind, cleanup would only add to it.
        let more = self.sweep(if self.link.budget.has_room(0) { IDLE_SWEEP_EFFORT } else { 0 })?;
        self.report_writes();
        self.send_batch_if_due();
        self.shrink_cache()?;
        Ok(more)
    }

    /// Brings all changes into the tree, and all tables to this machine, for work that reads them
    /// all.
    pub(crate) fn flush_and_download(&mut self) -> Result<()> {
        let sequence = self.request_flush();
        self.block_until(|_| self.flushed() >= sequence && self.entries.tree.is_local())
    }

    pub(crate) fn flushed(&self) -> SequenceNumber {
        self.entries.tree.get_flushed()
    }

    pub(super) fn request_flush(&mut self) -> SequenceNumber {
        self.send_batch(false);
        self.link.memtable.send(Command::Flush(self.id, self.get_sent_sequence()));
        self.get_sent_sequence()
    }

    /// Returns how large the working set may be.
    pub(super) fn allowance(&mut self) -> usize {
        let bytes = self.entries.set.bytes();
        if bytes != self.maintenance.reported_bytes {
            self.report_cache_size();
        }
        self.link.budget.allowance(bytes).max(LEAST_ALLOWANCE)
    }

    /// Tells the budget the working set's size. One that lacks some state counts as the whole limit.
    pub(super) fn report_cache_size(&mut self) {
        let (budget, set) = (&self.link.budget, &self.entries.set);
        let bytes = set.bytes();
        budget.working.add(bytes);
        budget.working.remove(std::mem::replace(&mut self.maintenance.reported_bytes, bytes));
        let mut restorable = set.live_bytes();
        if set.partial {
            self.entries.tree.mark_read();
            restorable = budget.working.limit;
        }
        budget.restorable.add(restorable);
        budget.restorable.remove(std::mem::replace(&mut self.maintenance.restorable, restorable));
    }

    /// Compacts and evicts, a little at a time while the working set is near its allowance. If it
    /// is far beyond and nothing can go yet, returns the sequence number that the store has to reach.
    fn shrink_cache(&mut self) -> Result<Option<SequenceNumber>> {
        self.entries.set.free_some();
        if self.entries.set.is_worth_compacting() {
            self.entries.set.clean(Cleaning::Gentle, self.flushed())?;
        }
        // Two passes take even records that were in use; the bound is for one that is too large.
        for step in 0..2 * self.entries.set.segments() + 2 {
            let (allowance, flushed) = (self.allowance(), self.flushed());
            let set = &mut self.entries.set;
            let far_beyond = set.bytes() > allowance + allowance / 8;
            if set.bytes() <= allowance || step >= 2 && !far_beyond {
                break;
            }
            if flushed < self.maintenance.awaited_flush {
                return Ok(far_beyond.then_some(self.maintenance.awaited_flush));
            }
            let cleaning = match set.cleaning_for(allowance) {
                // In a tiny set, spare room also makes the segments larger.
                Cleaning::Gentle if far_beyond => Cleaning::Tight,
                cleaning => cleaning,
            };
            if set.clean(cleaning, flushed)? && cleaning == Cleaning::Evicting {
                self.maintenance.awaited_flush = self.request_flush();
            }
        }
        Ok(None)
    }

    fn block_until(&self, condition: impl Fn(&Budget) -> bool) -> Result<()> {
        let Link { executor, budget, metrics, .. } = &*self.link;
        if condition(budget) || executor.inline {
            return executor.check();
        }
        let started = Instant::now();
        let waited = pollster::block_on(executor.until(|| condition(budget)));
        metrics.stats.lock().back_pressure += started.elapsed();
        waited
    }
}
