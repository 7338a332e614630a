//! Converts the runs of a snapshot of format 1, which have no index, into tables.
//!
//! The tables are uploaded with the run's first snapshot. Until a checkpoint names that, the old
//! packs stay, so a crash loses nothing.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use crate::dfs::Dfs;
use crate::format::{GroupSnapshot, Object, record, v1};
use crate::key_group::Group;
use crate::lsm::RestoredGroups;
use crate::lsm::{Destination, Level, RestoredGroup, RunBuilder, TableStore};
use crate::{Error, Result};

const PARALLEL_GROUPS: usize = 4;
const PARALLEL_BLOCKS: usize = 16;

pub(super) async fn convert_groups(
    dfs: &Dfs,
    store: &Arc<TableStore>,
    groups: &[(&Group, &GroupSnapshot)],
) -> Result<RestoredGroups> {
    let old_groups = groups.iter().filter(|(_, snapshot)| !snapshot.v1_runs.is_empty());
    let conversions = old_groups.map(|&(&group, snapshot)| async move {
        let mut converted = RestoredGroup::default();
        for run in &snapshot.v1_runs {
            let builder =
                RunBuilder::new(store, Level::above(converted.runs.len()), Destination::Buffer);
            let builder = add_blocks(dfs, builder, run).await?;
            converted.runs.extend(dfs.executor.compute(move || builder.finish()).await?);
        }
        Ok((group, converted))
    });
    stream::iter(Vec::from_iter(conversions)).buffered(PARALLEL_GROUPS).try_collect().await
}

async fn add_blocks(dfs: &Dfs, mut builder: RunBuilder, run: &v1::Run) -> Result<RunBuilder> {
    let downloads = run.blocks.iter().map(|&block| async move {
        let stored = dfs.download_range(Object::Pack(block.pack), block.extent.range()).await?;
        Ok::<_, Error>((block, stored))
    });
    let mut downloads = stream::iter(Vec::from_iter(downloads)).buffered(PARALLEL_BLOCKS);
    while let Some((v1::Block { pack, extent }, stored)) = downloads.try_next().await? {
        let name = dfs.name(Object::Pack(pack));
        let add_block = move || {
            let records = extent.decode_records(&stored).map_err(|cause| cause.context(name))?;
            builder.extend(record::iter(&records)).map(|()| builder)
        };
        builder = dfs.executor.compute(add_block).await?;
    }
    Ok(builder)
}
