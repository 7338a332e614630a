//! All that the page shows, as one JSON object. Figures go by the names of their metrics.

use std::time::UNIX_EPOCH;

use serde_json::{Map, Value, json};

use super::watched::{QUANTILES, Spread, Watched};
use crate::CheckpointRecord;
use crate::clock::millis;
use crate::metrics::{COUNTERS, GAUGES, MEASURES};

/// How many checkpoints are listed and plotted.
const SHOWN: usize = 300;

pub(super) fn json(job: &Watched) -> String {
    let (stats, history) = (job.process.get_stats(), job.history());
    let metrics = COUNTERS.iter().chain(GAUGES).map(|m| entry(m.name, (m.read)(&stats)));
    let summary = MEASURES.iter().map(|measure| {
        let spread = Spread::of(measure, &history);
        let (quantiles, count) = (QUANTILES.map(|q| spread.quantile(q)), spread.0.len());
        entry(
            measure.name,
            json!({ "count": count, "mean": spread.mean(), "quantiles": quantiles }),
        )
    });
    let latest = |failed| history.records.iter().rfind(|r| r.failure.is_some() == failed).map(row);
    let status = json!({
        "configuration": job.configuration,
        "checkpoint_gap_seconds": job.process.estimator.get_model().checkpoint_gap,
        "stopped": job.process.executor.check().err().map(|cause| cause.to_string()),
        "metrics": Map::from_iter(metrics),
        "latest_completed": latest(false),
        "latest_failed": latest(true),
        "history": Vec::from_iter(history.newest(SHOWN).map(row)),
        "summary": Map::from_iter(summary),
        "log": *job.samples.lock(),
    });
    status.to_string()
}

fn row(record: &CheckpointRecord) -> Value {
    let facts = [
        // As text, since JavaScript would round a large one.
        entry("id", record.id.to_string()),
        entry("time_ms", record.time.duration_since(UNIX_EPOCH).map_or(0, millis)),
        entry("failure", record.failure.clone()),
    ];
    let measures = MEASURES.iter().map(|measure| entry(measure.name, (measure.read)(record)));
    facts.into_iter().chain(measures).collect()
}

fn entry(name: &str, value: impl Into<Value>) -> (String, Value) {
    (name.trim_start_matches("tidelog_").to_owned(), value.into())
}
