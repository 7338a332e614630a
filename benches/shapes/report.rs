//! The Markdown table.

use std::time::Duration;

use crate::driver::Figures;

const COLUMNS: [&str; 11] = [
    "Case",
    "Size",
    "Total, ms",
    "Cost",
    "Commits",
    "Commit p50, ms",
    "p99, ms",
    "Start, ms",
    "Restore, ms",
    "10N/N: cost",
    "10N/N: restore",
];

/// What a case is judged by.
#[derive(Clone, Copy)]
pub enum Cost {
    /// The total time, shown for each operation.
    Operation,
    /// The total time, shown as the throughput of operations that write this many bytes.
    Bytes(u64),
    /// The median commit, of work that is spread over a fixed time.
    Commit,
}

impl Cost {
    fn of(self, figures: &Figures) -> Duration {
        match self {
            Self::Operation | Self::Bytes(_) => figures.total,
            Self::Commit => commit(figures, 50),
        }
    }

    fn show(self, figures: &Figures) -> String {
        let (seconds, operations) = (self.of(figures).as_secs_f64(), figures.operations as f64);
        match self {
            Self::Operation => format!("{:.0} ns/op", seconds * 1e9 / operations),
            Self::Bytes(len) => {
                format!("{:.0} MiB/s", operations * len as f64 / f64::from(1 << 20) / seconds)
            }
            Self::Commit => format!("{:.0} ms/commit", seconds * 1e3),
        }
    }
}

/// By nearest rank.
fn commit(Figures { commits, .. }: &Figures, percentile: usize) -> Duration {
    commits[(commits.len() * percentile).div_ceil(100) - 1]
}

pub fn header() {
    println!("| {} |\n|{}", COLUMNS.join(" | "), "---|".repeat(COLUMNS.len()));
}

/// The ratios are to the `smaller` run of the same case.
pub fn row(name: &str, size: u64, cost: Cost, figures: &Figures, smaller: Option<&Figures>) {
    let ms = |time: Duration| format!("{:.0}", time.as_secs_f64() * 1e3);
    let ratio = |of: &dyn Fn(&Figures) -> Duration| {
        let ratio = smaller.map(|smaller| of(figures).div_duration_f64(of(smaller)));
        ratio.map(|ratio| format!("{ratio:.1}")).unwrap_or_default()
    };
    let cells: [String; COLUMNS.len()] = [
        name.to_owned(),
        size.to_string(),
        ms(figures.total),
        cost.show(figures),
        figures.commits.len().to_string(),
        ms(commit(figures, 50)),
        ms(commit(figures, 99)),
        ms(figures.start),
        ms(figures.restore),
        ratio(&|figures| cost.of(figures)),
        ratio(&|figures| figures.restore),
    ];
    println!("| {} |", cells.join(" | "));
}
