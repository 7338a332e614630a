//! Makes glibc's allocator return free memory to the system, so that the memory budget holds.
//!
//! Without this, the peaks of `tests/memory.rs` are up to twice as high. No safe API does it. With
//! another C library these functions do nothing, and with another global allocator next to nothing.

#![cfg_attr(all(target_os = "linux", target_env = "gnu"), expect(unsafe_code))]

/// Fixes the size from which a buffer is mapped on its own, for the whole process, unless the
/// environment has fixed it.
///
/// By default, freeing a buffer of up to 32 MiB raises that size to the buffer's. Each thread's
/// arena then keeps twice as much free memory, and a job has many threads.
pub(crate) fn fix_mmap_threshold() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if std::env::var_os("MALLOC_MMAP_THRESHOLD_").is_none() {
        // Below the length of a busy log's objects, which many threads allocate.
        const MMAP_THRESHOLD: libc::c_int = 512 << 10;
        static ONCE: std::sync::Once = std::sync::Once::new();
        // SAFETY: `mallopt` takes no pointer, and stores its values under a lock. Other threads read
        // them without the lock, as they do when `free` adjusts them, and either value is valid.
        ONCE.call_once(|| unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, MMAP_THRESHOLD);
            libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * MMAP_THRESHOLD);
        });
    }
}

/// Returns the free pages between live allocations, in all arenas.
pub(crate) fn release_free_pages() {
    // SAFETY: `malloc_trim` takes no pointer, locks each arena, and touches only free memory.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}
