//! The shard files in the staging folder: created at their final size, filled by `Writer` with
//! positioned writes from any thread, and flushed to disk at intervals.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::admission::Admission;
use super::shards::Shard;
use crate::checkpoint::discover::paths::list;
use crate::container::{Handle, HandleCache, write_at};
use crate::error::Result;

/// Flushing this often keeps the last flush short, and so keeps cancelling quick.
pub(super) const FLUSH_BYTES: u64 = 64 << 20;

pub(super) struct ShardFiles<'a> {
    folder: PathBuf,
    shards: &'a [Shard],
    /// One for each shard.
    states: Vec<State>,
    handles: HandleCache,
    written: AtomicU64,
    /// The permit to check at each open, if another process created the files.
    admission: Option<Admission>,
}

#[derive(Default)]
struct State {
    handle: Handle,
    is_dirty: AtomicBool,
}

impl<'a> ShardFiles<'a> {
    pub fn new(folder: PathBuf, shards: &'a [Shard], admission: Option<Admission>) -> Self {
        let states = shards.iter().map(|_| State::default()).collect();
        Self {
            folder,
            shards,
            states,
            handles: HandleCache::default(),
            written: AtomicU64::new(0),
            admission,
        }
    }

    pub fn create(&self) -> Result<()> {
        for shard in self.shards {
            let path = self.folder.join(&shard.name);
            path.parent().map(fs::create_dir_all).transpose()?;
            File::create_new(path)?.set_len(shard.len)?;
        }
        Ok(())
    }

    /// Reuses an earlier run's shards, if all exist at the right size, and removes its other files.
    pub fn adopt(&self) -> Result<bool> {
        let paths = self.shards.iter().map(|shard| self.folder.join(&shard.name));
        let paths: Vec<_> = paths.collect();
        let is_whole = |(path, shard): (&PathBuf, &Shard)| {
            path.symlink_metadata().is_ok_and(|found| found.is_file() && found.len() == shard.len)
        };
        if !paths.iter().zip(self.shards).all(is_whole) {
            return Ok(false);
        }
        let kept = paths.iter().flat_map(|path| path.ancestors()).collect();
        remove_all_but(&self.folder, &kept).map(|()| true)
    }

    pub fn write(&self, shard: usize, offset: u64, bytes: &[u8]) -> Result<()> {
        let file = self.open(shard)?;
        let len = bytes.len() as u64;
        write_at(&file, offset, bytes)?;
        self.states[shard].is_dirty.store(true, Ordering::Relaxed);
        let before = self.written.fetch_add(len, Ordering::Relaxed);
        if before / FLUSH_BYTES != (before + len) / FLUSH_BYTES {
            file.sync_data()?;
        }
        Ok(())
    }

    /// Syncs one shard to disk, if it was written to since its last flush.
    pub fn flush(&self, shard: usize) -> Result<()> {
        if self.states[shard].is_dirty.swap(false, Ordering::Relaxed) {
            self.open(shard)?.sync_all()?;
        }
        Ok(())
    }

    fn open(&self, shard: usize) -> Result<Arc<File>> {
        self.handles.get(&self.states[shard].handle, || {
            let file = File::options().write(true).open(self.folder.join(&self.shards[shard].name));
            self.admission.iter().try_for_each(Admission::check)?;
            Ok(file?)
        })
    }
}

fn remove_all_but(folder: &Path, kept: &HashSet<&Path>) -> Result<()> {
    for path in list(folder)? {
        let is_folder = path.symlink_metadata()?.is_dir();
        if kept.contains(&*path) {
            if is_folder {
                remove_all_but(&path, kept)?;
            }
        } else if is_folder {
            fs::remove_dir_all(path)?;
        } else {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}
