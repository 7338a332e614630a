//! Turns the barriers on an operator's inputs into one consistent cut.

mod events;
mod in_flight;
mod input;
mod options;

use std::collections::VecDeque;
use std::time::Instant;

pub use events::{Event, Message};
use in_flight::{Capture, Storage};
use input::{Input, Item};
pub use options::{GateOptions, Mode};

use crate::codec::{Codec, Key};
use crate::{Error, Job, Result, Subtask};

/// As many as a coordinator may have under way.
const MAX_ROUNDS: usize = 1000;

const TOO_LARGE: &str = "its records in flight exceed max_in_flight";

/// The input buffers of one subtask, which turn the barriers on all inputs into one cut.
///
/// [`push`](Self::push) each message as soon as it arrives, and [`poll`](Self::poll) for what to
/// do. Senders need [credit](Self::next_credit) for records and none for barriers, so buffers are
/// bounded and yet a barrier never waits outside the gate, where it could not overtake.
///
/// After an error, stop the job.
pub struct Gate<T> {
    options: GateOptions,
    storage: Storage<T>,
    /// Restored records. They come before all inputs.
    replay: VecDeque<T>,
    inputs: Vec<Input<T>>,
    /// The input whose turn it is.
    turn: usize,
    /// The inputs that have room to report.
    with_room: VecDeque<usize>,
    /// Checkpoints under way, oldest first. Those that are cut come before those that are not.
    rounds: VecDeque<Round<T>>,
    /// No round begins at or below this id.
    newest: Option<u64>,
    announced: Option<u64>,
    declined: Option<u64>,
    watermark: Option<u64>,
}

struct Round<T> {
    id: u64,
    /// When it stops aligning.
    overtakes_at: Option<Instant>,
    /// The barrier's position in each input, once it has arrived.
    barriers: Vec<Option<u64>>,
    /// Set by the cut.
    in_flight: Option<Capture<T>>,
}

impl<T: Codec> Gate<T> {
    /// Opens the gate of one subtask of `operator`, with a backend named `OPERATOR/gate`.
    ///
    /// `key` gives what a record is [routed](crate::Router) by: restored records go to the subtask
    /// that now owns it. They do not remember their input, since the inputs may be others by then.
    pub async fn open<K: Key + ?Sized>(
        job: &Job,
        operator: &str,
        subtask: Subtask,
        inputs: usize,
        options: GateOptions,
        key: impl Fn(&T) -> &K,
    ) -> Result<Self> {
        options.check()?;
        if inputs == 0 {
            return Err(Error::invalid("a gate needs at least one input"));
        }
        let (storage, replay) = Storage::open(job, operator, subtask, key).await?;
        Ok(Self {
            storage,
            replay,
            inputs: (0..inputs).map(|_| Input::new(options.buffer)).collect(),
            options,
            turn: 0,
            with_room: (0..inputs).collect(),
            rounds: VecDeque::new(),
            newest: job.next_checkpoint_id().checked_sub(1),
            announced: None,
            declined: None,
            watermark: None,
        })
    }

    /// An input, and how many more records its sender may send. Call it until it gives `None`, at
    /// the start and after polling. There is no credit until all restored records are replayed, so
    /// that restarts do not pile records up.
    pub fn next_credit(&mut self) -> Option<(usize, u32)> {
        let index = self.with_room.pop_front_if(|_| self.replay.is_empty())?;
        let input = &mut self.inputs[index];
        input.credit += input.freed;
        Some((index, std::mem::take(&mut input.freed)))
    }

