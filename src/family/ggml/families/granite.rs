//! Granite. Granite 4 has a shared MLP, which is the plain one where it has no experts, and is an
//! architecture of its own where it has Mamba 2 layers.

use super::llama::LLAMA;
use crate::error::{Result, ensure};
use crate::family::ggml::keys::Key;
use crate::family::ggml::keys::Kind::{Number, Size};
use crate::family::ggml::operations::Operation::Decay;
use crate::family::ggml::operations::{COLUMN, GROUPS, HALVES, KERNEL};
use crate::family::ggml::parts::*;
use crate::family::ggml::restore::{HAS_CONVOLUTION_BIAS, in_layer, set_layer_types};
use crate::family::ggml::rules::{Names, Part, Rule, module, parameter};
use crate::family::ggml::{Ggml, GgmlModel, Settings};
use crate::family::{Config, is_off};

/// The key by which Granite says whether it has RoPE at all.
const HAS_ROPE: &str = "rope.scaling.finetuned";
const SHARED_LEN: &str = "expert_shared_feed_forward_length";
pub(super) const KV_HEADS: &str = "attention.head_count_kv";
pub(super) const MAMBA_LAYER: &[&str] = &["linear_attention", "mamba"];
pub(super) const ATTENTION_LAYER: &[&str] = &["full_attention", "attention"];

const MULTIPLIERS: &[Key] = &[
    Key(Number, "attention.scale", "attention_multiplier"),
    Key(Number, "embedding_scale", "embedding_multiplier"),
    Key(Number, "residual_scale", "residual_multiplier"),
    Key(Number, "logit_scale", "logits_scaling"),
];
const MLP_LENS: &[Key] = &[
    Key(Size, "feed_forward_length", "intermediate_size"),
    Key(Size, SHARED_LEN, "shared_intermediate_size"),
];
const MAMBA_SIZES: &[Key] = &[
    Key(Size, "ssm.conv_kernel", "mamba_d_conv"),
    Key(Size, "ssm.state_size", "mamba_d_state"),
    Key(Size, "ssm.group_count", "mamba_n_groups"),
    Key(Size, "ssm.time_step_rank", "mamba_n_heads"),
];

pub(super) const MAMBA: &[Rule] = &[
    module("in_proj", "ssm_in"),
    module("conv1d", "ssm_conv1d").with(&[KERNEL]),
    parameter("conv1d.bias", "ssm_conv1d.bias").optional(),
    parameter("dt_bias", "ssm_dt.bias"),
    parameter("A_log", "ssm_a").with(&[COLUMN, Decay]),
    parameter("D", "ssm_d").with(&[COLUMN]),
    module("norm", "ssm_norm").with(&[GROUPS]),
    module("out_proj", "ssm_out"),
];
const ROUTED: Part = ("block_sparse_moe.", &experts("router.layer"));
const SHARED_MLP: Part = (
    "shared_mlp.",
    &[
        module("input_linear", "ffn_gate_shexp ffn_up_shexp").with(&[HALVES]),
        module("output_linear", "ffn_down_shexp"),
    ],
);
const PLAIN_MLP: Part = (
    "shared_mlp.",
    &[
        module("input_linear", "ffn_gate ffn_up").with(&[HALVES]),
        module("output_linear", "ffn_down"),
    ],
);

pub(super) const GRANITE: Ggml = Ggml {
    architecture: "granite",
    model_types: &["granite"],
    class: "GraniteForCausalLM",
    applies_scales: false,
    keys: &[MLP_LEN, MULTIPLIERS],
    restore: |keys, _| {
        ensure!(
            keys.get(HAS_ROPE) != false,
            Unsupported,
            "transformers has no setting for `{HAS_ROPE}` = false"
        );
        Ok(())
    },
    ..LLAMA
};

pub(super) const MOE: Ggml = Ggml {
    architecture: "granitemoe",
    model_types: &["granitemoe"],
    class: "GraniteMoeForCausalLM",
    names: Names { biases: &["attn"], ..layers(&[NORMS, ROTARY_ATTENTION, ROUTED]) },
    keys: &[MLP_LEN, MULTIPLIERS, MIXTURE],
    ..GRANITE
};

