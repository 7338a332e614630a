//! An operator with every kind of state, and a model of it in plain collections.
//!
//! The stored fixtures were written by this workload, so its rounds must stay as they are.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidelog::state::*;
use tidelog::{Backend, Result, Router};

pub const OPERATOR: &str = "orders";
pub const TTL: Duration = Duration::from_secs(3600);
const USERS: u64 = 24;
const WINDOWS: u64 = 3;
/// Far more than any test sets. A timer that is filed under the wrong key group fires for ever.
const MOST_TIMERS: usize = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    pub round: u64,
    pub note: Option<String>,
}

/// All that the operator holds, over all its subtasks.
#[derive(Debug, Default, PartialEq)]
pub struct Contents {
    pub totals: BTreeMap<String, u64>,
    pub orders: BTreeMap<String, Vec<Order>>,
    pub tags: BTreeMap<(String, String), u64>,
    pub largest: BTreeMap<String, u64>,
    pub sums: BTreeMap<String, (u64, u64)>,
    pub windows: BTreeMap<(String, u64), u64>,
    pub deadlines: BTreeSet<(u64, String, u64)>,
    pub reminders: BTreeSet<(u64, String)>,
    pub offsets: Vec<u64>,
    pub rounds: BTreeSet<u64>,
    pub rules: BTreeMap<String, String>,
}

fn user(number: u64) -> String {
    format!("user{number}")
}

/// Who orders how much in a round. The first has all users, and later ones a third of them.
fn orders(round: u64) -> impl Iterator<Item = (String, u64)> {
    let active = (0..USERS).filter(move |number| round == 1 || (number + round).is_multiple_of(3));
    active.map(move |number| (user(number), number * 7 + round))
}

/// Such an order wipes some of the user's state first.
fn resets(amount: u64) -> bool {
    amount.is_multiple_of(5)
}

fn order(round: u64) -> Order {
    Order { round, note: round.is_multiple_of(2).then(|| "gift".to_owned()) }
}

fn tag(round: u64) -> String {
    format!("tag{}", round % 4)
}

/// Large enough to be stored beside the marker.
fn rule() -> String {
    "allow ".repeat(3000)
}

impl Contents {
    /// What rounds 1 to `last` leave.
    pub fn after(last: u64) -> Self {
        let mut all = Self::default();
        for round in 1..=last {
            for (user, amount) in orders(round) {
                let window = round % WINDOWS;
                if resets(amount) {
                    all.orders.remove(&user);
                    all.tags.remove(&(user.clone(), tag(1)));
                    all.windows.remove(&(user.clone(), 1));
                    all.deadlines.remove(&(1, user.clone(), 1));
                }
                *all.totals.entry(user.clone()).or_default() += amount;
                all.orders.entry(user.clone()).or_default().push(order(round));
                all.tags.insert((user.clone(), tag(round)), amount);
                all.largest.insert(user.clone(), amount);
                let (sum, count) = all.sums.entry(user.clone()).or_default();
                (*sum, *count) = (*sum + amount, *count + 1);
                all.windows.insert((user.clone(), window), amount);
                all.deadlines.insert((round, user.clone(), window));
                all.reminders.insert((round, user));
            }
            all.offsets.push(round);
            all.rounds.insert(round);
            all.rules.insert("default".to_owned(), rule());
        }
        all
    }
}

struct SumAndCount;

impl Aggregate for SumAndCount {
    type Input = u64;
    type Accumulator = (u64, u64);
    type Output = (u64, u64);

    fn empty(&self) -> (u64, u64) {
        (0, 0)
    }

    fn add(&self, accumulator: &mut (u64, u64), input: u64) {
        *accumulator = self.merge(*accumulator, (input, 1));
    }

    fn merge(&self, a: (u64, u64), b: (u64, u64)) -> (u64, u64) {
        (a.0 + b.0, a.1 + b.1)
    }

    fn output(&self, accumulator: (u64, u64)) -> (u64, u64) {
        accumulator
    }
}

/// One subtask of the operator.
pub struct Worker {
    pub backend: Backend<str>,
    router: Router,
    totals: ValueState<u64>,
    orders: ListState<Order>,
    tags: MapState<str, u64>,
    largest: ReducingState<u64>,
    sums: AggregatingState<SumAndCount>,
    windows: ValueState<u64, u64>,
    deadlines: Timers<EventTime, u64>,
    reminders: Timers<ProcessingTime>,
    offsets: OperatorList<u64>,
    rounds: OperatorList<u64>,
    rules: BroadcastState<str, String>,
}

