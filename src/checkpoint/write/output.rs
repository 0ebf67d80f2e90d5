//! The plan of an output checkpoint: its shards, indices and side files, and the byte offset of
//! every tensor. It is made from headers alone, and a `Transaction` then writes it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::destination::Destination;
use super::manifest::{MMPROJ, Manifest};
use super::replacement::NewFiles;
use super::shards::{Index, Shard, ShardPlan, plan_shards};
use super::side_file::SideFile;
use super::slots::Slots;
use super::target::Target;
use crate::checkpoint::discover::json::{MAX_CONFIG, to_text};
use crate::error::{Locate, Result, ensure};

/// A planned output. Making one writes nothing.
#[derive(Debug)]
pub(crate) struct Output {
    pub manifest: Manifest,
    /// The byte ranges of each member of the manifest.
    pub slots: Vec<Slots>,
    pub destination: Destination,
    pub(super) shards: Vec<Shard>,
    pub(super) indices: Vec<Index>,

    pub(super) new_files: NewFiles,
    /// The source and its weight files. The output's permissions are no wider than theirs.
    #[cfg(unix)]
    pub(super) permission_sources: Vec<PathBuf>,
}

/// What an output inherits from the checkpoint that it is made from.
#[derive(Default)]
pub(crate) struct Origin {
    pub side_files: Vec<SideFile>,
    /// The source paths, which must not be overwritten.
    pub paths: Vec<PathBuf>,
    /// The source and its weight files, whose permissions limit the output's.
    #[cfg_attr(not(unix), expect(dead_code))]
    pub permission_sources: Vec<PathBuf>,
}

impl Output {
    /// Plans the files. Until [`Self::check_destination`] passes, the result is only good for sizes.
    pub fn new(target: &Target, manifest: Manifest, origin: &Origin) -> Result<Self> {
        let destination = Destination::new(target, origin.paths.clone())?;
        let ShardPlan { shards, indices, slots } = plan_shards(&manifest, &destination)?;
        let mut weights: BTreeSet<_> =
            shards.iter().map(|shard| PathBuf::from(&shard.name)).collect();
        weights.extend(indices.iter().map(|index| PathBuf::from(&index.name)));
        let mut side_files = Vec::new();
        if !target.is_file() {
            side_files = generated_files(&manifest, target)?;
            let made: BTreeSet<_> = side_files.iter().map(|file| file.relative.clone()).collect();
            let is_free = |file: &&SideFile| {
                !weights.contains(&file.relative) && !made.contains(&file.relative)
            };
            side_files.extend(origin.side_files.iter().filter(is_free).cloned());
        }
        let new_files = NewFiles { weights, side_files };
        Ok(Self {
            manifest,
            slots,
            destination,
            shards,
            indices,
            new_files,
            #[cfg(unix)]
            permission_sources: origin.permission_sources.clone(),
        })
    }

    /// Checks that writing would overwrite neither the source nor anything but an old output.
    pub fn check_destination(&self) -> Result<()> {
        let Self { destination, new_files, .. } = self;
        destination.check_no_overlap()?;
        if !destination.target.is_resumable {
            destination.check_no_interrupted_run(None).in_file(destination.path())?;
        }
        // A killed run may have left a half-done commit, so the check waits until that is
        // recovered.
        if !destination.staging_folder().exists() {
            destination.replaced_by(new_files).in_file(destination.path())?;
        }
        Ok(())
    }

    /// The path to give to a loader: the target, or the first part of a split GGUF.
    pub fn entry(&self) -> PathBuf {
        match &self.shards[..] {
            [Shard { name, split: Some(_), .. }, ..] => {
                self.destination.path().with_file_name(name)
            }
            _ => self.destination.path().to_owned(),
        }
    }

    /// The path of the file that holds a GGUF's vision tower, if there is one.
    pub fn mmproj(&self) -> Option<PathBuf> {
        let last = self
            .shards
            .last()
            .filter(|last| self.manifest.sections[last.section].prefix == MMPROJ)?;
        Some(self.destination.path().with_file_name(&last.name))
    }

    /// The relative paths of the side files that are copied from the source's folder.
    pub fn copied_files(&self) -> impl Iterator<Item = &Path> {
        let is_from_source = |file: &&SideFile| !file.source.starts_with(self.destination.path());
        self.new_files.side_files.iter().filter(is_from_source).map(|file| &*file.relative)
    }

    /// The staging folder, if the output is resumable and so keeps its work there.
    pub fn resume_folder(&self) -> Option<PathBuf> {
        self.destination.target.is_resumable.then(|| self.destination.staging_folder())
    }

    /// The size of the files that hold tensors.
    pub fn weight_bytes(&self) -> u64 {
        self.shards.iter().map(|shard| shard.len).sum()
    }

    /// The size of all output files, including side files and indices.
    pub fn total_bytes(&self) -> Result<u64> {
        let mut bytes = self.weight_bytes();
        for file in &self.new_files.side_files {
            bytes += file.len()?;
        }
        for index in &self.indices {
            self.write_index(index, |text| {
                bytes += text.len() as u64;
                Ok(())
            })?;
        }
        Ok(bytes)
    }
}

/// The generated side files: the model's extra text files, and each section's configs.
fn generated_files(manifest: &Manifest, target: &Target) -> Result<Vec<SideFile>> {
    let beside = manifest.model.files.iter();
    let mut texts: Vec<_> =
        beside.map(|file| generated_file(target, file.name, file.text.clone())).collect();
    for section in &manifest.sections {
        for (name, config) in &section.configs {
            let text = to_text(config.as_json());
            ensure!(
                text.len() as u64 <= MAX_CONFIG,
                Unsupported,
                "the output's {name} would take {} bytes, and the limit is {MAX_CONFIG}",
                text.len()
            );
            texts.push(generated_file(target, &format!("{}{name}", section.prefix), text));
        }
    }
    Ok(texts)
}

/// A generated side file. Its `source` is the file that it replaces, whose permissions it keeps.
fn generated_file(target: &Target, name: &str, text: String) -> SideFile {
    SideFile { source: target.path().join(name), relative: name.into(), text: Some(text) }
}
