//! Dealing tensors out to files, and giving each its place in one.
//!
//! A model may have a million stored tensors, so only one file's are spelled out at a time.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use super::destination::Destination;
use super::manifest::{Manifest, Section};
use super::slots::{Slot, Slots};
use crate::checkpoint::discover::index::MAX_INDEX;
use crate::checkpoint::discover::paths::file_name;
use crate::checkpoint::layout::Placement;
use crate::container::gguf::Split;
use crate::container::{MAX_HEADER, MAX_TENSORS, Part};
use crate::error::{Result, ensure, error};

const DEFAULT_SHARD_BYTES: u64 = 5_000_000_000;
/// About what a header says of a tensor beside its name.
const ENTRY_BYTES: u64 = 72;
/// The quotes, indentation and punctuation of a line of the index.
const INDEX_LINE_BYTES: usize = 12;

/// A file that holds tensors.
#[derive(Debug)]
pub(super) struct Shard {
    /// Its path within the output.
    pub name: String,
    pub len: u64,
    /// Indices in the manifest.
    pub section: usize,
    pub members: Vec<usize>,
    pub split: Option<Split>,
}

/// The file that names the shards of a section, if it has several.
#[derive(Debug)]
pub(super) struct Index {
    /// Its path within the output.
    pub name: String,
    pub shards: Range<usize>,
}

pub(super) struct ShardPlan {
    pub shards: Vec<Shard>,
    pub indices: Vec<Index>,
    /// Those of each member of the manifest.
    pub slots: Vec<Slots>,
}

pub(super) fn plan_shards(manifest: &Manifest, destination: &Destination) -> Result<ShardPlan> {
    let slots = vec![Slots::UNPLACED; manifest.len()];
    let mut plan_shards = ShardPlan { shards: Vec::new(), indices: Vec::new(), slots };
    for section in 0..manifest.sections.len() {
        let sharder =
            Sharder { manifest, section, plan_shards: &mut plan_shards, names: Names::default() };
        match destination.target.is_file() {
            true => sharder.shard_file(destination)?,
            false => sharder
                .shard_folder(destination.target.max_shard_size.unwrap_or(DEFAULT_SHARD_BYTES))?,
        }
    }
    Ok(plan_shards)
}

/// What one file has been dealt. The parts of one tensor always share a file.
#[derive(Default)]
struct Hand {
    members: Vec<usize>,
    placements: Vec<Placement>,
    bytes: u64,
    header_bytes: u64,
}

impl Hand {
    /// A header stays far below its limit, because all that it says is in memory at once.
    fn has_room_for(&self, placement: &Placement, max_bytes: u64) -> bool {
        (self.bytes == 0 || self.bytes + placement.bytes() <= max_bytes)
            && self.header_bytes <= MAX_HEADER / 6
    }

    fn add(&mut self, member: usize, placement: Placement) {
        let texts = placement.metadata.iter().flat_map(|(key, text)| [key.len(), text.len()]);
        let texts = texts.chain(placement.parts().map(|part| part.name.len()));
        self.header_bytes += texts.map(|len| len as u64 + ENTRY_BYTES).sum::<u64>();
        self.bytes += placement.bytes();
        self.members.push(member);
        self.placements.push(placement);
    }
}

/// It deals out one section.
struct Sharder<'a> {
    manifest: &'a Manifest,
    section: usize,
    plan_shards: &'a mut ShardPlan,
    names: Names,
}

