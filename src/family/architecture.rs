//! Reads and validates a decoder's hyperparameters from `config.json`, and checks a checkpoint's
//! tensor shapes against them. Used to run a model, to write GGUF, and by `check`.

use std::collections::HashMap;

use super::config::{check_magnitude, is_off};
use super::decoder::{Decoder, EMBEDDING, Extent, FINAL_NORM, HEAD, Module, bias_of};
use super::modules::as_decoder;
use super::rope::{self, Rope};
use super::{CONFIG_FILE, Config, Family, View};
use crate::error::{Locate, Result, ensure, error};

const NEEDED_SIZES: [&str; 5] =
    ["hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size"];
const LAYER_TYPES: [&str; 3] = ["full_attention", "attention", "sliding_attention"];
/// The numeric config keys, apart from sizes and a decoder's scalars.
#[rustfmt::skip]
const NUMBERS: [&str; 8] = [
    "rms_norm_eps", "rope_local_base_freq", "query_pre_attn_scalar", "clip_qkv", "swiglu_alpha",
    "swiglu_limit", "decoder_sparse_step", "max_window_layers",
];

/// The hyperparameters of one model, with its family's [`Decoder`].
#[derive(Clone, Debug)]
pub(crate) struct Architecture {
    pub decoder: &'static Decoder,
    pub layers: usize,
    pub hidden_size: usize,
    pub mlp_len: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocabulary_len: usize,

    pub norm_epsilon: f64,
    pub is_tied: bool,
    /// A token attends only to those before it.
    pub is_causal: bool,
    pub rope: Rope,
    pub mixture: Mixture,
    /// The config of the language model, with its family's defaults.
    pub(super) settings: Config,
}

/// MoE sizes, zero where a model has no such part. `used` is the top-k of experts per token.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Mixture {
    pub experts: usize,
    pub used: usize,
    pub mlp_len: usize,
    pub shared_len: usize,
}

impl Architecture {
    /// Refuses a model type without a known decoder, and a config key that would change the forward
    /// pass in an unsupported way.
    pub fn new(config: &Config) -> Result<Self> {
        let decoder = Family::of_text(config).decoder.as_ref().ok_or_else(|| match config.model_type() {
            "" => error!(InvalidFile, "{CONFIG_FILE} needs a `model_type`"),
            found => error!(Unsupported, "model type `{found}` cannot be calibrated or evaluated by the built-in forward pass"),
        })?;
        let settings = Family::settings(config);
        check_activation(&settings, decoder)?;
        check_numbers(&settings, decoder)?;
        if let Some(key) = per_layer_key(&settings) {
            return Err(error!(Unsupported, "a model with `{key}` is not supported"));
        }
        let hidden_size = settings.size("hidden_size", None)?;
        let heads = settings.size("num_attention_heads", None)?;
        let kv_heads = settings.size("num_key_value_heads", Some(heads))?;
        let head_dim = settings.size("head_dim", Some(hidden_size / heads))?;
        ensure!(
            heads.is_multiple_of(kv_heads) && head_dim > 0 && head_dim.is_multiple_of(2),
            InvalidFile,
            "{CONFIG_FILE} has {heads} heads of {head_dim} channels and {kv_heads} KV heads; the heads must be a multiple of the KV heads, and `head_dim` positive and even"
        );
        let mlp_len = settings.size("intermediate_size", None)?;
        Ok(Self {
            decoder,
            layers: settings.size("num_hidden_layers", None)?,
            hidden_size,
            mlp_len,
            heads,
            kv_heads,
            head_dim,
            vocabulary_len: settings.size("vocab_size", None)?,

            norm_epsilon: settings.get("rms_norm_eps").as_f64().unwrap_or(1e-6),
            is_tied: Family::ties_head(config),
            is_causal: is_causal(config),
            rope: Rope::new(&settings, head_dim, decoder.reads_key("partial_rotary_factor"))?,
            mixture: Mixture::new(&settings, decoder, mlp_len)?,
            settings,
        })
    }

