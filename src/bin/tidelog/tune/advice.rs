//! From a sweep to a row for each interval, and the choice of one.

use std::time::Duration;

use clap::ValueEnum;
use serde::Serialize;

use super::cost::{self, Prices};
use super::sweep::{Sweep, Trial};
use crate::bench::report::millis;
use crate::bench::scenario::Scenario;

/// A restore that takes 30% longer than expected should still be in time.
const MARGIN: f64 = 1.3;

#[derive(Serialize)]
pub struct Advice {
    pub scenario: String,
    pub max_restore_ms: f64,
    /// False if no interval leaves the margin. The one with the quickest restore is then chosen.
    pub meets_target: bool,
    pub materialize_interval_s: f64,
    pub predicted_restore_ms: f64,
    /// A line for a TOML file of options.
    pub configuration: String,
    pub intervals: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    pub materialize_interval_s: f64,
    /// Whether this interval was run. If not, its commit latency is that of the longest that was.
    pub measured: bool,
    pub commit_ms_p50: f64,
    pub commit_ms_p99: f64,
    pub restore_ms: Option<f64>,
    pub predicted_restore_ms: f64,
    pub uploaded_bytes_per_s: u64,
    pub stored_bytes: u64,
    pub monthly_usd: f64,
}

impl Advice {
    pub fn new(scenario: &Scenario, sweep: &Sweep, prices: &Prices, target: Duration) -> Self {
        let (first, last) = (&sweep.trials[0], &sweep.trials[sweep.trials.len() - 1]);
        let row = |interval: Duration, trial: &Trial, predicted, delta: f64| {
            let (seconds, measured) = (interval.as_secs_f64(), interval == trial.interval);
            let cost = cost::steady(
                seconds,
                sweep.state_bytes,
                delta,
                last.pace,
                scenario.store.memory.0,
                prices,
            );
            Row {
                materialize_interval_s: seconds,
                measured,
                commit_ms_p50: millis(trial.commit_p50),
                commit_ms_p99: millis(trial.commit_p99),
                restore_ms: measured.then(|| millis(trial.restore).round()),
                predicted_restore_ms: millis(predicted).round(),
                uploaded_bytes_per_s: cost.uploaded_bytes_per_s as u64,
                stored_bytes: cost.stored_bytes as u64,
                monthly_usd: (cost.monthly_usd * 100.0).round() / 100.0,
            }
        };
        let measured = sweep.trials.iter().map(|t| row(t.interval, t, t.predicted, t.delta_bytes));
        let beyond = sweep.beyond.iter().map(|&(interval, predicted)| {
            row(interval, last, predicted, delta_at(interval, first, last))
        });
        let intervals: Vec<_> = measured.chain(beyond).collect();
        let (chosen, meets_target) = choose(&intervals, millis(target));
        Self {
            scenario: describe(scenario, last.pace.events),
            max_restore_ms: millis(target),
            meets_target,
            materialize_interval_s: chosen.materialize_interval_s,
            predicted_restore_ms: chosen.predicted_restore_ms,
            configuration: format!("materialize_interval = \"{}\"", chosen.interval()),
            intervals,
        }
    }
}

impl Row {
    pub fn interval(&self) -> String {
        humantime::format_duration(Duration::from_secs_f64(self.materialize_interval_s)).to_string()
    }

    fn worst_restore_ms(&self) -> f64 {
        self.restore_ms.unwrap_or(0.0).max(self.predicted_restore_ms)
    }
}

/// A longer interval uploads less, so the longest that restores in time is the best.
fn choose(rows: &[Row], target_ms: f64) -> (&Row, bool) {
    let quickest = rows.iter().min_by(|a, b| a.worst_restore_ms().total_cmp(&b.worst_restore_ms()));
    let longest = rows.iter().rfind(|row| row.worst_restore_ms() * MARGIN <= target_ms);
    (longest.or(quickest).unwrap_or(&rows[0]), longest.is_some())
}

/// Keys are written again, so a delta grows more slowly than its interval: by the power that the
/// trials show.
fn delta_at(interval: Duration, first: &Trial, last: &Trial) -> f64 {
    let power =
        (last.delta_bytes / first.delta_bytes).log(last.interval.div_duration_f64(first.interval));
    let power = if power.is_finite() { power.clamp(0.0, 1.0) } else { 1.0 };
    last.delta_bytes * interval.div_duration_f64(last.interval).powf(power)
}

fn describe(scenario: &Scenario, events_per_s: f64) -> String {
    fn name(value: impl ValueEnum) -> String {
        value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
    let Scenario { keys, interval, .. } = scenario;
    let storage = scenario.checkpoints.as_ref().map_or(name(scenario.storage), ToString::to_string);
    format!(
        "{}, {keys} keys, {events_per_s:.0} events/s, a checkpoint every {interval:?} to {storage}, \
         {} with {}",
        name(scenario.workload),
        name(scenario.store.store),
        scenario.store.memory,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_interval_with_a_margin_is_chosen() {
        let row = |(seconds, restore_ms, predicted_restore_ms): (f64, Option<f64>, f64)| Row {
            materialize_interval_s: seconds,
            measured: restore_ms.is_some(),
            commit_ms_p50: 0.0,
            commit_ms_p99: 0.0,
            restore_ms,
            predicted_restore_ms,
            uploaded_bytes_per_s: 0,
            stored_bytes: 0,
            monthly_usd: 0.0,
        };
        let rows = [
            (1.0, Some(550.0), 400.0),
            (2.0, Some(500.0), 450.0),
            (5.0, Some(900.0), 600.0),
            (10.0, None, 1000.0),
        ]
        .map(row);
        let chosen =
            |target| Some(choose(&rows, target)).map(|(r, met)| (r.materialize_interval_s, met));
        assert_eq!(chosen(1400.0), Some((10.0, true)));
        assert_eq!(chosen(1100.0), Some((2.0, true)));
        assert_eq!(chosen(600.0), Some((2.0, false)));
    }
}
