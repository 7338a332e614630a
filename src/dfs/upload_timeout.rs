//! A timeout for uploads that lets a slow one finish.
//!
//! A store reports no progress during an upload, and socket buffers would hide it if it did. So
//! an upload gets the time to send all bytes that share the link with it at a minimum rate, and
//! each timeout halves that rate.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

/// In bytes a second, for all uploads of a process together.
const INITIAL_MIN_RATE: u64 = 256 << 10;
const MAX_HALVINGS: u64 = 8;
/// An upload is assumed to get at least this fraction of the link.
const MAX_CONCURRENT_UPLOADS: u64 = 64;
/// The duration of a smaller upload is latency, and says nothing about the rate.
const MIN_SAMPLE_BYTES: u64 = 64 << 10;

/// Shared by all uploads of a process.
#[derive(Default)]
pub(crate) struct UploadTimeout {
    bytes_in_flight: AtomicU64,
    halvings: AtomicU64,
}

impl UploadTimeout {
    /// Awaits an `upload` of `size` bytes for `base_timeout` plus its transfer time. Returns `None`
    /// if it times out.
    pub async fn run<T>(
        &self,
        size: u64,
        base_timeout: Duration,
        upload: impl Future<Output = T>,
    ) -> Option<T> {
        self.bytes_in_flight.fetch_add(size, Relaxed);
        let _in_flight = InFlight { total: &self.bytes_in_flight, size };
        let (started, halvings) = (Instant::now(), self.halvings.load(Relaxed));
        let get_deadline = || {
            let bytes = self.bytes_in_flight.load(Relaxed).min(size * MAX_CONCURRENT_UPLOADS);
            started + base_timeout + Duration::from_secs(bytes / (INITIAL_MIN_RATE >> halvings))
        };
        let mut upload = std::pin::pin!(upload);
        // Uploads that start later extend the deadline.
        let result = loop {
            match timeout_at(get_deadline(), &mut upload).await {
                Err(_) if get_deadline() > Instant::now() => {}
                result => break result.ok(),
            }
        };
        if size >= MIN_SAMPLE_BYTES && result.is_none() {
            self.halvings.fetch_max(MAX_HALVINGS.min(halvings + 1), Relaxed);
        } else if size >= MIN_SAMPLE_BYTES
            && started.elapsed().as_secs_f64() < size as f64 / INITIAL_MIN_RATE as f64
        {
            self.halvings.store(0, Relaxed);
        }
        result
    }
}

struct InFlight<'a> {
    total: &'a AtomicU64,
    size: u64,
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.total.fetch_sub(self.size, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    const BASE_TIMEOUT: Duration = Duration::from_secs(30);

    #[tokio::test(start_paused = true)]
    async fn each_timeout_doubles_the_transfer_time_until_an_upload_is_fast() {
        let timeout = UploadTimeout::default();
        let succeeds = async |seconds| {
            timeout.run(8 << 20, BASE_TIMEOUT, sleep(Duration::from_secs(seconds))).await.is_some()
        };
        // The limits are 62, 94, 158 and 158 seconds, and then 62 again.
        for (seconds, expected) in [(63, false), (95, false), (157, true), (1, true), (63, false)] {
            assert_eq!(succeeds(seconds).await, expected, "{seconds} s");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn concurrent_uploads_extend_the_timeout_of_large_ones_only() {
        let timeout = UploadTimeout::default();
        let upload = |size| timeout.run(size, BASE_TIMEOUT, sleep(Duration::from_secs(90)));
        let results = futures::future::join_all([8 << 20, 8 << 20, 100].map(upload)).await;
        assert_eq!(results, [Some(()), Some(()), None]);
    }
}
