//! Reading NVIDIA ModelOpt checkpoints: `weight`, `weight_scale` and, for NVFP4, the global scale
//! `weight_scale_2`. The config's `quant_algo` names the format.

use super::description::{Description, LayoutHints};
use super::pool::Pool;
use super::schema::StorageSchema;
use crate::checkpoint::decode::tensor_info::TensorInfo;
use crate::tensor::Format;

/// Each format, and the word for it within `quant_algo`.
const ALGORITHMS: [(Format, &str); 3] =
    [(Format::MXFP4, "MXFP4"), (Format::MXFP8_E4M3, "MXFP8"), (Format::NVFP4, "NVFP4")];

pub(super) struct ModelOpt;

impl Description for ModelOpt {
    fn name(&self) -> &'static str {
        "modelopt"
    }

    fn claims(&self, hints: &LayoutHints<'_>, _: &Pool) -> bool {
        let quantization = hints.config.quantization();
        quantization["producer"]["name"] == "modelopt"
            || hints
                .config
                .quant_method()
                .map_or(hints.modelopt.is_some(), |m| m.starts_with("modelopt"))
    }

    fn schemas(&self) -> Vec<StorageSchema> {
        ALGORITHMS.map(|(format, _)| StorageSchema::usual(format)).into()
    }

    fn mixes_in_fp8(&self) -> bool {
        true
    }

    fn agrees_with(&self, hints: &LayoutHints<'_>, tensor: &TensorInfo) -> bool {
        let entry = ALGORITHMS.iter().find(|(format, _)| tensor.format() == Some(*format));
        let Some((_, word)) = entry else { return true };
        let mut stated =
            hints.quantizations().filter_map(|settings| settings["quant_algo"].as_str());
        stated.all(|algorithm| algorithm.contains(word) || algorithm == "MIXED_PRECISION")
    }

    fn declared(&self, hints: &LayoutHints<'_>, _: &str) -> Vec<Format> {
        let algorithms: Vec<_> =
            hints.quantizations().filter_map(|settings| settings["quant_algo"].as_str()).collect();
        let is_named = |word: &str| algorithms.iter().any(|algorithm| algorithm.contains(word));
        ALGORITHMS.iter().filter(|(_, word)| is_named(word)).map(|(format, _)| *format).collect()
    }
}
