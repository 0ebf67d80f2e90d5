//! The contents of an output: its tensors, configs, and safetensors or GGUF metadata. The header of
//! any shard can be built from it, which `shards` and `Transaction` do.

use std::ops::Range;

use super::slots::BlockRows;
use crate::checkpoint::decode::blocks::GlobalScaleForm;
use crate::checkpoint::discover::names::Stem;
use crate::checkpoint::layout::provenance::Provenance;
use crate::checkpoint::layout::{
    CarriedScales, Container, Content, Derived, Item, Layout, Model, NamedModel, Naming,
    OutputMetadata, Placement, Writable,
};
use crate::container::{FilePlan, Metadata, gguf, safetensors};
use crate::error::{Locate, Result};
use crate::family::{CONFIG_FILE, Config, ExpertForm};
use crate::region::Geometry;
use crate::warning::Warning;

/// Everything that an output holds. Its *members* are numbered: first `items`, the model's tensors,
/// then `derived`, the tensors that the layout adds, such as activation and KV cache scales.
#[derive(Debug)]
pub(crate) struct Manifest {
    pub layout: Layout,
    pub model: Model,
    /// The model's tensors, named as within their sections: without a component's prefix.
    pub items: Vec<Item>,
    pub(super) derived: Vec<Derived>,
    pub(super) sections: Vec<Section>,
    pub warnings: Vec<Warning>,
}

/// What the name of the file that holds a GGUF's vision tower starts with.
pub(super) const MMPROJ: &str = "mmproj-";

/// That file.
pub(crate) struct Mmproj {
    pub keys: Vec<(String, gguf::Value)>,
    /// It holds so many of the last items.
    pub items: usize,
    pub derived: Option<Derived>,
}

/// The part of an output that is one model: all of it, a component of a pipeline, or an `mmproj`.
#[derive(Debug)]
pub(super) struct Section {
    /// The prefix of the section's file paths: empty, a folder and a slash, or [`MMPROJ`].
    pub prefix: String,
    pub stem: Stem,
    /// The config files, by name.
    pub configs: Vec<(&'static str, Config)>,
    metadata: Metadata,
    gguf_keys: Vec<(String, gguf::Value)>,
    /// The member indices of the section's items.
    items: Range<usize>,
    /// The member indices of the section's derived tensors.
    derived: Range<usize>,
}

impl Section {
    pub fn members(&self) -> impl Iterator<Item = usize> {
        self.items.clone().chain(self.derived.clone())
    }
}

impl Manifest {
    /// The layout must have [checked](Layout::check_model) the model, and have no objections.
    pub fn new(
        layout: Layout,
        model: Model,
        items: Vec<Item>,
        mmproj: Option<Mmproj>,
    ) -> Result<Self> {
        let own = items.len() - mmproj.as_ref().map_or(0, |mmproj| mmproj.items);
        let mut manifest = Self {
            layout,
            model: Model::default(),
            items,
            derived: Vec::new(),
            sections: Vec::new(),
            warnings: Vec::new(),
        };
        if model.components.is_empty() {
            manifest.add_section(String::new(), layout, &model, 0..own)?;
        }
        if let Some(Mmproj { keys, derived, .. }) = mmproj {
            let tower = Model { gguf_keys: Some(keys), ..Model::default() };
            manifest.add_section(MMPROJ.into(), layout, &tower, own..manifest.items.len())?;
            manifest.derived.extend(derived);
            manifest.sections[1].derived.end = manifest.len();
        }
        model.components.iter().try_for_each(|component| manifest.add_component(component))?;
        Ok(Self { model, ..manifest })
    }

    /// Adds a section for a pipeline component, whose items must be the next ones without a
    /// section.
    fn add_component(&mut self, NamedModel { name, model }: &NamedModel) -> Result<()> {
        let first = self.sections.last().map_or(0, |section| section.items.end);
        let prefix = format!("{name}.");
        let mut items = first..first;
        for item in &mut self.items[first..] {
            let Some(local_name) = item.name.strip_prefix(&prefix) else { break };
            item.name = local_name.into();
            items.end += 1;
        }
        let is_dense = self.items[items.clone()].iter().all(|item| !item.is_quantized());
        let layout = if is_dense { Layout::DENSE } else { self.layout };
        self.add_section(format!("{name}/"), layout, model, items)
    }

    fn add_section(
        &mut self,
        prefix: String,
        layout: Layout,
        model: &Model,
        items: Range<usize>,
    ) -> Result<()> {
        let OutputMetadata { config, metadata, gguf_keys, derived, other_configs, warnings } =
            label(layout, model, &self.items[items.clone()])?;
        let first_derived = self.len();
        self.derived.extend(derived);
        self.warnings.extend(warnings);
        self.sections.push(Section {
            prefix,
            stem: model.stem,
            configs: model
                .config
                .as_ref()
                .map(|_| (CONFIG_FILE, config))
                .into_iter()
                .chain(other_configs)
                .collect(),
            metadata,
            gguf_keys,
            items,
            derived: first_derived..self.len(),
        });
        Ok(())
    }

    pub fn is_of_mmproj(&self, item: usize) -> bool {
        self.sections
            .get(1)
            .is_some_and(|section| section.prefix == MMPROJ && section.items.contains(&item))
    }

    /// The GGUF metadata, if the output is a GGUF.
    pub fn gguf_keys_mut(&mut self) -> Option<&mut Vec<(String, gguf::Value)>> {
        self.sections
            .first_mut()
            .filter(|_| self.layout == Layout::GGUF)
            .map(|section| &mut section.gguf_keys)
    }

