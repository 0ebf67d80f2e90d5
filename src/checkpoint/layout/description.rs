//! What a layout says about itself, so that it can be detected and read.

use std::panic::RefUnwindSafe;

use serde_json::Value;

use super::activations::ActivationScales;
use super::pool::Pool;
use super::schema::StorageSchema;
use super::writable::Writable;
use crate::checkpoint::decode::tensor_info::TensorInfo;
use crate::container::Metadata;
use crate::error::Result;
use crate::family::Config;
use crate::tensor::Format;

/// What a checkpoint offers beside its tensors.
pub(crate) struct Evidence<'a> {
    pub config: &'a Config,
    pub modelopt: Option<&'a Config>,
    pub metadata: &'a Metadata,
    pub is_gguf: bool,
}

impl Evidence<'_> {
    pub fn is_declared(&self) -> bool {
        self.quantizations().next().is_some()
    }

    /// The settings of the quantization, from each file that has any.
    pub fn quantizations(&self) -> impl Iterator<Item = &Value> {
        let configs = [self.config].into_iter().chain(self.modelopt);
        configs.map(Config::quantization).filter(|settings| !settings.is_null())
    }
}

pub(crate) trait Description: Sync + RefUnwindSafe {
    fn name(&self) -> &'static str;

    /// Whether a checkpoint is in this layout, given that no earlier layout claimed it.
    fn claims(&self, evidence: &Evidence<'_>, pool: &Pool) -> bool;

    /// The ways in which it stores a block-scaled tensor.
    fn schemas(&self) -> Vec<StorageSchema> {
        Vec::new()
    }

    /// The first of them that is for a format.
    fn schema_of(&self, format: Format) -> Option<StorageSchema> {
        self.schemas().into_iter().find(|schema| schema.format == format)
    }

    /// The formats that the config allows for a tensor; none if it is silent.
    fn declared(&self, _evidence: &Evidence<'_>, _name: &str) -> Vec<Format> {
        Vec::new()
    }

    /// Whether the config describes a tensor in blocks as it is stored, beyond what reading needs.
    fn agrees_with(&self, _evidence: &Evidence<'_>, _tensor: &TensorInfo) -> bool {
        true
    }

    /// Groups the stored tensors that it understands.
    fn gather(&self, evidence: &Evidence<'_>, pool: &mut Pool) -> Result<()> {
        pool.gather(&self.schemas(), |name| self.declared(evidence, name))
    }

    /// Whether its files may hold plain FP8 layers, whose float scales multiply.
    fn mixes_in_fp8(&self) -> bool {
        false
    }

    /// What it declares of activations; `None` if no tensor is to be taken for their scale.
    fn activations(&self, evidence: &Evidence<'_>) -> Option<ActivationScales> {
        Some(ActivationScales::declared(evidence))
    }

    /// Whether a key in the header describes the layout, and so must not outlive it.
    fn owns_metadata(&self, _key: &str, _text: &str) -> bool {
        false
    }

    fn writable(&self) -> Option<&dyn Writable> {
        None
    }
}
