//! The denoisers of diffusion models, under diffusers' names and under those of single files.
//!
//! What stays dense follows the recipes that NVIDIA's ModelOpt and SGLang publish for them.

use super::{Config, KeepCode, Reason, short_name};

/// What precedes a denoiser's names in a file that may hold more. The first that fits counts.
#[rustfmt::skip]
pub(crate) const PREFIXES: [&str; 8] = [
    "model.diffusion_model.", "model.model.", "diffusion_model.", "transformer.", "unet.", "net.",
    "model.", "",
];
/// Modules at the top of a denoiser that other models lack. Most embed the time step.
#[rustfmt::skip]
const TELLING: [&str; 15] = [
    "time_in", "t_embedder", "time_embed", "time_embedder", "time_embedding", "time_text_embed",
    "time_guidance_embed", "time_caption_embed", "condition_embedder", "adaln_single", "img_in",
    "txt_in", "x_embedder", "double_blocks", "joint_blocks",
];
#[rustfmt::skip]
const BUNDLED: [&str; 7] = [
    "vae", "audio_vae", "first_stage_model", "vocoder", "text_encoders", "conditioner",
    "cond_stage_model",
];
#[rustfmt::skip]
const FINAL_LAYERS: [&str; 7] = [
    "final_layer", "all_final_layer", "final_linear", "head", "norm_out", "proj_out",
    "audio_proj_out",
];
/// The modules in a block that make its shifts, scales and gates of the time step, in lower case.
#[rustfmt::skip]
const MODULATIONS: [&str; 8] =
    ["img_mod", "txt_mod", "modc", "modx", "modcx", "time_emb_proj", "emb_layers", "to_gate_logits"];
/// Modules at the top under diffusers' names, which ComfyUI renames, leaving their scales behind.
const OF_DIFFUSERS: [&str; 4] =
    ["transformer_blocks", "conv_in", "condition_embedder", "all_x_embedder"];
/// Modules of the models for which ComfyUI has those names itself.
const OF_COMFYUI: [&str; 5] =
    ["txt_norm", "patchify_proj", "double_blocks", "img_in", "genre_embedder"];
/// The weights of a first block from whose width ComfyUI takes a size of the model.
const MEASURED_IN_BLOCK: [&str; 4] =
    ["attn2.to_k", "self_attn.to_qkv", "to_local_embed.0", "norm1.linear"];
#[rustfmt::skip]
const WAS_RUN: [&str; 5] = [
    "FluxTransformer2DModel", "QwenImageTransformer2DModel", "SD3Transformer2DModel",
    "UNet2DConditionModel", "WanTransformer3DModel",
];

/// A family whose first and last blocks stay dense.
struct Edges {
    /// A module at its top.
    telling: &'static str,
    stack: &'static str,
    /// The blocks at each end.
    count: usize,
}

const EDGES: [Edges; 3] = [
    // Wan
    Edges { telling: "patch_embedding", stack: "blocks", count: 3 },
    // Qwen-Image
    Edges { telling: "txt_norm", stack: "transformer_blocks", count: 2 },
    // LTX-Video
    Edges { telling: "patchify_proj", stack: "transformer_blocks", count: 3 },
];

/// Why a matrix of a diffusion model stays dense, though it is a linear layer's weight.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Spared {
    Embedder,
    FinalLayer,
    Modulation,
    EdgeBlock,
    Bundled,
}

pub(crate) struct Denoiser {
    prefix: &'static str,
    edges: Option<&'static Edges>,
    /// The number of blocks in the stack that has those.
    depth: usize,
    /// Whether ComfyUI takes its tensors under the names that they have.
    pub suits_comfyui: bool,
}

