//! Rebuilds a transformers config from GGUF metadata: the inverse of [`Settings`](super::Settings).

use serde_json::{Value, json};

use super::names::ROPE_TABLES;
use super::parts::SIZES;
use super::settings::ATTENTION_FACTOR;
use super::{Ggml, GgmlModel, RopeTables, check_depth};
use crate::error::{Result, ensure, error};
use crate::family::rope::yarn_mscale;
use crate::family::{Config, Family, View, is_off};

/// The keys that are read here or by a family's own code, or that say no more than the tensors do.
#[rustfmt::skip]
const UNDERSTOOD: &[&str] = &[
    "pooling_type", "feed_forward_length", "nextn_predict_layers", "n_deepstack_layers",
    "full_attention_interval", "expert_count", "expert_feed_forward_length", "expert_gating_func",
    "expert_shared_feed_forward_length", "expert_group_count", "expert_group_used_count",
    "attention.causal", "attention.layer_norm_epsilon", "attention.recurrent_layers",
    "attention.rope_pattern", "attention.sliding_window", "attention.sliding_window_pattern",
    "attention.key_length_mla", "attention.key_length_swa", "attention.value_length_swa",
    "attention.temperature_scale", "attention.temperature_length", "rope.dimension_count",
    "rope.dimension_count_swa", "rope.dimension_sections", "rope.freq_base", "rope.freq_base_swa",
    "rope.scaling.type", "rope.scaling.factor", "rope.scaling.attn_factor",
    "rope.scaling.original_context_length", "rope.scaling.yarn_truncate",
    "rope.scaling.yarn_log_multiplier", "rope.scaling.finetuned",
    "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow",
];
/// Keys that change nothing at these values.
const NEUTRAL: [(&str, f64); 2] =
    [("rope.scaling.yarn_ext_factor", 1.0), ("expert_weights_scale", 1.0)];
/// The keys that older files lack, and the axis of a tensor that tells each.
const TOLD_BY_TENSORS: [(&str, &str, usize); 4] = [
    ("vocab_size", "token_embd.weight", 0),
    ("expert_count", "ffn_down_exps.weight", 0),
    ("expert_feed_forward_length", "ffn_down_exps.weight", 2),
    ("expert_shared_feed_forward_length", "ffn_down_shexp.weight", 1),
];

// What only the tensors tell, and is added to the keys for the families' own code.
pub(super) const KEYS_AS_VALUES: &str = "attention.keys_as_values";
pub(super) const HAS_QK_NORMS: &str = "attention.has_qk_norms";
pub(super) const HAS_CONVOLUTION_BIAS: &str = "ssm.has_conv_bias";

