//! Sharding: assigns each tensor of a `Manifest` to a safetensors shard or a part of a split GGUF,
//! and to a byte offset in it. `Output::new` calls it.
//!
//! A model may have a million stored tensors, so only one shard's entries are built at a time.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use super::destination::Destination;
use super::manifest::{MMPROJ, Manifest, Section};
use super::slots::{Slot, Slots};
use crate::checkpoint::discover::index::MAX_INDEX;
use crate::checkpoint::discover::paths::file_name;
use crate::checkpoint::layout::Placement;
use crate::container::gguf::Split;
use crate::container::{MAX_HEADER, MAX_TENSORS, TensorEntry};
use crate::error::{Result, ensure, error};

const DEFAULT_SHARD_BYTES: u64 = 5_000_000_000;
/// The approximate size of a tensor's header entry, without its name.
const ENTRY_BYTES: u64 = 72;
/// The quotes, indentation and punctuation of a line of the index.
const INDEX_LINE_BYTES: usize = 12;

/// A file that holds tensors.
#[derive(Debug)]
pub(super) struct Shard {
    /// The file's path within the output.
    pub name: String,
    pub len: u64,
    /// The index of the shard's section in the manifest. `members` index the manifest too.
    pub section: usize,
    pub members: Vec<usize>,
    pub split: Option<Split>,
}

/// The `*.safetensors.index.json` of a section that has several shards.
#[derive(Debug)]
pub(super) struct Index {
    /// The file's path within the output.
    pub name: String,
    pub shards: Range<usize>,
}

pub(super) struct ShardPlan {
    pub shards: Vec<Shard>,
    pub indices: Vec<Index>,
    /// The byte ranges of each member of the manifest.
    pub slots: Vec<Slots>,
}

pub(super) fn plan_shards(manifest: &Manifest, destination: &Destination) -> Result<ShardPlan> {
    let slots = vec![Slots::UNPLACED; manifest.len()];
    let mut plan = ShardPlan { shards: Vec::new(), indices: Vec::new(), slots };
    for section in 0..manifest.sections.len() {
        let sharder = Sharder { manifest, section, plan: &mut plan, names: StoredNames::default() };
        match destination.target.is_file() {
            true => sharder.shard_file(destination)?,
            false => sharder
                .shard_folder(destination.target.max_shard_size.unwrap_or(DEFAULT_SHARD_BYTES))?,
        }
    }
    Ok(plan)
}

/// The tensors assigned to one shard so far. A tensor's codes and scales always share a shard.
#[derive(Default)]
struct ShardDraft {
    members: Vec<usize>,
    placements: Vec<Placement>,
    bytes: u64,
    header_bytes: u64,
}

impl ShardDraft {
    /// Whether a tensor still fits. Headers stay far below their limit, because all entries of one
    /// are in memory at once.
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

/// Splits one section of the manifest into shards.
struct Sharder<'a> {
    manifest: &'a Manifest,
    section: usize,
    plan: &'a mut ShardPlan,
    names: StoredNames,
}

impl Sharder<'_> {
    /// Plans a single file, or the parts of a split GGUF.
    fn shard_file(mut self, destination: &Destination) -> Result<()> {
        let Destination { target, place, .. } = destination;
        ensure!(
            target.is_gguf() || target.max_shard_size.is_none(),
            InvalidArgument,
            "a .safetensors file has no shards; write to a folder, or give no shard size"
        );
        let section = &self.manifest.sections[self.section];
        let max_size = target.max_shard_size.filter(|_| section.prefix != MMPROJ);
        let mut drafts = Vec::new();
        let mut draft = ShardDraft::default();
        for member in section.members() {
            let placement = self.manifest.place(member)?;
            if max_size.is_some_and(|size| !draft.has_room_for(&placement, size)) {
                drafts.push(std::mem::take(&mut draft));
            }
            draft.add(member, placement);
        }
        if drafts.is_empty() {
            return self.lay_out(draft, format!("{}{}", section.prefix, file_name(place)), None);
        }
        drafts.push(draft);

        let count = u16::try_from(drafts.len()).map_err(|_| {
            error!(InvalidArgument, "a GGUF has at most {} parts; use larger shards", u16::MAX)
        })?;
        let tensors =
            drafts.iter().flat_map(|draft| &draft.placements).flat_map(Placement::parts).count()
                as i32;
        drafts.into_iter().zip(0..count).try_for_each(|(draft, index)| {
            let split = Split { index, count, tensors };
            self.lay_out(draft, split.file_name(&destination.stem()), Some(split))
        })
    }

    fn shard_folder(mut self, max_bytes: u64) -> Result<()> {
        let manifest = self.manifest;
        let first = self.plan.shards.len();
        let section @ Section { prefix: folder, stem, .. } = &manifest.sections[self.section];
        let mut extra = BTreeMap::<_, ShardDraft>::new();
        let mut draft = ShardDraft::default();
        for member in section.members() {
            let placement = manifest.place(member)?;
            if let Some(name) = manifest.extra_file(member) {
                extra.entry(name).or_default().add(member, placement);
                continue;
            }
            if !draft.has_room_for(&placement, max_bytes) {
                self.lay_out(std::mem::take(&mut draft), String::new(), None)?;
            }
            draft.add(member, placement);
        }
        self.lay_out(draft, String::new(), None)?;

        // Shard names include the shard count, which is only known now.
        let shards = first..self.plan.shards.len();
        let count = shards.len();
        for (shard, number) in self.plan.shards[first..].iter_mut().zip(1..) {
            shard.name = format!("{folder}{}", stem.shard(number, count));
        }
        if count > 1 {
            self.names.check_fit_an_index(&stem.shard(count, count))?;
            self.plan.indices.push(Index { name: format!("{folder}{}", stem.index()), shards });
        }
        extra
            .into_iter()
            .try_for_each(|(name, draft)| self.lay_out(draft, format!("{folder}{name}"), None))
    }

    fn lay_out(&mut self, draft: ShardDraft, name: String, split: Option<Split>) -> Result<()> {
        let section = &self.manifest.sections[self.section];
        for part in draft.placements.iter().flat_map(Placement::parts) {
            self.names.add(&part.name, || self.manifest.count_stored_as(section, &part.name))?;
        }
        let blueprint = self.manifest.blueprint(section, &draft.placements, split)?;
        let file = self.plan.shards.len() as u32;
        let mut offsets = blueprint.offsets.into_iter();
        let mut slot = |part: &TensorEntry| Slot {
            offset: offsets.next().expect("one for each part"),
            bytes: part.bytes(),
        };
        for (&member, placement) in draft.members.iter().zip(&draft.placements) {
            self.plan.slots[member] = Slots {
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
        let shard = Shard {
            name,
            len: blueprint.len,
            section: self.section,
            members: draft.members,
            split,
        };
        self.plan.shards.push(shard);
        Ok(())
    }
}

/// Hashes and total size of the stored tensor names: enough to check for duplicates, and for the
/// limits that reading the output would enforce.
#[derive(Default)]
struct StoredNames {
    hasher: RandomState,
    hashes: HashSet<u64>,
    /// An upper bound on the size of the names in JSON.
    bytes: usize,
}

impl StoredNames {
    /// Adds a name. If its hash is known already, `count` tells a duplicate from a collision.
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
