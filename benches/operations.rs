//! Times every operation of every kind of state: `cargo bench --bench operations [-- FILTER]`.
//!
//! Jobs have the default options and store, and their DFS is in memory. The log and the flushes run
//! beside the worker as in any job, so a time includes any wait for them. An operation that has to
//! be undone is timed call by call, which adds one reading of the clock.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use criterion::{BenchmarkId, Criterion, SamplingMode, criterion_group, criterion_main};
use tidelog::codec::Key;
use tidelog::object_store::memory::InMemory;
use tidelog::state::{Aggregate, KeyedState, Spec, Ttl};
use tidelog::{Backend, Job, Location, Result, block_on};

const SIZES: [u64; 2] = [10, 1_000_000];

/// The benchmarks that share a filled backend. It is filled only if one of them runs.
struct Suite<'a, K: ?Sized, S> {
    criterion: &'a mut Criterion,
    name: &'a str,
    size: u64,
    fill: Box<Fill<'a, K, S>>,
    filled: Option<(Backend<K>, S)>,
    /// Counts the calls of all operations.
    calls: u64,
}

type Fill<'a, K, S> = dyn Fn(&mut Backend<K>) -> Result<S> + 'a;

impl<'a, K: Key + ?Sized, S> Suite<'a, K, S> {
    fn new(
        criterion: &'a mut Criterion,
        (name, size): (&'a str, u64),
        fill: impl Fn(&mut Backend<K>) -> Result<S> + 'a,
    ) -> Self {
        Self { criterion, name, size, fill: Box::new(fill), filled: None, calls: 0 }
    }

    /// Times an operation, which is given a number below the size, in a scattered order.
    fn time<T>(&mut self, name: &str, op: impl Fn(&S, &mut Backend<K>, u64) -> Result<T>) {
        let size = self.size;
        self.measure(name, |state, backend, mut calls| {
            let start = Instant::now();
            calls.try_for_each(|call| {
                op(state, backend, scatter(call, size)).map(|out| drop(black_box(out)))
            })?;
            Ok(start.elapsed())
        });
    }

    /// Times an operation, and not the `undo` that follows each call.
    fn time_and_undo<T, U>(
        &mut self,
        name: &str,
        op: impl Fn(&S, &mut Backend<K>, u64) -> Result<T>,
        undo: impl Fn(&S, &mut Backend<K>, u64, T) -> Result<U>,
    ) {
        let size = self.size;
        self.measure(name, |state, backend, calls| {
            let once = |call| {
                let (number, start) = (scatter(call, size), Instant::now());
                let out = black_box(op(state, backend, number)?);
                let elapsed = start.elapsed();
                undo(state, backend, number, out).map(|_| elapsed)
            };
            calls.map(once).sum()
        });
    }

    fn measure(
        &mut self,
        name: &str,
        run: impl Fn(&S, &mut Backend<K>, std::ops::Range<u64>) -> Result<Duration>,
    ) {
        let mut group = self.criterion.benchmark_group(self.name);
        group.sampling_mode(SamplingMode::Flat);
        group.bench_function(BenchmarkId::new(name, self.size), |bencher| {
            let (backend, state) =
                self.filled.get_or_insert_with(|| open(&self.fill).expect("a filled backend"));
            bencher.iter_custom(|count| {
                self.calls += count;
                run(state, backend, self.calls - count..self.calls).expect("no failure")
            });
        });
    }
}

fn open<K: Key + ?Sized, S>(fill: &Fill<K, S>) -> Result<(Backend<K>, S)> {
    let job = block_on(Job::builder(Location::from_store(Arc::new(InMemory::new()), "")).open())?;
    let mut backend = block_on(job.backend("bench"))?;
    let state = fill(&mut backend)?;
    // The background is to be done with the filling before anything is timed.
    backend.checkpoint(1).wait()?;
    block_on(job.materialize())?;
    Ok((backend, state))
}

/// The factor is a prime, so this reaches every number below `size`.
fn scatter(call: u64, size: u64) -> u64 {
    call * 611_953 % size
}

/// The size is the number of keys.
fn values(criterion: &mut Criterion) {
    let hour = Duration::from_secs(3600);
    let kinds = [
        ("value", None),
        ("value, TTL after write", Some(Ttl::after_write(hour))),
        ("value, TTL after access", Some(Ttl::after_access(hour))),
    ];
    for ((name, ttl), size) in kinds.into_iter().flat_map(|kind| SIZES.map(|size| (kind, size))) {
        let mut suite = Suite::new(criterion, (name, size), |b| {
            let state = b.value(ttl.into_iter().fold(Spec::new("state"), Spec::ttl))?;
            (0..size).try_for_each(|n| state.set(&mut b.key(&n), &n)).map(|()| state)
        });
        suite.time("get", |s, b, n| s.get(&mut b.key(&n)));
        suite.time("set", |s, b, n| s.set(&mut b.key(&n), &n));
        if ttl.is_some() {
            continue;
        }
        suite.time("get absent", |s, b, n| s.get(&mut b.key(&(size + n))));
        suite.time("update", |s, b, n| s.update(&mut b.key(&n), |old| old.unwrap_or(0) ^ 1));
        suite.time("prefetch and get 32", |s, b, n| {
            let keys: [u64; 32] = std::array::from_fn(|i| scatter(n * 32 + i as u64, size));
            s.prefetch(b, keys);
            keys.iter().try_for_each(|key| s.get(&mut b.key(key)).map(|v| _ = black_box(v)))
        });
        suite.time("visit all keys", |s, b, _| {
            let mut keys = s.keys(b)?;
            std::iter::from_fn(|| keys.next(b).transpose()).try_for_each(|key| key.map(drop))
        });
        suite.time_and_undo(
            "take",
            |s, b, n| s.take(&mut b.key(&n)),
            |s, b, n, _| s.set(&mut b.key(&n), &n),
        );
        suite.time_and_undo(
            "clear",
            |s, b, n| s.clear(&mut b.key(&n)),
            |s, b, n, ()| s.set(&mut b.key(&n), &n),
        );
    }
}

fn string_keys(criterion: &mut Criterion) {
    for size in SIZES {
        let mut suite = Suite::<str, _>::new(criterion, ("value, string key", size), |b| {
            let keys: Vec<_> = (0..size).map(|n| format!("customer-{n:012}")).collect();
            let state = b.value("state")?;
            keys.iter().try_for_each(|key| state.set(&mut b.key(key), &0u64))?;
            Ok((state, keys))
        });
        suite.time("get", |(s, keys), b, n| s.get(&mut b.key(&keys[n as usize])));
        suite.time("set", |(s, keys), b, n| s.set(&mut b.key(&keys[n as usize]), &n));
    }
}

fn large_values(criterion: &mut Criterion) {
    let lens = [("value of 10 B", 10), ("value of 10 KiB", 10 << 10), ("value of 1 MiB", 1 << 20)];
    for (name, len) in lens {
        let value: Bytes = std::iter::repeat_with(|| fastrand::u8(..)).take(len).collect();
        let mut suite = Suite::new(criterion, (name, 10), |b| {
            let state = b.value("state")?;
            (0..10u64).try_for_each(|n| state.set(&mut b.key(&n), &value)).map(|()| state)
        });
        suite.time("get", |s, b, n| s.get(&mut b.key(&n)));
        suite.time("set", |s, b, n| s.set(&mut b.key(&n), &value));
    }
}

struct Mean;

impl Aggregate for Mean {
    type Input = u64;
    type Accumulator = (u64, u64);
    type Output = u64;

