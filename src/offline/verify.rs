//! Reading all that checkpoints need, and going on past what is bad so as to name it all.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::dfs::{Dfs, Part};
use crate::format::{CheckpointAt, Extent, LogId, Manifest, Object, SegmentNumber, TableMetadata};
use crate::job::Source;
use crate::lsm::table::verify_table;
use crate::{CheckpointName, Error, ErrorKind, Location, Result};

const PARALLEL_OBJECTS: usize = 16;
/// How often a running job may delete what is being read.
const PASSES: usize = 100;

/// What [`verify()`] found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[must_use = "damage is reported here, and not as an error"]
#[non_exhaustive]
pub struct Verification {
    /// The checkpoints that were checked, oldest first.
    pub checkpoints: Vec<CheckpointName>,
    /// How many log objects and snapshot packs were found whole.
    pub objects: u64,
    /// How many bytes of data in them were checked.
    pub bytes: u64,
    /// A message for each object that is missing or corrupt, which names it. Empty if all is well.
    pub damage: Vec<String>,
}

/// Reads and checks all that the retained checkpoints or the savepoint at `location` need.
///
/// All of it comes from the location, never from a job's local copies. An object that only a
/// damaged one refers to cannot be found, so verify again after a repair.
pub async fn verify(location: impl Into<Location>) -> Result<Verification> {
    super::reading(super::MEMORY, location.into(), |reader| async move {
        let (mut whole, mut suspected) = (Whole::new(), BTreeSet::new());
        for _ in 0..PASSES {
            let mut pass = Pass { dfs: &reader.dfs, whole: &mut whole, damage: BTreeSet::new() };
            let report = pass.run().await?;
            // What a running job has collected is not needed in the next pass. Damage is.
            if pass.damage.is_subset(&suspected) {
                return Ok(Verification { damage: pass.damage.into_iter().collect(), ..report });
            }
            suspected = pass.damage;
        }
        Err(Error::new(ErrorKind::Unavailable, "the job moves on too fast to be verified"))
    })
    .await
}

/// The length of each part that has passed, by its offset. Later passes do not read those again.
type Whole = BTreeMap<Object, BTreeMap<u64, u64>>;

/// For a pack, the parts that are in use, by their offsets. A log object lists its parts itself.
type Needs = BTreeMap<Object, BTreeMap<u64, Content>>;

#[derive(Clone)]
enum Content {
    Table(TableMetadata),
    /// A frame of the log, or a block of format 1.
    Records(Extent),
    Blob(Extent),
}

struct Pass<'a> {
    dfs: &'a Dfs,
    whole: &'a mut Whole,
    damage: BTreeSet<String>,
}

