use std::task::Waker;
use std::time::{Duration, SystemTime};

use tidelog::connect::{Polled, SourceDriver};
use tidelog::kafka::rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use tidelog::kafka::{Consumed, KafkaSource, Record};
use tidelog::{Error, ErrorKind, Job, Result, Subtask, block_on};

use crate::cluster::Cluster;
use crate::{create_directory, open, until};

const SOON: Duration = Duration::from_millis(50);

/// All subtasks of a source, and what they have read.
pub struct Readers {
    job: Job,
    drivers: Vec<SourceDriver<KafkaSource>>,
    pub read: Vec<Consumed>,
}

impl Readers {
    pub fn open(job: Job, count: u32, source: impl Fn() -> KafkaSource) -> Result<Self> {
        let open = |index| {
            let (subtask, waker) = (Subtask { index, count }, Waker::noop().clone());
            block_on(SourceDriver::open(&job, "input", subtask, source(), waker))
        };
        Ok(Self { drivers: (0..count).map(open).collect::<Result<_>>()?, job, read: Vec::new() })
    }

    /// Says whether all have finished.
    fn poll(&mut self) -> Result<bool> {
        let poll = |all, driver: &mut SourceDriver<_>| {
            Ok((driver.poll(&mut self.read)? == Polled::Finished) && all)
        };
        self.drivers.iter_mut().try_fold(true, poll)
    }

    pub fn read(&mut self, count: usize) -> Result<()> {
        until(|| self.poll().map(|_| self.read.len() >= count))
    }

    fn failure(&mut self) -> Error {
        until(|| self.poll().map(|_| false)).unwrap_err()
    }

    fn checkpoint(&mut self) -> Result<()> {
        let id = self.job.next_checkpoint_id();
        let checkpoint = self.job.checkpoint(id);
        self.drivers.iter_mut().try_for_each(|driver| driver.barrier(id))?;
        checkpoint.wait().map(drop)
    }

    fn places(&self) -> Vec<(i32, i64)> {
        let mut places: Vec<_> = self.read.iter().map(|r| (r.partition, r.offset)).collect();
        places.sort();
        places
    }
}

fn one_each(partitions: i32) -> impl Iterator<Item = (i32, Record)> {
    (0..partitions).map(|partition| (partition, Record::new("key", "value")))
}

#[test]
fn it_resumes_from_the_checkpoint_with_any_number_of_subtasks() -> Result<()> {
    let (cluster, directory) = (Cluster::any(), create_directory());
    let topic = cluster.new_topic(5);
    for (offset, count) in [(0, 2), (1, 7), (2, 1)] {
        cluster.produce(&topic, one_each(5));
        // The first of the two runs takes no checkpoint, so the second reads the same.
        for takes_checkpoint in [false, true] {
            let source = || KafkaSource::new(&cluster.config, &topic).until_end();
            let mut readers = Readers::open(open(&directory)?, count, source)?;
            until(|| readers.poll())?;
            assert_eq!(readers.places(), Vec::from_iter((0..5).map(|p| (p, offset))));
            if takes_checkpoint {
                readers.checkpoint()?;
            }
        }
    }
    Ok(())
}

#[test]
fn the_group_gets_the_offsets_of_the_complete_checkpoint() -> Result<()> {
    let (cluster, directory) = (Cluster::any(), create_directory());
    let topic = cluster.new_topic(2);
    let config = cluster.with("group.id", &topic);
    let mut readers = Readers::open(open(&directory)?, 2, || KafkaSource::new(&config, &topic))?;
    cluster.produce(&topic, one_each(2).chain(one_each(1)));
    readers.read(3)?;
    assert_eq!(cluster.offsets(&topic, &topic, 2)?, [0, 0]);
    readers.checkpoint()?;
    cluster.produce(&topic, one_each(2));
    readers.read(5)?;
    until(|| Ok(!readers.poll()? && cluster.offsets(&topic, &topic, 2)? == [2, 1]))
}

#[test]
fn an_empty_partition_does_not_stall_the_watermark() -> Result<()> {
    let (cluster, directory) = (Cluster::any(), create_directory());
    let topic = cluster.new_topic(2);
    cluster.produce(&topic, [(0, Record::new("key", "5000"))]);
    let mut readers = Readers::open(open(&directory)?, 1, || {
        KafkaSource::new(&cluster.config, &topic)
            .event_time(|read| str::from_utf8(read.record.value.as_ref()?).ok()?.parse().ok())
            .out_of_orderness(Duration::from_secs(1))
            .idle_timeout(SOON)
            .discovery_interval(SOON)
    })?;
    until(|| readers.poll().map(|_| readers.drivers[0].watermark().is_some()))?;
    assert_eq!(readers.drivers[0].watermark(), Some(3999));
    Ok(())
}

