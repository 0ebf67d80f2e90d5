//! The permit file that lets worker processes write into another process's unfinished output, when
//! one plan is shared among several (`Plan::run_shared`).

use std::fs;
use std::path::PathBuf;

use crate::error::{Result, ensure};

/// A file in the staging folder that holds the identity of the plan that is being written there.
///
/// The file is created after the shards and removed before them. So a shard that was opened before
/// a successful [check](Self::check) is never another plan's, whichever runs have come and gone.
pub(super) struct Admission {
    pub path: PathBuf,
    pub identity: u64,
}

impl Admission {
    pub fn grant(&self) -> Result<()> {
        fs::write(&self.path, self.identity.to_le_bytes())?;
        Ok(fs::File::options().write(true).open(&self.path)?.sync_all()?)
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            fs::read(&self.path).is_ok_and(|found| found == self.identity.to_le_bytes()),
            NotFound,
            "is not being written by this plan; all processes must share one file system and run as the same user"
        );
        Ok(())
    }
}
