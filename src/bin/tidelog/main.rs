//! The `tidelog` command. It uses only the library's public API.

mod args;
mod bench;
mod offline;
mod run;
mod signals;
mod tune;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tidelog::ErrorKind;

/// It reuses large buffers, where glibc would have to map each anew to keep to the memory budget.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A changelog state backend for stream processors.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 done, 1 failed, 2 wrong usage, 3 fenced by a newer run."
)]
struct Cli {
    /// Log what happens in the background
    #[arg(short, long, global = true)]
    verbose: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Count words, exactly once from input to output
    Run(Box<run::Args>),
    /// Measure checkpoint latency, throughput and restore time in one scenario
    Bench(bench::Args),
    /// Measure a workload, and recommend a materialization interval
    Tune(tune::Args),
    #[command(flatten)]
    Offline(offline::Command),
}

fn main() -> ExitCode {
    // In milliseconds. With the default of a second, buffers that come and go hold far more memory
    // than is in use; with none, each costs its page faults again.
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 100);
    // Huge pages would bloat mimalloc's heap, so it is built without them. It then turns them off
    // for the whole process, and the working set is a quarter slower.
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_thp_disable(false);
    let Cli { verbose, command } = Cli::parse();
    args::log_to_stderr(verbose);
    let outcome = match command {
        Command::Run(args) => run::main(*args),
        Command::Bench(args) => bench::main(args),
        Command::Tune(args) => tune::main(args),
        Command::Offline(command) => offline::main(command),
    };
    let Err(failure) = outcome else { return ExitCode::SUCCESS };
    eprintln!("tidelog: {failure:#}");
    let kind = failure.downcast_ref::<tidelog::Error>().map(tidelog::Error::kind);
    ExitCode::from(if kind == Some(ErrorKind::Fenced) { 3 } else { 1 })
}
