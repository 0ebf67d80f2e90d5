//! The plan of an output: every file, and the place of every byte, from headers alone.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::destination::Destination;
use super::manifest::Manifest;
use super::replacement::Incoming;
use super::shards::{Index, Shard, ShardPlan, plan_shards};
use super::side_file::SideFile;
use super::slots::Slots;
use super::target::Target;
use crate::checkpoint::discover::json::{MAX_CONFIG, to_text};
use crate::error::{Locate, Result, ensure};
use crate::family::CONFIG_FILE;

#[derive(Debug)]
pub(crate) struct Output {
    pub manifest: Manifest,
    /// Those of each member of the manifest.
    pub slots: Vec<Slots>,
    pub(super) destination: Destination,
    pub(super) shards: Vec<Shard>,
    pub(super) indices: Vec<Index>,

    pub(super) incoming: Incoming,
    /// The source and its weights, which the output is as private as.
    #[cfg(unix)]
    pub(super) guarded: Vec<PathBuf>,
}

/// What an output inherits from the checkpoint that it is made from.
#[derive(Default)]
pub(crate) struct Origin {
    pub side_files: Vec<SideFile>,
    /// Everything that must not be overwritten.
    pub paths: Vec<PathBuf>,
    /// The source itself, and the files of its weights.
    pub guarded: Vec<PathBuf>,
}

impl Output {
    /// It only tells sizes until its [place is checked](Self::check_place).
    pub fn new(target: &Target, manifest: Manifest, origin: &Origin) -> Result<Self> {
        let destination = Destination::new(target, origin.paths.clone())?;
        let ShardPlan { shards, indices, slots } = plan_shards(&manifest, &destination)?;
        let mut weights: BTreeSet<_> =
            shards.iter().map(|shard| PathBuf::from(&shard.name)).collect();
        weights.extend(indices.iter().map(|index| PathBuf::from(&index.name)));
        let mut side_files = Vec::new();
        if !target.is_file() {
            side_files = texts(&manifest, target)?;
            let made: BTreeSet<_> = side_files.iter().map(|file| file.relative.clone()).collect();
            let is_free = |file: &&SideFile| {
                !weights.contains(&file.relative) && !made.contains(&file.relative)
            };
            side_files.extend(origin.side_files.iter().filter(is_free).cloned());
        }
        let incoming = Incoming { weights, side_files };
        Ok(Self {
            manifest,
            slots,
            destination,
            shards,
            indices,
            incoming,
            #[cfg(unix)]
            guarded: origin.guarded.clone(),
        })
    }

    /// Establishes that writing it harms neither the source nor anything but an old output.
    pub fn check_place(&self) -> Result<()> {
        let Self { destination, incoming, .. } = self;
        destination.check_is_apart()?;
        if !destination.target.is_resumable {
            destination.check_spares_kept_work(None).in_file(destination.path())?;
        }
        // What a killed run has left may be half replaced, and is judged once it is mended.
        if !destination.staging_folder().exists() {
            destination.replaced_by(incoming).in_file(destination.path())?;
        }
        Ok(())
    }

    /// What a loader is given: the target, or the first part of a split GGUF.
    pub fn entry(&self) -> PathBuf {
        match &self.shards[..] {
            [Shard { name, split: Some(_), .. }, ..] => {
                self.destination.path().with_file_name(name)
            }
            _ => self.destination.path().to_owned(),
        }
    }

    /// The paths within it of the files that come from the source's folder.
    pub fn copied_files(&self) -> impl Iterator<Item = &Path> {
        let is_from_source = |file: &&SideFile| !file.source.starts_with(self.destination.path());
        self.incoming.side_files.iter().filter(is_from_source).map(|file| &*file.relative)
    }

    /// Where the work of a resumable output is kept.
    pub fn kept_folder(&self) -> Option<PathBuf> {
        self.destination.target.is_resumable.then(|| self.destination.staging_folder())
    }

    /// The size of the files that hold tensors.
    pub fn weight_bytes(&self) -> u64 {
        self.shards.iter().map(|shard| shard.len).sum()
    }

    /// The size of all its files.
    pub fn total_bytes(&self) -> Result<u64> {
        let mut bytes = self.weight_bytes();
        for file in &self.incoming.side_files {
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

/// The configs, and what was made beside them.
fn texts(manifest: &Manifest, target: &Target) -> Result<Vec<SideFile>> {
    let beside = manifest.model.files.iter();
    let mut texts: Vec<_> =
        beside.map(|file| made_file(target, file.name, file.text.clone())).collect();
    for section in &manifest.sections {
        let Some(config) = &section.config else { continue };
        let text = to_text(config.as_json());
        ensure!(
            text.len() as u64 <= MAX_CONFIG,
            Unsupported,
            "the output's {CONFIG_FILE} would take {} bytes, and the limit is {MAX_CONFIG}",
            text.len()
        );
        texts.push(made_file(target, &format!("{}{CONFIG_FILE}", section.folder), text));
    }
    Ok(texts)
}

/// It is as private as the file that it replaces.
fn made_file(target: &Target, name: &str, text: String) -> SideFile {
    SideFile { source: target.path().join(name), relative: name.into(), text: Some(text) }
}