impl Denoiser {
    /// `None` unless some of these tensors are a denoiser's.
    pub fn among<'a>(
        names: impl Iterator<Item = &'a str> + Clone,
        config: Option<&Config>,
    ) -> Option<Self> {
        if config.is_some_and(|config| !config.model_type().is_empty() && !is_of_diffusers(config))
        {
            return None;
        }
        let under =
            |prefix: &'static str| names.clone().filter_map(move |name| name.strip_prefix(prefix));
        let has_any =
            |prefix, modules: &[&str]| under(prefix).any(|name| modules.contains(&top_of(name)));
        let stated = config.is_some_and(is_denoiser).then_some("");
        let prefix = stated.or_else(|| PREFIXES.into_iter().find(|&own| has_any(own, &TELLING)))?;
        under(prefix).find(|name| is_stack(top_of(name)))?;

        let edges = EDGES.iter().find(|edges| has_any(prefix, &[edges.telling]));
        let blocks = under(prefix).filter_map(|name| edges?.block_of(name));
        let depth = blocks.max().map_or(0, |last| last.saturating_add(1));
        let suits_comfyui = has_any(prefix, &OF_COMFYUI) || !has_any(prefix, &OF_DIFFUSERS);
        Some(Self { prefix, edges, depth, suits_comfyui })
    }

    /// Why a linear layer's weight stays dense, if it does.
    pub fn spares(&self, name: &str) -> Option<Spared> {
        let own = name.strip_prefix(self.prefix).filter(|own| !BUNDLED.contains(&top_of(own)));
        let Some(name) = own else { return Some(Spared::Bundled) };
        if FINAL_LAYERS.contains(&top_of(name)) {
            Some(Spared::FinalLayer)
        } else if !is_stack(top_of(name)) {
            Some(Spared::Embedder)
        } else if is_modulation(name) {
            Some(Spared::Modulation)
        } else {
            self.is_at_an_edge(name).then_some(Spared::EdgeBlock)
        }
    }

    fn is_at_an_edge(&self, name: &str) -> bool {
        // The recipes are for deep models, of which this spares a fifth at most.
        let Some(edges) = self.edges.filter(|edges| self.depth >= 10 * edges.count) else {
            return false;
        };
        let inner = edges.count..self.depth - edges.count;
        edges.block_of(name).is_some_and(|block| !inner.contains(&block))
    }
}

impl Edges {
    fn block_of(&self, name: &str) -> Option<usize> {
        top_of(name.strip_prefix(self.stack)?.strip_prefix('.')?).parse().ok()
    }
}

impl Spared {
    pub fn reason(self) -> Reason {
        match self {
            Self::Embedder => Reason::new(KeepCode::Embedding, "embedder, outside the blocks"),
            Self::FinalLayer => Reason::new(KeepCode::Head, "final layer"),
            Self::Modulation => Reason::new(KeepCode::Sensitive, "modulation by the time step"),
            Self::EdgeBlock => Reason::new(KeepCode::Sensitive, "in the first or last blocks"),
            Self::Bundled => {
                Reason::new(KeepCode::OutsideModel, "text encoder or VAE, beside the denoiser")
            }
        }
    }
}

/// The class of diffusers that has saved a model.
pub(crate) fn class_of(config: &Config) -> Option<&str> {
    config.get("_class_name").as_str()
}

pub(crate) fn is_of_diffusers(config: &Config) -> bool {
    class_of(config).is_some()
}

pub(crate) fn is_denoiser(config: &Config) -> bool {
    let class = class_of(config).unwrap_or_default();
    ["Transformer", "UNet", "DiT"].iter().any(|word| class.contains(word))
}

/// Whether the tests run a class of diffusers quantized.
pub(crate) fn was_run(class: &str) -> bool {
    WAS_RUN.contains(&class)
}

/// Whether ComfyUI may detect a model by the stored shape of this weight, which packing changes.
/// Each new model has other names for those outside its blocks.
pub(crate) fn may_tell_comfyui_a_size(name: &str) -> bool {
    let module = short_name(name);
    !is_in_block(module)
        || MEASURED_IN_BLOCK.iter().any(|own| module.ends_with(&format!(".0.{own}")))
}

/// Whether a module is a part of one of some numbered ones, and not only a step of a `Sequential`.
fn is_in_block(module: &str) -> bool {
    let is_number = |part: &&str| part.parse::<u32>().is_ok();
    module.split('.').skip_while(|part| !is_number(part)).any(|part| !is_number(&part))
}

fn top_of(name: &str) -> &str {
    name.split_once('.').map_or(name, |(top, _)| top)
}

fn is_stack(module: &str) -> bool {
    ["blocks", "_block", "layers"].iter().any(|end| module.ends_with(end))
}

fn is_modulation(name: &str) -> bool {
    let name = name.to_lowercase();
    let modules: Vec<_> = name.split('.').collect();
    // diffusers has it within the norm that it modulates.
    let is_in_norm =
        |[outer, inner]: &[&str; 2]| outer.contains("norm") && inner.contains("linear");
    modules.iter().any(|module| module.contains("modulation") || MODULATIONS.contains(module))
        || modules.array_windows().any(is_in_norm)
}
