//! NVIDIA ModelOpt's layout: `weight`, `weight_scale` and, for NVFP4, the global scale
//! `weight_scale_2`. The config's `quant_algo` names the format. Read and written.

use serde_json::{Map, Value, json};

use super::compressed_tensors::{fp8_scheme, input_scheme, scheme};
use super::description::{Description, LayoutHints};
use super::fp8;
use super::item::Item;
use super::model::Model;
use super::pool::Pool;
use super::schema::StorageSchema;
use super::server::{ServerLayout, modules};
use super::writable::{OutputMetadata, Writable};
use crate::checkpoint::decode::blocks::GlobalScaleForm;
use crate::checkpoint::decode::tensor_info::TensorInfo;
use crate::checkpoint::discover::names::MODELOPT_CONFIG_FILE;
use crate::encoding::Encoding;
use crate::encoding::fp8::{Fp8Format, TILE_LEN};
use crate::error::Result;
use crate::family::Role;
use crate::tensor::Format;

/// The release of ModelOpt whose exports these are like. Some loaders know them by their producer.
const PRODUCER: [&str; 2] = ["modelopt", "0.49.0"];
const MIXED: &str = "MIXED_PRECISION";

/// Each format, and the word for it within `quant_algo`.
const ALGORITHMS: [(Format, &str); 3] =
    [(Format::MXFP4, "MXFP4"), (Format::MXFP8_E4M3, "MXFP8"), (Format::NVFP4, "NVFP4")];

pub(super) struct ModelOpt;

impl Description for ModelOpt {
    fn name(&self) -> &'static str {
        "modelopt"
    }

    fn claims(&self, hints: &LayoutHints<'_>, _: &Pool) -> bool {
        let quantization = hints.config.quantization();
        quantization["producer"]["name"] == "modelopt"
            || hints
                .config
                .quant_method()
                .map_or(hints.modelopt.is_some(), |m| m.starts_with("modelopt"))
    }

    fn schemas(&self) -> Vec<StorageSchema> {
        ALGORITHMS.map(|(format, _)| StorageSchema::usual(format)).into()
    }

    fn mixes_in_fp8(&self) -> bool {
        true
    }

    fn agrees_with(&self, hints: &LayoutHints<'_>, tensor: &TensorInfo) -> bool {
        let entry = ALGORITHMS.iter().find(|(format, _)| tensor.format() == Some(*format));
        let Some((_, word)) = entry else { return true };
        let mut stated =
            hints.quantizations().filter_map(|settings| settings["quant_algo"].as_str());
        stated.all(|algorithm| algorithm.contains(word) || algorithm == MIXED)
    }

    fn declared(&self, hints: &LayoutHints<'_>, _: &str) -> Vec<Format> {
        let algorithms: Vec<_> =
            hints.quantizations().filter_map(|settings| settings["quant_algo"].as_str()).collect();
        let is_named = |word: &str| algorithms.iter().any(|algorithm| algorithm.contains(word));
        ALGORITHMS.iter().filter(|(_, word)| is_named(word)).map(|(format, _)| *format).collect()
    }

    fn gather(&self, hints: &LayoutHints<'_>, pool: &mut Pool) -> Result<()> {
        pool.gather(&self.schemas(), |name| self.declared(hints, name))?;
        let mut all = hints.quantizations().flat_map(|settings| {
            settings["quantized_layers"]
                .as_object()
                .into_iter()
                .flat_map(Map::values)
                .chain([settings])
        });
        let is_tiled = |layer: &&Value| {
            layer["quant_algo"] == "FP8_PB_WO" || layer["quant_algo"] == "FP8_BLOCK_SCALES"
        };
        let Some(tiled) = all.find(is_tiled) else { return Ok(()) };
        let len = tiled["group_size"]
            .as_u64()
            .filter(|&len| len > 0)
            .map_or(TILE_LEN, |len| len as usize);
        fp8::gather_tiles(pool, ["weight", "weight_scale"], (len, len))?;
        fp8::gather_tiles(pool, ["weight", "weight_scale_inv"], (len, len))
    }

    fn writable(&self) -> Option<&dyn Writable> {
        Some(self)
    }
}

