//! The [`Writable`] trait: what a layout implements so that it can be written. Conversion planning
//! asks it which tensors can be quantized, how to store them, and what config and metadata to emit.

use serde::{Deserialize, Serialize};

use super::item::{Content, Item, Placement};
use super::model::{Model, Naming};
use super::schema::StorageSchema;
use crate::checkpoint::decode::blocks::GlobalScaleForm;
use crate::container::{Metadata, Scalar, TensorEntry, gguf};
use crate::encoding::Encoding;
use crate::encoding::fp8::Fp8Format;
use crate::error::{Result, error};
use crate::family::{Config, KeepCode, Reason, Role, View};
use crate::tensor::Format;
use crate::warning::Warning;

/// What a checkpoint tells an engine to do with the inputs of its quantized layers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activations {
    /// Keep activations dense, except those of [FP8](crate::Fp8Format) layers.
    #[default]
    Dense,
    /// Quantize activations at run time, to the format of the weights. Of the engines' layouts,
    /// those of GPU servers and ComfyUI's declare this. NVFP4 needs calibration, which measures a
    /// global scale for each layer's inputs.
    Dynamic,
}

/// How a checkpoint tells an engine to hold the keys and values of its attention.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum KvCache {
    /// In the model's own type.
    #[default]
    Dense,
    /// In FP8, under a scale for each layer's keys and one for its values, which calibration measures.
    Fp8,
}

/// Whether a tensor is to be written quantized.
pub(crate) type IsQuantized<'a> = &'a dyn Fn(&View) -> bool;

/// The bits for each weight of an output tensor, in a model of so many layers.
pub(crate) type UsualBits = fn(view: &View, layers: usize, is_tied: bool) -> f64;

/// The config and metadata that tell a loader how to read the tensors.
#[derive(Debug, Default)]
pub(crate) struct OutputMetadata {
    /// The output's config. It starts as the source's, without the quantization config.
    pub config: Config,
    pub metadata: Metadata,
    pub gguf_keys: Vec<(String, gguf::Value)>,
    pub derived: Vec<Derived>,
    /// Configs to write beside the usual one, by file name.
    pub other_configs: Vec<(&'static str, Config)>,
    /// What the user must know in order to load the result.
    pub warnings: Vec<Warning>,
}

/// A small tensor generated from the config or from activation scales.
#[derive(Debug)]
pub(crate) struct Derived {
    pub part: TensorEntry,
    /// Empty if calibration writes the values later.
    pub bytes: Vec<u8>,
}

impl Derived {
    /// An F32 vector, with room for at least one value.
    pub fn floats(name: &str, values: &[f32]) -> Self {
        let part = TensorEntry::new(name, Scalar::F32, [values.len().max(1)]);
        Self { part, bytes: bytemuck::cast_slice(values).to_vec() }
    }
}

/// The kind of files that a layout is written to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Container {
    /// safetensors files, which mean nothing without the config beside them.
    Folder,
    /// safetensors files that describe themselves.
    FolderOrFile,
    /// A single self-describing safetensors file.
    File,
    Gguf,
}

/// How to write one layout, and what the engines that load it accept.
pub(crate) trait Writable {
    /// The tensor naming that the layout's engines need. With `None`, tensors keep the source's.
    fn naming(&self) -> Option<Naming> {
        Some(Naming::Transformers)
    }

    fn container(&self) -> Container {
        Container::Folder
    }

    /// Whether the layout was made for this model, and so is its default.
    fn is_usual_for(&self, _config: &Config) -> bool {
        false
    }

    /// The format that the layout's engines run best.
    fn usual_format(&self) -> Format {
        Format::MXFP4
    }

    /// Whether the layout can hold a model in which nothing is quantized.
    fn holds_dense_models(&self) -> bool {
        false
    }

    /// Whether the layout can tell engines to quantize activations.
    fn declares_activations(&self) -> bool {
        false
    }

    /// Whether engines need calibrated input global scales to quantize activations to NVFP4.
    fn needs_input_global_scales(&self) -> bool {
        true
    }

    /// Whether the layout keeps KV cache scales and the source's activation declarations.
    fn carries_activations(&self) -> bool {
        self.declares_activations()
    }

    /// The suffix, in place of `weight`, and the form of an NVFP4 item's input global scales, if
    /// the layout stores them. `exact` is the form that would not round them.
    fn input_global_scale(
        &self,
        _model: &Model,
        _item: &Item,
        _exact: GlobalScaleForm,
    ) -> Option<(&'static str, GlobalScaleForm)> {
        None
    }

    /// The names of the scales of keys and of values, within their attention module.
    fn cache_scales(&self) -> [&'static str; 2] {
        ["k_scale", "v_scale"]
    }

