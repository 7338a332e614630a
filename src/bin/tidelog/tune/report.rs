//! The advice as a table for a terminal, and as a page.

use anyhow::Result;
use serde_json::json;
use tidelog::ByteSize;

use super::advice::{Advice, Row};

const HEADINGS: [&str; 8] = [
    "interval",
    "commit p50",
    "commit p99",
    "worst restore",
    "predicted",
    "uploaded",
    "stored",
    "a month",
];
const LEGEND: &str = "Figures with ~ are extrapolated; the others were measured.";

pub fn text(advice: &Advice) -> String {
    let line =
        |cells: [String; 8]| cells.map(|cell| format!("{cell:>14}")).concat()[6..].to_owned();
    let rows = advice.intervals.iter().map(|row| {
        let chosen = row.materialize_interval_s == advice.materialize_interval_s;
        line(cells(row)) + if chosen { "  <" } else { "" }
    });
    format!(
        "{}\n\n{}\n{}\n\n{LEGEND}\n{}\n\n{}",
        advice.scenario,
        line(HEADINGS.map(str::to_owned)),
        rows.collect::<Vec<_>>().join("\n"),
        verdict(advice),
        advice.configuration,
    )
}

pub fn html(advice: &Advice) -> Result<String> {
    let table: Vec<_> = advice.intervals.iter().map(cells).collect();
    let data = json!({
        "advice": advice, "headings": HEADINGS, "table": table, "legend": LEGEND, "verdict": verdict(advice),
    });
    // A location's name must not be able to end the script.
    let data = serde_json::to_string(&data)?.replace('<', "\\u003c");
    Ok(include_str!("report.html")
        .replace("/* uPlot.css */", include_str!("../../../monitor/assets/uPlot.min.css"))
        .replace("/* uPlot.js */", include_str!("../../../monitor/assets/uPlot.iife.min.js"))
        .replace("/* data */", &data))
}

fn cells(row: &Row) -> [String; 8] {
    let mark = if row.measured { "" } else { "~" };
    [
        row.interval(),
        format!("{mark}{:.1} ms", row.commit_ms_p50),
        format!("{mark}{:.1} ms", row.commit_ms_p99),
        row.restore_ms.map_or("-".to_owned(), seconds),
        format!("~{}", seconds(row.predicted_restore_ms)),
        format!("~{}/s", ByteSize(row.uploaded_bytes_per_s)),
        format!("~{}", ByteSize(row.stored_bytes)),
        format!("~${:.2}", row.monthly_usd),
    ]
}

fn verdict(advice: &Advice) -> String {
    let target = seconds(advice.max_restore_ms);
    let longest = advice.intervals.last().map(|row| row.materialize_interval_s);
    if advice.meets_target && longest == Some(advice.materialize_interval_s) {
        format!("Even the longest of these intervals restores within {target} with 30% to spare:")
    } else if advice.meets_target {
        format!("This is the longest interval that restores within {target} with 30% to spare:")
    } else {
        format!("No interval restores within {target} with 30% to spare. This one comes closest:")
    }
}

fn seconds(millis: f64) -> String {
    format!("{:.2} s", millis / 1000.0)
}