/// The config of a GGUF. `keys` is its metadata without the architecture prefix, and `table` reads
/// a RoPE table by name, if the file has it.
pub(crate) fn restore_config(
    architecture: &str,
    mut keys: Config,
    views: &[View],
    table: impl Fn(&str) -> Result<Option<Vec<f32>>>,
) -> Result<Config> {
    let ggml = entry_for(architecture, &keys)?;
    let copied = || SIZES.iter().chain(ggml.keys.iter().copied().flatten());
    check_keys(architecture, &keys, |name| copied().any(|key| key.1 == name))?;
    let shape = |module: &str| {
        let is_it = |view: &&View| {
            view.name.strip_suffix(module).is_some_and(|start| {
                start.is_empty() || start.starts_with("blk.") && start.ends_with('.')
            })
        };
        views.iter().find(is_it).map(|view| &view.shape)
    };
    for (key, module, axis) in TOLD_BY_TENSORS {
        shape(module).and_then(|shape| shape.get(axis)).inspect(|&&len| keys.set(key, len.into()));
    }
    let count = |end| views.iter().filter(|view| view.name.ends_with(end)).count();
    keys.set(KEYS_AS_VALUES, (count(".attn_v.weight") < count(".attn_k.weight")).into());
    keys.set(
        HAS_CONVOLUTION_BIAS,
        (count(".ssm_conv1d.bias") == count(".ssm_conv1d.weight")).into(),
    );
    keys.set(HAS_QK_NORMS, (count(".attn_q_norm.weight") > 0).into());
    for name in ROPE_TABLES {
        table(name)?.into_iter().for_each(|table| keys.set(name, table.into()));
    }

    let mut config = Config::default();
    config.set("architectures", json!([ggml.class]));
    config.set("model_type", ggml.model_types[0].into());
    copied().for_each(|key| key.restore(&keys, &mut config));
    let blocks = check_depth(config.size("num_hidden_layers", None)?)?;
    if let Ok(mtp_layers) = keys.size("nextn_predict_layers", None) {
        config.set("num_hidden_layers", blocks.saturating_sub(mtp_layers).into());
        config.set("num_nextn_predict_layers", mtp_layers.into());
    }
    let heads = config.size("num_attention_heads", None)?;
    let head_dim = config.size("hidden_size", None)? / heads;
    config = config
        .with_defaults(&json!({"num_key_value_heads": heads, "head_dim": head_dim}).to_string());
    config
        .set("tie_word_embeddings", views.iter().all(|view| *view.name != *"output.weight").into());
    for (key, module) in [("attention_bias", "attn_q.bias"), ("mlp_bias", "ffn_up.bias")] {
        shape(module).inspect(|_| config.set(key, true.into()));
    }
    if keys.get("attention.causal") == false {
        config.set("is_causal", false.into());
    }
    let mut config = config.with_defaults(ggml.assumes);
    add_rope(&mut config, ggml, &keys)?;
    (ggml.restore)(&keys, &mut config)?;
    Family::ignored_keys(&config).into_iter().for_each(|key| config.remove_in_text(key));

    let rotated = GgmlModel::new(&config)?.rope()?.len;
    let stated = keys.size("rope.dimension_count", Some(rotated))?;
    ensure!(
        stated == rotated,
        Unsupported,
        "its `rope.dimension_count` is {stated}, and transformers rotates {rotated} channels of a head"
    );
    Ok(config)
}

/// Among the entries of an architecture, the one with the most marks that the keys all have.
fn entry_for(architecture: &str, keys: &Config) -> Result<&'static Ggml> {
    let fitting = Ggml::named(architecture)
        .filter(|ggml| ggml.marks.iter().all(|mark| keys.size(mark, None).is_ok()));
    fitting.min_by_key(|ggml| std::cmp::Reverse(ggml.marks.len())).ok_or_else(|| {
        error!(
            Unsupported,
            "GGUF architecture `{architecture}` has no known equivalent in transformers"
        )
    })
}

/// Refuses a key that may make llama.cpp compute something else than the config says.
fn check_keys(architecture: &str, keys: &Config, is_copied: impl Fn(&str) -> bool) -> Result<()> {
    for (key, value) in keys.entries() {
        let is_known = UNDERSTOOD.contains(&key)
            || is_copied(key)
            || NEUTRAL.iter().any(|&(known, neutral)| known == key && value == neutral)
            // State-space layers would have tensors, which are refused by name.
            || key.starts_with("ssm.");
        ensure!(
            is_known || is_off(&value),
            Unsupported,
            "transformers has no setting for `{architecture}.{key}` = {value}"
        );
    }
    Ok(())
}

/// Sets `layer_types`, from each layer's number.
pub(super) fn set_layer_types(
    config: &mut Config,
    kind_of: impl Fn(usize) -> &'static str,
) -> Result<()> {
    config.set("layer_types", (0..config.size("num_hidden_layers", None)?).map(kind_of).collect());
    Ok(())
}

/// The value of a key for one layer. A key that is no list has it for all.
pub(super) fn in_layer<'a>(keys: &'a Config, key: &str, layer: usize) -> &'a Value {
    keys.get(key).get(layer).unwrap_or(keys.get(key))
}

/// The inverse of [`add_periodic_window`](super::Settings::add_periodic_window).
pub(super) fn restore_periodic_window(keys: &Config, config: &mut Config) -> Result<()> {
    let window = keys.size("attention.sliding_window", None).ok();
    let usual = Family::settings(config).size("sliding_window_pattern", None).ok();
    let period = window.map_or(Ok(1), |_| keys.size("attention.sliding_window_pattern", usual))?;
    window.inspect(|&window| config.set("sliding_window", window.into()));
    set_layer_types(config, |layer| match (layer + 1) % period {
        0 => "full_attention",
        _ => "sliding_attention",
    })
}

