//! Qwen3-Next and Qwen3.5, most of whose layers are Gated DeltaNet's linear attention.

use super::qwen::{SHARED_EXPERT, SHARED_LEN, add_interleaved_sections};
use crate::error::{Result, ensure};
use crate::family::ggml::keys::Key;
use crate::family::ggml::keys::Kind::Size;
use crate::family::ggml::operations::Operation::{self, Columns, Decay, Rows};
use crate::family::ggml::operations::{KERNEL, Selection, per_head};
use crate::family::ggml::parts::*;
use crate::family::ggml::restore::set_layer_types;
use crate::family::ggml::rules::{Names, Part, module, parameter};
use crate::family::ggml::{Fusion, Ggml, GgmlModel, Settings};
use crate::family::{Config, Shuffle};

const KINDS: [&str; 2] = ["linear_attention", "full_attention"];
const RECURRENT: &str = "attention.recurrent_layers";
const INTERVAL: &str = "full_attention_interval";
const LINEAR_SIZES: &[Key] = &[
    Key(Size, "ssm.conv_kernel", "linear_conv_kernel_dim"),
    Key(Size, "ssm.state_size", "linear_key_head_dim"),
    Key(Size, "ssm.state_size", "linear_value_head_dim"),
    Key(Size, "ssm.group_count", "linear_num_key_heads"),
    Key(Size, "ssm.time_step_rank", "linear_num_value_heads"),
];

const NEXT_LINEAR: Part = (
    "linear_attn.",
    &[
        module("in_proj_qkvz", "attn_qkv attn_gate").with(&[Rows(part_gate)]),
        module("in_proj_ba", "ssm_ba").sensitive(),
        module("conv1d", "ssm_conv1d").with(&[KERNEL]),
        parameter("A_log", "ssm_a").with(&[Decay]),
        parameter("dt_bias", "ssm_dt.bias"),
        module("norm", "ssm_norm"),
        module("out_proj", "ssm_out"),
    ],
);
/// transformers has the value heads of each key head together, and llama.cpp one of each in turn.
const TILED: Operation = Rows(|settings, rows| tile_heads(settings, 0, rows));
const TILED_AFTER_KEYS: Operation = Rows(|settings, rows| {
    let [key_heads, _, head_dim] = sizes(settings)?;
    tile_heads(settings, 2 * key_heads * head_dim, rows)
});
const LINEAR: Part = (
    "linear_attn.",
    &[
        module("in_proj_qkv", "attn_qkv").with(&[TILED_AFTER_KEYS]),
        module("in_proj_z", "attn_gate").with(&[TILED]),
        module("in_proj_a", "ssm_alpha").with(&[TILED]).sensitive(),
        module("in_proj_b", "ssm_beta").with(&[TILED]).sensitive(),
        module("conv1d", "ssm_conv1d").with(&[KERNEL, TILED_AFTER_KEYS]),
        parameter("A_log", "ssm_a").with(&[TILED, Decay]),
        parameter("dt_bias", "ssm_dt.bias").with(&[TILED]),
        module("norm", "ssm_norm"),
        module("out_proj", "ssm_out").with(&[Columns(value_heads)]),
    ],
);
const FUSIONS: &[Fusion] = &[
    Fusion {
        whole: "attn_qkv_gate",
        parts: &["attn_qkv", "attn_gate"],
        rows: |model| {
            sizes(&model.settings)
                .map(|[keys, per_key, len]| vec![keys * (2 + per_key) * len, keys * per_key * len])
        },
        is_written: true,
    },
    Fusion {
        whole: "ssm_beta_alpha",
        parts: &["ssm_beta", "ssm_alpha"],
        rows: |model| sizes(&model.settings).map(|[keys, per_key, _]| vec![keys * per_key; 2]),
        is_written: true,
    },
];

pub(super) const NEXT: Ggml = Ggml {
    architecture: "qwen3next",
    model_types: &["qwen3_next"],
    class: "Qwen3NextForCausalLM",
    names: Names {
        offsets_norms: true,
        ..layers(&[
            POST_NORMS,
            NEXT_LINEAR,
            QK_NORMS,
            ATTENTION,
            EXPERTS,
            SHARED_EXPERT,
            SHARED_GATE,
            MTP,
        ])
    },
    mtp: Some(&[
        ("mtp.fc.", "eh_proj."),
        ("mtp.pre_fc_norm_embedding.", "enorm."),
        ("mtp.pre_fc_norm_hidden.", "hnorm."),
        ("mtp.norm.", "shared_head.norm."),
        ("mtp.layers.0.", ""),
    ]),
    defaults: r#"{"head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32768,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "intermediate_size": 5632}"#,
    assumes: r#"{"hidden_act": "silu", "norm_topk_prob": true}"#,
    keys: &[MLP_LEN, FINE_MIXTURE, SHARED_LEN, LINEAR_SIZES],
    fusions: &[],
    rotates_part: true,
    prepare: |settings| match settings.get("layer_types").is_null() {
        true => set_by_interval(settings.size(INTERVAL, None)?, settings),
        false => Ok(()),
    },
    write: add_layers,
    restore: |keys, config| match keys.get(RECURRENT).as_array() {
        Some(_) => {
            set_layer_types(config, |layer| KINDS[usize::from(keys.get(RECURRENT)[layer] != true)])
        }
        None => set_by_interval(keys.size(INTERVAL, Some(4))?, config),
    },
    ..PLAIN
};

