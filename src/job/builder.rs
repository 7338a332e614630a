use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;

use super::mapping::{Action, Coverage, StateMapping};
use super::{Job, PreparedJob, Ticket};
use crate::backend::Declarations;
use crate::clock::SystemClock;
use crate::codec::Key;
use crate::format::MAX_WRITERS;
use crate::options::{DEFAULT_TOLERATED_OUTAGE, check_duration};
use crate::state::States;
use crate::store::{OpenStore, Sled};
use crate::{CheckpointName, Clock, Error, Location, Options, Result};

/// Sets a job up. Get one from [`Job::builder`], and end with [`open`](Self::open).
#[must_use]
#[derive(Clone)]
pub struct JobBuilder {
    pub(super) location: Location,
    pub(super) options: Options,
    pub(super) store: Arc<dyn OpenStore>,
    pub(super) clock: Arc<dyn Clock>,
    pub(super) role: Role,
    pub(super) parallelism: u32,
    pub(super) checkpoint: Option<CheckpointName>,
    pub(super) source: Option<Location>,
    pub(super) claim: bool,
    /// The newest generation whose roll-back to `checkpoint` may be repeated, or 0.
    pub(super) repeatable_roll_back: u64,
    pub(super) tolerated_outage: Duration,
    pub(super) mapping: StateMapping,
    pub(super) declared: Vec<(String, Declarations)>,
    pub(super) coverage: Coverage,
    /// The first error of a declaration, for `open` to report.
    declaration_error: Option<Error>,
}

#[derive(Clone)]
pub(super) enum Role {
    Leader { writers: u32 },
    Member { ticket: Box<Ticket>, writer: u32 },
}

impl JobBuilder {
    pub(super) fn new(location: Location) -> Self {
        Self {
            location,
            options: Options::default(),
            store: Arc::new(Sled),
            clock: Arc::new(SystemClock::new()),
            role: Role::Leader { writers: 1 },
            parallelism: 1,
            checkpoint: None,
            source: None,
            claim: false,
            repeatable_roll_back: 0,
            tolerated_outage: DEFAULT_TOLERATED_OUTAGE,
            mapping: StateMapping::default(),
            declared: Vec::new(),
            coverage: Coverage::Partial,
            declaration_error: None,
        }
    }

    /// Replaces all options, including those that the methods below have set.
    pub fn options(mut self, options: Options) -> Self {
        self.options = options;
        self
    }

    /// Sets [`Options::local_folder`].
    pub fn local_folder(mut self, directory: impl Into<PathBuf>) -> Self {
        self.options.local_folder = Some(directory.into());
        self
    }

