//! Bounds the memory of the leaves that sled has evicted.
//!
//! sled frees them by epochs, so one thread that stalls inside it keeps all that the others evict
//! meanwhile. Readers can evict a gigabyte a second.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The operations in a window. A window waits until the garbage of the last but one is freed.
const WINDOW_LEN: usize = 512;
/// The epochs are shared with the rest of the process, which may hold one for any time.
const WAIT_TIMEOUT: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_micros(50);
/// A leaf lies in the arena of whichever thread has read it, so each arena would grow to the size
/// of the cache. Free pages are returned after this many windows.
const WINDOWS_PER_RELEASE: usize = 8;

#[derive(Default)]
pub(super) struct Reclamation {
    operation_count: AtomicUsize,
    window: Mutex<Window>,
}

#[derive(Default)]
struct Window {
    number: usize,
    /// It is freed together with the garbage from before the window.
    marker: Weak<()>,
}

impl Reclamation {
    /// Counts an operation on sled, and blocks while too much garbage waits to be freed.
    pub fn count_operation(&self) {
        if self.operation_count.fetch_add(1, Relaxed) < WINDOW_LEN {
            return;
        }
        let mut window = self.window.lock();
        // Another thread may have begun the next window.
        if self.operation_count.load(Relaxed) >= WINDOW_LEN {
            window.advance();
            self.operation_count.store(0, Relaxed);
        }
    }
}

impl Window {
    fn advance(&mut self) {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        let is_freed = || {
            crossbeam_epoch::pin().flush();
            self.marker.strong_count() == 0
        };
        while !is_freed() && Instant::now() < deadline {
            std::thread::sleep(POLL_INTERVAL);
        }
        let (marker, guard) = (Arc::new(()), crossbeam_epoch::pin());
        (self.number, self.marker) = (self.number + 1, Arc::downgrade(&marker));
        guard.defer(move || drop(marker));
        guard.flush();
        drop(guard);
        if self.number.is_multiple_of(WINDOWS_PER_RELEASE) {
            crate::allocator::release_free_pages();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stalled_thread_holds_operations_back_until_it_goes_on() {
        let (reclamation, done_count) = (Reclamation::default(), AtomicUsize::new(0));
        let (stalled, started) = (crossbeam_epoch::pin(), Instant::now());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..100 * WINDOW_LEN {
                    reclamation.count_operation();
                    done_count.fetch_add(1, Relaxed);
                }
            });
            std::thread::sleep(Duration::from_millis(100));
            let window_count = done_count.load(Relaxed) / WINDOW_LEN;
            let timeout_count = started.elapsed().div_duration_f64(WAIT_TIMEOUT) as usize;
            drop(stalled);
            assert!(window_count <= 2 + timeout_count, "{window_count} windows have passed");
        });
    }
}
