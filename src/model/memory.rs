//! Checking that evaluation or calibration will fit in memory before it starts, since running out
//! would abort the process.

use std::fs;
use std::hint::black_box;
use std::path::Path;

use bytesize::ByteSize;

use crate::error::{Result, ensure};

/// Fails unless `bytes` fit the cgroup limit and can be allocated. `advice` says how to need less.
pub(super) fn check_memory(work: &str, bytes: f64, advice: &str) -> Result<()> {
    let limit = memory_limit();
    let mut reserved = Vec::<u8>::new();
    let is_granted = limit.is_none_or(|limit| bytes as u64 <= limit)
        && reserved.try_reserve_exact(bytes as usize).is_ok();
    black_box(reserved);
    let size = ByteSize(bytes as u64).display().si();
    ensure!(is_granted, Io, "not enough memory: {work} takes about {size}; {advice}");
    Ok(())
}

/// The most memory that the process may use, if that is less than the machine's.
pub fn memory_limit() -> Option<u64> {
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limit("/sys/fs/cgroup".as_ref(), &membership)
}

/// The tightest limit on a process's Linux cgroups and their parents, which the allocator knows
/// nothing of. Containers, systemd and Slurm all set one there.
fn cgroup_limit(root: &Path, membership: &str) -> Option<u64> {
    let groups = membership.lines().filter_map(|line| line.split_once(":/"));
    let files = groups.flat_map(|(_, group)| Path::new(group).ancestors()).flat_map(|group| {
        [
            root.join(group).join("memory.max"),
            root.join("memory").join(group).join("memory.limit_in_bytes"),
        ]
    });
    files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_may_be_on_any_parent_in_either_version() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("slurm/job/step/memory.max", "max"),
            ("slurm/job/memory.max", "500"),
            ("memory/old/memory.limit_in_bytes", "700"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{limit}\n")).unwrap();
        }
        let limits = ["0::/slurm/job/step\n", "4:memory:/old\n", "0::/other\n"]
            .map(|membership| cgroup_limit(root.path(), membership));
        assert_eq!(limits, [Some(500), Some(700), None]);
    }
}