pub(super) const GRANITE_4: Ggml = Ggml {
    model_types: &["granitemoehybrid"],
    class: "GraniteMoeHybridForCausalLM",
    marks: &[SHARED_LEN],
    names: Names { layer: &[NORMS, ROTARY_ATTENTION, ("mamba.", MAMBA), PLAIN_MLP], ..MOE.names },
    defaults: r#"{"num_local_experts": 8, "mamba_n_groups": 1, "mamba_d_conv": 4}"#,
    assumes: r#"{"hidden_act": "silu"}"#,
    keys: &[MLP_LENS, MULTIPLIERS],
    prepare: |settings| {
        if settings.get("layer_types").is_null() {
            settings.set("layer_types", settings.get("layers_block_type").clone());
        }
        if !has_experts(settings) {
            settings.set("intermediate_size", settings.get("shared_intermediate_size").clone());
        }
        Ok(())
    },
    write: add_rope_switch,
    restore: restore_layers,
    ..GRANITE
};

pub(super) const GRANITE_4_MOE: Ggml = Ggml {
    takes: has_experts,
    marks: &[SHARED_LEN, "expert_count"],
    names: Names {
        layer: &[NORMS, ROTARY_ATTENTION, ("mamba.", MAMBA), ROUTED, SHARED_MLP],
        ..MOE.names
    },
    keys: &[MLP_LENS, MULTIPLIERS, MIXTURE],
    ..GRANITE_4
};

pub(super) const HYBRID: Ggml = Ggml {
    architecture: "granitehybrid",
    takes: has_mamba,
    marks: &[],
    assumes: r#"{"hidden_act": "silu", "mamba_expand": 2}"#,
    keys: &[MLP_LENS, MULTIPLIERS, MAMBA_SIZES],
    write: |model, settings| {
        check_time_steps(model)?;
        let kinds = model.layer_kinds(&[MAMBA_LAYER, ATTENTION_LAYER])?;
        settings.only_in(KV_HEADS, kinds.iter().map(|&kind| kind == 1));
        settings.set("ssm.inner_size", 2 * model.size("hidden_size")?);
        add_rope_switch(model, settings)
    },
    ..GRANITE_4
};

pub(super) const HYBRID_MOE: Ggml = Ggml {
    takes: |config| has_mamba(config) && has_experts(config),
    marks: &["expert_count"],
    names: GRANITE_4_MOE.names,
    keys: &[MLP_LENS, MULTIPLIERS, MAMBA_SIZES, MIXTURE],
    ..HYBRID
};

fn has_experts(config: &Config) -> bool {
    config.get("num_local_experts") != 0
}

fn has_mamba(config: &Config) -> bool {
    let lists = ["layer_types", "layers_block_type"].map(|key| config.get(key).as_array());
    lists.into_iter().flatten().flatten().any(|kind| MAMBA_LAYER.iter().any(|name| kind == name))
}

fn add_rope_switch(model: &GgmlModel, settings: &mut Settings) -> Result<()> {
    settings.set(HAS_ROPE, model.settings.get("position_embedding_type") == "rope");
    Ok(())
}

pub(super) fn check_time_steps(model: &GgmlModel) -> Result<()> {
    let limit = model.settings.get("time_step_limit");
    let is_open = is_off(&limit[0]) && limit[1].as_f64().is_none_or(|most| most >= 1e4);
    ensure!(
        is_open,
        Unsupported,
        "llama.cpp would ignore the config's `time_step_limit` of {limit}"
    );
    Ok(())
}

fn restore_layers(keys: &Config, config: &mut Config) -> Result<()> {
    config.set(
        "position_embedding_type",
        if keys.get(HAS_ROPE) == false { "nope" } else { "rope" }.into(),
    );
    if !config.has("num_local_experts") {
        config.set("num_local_experts", 0.into());
        config.set("num_experts_per_tok", 0.into());
    }
    config.set("mamba_conv_bias", keys.get(HAS_CONVOLUTION_BIAS).clone());
    set_layer_types(config, |layer| {
        if in_layer(keys, KV_HEADS, layer) == 0 { "mamba" } else { "attention" }
    })
}
