//! Making output appear whole or not at all, without ever harming the source.
//!
//! Output grows in a hidden folder beside its place, and is renamed into it. That folder has a
//! fixed name and a lock, so the next run can clear away what a killed one left.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use super::target::{IfExists, Target};
use crate::checkpoint::discover::folder::{file_name, has_extension, list};
use crate::checkpoint::discover::side_files::is_training_state;
use crate::error::{Locate, Result, ensure};
use crate::family::CONFIG_FILE;

/// A target that may be written.
#[derive(Debug)]
pub(crate) struct Destination {
    /// Absolute, with links resolved.
    path: PathBuf,
    target: Target,
}

impl Destination {
    /// `sources` are the files and the folder that the output is made from.
    pub fn new(target: &Target, sources: &[PathBuf]) -> Result<Self> {
        let check = || {
            let path = resolve(target.path())?;
            for source in sources {
                // A link in the source must survive, and so must what it points to.
                let link = source.parent().zip(source.file_name());
                let link =
                    link.map(|(folder, name)| resolve(folder).map(|folder| folder.join(name)));
                for real in link.into_iter().chain([resolve(source)]) {
                    let (real, shown) = (real?, source.display());
                    ensure!(
                        !real.starts_with(&path),
                        InvalidArgument,
                        "is, contains or links to the source {shown}; write elsewhere"
                    );
                    ensure!(
                        !path.starts_with(&real),
                        InvalidArgument,
                        "lies inside the source {shown}; write elsewhere"
                    );
                }
            }
            let destination = Self { path, target: target.clone() };
            destination.check_is_free().map(|()| destination)
        };
        check().in_file(target.path())
    }

    fn check_is_free(&self) -> Result<()> {
        let Ok(found) = self.path.symlink_metadata() else { return Ok(()) };
        #[cfg(unix)]
        ensure!(
            !is_mount_point(&self.path),
            InvalidArgument,
            "is a mount point; name a folder inside it"
        );
        let (is_folder, wants_file) = (found.is_dir(), self.target.is_file());
        let entries = if is_folder { list(&self.path)? } else { Vec::new() };
        if is_folder && !wants_file && entries.is_empty() {
            return Ok(());
        }
        let may_replace = self.target.if_exists == IfExists::Replace;
        ensure!(
            may_replace,
            AlreadyExists,
            "already exists; choose another path, or replace it with --force"
        );
        let is_checkpoint = if wants_file { found.is_file() } else { is_checkpoint(&entries) };
        ensure!(
            is_checkpoint,
            AlreadyExists,
            "exists and is not just a checkpoint, so it is never replaced"
        );
        Ok(())
    }

    pub fn path(&self) -> &Path {
        self.target.path()
    }

    pub(crate) fn stage(&self) -> Result<Staging<'_>> {
        let folder =
            self.path.with_file_name(format!(".{}.microscale-partial", file_name(&self.path)));
        let stage = || {
            fs::create_dir_all(&folder)?;
            let lock = File::create(folder.join("lock"))?;
            // A file system without locks only loses the guard against a second run.
            let is_busy = matches!(lock.try_lock(), Err(TryLockError::WouldBlock));
            ensure!(!is_busy, AlreadyExists, "is being written by another process");
            let staging = Staging { destination: self, folder, _lock: lock };
            staging.restore_old()?;
            [staging.new_folder(), staging.old()].iter().try_for_each(|litter| remove(litter))?;
            fs::create_dir(staging.new_folder())?;
            Ok(staging)
        };
        stage().in_file(self.path())
    }
}

/// A folder with a model at its top, and nothing that suggests a project, a training run or a
/// folder of models.
fn is_checkpoint(entries: &[PathBuf]) -> bool {
    let has = |name: &str| entries.iter().any(|path| file_name(path) == name);
    let is_weights =
        |path: &PathBuf| has_extension(path, "safetensors") && file_name(path).starts_with("model");
    let is_other_model = |path: &PathBuf| {
        path.join(CONFIG_FILE).exists()
            && list(path).is_ok_and(|inner| inner.iter().any(is_weights))
    };
    // sentence-transformers keeps the modules of one model in folders.
    let has_other_model = !has("modules.json") && entries.iter().any(is_other_model);
    let is_precious = has(".git") || entries.iter().any(|path| is_training_state(&file_name(path)));
    entries.iter().any(is_weights) && !has_other_model && !is_precious
}

/// Whether a folder is on another device than its parent, so that nothing can be renamed to it.
#[cfg(unix)]
fn is_mount_point(path: &Path) -> bool {
    let device =
        |path: &Path| path.metadata().ok().map(|found| std::os::unix::fs::MetadataExt::dev(&found));
    path.is_dir() && device(path) != path.parent().and_then(device)
}

/// The absolute path, with links resolved as far as it exists.
fn resolve(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(Path::new(".").join(path))?;
    let existing = path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(&path);
    let rest = path.strip_prefix(existing).unwrap_or(&path);
    let goes_up = rest.components().any(|part| part == std::path::Component::ParentDir);
    ensure!(!goes_up, NotFound, "leads through a folder that does not exist");
    Ok(existing.canonicalize()?.components().chain(rest.components()).collect())
}

fn remove(folder: &Path) -> std::io::Result<()> {
    if folder.exists() { fs::remove_dir_all(folder) } else { Ok(()) }
}

/// The hidden folder. Dropping it removes it.
#[derive(Debug)]
pub(crate) struct Staging<'a> {
    destination: &'a Destination,
    folder: PathBuf,
    _lock: File,
}

impl Staging<'_> {
    /// Where the files are written.
    pub fn new_folder(&self) -> PathBuf {
        self.folder.join("new")
    }

    fn old(&self) -> PathBuf {
        self.folder.join("old")
    }

    /// Undoes a replacement that stopped between its two renames.
    fn restore_old(&self) -> std::io::Result<()> {
        let is_halfway =
            self.old().exists() && self.new_folder().exists() && !self.destination.path.exists();
        if is_halfway { fs::rename(self.old(), &self.destination.path) } else { Ok(()) }
    }

    /// Moves the new folder into place, or just its one file.
    pub fn commit(self, only_file: Option<&str>) -> Result<()> {
        let place = &self.destination.path;
        self.destination.check_is_free()?;
        if let Some(name) = only_file {
            fs::rename(self.new_folder().join(name), place)?;
        } else {
            sync_folder(&self.new_folder());
            if place.exists() {
                fs::rename(place, self.old())?;
            }
            fs::rename(self.new_folder(), place)?;
        }
        place.parent().map(sync_folder);
        Ok(())
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        // What cannot be removed now is cleared by the next run.
        if self.restore_old().is_ok() {
            _ = fs::remove_dir_all(&self.folder);
        }
    }
}

/// Not every system can flush a folder; the files in it are flushed regardless.
pub(crate) fn sync_folder(folder: &Path) {
    _ = File::open(folder).and_then(|folder| folder.sync_all());
}
