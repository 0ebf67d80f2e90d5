//! A model as llama.cpp has it.

mod names;
mod restore;
mod settings;

pub(crate) use names::{arrange, is_multiplied, restore_names};
pub(crate) use restore::restore_config;
pub(crate) use settings::Settings;

use std::ops::Deref;

use super::catalog::FAMILIES;
use super::decoder::Decoder;
use super::{Architecture, Config, Family};
use crate::error::Result;

/// One of llama.cpp's architectures.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ggml {
    pub architecture: &'static str,
    /// It rotates neighbouring channels of a head, where transformers rotates its halves.
    pub rotates_neighbours: bool,
    /// The starts of the names of the modules that may have a bias.
    pub biases: &'static [&'static str],
    pub head: Head,
    /// It applies a sliding window.
    pub has_windows: bool,
    pub rope_tables: RopeTables,
    /// What YaRN's `truncate` was in the original of a file that does not say.
    pub truncates_yarn: bool,
    /// It takes the queries to be as long as the residual stream.
    pub has_square_queries: bool,
    /// It applies the `.scale` tensor beside a weight. Up to build 9222 at least, the other
    /// architectures load that tensor and pass it over.
    pub applies_scales: bool,
    /// With this many layers, it scales scores by the stream's share for a head, not by its length.
    pub depth_with_stream_scale: Option<usize>,
    /// The settings that it has no key for, as a JSON object.
    pub assumes: &'static str,
}

/// Whether the output head has a tensor of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Head {
    Optional,
    Always,
    Never,
}

/// The tensors with a stretch for each rotated pair that it reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RopeTables {
    None,
    /// One list, or one for short and one for long contexts.
    Any,
    /// Only the latter, which may be for part of a head.
    ShortAndLong,
}

/// The architecture of a model that llama.cpp runs.
struct Hosted {
    architecture: Architecture,
    ggml: &'static Ggml,
}

impl Hosted {
    fn new(config: &Config) -> Result<Self> {
        let ggml = Family::of_text(config)
            .ggml()
            .ok_or_else(|| Family::refusal(config, is_hosted, "are written as GGUF"))?;
        Ok(Self { architecture: Architecture::new(config)?, ggml })
    }
}

impl Deref for Hosted {
    type Target = Architecture;

    fn deref(&self) -> &Architecture {
        &self.architecture
    }
}

fn is_hosted(decoder: &Decoder) -> bool {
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
    // It scales the biases of an MLP too.
    families(architecture).find_map(Family::ggml).is_some_and(|ggml| ggml.applies_scales)
        && !(has_bias && module.contains(".ffn_"))
}
