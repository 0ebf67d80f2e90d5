//! Translates OpenAI's original gpt-oss checkpoint (config keys, tensor names, fused QKV) into
//! transformers' conventions, so that it can be run.

use serde_json::json;

use super::description::{Renames, rename};
use super::modules::as_generator;
use super::{Config, Family, View, reform};
use crate::error::{Locate, Result, ensure};

/// The modules that gpt-oss is published dense in, as globs of transformers' names.
pub(crate) const ALWAYS_DENSE: [&str; 4] =
    ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"];

const RENAMES: Renames = &[
    ("unembedding.", "lm_head."),
    ("embedding.", "embed_tokens."),
    ("block.", "layers."),
    (".attn.norm.", ".input_layernorm."),
    (".mlp.norm.", ".post_attention_layernorm."),
    (".scale", ".weight"),
    (".attn.out.", ".attn.o_proj."),
    (".attn.", ".self_attn."),
    (".gate.", ".router."),
    ("mlp1_bias", "mlp1_weight_bias"),
    ("mlp2_bias", "mlp2_weight_bias"),
    ("mlp1_", "experts.w13_"),
    ("mlp2_", "experts.w2_"),
];
const FUSED: &str = ".qkv.";

/// Whether a config is in OpenAI's original format, which has no `model_type`.
pub(crate) fn is_described_by(config: &Config) -> bool {
    config.model_type().is_empty() && config.has("experts_per_token")
}

pub(crate) fn restore_config(config: &Config) -> Config {
    let mut restored = config.clone();
    restored.set("model_type", "gpt_oss".into());
    restored.set("num_experts_per_tok", config.get("experts_per_token").clone());
    restored.set("num_local_experts", config.get("num_experts").clone());
    let rope = json!({
        "rope_type": "yarn",
        "factor": config.get("rope_scaling_factor"),
        "original_max_position_embeddings": config.get("initial_context_length"),
        "beta_fast": config.get("rope_ntk_beta"),
        "beta_slow": config.get("rope_ntk_alpha"),
        "truncate": false,
    });
    restored.set("rope_scaling", rope);
    restored
}

pub(crate) fn restore_names(config: &Config, views: Vec<View>) -> Result<Vec<View>> {
    let mut restored = Vec::new();
    for stored in views {
        let view = stored.clone().named(rename(&stored.name, RENAMES));
        if view.name.contains(FUSED) {
            restored.extend(split_attention(config, view).in_tensor(&stored.name)?);
        } else {
            restored.push(view);
        }
    }
    Ok(restored)
}

/// Tensors with [restored](restore_names) names, as transformers saves them.
pub(crate) fn as_published(config: &Config, views: Vec<View>) -> Result<Vec<View>> {
    reform(config, as_generator(config, views), |_, _| Some(Family::of(config).experts))
}

/// Splits a fused QKV weight or bias, whose heads are concatenated, into Q, K and V.
fn split_attention(config: &Config, fused: View) -> Result<[View; 3]> {
    let queries = config.size("num_attention_heads", None)?;
    let keys = config.size("num_key_value_heads", None)?;
    let head_dim = config.size("head_dim", None)?;
    let heads = queries + 2 * keys;
    let rows = fused.shape.first().copied().filter(|_| fused.shape.len() <= 2);
    let fits = rows.is_some() && rows == heads.checked_mul(head_dim);
    ensure!(fits, Shape, "does not match the config's {heads} heads of {head_dim} channels");

    let is_bias = fused.shape.len() == 1;
    let fused = fused.along(1).expect("a stored tensor is whole");
    let parts = [
        (".q_proj.", 0..queries),
        (".k_proj.", queries..queries + keys),
        (".v_proj.", queries + keys..heads),
    ];
    Ok(parts.map(|(name, range)| {
        let by_head: Vec<_> = range.map(|head| fused.deinterleave(head, heads, head_dim)).collect();
        let part = View::interleave(&by_head, head_dim).named(fused.name.replace(FUSED, name));
        if is_bias { part.in_shape(vec![by_head.len() * head_dim], 1) } else { part }
    }))
}
