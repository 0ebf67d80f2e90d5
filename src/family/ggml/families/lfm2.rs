//! LFM2, most of whose layers have a short gated convolution in place of attention.

use super::granite::KV_HEADS;
use crate::error::Result;
use crate::family::ggml::keys::Key;
use crate::family::ggml::keys::Kind::{Count, Number, Size};
use crate::family::ggml::operations::KERNEL;
use crate::family::ggml::parts::*;
use crate::family::ggml::restore::{in_layer, set_layer_types};
use crate::family::ggml::rules::{Names, module, parameter};
use crate::family::ggml::{Ggml, GgmlModel, Settings};
use crate::family::{Config, is_off};

const KINDS: [&str; 2] = ["conv", "full_attention"];
const SIZES: &[Key] = &[
    Key(Number, "attention.layer_norm_rms_epsilon", "norm_eps"),
    Key(Size, "shortconv.l_cache", "conv_L_cache"),
];

pub(super) const DENSE: Ggml = Ggml {
    architecture: "lfm2",
    model_types: &["lfm2"],
    class: "Lfm2ForCausalLM",
    names: Names {
        outer: &[("", &[EMBEDDING, module("embedding_norm", "token_embd_norm"), HEAD])],
        ..layers(&[
            ("", &[module("operator_norm", "attn_norm"), module("ffn_norm", "ffn_norm")]),
            (
                "conv.",
                &[
                    module("conv", "shortconv.conv").with(&[KERNEL]),
                    module("in_proj", "shortconv.in_proj"),
                    module("out_proj", "shortconv.out_proj"),
                ],
            ),
            (
                "self_attn.",
                &[
                    QUERY,
                    KEY,
                    VALUE,
                    module("out_proj", "attn_output"),
                    module("q_layernorm", "attn_q_norm"),
                    module("k_layernorm", "attn_k_norm"),
                ],
            ),
            (
                "feed_forward.",
                &[module("w1", "ffn_gate"), module("w3", "ffn_up"), module("w2", "ffn_down")],
            ),
            ("feed_forward.", EXPERTS.1),
            ("feed_forward.", &[parameter("expert_bias", "exp_probs_b.bias")]),
        ])
    },
    defaults: r#"{"rope_theta": 1000000.0, "max_position_embeddings": 128000, "norm_eps": 1e-5,
        "tie_word_embeddings": true, "conv_L_cache": 3, "block_auto_adjust_ff_dim": true,
        "block_multiple_of": 256}"#,
    keys: &[MLP_LEN, SIZES],
    has_square_queries: true,
    prepare,
    write,
    restore: |keys, config| {
        config.set("block_auto_adjust_ff_dim", false.into());
        set_layer_types(config, |layer| KINDS[usize::from(in_layer(keys, KV_HEADS, layer) != 0)])
    },
    ..PLAIN
};

pub(super) const MOE: Ggml = Ggml {
    architecture: "lfm2moe",
    model_types: &["lfm2_moe"],
    class: "Lfm2MoeForCausalLM",
    assumes: r#"{"use_expert_bias": true, "norm_topk_prob": true, "routed_scaling_factor": 1.0}"#,
    keys: &[
        MLP_LEN,
        SIZES,
        FINE_MIXTURE,
        &[Key(Count, "leading_dense_block_count", "num_dense_layers")],
    ],
    prepare: PLAIN.prepare,
    write: |model, settings| {
        settings.set("expert_gating_func", SIGMOID);
        write(model, settings)
    },
    ..DENSE
};

fn prepare(settings: &mut Config) -> Result<()> {
    if settings.get("layer_types").is_null() {
        let listed = settings.get("full_attn_idxs").as_array().cloned();
        let attends =
            |layer: usize| listed.as_ref().is_none_or(|listed| listed.contains(&layer.into()));
        set_layer_types(settings, |layer| KINDS[usize::from(attends(layer))])?;
    }
    let mut len = settings.size("block_ff_dim", settings.size("intermediate_size", None).ok())?;
    if !is_off(settings.get("block_auto_adjust_ff_dim")) {
        let multiplier = settings.get("block_ffn_dim_multiplier").as_f64().unwrap_or(1.0);
        len = (multiplier * (2 * len / 3) as f64) as u32 as usize;
        len = len.next_multiple_of(settings.size("block_multiple_of", None)?);
    }
    settings.set("intermediate_size", len.into());
    Ok(())
}

fn write(model: &GgmlModel, settings: &mut Settings) -> Result<()> {
    let kinds = model.layer_kinds(&[&KINDS[..1], &KINDS[1..]])?;
    settings.only_in(KV_HEADS, kinds.iter().map(|&kind| kind == 1));
    Ok(())
}
