//! The rules and keys that many families share.

use super::keys::Key;
use super::keys::Kind::{Count, Flag, Number, Size};
use super::operations::Operation::Rotary;
use super::operations::ROW;
use super::rules::{Names, Part, Rule, module, parameter};
use super::{Fusion, Ggml, Head, RopeTables};

/// A Llama without its options, which entries start from.
pub(super) const PLAIN: Ggml = Ggml {
    architecture: "",
    model_types: &[],
    class: "",
    takes: |_| true,
    marks: &[],
    names: layers(&[NORMS, ATTENTION, MLP]),
    mtp: None,
    head: Head::Optional,
    fuses_experts: false,
    fusions: &[QKV],
    applies_scales: false,
    defaults: "{}",
    assumes: "{}",
    keys: &[MLP_LEN],
    rope: RopeTables::None,
    rotates_part: false,
    has_square_queries: false,
    slides: false,
    prepare: |_| Ok(()),
    write: |_, _| Ok(()),
    restore: |_, _| Ok(()),
};

/// llama.cpp takes this in any architecture.
const QKV: Fusion = Fusion {
    whole: "attn_qkv",
    parts: &["attn_q", "attn_k", "attn_v"],
    rows: |model| {
        let [queries, keys] = ["num_attention_heads", "num_key_value_heads"]
            .map(|heads| Some(model.size(heads).ok()? * model.size("head_dim").ok()?));
        Some(vec![queries?, keys?, keys?])
    },
    is_written: false,
};

pub(super) const fn layers(layer: &'static [Part]) -> Names {
    Names { outer: &[OUTER], layer, biases: &[], offsets_norms: false }
}

pub(super) const EMBEDDING: Rule = module("embed_tokens", "token_embd");
pub(super) const HEAD: Rule = module("lm_head", "output").optional();
pub(super) const OUTER: Part = ("", &[EMBEDDING, module("norm", "output_norm"), HEAD]);

pub(super) const INPUT_NORM: Rule = module("input_layernorm", "attn_norm");
pub(super) const POST_ATTENTION_NORM: Rule =
    module("post_attention_layernorm", "post_attention_norm");
pub(super) const NORMS: Part = ("", &[INPUT_NORM, module("post_attention_layernorm", "ffn_norm")]);
/// The same two, in architectures that keep transformers' name for the second.
pub(super) const POST_NORMS: Part = ("", &[INPUT_NORM, POST_ATTENTION_NORM]);
pub(super) const QK_NORMS: Part =
    ("self_attn.", &[module("q_norm", "attn_q_norm"), module("k_norm", "attn_k_norm")]);

pub(super) const QUERY: Rule = module("q_proj", "attn_q");
pub(super) const KEY: Rule = module("k_proj", "attn_k");
pub(super) const VALUE: Rule = module("v_proj", "attn_v");
pub(super) const OUTPUT: Rule = module("o_proj", "attn_output");
pub(super) const ATTENTION: Part = ("self_attn.", &[QUERY, KEY, VALUE, OUTPUT]);
pub(super) const ROTARY_ATTENTION: Part =
    ("self_attn.", &[QUERY.with(&[Rotary]), KEY.with(&[Rotary]), VALUE, OUTPUT]);

pub(super) const UP: Rule = module("up_proj", "ffn_up");
pub(super) const DOWN: Rule = module("down_proj", "ffn_down");
pub(super) const MLP: Part = ("mlp.", &[module("gate_proj", "ffn_gate"), UP, DOWN]);

/// Experts go by their [stacked](crate::family::ExpertForm::STACKED) form.
pub(super) const fn experts(router: &'static str) -> [Rule; 4] {
    [
        module(router, "ffn_gate_inp"),
        module("experts.up_proj", "ffn_up_exps"),
        module("experts.down_proj", "ffn_down_exps"),
        module("experts.gate_proj", "ffn_gate_exps"),
    ]
}
pub(super) const EXPERTS: Part = ("mlp.", &experts("gate"));
pub(super) const SHARED: &[Rule] = &[
    module("up_proj", "ffn_up_shexp"),
    module("down_proj", "ffn_down_shexp"),
    module("gate_proj", "ffn_gate_shexp"),
];
/// Qwen's weight for its shared expert.
pub(super) const SHARED_GATE: Part =
    ("mlp.", &[module("shared_expert_gate", "ffn_gate_inp_shexp").with(&[ROW]).sensitive()]);
/// What is added to a router's scores, only to choose the experts.
pub(super) const ROUTING_BIAS: &[Rule] =
    &[parameter("e_score_correction_bias", "exp_probs_b.bias")];

/// What a layer for multi-token prediction has beside those of any other.
pub(super) const MTP: Part = (
    "",
    &[
        module("eh_proj", "nextn.eh_proj"),
        module("enorm", "nextn.enorm"),
        module("hnorm", "nextn.hnorm"),
        module("shared_head.norm", "nextn.shared_head_norm").optional(),
        module("shared_head.head", "nextn.shared_head_head").optional(),
        module("embed_tokens", "nextn.embed_tokens").optional(),
    ],
);

/// Those of every family.
pub(super) const SIZES: &[Key] = &[
    Key(Size, "block_count", "num_hidden_layers"),
    Key(Size, "context_length", "max_position_embeddings"),
    Key(Size, "embedding_length", "hidden_size"),
    Key(Size, "attention.head_count", "num_attention_heads"),
    Key(Size, "attention.head_count_kv", "num_key_value_heads"),
    Key(Size, "attention.value_length", "head_dim"),
    Key(Size, "attention.key_length", "head_dim"),
    Key(Size, "vocab_size", "vocab_size"),
    Key(Number, "attention.layer_norm_rms_epsilon", "rms_norm_eps"),
];
pub(super) const MLP_LEN: &[Key] = &[Key(Size, "feed_forward_length", "intermediate_size")];
pub(super) const USED: Key = Key(Size, "expert_used_count", "num_experts_per_tok");
pub(super) const EXPERT_LEN: Key = Key(Size, "expert_feed_forward_length", "moe_intermediate_size");
/// Those of a mixture whose experts are as wide as an MLP.
pub(super) const MIXTURE: &[Key] = &[
    Key(Size, "expert_count", "num_local_experts|num_experts"),
    USED,
    Key(Size, "expert_feed_forward_length", "intermediate_size"),
];
pub(super) const FINE_MIXTURE: &[Key] =
    &[Key(Size, "expert_count", "num_experts|num_local_experts"), USED, EXPERT_LEN];
/// Those of DeepSeek's mixture, and of all that follow it.
pub(super) const GROUPED_MIXTURE: &[Key] = &[
    Key(Size, "expert_count", "n_routed_experts|num_local_experts"),
    USED,
    EXPERT_LEN,
    Key(Count, "expert_shared_count", "n_shared_experts"),
    Key(Number, "expert_weights_scale", "routed_scaling_factor"),
    Key(Flag, "expert_weights_norm", "norm_topk_prob"),
    Key(Size, "expert_group_count", "n_group"),
    Key(Size, "expert_group_used_count", "topk_group"),
];

/// The values of `expert_gating_func`.
pub(super) const SOFTMAX: usize = 1;
pub(super) const SIGMOID: usize = 2;
