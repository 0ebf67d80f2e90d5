//! DeepSeek-V3, and the families that have its router, with or without its multi-head latent
//! attention (MLA).

use serde_json::json;

use super::llama::{LOG_MULTIPLIER, add_temperature, restore_temperature};
use super::qwen::QKV_BIASES;
use crate::error::{Result, ensure};
use crate::family::ggml::keys::Key;
use crate::family::ggml::keys::Kind::{Count, Size};
use crate::family::ggml::operations::Operation::{PerHead, Rows};
use crate::family::ggml::operations::{Selection, per_head};
use crate::family::ggml::parts::*;
use crate::family::ggml::restore::{HAS_QK_NORMS, add_to_rope};
use crate::family::ggml::rules::{Names, Part, module};
use crate::family::ggml::settings::ATTENTION_FACTOR;
use crate::family::ggml::{Ggml, GgmlModel, Head, Settings};
use crate::family::{Config, rope};

const GATING: &str = "expert_gating_func";
const DENSE_LAYERS: &[Key] = &[Key(Count, "leading_dense_block_count", "first_k_dense_replace")];
const LATENT_SIZES: &[Key] = &[
    Key(Count, "attention.q_lora_rank", "q_lora_rank"),
    Key(Size, "attention.kv_lora_rank", "kv_lora_rank"),
    Key(Size, "attention.value_length_mla", "v_head_dim"),
    Key(Size, "rope.dimension_count", "qk_rope_head_dim"),
];
const LATENT: Part = (
    "self_attn.",
    &[
        module("kv_a_proj_with_mqa", "attn_kv_a_mqa"),
        module("kv_a_layernorm", "attn_kv_a_norm"),
        // llama.cpp multiplies by the keys' half along its outputs, which no blocks run along.
        module("kv_b_proj", "attn_k_b attn_v_b").with(&[Rows(part_values), PerHead]).sensitive(),
        QUERY.optional(),
        OUTPUT,
    ],
);
const LATENT_QUERIES: Part = (
    "self_attn.",
    &[
        module("q_a_proj", "attn_q_a"),
        module("q_a_layernorm", "attn_q_a_norm"),
        module("q_b_proj", "attn_q_b"),
    ],
);
const BIAS: Part = ("mlp.gate.", ROUTING_BIAS);
const SHARED_EXPERTS: Part = ("mlp.shared_experts.", SHARED);

/// llama.cpp's converter leaves out its layer for multi-token prediction.
pub(super) const DEEPSEEK_V3: Ggml = Ggml {
    architecture: "deepseek2",
    model_types: &["deepseek_v3", "kimi_k2", "kimi_k25"],
    class: "DeepseekV3ForCausalLM",
    names: layers(&[NORMS, LATENT, LATENT_QUERIES, MLP, EXPERTS, BIAS, SHARED_EXPERTS, MTP]),
    defaults: r#"{"max_position_embeddings": 4096, "n_shared_experts": 1, "first_k_dense_replace": 3,
        "routed_scaling_factor": 2.5, "norm_topk_prob": true, "n_group": 8, "topk_group": 4}"#,
    assumes: r#"{"hidden_act": "silu", "rope_interleave": true, "scoring_func": "sigmoid"}"#,
    keys: &[MLP_LEN, GROUPED_MIXTURE, DENSE_LAYERS, LATENT_SIZES],
    prepare: use_rotary_heads,
    write: |model, settings| add_latent(model, settings, SIGMOID),
    restore: |keys, config| {
        // llama.cpp knows GLM-4.7-Flash by its vocabulary.
        let is_sigmoid =
            keys.get(GATING) == SIGMOID || !keys.has(GATING) && keys.get("vocab_size") == 154_880;
        ensure!(is_sigmoid, Unsupported, "it routes by a softmax, and DeepSeek-V3 by a sigmoid");
        restore_latent(keys, config)
    },
    ..PLAIN
};