impl Sharder<'_> {
    /// One file, or the parts of a GGUF.
    fn shard_file(mut self, destination: &Destination) -> Result<()> {
        let Destination { target, place, .. } = destination;
        ensure!(
            target.is_gguf() || target.max_shard_size.is_none(),
            InvalidArgument,
            "a .safetensors file has no shards; write to a folder, or give no shard size"
        );
        let mut hands = Vec::new();
        let mut hand = Hand::default();
        for member in self.manifest.sections[self.section].members() {
            let placement = self.manifest.place(member)?;
            if target.max_shard_size.is_some_and(|size| !hand.has_room_for(&placement, size)) {
                hands.push(std::mem::take(&mut hand));
            }
            hand.add(member, placement);
        }
        if hands.is_empty() {
            return self.lay_out(hand, file_name(place), None);
        }
        hands.push(hand);

        let count = u16::try_from(hands.len()).map_err(|_| {
            error!(InvalidArgument, "a GGUF has at most {} parts; make them larger", u16::MAX)
        })?;
        let tensors =
            hands.iter().flat_map(|own| &own.placements).flat_map(Placement::parts).count() as i32;
        hands.into_iter().zip(0..count).try_for_each(|(hand, index)| {
            let split = Split { index, count, tensors };
            self.lay_out(hand, split.file_name(&destination.stem()), Some(split))
        })
    }

    fn shard_folder(mut self, max_bytes: u64) -> Result<()> {
        let manifest = self.manifest;
        let first = self.plan_shards.shards.len();
        let section @ Section { folder, stem, .. } = &manifest.sections[self.section];
        let mut extra = BTreeMap::<_, Hand>::new();
        let mut hand = Hand::default();
        for member in section.members() {
            let placement = manifest.place(member)?;
            if let Some(name) = manifest.extra_file(member) {
                extra.entry(name).or_default().add(member, placement);
                continue;
            }
            if !hand.has_room_for(&placement, max_bytes) {
                self.lay_out(std::mem::take(&mut hand), String::new(), None)?;
            }
            hand.add(member, placement);
        }
        self.lay_out(hand, String::new(), None)?;

        // Only now is it known how many they are.
        let shards = first..self.plan_shards.shards.len();
        let count = shards.len();
        for (shard, number) in self.plan_shards.shards[first..].iter_mut().zip(1..) {
            shard.name = format!("{folder}{}", stem.shard(number, count));
        }
        if count > 1 {
            self.names.check_fit_an_index(&stem.shard(count, count))?;
            self.plan_shards
                .indices
                .push(Index { name: format!("{folder}{}", stem.index()), shards });
        }
        extra
            .into_iter()
            .try_for_each(|(name, hand)| self.lay_out(hand, format!("{folder}{name}"), None))
    }

    fn lay_out(&mut self, hand: Hand, name: String, split: Option<Split>) -> Result<()> {
        let section = &self.manifest.sections[self.section];
        for part in hand.placements.iter().flat_map(Placement::parts) {
            self.names.add(&part.name, || self.manifest.count_stored_as(section, &part.name))?;
        }
        let blueprint = self.manifest.blueprint(section, &hand.placements, split)?;
        let file = self.plan_shards.shards.len() as u32;
        let mut offsets = blueprint.offsets.into_iter();
        let mut slot = |part: &Part| Slot {
            offset: offsets.next().expect("one for each part"),
            bytes: part.bytes(),
        };
        for (&member, placement) in hand.members.iter().zip(&hand.placements) {
            self.plan_shards.slots[member] = Slots {
                file,
                dtype: placement.elements.dtype,
                elements: slot(&placement.elements),
                scales: placement.scales.as_ref().map(&mut slot),
                global_scales: placement
                    .global_scales
                    .as_ref()
                    .map(|(part, role)| (slot(part), *role)),
                blocks: self.manifest.block_rows(member, placement),
            };
        }
        let shard =
            Shard { name, len: blueprint.len, section: self.section, members: hand.members, split };
        self.plan_shards.shards.push(shard);
        Ok(())
    }
}

/// As much of the stored names as it takes to establish that the output can be read again.
#[derive(Default)]
struct Names {
    hasher: RandomState,
    hashes: HashSet<u64>,
    /// At least their size in JSON.
    bytes: usize,
}

impl Names {
    /// `count` tells how often the name is stored, where its hash leaves a doubt.
    fn add(&mut self, name: &str, count: impl FnOnce() -> usize) -> Result<()> {
        let is_new = self.hashes.insert(self.hasher.hash_one(name));
        ensure!(is_new || count() == 1, InvalidArgument, "two tensors would be stored as `{name}`");
        ensure!(
            self.hashes.len() <= MAX_TENSORS,
            Unsupported,
            "the output would exceed the limit of {MAX_TENSORS} tensors"
        );
        let escaped = name.bytes().filter(|byte| matches!(byte, ..b' ' | b'"' | b'\\'));
        self.bytes += name.len() + 5 * escaped.count();
        Ok(())
    }

    fn check_fit_an_index(&self, shard: &str) -> Result<()> {
        // Two more lines make up for the index's own keys.
        let bytes = self.bytes + (self.hashes.len() + 2) * (shard.len() + INDEX_LINE_BYTES);
        ensure!(
            bytes as u64 <= MAX_INDEX,
            Unsupported,
            "the output's index would take {bytes} bytes, and the limit is {MAX_INDEX}"
        );
        Ok(())
    }
}
