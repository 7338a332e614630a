use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize, Serializer};

use crate::key_group::check_key_groups;
use crate::{Error, Result};

pub(crate) const DEFAULT_TOLERATED_OUTAGE: Duration = Duration::from_secs(900);

/// A job's settings. They can be loaded with serde: durations read `"10s"`, sizes `"64MiB"`, and
/// an unknown key is refused.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Options {
    /// The directory for the store, which spares a restart the download of the snapshot.
    /// It may be lost at any time, and serves one process at a time. The default is a
    /// temporary directory.
    pub local_folder: Option<PathBuf>,
    /// The memory of this process for working sets, buffers and the store's cache, from 64 KiB to
    /// 256 GiB. Half of it holds state, up to 16 GiB for each backend; what does not fit is read
    /// from the store. Default 512 MiB.
    #[serde(serialize_with = "exact_size")]
    pub memory: ByteSize,
    /// The number of key groups, which limits parallelism and is fixed once a job has a
    /// checkpoint. The default is the job's own, or 128 for a new one.
    pub key_groups: Option<u32>,
    /// How many complete checkpoints stay restorable, from 1 to 1,000. Default 1.
    pub retained_checkpoints: u32,
    /// When to stop waiting for a checkpoint. Its uploads go on. Default 2 minutes.
    #[serde(with = "humantime_serde")]
    pub checkpoint_timeout: Duration,
    /// How long a restore of this process may take. It materializes as late as that allows, and at
    /// least every 10 minutes. A shorter target uploads more. One that cannot be met is reported
    /// once, as a warning. Default 30 seconds.
    #[serde(with = "humantime_serde")]
    pub max_restore: Duration,
    /// A fixed time between materializations, in place of `max_restore`. A shorter one uploads
    /// more, and a longer one leaves more log for a restore to replay. Default none.
    #[serde(with = "humantime_serde")]
    pub materialize_interval: Option<Duration>,
    /// Materializes early when this much stored log has to be replayed. Default 4 GiB.
    #[serde(serialize_with = "exact_size")]
    pub max_log_bytes: ByteSize,
    /// Materializes early when this many log objects have to be replayed. Default 2,000.
    pub max_log_objects: u64,
    /// Trades requests against commit latency, from 0 to 64. To upload changes ahead of a barrier,
    /// the log may make ten requests a second, and this many more for each MiB that it stores.
    /// Default 1.
    pub log_requests_per_mib: u32,
    /// Sends a slow log upload again, which cuts tail latency for at most 14% more requests, and
    /// four at the start. Default on.
    pub hedging: bool,
}

/// A size's own text is rounded, and would load as another.
pub(crate) fn exact_size<S: Serializer>(size: &ByteSize, to: S) -> Result<S::Ok, S::Error> {
    let is_round = size.to_string().parse() == Ok(*size);
    if is_round || !to.is_human_readable() { size.serialize(to) } else { to.serialize_u64(size.0) }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            local_folder: None,
            memory: ByteSize::mib(512),
            key_groups: None,
            retained_checkpoints: 1,
            checkpoint_timeout: Duration::from_secs(120),
            max_restore: Duration::from_secs(30),
            materialize_interval: None,
            max_log_bytes: ByteSize::gib(4),
            max_log_objects: 2000,
            log_requests_per_mib: 1,
            hedging: true,
        }
    }
}

impl Options {
    pub(crate) fn check(&self) -> Result<()> {
        self.key_groups.map_or(Ok(()), check_key_groups)?;
        within("memory", self.memory, ByteSize::kib(64), ByteSize::gib(256))?;
        within("retained_checkpoints", self.retained_checkpoints, 1, 1000)?;
        check_duration("checkpoint_timeout", self.checkpoint_timeout)?;
        check_duration("max_restore", self.max_restore)?;
        self.materialize_interval.map_or(Ok(()), |i| check_duration("materialize_interval", i))?;
        within("max_log_bytes", self.max_log_bytes, ByteSize::kib(1), ByteSize::pib(1))?;
        within("log_requests_per_mib", self.log_requests_per_mib, 0, 64)?;
        within("max_log_objects", self.max_log_objects, 4, 1_000_000)
    }
}

/// The upper bound keeps every deadline within what an `Instant` can hold.
pub(crate) fn check_duration(name: &str, value: Duration) -> Result<()> {
    let ten_years = Duration::from_secs(315_576_000);
    within(name, value, Duration::from_millis(1), ten_years)
}

pub(crate) fn within<T: PartialOrd + std::fmt::Debug>(
    name: &str,
    value: T,
    min: T,
    max: T,
) -> Result<()> {
    if min <= value && value <= max {
        return Ok(());
    }
    Err(Error::invalid(format_args!("{name} is {value:?}, not {min:?} to {max:?}")))
}
