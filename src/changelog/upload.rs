//! One segment's way from a pending segment to a durable object.

use std::sync::Arc;
use std::time::Duration;

use object_store::PutPayload;
use tokio::time::Instant;

use super::encode::PendingSegment;
use super::hedge::Uploader;
use super::upload_model::UploadModel;
use super::{LogSender, Message};
use crate::budget::Budget;
use crate::checkpoint::Acknowledgement;
use crate::dfs::Created;
use crate::format::{Base, Object, is_seal};
use crate::{Result, protocol};

/// An object up to this size is compressed on the spot: handing it over would take about as long.
const INLINE_ENCODE_BYTES: usize = 1 << 20;

pub(super) struct Durable {
    pub size: u64,
    /// Of its changes, before compression.
    pub raw: u64,
    /// What its write batches counted for in the memory budget.
    pub footprint: usize,
    pub upload_duration: Duration,
    /// For its markers, once all earlier segments are durable too.
    pub acknowledgements: Vec<Acknowledgement>,
    /// The base of the oldest retained checkpoint that it records.
    pub oldest_base: Option<Base>,
}

/// Retries through any outage, of which it tells `writer`, and fails if the segment is someone
/// else's.
pub(super) async fn upload_segment(
    pending: PendingSegment,
    oldest_base: Option<Base>,
    model: UploadModel,
    uploader: Arc<Uploader>,
    budget: Arc<Budget>,
    writer: LogSender,
) -> Result<Durable> {
    let (log, dfs) = (pending.header.log, &uploader.dfs);
    let acknowledgements = pending.header.markers.iter().map(|marker| {
        let open = marker.partitions.iter().filter(|partition| !partition.carried);
        let backends = open.map(|p| (p.operator.clone(), p.subtask)).collect();
        Acknowledgement { log, id: marker.id, backends, required: marker.required.clone() }
    });
    let acknowledgements = acknowledgements.collect();
    let (object, footprint) = (Object::Segment(log, pending.header.segment), pending.footprint());
    let (parts, raw) = match footprint <= INLINE_ENCODE_BYTES && pending.blobs.is_empty() {
        true => pending.encode()?,
        false => dfs.executor.compute(move || pending.encode()).await?,
    };
    let payload = PutPayload::from_iter(parts);
    let (size, started) = (payload.content_length(), Instant::now());
    let report_failure = |cause| drop(writer.send(Message::Trouble(cause)));
    let created =
        uploader.upload(object, &payload, model.get_hedge_delay(size), report_failure).await;
    let upload_duration = started.elapsed();
    if matches!(&created, Created::Taken(found) if is_seal(found)) {
        return Err(protocol::fenced(dfs));
    }
    dfs.expect_ours(object, created)?;
    budget.unlogged.remove(footprint);
    dfs.executor.notify();
    Ok(Durable {
        size: size as u64,
        raw,
        footprint,
        upload_duration,
        acknowledgements,
        oldest_base,
    })
}
