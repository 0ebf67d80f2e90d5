//! The entries of vLLM and SGLang in the compatibility table, for each layout that they load.

use super::gpus::{self, GpuSupport};
use super::table::{
    Engine, FP8, FP8_BLOCK, Loading, MXFP4, MXFP6, MXFP8, Mixing, NOT_RUN, NVFP4, TRANSFORMERS,
    family_of, family_support, require,
};
use super::{Written, commands};
use crate::checkpoint::Layout;
use crate::checkpoint::layout::{Item, Model};
use crate::convert::Gpu;
use crate::encoding::Encoding;
use crate::encoding::fp8::TILE_LEN;
use crate::family::modules::omitted_prefix;
use crate::family::{Config, ExpertForm, Role, ambiguous_key, is_causal, is_latent, short_name};
use crate::warning::warning;

pub(super) const VLLM: Engine = Engine {
    name: "vLLM",
    unsupported_reason: objection_of_vllm,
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
    unsupported_reason: objection_of_vllm_in_quark,
    ..VLLM
};

pub(super) const SGLANG: Engine = Engine {
    name: "SGLang",
    linear: &[MXFP4, NVFP4, FP8, FP8_BLOCK],
    experts: &[MXFP4, NVFP4, FP8, FP8_BLOCK],
    unsupported_reason: objection_of_sglang,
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
    linear: &[MXFP4, FP8],
    experts: &[MXFP4, FP8],
    unsupported_reason: |model, role, encoding| {
        objection_in_quark(model, role, encoding, encoding == MXFP4)
    },
    ..SGLANG
};

fn objection_of_vllm(model: &Model, role: Role, encoding: Encoding) -> Option<&'static str> {
    let loader = family_of(model)?.vllm?;
    if role.is_expert() && !loader.takes_split_experts {
        return Some("it takes no quantized experts of this family in this layout");
    } else if encoding == MXFP6 && model.rounds_inputs(encoding) {
        return Some("it has no mxfp6 activations");
    }
    objection_to_head(role, encoding, loader.takes_head)
}

fn objection_of_vllm_in_quark(
    model: &Model,
    role: Role,
    encoding: Encoding,
) -> Option<&'static str> {
    let needs_inputs = encoding == NVFP4 || encoding == MXFP8 && role.is_expert();
    objection_in_quark(model, role, encoding, needs_inputs)
        .or(objection_of_vllm(model, role, encoding))
}

fn objection_of_sglang(model: &Model, role: Role, encoding: Encoding) -> Option<&'static str> {
    let loader = family_of(model)?.sglang?;
    if role.is_expert() && encoding == MXFP4 && !loader.takes_packed_experts {
        return Some("it skips the mxfp4 experts of this family in this layout");
    }
    objection_to_head(role, encoding, loader.takes_head)
}

fn objection_to_head(role: Role, encoding: Encoding, takes_head: bool) -> Option<&'static str> {
    match role {
        Role::Head if !takes_head => Some("it takes no quantized output head of this family"),
        Role::Head if encoding != FP8 => Some("it is known to take the output head only in fp8"),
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
    }
    (needs_inputs && !model.rounds_inputs(encoding))
        .then_some("it takes one of the formats in this layout only with quantized activations")
}

/// How a server loads the output's KV cache: with this flag if it finds the scales, or else in 16 bits.
fn with_cache(
    written: &Written<'_>,
    server: &str,
    takes_scales: bool,
    flag: &'static str,
) -> Loading {
    let mut loading = NOT_RUN;
    if written.model.scales.cache.is_empty() {
        return loading;
    } else if takes_scales && !written.items.iter().any(|item| is_latent(&item.name)) {
        loading.flags.push(flag.into());
    } else {
        loading.flags.push("--kv-cache-dtype bfloat16".into());
        loading.caveats.push(warning!(EngineNeedsSetting, "{server} loads no cache scales for this model, so its command keeps the cache in 16 bits; in FP8 it would take 1 for every scale"));
    }
    loading
}

