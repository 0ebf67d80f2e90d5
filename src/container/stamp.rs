//! Telling whether a file is still the one that was read.

use std::fs::Metadata;
#[cfg(unix)]
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use crate::error::{Result, error};

/// What changes when a file is written or replaced.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    #[cfg(unix)]
    inode: u64,
    /// Unlike the time of modification, a copying tool cannot set it back.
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

    /// What every machine that mounts the file sees alike.
    pub fn portable(self) -> (u64, Option<SystemTime>) {
        (self.len, self.modified)
    }

    /// Establishes that the same file has not been written to. It may have other links by `now`.
    pub fn check_contents(self, now: Self) -> Result<()> {
        if self.portable() == now.portable() { Ok(()) } else { Self::check(Some(self), Some(now)) }
    }

    /// Establishes that a file is as it was. `None` stands for one that is absent.
    pub fn check(before: Option<Self>, now: Option<Self>) -> Result<()> {
        let how = match before.zip(now) {
            _ if before == now => return Ok(()),
            Some((before, now)) if now.len < before.len => "changed (it shrank)",
            _ => "changed",
        };
        Err(error!(InvalidFile, "{how} while it was being read; try again once it is left alone"))
    }
}
