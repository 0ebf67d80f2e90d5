//! The model that is being written, apart from its tensors.

use std::collections::HashSet;

use super::activations::CarriedScales;
use super::writable::Activations;
use crate::checkpoint::discover::names::Stem;
use crate::container;
use crate::container::Metadata;
use crate::error::{Result, error};
use crate::family::diffusion::is_of_diffusers;
use crate::family::{CONFIG_FILE, Config, Family, Form};
use crate::warning::Warning;

/// Whose names and forms tensors have.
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

#[derive(Debug, Default)]
pub(crate) struct Model {
    pub config: Option<Config>,

    /// The class of sentence-transformers that loads it, if that library saved it.
    pub sentence_class: Option<&'static str>,
    /// What the files of its weights are called.
    pub stem: Stem,
    /// The models of a pipeline, in the order of their tensors, which go by their names.
    pub components: Vec<NamedModel>,

    pub activations: Activations,
    pub scales: CarriedScales,
    /// The weights whose inputs the source keeps from being quantized.
    pub wide_inputs: HashSet<String>,
    pub naming: Naming,
    /// What the source's safetensors headers hold that is not its layout's own.
    pub metadata: Metadata,
    /// All keys of a source that is, and stays, a GGUF.
    pub gguf_keys: Option<Vec<(String, container::gguf::Value)>>,
    /// All keys of a source that was a GGUF, once its tensors have transformers' names again.
    pub restored_keys: Option<Config>,
    /// The keys of a new GGUF that do not follow from the config, such as its tokenizer.
    pub extra_gguf_keys: Vec<(String, container::gguf::Value)>,
    /// The form that the experts first had, if their family does not imply it.
    pub first_form: Option<Form>,
    /// What was made of a GGUF's keys beside the config.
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
        self.config
            .as_ref()
            .ok_or_else(|| error!(Unsupported, "it needs a model folder with a {CONFIG_FILE}"))
    }

    pub fn is_of_diffusers(&self) -> bool {
        !self.components.is_empty() || self.config.as_ref().is_some_and(is_of_diffusers)
    }

    /// Has its configs name this type, where they name any.
    pub fn set_dtype(&mut self, dtype: &str) {
        self.config.iter_mut().for_each(|config| config.set_dtype(dtype));
        self.components.iter_mut().for_each(|component| component.model.set_dtype(dtype));
    }

    pub fn published_form(&self) -> Form {
        self.config.as_ref().map_or(Form::ONE_BY_ONE, |config| Family::of_text(config).experts)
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