impl ServerLayout for ModelOpt {
    const INPUT_GLOBAL_SCALE: (&str, GlobalScaleForm) = ("input_scale", GlobalScaleForm::Multiply);
    const CACHE_SCALES: [&str; 2] = ["k_proj.k_scale", "v_proj.v_scale"];
    const SCALAR: &[usize] = &[];
    const USUAL_FORMAT: Format = Format::NVFP4;

    fn schema_for(format: Format) -> Option<StorageSchema> {
        Self.schema_of(format)
    }

    fn fp8_scales(
        format: Fp8Format,
        role: Role,
        [rows, columns]: [usize; 2],
    ) -> (&'static str, Vec<usize>) {
        match format {
            Fp8Format::PerChannel => ("_scale", vec![rows]),
            // Servers run such experts as DeepSeek's, and know only its names for them.
            Fp8Format::Block if role.is_expert() => ("_scale_inv", vec![rows, columns]),
            Fp8Format::Block => ("_scale", vec![rows, 1, columns, 1]),
        }
    }

    /// TensorRT-LLM reads a file of its own, and other engines the same facts in the usual config.
    fn describe(model: &Model, items: &[Item], labels: &mut OutputMetadata) -> Result<()> {
        let modules = modules(model, items)?;
        let named = |encoding| {
            modules.iter().filter(move |(_, stored)| **stored == encoding).map(|(module, _)| module)
        };
        let used: Vec<_> =
            Encoding::all().filter(|&encoding| named(Some(encoding)).next().is_some()).collect();
        // Only in a mix does vLLM take experts in FP8 tiles for that.
        let has_experts = modules.keys().any(|module| module.ends_with(".experts"));
        let mut shared = match used[..] {
            [only] if only.fp8().is_none() || !has_experts => algorithm(model, only),
            _ => {
                let layers = modules.iter().filter_map(|(module, encoding)| {
                    Some((module.clone(), algorithm(model, (*encoding)?)))
                });
                json!({"quant_algo": MIXED, "quantized_layers": layers.collect::<Map<_, _>>()})
            }
        };
        let (dense, has_cache) = (Vec::from_iter(named(None)), !model.scales.cache.is_empty());
        let producer = json!({"name": PRODUCER[0], "version": PRODUCER[1]});

        let mut own = shared.clone();
        own["kv_cache_quant_algo"] = has_cache.then_some("FP8").into();
        own["exclude_modules"] = json!(dense);
        let own =
            Map::from_iter([("producer".into(), producer.clone()), ("quantization".into(), own)]);
        labels.other_configs.push((MODELOPT_CONFIG_FILE, own.into()));

        for (number, &encoding) in used.iter().enumerate() {
            let group = &mut shared["config_groups"][format!("group_{number}")];
            group["targets"] = if used.len() == 1 {
                json!(["Linear"])
            } else {
                json!(Vec::from_iter(named(Some(encoding))))
            };
            group["weights"] = scheme(encoding);
            if model.rounds_inputs(encoding) {
                group["input_activations"] = input_scheme(encoding);
            }
        }
        if has_cache {
            shared["kv_cache_scheme"] = fp8_scheme("tensor");
        }
        shared["ignore"] = json!(dense);
        shared["producer"] = producer;
        shared["quant_method"] = Self.name().into();
        labels.config.set("quantization_config", shared);
        Ok(())
    }
}

/// The `quant_algo` and the `group_size` of layers in an encoding.
fn algorithm(model: &Model, encoding: Encoding) -> Value {
    let format = match encoding.fp8() {
        Some(Fp8Format::PerChannel) => return json!({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}),
        Some(Fp8Format::Block) => return json!({"quant_algo": "FP8_PB_WO", "group_size": TILE_LEN}),
        None => ALGORITHMS.into_iter().find(|(format, _)| encoding == *format),
    };
    let (format, word) = format.expect("the layout holds it");
    // MXFP8 has no name for weights alone.
    let prefix =
        if model.rounds_inputs(encoding) || format == Format::MXFP8_E4M3 { "" } else { "W4A16_" };
    json!({"quant_algo": format!("{prefix}{word}"), "group_size": format.block_len()})
}
