//! Text files as one sequence of blocks, so that any worker can read any of them.
//!
//! A file is checked whole before a job first reads it. The job's checkpoints keep its [`Layout`],
//! so that a restart scans only the chunks that it goes on to read.

use std::fs::Metadata;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::blocks::{Block, BlockScanner, Boundary, CHANGED_MESSAGE};

/// Stored layouts depend on it.
const BLOCKS_PER_CHUNK: usize = 256;
const BYTE_ORDER_MARK: char = '\u{feff}';

#[derive(Default)]
pub struct Files {
    paths: Vec<PathBuf>,
    pub contents: Vec<Content>,
    pub layouts: Vec<Layout>,
    chunks: Vec<Chunk>,
    pub block_count: u64,
}

/// What a file held. Its name is only for messages: a file may move between runs.
#[derive(Clone, Serialize, Deserialize)]
pub struct Content {
    pub name: String,
    pub hash: u64,
}

/// What the check of a file has found.
#[derive(Clone, Serialize, Deserialize)]
pub struct Layout {
    /// A hash of the metadata that any write to the file changes.
    stamp: u64,
    block_count: u64,
    chunk_ends: Vec<Boundary>,
}

/// Consecutive blocks of one file, which are scanned when the first of them is read.
struct Chunk {
    file_index: usize,
    first_block: u64,
    start: Boundary,
    end: Boundary,
    /// Empty until it is scanned. The other workers wait for that scan.
    blocks: Mutex<Vec<Block>>,
}

impl Files {
    /// Refuses any of `paths` that is not UTF-8 text that can be read again. A file that is
    /// unchanged since its `stored` layout was made is not read.
    pub fn check(paths: &[PathBuf], stored: &[Layout]) -> Result<Self> {
        let mut files = Self { paths: paths.to_vec(), ..Self::default() };
        let style = ProgressStyle::with_template("checking the input: {bytes}")?;
        let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        for (index, path) in paths.iter().enumerate() {
            let name = path.display().to_string();
            let layout = check_file(path, stored.get(index), &bar).context(name.clone())?;
            files.push(name, layout);
        }
        Ok(files)
    }

    fn push(&mut self, name: String, layout: Layout) {
        let (file_index, mut start) = (self.contents.len(), Boundary::default());
        let first_blocks = (self.block_count..).step_by(BLOCKS_PER_CHUNK);
        for (&end, first_block) in layout.chunk_ends.iter().zip(first_blocks) {
            self.chunks.push(Chunk {
                file_index,
                first_block,
                start,
                end,
                blocks: Mutex::default(),
            });
            start = end;
        }
        self.block_count += layout.block_count;
        self.contents.push(Content { name, hash: start.hash });
        self.layouts.push(layout);
    }

    /// The text of a block, less any byte-order marks, provided that it is as it was when checked.
    pub fn read(&self, block: u64) -> Result<String> {
        let chunk = &self.chunks[self.chunks.partition_point(|it| it.first_block <= block) - 1];
        let path = &self.paths[chunk.file_index];
        let text = self.read_in_chunk(chunk, block).with_context(|| path.display().to_string())?;
        Ok(if text.contains(BYTE_ORDER_MARK) { text.replace(BYTE_ORDER_MARK, "") } else { text })
    }

    fn read_in_chunk(&self, chunk: &Chunk, block: u64) -> Result<String> {
        let (path, layout) = (&self.paths[chunk.file_index], &self.layouts[chunk.file_index]);
        let mut blocks = chunk.blocks.lock();
        if blocks.is_empty() {
            let file_len = layout.chunk_ends.last().map_or(0, |end| end.offset);
            let mut scanner = BlockScanner::open(path, chunk.start, file_len)?;
            let scanned = scanner.scan_blocks(BLOCKS_PER_CHUNK).context(CHANGED_MESSAGE)?;
            ensure!(scanner.boundary == chunk.end, CHANGED_MESSAGE);
            *blocks = scanned;
        }
        let found = blocks[(block - chunk.first_block) as usize];
        drop(blocks);
        found.read(path)
    }
}

fn check_file(path: &Path, stored: Option<&Layout>, bar: &ProgressBar) -> Result<Layout> {
    // Asked first, since opening a pipe waits for its writer.
    let metadata = path.metadata()?;
    ensure!(!metadata.is_dir(), "it is a directory: name the files in it");
    ensure!(
        metadata.is_file(),
        "a pipe or device cannot be read again after a crash: save it to a file"
    );
    let mut scanner = BlockScanner::open(path, Boundary::default(), u64::MAX)?;
    let stamp = compute_stamp(&metadata)?;
    if let Some(layout) = stored.filter(|layout| layout.stamp == stamp) {
        return Ok(layout.clone());
    }
    let (mut layout, bytes_before) =
        (Layout { stamp, block_count: 0, chunk_ends: Vec::new() }, bar.position());
    while let block_count @ 1.. = scanner.scan_blocks(BLOCKS_PER_CHUNK)?.len() {
        layout.block_count += block_count as u64;
        layout.chunk_ends.push(scanner.boundary);
        bar.set_position(bytes_before + scanner.boundary.offset);
    }
    Ok(layout)
}

/// A program can set the modification time, so on Unix the inode's change time counts too.
fn compute_stamp(metadata: &Metadata) -> Result<u64> {
    let identity = cfg_select! {
        unix => {{
            use std::os::unix::fs::MetadataExt;
            (metadata.ino(), metadata.ctime(), metadata.ctime_nsec())
        }}
        _ => metadata.created().ok(),
    };
    Ok(xxh3_64(format!("{:?}", (metadata.len(), metadata.modified()?, identity)).as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_layout_gives_the_same_blocks_and_notices_a_later_change() -> Result<()> {
        let directory = tempfile::tempdir()?;
        let paths = ["large", "empty", "small"].map(|name| directory.path().join(name));
        let large = String::from_iter((0..20_000).map(|number| format!("{number:01000} ")));
        let texts = [&large, "", "last"];
        paths.iter().zip(texts).try_for_each(|(path, text)| std::fs::write(path, text))?;
        let mut layouts = Files::check(&paths, &[])?.layouts;
        assert_eq!(Vec::from_iter(layouts.iter().map(|it| it.chunk_ends.len())), [2, 0, 1]);

        let files = Files::check(&paths, &layouts)?;
        let text: Result<String> = (0..files.block_count).map(|block| files.read(block)).collect();
        assert!(text? == texts.concat());

        // A file with the stored stamp is not scanned, so only a read of its last chunk fails.
        std::fs::write(&paths[0], large.replace("19999 ", "1999x "))?;
        layouts[0].stamp = compute_stamp(&paths[0].metadata()?)?;
        let files = Files::check(&paths, &layouts)?;
        assert!(files.read(0).is_ok());
        let error = files.read(BLOCKS_PER_CHUNK as u64).unwrap_err();
        assert_eq!(error.root_cause().to_string(), CHANGED_MESSAGE);
        Ok(())
    }
}