    fn empty(&self) -> (u64, u64) {
        (0, 0)
    }

    fn add(&self, (sum, count): &mut (u64, u64), input: u64) {
        (*sum, *count) = (*sum + input, *count + 1);
    }

    fn merge(&self, a: (u64, u64), b: (u64, u64)) -> (u64, u64) {
        (a.0 + b.0, a.1 + b.1)
    }

    fn output(&self, (sum, count): (u64, u64)) -> u64 {
        sum / count
    }
}

/// Reducing and aggregating state have the same methods, and no trait for them.
macro_rules! folds {
    ($criterion:ident, $kind:ident, $function:expr) => {
        for size in SIZES {
            let mut suite = Suite::new($criterion, (stringify!($kind), size), |b| {
                let state = b.namespaced::<bool>().$kind("state", $function)?;
                (0..size).try_for_each(|n| state.add(&mut b.key(&n).within(&true), n).map(drop))?;
                Ok(state)
            });
            suite.time("add", |s, b, n| s.add(&mut b.key(&n).within(&true), n));
            suite.time("get", |s, b, n| s.get(&mut b.key(&n).within(&true)));
            suite.time_and_undo(
                "clear",
                |s, b, n| s.clear(&mut b.key(&n).within(&true)),
                |s, b, n, ()| s.add(&mut b.key(&n).within(&true), n),
            );
            suite.time_and_undo(
                "merge",
                |s, b, n| s.merge(&mut b.key(&n).within(&false), [true]),
                |s, b, n, ()| s.add(&mut b.key(&n).within(&true), n),
            );
        }
    };
}

fn folds(criterion: &mut Criterion) {
    folds!(criterion, reducing, |a: u64, b| a + b);
    folds!(criterion, aggregating, Mean);
}

/// The size is the length of one list.
fn lists(criterion: &mut Criterion) {
    fn at(backend: &mut Backend<()>, namespace: bool) -> tidelog::Keyed<'_, bool> {
        backend.key(&()).within(&namespace)
    }
    for size in SIZES {
        let mut suite = Suite::new(criterion, ("list", size), |b| {
            let state = b.namespaced().list::<u64>("state")?;
            state.extend(&mut at(b, true), 0..size).map(|()| state)
        });
        suite.time("is_empty", |s, b, _| s.is_empty(&mut at(b, true)));
        suite.time("first", |s, b, _| s.iter(&mut at(b, true)).next().transpose());
        suite.time("get all", |s, b, _| s.get(&mut at(b, true)));
        suite.time("iter all", |s, b, _| s.iter(&mut at(b, true)).sum::<Result<u64>>());
        // Nothing takes an element off a list, so it is cut back when it has doubled.
        let pushed = std::cell::Cell::new(0);
        suite.time_and_undo(
            "push",
            |s, b, n| s.push(&mut at(b, true), &n),
            |s, b, _, ()| match pushed.replace((pushed.get() + 1) % size) + 1 == size {
                true => s.replace(&mut at(b, true), 0..size),
                false => Ok(()),
            },
        );
        suite.time("replace all", |s, b, _| s.replace(&mut at(b, true), 0..size));
        suite.time_and_undo(
            "clear",
            |s, b, _| s.clear(&mut at(b, true)),
            |s, b, _, ()| s.extend(&mut at(b, true), 0..size),
        );
        suite.time("merge there and back", |s, b, _| {
            s.merge(&mut at(b, false), [true])?;
            s.merge(&mut at(b, true), [false])
        });
    }
}