/// What both servers need. `takes_fused` tells whether dense experts may be fused.
fn check_loadable(written: &Written<'_>, takes_fused: bool) -> Result<(), String> {
    written.require_usual_roles()?;
    written.require_whole_tiles()?;
    require(
        !written.items.iter().any(|item| splits_a_tile(written.config(), item)),
        "it would split a fused weight within an FP8 tile",
    )?;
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

/// Whether a weight in FP8 tiles is several projections, of which the narrowest fills no whole tile.
fn splits_a_tile(config: &Config, item: &Item) -> bool {
    if item.encoding() != Some(FP8_BLOCK) {
        return false;
    }
    let product = |keys: [&str; 2]| {
        keys.iter().map(|key| config.in_text(key)?.as_u64()).product::<Option<u64>>()
    };
    let narrowest = match short_name(&item.name).rsplit('.').next() {
        Some("qkv_proj" | "query_key_value") => {
            Some(item.shape[0].abs_diff(item.shape[1]) as u64 / 2)
        }
        Some("gate_up_proj" | "input_linear") => Some(item.shape[0] as u64 / 2),
        Some("in_proj_qkv" | "in_proj_qkvz") => {
            product(["linear_num_key_heads", "linear_key_head_dim"])
        }
        Some("in_proj") => {
            product(["n_groups", "ssm_state_size"]).or(product(["mamba_n_groups", "mamba_d_state"]))
        }
        _ => None,
    };
    narrowest.is_some_and(|outputs| !outputs.is_multiple_of(TILE_LEN as u64))
}

fn vllm(written: &Written<'_>) -> Result<Loading, String> {
    let loader = family_support(written, |family| family.vllm)?;
    check_loadable(written, loader.takes_fused_experts)?;
    let finds_modules = loader.keeps_module_names || written.layout == Layout::COMPRESSED_TENSORS;
    require(finds_modules, "it renames modules of this family, and misses them in this layout")?;
    written.require_no_cache_scales_unless(loader.takes_cache_scales)?;
    let mut loading = with_cache(written, "vLLM", true, "--kv-cache-dtype fp8");
    let mut linear = written.layers().filter(|layer| !layer.is_expert);
    if linear.any(|layer| gpus::vllm(layer, Gpu::Blackwell) == GpuSupport::RoundedInputs) {
        loading.flags.push("--quantization-config.linear.activation null".into());
    }
    Ok(loading)
}

fn sglang(written: &Written<'_>) -> Result<Loading, String> {
    let loader = family_support(written, |family| family.sglang)?;
    check_loadable(written, false)?;
    // Its Llama, which also runs Phi-3, looks for the key nowhere else.
    let (config, key) = (written.config(), "partial_rotary_factor");
    let nested = config.get("rope_parameters")[key].as_f64();
    let is_missed = nested.is_some_and(|share| share != config.get(key).as_f64().unwrap_or(1.0));
    require(
        !is_missed || config.model_type() != "phi3",
        "it takes `partial_rotary_factor` only from the top of the config",
    )?;
    let mut absorbed = written.items.iter().filter(|item| item.name.ends_with("kv_b_proj.weight"));
    require(
        absorbed.all(|item| item.format().is_none()),
        "it takes `kv_b_proj` only dense or in FP8",
    )?;
    let takes_scales = (written.layout.writable())
        .is_ok_and(|layout| loader.cache_scales.contains(&layout.cache_scales()[0]));
    let mut loading = with_cache(written, "SGLang", takes_scales, "--kv-cache-dtype fp8_e4m3");
    if written
        .layers()
        .any(|layer| gpus::sglang(layer, Gpu::Blackwell) == GpuSupport::RoundedInputs)
    {
        loading.flags.push("--moe-runner-backend marlin".into());
    }
    Ok(loading)
}
