//! The fields of a [catalog](super::catalog) entry, and the lookup of a config's family by its
//! `model_type`.

use super::Config;
use super::catalog::{FAMILIES, UNKNOWN};
use super::decoder::Decoder;
use super::experts::ExpertForm;
use super::mlx::MlxLoader;

/// Substring replacements in tensor names: (as checkpoints store it, as an engine names it).
pub(crate) type Renames = &'static [(&'static str, &'static str)];

/// A model family: its config defaults, its tensor conventions, and the engines that load it.
#[derive(Debug)]
pub(crate) struct Family {
    /// The `model_type` values. A multimodal family lists that of its language model too.
    pub model_types: &'static [&'static str],
    /// transformers' defaults for the keys that a config omits, as a JSON object.
    pub defaults: &'static str,
    /// The module of the output head.
    pub head: &'static str,
    /// The form in which published checkpoints store MoE experts.
    pub experts: ExpertForm,
    /// The modules that transformers renames within a layer as it loads them.
    pub renames: Renames,
    pub transformers: Option<Transformers>,
    pub vllm: Option<Vllm>,
    pub sglang: Option<Sglang>,
    pub mlx: Option<MlxLoader>,
    pub decoder: Option<Decoder>,
}

/// How transformers loads a checkpoint with quantized linear layers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Transformers {
    /// The model's weight initializer accesses dense weights, so it must dequantize on load.
    pub must_dequantize: bool,
    pub split_experts: SplitExperts,
    /// Whether it loads a checkpoint that has scales for the KV cache.
    pub takes_cache_scales: bool,
}

/// What transformers does with experts that are stored one by one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SplitExperts {
    /// transformers dequantizes them and fuses them into one tensor, with a dedicated routine.
    Joined,
    /// The experts stay separate linear layers, and transformers accepts no other form.
    Linear,
    /// transformers does not load them.
    Missed,
}

/// How vLLM loads a family.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Vllm {
    /// The modules that vLLM looks up in a quantization config under another name.
    pub renames: Renames,
    /// Whether vLLM loads quantized experts that are stored one by one.
    pub takes_split_experts: bool,
    /// Whether vLLM loads dense experts [fused](ExpertForm::FUSED), as well as in the published form.
    pub takes_fused_experts: bool,
    /// Whether the model passes the quantization config on to its output head.
    pub takes_head: bool,
    /// Whether it loads a checkpoint that has scales for the KV cache.
    pub takes_cache_scales: bool,
    /// Whether it finds modules by their stored names, which is all that the vendors' configs have.
    pub keeps_module_names: bool,
}

/// How SGLang loads a family. It skips what it has no place for, without an error.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sglang {
    /// The modules that it looks up in a quantization config only under their fused names.
    pub renames: Renames,
    pub takes_head: bool,
    /// The names under which it finds the scale of an attention's cached keys.
    pub cache_scales: &'static [&'static str],
    /// Whether it finds MXFP4 experts under the names of compressed-tensors.
    pub takes_packed_experts: bool,
}

impl Family {
    /// The family of a config. A model type outside the catalog gets the general name rules, and no
    /// engine.
    pub fn of(config: &Config) -> &'static Self {
        let outer = config.model_type();
        let inner = config.text_model_type();
        // `AutoConfig` does the same.
        let outer =
            if outer == "mistral" && config.has("layer_types") { "ministral" } else { outer };
        match Self::named(outer) {
            Some(family) if inner.is_empty() || Self::named(inner).is_some() => family,
            _ => &UNKNOWN,
        }
    }

    /// The family of the language model, which a multimodal family may leave open.
    pub fn of_text(config: &Config) -> &'static Self {
        let outer = Self::of(config);
        Self::named(config.text_model_type())
            .filter(|_| outer.is_known() && config.is_multimodal())
            .unwrap_or(outer)
    }

    fn named(model_type: &str) -> Option<&'static Self> {
        FAMILIES.iter().find(|family| family.model_types.contains(&model_type))
    }

    pub fn split_experts(&self) -> Option<SplitExperts> {
        self.transformers.map(|transformers| transformers.split_experts)
    }

    pub fn is_known(&self) -> bool {
        !self.model_types.is_empty()
    }

    /// Whether the config ties the output head to the embedding, even if a head is stored.
    pub fn ties_head(config: &Config) -> bool {
        Self::settings(config).get("tie_word_embeddings") == true
    }

    /// The settings of a config's language model as transformers sees them: with its defaults, and
    /// without the keys that it reads only for other families.
    pub fn settings(config: &Config) -> Config {
        let mut keys = config.text().into_map();
        let ignored = Self::ignored_keys(config);
        keys.retain(|key, value| {
            !(ignored.contains(&&**key) || key == "rope_parameters" && value.is_null())
        });
        Config::from(keys).with_defaults(Self::of_text(config).defaults)
    }

    /// The keys in a config that transformers reads for other families, but ignores in this one.
    pub fn ignored_keys(config: &Config) -> Vec<&'static str> {
        let Some(decoder) = &Self::of_text(config).decoder else { return Vec::new() };
        let optional =
            FAMILIES.iter().flat_map(|family| &family.decoder).flat_map(Decoder::specific_keys);
        optional.filter(|key| config.in_text(key).is_some() && !decoder.reads_key(key)).collect()
    }
}

/// A stored tensor name, as the engine has it.
pub(super) fn rename(name: &str, renames: Renames) -> String {
    renames.iter().fold(name.to_owned(), |name, (stored, theirs)| name.replace(stored, theirs))
}

/// The inverse of [`rename`].
pub(crate) fn rename_back(name: &str, renames: Renames) -> String {
    renames.iter().fold(name.to_owned(), |name, (stored, theirs)| name.replace(theirs, stored))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::path::Path;

    use super::*;

    #[test]
    fn the_catalog_has_each_model_type_once_and_its_json_is_well_formed() {
        let mut seen = HashSet::new();
        for family in FAMILIES {
            for name in family.model_types {
                assert!(seen.insert(name), "`{name}` is in two entries of the catalog");
            }
            let of_mlx = family.mlx.into_iter().flat_map(|mlx| [mlx.needs, mlx.assumes]);
            for text in of_mlx.chain([family.defaults]) {
                assert!(serde_json::from_str::<serde_json::Map<_, _>>(text).is_ok(), "{text}");
            }
        }
    }

    /// Decoders that never stand alone are compared with an equivalent model in the evaluation
    /// tests.
    #[test]
    fn every_decoder_has_a_tiny_model_that_pins_its_logits() {
        let stands_alone =
            |family: &&Family| family.decoder.as_ref().is_some_and(|decoder| decoder.stands_alone);
        for name in FAMILIES.iter().filter(stands_alone).map(|family| family.model_types[0]) {
            let folder = Path::new("fixtures/models").join(name);
            assert!(folder.exists(), "add `{name}` to scripts/make_fixtures/models.py");
        }
    }
}
