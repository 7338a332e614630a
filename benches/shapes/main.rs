//! Times each shape of state and of job at one size and at ten times that size.
//!
//!     cargo bench --bench shapes [-- FILTER...]
//!
//! A case starts an empty job on the model of S3, and works from one thread with a checkpoint every
//! 200 ms. After a last checkpoint it drops the job, restores it with no local files, and checks a
//! sample of the state. A filter selects the cases that have it in their name.
//!
//! "Total" is the work and the last checkpoint. A commit lasts from the barrier until the checkpoint
//! is complete at all backends; of fewer than 100, p99 is the slowest. A ratio of 10 is linear.

mod cluster;
mod driver;
mod report;
mod shapes;
#[allow(dead_code, unused_imports, reason = "this needs only a part of it, and not its tests")]
#[path = "../../src/bin/tidelog/bench/storage.rs"]
mod storage;

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use cluster::Layout;
use driver::{Figures, Shape};
use report::Cost;
use shapes::{Expiring, Maps, Timers, blobs, numbers};

/// How long a case of several writers takes. Flat out, its commits would only wait for a core.
const PACED: Duration = Duration::from_secs(5);

struct Case {
    name: &'static str,
    /// The smaller size, in entries.
    size: u64,
    cost: Cost,
    measure: Box<dyn Fn(u64) -> Result<Figures>>,
}

/// At the larger size, only the values of 10 KiB and 1 MiB are meant to exceed the memory budget.
fn cases() -> Vec<Case> {
    use Cost::{Bytes, Commit, Operation};
    let one = Layout::backends(1);
    vec![
        case("u64 keys", 400_000, Operation, one, numbers::<u64>()),
        case("string keys of 24 B", 300_000, Operation, one, numbers::<str>()),
        case("values of 10 B", 400_000, Operation, one, blobs(10)),
        case("values of 10 KiB", 6_000, Bytes(10 << 10), one, blobs(10 << 10)),
        case("values of 1 MiB", 60, Bytes(1 << 20), one, blobs(1 << 20)),
        case("maps of 8 entries", 400_000, Operation, one, Maps { len: 8 }),
        case("one large map", 200_000, Operation, one, Maps { len: u64::MAX }),
        case("timers", 200_000, Operation, one, Timers),
        case("TTL with a sweep", 150_000, Operation, one, Expiring),
        case("64 backends", 400_000, Operation, Layout::backends(64), numbers::<u64>()),
        case("8 writers", 100_000, Commit, Layout::writers(8), numbers::<u64>()),
        case("64 writers", 100_000, Commit, Layout::writers(64), numbers::<u64>()),
    ]
}

fn case(name: &'static str, size: u64, cost: Cost, layout: Layout, shape: impl Shape) -> Case {
    let pace = matches!(cost, Cost::Commit).then_some(PACED);
    let measure = Box::new(move |size| driver::measure(&shape, layout, pace, size));
    Case { name, size, cost, measure }
}

fn main() -> Result<()> {
    // Cargo adds `--bench`.
    let filters: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with("--")).collect();
    let mut cases = cases();
    cases.retain(|case| filters.is_empty() || filters.iter().any(|part| case.name.contains(part)));
    ensure!(!cases.is_empty(), "no case has any of {filters:?} in its name");

    report::header();
    for Case { name, size, cost, measure } in cases {
        let mut smaller = None;
        for size in [size, 10 * size] {
            let figures = measure(size).with_context(|| format!("{name}, at size {size}"))?;
            report::row(name, size, cost, &figures, smaller.as_ref());
            smaller = Some(figures);
        }
    }
    Ok(())
}
