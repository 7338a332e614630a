use std::time::{Duration, Instant};

use tidelog::runtime::Decision::{Abort, Start};
use tidelog::runtime::{Coordinator, CoordinatorOptions};
use tidelog::{Error, ErrorKind, Result};

/// A coordinator with an interval of 10 s, and the time that many seconds after its start.
fn start(set: impl FnOnce(&mut CoordinatorOptions)) -> (Coordinator, impl Fn(u64) -> Instant) {
    let (mut options, zero) = (CoordinatorOptions::every(Duration::from_secs(10)), Instant::now());
    set(&mut options);
    (Coordinator::new(options, 1, zero).unwrap(), move |s| zero + Duration::from_secs(s))
}

fn aborted() -> Error {
    Error::new(ErrorKind::Aborted, "no answer")
}

#[test]
fn the_interval_runs_from_start_to_start_and_missed_ones_are_not_made_up() -> Result<()> {
    let (mut c, at) = start(|o| o.skip_idle = false);
    assert_eq!((c.poll(at(9))?, c.poll(at(10))?), (None, Some(Start(1))));
    c.completed(1, at(13));
    assert_eq!(c.wake_at(), Some(at(20)));
    assert_eq!(c.poll(at(75))?, Some(Start(2)));
    c.completed(2, at(75));
    assert_eq!(c.wake_at(), Some(at(85)));
    Ok(())
}

#[test]
fn a_pause_runs_from_the_end_and_allows_one_at_a_time() -> Result<()> {
    let (mut c, at) = start(|o| (o.min_pause, o.max_concurrent) = (Duration::from_secs(5), 3));
    c.poll(at(10))?;
    c.note_activity();
    assert_eq!(c.poll(at(30))?, None);
    c.completed(1, at(30));
    assert_eq!((c.poll(at(34))?, c.poll(at(35))?), (None, Some(Start(2))));
    Ok(())
}

#[test]
fn concurrency_is_bounded_and_a_later_checkpoint_ends_earlier_ones() -> Result<()> {
    let (mut c, at) = start(|o| (o.max_concurrent, o.skip_idle) = (2, false));
    let decisions = [c.poll(at(10))?, c.poll(at(20))?, c.poll(at(30))?];
    assert_eq!(decisions, [Some(Start(1)), Some(Start(2)), None]);
    assert_eq!(c.wake_at(), Some(at(130)));
    c.completed(2, at(31));
    assert_eq!((c.pending(), c.last_complete()), (0, Some(2)));
    Ok(())
}

#[test]
fn an_idle_job_takes_only_requested_checkpoints_and_repeats_failed_ones() -> Result<()> {
    let (mut c, at) = start(|_| ());
    c.poll(at(10))?;
    c.completed(1, at(10));
    assert_eq!((c.wake_at(), c.poll(at(1000))?), (None, None));
    assert_eq!((c.request(), c.poll(at(1000))?), (2, Some(Start(2))));
    c.failed(2, &aborted(), at(1001))?;
    assert_eq!((c.poll(at(1001))?, c.poll(at(1010))?), (None, Some(Start(3))));
    Ok(())
}

#[test]
fn failures_count_once_and_in_a_row() -> Result<()> {
    let (mut c, at) = start(|o| (o.tolerated_failures, o.skip_idle) = (Some(1), false));
    c.poll(at(10))?;
    assert_eq!(c.poll(at(130))?, Some(Abort(1)));
    c.failed(1, &aborted(), at(130))?;
    c.completed(1, at(131));
    c.poll(at(131))?;
    c.failed(2, &aborted(), at(132))?;
    c.poll(at(141))?;
    let error = c.failed(3, &aborted(), at(142)).unwrap_err();
    assert_eq!(error.to_string(), "gave up after 2 failed checkpoint(s) in 11s: no answer");
    assert!(c.poll(at(200)).is_err());
    Ok(())
}

#[test]
fn by_default_an_outage_is_ridden_out_for_fifteen_minutes() {
    let (mut c, at) = start(|_| ());
    let gave_up = (0..2000).find(|&s| match c.poll(at(s)).unwrap() {
        Some(Start(id)) => c.failed(id, &aborted(), at(s)).is_err(),
        _ => false,
    });
    assert_eq!(gave_up, Some(910));
}

#[test]
fn errors_that_do_not_pass_stop_it_at_once() {
    use ErrorKind::*;
    for kind in [Fenced, Refused, Invalid, Incompatible, Damaged, Local, Closed] {
        let (mut c, at) = start(|_| ());
        assert_eq!(c.failed(1, &Error::new(kind, "no"), at(0)).unwrap_err().kind(), kind);
        assert_eq!(c.poll(at(10)).unwrap_err().kind(), kind);
    }
}

#[test]
fn options_are_loaded_and_checked() {
    let load = serde_json::from_str::<CoordinatorOptions>;
    let expected = CoordinatorOptions::every(Duration::from_millis(200));
    assert_eq!(load(r#"{"interval": "200ms"}"#).unwrap(), expected);
    assert!(load(r#"{"intervall": "1s"}"#).is_err());
    for bad in [r#"{"interval": "0s"}"#, r#"{"max_concurrent": 0}"#, r#"{"min_pause": "99y"}"#] {
        let refused = Coordinator::new(load(bad).unwrap(), 1, Instant::now());
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Invalid);
    }
}
