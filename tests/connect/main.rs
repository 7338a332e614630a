//! The drivers and the file sink, on a paused clock and a bucket that behaves like S3.

mod bucket;
mod sink;
mod source;
