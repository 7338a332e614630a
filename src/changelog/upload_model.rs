//! Predicts how long an upload of the log takes, from the recent ones. No I/O.

use std::collections::VecDeque;
use std::time::Duration;

use crate::estimate::{NOMINAL_TRANSFER, Rate};

const MAX_SAMPLE_COUNT: usize = 256;
/// The nominal transfer rate counts as one sample of this many bytes.
const NOMINAL_SAMPLE_LEN: f64 = (512 << 10) as f64;
/// Fewer large samples than this cannot outweigh the others.
const MIN_LARGE_SAMPLE_COUNT: usize = 5;
/// Stored bytes for each byte of write batches, until an object has been encoded.
const NOMINAL_STORED_RATIO: f64 = 0.5;
/// An upload is hedged when it is slower, against its prediction, than this share of the others.
const HEDGE_QUANTILE: f64 = 0.88;
/// The default for that quantile, while there are fewer than `MIN_HEDGE_SAMPLE_COUNT` samples.
const INITIAL_HEDGE_FACTOR: f64 = 1.5;
const MIN_HEDGE_SAMPLE_COUNT: usize = 8;
const MIN_HEDGE_DELAY: Duration = Duration::from_millis(1);

/// The median upload takes `latency + transfer * stored_len` seconds.
#[derive(Clone, Copy, Debug)]
pub(super) struct UploadModel {
    pub latency: f64,
    pub transfer: f64,
    /// Stored bytes for each byte of write batches.
    pub stored_ratio: f64,
    hedge_factor: f64,
}

impl UploadModel {
    pub fn new(latency: f64) -> Self {
        Self {
            latency,
            transfer: NOMINAL_TRANSFER,
            stored_ratio: NOMINAL_STORED_RATIO,
            hedge_factor: INITIAL_HEDGE_FACTOR,
        }
    }

    /// Returns how long an upload of `stored_len` bytes may take before it is sent again.
    pub fn get_hedge_delay(&self, stored_len: usize) -> Duration {
        let seconds = self.hedge_factor * self.predict_seconds(stored_len as f64);
        Duration::try_from_secs_f64(seconds).unwrap_or_default().max(MIN_HEDGE_DELAY)
    }

    fn predict_seconds(&self, stored_len: f64) -> f64 {
        (self.latency + self.transfer * stored_len).max(1e-6)
    }
}

#[derive(Clone, Copy)]
struct Sample {
    stored_len: f64,
    seconds: f64,
}

/// Fits an [`UploadModel`] with medians, so that a few slow uploads do not move it.
pub(super) struct UploadHistory {
    samples: VecDeque<Sample>,
    stored_ratio: Rate,
    pub model: UploadModel,
}

impl UploadHistory {
    /// `latency` is the duration in seconds of the small requests that the process has made so far.
    pub fn new(latency: f64) -> Self {
        let model = UploadModel::new(latency);
        Self { samples: VecDeque::new(), stored_ratio: Rate::default(), model }
    }

    /// Each sample refits the latency with the last transfer rate, and then the rate with that latency.
    pub fn record_upload(&mut self, batch_len: usize, stored_len: u64, duration: Duration) {
        let (samples, model) = (&mut self.samples, &mut self.model);
        self.stored_ratio.add(stored_len as f64, batch_len);
        model.stored_ratio = self.stored_ratio.or(NOMINAL_STORED_RATIO);
        samples.truncate(MAX_SAMPLE_COUNT - 1);
        samples
            .push_front(Sample { stored_len: stored_len as f64, seconds: duration.as_secs_f64() });

        let median_len = find_quantile(samples.iter().map(|it| (it.stored_len, 1.0)), 0.5);
        let smaller = samples.iter().filter(|it| it.stored_len <= median_len);
        let latencies = smaller.map(|it| (it.seconds - model.transfer * it.stored_len, 1.0));
        model.latency = find_quantile(latencies, 0.5).max(0.0);

        // The error of a sample's rate falls with its length, so the weight is the length's square.
        let large_rank = samples.len().saturating_sub(MIN_LARGE_SAMPLE_COUNT);
        let mut lens = Vec::from_iter(samples.iter().map(|it| it.stored_len));
        let large_len = *lens.select_nth_unstable_by(large_rank, f64::total_cmp).1;
        let get_weight = |len: f64| len.min(large_len.max(NOMINAL_SAMPLE_LEN / 2.0)).powi(2);
        let rates = samples.iter().map(|it| (it.seconds - model.latency, it.stored_len.max(1.0)));
        let rates = rates.map(|(seconds, len)| (seconds / len, get_weight(len)));
        let nominal = (NOMINAL_TRANSFER, NOMINAL_SAMPLE_LEN * NOMINAL_SAMPLE_LEN);
        model.transfer = find_quantile(rates.chain([nominal]), 0.5).max(0.0);

        // A hedged upload ends sooner than it would have, but still past this quantile.
        if samples.len() >= MIN_HEDGE_SAMPLE_COUNT {
            let factors =
                samples.iter().map(|it| it.seconds / model.predict_seconds(it.stored_len));
            model.hedge_factor = find_quantile(factors.map(|it| (it, 1.0)), HEDGE_QUANTILE);
        }
    }
}

