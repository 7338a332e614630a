//! The flags that spread the job over threads and processes.

use std::time::Duration;

use clap::error::ErrorKind;
use clap::value_parser;
use tidelog::timely::{Cluster, Runner};

use super::words::SPLITS;
use crate::args;

#[derive(clap::Args)]
pub struct WorkerArgs {
    /// Threads in this process, the same in all; it may differ from the last run
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=SPLITS as i64))]
    pub workers: u32,
    /// The address of each process of a cluster, the same list in all
    #[arg(long, value_name = "A:P,B:P", value_delimiter = ',', requires_all = ["process", "location"])]
    hosts: Vec<String>,
    /// Which of those this process is, from 0
    #[arg(long, value_name = "I", requires = "hosts")]
    process: Option<usize>,
    /// How long another process may be silent before this one gives up
    #[arg(long, value_name = "D", default_value = "10s", value_parser = args::interval, requires = "hosts")]
    peer_timeout: Duration,
}

impl WorkerArgs {
    /// What clap cannot check flag by flag.
    pub fn check(&self) -> Result<(), clap::Error> {
        let (hosts, workers) = (self.hosts.len(), self.workers);
        let problem = match self.process {
            Some(process) if process >= hosts => {
                format!("--process is {process}, and --hosts has only 0 to {}", hosts - 1)
            }
            _ if hosts as u64 * u64::from(workers) > SPLITS => {
                format!(
                    "{hosts} --hosts with {workers} --workers each are more than {SPLITS} workers"
                )
            }
            _ => return Ok(()),
        };
        Err(clap::Error::raw(ErrorKind::ValueValidation, problem + "\n"))
    }

    /// All processes of a cluster must have the same `input`.
    pub fn apply<'a>(&self, runner: Runner<'a>, input: String) -> Runner<'a> {
        let runner = runner.workers(self.workers);
        let Some(process) = self.process else { return runner };
        let cluster = Cluster::new(&self.hosts, process).peer_timeout(self.peer_timeout);
        runner.cluster(cluster.signature(input))
    }

    pub fn is_first_of_process(&self, worker: u32) -> bool {
        worker.is_multiple_of(self.workers)
    }
}
