//! One gate, fed by hand.

use std::time::{Duration, Instant};

use tidelog::runtime::Message::{Barrier, End, Record, Watermark};
use tidelog::runtime::{Event, Gate, GateOptions, Message, Mode};
use tidelog::{ByteSize, ErrorKind, Job, Location, Result, Subtask};

use crate::{new_location, open};

/// A gate, alone in its job.
pub struct Rig {
    pub job: Job,
    pub gate: Gate<u64>,
    pub now: Instant,
}

impl Rig {
    pub async fn at(location: &Location, inputs: usize, options: GateOptions) -> Result<Self> {
        let job = open(location).await?;
        let gate = Gate::open(&job, "join", Subtask::ONLY, inputs, options, |n| n).await?;
        Ok(Self { job, gate, now: Instant::now() })
    }

    async fn new(mode: Mode) -> Result<Self> {
        Self::at(&new_location(), 2, GateOptions::new(mode)).await
    }

    fn push(&mut self, input: usize, messages: &[Message<u64>]) -> Result<()> {
        while self.gate.next_credit().is_some() {}
        messages.iter().try_for_each(|message| self.gate.push(input, message.clone(), self.now))
    }

    pub fn drain(&mut self) -> Result<Vec<Event<u64>>> {
        let mut events = Vec::new();
        while events.last() != Some(&Event::End) {
            let Some(event) = self.gate.poll(self.now)? else { break };
            events.push(event);
        }
        Ok(events)
    }
}

#[tokio::test]
async fn aligned_holds_back_what_is_behind_a_barrier() -> Result<()> {
    let mut rig = Rig::new(Mode::Aligned).await?;
    rig.push(0, &[Record(1), Barrier(1), Record(2)])?;
    assert_eq!(rig.drain()?, [Event::Record(1)]);
    rig.push(1, &[Record(3), Barrier(1)])?;
    assert_eq!(rig.drain()?, [Event::Record(3), Event::Cut(1), Event::Record(2)]);
    Ok(())
}

#[tokio::test]
async fn at_least_once_holds_nothing_back() -> Result<()> {
    let mut rig = Rig::new(Mode::AtLeastOnce).await?;
    rig.push(0, &[Barrier(1), Record(2)])?;
    assert_eq!(rig.drain()?, [Event::Record(2)]);
    rig.push(1, &[Record(3), Barrier(1)])?;
    assert_eq!(rig.drain()?, [Event::Record(3), Event::Cut(1)]);
    Ok(())
}

#[tokio::test]
async fn unaligned_cuts_first_and_replays_what_it_overtook_before_giving_credit() -> Result<()> {
    let location = new_location();
    let mut rig = Rig::at(&location, 2, GateOptions::new(Mode::Unaligned)).await?;
    let checkpoint = rig.job.checkpoint(1);
    rig.push(0, &[Record(1), Barrier(1), Record(2)])?;
    assert_eq!(rig.drain()?, [Event::Cut(1), Event::Record(1), Event::Record(2)]);
    rig.push(1, &[Record(3), Barrier(1), Record(4)])?;
    checkpoint.await?;

    let mut rig = Rig::at(&location, 1, GateOptions::default()).await?;
    assert_eq!(rig.gate.next_credit(), None);
    assert_eq!(rig.drain()?, [Event::Record(1), Event::Record(3)]);
    assert_eq!(rig.gate.next_credit(), Some((0, 1024)));
    Ok(())
}

#[tokio::test]
async fn alignment_turns_unaligned_at_its_timeout() -> Result<()> {
    let mut rig = Rig::new(Mode::UnalignedAfter(Duration::from_secs(1))).await?;
    rig.push(0, &[Barrier(1), Record(2)])?;
    assert_eq!(rig.drain()?, []);
    rig.now += Duration::from_secs(1);
    assert_eq!(rig.gate.wake_at(), Some(rig.now));
    assert_eq!(rig.drain()?, [Event::Cut(1), Event::Record(2)]);
    assert_eq!(rig.gate.wake_at(), None);
    Ok(())
}

