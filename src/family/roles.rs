//! Classifies tensors by name and shape (linear weight, embedding, output head, MoE router, expert,
//! vision tower, ...). The role sets a tensor's input axis, and whether it is quantized by default.

use super::decoder::{FINAL_NORM, HEAD};
use super::diffusion::{Denoiser, KeptDense, is_denoiser};
use super::{
    Config, ExpertBlock, ExpertForm, Family, KeepCode, Reason, is_bias, module_of, short_name,
};

#[rustfmt::skip]
const EMBEDDINGS: [&str; 12] = [
    "embed_tokens", "embed_positions", "embed_in", "word_embeddings", "position_embeddings",
    "token_type_embeddings", "tok_embeddings", "token_embd", "wte", "wpe", "shared",
    "relative_attention_bias",
];
#[rustfmt::skip]
const HEADS: [&str; 9] = [
    "lm_head", "lm_heads", "embed_out", "unembedding", "vocab_projector", "classifier", "score", "qa_outputs",
    "seq_relationship",
];
/// Modules that are output heads only if this is their full name.
const TOP_LEVEL_HEADS: [&str; 6] =
    ["output", "head", "proj_out", "decoder", "cls.predictions.decoder", "lm_head.decoder"];
const ROUTERS: [&str; 6] =
    ["gate", "router", "wg", "shared_expert_gate", "ffn_gate_inp", "ffn_gate_inp_shexp"];
#[rustfmt::skip]
const TOWERS: [&str; 14] = [
    "vision_tower", "vision_model", "vision_encoder", "vision_backbone", "visual", "vpm",
    "audio_tower", "audio_model", "audio_encoder", "multi_modal_projector", "mm_projector",
    "connector", "embed_vision", "embed_audio",
];
/// Parts of the names of stacked experts.
const STACKS: [&str; 5] = ["expert", "switch_mlp", "_exps", "moe", "mlp"];
const CONV1D: [&str; 4] = ["c_attn", "c_proj", "c_fc", "q_attn"];

/// Groups of modules that engines fuse into one matrix product, such as QKV and gate/up.
const FUSED: [&[&str]; 12] = [
    &["q_proj", "k_proj", "v_proj"],
    &["query", "key", "value"],
    &["wq", "wk", "wv"],
    &["attn_q", "attn_k", "attn_v"],
    &["q_a_proj", "kv_a_proj_with_mqa"],
    &["in_proj_qkv", "in_proj_z"],
    &["in_proj_b", "in_proj_a"],
    &["gate_proj", "up_proj"],
    &["ffn_gate", "ffn_up"],
    &["ffn_gate_exps", "ffn_up_exps"],
    &["ffn_gate_shexp", "ffn_up_shexp"],
    &["w1", "w3"],
];

/// A tensor's name, shape and kind of values: what a file header tells without reading data.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TensorHeader<'a> {
    pub name: &'a str,
    pub shape: &'a [usize],
    pub values: Values,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Values {
    /// Weights that can be read along any axis.
    Floats,
    /// Weights that are already quantized, in blocks along their input axis.
    Quantized { axis: usize },
    /// FP8 without a scale, which is a weight only in a denoiser.
    Fp8,
    /// Integers, booleans, or other narrow floats without a scale.
    Other,
}

/// What a tensor does in its model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    /// A weight `[.., out, in]`.
    Linear,
    /// GPT-2's linear weight, `[in, out]`.
    Conv1d,
    /// The weights of one or all experts of an [`ExpertBlock`].
    Expert {
        axis: usize,
    },
    /// Other stacked weights, with their input axis if it can be determined.
    Stack(Option<usize>),
    Embedding,
    Head,
    Router,
    Tower,
    /// A linear weight `[out, in]` of a diffusion model that stays dense by default.
    KeptDense(KeptDense),
    Convolution,
    /// A matrix that is no layer's weight.
    Parameter,
    /// A norm, a bias or a scalar.
    Small,
    /// Integers, booleans, narrow floats, or an empty tensor.
    Data,
}

impl Values {
    fn are_weights(self) -> bool {
        matches!(self, Self::Floats | Self::Quantized { .. })
    }
}

impl Role {
    /// The axis that a product contracts, if the tensor can be quantized at all.
    pub fn input_axis(self, rank: usize) -> Option<usize> {
        match self {
            Self::Small | Self::Data => None,
            Self::Conv1d => Some(0),
            Self::Expert { axis } => Some(axis),
            Self::Stack(axis) => axis,
            _ => rank.checked_sub(1),
        }
    }

    pub fn is_expert(self) -> bool {
        matches!(self, Self::Expert { .. } | Self::Stack(_))
    }