    pub fn modules(&self, layer: usize) -> impl Iterator<Item = &'static Module> + use<> {
        let step = self.settings.get("decoder_sparse_step").as_u64().unwrap_or(1);
        let mut listed = self.settings.get("mlp_only_layers").as_array().into_iter().flatten();
        let is_dense = self.mixture.experts == 0
            || !(layer as u64 + 1).is_multiple_of(step)
            || listed.any(|listed| listed == layer);
        let dense = self.decoder.dense_layer.filter(|_| is_dense);
        dense.unwrap_or(self.decoder.layer).iter().copied().flatten()
    }

    pub fn shape(&self, module: &Module) -> Vec<usize> {
        let len = |len: &Extent| match len {
            Extent::One => 1,
            Extent::Vocabulary => self.vocabulary_len,
            Extent::Hidden => self.hidden_size,
            Extent::Heads => self.heads,
            Extent::Head => self.head_dim,
            Extent::Queries => self.heads * self.head_dim,
            Extent::Keys => self.kv_heads * self.head_dim,
            Extent::QueriesKeysValues => (self.heads + 2 * self.kv_heads) * self.head_dim,
            Extent::Mlp => self.mlp_len,
            Extent::GateAndUp => 2 * self.mlp_len,
            Extent::Experts => self.mixture.experts,
            Extent::ExpertMlp => self.mixture.mlp_len,
            Extent::SharedMlp => self.mixture.shared_len,
            Extent::SharedGateAndUp => 2 * self.mixture.shared_len,
        };
        module.shape.iter().map(len).collect()
    }

    /// Whether a config has every size that transformers would otherwise fill in.
    pub fn is_stated(config: &Config) -> bool {
        let settings = Family::settings(config);
        NEEDED_SIZES.iter().all(|key| !settings.get(key).is_null())
    }

    /// Checks that a model has the tensors that its config implies. An embedding model needs no
    /// head, whatever class its config names.
    pub fn check_whole(config: &Config, views: Vec<View>, is_embedder: bool) -> Result<()> {
        let model = Self::new(config)?;
        model.check_layer_types()?;
        let views = as_decoder(config, views)?;
        let shape_of = shapes_by_name(&views);
        model.check_body(&shape_of)?;
        let generates = !is_embedder && config.get("architectures")[0] == model.decoder.class;
        if generates || shape_of(HEAD.name).is_some() {
            model.check_head(shape_of(HEAD.name))?;
        }
        Ok(())
    }

    /// Checks that the biases that a config declares are there. transformers and llama.cpp take
    /// them to be zero otherwise, and other engines fail.
    pub fn check_biases(config: &Config, views: Vec<View>) -> Result<()> {
        let model = Self::new(config)?;
        let views = as_decoder(config, views)?;
        let shape_of = shapes_by_name(&views);
        for layer in 0..model.layers {
            for module in model.modules(layer).filter(|module| model.has_bias(module)) {
                let bias = bias_of(&module.in_layer(layer));
                check_shape(
                    &bias,
                    shape_of(&bias),
                    model.shape(module).split_last().map_or(&[], |(_, outer)| outer),
                )?;
            }
        }
        Ok(())
    }

    /// Checks that the body and the head are there, in the shapes that the config implies.
    pub(super) fn check_tensors(&self, views: &[View]) -> Result<()> {
        let shape_of = shapes_by_name(views);
        self.check_body(&shape_of)?;
        self.check_head(shape_of(HEAD.name))
    }

    /// Checks that the output head is there or tied, in the shape that the config implies.
    pub fn check_head(&self, shape: Option<&[usize]>) -> Result<()> {
        if self.is_tied && shape.is_none() {
            return Ok(());
        }
        check_shape(HEAD.name, shape, &self.shape(&HEAD))
    }

    /// Checks that every tensor but the output head is there, in the shape that the config implies.
    pub fn check_body<'a>(&self, shape_of: impl Fn(&str) -> Option<&'a [usize]>) -> Result<()> {
        let check = |name: &str, needed: &[usize]| check_shape(name, shape_of(name), needed);
        check(EMBEDDING.name, &self.shape(&EMBEDDING))?;
        check(FINAL_NORM.name, &self.shape(&FINAL_NORM))?;
        for layer in 0..self.layers {
            for module in self.modules(layer) {
                let weight = module.in_layer(layer);
                let shape = self.shape(module);
                check(&weight, &shape)?;
                let bias = bias_of(&weight);
                if shape_of(&bias).is_some() {
                    self.check_declares_bias(module).in_tensor(&bias)?;
                    check(&bias, &shape[..shape.len() - 1])?;
                }
            }
        }
        Ok(())
    }

    /// transformers would ignore a bias that the config does not declare; other engines would add
    /// it.
    fn check_declares_bias(&self, module: &Module) -> Result<()> {
        ensure!(self.has_bias(module), Shape, "is a bias, and {CONFIG_FILE} implies none");
        Ok(())
    }

    fn has_bias(&self, module: &Module) -> bool {
        module.bias_keys().iter().any(|key| !is_off(self.settings.get(key)))
    }

    /// Refuses any layer type other than attention, such as Mamba.
    pub fn check_layer_types(&self) -> Result<()> {
        let keys = ["layer_types", "layers_block_type"];
        ensure!(
            !self.decoder.reads_key(keys[1])
                || keys.iter().any(|key| self.settings.get(key).is_array()),
            Unsupported,
            "without `layer_types` every layer is a Mamba layer, and only layers of plain attention can be run"
        );
        for key in keys {
            for kind in self.settings.get(key).as_array().into_iter().flatten() {
                ensure!(
                    LAYER_TYPES.iter().any(|known| kind == known),
                    Unsupported,
                    "`{key}` has {kind}, and only layers of plain attention can be run"
                );
                ensure!(
                    kind != "sliding_attention" || stated_sliding_window(&self.settings).is_some(),
                    InvalidFile,
                    "{CONFIG_FILE} has sliding layers in `{key}`, but no `sliding_window` that is in use"
                );
            }
        }
        Ok(())
    }
}

