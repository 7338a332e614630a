//! Hands the table's figures to whichever recorder the `metrics` crate has.

use metrics::{Counter, Gauge, Histogram};
use parking_lot::Mutex;

use super::{COUNTERS, CheckpointRecord, GAUGES, MEASURES, Stats};

/// What tells one job's figures from another's.
pub(crate) type Labels = [(&'static str, String); 2];

pub(crate) struct Facade {
    /// Each with what it has been given. They only get increments, so that they go on rising when
    /// a job is opened again in the same process.
    counters: Mutex<Vec<(Counter, u64)>>,
    gauges: Vec<Gauge>,
    histograms: Vec<Histogram>,
}

impl Facade {
    pub fn register(labels: &Labels) -> Self {
        let counters = COUNTERS.iter().map(|metric| {
            metrics::describe_counter!(metric.name, metric.help);
            (metrics::counter!(metric.name, labels), 0)
        });
        let gauges = GAUGES.iter().map(|metric| {
            metrics::describe_gauge!(metric.name, metric.help);
            metrics::gauge!(metric.name, labels)
        });
        let histograms = MEASURES.iter().map(|measure| {
            metrics::describe_histogram!(measure.name, measure.help);
            metrics::histogram!(measure.name, labels)
        });
        let (gauges, histograms) = (gauges.collect(), histograms.collect());
        Self { counters: Mutex::new(counters.collect()), gauges, histograms }
    }

    /// `stats` is read under the lock, so that an older reading never follows a newer one.
    pub fn publish(&self, stats: impl FnOnce() -> Stats) {
        let mut counters = self.counters.lock();
        let stats = stats();
        for ((counter, given), metric) in counters.iter_mut().zip(COUNTERS) {
            let now = (metric.read)(&stats) as u64;
            counter.increment(now.saturating_sub(std::mem::replace(given, now)));
        }
        self.gauges.iter().zip(GAUGES).for_each(|(gauge, metric)| gauge.set((metric.read)(&stats)));
    }

    pub fn record(&self, completed: &CheckpointRecord) {
        for (histogram, measure) in self.histograms.iter().zip(&MEASURES) {
            histogram.record((measure.read)(completed));
        }
    }
}
