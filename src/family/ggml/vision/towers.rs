//! Every vision tower that is written as `mmproj`. `scripts/run sweep` holds each against llama.cpp
//! and its converter.

use serde_json::Value;

use super::Tower;
use crate::error::{Result, ensure};
use crate::family::ggml::keys::Key;
use crate::family::ggml::keys::Kind::Size;
use crate::family::ggml::operations::Operation::{Other, Rotary, Rows};
use crate::family::ggml::operations::{equal_parts, shuffled};
use crate::family::ggml::parts::{KEY, MLP, QK_NORMS, QUERY, VALUE};
use crate::family::ggml::rules::{Names, Part, Rule, module, parameter};
use crate::family::{Config, Shuffle, View};

pub(super) const ALL: &[Tower] = &[QWEN_2, QWEN_2_5, QWEN_3, GEMMA_3, GEMMA_4, PIXTRAL, SMOLVLM];
/// The defaults of every tower.
pub(super) const USUAL: &str = r#"{"layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh",
    "patch_size": 16, "image_mean": 0.5, "image_std": 0.5}"#;

const IMAGE_SIZE: Key = Key(Size, "vision.image_size", "image_size");
const MERGE_SIZE: Key = Key(Size, "vision.spatial_merge_size", "spatial_merge_size");
const SCALE_FACTOR: &str = "vision.projector.scale_factor";
const OUTPUT: Rule = module("o_proj", "attn_out");
const PLAIN_MLP: Part = ("mlp.", &[module("fc1", "ffn_up"), module("fc2", "ffn_down")]);

const fn names(outer: &'static [Part], layer: &'static [Part]) -> Names {
    Names { outer, layer, biases: &[""], offsets_norms: false }
}

const FRAMES: Rule =
    parameter("patch_embed.proj.weight", "v.patch_embd.weight v.patch_embd.weight.1")
        .with(&[Other(split_frames)]);
const QWEN_NORMS: Part = ("", &[module("norm1", "ln1"), module("norm2", "ln2")]);
const QWEN_2_ATTENTION: Part = (
    "attn.",
    &[
        module("qkv", "attn_q attn_k attn_v").with(&[Rows(|_, rows| equal_parts(rows, 3))]),
        module("proj", "attn_out"),
    ],
);
const QWEN_2_OUTER: &[Part] = &[(
    "",
    &[
        FRAMES,
        module("merger.ln_q", "v.post_ln"),
        module("merger.mlp.0", "mm.0"),
        module("merger.mlp.2", "mm.2"),
    ],
)];

const QWEN_2: Tower = Tower {
    model_types: &["qwen2_vl"],
    projector: "qwen2vl_merger",
    names: names(QWEN_2_OUTER, &[QWEN_NORMS, QWEN_2_ATTENTION, PLAIN_MLP]),
    defaults: r#"{"depth": 32, "embed_dim": 1280, "hidden_size": 3584, "num_heads": 16,
        "patch_size": 14, "image_size": 560, "hidden_act": "quick_gelu",
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711]}"#,
    assumes: r#"{"spatial_merge_size": 2, "window_size": 112, "rope_theta": 10000.0}"#,
    keys: &[IMAGE_SIZE],
    write: |_, _| Ok(()),
    swaps_square_mlps: true,
};

const QWEN_2_5: Tower = Tower {
    model_types: &["qwen2_5_vl"],
    projector: "qwen2.5vl_merger",
    names: names(QWEN_2_OUTER, &[QWEN_NORMS, QWEN_2_ATTENTION, MLP]),
    defaults: r#"{"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "num_heads": 16,
        "patch_size": 14, "image_size": 560, "hidden_act": "silu",
        "fullatt_block_indexes": [7, 15, 23, 31],
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711]}"#,
    write: |settings, keys| {
        let full = listed_layers(settings, "fullatt_block_indexes")?;
        let period = full.iter().take_while(|&&is_full| !is_full).count() + 1;
        let is_even =
            full.iter().zip(1..).all(|(&is_full, count)| is_full == (count % period == 0));
        ensure!(is_even, Unsupported, "llama.cpp needs the `fullatt_block_indexes` evenly spaced");
        keys.set("vision.n_wa_pattern", period.into());
        Ok(())
    },
    ..QWEN_2
};

