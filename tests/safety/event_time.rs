//! Watermarks and event-time timers across restarts, wrong timestamps and long series of timers.

use std::time::{Duration, SystemTime};

use tidelog::connect::{Polled, Sequence, Source, Start};
use tidelog::timely::{Flow, Pacing, Stateful, Stream};
use tidelog::{Job, Result, block_on, offline};

use crate::dataflow::{Counter, Endless, Site, sorted, stop_after, wait_until};
use crate::support::HOUR;

pub const MINUTE_MS: u64 = 60_000;
pub const DAY_MS: u64 = 24 * 60 * MINUTE_MS;

/// Counts the records of each key in tumbling windows, and drops late ones. A record is a key and
/// a time, and a result is a key, the window's last time and the count.
fn count_windows<'scope>(
    flow: &Flow<'scope>,
    name: &str,
    records: Stream<'scope, (u64, u64)>,
    window_ms: u64,
    on_fire: impl Fn() + 'static,
) -> Result<Stream<'scope, (u64, u64, u64)>> {
    records.keyed_unary(
        flow,
        name,
        |(key, _)| key,
        |states| {
            Ok((states.namespaced::<u64>().value::<u64>("counts")?, states.event_timers("ends")?))
        },
        move |(counts, ends), records, cx| {
            for (key, time) in records {
                let last = time / window_ms * window_ms + window_ms - 1;
                if !cx.is_late(last) {
                    counts.update(&mut cx.state.key(&key).within(&last), |n| n.unwrap_or(0) + 1)?;
                    ends.set(&mut cx.state.key(&key), last)?;
                }
            }
            while let Some(timer) = cx.fire(ends)? {
                on_fire();
                let count = counts.take(&mut cx.state.key(&timer.key).within(&timer.time))?;
                cx.output.extend(count.map(|count| (timer.key, timer.time, count)));
            }
            Ok(())
        },
    )
}

fn write_windows<'scope>(
    site: &Site,
    flow: &Flow<'scope>,
    windows: Stream<'scope, (u64, u64, u64)>,
) -> Result<()> {
    use tidelog::timely::timely::dataflow::operators::vec::Map;
    site.write(flow, windows.map(|(key, last, count)| format!("{key} {last} {count}")))
}

/// Counts the records of `source` by the minute.
pub fn count_minutes(
    site: &Site,
    flow: &Flow,
    source: impl Source<Record = (u64, u64)> + 'static,
) -> Result<()> {
    let windows = count_windows(flow, "minutes", flow.source("clicks", source)?, MINUTE_MS, || ())?;
    write_windows(site, flow, windows)
}

/// Returns the start of a minute that was an hour ago.
pub fn get_recent_minute() -> u64 {
    let now_ms = (SystemTime::UNIX_EPOCH.elapsed().unwrap() - HOUR).as_millis() as u64;
    now_ms / MINUTE_MS * MINUTE_MS
}

#[test]
fn a_window_that_the_end_of_input_has_fired_stays_closed() -> Result<()> {
    let site = Site::new();
    for (worker_count, record_count) in [(2, 6300), (3, 6300), (1, 12_000)] {
        let clicks = || Sequence::new(record_count, |n| (n % 10, 100 * n)).event_time(|n| 100 * n);
        site.runner(worker_count).run(|flow| count_minutes(&site, flow, clicks()))?;
    }
    let windows = (0..20).flat_map(|minute| (0..10).map(move |key| (minute, key)));
    let expected = windows.map(|(minute, key)| {
        format!("{key} {} {}", (minute + 1) * MINUTE_MS - 1, if minute == 10 { 30 } else { 60 })
    });
    assert_eq!(site.lines(), sorted(expected));
    Ok(())
}

