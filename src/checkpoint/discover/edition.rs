//! One model's weights may be in a folder several times: as variants such as `.fp16`, and pickled.

/// What the names of such files start with.
const STEMS: [&str; 4] = ["model", "pytorch_model", "diffusion_pytorch_model", "adapter_model"];
/// From the most precise to the least. Any other word may name weights of their own.
const VARIANTS: [&str; 6] = ["fp32", "ema", "non_ema", "fp16", "bf16", "fp8"];

/// The files of the weights in one form, with their index. The least is the one to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Edition {
    is_pickled: bool,
    /// Its position among the [`VARIANTS`].
    variant: Option<usize>,
}

impl Edition {
    /// That of a file, if it is named as libraries name weights and their index.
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

    /// The one to read, of those whose weights are among these names.
    pub fn best(names: impl IntoIterator<Item = impl AsRef<str>>) -> Option<Self> {
        let of_weights = |name: &str| Self::of(name).filter(|_| !is_index(name));
        names.into_iter().filter_map(|name| of_weights(name.as_ref())).min()
    }
}

pub(crate) fn is_index(name: &str) -> bool {
    name.contains(".index.") && name.ends_with(".json")
}

/// The name that a file of weights, or an index, has where it is no variant.
pub(crate) fn without_variant(name: &str) -> String {
    match Edition::of(name).and_then(|edition| edition.variant) {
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
            assert!(Edition::of(plain).unwrap() < Edition::of(name).unwrap());
        }
        for other in ["model.mtp.safetensors", "model_index.json", "model.onnx", "model.json"] {
            assert_eq!(Edition::of(other), None);
        }
    }
}
