//! The source: one worker's share of the input, word by word.

use std::sync::Arc;
use std::time::Instant;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};
use tidelog::connect::{Polled, Source, Start};
use tidelog::{Error, ErrorKind, Result};

use super::input::Input;
use super::progress::Progress;
use super::throttle::Throttle;

/// Split `s` is the blocks `s`, `s + SPLITS` and so on. That spreads even one file over all
/// workers, and keeps the positions few however many files there are.
pub const SPLITS: u64 = 128;
const BATCH: usize = 1024;

/// Short words are held inline, so that a record costs no allocation.
pub type Word = CompactString;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Position {
    split: u64,
    /// The block to read next, or `None` at the split's end.
    block: Option<u64>,
    /// How much of its text has been read.
    offset: usize,
}

/// What all workers of a process read from.
pub struct Reading {
    pub input: Input,
    pub throttle: Option<Throttle>,
    pub progress: Progress,
}

pub struct Words {
    reading: Arc<Reading>,
    positions: Vec<Position>,
    /// The index of the position that is being read, and its block's text.
    current: Option<(usize, String)>,
    deadline: Option<Instant>,
}

impl Words {
    pub fn new(reading: Arc<Reading>) -> Self {
        Self { reading, positions: Vec::new(), current: None, deadline: None }
    }

    /// The earliest block that is left, so that a lone worker reads in order.
    fn next_block(&self) -> Result<Option<(usize, String)>> {
        let blocks =
            self.positions.iter().zip(0..).filter_map(|(at, index)| Some((at.block?, index)));
        let Some((block, index)) = blocks.min() else { return Ok(None) };
        let text = self.reading.input.read(block);
        Ok(Some((
            index,
            text.map_err(|cause| Error::new(ErrorKind::Invalid, format!("{cause:#}")))?,
        )))
    }

    fn start_of(&self, block: u64) -> Position {
        let exists = self.reading.input.blocks().is_none_or(|blocks| block < blocks);
        Position { split: block % SPLITS, block: exists.then_some(block), offset: 0 }
    }
}

impl Source for Words {
    type Record = Word;
    type Position = Position;

    fn open(&mut self, start: &Start, restored: Vec<Position>) -> Result<()> {
        let Reading { input, progress, .. } = &*self.reading;
        for split in (start.subtask.index.into()..SPLITS).step_by(start.subtask.count as usize) {
            let reported = restored.iter().find(|position| position.split == split);
            let position = reported.copied().unwrap_or_else(|| self.start_of(split));
            if let Some(blocks) = input.blocks() {
                let before = |end: u64| end.saturating_sub(split).div_ceil(SPLITS);
                progress.add_share(before(position.block.unwrap_or(blocks)), before(blocks));
            }
            self.positions.push(position);
        }
        self.deadline = input.time_limit().map(|limit| Instant::now() + limit);
        Ok(())
    }

    fn poll(&mut self, batch: &mut Vec<Word>) -> Result<Polled> {
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            self.positions.iter_mut().for_each(|position| position.block = None);
            return Ok(Polled::Finished);
        }
        if self.current.is_none() {
            self.current = self.next_block()?;
        }
        let Some((index, text)) = &self.current else { return Ok(Polled::Finished) };
        let Reading { throttle, progress, .. } = &*self.reading;
        let allowed = throttle.as_ref().map_or(BATCH, |throttle| throttle.take(BATCH));
        if allowed == 0 {
            return Ok(Polled::Idle);
        }
        let (position, before) = (&mut self.positions[*index], batch.len());
        let mut words = text.get(position.offset..).unwrap_or_default().split_ascii_whitespace();
        batch.extend(words.by_ref().take(allowed).map(Word::new));
        progress.add_words(batch.len() - before);
        match (words.next(), position.block) {
            (Some(next), _) => position.offset = next.as_ptr().addr() - text.as_ptr().addr(),
            (None, block) => {
                self.positions[*index] = self.start_of(block.unwrap_or_default() + SPLITS);
                self.current = None;
                progress.add_block();
            }
        }
        Ok(Polled::Records)
    }

    fn positions(&mut self, _: u64) -> Result<Vec<Position>> {
        Ok(self.positions.clone())
    }
}
