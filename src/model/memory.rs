//! Finding out before the work whether its memory is to be had, as running short would abort.

use std::hint::black_box;

use crate::error::{Result, ensure};

/// Where Linux shows a container its limit, which the allocator knows nothing of.
const LIMIT_FILES: [&str; 2] =
    ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];

/// `way_out` says what would take less.
pub(super) fn check_room(work: &str, bytes: f64, way_out: &str) -> Result<()> {
    let limit = |path| std::fs::read_to_string(path).ok()?.trim().parse::<f64>().ok();
    let mut room = Vec::<u8>::new();
    let is_granted = LIMIT_FILES.into_iter().filter_map(limit).all(|limit| bytes <= limit)
        && room.try_reserve_exact(bytes as usize).is_ok();
    black_box(room);
    let gigabytes = bytes / 1e9;
    ensure!(is_granted, Io, "not enough memory: {work} takes about {gigabytes:.1} GB; {way_out}");
    Ok(())
}
