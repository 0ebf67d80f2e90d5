//! Detecting config keys and tensors that change what decoded weights mean, such as online Hadamard
//! rotations, zero points or AWQ's `pre_quant_scale`. Affected weights are marked undecodable when
//! a checkpoint is opened. Every key of a quantization config is either known to be harmless or
//! refused.

use serde_json::Value;

use super::description::LayoutHints;
use crate::checkpoint::decode::tensor_info::{TensorInfo, position};
use crate::family::decoder::HEAD;
use crate::family::{is_off, short_name};

/// Config keys that never affect how the stored tensors decode, whatever their values.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    // Model-wide settings.
    "quant_method", "quant_mode", "quant_algo", "quant_type", "quantization_status", "format",
    "version", "producer", "global_compression_ratio", "dequantize", "run_compressed",
    "ignore", "ignored_layers", "exclude", "exclude_modules", "modules_to_not_convert",
    "modules_to_convert", "targets", "include_input_output_embeddings", "untie_embedding_weights",
    "pack_method", "weight_format", "weight_merge_groups", "target_device", "packing_format",
    "transformers_version", "autoround_version", "provider", "block_name_to_quantize",
    // Activation settings.
    "activation_scheme", "input_activations", "output_activations", "input_tensors",
    "output_tensors", "bias", "softmax_quant_spec", "min_kv_scale", "act_bits", "act_data_type",
    "act_group_size", "act_sym", "act_dynamic", "full_precision_matrix_mult",
    // Weight settings.
    "bits", "num_bits", "type", "dtype", "fmt", "mode", "expert_dtype", "store_dtype",
    "mx_element_dtype", "group_size", "block_size", "block_structure", "weight_block_size",
    "strategy", "qscheme", "ch_axis", "symmetric", "dynamic", "is_dynamic", "is_scale_quant",
    "scale_dtype", "scale_fmt", "scale_format", "scale_type", "zp_dtype", "zero_point_type",
    "pre_quant_scale", "actorder", "data_type", "sym", "orig_shape", "orig_dtype",
    // Calibration and rounding settings.
    "observer", "observer_cls", "observer_kwargs", "round_method", "scale_calculation_mode",
    "enable_buffer_reuse", "max_input_numel", "amp", "batch_size", "dataset", "iters", "lr",
    "minmax_lr", "nsamples", "seqlen", "gradient_accumulate_steps", "low_gpu_mem_usage",
    "enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input",
];
/// Config keys that hold nested settings.
const NESTED: [&str; 4] = ["export", "global_quant_config", "weight", "weights"];
/// Config keys that map module or group names to settings.
const BY_NAME: [&str; 5] = [
    "config_groups",
    "layer_quant_config",
    "layer_type_quant_config",
    "quantized_layers",
    "extra_config",
];
/// Quark's algorithms whose effect is folded into ordinary weights.
const FOLDED: [&str; 7] =
    ["smooth", "autosmoothquant", "awq", "gptq", "gptaq", "autoround", "qronos"];
/// Quark's rotation settings that require the engine to rotate activations at run time.
const ONLINE: [&str; 4] = ["online_r1_rotation", "online_config", "r3", "r4"];
/// Substrings of a key or value that suggest that the weights were transformed.
#[rustfmt::skip]
const TRANSFORM_HINTS: [&str; 18] = [
    "rotat", "hadamard", "transform", "online", "permut", "reorder", "shuffl", "swizzl",
    "interleav", "transpos", "nibble", "spars", "lora_", "offset", "zero_point", "codebook",
    "multiplier", "convrot",
];
/// Names of per-module tensors that the engine applies at run time along with the weight.
#[rustfmt::skip]
const RUNTIME_TENSORS: [&str; 7] = [
    "input_rotation", "pre_quant_scale", "smooth_factor", "svdquant_lora_a", "weight_g_idx",
    "_weight_act_pre_scale", "forward_hadamard_matrix",
];

/// The keys of a quantization config that are switched on, and not known to be harmless.
#[derive(Default)]
pub(super) struct ConfigAudit {
    /// Settings that alter the meaning of the weights, worded for messages.
    altering: Vec<String>,
    pub unknown: Vec<String>,
}