fn shapes_by_name<'a>(views: &'a [View]) -> impl Fn(&str) -> Option<&'a [usize]> {
    let shapes: HashMap<_, _> = views.iter().map(|view| (&*view.name, &*view.shape)).collect();
    move |name| shapes.get(name).copied()
}

impl Mixture {
    fn new(settings: &Config, decoder: &Decoder, dense_len: usize) -> Result<Self> {
        if !decoder.uses(Extent::Experts) {
            return Ok(Self::default());
        }
        let either = |usual, other| if settings.get(other).is_null() { usual } else { other };
        let shared_key = either("shared_expert_intermediate_size", "shared_intermediate_size");
        let shared_len =
            if decoder.uses(Extent::SharedMlp) { settings.size(shared_key, None)? } else { 0 };
        let count_key = either("num_experts", "num_local_experts");
        if settings.get(count_key) == 0 && decoder.dense_layer.is_some() {
            return Ok(Self { shared_len, ..Self::default() });
        }
        let experts = settings.size(count_key, None)?;
        let used = settings.size("num_experts_per_tok", None)?;
        ensure!(
            used <= experts,
            InvalidFile,
            "{CONFIG_FILE} routes each token to {used} of {experts} experts; `num_experts_per_tok` cannot exceed the number of experts"
        );
        let mlp_len = settings.size("moe_intermediate_size", Some(dense_len))?;
        Ok(Self { experts, used, mlp_len, shared_len })
    }
}