    /// Sets [`Options::memory`], in bytes.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.options.memory = ByteSize(bytes);
        self
    }

    /// Sets [`Options::key_groups`].
    pub fn key_groups(mut self, key_groups: u32) -> Self {
        self.options.key_groups = Some(key_groups);
        self
    }

    /// Sets [`Options::retained_checkpoints`].
    pub fn retained_checkpoints(mut self, count: u32) -> Self {
        self.options.retained_checkpoints = count;
        self
    }

    /// Sets [`Options::checkpoint_timeout`].
    pub fn checkpoint_timeout(mut self, timeout: Duration) -> Self {
        self.options.checkpoint_timeout = timeout;
        self
    }

    /// Sets [`Options::max_restore`].
    pub fn max_restore(mut self, target: Duration) -> Self {
        self.options.max_restore = target;
        self
    }

    /// Sets [`Options::materialize_interval`].
    pub fn materialize_interval(mut self, interval: Duration) -> Self {
        self.options.materialize_interval = Some(interval);
        self
    }

    /// How long a restore and the file sinks retry while the storage is unavailable, once the
    /// running job is fenced. Until then a start fails within seconds. Default 15 minutes.
    pub fn tolerated_outage(mut self, outage: Duration) -> Self {
        self.tolerated_outage = outage;
        self
    }

    /// The local store, in place of [`Sled`]. It may differ from one run to the next.
    pub fn store(mut self, store: impl OpenStore) -> Self {
        self.store = Arc::new(store);
        self
    }

    /// The clock for TTL and processing-time timers, in place of the system's.
    pub fn clock(mut self, clock: impl Clock) -> Self {
        self.clock = Arc::new(clock);
        self
    }

    /// Makes this process writer 0 of a job with `count` processes, at most 4,096. It hands the
    /// others its [ticket](Job::ticket). The count may differ from one run to the next.
    pub fn writers(mut self, count: u32) -> Self {
        self.role = Role::Leader { writers: count };
        self
    }

    /// Makes this process another writer, from 1, of the run that `ticket` is for. Give it the
    /// same location and the same [source](Self::start_from) as writer 0.
    pub fn join(mut self, ticket: Ticket, writer: u32) -> Self {
        self.role = Role::Member { ticket: Box::new(ticket), writer };
        self
    }

    /// Goes back to an older retained checkpoint. All later ones are given up, and output that
    /// sinks committed for them is produced again.
    ///
    /// It works once. When the job has gone back and completed a checkpoint, the same request is
    /// refused, so a restart by a supervisor does not repeat the output a second time.
    pub fn go_back_to(mut self, checkpoint: CheckpointName) -> Self {
        self.checkpoint = Some(checkpoint);
        self
    }

    /// Lets [`go_back_to`](Self::go_back_to) repeat a roll-back that the job made in `generation`
    /// or earlier. The refusal names that generation.
    pub fn repeat_roll_back(mut self, generation: u64) -> Self {
        self.repeatable_roll_back = generation;
        self
    }

    /// Starts from a savepoint, or from another job's newest checkpoint, unless this job already
    /// has a checkpoint of its own. The source is only read. It is copied before the first
    /// checkpoint completes, and may be deleted after that.
    pub fn start_from(mut self, source: impl Into<Location>) -> Self {
        (self.source, self.claim) = (Some(source.into()), false);
        self
    }

    /// Like [`start_from`](Self::start_from), but takes the source over: a job there is stopped
    /// and can never run again, and its data is deleted after this job's first checkpoint.
    pub fn claim(mut self, source: impl Into<Location>) -> Self {
        (self.source, self.claim) = (Some(source.into()), true);
        self
    }

    /// Restores the state of operator `name` as that of `new_name`. The call may stay in the
    /// program, which cannot open an operator `name` while it does.
    pub fn rename_operator(self, name: &str, new_name: &str) -> Self {
        self.map_operator(name, Action::Rename(new_name.to_owned()))
    }

    /// Leaves an operator's state out of the restore, and so out of later checkpoints. The call may
    /// stay in the program, which cannot open that operator while it does.
    pub fn drop_operator(self, operator: &str) -> Self {
        self.map_operator(operator, Action::Drop)
    }

    /// Keeps an operator's state in every checkpoint although no process opens it. By default no
    /// checkpoint completes then, since a renamed operator would silently start empty.
    pub fn keep_operator(self, operator: &str) -> Self {
        self.map_operator(operator, Action::Keep)
    }

    /// Like [`rename_operator`](Self::rename_operator), for one state. `operator` is the name that
    /// the program opens. A keyed state is rewritten when its backend is opened.
    pub fn rename_state(self, operator: &str, name: &str, new_name: &str) -> Self {
        self.map_state(operator, name, Action::Rename(new_name.to_owned()))
    }

    /// Like [`drop_operator`](Self::drop_operator), for one state of an operator that is opened.
    pub fn drop_state(self, operator: &str, name: &str) -> Self {
        self.map_state(operator, name, Action::Drop)
    }

    /// Like [`keep_operator`](Self::keep_operator), for one state. Only the timely runner needs
    /// it: elsewhere a state may be opened at any time, and is kept until then.
    pub fn keep_state(self, operator: &str, name: &str) -> Self {
        self.map_state(operator, name, Action::Keep)
    }

    /// Keeps every operator and state that nothing opens.
    pub fn keep_unopened(mut self) -> Self {
        self.mapping.keeps_unopened = true;
        self
    }

    fn map_operator(mut self, operator: &str, action: Action) -> Self {
        self.mapping.operators.insert(operator.to_owned(), action);
        self
    }

    fn map_state(mut self, operator: &str, name: &str, action: Action) -> Self {
        self.mapping.states.entry(operator.to_owned()).or_default().insert(name.to_owned(), action);
        self
    }

    /// Configures a job that runs once, and keeps all that it does not touch.
    pub(crate) fn for_editor(mut self) -> Self {
        self.mapping.allows_reuse = true;
        self.keep_unopened()
    }

    /// Names the states that an operator will open, so that [`open`](Self::open) checks their types
    /// before it fences the running job. `open_states` can be the function that opens them for
    /// real; the handles that it gets here work with no backend.
    ///
    /// ```
    /// # let builder = tidelog::Job::builder("checkpoints");
    /// let builder = builder.declare::<str, _>("totals", |states| states.value::<u64>("total"));
    /// ```
    pub fn declare<K: Key + ?Sized, T>(
        mut self,
        operator: &str,
        open_states: impl FnOnce(&mut States<K>) -> Result<T>,
    ) -> Self {
        let mut declarations = Declarations::new();
        let opened = open_states(&mut States::declared(&mut declarations));
        self.declaration_error = self.declaration_error.or(opened.err());
        self.declared.push((operator.to_owned(), declarations));
        self
    }

    /// Names the most subtasks that any operator will have, so that [`open`](Self::open) checks
    /// them against the number of key groups before it fences the running job.
    pub fn parallelism(mut self, subtasks: u32) -> Self {
        self.parallelism = subtasks;
        self
    }

    /// Starts a run of the job, from its newest checkpoint if it has one. A run that is still
    /// going is fenced: it completes no more checkpoints.
    pub async fn open(self) -> Result<Job> {
        PreparedJob::new(self).await?.open().await
    }

    pub(super) fn check(&self) -> Result<()> {
        self.options.check()?;
        check_duration("tolerated_outage", self.tolerated_outage)?;
        self.declaration_error.clone().map_or(Ok(()), Err)?;
        self.mapping.check()?;
        self.mapping.check_names(&self.declared)?;
        match self.role {
            Role::Leader { writers } if !(1..=MAX_WRITERS).contains(&writers) => {
                Err(Error::invalid(format_args!("writers is {writers}, not 1 to {MAX_WRITERS}")))
            }
            Role::Member { ref ticket, writer } if !(1..ticket.claim.writers).contains(&writer) => {
                let writers = ticket.claim.writers;
                Err(Error::invalid(format_args!("writer {writer} cannot join a run of {writers}")))
            }
            _ => Ok(()),
        }
    }
}

impl std::fmt::Debug for JobBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut f = f.debug_struct("JobBuilder");
        f.field("location", &self.location).field("options", &self.options).finish_non_exhaustive()
    }
}
