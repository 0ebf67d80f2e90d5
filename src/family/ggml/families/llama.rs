//! Llama, and the families that differ from it in a few tensors or keys.

use serde_json::json;

use crate::error::{Result, ensure};
use crate::family::ggml::parts::*;
use crate::family::ggml::restore::{add_to_rope, restore_periodic_window};
use crate::family::ggml::rules::{Names, module, parameter};
use crate::family::ggml::settings::ATTENTION_FACTOR;
use crate::family::ggml::{Ggml, GgmlModel, Head, RopeTables, Settings};
use crate::family::{Config, is_off, rope};

pub(super) const LOG_MULTIPLIER: &str = "rope.scaling.yarn_log_multiplier";

pub(super) const LLAMA: Ggml = Ggml {
    architecture: "llama",
    model_types: &["llama"],
    class: "LlamaForCausalLM",
    names: Names { biases: &["attn", "ffn"], ..layers(&[NORMS, ROTARY_ATTENTION, MLP]) },
    rope: RopeTables::Any,
    applies_scales: true,
    ..PLAIN
};

pub(super) const MISTRAL: Ggml = Ggml {
    model_types: &["mistral", "ministral"],
    class: "MistralForCausalLM",
    marks: &["attention.sliding_window"],
    restore: restore_window,
    ..LLAMA
};

pub(super) const MIXTRAL: Ggml = Ggml {
    model_types: &["mixtral"],
    class: "MixtralForCausalLM",
    marks: &["expert_count"],
    names: layers(&[NORMS, ROTARY_ATTENTION, ("block_sparse_moe.", EXPERTS.1)]),
    keys: &[MLP_LEN, MIXTURE],
    ..MISTRAL
};

pub(super) const MINISTRAL_3: Ggml = Ggml {
    architecture: "mistral3",
    model_types: &["ministral3"],
    class: "Ministral3ForCausalLM",
    applies_scales: false,
    defaults: r#"{"head_dim": 128, "rms_norm_eps": 1e-5, "max_position_embeddings": 262144}"#,
    assumes: r#"{"hidden_act": "silu", "sliding_window": null}"#,
    write: |model, settings| {
        let stated = Config::from(rope::parameters(&model.settings));
        // llama.cpp takes `mscale` to be 1, and any other is a part of the attention factor.
        let has_own_factor = stated.get("mscale") != 1.0 || stated.has("attention_factor");
        if let Some(all_dim) = stated.get("mscale_all_dim").as_f64().filter(|_| !has_own_factor) {
            settings.keys.remove_in_text(ATTENTION_FACTOR);
            settings.set(LOG_MULTIPLIER, all_dim);
        }
        let step = add_temperature(&stated, settings)?;
        settings.set("rope.scaling.original_context_length", step);
        Ok(())
    },
    restore: |keys, config| {
        if !is_off(keys.get(LOG_MULTIPLIER)) {
            add_to_rope(config, json!({"mscale": 1.0, "mscale_all_dim": keys.get(LOG_MULTIPLIER)}));
        }
        restore_temperature(keys, config)
    },
    ..LLAMA
};

pub(super) const SMOLLM_3: Ggml = Ggml {
    architecture: "smollm3",
    model_types: &["smollm3"],
    class: "SmolLM3ForCausalLM",
    names: layers(&[NORMS, ROTARY_ATTENTION, MLP]),
    defaults: r#"{"rope_theta": 2000000.0, "max_position_embeddings": 32768,
        "tie_word_embeddings": true, "no_rope_layer_interval": 4}"#,
    assumes: r#"{"hidden_act": "silu", "use_sliding_window": false}"#,
    write: add_nope_layers,
    ..PLAIN
};

pub(super) const PHI_3: Ggml = Ggml {
    architecture: "phi3",
    model_types: &["phi3"],
    class: "Phi3ForCausalLM",
    names: layers(&[
        NORMS,
        ("self_attn.", &[module("qkv_proj", "attn_qkv"), OUTPUT]),
        ("mlp.", &[module("gate_up_proj", "ffn_up"), DOWN]),
    ]),
    fusions: &[],
    rope: RopeTables::ShortAndLong,
    rotates_part: true,
    has_square_queries: true,
    restore: restore_window,
    ..PLAIN
};

