//! Writing the ComfyUI layout: one safetensors file of NVFP4 or MXFP8 Linear weights, with each
//! layer's settings in a `comfy_quant` tensor and in the header metadata.

use serde_json::{Map, Value, json};

use super::layer::{SHAPE_KEY, placement};
use super::{ComfyUi, DENSE_INPUTS_KEY, FORMATS, LAYERS_KEY, MARKER};
use crate::checkpoint::decode::blocks::GlobalScaleForm;
use crate::checkpoint::layout::item::{Item, Placement};
use crate::checkpoint::layout::model::{Model, Naming};
use crate::checkpoint::layout::writable::{
    Container, Derived, OutputMetadata, Writable, unless_linear,
};
use crate::container::{Scalar, TensorEntry};
use crate::error::Result;
use crate::family::diffusion::may_tell_comfyui_a_size;
use crate::family::{Reason, View};
use crate::tensor::Format;

impl Writable for ComfyUi {
    fn naming(&self) -> Option<Naming> {
        None
    }

    fn container(&self) -> Container {
        Container::File
    }

    fn usual_format(&self) -> Format {
        Format::NVFP4
    }

    /// ComfyUI quantizes activations by default, on any GPU with a matmul in the format.
    fn declares_activations(&self) -> bool {
        true
    }

    fn needs_input_global_scales(&self) -> bool {
        false
    }

    fn carries_activations(&self) -> bool {
        false
    }

    fn input_global_scale(
        &self,
        _: &Model,
        _: &Item,
        _: GlobalScaleForm,
    ) -> Option<(&'static str, GlobalScaleForm)> {
        Some(("input_scale", GlobalScaleForm::Multiply))
    }

    fn holds(&self, format: Format) -> bool {
        FORMATS.iter().any(|(known, _)| *known == format)
    }

    fn unsupported_reason(&self, _: &Model, view: &View, format: Format) -> Option<Reason> {
        let changes_shape = format == Format::NVFP4 || is_padded(&view.shape, format);
        if changes_shape && may_tell_comfyui_a_size(&view.name) {
            return Some(Reason::of_layout(
                "ComfyUI may detect the model from this tensor's shape",
            ));
        }
        unless_linear(view)
    }

    fn place_blocks(&self, item: &Item, format: Format, _: usize) -> Result<Placement> {
        let stem = item.name.strip_suffix("weight").expect("only Linear weights are quantized");
        Ok(placement(stem, format, [item.shape[0], item.shape[1]]))
    }

    /// Writes the settings twice: tools read the header's list, but only the `comfy_quant` tensors
    /// follow a layer when ComfyUI drops a prefix.
    fn label(&self, model: &Model, items: &[Item], labels: &mut OutputMetadata) -> Result<()> {
        let mut layers = Map::new();
        for item in items {
            let Some((module, settings)) = item.module().zip(settings(model, item)) else {
                continue;
            };
            let bytes = settings.to_string().into_bytes();
            let part = TensorEntry::new(format!("{module}.{MARKER}"), Scalar::U8, [bytes.len()]);
            labels.derived.push(Derived { part, bytes });
            layers.insert(module.into(), settings);
        }
        let listing = json!({"format_version": "1.0", "layers": layers});
        labels.metadata.insert(LAYERS_KEY.into(), listing.to_string());
        Ok(())
    }
}

fn settings(model: &Model, item: &Item) -> Option<Value> {
    let (format, name) = FORMATS.into_iter().find(|(known, _)| Some(*known) == item.format())?;
    let mut settings = json!({"format": name});
    if is_padded(&item.shape, format) {
        settings[SHAPE_KEY] = json!(item.shape[..]);
    }
    if model.dense_inputs.contains(&*item.name) {
        settings[DENSE_INPUTS_KEY] = true.into();
    }
    Some(settings)
}

fn is_padded(shape: &[usize], format: Format) -> bool {
    shape.iter().any(|len| !len.is_multiple_of(format.block_len()))
}