#[test]
fn new_partitions_are_found_and_read_from_their_beginning() -> Result<()> {
    let (cluster, directory) = (Cluster::mock(), create_directory());
    let topic = cluster.new_topic(4);
    cluster.produce(&topic, one_each(4));
    cluster.coordinator().state.lock().hidden_partitions = 3;
    let source = || KafkaSource::new(&cluster.config, &topic).discovery_interval(SOON);
    let mut readers = Readers::open(open(&directory)?, 2, source)?;
    readers.read(1)?;
    assert_eq!(readers.places(), [(0, 0)]);
    cluster.coordinator().state.lock().hidden_partitions = 0;
    readers.read(4)?;
    assert_eq!(readers.places(), [(0, 0), (1, 0), (2, 0), (3, 0)]);
    Ok(())
}

#[test]
fn it_can_start_at_a_time() -> Result<()> {
    let (Some(cluster), directory) = (Cluster::broker(), create_directory()) else { return Ok(()) };
    let topic = cluster.new_topic(1);
    cluster.produce(&topic, one_each(1));
    std::thread::sleep(SOON);
    let time = SystemTime::now();
    std::thread::sleep(SOON);
    cluster.produce(&topic, one_each(1));
    let source = || KafkaSource::new(&cluster.config, &topic).start_at(time).until_end();
    let mut readers = Readers::open(open(&directory)?, 1, source)?;
    until(|| readers.poll())?;
    assert_eq!(readers.places(), [(0, 1)]);
    Ok(())
}

#[test]
fn expired_offsets_are_an_error_unless_they_may_be_skipped() -> Result<()> {
    let (cluster, directory) = (Cluster::mock(), create_directory());
    let topic = cluster.new_topic(1);
    let source = || KafkaSource::new(&cluster.config, &topic).until_end();
    cluster.produce(&topic, one_each(1));
    let mut readers = Readers::open(open(&directory)?, 1, source)?;
    readers.read(1)?;
    readers.checkpoint()?;
    // The mock keeps 5 MiB of a partition: the last five of these.
    cluster.produce(&topic, (0..8).map(|_| (0, Record::new("key", vec![0; 900_000]))));

    let error = Readers::open(open(&directory)?, 1, source)?.failure();
    assert_eq!(error.kind(), ErrorKind::Damaged);
    assert!(error.to_string().contains("offsets 1 to 3 of partition 0 have expired"), "{error}");

    let mut readers = Readers::open(open(&directory)?, 1, || source().skip_expired())?;
    until(|| readers.poll())?;
    assert_eq!(readers.places(), Vec::from_iter((4..9).map(|offset| (0, offset))));
    Ok(())
}

#[test]
fn an_offset_that_goes_while_it_runs_is_an_error() -> Result<()> {
    let (cluster, directory) = (Cluster::mock(), create_directory());
    let topic = cluster.new_topic(1);
    cluster.produce(&topic, one_each(1));
    let out_of_range = [RDKafkaRespErr::RD_KAFKA_RESP_ERR_OFFSET_OUT_OF_RANGE];
    cluster.faults().request_errors(RDKafkaApiKey::Fetch, &out_of_range);
    let source = || KafkaSource::new(&cluster.config, &topic);
    let error = Readers::open(open(&directory)?, 1, source)?.failure();
    assert_eq!(error.kind(), ErrorKind::Damaged, "{error}");
    Ok(())
}

#[test]
fn it_reads_on_after_an_outage() -> Result<()> {
    let (cluster, directory) = (Cluster::mock(), create_directory());
    let (topic, mock) = (cluster.new_topic(1), cluster.faults());
    let source = || KafkaSource::new(&cluster.config, &topic).discovery_interval(SOON);
    let mut readers = Readers::open(open(&directory)?, 1, source)?;
    for count in 1..=2 {
        cluster.produce(&topic, one_each(1));
        readers.read(count)?;
        mock.broker_down(1)?;
        std::thread::sleep(4 * SOON);
        mock.broker_up(1)?;
    }
    assert_eq!(readers.places(), [(0, 0), (0, 1)]);
    Ok(())
}

#[test]
fn wrong_topics_and_settings_are_refused() -> Result<()> {
    let (cluster, directory) = (Cluster::mock(), create_directory());
    let (topic, mock) = (cluster.new_topic(1), cluster.faults());
    let start = |config, topic: &str| {
        let source = || KafkaSource::new(&config, topic).tolerated_outage(Duration::ZERO);
        Readers::open(open(&directory)?, 1, source)
    };
    for (name, value) in [("auto.offset.reset", "latest"), ("sasl.pasword", "secret")] {
        let error = start(cluster.with(name, value), &topic).err().unwrap();
        assert!(error.to_string().contains(name) && !error.to_string().contains(value), "{error}");
    }
    mock.topic_error("gone", RDKafkaRespErr::RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART)?;
    let error = start(cluster.config.clone(), "gone")?.failure().to_string();
    assert!(error.contains("\"gone\"") && error.contains("Unknown topic"), "{error}");

    cluster.produce(&topic, one_each(1));
    let mut readers = start(cluster.config.clone(), &topic)?;
    readers.read(1)?;
    readers.checkpoint()?;
    let error = start(cluster.config.clone(), "another").err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Incompatible);
    Ok(())
}