pub(super) const GPT_OSS: Ggml = Ggml {
    architecture: "gpt-oss",
    model_types: &["gpt_oss"],
    class: "GptOssForCausalLM",
    names: Names {
        biases: &["attn", "ffn"],
        ..layers(&[
            POST_NORMS,
            ATTENTION,
            ("self_attn.", &[parameter("sinks", "attn_sinks.weight")]),
            ("mlp.", &experts("router")),
        ])
    },
    head: Head::Always,
    assumes: r#"{"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "attention_bias": true}"#,
    keys: &[MLP_LEN, MIXTURE],
    slides: true,
    write: |model, settings| settings.add_periodic_window(model),
    restore: |keys, config| {
        if config.get("rope_scaling")["rope_type"] == "yarn" {
            add_to_rope(
                config,
                json!({"truncate": keys.get("rope.scaling.yarn_truncate") == true}),
            );
        }
        restore_periodic_window(keys, config)
    },
    ..PLAIN
};

pub(super) const OLMO_2: Ggml = Ggml {
    architecture: "olmo2",
    model_types: &["olmo2"],
    class: "Olmo2ForCausalLM",
    names: layers(&[
        ("", &[POST_ATTENTION_NORM, module("post_feedforward_layernorm", "post_ffw_norm")]),
        QK_NORMS,
        ATTENTION,
        MLP,
    ]),
    head: Head::Always,
    has_square_queries: true,
    restore: |keys, _| {
        let is_olmo_3 = keys.size("attention.sliding_window", None).is_ok();
        ensure!(!is_olmo_3, Unsupported, "OLMo 2 has no sliding window in transformers");
        Ok(())
    },
    ..PLAIN
};

pub(super) const OLMOE: Ggml = Ggml {
    architecture: "olmoe",
    model_types: &["olmoe"],
    class: "OlmoeForCausalLM",
    names: layers(&[NORMS, QK_NORMS, ATTENTION, EXPERTS]),
    assumes: r#"{"norm_topk_prob": false, "clip_qkv": null}"#,
    keys: &[MLP_LEN, MIXTURE],
    write: |model, _| {
        let is_grouped = model.size("num_key_value_heads")? != model.size("num_attention_heads")?;
        ensure!(
            !is_grouped,
            Unsupported,
            "llama.cpp's OLMoE needs as many key heads as query heads"
        );
        Ok(())
    },
    ..OLMO_2
};

/// The context has been cut to the sliding window, if there is one.
fn restore_window(keys: &Config, config: &mut Config) -> Result<()> {
    config.set("sliding_window", keys.size("attention.sliding_window", None).ok().into());
    Ok(())
}

/// Adds Mistral's scaling of queries, which grows every so many tokens, and gives that number.
pub(super) fn add_temperature(rope: &Config, settings: &mut Settings) -> Result<usize> {
    let scale = rope.get("llama_4_scaling_beta").as_f64();
    ensure!(
        scale.is_some(),
        InvalidFile,
        "the config's `rope_parameters` need a `llama_4_scaling_beta`"
    );
    settings.set("attention.temperature_scale", scale);
    rope.size("original_max_position_embeddings", None)
}

pub(super) fn restore_temperature(keys: &Config, config: &mut Config) -> Result<()> {
    let context_len = config.size("max_position_embeddings", None)?;
    let step = keys.size("rope.scaling.original_context_length", Some(context_len))?;
    let scale = keys.get("attention.temperature_scale").as_f64().unwrap_or(0.0);
    add_to_rope(
        config,
        json!({"llama_4_scaling_beta": scale, "original_max_position_embeddings": step}),
    );
    Ok(())
}

fn add_nope_layers(model: &GgmlModel, settings: &mut Settings) -> Result<()> {
    let interval = model.size("no_rope_layer_interval")?;
    let lacks_rope = |layer: usize| {
        model
            .settings
            .get("no_rope_layers")
            .get(layer)
            .map_or((layer + 1).is_multiple_of(interval), is_off)
    };
    ensure!(
        (0..model.layers).all(|layer| lacks_rope(layer) == (layer % 4 == 3)),
        Unsupported,
        "llama.cpp takes `no_rope_layers` to be every fourth"
    );
    settings.set(
        "attention.rope_pattern",
        Vec::from_iter((0..model.layers).map(|layer| !lacks_rope(layer))),
    );
    Ok(())
}
