//! The staging folder, with which a `Transaction` makes an output appear atomically.
//!
//! Files are written to `new`, in a hidden folder beside the destination. A commit moves the
//! replaced files to `old`, renames `new` to `ready`, and moves that into place. The folder has a
//! fixed name and a lock, so the next run can tell how far a killed one got, and recover.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::path::{Path, PathBuf};

use super::destination::Destination;
use super::manifest::MMPROJ;
use super::replacement::Replaced;
use crate::checkpoint::discover::paths::{file_name, has_extension, list};
use crate::error::{Locate, Result, ensure};

pub(super) const NEW_FOLDER: &str = "new";
pub(super) const JOURNAL_FILE: &str = "journal";
pub(super) const ADMISSION_FILE: &str = "admission";

/// The locked staging folder. It is removed on drop, unless it holds work that can be resumed.
#[derive(Debug)]
pub(super) struct Staging<'a> {
    /// The folder that the files end up in.
    place: &'a Path,
    folder: PathBuf,

    lock: File,
}

impl<'a> Staging<'a> {
    pub fn new(destination: &'a Destination) -> Result<Self> {
        let folder = destination.staging_folder();
        create_private(&folder)?;
        let lock = File::create(folder.join("lock"))?;
        // A file system without locks only loses the guard against a second run.
        let is_busy = matches!(lock.try_lock(), Err(TryLockError::WouldBlock));
        ensure!(!is_busy, AlreadyExists, "is being written by another process");
        let staging = Self { place: destination.folder(), folder, lock };
        staging.recover()?;
        Ok(staging)
    }

    /// The folder that the output files are written to.
    pub fn new_folder(&self) -> PathBuf {
        self.folder.join(NEW_FOLDER)
    }

    pub fn journal(&self) -> PathBuf {
        self.folder.join(JOURNAL_FILE)
    }

    fn old(&self) -> PathBuf {
        self.folder.join("old")
    }

    fn ready(&self) -> PathBuf {
        self.folder.join("ready")
    }

    /// Removes what an earlier run wrote.
    pub fn clear(&self) -> Result<()> {
        // Neither the journal nor the admission file may outlive the files that it describes.
        for record in [self.journal(), self.folder.join(ADMISSION_FILE)] {
            if record.exists() {
                fs::remove_file(record)?;
                sync_folder(&self.folder);
            }
        }
        remove(&self.new_folder())?;
        Ok(fs::create_dir(self.new_folder())?)
    }

    /// Moves the new folder's one file into place.
    pub fn commit_file(self, name: &str) -> Result<()> {
        fs::rename(self.new_folder().join(name), self.place.join(name))?;
        sync_folder(self.place);
        Ok(())
    }

    pub fn commit_all(self, replaced: Replaced) -> Result<()> {
        sync_folder(&self.new_folder());
        match replaced {
            Replaced::All if self.place.exists() => fs::rename(self.place, self.old())?,
            Replaced::All => {}
            Replaced::Files(files) => {
                for file in files {
                    let aside = self.old().join(&file);
                    aside.parent().map(fs::create_dir_all).transpose()?;
                    fs::rename(self.place.join(file), aside)?;
                }
            }
        }
        fs::rename(self.new_folder(), self.ready())?;
        move_into(&self.ready(), self.place)?;
        self.place.parent().map(sync_folder);
        Ok(())
    }

    /// Finishes or undoes a commit that stopped halfway.
    fn recover(&self) -> Result<()> {
        if self.ready().exists() {
            move_into(&self.ready(), self.place)?;
        } else if self.old().exists() && self.new_folder().exists() {
            move_into(&self.old(), self.place)?;
        }
        remove(&self.old())
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        let has_work = || {
            self.journal().exists() && list(&self.new_folder()).is_ok_and(|files| !files.is_empty())
        };
        // What cannot be removed now is cleared by the next run.
        if self.recover().is_ok() && !has_work() {
            _ = fs::remove_dir_all(&self.folder);
        }
        // Closing the file would leave it locked while a process that was forked meanwhile lives.
        _ = self.lock.unlock();
    }
}

/// Moves `from` to `to`: by one rename if `to` is unused, else file by file. Never overwrites.
fn move_into(from: &Path, to: &Path) -> Result<()> {
    let Ok(found) = to.symlink_metadata() else { return Ok(fs::rename(from, to)?) };
    ensure!(
        found.is_dir() && from.is_dir(),
        AlreadyExists,
        "{} is in the way of {}; move one of them",
        to.display(),
        from.display()
    );
    let mut entries = list(from)?;
    // Weights move last, so that no loader takes a half-moved folder for a model.
    entries.sort_by_key(|entry| {
        (has_extension(entry, "safetensors"), !file_name(entry).starts_with(MMPROJ))
    });
    for entry in entries {
        move_into(&entry, &to.join(entry.file_name().expect("it was listed")))?;
    }
    sync_folder(to);
    Ok(fs::remove_dir(from)?)
}

/// Creates a folder with mode 0700, so that nobody reads a model before its permissions are set.
fn create_private(folder: &Path) -> Result<()> {
    folder.parent().map(fs::create_dir_all).transpose()?;
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(folder)?;
    ensure!(!folder.is_symlink(), AlreadyExists, "{} is a link; remove it", folder.display());
    Ok(())
}

fn remove(folder: &Path) -> Result<()> {
    if folder.exists() { fs::remove_dir_all(folder).in_file(folder) } else { Ok(()) }
}

/// Not every system can flush a folder; the files in it are flushed regardless.
fn sync_folder(folder: &Path) {
    _ = File::open(folder).and_then(|folder| folder.sync_all());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Target;

    #[test]
    fn the_lock_ends_with_its_run_even_if_a_child_has_inherited_it() {
        let root = tempfile::tempdir().unwrap();
        let target = Target::new(root.path().join("out")).resumable();
        let destination = Destination::new(&target, Vec::new()).unwrap();
        let staging = Staging::new(&destination).unwrap();
        staging.clear().unwrap();
        for work in [staging.journal(), staging.new_folder().join("shard")] {
            fs::write(work, "").unwrap();
        }
        let _inherited = staging.lock.try_clone().unwrap();
        assert!(Staging::new(&destination).is_err());
        drop(staging);
        assert!(Staging::new(&destination).is_ok_and(|next| next.journal().exists()));
    }
}