    /// The member that stores an item's input (activation) global scale, if there is one, and
    /// whether that scale multiplies or divides.
    pub fn input_global_scale_of(&self, item: usize) -> Option<(usize, GlobalScaleForm)> {
        let CarriedScales { input_global_scales, cache } = &self.model.scales;
        let position = input_global_scales.binary_search_by_key(&item, |(index, _)| *index).ok()?;
        let writable = self.layout.writable().ok()?;
        let (_, form) = writable.input_global_scale(
            &self.model,
            &self.items[item],
            GlobalScaleForm::Multiply,
        )?;
        Some((
            self.sections[0].derived.end - 2 * cache.len() - input_global_scales.len() + position,
            form,
        ))
    }

    /// The members that store the scales of an attention module's keys and values, if any do.
    pub fn cache_scales_of(&self, attention: &str) -> Option<[usize; 2]> {
        let from_last =
            self.model.scales.cache.keys().rev().position(|module| module == attention)?;
        Some([2, 1].map(|back| self.len() - 2 * from_last - back))
    }

    pub(super) fn len(&self) -> usize {
        self.items.len() + self.derived.len()
    }

    pub(super) fn place(&self, member: usize) -> Result<Placement> {
        let Some(item) = self.items.get(member) else {
            return Ok(self.derived[member - self.items.len()].part.clone().into());
        };
        self.layout.explain(self.layout.writable()?.place(&self.model, item).in_tensor(&item.name))
    }

    /// The header and tensor offsets of a section's shard that holds `placements`.
    pub(super) fn blueprint(
        &self,
        section: &Section,
        placements: &[Placement],
        split: Option<gguf::Split>,
    ) -> Result<FilePlan> {
        let parts: Vec<_> = placements.iter().flat_map(Placement::parts).collect();
        if self.layout.writable()?.container() == Container::Gguf {
            let split_keys = split.map(|split| split.keys(&section.gguf_keys));
            return gguf::blueprint(&parts, split_keys.as_ref().unwrap_or(&section.gguf_keys));
        }
        let mut metadata = section.metadata.clone();
        metadata.extend(placements.iter().filter_map(|placement| placement.metadata.clone()));
        safetensors::blueprint(&parts, &metadata)
    }

    pub(super) fn count_stored_as(&self, section: &Section, name: &str) -> usize {
        let count = |placed: Placement| placed.parts().filter(|part| *part.name == *name).count();
        section.members().flat_map(|member| self.place(member)).map(count).sum()
    }

    /// The name of a member's file, if the index does not list it, as with `mtp.safetensors`.
    pub(super) fn extra_file(&self, member: usize) -> Option<&str> {
        self.items.get(member)?.extra_file.as_deref()
    }

    pub(super) fn block_rows(&self, member: usize, placement: &Placement) -> Option<BlockRows> {
        let item = self.items.get(member)?;
        let Content::Blocks { format, axis, .. } = item.content else { return None };
        let geometry = Geometry::new(&item.shape, axis);
        Some(BlockRows {
            format,
            rows: geometry.rows(),
            row_len: geometry.row_len,
            packing: placement.packing,
            scale_order: placement.scale_order,
        })
    }
}

/// The config, metadata and derived tensors that `layout` writes for one model.
fn label(layout: Layout, model: &Model, items: &[Item]) -> Result<OutputMetadata> {
    let source = model.config.clone().unwrap_or_default();
    let mut labels = OutputMetadata {
        config: source.clone(),
        metadata: model.metadata.clone(),
        ..OutputMetadata::default()
    };
    labels.config.remove_quantization();

    let writer = if model.naming == Naming::Mlx { "mlx" } else { "pt" };
    labels.metadata.insert("format".into(), writer.into());
    layout.explain(layout.writable()?.label(model, items, &mut labels))?;
    labels.derived.extend(scale_tensors(layout.writable()?, model, items));

    let is_changed = |&form: &ExpertForm| {
        Item::expert_blocks(items, model.published_form()).iter().any(|block| block.form != form)
    };
    let first_form = model.first_form.filter(is_changed).map(ExpertForm::to_text);
    Provenance::new(&source, &labels.config, first_form).store(&mut labels.metadata);
    Ok(labels)
}

/// The tensors that store the input global scales, followed by the KV cache scales.
fn scale_tensors(layout: &dyn Writable, model: &Model, items: &[Item]) -> Vec<Derived> {
    let floats = |name: String, values: &[f32]| {
        let mut derived = Derived::floats(&name, values);
        if values.len() <= 1 {
            derived.part.shape = layout.scalar_shape().into();
        }
        derived
    };
    let input_scales = model.scales.input_global_scales.iter().map(|(item, global_scales)| {
        let place = layout.input_global_scale(
            model,
            &items[*item],
            GlobalScaleForm::fitting(global_scales),
        );
        let (module, (leaf, form)) = items[*item].module().zip(place).expect("it was carried");
        let stored: Vec<_> = global_scales.iter().map(|&scale| form.store(scale)).collect();
        floats(format!("{module}.{leaf}"), &stored)
    });
    let kv_cache_scales = model.scales.cache.iter().flat_map(|(attention, scales)| {
        [0, 1].map(|half| {
            let name = format!("{attention}.{}", layout.cache_scales()[half]);
            floats(name, scales.map(|scales| scales[half]).as_slice())
        })
    });
    input_scales.chain(kv_cache_scales).collect()
}
