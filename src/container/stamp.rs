//! Detecting from its metadata (size, mtime, inode, ctime) that a file changed while being read.

use std::fs::Metadata;
#[cfg(unix)]
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use crate::error::{Result, error};

/// The file metadata that changes when a file is written or replaced.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    #[cfg(unix)]
    inode: u64,
    /// The ctime. Unlike the mtime, a copying tool cannot set it back.
    #[cfg(unix)]
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            len: metadata.len(),
            modified: metadata.modified().ok(),
            #[cfg(unix)]
            inode: metadata.ino(),
            #[cfg(unix)]
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    /// The size and mtime, which are the same on every machine that mounts the file.
    pub fn portable(self) -> (u64, Option<SystemTime>) {
        (self.len, self.modified)
    }

    /// Checks that an open file has not been written to. Ignores ctime, which a change of links
    /// moves.
    pub fn check_contents(self, now: Self) -> Result<()> {
        if self.portable() == now.portable() { Ok(()) } else { Self::check(Some(self), Some(now)) }
    }

    /// Checks that a file is unchanged. `None` stands for an absent file.
    pub fn check(before: Option<Self>, now: Option<Self>) -> Result<()> {
        let how = match before.zip(now) {
            _ if before == now => return Ok(()),
            Some((before, now)) if now.len < before.len => "changed (it shrank)",
            _ => "changed",
        };
        Err(error!(InvalidFile, "{how} while it was being read; retry once nothing writes to it"))
    }
}
