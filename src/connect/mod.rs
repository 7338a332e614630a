//! Sources and sinks that make a job exactly-once from end to end, on any runtime.
//!
//! A connector implements [`Source`] or [`Sink`]. A runtime wraps each subtask's instance in a
//! [`SourceDriver`] or a [`SinkDriver`], which keeps its state, follows checkpoints and recovers.
//! Every call is made on the worker's thread, and none waits for the network.

mod file;
mod sequence;
mod sink;
mod sink_driver;
mod source;
mod start;
mod watermark_limit;

pub use file::FileSink;
pub use sequence::Sequence;
pub use sink::{Committed, Pending, Sink};
pub use sink_driver::SinkDriver;
pub use source::{Polled, Source, SourceDriver};
pub use start::{Start, Task};
pub(crate) use watermark_limit::{DEFAULT_MAX_CLOCK_LEAD, WatermarkLimit};

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

use futures::FutureExt;

use crate::{ErrorKind, PendingCheckpoint, Result};

/// The checkpoints that a connector has taken and whose outcome it has not seen, oldest first.
#[derive(Default)]
struct UnderWay(VecDeque<PendingCheckpoint>);

impl UnderWay {
    /// The newest that has become complete since the last call. One that was aborted changes
    /// nothing: the next complete one stands for it.
    fn newly_complete(&mut self, waker: &Waker) -> Result<Option<u64>> {
        let (mut newest, mut index) = (None, 0);
        while let Some(checkpoint) = self.0.get_mut(index) {
            match checkpoint.poll_unpin(&mut Context::from_waker(waker)) {
                Poll::Pending => index += 1,
                Poll::Ready(Ok(complete)) => {
                    self.0.drain(..=index);
                    (newest, index) = (Some(complete.id()), 0);
                }
                Poll::Ready(Err(error)) if error.kind() == ErrorKind::Aborted => {
                    self.0.remove(index);
                }
                Poll::Ready(Err(error)) => return Err(error),
            }
        }
        Ok(newest)
    }
}