pub(super) const GLM_4_LITE: Ggml = Ggml {
    model_types: &["glm4_moe_lite"],
    class: "Glm4MoeLiteForCausalLM",
    marks: &["nextn_predict_layers"],
    mtp: Some(&[]),
    defaults: r#"{"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "n_shared_experts": 1,
        "routed_scaling_factor": 1.8, "norm_topk_prob": true, "n_group": 1, "topk_group": 1}"#,
    prepare: |settings| {
        let kinds = settings.get("mlp_layer_types").as_array();
        let dense =
            kinds.map_or(1, |kinds| kinds.iter().take_while(|&kind| kind == "dense").count());
        settings.set("first_k_dense_replace", dense.into());
        use_rotary_heads(settings)
    },
    restore: |keys, config| {
        let dense = config.size("first_k_dense_replace", None).unwrap_or(0);
        let layers = 0..config.size("num_hidden_layers", None)?;
        config.set(
            "mlp_layer_types",
            layers.map(|layer| if layer < dense { "dense" } else { "sparse" }).collect(),
        );
        (DEEPSEEK_V3.restore)(keys, config)
    },
    ..DEEPSEEK_V3
};

pub(super) const MISTRAL_4: Ggml = Ggml {
    architecture: "mistral4",
    model_types: &["mistral4"],
    class: "Mistral4ForCausalLM",
    fuses_experts: true,
    defaults: r#"{"max_position_embeddings": 1048576, "n_shared_experts": 1,
        "routed_scaling_factor": 1.0, "norm_topk_prob": true, "n_group": 1, "topk_group": 1}"#,
    assumes: r#"{"hidden_act": "silu", "rope_interleave": true}"#,
    write: |model, settings| {
        let step = add_temperature(&rope::parameters(&model.settings).into(), settings)?;
        settings.set("attention.temperature_length", step);
        add_latent(model, settings, SOFTMAX)?;
        let multiplier = settings.keys.get(LOG_MULTIPLIER);
        ensure!(
            multiplier.is_null() || multiplier == 0.1,
            Unsupported,
            "llama.cpp takes YaRN's `mscale` to be 1"
        );
        Ok(())
    },
    restore: |keys, config| {
        restore_latent(keys, config)?;
        let rotated = config.size("qk_rope_head_dim", None)? as f64;
        let share = rotated / keys.size("attention.key_length_mla", None)? as f64;
        add_to_rope(config, json!({"partial_rotary_factor": share}));
        restore_temperature(keys, config)
    },
    ..DEEPSEEK_V3
};

pub(super) const GLM_4: Ggml = Ggml {
    architecture: "glm4moe",
    model_types: &["glm4_moe"],
    class: "Glm4MoeForCausalLM",
    names: Names {
        biases: QKV_BIASES,
        ..layers(&[POST_NORMS, QK_NORMS, ATTENTION, MLP, EXPERTS, BIAS, SHARED_EXPERTS, MTP])
    },
    mtp: Some(&[]),
    defaults: r#"{"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "n_shared_experts": 1,
        "partial_rotary_factor": 0.5, "first_k_dense_replace": 1, "routed_scaling_factor": 1.0,
        "norm_topk_prob": true, "n_group": 1, "topk_group": 1}"#,
    assumes: r#"{"hidden_act": "silu"}"#,
    keys: &[MLP_LEN, GROUPED_MIXTURE, DENSE_LAYERS],
    rotates_part: true,
    write: |_, settings| {
        settle_groups(settings);
        settings.set(GATING, SIGMOID);
        Ok(())
    },
    restore: |keys, config| {
        config.set("use_qk_norm", keys.get(HAS_QK_NORMS).clone());
        Ok(())
    },
    ..PLAIN
};

