//! What a layout adds to its description, so that it can be written.

use super::item::{Content, Item, Placement};
use super::model::{Model, Naming};
use super::schema::StorageSchema;
use crate::checkpoint::decode::blocks::GlobalScaleForm;
use crate::container::{Metadata, Part, Scalar, gguf};
use crate::error::{Result, error};
use crate::family::{Config, KeepCode, Reason, Role, View};
use crate::tensor::Format;
use crate::warning::Warning;

/// What a checkpoint tells an engine to do with the inputs of its quantized layers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activations {
    /// Leave them as they are: only weights are quantized.
    #[default]
    Dense,
    /// Quantize them at run time, to the format of the weights. Only compressed-tensors can say
    /// so. NVFP4 needs calibration, which measures a scale for the inputs of each layer.
    Dynamic,
}

/// Whether a tensor is to be written in blocks.
pub(crate) type IsPacked<'a> = &'a dyn Fn(&View) -> bool;

/// What tells a loader how to read the tensors.
#[derive(Debug, Default)]
pub(crate) struct Labels {
    /// Starts as the source's, without its quantization.
    pub config: Config,
    pub metadata: Metadata,
    pub gguf_keys: Vec<(String, gguf::Value)>,
    pub derived: Vec<Derived>,
    /// What the user must know in order to load the result.
    pub warnings: Vec<Warning>,
}

/// A small tensor that is made of the config, or of the scales of activations.
#[derive(Debug)]
pub(crate) struct Derived {
    pub part: Part,
    /// None, if calibration writes them.
    pub bytes: Vec<u8>,
}

impl Derived {
    /// It has room for one value at least.
    pub fn floats(name: &str, values: &[f32]) -> Self {
        let part = Part::new(name, Scalar::F32, [values.len().max(1)]);
        Self { part, bytes: bytemuck::cast_slice(values).to_vec() }
    }
}

/// The files that a layout lives in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Container {
    /// safetensors files, which mean nothing without the config beside them.
    Folder,
    /// safetensors files that describe themselves.
    FolderOrFile,
    /// One such file.
    File,
    Gguf,
}

pub(crate) trait Writable {
    /// Whose names and forms its engines need. Without any, tensors keep those that they have.
    fn naming(&self) -> Option<Naming> {
        Some(Naming::Transformers)
    }

    fn container(&self) -> Container {
        Container::Folder
    }

    /// Whether it was made for this model, and so is the one to use unless another is named.
    fn is_usual_for(&self, _config: &Config) -> bool {
        false
    }

    /// The format that its engines run best.
    fn usual_format(&self) -> Format {
        Format::MXFP4
    }

    /// Whether it is a home for a model in which nothing is quantized.
    fn holds_dense_models(&self) -> bool {
        false
    }

    /// Whether it can tell engines to quantize activations.
    fn declares_activations(&self) -> bool {
        false
    }

    /// Whether its engines quantize activations to NVFP4 only with global scales that were measured.
    fn needs_input_global_scales(&self) -> bool {
        true
    }

    /// Whether it holds the scales of the cache, and what its source declared of activations.
    fn carries_activations(&self) -> bool {
        self.declares_activations()
    }

    /// What replaces `weight` in the name of the global scales of an NVFP4 item's inputs, and their
    /// meaning, if it has a place for them. `exact` is the meaning that would not round them.
    fn input_global_scale(
        &self,
        _model: &Model,
        _item: &Item,
        _exact: GlobalScaleForm,
    ) -> Option<(&'static str, GlobalScaleForm)> {
        None
    }

    fn holds(&self, format: Format) -> bool {
        self.schema(format).is_some()
    }

    /// Whether its engines fuse layers, and all experts of a block, which must then share a format.
    fn fuses_layers(&self) -> bool {
        false
    }

    /// Refuses a model that it cannot hold, whichever tensors are quantized.
    fn check_model(&self, _model: &Model, _views: &[View]) -> Result<()> {
        Ok(())
    }

    /// Why it cannot hold a tensor in blocks of a format that it [holds](Self::holds).
    fn objection(&self, _model: &Model, view: &View, format: Format) -> Option<Reason> {
        self.check_name_and_width(view, format)
    }

    /// The objection that its [schema](Self::schema) alone raises.
    fn check_name_and_width(&self, view: &View, format: Format) -> Option<Reason> {
        misfit(view, &self.schema(format)?, format.block_len())
    }

    /// Whether a dense tensor may be given another float type than it has.
    fn takes_any_float(&self, _model: &Model, _view: &View) -> bool {
        true
    }

    /// The tensors that its engines expect, made of ones that have transformers' names.
    fn arrange(
        &self,
        _model: &Model,
        views: Vec<View>,
        _is_packed: IsPacked<'_>,
    ) -> Result<Vec<View>> {
        Ok(views)
    }

    fn place(&self, _model: &Model, item: &Item) -> Result<Placement> {
        match item.content {
            Content::Plain(dtype) => Ok(item.stored_as(dtype)),
            Content::Blocks { format, axis, .. } => self.place_blocks(item, format, axis),
        }
    }

    /// The same, for an item in blocks along an axis.
    fn place_blocks(&self, item: &Item, format: Format, axis: usize) -> Result<Placement> {
        let schema = self.schema(format);
        let schema = schema.ok_or_else(|| error!(Unsupported, "it cannot hold {format}"))?;
        Ok(schema.place(&item.name, &item.shape, axis))
    }

    fn label(&self, _model: &Model, _items: &[Item], _labels: &mut Labels) -> Result<()> {
        Ok(())
    }

    /// How it writes a format, unless it [places](Self::place) blocks in a way of its own.
    fn schema(&self, _format: Format) -> Option<StorageSchema> {
        None
    }
}

/// The objection of a layout whose engines replace nothing but the weights of `nn.Linear`.
pub(super) fn unless_linear(view: &View) -> Option<Reason> {
    let is_linear = view.module().is_some()
        && view.shape.len() == 2
        && view.axis == 1
        && !matches!(view.role, Role::Embedding | Role::Convolution);
    (!is_linear).then(|| Reason::of_layout("this layout holds only linear layers"))
}

/// Why a tensor does not have the name, the axis or the width that a schema needs.
pub(super) fn misfit(view: &View, schema: &StorageSchema, unit_len: usize) -> Option<Reason> {
    let width = view.shape[view.axis];
    // The experts of a block are given the form that the layout needs.
    let has_usual_name = matches!(view.role, Role::Expert { .. })
        || view.name.ends_with(schema.dense) && schema.axis(view.shape.len()) == Some(view.axis);
    if !has_usual_name {
        return Some(Reason::of_layout("not a weight that this layout can hold"));
    }
    let message = || format!("width {width} is not a multiple of {unit_len}, as this layout needs");
    (!width.is_multiple_of(unit_len)).then(|| Reason::new(KeepCode::RaggedRows, message()))
}
