//! Writing a command's side file (`--html`, `--save-recipe`), overwriting only with `--force`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::Recipe;

#[derive(Debug)]
pub struct NewFile<'a> {
    path: &'a Path,
    force: bool,
}

impl<'a> NewFile<'a> {
    pub fn page(path: &'a Path, force: bool) -> Result<Self> {
        let is_page =
            |path: &Path| path.extension().is_some_and(|ext| ext == "html" || ext == "htm");
        Self::new(path, force, "an .html file", is_page)
    }

    /// The file for `--save-recipe`. A run that resumes may have written it already.
    pub fn recipe(path: &'a Path, out: &Path, force: bool, resume: bool) -> Result<Self> {
        ensure!(!path.starts_with(out), "--save-recipe needs a place outside {}", out.display());
        Self::new(path, force || resume, "a recipe", |path| Recipe::read(path).is_ok())?;
        Ok(Self { path, force })
    }

    /// Refuses, before the work, a place that is taken. `force` frees it only of a plain file that
    /// `is_alike`, which `kind` describes.
    fn new(
        path: &'a Path,
        force: bool,
        kind: &str,
        is_alike: impl FnOnce(&Path) -> bool,
    ) -> Result<Self> {
        let folder = Path::new(".").join(path).with_file_name("");
        ensure!(
            folder.is_dir(),
            io::Error::new(
                io::ErrorKind::NotFound,
                format!("{}: its folder does not exist", path.display())
            )
        );
        if let Ok(found) = path.symlink_metadata() {
            ensure!(
                force && found.is_file() && is_alike(path),
                io::Error::new(
                    io::ErrorKind::AlreadyExists,
                    format!(
                        "{} already exists; --force replaces {kind} that is not a link",
                        path.display()
                    )
                )
            );
        }
        Ok(Self { path, force })
    }

    /// Never writes into an existing file, which may have other names.
    pub fn write(self, text: &str) -> Result<()> {
        let write = || {
            if fs::read(self.path).is_ok_and(|old| old == text.as_bytes()) {
                return Ok(());
            } else if self.force && self.path.exists() {
                fs::remove_file(self.path)?;
            }
            File::create_new(self.path)?.write_all(text.as_bytes())
        };
        write().context(self.path.display().to_string())
    }
}
