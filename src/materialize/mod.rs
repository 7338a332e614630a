//! The materializer: uploads the trees' tables as snapshots, so that the log can be truncated.

mod scheduler;
mod uploader;

pub(crate) use scheduler::{Inheritance, Request, Scheduler, SchedulerSetup};
pub(crate) use uploader::{Priority, Uploader, describe_version};
