//! The hyperparameters of a Llama-family model, from its config.

use std::f64::consts::TAU;

use serde_json::Value;

use super::config::{CONFIG_FILE, Config};
use crate::error::{Locate, Result, ensure, error};

const MODEL_TYPES: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];

/// The linear layers of a decoder layer, in the order in which they run.
pub(crate) const PROJECTIONS: [&str; 7] = [
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
];
/// The norms before attention and before the MLP.
pub(crate) const NORMS: [&str; 2] = ["input_layernorm", "post_attention_layernorm"];
/// The norms of each head of the queries and the keys, in Qwen3.
pub(crate) const HEAD_NORMS: [&str; 2] = ["self_attn.q_norm", "self_attn.k_norm"];
pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const FINAL_NORM: &str = "model.norm.weight";
pub(crate) const HEAD: &str = "lm_head.weight";

#[derive(Clone, Debug)]
pub(crate) struct Architecture {
    pub layers: usize,
    pub hidden_len: usize,
    pub mlp_len: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_len: usize,
    pub vocabulary_len: usize,
    pub context_len: usize,
    pub sliding_window: Option<usize>,
    pub norm_epsilon: f64,
    pub has_head_norms: bool,
    pub is_tied: bool,
    pub rope: Rope,
}

impl Architecture {
    /// Refuses, by name, any other model type and any option that would change the result.
    pub fn new(config: &Config) -> Result<Self> {
        let kind = config.model_type();
        ensure!(
            MODEL_TYPES.contains(&kind),
            Unsupported,
            "model type `{kind}` is not one of {MODEL_TYPES:?}"
        );
        let activation = config.get("hidden_act");
        let is_silu = activation.is_null() || activation == "silu" || activation == "swish";
        ensure!(is_silu, Unsupported, "`hidden_act` is {activation}, and only silu is supported");

        let (hidden_len, heads) =
            (config.size("hidden_size", None)?, config.size("num_attention_heads", None)?);
        let kv_heads = config.size("num_key_value_heads", Some(heads))?;
        let head_len = config
            .size("head_dim", Some(if kind == "qwen3" { 128 } else { hidden_len / heads }))?;
        ensure!(
            heads.is_multiple_of(kv_heads) && head_len > 0 && head_len.is_multiple_of(2),
            InvalidFile,
            "{CONFIG_FILE} has {heads} heads of {head_len} over {kv_heads} key heads, which cannot be"
        );
        let is_windowed = kind == "mistral" || config.get("use_sliding_window") == true;
        Ok(Self {
            layers: config.size("num_hidden_layers", None)?,
            hidden_len,
            mlp_len: config.size("intermediate_size", None)?,
            heads,
            kv_heads,
            head_len,
            vocabulary_len: config.size("vocab_size", None)?,
            context_len: config.size("max_position_embeddings", Some(2048))?,
            sliding_window: config.size("sliding_window", None).ok().filter(|_| is_windowed),
            norm_epsilon: config.get("rms_norm_eps").as_f64().unwrap_or(1e-6),
            has_head_norms: kind == "qwen3",
            is_tied: config.get("tie_word_embeddings") == true,
            rope: Rope::new(config)?,
        })
    }

    /// The rows and columns of each of [`PROJECTIONS`].
    fn projection_shapes(&self) -> [[usize; 2]; 7] {
        let (hidden, mlp) = (self.hidden_len, self.mlp_len);
        let (queries, keys) = (self.heads * self.head_len, self.kv_heads * self.head_len);
        [
            [queries, hidden],
            [keys, hidden],
            [keys, hidden],
            [hidden, queries],
            [mlp, hidden],
            [mlp, hidden],
            [hidden, mlp],
        ]
    }

