//! Downloads the log frames of some key groups into a spill file.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::Part;
use crate::dfs::{self, Dfs};
use crate::estimate::PARALLEL_OBJECTS;
use crate::format::{Extent, Frame, LogId, Object, SegmentNumber};
use crate::key_group::Groups;
use crate::lsm::{SpillFile, TableStore};
use crate::store::clamp;
use crate::{Error, Result};

/// Requests each log object once, however many backends ask.
pub(super) struct LogReader {
    dfs: Dfs,
    /// The key groups whose frames are downloaded along with the first that are asked for.
    pub share: Groups,
    /// How much of an object to download along with its header.
    first_read_len: u64,
    file: OnceCell<Arc<SpillFile>>,
    segments: Mutex<BTreeMap<Object, Arc<OnceCell<Arc<FetchedSegment>>>>>,
}

/// A log object's frames, with offsets from its first byte.
struct FetchedSegment {
    object: Object,
    frames: Vec<Frame>,
    /// The offset in the spill file of each frame that is downloaded, by its index.
    local_offsets: Mutex<BTreeMap<usize, u64>>,
}

pub(super) struct LocalFrame {
    pub object: Object,
    pub file: Arc<SpillFile>,
    /// Its extent is in `file`.
    pub frame: Frame,
}

impl LogReader {
    pub fn new(dfs: Dfs, share: Groups, key_groups: u32) -> Self {
        let needs_all = share.len() == key_groups as usize;
        let first_read_len = if needs_all { dfs.get_request_len() / 2 } else { 0 };
        Self { dfs, share, first_read_len, file: OnceCell::new(), segments: Mutex::default() }
    }

    /// Returns the frames that take `groups` of a part from its snapshot to its sequence number.
    pub async fn fetch(
        &self,
        store: &Arc<TableStore>,
        part: &Part,
        groups: Groups,
    ) -> Result<Vec<LocalFrame>> {
        let Some((log, segments)) = part.log.clone() else { return Ok(Vec::new()) };
        let create_file = || {
            let store = store.clone();
            self.dfs.executor.compute(move || SpillFile::create(&store))
        };
        let file = self.file.get_or_try_init(create_file).await?;
        let sequences = part.snapshot.sequence + 1..=part.partition.sequence;
        let is_own = |frame: &Frame| {
            frame.backend == part.partition.backend && sequences.contains(&frame.sequence)
        };
        let is_needed = &|frame: &Frame| is_own(frame) && has_any_group(frame, &groups);
        let fetch_segment = |segment| async move {
            let fetched = self.get_segment(file, log, segment).await?;
            self.download_frames(file, &fetched, is_needed).await.map(|()| (segment, fetched))
        };
        // In any order, or one slow answer would hold up the requests behind it.
        let fetches =
            stream::iter(segments.clone()).map(fetch_segment).buffer_unordered(PARALLEL_OBJECTS);
        let fetched_segments: BTreeMap<_, _> = fetches.try_collect().await?;
        let (mut frames, mut reached) = (Vec::new(), part.snapshot.sequence);
        for fetched in fetched_segments.into_values() {
            let local_offsets = fetched.local_offsets.lock();
            for (index, frame) in fetched.frames.iter().enumerate().filter(|(_, it)| is_own(it)) {
                reached += u64::from(frame.sequence == reached + 1);
                if let Some(&offset) = local_offsets.get(&index).filter(|_| is_needed(frame)) {
                    let frame =
                        Frame { extent: Extent { offset, ..frame.extent }, ..frame.clone() };
                    frames.push(LocalFrame { object: fetched.object, file: file.clone(), frame });
                }
            }
        }
        if reached != part.partition.sequence {
            let why =
                Error::damaged(format_args!("the log before it lacks write batch {}", reached + 1));
            return Err(why.context(self.dfs.name(Object::Segment(log, *segments.end()))));
        }
        Ok(frames)
    }

