//! What an operator's logic works with.

use std::time::Instant;

use super::event_time::EventTimeTracker;
use crate::codec::Key;
use crate::state::{EventTime, ProcessingTime, Timer, Timers};
use crate::{Backend, Result};

/// The most timers that fire in one call of the logic, so that their output is sent in pieces.
const TIMERS_PER_CALL: usize = 64;

type Fired<K, N> = Result<Option<Timer<<K as Key>::Owned, <N as Key>::Owned>>>;

/// The state, output and time of one worker's instance of a [stateful operator](super::Stateful).
pub struct Context<K: ?Sized, O> {
    /// The keys of this worker. Checkpoints are taken for you.
    pub state: Backend<K>,
    /// Push results here.
    pub output: Vec<O>,
    pub(super) event_time: EventTimeTracker,
    /// After this time, a call of the logic that has fired a timer fires no more. With `None` it
    /// fires none.
    pub(super) timer_deadline: Option<Instant>,
    /// Timers fired in this call of the logic.
    pub(super) fired: usize,
    /// The earliest processing-time timer that this call has found not to be due.
    pub(super) next_timer: Option<u64>,
}

impl<K: Key + ?Sized, O> Context<K, O> {
    pub(super) fn new(state: Backend<K>, event_time: EventTimeTracker) -> Self {
        Self {
            state,
            output: Vec::new(),
            event_time,
            timer_deadline: None,
            fired: 0,
            next_timer: None,
        }
    }

    /// The event time up to which all records have arrived, if the sources have promised any. It
    /// is `u64::MAX` at the end of input.
    pub fn watermark(&self) -> Option<u64> {
        self.event_time.watermark()
    }

    /// Whether the watermark has reached `time`, so that a record of that time is late. The time of
    /// a timer that fired at the end of an earlier run's input is late too, so a window asks about
    /// the time of its timer.
    pub fn is_late(&self, time: u64) -> bool {
        self.event_time.is_late(time)
    }

    /// Removes and returns a timer that the watermark has reached, earliest first. Call it until it
    /// gives `None`, in every call of the logic.
    pub fn fire<N: Key + ?Sized>(&mut self, timers: &Timers<EventTime, N>) -> Fired<K, N> {
        let Some(watermark) = self.watermark().filter(|_| self.may_fire()) else {
            return Ok(None);
        };
        let timer = timers.fire(&mut self.state, watermark)?;
        if let Some(timer) = &timer {
            self.fired += 1;
            self.event_time.note_fired(timer.time);
        }
        Ok(timer)
    }

    /// Like [`fire`](Self::fire), for timers that go by the clock. The logic is called again when
    /// the next one is due.
    pub fn fire_by_clock<N: Key + ?Sized>(
        &mut self,
        timers: &Timers<ProcessingTime, N>,
    ) -> Fired<K, N> {
        if !self.may_fire() {
            return Ok(None);
        }
        let timer = timers.fire(&mut self.state)?;
        self.fired += usize::from(timer.is_some());
        if timer.is_none() {
            let next = timers.next_time(&mut self.state)?;
            self.next_timer = self.next_timer.into_iter().chain(next).min();
        }
        Ok(timer)
    }

    /// It reads the clock only after 1, 2, 4… timers.
    #[inline]
    fn may_fire(&self) -> bool {
        self.timer_deadline.is_some_and(|deadline| {
            self.fired < TIMERS_PER_CALL
                && (!self.fired.is_power_of_two() || Instant::now() < deadline)
        })
    }
}

impl<K: ?Sized, O: std::fmt::Debug> std::fmt::Debug for Context<K, O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut f = f.debug_struct("Context");
        f.field("state", &self.state).field("output", &self.output).finish_non_exhaustive()
    }
}