#[test]
fn a_distant_timer_that_the_end_of_input_has_fired_makes_no_record_late() -> Result<()> {
    let site = Site::new();
    for record_count in [100, 200] {
        site.runner(1).run(|flow| {
            let times =
                flow.source("times", Sequence::new(record_count, |n| n).event_time(|n| n))?;
            let on_time = times.keyed_unary(
                flow,
                "timeouts",
                |_| &(),
                |states| states.event_timers("timeouts"),
                |timeouts, times, cx| {
                    for time in times {
                        timeouts.set(&mut cx.state.key(&()), time + DAY_MS)?;
                        cx.output.extend((!cx.is_late(time)).then(|| time.to_string()));
                    }
                    while cx.fire(timeouts)?.is_some() {}
                    Ok(())
                },
            )?;
            site.write(flow, on_time)
        })?;
    }
    assert_eq!(site.lines(), sorted((0..200).map(|time| time.to_string())));
    Ok(())
}

#[test]
fn a_record_that_is_a_day_ahead_makes_no_later_record_late() -> Result<()> {
    let (site, start) = (Site::new(), get_recent_minute());
    // The source's watermark follows the newest time that it has read.
    let get_time = move |n| start + 100 * n + if n == 599 { DAY_MS } else { 0 };
    let wrong = || {
        Sequence::new(1200, move |n| (0, get_time(n)))
            .event_time(move |n| get_time(if n > 599 { 599 } else { n }))
    };
    let read = Counter::default();
    stop_after(
        || wait_until(|| read.get() > 1),
        |stop| {
            let runner = site.runner(1).stop_on(stop).on_checkpoint(|_, _| _ = read.add(2));
            runner.run(|flow| count_minutes(&site, flow, Endless(wrong())))
        },
    )?;
    for record_count in [1800, 2400] {
        let corrected = || {
            Sequence::new(record_count, move |n| (0, get_time(n)))
                .event_time(move |n| start + 100 * n)
        };
        site.runner(1).run(|flow| count_minutes(&site, flow, corrected()))?;
    }
    let windows = [(1, 0, 599), (2, 0, 600), (3, 0, 600), (4, 0, 600), (1, DAY_MS, 1)];
    let expected =
        windows.map(|(minute, lead, n)| format!("0 {} {n}", start + lead + minute * MINUTE_MS - 1));
    assert_eq!(site.lines(), sorted(expected));
    Ok(())
}

const TIMER_COUNT: u64 = 2000;

/// Gives each key one window, whose timer takes a millisecond, and then counts those windows in one.
fn build_slow_timers(site: &Site, flow: &Flow, fired: &Counter) -> Result<()> {
    use tidelog::timely::timely::dataflow::operators::vec::Map;

    let (records, fired) =
        (flow.source("keys", Sequence::new(TIMER_COUNT, |n| (n, 0)))?, fired.clone());
    let on_fire = move || {
        fired.add(1);
        std::thread::sleep(Duration::from_millis(1));
    };
    let windows = count_windows(flow, "each", records, MINUTE_MS, on_fire)?;
    let total =
        count_windows(flow, "total", windows.map(|(_, last, _)| (0, last)), MINUTE_MS, || ())?;
    write_windows(site, flow, total)
}

#[test]
fn checkpoints_complete_during_a_long_series_of_timers() -> Result<()> {
    let (site, fired, mut fired_at_checkpoints) = (Site::new(), Counter::default(), Vec::new());
    let runner = site.runner(2).on_checkpoint(|_, _| fired_at_checkpoints.push(fired.get()));
    runner.run(|flow| build_slow_timers(&site, flow, &fired))?;
    fired_at_checkpoints.retain(|count| (TIMER_COUNT / 4..TIMER_COUNT).contains(count));
    assert!(!fired_at_checkpoints.is_empty());
    assert_eq!(site.lines(), [format!("0 59999 {TIMER_COUNT}")]);
    Ok(())
}

#[test]
fn a_stop_interrupts_a_long_series_of_timers_and_the_next_run_fires_the_rest() -> Result<()> {
    let (site, fired) = (Site::new(), Counter::default());
    let outcome = stop_after(
        || wait_until(|| fired.get() > 0),
        |stop| site.runner(1).stop_on(stop).run(|flow| build_slow_timers(&site, flow, &fired)),
    )?;
    assert!(outcome.stopped && fired.get() < TIMER_COUNT, "{} fired", fired.get());
    assert!(block_on(offline::verify(site.checkpoints()))?.damage.is_empty());
    site.runner(3).run(|flow| build_slow_timers(&site, flow, &fired))?;
    assert_eq!((fired.get(), site.lines()), (TIMER_COUNT, vec![format!("0 59999 {TIMER_COUNT}")]));
    Ok(())
}

