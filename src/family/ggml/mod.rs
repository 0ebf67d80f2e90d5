//! llama.cpp's conventions: architectures, GGUF metadata and tensor names. Used to write a
//! transformers model as GGUF, and to restore one from GGUF.
//!
//! A family is one [`Ggml`] in `families`, which needs no forward pass of ours.

mod families;
mod keys;
mod names;
mod operations;
mod parts;
mod restore;
mod rules;
mod settings;
mod vision;

pub(crate) use names::{arrange, is_matmul_weight, restore_names, stays_dense};
pub(crate) use restore::restore_config;
pub(crate) use settings::Settings;
pub(crate) use vision::Eyes;

use self::families::ALL;
use self::keys::Key;
use self::rules::Names;
use super::description::Renames;
use super::{Architecture, CONFIG_FILE, Config, Family};
use crate::error::{Error, Result, ensure, error};

/// llama.cpp's limit.
const MAX_LAYERS: usize = 512;
const OTHER_WAY: &str = "make a BF16 GGUF with llama.cpp's `convert_hf_to_gguf.py --outtype bf16`, \
    and quantize that with Recipe::importance_matrix, from llama-imatrix";

/// How llama.cpp holds a family of transformers.
pub(crate) struct Ggml {
    pub architecture: &'static str,
    /// The first is what a GGUF is restored as, with `class`.
    model_types: &'static [&'static str],
    class: &'static str,
    /// Tells the configs of this entry from those of later ones with the same model type.
    takes: fn(&Config) -> bool,
    /// The keys that tell its GGUFs from those of other entries with the same architecture.
    marks: &'static [&'static str],

    names: Names,
    /// Where the layer for multi-token prediction (MTP) is stored, if llama.cpp takes one: prefixes
    /// of its tensors, each with what stands for it in the layer after the last.
    mtp: Option<Renames>,
    head: Head,
    /// llama.cpp's converter leaves the gate and up projections of experts in one tensor.
    fuses_experts: bool,
    fusions: &'static [Fusion],
    /// llama.cpp applies the `.scale` tensor (NVFP4's global scale) beside a weight. Up to build
    /// 9222 at least, the other architectures load that tensor and ignore it.
    applies_scales: bool,

    /// transformers' defaults, beyond those of the [`Family`], as a JSON object.
    defaults: &'static str,
    /// The config values that llama.cpp hard-codes, having no GGUF key for them, as a JSON object.
    assumes: &'static str,
    /// The keys that are copies of the config's, beside those that every family has.
    keys: &'static [&'static [Key]],
    rope: RopeTables,
    /// The config may have RoPE turn only a part of each head.
    rotates_part: bool,
    /// llama.cpp assumes that heads * head_dim = hidden_size.
    has_square_queries: bool,
    /// Whether llama.cpp applies a sliding window.
    slides: bool,
    /// Gives a config the keys that the other families have for the same things.
    prepare: fn(&mut Config) -> Result<()>,
    /// Adds the keys that are computed, and refuses what llama.cpp would compute otherwise.
    write: fn(&GgmlModel, &mut Settings) -> Result<()>,
    /// The inverse of both, from the keys.
    restore: fn(&Config, &mut Config) -> Result<()>,
}

/// Modules with one input that a GGUF may hold as one.
struct Fusion {
    whole: &'static str,
    parts: &'static [&'static str],
    rows: fn(&GgmlModel) -> Option<Vec<usize>>,
    /// The converter writes it for a dense model, and so do we. Quantized parts stay apart, each with
    /// its own type, and load in more builds.
    is_written: bool,
}

/// Whether the output head has a tensor of its own.
#[derive(Clone, Copy, PartialEq)]
enum Head {
    Optional,
    Always,
    Never,
}

/// The tensors of RoPE frequency factors (`rope_freqs`, `rope_factors_*`) that llama.cpp reads.
#[derive(Clone, Copy, PartialEq)]
enum RopeTables {
    None,
    /// One list, or one for short and one for long contexts.
    Any,
    /// Only the short and long lists (LongRoPE).
    ShortAndLong,
}

