//! The plan of an output: every file, and the place of every byte, from headers alone.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use serde_json::json;

use super::destination::Destination;
use super::replacement::{Incoming, SideFile};
use super::slots::{BlockRows, Slot, Slots};
use super::target::Target;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::discover::json::to_text;
use crate::checkpoint::discover::side_files::SideFiles;
use crate::checkpoint::discover::stem::Stem;
use crate::checkpoint::layout::{
    Activations, Container, Content, Item, Labels, Layout, Model, Naming, Placement, Writable,
};
use crate::checkpoint::provenance::Provenance;
use crate::container::{Part, gguf, safetensors};
use crate::error::{Locate, Result, ensure};
use crate::family::{CONFIG_FILE, Form, View};
use crate::tensor::Format;

#[derive(Debug)]
pub(crate) struct OutputFile {
    pub name: String,
    /// A header, or all of a text file.
    pub start: Vec<u8>,
    pub len: u64,
}

#[derive(Debug)]
pub(crate) struct Output {
    pub(crate) files: Vec<OutputFile>,
    pub(super) derived: Vec<(Slot, Vec<f32>)>,
    pub(super) incoming: Incoming,
    /// The source and its weights, which the output is as private as.
    pub(super) guarded: Vec<PathBuf>,
    pub destination: Destination,
    pub warnings: Vec<String>,
}

/// What an output inherits from the checkpoint that it is made from.
#[derive(Default)]
pub(crate) struct Origin {
    pub side_files: SideFiles,
    pub stem: Stem,
    /// Everything that must not be overwritten.
    pub paths: Vec<PathBuf>,
    /// The source itself, and the files of its weights.
    pub guarded: Vec<PathBuf>,
}

impl Origin {
    pub fn of(source: &Checkpoint) -> Result<Self> {
        let side_files = source.side_files()?;
        let mut paths = vec![source.path().to_owned()];
        paths.extend(source.files.main.iter().chain(&source.files.extra).cloned());
        let guarded = paths.clone();
        let beside = side_files.copied.iter().chain(&side_files.skipped);
        paths.extend(beside.map(|path| source.path().join(path)));
        Ok(Self {
            side_files,
            stem: Stem::among(&source.files.main).unwrap_or_default(),
            paths,
            guarded,
        })
    }
}

impl Layout {
    /// Refuses a target or a model that this layout cannot serve, whatever is quantized.
    pub(crate) fn check_model(
        self,
        target: &Target,
        model: &Model<'_>,
        views: &[View],
    ) -> Result<()> {
        let writable = self.writable()?;
        ensure!(
            target.is_gguf() == (writable.container() == Container::Gguf),
            InvalidArgument,
            "the output must end in .gguf if, and only if, its layout is gguf; it is {self}"
        );
        let needs_config = writable.container() == Container::Folder;
        ensure!(
            !(needs_config && target.is_file()),
            InvalidArgument,
            "layout {self} needs a {CONFIG_FILE} beside its weights; write to a folder"
        );
        self.explain(writable.check_model(model, views))
    }

    pub(crate) fn check_activations(self, activations: Activations) -> Result<()> {
        ensure!(
            activations == Activations::Dense || self.writable()?.declares_activations(),
            Unsupported,
            "layout {self} cannot declare quantized activations; compressed-tensors can"
        );
        Ok(())
    }

    /// Says, of a refusal, which layout made it and what would work.
    pub(crate) fn explain<T>(self, result: Result<T>) -> Result<T> {
        let holds_all = Format::ALL.iter().all(|&format| self.can_write(format));
        let way_out = if holds_all { "" } else { "; `--layout native` holds any model" };
        result.map_err(|error| {
            error.between(&format!("layout {self} cannot hold this model: "), way_out)
        })
    }
}

