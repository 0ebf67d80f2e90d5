//! The entries of vLLM and SGLang in the compatibility table, for each layout that they load.

use super::gpus::{self, GpuSupport};
use super::table::{
    Engine, FP8, FP8_BLOCK, Loading, MXFP4, MXFP6, MXFP8, Mixing, NOT_RUN, NVFP4, TRANSFORMERS,
    family_of, family_support, require,
};
use super::{Written, commands};
use crate::checkpoint::Layout;
use crate::checkpoint::layout::Model;
use crate::convert::Gpu;
use crate::encoding::Encoding;
use crate::family::modules::omitted_prefix;
use crate::family::{ExpertForm, Role, ambiguous_key, is_causal, is_latent};
use crate::warning::warning;

pub(super) const VLLM: Engine = Engine {
    name: "vLLM",
    unsupported_reason: |model, role, encoding| {
        let rounds_mxfp6 = encoding == MXFP6 && model.rounds_inputs(encoding);
        rounds_mxfp6.then_some("it has no mxfp6 activations").or(objection(model, role, encoding))
    },
    mixing: |_| Mixing::Free,
    is_expected: |model| model.sentence_class.is_none(),
    judge: vllm,
    on_gpu: Some(gpus::vllm),
    command: commands::vllm,
    ..TRANSFORMERS
};
pub(super) const VLLM_MODELOPT: Engine = Engine {
    layout: Layout::MODELOPT,
    linear: &[MXFP8, NVFP4, FP8, FP8_BLOCK],
    experts: &[MXFP8, NVFP4, FP8_BLOCK],
    ..VLLM
};
pub(super) const VLLM_QUARK: Engine = Engine {
    layout: Layout::QUARK,
    experts: &[MXFP4, MXFP8, NVFP4, FP8, FP8_BLOCK],
    unsupported_reason: |model, role, encoding| {
        let needs_inputs = encoding == NVFP4 || encoding == MXFP8 && role.is_expert();
        objection_in_quark(model, role, encoding, needs_inputs)
    },
    ..VLLM
};

pub(super) const SGLANG: Engine = Engine {
    name: "SGLang",
    linear: &[MXFP4, NVFP4, FP8, FP8_BLOCK],
    experts: &[MXFP4, NVFP4, FP8, FP8_BLOCK],
    unsupported_reason: objection,
    limits_mixes: false,
    judge: sglang,
    on_gpu: Some(gpus::sglang),
    command: commands::sglang,
    ..VLLM
};
pub(super) const SGLANG_MODELOPT: Engine = Engine {
    layout: Layout::MODELOPT,
    linear: &[NVFP4],
    experts: &[NVFP4, FP8_BLOCK],
    judge: |written| {
        require(written.formats().contains(&NVFP4), "it takes this layout only with some nvfp4")?;
        sglang(written)
    },
    ..SGLANG
};
pub(super) const SGLANG_QUARK: Engine = Engine {
    layout: Layout::QUARK,
    linear: &[MXFP4, FP8, FP8_BLOCK],
    experts: &[MXFP4, FP8, FP8_BLOCK],
    unsupported_reason: |model, role, encoding| {
        objection_in_quark(model, role, encoding, encoding == MXFP4)
    },
    ..SGLANG
};

fn objection(model: &Model, role: Role, encoding: Encoding) -> Option<&'static str> {
    let loader = family_of(model)?.vllm?;
    match role {
        Role::Head if !loader.takes_head => {
            Some("it takes no quantized output head of this family")
        }
        Role::Head if encoding != FP8 => Some("it is known to take the output head only in fp8"),
        _ if role.is_expert() && !loader.takes_split_experts => {
            Some("it takes no quantized experts of this family in this layout")
        }
        _ => None,
    }
}

fn objection_in_quark(
    model: &Model,
    role: Role,
    encoding: Encoding,
    needs_inputs: bool,
) -> Option<&'static str> {
    if role == Role::Head {
        return Some("it takes no quantized output head in this layout");
    } else if needs_inputs && !model.rounds_inputs(encoding) {
        return Some("it takes this format in this layout only with quantized activations");
    }
    objection(model, role, encoding)
}

/// What both servers need. `takes_fused` tells whether dense experts may be fused.
fn check_loadable(written: &Written<'_>, takes_fused: bool) -> Result<(), String> {
    written.require_usual_roles()?;
    written.require_whole_tiles()?;
    require(is_causal(written.config()), "it is not known to follow `is_causal`")?;
    if let Some(key) = ambiguous_key(written.config()) {
        return Err(format!("it may apply the config's `{key}` differently from transformers"));
    }
    let is_bare =
        !omitted_prefix(|name| written.items.iter().any(|item| *item.name == *name)).is_empty();
    require(!is_bare, "it generates only if tensor names start with `model.`")?;
    let published = written.model.published_form();
    let takes = |form: ExpertForm| {
        form == published || form.is_one_by_one() || form.is_fused() && takes_fused
    };
    require(written.dense_forms().all(takes), "it does not take dense experts in this form")?;
    require(
        written.formats_agree_where_fused,
        "weights that it fuses differ in format or global scale factor",
    )
}

fn vllm(written: &Written<'_>) -> Result<Loading, String> {
    let loader = family_support(written, |family| family.vllm)?;
    check_loadable(written, loader.takes_fused_experts)?;
    let mut loading = NOT_RUN;
    let mut linear = written.layers().filter(|layer| !layer.is_expert);
    if linear.any(|layer| gpus::vllm(layer, Gpu::Blackwell) == GpuSupport::RoundedInputs) {
        loading.flags.push("--quantization-config.linear.activation null");
    }
    if !written.model.scales.cache.is_empty() {
        loading.flags.push("--kv-cache-dtype fp8");
        if written.items.iter().any(|item| is_latent(&item.name)) {
            loading.caveats.push(warning!(ScalesDropped, "servers hold latent attention in FP8 under a scale of 1, whatever the checkpoint has"));
        }
    }
    Ok(loading)
}

fn sglang(written: &Written<'_>) -> Result<Loading, String> {
    family_support(written, |family| family.sglang.then_some(()))?;
    check_loadable(written, false)?;
    let mut absorbed = written.items.iter().filter(|item| item.name.ends_with("kv_b_proj.weight"));
    require(
        absorbed.all(|item| item.format().is_none()),
        "it takes `kv_b_proj` only dense or in FP8",
    )?;
    let has_cache = !written.model.scales.cache.is_empty();
    Ok(Loading {
        flags: Vec::from_iter(has_cache.then_some("--kv-cache-dtype fp8_e4m3")),
        ..NOT_RUN
    })
}
