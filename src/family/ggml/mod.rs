//! llama.cpp's conventions for each family: architecture names, GGUF metadata and tensor names.
//! Used to write a transformers model as GGUF, and to restore one from GGUF.

mod names;
mod restore;
mod settings;

pub(crate) use names::{arrange, is_matmul_weight, restore_names};
pub(crate) use restore::restore_config;
pub(crate) use settings::Settings;

use std::ops::Deref;

use super::catalog::FAMILIES;
use super::decoder::{Decoder, Module};
use super::{Architecture, Config, Family};
use crate::error::Result;

/// One of llama.cpp's architectures.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ggml {
    pub architecture: &'static str,
    /// llama.cpp's RoPE pairs adjacent channels, where transformers pairs the two halves of a head,
    /// so the rows of Q and K are permuted.
    pub rotates_neighbours: bool,
    /// Name prefixes of the modules that may have a bias.
    pub biases: &'static [&'static str],
    pub head: Head,
    /// llama.cpp applies a sliding window.
    pub has_sliding_window: bool,
    pub rope_tables: RopeTables,
    /// The value of YaRN's `truncate` to assume for a GGUF that does not state it.
    pub truncates_yarn: bool,
    /// llama.cpp assumes that heads * head_dim = hidden_size.
    pub has_square_queries: bool,
    /// llama.cpp applies the `.scale` tensor (NVFP4's global scale) beside a weight. Up to build
    /// 9222 at least, the other architectures load that tensor and ignore it.
    pub applies_scales: bool,
    /// llama.cpp takes apart the gate and up projections that transformers fuses, as in Granite 4.
    pub splits_gate_and_up: bool,
    /// The layer count of Gemma 27B, for which llama.cpp scales attention by 1/sqrt(hidden/heads),
    /// not 1/sqrt(head_dim).
    pub layers_of_gemma_27b: Option<usize>,
    /// The config values that llama.cpp hard-codes, having no GGUF key for them, as a JSON object.
    pub assumes: &'static str,
}

/// Whether the output head has a tensor of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Head {
    Optional,
    Always,
    Never,
}

/// The tensors of RoPE frequency factors (`rope_freqs`, `rope_factors_*`) that llama.cpp reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RopeTables {
    None,
    /// One list, or one for short and one for long contexts.
    Any,
    /// Only the short and long lists (LongRoPE), which may cover part of a head.
    ShortAndLong,
}

/// The architecture of a model that llama.cpp runs.
struct GgmlModel {
    architecture: Architecture,
    ggml: &'static Ggml,
}

impl GgmlModel {
    fn new(config: &Config) -> Result<Self> {
        let ggml = Family::of_text(config)
            .ggml()
            .ok_or_else(|| Family::refusal(config, supports_gguf, "cannot be written as GGUF"))?;
        Ok(Self { architecture: Architecture::new(config)?, ggml })
    }

    /// The modules of a layer. llama.cpp has no dense layers among a mixture's, but Granite 4 may have
    /// no experts at all.
    fn layer_modules(&self) -> impl Iterator<Item = &'static Module> + use<> {
        let is_dense = self.ggml.splits_gate_and_up && self.mixture.experts == 0;
        self.decoder
            .dense_layer
            .filter(|_| is_dense)
            .unwrap_or(self.decoder.layer)
            .iter()
            .copied()
            .flatten()
    }
}

impl Deref for GgmlModel {
    type Target = Architecture;

    fn deref(&self) -> &Architecture {
        &self.architecture
    }
}

fn supports_gguf(decoder: &Decoder) -> bool {
    decoder.ggml.is_some()
}

/// The families that llama.cpp runs as one architecture.
pub(crate) fn families(architecture: &str) -> impl Iterator<Item = &'static Family> {
    FAMILIES
        .iter()
        .filter(move |family| family.ggml().is_some_and(|ggml| ggml.architecture == architecture))
}

/// Whether llama.cpp multiplies a module's product by its `.scale` tensor, before any bias.
pub(crate) fn applies_scale(architecture: &str, module: &str, has_bias: bool) -> bool {
    // llama.cpp scales the biases of an MLP too.
    families(architecture).find_map(Family::ggml).is_some_and(|ggml| ggml.applies_scales)
        && !(has_bias && module.contains(".ffn_"))
}