    /// Whether it is a linear layer, a routed expert or the head: what every engine can quantize.
    pub fn is_layer(self) -> bool {
        matches!(self, Self::Linear | Self::Expert { .. } | Self::Head)
    }

    pub fn is_vocabulary(self) -> bool {
        matches!(self, Self::Embedding | Self::Head)
    }

    /// Why a tensor with this role stays dense by default, if it does.
    pub fn reason_to_keep(self) -> Option<Reason> {
        let (code, text) = match self {
            Self::Linear | Self::Conv1d | Self::Expert { .. } | Self::Stack(Some(_)) => {
                return None;
            }
            Self::KeptDense(kept) => return Some(kept.reason()),
            Self::Stack(None) => {
                (KeepCode::UnknownAxis, "fused experts whose input axis cannot be told")
            }
            Self::Embedding => (KeepCode::Embedding, "embedding"),
            Self::Head => (KeepCode::Head, "output head"),
            Self::Router => (KeepCode::Router, "router"),
            Self::Tower => (KeepCode::Tower, "vision or audio tower"),
            Self::Convolution => (KeepCode::Convolution, "convolution"),
            Self::Parameter => (KeepCode::NotLinear, "not the weight of a linear layer"),
            Self::Small => (KeepCode::NormOrBias, "norm, bias or scalar"),
            Self::Data => (KeepCode::NotFloat, "empty, or not a wide float"),
        };
        Some(Reason::new(code, text))
    }
}

/// The role of each of a checkpoint's tensors.
pub(crate) fn roles(tensors: &[TensorHeader<'_>], config: Option<&Config>) -> Vec<Role> {
    if let Some(denoiser) = Denoiser::among(tensors.iter().map(|tensor| tensor.name), config) {
        return tensors.iter().map(|tensor| role_in_diffusion_model(&denoiser, tensor)).collect();
    }
    let is_conv1d_attention = |t: &TensorHeader<'_>| {
        t.name.ends_with("c_attn.weight")
            && matches!(t.shape[..], [inputs, outputs] if outputs == 3 * inputs)
    };
    let has_conv1d = tensors.iter().any(is_conv1d_attention);
    let mut roles: Vec<_> =
        tensors.iter().map(|tensor| role(tensor, config.is_some(), has_conv1d)).collect();

    let published = config.map_or(ExpertForm::ONE_BY_ONE, |config| Family::of_text(config).experts);
    for block in
        ExpertBlock::all(tensors.iter().map(|tensor| (tensor.name, tensor.shape)), published)
    {
        for tensor in block.tensors().filter(|&tensor| tensors[tensor].values.are_weights()) {
            roles[tensor] = Role::Expert { axis: block.input_axis(tensor) };
        }
    }
    mark_towers(tensors, &mut roles);
    // Some savers keep only the first name of a tied embedding, which is the head's.
    if let Some(head) = tensors.iter().position(|tensor| tensor.name == HEAD.name)
        && !roles.contains(&Role::Embedding)
        && roles[head] == Role::Head
        && tensors.iter().any(|tensor| tensor.name == FINAL_NORM.name)
        && config.is_some_and(Family::ties_head)
    {
        roles[head] = Role::Embedding;
    }
    roles
}

