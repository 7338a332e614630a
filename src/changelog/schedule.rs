//! Decides when write batches are uploaded ahead of a barrier, so that the barrier finds few bytes
//! that are not in flight. No I/O.
//!
//! Barriers usually come at a steady interval. The backends keep their changes, which collapse
//! meanwhile, until the upload of those would last until the next barrier. So objects are large
//! early in an interval, and shrink towards its end. `design/changelog.md` has the reasons.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::upload_model::UploadModel;

const MIB: f64 = (1 << 20) as f64;
/// The request budget that does not depend on the log's bytes.
const BASE_REQUESTS_PER_SECOND: f64 = 10.0;
/// The log's share of the request budget. The rest is left for snapshots.
const LOG_SHARE: f64 = 0.9;
/// The credit stays within this many requests of zero.
const MAX_CREDIT: f64 = 16.0;

/// Seconds to compress a byte of write batches.
const ENCODE_SECONDS: f64 = 2.5e-9;
/// An early object starts this many times its compression and transfer ahead of the barrier.
const LEAD_FACTOR: f64 = 1.5;
/// It starts earlier by this share of the latency too, since latencies vary.
const LEAD_MARGIN: f64 = 0.3;
/// The slower of two simultaneous requests exceeds the median latency by about this share. A request
/// that saves less time, or starts closer to the barrier, would delay the commit.
const REQUEST_PENALTY: f64 = 0.2;
/// A smaller object is never worth a request.
const MIN_OBJECT_LEN: f64 = (128 << 10) as f64;
const INTERVAL_COUNT: usize = 8;

/// All lengths are those of write batches, before compression.
pub(super) struct UploadSchedule {
    pub model: UploadModel,
    requests_per_stored_byte: f64,
    max_object_len: f64,
    /// What the backends have written since the last request, and is in no segment.
    unsent_len: usize,
    /// The requests that the budget has left at `credited_at`.
    credit: f64,
    credited_at: Instant,
    intervals: VecDeque<Duration>,
    last_barrier: Option<Instant>,
    expected_barrier: Option<Instant>,
}

impl UploadSchedule {
    pub fn new(now: Instant, requests_per_mib: u32, max_object_len: usize) -> Self {
        Self {
            model: UploadModel::new(0.0),
            requests_per_stored_byte: LOG_SHARE * f64::from(requests_per_mib) / MIB,
            max_object_len: max_object_len as f64,
            unsent_len: 0,
            credit: MAX_CREDIT,
            credited_at: now,
            intervals: VecDeque::new(),
            last_barrier: None,
            expected_barrier: None,
        }
    }

    /// Counts `len` more bytes in the write buffers, and says whether all of them should be uploaded
    /// now.
    pub fn record_writes(&mut self, now: Instant, len: usize) -> bool {
        self.add_credit(now, 0.0);
        self.unsent_len += len;
        let unsent_len = self.unsent_len as f64;
        let is_due = self.unsent_len >= self.get_min_object_len()
            && match self.get_seconds_to_barrier(now) {
                Some(seconds) => {
                    let latest = REQUEST_PENALTY * self.model.latency;
                    (latest..self.get_lead_seconds(unsent_len)).contains(&seconds)
                }
                // The barrier may come at any time, so the log is streamed.
                None => unsent_len >= self.get_break_even_len(),
            };
        if is_due {
            self.unsent_len = 0;
        }
        is_due
    }

    /// Counts the request for a segment of `len` bytes.
    pub fn record_segment(&mut self, now: Instant, len: usize) {
        self.unsent_len = self.unsent_len.saturating_sub(len);
        let earned = len as f64 * self.model.stored_ratio * self.requests_per_stored_byte;
        self.add_credit(now, earned - 1.0);
    }

    pub fn record_barrier(&mut self, at: Instant) {
        self.intervals.truncate(INTERVAL_COUNT - 1);
        if let Some(last) = self.last_barrier.replace(at) {
            self.intervals.push_front(at - last);
        }
        let mut sorted = Vec::from(self.intervals.clone());
        sorted.sort_unstable();
        // The lower quartile, since a barrier that is early costs more than one that is late.
        let interval = sorted.get(sorted.len().saturating_sub(1) / 4);
        self.expected_barrier = interval.and_then(|&interval| at.checked_add(interval));
    }

    /// Whether a full write buffer may keep growing, since it will be requested in time.
    pub fn may_hold_buffers(&self, now: Instant) -> bool {
        self.get_seconds_to_barrier(now).is_some()
    }

    /// Returns `None` if no barrier is expected, or it is overdue.
    fn get_seconds_to_barrier(&self, now: Instant) -> Option<f64> {
        Some(self.expected_barrier?.checked_duration_since(now)?.as_secs_f64())
    }

