//! Everything about a model that a layout needs to write it, apart from the tensors: its config,
//! metadata, GGUF keys and activation scales. `read::model` builds it from the source checkpoint.

use std::collections::HashSet;

use super::activations::CarriedScales;
use super::writable::Activations;
use crate::checkpoint::discover::names::Stem;
use crate::container;
use crate::container::Metadata;
use crate::encoding::Encoding;
use crate::error::{Result, error};
use crate::family::diffusion::is_of_diffusers;
use crate::family::{CONFIG_FILE, Config, ExpertForm, Family};
use crate::tensor::Format;
use crate::warning::Warning;

/// The library whose tensor names and tensor arrangement a model follows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Naming {
    #[default]
    Transformers,
    Mlx,
    Gguf,
}

#[derive(Clone, Debug)]
pub(crate) struct TextFile {
    pub name: &'static str,
    pub text: String,
}

/// A model's config and metadata, on their way from the source checkpoint to the output.
#[derive(Debug, Default)]
pub(crate) struct Model {
    pub config: Option<Config>,

    /// The sentence-transformers class that loads the model, if that library saved it.
    pub sentence_class: Option<&'static str>,
    /// The stem of the weight files' names.
    pub stem: Stem,
    /// The components of a diffusers pipeline, in tensor order. Their names prefix the tensor
    /// names.
    pub components: Vec<NamedModel>,

    pub activations: Activations,
    pub scales: CarriedScales,
    /// The weights whose input activations the source keeps dense.
    pub dense_inputs: HashSet<String>,
    pub naming: Naming,
    /// The source's safetensors metadata, without the keys of its layout.
    pub metadata: Metadata,
    /// All GGUF metadata of a GGUF source, while its tensors keep llama.cpp's names.
    pub gguf_keys: Option<Vec<(String, container::gguf::Value)>>,
    /// All GGUF metadata of a GGUF source, once its tensors have transformers' names again.
    pub restored_keys: Option<Config>,
    /// Metadata for a new GGUF that does not follow from the config, such as the tokenizer.
    pub extra_gguf_keys: Vec<(String, container::gguf::Value)>,
    /// The original form of the MoE experts, if the model family does not imply it.
    pub first_form: Option<ExpertForm>,
    /// Files other than the config that were generated from GGUF metadata.
    pub files: Vec<TextFile>,
    pub warnings: Vec<Warning>,
}

#[derive(Debug)]
pub(crate) struct NamedModel {
    pub name: String,
    pub model: Model,
}

impl Model {
    pub fn config(&self) -> Result<&Config> {
        self.config.as_ref().ok_or_else(|| {
            error!(Unsupported, "the source must be a model folder with a {CONFIG_FILE}")
        })
    }

    pub fn is_of_diffusers(&self) -> bool {
        !self.components.is_empty() || self.config.as_ref().is_some_and(is_of_diffusers)
    }

    /// Sets the dtype in the model's and its components' configs, wherever one is stated.
    pub fn set_dtype(&mut self, dtype: &str) {
        self.config.iter_mut().for_each(|config| config.set_dtype(dtype));
        self.components.iter_mut().for_each(|component| component.model.set_dtype(dtype));
    }

    /// Whether the output tells engines to round the inputs of layers in this encoding.
    pub fn rounds_inputs(&self, encoding: Encoding) -> bool {
        self.activations == Activations::Dynamic
            || encoding.fp8().is_some()
            || encoding == Format::NVFP4 && !self.scales.input_global_scales.is_empty()
    }

    pub fn published_form(&self) -> ExpertForm {
        self.config
            .as_ref()
            .map_or(ExpertForm::ONE_BY_ONE, |config| Family::of_text(config).experts)
    }
}

impl Naming {
    pub fn owner(self) -> &'static str {
        match self {
            Self::Transformers => "transformers",
            Self::Mlx => "mlx-lm",
            Self::Gguf => "GGUF",
        }
    }
}