    /// The shape of a tensor that holds one scale.
    fn scalar_shape(&self) -> &'static [usize] {
        &[1]
    }

    fn holds(&self, format: Format) -> bool {
        self.schema(format).is_some()
    }

    /// Whether the layout holds an encoding, which may be a companion of MX.
    fn holds_encoding(&self, encoding: Encoding) -> bool {
        match encoding {
            Encoding::Mx(format) => self.holds(format),
            Encoding::Ggml(_) => self.container() == Container::Gguf,
            Encoding::Fp8(_) => false,
        }
    }

    /// The encodings that a mix may give rows of `len`: those that run fast wherever the layout does.
    fn mixes(&self, _len: usize) -> Vec<Encoding> {
        // NVFP4 and `fp8` have the same sizes and precision.
        let alike = [Format::NVFP4_E5M3.into(), Encoding::Fp8(Fp8Format::Block)];
        let distinct = Encoding::all().filter(|encoding| !alike.contains(encoding));
        distinct.filter(|&encoding| self.holds_encoding(encoding)).collect()
    }

    /// The encoding of the embedding and the head beside linear layers in `linear`, if engines run one.
    fn vocabulary_encoding(&self, _linear: Encoding) -> Option<Encoding> {
        None
    }

    /// The size of the 4-bit file that the engine's own tool makes, if it has one. A model gets that
    /// size by default.
    fn usual_bits(&self) -> Option<UsualBits> {
        None
    }

    /// Whether the layout is for GPU servers. They have an FP8 cache, and they fuse layers and all
    /// experts of an MoE block, which must then share a format.
    fn is_for_servers(&self) -> bool {
        false
    }

    /// Refuses a model that the layout cannot hold, whichever tensors are quantized.
    fn check_model(&self, _model: &Model, _views: &[View]) -> Result<()> {
        Ok(())
    }

    /// The reason, if any, why a tensor cannot be quantized to a format that the layout
    /// [holds](Self::holds).
    fn unsupported_reason(&self, _model: &Model, view: &View, format: Format) -> Option<Reason> {
        self.check_name_and_width(view, format)
    }

    /// Like [`unsupported_reason`](Self::unsupported_reason), for any encoding that the layout holds.
    fn reason_against(&self, model: &Model, view: &View, encoding: Encoding) -> Option<Reason> {
        self.unsupported_reason(model, view, encoding.format()?)
    }

    /// The reason, if any, why a tensor's name, axis or width does not fit the
    /// [schema](Self::schema).
    fn check_name_and_width(&self, view: &View, format: Format) -> Option<Reason> {
        misfit(view, &self.schema(format)?, format.block_len())
    }

    /// Whether a dense tensor may be cast to another float dtype.
    fn takes_any_float(&self, _model: &Model, _view: &View) -> bool {
        true
    }

    /// Renames and rearranges tensors from transformers' naming to what the layout's engines
    /// expect.
    fn arrange(
        &self,
        _model: &Model,
        views: Vec<View>,
        _is_quantized: IsQuantized<'_>,
    ) -> Result<Vec<View>> {
        Ok(views)
    }

    /// The stored tensors to write for an item.
    fn place(&self, _model: &Model, item: &Item) -> Result<Placement> {
        match item.content {
            Content::Dense(dtype) => Ok(item.stored_as(dtype)),
            Content::Ggml(format) => Ok(item.stored_as(format.dtype())),
            Content::Fp8(format) => self.place_fp8(item, format),
            Content::Blocks { format, axis, .. } => self.place_blocks(item, format, axis),
        }
    }

    /// The stored tensors to write for an item quantized along `axis`.
    fn place_blocks(&self, item: &Item, format: Format, axis: usize) -> Result<Placement> {
        let schema = self.schema(format);
        let schema =
            schema.ok_or_else(|| error!(Unsupported, "this layout cannot hold {format}"))?;
        Ok(schema.place(&item.name, &item.shape, axis, self.scalar_shape()))
    }

    /// The stored tensors to write for a matrix in FP8.
    fn place_fp8(&self, _item: &Item, format: Fp8Format) -> Result<Placement> {
        Err(error!(Unsupported, "this layout cannot hold {format}"))
    }

    /// Fills in the quantization config and header metadata that describe the items.
    fn label(&self, _model: &Model, _items: &[Item], _labels: &mut OutputMetadata) -> Result<()> {
        Ok(())
    }

    /// The schema for writing a format, unless the layout overrides [`place`](Self::place).
    fn schema(&self, _format: Format) -> Option<StorageSchema> {
        None
    }
}

/// The reason to keep a tensor dense if it is not an `nn.Linear` weight, for layouts whose engines
/// quantize nothing else.
pub(super) fn unless_linear(view: &View) -> Option<Reason> {
    let is_linear = view.module().is_some()
        && view.shape.len() == 2
        && view.axis == 1
        && !matches!(view.role, Role::Embedding | Role::Convolution);
    (!is_linear).then(|| Reason::of_layout("this layout quantizes only linear layers"))
}

/// The reason, if any, why a tensor lacks the name, the axis or the width that a schema needs.
pub(super) fn misfit(view: &View, schema: &StorageSchema, unit_len: usize) -> Option<Reason> {
    let width = view.shape[view.axis];
    // MoE experts are rearranged later into the form that the layout needs.
    let has_usual_name = matches!(view.role, Role::Expert { .. })
        || view.name.ends_with(schema.dense) && schema.axis(view.shape.len()) == Some(view.axis);
    if !has_usual_name {
        return Some(Reason::of_layout("not a weight that this layout can quantize"));
    }
    let message = || format!("width {width} is not a multiple of {unit_len}, as this layout needs");
    (!width.is_multiple_of(unit_len)).then(|| Reason::new(KeepCode::RaggedRows, message()))
}
