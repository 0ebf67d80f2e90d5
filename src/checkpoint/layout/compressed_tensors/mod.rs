//! The compressed-tensors layout, as llm-compressor writes it and transformers and vLLM load it:
//! `weight_packed`, `weight_scale` and, for NVFP4, `weight_global_scale`. Read and written.

mod config;

use serde_json::{Map, Value, json};

use super::description::{Description, LayoutHints};
use super::fp8;
use super::item::{Content, Item, Placement};
use super::model::Model;
use super::pool::Pool;
use super::schema::{PartSchema, StorageSchema};
use super::writable::{Activations, IsQuantized, OutputMetadata, Writable};
use crate::checkpoint::decode::blocks::GlobalScaleForm;
use crate::checkpoint::decode::tensor_info::TensorInfo;
use crate::container::{Scalar, TensorEntry};
use crate::encoding::Encoding;
use crate::encoding::fp8::{Fp8Format, TILE_LEN};
use crate::error::{Result, ensure};
use crate::family::diffusion::is_of_diffusers;
use crate::family::modules::is_built_dense;
use crate::family::{
    Config, ExpertBlock, ExpertForm, Family, Reason, Role, SplitExperts, View, pair_of_sizes,
    reform,
};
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

impl Writable for CompressedTensors {
    fn schema(&self, format: Format) -> Option<StorageSchema> {
        FORMATS.iter().any(|(known, _)| *known == format).then(|| schema_for(format))
    }

    fn holds_encoding(&self, encoding: Encoding) -> bool {
        FORMATS.iter().any(|(known, _)| *known == encoding)
    }

    fn place_fp8(&self, item: &Item, format: Fp8Format) -> Result<Placement> {
        let (height, width) = format.tile();
        let tiles = [item.shape[0].div_ceil(height), item.shape[1].div_ceil(width)];
        let scales = TensorEntry::new(format!("{}_scale", item.name), Scalar::F32, tiles);
        Ok(Placement { scales: Some(scales), ..item.stored_as(Scalar::F8_E4M3.into()) })
    }

    fn declares_activations(&self) -> bool {
        true
    }

    fn input_global_scale(
        &self,
        _: &Model,
        _: &Item,
        _: GlobalScaleForm,
    ) -> Option<(&'static str, GlobalScaleForm)> {
        Some(("input_global_scale", GlobalScaleForm::Divide))
    }

    fn fuses_layers(&self) -> bool {
        true
    }

    fn check_model(&self, model: &Model, views: &[View]) -> Result<()> {
        ensure!(
            !is_of_diffusers(model.config()?),
            Unsupported,
            "diffusers does not load compressed-tensors; use layout torchao"
        );
        ensure!(
            views.iter().all(|view| view.role != Role::Conv1d),
            Unsupported,
            "its loaders quantize only Linear layers, and this model has GPT-2's Conv1D layers, \
             whose weights are [in, out]"
        );
        Ok(())
    }

    fn unsupported_reason(&self, model: &Model, view: &View, format: Format) -> Option<Reason> {
        self.reason_against(model, view, format.into())
    }

    fn reason_against(&self, model: &Model, view: &View, encoding: Encoding) -> Option<Reason> {
        let is_tied = model.config.as_ref().and_then(Config::states_tie) == Some(true);
        match view.role {
            Role::Head if is_tied => {
                Some(Reason::of_layout("the output head is tied to the embeddings"))
            }
            _ if view.role == Role::Embedding
                || view.shape.len() != 2 && !view.role.is_expert() =>
            {
                Some(Reason::of_layout("this layout quantizes only linear layers"))
            }
            _ if view.module().is_some_and(is_built_dense) => {
                Some(Reason::of_layout("engines always load this layer unquantized"))
            }
            _ => match encoding {
                Encoding::Fp8(format) => fp8::misfit(view, format),
                _ => self.check_name_and_width(view, encoding.format()?),
            },
        }
    }

    fn arrange(
        &self,
        model: &Model,
        views: Vec<View>,
        is_quantized: IsQuantized<'_>,
    ) -> Result<Vec<View>> {
        let family = Family::of_text(model.config()?);
        let split =
            if family.experts.is_one_by_one() { family.experts } else { ExpertForm::ONE_BY_ONE };
        let any_quantized = views.iter().any(|view| view.role.is_expert() && is_quantized(view));
        reform(model.config()?, views, |block, views| {
            let must_split = block.tensors().any(|tensor| is_quantized(&views[tensor]))
                || family.split_experts() == Some(SplitExperts::Linear);
            match block.form.is_one_by_one() {
                true if must_split => None,
                true => dense_form(family, block, any_quantized),
                false => must_split.then_some(split),
            }
        })
    }

    fn label(&self, model: &Model, items: &[Item], labels: &mut OutputMetadata) -> Result<()> {
        let mut quantization = config::quantization(model, items)?;
        // sentence-transformers calls `forward` directly, bypassing the dequantization hook.
        if model.sentence_class.is_some() && model.activations == Activations::Dense {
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

/// The fused form to give dense per-expert tensors, if fusing them is better.
fn dense_form(family: &Family, block: &ExpertBlock, any_quantized: bool) -> Option<ExpertForm> {
    if !family.experts.is_one_by_one() {
        return Some(family.experts);
    }
    // transformers would try to dequantize them like the other experts, but skips fused ones.
    let suits_all = family.vllm.is_none_or(|vllm| vllm.takes_fused_experts);
    (any_quantized && suits_all && family.is_known()).then(|| block.fused_form())
}

/// The `weights` of a config group.
fn scheme(encoding: Encoding) -> Value {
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
fn input_scheme(encoding: Encoding) -> Value {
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

fn fp8_scheme(strategy: &str) -> Value {
    json!({"num_bits": 8, "type": "float", "strategy": strategy, "symmetric": true, "dynamic": false})
}