/// The size is the number of entries in one map.
fn maps(criterion: &mut Criterion) {
    for size in SIZES {
        let fill = |s: &tidelog::state::MapState<u64, u64>, b: &mut Backend<()>| {
            (0..size).try_for_each(|n| s.put(&mut b.key(&()), &n, &n))
        };
        let mut suite = Suite::new(criterion, ("map", size), |b| {
            let state = b.map("state")?;
            fill(&state, b).map(|()| state)
        });
        suite.time("get", |s, b, n| s.get(&mut b.key(&()), &n));
        suite.time("contains", |s, b, n| s.contains(&mut b.key(&()), &n));
        suite.time("is_empty", |s, b, _| s.is_empty(&mut b.key(&())));
        suite.time("iter all", |s, b, _| s.iter(&mut b.key(&())).try_for_each(|e| e.map(drop)));
        suite.time("retain all", |s, b, _| s.retain(&mut b.key(&()), |_, _| true));
        suite.time("put", |s, b, n| s.put(&mut b.key(&()), &n, &n));
        suite.time("update", |s, b, n| s.update(&mut b.key(&()), &n, |old| old.unwrap_or(0) ^ 1));
        suite.time_and_undo(
            "remove",
            |s, b, n| s.remove(&mut b.key(&()), &n),
            |s, b, n, ()| s.put(&mut b.key(&()), &n, &n),
        );
        suite.time_and_undo("clear", |s, b, _| s.clear(&mut b.key(&())), |s, b, _, ()| fill(s, b));
    }
}

