//! Options, the restore target, and the commands that measure.

mod commands;
mod options;
mod target;