pub(super) const DENSE: Ggml = Ggml {
    architecture: "qwen35",
    model_types: &["qwen3_5_text", "qwen3_5"],
    class: "Qwen3_5ForCausalLM",
    names: Names { layer: &[POST_NORMS, LINEAR, QK_NORMS, ATTENTION, MLP, MTP], ..NEXT.names },
    applies_scales: true,
    assumes: r#"{"hidden_act": "silu"}"#,
    fusions: FUSIONS,
    keys: &[MLP_LEN, LINEAR_SIZES],
    write: |model, settings| {
        add_interleaved_sections(model, settings, [11, 11, 10])?;
        add_layers(model, settings)
    },
    ..NEXT
};

pub(super) const MOE: Ggml = Ggml {
    architecture: "qwen35moe",
    model_types: &["qwen3_5_moe_text", "qwen3_5_moe"],
    class: "Qwen3_5MoeForCausalLM",
    names: Names {
        layer: &[POST_NORMS, LINEAR, QK_NORMS, ATTENTION, EXPERTS, SHARED_EXPERT, SHARED_GATE, MTP],
        ..NEXT.names
    },
    fusions: &[],
    keys: &[FINE_MIXTURE, SHARED_LEN, LINEAR_SIZES],
    ..DENSE
};

fn set_by_interval(interval: usize, config: &mut Config) -> Result<()> {
    set_layer_types(config, |layer| KINDS[usize::from((layer + 1) % interval == 0)])
}

fn add_layers(model: &GgmlModel, settings: &mut Settings) -> Result<()> {
    let head_dim = model.size("linear_value_head_dim")?;
    ensure!(
        head_dim == model.size("linear_key_head_dim")?,
        Unsupported,
        "llama.cpp takes `linear_value_head_dim` to be `linear_key_head_dim`"
    );
    settings.set("ssm.inner_size", head_dim * model.size("linear_num_value_heads")?);
    let kinds = model.layer_kinds(&[&KINDS[..1], &KINDS[1..]])?;
    let is_recurrent = kinds.iter().map(|&kind| kind == 0).chain(settings.has_mtp.then_some(false));
    settings.set(RECURRENT, Vec::from_iter(is_recurrent));
    // Build 9222 knows only this, and fails to load a model that has no such rhythm.
    settings.set(INTERVAL, kinds.iter().take_while(|&&kind| kind == 0).count() + 1);
    Ok(())
}

/// The key heads, the value heads of each, and the length of a head.
fn sizes(settings: &Config) -> Option<[usize; 3]> {
    let size = |key| settings.size(key, None).ok();
    let (keys, values) = (size("linear_num_key_heads")?, size("linear_num_value_heads")?);
    (values % keys == 0).then_some([keys, values / keys, size("linear_key_head_dim")?])
}

fn value_heads(settings: &Config) -> Option<Shuffle> {
    sizes(settings).map(|[groups, per_group, _]| Shuffle { groups, per_group })
}

/// Reorders the value heads, which have the rows from `first` on.
fn tile_heads(settings: &Config, first: usize, rows: usize) -> Option<Selection> {
    let heads = value_heads(settings)?;
    let len = rows.checked_sub(first).filter(|&len| len > 0 && len % heads.chunks() == 0)?;
    let tiled = heads.ranges(len).map(|head| first + head.start..first + head.end);
    Some(vec![(first > 0).then_some(0..first).into_iter().chain(tiled).collect()])
}

/// Each key head has its queries, keys, values and gates together.
fn part_gate(settings: &Config, rows: usize) -> Option<Selection> {
    let [heads, per_head_count, len] = sizes(settings)?;
    let mut parts = per_head(rows, heads, &[len, len, per_head_count * len, per_head_count * len])?;
    let gates = parts.pop()?;
    Some(vec![parts.concat(), gates])
}
