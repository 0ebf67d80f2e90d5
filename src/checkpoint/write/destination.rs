//! The resolved output path, and the checks that writing there overwrites neither the source, nor
//! an interrupted run's work, nor anything else but an old output.

use std::path::{Component, Path, PathBuf};

use super::admission::Admission;
use super::journal::Journal;
use super::replacement::{NewFiles, Replaced};
use super::staging::{ADMISSION_FILE, JOURNAL_FILE, NEW_FOLDER};
use super::target::{IfExists, Target};
use crate::checkpoint::discover::paths::{file_name, list};
use crate::container::gguf::Split;
use crate::error::{Locate, Result, ensure, error};

/// A [`Target`] with its path resolved, and the source paths that it must not overlap.
#[derive(Debug)]
pub(crate) struct Destination {
    /// The absolute output path, with symlinks resolved.
    pub(super) place: PathBuf,
    pub(super) target: Target,
    /// The files and the folder that the output is made from.
    sources: Vec<PathBuf>,
}

impl Destination {
    pub fn new(target: &Target, sources: Vec<PathBuf>) -> Result<Self> {
        let place = resolve(target.path()).in_file(target.path())?;
        Ok(Self { place, target: target.clone(), sources })
    }

    pub fn check_no_overlap(&self) -> Result<()> {
        let check = |source: &PathBuf| check_no_overlap(&self.place, source);
        self.sources.iter().try_for_each(check).in_file(self.path())
    }

    /// The output path as the caller gave it, for messages.
    pub fn path(&self) -> &Path {
        self.target.path()
    }

    /// The folder that the output files end up in.
    pub(super) fn folder(&self) -> &Path {
        self.place.parent().filter(|_| self.target.is_file()).unwrap_or(&self.place)
    }

    /// The file name prefix of a split GGUF's parts.
    pub(super) fn stem(&self) -> String {
        self.place.file_stem().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// The hidden folder that holds the output until it is committed.
    pub fn staging_folder(&self) -> PathBuf {
        self.place.with_file_name(format!(".{}.microscale-partial", file_name(&self.place)))
    }

    /// The folder, inside the staging folder, that the output files are written to.
    pub(super) fn new_folder(&self) -> PathBuf {
        self.staging_folder().join(NEW_FOLDER)
    }

    pub(super) fn admission(&self, identity: u64) -> Admission {
        Admission { path: self.staging_folder().join(ADMISSION_FILE), identity }
    }

    /// Refuses a run that would delete an interrupted run's work. `identity` is `Some` for a
    /// resumable run, which may continue work of the same identity.
    pub(super) fn check_no_interrupted_run(&self, identity: Option<u64>) -> Result<()> {
        let folder = self.staging_folder();
        let owner =
            Journal::owner(&folder.join(JOURNAL_FILE)).filter(|_| self.new_folder().exists());
        if owner.is_none() || owner == identity {
            return Ok(());
        }
        let kept = format!("an interrupted run has kept its work in {}", folder.display());
        Err(match identity {
            None => error!(
                AlreadyExists,
                "{kept}; delete that folder to start over; `Target::resumable` continues that run"
            ),
            Some(_) => error!(
                AlreadyExists,
                "{kept}, but with other options, another source or another version of microscale; repeat that run to finish it, or delete the folder to start over"
            ),
        })
    }

    /// The existing files that the output would replace, or an error if they may not be replaced.
    pub(super) fn replaced_by(&self, new_files: &NewFiles) -> Result<Replaced> {
        if self.target.is_file() && new_files.weights.len() > 1 {
            return self.existing_ggufs(new_files).map(Replaced::Files);
        }
        let Ok(found) = self.place.symlink_metadata() else { return Ok(Replaced::All) };
        #[cfg(unix)]
        ensure!(
            !is_mount_point(&self.place),
            InvalidArgument,
            "is a mount point; name a folder inside it"
        );
        let is_folder = found.is_dir() && !self.target.is_file();
        if is_folder && list(&self.place)?.is_empty() {
            return Ok(Replaced::All);
        }
        if self.target.if_exists != IfExists::Replace {
            return Err(error!(AlreadyExists, "already exists; `IfExists::Replace` replaces it"));
        }
        if is_folder {
            return Replaced::in_folder(&self.place, new_files);
        }
        // A symlink may lead to a file of any kind.
        let is_alike = found.is_file() && self.place.extension() == self.path().extension();
        ensure!(
            is_alike && self.target.is_file(),
            AlreadyExists,
            "exists and is not a checkpoint of this kind, so it is never replaced"
        );
        Ok(Replaced::All)
    }

    /// The file names of an existing GGUF at this path, whole or split, and of its `mmproj` if it
    /// gets a new one, if they may be replaced.
    fn existing_ggufs(&self, new_files: &NewFiles) -> Result<Vec<PathBuf>> {
        let mut paths = if self.folder().exists() { list(self.folder())? } else { Vec::new() };
        let stem = self.stem();
        paths.retain(|path| {
            let name = file_name(path);
            *path == self.place
                || Split::stem_of(&name) == Some(&stem)
                || new_files.weights.contains(Path::new(&name))
        });
        for path in &paths {
            self.sources
                .iter()
                .try_for_each(|source| check_no_overlap(path, source))
                .in_file(path)?;
            if self.target.if_exists != IfExists::Replace {
                return Err(error!(
                    AlreadyExists,
                    "already exists; `IfExists::Replace` replaces it"
                ))
                .in_file(path);
            }
            ensure!(path.is_file(), AlreadyExists, "{} is in the way", path.display());
        }
        Ok(paths.iter().map(|path| file_name(path).into()).collect())
    }
}

/// Checks that neither path contains the other. A source that is a symlink counts both as the link
/// and as its target.
fn check_no_overlap(place: &Path, source: &Path) -> Result<()> {
    let link = source.parent().zip(source.file_name());
    let link = link.map(|(folder, name)| resolve(folder).map(|folder| folder.join(name)));
    for real in link.into_iter().chain([resolve(source)]) {
        let real = real?;
        let shown = source.display();
        ensure!(
            !real.starts_with(place),
            InvalidArgument,
            "is, contains or links to the source {shown}; write elsewhere"
        );
        ensure!(
            !place.starts_with(&real),
            InvalidArgument,
            "lies inside the source {shown}; write elsewhere"
        );
    }
    Ok(())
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
    let goes_up = rest.components().any(|part| part == Component::ParentDir);
    ensure!(!goes_up, NotFound, "leads through a folder that does not exist");
    Ok(existing.canonicalize()?.components().chain(rest.components()).collect())
}