    /// Takes a message that arrived at `now` on input `index`, from 0.
    pub fn push(&mut self, index: usize, message: Message<T>, now: Instant) -> Result<()> {
        let refuse = |why: &str| Err(Error::invalid(format_args!("input {index} {why}")));
        let Some(input) = self.inputs.get_mut(index) else { return refuse("does not exist") };
        match message {
            _ if input.ended => return refuse("has ended"),
            Message::Record(_) if input.credit == 0 => return refuse("has no credit"),
            Message::Barrier(id) if Some(id) <= input.last_barrier => {
                return refuse(&format!("has gone back to barrier {id}"));
            }
            Message::Record(record) => {
                input.credit -= 1;
                self.capture(index, &record)?;
                self.inputs[index].push_record(record);
            }
            Message::Watermark(time) => input.push_watermark(time),
            Message::Barrier(id) => self.barrier(index, id, now),
            Message::End => {
                input.push_watermark(u64::MAX);
                input.ended = true;
                for round in &mut self.rounds {
                    round.barriers[index].get_or_insert(input.arrived());
                }
                self.announced.into_iter().for_each(|id| self.announce(id, now));
            }
        }
        self.store_whole_rounds()
    }

    /// What to do next, or `None` until there is another message or it is time to
    /// [wake](Self::wake_at). Inputs take turns.
    pub fn poll(&mut self, now: Instant) -> Result<Option<Event<T>>> {
        loop {
            if let Some(event) = self.poll_barriers(now)? {
                return Ok(Some(event));
            }
            if let Some(record) = self.replay.pop_front() {
                return Ok(Some(Event::Record(record)));
            }
            match self.pop() {
                Some((_, Item::Record(record))) => return Ok(Some(Event::Record(record))),
                Some((index, Item::Watermark(time))) => {
                    self.inputs[index].watermark = self.inputs[index].watermark.max(Some(time));
                    let lowest = self.inputs.iter().map(|input| input.watermark).min().flatten();
                    if lowest > std::mem::replace(&mut self.watermark, lowest) {
                        return Ok(lowest.map(Event::Watermark));
                    }
                }
                None => return Ok(self.is_drained().then_some(Event::End)),
            }
        }
    }

    /// Like [`poll`](Self::poll), but gives only [`Cut`](Event::Cut) and
    /// [`Declined`](Event::Declined): for an operator that has no room for its output.
    pub fn poll_barriers(&mut self, now: Instant) -> Result<Option<Event<T>>> {
        let cut = self.try_cut(now)?;
        Ok(cut.map(Event::Cut).or_else(|| self.declined.take().map(Event::Declined)))
    }

    /// When a barrier stops aligning, and the gate has to be polled even if nothing arrives.
    pub fn wake_at(&self) -> Option<Instant> {
        self.uncut()?.overtakes_at
    }

    /// Says that the coordinator has started checkpoint `id`. Once all inputs have ended no barrier
    /// can come, and this stands in for it; without it, checkpoints wait until the gate is drained.
    pub fn announce(&mut self, id: u64, now: Instant) {
        self.announced = Some(id);
        if self.inputs.iter().all(|input| input.ended) {
            self.begin(id, now);
        }
    }

    /// Gives up checkpoints up to `id`, and releases the inputs that were held back for them. Without
    /// this call, the next barrier does that.
    pub fn abort(&mut self, id: u64) {
        self.rounds.retain(|round| round.id > id);
        self.newest = self.newest.max(Some(id));
        // Merely skipping it would not do: a final state stands for every checkpoint not declined.
        self.storage.decline(id);
    }

    /// Ends the gate, after [`Event::End`].
    pub fn finish(self) -> Result<()> {
        if !self.is_drained() {
            return Err(Error::invalid("a gate is finished before its end"));
        }
        self.storage.finish()
    }

    fn is_drained(&self) -> bool {
        let inputs = self.inputs.iter().all(|input| input.ended && input.is_empty());
        inputs && self.replay.is_empty() && self.rounds.is_empty()
    }

    fn uncut(&self) -> Option<&Round<T>> {
        self.rounds.iter().find(|round| round.in_flight.is_none())
    }

    fn decline(&mut self, id: u64, why: &str) {
        tracing::warn!(id, "a gate declines a checkpoint: {why}");
        self.abort(id);
        self.declined = Some(id);
    }

