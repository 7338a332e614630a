//! The commands that work on a location from outside: `inspect`, `verify`, `dump`, `savepoint`
//! and `gc`.

mod dump;
mod inspect;

use std::io::{self, Write};

use anyhow::{Result, ensure};
use tidelog::offline::{self, Sweep};
use tidelog::{ByteSize, Location, block_on};

use crate::args::LocationParser;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the checkpoints or the savepoint at a location: operators, states, sizes, log to replay
    Inspect {
        /// A directory or a URL (s3://, gs://, az://, file://)
        #[arg(value_parser = LocationParser)]
        location: Location,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Read and check all that the retained checkpoints or a savepoint need
    Verify {
        /// A directory or a URL (s3://, gs://, az://, file://)
        #[arg(value_parser = LocationParser)]
        location: Location,
    },
    /// Print the state of the newest checkpoint or a savepoint as JSON Lines
    Dump(dump::Args),
    /// Write the newest checkpoint as a savepoint, whether or not the job runs
    Savepoint {
        /// A job's directory or URL, or a savepoint to copy
        #[arg(value_parser = LocationParser)]
        location: Location,
        /// Where to write it, which must not hold a job or a savepoint
        #[arg(value_parser = LocationParser)]
        target: Location,
    },
    /// Delete what no retained checkpoint needs, whether or not the job runs
    Gc {
        /// A directory or a URL (s3://, gs://, az://, file://)
        #[arg(value_parser = LocationParser)]
        location: Location,
        /// List the objects, and delete nothing
        #[arg(long)]
        dry_run: bool,
    },
}

pub fn main(command: Command) -> Result<()> {
    match command {
        Command::Inspect { location, json } => {
            let found = block_on(offline::inspect(location))?;
            print(|out| match json {
                true => writeln!(out, "{}", serde_json::to_string(&found)?),
                false => inspect::write(out, &found),
            })
        }
        Command::Verify { location } => verify(location),
        Command::Dump(args) => dump::main(args),
        Command::Savepoint { location, target } => {
            let saved = block_on(offline::savepoint(location, &target))?;
            let (entries, size) = (saved.entries, ByteSize(saved.bytes));
            let checkpoint = saved.checkpoint;
            print(|out| writeln!(out, "{target}: {checkpoint}, {entries} keyed entries, {size}"))
        }
        Command::Gc { location, dry_run } => gc(location, dry_run),
    }
}

fn verify(location: Location) -> Result<()> {
    let found = block_on(offline::verify(&location))?;
    print(|out| found.damage.iter().try_for_each(|damage| writeln!(out, "{damage}")))?;
    ensure!(
        found.damage.is_empty(),
        "{location}: {} missing or corrupt: put back a good copy, or start from a savepoint",
        count(found.damage.len() as u64, "object")
    );
    let checkpoints = count(found.checkpoints.len() as u64, "checkpoint");
    let (objects, size) = (count(found.objects, "data object"), ByteSize(found.bytes));
    print(|out| writeln!(out, "ok: {checkpoints}, {objects}, {size}"))
}

fn gc(location: Location, dry_run: bool) -> Result<()> {
    let found =
        block_on(offline::gc(location, if dry_run { Sweep::DryRun } else { Sweep::Delete }))?;
    let (objects, size) = (count(found.objects.len() as u64, "object"), ByteSize(found.bytes));
    print(|out| {
        if !dry_run {
            return writeln!(out, "deleted {objects}, {size}");
        }
        found.objects.iter().try_for_each(|object| writeln!(out, "{object}"))?;
        writeln!(out, "would delete {objects}, {size}")
    })
}

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    unless_closed(write(&mut io::stdout().lock()))
}

/// A reader that has seen enough, such as `head`, is no error.
fn unless_closed(written: io::Result<()>) -> Result<()> {
    match written {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(cause).context("cannot write to standard output"))
        }
        _ => Ok(()),
    }
}
