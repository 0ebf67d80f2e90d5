//! The compatibility table: the layouts and formats that each inference engine loads, and its known
//! restrictions. The entries of GPU servers are in `servers`, and facts about model families in
//! `crate::family`.

use super::gpus::{GpuSupport, Layer};
use super::servers::{SGLANG, SGLANG_MODELOPT, SGLANG_QUARK, VLLM, VLLM_MODELOPT, VLLM_QUARK};
use super::{Written, commands};
use crate::checkpoint::Layout;
use crate::checkpoint::layout::Model;
use crate::checkpoint::layout::gguf::architecture as gguf_architecture;
use crate::convert::Gpu;
use crate::encoding::Encoding;
use crate::encoding::fp8::Fp8Format;
use crate::family::mlx::Verdict;

use crate::family::{ExpertForm, Family, Role, SplitExperts, diffusion, ggml, mlx};
use crate::tensor::Format;
use crate::warning::{Warning, warning};

/// What one inference engine supports in one layout.
pub(super) struct Engine {
    pub name: &'static str,
    pub layout: Layout,
    /// Whether the engine is meant for this kind of model at all.
    pub is_for: fn(&Model) -> bool,
    /// The formats that the engine runs in linear layers, and in MoE experts.
    pub linear: &'static [Encoding],
    pub experts: &'static [Encoding],
    /// Why the engine cannot run a tensor of this model, even in a listed format.
    pub unsupported_reason: fn(&Model, Role, Encoding) -> Option<&'static str>,
    pub mixing: fn(&Model) -> Mixing,
    /// Whether a mix for a target size is limited to the formats that the engine runs.
    pub limits_mixes: bool,
    /// Whether users expect the engine to run this model, and so are told why it is left out.
    pub is_expected: fn(&Model) -> bool,
    /// How the engine loads an output whose formats it supports, or why it cannot.
    pub judge: fn(&Written<'_>) -> Result<Loading, String>,
    /// How a GPU server runs a layer that it supports, on each GPU.
    pub on_gpu: Option<fn(Layer, Gpu) -> GpuSupport>,
    pub command: fn(&Written<'_>, &Loading) -> String,
}

/// Which quantized tensors must have one format, from the fewest to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mixing {
    Free,
    OneForExperts,
    OneForAll,
}

/// How an engine loads an output.
#[derive(Default)]
pub(super) struct Loading {
    /// Whether the engine was run, and not only checked against its loader's code.
    pub was_run: bool,
    /// The argument of `from_pretrained` that the engine needs.
    pub option: Option<ConfigOption>,
    /// The flags that its command needs.
    pub flags: Vec<String>,
    pub caveats: Vec<Warning>,
}

impl Loading {
    pub fn argument(&self) -> Option<String> {
        let flags = (!self.flags.is_empty()).then(|| self.flags.join(" "));
        self.option.map(ConfigOption::argument).or(flags)
    }
}

/// A `quantization_config` of this class, with `dequantize=True`.
#[derive(Clone, Copy)]
pub(super) struct ConfigOption {
    pub class: &'static str,
}

pub(super) const MXFP4: Encoding = Encoding::Mx(Format::MXFP4);
pub(super) const MXFP6: Encoding = Encoding::Mx(Format::MXFP6_E2M3);
pub(super) const MXFP8: Encoding = Encoding::Mx(Format::MXFP8_E4M3);
pub(super) const NVFP4: Encoding = Encoding::Mx(Format::NVFP4);
pub(super) const FP8: Encoding = Encoding::Fp8(Fp8Format::PerChannel);
pub(super) const FP8_BLOCK: Encoding = Encoding::Fp8(Fp8Format::Block);

pub(super) const TRANSFORMERS: Engine = Engine {
    name: "transformers",
    layout: Layout::COMPRESSED_TENSORS,
    is_for: |_| true,
    linear: &[MXFP4, MXFP6, MXFP8, NVFP4, FP8, FP8_BLOCK],
    experts: &[MXFP4, MXFP6, MXFP8, NVFP4, FP8, FP8_BLOCK],
    unsupported_reason: objection_of_transformers,
    mixing: mixing_in_transformers,
    limits_mixes: true,
    is_expected: |_| true,
    judge: transformers,
    on_gpu: None,
    command: commands::transformers,
};
const MLX_LM: Engine = Engine {
    name: "mlx-lm",
    layout: Layout::MLX,
    is_for: |_| true,
    linear: &[MXFP4, MXFP8, NVFP4],
    experts: &[MXFP4, MXFP8, NVFP4],
    unsupported_reason: |_, _, _| None,
    mixing: |_| Mixing::Free,
    limits_mixes: true,
    is_expected: |_| true,
    judge: mlx_lm,
    on_gpu: None,
    command: commands::mlx_lm,
};

/// The first engine that loads an output gives the report's next command.
const ENGINES: &[Engine] = &[
    Engine {
        name: "sentence-transformers",
        is_for: |model| model.sentence_class.is_some(),
        judge: sentence_transformers,
        command: commands::sentence_transformers,
        ..TRANSFORMERS
    },
    TRANSFORMERS,
    VLLM,
    SGLANG,
    VLLM_MODELOPT,
    SGLANG_MODELOPT,
    VLLM_QUARK,
    SGLANG_QUARK,
    Engine {
        layout: Layout::GPT_OSS,
        unsupported_reason: |_, _, _| None,
        judge: gpt_oss_in_transformers,
        ..TRANSFORMERS
    },
    Engine {
        layout: Layout::GPT_OSS,
        unsupported_reason: |_, _, _| None,
        judge: gpt_oss_in_vllm,
        on_gpu: None,
        ..VLLM
    },
    Engine { layout: Layout::GPT_OSS, judge: gpt_oss_in_mlx_lm, ..MLX_LM },
    MLX_LM,
    Engine {
        name: "llama.cpp",
        layout: Layout::GGUF,
        is_for: |_| true,
        linear: &[MXFP4, NVFP4, Encoding::Mx(Format::MXINT8)],
        experts: &[MXFP4, NVFP4, Encoding::Mx(Format::MXINT8)],
        unsupported_reason: |_, _, _| None,
        mixing: |_| Mixing::Free,
        limits_mixes: true,
        is_expected: |_| true,
        judge: llama_cpp,
        on_gpu: None,
        command: commands::llama_cpp,
    },
    Engine {
        name: "diffusers",
        layout: Layout::TORCHAO,
        is_for: Model::is_of_diffusers,
        linear: &[MXFP4, MXFP8, Encoding::Mx(Format::MXFP8_E5M2), NVFP4],
        experts: &[],
        judge: diffusers,
        command: |written, _| commands::diffusers(written),
        ..MLX_LM
    },
    Engine {
        name: "ComfyUI",
        layout: Layout::COMFYUI,
        linear: &[MXFP8, NVFP4],
        experts: &[],
        judge: comfyui,
        command: |written, _| commands::inspect(written),
        ..MLX_LM
    },
];

impl Engine {
    pub fn all_for(layout: Layout, model: &Model) -> impl Iterator<Item = &'static Self> {
        ENGINES.iter().filter(move |engine| engine.layout == layout && (engine.is_for)(model))
    }