const QWEN_3: Tower = Tower {
    model_types: &["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"],
    projector: "qwen3vl_merger",
    names: names(
        &[(
            "",
            &[
                FRAMES,
                parameter("patch_embed.proj.bias", "v.patch_embd.bias"),
                module("pos_embed", "v.position_embd"),
                module("merger.norm", "v.post_ln"),
                module("merger.linear_fc1", "mm.0"),
                module("merger.linear_fc2", "mm.2"),
            ],
        )],
        &[
            QWEN_NORMS,
            ("attn.", &[module("qkv", "attn_qkv"), module("proj", "attn_out")]),
            ("mlp.", &[module("linear_fc1", "ffn_up"), module("linear_fc2", "ffn_down")]),
            (
                "deepstack.",
                &[
                    module("norm", "v.deepstack.#.norm"),
                    module("linear_fc1", "v.deepstack.#.fc1"),
                    module("linear_fc2", "v.deepstack.#.fc2"),
                ],
            ),
        ],
    ),
    defaults: r#"{"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16,
        "spatial_merge_size": 2}"#,
    keys: &[MERGE_SIZE],
    write: |settings, keys| {
        let side = settings.size("num_position_embeddings", Some(2304))?.isqrt();
        keys.set("vision.image_size", (side * settings.size("patch_size", None)?).into());
        let taps = listed_layers(settings, "deepstack_visual_indexes")?;
        keys.set("vision.is_deepstack_layers", taps.into());
        Ok(())
    },
    swaps_square_mlps: false,
    ..QWEN_2
};

const SIGLIP_OUTER: Part = (
    "",
    &[
        module("embeddings.patch_embedding", "v.patch_embd"),
        module("embeddings.position_embedding", "v.position_embd"),
        module("post_layernorm", "v.post_ln"),
    ],
);
const SIGLIP: &[Part] = &[
    ("", &[module("layer_norm1", "ln1"), module("layer_norm2", "ln2")]),
    ("self_attn.", &[QUERY, KEY, VALUE, module("out_proj", "attn_out")]),
    PLAIN_MLP,
];

const SMOLVLM: Tower = Tower {
    model_types: &["smolvlm", "idefics3"],
    projector: "idefics3",
    names: names(
        &[SIGLIP_OUTER, ("connector.", &[module("modality_projection.proj", "mm.model.fc")])],
        SIGLIP,
    ),
    defaults: r#"{"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 16, "image_size": 224, "patch_size": 32, "scale_factor": 2}"#,
    assumes: "{}",
    keys: &[IMAGE_SIZE, Key(Size, SCALE_FACTOR, "scale_factor")],
    write: |settings, keys| {
        let longest = settings.get("size")["longest_edge"].as_u64().map(Value::from);
        keys.set(
            "vision.preproc_image_size",
            longest.unwrap_or(settings.get("image_size").clone()),
        );
        Ok(())
    },
    swaps_square_mlps: true,
};

const GEMMA_3: Tower = Tower {
    model_types: &["gemma3"],
    projector: "gemma3",
    names: Names {
        offsets_norms: true,
        ..names(
            &[
                SIGLIP_OUTER,
                (
                    "multi_modal_projector.",
                    &[
                        parameter("mm_input_projection_weight", "mm.input_projection.weight"),
                        module("mm_soft_emb_norm", "mm.soft_emb_norm"),
                    ],
                ),
            ],
            SIGLIP,
        )
    },
    defaults: r#"{"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 12, "image_size": 224}"#,
    keys: &[IMAGE_SIZE],
    write: |settings, keys| {
        let patches = settings.size("image_size", None)? / settings.size("patch_size", None)?;
        let tokens = settings.size("mm_tokens_per_image", Some(256))?.isqrt();
        keys.set(SCALE_FACTOR, (patches / tokens).max(1).into());
        Ok(())
    },
    ..SMOLVLM
};

