use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};
use tidelog::offline::inspect;
use tidelog::{Job, Options, block_on};

fn tidelog(directory: &Path, arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tidelog"));
    command.current_dir(directory).args(arguments.split_whitespace()).output().unwrap()
}

fn stdout(output: &Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout.clone()).unwrap()
}

#[test]
fn tune_recommends_a_line_that_loads() {
    let directory = tempfile::tempdir().unwrap();
    let output = tidelog(
        directory.path(),
        "tune --keys 2000 --rate 2000 --interval 150ms --warmup 0s --duration 2s --max-restore 1h \
         --checkpoints <!--<script> --json --report report.html",
    );
    let advice: Value = serde_json::from_str(&stdout(&output)).unwrap();
    let rows = advice["intervals"].as_array().unwrap();
    let measured =
        rows.iter().filter(|row| row["measured"] == true && row["restore_ms"].is_number());
    let measured: Vec<_> = measured.map(|row| &row["materialize_interval_s"]).collect();
    assert_eq!(measured, [0.2, 0.5]);
    let longest = rows.last().unwrap();
    assert_eq!((&longest["measured"], &advice["meets_target"]), (&json!(false), &json!(true)));
    for figure in ["materialize_interval_s", "predicted_restore_ms"] {
        assert_eq!(advice[figure].as_f64().unwrap(), longest[figure]);
    }
    assert!(longest["monthly_usd"].as_f64() < rows[0]["monthly_usd"].as_f64());

    let (key, value) = advice["configuration"].as_str().unwrap().split_once(" = ").unwrap();
    let options: Options = serde_json::from_str(&format!("{{\"{key}\": {value}}}")).unwrap();
    assert_eq!(
        advice["materialize_interval_s"],
        options.materialize_interval.unwrap().as_secs_f64()
    );

    let page = fs::read_to_string(directory.path().join("report.html")).unwrap();
    assert!(page.contains("\\u003c!--\\u003cscript>") && !page.contains("<!--<script>"));
    assert_eq!(fs::read_dir(directory.path().join("<!--<script>")).unwrap().count(), 0);
}

#[test]
fn tune_fits_a_job_and_leaves_it_running() {
    let directory = tempfile::tempdir().unwrap();
    let location = directory.path().join("job");
    let job = block_on(Job::builder(&location).open()).unwrap();
    let mut backend = block_on(job.backend::<u32>("values")).unwrap();
    let (value, mut random) =
        (backend.value::<Vec<u8>>("value").unwrap(), fastrand::Rng::with_seed(1));
    for key in 0..100 {
        value.set(&mut backend.key(&key), &(0..5300).map(|_| random.u8(..)).collect()).unwrap();
    }
    backend.checkpoint(1).wait().unwrap();
    let before = block_on(inspect(&location)).unwrap();

    let arguments =
        "tune job --rate 1000 --storage disk --warmup 0s --duration 1s --max-restore 1ms";
    let text = stdout(&tidelog(directory.path(), arguments));
    let keys: u32 = text.split(' ').nth(1).unwrap().parse().unwrap();
    assert!((10_000..10_500).contains(&keys), "{text}");
    assert!(text.contains("No interval restores within"), "{text}");
    assert_eq!(block_on(inspect(&location)).unwrap(), before);
    backend.checkpoint(2).wait().unwrap();
}

#[test]
fn tune_fits_the_pace_of_a_job_that_has_stopped() {
    let directory = tempfile::tempdir().unwrap();
    let location = directory.path().join("job");
    let job = block_on(Job::builder(&location).open()).unwrap();
    let mut backend = block_on(job.backend::<u64>("values")).unwrap();
    let value = backend.value::<u64>("value").unwrap();
    for id in 1..=6 {
        (0..100).try_for_each(|key| value.set(&mut backend.key(&key), &id)).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(20));
        backend.checkpoint(id).wait().unwrap();
    }
    drop((backend, job));
    let history = block_on(inspect(&location)).unwrap().job.unwrap().history;
    let time = history[history.len() - 1].time.duration_since(history[0].time).unwrap();
    let interval = time.as_millis() as usize / (history.len() - 1);

    let output = tidelog(directory.path(), "tune job --duration 1ms --report report.html");
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(said.contains(&format!("--interval {interval}ms")), "{said}");
    // It was given no time to measure, and leaves no empty report.
    assert!(!output.status.success() && !directory.path().join("report.html").exists());
}

#[test]
fn bench_predicts_its_restore() {
    let directory = tempfile::tempdir().unwrap();
    let arguments =
        "bench --keys 1000 --rate 1000 --warmup 0s --duration 3s --max-restore 1h --json";
    let figures: Value =
        serde_json::from_str(&stdout(&tidelog(directory.path(), arguments))).unwrap();
    assert_eq!(figures["materializations"], 0);
    assert!(figures["predicted_restore_ms"].as_u64() > Some(0), "{figures}");
}

#[test]
fn bad_flags_are_refused_before_any_work() {
    let directory = tempfile::tempdir().unwrap();
    for (arguments, status, cause) in [
        ("tune --report missing/report.html", 1, "cannot write missing/report.html"),
        ("tune --interval 1h", 1, "no interval fits"),
        ("tune no-job", 1, "no-job"),
        ("tune --put-price nan", 2, "it must be from 0"),
        ("tune job --keys 5", 2, "cannot be used with"),
        ("run --max-restore 5s --materialize-interval 1s", 2, "cannot be used with"),
    ] {
        let output = tidelog(directory.path(), arguments);
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{arguments}: {message}");
        assert!(message.contains(cause), "{arguments}: {message}");
    }
}
