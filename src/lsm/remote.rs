//! Reads tables that are not on this machine: parts on demand, and whole tables in the background.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};

use super::part_cache::FooterPart;
use super::table::{BlockHandle, LocalCopy, RemoteCopy};
use super::{Destination, Table, TableStore};
use crate::dfs::{Dfs, Part, retry_while_unavailable};
use crate::executor::closed;
use crate::format::{Extent, Generation, Object, check_bytes};
use crate::protocol::or_fenced;
use crate::store::clamp;
use crate::{Error, ErrorKind, Result};

/// The most requests that one batch of lookups has in flight.
const PARALLEL_READS: usize = 256;
/// A lookup's request is repeated after this many times the median duration.
const HEDGE_FACTOR: f64 = 1.6;
const MIN_HEDGE_DELAY: Duration = Duration::from_millis(5);
/// How many packs' worth of tables the background download has in flight.
const PARALLEL_BATCHES: usize = 8;

pub(super) struct RemoteReader {
    store: Weak<TableStore>,
    owner: Option<(Dfs, Generation)>,
}

impl RemoteReader {
    pub fn new(store: Weak<TableStore>, owner: Option<(Dfs, Generation)>) -> Self {
        Self { store, owner }
    }
}

/// A part of a table that a lookup needs.
#[derive(Clone)]
pub(super) enum RemotePart {
    /// The index and the filter.
    Footer,
    Block(BlockHandle),
}

impl RemotePart {
    fn get_range(&self, table: &Table) -> Range<u64> {
        match self {
            Self::Footer => table.metadata.footer_range(),
            Self::Block(block) => block.range.clone(),
        }
    }
}

impl TableStore {
    /// Fetches as many blocks as half of the cache holds, and leaves the others to their lookups.
    pub(super) fn prefetch_blocks(
        &self,
        parts: impl Iterator<Item = (Arc<Table>, RemotePart)>,
    ) -> Result<()> {
        let mut free_bytes = self.budget.table_cache.limit as u64 / 2;
        let parts = parts.take_while(|(table, part)| {
            let (range, has_room) = (part.get_range(table), free_bytes > 0);
            free_bytes = free_bytes.saturating_sub(range.end.saturating_sub(range.start));
            has_room
        });
        self.fetch_parts(parts.collect()).map(drop)
    }

    /// Reads a block that the local store lacks. It blocks, through any outage.
    #[cold]
    pub(super) fn read_remote(
        &self,
        table: &Arc<Table>,
        range: Range<u64>,
        checksum: u32,
    ) -> Result<Bytes> {
        if let Some(block) = self.get_cached((table.metadata.id, range.start)) {
            return Ok(block);
        }
        table.forget_stored_copy();
        let part = RemotePart::Block(BlockHandle { range, checksum });
        Ok(self.fetch_parts(vec![(table.clone(), part)])?.swap_remove(0))
    }

    #[cold]
    pub(super) fn read_remote_footer_part(
        &self,
        table: &Arc<Table>,
        part: FooterPart,
    ) -> Result<Bytes> {
        table.forget_stored_copy();
        let extent = part.get_extent(table);
        let footer = self.fetch_parts(vec![(table.clone(), RemotePart::Footer)])?.swap_remove(0);
        extent.decompress(slice_footer(table, &footer, extent)).map(Bytes::from)
    }

    /// Fetches `parts` concurrently into the cache, and returns their verified bytes in any order.
    /// Their tables are downloaded whole ahead of the others. It blocks, through any outage.
    pub(super) fn fetch_parts(&self, parts: Vec<(Arc<Table>, RemotePart)>) -> Result<Vec<Bytes>> {
        if parts.is_empty() {
            return Ok(Vec::new());
        }
        let store = self.remote.store.upgrade().ok_or_else(closed)?;
        let fetch = async move {
            let fetches = parts.iter().map(|(table, part)| store.fetch_part(table, part));
            let fetches = stream::iter(Vec::from_iter(fetches)).buffer_unordered(PARALLEL_READS);
            let fetched = store.stop_on_error(fetches.try_collect().await).await?;
            parts.iter().for_each(|(table, _)| store.request_download(table));
            Ok(fetched)
        };
        if self.executor.inline {
            self.executor.spawn(&self.executor.background, async { fetch.await.map(drop) });
            let why = "the state is not downloaded yet, and a deterministic job cannot block";
            return Err(self
                .executor
                .check()
                .err()
                .unwrap_or(Error::new(ErrorKind::Unavailable, why)));
        }
        pollster::block_on(self.executor.run(fetch))
    }