impl Ggml {
    /// The entry for a config's language model, if llama.cpp runs that.
    pub fn of(config: &Config) -> Option<&'static Self> {
        let (outer, inner) = (config.model_type(), config.text_model_type());
        let inner = if inner.is_empty() { outer } else { inner };
        // What an unknown model does around its language model is unknown too.
        let is_known = Family::of(config).is_known();
        ALL.iter().find(|ggml| {
            let has = |model_type| ggml.model_types.contains(&model_type);
            has(inner) && (is_known || has(outer)) && (ggml.takes)(config)
        })
    }

    /// The entries that llama.cpp runs as one architecture.
    pub fn named(architecture: &str) -> impl Iterator<Item = &'static Self> {
        ALL.iter().filter(move |ggml| ggml.architecture == architecture)
    }

    /// The settings of the language model, with all of transformers' defaults.
    fn settings(&self, config: &Config) -> Config {
        Family::settings(config).with_defaults(self.defaults).with_defaults(settings::USUAL)
    }
}

/// A model that llama.cpp runs.
struct GgmlModel {
    ggml: &'static Ggml,
    /// [Prepared](Ggml::prepare), and with `head_dim` and `num_key_value_heads`.
    settings: Config,
    layers: usize,
    /// What our own forward pass makes of it, which checks more, if it has such a model.
    decoder: Option<Architecture>,
}

impl GgmlModel {
    fn new(config: &Config) -> Result<Self> {
        let ggml = Ggml::of(config).ok_or_else(|| refusal(config))?;
        let has_decoder =
            Family::of_text(config).decoder.is_some() && ggml.architecture != "granitehybrid";
        let decoder = has_decoder.then(|| Architecture::new(config)).transpose()?;
        let mut settings = ggml.settings(config);
        settings.set("vision_config", config.get("vision_config").clone());
        check_depth(settings.size("num_hidden_layers", Some(1))?)?;
        (ggml.prepare)(&mut settings)?;

        let heads = settings.size("num_attention_heads", None)?;
        let head_dim = settings.size("hidden_size", None)? / heads;
        for (key, usual) in [("num_key_value_heads", heads), ("head_dim", head_dim)] {
            settings.set(key, settings.size(key, Some(usual))?.into());
        }
        let layers = check_depth(settings.size("num_hidden_layers", None)?)?;
        Ok(Self { ggml, settings, layers, decoder })
    }

    fn size(&self, key: &str) -> Result<usize> {
        self.settings.size(key, None)
    }

    /// The `layer_types`, as indices into `known`, whose entries may have several names.
    fn layer_kinds(&self, known: &[&[&str]]) -> Result<Vec<usize>> {
        let stated = self.settings.get("layer_types").as_array().into_iter().flatten();
        let kinds = stated.map(|kind| {
            let index = known.iter().position(|names| names.iter().any(|name| kind == name));
            index.ok_or_else(|| error!(Unsupported, "llama.cpp has no layers of type {kind}"))
        });
        let kinds = kinds.collect::<Result<Vec<_>>>()?;
        let (found, layers) = (kinds.len(), self.layers);
        ensure!(
            found == layers,
            InvalidFile,
            "{CONFIG_FILE} has {found} `layer_types` for {layers} layers"
        );
        Ok(kinds)
    }
}

fn check_depth(layers: usize) -> Result<usize> {
    ensure!(
        layers <= MAX_LAYERS,
        Unsupported,
        "it has {layers} layers, and llama.cpp's limit is {MAX_LAYERS}"
    );
    Ok(layers)
}

fn refusal(config: &Config) -> Error {
    let (outer, inner) = (config.model_type(), config.text_model_type());
    let within =
        if inner.is_empty() || inner == outer { "" } else { &format!(", with `{inner}`,") };
    match outer {
        "" => error!(Unsupported, "{CONFIG_FILE} needs a `model_type`"),
        _ => error!(
            Unsupported,
            "model type `{outer}`{within} cannot be written as GGUF from a folder; {OTHER_WAY}"
        ),
    }
}

/// Whether the embedding is the output head too.
pub(crate) fn ties_head(config: &Config) -> bool {
    Ggml::of(config).is_none_or(|ggml| ggml.settings(config).get("tie_word_embeddings") == true)
}

/// Whether llama.cpp multiplies a module's product by its `.scale` tensor, before any bias.
pub(crate) fn applies_scale(architecture: &str, module: &str, has_bias: bool) -> bool {
    // llama.cpp scales the biases of an MLP too.
    Ggml::named(architecture).next().is_some_and(|ggml| ggml.applies_scales)
        && !(has_bias && module.contains(".ffn_"))
}
