//! Gemma 2 and 3.

use crate::error::Result;
use crate::family::Config;
use crate::family::ggml::keys::Key;
use crate::family::ggml::keys::Kind::{Number, Optional};
use crate::family::ggml::parts::*;
use crate::family::ggml::restore::restore_periodic_window;
use crate::family::ggml::rules::{Names, Part, module};
use crate::family::ggml::settings::ATTENTION_FACTOR;
use crate::family::ggml::{Ggml, GgmlModel, Head, Settings};

pub(super) const SANDWICH_NORMS: Part = (
    "",
    &[
        INPUT_NORM,
        POST_ATTENTION_NORM,
        module("pre_feedforward_layernorm", "ffn_norm"),
        module("post_feedforward_layernorm", "post_ffw_norm"),
    ],
);
pub(super) const LOGIT_CAP: &[Key] =
    &[Key(Optional, "final_logit_softcapping", "final_logit_softcapping")];
const QUERY_SCALAR: &str = "query_pre_attn_scalar";

pub(super) const GEMMA_2: Ggml = Ggml {
    architecture: "gemma2",
    model_types: &["gemma2"],
    class: "Gemma2ForCausalLM",
    names: Names { offsets_norms: true, ..layers(&[SANDWICH_NORMS, ATTENTION, MLP]) },
    head: Head::Never,
    assumes: r#"{"use_bidirectional_attention": false}"#,
    keys: &[
        MLP_LEN,
        &[
            Key(Number, "final_logit_softcapping", "final_logit_softcapping"),
            Key(Number, "attn_logit_softcapping", "attn_logit_softcapping"),
        ],
    ],
    slides: true,
    write,
    restore,
    ..PLAIN
};

pub(super) const GEMMA_3: Ggml = Ggml {
    architecture: "gemma3",
    model_types: &["gemma3_text", "gemma3"],
    class: "Gemma3ForCausalLM",
    names: Names { layer: &[SANDWICH_NORMS, QK_NORMS, ATTENTION, MLP], ..GEMMA_2.names },
    head: Head::Optional,
    keys: &[MLP_LEN, LOGIT_CAP],
    ..GEMMA_2
};

/// GGUF has no key for the query scalar, but RoPE can scale both queries and keys.
fn write(model: &GgmlModel, settings: &mut Settings) -> Result<()> {
    let implied = implied_scalar(&model.settings)?;
    let stated = model.settings.get(QUERY_SCALAR).as_f64().unwrap_or(implied);
    if stated != implied {
        let factor = settings.keys.get(ATTENTION_FACTOR).as_f64().unwrap_or(1.0);
        settings.set(ATTENTION_FACTOR, factor * (implied / stated).powf(0.25));
    }
    settings.add_periodic_window(model)
}

fn restore(keys: &Config, config: &mut Config) -> Result<()> {
    let factor = keys.get(ATTENTION_FACTOR).as_f64().unwrap_or(1.0);
    config.set(QUERY_SCALAR, ((implied_scalar(config)? / factor.powi(4)).round() as u64).into());
    let mut scaling = config.get("rope_scaling").clone();
    scaling.as_object_mut().map(|scaling| scaling.remove("attention_factor"));
    config.set("rope_scaling", scaling);
    if keys.has("rope.freq_base_swa") {
        config.set("rope_local_base_freq", keys.get("rope.freq_base_swa").clone());
    }
    restore_periodic_window(keys, config)
}

/// What llama.cpp divides scores by the root of. It knows the 27B models by their depth.
fn implied_scalar(config: &Config) -> Result<f64> {
    let size = |key| config.size(key, None);
    let depth_of_27b = if config.model_type() == "gemma2" { 46 } else { 62 };
    Ok(match size("num_hidden_layers")? == depth_of_27b {
        true => size("hidden_size")? / size("num_attention_heads")?,
        false => size("head_dim")?,
    } as f64)
}