    fn begin(&mut self, id: u64, now: Instant) {
        if Some(id) > self.newest {
            if self.rounds.len() == MAX_ROUNDS {
                self.decline(self.rounds[0].id, "too many are under way");
            }
            self.newest = Some(id);
            self.rounds.push_back(Round {
                id,
                overtakes_at: self
                    .options
                    .mode
                    .alignment_timeout()
                    .map(|alignment_timeout| now + alignment_timeout),
                barriers: self.inputs.iter().map(|i| i.ended.then(|| i.arrived())).collect(),
                in_flight: None,
            });
        }
    }

    fn barrier(&mut self, index: usize, id: u64, now: Instant) {
        let is_skipped = |round: &&Round<T>| round.id < id && round.barriers[index].is_none();
        if let Some(skipped) = self.rounds.iter().rfind(is_skipped) {
            self.decline(skipped.id, "an input has gone past it");
        }
        self.begin(id, now);
        self.inputs[index].last_barrier = Some(id);
        // Without a round, it was aborted or another input has gone past it.
        if let Some(round) = self.rounds.iter_mut().find(|round| round.id == id) {
            round.barriers[index] = Some(self.inputs[index].arrived());
        }
    }

    /// Notes a record that arrives after a cut and ahead of its barrier.
    fn capture(&mut self, index: usize, record: &T) -> Result<()> {
        let mut too_large = None;
        for round in self.rounds.iter_mut().filter(|round| round.barriers[index].is_none()) {
            if let Some(in_flight) = &mut round.in_flight
                && !in_flight.add([record], self.options.max_in_flight.0)?
            {
                too_large = Some(round.id);
            }
        }
        too_large.into_iter().for_each(|id| self.decline(id, TOO_LARGE));
        Ok(())
    }

    fn try_cut(&mut self, now: Instant) -> Result<Option<u64>> {
        while let Some(round) = self.rounds.iter_mut().find(|round| round.in_flight.is_none()) {
            let (id, inputs) = (round.id, self.inputs.iter().zip(&round.barriers));
            let is_aligned = self.replay.is_empty()
                && inputs.clone().all(|(input, &barrier)| input.has_reached(barrier));
            if !is_aligned && round.overtakes_at.is_none_or(|at| now < at) {
                break;
            }
            let queued = inputs.flat_map(|(input, &barrier)| input.records_before(barrier));
            let mut in_flight = Capture::new();
            if in_flight.add(self.replay.iter().chain(queued), self.options.max_in_flight.0)? {
                round.in_flight = Some(in_flight);
                return self.store_whole_rounds().map(|()| Some(id));
            }
            self.decline(id, TOO_LARGE);
        }
        Ok(None)
    }

    fn store_whole_rounds(&mut self) -> Result<()> {
        let is_whole =
            |r: &mut Round<T>| r.in_flight.is_some() && r.barriers.iter().all(Option::is_some);
        while let Some(Round { id, in_flight: Some(in_flight), .. }) =
            self.rounds.pop_front_if(is_whole)
        {
            self.storage.checkpoint(id, in_flight)?;
        }
        Ok(())
    }

    fn pop(&mut self) -> Option<(usize, Item<T>)> {
        let aligning = self.uncut().filter(|_| self.options.mode != Mode::AtLeastOnce);
        let index = (self.turn..self.inputs.len()).chain(0..self.turn).find(|&index| {
            let input = &self.inputs[index];
            !input.is_empty() && !aligning.is_some_and(|r| input.has_reached(r.barriers[index]))
        })?;
        self.turn = index + 1;
        let input = &mut self.inputs[index];
        let item = input.pop()?;
        if matches!(item, Item::Record(_)) {
            self.with_room.extend((input.freed == 0).then_some(index));
            input.freed += 1;
        }
        Some((index, item))
    }
}

impl<T> std::fmt::Debug for Gate<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Gate({:?}, {} inputs)", self.options.mode, self.inputs.len())
    }
}