    /// Returns the items of an operator state that was too large for its marker.
    pub async fn read_blob(
        &self,
        log: LogId,
        segment: SegmentNumber,
        blob: u32,
    ) -> Result<Arc<Vec<Bytes>>> {
        let (object, head) = (Object::Segment(log, segment), self.dfs.head(log, segment, 0).await?);
        let name = self.dfs.name(object);
        let extent = head.header.blobs.get(blob as usize).map(|it| it.shifted(head.body_at));
        let extent = extent.ok_or_else(|| Error::damaged("it lacks a blob").context(&name))?;
        let stored = self.dfs.download_range(object, extent.range()).await?;
        let decode = move || {
            let raw = extent.check(&stored).and_then(|()| extent.decompress(&stored));
            raw.and_then(|raw| postcard::from_bytes(&raw).map_err(Error::damaged))
                .map_err(|cause| cause.context(name))
        };
        self.dfs.executor.compute(decode).await
    }

    async fn get_segment(
        &self,
        file: &Arc<SpillFile>,
        log: LogId,
        segment: SegmentNumber,
    ) -> Result<Arc<FetchedSegment>> {
        let cell = self.segments.lock().entry(Object::Segment(log, segment)).or_default().clone();
        cell.get_or_try_init(|| self.read_segment(file, log, segment)).await.cloned()
    }

    async fn read_segment(
        &self,
        file: &Arc<SpillFile>,
        log: LogId,
        segment: SegmentNumber,
    ) -> Result<Arc<FetchedSegment>> {
        let object = Object::Segment(log, segment);
        let head = self.dfs.head(log, segment, self.first_read_len).await?;
        self.dfs.count_downloaded(head.bytes.len());
        let mut frames = head.header.frames;
        frames.iter_mut().for_each(|frame| frame.extent = frame.extent.shifted(head.body_at));
        let fetched = Arc::new(FetchedSegment { object, frames, local_offsets: Mutex::default() });
        let (arrived, own_file, name) = (fetched.clone(), file.clone(), self.dfs.name(object));
        let keep_arrived = move || {
            let frames = arrived.frames.iter().map(|frame| frame.extent.range()).enumerate();
            let mut whole = frames.filter(|(_, range)| range.end <= head.bytes.len() as u64);
            whole.try_for_each(|(index, range)| {
                let stored = clamp(&head.bytes, range.start as usize..range.end as usize);
                arrived
                    .keep_frame(&own_file, index, stored)
                    .map_err(|e| e.context_if_damaged(&name))
            })
        };
        self.dfs.executor.compute(keep_arrived).await?;
        self.download_frames(file, &fetched, |frame| has_any_group(frame, &self.share)).await?;
        Ok(fetched)
    }

    async fn download_frames(
        &self,
        file: &Arc<SpillFile>,
        fetched: &Arc<FetchedSegment>,
        is_needed: impl Fn(&Frame) -> bool,
    ) -> Result<()> {
        let to_part = |(index, frame): (usize, &Frame)| {
            let is_missing = is_needed(frame) && !fetched.local_offsets.lock().contains_key(&index);
            is_missing.then(|| dfs::Part {
                object: fetched.object,
                range: frame.extent.range(),
                context: index,
            })
        };
        let parts = fetched.frames.iter().enumerate().filter_map(to_part).collect();
        let (file, fetched) = (file.clone(), fetched.clone());
        self.dfs
            .download(parts, move |index, stored| fetched.keep_frame(&file, index, &stored))
            .await
    }
}

impl FetchedSegment {
    fn keep_frame(&self, file: &SpillFile, index: usize, stored: &[u8]) -> Result<()> {
        self.frames[index].extent.check(stored)?;
        let offset = file.append(stored)?;
        self.local_offsets.lock().insert(index, offset);
        Ok(())
    }
}

pub(super) fn has_any_group(frame: &Frame, groups: &Groups) -> bool {
    frame.groups.iter().any(|(group, _)| groups.contains(group))
}
