//! The metrics in Prometheus's text format.

use super::watched::{QUANTILES, Spread, Watched};
use crate::metrics::{COUNTERS, GAUGES, MEASURES, Measure, Metric};

pub(super) fn text(job: &Watched) -> String {
    let (stats, history) = (job.process.get_stats(), job.history());
    let labels = job.labels.each_ref().map(|(name, value)| format!("{name}=\"{}\"", escape(value)));
    let (labels, mut text) = (labels.join(","), String::new());
    let heading = |name, help, kind| format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
    for (kind, metrics) in [("counter", COUNTERS), ("gauge", GAUGES)] {
        for &Metric { name, help, read } in metrics {
            text += &heading(name, help, kind);
            text += &format!("{name}{{{labels}}} {}\n", read(&stats));
        }
    }
    for (measure @ &Measure { name, help, .. }, sum) in MEASURES.iter().zip(history.sums) {
        text += &heading(name, help, "summary");
        let spread = Spread::of(measure, &history);
        for quantile in QUANTILES {
            let value = spread.quantile(quantile);
            text += &format!("{name}{{{labels},quantile=\"{quantile}\"}} {value}\n");
        }
        text += &format!("{name}_sum{{{labels}}} {sum}\n");
        text += &format!("{name}_count{{{labels}}} {}\n", history.completed);
    }
    text
}

fn escape(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
