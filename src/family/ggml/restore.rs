//! Rebuilds a transformers config from GGUF metadata: the inverse of [`Settings`](super::Settings).

use serde_json::{Value, json};

use super::names::ROPE_TABLES;
use super::settings::implied_query_scalar;
use super::{Ggml, GgmlModel, RopeTables, families, supports_gguf};
use crate::error::{Result, ensure, error};
use crate::family::decoder::{Decoder, Extent, HEAD, Module};
use crate::family::rope::yarn_mscale;
use crate::family::{Config, Family, View, is_off};

/// GGUF metadata keys that are copied as they are, each with its config key.
const COPIED: [(&str, &str); 10] = [
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
];

/// The other keys that are read here, or that say nothing beyond what the tensors do.
#[rustfmt::skip]
const UNDERSTOOD: [&str; 19] = [
    "vocab_size", "pooling_type", "expert_count", "expert_feed_forward_length", "attention.causal",
    "attention.value_length", "attention.sliding_window", "attention.sliding_window_pattern",
    "rope.dimension_count", "rope.freq_base", "rope.freq_base_swa", "rope.scaling.type",
    "rope.scaling.factor", "rope.scaling.attn_factor", "rope.scaling.original_context_length",
    "rope.scaling.yarn_truncate", "rope.scaling.finetuned", "expert_group_count",
    "expert_group_used_count",
];
/// Keys that change nothing at these values.
const NEUTRAL: [(&str, f64); 4] = [
    ("rope.scaling.yarn_beta_fast", 32.0),
    ("rope.scaling.yarn_beta_slow", 1.0),
    ("rope.scaling.yarn_ext_factor", 1.0),
    ("expert_weights_scale", 1.0),
];

/// The GGUF key by which Granite says whether it has RoPE at all, and Granite 4's config key for that.
const HAS_ROPE: &str = "rope.scaling.finetuned";
const ROPE_SWITCH: &str = "position_embedding_type";
const SHARED_LEN: &str = "expert_shared_feed_forward_length";

/// The config of a GGUF. `keys` is its metadata without the architecture prefix, and `table` reads
/// a RoPE table by name, if the file has it.
pub(crate) fn restore_config(
    architecture: &str,
    keys: &Config,
    views: &[View],
    table: impl Fn(&str) -> Result<Option<Vec<f32>>>,
) -> Result<Config> {
    let (family, decoder) = family_of(architecture, keys)?;
    let ggml = family.ggml().expect("it was found by its architecture");
    check_keys(architecture, decoder, keys)?;
    let mut config = Config::default();
    config.set("architectures", json!([decoder.class]));
    config.set("model_type", family.model_types[0].into());
    let scalars = decoder.scalars.iter().map(|&(key, gguf_key)| (gguf_key, key));
    for (gguf_key, key) in COPIED.into_iter().chain(scalars).filter(|(key, _)| keys.has(key)) {
        // llama.cpp's converter lists a value for each layer of a hybrid family.
        let value = keys.get(gguf_key);
        let alike = value.as_array().filter(|each| each.iter().all(|one| *one == each[0]));
        config.set(key, alike.and_then(|each| each.first()).unwrap_or(value).clone());
    }
    let heads = config.size("num_attention_heads", None)?;
    config.set("num_key_value_heads", config.size("num_key_value_heads", Some(heads))?.into());
    config.set(
        "head_dim",
        config.size("head_dim", Some(config.size("hidden_size", None)? / heads))?.into(),
    );
    infer_from_tensors(&mut config, decoder, views);
    add_sliding_window(&mut config, decoder, ggml, keys, views.len())?;
    if decoder.reads_key(ROPE_SWITCH) {
        add_granite_4(&mut config, keys, views.len())?;
    }
    if keys.get("attention.causal") == false {
        config.set("is_causal", false.into());
    }

    let mut config = config.with_defaults(ggml.assumes);
    let attention_factor = keys.get("rope.scaling.attn_factor").as_f64().unwrap_or(1.0);
    let implied = implied_query_scalar(&GgmlModel::new(&config)?);
    if let Some(implied) = implied {
        config.set(
            "query_pre_attn_scalar",
            ((implied / attention_factor.powi(4)).round() as u64).into(),
        );
    }
    add_rope(&mut config, ggml, keys, implied.map_or(attention_factor, |_| 1.0), table)?;
    Ok(config)
}

