//! The compressed-tensors layout, as llm-compressor writes it and transformers and vLLM load it:
//! `weight_packed`, `weight_scale` and, for NVFP4, `weight_global_scale`. Read and written.

mod config;

use serde_json::{Map, Value, json};

use super::description::{Description, LayoutHints};
use super::fp8;
use super::item::{Content, Item};
use super::model::Model;
use super::pool::Pool;
use super::schema::{PartSchema, StorageSchema};
use super::server::ServerLayout;
use super::writable::{OutputMetadata, Writable};
use crate::checkpoint::decode::blocks::GlobalScaleForm;
use crate::checkpoint::decode::tensor_info::TensorInfo;
use crate::container::Scalar;
use crate::encoding::Encoding;
use crate::encoding::fp8::{Fp8Format, TILE_LEN};
use crate::error::Result;
use crate::family::{Config, Role, pair_of_sizes};
use crate::tensor::Format;

const METHOD: &str = "compressed-tensors";
const BF16: &str = "bfloat16";

const FORMATS: [(Encoding, &str); 6] = [
    (Encoding::Mx(Format::MXFP4), "mxfp4-pack-quantized"),
    (Encoding::Mx(Format::MXFP6_E2M3), "mxfp6-pack-quantized"),
    (Encoding::Mx(Format::MXFP8_E4M3), "mxfp8-quantized"),
    (Encoding::Mx(Format::NVFP4), "nvfp4-pack-quantized"),
    (Encoding::Fp8(Fp8Format::PerChannel), "float-quantized"),
    (Encoding::Fp8(Fp8Format::Block), "float-quantized"),
];

pub(super) struct CompressedTensors;

impl Description for CompressedTensors {
    fn name(&self) -> &'static str {
        METHOD
    }

    fn claims(&self, hints: &LayoutHints<'_>, pool: &Pool) -> bool {
        let by_names = || pool.parts().any(|part| part.name.ends_with("weight_packed"));
        hints
            .config
            .quant_method()
            .map_or_else(by_names, |method| method == METHOD || is_of_auto_round(hints.config))
    }

    fn schemas(&self) -> Vec<StorageSchema> {
        [Format::MXFP4, Format::MXFP6_E2M3, Format::NVFP4, Format::MXFP8_E4M3]
            .map(schema_for)
            .into()
    }

    fn mixes_in_fp8(&self) -> bool {
        true
    }

    fn agrees_with(&self, hints: &LayoutHints<'_>, tensor: &TensorInfo) -> bool {
        // MXFP8 is not checked: plain FP8's format names are valid for it too.
        let mut packed = FORMATS.iter().filter(|(format, _)| *format != Format::MXFP8_E4M3);
        let entry =
            packed.find(|(format, _)| tensor.format().is_some_and(|stored| *format == stored));
        let Some((_, needed)) = entry else { return true };
        let quantization = hints.config.quantization();
        let groups = quantization["config_groups"].as_object().into_iter().flat_map(Map::values);
        let stated =
            groups.chain([quantization]).filter_map(|settings| settings["format"].as_str());
        let stated: Vec<_> = stated.filter(|&name| name != "mixed-precision").collect();
        stated.is_empty() || stated.contains(needed)
    }

    fn gather(&self, hints: &LayoutHints<'_>, pool: &mut Pool) -> Result<()> {
        let quantization = hints.config.quantization();
        let groups = quantization["config_groups"].as_object().into_iter().flat_map(Map::values);
        let schemes: Vec<_> = groups.map(|group| &group["weights"]).collect();
        let is_declared = |format: &Format| {
            let wanted = scheme((*format).into());
            let keys = ["num_bits", "type", "group_size"];
            schemes.iter().any(|found| keys.iter().all(|&key| found[key] == wanted[key]))
        };
        let declared: Vec<_> = FORMATS
            .iter()
            .filter_map(|(encoding, _)| encoding.format())
            .filter(is_declared)
            .collect();
        let mut schemas = self.schemas();
        // Without a config, FP8 under these names could be several other layouts.
        schemas.retain(|schema| !quantization.is_null() || schema.format != Format::MXFP8_E4M3);
        pool.gather(&schemas, |_| declared.clone())?;
        let tile = schemes.iter().find_map(|scheme| pair_of_sizes(&scheme["block_structure"]));
        tile.map_or(Ok(()), |tile| fp8::gather_tiles(pool, ["weight", "weight_scale"], tile))
    }

    fn writable(&self) -> Option<&dyn Writable> {
        Some(self)
    }
}

