//! Work on a job's location or a savepoint from outside, whether or not the job runs.
//!
//! Only [`gc()`] writes to the location, and nothing here fences a running job. The futures run on
//! any executor.
//!
//! ```
//! use tidelog::{Job, block_on, offline};
//!
//! # let directory = tempfile::tempdir().unwrap();
//! # let (location, target) = (&directory.path().join("job"), &directory.path().join("savepoint"));
//! # let job = block_on(Job::builder(location).open())?;
//! # block_on(job.backend::<str>("totals"))?.checkpoint(1).wait()?;
//! let saved = block_on(offline::savepoint(location, target))?;
//! assert_eq!(saved.checkpoint.id, 1);
//! assert!(block_on(offline::verify(target))?.damage.is_empty());
//! # Ok::<(), tidelog::Error>(())
//! ```

#[cfg(feature = "json")]
mod dump;
mod editor;
mod gc;
mod inspect;
mod running;
mod savepoint;
mod scan;
mod verify;

#[cfg(all(test, feature = "json"))]
mod tests;

use std::sync::Arc;

#[cfg(feature = "json")]
pub use dump::{Entry, Filter, dump};
pub use editor::Editor;
pub use gc::{Collected, Sweep, gc};
pub use inspect::{CheckpointInfo, Inspection, JobInfo, OperatorInfo, StateInfo, inspect};
pub use savepoint::{Saved, savepoint};
pub use verify::{Verification, verify};

use crate::dfs::{Dfs, Network};
use crate::lsm::{LocalStore, TableStore};
use crate::process::Process;
use crate::store::File;
use crate::store::LocalDirectory;
use crate::{Access, Location, Result};

/// The budget from which the sizes of buffers, requests and [batches](scan::Scan::batch_bytes) follow.
const MEMORY: u64 = 512 << 20;

#[derive(Clone)]
struct Reader {
    dfs: Dfs,
    store: Arc<TableStore>,
}

/// Runs `work` on threads of its own, with a client of `location` and an empty local store.
async fn reading<T, F>(
    memory: u64,
    location: Location,
    work: impl FnOnce(Reader) -> F + Send + 'static,
) -> Result<T>
where
    T: Send + 'static,
    F: Future<Output = Result<T>> + Send,
{
    let (caller, _threads) = Process::start(memory)?;
    let process = caller.clone();
    let task = async move {
        let dfs = Dfs::connect(&Network::new(&process), &location, Access::Read).await?;
        let own_process = process.clone();
        let open_local = move || {
            let local = LocalDirectory::open(None)?;
            let store = LocalStore::open(&own_process, &local, Arc::new(File))?;
            Ok(TableStore::new(&own_process, store, local.get_scratch_directory(), None))
                .map(|it| (local, it))
        };
        let (local, store) = process.executor.compute(open_local).await?;
        let result = work(Reader { dfs, store }).await;
        let remove = move || {
            drop(local);
            result
        };
        process.executor.compute(remove).await
    };
    caller.executor.run(task).await
}