/// Refuses a key that may make llama.cpp compute something else than the config says.
fn check_keys(architecture: &str, decoder: &Decoder, keys: &Config) -> Result<()> {
    for (key, value) in keys.entries() {
        let is_known = UNDERSTOOD.contains(&key)
            || COPIED.iter().any(|&(known, _)| known == key)
            || decoder.scalars.iter().any(|&(_, known)| known == key)
            || NEUTRAL.iter().any(|&(known, neutral)| known == key && value == neutral)
            // State-space layers would have tensors, which are refused by name.
            || key.starts_with("ssm.");

        let lacks_rope = architecture.starts_with("granite")
            && key == HAS_ROPE
            && value == false
            && !decoder.reads_key(ROPE_SWITCH);
        ensure!(
            (is_known || is_off(&value)) && !lacks_rope,
            Unsupported,
            "transformers has no setting for `{architecture}.{key}` = {value}"
        );
    }
    Ok(())
}

/// Among the families of an architecture, the first that has what the keys describe.
fn family_of(architecture: &str, keys: &Config) -> Result<(&'static Family, &'static Decoder)> {
    let has_experts = keys.size("expert_count", None).is_ok();
    let has_window = keys.size("attention.sliding_window", None).is_ok();
    let is_granite_4 = architecture == "granite" && keys.size(SHARED_LEN, None).is_ok();
    let fitting: Vec<_> = families(architecture)
        .filter_map(|family| Some((family, family.decoder.as_ref()?)))
        .filter(|(_, decoder)| match decoder.reads_key(ROPE_SWITCH) {
            true => is_granite_4,
            false => decoder.uses(Extent::Experts) == has_experts && !is_granite_4,
        })
        .collect();
    fitting
        .iter()
        .find(|(_, decoder)| has_window && always_slides(decoder))
        .or(fitting.first())
        .copied()
        .ok_or_else(|| {
            let known = Family::listed(supports_gguf);
            error!(
                Unsupported,
                "GGUF architecture `{architecture}` has no known equivalent in transformers \
                 (supported types: {known})"
            )
        })
}

/// Whether `sliding_window` alone turns the sliding window on, without `use_sliding_window`.
fn always_slides(decoder: &Decoder) -> bool {
    decoder.reads_key("sliding_window") && !decoder.reads_key("use_sliding_window")
}

fn infer_from_tensors(config: &mut Config, decoder: &Decoder, views: &[View]) {
    let shape =
        |name: &str| views.iter().find(|view| *view.name == *name).map(|view| &view.shape[..]);
    if let Some([tokens, _]) = shape("token_embd.weight") {
        config.set("vocab_size", (*tokens).into());
    }
    config.set("tie_word_embeddings", shape(&format!("{}.weight", HEAD.ggml)).is_none().into());
    let has_bias = |module: &&Module| shape(&format!("blk.0.{}.bias", module.ggml)).is_some();
    for module in decoder.modules().filter(has_bias) {
        let key = module.bias_keys().iter().find(|key| decoder.reads_key(key));
        key.inspect(|key| config.set(key, true.into()));
    }
    if let Some(&[experts, _, len]) = shape("blk.0.ffn_down_exps.weight") {
        let [count_key, len_key] = match Family::settings(config).has("moe_intermediate_size") {
            true => ["num_experts", "moe_intermediate_size"],
            false => ["num_local_experts", "intermediate_size"],
        };
        config.set(count_key, experts.into());
        config.set(len_key, len.into());
    }
    if let Some(&[_, len]) = shape("blk.0.ffn_down_shexp.weight") {
        config.set("shared_expert_intermediate_size", len.into());
    }
}

/// Granite 4's keys, for a model of attention layers alone.
fn add_granite_4(config: &mut Config, keys: &Config, tensors: usize) -> Result<()> {
    let layers = config.size("num_hidden_layers", None)?;
    ensure!(layers <= tensors, InvalidFile, "claims {layers} layers, but has {tensors} tensors");
    config.set("layer_types", vec!["attention"; layers].into());
    config.set(ROPE_SWITCH, if keys.get(HAS_ROPE) == false { "nope" } else { "rope" }.into());
    config.set("shared_intermediate_size", keys.get(SHARED_LEN).clone());
    if !config.has("num_local_experts") {
        config.set("num_local_experts", 0.into());
        config.set("num_experts_per_tok", 0.into());
    }
    Ok(())
}