    /// Returns how long before the barrier an upload of `len` bytes has to start. Bytes beyond the
    /// first object are transferred in parallel, and add only their compression.
    fn get_lead_seconds(&self, len: f64) -> f64 {
        let first_len = len.min(self.max_object_len);
        LEAD_MARGIN * self.model.latency
            + LEAD_FACTOR * first_len * self.get_seconds_per_byte()
            + (len - first_len) * ENCODE_SECONDS
    }

    fn get_seconds_per_byte(&self) -> f64 {
        ENCODE_SECONDS + self.model.transfer * self.model.stored_ratio
    }

    /// Returns the length below which no object is sent ahead of a barrier. It rises as the credit
    /// falls, and without credit each object earns its own request.
    pub fn get_min_object_len(&self) -> usize {
        let useful_len = REQUEST_PENALTY * self.model.latency / self.get_seconds_per_byte();
        let affordable_len = self.get_break_even_len() * (1.0 - self.credit / MAX_CREDIT);
        useful_len.max(affordable_len).min(self.max_object_len).max(MIN_OBJECT_LEN) as usize
    }

    /// Returns the length of an object that earns one request, or else that of a full object.
    fn get_break_even_len(&self) -> f64 {
        (self.requests_per_stored_byte * self.model.stored_ratio).recip().min(self.max_object_len)
    }

    fn add_credit(&mut self, now: Instant, request_count: f64) {
        let seconds = (now - self.credited_at).as_secs_f64();
        let earned = request_count + seconds * BASE_REQUESTS_PER_SECOND * LOG_SHARE;
        self.credit = (self.credit + earned).clamp(-MAX_CREDIT, MAX_CREDIT);
        self.credited_at = self.credited_at.max(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECONDS: u64 = 60;

    struct Outcome {
        requests_per_second: f64,
        /// What the median barrier found unsent.
        barrier_mib: f64,
    }

    /// Writes `mib_per_s`, of which half is stored, to a store with a latency of 30 ms. The barriers
    /// come at `intervals_ms` in turn.
    fn simulate(requests_per_mib: u32, mib_per_s: f64, intervals_ms: &[u64]) -> Outcome {
        let (start, mut intervals_ms) = (Instant::now(), intervals_ms.iter().cycle());
        let mut schedule = UploadSchedule::new(start, requests_per_mib, 8 << 20);
        schedule.model = UploadModel::new(0.03);
        let (mut buffered_len, mut request_count, mut barrier_lens) = (0, 0, Vec::new());
        let (mut barrier_ms, written_len) = (0, (mib_per_s * MIB / 1000.0) as usize);
        for ms in 0..SECONDS * 1000 {
            let now = start + Duration::from_millis(ms);
            buffered_len += written_len;
            if ms == barrier_ms {
                barrier_ms += intervals_ms.next().unwrap();
                barrier_lens.push(buffered_len);
                schedule.record_barrier(now);
            } else if !schedule.record_writes(now, written_len) && buffered_len < 8 << 20 {
                continue;
            }
            schedule.record_segment(now, std::mem::take(&mut buffered_len));
            request_count += 1;
        }
        barrier_lens.sort_unstable();
        Outcome {
            requests_per_second: f64::from(request_count) / SECONDS as f64,
            barrier_mib: barrier_lens[barrier_lens.len() / 2] as f64 / MIB,
        }
    }

    #[test]
    fn a_barrier_finds_about_one_mib_at_any_rate_within_the_request_budget() {
        for mib_per_s in [1.0, 5.0, 10.0, 20.0, 45.0, 90.0] {
            for interval_ms in [100, 200, 500, 1000] {
                let Outcome { requests_per_second, barrier_mib } =
                    simulate(1, mib_per_s, &[interval_ms]);
                let case = format!("{mib_per_s} MiB/s, every {interval_ms} ms");
                assert!(barrier_mib < 1.6, "{case}: {barrier_mib} MiB");
                let max_requests = 10.0 + mib_per_s / 2.0;
                assert!(requests_per_second <= max_requests, "{case}: {requests_per_second}");
            }
        }
    }

    #[test]
    fn irregular_barriers_find_less_than_an_object_that_earns_its_request() {
        let outcome = simulate(1, 45.0, &[90, 710, 230, 1300, 50, 420, 170]);
        assert!(outcome.barrier_mib < 2.3 && outcome.requests_per_second <= 32.5);
    }

    #[test]
    fn a_small_log_gets_one_request_for_each_barrier() {
        assert_eq!(simulate(1, 0.5, &[1000]).requests_per_second, 1.0);
    }

    #[test]
    fn more_requests_for_each_mib_leave_less_to_a_barrier() {
        let [none, one, eight] = [0, 1, 8].map(|count| simulate(count, 45.0, &[100, 130, 270]));
        assert!(none.barrier_mib > one.barrier_mib && one.barrier_mib > eight.barrier_mib);
        assert!(none.requests_per_second <= 10.0);
    }
}
