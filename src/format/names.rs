//! Identifiers, and the one type that builds and parses every path.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::SegmentNumber;

/// One run of a job. The random id keeps apart runs of different jobs, in a local cache or at a
/// location that was emptied and used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Generation {
    pub number: u64,
    pub id: u64,
}

impl Generation {
    pub fn log(self, writer: u32) -> LogId {
        LogId { generation: self, writer }
    }
}

/// One writer in one generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct LogId {
    pub generation: Generation,
    pub writer: u32,
}

/// One of the objects that a snapshot's new blocks were packed into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct PackId {
    pub log: LogId,
    pub snapshot: u64,
    pub part: u32,
}

/// A checkpoint's name. Later checkpoints compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CheckpointName {
    /// The run of the job that took it. Each start or restore begins a higher one.
    pub generation: u64,
    /// The id that the runtime gave it.
    pub id: u64,
}

impl fmt::Display for CheckpointName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "checkpoint {} of generation {}", self.id, self.generation)
    }
}

/// An object at a job's location. It displays as its path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Object {
    Claim(u64),
    Start(u64),
    Segment(LogId, SegmentNumber),
    Manifest(LogId, u64),
    Pack(PackId),
    Savepoint,
}

/// A prefix to list. It displays as its path.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ObjectPrefix {
    Claims,
    Starts,
    Logs,
    Log(LogId),
    AllSnapshots,
    Snapshots(LogId),
}

impl ObjectPrefix {
    /// How many path segments lie between this prefix and the end of an object's path.
    pub fn depth(self) -> usize {
        if matches!(self, Self::Logs | Self::AllSnapshots) { 3 } else { 1 }
    }
}

impl fmt::Display for LogId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08}-{:016x}/{}", self.generation.number, self.generation.id, self.writer)
    }
}

impl fmt::Display for ObjectPrefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Claims => f.write_str("generations"),
            Self::Starts => f.write_str("starts"),
            Self::Logs => f.write_str("log"),
            Self::Log(log) => write!(f, "{}/{log}", Self::Logs),
            Self::AllSnapshots => f.write_str("snapshots"),
            Self::Snapshots(log) => write!(f, "{}/{log}", Self::AllSnapshots),
        }
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Claim(generation) => write!(f, "{}/{generation:08}", ObjectPrefix::Claims),
            Self::Start(generation) => write!(f, "{}/{generation:08}", ObjectPrefix::Starts),
            Self::Segment(log, segment) => write!(f, "{}/{segment:012}", ObjectPrefix::Log(log)),
            Self::Manifest(log, snapshot) => {
                write!(f, "{}/{snapshot:08}.manifest", ObjectPrefix::Snapshots(log))
            }
            Self::Pack(PackId { log, snapshot, part }) => {
                write!(f, "{}/{snapshot:08}.{part}", ObjectPrefix::Snapshots(log))
            }
            Self::Savepoint => f.write_str("savepoint"),
        }
    }
}

impl Object {
    /// The writer that made it, unless it belongs to the whole job.
    pub fn log(&self) -> Option<LogId> {
        match *self {
            Self::Segment(log, _) | Self::Manifest(log, _) | Self::Pack(PackId { log, .. }) => {
                Some(log)
            }
            Self::Claim(_) | Self::Start(_) | Self::Savepoint => None,
        }
    }

    /// `None` for any path that tidelog would not have written, so that such files are left alone.
    pub fn parse(path: &str) -> Option<Self> {
        let object = match path.split('/').collect::<Vec<_>>()[..] {
            ["savepoint"] => Self::Savepoint,
            ["generations", number] => Self::Claim(number.parse().ok()?),
            ["starts", number] => Self::Start(number.parse().ok()?),
            ["log", generation, writer, segment] => {
                Self::Segment(parse_log(generation, writer)?, segment.parse().ok()?)
            }
            ["snapshots", generation, writer, name] => {
                let (log, (snapshot, part)) =
                    (parse_log(generation, writer)?, name.split_once('.')?);
                let snapshot = snapshot.parse().ok()?;
                match part {
                    "manifest" => Self::Manifest(log, snapshot),
                    _ => Self::Pack(PackId { log, snapshot, part: part.parse().ok()? }),
                }
            }
            _ => return None,
        };
        (object.to_string() == path).then_some(object)
    }
}

impl LogId {
    /// The writer whose log or snapshots a directory holds.
    pub fn of_directory(path: &str) -> Option<Self> {
        let (generation, writer) = path.split_once('/')?.1.split_once('/')?;
        let log = parse_log(generation, writer)?;
        let own = [ObjectPrefix::Log(log), ObjectPrefix::Snapshots(log)];
        own.iter().any(|directory| directory.to_string() == path).then_some(log)
    }
}

fn parse_log(generation: &str, writer: &str) -> Option<LogId> {
    let (number, id) = generation.split_once('-')?;
    let id = u64::from_str_radix(id, 16).ok()?;
    Some(Generation { number: number.parse().ok()?, id }.log(writer.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_parse_back_and_strangers_do_not() {
        let log = Generation { number: 3, id: 0xabc }.log(2);
        let pack = PackId { log, snapshot: 7, part: 1 };
        for (object, path) in [
            (Object::Claim(3), "generations/00000003"),
            (Object::Start(3), "starts/00000003"),
            (Object::Segment(log, 9), "log/00000003-0000000000000abc/2/000000000009"),
            (Object::Manifest(log, 7), "snapshots/00000003-0000000000000abc/2/00000007.manifest"),
            (Object::Pack(pack), "snapshots/00000003-0000000000000abc/2/00000007.1"),
        ] {
            assert_eq!(object.to_string(), path);
            assert_eq!(Object::parse(path), Some(object));
            assert_eq!(Object::parse(&format!("{path}.bak")), None);
        }
        assert_eq!(Object::parse("generations/3"), None);
    }
}