impl Output {
    /// The layout must have [checked](Layout::check_model) the model, and have no objections.
    /// The slots are those of the items, in their order.
    pub fn new(
        target: &Target,
        layout: Layout,
        items: &[Item],
        model: &Model<'_>,
        origin: &Origin,
    ) -> Result<(Self, Vec<Slots>)> {
        let destination = Destination::new(target, &origin.paths)?;
        let writable = layout.writable()?;
        let labels = layout.explain(labels(writable, model, items))?;

        let place = |item: &Item| layout.explain(writable.place(model, item).in_tensor(&item.name));
        let mut placements = items.iter().map(place).collect::<Result<Vec<_>>>()?;
        placements.extend(labels.derived.iter().map(|(part, _)| part.clone().into()));
        check_names_differ(&placements)?;

        let (mut files, mut slots, mut index) = (Vec::new(), Vec::new(), BTreeMap::new());
        let shards = shards(target, origin.stem, items, &placements);
        for Shard { name, members, is_indexed } in &shards {
            let own = || members.iter().map(|&member| &placements[member]);
            let parts: Vec<_> = own().flat_map(parts).collect();
            let blueprint = if writable.container() == Container::Gguf {
                gguf::blueprint(&parts, &labels.gguf_keys)?
            } else {
                let mut metadata = labels.metadata.clone();
                metadata.extend(own().filter_map(|placement| placement.metadata.clone()));
                safetensors::blueprint(&parts, &metadata)?
            };
            let mut offsets = blueprint.offsets.into_iter();
            let mut slot = |part: &Part| {
                let offset = offsets.next().expect("one for each part");
                Slot { file: files.len(), offset, bytes: part.bytes(), dtype: part.dtype }
            };
            slots.extend(members.iter().zip(own()).map(|(&member, placement)| {
                (
                    member,
                    Slots {
                        elements: slot(&placement.elements),
                        scales: placement.scales.as_ref().map(&mut slot),
                        factors: placement.factors.as_ref().map(|(part, role)| (slot(part), *role)),
                        blocks: items.get(member).and_then(block_rows),
                    },
                )
            }));
            index.extend(
                parts.iter().filter(|_| *is_indexed).map(|part| (&part.name, (name, part.bytes()))),
            );
            files.push(OutputFile {
                name: name.clone(),
                start: blueprint.header,
                len: blueprint.len,
            });
        }

        let mut add_text = |name: &str, text: String| {
            files.push(OutputFile {
                name: name.into(),
                len: text.len() as u64,
                start: text.into_bytes(),
            });
        };
        if shards.iter().filter(|shard| shard.is_indexed).count() > 1 {
            let total: u64 = index.values().map(|(_, bytes)| bytes).sum();
            let map: BTreeMap<_, _> =
                index.iter().map(|(tensor, (file, _))| (tensor, file)).collect();
            add_text(
                &origin.stem.index(),
                format!("{:#}\n", json!({"metadata": {"total_size": total}, "weight_map": map})),
            );
        }
        if model.config.is_some() && !target.is_file() {
            add_text(CONFIG_FILE, to_text(labels.config.as_json()));
            model.files.iter().for_each(|file| add_text(file.name, file.text.clone()));
        }

        slots.sort_unstable_by_key(|(member, _)| *member);
        let mut slots: Vec<_> = slots.into_iter().map(|(_, slots)| slots).collect();
        let derived = slots.split_off(items.len()).into_iter().zip(labels.derived);
        let derived = derived.map(|(slots, (_, values))| (slots.elements, values)).collect();
        let incoming = Incoming::new(&files, origin, model.folder.filter(|_| !target.is_file()));
        // What a killed run has left may be half replaced, and is judged once it is mended.
        if !destination.staging_folder().exists() {
            destination.replaced_by(&incoming).in_file(target.path())?;
        }
        let guarded = origin.guarded.clone();
        let output =
            Self { files, derived, incoming, guarded, destination, warnings: labels.warnings };
        Ok((output, slots))
    }

    /// The size of the files that hold tensors.
    pub fn weight_bytes(&self) -> u64 {
        self.files
            .iter()
            .filter(|file| file.name.ends_with(".safetensors"))
            .map(|file| file.len)
            .sum()
    }
}

impl Incoming {
    /// Side files are copied from `folder`, if there is one.
    fn new(files: &[OutputFile], origin: &Origin, folder: Option<&Path>) -> Self {
        let made: BTreeSet<_> = files.iter().map(|file| file.name.clone()).collect();
        let is_copied = |path: &&PathBuf| !made.contains(&*path.to_string_lossy());
        let side_file =
            |path: &PathBuf| Some(SideFile { source: folder?.join(path), relative: path.clone() });
        let copied =
            origin.side_files.copied.iter().filter(is_copied).filter_map(side_file).collect();
        Self { made, copied }
    }
}

fn labels(layout: &dyn Writable, model: &Model<'_>, items: &[Item]) -> Result<Labels> {
    let source = model.config.clone().unwrap_or_default();
    let mut labels =
        Labels { config: source.clone(), metadata: model.metadata.clone(), ..Labels::default() };
    labels.config.remove_quantization();
    labels
        .metadata
        .insert("format".into(), if model.naming == Naming::Mlx { "mlx" } else { "pt" }.into());
    layout.label(model, items, &mut labels)?;

    let blocks = Item::blocks(items, model.published_form());
    let first_form = model.first_form.filter(|&form| blocks.iter().any(|block| block.form != form));
    Provenance::new(&source, &labels.config, first_form.map(Form::to_text))
        .store(&mut labels.metadata);
    Ok(labels)
}

fn block_rows(item: &Item) -> Option<BlockRows> {
    let Content::Blocks { format, axis, .. } = item.content else { return None };
    Some(BlockRows { format, row_len: item.shape[axis] })
}

fn check_names_differ(placements: &[Placement]) -> Result<()> {
    let mut names = HashSet::new();
    for Part { name, .. } in placements.iter().flat_map(parts) {
        ensure!(names.insert(name), InvalidArgument, "two tensors would be stored as `{name}`");
    }
    Ok(())
}

fn parts(placement: &Placement) -> impl Iterator<Item = &Part> {
    let factors = placement.factors.iter().map(|(part, _)| part);
    [&placement.elements].into_iter().chain(&placement.scales).chain(factors)
}

struct Shard {
    name: String,
    /// Indices of placements.
    members: Vec<usize>,
    is_indexed: bool,
}

/// Fills files in order. The parts of one tensor always share a file.
fn shards(target: &Target, stem: Stem, items: &[Item], placements: &[Placement]) -> Vec<Shard> {
    let (mut main, mut extra, mut filled) = (vec![Vec::new()], BTreeMap::<_, Vec<_>>::new(), 0);
    for (index, placement) in placements.iter().enumerate() {
        let extra_file = items.get(index).and_then(|item| item.extra_file.as_ref());
        if let Some(name) = extra_file.filter(|_| !target.is_file()) {
            extra.entry(name.clone()).or_default().push(index);
            continue;
        }
        let bytes: u64 = parts(placement).map(Part::bytes).sum();
        if filled > 0 && filled + bytes > target.max_shard_size && !target.is_file() {
            main.push(Vec::new());
            filled = 0;
        }
        filled += bytes;
        main.last_mut().expect("starts with one").push(index);
    }
    let count = main.len();
    let main = main.into_iter().zip(1..).map(|(members, number)| Shard {
        name: stem.shard(number, count),
        members,
        is_indexed: true,
    });
    main.chain(extra.into_iter().map(|(name, members)| Shard { name, members, is_indexed: false }))
        .collect()
}
