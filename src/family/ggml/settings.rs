//! Translates a transformers config into GGUF metadata and RoPE tables, for the GGUF writer.

use serde_json::Value;

use super::names::ROPE_TABLES;
use super::{GgmlModel, RopeTables};
use crate::error::{Result, ensure, error};
use crate::family::architecture::sliding_window_period;
use crate::family::rope::{Scaling, Yarn, yarn_mscale};
use crate::family::{Config, Family};
use crate::warning::{Warning, warning};

/// llama.cpp rounds every context up to a multiple of this.
const CONTEXT_STEP: usize = 256;

/// The GGUF metadata of a model's architecture.
#[derive(Debug, Default)]
pub(crate) struct Settings {
    pub architecture: &'static str,
    /// Keys without the architecture prefix. A number is an integer only where llama.cpp wants one.
    pub keys: Vec<(&'static str, Value)>,
    /// Tensors of RoPE frequency factors, derived from the config.
    pub tables: Vec<(&'static str, Vec<f32>)>,
    pub warnings: Vec<Warning>,
}

impl Settings {
    /// Refuses a config for which llama.cpp would compute something else.
    pub fn new(config: &Config) -> Result<Self> {
        let model = GgmlModel::new(config)?;
        let ggml = model.ggml;
        model.check_layer_types()?;
        if let Some(mismatch) = model.settings.mismatch_with(ggml.assumes) {
            return Err(error!(Unsupported, "llama.cpp {mismatch}"));
        }
        ensure!(
            !ggml.has_square_queries || model.heads * model.head_dim == model.hidden_size,
            Unsupported,
            "llama.cpp takes `head_dim` to be `hidden_size` over the number of heads"
        );
        let mut settings = Self { architecture: ggml.architecture, ..Self::default() };
        settings.add_sizes(&model)?;
        settings.add_sliding_window(&model)?;
        if !model.is_causal {
            ensure!(
                model.sliding_window.is_none(),
                Unsupported,
                "llama.cpp has other sliding windows than transformers where `is_causal` is false"
            );
            settings.add("attention.causal", false);
        }
        if model.rotation(0, 1).is_none() {
            // Granite uses this key to say whether it has RoPE at all.
            settings.add("rope.scaling.finetuned", false);
        }
        settings.add_scalars(&model, Family::of_text(config))?;
        let attention_factor = settings.add_rope_scaling(&model)? * query_scale(&model);
        if attention_factor != 1.0 {
            settings.add("rope.scaling.attn_factor", attention_factor);
        }
        Ok(settings)
    }

    fn add(&mut self, key: &'static str, value: impl Into<Value>) {
        self.keys.push((key, value.into()));
    }

    fn add_sizes(&mut self, model: &GgmlModel) -> Result<()> {
        let context_len = self.context_len(model)?;
        self.add("block_count", model.layers);
        self.add("context_length", context_len);
        self.add("embedding_length", model.hidden_size);
        let is_shared_alone = model.mixture.experts == 0 && model.mixture.shared_len > 0;
        self.add(
            "feed_forward_length",
            if is_shared_alone { model.mixture.shared_len } else { model.mlp_len },
        );
        self.add("attention.head_count", model.heads);
        self.add("attention.head_count_kv", model.kv_heads);
        self.add("attention.key_length", model.head_dim);
        self.add("attention.value_length", model.head_dim);
        self.add("rope.dimension_count", model.rope.len);
        self.add("vocab_size", model.vocabulary_len);
        self.add("rope.freq_base", model.rope.base);
        self.add("attention.layer_norm_rms_epsilon", model.norm_epsilon);
        let mixture = [
            ("expert_count", model.mixture.experts),
            ("expert_used_count", model.mixture.used),
            ("expert_feed_forward_length", model.mixture.mlp_len),
            ("expert_shared_feed_forward_length", model.mixture.shared_len),
        ];
        mixture.into_iter().filter(|&(_, len)| len > 0).for_each(|(key, len)| self.add(key, len));
        Ok(())
    }

    /// The context length, cut to the sliding window if llama.cpp applies none for this family.
    fn context_len(&mut self, model: &GgmlModel) -> Result<usize> {
        let Some(window) = model.sliding_window.filter(|_| !model.ggml.has_sliding_window) else {
            return Ok(model.context_len);
        };
        let len = window - window % CONTEXT_STEP;
        ensure!(
            len > 0,
            Unsupported,
            "llama.cpp would ignore the config's `sliding_window` of {window}"
        );
        self.warnings.push(warning!(ContextLimited,
            "llama.cpp has no sliding window for this family, so the context is cut from {} to {len} tokens, where none is needed",
            model.context_len
        ));
        Ok(len)
    }

    fn add_sliding_window(&mut self, model: &GgmlModel) -> Result<()> {
        if !model.ggml.has_sliding_window {
            model.sliding_window.inspect(|&window| self.add("attention.sliding_window", window));
            return Ok(());
        }
        let period = sliding_window_period(&model.settings).ok_or_else(|| {
            error!(
                Unsupported,
                "llama.cpp needs the full-attention layers among `layer_types` evenly spaced"
            )
        })?;
        self.add(
            "attention.sliding_window",
            model.settings.size("sliding_window", Some(model.context_len))?,
        );
        self.add("attention.sliding_window_pattern", period);
        model.rope.local_base.inspect(|&base| self.add("rope.freq_base_swa", base));
        Ok(())
    }

    fn add_scalars(&mut self, model: &GgmlModel, family: &Family) -> Result<()> {
        let defaults = Config::default().with_defaults(family.defaults);
        for &(key, ggml_key) in model.decoder.scalars {
            match model.settings.get(key).as_f64() {
                Some(number) => self.add(ggml_key, number),
                None => {
                    ensure!(
                        defaults.get(key).is_null(),
                        Unsupported,
                        "llama.cpp needs a number for `{key}`"
                    );
                }
            }
        }
        Ok(())
    }

    /// Adds the RoPE scaling, and returns the multiplier of queries and keys that is still to
    /// apply.
    fn add_rope_scaling(&mut self, model: &GgmlModel) -> Result<f64> {
        let rope = &model.rope;
        let tables = model.ggml.rope_tables;
        ensure!(
            rope.len == model.head_dim || tables == RopeTables::ShortAndLong,
            Unsupported,
            "llama.cpp would ignore the config's `partial_rotary_factor`"
        );
        let [single, short_table, long_table] = ROPE_TABLES;
        let narrow = |list: &[f64]| list.iter().map(|&freq_factor| freq_factor as f32).collect();
        if let Some(freq_factors) = rope.freq_factors().filter(|_| tables == RopeTables::Any) {
            if freq_factors.iter().any(|&freq_factor| freq_factor != 1.0) {
                self.tables.push((single, narrow(&freq_factors)));
            }
            return Ok(1.0);
        }
        match &rope.scaling {
            Scaling::None => Ok(1.0),
            Scaling::Linear { factor } => {
                self.add("rope.scaling.type", "linear");
                self.add("rope.scaling.factor", *factor);
                Ok(1.0)
            }
            // Layers with a base of their own would get YaRN's attention factor too.
            Scaling::Yarn(yarn) if rope.local_base.is_none() => self.add_yarn(yarn),
            Scaling::Long { short, long, original_len, attention_factor }
                if tables != RopeTables::None =>
            {
                self.add("rope.scaling.type", "longrope");
                self.add("rope.scaling.original_context_length", *original_len as usize);
                self.tables.extend([(short_table, narrow(short)), (long_table, narrow(long))]);
                Ok(*attention_factor)
            }
            other => Err(error!(
                Unsupported,
                "llama.cpp's {} has no rope scaling `{}`",
                self.architecture,
                other.name()
            )),
        }
    }

    fn add_yarn(&mut self, yarn: &Yarn) -> Result<f64> {
        let is_usual = (yarn.low_rotations, yarn.high_rotations) == (1.0, 32.0);
        ensure!(is_usual, Unsupported, "llama.cpp would ignore YaRN's `beta_fast` and `beta_slow`");
        self.add("rope.scaling.type", "yarn");
        self.add("rope.scaling.factor", yarn.factor);
        self.add("rope.scaling.original_context_length", yarn.original_len as usize);
        self.add("rope.scaling.yarn_truncate", yarn.truncates);
        Ok(yarn.attention_factor / yarn_mscale(yarn.factor, 1.0))
    }
}

/// The `query_pre_attn_scalar` that llama.cpp hard-codes for Gemma: it divides scores by its root.
pub(super) fn implied_query_scalar(model: &GgmlModel) -> Option<f64> {
    let depth = model.ggml.layers_of_gemma_27b?;
    Some(if model.layers == depth { model.hidden_size / model.heads } else { model.head_dim } as f64)
}

/// The RoPE `attn_factor` that makes up for another `query_pre_attn_scalar` in the config. GGUF has
/// no key for that scalar, but RoPE can scale both queries and keys.
fn query_scale(model: &GgmlModel) -> f64 {
    let scalars =
        implied_query_scalar(model).zip(model.settings.get("query_pre_attn_scalar").as_f64());
    scalars.map_or(1.0, |(implied, stated)| (implied / stated).powf(0.25))
}
