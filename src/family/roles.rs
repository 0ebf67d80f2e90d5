//! What each tensor does in its model, as far as names and shapes tell.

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
/// These are heads only under their whole name.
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
const CONV1D: [&str; 4] = ["c_attn", "c_proj", "c_fc", "q_attn"];

/// The modules that engines run as one product, side by side.
const FUSED: [&[&str]; 9] = [
    &["q_proj", "k_proj", "v_proj"],
    &["query", "key", "value"],
    &["wq", "wk", "wv"],
    &["attn_q", "attn_k", "attn_v"],
    &["q_a_proj", "kv_a_proj_with_mqa"],
    &["in_proj_qkv", "in_proj_z"],
    &["gate_proj", "up_proj"],
    &["ffn_gate", "ffn_up"],
    &["w1", "w3"],
];

/// What a header says about a tensor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outline<'a> {
    pub name: &'a str,
    pub shape: &'a [usize],
    pub values: Values,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Values {
    /// Weights that can be read along any axis.
    Floats,
    /// Weights that someone has already grouped along their input axis.
    Packed { axis: usize },
    /// Integers, booleans, or narrow floats without a scale.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    /// A weight `[.., out, in]`.
    Linear,
    /// GPT-2's linear weight, `[in, out]`.
    Conv1d,
    /// Stacked weights, with their input axis if it can be told.
    Experts(Option<usize>),
    Embedding,
    Head,
    Router,
    Tower,
    Convolution,
    /// A matrix that is no layer's weight.
    Parameter,
    /// A norm, a bias or a scalar.
    Small,
    /// Integers, booleans, narrow floats, or nothing at all.
    Data,
}

impl Role {
    /// The axis that a product contracts, if the tensor can be quantized at all.
    pub fn input_axis(self, rank: usize) -> Option<usize> {
        match self {
            Self::Small | Self::Data => None,
            Self::Conv1d => Some(0),
            Self::Experts(axis) => axis,
            _ => rank.checked_sub(1),
        }
    }

    /// Why it stays dense unless asked for.
    pub fn reason_to_keep(self) -> Option<&'static str> {
        Some(match self {
            Self::Linear | Self::Conv1d | Self::Experts(Some(_)) => return None,
            Self::Experts(None) => "fused experts whose input axis cannot be told",
            Self::Embedding => "embedding",
            Self::Head => "output head",
            Self::Router => "router",
            Self::Tower => "vision or audio tower",
            Self::Convolution => "convolution",
            Self::Parameter => "not the weight of a linear layer",
            Self::Small => "norm, bias or scalar",
            Self::Data => "empty, or not a wide float",
        })
    }
}

/// The role of each of a checkpoint's tensors.
pub(crate) fn roles(tensors: &[Outline<'_>], has_config: bool) -> Vec<Role> {
    let is_conv1d_attention = |t: &Outline<'_>| {
        t.name.ends_with("c_attn.weight")
            && matches!(t.shape[..], [inputs, outputs] if outputs == 3 * inputs)
    };
    let has_conv1d = tensors.iter().any(is_conv1d_attention);
    let mut roles: Vec<_> =
        tensors.iter().map(|tensor| role(tensors, tensor, has_config, has_conv1d)).collect();
    // A model that is nothing but a tower is not multimodal.
    let in_tower = |index: usize| tower_of(tensors[index].name).is_some();
    if (0..roles.len()).any(|index| roles[index] == Role::Linear && !in_tower(index)) {
        for (index, role) in roles.iter_mut().enumerate() {
            if role.reason_to_keep().is_none() && in_tower(index) {
                *role = Role::Tower;
            }
        }
    }
    roles
}

/// Without a config, names need not be a model's, and only those that say so are kept.
fn role(all: &[Outline<'_>], tensor: &Outline<'_>, has_config: bool, has_conv1d: bool) -> Role {
    let (name, rank) = (tensor.name, tensor.shape.len());
    let module = name.strip_suffix(".weight").unwrap_or(name);
    let leaf = leaf_of(module).to_lowercase();
    let leaf = leaf.as_str();
    let is_weight = name.ends_with("weight") && !name.ends_with("in_proj_weight");
    if tensor.shape.contains(&0) || tensor.values == Values::Other {
        Role::Data
    } else if rank < 2 || name.ends_with("bias") || leaf.contains("norm") {
        Role::Small
    } else if HEADS.contains(&leaf) || TOP_LEVEL_HEADS.contains(&module) && module != name {
        Role::Head
    } else if EMBEDDINGS.contains(&leaf)
        || leaf.contains("embed")
        || ["emb", "_token", "_tokens"].iter().any(|end| leaf.ends_with(end))
    {
        Role::Embedding
    } else if ROUTERS.contains(&leaf) && rank == 2 && module.contains('.')
        || module.contains(".router.")
    {
        Role::Router
    } else if leaf.contains("conv") {
        Role::Convolution
    } else if rank == 3
        && ["expert", "switch_mlp", "_exps", "moe", "mlp"].iter().any(|word| name.contains(word))
    {
        Role::Experts(expert_axis(all, tensor, is_weight).or((!has_config).then_some(2)))
    } else if has_conv1d && CONV1D.contains(&leaf) && rank == 2 {
        Role::Conv1d
    } else if !has_config
        || matches!(tensor.values, Values::Packed { .. })
        || rank == 2 && is_weight
    {
        Role::Linear
    } else if is_weight {
        Role::Convolution
    } else {
        Role::Parameter
    }
}

/// Model families stack experts either way round, and only their shapes together tell which.
fn expert_axis(all: &[Outline<'_>], tensor: &Outline<'_>, is_weight: bool) -> Option<usize> {
    if let Values::Packed { axis } = tensor.values {
        return Some(axis);
    } else if is_weight {
        return Some(2);
    }
    let (parent, _) = tensor.name.rsplit_once('.').unwrap_or_default();
    let shape = |leaf| {
        all.iter().find(|other| other.name == format!("{parent}.{leaf}")).map(|found| found.shape)
    };
    match (shape("gate_up_proj"), shape("down_proj")) {
        (Some(&[_, hidden, both]), Some(&[_, one, out])) if (hidden, both) == (out, 2 * one) => {
            Some(1)
        }
        (Some(&[_, both, hidden]), Some(&[_, out, one])) if (hidden, both) == (out, 2 * one) => {
            Some(2)
        }
        _ => None,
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
    TOWERS.into_iter().find(|tower| name.split('.').any(|segment| segment == *tower))
}

/// The module that holds all routed experts of a layer, if the tensor is within one.
pub(crate) fn experts_of(name: &str) -> Option<&str> {
    name.find(".experts.").map(|start| &name[..start + ".experts".len()])
}

/// A name that the weights of fused modules share, and that no other tensor has.
pub(crate) fn fused_name(name: &str) -> Option<String> {
    let module = name.strip_suffix(".weight")?;
    let (parent, leaf) = module.rsplit_once('.').unwrap_or(("", module));
    FUSED
        .iter()
        .find(|group| group.contains(&leaf))
        .map(|group| format!("{parent}.{}", group.join("+")))
}