/// Returns the smallest value at or below which `quantile` of the weights lie.
fn find_quantile(weighted_values: impl Iterator<Item = (f64, f64)>, quantile: f64) -> f64 {
    let mut sorted = Vec::from_iter(weighted_values);
    sorted.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
    let mut remaining = quantile * sorted.iter().map(|(_, weight)| weight).sum::<f64>();
    let found = sorted.iter().find(|(_, weight)| {
        remaining -= weight;
        remaining <= 0.0
    });
    found.map_or(0.0, |&(value, _)| value)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: f64 = (1 << 20) as f64;

    /// Fits uploads of `lens` in turn, of which one in twenty is five times slower.
    fn fit_model(latency: f64, mib_per_s: f64, lens: &[u64]) -> UploadModel {
        let (mut history, mut random) = (UploadHistory::new(0.01), fastrand::Rng::with_seed(1));
        for (index, &len) in lens.iter().cycle().take(400).enumerate() {
            let jitter = (0.7 + 0.6 * random.f64()) * if index % 20 == 7 { 5.0 } else { 1.0 };
            let seconds = latency * jitter + len as f64 / MIB / mib_per_s;
            history.record_upload(4 * len as usize, len, Duration::from_secs_f64(seconds));
        }
        history.model
    }

    #[test]
    fn the_fit_finds_the_latency_and_the_transfer_rate() {
        let rarely_large = [[500; 15].as_slice(), &[4 << 20]].concat();
        for lens in [&[300 << 10, 1 << 20, 3 << 20], &rarely_large[..]] {
            for (latency, mib_per_s) in [(0.03, 90.0), (0.006, 100.0), (0.1, 2.0), (0.001, 900.0)] {
                let model = fit_model(latency, mib_per_s, lens);
                let ratios = [model.latency / latency, model.transfer * MIB * mib_per_s];
                assert!(ratios.iter().all(|it| (0.85..1.15).contains(it)), "{ratios:?} {model:?}");
                assert!((model.stored_ratio - 0.25).abs() < 1e-9);
            }
        }
    }

    #[test]
    fn a_few_large_uploads_that_span_an_outage_do_not_move_the_fit() {
        let mut history = UploadHistory::new(0.03);
        for (count, len, ms) in [(20, 500, 30), (3, 4 << 20, 30_000), (20, 500, 30)] {
            (0..count).for_each(|_| history.record_upload(0, len, Duration::from_millis(ms)));
        }
        assert_eq!(history.model.transfer, NOMINAL_TRANSFER);
        assert!((0.029..0.031).contains(&history.model.latency));
    }

    #[test]
    fn the_hedge_delay_is_above_most_uploads_of_each_size_and_below_a_straggler() {
        let model = fit_model(0.03, 90.0, &[500, 500, 500, 1 << 20]);
        assert!((34..45).contains(&model.get_hedge_delay(500).as_millis()));
        assert!((128..239).contains(&model.get_hedge_delay(8 << 20).as_millis()));
    }
}