impl Pass<'_> {
    async fn run(&mut self) -> Result<Verification> {
        let (dfs, mut needs) = (self.dfs, Needs::new());
        let mut report = Verification::default();
        match self.note(Source::observe(dfs).await)? {
            Some(Source::Savepoint(savepoint)) => {
                report.checkpoints.push(savepoint.checkpoint);
                add_manifest(&mut needs, &savepoint.manifest);
            }
            Some(Source::Job(listing)) => {
                report.checkpoints.extend(listing.retained.iter().map(CheckpointAt::name));
                self.add_checkpoints(&mut needs, &listing.retained).await?;
            }
            None => {}
        }
        let mut checks = Vec::new();
        for (&object, parts) in &needs {
            let known = self.whole.get(&object);
            let mut parts = parts.clone();
            parts.retain(|offset, _| known.is_none_or(|known| !known.contains_key(offset)));
            if known.is_none() || !parts.is_empty() {
                checks.push(check(dfs, object, parts));
            }
        }
        let mut checks = stream::iter(checks).buffer_unordered(PARALLEL_OBJECTS);
        while let Some(checked) = checks.next().await {
            if let Some((object, ranges)) = self.note(checked)? {
                let lengths =
                    ranges.into_iter().map(|range| (range.start, range.end - range.start));
                self.whole.entry(object).or_default().extend(lengths);
            }
        }
        self.whole.retain(|object, _| needs.contains_key(object));
        report.objects = self.whole.len() as u64;
        report.bytes = self.whole.values().flat_map(BTreeMap::values).sum();
        Ok(report)
    }

    async fn add_checkpoints(&mut self, needs: &mut Needs, all: &[CheckpointAt]) -> Result<()> {
        let (dfs, mut manifests) = (self.dfs, BTreeSet::new());
        let mut reads = Vec::new();
        for checkpoint in all {
            for (log, segment) in checkpoint.markers() {
                reads.push(crate::protocol::read_marker(dfs, checkpoint.name(), log, segment));
            }
        }
        let markers: Vec<_> = stream::iter(reads).buffered(PARALLEL_OBJECTS).collect().await;
        let places: Vec<_> = all.iter().flat_map(CheckpointAt::markers).collect();
        for ((log, segment), marker) in places.into_iter().zip(markers) {
            let Some(marker) = self.note(marker)? else { continue };
            let segments = marker.segments(segment).flatten();
            needs.extend(segments.map(|segment| (Object::Segment(log, segment), BTreeMap::new())));
            manifests.extend(marker.base.snapshot.map(|number| Object::Manifest(log, number)));
        }
        for object in manifests {
            if let Some(manifest) = self.note(dfs.read(object).await)? {
                add_manifest(needs, &manifest);
            }
        }
        Ok(())
    }

    /// Records damage. Any other failure ends the verification.
    fn note<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(cause) if cause.kind() == ErrorKind::Damaged => {
                self.damage.insert(cause.to_string());
                Ok(None)
            }
            result => result.map(Some),
        }
    }
}

fn add_manifest(needs: &mut Needs, manifest: &Manifest) {
    for group in manifest.backends.values().flat_map(|backend| backend.groups.values()) {
        let tables =
            group.tables().map(|it| (it.pack, it.offset, Content::Table(it.metadata.clone())));
        let blocks =
            group.v1_blocks().map(|it| (it.pack, it.extent.offset, Content::Records(it.extent)));
        for (pack, offset, content) in tables.chain(blocks) {
            needs.entry(Object::Pack(pack)).or_default().insert(offset, content);
        }
    }
}

/// Downloads and decodes the parts of an object, and returns their ranges.
async fn check(
    dfs: &Dfs,
    object: Object,
    parts: BTreeMap<u64, Content>,
) -> Result<(Object, Vec<Range<u64>>)> {
    let parts = match object {
        Object::Segment(log, segment) => list_frames_and_blobs(dfs, log, segment).await?,
        _ => parts,
    };
    let parts = Vec::from_iter(parts.into_iter().map(|(offset, content)| {
        let len = match &content {
            Content::Table(metadata) => metadata.stored_len(),
            Content::Records(extent) | Content::Blob(extent) => extent.len.into(),
        };
        Part { object, range: offset..offset.saturating_add(len), context: content }
    }));
    let ranges = parts.iter().map(|part| part.range.clone()).collect();
    let decode = |content, stored: bytes::Bytes| match content {
        Content::Table(metadata) => verify_table(&metadata, &stored),
        Content::Records(extent) => extent.decode_records(&stored).map(drop),
        Content::Blob(extent) => {
            extent.check(&stored).and_then(|()| extent.decompress(&stored)).map(drop)
        }
    };
    dfs.download(parts, decode).await.map(|()| (object, ranges))
}

async fn list_frames_and_blobs(
    dfs: &Dfs,
    log: LogId,
    segment: SegmentNumber,
) -> Result<BTreeMap<u64, Content>> {
    let head = dfs.head(log, segment, 0).await?;
    let frames = head.header.frames.iter().map(|frame| frame.extent.shifted(head.body_at));
    let blobs = head.header.blobs.iter().map(|blob| blob.shifted(head.body_at));
    let frames = frames.map(|extent| (extent.offset, Content::Records(extent)));
    Ok(frames.chain(blobs.map(|extent| (extent.offset, Content::Blob(extent)))).collect())
}
