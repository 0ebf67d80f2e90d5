//! An output, from its empty files to the moment when it appears.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::files::FLUSH_BYTES;
use super::journal::Journal;
use super::output::Output;
#[cfg(unix)]
use super::permissions::Privacy;
use super::side_file::SideFile;
use super::staging::Staging;
use super::writer::Writer;
use crate::error::{Error, Locate, Result};
use crate::progress::Monitor;

/// Dropping it before [`commit`](Self::commit) leaves no trace, unless it is resumable.
pub(crate) struct Transaction<'a> {
    pub writer: Writer<'a>,
    journal: Option<Journal>,

    /// It is dropped last, once no file in it is open.
    staging: Staging<'a>,
}

impl<'a> Transaction<'a> {
    pub fn new(output: &'a Output) -> Result<Self> {
        let start = || Self::staged(output, None).and_then(|own| own.clear().map(|()| own));
        start().in_file(output.destination.path())
    }

    /// Goes on from an earlier run of this `identity`, and hands `replay` what that has
    /// [recorded](Self::record).
    pub fn resuming<R: DeserializeOwned>(
        output: &'a Output,
        identity: u64,
        replay: impl FnMut(R),
    ) -> Result<Self> {
        let start = || {
            let mut own = Self::staged(output, Some(identity))?;
            let path = own.staging.journal();
            if path.exists() && own.staging.new_folder().exists() && own.writer.files.adopt()? {
                own.journal = Journal::reopen(&path, identity, replay)?;
            }
            if own.journal.is_none() {
                own.clear()?;
                own.journal = Some(Journal::create(&path, identity)?);
            }
            Ok::<_, Error>(own)
        };
        start().in_file(output.destination.path())
    }

    /// `identity` is that of a run that resumes.
    fn staged(output: &'a Output, identity: Option<u64>) -> Result<Self> {
        let staging = Staging::new(&output.destination)?;
        output.destination.check_spares_kept_work(identity)?;
        output.destination.replaced_by(&output.incoming)?;
        Ok(Self { writer: Writer::new(output, None), journal: None, staging })
    }

    fn clear(&self) -> Result<()> {
        self.staging.clear().and_then(|()| self.writer.files.create())
    }

    /// Lets other processes [join](Writer::joining) under this `identity`.
    pub fn admit(&self, identity: u64) -> Result<()> {
        let destination = &self.writer.output.destination;
        destination.admission(identity).grant().in_file(destination.path())
    }

    /// Makes all that is written outlast this process, and then notes what that is.
    pub fn record(&self, record: &impl Serialize) -> Result<()> {
        let Some(journal) = &self.journal else { return Ok(()) };
        self.writer.flush()?;
        journal.append(record).in_file(self.writer.output.destination.path())
    }

    /// Adds the side files and the headers.
    pub fn complete(&self, monitor: &Monitor<'_>) -> Result<()> {
        let path = self.writer.output.destination.path();
        for file @ SideFile { relative, .. } in &self.writer.output.incoming.side_files {
            let to = self.staging.new_folder().join(relative);
            copy(file.open()?, &to, monitor).in_file(&path.join(relative))?;
        }
        self.write_own_files(monitor).in_file(path)?;
        monitor.advance(0)
    }

    /// Headers come last, so that not even a hidden file looks whole before it is.
    fn write_own_files(&self, monitor: &Monitor<'_>) -> Result<()> {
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

    /// Makes the output appear.
    pub fn commit(self) -> Result<()> {
        let Output { destination, incoming, shards, .. } = self.writer.output;
        let commit = || {
            let replaced = destination.replaced_by(incoming)?;
            #[cfg(unix)]
            self.restrict()?;
            // Regions renames no folder in which a file is open.
            drop((self.writer.files, self.journal));
            match &shards[..] {
                [only] if destination.target.is_file() => self.staging.commit_file(&only.name),
                _ => self.staging.commit_all(replaced),
            }
        };
        commit().in_file(destination.path())
    }

    /// Makes the output as private as its source, and as what it replaces.
    #[cfg(unix)]
    fn restrict(&self) -> io::Result<()> {
        let Output { destination, incoming, guarded, .. } = self.writer.output;
        let folder = self.staging.new_folder();
        let guarded = guarded.iter().chain([&destination.place]);
        let privacy = guarded.fold(Privacy::within(&folder)?, |own, path| own.and_that_of(path));
        for SideFile { source, relative, .. } in &incoming.side_files {
            let way = source.ancestors().take(relative.components().count());
            way.fold(privacy, Privacy::and_that_of).apply(&folder.join(relative))?;
        }
        privacy.apply(&folder)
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
