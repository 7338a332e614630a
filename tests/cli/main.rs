//! The `tidelog` command, as users run it.
#![cfg(unix)]

mod bad_input;
mod cluster;
mod crashes;
mod run;
mod s3;
mod site;
