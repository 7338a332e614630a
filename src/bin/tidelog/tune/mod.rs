//! `tidelog tune`: measures a workload at several materialization intervals, and recommends one.

mod advice;
mod cost;
mod fit;
mod report;
mod sweep;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use tidelog::Location;

use crate::args::{self, LocationParser};
use crate::bench::scenario::Scenario;
use advice::Advice;
use cost::Prices;

#[derive(clap::Args)]
pub struct Args {
    /// Fit the workload to the job at this location, which is only read
    #[arg(value_name = "LOCATION", conflicts_with_all = ["workload", "keys"], value_parser = LocationParser)]
    like: Option<Location>,
    #[command(flatten)]
    scenario: Scenario,
    /// The longest restore that is acceptable
    #[arg(long, value_name = "D", default_value = "30s", value_parser = args::interval)]
    max_restore: Duration,
    /// About how long to measure; a longer sweep extrapolates less
    #[arg(long, value_name = "D", default_value = "100s", value_parser = args::interval)]
    duration: Duration,
    #[command(flatten)]
    prices: Prices,
    /// Write a page with the table and plots
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn main(mut args: Args) -> Result<()> {
    let unwritable = |path: &PathBuf| format!("cannot write {}", path.display());
    if let Some(path) = &args.report {
        // Found out now, and without harm to an earlier report.
        let is_new = !path.exists();
        File::options().append(true).create(true).open(path).with_context(|| unwritable(path))?;
        if is_new {
            std::fs::remove_file(path).with_context(|| unwritable(path))?;
        }
    }
    if let Some(location) = &args.like {
        fit::fit(location, &mut args.scenario)?;
    }
    args.scenario.on_storage(|storage| {
        let sweep = sweep::run(&args.scenario, storage, args.duration)?;
        let advice = Advice::new(&args.scenario, &sweep, &args.prices, args.max_restore);
        let text = if args.json { serde_json::to_string(&advice)? } else { report::text(&advice) };
        writeln!(std::io::stdout(), "{text}")?;
        let Some(path) = &args.report else { return Ok(()) };
        std::fs::write(path, report::html(&advice)?).with_context(|| unwritable(path))
    })
}
