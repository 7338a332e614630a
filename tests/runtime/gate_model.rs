//! Random interleavings, with skipped barriers, aborts and ends. Whatever checkpoint is restored,
//! what was processed before its cut and what is replayed are together what was sent ahead of it.

use std::collections::BTreeMap;
use std::time::Duration;

use tidelog::runtime::{Event, GateOptions, Message, Mode};
use tidelog::{ByteSize, Result};

use crate::gate::Rig;
use crate::new_location;

const INPUTS: usize = 3;
const MODES: [Mode; 4] = [
    Mode::Aligned,
    Mode::AtLeastOnce,
    Mode::Unaligned,
    Mode::UnalignedAfter(Duration::from_millis(15)),
];

#[derive(Default)]
struct Sender {
    credit: u32,
    sent: u64,
    /// How many records were ahead of each barrier.
    barriers: BTreeMap<u64, u64>,
    ended: bool,
}

impl Sender {
    /// A record is its input plus `INPUTS` times its place there.
    fn next(&mut self, input: usize, rng: &mut fastrand::Rng) -> Option<Message<u64>> {
        match rng.u32(..100) {
            _ if self.ended => None,
            0 => {
                self.ended = true;
                Some(Message::End)
            }
            1..15 => {
                let last = self.barriers.keys().last().unwrap_or(&0);
                let id = last + 1 + u64::from(rng.u32(..8) == 0);
                self.barriers.insert(id, self.sent);
                Some(Message::Barrier(id))
            }
            15..25 => Some(Message::Watermark(self.sent)),
            _ => {
                self.credit = self.credit.checked_sub(1)?;
                self.sent += 1;
                Some(Message::Record((self.sent - 1) * INPUTS as u64 + input as u64))
            }
        }
    }
}

/// Says how many records were replayed, if there was a checkpoint to restore.
async fn check(seed: u64) -> Result<Option<usize>> {
    let _seeded = tidelog::deterministic(seed);
    let (mut rng, mode) = (fastrand::Rng::with_seed(seed), MODES[seed as usize % MODES.len()]);
    let (mut options, location) = (GateOptions::new(mode), new_location());
    (options.buffer, options.max_in_flight) = (rng.u32(1..6), ByteSize(rng.u64(100..1000)));
    let mut rig = Rig::at(&location, INPUTS, options).await?;
    let mut senders: [Sender; INPUTS] = Default::default();
    let (mut processed, mut cuts) = (Vec::new(), BTreeMap::new());
    for _ in 0..rng.u32(50..400) {
        rig.now += Duration::from_millis(1);
        while let Some((input, credit)) = rig.gate.next_credit() {
            senders[input].credit += credit;
        }
        let input = rng.usize(..INPUTS);
        if let Some(message) = senders[input].next(input, &mut rng) {
            rig.gate.push(input, message, rig.now)?;
        }
        if rng.u32(..200) == 0 {
            rig.gate.abort(cuts.keys().last().unwrap_or(&0) + rng.u64(..2));
        }
        let poll =
            if rng.bool() { rig.gate.poll(rig.now) } else { rig.gate.poll_barriers(rig.now) };
        match poll? {
            Some(Event::Record(record)) => processed.push(record),
            Some(Event::Cut(id)) => assert!(cuts.insert(id, processed.clone()).is_none()),
            _ => {}
        }
    }
    rig.job.close().await?;

    let mut rig = Rig::at(&location, 1, GateOptions::default()).await?;
    let Some(id) = rig.job.restored().map(|restored| restored.name.id) else { return Ok(None) };
    let (mut seen, replayed) = (cuts[&id].clone(), rig.drain()?);
    seen.extend(replayed.iter().map(|event| match event {
        Event::Record(record) => record,
        other => panic!("seed {seed}: {other:?}"),
    }));
    for (input, sender) in (0..).zip(senders) {
        assert!(sender.ended || sender.barriers.contains_key(&id), "seed {seed}");
        let ahead = *sender.barriers.get(&id).unwrap_or(&sender.sent);
        let own = seen.iter().filter(|&record| record % INPUTS as u64 == input);
        let places: Vec<_> = own.map(|record| record / INPUTS as u64).collect();
        let count = if mode == Mode::AtLeastOnce { ahead.max(places.len() as u64) } else { ahead };
        assert_eq!(places, Vec::from_iter(0..count), "seed {seed}, input {input}");
    }
    Ok(Some(replayed.len()))
}

#[tokio::test(start_paused = true)]
async fn every_restored_cut_is_consistent() -> Result<()> {
    let (mut restores, mut replayed) = (0, 0);
    for seed in 0..600 {
        if let Some(records) = check(seed).await? {
            (restores, replayed) = (restores + 1, replayed + records);
        }
    }
    assert!(restores > 300 && replayed > 300, "{restores} restores, {replayed} replayed");
    Ok(())
}
