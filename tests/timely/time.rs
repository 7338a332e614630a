//! Watermarks and timers.

use std::time::Duration;

use tidelog::connect::{Polled, Sequence, Source, Start};
use tidelog::state::{Spec, Ttl};
use tidelog::timely::timely::dataflow::operators::vec::Map;
use tidelog::timely::{Flow, Pacing, Runner, Stateful, Stream};
use tidelog::{ManualClock, Result};

use crate::support::{Counter, Endless, INTERVAL, Site, sorted, stop_after, wait_until};

const IDLE_TIMEOUT: Duration = Duration::from_millis(20);

/// Record `n` has the event time `n`.
fn times(count: u64) -> impl Source<Record = u64> {
    Sequence::new(count, |n| n).event_time(|n| n)
}

/// Sums `(key, time, amount)` in tumbling windows, and gives each sum the last time of its window.
fn windows<'s>(
    flow: &Flow<'s>,
    name: &str,
    length: u64,
    records: Stream<'s, (u64, u64, u64)>,
) -> Result<Stream<'s, (u64, u64, u64)>> {
    records.keyed_unary(
        flow,
        name,
        |record| &record.0,
        |states| {
            let sums = states.namespaced::<u64>().reducing("sums", |a: u64, b| a + b)?;
            Ok((sums, states.event_timers("ends")?))
        },
        move |(sums, ends), records, cx| {
            for (key, time, amount) in records {
                assert!(!cx.is_late(time), "{time} came after watermark {:?}", cx.watermark());
                let last = time / length * length + length - 1;
                sums.add(&mut cx.state.key(&key).within(&last), amount)?;
                ends.set(&mut cx.state.key(&key), last)?;
            }
            while let Some(timer) = cx.fire(ends)? {
                let window = &mut cx.state.key(&timer.key).within(&timer.time);
                cx.output.extend(sums.get(window)?.map(|sum| (timer.key, timer.time, sum)));
                sums.clear(window)?;
            }
            Ok(())
        },
    )
}

/// Counts the records of each 1,000 ms in two stages, with an exchange before each.
fn count_in_stages(
    site: &Site,
    flow: &Flow,
    source: impl Source<Record = u64> + 'static,
) -> Result<()> {
    let records = flow.source("times", source)?.map(|time| (time % 23, time, 1));
    let partial = windows(flow, "partial", 100, records)?;
    let total =
        windows(flow, "total", 1000, partial.map(|(_, time, sum)| (time / 1000, time, sum)))?;
    site.write(flow, total.map(|(window, _, sum)| format!("{window} {sum}")))
}

fn full_windows(count: u64) -> Vec<String> {
    sorted((0..count).map(|window| format!("{window} 1000")))
}

fn impatient(runner: Runner) -> Runner {
    let mut pacing = Pacing::default();
    pacing.idle_timeout = IDLE_TIMEOUT;
    runner.pacing(pacing)
}

#[test]
fn no_watermark_overtakes_a_record_and_the_end_of_input_fires_the_rest() -> Result<()> {
    let site = Site::new();
    site.runner(4).run(|flow| count_in_stages(&site, flow, times(30_500)))?;
    assert_eq!(site.lines(), sorted(full_windows(30).into_iter().chain(["30 500".into()])));
    Ok(())
}

#[test]
fn a_stop_leaves_open_windows_to_the_next_run() -> Result<()> {
    let site = Site::new();
    stop_after(
        || wait_until(|| site.lines() == full_windows(5)),
        |stop| {
            let runner = site.runner(3).stop_on(stop);
            runner.run(|flow| count_in_stages(&site, flow, Endless(times(5500))))
        },
    )?;
    assert_eq!(site.lines(), full_windows(5));
    site.runner(2).run(|flow| count_in_stages(&site, flow, times(9000)))?;
    assert_eq!(site.lines(), full_windows(9));
    Ok(())
}

#[test]
fn idle_finished_and_timeless_sources_do_not_hold_the_watermark_back() -> Result<()> {
    let site = Site::new();
    let one_window = || site.lines() == full_windows(1);
    stop_after(
        || wait_until(one_window),
        |stop| {
            impatient(site.runner(1)).stop_on(stop).run(|flow| {
                flow.source("idle", Endless(times(0)))?;
                flow.source("finished", times(10))?;
                let busy = flow.timeless_source("timeless", Sequence::new(u64::MAX / 2, |n| n))?;
                flow.keep_pace_with(busy);
                count_in_stages(&site, flow, Endless(times(1500)))
            })
        },
    )?;
    assert!(one_window());
    Ok(())
}

/// Has a watermark of 99 and no records, as if behind an outage, until it is told to be caught up.
#[derive(Clone, Default)]
struct Stalled {
    polls: Counter,
    caught_up: Counter,
}

impl Source for Stalled {
    type Record = u64;
    type Position = u64;

    fn open(&mut self, _: &Start, _: Vec<u64>) -> Result<()> {
        Ok(())
    }

    fn poll(&mut self, _: &mut Vec<u64>) -> Result<Polled> {
        self.polls.add(1);
        Ok(Polled::Idle)
    }

    fn watermark(&self) -> Option<u64> {
        Some(99)
    }

    fn is_caught_up(&self) -> bool {
        self.caught_up.get() > 0
    }

    fn positions(&mut self, _: u64) -> Result<Vec<u64>> {
        Ok(Vec::new())
    }
}

