//! What a layout adds to its description, so that it can be written.

use std::path::Path;

use super::item::{Content, Item, Placement};
use super::spelling::Spelling;
use crate::container::{Metadata, Part, gguf};
use crate::error::{Result, error};
use crate::family::{CONFIG_FILE, Config};
use crate::family::{Role, View};
use crate::tensor::Format;

/// What a checkpoint tells an engine to do with the inputs of its quantized layers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activations {
    /// Leave them as they are: only weights are quantized.
    #[default]
    Dense,
    /// Quantize them at run time, to the format of the weights. Only compressed-tensors can say
    /// so, and only for MX formats.
    Dynamic,
}

/// The model that is being written.
#[derive(Clone, Copy, Default)]
pub(crate) struct Model<'a> {
    pub config: Option<&'a Config>,
    pub folder: Option<&'a Path>,
    pub activations: Activations,
}

impl Model<'_> {
    pub fn config(&self) -> Result<&Config> {
        self.config
            .ok_or_else(|| error!(Unsupported, "it needs a model folder with a {CONFIG_FILE}"))
    }
}

/// What tells a loader how to read the tensors.
#[derive(Default)]
pub(crate) struct Labels {
    /// Starts as the source's, without its quantization.
    pub config: Config,
    pub metadata: Metadata,
    pub gguf_keys: Vec<(String, gguf::Value)>,
    /// Small tensors that the layout derives from the config.
    pub derived: Vec<(Part, Vec<f32>)>,
    /// What the user must know in order to load the result.
    pub warnings: Vec<String>,
}

/// The files that a layout lives in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Container {
    /// safetensors files, which mean nothing without the config beside them.
    Folder,
    /// safetensors files that describe themselves.
    FolderOrFile,
    Gguf,
}

pub(crate) trait Writable {
    /// The programs that load the result.
    fn loaded_by(&self) -> &[&str];

    fn container(&self) -> Container {
        Container::Folder
    }

    /// Whether it was made for this model, and so is the one to use unless another is named.
    fn is_usual_for(&self, _config: &Config) -> bool {
        false
    }

    /// Whether it is a home for a model in which nothing is quantized.
    fn holds_dense_models(&self) -> bool {
        false
    }

    /// Whether it can tell engines to quantize activations.
    fn declares_activations(&self) -> bool {
        false
    }

    fn holds(&self, format: Format) -> bool {
        self.spelling(format).is_some()
    }

    /// Whether its engines fuse layers, which must then share a format.
    fn fuses_layers(&self) -> bool {
        false
    }

    /// Refuses a model that it cannot hold, whichever tensors are quantized.
    fn check_model(&self, _model: &Model<'_>, _views: &[View]) -> Result<()> {
        Ok(())
    }

    /// Why it cannot hold a tensor in blocks of a format that it [holds](Self::holds).
    fn objection(&self, _model: &Model<'_>, view: &View, format: Format) -> Option<String> {
        self.spelling(format).and_then(|spelling| misfit(view, &spelling, format.block_len()))
    }

    /// The tensors that its engines expect, made of those of the source.
    fn arrange(&self, _model: &Model<'_>, views: Vec<View>) -> Result<Vec<View>> {
        Ok(views)
    }

    fn place(&self, _model: &Model<'_>, item: &Item) -> Result<Placement> {
        match item.content {
            Content::Plain(dtype) => Ok(Part::new(&item.name, dtype, &*item.shape).into()),
            Content::Blocks { format, axis, .. } => {
                let spelling = self.spelling(format);
                let spelling =
                    spelling.ok_or_else(|| error!(Unsupported, "it cannot hold {format}"))?;
                Ok(spelling.place(&item.name, &item.shape, axis))
            }
        }
    }

    fn label(&self, _model: &Model<'_>, _items: &[Item], _labels: &mut Labels) -> Result<()> {
        Ok(())
    }

    /// How it writes a format, unless it [places](Self::place) blocks in a way of its own.
    fn spelling(&self, _format: Format) -> Option<Spelling> {
        None
    }
}

/// Why a tensor does not have the name, the axis or the width that a spelling needs.
pub(super) fn misfit(view: &View, spelling: &Spelling, unit_len: usize) -> Option<String> {
    let width = view.shape[view.axis];
    if matches!(view.role, Role::Experts(_)) && !view.name.ends_with(spelling.dense) {
        Some("fused experts, which this layout cannot hold".into())
    } else if !view.name.ends_with(spelling.dense)
        || spelling.axis(view.shape.len()) != Some(view.axis)
    {
        Some("not a weight that this layout can hold".into())
    } else if !width.is_multiple_of(unit_len) {
        Some(format!("width {width} is not a multiple of {unit_len}, as this layout needs"))
    } else {
        None
    }
}
