//! Tuning glibc's allocator for calibration and evaluation, which run a model.

/// Our own forward pass takes and frees the same large matrices in every layer. glibc would return
/// each to the system, whose page faults then add half to the time, so they are kept.
///
/// transformers runs on many threads, whose freed tensors would double the memory. So there the large
/// ones are returned.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "the standard library has no way to tune its allocator")]
pub fn tune(is_for_transformers: bool) {
    let settings = match is_for_transformers {
        true => [(libc::M_MMAP_THRESHOLD, 4 << 20), (libc::M_TRIM_THRESHOLD, 32 << 20)],
        false => [(libc::M_MMAP_MAX, 0), (libc::M_TRIM_THRESHOLD, -1)],
    };
    for (setting, value) in settings {
        // SAFETY: it takes no pointer, locks the allocator itself, and changes only where later
        // allocations come from.
        unsafe { libc::mallopt(setting, value) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn tune(_: bool) {}
