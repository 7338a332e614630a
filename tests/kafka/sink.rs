use std::task::Waker;
use std::time::Duration;

use tidelog::connect::SinkDriver;
use tidelog::kafka::rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use tidelog::kafka::{Forgotten, KafkaSink, KafkaSource, Record};
use tidelog::{Backend, ByteSize, ErrorKind, Job, Result, Subtask, block_on};

use crate::cluster::Cluster;
use crate::coordinator::Moment;
use crate::source::Readers;
use crate::{create_directory, open, until};

/// All subtasks of a sink.
struct Writers {
    job: Job,
    drivers: Vec<SinkDriver<KafkaSink>>,
    /// It is last to each barrier, so that no driver sees the checkpoint complete before a poll.
    last: Backend<()>,
    next_id: u64,
}

impl Writers {
    /// Returns when recovery is over.
    fn open(job: Job, count: u32, sink: impl Fn() -> KafkaSink) -> Result<Self> {
        let open = |index| {
            let (subtask, waker) = (Subtask { index, count }, Waker::noop().clone());
            block_on(SinkDriver::open(&job, "output", subtask, sink(), waker))
        };
        let drivers = (0..count).map(open).collect::<Result<_>>()?;
        let last = block_on(job.backend("last"))?;
        let mut writers = Self { drivers, last, next_id: job.next_checkpoint_id(), job };
        writers.settle().map(|()| writers)
    }

    /// Has each subtask write one record, and completes a checkpoint that none of them has seen.
    fn checkpoint(&mut self, value: &str) -> Result<()> {
        for (index, driver) in self.drivers.iter_mut().enumerate() {
            driver.write(Record::new(index.to_string(), value.to_owned()))?;
            driver.barrier(self.next_id)?;
        }
        self.next_id += 1;
        self.last.checkpoint(self.next_id - 1).wait().map(drop)
    }

    fn settle(&mut self) -> Result<()> {
        self.drivers.iter_mut().try_for_each(settle)
    }
}

fn settle(driver: &mut SinkDriver<KafkaSink>) -> Result<()> {
    until(|| driver.poll().map(|()| driver.is_settled()))
}

/// A topic of one partition. Its name is also the sink's.
struct Target {
    cluster: Cluster,
    topic: String,
}

impl Target {
    fn new() -> Self {
        let cluster = Cluster::mock();
        Self { topic: cluster.new_topic(1), cluster }
    }

    fn sink(&self) -> KafkaSink {
        KafkaSink::new(&self.cluster.config, &self.topic, &self.topic)
    }

    fn lines(&self) -> Result<Vec<String>> {
        let output = self.cluster.read(&self.topic, 1)?;
        Ok(output.iter().map(|(key, value)| format!("{key}{value}")).collect())
    }
}

#[test]
fn records_are_written_whole_and_only_once_their_checkpoint_is_complete() -> Result<()> {
    let (target, directories) = (Target::new(), [create_directory(), create_directory()]);
    let sink = || target.sink().max_pending(ByteSize(1));
    let mut writers = Writers::open(open(&directories[0])?, 1, sink)?;
    let tombstone = Record {
        key: Some("key".into()),
        value: None,
        headers: vec![("a".into(), Some("1".into())), ("b".into(), Some("2".into()))],
        timestamp: Some(1_700_000_000_000),
    };
    writers.drivers[0].write(tombstone.clone())?;
    writers.drivers[0].poll()?;
    assert!(!writers.drivers[0].is_ready()?);
    assert!(target.lines()?.is_empty());
    writers.checkpoint("a")?;
    writers.settle()?;
    assert!(writers.drivers[0].is_ready()?);

    let source = || KafkaSource::new(&target.cluster.config, &target.topic);
    let mut readers = Readers::open(open(&directories[1])?, 1, source)?;
    readers.read(2)?;
    assert_eq!(readers.read[0].record, tombstone);
    Ok(())
}

#[test]
fn a_restart_writes_what_was_pending_also_after_rescaling() -> Result<()> {
    let (target, directory) = (Target::new(), create_directory());
    let mut writers = Writers::open(open(&directory)?, 3, || target.sink())?;
    writers.checkpoint("a")?;
    writers.drivers[0].write(Record::new("0", "in no checkpoint"))?;
    drop(writers);
    assert!(target.lines()?.is_empty());
    Writers::open(open(&directory)?, 1, || target.sink())?;
    assert_eq!(target.lines()?, ["0a", "1a", "2a"]);
    Ok(())
}

#[test]
fn recovery_tells_committed_batches_from_half_written_and_unwritten_ones() -> Result<()> {
    let (target, directory) = (Target::new(), create_directory());
    let coordinator = target.cluster.coordinator();
    let mut old = Writers::open(open(&directory)?, 3, || target.sink())?;
    old.checkpoint("a")?;
    for (driver, moment) in old.drivers.iter_mut().zip([Moment::AfterCommit, Moment::BeforeCommit])
    {
        coordinator.state.lock().hold_at = Some(moment);
        until(|| driver.poll().map(|()| coordinator.state.lock().hold_at.is_none()))?;
    }
    for count in [2, 4] {
        Writers::open(open(&directory)?, count, || target.sink())?;
        assert_eq!(target.lines()?, ["0a", "1a", "2a"]);
    }
    assert_eq!(coordinator.state.lock().aborted, 1);

    // The old run's commit arrives at last and is fenced. It tries again, and finds nothing to do.
    coordinator.release();
    old.settle()?;
    assert_eq!(target.lines()?, ["0a", "1a", "2a"]);
    Ok(())
}

