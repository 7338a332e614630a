//! Downloads many ranges of objects, with neighbouring ones in one request.

use std::ops::Range;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};

use super::Dfs;
use crate::Result;
use crate::estimate::PARALLEL_DOWNLOADS;
use crate::format::Object;
use crate::store::clamp;

/// Bytes to download, and what the caller needs to handle them.
pub(crate) struct Part<T> {
    pub object: Object,
    pub range: Range<u64>,
    pub context: T,
}

impl Dfs {
    /// Downloads `parts`, and calls `handle` for each on a blocking thread, in any order. The bytes
    /// are fewer than the range's if the object is truncated. An error names the object.
    pub async fn download<T: Send + 'static>(
        &self,
        parts: Vec<Part<T>>,
        handle: impl Fn(T, Bytes) -> Result<()> + Clone + Send + Sync + 'static,
    ) -> Result<()> {
        let requests = join_neighbours(parts, self.get_request_len());
        let downloads = requests.into_iter().map(|parts| {
            let (dfs, handle) = (self.clone(), handle.clone());
            async move { dfs.download_together(parts, handle).await }
        });
        let downloads: Vec<_> = downloads.collect();
        stream::iter(downloads).buffer_unordered(PARALLEL_DOWNLOADS).try_collect().await
    }

    /// Downloads as much of `range` as `object` has, which must exist.
    pub async fn download_range(&self, object: Object, range: Range<u64>) -> Result<Bytes> {
        let bytes = self.get_range(object, range).await?.ok_or_else(|| self.missing(object))?;
        self.count_downloaded(bytes.len());
        Ok(bytes)
    }

    /// Adds to the bytes of state that the process has downloaded.
    pub fn count_downloaded(&self, len: usize) {
        self.network().metrics.stats.lock().bytes_downloaded += len as u64;
    }

    /// Returns the most bytes that a download asks for in one request.
    pub fn get_request_len(&self) -> u64 {
        self.network().budget.download
    }

    async fn download_together<T: Send + 'static>(
        &self,
        parts: Vec<Part<T>>,
        handle: impl Fn(T, Bytes) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (object, start) = (parts[0].object, parts[0].range.start);
        let end = parts.iter().map(|part| part.range.end).fold(start, u64::max);
        let _permit = self.network().budget.downloads.reserve(end - start).await;
        let (bytes, name) = (self.download_range(object, start..end).await?, self.name(object));
        let handle_all = move || {
            parts.into_iter().try_for_each(|Part { range, context, .. }| {
                let within =
                    (range.start - start) as usize..range.end.saturating_sub(start) as usize;
                let part = bytes.slice_ref(clamp(&bytes, within));
                handle(context, part).map_err(|cause| cause.context_if_damaged(&name))
            })
        };
        let _handler = self.network().budget.download_handlers.acquire().await;
        self.executor.compute(handle_all).await
    }
}

/// Joins parts into requests of at most `max_len` bytes, of which at most a quarter is gaps.
fn join_neighbours<T>(mut parts: Vec<Part<T>>, max_len: u64) -> Vec<Vec<Part<T>>> {
    parts.sort_by_key(|part| (std::cmp::Reverse(part.object), part.range.start));
    let (mut requests, mut useful_len) = (Vec::<Vec<Part<T>>>::new(), 0u64);
    for part in parts {
        let len = part.range.end.saturating_sub(part.range.start);
        useful_len = useful_len.saturating_add(len);
        if let Some(joined) = requests.last_mut().filter(|joined| joined[0].object == part.object) {
            let span = part.range.end.saturating_sub(joined[0].range.start);
            if span <= max_len && span / 4 * 3 <= useful_len {
                joined.push(part);
                continue;
            }
        }
        useful_len = len;
        requests.push(vec![part]);
    }
    requests
}
