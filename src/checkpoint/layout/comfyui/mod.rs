//! The ComfyUI layout, whose files name each layer's format in a `comfy_quant` tensor or in the
//! header metadata. This file detects it and finds those per-layer settings.
//!
//! ComfyUI's NVFP4 has ModelOpt's tensor names, but a different order of codes and of scales.

mod layer;
mod write;

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::description::{Description, LayoutHints};
use super::pool::Pool;
use super::writable::Writable;
use crate::container::{Scalar, StoredTensor};
use crate::error::{Locate, Result, ensure, error};
use crate::family::diffusion::PREFIXES;
use crate::tensor::Format;
use layer::MarkedLayer;

const FORMATS: [(Format, &str); 2] = [(Format::NVFP4, "nvfp4"), (Format::MXFP8_E4M3, "mxfp8")];

/// The metadata key that holds the settings of all layers.
const LAYERS_KEY: &str = "_quantization_metadata";
/// The name of the per-layer tensor that holds the layer's settings, as the bytes of a JSON object.
const MARKER: &str = "comfy_quant";
const MAX_MARKER: u64 = 1 << 16;
/// The setting that makes ComfyUI keep a layer's input activations dense.
const DENSE_INPUTS_KEY: &str = "full_precision_matrix_mult";
/// The name of the empty tensor that marks older files as scaled FP8.
const SCALED_FP8: &str = "scaled_fp8";
/// The metadata key of ModelOpt's config, in its exports for ComfyUI.
const MODELOPT_KEY: &str = "quantization_config";

pub(super) struct ComfyUi;

impl Description for ComfyUi {
    fn name(&self) -> &'static str {
        "comfyui"
    }

    fn claims(&self, hints: &LayoutHints<'_>, pool: &Pool) -> bool {
        let is_marker = |leaf: &str| leaf == MARKER || leaf == SCALED_FP8;
        hints.metadata.contains_key(LAYERS_KEY)
            || pool.parts().any(|part| part.name.rsplit('.').next().is_some_and(is_marker))
    }

    fn gather(&self, hints: &LayoutHints<'_>, pool: &mut Pool) -> Result<()> {
        let mut layers = marked_layers(pool)?;
        layers.extend(listed_layers(hints, pool)?);
        let is_of_modelopt =
            hints.metadata.get(MODELOPT_KEY).is_some_and(|config| config.contains("modelopt"));
        for (stem, settings) in &layers {
            if settings[DENSE_INPUTS_KEY] == true {
                pool.dense_inputs.insert(format!("{stem}weight"));
            }
            let layer = MarkedLayer { stem, settings, is_of_modelopt };
            layer.gather(pool).in_tensor(&format!("{stem}weight"))?;
        }
        for stem in pool.stems(SCALED_FP8) {
            pool.take(&stem, SCALED_FP8);
        }
        pool.stems("scale_weight")
            .iter()
            .try_for_each(|stem| layer::gather_fp8(pool, stem, "scale_weight"))
    }

    fn owns_metadata(&self, key: &str, _: &str) -> bool {
        key == LAYERS_KEY || key == MODELOPT_KEY
    }

    fn writable(&self) -> Option<&dyn Writable> {
        Some(self)
    }
}

/// Per-layer settings, keyed by the weight's name without the final `weight`.
type Layers = BTreeMap<String, Value>;

fn marked_layers(pool: &mut Pool) -> Result<Layers> {
    let stems = pool.stems(MARKER);
    let read = |stem: String| {
        let marker = pool.require(&stem, MARKER)?;
        let settings = read_marker(&marker).in_tensor(&marker.part.name);
        Ok((stem, settings.in_file(&marker.file.path)?))
    };
    stems.into_iter().map(read).collect()
}

fn read_marker(marker: &StoredTensor) -> Result<Value> {
    let bytes = marker.part.bytes();
    ensure!(
        marker.part.dtype == Scalar::U8 && bytes <= MAX_MARKER,
        InvalidFile,
        "is {bytes} bytes of {}, and not a layer's settings",
        marker.part.dtype
    );
    serde_json::from_slice(&marker.read(0..bytes as usize)?)
        .map_err(|cause| error!(InvalidFile, "is not the JSON of a layer's settings: {cause}"))
}

/// The layers listed in the header metadata. The list may omit a layer's prefix, or name a layer
/// that another shard holds.
fn listed_layers(hints: &LayoutHints<'_>, pool: &Pool) -> Result<Layers> {
    #[derive(Deserialize)]
    struct Listing {
        layers: Layers,
    }

    let Some(text) = hints.metadata.get(LAYERS_KEY) else { return Ok(Layers::new()) };
    let Listing { layers } = serde_json::from_str(text).map_err(|cause| {
        error!(InvalidFile, "`{LAYERS_KEY}` in its metadata is malformed: {cause}")
    })?;
    let find = |(module, settings): (String, Value)| {
        let mut stems = PREFIXES.iter().rev().map(|prefix| format!("{prefix}{module}."));
        Some((stems.find(|stem| pool.get(stem, "weight").is_some())?, settings))
    };
    Ok(layers.into_iter().filter_map(find).collect())
}
