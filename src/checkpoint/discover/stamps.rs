//! Detecting that a checkpoint's files have changed since it was opened, by comparing file
//! metadata.

use std::hash::{Hash, Hasher};
use std::path::{self, Path, PathBuf};

use crate::container::Stamp;
use crate::error::{Locate, Result};

/// The stamp of each file from before it was read; `None` for a file that was absent.
#[derive(Clone, Debug, Default)]
pub(crate) struct FileStamps(Vec<(PathBuf, Option<Stamp>)>);

impl FileStamps {
    pub fn add(&mut self, path: &Path) {
        let absolute = path::absolute(path).unwrap_or_else(|_| path.to_owned());
        self.0.push((absolute, stamp(path)));
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Hashes only sizes and modification times, which are the same on every machine and mount
    /// point.
    pub fn hash_portably(&self, hasher: &mut impl Hasher) {
        self.0.iter().for_each(|(_, stamp)| stamp.map(Stamp::portable).hash(hasher));
    }

    pub fn check(&self) -> Result<()> {
        self.0
            .iter()
            .try_for_each(|(path, before)| Stamp::check(*before, stamp(path)).in_file(path))
    }
}

fn stamp(path: &Path) -> Option<Stamp> {
    path.metadata().ok().as_ref().map(Stamp::of)
}
