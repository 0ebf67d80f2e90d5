//! One model's folder in the Hugging Face cache, which `huggingface_hub` and other tools share.
//!
//! `blobs/` holds contents under their hashes, `snapshots/COMMIT/` links names to them,
//! `trees/COMMIT.json` lists a commit's files, and `refs/` maps revisions to commits.

use std::fs::{self, File};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};

use super::client::unavailable;
use super::id::{ModelId, is_hash};
use super::listing::{Blob, RemoteFiles};
use super::settings;
use crate::error::{Locate, Result};

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn of(id: ModelId<'_>) -> Self {
        let root = settings::cache_folder();
        let name = format!("models--{}--{}", id.owner, id.name);
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The cached snapshot that a revision last resolved to.
    pub fn find(&self, revision: &str) -> Option<PathBuf> {
        let noted = fs::read_to_string(self.folder.join("refs").join(revision));
        let commit = noted.as_deref().unwrap_or(revision).trim();
        Some(self.snapshot(commit)).filter(|snapshot| is_hash(commit) && snapshot.is_dir())
    }

    /// Records a revision's commit in `refs/`. Errors are ignored: a read-only cache still works.
    pub fn save_revision(&self, revision: &str, commit: &str) {
        if revision != commit {
            _ = replace(&self.folder.join("refs").join(revision), commit.as_bytes());
        }
    }

    /// Records a commit's file list in `trees/`. Errors are ignored: a read-only cache still works.
    pub fn save_listing(&self, commit: &str, listing: &RemoteFiles) {
        let text = serde_json::to_vec(listing).expect("strings and integers always serialize");
        _ = replace(&self.folder.join("trees").join(format!("{commit}.json")), &text);
    }

    /// The path of a blob. If it is incomplete, `download` appends the rest, and its hash is
    /// checked.
    pub fn obtain(
        &self,
        blob: &Blob,
        download: impl Fn(&mut File) -> Result<()>,
    ) -> Result<PathBuf> {
        let path = self.folder.join("blobs").join(blob.name());
        let _lock = self.lock(blob).in_file(&self.locks)?;
        if blob.has_size_of(&path) {
            return Ok(path);
        }
        let partial = path.with_extension("incomplete");
        // What an earlier run left may be damaged, so a second try starts from nothing.
        for _ in 0..2 {
            let mut file = open_to_append(&partial).in_file(&partial)?;
            download(&mut file)?;
            if blob.has_hash_of(&partial).in_file(&partial)? {
                file.sync_all().and_then(|()| fs::rename(&partial, &path)).in_file(&path)?;
                return Ok(path);
            }
            fs::remove_file(&partial).in_file(&partial)?;
        }
        Err(unavailable(format_args!("the downloaded file does not have the hash {}", blob.name())))
    }

    /// Links an [obtained](Self::obtain) blob into a snapshot, or copies it if symlinks are
    /// unavailable.
    pub fn link(&self, commit: &str, name: &str, blob: &Blob) -> Result<()> {
        let path = self.snapshot(commit).join(name);
        let _lock = self.lock(blob).in_file(&self.locks)?;
        if blob.has_size_of(&path) {
            return Ok(());
        }
        create_parent(&path).in_file(&path)?;
        _ = fs::remove_file(&path);
        let in_model = Path::new("blobs").join(blob.name());
        let up: PathBuf = Path::new(name).iter().map(|_| "..").chain([".."]).collect();
        if settings::allows_symlinks() && symlink(up.join(&in_model), &path).is_ok() {
            return Ok(());
        }
        fs::copy(self.folder.join(in_model), &path).map(drop).in_file(&path)
    }

    fn lock(&self, blob: &Blob) -> io::Result<File> {
        let file = open_to_append(&self.locks.join(format!("{}.lock", blob.name())))?;
        // Without locks, two downloads at once can spoil each other, which the hash shows.
        _ = file.lock();
        Ok(file)
    }
}

/// The files that a snapshot should have, if they are known.
pub(super) fn listing_of(snapshot: &Path) -> Option<RemoteFiles> {
    let model = snapshot.parent().filter(|parent| parent.ends_with("snapshots"))?.parent()?;
    let file = model.join("trees").join(snapshot.file_name()?).with_extension("json");
    let RemoteFiles { files, .. } = serde_json::from_slice(&fs::read(file).ok()?).ok()?;
    RemoteFiles::new(files).ok()
}

fn open_to_append(path: &Path) -> io::Result<File> {
    create_parent(path)?;
    File::options().create(true).append(true).open(path)
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Writes a file atomically, so that no reader sees half of it.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    create_parent(path)?;
    // Other users may share the cache, so the file gets the usual permissions.
    let mut file =
        tempfile::Builder::new().make_in(path.with_file_name(""), |path| File::create_new(path))?;
    io::Write::write_all(&mut file, bytes)?;
    Ok(file.into_temp_path().persist(path)?)
}