#[test]
fn a_zombie_that_wakes_repeats_nothing_and_does_not_stop_its_successor() -> Result<()> {
    let (target, directory) = (Target::new(), create_directory());
    let mut zombie = Writers::open(open(&directory)?, 1, || target.sink())?;
    zombie.checkpoint("a")?;
    let mut successor = Writers::open(open(&directory)?, 1, || target.sink())?;
    successor.checkpoint("b")?;
    successor.settle()?;
    // Its first commit takes the transactional id from the successor.
    zombie.settle()?;
    successor.checkpoint("c")?;
    successor.settle()?;
    assert_eq!(target.lines()?, ["0a", "0b", "0c"]);
    Ok(())
}

#[test]
fn output_beyond_the_checkpoints_is_refused() -> Result<()> {
    let target = Target::new();
    let (directory, backup, empty) = (create_directory(), create_directory(), create_directory());
    for value in ["a", "b"] {
        if value == "b" {
            let from = directory.path().join(".");
            let copy =
                std::process::Command::new("cp").arg("-R").args([&from, backup.path()]).status();
            assert!(copy.unwrap().success());
        }
        let mut writers = Writers::open(open(&directory)?, 1, || target.sink())?;
        writers.checkpoint(value)?;
        writers.settle()?;
        block_on(writers.job.close())?;
    }
    for stale in [backup, empty] {
        let error = Writers::open(open(&stale)?, 1, || target.sink()).err().unwrap();
        assert!(error.to_string().contains("committed up to checkpoint 2"), "{error}");
    }
    Ok(())
}

#[test]
fn a_checkpoint_older_than_its_marks_needs_a_decision() -> Result<()> {
    let (target, directory) = (Target::new(), create_directory());
    Writers::open(open(&directory)?, 1, || target.sink())?.checkpoint("a")?;
    let restart = |forgotten| {
        let sink = || target.sink().offsets_retention(Duration::ZERO, forgotten);
        Writers::open(open(&directory)?, 1, sink).and_then(|_| target.lines())
    };
    assert_eq!(restart(Forgotten::Fail).unwrap_err().kind(), ErrorKind::Damaged);
    assert!(restart(Forgotten::Skip)?.is_empty());
    assert_eq!(restart(Forgotten::Repeat)?, ["0a"]);
    Ok(())
}

#[test]
fn a_commit_waits_out_an_outage_but_not_a_refusal() -> Result<()> {
    let (target, directory) = (Target::new(), create_directory());
    let mock = target.cluster.faults();
    let mut writers = Writers::open(open(&directory)?, 1, || target.sink())?;
    mock.broker_down(1)?;
    writers.checkpoint("a")?;
    writers.drivers[0].poll()?;
    std::thread::sleep(Duration::from_millis(300));
    mock.broker_up(1)?;
    writers.settle()?;
    assert_eq!(target.lines()?, ["0a"]);

    let denied = [RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED];
    mock.request_errors(RDKafkaApiKey::Produce, &denied);
    writers.checkpoint("b")?;
    let error = writers.settle().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
    Ok(())
}

#[test]
fn a_record_too_large_to_send_never_gets_into_a_checkpoint() -> Result<()> {
    let (target, directory) = (Target::new(), create_directory());
    let mut writers = Writers::open(open(&directory)?, 1, || target.sink())?;
    let record = |bytes| Record::new("", vec![b'x'; bytes]);
    assert_eq!(writers.drivers[0].write(record(999_881)).unwrap_err().kind(), ErrorKind::Invalid);
    writers.drivers[0].write(record(999_880))?;
    writers.checkpoint("a")?;
    writers.settle()?;
    assert_eq!(target.lines()?.len(), 2);
    Ok(())
}

#[test]
fn a_sinks_name_has_one_owner_and_is_handed_over_once() -> Result<()> {
    let (target, [first, second, third]) =
        (Target::new(), [create_directory(), create_directory(), create_directory()]);
    let mut owner = Writers::open(open(&first)?, 1, || target.sink())?;
    let error = Writers::open(open(&second)?, 1, || target.sink()).err().unwrap();
    assert!(error.to_string().contains("belongs to another job"), "{error}");
    owner.checkpoint("a")?;
    owner.settle()?;

    let start_successor = || {
        let job = block_on(Job::builder(third.path()).start_from(first.path()).open())?;
        Writers::open(job, 1, || target.sink())
    };
    let mut successor = start_successor()?;
    successor.checkpoint("b")?;
    successor.settle()?;
    owner.checkpoint("stale")?;
    assert_eq!(owner.settle().unwrap_err().kind(), ErrorKind::Fenced);

    drop(successor);
    std::fs::remove_dir_all(third.path()).unwrap();
    let error = start_successor().err().unwrap();
    assert!(error.to_string().contains("already been rolled back"), "{error}");
    assert_eq!(target.lines()?, ["0a", "0b"]);
    Ok(())
}

#[test]
fn the_roll_back_of_an_unrelated_job_does_not_take_a_sinks_name() -> Result<()> {
    let ([target, other], [first, second, third]) = (
        [Target::new(), Target::new()],
        [create_directory(), create_directory(), create_directory()],
    );
    for (location, target) in [(&first, &target), (&second, &other)] {
        let mut writers = Writers::open(open(location)?, 1, || target.sink())?;
        writers.checkpoint("a")?;
        writers.settle()?;
    }
    let job = block_on(Job::builder(third.path()).start_from(second.path()).open())?;
    let error = Writers::open(job, 1, || target.sink()).err().unwrap();
    assert!(error.to_string().contains("belongs to another job"), "{error}");
    Writers::open(open(&first)?, 1, || target.sink()).map(drop)
}
