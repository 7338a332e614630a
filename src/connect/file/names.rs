//! The paths of a file sink's objects, relative to its output.

use crate::connect::{Committed, Pending, Start};

/// The prefix of staged files. Hadoop, Spark and their like skip names that start with `_`.
pub(super) const STAGED: &str = "_staged";
/// The prefix of owner records and commit records.
pub(super) const COMMITS: &str = "_commits";
/// How the names of committed files begin.
pub(super) const PART: &str = "part-";

/// How the names of all files that this run stages begin. Two jobs have the same generations, so
/// the run's id keeps a job apart from the one that it was started from.
pub(super) fn staged_by(start: &Start) -> String {
    format!("{:08}-{:016x}-", start.generation, start.run.generation.id)
}

pub(super) fn staged(start: &Start, number: u64) -> String {
    format!("{}{:05}-{number:08}", staged_by(start), start.subtask.index)
}

pub(super) fn staged_path(name: &str) -> String {
    format!("{STAGED}/{name}")
}

/// It has the form of a staged file, so that the owner discards it if a crash leaves it behind.
pub(super) fn probe_path() -> String {
    staged_path(&format!("{:08}-{:016x}-probe-0", 1, crate::executor::random_id()))
}

/// Returns the name of a staged file, also of a partial one that a local store has left.
pub(super) fn parse_staged(path: &str) -> Option<&str> {
    let name = path.strip_prefix(STAGED)?.strip_prefix('/')?;
    let [generation, run, _, _] = fields(name)?;
    (generation.parse::<u64>().is_ok() && u64::from_str_radix(run, 16).is_ok()).then_some(name)
}

/// An object under [`COMMITS`]. It displays as its path.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Record {
    /// They are numbered densely from 1, and the highest counts.
    Owner(u64),
    /// What the owner with this number has discarded.
    Discarded(u64),
    /// An empty object: the subtask has begun to commit its batches up to this checkpoint.
    Commit { lineage: u64, subtask: u32, checkpoint: u64 },
}

impl Record {
    pub fn parse(path: &str) -> Option<Self> {
        let name = path.strip_prefix(COMMITS)?.strip_prefix('/')?;
        let record = match name.split('-').collect::<Vec<_>>()[..] {
            ["owner", number] => Self::Owner(number.parse().ok()?),
            ["discarded", number] => Self::Discarded(number.parse().ok()?),
            [lineage, subtask, checkpoint] => Self::Commit {
                lineage: u64::from_str_radix(lineage, 16).ok()?,
                subtask: subtask.parse().ok()?,
                checkpoint: checkpoint.parse().ok()?,
            },
            _ => return None,
        };
        (record.to_string() == path).then_some(record)
    }
}

impl std::fmt::Display for Record {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Owner(number) => write!(f, "{COMMITS}/owner-{number:08}"),
            Self::Discarded(number) => write!(f, "{COMMITS}/discarded-{number:08}"),
            Self::Commit { lineage, subtask, checkpoint } => {
                write!(f, "{COMMITS}/{lineage:016x}-{subtask:05}-{checkpoint:012}")
            }
        }
    }
}

pub(super) fn part<T>(batch: &Pending<T>, number: usize) -> String {
    let Pending { checkpoint, lineage, subtask, .. } = batch;
    format!("{PART}{checkpoint:012}-{lineage:016x}-{subtask:05}-{number:05}")
}

pub(super) fn parse_part(path: &str) -> Option<Committed> {
    let [checkpoint, lineage, _, _] = fields(path.strip_prefix(PART)?)?;
    let lineage = u64::from_str_radix(lineage, 16).ok()?;
    Some(Committed { lineage, checkpoint: checkpoint.parse().ok()? })
}

fn fields(name: &str) -> Option<[&str; 4]> {
    name.split('-').collect::<Vec<_>>().try_into().ok()
}