#[test]
fn a_silent_source_holds_the_watermark_back_until_it_is_caught_up() -> Result<()> {
    let (site, stalled, [read, watermark]) =
        (Site::new(), Stalled::default(), <[Counter; 2]>::default());
    let script = || {
        wait_until(|| read.get() == 5000 && watermark.get() >= 99);
        // It is asked again and again, for several times the idle timeout.
        for _ in 0..10 {
            std::thread::sleep(IDLE_TIMEOUT);
            let polls = stalled.polls.get();
            wait_until(|| stalled.polls.get() > polls);
        }
        assert_eq!(watermark.get(), 99);
        stalled.caught_up.add(1);
        wait_until(|| watermark.get() == 4999);
    };
    stop_after(script, |stop| {
        impatient(site.runner(1)).stop_on(stop).run(|flow| {
            let (read, watermark) = (read.clone(), watermark.clone());
            flow.source("stalled", stalled.clone())?;
            let lines = flow.source("times", Endless(times(5000)))?.keyed_unary(
                flow,
                "watch",
                |n| n,
                |_| Ok(()),
                move |(), records, cx| {
                    read.add(records.len() as u64);
                    watermark.raise_to(cx.watermark().unwrap_or(0));
                    Ok(())
                },
            )?;
            site.write(flow, lines)
        })
    })?;
    Ok(())
}

#[test]
fn a_source_without_a_watermark_holds_it_back_and_a_restore_keeps_it() -> Result<()> {
    let (site, seen) = (Site::new(), Counter::default());
    // Writes the watermark that the last record meets.
    let watch = |flow: &Flow, last: u64, has_watermark: bool| {
        let records = Sequence::new(last + 1, |n| n);
        let records = if has_watermark { records.event_time(|n| n) } else { records };
        let seen = seen.clone();
        let lines = flow.source("records", Endless(records))?.keyed_unary(
            flow,
            "watch",
            |n| n,
            |_| Ok(()),
            move |(), mut records, cx| {
                seen.raise_to(cx.watermark().unwrap_or(0));
                if !has_watermark && records.any(|n| n == last) {
                    cx.output.push(format!("{:?}", cx.watermark()));
                }
                Ok(())
            },
        )?;
        site.write(flow, lines)
    };
    stop_after(
        || wait_until(|| seen.get() == 999),
        |stop| site.runner(2).stop_on(stop).run(|flow| watch(flow, 999, true)),
    )?;
    stop_after(
        || wait_until(|| !site.lines().is_empty()),
        |stop| site.runner(3).stop_on(stop).run(|flow| watch(flow, 5000, false)),
    )?;
    assert_eq!(site.lines(), ["Some(999)"]);
    Ok(())
}

#[test]
fn timers_by_the_clock_fire_and_are_committed_without_input_also_after_a_restore() -> Result<()> {
    let (site, clock, set) = (Site::new(), ManualClock::default(), Counter::default());
    let run = |workers, stop| {
        let runner = Runner::new(site.job().clock(clock.clone())).workers(workers).stop_on(stop);
        runner.interval(INTERVAL).run(|flow| {
            let set = set.clone();
            let rung = flow.source("alarms", Endless(times(300)))?.keyed_unary(
                flow,
                "ring",
                |n| n,
                |states| states.processing_timers("alarms"),
                move |alarms, times, cx| {
                    for time in times {
                        alarms.set(&mut cx.state.key(&time), time + 1)?;
                        set.add(1);
                    }
                    while let Some(timer) = cx.fire_by_clock(alarms)? {
                        cx.output.push(timer.key.to_string());
                    }
                    Ok(())
                },
            )?;
            site.write(flow, rung)
        })
    };
    let rung = |count: u64| sorted((0..count).map(|n| n.to_string()));
    let script = || {
        wait_until(|| set.get() == 300);
        clock.advance(Duration::from_millis(100));
        wait_until(|| site.lines().len() >= 100);
    };
    stop_after(script, |stop| run(2, stop))?;
    assert_eq!(site.lines(), rung(100));

    clock.advance(Duration::from_millis(150));
    stop_after(|| wait_until(|| site.lines().len() >= 250), |stop| run(3, stop))?;
    assert_eq!(site.lines(), rung(250));
    Ok(())
}

#[test]
fn expired_state_is_cleaned_up_and_checkpointed_without_input() -> Result<()> {
    let (site, clock) = (Site::new(), ManualClock::default());
    let job = std::sync::OnceLock::<tidelog::Job>::new();
    let log_bytes = || job.wait().stats().log_bytes_uploaded;
    let script = || {
        wait_until(|| site.lines().len() == 2000);
        // The sweep reads the store.
        tidelog::block_on(job.wait().materialize()).unwrap();
        // Only the deletes can make the log grow by this much.
        let before = log_bytes();
        clock.advance(Duration::from_secs(2));
        wait_until(|| log_bytes() > before + 2000);
    };
    stop_after(script, |stop| {
        let runner = Runner::new(site.job().clock(clock.clone())).interval(INTERVAL).stop_on(stop);
        runner.on_start(|started| drop(job.set(started.clone()))).run(|flow| {
            let spec = Spec::<u64>::new("seen").ttl(Ttl::after_write(Duration::from_secs(1)));
            let keys = Sequence::new(2000, |n| fastrand::Rng::with_seed(n).u64(..));
            let lines = flow.source("keys", Endless(keys))?.keyed_unary(
                flow,
                "remember",
                |key| key,
                |states| states.value(spec),
                |seen, mut keys, cx| {
                    keys.try_for_each(|key| {
                        cx.output.push(key.to_string());
                        seen.set(&mut cx.state.key(&key), &key)
                    })
                },
            )?;
            site.write(flow, lines)
        })
    })?;
    Ok(())
}
