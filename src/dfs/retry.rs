//! Repeats requests that fail as [`Unavailable`](ErrorKind::Unavailable), with exponential backoff.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{ErrorKind, Result};

/// The default retry timeout. A failure that lasts longer is an outage, and is logged as one.
pub(super) const SHORT_RETRY_TIMEOUT: Duration = Duration::from_secs(3);
const INITIAL_BACKOFF: Duration = Duration::from_millis(10);
pub(super) const MAX_BACKOFF: Duration = Duration::from_secs(1);

/// Repeats `attempt` for as long as the storage is unavailable.
pub(crate) async fn retry_while_unavailable<T, F>(attempt: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    retry(Duration::MAX, || (), attempt).await
}

/// Repeats `attempt` until it fails `timeout` or more after the start, and at least once. No
/// attempt is cancelled, so storage that is only slow does not count as unavailable.
pub(super) async fn retry<T, F: Future<Output = Result<T>>>(
    timeout: Duration,
    on_retry: impl Fn(),
    attempt: impl Fn() -> F,
) -> Result<T> {
    let (started, mut backoff) = (Instant::now(), INITIAL_BACKOFF);
    loop {
        let cause = match attempt().await {
            Err(cause) if cause.kind() == ErrorKind::Unavailable => cause,
            result => return result,
        };
        if backoff > INITIAL_BACKOFF && started.elapsed() >= timeout {
            let timeout = humantime::format_duration(timeout);
            return Err(cause.context(format_args!("gave up after {timeout}")));
        } else if started.elapsed() >= SHORT_RETRY_TIMEOUT {
            tracing::warn!(%cause, "the storage is unavailable; retrying");
        } else {
            tracing::debug!(%cause, "retrying");
        }
        on_retry();
        sleep(backoff).await;
        backoff = MAX_BACKOFF.min(backoff * 2);
    }
}
