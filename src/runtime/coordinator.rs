//! Decides when to take checkpoints, and when to give up.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::options::{DEFAULT_TOLERATED_OUTAGE, check_duration, within};
use crate::{Error, ErrorKind, Result};

/// A [`Coordinator`]'s settings. They can be loaded with serde: durations read `"200ms"`, and an
/// unknown key is refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CoordinatorOptions {
    /// The time from the start of one checkpoint to the start of the next. Default 1 second.
    #[serde(with = "humantime_serde")]
    pub interval: Duration,
    /// The least time from the end of one checkpoint to the start of the next. Anything but zero
    /// means one checkpoint at a time. Default zero.
    #[serde(with = "humantime_serde")]
    pub min_pause: Duration,
    /// When a checkpoint counts as failed. Unlike [`Options::checkpoint_timeout`], this includes
    /// the time that its barriers travel. Default 2 minutes.
    ///
    /// [`Options::checkpoint_timeout`]: crate::Options::checkpoint_timeout
    #[serde(with = "humantime_serde")]
    pub timeout: Duration,
    /// How many checkpoints may be under way at once, from 1 to 1,000. Default 1.
    pub max_concurrent: u32,
    /// How many checkpoints in a row may fail. The default is any number.
    pub tolerated_failures: Option<u32>,
    /// For how long checkpoints may go on failing, from the start of the first that did.
    /// Default 15 minutes.
    #[serde(with = "humantime_serde")]
    pub tolerated_outage: Duration,
    /// Takes no checkpoint while there is no [activity](Coordinator::note_activity). Default on.
    pub skip_idle: bool,
}

impl Default for CoordinatorOptions {
    fn default() -> Self {
        Self::every(Duration::from_secs(1))
    }
}

impl CoordinatorOptions {
    /// The defaults, with this interval.
    pub fn every(interval: Duration) -> Self {
        Self {
            interval,
            min_pause: Duration::ZERO,
            timeout: Duration::from_secs(120),
            max_concurrent: 1,
            tolerated_failures: None,
            tolerated_outage: DEFAULT_TOLERATED_OUTAGE,
            skip_idle: true,
        }
    }

    /// Refuses values out of range. Call it before opening the job, which fences the running one.
    pub fn check(&self) -> Result<()> {
        check_duration("interval", self.interval)?;
        if !self.min_pause.is_zero() {
            check_duration("min_pause", self.min_pause)?;
        }
        check_duration("timeout", self.timeout)?;
        check_duration("tolerated_outage", self.tolerated_outage)?;
        within("max_concurrent", self.max_concurrent, 1, 1000)
    }
}

/// What a [`Coordinator`] wants done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// Send this checkpoint's barrier from every source.
    Start(u64),
    /// This checkpoint has timed out, so inputs that are blocked for it may be released. Roll
    /// nothing back: it may still become complete.
    Abort(u64),
}

/// Decides when to take checkpoints, and when to give up. A job has one.
///
/// Call [`poll`](Self::poll) until it gives `None`: after any other call, and at
/// [`wake_at`](Self::wake_at).
///
/// ```
/// use std::time::{Duration, Instant};
/// use tidelog::runtime::{Coordinator, CoordinatorOptions, Decision};
///
/// let (start, second) = (Instant::now(), Duration::from_secs(1));
/// let mut coordinator = Coordinator::new(CoordinatorOptions::every(second), 1, start)?;
/// assert_eq!(coordinator.poll(start + second)?, Some(Decision::Start(1)));
/// coordinator.completed(1, start + second);
///
/// assert_eq!(coordinator.wake_at(), None);
/// coordinator.note_activity();
/// assert_eq!(coordinator.wake_at(), Some(start + 2 * second));
/// # Ok::<(), tidelog::Error>(())
/// ```
#[derive(Debug)]
pub struct Coordinator {
    options: CoordinatorOptions,
    next_id: u64,
    /// When each checkpoint under way was started.
    pending: BTreeMap<u64, Instant>,
    last_start: Instant,
    last_end: Option<Instant>,
    last_complete: Option<u64>,
    /// There are changes that no complete or pending checkpoint has.
    active: bool,
    requested: bool,
    /// How many have failed in a row, and when the first of them was started.
    failures: Option<(u32, Instant)>,
    stopped: Option<Error>,
}

impl Coordinator {
    /// Numbers checkpoints from `first_id`, which is [`Job::next_checkpoint_id`]. The first is due
    /// one interval from `now`, with or without activity.
    ///
    /// [`Job::next_checkpoint_id`]: crate::Job::next_checkpoint_id
    pub fn new(options: CoordinatorOptions, first_id: u64, now: Instant) -> Result<Self> {
        options.check()?;
        Ok(Self {
            options,
            next_id: first_id,
            pending: BTreeMap::new(),
            last_start: now,
            last_end: None,
            last_complete: None,
            active: true,
            requested: false,
            failures: None,
            stopped: None,
        })
    }