const GEMMA_4: Tower = Tower {
    model_types: &["gemma4"],
    projector: "gemma4v",
    names: names(
        &[
            (
                "",
                &[
                    module("patch_embedder.input_proj", "v.patch_embd").with(&[Other(as_kernel)]),
                    parameter("patch_embedder.position_embedding_table", "v.position_embd.weight"),
                    module("embed_vision.embedding_projection", "mm.input_projection"),
                ],
            ),
            ("", &[parameter("std_bias", "v.std_bias"), parameter("std_scale", "v.std_scale")]),
        ],
        &[
            (
                "",
                &[
                    module("input_layernorm", "ln1"),
                    module("post_attention_layernorm", "attn_post_norm"),
                    module("pre_feedforward_layernorm", "ln2"),
                    module("post_feedforward_layernorm", "ffn_post_norm"),
                ],
            ),
            ("self_attn.", &[QUERY, KEY, VALUE, OUTPUT]),
            QK_NORMS,
            MLP,
        ],
    ),
    defaults: r#"{"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16,
        "num_attention_heads": 12, "image_size": 224, "pooling_kernel_size": 3, "do_normalize": false}"#,
    assumes: r#"{"rope_theta": 100.0, "hidden_activation": "gelu_pytorch_tanh"}"#,
    keys: &[IMAGE_SIZE, Key(Size, SCALE_FACTOR, "pooling_kernel_size")],
    write: |_, keys| {
        // This family may have ears too, so its key says which.
        keys.set("vision.projector_type", keys.get("projector_type").clone());
        keys.remove_in_text("projector_type");
        Ok(())
    },
    swaps_square_mlps: false,
};

const PIXTRAL: Tower = Tower {
    model_types: &["mistral3"],
    projector: "pixtral",
    names: names(
        &[
            ("", &[module("patch_conv", "v.patch_embd"), module("ln_pre", "v.pre_ln")]),
            (
                "multi_modal_projector.",
                &[
                    module("norm", "mm.input_norm"),
                    module("patch_merger.merging_layer", "mm.patch_merger"),
                    module("linear_1", "mm.1"),
                    module("linear_2", "mm.2"),
                ],
            ),
        ],
        &[
            ("", &[module("attention_norm", "ln1"), module("ffn_norm", "ln2")]),
            ("attention.", &[QUERY.with(&[Rotary]), KEY.with(&[Rotary]), VALUE, OUTPUT]),
            ("feed_forward.", MLP.1),
        ],
    ),
    defaults: r#"{"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24,
        "num_attention_heads": 16, "image_size": 1024, "hidden_act": "gelu", "layer_norm_eps": 1e-5,
        "spatial_merge_size": 2, "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711]}"#,
    assumes: r#"{"rope_theta": 10000.0, "projector_hidden_act": "gelu", "vision_feature_layer": -1}"#,
    keys: &[IMAGE_SIZE, MERGE_SIZE],
    write: |_, _| Ok(()),
    swaps_square_mlps: false,
};

/// For each layer, whether a list has it.
fn listed_layers(settings: &Config, key: &str) -> Result<Vec<bool>> {
    let listed = settings.get(key).as_array().map_or(&[][..], Vec::as_slice);
    Ok((0..settings.size("depth", None)?).map(|layer| listed.contains(&layer.into())).collect())
}

/// Qwen's convolution over two frames becomes one for each.
fn split_frames(_: &Config, view: View) -> Option<Vec<View>> {
    let &[outputs, colours, 2, height, width] = &*view.shape else { return None };
    let planes = view.reshaped(&[outputs * colours * 2, height * width], 1)?;
    let frame = |frame| {
        let mut kernel = planes.deinterleave(frame, 2, 1);
        kernel.shape = vec![outputs, colours, height, width].into();
        kernel
    };
    Some(vec![frame(0), frame(1)])
}

/// Gemma 4's projection of a patch's pixels becomes a convolution over its three colours.
fn as_kernel(settings: &Config, view: View) -> Option<Vec<View>> {
    let side = settings.size("patch_size", None).ok()?;
    let view = view.along(1).filter(|view| view.shape[1..] == [3 * side * side])?;
    let mut kernel = shuffled(view, Shuffle { groups: side * side, per_group: 3 })?;
    kernel.shape = vec![kernel.shape[0], 3, side, side].into();
    Some(vec![kernel])
}