#[tokio::test]
async fn an_ended_input_holds_up_neither_barriers_nor_watermarks() -> Result<()> {
    let mut rig = Rig::new(Mode::Aligned).await?;
    rig.push(0, &[Watermark(7), Barrier(1)])?;
    rig.push(1, &[Watermark(5)])?;
    assert_eq!(rig.drain()?, [Event::Watermark(5)]);
    rig.push(1, &[End])?;
    assert_eq!(rig.drain()?, [Event::Watermark(7), Event::Cut(1)]);
    rig.push(0, &[Barrier(2), End])?;
    assert_eq!(rig.drain()?, [Event::Cut(2), Event::Watermark(u64::MAX), Event::End]);
    rig.gate.finish()?;
    rig.job.checkpoint(3).await.map(drop)
}

#[tokio::test]
async fn an_announcement_stands_in_for_the_barrier_once_all_inputs_have_ended() -> Result<()> {
    let mut rig = Rig::new(Mode::Unaligned).await?;
    rig.push(0, &[Record(1), End])?;
    rig.gate.announce(1, rig.now);
    assert_eq!(rig.gate.poll_barriers(rig.now)?, None);
    rig.push(1, &[End])?;
    assert_eq!(rig.drain()?[..2], [Event::Cut(1), Event::Record(1)]);
    Ok(())
}

#[tokio::test]
async fn a_later_barrier_or_an_abort_releases_held_inputs() -> Result<()> {
    let mut rig = Rig::new(Mode::Aligned).await?;
    let first = rig.job.checkpoint(1);
    rig.push(0, &[Barrier(1), Record(1)])?;
    rig.push(1, &[Barrier(2), Record(2)])?;
    assert_eq!(rig.drain()?, [Event::Declined(1), Event::Record(1)]);
    assert_eq!(first.await.unwrap_err().kind(), ErrorKind::Aborted);
    rig.gate.abort(2);
    rig.push(0, &[Barrier(2)])?;
    assert_eq!(rig.drain()?, [Event::Record(2)]);
    Ok(())
}

/// The gate's final state has no records in flight, so it must not stand for a cut that had some.
#[tokio::test]
async fn too_much_in_flight_declines_the_checkpoint_for_good() -> Result<()> {
    let mut options = GateOptions::new(Mode::Unaligned);
    options.max_in_flight = ByteSize(40);
    let mut rig = Rig::at(&new_location(), 2, options).await?;
    rig.push(0, &[Barrier(1), End])?;
    assert_eq!(rig.drain()?, [Event::Cut(1)]);
    rig.push(1, &[Record(1), Record(2), Barrier(1), End])?;
    assert_eq!(rig.drain()?[..3], [Event::Declined(1), Event::Record(1), Event::Record(2)]);
    rig.gate.finish()?;
    assert_eq!(rig.job.checkpoint(1).await.unwrap_err().kind(), ErrorKind::Aborted);
    rig.job.checkpoint(2).await.map(drop)
}

#[tokio::test]
async fn misuse_is_refused() -> Result<()> {
    let mut options = GateOptions::default();
    options.buffer = 1;
    let mut rig = Rig::at(&new_location(), 2, options).await?;
    let mut refusal = |input, messages: &[_]| rig.push(input, messages).unwrap_err().to_string();
    assert_eq!(refusal(2, &[End]), "input 2 does not exist");
    assert_eq!(refusal(0, &[Record(1), Record(2)]), "input 0 has no credit");
    assert_eq!(refusal(0, &[Barrier(2), Barrier(2)]), "input 0 has gone back to barrier 2");
    assert_eq!(refusal(1, &[End, Barrier(2)]), "input 1 has ended");
    assert_eq!(rig.gate.finish().unwrap_err().kind(), ErrorKind::Invalid);
    Ok(())
}

#[test]
fn options_are_loaded_and_checked() {
    let load = serde_json::from_str::<GateOptions>;
    let expected = GateOptions::new(Mode::UnalignedAfter(Duration::from_secs(2)));
    assert_eq!(load(r#"{"mode": {"unaligned_after": "2s"}}"#).unwrap(), expected);
    assert!(load(r#"{"buffers": 1}"#).is_err());
    for bad in [r#"{"buffer": 0}"#, r#"{"max_in_flight": "1GiB"}"#] {
        assert_eq!(load(bad).unwrap().check().unwrap_err().kind(), ErrorKind::Invalid);
    }
}
