//! The file names that transformers, diffusers, PEFT and others use for a model's weights and
//! configs, including shard names and weight variants such as `model.fp16.safetensors`.

use std::path::{Path, PathBuf};

use super::paths::{file_name, has_extension};
use crate::container::pickle;

pub(crate) const ADAPTER_CONFIG_FILE: &str = "adapter_config.json";
pub(crate) const ADAPTER_STEM: &str = "adapter_model";
pub(crate) const CARD_FILE: &str = "README.md";
pub(crate) const GENERATION_FILE: &str = "generation_config.json";
/// Older exports of ModelOpt describe their quantization only in this file.
pub(crate) const MODELOPT_CONFIG_FILE: &str = "hf_quant_config.json";
/// sentence-transformers' list of modules.
pub(crate) const MODULES_FILE: &str = "modules.json";
/// diffusers' list of components.
pub(crate) const PIPELINE_FILE: &str = "model_index.json";
pub(crate) const TOKENIZER_FILE: &str = "tokenizer.json";
pub(crate) const TOKENIZER_SETTINGS_FILE: &str = "tokenizer_config.json";
/// The limit on a tokenizer's file, in bytes.
pub(crate) const MAX_TOKENIZER: u64 = 200 << 20;

const EXTENSION: &str = ".safetensors";

/// The stem of safetensors file names, such as `model` in `model-00001-of-00002.safetensors`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stem(&'static str);

impl Stem {
    pub const TRANSFORMERS: Self = Self("model");
    pub const DIFFUSERS: Self = Self("diffusion_pytorch_model");
    /// The known stems. If a folder has several, the first one counts.
    const ALL: [Self; 4] =
        [Self::TRANSFORMERS, Self::DIFFUSERS, Self("open_clip_model"), Self("consolidated")];

    /// The stem of the weight files among `paths`, variants such as `.fp16` included.
    pub fn among(paths: &[PathBuf]) -> Option<Self> {
        let is_weights =
            |stem: Self, name: String| name.starts_with(stem.0) && name.ends_with(EXTENSION);
        let is_used = |&stem: &Self| paths.iter().any(|path| is_weights(stem, file_name(path)));
        Self::ALL.into_iter().find(is_used)
    }

    /// The stem to use when the weights of these files are written to an output.
    pub fn for_output(paths: &[PathBuf]) -> Self {
        let is_of_diffusers = |path: &PathBuf| file_name(path).starts_with(Self::DIFFUSERS.0);
        let of_pickles = paths.iter().any(is_of_diffusers).then_some(Self::DIFFUSERS);
        Self::among(paths).or(of_pickles).unwrap_or_default()
    }

    /// Whether `name` is this stem's single file, one of its shards, or its index.
    pub fn names(self, name: &str) -> bool {
        let is_number = |text: &str| text.parse::<u32>().is_ok();
        let numbers = || name.strip_prefix(self.0)?.strip_prefix('-')?.strip_suffix(EXTENSION);
        let numbers = numbers().and_then(|numbers| numbers.split_once("-of-"));
        numbers.is_some_and(|(number, count)| is_number(number) && is_number(count))
            || name == self.file()
            || name == self.index()
    }

    pub fn file(self) -> String {
        format!("{}{EXTENSION}", self.0)
    }

    /// The file name of a shard. `number` counts from 1.
    pub fn shard(self, number: usize, count: usize) -> String {
        match count {
            1 => self.file(),
            _ => format!("{}-{number:05}-of-{count:05}{EXTENSION}", self.0),
        }
    }

    pub fn index(self) -> String {
        format!("{}.index.json", self.file())
    }
}

impl Default for Stem {
    fn default() -> Self {
        Self::TRANSFORMERS
    }
}

/// The stems of the weight files that may have variants.
const STEMS: [&str; 4] = ["model", "pytorch_model", "diffusion_pytorch_model", ADAPTER_STEM];
/// Variant names, most precise first. Any other word may name different weights.
const VARIANTS: [&str; 6] = ["fp32", "ema", "non_ema", "fp16", "bf16", "fp8"];

/// One saved form of the weights: safetensors or pickle, and a variant such as `fp16`. The one that
/// sorts first is preferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct WeightVariant {
    is_pickled: bool,
    /// The position in [`VARIANTS`]; `None` if the name has no variant.
    variant: Option<usize>,
}

impl WeightVariant {
    /// The variant of a file, if it is named as libraries name weights or their index.
    pub fn of(name: &str) -> Option<Self> {
        let rest = STEMS.iter().find_map(|stem| name.strip_prefix(stem))?;
        let mut is_pickled = None;
        let mut variant = None;
        for word in rest.strip_prefix(['.', '-'])?.split(['.', '-']) {
            match word {
                "safetensors" | "bin" => is_pickled = Some(word == "bin"),
                "of" | "index" | "json" => {}
                _ if word.parse::<u32>().is_ok() => {}
                _ => variant = Some(VARIANTS.iter().position(|&known| known == word)?),
            }
        }
        Some(Self { is_pickled: is_pickled?, variant })
    }

    /// The preferred variant among the weight files in `names`.
    pub fn best(names: impl IntoIterator<Item = impl AsRef<str>>) -> Option<Self> {
        let of_weights = |name: &str| Self::of(name).filter(|_| !is_index(name));
        names.into_iter().filter_map(|name| of_weights(name.as_ref())).min()
    }
}

/// Whether a file, by its name, repeats the weights under other tensor names or is a stale shard.
pub(crate) fn is_named_as_copy(name: &str) -> bool {
    [
        "consolidated",
        "model-0",
        "model.safetensors",
        "model.fp",
        "model.bin",
        "model.pt",
        "pytorch_model",
        "diffusion_pytorch_model.bin",
    ]
    .iter()
    .any(|start| name.starts_with(start))
}

pub(crate) fn has_pickle_extension(path: &Path) -> bool {
    pickle::EXTENSIONS.iter().any(|extension| has_extension(path, extension))
}

pub(crate) fn is_of_adapter(path: &Path) -> bool {
    file_name(path).starts_with(ADAPTER_STEM)
}

pub(crate) fn is_index(name: &str) -> bool {
    name.contains(".index.") && name.ends_with(".json")
}

/// The name of a weight file or index with its variant, such as `.fp16`, removed.
pub(crate) fn without_variant(name: &str) -> String {
    match WeightVariant::of(name).and_then(|variant| variant.variant) {
        Some(variant) => name.replacen(&format!(".{}", VARIANTS[variant]), "", 1),
        None => name.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variant_is_found_wherever_libraries_put_it() {
        for (name, plain) in [
            ("model.fp16.safetensors", "model.safetensors"),
            ("model.fp16-00001-of-00002.safetensors", "model-00001-of-00002.safetensors"),
            ("model-00001-of-00002.bf16.safetensors", "model-00001-of-00002.safetensors"),
            ("model.safetensors.index.fp16.json", "model.safetensors.index.json"),
            ("diffusion_pytorch_model.non_ema.bin", "diffusion_pytorch_model.bin"),
        ] {
            assert_eq!(without_variant(name), plain);
            assert!(WeightVariant::of(plain).unwrap() < WeightVariant::of(name).unwrap());
        }
        for other in ["model.mtp.safetensors", "model_index.json", "model.onnx", "model.json"] {
            assert_eq!(WeightVariant::of(other), None);
        }
    }
}
