//! Writing the torchao layout as diffusers loads it: the tensor names, the per-tensor JSON metadata
//! and the `quantization_config`.

use serde_json::{Value, json};

use super::{ELEMENT_TYPES, NAMES_KEY, Torchao};
use crate::checkpoint::decode::blocks::GlobalScaleForm;
use crate::checkpoint::layout::item::Item;
use crate::checkpoint::layout::model::{Model, Naming};
use crate::checkpoint::layout::schema::{PartSchema, StorageSchema};
use crate::checkpoint::layout::writable::{OutputMetadata, Writable, unless_linear};
use crate::container::Scalar;
use crate::error::Result;
use crate::family::diffusion::is_of_diffusers;
use crate::family::{Config, Reason, View};
use crate::tensor::Format;

const FORMATS: [Format; 4] = [Format::MXFP4, Format::MXFP8_E4M3, Format::MXFP8_E5M2, Format::NVFP4];
/// The activation format for MX weights. torchao has no matmul of MX weights with dense
/// activations, and this format rounds them least.
const INPUTS: Format = Format::MXFP8_E4M3;

impl Writable for Torchao {
    fn naming(&self) -> Option<Naming> {
        None
    }

    fn is_usual_for(&self, config: &Config) -> bool {
        is_of_diffusers(config)
    }

    /// NVFP4 is the only torchao format that leaves activations dense.
    fn usual_format(&self) -> Format {
        Format::NVFP4
    }

    fn schema(&self, format: Format) -> Option<StorageSchema> {
        let usual = FORMATS.contains(&format).then(|| StorageSchema::usual(format))?;
        let is_mx = format.is_mx();
        Some(StorageSchema {
            elements: PartSchema::new("_weight_qdata", usual.elements.dtype),
            scales: PartSchema::new(
                "_weight_scale",
                if is_mx { Scalar::F8_E8M0 } else { Scalar::F8_E4M3 },
            ),
            global_scale: (!is_mx)
                .then_some(("_weight_per_tensor_scale", GlobalScaleForm::Multiply)),
            ..usual
        })
    }

    fn check_model(&self, model: &Model, _: &[View]) -> Result<()> {
        if model.is_of_diffusers() { Ok(()) } else { model.config().map(drop) }
    }

    fn unsupported_reason(&self, _: &Model, view: &View, format: Format) -> Option<Reason> {
        unless_linear(view).or_else(|| self.check_name_and_width(view, format))
    }

    /// torchao reads a global scale that has an axis as one for each expert.
    fn scalar_shape(&self) -> &'static [usize] {
        &[]
    }

    fn label(&self, _: &Model, items: &[Item], labels: &mut OutputMetadata) -> Result<()> {
        for item in items {
            labels.metadata.insert(item.name.to_string(), entry(item.format()).to_string());
        }
        let names: Value = items.iter().map(|item| &*item.name).collect();
        labels.metadata.insert(NAMES_KEY.into(), names.to_string());

        // Loaders require some torchao config class, but then follow the per-tensor metadata.
        let of_mx = items.iter().filter_map(Item::format).find(|format| format.is_mx());
        let quantization = json!({
            "quant_method": "torchao",
            "modules_to_not_convert": null,
            "quant_type": {"default": of_mx.map_or_else(nvfp4_config, mx_config)},
        });
        labels.config.set("quantization_config", quantization);
        Ok(())
    }
}

/// The metadata entry for a tensor.
fn entry(format: Option<Format>) -> Value {
    let Some(format) = format else { return json!({"_type": "Tensor"}) };
    let mut data = json!({
        "block_size": format.block_len(),
        "orig_dtype": object("torch.dtype", "bfloat16"),
        "is_swizzled_scales": false,
    });
    if !format.is_mx() {
        let parts = ["per_tensor_scale", "qdata", "scale"];
        return json!({"_type": "NVFP4Tensor", "_data": data, "_tensor_data_names": parts});
    }
    let inputs = json!({
        "elem_dtype": element_type(INPUTS),
        "block_size": INPUTS.block_len(),
        "scaling_mode": object("ScaleCalculationMode", "RCEIL"),
        "kernel_preference": emulated(),
        "is_swizzled_scales": false,
    });
    data["elem_dtype"] = element_type(format);
    data["kernel_preference"] = emulated();
    data["act_quant_kwargs"] = object("QuantizeTensorToMXKwargs", inputs);
    json!({"_type": "MXTensor", "_data": data, "_tensor_data_names": ["qdata", "scale"]})
}

fn nvfp4_config() -> Value {
    let data = json!({"use_dynamic_per_tensor_scale": true});
    json!({"_type": "NVFP4WeightOnlyConfig", "_version": 1, "_data": data})
}

fn mx_config(format: Format) -> Value {
    // The config class rejects differing weight and activation dtypes; the tensors allow them.
    let data = json!({
        "block_size": format.block_len(),
        "activation_dtype": element_type(format),
        "weight_dtype": element_type(format),
        "kernel_preference": emulated(),
    });
    json!({"_type": "MXDynamicActivationMXWeightConfig", "_version": 1, "_data": data})
}

fn element_type(format: Format) -> Value {
    let name = ELEMENT_TYPES.iter().find(|(known, _)| *known == format).map(|(_, name)| *name);
    object("torch.dtype", name)
}

/// The emulated kernel preference. The other kernels need a Blackwell GPU.
fn emulated() -> Value {
    object("KernelPreference", "EMULATED")
}

fn object(class: &str, data: impl Into<Value>) -> Value {
    json!({"_type": class, "_data": data.into()})
}
