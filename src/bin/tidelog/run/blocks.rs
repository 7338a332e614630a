//! Cuts a text file into blocks of whole words, and hashes them.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Take};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tidelog::MAX_KEY_BYTES;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// A key is a word and up to three bytes for its length.
const MAX_WORD_BYTES: usize = MAX_KEY_BYTES - 3;
/// So a block with no white space in it is a word that is too long.
const BLOCK_BYTES: usize = MAX_WORD_BYTES + 1;

pub const CHANGED_MESSAGE: &str =
    "it has changed while it was being read: put it back as it was, or start a new job";

/// An offset between two blocks, with the hash of all the text before it.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Boundary {
    pub offset: u64,
    pub hash: u64,
}

#[derive(Clone, Copy)]
pub struct Block {
    offset: u64,
    length: usize,
    hash: u64,
}

impl Block {
    /// Returns its text, provided that it is as it was when it was scanned.
    pub fn read(&self, path: &Path) -> Result<String> {
        let mut bytes = Vec::with_capacity(self.length);
        open_at(path, self.offset, self.length as u64)?.read_to_end(&mut bytes)?;
        ensure!(xxh3_64(&bytes) == self.hash, CHANGED_MESSAGE);
        Ok(String::from_utf8(bytes)?)
    }
}

pub struct BlockScanner {
    file: Take<File>,
    buffer: Vec<u8>,
    /// The end of the last block that it has returned.
    pub boundary: Boundary,
}

impl BlockScanner {
    /// Scans from `boundary`, as if the file ended at `end_offset` at the latest.
    pub fn open(path: &Path, boundary: Boundary, end_offset: u64) -> Result<Self> {
        let file = open_at(path, boundary.offset, end_offset.saturating_sub(boundary.offset))?;
        Ok(Self { file, buffer: Vec::with_capacity(BLOCK_BYTES), boundary })
    }

    /// Returns the next `max_count` blocks, or all that are left.
    pub fn scan_blocks(&mut self, max_count: usize) -> Result<Vec<Block>> {
        std::iter::from_fn(|| self.scan_block().transpose()).take(max_count).collect()
    }

    fn scan_block(&mut self) -> Result<Option<Block>> {
        let (bytes, offset) = (&mut self.buffer, self.boundary.offset);
        (&mut self.file).take((BLOCK_BYTES - bytes.len()) as u64).read_to_end(bytes)?;
        let length = match bytes.iter().rposition(u8::is_ascii_whitespace) {
            _ if bytes.is_empty() => return Ok(None),
            _ if bytes.len() < BLOCK_BYTES => bytes.len(),
            Some(space) => space + 1,
            None => bail!(
                "the word at byte {offset} is longer than {MAX_WORD_BYTES} bytes, the limit for a key: break it up"
            ),
        };
        if let Err(error) = str::from_utf8(&bytes[..length]) {
            let at = offset + error.valid_up_to() as u64;
            bail!("it is not UTF-8 at byte {at}: convert it, with iconv for one");
        }
        let hash = xxh3_64(&bytes[..length]);
        bytes.drain(..length);
        self.boundary = Boundary {
            offset: offset + length as u64,
            hash: xxh3_64_with_seed(&hash.to_le_bytes(), self.boundary.hash),
        };
        Ok(Some(Block { offset, length, hash }))
    }
}

fn open_at(path: &Path, offset: u64, max_len: u64) -> Result<Take<File>> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(offset))?;
    Ok(file.take(max_len))
}
