//! What a recorder of the `metrics` crate is given.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use metrics::{Counter, Gauge, Histogram, HistogramFn, Key, KeyName, Metadata, SharedString, Unit};
use tidelog::{Location, Result, block_on};

use crate::{in_memory, job, run, until};

/// By name and location. A histogram's cell counts its values.
#[derive(Default)]
struct Cells(Mutex<BTreeMap<(String, String), Arc<AtomicU64>>>);

impl Cells {
    fn cell(&self, key: &Key) -> Arc<AtomicU64> {
        let location = key.labels().find(|label| label.key() == "location").unwrap();
        let place = (key.name().to_owned(), location.value().to_owned());
        self.0.lock().unwrap().entry(place).or_default().clone()
    }

    fn get(&self, name: &str, location: &Location) -> u64 {
        let place = (format!("tidelog_{name}"), location.to_string());
        self.0.lock().unwrap()[&place].load(Ordering::Acquire)
    }
}

struct Tally(Arc<AtomicU64>);

impl HistogramFn for Tally {
    fn record(&self, _: f64) {
        self.0.fetch_add(1, Ordering::Release);
    }
}

impl metrics::Recorder for Cells {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.cell(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.cell(key))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(Arc::new(Tally(self.cell(key))))
    }
}

#[test]
fn jobs_stay_apart_and_counters_go_on_when_one_is_opened_again() -> Result<()> {
    let (cells, first, second) = (Cells::default(), in_memory("first"), in_memory("second"));
    let _installed = metrics::set_default_local_recorder(&cells);
    let _running = block_on(run(job(&first), 2))?;
    for count in [4, 3] {
        let (job, _backend) = block_on(run(job(&second), count))?;
        block_on(job.close())?;
    }
    assert_eq!(cells.get("checkpoints_completed_total", &second), 7);
    assert_eq!(cells.get("checkpoint_duration_seconds", &second), 7);
    until(|| cells.get("checkpoints_completed_total", &first) == 2);
    Ok(())
}

#[test]
fn a_fenced_job_says_so_as_it_stops() -> Result<()> {
    let (cells, location) = (Cells::default(), in_memory("job"));
    let _old = metrics::with_local_recorder(&cells, || block_on(run(job(&location), 1)))?;
    assert_eq!(f64::from_bits(cells.get("fenced", &location)), 0.0);
    let _new = block_on(job(&location).open())?;
    until(|| f64::from_bits(cells.get("fenced", &location)) == 1.0);
    Ok(())
}