impl Worker {
    pub fn open(mut backend: Backend<str>, key_groups: u32) -> Result<Self> {
        let router = Router::new(key_groups, backend.subtask().count)?;
        let mut states = backend.states();
        Ok(Self {
            totals: states.value("totals")?,
            orders: states.list(Spec::new("orders").ttl(Ttl::after_write(TTL)))?,
            tags: states.map("tags")?,
            largest: states.reducing("largest", u64::max)?,
            sums: states.aggregating("sums", SumAndCount)?,
            windows: states.namespaced().value("windows")?,
            deadlines: states.namespaced().event_timers("deadlines")?,
            reminders: states.processing_timers("reminders")?,
            offsets: states.split_list("offsets")?,
            rounds: states.union_list("rounds")?,
            rules: states.broadcast("rules")?,
            backend,
            router,
        })
    }

    fn owns(&mut self, user: &str) -> Result<bool> {
        Ok(self.router.subtask(user)? == self.backend.subtask().index)
    }

    pub fn play(&mut self, round: u64) -> Result<()> {
        for (user, amount) in orders(round) {
            if !self.owns(&user)? {
                continue;
            }
            let mut key = self.backend.key(&user);
            if resets(amount) {
                self.orders.clear(&mut key)?;
                self.tags.remove(&mut key, &tag(1))?;
                let window = &mut key.within(&1);
                self.windows.clear(window)?;
                self.deadlines.delete(window, 1)?;
                key = self.backend.key(&user);
            }
            self.totals.update(&mut key, |total| total.unwrap_or(0) + amount)?;
            self.orders.push(&mut key, &order(round))?;
            self.tags.put(&mut key, &tag(round), &amount)?;
            self.largest.add(&mut key, amount)?;
            self.sums.add(&mut key, amount)?;
            self.reminders.set(&mut key, round)?;
            let window = &mut key.within(&(round % WINDOWS));
            self.windows.set(window, &amount)?;
            self.deadlines.set(window, round)?;
        }
        let subtask = self.backend.subtask();
        let is_own = |round: &u64| round % u64::from(subtask.count) == u64::from(subtask.index);
        self.rounds.replace(&mut self.backend, (1..=round).filter(is_own))?;
        if is_own(&round) {
            self.offsets.push(&mut self.backend, &round)?;
        }
        if round == 1 {
            self.rules.put(&mut self.backend, "default", &rule())?;
        }
        Ok(())
    }

    /// Adds what this subtask holds. Timers can only be read by firing, so it sets them again.
    pub fn read(&mut self, all: &mut Contents) -> Result<()> {
        for user in (0..USERS).map(user) {
            if !self.owns(&user)? {
                continue;
            }
            let key = &mut self.backend.key(&user);
            all.totals.extend(self.totals.get(key)?.map(|total| (user.clone(), total)));
            let orders = Some(self.orders.get(key)?).filter(|orders| !orders.is_empty());
            all.orders.extend(orders.map(|orders| (user.clone(), orders)));
            for entry in self.tags.iter(key) {
                let (tag, amount) = entry?;
                all.tags.insert((user.clone(), tag), amount);
            }
            all.largest.extend(self.largest.get(key)?.map(|amount| (user.clone(), amount)));
            all.sums.extend(self.sums.get(key)?.map(|sums| (user.clone(), sums)));
            for window in 0..WINDOWS {
                let amount = self.windows.get(&mut self.backend.key(&user).within(&window))?;
                all.windows.extend(amount.map(|amount| ((user.clone(), window), amount)));
            }
        }
        let backend = &mut self.backend;
        let fired = std::iter::from_fn(|| self.deadlines.fire(backend, u64::MAX).transpose());
        for Timer { time, key, namespace } in fired.take(MOST_TIMERS).collect::<Result<Vec<_>>>()? {
            self.deadlines.set(&mut backend.key(&key).within(&namespace), time)?;
            all.deadlines.insert((time, key, namespace));
        }
        let fired = std::iter::from_fn(|| self.reminders.fire(backend).transpose());
        for Timer { time, key, .. } in fired.take(MOST_TIMERS).collect::<Result<Vec<_>>>()? {
            self.reminders.set(&mut backend.key(&key), time)?;
            all.reminders.insert((time, key));
        }
        all.offsets.extend(self.offsets.get(backend)?);
        all.offsets.sort();
        all.rounds.extend(self.rounds.get(backend)?);
        all.rules = self.rules.entries(backend)?.into_iter().collect();
        Ok(())
    }
}
