//! The structure of a decoder-only transformer: the modules of a layer, their shapes, and their
//! tensor names in transformers and llama.cpp. The catalog builds each family from these parts.

use super::ggml::Ggml;

/// A family's decoder, described well enough to run it and to check a checkpoint against it.
#[derive(Debug)]
pub(crate) struct Decoder {
    /// The class that transformers builds.
    pub class: &'static str,
    /// Whether that class generates text outside a multimodal model too.
    pub stands_alone: bool,
    pub layer: &'static [&'static [Module]],
    /// The modules of a layer without experts, in an MoE family whose config allows such layers.
    pub dense_layer: Option<&'static [&'static [Module]]>,
    pub activation: Activation,
    /// Norms store weight - 1, as in Gemma.
    pub offsets_norms: bool,
    /// Embeddings are multiplied by sqrt(hidden_size).
    pub scales_embeddings: bool,
    pub sliding: Sliding,
    /// Multipliers and soft caps, as pairs of a config key and a GGUF metadata key.
    pub scalars: &'static [(&'static str, &'static str)],
    /// The other config keys that transformers reads for this family, but not for every family.
    pub options: &'static [&'static [&'static str]],
    pub ggml: Option<Ggml>,
}

/// How an MLP combines the outputs of its gate and up projections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Activation {
    Silu,
    Gelu,
    /// gpt-oss's SwiGLU, which clamps gate and up, and adds one to up.
    ClampedSilu,
}

/// The layers that have the sliding window, if the config has one and no `layer_types`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sliding {
    All,
    /// All but the last of every `sliding_window_pattern`.
    Periodic,
    /// The layers from `max_window_layers` on.
    Late,
    /// The even layers below `max_window_layers`.
    EarlyEven,
}

/// One weight of a decoder: its function, its names in transformers and GGUF, and its shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Module {
    pub function: Function,
    /// The name of its weight. Experts go by their [stacked](super::ExpertForm::STACKED) form.
    pub name: &'static str,
    pub ggml: &'static str,
    pub shape: &'static [Extent],
}

/// What a module does. No layer has two that do the same.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Function {
    /// Outside the layers: the embedding, the final norm or the output head.
    Outer,
    NormBeforeAttention,
    NormAfterAttention,
    NormBeforeMlp,
    NormAfterMlp,
    Query,
    Key,
    Value,
    QueryKeyValue,
    QueryNorm,
    KeyNorm,
    Sinks,
    AttentionOutput,
    /// `Gate` to `Down` belong to the MLP that every token passes through: plain, or shared expert.
    Gate,
    Up,
    GateUp,
    Down,
    /// The gate that weighs the shared expert against the routed experts.
    SharedRouter,
    Router,
    ExpertGate,
    ExpertUp,
    ExpertDown,
}

/// The length of an axis, which the config gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Extent {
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
    SharedGateAndUp,
}

use Extent::{
    ExpertMlp, Experts, GateAndUp, Head, Heads, Hidden, Keys, Mlp, One, Queries, QueriesKeysValues,
    SharedGateAndUp, SharedMlp, Vocabulary,
};
use Function as F;

const fn module(
    function: Function,
    name: &'static str,
    ggml: &'static str,
    shape: &'static [Extent],
) -> Module {
    Module { function, name, ggml, shape }
}

pub(crate) const EMBEDDING: Module =
    module(F::Outer, "model.embed_tokens.weight", "token_embd", &[Vocabulary, Hidden]);
pub(crate) const FINAL_NORM: Module =
    module(F::Outer, "model.norm.weight", "output_norm", &[Hidden]);
pub(crate) const HEAD: Module = module(F::Outer, "lm_head.weight", "output", &[Vocabulary, Hidden]);

const ATTENTION_NORM: Module =
    module(F::NormBeforeAttention, "input_layernorm.weight", "attn_norm", &[Hidden]);
const ATTENTION_OUTPUT: Module =
    module(F::AttentionOutput, "self_attn.o_proj.weight", "attn_output", &[Hidden, Queries]);
const DOWN: Module = module(F::Down, "mlp.down_proj.weight", "ffn_down", &[Hidden, Mlp]);

/// The norms before attention and before the MLP.
pub(super) const NORMS: &[Module] = &[
    ATTENTION_NORM,
    module(F::NormBeforeMlp, "post_attention_layernorm.weight", "ffn_norm", &[Hidden]),
];
/// [`NORMS`], as llama.cpp names them for gpt-oss.
pub(super) const GPT_OSS_NORMS: &[Module] = &[
    ATTENTION_NORM,
    module(F::NormBeforeMlp, "post_attention_layernorm.weight", "post_attention_norm", &[Hidden]),
];
/// [`NORMS`] for Gemma, where the usual name of the second is taken by one of the [`OUTPUT_NORMS`].
pub(super) const GEMMA_NORMS: &[Module] = &[
    ATTENTION_NORM,
    module(F::NormBeforeMlp, "pre_feedforward_layernorm.weight", "ffn_norm", &[Hidden]),
];
/// The norms after attention and after the MLP.
pub(super) const OUTPUT_NORMS: &[Module] = &[
    module(
        F::NormAfterAttention,
        "post_attention_layernorm.weight",
        "post_attention_norm",
        &[Hidden],
    ),
    module(F::NormAfterMlp, "post_feedforward_layernorm.weight", "post_ffw_norm", &[Hidden]),
];
/// QK norms over each head separately.
pub(super) const HEAD_NORMS: &[Module] = &[
    module(F::QueryNorm, "self_attn.q_norm.weight", "attn_q_norm", &[Head]),
    module(F::KeyNorm, "self_attn.k_norm.weight", "attn_k_norm", &[Head]),
];
/// QK norms over all heads together.
pub(super) const QUERY_KEY_NORMS: &[Module] =
    &[Module { shape: &[Queries], ..HEAD_NORMS[0] }, Module { shape: &[Keys], ..HEAD_NORMS[1] }];