    async fn fetch_part(&self, table: &Table, part: &RemotePart) -> Result<Bytes> {
        let (metadata, range) = (&table.metadata, part.get_range(table));
        let bytes = retry_while_unavailable(|| self.download_hedged(table, range.clone())).await?;
        let cached = match part {
            RemotePart::Footer => {
                [FooterPart::Index, FooterPart::Filter].into_iter().try_for_each(|part| {
                    let extent = part.get_extent(table);
                    let stored = slice_footer(table, &bytes, extent);
                    extent.check(stored).map_err(|cause| table.add_context(cause))?;
                    self.keep_footer_part(table, part, stored).map(drop)
                })
            }
            RemotePart::Block(block) => check_bytes(&bytes, range.clone(), block.checksum)
                // A copy, since the response may be a slice of a larger buffer.
                .map(|()| self.cache_part((metadata.id, range.start), bytes.to_vec().into()))
                .map_err(|cause| table.add_context(cause)),
        };
        cached.map(|()| bytes)
    }

    /// Repeats a slow request once, since a batch of lookups waits for the slowest of hundreds.
    async fn download_hedged(&self, table: &Table, range: Range<u64>) -> Result<Bytes> {
        let dfs = self.get_remote_copy(table)?.dfs;
        let len = range.end.saturating_sub(range.start);
        let delay = dfs.network().estimator.lock().predict_read(len).mul_f64(HEDGE_FACTOR);
        let hedge = async {
            tokio::time::sleep(delay.max(MIN_HEDGE_DELAY)).await;
            self.download_range(table, range.clone()).await
        };
        tokio::select! {
            biased;
            bytes = self.download_range(table, range.clone()) => bytes,
            bytes = hedge, if dfs.location.folder().is_none() => bytes,
        }
    }

    /// Returns the verified bytes of whole `tables`. Those whose local copy is not right come from
    /// the DFS, `request_count` at a time.
    pub async fn read_whole(
        self: &Arc<Self>,
        tables: &[Arc<Table>],
        request_count: usize,
    ) -> Result<Vec<Bytes>> {
        let (store, own_tables) = (self.clone(), tables.to_vec());
        let read_local =
            move || Ok(Vec::from_iter(own_tables.iter().map(|it| store.read_whole_local(it))));
        let local_copies = self.executor.compute(read_local).await?;
        let reads = tables.iter().zip(local_copies).map(|(table, local_copy)| async move {
            if let Some(bytes) = local_copy {
                return Ok(bytes);
            }
            let bytes = self.download_range(table, 0..table.metadata.stored_len()).await?;
            table.metadata.verify(&bytes).map(|()| bytes).map_err(|cause| table.add_context(cause))
        });
        stream::iter(Vec::from_iter(reads)).buffered(request_count).try_collect().await
    }

    async fn download_range(&self, table: &Table, range: Range<u64>) -> Result<Bytes> {
        loop {
            let remote = self.get_remote_copy(table)?;
            let object = Object::Pack(remote.pack);
            let result =
                remote.dfs.download_range(object, remote.to_pack_range(range.clone())).await;
            // A pack may be collected once its tables have moved to another.
            if result.is_ok() || self.get_remote_copy(table)?.pack == remote.pack {
                return result;
            }
        }
    }

    fn get_remote_copy(&self, table: &Table) -> Result<RemoteCopy> {
        table.remote.lock().clone().ok_or_else(|| {
            let why = format!("table {:016x} is damaged in the local store", table.metadata.id);
            Error::local(self.scratch_directory.parent().unwrap_or(&self.scratch_directory), why)
        })
    }

    /// Makes `tables` local. Those that an earlier process left are only verified.
    pub async fn download(
        self: &Arc<Self>,
        tables: Vec<Arc<Table>>,
        destination: Destination,
    ) -> Result<()> {
        loop {
            let missing = self.verify_inherited(tables.clone(), destination).await?;
            let copies: Vec<_> =
                missing.iter().map(|table| self.get_remote_copy(table)).collect::<Result<_>>()?;
            let result = self.download_copies(&missing, &copies, destination).await;
            let has_moved = |(table, copy): (&Arc<Table>, &RemoteCopy)| {
                table.remote.lock().as_ref().is_some_and(|now| now.pack != copy.pack)
            };
            if result.is_ok() || !missing.iter().zip(&copies).any(has_moved) {
                return result;
            }
        }
    }

