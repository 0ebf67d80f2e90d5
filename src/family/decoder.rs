//! The wiring of a decoder: the modules of a layer, their shapes, and their names in llama.cpp.

use super::ggml::Ggml;

#[derive(Debug)]
pub(crate) struct Decoder {
    /// The class that transformers builds.
    pub class: &'static str,
    pub layer: &'static [&'static [Module]],
    /// The names that configs have for the activation of the MLP.
    pub activation: &'static [&'static str],
    /// Norms store their weight less one.
    pub offsets_norms: bool,
    /// The config's keys for numbers that scale or cap something, and llama.cpp's.
    pub scalars: &'static [(&'static str, &'static str)],
    pub ggml: Ggml,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Module {
    /// The name of its weight. Experts go by their [stacked](super::Form::STACKED) form.
    pub name: &'static str,
    pub ggml: &'static str,
    pub shape: &'static [Len],
}

/// The length of an axis, which the config gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Len {
    One,
    Vocabulary,
    Hidden,
    Heads,
    Head,
    Queries,
    Keys,
    QueriesKeysValues,
    Mlp,
    GateAndUp,
    Experts,
    ExpertMlp,
    SharedMlp,
}

use Len::{
    ExpertMlp, Experts, GateAndUp, Head, Heads, Hidden, Keys, Mlp, One, Queries, QueriesKeysValues,
    SharedMlp, Vocabulary,
};

const fn module(name: &'static str, ggml: &'static str, shape: &'static [Len]) -> Module {
    Module { name, ggml, shape }
}

pub(crate) const EMBEDDING: Module =
    module("model.embed_tokens.weight", "token_embd", &[Vocabulary, Hidden]);
pub(crate) const FINAL_NORM: Module = module("model.norm.weight", "output_norm", &[Hidden]);
pub(crate) const HEAD: Module = module("lm_head.weight", "output", &[Vocabulary, Hidden]);

const ATTENTION_NORM: Module = module("input_layernorm.weight", "attn_norm", &[Hidden]);
const ATTENTION_OUTPUT: Module =
    module("self_attn.o_proj.weight", "attn_output", &[Hidden, Queries]);
const DOWN: Module = module("mlp.down_proj.weight", "ffn_down", &[Hidden, Mlp]);

/// Before attention, and before the MLP.
pub(crate) const NORMS: &[Module; 2] =
    &[ATTENTION_NORM, module("post_attention_layernorm.weight", "ffn_norm", &[Hidden])];
/// The same, as llama.cpp names them for gpt-oss.
pub(super) const GPT_OSS_NORMS: &[Module] =
    &[ATTENTION_NORM, module("post_attention_layernorm.weight", "post_attention_norm", &[Hidden])];
/// Before and after both halves of a layer.
pub(super) const SANDWICH_NORMS: &[Module] = &[
    ATTENTION_NORM,
    module("post_attention_layernorm.weight", "post_attention_norm", &[Hidden]),
    module("pre_feedforward_layernorm.weight", "ffn_norm", &[Hidden]),
    module("post_feedforward_layernorm.weight", "post_ffw_norm", &[Hidden]),
];
/// Of each head of the queries, and of the keys.
pub(crate) const HEAD_NORMS: &[Module; 2] = &[
    module("self_attn.q_norm.weight", "attn_q_norm", &[Head]),
    module("self_attn.k_norm.weight", "attn_k_norm", &[Head]),
];

pub(crate) const ATTENTION: &[Module; 4] = &[
    module("self_attn.q_proj.weight", "attn_q", &[Queries, Hidden]),
    module("self_attn.k_proj.weight", "attn_k", &[Keys, Hidden]),
    module("self_attn.v_proj.weight", "attn_v", &[Keys, Hidden]),
    ATTENTION_OUTPUT,
];
pub(super) const FUSED_ATTENTION: &[Module] = &[
    module("self_attn.qkv_proj.weight", "attn_qkv", &[QueriesKeysValues, Hidden]),
    ATTENTION_OUTPUT,
];
pub(super) const SINKS: &[Module] = &[module("self_attn.sinks", "attn_sinks", &[Heads])];

pub(crate) const MLP: &[Module; 3] = &[
    module("mlp.gate_proj.weight", "ffn_gate", &[Mlp, Hidden]),
    module("mlp.up_proj.weight", "ffn_up", &[Mlp, Hidden]),
    DOWN,
];
pub(super) const FUSED_MLP: &[Module] =
    &[module("mlp.gate_up_proj.weight", "ffn_up", &[GateAndUp, Hidden]), DOWN];

/// A router, and the experts of the module `$block`.
macro_rules! mixture {
    ($block:literal, $router:literal) => {
        &[
            module(concat!($block, ".", $router, ".weight"), "ffn_gate_inp", &[Experts, Hidden]),
            module(
                concat!($block, ".experts.gate_proj.weight"),
                "ffn_gate_exps",
                &[Experts, ExpertMlp, Hidden],
            ),
            module(
                concat!($block, ".experts.up_proj.weight"),
                "ffn_up_exps",
                &[Experts, ExpertMlp, Hidden],
            ),
            module(
                concat!($block, ".experts.down_proj.weight"),
                "ffn_down_exps",
                &[Experts, Hidden, ExpertMlp],
            ),
        ]
    };
}

pub(super) const MIXTRAL_MIXTURE: &[Module] = mixture!("block_sparse_moe", "gate");
pub(super) const GRANITE_MIXTURE: &[Module] = mixture!("block_sparse_moe", "router.layer");
pub(super) const QWEN_MIXTURE: &[Module] = mixture!("mlp", "gate");
pub(super) const GPT_OSS_MIXTURE: &[Module] = mixture!("mlp", "router");
pub(super) const SHARED_EXPERT: &[Module] = &[
    module("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp", &[One, Hidden]),
    module("mlp.shared_expert.gate_proj.weight", "ffn_gate_shexp", &[SharedMlp, Hidden]),
    module("mlp.shared_expert.up_proj.weight", "ffn_up_shexp", &[SharedMlp, Hidden]),
    module("mlp.shared_expert.down_proj.weight", "ffn_down_shexp", &[Hidden, SharedMlp]),
];

impl Module {
    /// The name of its weight in a layer.
    pub fn in_layer(&self, layer: usize) -> String {
        format!("model.layers.{layer}.{}", self.name)
    }
}

impl Decoder {
    pub fn modules(&self) -> impl Iterator<Item = &'static Module> + use<> {
        self.layer.iter().copied().flatten()
    }

    #[cfg(feature = "model")]
    pub fn has(&self, modules: &[Module]) -> bool {
        self.layer.contains(&modules)
    }

    pub(super) fn uses(&self, len: Len) -> bool {
        self.modules().any(|module| module.shape.contains(&len))
    }

    /// Whether it is Llama's, but for biases and the norms of heads.
    #[cfg(feature = "model")]
    pub fn is_llama(&self) -> bool {
        let usual: [&[Module]; 4] = [NORMS, ATTENTION, MLP, HEAD_NORMS];
        self.layer.iter().all(|modules| usual.contains(modules))
            && self.activation.contains(&"silu")
            && self.scalars.is_empty()
            && !self.offsets_norms
    }
}

/// The name of the bias that belongs to a weight.
pub(crate) fn bias_of(weight: &str) -> String {
    match weight.strip_suffix(".weight") {
        Some(module) => format!("{module}.bias"),
        None => format!("{weight}_bias"),
    }
}
