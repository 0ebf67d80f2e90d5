//! A small file that a command writes beside its main work.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub struct NewFile<'a> {
    path: &'a Path,
    force: bool,
}

impl<'a> NewFile<'a> {
    /// Refuses, before the work, a place that is taken. `force` frees it only of a plain file that
    /// `is_alike`, which `kind` describes.
    pub fn new(
        path: &'a Path,
        force: bool,
        kind: &str,
        is_alike: impl FnOnce(&Path) -> bool,
    ) -> Result<Self> {
        let folder = Path::new(".").join(path).with_file_name("");
        ensure!(folder.is_dir(), "{}: its folder does not exist", path.display());
        if let Ok(found) = path.symlink_metadata() {
            ensure!(
                force && found.is_file() && is_alike(path),
                "{} already exists; --force replaces {kind} that is not a link",
                path.display()
            );
        }
        Ok(Self { path, force })
    }

    /// Never writes into an existing file, which may have other names.
    pub fn write(self, text: &str) -> Result<()> {
        let write = || {
            if self.force && self.path.exists() {
                fs::remove_file(self.path)?;
            }
            File::create_new(self.path)?.write_all(text.as_bytes())
        };
        write().context(self.path.display().to_string())
    }
}