/// Adds parameters to those that RoPE's scaling has been given.
pub(super) fn add_to_rope(config: &mut Config, parameters: Value) {
    let stated = [config.get("rope_scaling").clone(), parameters];
    config.set(
        "rope_scaling",
        stated
            .iter()
            .filter_map(Value::as_object)
            .flatten()
            .map(|(key, value)| (key, value.clone()))
            .collect(),
    );
}

fn add_rope(config: &mut Config, ggml: &Ggml, keys: &Config) -> Result<()> {
    config.set("rope_theta", keys.get("rope.freq_base").as_f64().unwrap_or(10_000.0).into());
    let context_len = config.size("max_position_embeddings", None)?;
    let original_len = keys.size("rope.scaling.original_context_length", Some(context_len))?;
    if ggml.rotates_part {
        let head_dim = config.size("head_dim", None)?;
        let rotated = keys.size("rope.dimension_count", Some(head_dim))?;
        config.set("partial_rotary_factor", (rotated as f64 / head_dim as f64).into());
    }
    if ggml.rope == RopeTables::ShortAndLong {
        config.set("original_max_position_embeddings", original_len.into());
    }
    let [factor, attention_factor] =
        ["rope.scaling.factor", ATTENTION_FACTOR].map(|key| keys.get(key).as_f64().unwrap_or(1.0));
    let [single, short, long] = ROPE_TABLES.map(|name| {
        let table = serde_json::from_value::<Vec<f32>>(keys.get(name).clone());
        table.ok().filter(|_| ggml.rope != RopeTables::None)
    });
    let scaling = match (keys.get("rope.scaling.type").as_str(), single, short.zip(long)) {
        (Some("yarn"), ..) => {
            let mut yarn = json!({
                "rope_type": "yarn",
                "factor": factor,
                "original_max_position_embeddings": original_len,
                "truncate": keys.get("rope.scaling.yarn_truncate") != false,
            });
            for beta in ["beta_fast", "beta_slow"] {
                keys.get(&format!("rope.scaling.yarn_{beta}"))
                    .as_f64()
                    .inspect(|&turns| yarn[beta] = turns.into());
            }
            if attention_factor != 1.0 {
                yarn["attention_factor"] = (attention_factor * yarn_mscale(factor, 1.0)).into();
            }
            yarn
        }
        (Some("linear") | None, ..) if factor != 1.0 => {
            json!({"rope_type": "linear", "factor": factor})
        }
        (_, Some(freq_factors), _) => scaling_with(config, &freq_factors)?,
        (.., Some((short, long))) => long_rope(&short, &long, original_len, attention_factor),
        _ => json!({"rope_type": "default"}),
    };
    config.set("rope_scaling", scaling);
    Ok(())
}

/// The simplest RoPE scaling that gives these frequency factors.
fn scaling_with(config: &Config, freq_factors: &[f32]) -> Result<Value> {
    let factor = freq_factors.last().copied().unwrap_or(1.0);
    let linear = json!({"rope_type": "linear", "factor": factor});
    let llama3 = json!({
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    });
    for candidate in [linear, llama3] {
        let mut scaled = config.clone();
        scaled.set("rope_scaling", candidate.clone());
        let computed = GgmlModel::new(&scaled)?.rope()?.freq_factors().unwrap_or_default();
        if computed
            .iter()
            .zip(freq_factors)
            .all(|(&value, stored)| (value as f32 / stored - 1.0).abs() < 1e-4)
        {
            return Ok(candidate);
        }
    }
    Ok(long_rope(freq_factors, freq_factors, config.size("max_position_embeddings", None)?, 1.0))
}

fn long_rope(short: &[f32], long: &[f32], original_len: usize, attention_factor: f64) -> Value {
    json!({
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": original_len,
        "attention_factor": attention_factor,
    })
}
