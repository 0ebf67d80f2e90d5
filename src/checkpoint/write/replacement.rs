//! Overwriting an existing output folder (`IfExists::Replace`): which of its files belong to the
//! old checkpoint and may be replaced, and which are the user's and must stay.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::side_file::SideFile;
use crate::checkpoint::discover::file_kinds::{is_loader_file, is_training_state};
use crate::checkpoint::discover::names::{MODULES_FILE, Stem, WeightVariant};
use crate::checkpoint::discover::paths::{file_name, has_extension, list};
use crate::checkpoint::discover::pipeline::component_folders;
use crate::error::{Error, Result, error};
use crate::family::CONFIG_FILE;

/// The files of a new output.
#[derive(Debug, Default)]
pub(super) struct NewFiles {
    /// The relative paths of the shards and their indices.
    pub weights: BTreeSet<PathBuf>,
    pub side_files: Vec<SideFile>,
}

/// The existing files that a commit replaces.
pub(super) enum Replaced {
    /// Everything at the destination, which may be nothing.
    All,
    /// Only these files, by relative path, weights first.
    Files(Vec<PathBuf>),
}

impl Replaced {
    pub fn in_folder(folder: &Path, new_files: &NewFiles) -> Result<Self> {
        let old = OldCheckpoint::in_folder(folder)?;
        let replaced = old.files_replaced_by(new_files)?;

        let is_replaced: BTreeSet<_> = replaced.iter().map(|name| folder.join(name)).collect();
        let staying: Vec<_> =
            old.entries.iter().filter(|path| !is_replaced.contains(*path)).collect();
        // Loaders would take a leftover safetensors file for a part of the new model.
        if let Some(weights) = staying.iter().find(|path| is_visible_weights(path)) {
            return Err(refusal(&format!("it holds `{}`", file_name(weights))));
        }
        Ok(if staying.is_empty() { Self::All } else { Self::Files(replaced) })
    }
}

/// The checkpoint that is already in the output folder.
struct OldCheckpoint<'a> {
    folder: &'a Path,
    /// All top-level entries, and those in the folders of a diffusers pipeline's components.
    entries: Vec<PathBuf>,
    /// The entries that are weight files.
    weights: Vec<PathBuf>,
}

impl<'a> OldCheckpoint<'a> {
    /// Refuses a folder that is not a checkpoint, or that also holds a project or another model.
    fn in_folder(folder: &'a Path) -> Result<Self> {
        let components = component_folders(folder)?;
        let mut entries = list(folder)?;
        entries.retain(|entry| !components.contains(entry));
        if components.is_empty() && Stem::among(&entries).is_none() {
            return Err(refusal("it has no model weights at its top level"));
        }
        let mut weights = weights_among(&entries);
        for component in &components {
            let inner = list(component)?;
            let is_weights = |path: &&PathBuf| WeightVariant::of(&file_name(path)).is_some();
            weights.extend(inner.iter().filter(is_weights).cloned());
            entries.extend(inner);
        }
        if let Some(entry) = entries.iter().find(|path| is_protected(path)) {
            return Err(refusal(&format!("it holds `{}`", file_name(entry))));
        }
        Ok(Self { folder, entries, weights })
    }

    /// The relative paths of the files to replace, weights first.
    fn files_replaced_by(&self, new_files: &NewFiles) -> Result<Vec<PathBuf>> {
        let Self { folder, entries, weights } = self;
        let relative = |path: &PathBuf| path.strip_prefix(folder).unwrap_or(path).to_owned();
        let saved = weights.iter().filter_map(|path| modified(path)).max();
        // A config or tokenizer file that is newer than the weights is the user's.
        let is_outdated = |path: &&PathBuf| {
            new_files.weights.contains(&relative(path))
                || is_loader_file(path) && modified(path) <= saved
        };
        let mut replaced: Vec<_> =
            weights.iter().chain(entries.iter().filter(is_outdated)).map(relative).collect();
        replaced.iter().try_for_each(|name| check_is_file(folder, name))?;
        for file in &new_files.side_files {
            if has_old_copy(folder, file, saved)? {
                replaced.push(file.relative.clone());
            }
        }
        let mut seen = BTreeSet::new();
        replaced.retain(|name| seen.insert(name.clone()));
        Ok(replaced)
    }
}

fn weights_among(entries: &[PathBuf]) -> Vec<PathBuf> {
    let Some(stem) = Stem::among(entries) else { return Vec::new() };
    entries.iter().filter(|path| stem.names(&file_name(path))).cloned().collect()
}

/// Whether an entry suggests a project, a training run or a folder of models.
fn is_protected(entry: &Path) -> bool {
    let name = file_name(entry);
    let is_model = entry.join(CONFIG_FILE).exists()
        && list(entry).is_ok_and(|inner| Stem::among(&inner) == Some(Stem::TRANSFORMERS));
    // sentence-transformers keeps the modules of one model in folders.
    let is_module = entry.with_file_name(MODULES_FILE).exists();
    name == ".git" || is_training_state(&name) || is_model && !is_module
}

fn is_visible_weights(path: &Path) -> bool {
    has_extension(path, "safetensors") && !file_name(path).starts_with('.')
}

/// Whether an old copy of a side file exists. Side files are written before the weights are
/// `saved`, so a newer one that differs is the user's edit, and an error.
fn has_old_copy(folder: &Path, file: &SideFile, saved: Option<SystemTime>) -> Result<bool> {
    check_is_file(folder, &file.relative)?;
    let old = folder.join(&file.relative);
    if old.symlink_metadata().is_err() {
        return Ok(false);
    }
    if modified(&old) > saved && !has_same_contents(&old, file)? {
        let shown = file.relative.display();
        return Err(refusal(&format!(
            "its `{shown}` is newer than its weights, as if edited, and would be lost; move or delete that file"
        )));
    }
    Ok(true)
}

/// Checks that a path is unused or a file, and does not leave the folder through a symlink.
fn check_is_file(folder: &Path, relative: &Path) -> Result<()> {
    for part in relative.ancestors() {
        let found = folder.join(part).symlink_metadata();
        if found.is_ok_and(|found| found.is_dir() == (part == relative)) {
            return Err(refusal(&format!("its `{}` is in the way", part.display())));
        }
    }
    Ok(())
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|found| found.modified()).ok()
}

fn has_same_contents(old: &Path, new: &SideFile) -> Result<bool> {
    let bytes = |contents| BufReader::<Box<dyn Read>>::new(contents).bytes().map(Result::ok);
    Ok(old.is_file() && bytes(Box::new(File::open(old)?)).eq(bytes(new.open()?)))
}

fn refusal(reason: &str) -> Error {
    error!(AlreadyExists, "already exists, and such a folder is never replaced: {reason}")
}
