//! The life cycle of an output: create or resume its files in the staging folder, journal finished
//! work, add side files and headers, and commit atomically. `convert` and `save` drive it.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::files::FLUSH_BYTES;
use super::journal::Journal;
use super::output::Output;
#[cfg(unix)]
use super::permissions::PermissionMask;
use super::side_file::SideFile;
use super::staging::Staging;
use super::writer::Writer;
use crate::error::{Error, Locate, Result};
use crate::progress::Monitor;

/// An output that is being written. Dropping it before [`commit`](Self::commit) leaves no trace,
/// unless the target is resumable.
pub(crate) struct Transaction<'a> {
    pub writer: Writer<'a>,
    journal: Option<Journal>,

    /// The staging folder. It is the last field, so that it is dropped after its files are closed.
    staging: Staging<'a>,
}

impl<'a> Transaction<'a> {
    pub fn new(output: &'a Output) -> Result<Self> {
        let start = || Self::staged(output, None).and_then(|new| new.clear().map(|()| new));
        start().in_file(output.destination.path())
    }

    /// Resumes an earlier run of this `identity`, if there is one, and passes what it has
    /// [recorded](Self::record) to `replay`.
    pub fn resuming<R: DeserializeOwned>(
        output: &'a Output,
        identity: u64,
        replay: impl FnMut(R),
    ) -> Result<Self> {
        let start = || {
            let mut staged = Self::staged(output, Some(identity))?;
            let path = staged.staging.journal();
            if path.exists()
                && staged.staging.new_folder().exists()
                && staged.writer.files.adopt()?
            {
                staged.journal = Journal::reopen(&path, identity, replay)?;
            }
            if staged.journal.is_none() {
                staged.clear()?;
                staged.journal = Some(Journal::create(&path, identity)?);
            }
            Ok::<_, Error>(staged)
        };
        start().in_file(output.destination.path())
    }

    /// Locks the staging folder and checks the destination. `identity` is `Some` if resumable.
    fn staged(output: &'a Output, identity: Option<u64>) -> Result<Self> {
        let staging = Staging::new(&output.destination)?;
        output.destination.check_no_interrupted_run(identity)?;
        output.destination.replaced_by(&output.new_files)?;
        Ok(Self { writer: Writer::new(output, None), journal: None, staging })
    }

    fn clear(&self) -> Result<()> {
        self.staging.clear().and_then(|()| self.writer.files.create())
    }

    /// Lets other processes [join](Writer::joining) under this `identity`.
    pub fn allow_workers(&self, identity: u64) -> Result<()> {
        let destination = &self.writer.output.destination;
        destination.admission(identity).grant().in_file(destination.path())
    }

    /// Flushes the shards to disk, and then appends `record` to the journal, if there is one.
    pub fn record(&self, record: &impl Serialize) -> Result<()> {
        let Some(journal) = &self.journal else { return Ok(()) };
        self.writer.flush()?;
        journal.append(record).in_file(self.writer.output.destination.path())
    }

    /// Deletes the journal, if there is one, so that no work is kept.
    pub fn forget(&self) {
        _ = fs::remove_file(self.staging.journal());
    }

    /// Adds the side files and the headers.
    pub fn complete(&self, monitor: &Monitor<'_>) -> Result<()> {
        let path = self.writer.output.destination.path();
        for file @ SideFile { relative, .. } in &self.writer.output.new_files.side_files {
            let to = self.staging.new_folder().join(relative);
            copy(file.open()?, &to, monitor).in_file(&path.join(relative))?;
        }
        self.write_headers_and_indices(monitor).in_file(path)?;
        monitor.advance(0)
    }

    /// Writes the derived tensors, headers and indices. Headers come last, so that not even a
    /// staged file looks valid before it is complete.
    fn write_headers_and_indices(&self, monitor: &Monitor<'_>) -> Result<()> {
        let Output { manifest, slots, shards, indices, .. } = self.writer.output;
        let folder = self.staging.new_folder();

        for (slots, derived) in slots[manifest.items.len()..].iter().zip(&manifest.derived) {
            self.writer.write_bytes(slots, 0, &derived.bytes)?;
        }

        for (number, shard) in shards.iter().enumerate() {
            monitor.advance(0)?;
            let placements = shard.members.iter().map(|&member| manifest.place(member));
            let placements = placements.collect::<Result<Vec<_>>>()?;
            let blueprint =
                manifest.blueprint(&manifest.sections[shard.section], &placements, shard.split)?;
            self.writer.files.write(number, 0, &blueprint.header)?;
            self.writer.files.flush(number)?;
        }
        for index in indices {
            let mut file = BufWriter::new(File::create(folder.join(&index.name))?);
            self.writer.output.write_index(index, |text| Ok(file.write_all(text.as_bytes())?))?;
            file.flush()?;
            file.get_ref().sync_all()?;
        }
        Ok(())
    }

    /// Moves the finished output into place.
    pub fn commit(self) -> Result<()> {
        let Output { destination, new_files, shards, .. } = self.writer.output;
        let commit = || {
            let replaced = destination.replaced_by(new_files)?;
            #[cfg(unix)]
            self.restrict_permissions()?;
            // Windows cannot rename a folder in which a file is open.
            drop((self.writer.files, self.journal));
            match &shards[..] {
                [only] if destination.target.is_file() => self.staging.commit_file(&only.name),
                _ => self.staging.commit_all(replaced),
            }
        };
        commit().in_file(destination.path())
    }

    /// Restricts the output's permissions to those of its source, and of what it replaces.
    #[cfg(unix)]
    fn restrict_permissions(&self) -> io::Result<()> {
        let Output { destination, new_files, permission_sources, .. } = self.writer.output;
        let folder = self.staging.new_folder();
        let permission_sources = permission_sources.iter().chain([&destination.place]);
        let mask = permission_sources
            .fold(PermissionMask::within(&folder)?, |mask, path| mask.limited_by(path));
        for SideFile { source, relative, .. } in &new_files.side_files {
            let ancestors = source.ancestors().take(relative.components().count());
            ancestors.fold(mask, PermissionMask::limited_by).apply(&folder.join(relative))?;
        }
        mask.apply(&folder)
    }
}

/// Copies contents only, so that a read-only source gives an ordinary file.
fn copy(mut source: impl Read, to: &Path, monitor: &Monitor<'_>) -> Result<()> {
    to.parent().map(fs::create_dir_all).transpose()?;
    let mut file = File::create_new(to)?;
    while io::copy(&mut source.by_ref().take(FLUSH_BYTES), &mut file)? > 0 {
        file.sync_data()?;
        monitor.advance(0)?;
    }
    Ok(())
}