    /// Says that a record was read or [state has changed](crate::Backend::is_changed) since the
    /// last checkpoint started.
    pub fn note_activity(&mut self) {
        self.active = true;
    }

    /// Asks for a checkpoint as soon as `max_concurrent` allows, and returns its id. If it fails,
    /// later ones follow at the interval until one completes, idle or not.
    pub fn request(&mut self) -> u64 {
        self.requested = true;
        self.next_id
    }

    /// The next thing to do at `now`. An error means that the job should stop.
    pub fn poll(&mut self, now: Instant) -> Result<Option<Decision>> {
        self.check()?;
        if let Some((&id, &started)) = self.pending.first_key_value()
            && started + self.options.timeout <= now
        {
            let timeout = humantime::format_duration(self.options.timeout);
            let cause = Error::new(ErrorKind::Aborted, format_args!("timed out after {timeout}"));
            return self.failed(id, &cause, now).map(|()| Some(Decision::Abort(id)));
        }
        if self.next_start().is_none_or(|due| now < due) {
            return Ok(None);
        }
        let id = self.next_id;
        self.next_id = id.checked_add(1).ok_or_else(|| Error::invalid("ids have run out"))?;
        self.pending.insert(id, now);
        (self.last_start, self.active, self.requested) = (now, false, false);
        Ok(Some(Decision::Start(id)))
    }

    /// When [`poll`](Self::poll) next has something to do, which may be in the past. `None` means
    /// not before another call.
    pub fn wake_at(&self) -> Option<Instant> {
        let timeout = self.pending.values().next().map(|&started| started + self.options.timeout);
        timeout.into_iter().chain(self.next_start()).min()
    }

    /// Says that checkpoint `id` is complete, which also ends all earlier ones. It counts even
    /// after its timeout. Repeats do no harm.
    pub fn completed(&mut self, id: u64, now: Instant) {
        if self.last_complete < Some(id) && id < self.next_id {
            self.pending.retain(|&pending, _| pending > id);
            (self.last_complete, self.last_end, self.failures) = (Some(id), Some(now), None);
        }
    }

    /// Says that checkpoint `id` has failed. Repeats count once.
    ///
    /// An error means that the job should stop: `cause` is of a kind that does not pass (any but
    /// [`Aborted`](ErrorKind::Aborted) and [`Unavailable`](ErrorKind::Unavailable)), or more has
    /// failed than is tolerated.
    pub fn failed(&mut self, id: u64, cause: &Error, now: Instant) -> Result<()> {
        if !matches!(cause.kind(), ErrorKind::Aborted | ErrorKind::Unavailable) {
            self.stopped.get_or_insert_with(|| cause.clone());
        } else if let Some(started) = self.pending.remove(&id) {
            let (count, since) = self.failures.get_or_insert((0, started));
            *count = count.saturating_add(1);
            // The newest checkpoint has the changes of all earlier ones.
            self.active |= id + 1 == self.next_id;
            self.last_end = Some(now);
            let outage = now.saturating_duration_since(*since);
            if self.options.tolerated_failures.is_some_and(|tolerated| *count > tolerated)
                || outage >= self.options.tolerated_outage
            {
                let outage = humantime::format_duration(Duration::from_secs(outage.as_secs()));
                let message = format!("gave up after {count} failed checkpoint(s) in {outage}");
                self.stopped.get_or_insert(cause.clone().context(message));
            } else {
                tracing::warn!(id, %cause, "a checkpoint failed; the job goes on");
            }
        }
        self.check()
    }

    /// The newest checkpoint that this run has completed.
    pub fn last_complete(&self) -> Option<u64> {
        self.last_complete
    }

    /// How many checkpoints are under way.
    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    fn check(&self) -> Result<()> {
        self.stopped.clone().map_or(Ok(()), Err)
    }

    fn next_start(&self) -> Option<Instant> {
        let CoordinatorOptions { interval, min_pause, max_concurrent, skip_idle, .. } =
            self.options;
        let most = if min_pause.is_zero() { max_concurrent as usize } else { 1 };
        if self.pending.len() >= most {
            None
        } else if self.requested {
            Some(self.last_start)
        } else if self.active || !skip_idle {
            Some(self.last_start + interval).max(self.last_end.map(|end| end + min_pause))
        } else {
            None
        }
    }
}
