//! The torchao layout, which describes each tensor subclass (`MXTensor`, `NVFP4Tensor`) as JSON in
//! the safetensors metadata. This file reads it; other subclasses are listed but not decoded.

mod write;

use serde::Deserialize;
use serde_json::Value;

use super::description::{Description, LayoutHints};
use super::pool::Pool;
use super::schema::{Arrangement, ScaleOrder, StorageSchema};
use super::writable::Writable;
use crate::checkpoint::decode::blocks::GlobalScaleForm;
use crate::checkpoint::decode::tensor_info::{Foreign, TensorInfo};
use crate::error::{Locate, Result, ensure, error};
use crate::tensor::Format;

const NAMES_KEY: &str = "tensor_names";

const ELEMENT_TYPES: [(Format, &str); 5] = [
    (Format::MXFP4, "float4_e2m1fn_x2"),
    (Format::MXFP6_E2M3, "fp6_e2m3"),
    (Format::MXFP6_E3M2, "fp6_e3m2"),
    (Format::MXFP8_E4M3, "float8_e4m3fn"),
    (Format::MXFP8_E5M2, "float8_e5m2"),
];

/// The JSON that describes one quantized tensor in the header metadata.
#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "_type")]
    class: String,
    #[serde(rename = "_data")]
    data: Value,
    #[serde(rename = "_tensor_data_names")]
    parts: Vec<String>,
}

pub(super) struct Torchao;

impl Description for Torchao {
    fn name(&self) -> &'static str {
        "torchao"
    }

    fn claims(&self, hints: &LayoutHints<'_>, pool: &Pool) -> bool {
        hints.metadata.contains_key(NAMES_KEY)
            || pool.parts().any(|part| part.name.ends_with("._weight_qdata"))
    }

    fn gather(&self, hints: &LayoutHints<'_>, pool: &mut Pool) -> Result<()> {
        for (name, text) in hints.metadata {
            if let Ok(entry) = serde_json::from_str::<Entry>(text) {
                entry.gather(name, pool).in_tensor(name)?;
            }
        }
        let undescribed = pool.parts().find(|part| part.name.ends_with("_qdata"));
        undescribed.map_or(Ok(()), |part| {
            Err(error!(InvalidFile, "is quantized, but has no header metadata entry"))
                .in_tensor(&part.name)
        })
    }

    /// torchao writes a metadata key for every tensor.
    fn owns_metadata(&self, key: &str, text: &str) -> bool {
        let is_entry = |entry: Value| entry["_type"].is_string();
        key == NAMES_KEY || serde_json::from_str(text).is_ok_and(is_entry)
    }

    fn writable(&self) -> Option<&dyn Writable> {
        Some(self)
    }
}

impl Entry {
    fn format(&self) -> Option<Format> {
        let element = &self.data["elem_dtype"];
        let element = element.get("_data").unwrap_or(element);
        let standard = match &*self.class {
            "MXTensor" => ELEMENT_TYPES.iter().find(|(_, name)| element == name)?.0,
            "NVFP4Tensor" => Format::NVFP4,
            _ => return None,
        };
        standard.with_block_len(self.data["block_size"].as_u64()? as usize).ok()
    }

    fn gather(&self, name: &str, pool: &mut Pool) -> Result<()> {
        let (module, leaf) = name.split_at(name.rfind('.').map_or(0, |dot| dot + 1));
        let stem = format!("{module}_{leaf}_");
        // Every shard describes the whole model, and one may have been opened alone.
        if self.parts.iter().all(|part| pool.get(&stem, part).is_none()) {
            return Ok(());
        }
        match self.format() {
            Some(format) => self.gather_blocks(name, &stem, format, pool),
            None => self.mark_undecodable(name, &stem, pool),
        }
    }

    fn mark_undecodable(&self, name: &str, stem: &str, pool: &mut Pool) -> Result<()> {
        let codes = pool.require(stem, "qdata")?;
        let others = self.parts.iter().filter_map(|part| pool.take(stem, part)).collect();
        let shape = codes.part.shape.clone();
        let storage = Foreign { scheme: format!("torchao {}", self.class), codes, others }.into();
        pool.add(TensorInfo { name: name.into(), shape, storage });
        Ok(())
    }

    fn gather_blocks(&self, name: &str, stem: &str, format: Format, pool: &mut Pool) -> Result<()> {
        let elements = pool.require(stem, "qdata")?;
        let scales = pool.require(stem, "scale")?;
        let has_global_scale = self.parts.iter().any(|part| part == "per_tensor_scale");
        let global_scales =
            has_global_scale.then(|| pool.require(stem, "per_tensor_scale")).transpose()?;

        let arrangement =
            if format.element_type().bits() == 6 { Arrangement::Bytes } else { Arrangement::Rows };
        let schema = StorageSchema { arrangement, ..StorageSchema::usual(format) };
        let order = if self.data["is_swizzled_scales"] == true {
            ScaleOrder::Swizzled
        } else {
            ScaleOrder::Rows
        };
        let found = &elements.part;
        let found_scales = &scales.part;
        ensure!(
            schema.accepts(found.dtype, found_scales.dtype),
            InvalidFile,
            "{format} cannot be stored as {} elements with {} scales",
            found.dtype,
            found_scales.dtype
        );
        let tensor = schema.read(name, [&elements, &scales], order).ok_or_else(|| {
            let scales = &found_scales.shape;
            let elements = &found.shape;
            error!(
                InvalidFile,
                "scales of shape {scales:?} do not fit {format} elements of shape {elements:?}"
            )
        })?;
        pool.add_blocks(tensor, global_scales.zip(Some(GlobalScaleForm::Multiply)))
    }
}
