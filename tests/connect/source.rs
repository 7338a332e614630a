use std::sync::Arc;
use std::task::Waker;

use tidelog::connect::{Polled, Source, SourceDriver, Start};
use tidelog::object_store::memory::InMemory;
use tidelog::store::Memory;
use tidelog::{Job, Location, Result, Subtask};

const SPLITS: u32 = 5;
const LENGTH: u32 = 4;

/// Yields (split, offset), and reports only the splits that it has begun.
#[derive(Default)]
struct Splits {
    positions: Vec<(u32, u32)>,
    complete: Option<u64>,
}

impl Source for Splits {
    type Record = (u32, u32);
    type Position = (u32, u32);

    fn open(&mut self, start: &Start, all: Vec<(u32, u32)>) -> Result<()> {
        let own = (start.subtask.index..SPLITS).step_by(start.subtask.count as usize);
        let position = |split| all.iter().copied().find(|at| at.0 == split).unwrap_or((split, 0));
        self.positions = own.map(position).collect();
        Ok(())
    }

    fn poll(&mut self, batch: &mut Vec<(u32, u32)>) -> Result<Polled> {
        let Some(at) = self.positions.iter_mut().find(|at| at.1 < LENGTH) else {
            return Ok(Polled::Finished);
        };
        batch.push(*at);
        at.1 += 1;
        Ok(Polled::Records)
    }

    fn positions(&mut self, _: u64) -> Result<Vec<(u32, u32)>> {
        Ok(self.positions.iter().copied().filter(|at| at.1 > 0).collect())
    }

    fn complete(&mut self, id: u64) -> Result<()> {
        self.complete = Some(id);
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn splits_are_dealt_anew_and_those_of_a_silent_worker_are_not_skipped() -> Result<()> {
    let _seeded = tidelog::deterministic(1);
    let (at, mut read) = (Location::from_store(Arc::new(InMemory::new()), ""), Vec::new());
    // How often each subtask is polled before the run's checkpoint.
    for polls in [&[3, 0, 5][..], &[0, 1], &[1, 1, 0, 0, 1, 1, 1], &[30]] {
        let (job, mut sources) = (Job::builder(&at).store(Memory).open().await?, Vec::new());
        let (id, count) = (job.next_checkpoint_id(), polls.len() as u32);
        for index in 0..count {
            let (subtask, waker) = (Subtask { index, count }, Waker::noop().clone());
            sources.push(SourceDriver::open(&job, "in", subtask, Splits::default(), waker).await?);
        }
        for (source, &polls) in sources.iter_mut().zip(polls) {
            (0..polls).try_for_each(|_| source.poll(&mut read).map(drop))?;
            source.barrier(id)?;
            source.poll(&mut Vec::new())?;
        }
        assert_eq!(sources[0].source().complete, None);
        job.checkpoint(id).await?;
        sources[0].follow()?;
        assert_eq!(sources[0].source().complete, Some(id));
    }
    read.sort();
    let all: Vec<_> =
        (0..SPLITS).flat_map(|split| (0..LENGTH).map(move |at| (split, at))).collect();
    assert_eq!(read, all);
    Ok(())
}