/// [`roles`] for a component of a diffusers pipeline. Only the denoiser is quantized by default.
pub(crate) fn roles_in_pipeline(
    tensors: &[TensorHeader<'_>],
    config: Option<&Config>,
) -> Vec<Role> {
    let keep_dense = |role| match role {
        _ if config.is_some_and(is_denoiser) => role,
        Role::Linear => Role::KeptDense(KeptDense::Bundled),
        _ if role.reason_to_keep().is_none() => Role::Parameter,
        _ => role,
    };
    roles(tensors, config).into_iter().map(keep_dense).collect()
}

/// The role of a tensor in a file that holds a denoiser.
fn role_in_diffusion_model(denoiser: &Denoiser, tensor: &TensorHeader<'_>) -> Role {
    // Many denoisers are published as a plain cast to FP8.
    let values = if tensor.values == Values::Fp8 { Values::Floats } else { tensor.values };
    let general = role(&TensorHeader { values, ..*tensor }, true, false);
    let is_weight = tensor.shape.len() == 2 && tensor.name.ends_with(".weight");
    // An embedder may be a lookup table, which no layout for denoisers holds, and so keeps its
    // role.
    let is_linear = is_weight && matches!(general, Role::Linear | Role::Head);
    denoiser.keeps_dense(tensor.name).filter(|_| is_linear).map_or(general, Role::KeptDense)
}

fn mark_towers(tensors: &[TensorHeader<'_>], roles: &mut [Role]) {
    let in_language_model =
        |tensor: &TensorHeader<'_>| tensor.name.split('.').any(|part| part == "language_model");
    let has_language_model = tensors.iter().any(in_language_model);
    let in_tower = |tensor: &TensorHeader<'_>| {
        tower_of(tensor.name).is_some()
            || has_language_model && !in_language_model(tensor) && !is_mtp_layer(tensor.name)
    };
    // A model that is nothing but a tower is not multimodal.
    if !tensors.iter().zip(&*roles).any(|(tensor, &role)| role == Role::Linear && !in_tower(tensor))
    {
        return;
    }
    for (tensor, role) in tensors.iter().zip(roles) {
        if role.reason_to_keep().is_none() && in_tower(tensor) {
            *role = Role::Tower;
        }
    }
}

/// Whether a tensor belongs to the multi-token prediction (MTP) layers.
pub(crate) fn is_mtp_layer(name: &str) -> bool {
    name.split('.').any(|part| part == "mtp")
}

/// The role of one tensor. Without a config the file may not be a model, so a matrix stays dense
/// only if its name calls for that.
fn role(tensor: &TensorHeader<'_>, has_config: bool, has_conv1d: bool) -> Role {
    if tensor.shape.contains(&0) || !tensor.values.are_weights() {
        return Role::Data;
    }
    let name = tensor.name;
    let rank = tensor.shape.len();
    let leaf = leaf_of(short_name(name)).to_lowercase();
    if let Some(role) = role_by_name(name, &leaf, rank) {
        return role;
    }
    let is_weight = name.ends_with("weight") && !name.ends_with("in_proj_weight");
    if rank == 3 && STACKS.iter().any(|word| name.contains(word)) {
        return Role::Stack(stack_axis(tensor, is_weight).or((!has_config).then_some(2)));
    }
    if has_conv1d && rank == 2 && CONV1D.contains(&&*leaf) {
        return Role::Conv1d;
    }
    let is_packed = matches!(tensor.values, Values::Quantized { .. });
    if !has_config || is_packed || rank == 2 && is_weight {
        return Role::Linear;
    }
    if is_weight { Role::Convolution } else { Role::Parameter }
}

/// The role of a tensor whose name says that it is no linear layer's weight.
fn role_by_name(name: &str, leaf: &str, rank: usize) -> Option<Role> {
    if rank < 2 || is_bias(name) || leaf.contains("norm") {
        return Some(Role::Small);
    }
    if HEADS.contains(&leaf)
        || module_of(name).is_some_and(|module| TOP_LEVEL_HEADS.contains(&module))
    {
        return Some(Role::Head);
    }
    if is_embedding(leaf) {
        return Some(Role::Embedding);
    }
    if is_router(short_name(name), leaf, rank) {
        return Some(Role::Router);
    }
    leaf.contains("conv").then_some(Role::Convolution)
}

fn is_embedding(leaf: &str) -> bool {
    EMBEDDINGS.contains(&leaf)
        || leaf.contains("embed")
        || ["emb", "_token", "_tokens"].iter().any(|end| leaf.ends_with(end))
}

fn is_router(module: &str, leaf: &str, rank: usize) -> bool {
    let is_named_so = ROUTERS.contains(&leaf) && rank == 2 && module.contains('.');
    // An indexer routes sparse attention, and vLLM takes most of it only dense.
    is_named_so || module.contains(".router.") || module.contains(".indexer.")
}

fn stack_axis(tensor: &TensorHeader<'_>, is_weight: bool) -> Option<usize> {
    match tensor.values {
        Values::Quantized { axis } => Some(axis),
        _ => is_weight.then_some(2),
    }
}

pub(crate) fn is_surely_embedding(module: &str) -> bool {
    EMBEDDINGS.contains(&leaf_of(module))
}

/// The last part of a module's name that is not its number in a list.
fn leaf_of(module: &str) -> &str {
    module.rsplit('.').find(|part| part.parse::<u32>().is_err()).unwrap_or(module)
}

pub(crate) fn tower_of(name: &str) -> Option<&'static str> {
    let rank = |segment| TOWERS.iter().position(|tower| *tower == segment);
    name.split('.').filter_map(rank).min().map(|rank| TOWERS[rank])
}

/// The module that holds all routed experts of a layer, if the tensor is within one.
pub(crate) fn experts_of(name: &str) -> Option<&str> {
    name.find(".experts.").map(|start| &name[..start + ".experts".len()])
}

/// A name that the weights of fused modules share, and that no other tensor has.
pub(crate) fn fused_name(name: &str) -> Option<String> {
    let module = module_of(name)?;
    let (parent, leaf) = module.rsplit_once('.').unwrap_or(("", module));
    FUSED
        .iter()
        .find(|group| group.contains(&leaf))
        .map(|group| format!("{parent}.{}", group.join("+")))
}