    async fn download_copies(
        self: &Arc<Self>,
        tables: &[Arc<Table>],
        copies: &[RemoteCopy],
        destination: Destination,
    ) -> Result<()> {
        let store = self.clone();
        let keep = move |table: Arc<Table>, bytes: Bytes| {
            table.metadata.verify(&bytes)?;
            let kept =
                if table.is_local() { Ok(()) } else { store.put_local(&table, bytes, destination) };
            kept.inspect(|()| store.executor.notify())
        };
        let pairs = Vec::from_iter(tables.iter().zip(copies));
        for same_dfs in pairs.chunk_by(|a, b| Arc::ptr_eq(&a.1.dfs, &b.1.dfs)) {
            let parts = same_dfs.iter().map(|&(table, copy)| Part {
                object: Object::Pack(copy.pack),
                range: copy.to_pack_range(0..table.metadata.stored_len()),
                context: table.clone(),
            });
            let parts = Vec::from_iter(parts);
            same_dfs[0].1.dfs.download(parts, keep.clone()).await?;
        }
        Ok(())
    }

    /// Returns those of `tables` that are still not local. A restore that is waiting for them does
    /// not also wait for an old store to recover.
    async fn verify_inherited(
        self: &Arc<Self>,
        mut tables: Vec<Arc<Table>>,
        destination: Destination,
    ) -> Result<Vec<Arc<Table>>> {
        self.executor
            .until(|| destination == Destination::Buffer || self.local.has_recovered())
            .await?;
        let inherited = self.local.get_inherited().unwrap_or_default();
        let is_candidate = |table: &&Arc<Table>| {
            !table.is_local() && inherited.binary_search(&table.metadata.id).is_ok()
        };
        for table in tables.iter().filter(is_candidate) {
            let (store, table) = (self.clone(), table.clone());
            let verify = move || {
                if store.read_whole_local(&table).is_some() {
                    *table.local.lock() = LocalCopy::Stored;
                    store.executor.notify();
                }
                Ok(())
            };
            let _handler = self.budget.download_handlers.acquire().await;
            self.executor.compute(verify).await?;
        }
        tables.retain(|table| !table.is_local());
        Ok(tables)
    }

    /// Brings `tables` into the local store through any outage, the newest packs first. A failure
    /// stops the job, so damage is found even in tables that no lookup reads. Once `is_cancelled`,
    /// it ends with the requests that it has begun.
    pub async fn download_in_background(
        self: &Arc<Self>,
        mut tables: Vec<Arc<Table>>,
        is_cancelled: impl Fn() -> bool,
    ) -> Result<()> {
        let is_cancelled = &is_cancelled;
        let get_address = |table: &Arc<Table>| {
            table.remote.lock().as_ref().map(|it| (std::cmp::Reverse(it.pack), it.offset))
        };
        tables.sort_by_cached_key(get_address);
        let (mut batch_len, max_batch_len) = (0, self.budget.pack);
        let batches = tables.split_inclusive(|table| {
            batch_len = if batch_len >= max_batch_len { 0 } else { batch_len };
            batch_len += table.metadata.stored_len();
            batch_len >= max_batch_len
        });
        let downloads = Vec::from_iter(batches).into_iter().map(|batch| async move {
            let batch = if is_cancelled() { &[] } else { batch };
            let unrequested = batch.iter().filter(|table| !table.is_requested.swap(true, Relaxed));
            self.download_persistently(unrequested.cloned().collect()).await
        });
        let downloads = stream::iter(Vec::from_iter(downloads));
        downloads.buffer_unordered(PARALLEL_BATCHES).try_collect::<()>().await?;
        for table in &tables {
            self.executor.until(|| table.is_local() || is_cancelled()).await?;
            if table.is_buffered() {
                let (store, table) = (self.clone(), table.clone());
                self.executor.compute(move || store.store_buffered(&table)).await?;
            }
        }
        self.evict_tables(&tables);
        Ok(())
    }

    /// Starts the download of a table that a lookup has missed.
    fn request_download(self: &Arc<Self>, table: &Arc<Table>) {
        if !table.is_requested.swap(true, Relaxed) {
            let (store, table) = (self.clone(), table.clone());
            let download = async move { store.download_persistently(vec![table]).await };
            self.executor.spawn(&self.executor.background, download);
        }
    }

    async fn download_persistently(self: &Arc<Self>, tables: Vec<Arc<Table>>) -> Result<()> {
        let download = || self.download(tables.clone(), Destination::Store);
        self.stop_on_error(retry_while_unavailable(download).await).await
    }

    /// No later read could succeed, so the job stops. A successor collects packs, so a missing one
    /// may mean that this run is fenced.
    async fn stop_on_error<T>(&self, result: Result<T>) -> Result<T> {
        let result = match &self.remote.owner {
            Some((dfs, generation)) => or_fenced(dfs, *generation, result).await,
            None => result,
        };
        result.inspect_err(|cause| self.executor.fail(cause.clone()))
    }
}

fn slice_footer<'a>(table: &Table, footer: &'a [u8], extent: Extent) -> &'a [u8] {
    let start = extent.offset.saturating_sub(table.metadata.index.offset) as usize;
    clamp(footer, start..start.saturating_add(extent.len as usize))
}