pub(super) const ATTENTION: &[Module] = &[
    module(F::Query, "self_attn.q_proj.weight", "attn_q", &[Queries, Hidden]),
    module(F::Key, "self_attn.k_proj.weight", "attn_k", &[Keys, Hidden]),
    module(F::Value, "self_attn.v_proj.weight", "attn_v", &[Keys, Hidden]),
    ATTENTION_OUTPUT,
];
pub(super) const FUSED_ATTENTION: &[Module] = &[
    module(F::QueryKeyValue, "self_attn.qkv_proj.weight", "attn_qkv", &[QueriesKeysValues, Hidden]),
    ATTENTION_OUTPUT,
];
pub(super) const SINKS: &[Module] = &[module(F::Sinks, "self_attn.sinks", "attn_sinks", &[Heads])];

pub(super) const MLP: &[Module] = &[
    module(F::Gate, "mlp.gate_proj.weight", "ffn_gate", &[Mlp, Hidden]),
    module(F::Up, "mlp.up_proj.weight", "ffn_up", &[Mlp, Hidden]),
    DOWN,
];
pub(super) const FUSED_MLP: &[Module] =
    &[module(F::GateUp, "mlp.gate_up_proj.weight", "ffn_up", &[GateAndUp, Hidden]), DOWN];

/// A router, and the experts of the module `$block`.
macro_rules! mixture {
    ($block:literal, $router:literal) => {
        &[
            module(
                F::Router,
                concat!($block, ".", $router, ".weight"),
                "ffn_gate_inp",
                &[Experts, Hidden],
            ),
            module(
                F::ExpertGate,
                concat!($block, ".experts.gate_proj.weight"),
                "ffn_gate_exps",
                &[Experts, ExpertMlp, Hidden],
            ),
            module(
                F::ExpertUp,
                concat!($block, ".experts.up_proj.weight"),
                "ffn_up_exps",
                &[Experts, ExpertMlp, Hidden],
            ),
            module(
                F::ExpertDown,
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
    module(F::SharedRouter, "mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp", &[One, Hidden]),
    module(F::Gate, "mlp.shared_expert.gate_proj.weight", "ffn_gate_shexp", &[SharedMlp, Hidden]),
    module(F::Up, "mlp.shared_expert.up_proj.weight", "ffn_up_shexp", &[SharedMlp, Hidden]),
    module(F::Down, "mlp.shared_expert.down_proj.weight", "ffn_down_shexp", &[Hidden, SharedMlp]),
];
pub(super) const GRANITE_SHARED_MLP: &[Module] = &[
    module(F::GateUp, "shared_mlp.input_linear.weight", "ffn_up_shexp", &[SharedGateAndUp, Hidden]),
    module(F::Down, "shared_mlp.output_linear.weight", "ffn_down_shexp", &[Hidden, SharedMlp]),
];

/// The same modules in a model without experts, where they are llama.cpp's plain MLP.
pub(super) const GRANITE_DENSE_MLP: &[Module] = &[
    Module { ggml: "ffn_up", ..GRANITE_SHARED_MLP[0] },
    Module { ggml: "ffn_down", ..GRANITE_SHARED_MLP[1] },
];

impl Activation {
    /// The config key that selects the activation, and the values that mean this one.
    pub(super) fn setting(self) -> Option<(&'static str, &'static [&'static str])> {
        match self {
            Self::Silu => Some(("hidden_act", &["silu", "swish"])),
            Self::Gelu => Some(("hidden_activation", &["gelu_pytorch_tanh"])),
            Self::ClampedSilu => None,
        }
    }
}

impl Module {
    /// The config keys, any of which gives the module a bias.
    pub(super) fn bias_keys(&self) -> &'static [&'static str] {
        match self.function {
            F::Query | F::Key | F::Value => &["attention_bias", "qkv_bias"],
            F::AttentionOutput => &["attention_bias"],
            F::Gate | F::Up | F::Down => &["mlp_bias"],
            F::Router | F::ExpertGate | F::ExpertUp | F::ExpertDown => &["mlp_bias"],
            _ => &[],
        }
    }

    /// The name of its weight in a layer.
    pub fn in_layer(&self, layer: usize) -> String {
        format!("model.layers.{layer}.{}", self.name)
    }
}

impl Decoder {
    pub fn modules(&self) -> impl Iterator<Item = &'static Module> + use<> {
        self.layer.iter().copied().flatten()
    }

    pub(super) fn uses(&self, len: Extent) -> bool {
        self.modules().any(|module| module.shape.contains(&len))
    }

    /// The config keys that transformers reads for this family, but not for every family.
    pub(super) fn specific_keys(&self) -> impl Iterator<Item = &'static str> {
        self.scalars
            .iter()
            .map(|(key, _)| *key)
            .chain(self.options.iter().copied().flatten().copied())
    }

    pub(super) fn reads_key(&self, key: &str) -> bool {
        self.specific_keys().any(|known| known == key)
    }
}

/// The name of the bias that belongs to a weight.
pub(crate) fn bias_of(weight: &str) -> String {
    match weight.strip_suffix(".weight") {
        Some(module) => format!("{module}.bias"),
        None => format!("{weight}_bias"),
    }
}
