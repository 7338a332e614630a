//! Flags that several commands share.

use std::ffi::OsStr;
use std::fs::Permissions;
use std::io::IsTerminal;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::builder::TypedValueParser;
use clap::error::ErrorKind::ValueValidation;
use clap::{Arg, Command, ValueEnum};
use tempfile::TempDir;
use tidelog::store::{File, Fjall, Memory, Sled};
use tidelog::{ByteSize, JobBuilder, Location};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Where state goes that does not fit in memory, and how much does.
#[derive(clap::Args, Clone)]
pub struct StoreArgs {
    /// The local store
    #[arg(long, value_enum, value_name = "NAME", default_value_t = Store::Sled)]
    pub store: Store,
    /// The memory budget, for state, buffers and the store's cache
    #[arg(long, value_name = "SIZE", default_value = "512MiB")]
    pub memory: ByteSize,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Store {
    Sled,
    File,
    Fjall,
    Memory,
}

impl StoreArgs {
    pub fn apply(&self, job: JobBuilder) -> JobBuilder {
        let job = job.memory(self.memory.0);
        match self.store {
            Store::Sled => job.store(Sled),
            Store::File => job.store(File),
            Store::Fjall => job.store(Fjall),
            Store::Memory => job.store(Memory),
        }
    }
}

/// Parses a directory or a URL. Clap's own errors quote the value, which may hold a secret.
#[derive(Clone)]
pub struct LocationParser;

impl TypedValueParser for LocationParser {
    type Value = Location;

    fn parse_ref(
        &self,
        _: &Command,
        _: Option<&Arg>,
        text: &OsStr,
    ) -> Result<Location, clap::Error> {
        let location = text.to_str().map_or_else(|| Path::new(text).into(), Location::from);
        let usage_error = |cause| clap::Error::raw(ValueValidation, format!("{cause}\n"));
        location.check().map(|()| location).map_err(usage_error)
    }
}

/// Creates a temporary directory that only its owner can access, since it holds state or output.
pub fn create_temporary_directory(prefix: &str) -> anyhow::Result<TempDir> {
    let mut builder = tempfile::Builder::new();
    let directory = builder.prefix(prefix).permissions(Permissions::from_mode(0o700)).tempdir();
    directory.context("cannot create a temporary directory")
}

/// Parses `200ms` or `10s`, up to a year.
pub fn duration(text: &str) -> anyhow::Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    ensure!(duration <= Duration::from_secs(366 * 24 * 3600), "it must be at most a year");
    Ok(duration)
}

/// Like [`duration`], for what cannot take no time.
pub fn interval(text: &str) -> anyhow::Result<Duration> {
    let interval = duration(text)?;
    ensure!(interval >= Duration::from_millis(1), "it must be at least 1ms");
    Ok(interval)
}

pub fn log_to_stderr(verbose: bool) {
    let level = if verbose { Level::DEBUG } else { Level::INFO };
    let format = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
    let format = format.with_ansi(std::io::stderr().is_terminal());
    tracing_subscriber::registry()
        .with(format)
        .with(Targets::new().with_target("tidelog", level))
        .init();
}
