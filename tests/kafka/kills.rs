//! The example as a process of its own, killed and rescaled while its input grows.

use std::collections::BTreeMap;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tidelog::Result;
use tidelog::kafka::Record;
use tidelog::kafka::rdkafka::producer::Producer;

use crate::cluster::{Cluster, send};
use crate::coordinator::Moment;
use crate::{DEADLINE, create_directory, example, until};

const ARGUMENTS: &str = "TIDELOG_TEST_KAFKA_JOB";
const INPUTS: i32 = 4;
const OUTPUTS: i32 = 3;

#[test]
#[ignore = "it is the process that the test below kills"]
fn job() {
    if let Ok(arguments) = std::env::var(ARGUMENTS) {
        example::run(&Vec::from_iter(arguments.lines().map(String::from))).unwrap();
    }
}

/// Dropping it sends SIGKILL.
struct Running(Child);

impl Running {
    fn start(arguments: [&str; 4]) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["kills::job", "--exact", "--ignored", "--nocapture"]).stdout(Stdio::null());
        Self(command.env(ARGUMENTS, arguments.join("\n")).spawn().unwrap())
    }

    fn check(&mut self) {
        assert_eq!(self.0.try_wait().unwrap(), None, "the job has ended");
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn each_result_is_committed_once_through_kills_and_rescaling() -> Result<()> {
    let (from, to, directory) = (Cluster::any(), Cluster::mock(), create_directory());
    let (input, output) = (from.new_topic(INPUTS), to.new_topic(OUTPUTS));
    let topics = [format!("{}/{input}", from.address), format!("{}/{output}", to.address)];
    let checkpoints = directory.path().to_str().unwrap();
    let start = |workers| Running::start([&topics[0], &topics[1], checkpoints, workers]);
    let (producer, mut rng) = (from.producer(), fastrand::Rng::with_seed(5));
    let mut expected = BTreeMap::<String, Vec<String>>::new();
    let mut feed = |job: &mut Running| {
        let key = format!("key-{}", rng.u32(..20));
        send(&producer, &input, rng.i32(0..INPUTS), &Record::new(key.clone(), ""));
        let counts = expected.entry(key).or_default();
        counts.push((counts.len() + 1).to_string());
        std::thread::sleep(Duration::from_millis(10));
        job.check();
    };

    let coordinator = to.coordinator();
    let moments = [Some(Moment::BeforeCommit), Some(Moment::AfterCommit), None].into_iter().cycle();
    for (workers, moment) in ["2", "3", "1", "4", "2", "5", "1", "3", "2"].into_iter().zip(moments)
    {
        let (before, mut job) = (coordinator.state.lock().commits, start(workers));
        // More commits than a recovery has, so that this run has done work of its own.
        until(|| {
            feed(&mut job);
            Ok(coordinator.state.lock().commits > before + 8)
        })?;
        coordinator.state.lock().hold_at = moment;
        until(|| {
            feed(&mut job);
            Ok(coordinator.state.lock().hold_at.is_none())
        })?;
    }
    producer.flush(DEADLINE)?;

    // Once the group has all offsets, all results are in a complete checkpoint.
    let (total, mut job) = (expected.values().map(Vec::len).sum::<usize>(), start("3"));
    until(|| {
        job.check();
        let read: i64 = from.offsets(&format!("{input}-counts"), &input, INPUTS)?.iter().sum();
        Ok(read == total as i64 && to.read(&output, OUTPUTS)?.len() >= total)
    })?;
    coordinator.release();
    let mut results = BTreeMap::<_, Vec<_>>::new();
    for (key, count) in to.read(&output, OUTPUTS)? {
        results.entry(key).or_default().push(count);
    }
    assert_eq!(results, expected);
    let aborted = coordinator.state.lock().aborted;
    eprintln!("{total} results, and {aborted} aborted transactions");
    assert!(aborted >= 3);
    Ok(())
}
