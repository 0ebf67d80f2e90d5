//! Translates a transformers config into GGUF metadata and RoPE tables, for the GGUF writer.

use serde_json::Value;

use super::keys::Key;
use super::names::ROPE_TABLES;
use super::parts::SIZES;
use super::{GgmlModel, RopeTables};
use crate::error::{Result, ensure, error};
use crate::family::architecture::{sliding_window, sliding_window_period};
use crate::family::rope::{Rope, Scaling, Yarn, yarn_mscale};
use crate::family::{Config, is_causal};
use crate::warning::{Warning, warning};

/// llama.cpp rounds every context up to a multiple of this.
const CONTEXT_STEP: usize = 256;
/// What RoPE multiplies queries and keys by, beside what llama.cpp derives from YaRN's factor.
pub(super) const ATTENTION_FACTOR: &str = "rope.scaling.attn_factor";
/// The defaults of every family.
pub(super) const USUAL: &str = r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}"#;

/// The GGUF metadata of a model's architecture.
#[derive(Debug, Default)]
pub(crate) struct Settings {
    pub architecture: &'static str,
    /// Keys without the architecture prefix. A number is an integer only where llama.cpp wants one.
    pub keys: Config,
    /// Tensors of RoPE frequency factors, derived from the config.
    pub tables: Vec<(&'static str, Vec<f32>)>,
    pub warnings: Vec<Warning>,
    /// Whether a layer for multi-token prediction follows the others.
    pub(super) has_mtp: bool,
}

impl Settings {
    /// Refuses a config for which llama.cpp would compute something else.
    pub fn new(config: &Config, has_mtp: bool) -> Result<Self> {
        let model @ GgmlModel { ggml, settings, .. } = &GgmlModel::new(config)?;
        model.decoder.iter().try_for_each(|decoder| decoder.check_layer_types())?;
        if let Some(mismatch) = settings.mismatch_with(ggml.assumes) {
            return Err(error!(Unsupported, "llama.cpp {mismatch}"));
        }
        let queries = model.size("num_attention_heads")? * model.size("head_dim")?;
        ensure!(
            !ggml.has_square_queries || queries == model.size("hidden_size")?,
            Unsupported,
            "llama.cpp takes `head_dim` to be `hidden_size` over the number of heads"
        );
        let mut new = Self { architecture: ggml.architecture, has_mtp, ..Self::default() };
        new.copy(settings, SIZES)?;
        ggml.keys.iter().try_for_each(|keys| new.copy(settings, keys))?;
        if has_mtp {
            new.set("block_count", model.layers + 1);
            new.set("nextn_predict_layers", 1);
            if !["qwen35", "qwen35moe", "glm4moe"].contains(&ggml.architecture) {
                new.warnings.push(warning!(
                    EngineNeedsSetting,
                    "the layer for multi-token prediction needs a llama.cpp later than b9222"
                ));
            }
        }
        let window = sliding_window(settings).filter(|_| ggml.slides || model.decoder.is_some());
        window.filter(|_| !ggml.slides).map(|window| new.cut_context(model, window)).transpose()?;
        if !is_causal(config) {
            ensure!(
                window.is_none() && model.decoder.is_some(),
                Unsupported,
                "llama.cpp may attend otherwise than transformers where `is_causal` is false"
            );
            new.set("attention.causal", false);
        }
        new.add_rope(model)?;
        (ggml.write)(model, &mut new)?;
        Ok(new)
    }

    pub(super) fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.keys.set(key, value.into());
    }

    pub(super) fn copy(&mut self, settings: &Config, keys: &[Key]) -> Result<()> {
        for key in keys {
            key.read(settings)?.into_iter().for_each(|value| self.set(key.1, value));
        }
        Ok(())
    }

    /// Makes a key a list, with zeros for the layers that lack its part. A layer for multi-token
    /// prediction has all parts.
    pub(super) fn only_in(&mut self, key: &str, layers: impl Iterator<Item = bool>) {
        let layers = layers.chain(self.has_mtp.then_some(true));
        let each = layers.map(|has_it| if has_it { self.keys.get(key).clone() } else { 0.into() });
        self.set(key, each.collect::<Value>());
    }

    /// Cuts the context to a sliding window that llama.cpp does not apply.
    fn cut_context(&mut self, model: &GgmlModel, window: usize) -> Result<()> {
        let len = window - window % CONTEXT_STEP;
        ensure!(
            len > 0,
            Unsupported,
            "llama.cpp would ignore the config's `sliding_window` of {window}"
        );
        self.warnings.push(warning!(ContextLimited,
            "llama.cpp has no sliding window for this family, so the context is cut from {} to {len} tokens, where none is needed",
            model.size("max_position_embeddings")?
        ));
        self.set("context_length", len);
        self.set("attention.sliding_window", window);
        Ok(())
    }

    /// The sliding window of an architecture that has full attention in every so many layers.
    pub(super) fn add_periodic_window(&mut self, model: &GgmlModel) -> Result<()> {
        let period = sliding_window_period(&model.settings).ok_or_else(|| {
            error!(
                Unsupported,
                "llama.cpp needs the full-attention layers among `layer_types` evenly spaced"
            )
        })?;
        let context_len = model.size("max_position_embeddings")?;
        self.set(
            "attention.sliding_window",
            model.settings.size("sliding_window", Some(context_len))?,
        );
        self.set("attention.sliding_window_pattern", period);
        Ok(())
    }

    fn add_rope(&mut self, model: &GgmlModel) -> Result<()> {
        let rope = model.rope()?;
        self.set("rope.dimension_count", rope.len);
        self.set("rope.freq_base", rope.base);
        rope.local_base.inspect(|&base| self.set("rope.freq_base_swa", base));
        let attention_factor = self.add_rope_scaling(&rope, model.ggml.rope)?;
        if attention_factor != 1.0 {
            self.set(ATTENTION_FACTOR, attention_factor);
        }
        Ok(())
    }

    /// Adds the RoPE scaling, and returns the multiplier of queries and keys that is still to
    /// apply.
    fn add_rope_scaling(&mut self, rope: &Rope, tables: RopeTables) -> Result<f64> {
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
                self.set("rope.scaling.type", "linear");
                self.set("rope.scaling.factor", *factor);
                Ok(1.0)
            }
            // Layers with a base of their own would get YaRN's attention factor too.
            Scaling::Yarn(yarn) if rope.local_base.is_none() => self.add_yarn(yarn),
            Scaling::Long { short, long, original_len, attention_factor }
                if tables != RopeTables::None =>
            {
                self.set("rope.scaling.type", "longrope");
                self.set("rope.scaling.original_context_length", *original_len as usize);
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
        ensure!(
            // Kimi K2 is published with others, and the summary gives the flags for those.
            is_usual || self.architecture == "deepseek2",
            Unsupported,
            "llama.cpp would ignore YaRN's `beta_fast` and `beta_slow`"
        );
        self.set("rope.scaling.type", "yarn");
        self.set("rope.scaling.factor", yarn.factor);
        self.set("rope.scaling.original_context_length", yarn.original_len as usize);
        self.set("rope.scaling.yarn_beta_fast", yarn.high_rotations);
        self.set("rope.scaling.yarn_beta_slow", yarn.low_rotations);
        self.set("rope.scaling.yarn_truncate", yarn.truncates);
        Ok(yarn.attention_factor / yarn_mscale(yarn.factor, 1.0))
    }
}

impl GgmlModel {
    pub(super) fn rope(&self) -> Result<Rope> {
        Rope::new(&self.settings, self.size("head_dim")?, self.ggml.rotates_part)
    }
}