/// The size is the number of timers, each with a key of its own.
fn timers(criterion: &mut Criterion) {
    for size in [10, 1_000_000, 10_000_000] {
        let mut suite = Suite::new(criterion, ("timers", size), |b| {
            let state = b.states().event_timers("state")?;
            (0..size).try_for_each(|n| state.set(&mut b.key(&n), n)).map(|()| state)
        });
        // Each checkpoint has one change to log.
        let id = std::cell::Cell::new(1);
        let checkpoint = |s: &tidelog::state::Timers<_>, b: &mut Backend<u64>, n| {
            id.set(id.get() + 1);
            s.set(&mut b.key(&n), n).map(|()| b.checkpoint(id.get()))
        };
        suite.time_and_undo("checkpoint, worker held", checkpoint, |_, _, _, taken| taken.wait());
        suite.time("checkpoint, complete", |s, b, n| checkpoint(s, b, n)?.wait());
        suite.time("next_time", |s, b, _| s.next_time(b));
        suite.time_and_undo(
            "set",
            |s, b, n| s.set(&mut b.key(&n), n + 1),
            |s, b, n, ()| s.delete(&mut b.key(&n), n + 1),
        );
        suite.time_and_undo(
            "delete",
            |s, b, n| s.delete(&mut b.key(&n), n),
            |s, b, n, ()| s.set(&mut b.key(&n), n),
        );
        suite.time_and_undo(
            "fire",
            |s, b, _| Ok(s.fire(b, u64::MAX)?.expect("a timer")),
            |s, b, _, fired| s.set(&mut b.key(&fired.key), fired.time + size),
        );
    }
}

/// The size is the number of items.
fn operator_state(criterion: &mut Criterion) {
    for size in SIZES {
        let mut suite = Suite::<(), _>::new(criterion, ("operator list", size), |b| {
            let state = b.states().split_list::<u64>("state")?;
            state.replace(b, 0..size).map(|()| state)
        });
        suite.time("get all", |s, b, _| s.get(b));
        suite.time("replace all", |s, b, n| s.replace(b, n..n + size));
        suite.time_and_undo("clear", |s, b, _| s.clear(b), |s, b, _, ()| s.replace(b, 0..size));
        let pushed = std::cell::Cell::new(0);
        suite.time_and_undo(
            "push",
            |s, b, n| s.push(b, &n),
            |s, b, _, ()| match pushed.replace((pushed.get() + 1) % size) + 1 == size {
                true => s.replace(b, 0..size),
                false => Ok(()),
            },
        );
        drop(suite);

        let fill = |s: &tidelog::state::BroadcastState<u64, u64>, b: &mut Backend<()>| {
            (0..size).try_for_each(|n| s.put(b, &n, &n))
        };
        let mut suite = Suite::new(criterion, ("broadcast", size), |b| {
            let state = b.states().broadcast("state")?;
            fill(&state, b).map(|()| state)
        });
        suite.time("get", |s, b, n| s.get(b, &n));
        suite.time("contains", |s, b, n| s.contains(b, &n));
        suite.time("entries", |s, b, _| s.entries(b));
        suite.time("put", |s, b, n| s.put(b, &n, &fastrand::u64(..)));
        suite.time_and_undo("remove", |s, b, n| s.remove(b, &n), |s, b, n, ()| s.put(b, &n, &n));
        suite.time_and_undo("clear", |s, b, _| s.clear(b), |s, b, _, ()| fill(s, b));
    }
}

criterion_group! {
    name = operations;
    config = Criterion::default()
        .sample_size(10)
        .nresamples(2000)
        .warm_up_time(Duration::from_millis(50))
        .measurement_time(Duration::from_millis(200));
    targets = values, string_keys, large_values, folds, lists, maps, timers, operator_state
}
criterion_main!(operations);
