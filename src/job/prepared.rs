//! A process that has done all that a start needs on this machine, and has not touched the job.

use std::sync::Arc;

use tokio::time::Instant;

use super::lead::Clients;
use super::{Job, JobBuilder, launch};
use crate::dfs::{Dfs, Network};
use crate::executor::Threads;
use crate::lsm::LocalStore;
use crate::process::Process;
use crate::store::LocalDirectory;
use crate::{Access, Result};

/// What can fail on this machine fails here, while the job that is running is unharmed.
pub(crate) struct PreparedJob {
    pub(super) setup: JobBuilder,
    pub(super) resources: Resources,
    /// Whether [`Self::preview`] has checked the checkpoint, so that `open` need not.
    pub(super) is_validated: bool,
    pub(super) threads: Threads,
}

pub(super) struct Resources {
    pub process: Process,
    pub local: LocalDirectory,
    pub store: Arc<LocalStore>,
    pub clients: Clients,
    /// A second client, so that the log shares no connection with anything else.
    pub log_dfs: Dfs,
}

impl PreparedJob {
    pub async fn new(setup: JobBuilder) -> Result<Self> {
        setup.check()?;
        let (process, threads) = Process::start(setup.options.memory.0)?;
        let resources =
            process.executor.run(acquire_resources(process.clone(), setup.clone())).await?;
        Ok(Self { setup, resources, is_validated: false, threads })
    }

    /// Starts or joins a run. As writer 0, it fences the job that is running.
    pub async fn open(self) -> Result<Job> {
        launch::launch(self).await
    }
}

async fn acquire_resources(process: Process, setup: JobBuilder) -> Result<Resources> {
    let started = Instant::now();
    let (path, opener, own_process) =
        (setup.options.local_folder.clone(), setup.store.clone(), process.clone());
    let open_local = move || {
        let local = LocalDirectory::open(path.as_deref())?;
        LocalStore::open(&own_process, &local, opener).map(|store| (local, store))
    };
    let (local, store) = process.executor.compute(open_local).await?;
    let network = Network::new(&process);
    let connect = |location, access| Dfs::connect(&network, location, access);
    let own = connect(&setup.location, Access::Write).await?;
    let log_dfs = connect(&setup.location, Access::Write).await?;
    process.estimator.lock().startup = started.elapsed();
    // A source may be gone once the job has a checkpoint, so that is an error only when it is read.
    let source = match &setup.source {
        Some(source) => {
            source.check()?;
            Some(connect(source, Access::Read).await)
        }
        None => None,
    };
    Ok(Resources { process, local, store, clients: Clients { own, source }, log_dfs })
}