pub(super) const MINIMAX_M2: Ggml = Ggml {
    architecture: "minimax-m2",
    model_types: &["minimax_m2"],
    class: "MiniMaxM2ForCausalLM",
    names: layers(&[
        NORMS,
        QK_NORMS,
        ATTENTION,
        ("block_sparse_moe.", EXPERTS.1),
        ("block_sparse_moe.", ROUTING_BIAS),
    ]),
    head: Head::Always,
    defaults: r#"{"head_dim": 128, "rope_theta": 5000000.0, "max_position_embeddings": 196608}"#,
    assumes: r#"{"hidden_act": "silu", "scoring_func": "sigmoid"}"#,
    keys: &[MLP_LEN, MIXTURE],
    rotates_part: true,
    prepare: |settings| {
        let rotated = settings.get("rotary_dim").as_f64();
        if let Some(rotated) = rotated.filter(|_| settings.get("partial_rotary_factor").is_null()) {
            settings.set(
                "partial_rotary_factor",
                (rotated / settings.size("head_dim", None)? as f64).into(),
            );
        }
        Ok(())
    },
    write: GLM_4.write,
    ..PLAIN
};

/// llama.cpp aborts if a router may choose from all of several groups.
pub(super) fn settle_groups(settings: &mut Settings) {
    let keys = ["expert_group_count", "expert_group_used_count"];
    if settings.keys.has(keys[0]) && settings.keys.get(keys[0]) == settings.keys.get(keys[1]) {
        keys.into_iter().for_each(|key| settings.set(key, 1));
    }
}

/// RoPE turns only these channels of a head, and all of them.
fn use_rotary_heads(settings: &mut Config) -> Result<()> {
    settings.set("head_dim", settings.size("qk_rope_head_dim", None)?.into());
    Ok(())
}

fn part_values(settings: &Config, rows: usize) -> Option<Selection> {
    let size = |key| settings.size(key, None).ok();
    per_head(rows, size("num_attention_heads")?, &[size("qk_nope_head_dim")?, size("v_head_dim")?])
}

/// llama.cpp attends to the latent, as to one head of keys and values.
fn add_latent(model: &GgmlModel, settings: &mut Settings, gating: usize) -> Result<()> {
    let (latent, rotated) = (model.size("kv_lora_rank")?, model.size("qk_rope_head_dim")?);
    settings.set("attention.head_count_kv", 1);
    settings.set("attention.key_length", latent + rotated);
    settings.set("attention.value_length", latent);
    settings.set("attention.key_length_mla", model.size("qk_nope_head_dim")? + rotated);
    settings.set(GATING, gating);
    settle_groups(settings);

    let stated = Config::from(rope::parameters(&model.settings));
    match stated.get("rope_type").as_str() {
        None | Some("default") => {}
        kind => {
            let all_dim = stated.get("mscale_all_dim").as_f64().filter(|&all| all > 0.0);
            ensure!(
                kind == Some("yarn")
                    && all_dim.is_some()
                    && all_dim == stated.get("mscale").as_f64()
                    && !stated.has("attention_factor"),
                Unsupported,
                "llama.cpp scales the RoPE of latent attention only by YaRN, with `mscale` equal to `mscale_all_dim`"
            );
            settings.keys.remove_in_text(ATTENTION_FACTOR);
            settings.set(LOG_MULTIPLIER, all_dim.map(|all| 0.1 * all));
        }
    }
    Ok(())
}

fn restore_latent(keys: &Config, config: &mut Config) -> Result<()> {
    let rotated = config.size("qk_rope_head_dim", None)?;
    config.set(
        "qk_nope_head_dim",
        keys.size("attention.key_length_mla", None)?.saturating_sub(rotated).into(),
    );
    config.set("num_key_value_heads", config.get("num_attention_heads").clone());
    config.set("q_lora_rank", config.size("q_lora_rank", None).ok().into());
    config.remove_in_text("head_dim");
    if let Some(multiplier) = keys.get(LOG_MULTIPLIER).as_f64() {
        add_to_rope(
            config,
            json!({"mscale": multiplier / 0.1, "mscale_all_dim": multiplier / 0.1}),
        );
    }
    Ok(())
}
