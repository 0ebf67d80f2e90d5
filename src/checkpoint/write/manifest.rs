//! All that an output holds, from which the header of any of its files can be made.

use super::slots::BlockRows;
use crate::checkpoint::layout::{
    Container, Content, Derived, Item, Labels, Layout, Model, Naming, Placement, Writable,
};
use crate::checkpoint::provenance::Provenance;
use crate::checkpoint::read::blocks::FactorRole;
use crate::container::{Blueprint, gguf, safetensors};
use crate::error::{Locate, Result};
use crate::family::Form;
use crate::tensor::window::Geometry;

/// Its members are the items, and then the tensors that the layout derives.
#[derive(Debug)]
pub(crate) struct Manifest {
    pub layout: Layout,
    pub model: Model,
    pub items: Vec<Item>,
    pub labels: Labels,
}

impl Manifest {
    /// The layout must have [checked](Layout::check_model) the model, and have no objections.
    pub fn new(layout: Layout, model: Model, items: Vec<Item>) -> Result<Self> {
        let source = model.config.clone().unwrap_or_default();
        let mut labels = Labels {
            config: source.clone(),
            metadata: model.metadata.clone(),
            ..Labels::default()
        };
        labels.config.remove_quantization();
        let writer = if model.naming == Naming::Mlx { "mlx" } else { "pt" };
        labels.metadata.insert("format".into(), writer.into());
        layout.explain(layout.writable()?.label(&model, &items, &mut labels))?;
        labels.derived.extend(scale_tensors(layout.writable()?, &model, &items));

        let is_changed = |&form: &Form| {
            Item::blocks(&items, model.published_form()).iter().any(|block| block.form != form)
        };
        let first_form = model.first_form.filter(is_changed).map(Form::to_text);
        Provenance::new(&source, &labels.config, first_form).store(&mut labels.metadata);
        Ok(Self { layout, model, items, labels })
    }

    /// The member that holds the factor of an item's inputs, and its meaning, if there is one.
    #[cfg(feature = "model")]
    pub fn input_factor_of(&self, item: usize) -> Option<(usize, FactorRole)> {
        let crate::checkpoint::CarriedScales { input_factors, cache } = &self.model.scales;
        let position = input_factors.binary_search_by_key(&item, |(own, _)| *own).ok()?;
        let writable = self.layout.writable().ok()?;
        let (_, role) =
            writable.input_factor(&self.model, &self.items[item], FactorRole::Multiply)?;
        Some((self.len() - cache.len() - input_factors.len() + position, role))
    }

    pub(super) fn len(&self) -> usize {
        self.items.len() + self.labels.derived.len()
    }

    pub(super) fn place(&self, member: usize) -> Result<Placement> {
        let Some(item) = self.items.get(member) else {
            return Ok(self.labels.derived[member - self.items.len()].part.clone().into());
        };
        self.layout.explain(self.layout.writable()?.place(&self.model, item).in_tensor(&item.name))
    }

    /// A file that holds these members.
    pub(super) fn blueprint(&self, placements: &[Placement]) -> Result<Blueprint> {
        let parts: Vec<_> = placements.iter().flat_map(Placement::parts).collect();
        if self.layout.writable()?.container() == Container::Gguf {
            return gguf::blueprint(&parts, &self.labels.gguf_keys);
        }
        let mut metadata = self.labels.metadata.clone();
        metadata.extend(placements.iter().filter_map(|placement| placement.metadata.clone()));
        safetensors::blueprint(&parts, &metadata)
    }

    pub(super) fn count_stored_as(&self, name: &str) -> usize {
        let count = |own: Placement| own.parts().filter(|part| *part.name == *name).count();
        (0..self.len()).flat_map(|member| self.place(member)).map(count).sum()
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

fn scale_tensors(layout: &dyn Writable, model: &Model, items: &[Item]) -> Vec<Derived> {
    let of_inputs = model.scales.input_factors.iter().map(|(item, factors)| {
        let place = layout.input_factor(model, &items[*item], FactorRole::fitting(factors));
        let (module, (leaf, role)) = items[*item].module().zip(place).expect("it was carried");
        let stored: Vec<_> = factors.iter().map(|&own| role.store(own)).collect();
        Derived::floats(&format!("{module}.{leaf}"), &stored)
    });
    let of_cache = model.scales.cache.iter().map(|(name, scale)| Derived::floats(name, &[*scale]));
    of_inputs.chain(of_cache).collect()
}