impl ServerLayout for CompressedTensors {
    const INPUT_GLOBAL_SCALE: (&str, GlobalScaleForm) =
        ("input_global_scale", GlobalScaleForm::Divide);

    const CACHE_SCALES: [&str; 2] = ["k_scale", "v_scale"];
    const SCALAR: &[usize] = &[1];
    const USUAL_FORMAT: Format = Format::NVFP4;

    fn schema_for(format: Format) -> Option<StorageSchema> {
        Self.schema_of(format)
    }

    fn fp8_scales(_: Fp8Format, _: Role, tiles: [usize; 2]) -> (&'static str, Vec<usize>) {
        ("_scale", tiles.into())
    }

    fn describe(model: &Model, items: &[Item], labels: &mut OutputMetadata) -> Result<()> {
        let mut quantization = config::quantization(model, items)?;
        // sentence-transformers calls `forward` directly, bypassing the dequantization hook.
        if model.sentence_class.is_some()
            && !items
                .iter()
                .filter_map(Item::encoding)
                .any(|encoding| model.rounds_inputs(encoding))
        {
            quantization["dequantize"] = true.into();
            labels.config.set("quantization_config", quantization);
            return Ok(());
        }
        labels.config.set("quantization_config", quantization);
        // transformers dequantizes to bf16 whatever the model's dtype, so any other dtype fails in
        // the matmul.
        let is_other_float = |item: &Item| matches!(item.content, Content::Dense(dtype) if dtype.is_dense_float() && dtype != Scalar::BF16);
        if labels.config.dtype().is_none() && items.iter().any(is_other_float) {
            labels.config.set("dtype", BF16.into());
        }
        labels.config.set_dtype(BF16);
        Ok(())
    }
}

/// Whether this is an auto-round MX or NVFP4 export, which has compressed-tensors' tensor names but
/// a config of its own.
fn is_of_auto_round(config: &Config) -> bool {
    let settings = config.quantization();
    let layers = settings["extra_config"].as_object().into_iter().flat_map(Map::values);
    let is_float = |layer: &Value| {
        let data_type =
            layer.get("data_type").unwrap_or(&settings["data_type"]).as_str().unwrap_or_default();
        layer["bits"].as_u64() >= Some(16)
            || ["mx_fp", "nv_fp"].iter().any(|start| data_type.starts_with(start))
    };
    settings["packing_format"] == "auto_round:llm_compressor"
        && layers.chain([settings]).all(is_float)
}

fn schema_for(format: Format) -> StorageSchema {
    if format == Format::MXFP8_E4M3 {
        return StorageSchema::usual(format);
    }
    StorageSchema {
        elements: PartSchema::new("weight_packed", Scalar::U8),
        global_scale: (format == Format::NVFP4)
            .then_some(("weight_global_scale", GlobalScaleForm::Divide)),
        ..StorageSchema::usual(format)
    }
}

/// The `weights` of a config group.
pub(super) fn scheme(encoding: Encoding) -> Value {
    let Encoding::Mx(format) = encoding else {
        let mut scheme = fp8_scheme("channel");
        if encoding.fp8() == Some(Fp8Format::Block) {
            scheme = fp8_scheme("block");
            scheme["block_structure"] = json!([TILE_LEN, TILE_LEN]);
        }
        return scheme;
    };
    let (strategy, scale_dtype) = if format.is_mx() {
        ("group", "torch.uint8")
    } else {
        ("tensor_group", "torch.float8_e4m3fn")
    };
    json!({
        "num_bits": format.element_type().bits(),
        "type": "float",
        "strategy": strategy,
        "group_size": format.block_len(),
        "symmetric": true,
        "dynamic": false,
        "scale_dtype": scale_dtype,
    })
}

/// The `input_activations` of a config group whose inputs are rounded like its weights.
pub(super) fn input_scheme(encoding: Encoding) -> Value {
    let mut scheme = match encoding.fp8() {
        Some(Fp8Format::PerChannel) => fp8_scheme("token"),
        Some(Fp8Format::Block) => {
            let mut scheme = fp8_scheme("group");
            scheme["group_size"] = TILE_LEN.into();
            scheme
        }
        None => scheme(encoding),
    };
    scheme["dynamic"] = if encoding == Format::NVFP4 { "local".into() } else { true.into() };
    scheme
}

pub(super) fn fp8_scheme(strategy: &str) -> Value {
    json!({"num_bits": 8, "type": "float", "strategy": strategy, "symmetric": true, "dynamic": false})
}