    /// Establishes that every tensor is there, in the shape that the config implies.
    pub fn check_tensors<'a>(&self, shape_of: impl Fn(&str) -> Option<&'a [usize]>) -> Result<()> {
        let check = |name: &str, needed: &[usize]| match shape_of(name) {
            Some(found) if found == needed => Ok(()),
            Some(found) => {
                Err(error!(Shape, "has shape {found:?}, but {CONFIG_FILE} implies {needed:?}"))
                    .in_tensor(name)
            }
            None => {
                Err(error!(NotFound, "is missing, but {CONFIG_FILE} implies it")).in_tensor(name)
            }
        };
        check(EMBEDDING, &[self.vocabulary_len, self.hidden_len])?;
        check(FINAL_NORM, &[self.hidden_len])?;
        if !self.is_tied || shape_of(HEAD).is_some() {
            check(HEAD, &[self.vocabulary_len, self.hidden_len])?;
        }
        for layer in 0..self.layers {
            for (module, shape) in PROJECTIONS.into_iter().zip(self.projection_shapes()) {
                check(&layer_tensor(layer, module, "weight"), &shape)?;
                let bias = layer_tensor(layer, module, "bias");
                shape_of(&bias).map_or(Ok(()), |_| check(&bias, &shape[..1]))?;
            }
            let head_norms = HEAD_NORMS
                .map(|norm| (norm, self.head_len))
                .into_iter()
                .filter(|_| self.has_head_norms);
            for (norm, len) in head_norms.chain(NORMS.map(|norm| (norm, self.hidden_len))) {
                check(&layer_tensor(layer, norm, "weight"), &[len])?;
            }
        }
        Ok(())
    }
}

pub(crate) fn layer_tensor(layer: usize, module: &str, leaf: &str) -> String {
    format!("model.layers.{layer}.{module}.{leaf}")
}

/// Rotary position embedding, with linear or Llama 3 scaling.
#[derive(Clone, Debug)]
pub(crate) struct Rope {
    pub base: f64,
    factor: f64,
    /// Pairs that turn fewer times than the first over the original context are stretched by the
    /// whole factor, and those that turn more often than the second not at all.
    llama3: Option<([f64; 2], f64)>,
}

/// One pair of a head's channels, which turns by `frequency / stretch` for each position.
pub(crate) struct RotatedPair {
    #[cfg_attr(not(feature = "model"), expect(dead_code, reason = "llama.cpp derives it"))]
    pub frequency: f64,
    pub stretch: f64,
}

impl Rope {
    fn new(config: &Config) -> Result<Self> {
        let stated = [config.get("rope_scaling"), config.get("rope_parameters")];
        let get = |key: &str| {
            let values =
                stated.map(|parameters| &parameters[key]).into_iter().chain([config.get(key)]);
            values.into_iter().find(|value| !value.is_null()).unwrap_or(&Value::Null)
        };
        let number = |key| {
            let number = get(key).as_f64().filter(|&number| number > 0.0);
            number.ok_or_else(|| {
                error!(InvalidFile, "the rope scaling in {CONFIG_FILE} needs `{key}`")
            })
        };
        let rotated = get("partial_rotary_factor").as_f64().unwrap_or(1.0);
        ensure!(rotated == 1.0, Unsupported, "`partial_rotary_factor` {rotated} is not supported");
        let (factor, llama3) = match get("rope_type").as_str().or(get("type").as_str()) {
            None | Some("default") => (1.0, None),
            Some("linear") => (number("factor")?, None),
            Some("llama3") => {
                let turns = [number("low_freq_factor")?, number("high_freq_factor")?];
                (number("factor")?, Some((turns, number("original_max_position_embeddings")?)))
            }
            Some(other) => {
                return Err(error!(
                    Unsupported,
                    "rope scaling `{other}` is not supported, only linear and llama3"
                ));
            }
        };
        Ok(Self { base: number("rope_theta").unwrap_or(10_000.0), factor, llama3 })
    }

    pub fn pairs(&self, head_len: usize) -> impl Iterator<Item = RotatedPair> {
        (0..head_len / 2).map(move |pair| {
            let frequency = self.base.powf(-2.0 * pair as f64 / head_len as f64);
            let unstretched = self.llama3.map_or(0.0, |([few, many], context)| {
                ((context * frequency / TAU - few) / (many - few)).clamp(0.0, 1.0)
            });
            RotatedPair {
                frequency,
                stretch: ((1.0 - unstretched) / self.factor + unstretched).recip(),
            }
        })
    }
}