#[test]
fn the_sources_wait_while_checkpoints_interrupt_timers() -> Result<()> {
    let (site, fired, read) = (Site::new(), Counter::default(), Counter::default());
    // The first records make all timers due, and the others set none.
    let mut read_at_checkpoints = Vec::new();
    let on_checkpoint = |_, _: &Job| read_at_checkpoints.push((fired.get(), read.get()));
    stop_after(
        || wait_until(|| fired.get() >= TIMER_COUNT),
        |stop| {
            site.runner(1).stop_on(stop).on_checkpoint(on_checkpoint).run(|flow| {
                let (read, fired) = (read.clone(), fired.clone());
                let get_time = |n| if n < TIMER_COUNT { 0 } else { MINUTE_MS };
                let get_record = move |n| {
                    read.add(1);
                    (n % TIMER_COUNT, get_time(n))
                };
                let records = Sequence::new(u64::MAX, get_record).event_time(get_time);
                let on_fire = move || {
                    fired.add(1);
                    std::thread::sleep(Duration::from_millis(1));
                };
                let records = flow.source("keys", records)?;
                write_windows(
                    &site,
                    flow,
                    count_windows(flow, "each", records, MINUTE_MS, on_fire)?,
                )
            })
        },
    )?;
    read_at_checkpoints.retain(|(count, _)| (TIMER_COUNT / 2..TIMER_COUNT).contains(count));
    assert!(read_at_checkpoints.len() > 1, "{read_at_checkpoints:?}");
    read_at_checkpoints.dedup_by_key(|(_, read_count)| *read_count);
    assert_eq!(read_at_checkpoints.len(), 1, "{read_at_checkpoints:?}");
    Ok(())
}

/// Gives all of the inner source's splits to subtask 0.
struct SingleSplit<S> {
    inner: S,
    is_assigned: bool,
}

impl<S: Source> Source for SingleSplit<S> {
    type Record = S::Record;
    type Position = S::Position;

    fn open(&mut self, start: &Start, positions: Vec<S::Position>) -> Result<()> {
        let mut only = start.clone();
        (self.is_assigned, only.subtask) = (start.subtask.index == 0, tidelog::Subtask::ONLY);
        self.inner.open(&only, positions)
    }

    fn poll(&mut self, batch: &mut Vec<S::Record>) -> Result<Polled> {
        if self.is_assigned { self.inner.poll(batch) } else { Ok(Polled::Idle) }
    }

    fn watermark(&self) -> Option<u64> {
        self.inner.watermark()
    }

    fn is_caught_up(&self) -> bool {
        true
    }

    fn positions(&mut self, id: u64) -> Result<Vec<S::Position>> {
        if self.is_assigned { self.inner.positions(id) } else { Ok(Vec::new()) }
    }
}

#[test]
fn a_subtask_without_a_split_does_not_hold_the_watermark() -> Result<()> {
    let (site, mut pacing) = (Site::new(), Pacing::default());
    pacing.idle_timeout = HOUR;
    let source = || {
        let inner = Endless(Sequence::new(700, |n| (0, 100 * n)).event_time(|n| 100 * n));
        SingleSplit { inner, is_assigned: false }
    };
    stop_after(
        || wait_until(|| !site.lines().is_empty()),
        |stop| {
            site.runner(3)
                .pacing(pacing)
                .stop_on(stop)
                .run(|flow| count_minutes(&site, flow, source()))
        },
    )?;
    assert_eq!(site.lines(), ["0 59999 600"]);
    Ok(())
}

#[test]
fn a_job_with_only_timeless_sources_has_no_late_records() -> Result<()> {
    let site = Site::new();
    site.runner(2).run(|flow| {
        let records = flow.timeless_source("clicks", Sequence::new(5000, |_| (0, 0)))?;
        write_windows(&site, flow, count_windows(flow, "minutes", records, MINUTE_MS, || ())?)
    })?;
    assert_eq!(site.lines(), ["0 59999 5000"]);
    Ok(())
}