    /// Why the engine cannot run a tensor in a format, if it cannot.
    pub fn refusal(&self, model: &Model, role: Role, format: Encoding) -> Option<String> {
        if let Some(unsupported_reason) = (self.unsupported_reason)(model, role, format) {
            return Some(unsupported_reason.into());
        }
        let (known, kind) = match role.is_expert() {
            true => (self.experts, "experts"),
            false => (self.linear, "linear layers"),
        };
        // llama.cpp, the one engine of ggml's types, runs them all.
        (!known.contains(&format) && !format.is_ggml())
            .then(|| format!("it has no {format} {kind} in this layout"))
    }
}

const WAS_RUN: Loading =
    Loading { was_run: true, option: None, flags: Vec::new(), caveats: Vec::new() };
pub(super) const NOT_RUN: Loading =
    Loading { was_run: false, option: None, flags: Vec::new(), caveats: Vec::new() };

pub(super) fn require(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

/// A family's entry for an engine, which must exist both for a model and for its language model.
pub(super) fn family_support<T>(
    written: &Written<'_>,
    fact: fn(&Family) -> Option<T>,
) -> Result<T, String> {
    let config = written.config();
    let unknown = || match config.model_type() {
        "" => "the config names no `model_type`".to_owned(),
        model_type => format!("it is not known to run model type `{model_type}`"),
    };
    fact(Family::of_text(config)).and(fact(Family::of(config))).ok_or_else(unknown)
}

pub(super) fn family_of(model: &Model) -> Option<&'static Family> {
    model.config.as_ref().map(Family::of_text)
}

fn objection_of_transformers(model: &Model, role: Role, format: Encoding) -> Option<&'static str> {
    match family_of(model)?.split_experts().filter(|_| role.is_expert())? {
        SplitExperts::Missed => Some("it finds no quantized experts in this family"),
        SplitExperts::Joined if format == NVFP4 => {
            Some("it would ignore the global scales of nvfp4 experts, and compute nonsense")
        }
        SplitExperts::Joined if format == MXFP8 => Some("it fails on mxfp8 experts"),
        SplitExperts::Joined if model.rounds_inputs(format) => {
            Some("it does not round the inputs of experts")
        }
        SplitExperts::Joined | SplitExperts::Linear => None,
    }
}

