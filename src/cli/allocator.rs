//! Tuning glibc's allocator for calibration and evaluation, which run a model.

/// Keeps freed memory for reuse. Every layer takes and frees the same large matrices, and glibc
/// would return each to the system, whose page faults then add half to the time.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "the standard library has no way to tune its allocator")]
pub fn keep_freed_memory() {
    // SAFETY: it takes no pointer, locks the allocator itself, and changes only where later
    // allocations come from.
    unsafe {
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, -1);
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn keep_freed_memory() {}