impl ConfigAudit {
    pub fn of(hints: &LayoutHints<'_>) -> Self {
        let mut audit = Self::default();
        hints.quantizations().for_each(|settings| audit.visit(settings));
        audit.unknown.sort();
        audit.unknown.dedup();
        audit
    }

    /// The first of one layer's settings that alters its weight, or is not known.
    pub fn alteration_in(settings: &Value) -> Option<String> {
        let mut audit = Self::default();
        audit.visit(settings);
        audit.altering.into_iter().chain(audit.unknown).next()
    }

    fn visit(&mut self, settings: &Value) {
        // Quark's settings may be a list of stages.
        settings.as_array().into_iter().flatten().for_each(|stage| self.visit(stage));
        if settings["symmetric"] == false && settings["num_bits"].is_number() {
            self.altering.push("zero points".into());
        }
        for (key, value) in settings.as_object().into_iter().flatten() {
            self.classify(key, value);
        }
    }

    fn classify(&mut self, key: &str, value: &Value) {
        // MLX keys per-module settings by the module name.
        let is_module =
            key.contains('.') || key == short_name(HEAD.name) || value["bits"].is_number();
        match key {
            _ if is_off(value)
                || HARMLESS.contains(&key)
                || ["kv_cache", "static_kv", "static_attention"]
                    .iter()
                    .any(|start| key.starts_with(start)) => {}
            _ if is_module || NESTED.contains(&key) => self.visit(value),
            _ if BY_NAME.contains(&key) => {
                value
                    .as_object()
                    .into_iter()
                    .flatten()
                    .for_each(|(_, settings)| self.visit(settings));
            }
            "algo_config" => {
                let all = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
                let online = all.iter().filter(|algorithm| !is_folded(algorithm));
                self.altering
                    .extend(online.map(|algorithm| format!("{} in `{key}`", algorithm["name"])));
            }
            "sparsity_config" if value["format"] == "dense" => {}
            _ if is_transform_hint(key) || has_transform_hint(value) => {
                self.altering.push(format!("`{key}`"))
            }
            _ => self.unknown.push(format!("`{key}`")),
        }
    }

    /// Marks altered weights as undecodable. `tensors` must be sorted by name.
    pub fn mark_undecodable(&self, tensors: &mut [TensorInfo], method: &str, is_declared: bool) {
        let has_codes = tensors.iter().any(|tensor| tensor.plain().is_none());
        if let Some(cause) = self.altering.first() {
            let is_altered = |tensor: &&mut TensorInfo| match has_codes {
                true => tensor.plain().is_none(),
                false => tensor.shape.len() >= 2,
            };
            let scheme = format!("{method} with {cause}");
            tensors
                .iter_mut()
                .filter(is_altered)
                .for_each(|tensor| tensor.mark_undecodable(&scheme));
        }
        let applied = |tensor: &TensorInfo| {
            let (module, leaf) = tensor.name.rsplit_once('.')?;
            let leaf = RUNTIME_TENSORS.into_iter().find(|&known| known == leaf)?;
            Some((position(tensors, &format!("{module}.weight"))?, leaf))
        };
        for (weight, leaf) in tensors.iter().filter_map(applied).collect::<Vec<_>>() {
            if is_declared || tensors[weight].plain().is_none() {
                tensors[weight].mark_undecodable(&format!("{method} with `{leaf}`"));
            }
        }
    }
}

fn is_folded(algorithm: &Value) -> bool {
    match algorithm["name"].as_str().unwrap_or_default() {
        "rotation" => ONLINE.iter().all(|key| is_off(&algorithm[key])),
        name => FOLDED.contains(&name),
    }
}

fn is_transform_hint(word: &str) -> bool {
    let word = word.to_lowercase().replace("transformer", "");
    TRANSFORM_HINTS.iter().any(|hint| word.contains(hint))
}

/// Whether a value suggests transformed weights. Sentences, paths and module names are ignored.
fn has_transform_hint(value: &Value) -> bool {
    match value {
        Value::String(text) => !text.contains([' ', '.', '/']) && is_transform_hint(text),
        Value::Array(values) => values.iter().any(has_transform_hint),
        Value::Object(keys) => keys.iter().any(|(key, value)| {
            !is_off(value) && (is_transform_hint(key) || has_transform_hint(value))
        }),
        _ => false,
    }
}
