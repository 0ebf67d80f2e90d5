//! The structure of a decoder-only transformer: the modules of a layer, their shapes, and their
//! tensor names in transformers. The catalog builds each family from these parts.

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
    /// The config keys of multipliers and soft caps.
    pub scalars: &'static [&'static str],
    /// The other config keys that transformers reads for this family, but not for every family.
    pub options: &'static [&'static [&'static str]],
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

/// One weight of a decoder: its function, its name in transformers, and its shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Module {
    pub function: Function,
    /// The name of its weight. Experts go by their [stacked](super::ExpertForm::STACKED) form.
    pub name: &'static str,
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

const fn module(function: Function, name: &'static str, shape: &'static [Extent]) -> Module {
    Module { function, name, shape }
}

pub(crate) const EMBEDDING: Module =
    module(F::Outer, "model.embed_tokens.weight", &[Vocabulary, Hidden]);
pub(crate) const FINAL_NORM: Module = module(F::Outer, "model.norm.weight", &[Hidden]);
pub(crate) const HEAD: Module = module(F::Outer, "lm_head.weight", &[Vocabulary, Hidden]);

const ATTENTION_NORM: Module = module(F::NormBeforeAttention, "input_layernorm.weight", &[Hidden]);
const ATTENTION_OUTPUT: Module =
    module(F::AttentionOutput, "self_attn.o_proj.weight", &[Hidden, Queries]);
const DOWN: Module = module(F::Down, "mlp.down_proj.weight", &[Hidden, Mlp]);

/// The norms before attention and before the MLP.
pub(super) const NORMS: &[Module] =
    &[ATTENTION_NORM, module(F::NormBeforeMlp, "post_attention_layernorm.weight", &[Hidden])];
/// [`NORMS`] for Gemma, where the usual name of the second is taken by one of the [`OUTPUT_NORMS`].
pub(super) const GEMMA_NORMS: &[Module] =
    &[ATTENTION_NORM, module(F::NormBeforeMlp, "pre_feedforward_layernorm.weight", &[Hidden])];
/// The norms after attention and after the MLP.
pub(super) const OUTPUT_NORMS: &[Module] = &[
    module(F::NormAfterAttention, "post_attention_layernorm.weight", &[Hidden]),
    module(F::NormAfterMlp, "post_feedforward_layernorm.weight", &[Hidden]),
];
/// QK norms over each head separately.
pub(super) const HEAD_NORMS: &[Module] = &[
    module(F::QueryNorm, "self_attn.q_norm.weight", &[Head]),
    module(F::KeyNorm, "self_attn.k_norm.weight", &[Head]),
];
/// QK norms over all heads together.
pub(super) const QUERY_KEY_NORMS: &[Module] =
    &[Module { shape: &[Queries], ..HEAD_NORMS[0] }, Module { shape: &[Keys], ..HEAD_NORMS[1] }];

pub(super) const ATTENTION: &[Module] = &[
    module(F::Query, "self_attn.q_proj.weight", &[Queries, Hidden]),
    module(F::Key, "self_attn.k_proj.weight", &[Keys, Hidden]),
    module(F::Value, "self_attn.v_proj.weight", &[Keys, Hidden]),
    ATTENTION_OUTPUT,
];
pub(super) const FUSED_ATTENTION: &[Module] = &[
    module(F::QueryKeyValue, "self_attn.qkv_proj.weight", &[QueriesKeysValues, Hidden]),
    ATTENTION_OUTPUT,
];
pub(super) const SINKS: &[Module] = &[module(F::Sinks, "self_attn.sinks", &[Heads])];

pub(super) const MLP: &[Module] = &[
    module(F::Gate, "mlp.gate_proj.weight", &[Mlp, Hidden]),
    module(F::Up, "mlp.up_proj.weight", &[Mlp, Hidden]),
    DOWN,
];
pub(super) const FUSED_MLP: &[Module] =
    &[module(F::GateUp, "mlp.gate_up_proj.weight", &[GateAndUp, Hidden]), DOWN];

/// A router, and the experts of the module `$block`.
macro_rules! mixture {
    ($block:literal, $router:literal) => {
        &[
            module(F::Router, concat!($block, ".", $router, ".weight"), &[Experts, Hidden]),
            module(
                F::ExpertGate,
                concat!($block, ".experts.gate_proj.weight"),
                &[Experts, ExpertMlp, Hidden],
            ),
            module(
                F::ExpertUp,
                concat!($block, ".experts.up_proj.weight"),
                &[Experts, ExpertMlp, Hidden],
            ),
            module(
                F::ExpertDown,
                concat!($block, ".experts.down_proj.weight"),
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
    module(F::SharedRouter, "mlp.shared_expert_gate.weight", &[One, Hidden]),
    module(F::Gate, "mlp.shared_expert.gate_proj.weight", &[SharedMlp, Hidden]),
    module(F::Up, "mlp.shared_expert.up_proj.weight", &[SharedMlp, Hidden]),
    module(F::Down, "mlp.shared_expert.down_proj.weight", &[Hidden, SharedMlp]),
];
pub(super) const GRANITE_SHARED_MLP: &[Module] = &[
    module(F::GateUp, "shared_mlp.input_linear.weight", &[SharedGateAndUp, Hidden]),
    module(F::Down, "shared_mlp.output_linear.weight", &[Hidden, SharedMlp]),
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
        self.scalars.iter().chain(self.options.iter().copied().flatten()).copied()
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
