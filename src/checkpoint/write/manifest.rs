//! All that an output holds, from which the header of any of its files can be made.

use std::ops::Range;

use super::slots::BlockRows;
use crate::checkpoint::decode::blocks::GlobalScaleForm;
use crate::checkpoint::discover::names::Stem;
use crate::checkpoint::layout::provenance::Provenance;
use crate::checkpoint::layout::{
    CarriedScales, Container, Content, Derived, Item, Labels, Layout, Model, NamedModel, Naming,
    Placement, Writable,
};
use crate::container::{Blueprint, Metadata, gguf, safetensors};
use crate::error::{Locate, Result};
use crate::family::{Config, Form};
use crate::region::Geometry;
use crate::warning::Warning;

/// Its members are the items, and then the tensors that the layout derives.
#[derive(Debug)]
pub(crate) struct Manifest {
    pub layout: Layout,
    pub model: Model,
    /// Under the names that they have in their sections.
    pub items: Vec<Item>,
    pub(super) derived: Vec<Derived>,
    pub(super) sections: Vec<Section>,
    pub warnings: Vec<Warning>,
}

/// The part of an output that is one model: all of it, or a component of a pipeline.
#[derive(Debug)]
pub(super) struct Section {
    /// What starts the paths of its files: nothing, or a folder and a slash.
    pub folder: String,
    pub stem: Stem,
    pub config: Option<Config>,
    metadata: Metadata,
    gguf_keys: Vec<(String, gguf::Value)>,
    /// Those of the manifest's members that are its items.
    items: Range<usize>,
    /// And those that are derived for it.
    derived: Range<usize>,
}

impl Section {
    pub fn members(&self) -> impl Iterator<Item = usize> {
        self.items.clone().chain(self.derived.clone())
    }
}

impl Manifest {
    /// The layout must have [checked](Layout::check_model) the model, and have no objections.
    pub fn new(layout: Layout, model: Model, items: Vec<Item>) -> Result<Self> {
        let mut manifest = Self {
            layout,
            model: Model::default(),
            items,
            derived: Vec::new(),
            sections: Vec::new(),
            warnings: Vec::new(),
        };
        if model.components.is_empty() {
            manifest.add_section(String::new(), layout, &model, 0..manifest.items.len())?;
        }
        model.components.iter().try_for_each(|component| manifest.add_component(component))?;
        Ok(Self { model, ..manifest })
    }

    /// Its items must be the next ones that have no section.
    fn add_component(&mut self, NamedModel { name, model }: &NamedModel) -> Result<()> {
        let first = self.sections.last().map_or(0, |section| section.items.end);
        let prefix = format!("{name}.");
        let mut items = first..first;
        for item in &mut self.items[first..] {
            let Some(own) = item.name.strip_prefix(&prefix) else { break };
            item.name = own.into();
            items.end += 1;
        }
        let is_dense = self.items[items.clone()].iter().all(|item| item.format().is_none());
        let layout = if is_dense { Layout::DENSE } else { self.layout };
        self.add_section(format!("{name}/"), layout, model, items)
    }

    fn add_section(
        &mut self,
        folder: String,
        layout: Layout,
        model: &Model,
        items: Range<usize>,
    ) -> Result<()> {
        let Labels { config, metadata, gguf_keys, derived, warnings } =
            label(layout, model, &self.items[items.clone()])?;
        let first_derived = self.len();
        self.derived.extend(derived);
        self.warnings.extend(warnings);
        self.sections.push(Section {
            folder,
            stem: model.stem,
            config: model.config.is_some().then_some(config),
            metadata,
            gguf_keys,
            items,
            derived: first_derived..self.len(),
        });
        Ok(())
    }

    /// The keys of its header, if it is a GGUF.
    pub fn gguf_keys_mut(&mut self) -> Option<&mut Vec<(String, gguf::Value)>> {
        self.sections
            .first_mut()
            .filter(|_| self.layout == Layout::GGUF)
            .map(|section| &mut section.gguf_keys)
    }

    /// The member that holds the global scale of an item's inputs, and its meaning, if there is one.
    pub fn input_global_scale_of(&self, item: usize) -> Option<(usize, GlobalScaleForm)> {
        let CarriedScales { input_global_scales, cache } = &self.model.scales;
        let position = input_global_scales.binary_search_by_key(&item, |(own, _)| *own).ok()?;
        let writable = self.layout.writable().ok()?;
        let (_, role) = writable.input_global_scale(
            &self.model,
            &self.items[item],
            GlobalScaleForm::Multiply,
        )?;
        Some((self.len() - cache.len() - input_global_scales.len() + position, role))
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

    /// A file of a section that holds these members.
    pub(super) fn blueprint(
        &self,
        section: &Section,
        placements: &[Placement],
        split: Option<gguf::Split>,
    ) -> Result<Blueprint> {
        let parts: Vec<_> = placements.iter().flat_map(Placement::parts).collect();
        if self.layout.writable()?.container() == Container::Gguf {
            let of_part = split.map(|split| split.keys(&section.gguf_keys));
            return gguf::blueprint(&parts, of_part.as_ref().unwrap_or(&section.gguf_keys));
        }
        let mut metadata = section.metadata.clone();
        metadata.extend(placements.iter().filter_map(|placement| placement.metadata.clone()));
        safetensors::blueprint(&parts, &metadata)
    }

    pub(super) fn count_stored_as(&self, section: &Section, name: &str) -> usize {
        let count = |own: Placement| own.parts().filter(|part| *part.name == *name).count();
        section.members().flat_map(|member| self.place(member)).map(count).sum()
    }

    /// The name of a member's file, if that stands outside the index.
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

fn label(layout: Layout, model: &Model, items: &[Item]) -> Result<Labels> {
    let source = model.config.clone().unwrap_or_default();
    let mut labels =
        Labels { config: source.clone(), metadata: model.metadata.clone(), ..Labels::default() };
    labels.config.remove_quantization();

    let writer = if model.naming == Naming::Mlx { "mlx" } else { "pt" };
    labels.metadata.insert("format".into(), writer.into());
    layout.explain(layout.writable()?.label(model, items, &mut labels))?;
    labels.derived.extend(scale_tensors(layout.writable()?, model, items));

    let is_changed = |&form: &Form| {
        Item::expert_blocks(items, model.published_form()).iter().any(|block| block.form != form)
    };
    let first_form = model.first_form.filter(is_changed).map(Form::to_text);
    Provenance::new(&source, &labels.config, first_form).store(&mut labels.metadata);
    Ok(labels)
}

fn scale_tensors(layout: &dyn Writable, model: &Model, items: &[Item]) -> Vec<Derived> {
    let of_inputs = model.scales.input_global_scales.iter().map(|(item, global_scales)| {
        let place = layout.input_global_scale(
            model,
            &items[*item],
            GlobalScaleForm::fitting(global_scales),
        );
        let (module, (leaf, role)) = items[*item].module().zip(place).expect("it was carried");
        let stored: Vec<_> = global_scales.iter().map(|&own| role.store(own)).collect();
        Derived::floats(&format!("{module}.{leaf}"), &stored)
    });
    let of_cache = model.scales.cache.iter().map(|(name, scale)| Derived::floats(name, &[*scale]));
    of_inputs.chain(of_cache).collect()
}
