//! The program: it numbers the records of each key, and writes a line for each.

use std::task::Waker;

use tidelog::connect::{FileSink, Polled, Sequence, SinkDriver, SourceDriver};
use tidelog::store::Memory;
use tidelog::{CheckpointName, Job, JobBuilder, Result, Subtask};
use tokio::time::sleep;

use super::Scenario;
use crate::dfs::Client;
use crate::ms;

pub const KEY_COUNT: u64 = 5;
/// A poll of the source reads 16.
pub const RECORD_COUNT: u64 = 16 * 24;

/// A program with its arguments, as a supervisor would start it again and again.
#[derive(Clone, Debug, Default)]
pub struct Deployment {
    pub location: String,
    /// A savepoint or another job, and whether to claim it.
    pub source: Option<(String, bool)>,
    pub go_back_to: Option<CheckpointName>,
    /// An even number for each start from a source. The next number stands for going back at that
    /// location. Output may repeat only from one number to another.
    pub roll_back: u64,
    pub version: Version,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Version {
    #[default]
    Correct,
    RenamedOperator,
    WrongType,
    DropsItsOperator,
}

impl Deployment {
    fn build_job(&self, scenario: &Scenario, client: &Client) -> JobBuilder {
        let mut job = Job::builder(client.at(&self.location)).store(Memory).memory(64 << 10);
        job = job
            .local_folder(scenario.create_local_directory())
            .key_groups(4)
            .retained_checkpoints(4);
        job = job.materialize_interval(ms(40 * scenario.conditions.latency));
        job = self.go_back_to.into_iter().fold(job, JobBuilder::go_back_to);
        job = match &self.source {
            Some((source, true)) => job.claim(client.at(source)),
            Some((source, false)) => job.start_from(client.at(source)),
            None => job,
        };
        if self.version == Version::DropsItsOperator { job.drop_operator("counts") } else { job }
    }

    /// Runs for at most `step_count` steps, and says whether the job has finished. `on_checkpoint`
    /// hears of each checkpoint that completes.
    pub async fn run(
        &self,
        scenario: &Scenario,
        client: &Client,
        step_count: u32,
        on_checkpoint: impl Fn(CheckpointName),
    ) -> Result<bool> {
        let (job, mut rng) = (self.build_job(scenario, client).open().await?, scenario.fork_rng());
        let waker = || Waker::noop().clone();
        let records = Sequence::new(RECORD_COUNT, |number| number);
        let mut source =
            SourceDriver::open(&job, "source", Subtask::ONLY, records, waker()).await?;
        let operator = if self.version == Version::RenamedOperator { "totals" } else { "counts" };
        let mut backend = job.backend::<u64>(operator).await?;
        if self.version == Version::WrongType {
            backend.value::<String>("count")?;
        }
        let (count, roll_backs) =
            (backend.value::<u64>("count")?, backend.states().union_list("roll-back")?);
        let mut roll_back = roll_backs.get(&backend)?.first().copied().unwrap_or(0);
        if job.restored().is_some_and(|restored| restored.requested) {
            // It has gone back if the checkpoint is this location's, and otherwise has a source.
            roll_back = self.roll_back + u64::from(roll_back == self.roll_back);
            roll_backs.replace(&mut backend, [roll_back])?;
        }

        let (mut sinks, sink_count) = (Vec::new(), rng.u32(1..=2));
        for index in 0..sink_count {
            let output = client.at("output");
            let output =
                if scenario.has_atomic_rename { output.with_atomic_rename() } else { output };
            let (sink, subtask) =
                (FileSink::lines(output).memory(400), Subtask { index, count: sink_count });
            sinks.push(SinkDriver::open(&job, "sink", subtask, sink, waker()).await?);
        }

        let (mut next_id, mut pending, mut is_finished) = (job.next_checkpoint_id(), None, false);
        let mut has_checkpoint = false;
        for _ in 0..step_count {
            sleep(ms(rng.u64(1..=4 * scenario.conditions.latency))).await;
            sinks.iter_mut().try_for_each(SinkDriver::poll)?;
            if let Some(outcome) = pending.as_mut().and_then(tidelog::PendingCheckpoint::try_wait) {
                on_checkpoint(outcome?.name());
                (pending, has_checkpoint) = (None, true);
            }
            if pending.is_some() {
                continue;
            } else if is_finished && has_checkpoint && sinks.iter().all(SinkDriver::is_settled) {
                scenario.consumer.borrow_mut().check_complete(roll_back);
                return Ok(true);
            }
            let mut numbers = Vec::new();
            is_finished = source.poll(&mut numbers)? == Polled::Finished;
            for number in numbers {
                let key = number % KEY_COUNT;
                let count = count.update(&mut backend.key(&key), |n| n.unwrap_or(0) + 1)?;
                sinks[key as usize % sink_count as usize]
                    .write(format!("{roll_back} {number} {count}"))?;
            }
            if is_finished || rng.u8(..4) > 0 {
                source.barrier(next_id)?;
                sinks.iter_mut().try_for_each(|sink| sink.barrier(next_id))?;
                pending = Some(backend.checkpoint(next_id));
                next_id += 1;
            }
        }
        Ok(false)
    }
}
