//! Unix permissions of an output: whoever cannot read the source cannot read the output either.
//! `Transaction` applies them just before it commits.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

const GROUP: u32 = 0o070;
const OTHERS: u32 = 0o007;

/// The permission bits that an output must not have, like a umask.
#[derive(Clone, Copy)]
pub(super) struct PermissionMask {
    denied: u32,
    /// The group that new files get.
    group: u32,
}

impl PermissionMask {
    /// An empty mask, for files that are created in `folder`.
    pub fn within(folder: &Path) -> io::Result<Self> {
        Ok(Self { denied: 0, group: folder.metadata()?.gid() })
    }

    /// Extends the mask to whoever cannot read this file, or enter this folder, if it exists.
    pub fn limited_by(self, path: &Path) -> Self {
        let denied = path.metadata().map_or(0, |found| self.denied_by(&found));
        Self { denied: self.denied | denied, ..self }
    }

    fn denied_by(self, found: &Metadata) -> u32 {
        let granted = found.mode() & if found.is_dir() { 0o111 } else { 0o444 };
        // To a file of another group, the members of ours are just others.
        let ours = if found.gid() == self.group { GROUP } else { OTHERS };
        let group = if granted & ours == 0 { GROUP } else { 0 };
        group | if granted & OTHERS == 0 { OTHERS } else { 0 }
    }

    /// Restricts a file, or a folder and all within it.
    pub fn apply(self, path: &Path) -> io::Result<()> {
        let found = path.metadata()?;
        if found.is_dir() {
            fs::read_dir(path)?.try_for_each(|entry| self.apply(&entry?.path()))?;
        }
        if found.mode() & self.denied != 0 {
            // Some file systems have no permissions to set.
            _ = fs::set_permissions(path, Permissions::from_mode(found.mode() & !self.denied));
        }
        Ok(())
    }
}