fn mixing_in_transformers(model: &Model) -> Mixing {
    match family_of(model).and_then(|family| family.transformers) {
        Some(loader) if loader.must_dequantize => Mixing::OneForAll,
        Some(loader) if loader.split_experts == SplitExperts::Joined => Mixing::OneForExperts,
        _ => Mixing::Free,
    }
}

fn transformers(written: &Written<'_>) -> Result<Loading, String> {
    let loader = family_support(written, |family| family.transformers)?;
    written.require_usual_roles()?;
    let joins_both = loader.split_experts == SplitExperts::Joined
        && !written.expert_formats().is_empty()
        && written.dense_forms().any(ExpertForm::is_one_by_one);
    require(!joins_both, "it fails if only some experts stay dense")?;
    written.require_whole_tiles()?;
    require(
        !loader.must_dequantize || written.layers().all(|layer| !layer.declares_inputs),
        "it decodes this family as it loads, and then rounds no inputs",
    )?;
    written.require_no_cache_scales_unless(loader.takes_cache_scales)?;
    let option =
        loader.must_dequantize.then_some(ConfigOption { class: "CompressedTensorsConfig" });
    Ok(Loading { option, ..WAS_RUN })
}

/// The config has transformers decode as it loads, so no family needs an option.
fn sentence_transformers(written: &Written<'_>) -> Result<Loading, String> {
    let is_weight_only = written.layers().all(|layer| !layer.declares_inputs);
    require(is_weight_only, "it cannot quantize activations")?;
    Ok(Loading { option: None, ..transformers(written)? })
}

fn gpt_oss_in_transformers(_: &Written<'_>) -> Result<Loading, String> {
    Ok(WAS_RUN)
}

fn gpt_oss_in_vllm(written: &Written<'_>) -> Result<Loading, String> {
    require(!written.has_dense_experts(), "it expects all experts to be quantized")?;
    Ok(NOT_RUN)
}

fn gpt_oss_in_mlx_lm(written: &Written<'_>) -> Result<Loading, String> {
    gpt_oss_in_vllm(written).and_then(|_| mlx_lm(written))
}

fn mlx_lm(written: &Written<'_>) -> Result<Loading, String> {
    let mut caveats = Vec::new();
    match mlx::verdict(written.config()) {
        Verdict::Right => {}
        Verdict::RightUpTo { tokens } => caveats.push(warning!(
            ContextLimited,
            "mlx-lm has no sliding window for this family, so it is correct only up to {tokens} tokens"
        )),
        Verdict::Wrong { reason } | Verdict::Unclaimed { reason } => return Err(reason),
    }
    written.require_usual_roles()?;
    let is_tied = written.config().states_tie() != Some(false);
    let has_head = written.items.iter().any(|item| item.role == Role::Head);
    require(is_tied || has_head, "the model has no output head")?;
    if written.has_dense_experts() {
        caveats.push(warning!(
            EngineNeedsSetting,
            "on a CPU, mlx-lm runs dense experts only after `model.set_dtype(mx.float32)`"
        ));
    }
    Ok(Loading { caveats, ..WAS_RUN })
}

fn diffusers(written: &Written<'_>) -> Result<Loading, String> {
    let has_mx = written.formats().iter().any(|format| format.is_mx());
    let caveat = has_mx.then(|| {
        warning!(
            ActivationsQuantized,
            "torchao rounds the inputs of MX layers to mxfp8, and runs them only in bf16; nvfp4 leaves inputs as they are"
        )
    });
    let was_run = written.denoiser_classes().all(diffusion::was_run);
    Ok(Loading { was_run, caveats: caveat.into_iter().collect(), ..WAS_RUN })
}

fn comfyui(written: &Written<'_>) -> Result<Loading, String> {
    let is_renamed = written.denoiser().is_some_and(|denoiser| !denoiser.suits_comfyui);
    require(
        !is_renamed,
        "it does not take diffusers' names quantized; start from a single-file model",
    )?;
    let is_clip = written.items.iter().any(|item| item.name.starts_with("text_model.encoder."));
    require(!is_clip, "it is not known to take CLIP quantized")?;
    Ok(NOT_RUN)
}

/// A model that llama.cpp would compute wrongly is refused before it is written.
fn llama_cpp(written: &Written<'_>) -> Result<Loading, String> {
    let was_run = ggml::Ggml::named(&gguf_architecture(written.model)).next().is_some();
    let flags = Vec::from_iter(crate::checkpoint::layout::gguf::yarn_flags(written.model));
    let needed = |flags| {
        warning!(EngineNeedsSetting, "llama.cpp computes this model's RoPE only with {flags}")
    };
    Ok(Loading { was_run, caveats: flags.iter().map(needed).collect(), flags, option: None })
}