fn check_shape(name: &str, found: Option<&[usize]>, needed: &[usize]) -> Result<()> {
    let fault = match found {
        Some(found) if found == needed => return Ok(()),
        Some(found) => error!(Shape, "has shape {found:?}, but {CONFIG_FILE} implies {needed:?}"),
        // A layer's experts have such names only if none of their tensors is missing.
        None if name.contains(".experts.") => error!(
            NotFound,
            "is missing, or another tensor of these experts is, but {CONFIG_FILE} implies them all"
        ),
        None => error!(NotFound, "is missing, but {CONFIG_FILE} implies it"),
    };
    Err(fault).in_tensor(name)
}

/// Refuses invalid numbers, which would otherwise be treated as absent.
fn check_numbers(settings: &Config, decoder: &Decoder) -> Result<()> {
    for key in NUMBERS.into_iter().chain(decoder.scalars.iter().copied()) {
        check_magnitude(key, settings.get(key))?;
    }
    Ok(())
}

fn check_activation(settings: &Config, decoder: &Decoder) -> Result<()> {
    let Some((key, names)) = decoder.activation.setting() else { return Ok(()) };
    let found = settings.get(key);
    ensure!(
        found.is_null() || names.iter().any(|name| found == name),
        Unsupported,
        "`{key}` is {found}, and only {} is supported",
        names[0]
    );
    Ok(())
}

/// Whether attention is causal. transformers reads `is_causal` in every family.
pub(crate) fn is_causal(config: &Config) -> bool {
    config.in_text("is_causal").is_none_or(|value| !is_off(value))
}

/// A key by which transformers changes single layers or their KV caches in any family, if one is
/// set.
fn per_layer_key(settings: &Config) -> Option<&'static str> {
    ["per_layer_config", "attention_chunk_size", "num_kv_shared_layers", "kv_sharing_modes"]
        .into_iter()
        .find(|key| !is_off(settings.get(key)))
}

/// A key that transformers ignores in this family, and that would change the model if it were read.
pub(crate) fn ambiguous_key(config: &Config) -> Option<&'static str> {
    let settings = Family::settings(config);
    let decoder = Family::of_text(config).decoder.as_ref()?;
    let stated = config.text().with_defaults(Family::of_text(config).defaults);
    if sliding_window(&stated) != sliding_window(&settings) {
        return Some("sliding_window");
    }
    let key = "partial_rotary_factor";
    let is_partial =
        rope::parameters(&stated).get(key).is_some_and(|share| share.as_f64() != Some(1.0));
    (is_partial && !decoder.reads_key(key)).then_some(key)
}

/// The [`stated_sliding_window`], if it is less than the context.
pub(super) fn sliding_window(settings: &Config) -> Option<usize> {
    let context_len = settings.size("max_position_embeddings", None).unwrap_or(usize::MAX);
    stated_sliding_window(settings).filter(|&window| window < context_len)
}

/// The config's sliding window in tokens, if any layer uses it.
pub(super) fn stated_sliding_window(settings: &Config) -> Option<usize> {
    let kinds = settings.get("layer_types").as_array();
    let is_used = settings.get("use_sliding_window") != false
        && kinds.is_none_or(|kinds| kinds.iter().any(|kind| kind == "sliding_attention"));
    settings.size("sliding_window", None).ok().filter(|_| is_used)
}

/// `n` if every `n`th layer has full attention and the others a sliding window; else `None`.
pub(super) fn sliding_window_period(settings: &Config) -> Option<usize> {
    let Some(kinds) = settings.get("layer_types").as_array() else {
        return settings.size("sliding_window_pattern", None).ok();
    };
    let is_full: Vec<_> = kinds.iter().map(|kind| kind != "sliding_attention").collect();
    let usual = settings.size("sliding_window_pattern", None).ok();
    let first = is_full.iter().position(|&is_full| is_full).unwrap_or(is_full.len());
    let fits = |period: &usize| (1..).zip(&is_full).all(|(n, &full)| full == (n % period == 0));
    usual.filter(fits).or(Some(first + 1).filter(fits))
}
