//! The [`Description`] trait, which every layout implements so that it can be detected and read
//! when a checkpoint is opened. [`Writable`] adds what writing needs.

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

/// The configs and header metadata from which a checkpoint's layout is detected.
pub(crate) struct LayoutHints<'a> {
    pub config: &'a Config,
    pub modelopt: Option<&'a Config>,
    pub metadata: &'a Metadata,
    pub is_gguf: bool,
}

impl LayoutHints<'_> {
    /// Whether the checkpoint has a quantization config.
    pub fn is_declared(&self) -> bool {
        self.quantizations().next().is_some()
    }

    /// The quantization config of each config file that has one.
    pub fn quantizations(&self) -> impl Iterator<Item = &Value> {
        let configs = [self.config].into_iter().chain(self.modelopt);
        configs.map(Config::quantization).filter(|settings| !settings.is_null())
    }
}

/// How to detect one layout and group its stored tensors.
pub(crate) trait Description: Sync + RefUnwindSafe {
    fn name(&self) -> &'static str;

    /// Whether a checkpoint is in this layout, given that no earlier layout claimed it.
    fn claims(&self, hints: &LayoutHints<'_>, pool: &Pool) -> bool;

    /// The layout's schemas: its tensor names and dtypes for each format.
    fn schemas(&self) -> Vec<StorageSchema> {
        Vec::new()
    }

    /// The first of the layout's schemas for a format.
    fn schema_of(&self, format: Format) -> Option<StorageSchema> {
        self.schemas().into_iter().find(|schema| schema.format == format)
    }

    /// The formats that the config allows for a tensor; empty if it does not say.
    fn declared(&self, _evidence: &LayoutHints<'_>, _name: &str) -> Vec<Format> {
        Vec::new()
    }

    /// Whether the config matches a quantized tensor, in details that reading does not need.
    fn agrees_with(&self, _evidence: &LayoutHints<'_>, _tensor: &TensorInfo) -> bool {
        true
    }

    /// Groups the stored codes and scales that the layout recognizes into logical tensors.
    fn gather(&self, hints: &LayoutHints<'_>, pool: &mut Pool) -> Result<()> {
        pool.gather(&self.schemas(), |name| self.declared(hints, name))
    }

    /// Whether the layout may also hold plain FP8 layers, whose float scales multiply.
    fn mixes_in_fp8(&self) -> bool {
        false
    }

    /// The declared activation quantization; `None` if no tensor is to be read as an activation
    /// scale.
    fn activations(&self, hints: &LayoutHints<'_>) -> Option<ActivationScales> {
        Some(ActivationScales::declared(hints))
    }

    /// Whether a metadata key describes the layout, and so must not be copied to another layout.
    fn owns_metadata(&self, _key: &str, _text: &str) -> bool {
        false
    }

    fn writable(&self) -> Option<&dyn Writable> {
        None
    }
}
