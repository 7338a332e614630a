use super::*;

const MB: f64 = 1e6;
const FREE: Costs = Costs { collapse: 0.0, sort: 0.0, encode: 0.0, decode: 0.0, records: 0.0 };

/// Nothing takes any time, until a test says so.
fn free() -> Model {
    Model {
        network: Network { read: 0.0, write: 0.0, transfer: 0.0 },
        costs: FREE,
        startup: 0.0,
        parallel: false,
        is_only_process: true,
        download: 2.0 * MB,
        sort_memory: 100.0 * MB,
        fill: fill(0.0),
        snapshot: Size::default(),
        log: Size::default(),
        growth: Size::default(),
        checkpoint_gap: 0.0,
    }
}

fn fill(resident: f64) -> Option<Fill> {
    Some(Fill { resident, is_whole_state: true })
}

/// Bytes that compress to nothing, and so take no time to download.
fn megabytes(raw: f64, objects: f64) -> Size {
    Size { stored: 0.0, raw: raw * MB, objects }
}

/// A second to start, and a tenth of a second more for each second of log.
fn steady(seconds_of_log: f64) -> Model {
    let (growth, costs) = (megabytes(10.0, 5.0), Costs { collapse: 0.01 / MB, ..FREE });
    Model { startup: 1.0, costs, growth, log: growth * seconds_of_log, ..free() }
}

#[track_caller]
fn assert_takes(model: Model, seconds: f64) {
    let estimate = model.now().as_secs_f64();
    assert!((estimate - seconds).abs() < 1e-6, "{estimate} s, not {seconds}");
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

#[test]
fn an_empty_job_takes_ten_round_trips() {
    let network = Network { read: 0.03, write: 0.03, transfer: 1.0 };
    assert_takes(Model { network, costs: Costs::NOMINAL, ..free() }, 0.3);
}

#[test]
fn tiny_log_objects_cost_round_trips() {
    let network = Network { read: 0.1, write: 0.0, transfer: 0.0 };
    assert_takes(Model { network, log: megabytes(1.0, 640.0), ..free() }, 0.7 + 0.25 + 0.9);
    let beside_others = Model { network, is_only_process: false, ..free() };
    let log = Size { stored: 100.0, ..megabytes(1.0, 640.0) };
    assert_takes(Model { log, ..beside_others }, 0.7 + 0.25 + 1.9);
}

#[test]
fn the_snapshot_counts_only_if_the_state_fits_in_memory() {
    let network = Network { read: 0.0, write: 0.0, transfer: 0.1 / MB };
    let snapshot = Size { stored: 160.0 * MB, ..megabytes(320.0, 10.0) };
    let model = Model { network, snapshot, ..free() };
    assert_takes(model, 1.0);
    assert_takes(Model { fill: None, costs: Costs::NOMINAL, ..model }, 0.0);
}

#[test]
fn a_second_core_shortens_the_replay() {
    let model = Model {
        costs: Costs { collapse: 0.01 / MB, ..FREE },
        log: megabytes(190.0, 1.0),
        ..free()
    };
    assert_takes(model, 1.9);
    assert_takes(Model { parallel: true, ..model }, 1.0);
}

#[test]
fn only_the_live_part_of_a_long_log_is_encoded() {
    let (costs, log) = (Costs { encode: 0.01 / MB, ..FREE }, megabytes(1000.0, 1.0));
    let model = Model { costs, log, fill: fill(300.0 * MB), ..free() };
    let allocation = 0.09;
    assert_takes(model, 2.0 + allocation);
    let partial = Some(Fill { resident: 300.0 * MB, is_whole_state: false });
    assert_takes(Model { fill: partial, ..model }, 10.0 + allocation);
    assert_takes(Model { fill: None, ..model }, 10.0);
}

#[test]
fn a_target_leaves_time_for_the_materialization_and_a_checkpoint() {
    // The aim is 7.5 s, which 65 s of log reach.
    let mut target = Target::new(secs(10));
    target.materialized(secs(4));
    let period = |log| target.period(&Model { checkpoint_gap: 6.0, ..steady(log) });
    assert_eq!(period(54.9), LONGEST_PERIOD);
    assert_eq!(period(55.1), secs(4));
    assert!(target.out_of_reach(&steady(1000.0)).is_none());
}

#[test]
fn a_target_out_of_reach_gives_its_reason_and_a_calm_period() {
    let mut target = Target::new(secs(1));
    target.materialized(secs(5));
    let why = target.out_of_reach(&steady(0.0)).unwrap().to_string();
    assert!(why.contains("1.5s at best: 1.0s to start") && why.contains("500.0ms for the log"));
    assert_eq!(target.period(&steady(7.0)), LONGEST_PERIOD);
    assert_eq!(target.period(&steady(8.0)), secs(10));
}

#[test]
fn requests_give_latency_and_transfer_rate() {
    let mut estimator = Measurements::new(false);
    for millis in [20, 500, 25, 30, 24] {
        estimator.request(Direction::Read, 100, Duration::from_millis(millis));
    }
    estimator.request(Direction::Write, 100, Duration::from_millis(40));
    estimator.request(Direction::Write, 10_000_000, Duration::from_millis(240));
    let Network { read, write, transfer } = estimator.to_model(&Budget::new(1 << 30), None).network;
    assert_eq!((read, write, (1.0 / transfer / MB).round()), (0.025, 0.04, 50.0));
}

#[test]
fn growth_follows_a_change_of_pace() {
    let start = Instant::now();
    let mut growth = Growth::new(start);
    for second in 1..=20 {
        growth.add(start + secs(second), megabytes(if second <= 10 { 50.0 } else { 2.0 }, 1.0));
    }
    assert_eq!(growth.per_second.raw.round(), 2.0 * MB);
    growth.add(start + secs(80), megabytes(60.0, 1.0));
    assert_eq!(growth.per_second.raw.round(), MB);
}
