use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use crate::options::{check_duration, within};
use crate::{MAX_OPERATOR_STATE_BYTES, Result};

/// When a [`Gate`](super::Gate) has its operator cut. It may differ from one run to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// After the records ahead of the barrier on all inputs, holding back those behind it. Exactly
    /// once, and as slow as the queues are long.
    #[default]
    Aligned,
    /// At the same moment, but holding nothing back. A restore may repeat records.
    AtLeastOnce,
    /// As soon as the first barrier arrives. The records that it overtakes on any input are stored
    /// with the checkpoint, and replayed after a restore. Exactly once.
    Unaligned,
    /// Aligned, but unaligned if that is not over this long after the first barrier arrived.
    UnalignedAfter(#[serde(with = "humantime_serde")] Duration),
}

impl Mode {
    /// How long a barrier waits before it overtakes records, if it ever does.
    pub(super) fn alignment_timeout(self) -> Option<Duration> {
        match self {
            Self::Aligned | Self::AtLeastOnce => None,
            Self::Unaligned => Some(Duration::ZERO),
            Self::UnalignedAfter(timeout) => Some(timeout),
        }
    }
}

/// A [`Gate`](super::Gate)'s settings. They can be loaded with serde, and an unknown key is refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct GateOptions {
    /// Default aligned.
    pub mode: Mode,
    /// How many records each input may have under way and queued, from 1 to 1,048,576. More
    /// smooths bursts, and makes aligned checkpoints slower and unaligned ones larger.
    /// Default 1,024.
    pub buffer: u32,
    /// A checkpoint is declined if its records in flight at this gate would take more than this,
    /// at most 256 MiB. Each counts as its encoding and 32 bytes. Default 32 MiB.
    #[serde(serialize_with = "crate::options::exact_size")]
    pub max_in_flight: ByteSize,
}

impl Default for GateOptions {
    fn default() -> Self {
        Self::new(Mode::default())
    }
}

impl GateOptions {
    /// The defaults, with this mode.
    pub fn new(mode: Mode) -> Self {
        Self { mode, buffer: 1024, max_in_flight: ByteSize::mib(32) }
    }

    /// Refuses values out of range. Call it before opening the job, which fences the running one.
    pub fn check(&self) -> Result<()> {
        if let Mode::UnalignedAfter(timeout) = self.mode {
            check_duration("unaligned_after", timeout)?;
        }
        within("buffer", self.buffer, 1, 1 << 20)?;
        let most = ByteSize(MAX_OPERATOR_STATE_BYTES as u64);
        within("max_in_flight", self.max_in_flight, ByteSize(1), most)
    }
}
