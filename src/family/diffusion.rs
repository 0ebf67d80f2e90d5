//! Recognizes a diffusion model's denoiser (DiT or UNet) by its tensor names, in diffusers folders
//! and single-file (ComfyUI) checkpoints, and decides which of its linear layers stay dense.
//!
//! What stays dense follows the recipes that NVIDIA's ModelOpt and SGLang publish for them.

use super::{Config, KeepCode, Reason, short_name};

/// Prefixes of a denoiser's tensor names in a file that may bundle more models. First match wins.
#[rustfmt::skip]
pub(crate) const PREFIXES: [&str; 8] = [
    "model.diffusion_model.", "model.model.", "diffusion_model.", "transformer.", "unet.", "net.",
    "model.", "",
];
/// Top-level modules that only denoisers have. Most embed the time step.
#[rustfmt::skip]
const MARKER_MODULES: [&str; 15] = [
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
/// AdaLN modulation layers, in lower case: a block's shifts, scales and gates from the time step.
#[rustfmt::skip]
const MODULATIONS: [&str; 8] =
    ["img_mod", "txt_mod", "modc", "modx", "modcx", "time_emb_proj", "emb_layers", "to_gate_logits"];
/// Top-level modules under diffusers' names. ComfyUI renames their weights, but not their scales.
const OF_DIFFUSERS: [&str; 4] =
    ["transformer_blocks", "conv_in", "condition_embedder", "all_x_embedder"];
/// Top-level modules of the models for which ComfyUI itself uses diffusers' names.
const OF_COMFYUI: [&str; 5] =
    ["txt_norm", "patchify_proj", "double_blocks", "img_in", "genre_embedder"];
/// The weights of block 0 from whose width ComfyUI infers a model dimension.
const MEASURED_IN_BLOCK: [&str; 4] =
    ["attn2.to_k", "self_attn.to_qkv", "to_local_embed.0", "norm1.linear"];
#[rustfmt::skip]
const TESTED_CLASSES: [&str; 5] = [
    "FluxTransformer2DModel", "QwenImageTransformer2DModel", "SD3Transformer2DModel",
    "UNet2DConditionModel", "WanTransformer3DModel",
];

/// A family whose first and last blocks stay dense.
struct EdgeBlocks {
    /// A top-level module that identifies the family.
    marker: &'static str,
    stack: &'static str,
    /// The number of blocks kept dense at each end of `stack`.
    count: usize,
}

const EDGE_BLOCKS: [EdgeBlocks; 3] = [
    // Wan
    EdgeBlocks { marker: "patch_embedding", stack: "blocks", count: 3 },
    // Qwen-Image
    EdgeBlocks { marker: "txt_norm", stack: "transformer_blocks", count: 2 },
    // LTX-Video
    EdgeBlocks { marker: "patchify_proj", stack: "transformer_blocks", count: 3 },
];

/// Why a matrix of a diffusion model stays dense, though it is a linear layer's weight.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum KeptDense {
    Embedder,
    FinalLayer,
    Modulation,
    EdgeBlock,
    Bundled,
}

/// A denoiser that was found among a checkpoint's tensors.
pub(crate) struct Denoiser {
    prefix: &'static str,
    edges: Option<&'static EdgeBlocks>,
    /// The number of blocks in the stack that `edges` names.
    depth: usize,
    /// Whether ComfyUI loads the tensors without renaming them.
    pub suits_comfyui: bool,
}

impl Denoiser {
    /// Finds the denoiser among these tensor names, if there is one.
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
        let prefix = stated
            .or_else(|| PREFIXES.into_iter().find(|&prefix| has_any(prefix, &MARKER_MODULES)))?;
        under(prefix).find(|name| is_stack(top_of(name)))?;

        let edges = EDGE_BLOCKS.iter().find(|edges| has_any(prefix, &[edges.marker]));
        let blocks = under(prefix).filter_map(|name| edges?.block_of(name));
        let depth = blocks.max().map_or(0, |last| last.saturating_add(1));
        let suits_comfyui = has_any(prefix, &OF_COMFYUI) || !has_any(prefix, &OF_DIFFUSERS);
        Some(Self { prefix, edges, depth, suits_comfyui })
    }

    /// Why a linear layer's weight stays dense, if it does.
    pub fn keeps_dense(&self, name: &str) -> Option<KeptDense> {
        let inner = name.strip_prefix(self.prefix).filter(|rest| !BUNDLED.contains(&top_of(rest)));
        let Some(name) = inner else { return Some(KeptDense::Bundled) };
        if FINAL_LAYERS.contains(&top_of(name)) {
            Some(KeptDense::FinalLayer)
        } else if !is_stack(top_of(name)) {
            Some(KeptDense::Embedder)
        } else if is_modulation(name) {
            Some(KeptDense::Modulation)
        } else {
            self.is_at_an_edge(name).then_some(KeptDense::EdgeBlock)
        }
    }

    fn is_at_an_edge(&self, name: &str) -> bool {
        // The recipes are for deep models, of which this keeps at most a fifth dense.
        let Some(edges) = self.edges.filter(|edges| self.depth >= 10 * edges.count) else {
            return false;
        };
        let inner = edges.count..self.depth - edges.count;
        edges.block_of(name).is_some_and(|block| !inner.contains(&block))
    }
}

impl EdgeBlocks {
    fn block_of(&self, name: &str) -> Option<usize> {
        top_of(name.strip_prefix(self.stack)?.strip_prefix('.')?).parse().ok()
    }
}

impl KeptDense {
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

/// The diffusers class that saved a model.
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

/// Whether the tests run this diffusers class with quantized weights.
pub(crate) fn was_run(class: &str) -> bool {
    TESTED_CLASSES.contains(&class)
}

/// Whether ComfyUI may detect a model by the stored shape of this weight, which bit packing
/// changes. Any weight outside the blocks may be used so, since each new model names those
/// differently.
pub(crate) fn may_tell_comfyui_a_size(name: &str) -> bool {
    let module = short_name(name);
    !is_in_block(module)
        || MEASURED_IN_BLOCK.iter().any(|suffix| module.ends_with(&format!(".0.{suffix}")))
}

/// Whether a module is inside a numbered block, and not merely a step of a `Sequential`.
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
    // diffusers nests the modulation layer in the norm that it modulates.
    let is_in_norm =
        |[outer, inner]: &[&str; 2]| outer.contains("norm") && inner.contains("linear");
    modules.iter().any(|module| module.contains("modulation") || MODULATIONS.contains(module))
        || modules.array_windows().any(is_in_norm)
}
