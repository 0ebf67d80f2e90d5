//! Letting other processes write into an unfinished output.

use std::fs;
use std::path::PathBuf;

use crate::error::{Result, ensure};

/// A file in the hidden folder that says whose output grows there.
///
/// It is made after the output's files and removed before them. So a file that was opened before
/// a [check](Self::check) is never another plan's, whichever runs have come and gone.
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
            "is not being written by this plan; all processes need one file system and one user"
        );
        Ok(())
    }
}
