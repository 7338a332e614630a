//! Typed access to a savepoint, through a scratch job in a temporary directory.

use std::any::Any;
use std::collections::BTreeMap;
use std::time::Duration;

use super::{Saved, inspect, savepoint};
use crate::codec::Key;
use crate::store::LocalDirectory;
use crate::{Backend, Error, Job, JobBuilder, Location, Result};

/// The scratch job's one checkpoint copies all state, and nothing else waits for it.
const CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// Looks up, repairs or backfills state offline, with the same typed handles as a job.
///
/// The source is never changed: [`save`](Self::save) writes a new savepoint, in which all that was
/// not touched is as it was. State may be larger than memory, and needs room in the temporary
/// directory.
///
/// ```
/// use tidelog::block_on;
/// use tidelog::offline::Editor;
///
/// # let directory = tempfile::tempdir().unwrap();
/// # let target = directory.path();
/// let mut editor = block_on(Editor::empty())?;
/// let backend = block_on(editor.backend::<str>("totals"))?;
/// let total = backend.value::<u64>("total")?;
/// total.set(&mut backend.key("alice"), &10)?;
/// block_on(editor.save(target))?;
///
/// let mut editor = block_on(Editor::open(target))?;
/// let backend = block_on(editor.backend::<str>("totals"))?;
/// let total = backend.value::<u64>("total")?;
/// assert_eq!(total.get(&mut backend.key("alice"))?, Some(10));
/// # Ok::<(), tidelog::Error>(())
/// ```
pub struct Editor {
    backends: BTreeMap<String, Box<dyn AnyBackend>>,
    job: Job,
    /// Last, so that it outlives all that is in it.
    _scratch: LocalDirectory,
}

impl Editor {
    /// Starts from a savepoint, or from the newest checkpoint of a job, which may be running.
    pub async fn open(source: impl Into<Location>) -> Result<Self> {
        Self::with(Some(source.into()), |job| job).await
    }

    /// Starts from nothing.
    pub async fn empty() -> Result<Self> {
        Self::with(None, |job| job).await
    }

    /// Like [`open`](Self::open) or [`empty`](Self::empty). `set_up` may choose the scratch job's
    /// key groups, memory, store and clock, and [drop operators](JobBuilder::drop_operator).
    pub async fn with(
        source: Option<Location>,
        set_up: impl FnOnce(JobBuilder) -> JobBuilder,
    ) -> Result<Self> {
        let scratch = LocalDirectory::open(None)?;
        let directory = Location::from(scratch.get_scratch_directory());
        let mut job = set_up(Job::builder(directory.join("job")).for_editor());
        if let Some(mut source) = source {
            // A running job would delete its checkpoint before all backends are open.
            if inspect(&source).await?.job.is_some() {
                savepoint(source, directory.join("source")).await?;
                source = directory.join("source");
            }
            job = job.start_from(source);
        }
        let job = job.checkpoint_timeout(CHECKPOINT_TIMEOUT).open().await?;
        Ok(Self { backends: BTreeMap::new(), job, _scratch: scratch })
    }

    /// All state of an operator, whatever its parallelism was. Asking again gives the same backend.
    ///
    /// Open each state as the job does: another type or TTL converts it, as it would there. The
    /// operator is saved as one subtask, so the next start deals its split lists out anew.
    pub async fn backend<K: Key + ?Sized>(&mut self, operator: &str) -> Result<&mut Backend<K>> {
        if !self.backends.contains_key(operator) {
            let backend = self.job.backend::<K>(operator).await?;
            self.backends.insert(operator.to_owned(), Box::new(backend));
        }
        let open = self.backends.get_mut(operator).map(|open| &mut **open as &mut dyn Any);
        open.and_then(|open| open.downcast_mut()).ok_or_else(|| {
            Error::invalid(format_args!("{operator:?} is already open, with another key type"))
        })
    }

    /// Writes all state to `target` as a new savepoint. Its checkpoint's id is one above the
    /// source's.
    pub async fn save(self, target: impl Into<Location>) -> Result<Saved> {
        self.backends.into_values().try_for_each(|backend| backend.finish())?;
        self.job.checkpoint(self.job.next_checkpoint_id()).await?;
        self.job.close_with_savepoint(target).await
    }
}

impl std::fmt::Debug for Editor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Editor").field("open", &self.backends.keys()).finish_non_exhaustive()
    }
}

/// A backend, whatever its key type.
trait AnyBackend: Any + Send {
    fn finish(self: Box<Self>) -> Result<()>;
}

impl<K: Key + ?Sized> AnyBackend for Backend<K> {
    fn finish(self: Box<Self>) -> Result<()> {
        Backend::finish(*self)
    }
}