fn add_sliding_window(
    config: &mut Config,
    decoder: &Decoder,
    ggml: &Ggml,
    keys: &Config,
    tensors: usize,
) -> Result<()> {
    let window = keys.size("attention.sliding_window", None).ok();
    if !ggml.has_sliding_window {
        // The context has been cut to the sliding window, if there is one.
        if window.is_some() && always_slides(decoder) {
            config.set("sliding_window", window.into());
        }
        return Ok(());
    }
    let usual = Family::settings(config).size("sliding_window_pattern", None).ok();
    let period = window.map_or(Ok(1), |_| keys.size("attention.sliding_window_pattern", usual))?;
    let layers = config.size("num_hidden_layers", None)?;
    ensure!(layers <= tensors, InvalidFile, "claims {layers} layers, but has {tensors} tensors");
    let kind = |layer: usize| {
        if layer.is_multiple_of(period) { "full_attention" } else { "sliding_attention" }
    };
    config.set("layer_types", (1..=layers).map(kind).collect());
    window.inspect(|&window| config.set("sliding_window", window.into()));
    Ok(())
}

fn add_rope(
    config: &mut Config,
    ggml: &Ggml,
    keys: &Config,
    attention_factor: f64,
    table: impl Fn(&str) -> Result<Option<Vec<f32>>>,
) -> Result<()> {
    config.set("rope_theta", keys.get("rope.freq_base").as_f64().unwrap_or(10_000.0).into());
    if Family::settings(config).has("rope_local_base_freq") && keys.has("rope.freq_base_swa") {
        config.set("rope_local_base_freq", keys.get("rope.freq_base_swa").clone());
    }
    let head_dim = config.size("head_dim", None)?;
    let context_len = config.size("max_position_embeddings", None)?;
    let original_len = keys.size("rope.scaling.original_context_length", Some(context_len))?;
    let rotated = keys.size("rope.dimension_count", Some(head_dim))?;
    let is_partial = ggml.rope_tables == RopeTables::ShortAndLong;
    ensure!(
        is_partial || rotated == head_dim,
        Unsupported,
        "its `rope.dimension_count` is {rotated}, and transformers rotates all {head_dim} channels of a head"
    );
    if is_partial {
        config.set("partial_rotary_factor", (rotated as f64 / head_dim as f64).into());
        config.set("original_max_position_embeddings", original_len.into());
    }
    let factor = keys.get("rope.scaling.factor").as_f64().unwrap_or(1.0);
    let scaling = match keys.get("rope.scaling.type").as_str() {
        Some("yarn") => {
            let truncates =
                keys.get("rope.scaling.yarn_truncate").as_bool().unwrap_or(ggml.truncates_yarn);
            let mut yarn = json!({
                "rope_type": "yarn",
                "factor": factor,
                "original_max_position_embeddings": original_len,
                "truncate": truncates,
            });
            if attention_factor != 1.0 {
                yarn["attention_factor"] = (attention_factor * yarn_mscale(factor, 1.0)).into();
            }
            yarn
        }
        Some("linear") | None if factor != 1.0 => json!({"rope_type": "linear", "factor": factor}),
        _ => scaling_by_tables(config, original_len, attention_factor, table)?,
    };
    config.set("rope_scaling", scaling);
    Ok(())
}

fn scaling_by_tables(
    config: &Config,
    original_len: usize,
    attention_factor: f64,
    table: impl Fn(&str) -> Result<Option<Vec<f32>>>,
) -> Result<Value> {
    let [single, short, long] = ROPE_TABLES.map(table);
    if let Some(freq_factors) = single? {
        return scaling_with(config, &freq_factors);
    }
    Ok(match short?.zip(long?) {
        Some((short, long)) => long_rope(&short, &long, original_len, attention_factor),
        None => json!({"rope_type": "default"}),
    })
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
        let computed = GgmlModel::new(&scaled)?.rope.freq_factors().unwrap_or_default();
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
