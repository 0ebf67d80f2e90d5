//! Nemotron-H, each of whose layers is one thing: Mamba 2, attention, an MLP or a mixture.

use serde_json::Value;

use super::deepseek::settle_groups;
use super::granite::{ATTENTION_LAYER, KV_HEADS, MAMBA, MAMBA_LAYER, check_time_steps};
use crate::error::{Result, ensure};
use crate::family::Config;
use crate::family::ggml::keys::Key;
use crate::family::ggml::keys::Kind::{Count, Number, Size};
use crate::family::ggml::parts::*;
use crate::family::ggml::restore::{HAS_CONVOLUTION_BIAS, in_layer, set_layer_types};
use crate::family::ggml::rules::{Names, Part, module};
use crate::family::ggml::{Ggml, GgmlModel, Settings};

/// The kinds of layer, and the letter of each in `hybrid_override_pattern`.
const KINDS: [&[&str]; 4] = [MAMBA_LAYER, ATTENTION_LAYER, &["mlp"], &["moe"]];
const LETTERS: &str = "M*-E";
const MLP_WIDTH: &str = "feed_forward_length";
const MAMBA_SIZES: &[Key] = &[
    Key(Number, "attention.layer_norm_epsilon", "layer_norm_epsilon"),
    Key(Number, "attention.layer_norm_rms_epsilon", "layer_norm_epsilon"),
    Key(Size, "ssm.conv_kernel", "conv_kernel|mamba_d_conv"),
    Key(Size, "ssm.state_size", "ssm_state_size"),
    Key(Size, "ssm.group_count", "n_groups|mamba_n_groups"),
    Key(Size, "ssm.time_step_rank", "mamba_num_heads"),
];
const NORM: Part = ("", &[module("norm", "attn_norm"), POST_ATTENTION_NORM.optional()]);

pub(super) const DENSE: Ggml = Ggml {
    architecture: "nemotron_h",
    model_types: &["nemotron_h"],
    class: "NemotronHForCausalLM",
    names: Names {
        outer: &[(
            "",
            &[module("embeddings", "token_embd"), module("norm_f", "output_norm"), HEAD],
        )],
        biases: &["ffn_up", "ffn_down"],
        ..layers(&[
            NORM,
            ("mixer.", MAMBA),
            ("mixer.", ROTARY_ATTENTION.1),
            ("mixer.", &[UP, DOWN]),
        ])
    },
    defaults: r#"{"head_dim": 128, "max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5,
        "conv_kernel": 4, "n_groups": 8, "n_shared_experts": 1, "routed_scaling_factor": 1.0,
        "n_group": 1, "topk_group": 1, "norm_topk_prob": true}"#,
    assumes: r#"{"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "sliding_window": null}"#,
    keys: &[MLP_LEN, MAMBA_SIZES],
    prepare,
    write,
    restore,
    ..PLAIN
};

pub(super) const MOE: Ggml = Ggml {
    architecture: "nemotron_h_moe",
    takes: |config| layer_types(config).iter().any(|kind| kind == "moe"),
    names: Names {
        layer: &[
            NORM,
            ("mixer.", MAMBA),
            ("mixer.", ROTARY_ATTENTION.1),
            ("mixer.", EXPERTS.1.split_at(3).0),
            ("mixer.gate.", ROUTING_BIAS),
            ("mixer.shared_experts.", SHARED.split_at(2).0),
            (
                "mixer.",
                &[
                    module("fc1_latent_proj", "ffn_latent_down"),
                    module("fc2_latent_proj", "ffn_latent_up"),
                ],
            ),
            MTP,
        ],
        biases: &[],
        ..DENSE.names
    },
    // Its two layers, of attention and of experts, are one in llama.cpp.
    mtp: Some(&[
        ("mtp.layers.1.norm.", "post_attention_layernorm."),
        ("mtp.layers.1.final_layernorm.", "shared_head.norm."),
        ("mtp.layers.1.mixer.experts.", "mixer.experts."),
        ("mtp.layers.1.mixer.shared_experts.", "mixer.shared_experts."),
        ("mtp.layers.1.mixer.gate.", "mixer.gate."),
        ("mtp.layers.1.mixer.fc", "mixer.fc"),
        ("mtp.layers.0.", ""),
    ]),
    keys: &[
        MAMBA_SIZES,
        GROUPED_MIXTURE,
        &[
            Key(Size, MLP_WIDTH, "moe_intermediate_size"),
            Key(Size, "expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"),
            Key(Count, "moe_latent_size", "moe_latent_size"),
        ],
    ],
    write: |model, settings| {
        let has_mlps = model.layer_kinds(&KINDS)?.contains(&2);
        ensure!(!has_mlps, Unsupported, "llama.cpp has no plain MLP layers beside mixtures");
        settle_groups(settings);
        write(model, settings)
    },
    ..DENSE
};

fn layer_types(config: &Config) -> Vec<Value> {
    let listed =
        ["layers_block_type", "layer_types"].iter().find_map(|key| config.get(key).as_array());
    let pattern = config.get("hybrid_override_pattern").as_str().unwrap_or_default();
    let kind = |letter: char| {
        LETTERS.find(letter).map_or(letter.to_string().into(), |kind| KINDS[kind][0].into())
    };
    listed.cloned().unwrap_or_else(|| pattern.chars().map(kind).collect())
}

fn prepare(settings: &mut Config) -> Result<()> {
    let kinds = layer_types(settings);
    settings.set("num_hidden_layers", kinds.len().into());
    settings.set("layer_types", kinds.into());
    let groups = settings.size("mamba_n_groups", settings.size("n_groups", None).ok())?;
    settings.set("mamba_n_groups", groups.into());
    Ok(())
}

fn write(model: &GgmlModel, settings: &mut Settings) -> Result<()> {
    check_time_steps(model)?;
    let kinds = model.layer_kinds(&KINDS)?;
    settings.only_in(KV_HEADS, kinds.iter().map(|&kind| kind == 1));
    settings.only_in(MLP_WIDTH, kinds.iter().map(|&kind| kind >= 2));
    settings.set("ssm.inner_size", model.size("mamba_num_heads")? * model.size("mamba_head_dim")?);
    settings.set("rope.scaling.finetuned", false);
    Ok(())
}

fn restore(keys: &Config, config: &mut Config) -> Result<()> {
    let feed_forward = if config.has("n_routed_experts") { "moe" } else { "mlp" };
    set_layer_types(config, |layer| {
        match [KV_HEADS, MLP_WIDTH].map(|key| in_layer(keys, key, layer) == 0) {
            [true, true] => MAMBA_LAYER[0],
            [false, true] => ATTENTION_LAYER[0],
            _ => feed_forward,
        }
    })?;
    config.set("layers_block_type", config.get("layer_types").clone());
    config.remove_in_text("layer_types");
    let head_dim = keys.size("ssm.inner_size", None)? / config.size("mamba_num_heads", None)?;
    config.set("mamba_head_dim", head_dim.into());
    config.set("use_conv_bias", keys.get(HAS_CONVOLUTION_BIAS).clone());
    config.set("moe_latent_size", keys.size("moe_latent_size", None).ok().into());
    Ok(())
}
