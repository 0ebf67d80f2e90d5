//! Reading one ComfyUI layer (NVFP4, MXFP8 or scaled FP8), and the padded shapes and swizzled
//! scales of its stored tensors, which writing uses too.

use serde::Deserialize;
use serde_json::Value;

use super::FORMATS;
use crate::checkpoint::decode::blocks::{Blocks, Packing, Scales};
use crate::checkpoint::decode::tensor_info::{Storage, TensorInfo};
use crate::checkpoint::layout::config_keys::ConfigAudit;
use crate::checkpoint::layout::item::Placement;
use crate::checkpoint::layout::pool::Pool;
use crate::checkpoint::layout::schema::{ScaleOrder, StorageSchema};
use crate::checkpoint::layout::{activations::read_scale, foreign, fp8};
use crate::container::Scalar;
use crate::error::{Result, ensure, error};
use crate::tensor::{Format, swizzled_shape};

/// The setting that holds the unpadded shape. ComfyUI itself takes the shape from its model.
pub(super) const SHAPE_KEY: &str = "orig_shape";
const PLAIN_FP8: [&str; 2] = ["float8_e4m3fn", "float8_e5m2"];

/// A layer that has ComfyUI quantization settings.
pub(super) struct MarkedLayer<'a> {
    /// The weight's name without the final `weight`.
    pub stem: &'a str,
    pub settings: &'a Value,
    /// Whether ModelOpt exported the file. It keeps its own order of codes, and does not say
    /// whether the scales are swizzled.
    pub is_of_modelopt: bool,
}

impl MarkedLayer<'_> {
    pub fn gather(&self, pool: &mut Pool) -> Result<()> {
        let name = self.settings["format"].as_str();
        let name =
            name.ok_or_else(|| error!(InvalidFile, "its ComfyUI settings have no `format`"))?;
        let format = FORMATS.iter().find(|(_, known)| *known == name).map(|(format, _)| *format);
        let scheme = if let Some(cause) = ConfigAudit::alteration_in(self.settings) {
            format!("ComfyUI's {name} with {cause}")
        } else if let Some(format) = format {
            if !self.is_of_modelopt {
                return self.gather_blocks(format, pool);
            }
            format!("ModelOpt's {name}, whose scales may be swizzled,")
        } else if PLAIN_FP8.contains(&name) || self.is_of_modelopt {
            return gather_fp8(pool, self.stem, "weight_scale");
        } else {
            format!("ComfyUI's {name}")
        };
        foreign::mark_undecodable(pool, self.stem, &scheme);
        Ok(())
    }

    fn gather_blocks(&self, format: Format, pool: &mut Pool) -> Result<()> {
        let schema = StorageSchema::usual(format);
        let elements = pool.require(self.stem, schema.elements.suffix)?;
        let scales = pool.require(self.stem, schema.scales.suffix)?;
        let global_scales = schema.global_scale.map(|(suffix, _)| pool.require(self.stem, suffix));
        let global_scales =
            global_scales.transpose()?.zip(schema.global_scale.map(|(_, form)| form));

        let found = &elements.part;
        let found_scales = &scales.part;
        let misfit = || {
            error!(
                InvalidFile,
                "{} elements of shape {:?} with {} scales of shape {:?} are not ComfyUI's {format}",
                found.dtype,
                found.shape,
                found_scales.dtype,
                found_scales.shape
            )
        };
        let &[rows, row_bytes] = &found.shape[..] else { return Err(misfit()) };
        let padded = [rows, row_bytes * 8 / format.element_type().bits() as usize];
        let shape = self.shape(padded, format, pool)?;
        let Placement { elements: needed, scales: needed_scales, packing, .. } =
            placement(self.stem, format, shape);
        let are_bytes = found.dtype == needed.dtype && found_scales.dtype == Scalar::U8;
        let fits = (are_bytes || schema.accepts(found.dtype, found_scales.dtype))
            && found.shape[1] == needed.shape[1]
            && needed_scales.is_some_and(|needed| needed.len() == found_scales.len());
        if !fits {
            return Err(misfit());
        }

        let name = found.name.clone();
        let scales = Scales::Swizzled(scales, shape[0]);
        let blocks = Blocks { format, axis: 1, elements, packing, scales, global_scales: None };
        let storage = Storage::Blocks(Box::new(blocks));
        pool.add_blocks(TensorInfo { name, shape: shape.into(), storage }, global_scales)
    }

    /// The unpadded shape, as far as the settings or the bias length reveal it.
    fn shape(&self, padded: [usize; 2], format: Format, pool: &Pool) -> Result<[usize; 2]> {
        let fits = |axis: usize, len: usize| {
            len <= padded[axis] && padded[axis] - len < format.block_len()
        };
        let stated = &self.settings[SHAPE_KEY];
        if stated.is_null() {
            let outputs = pool.get(self.stem, "bias").map(|bias| bias.part.len());
            return Ok([outputs.filter(|&len| fits(0, len)).unwrap_or(padded[0]), padded[1]]);
        }
        let shape = <[usize; 2]>::deserialize(stated).ok();
        shape.filter(|&[rows, columns]| fits(0, rows) && fits(1, columns)).ok_or_else(|| {
            error!(InvalidFile, "its `{SHAPE_KEY}` is {stated}, but it has {padded:?} elements")
        })
    }
}

/// The stored tensors of a quantized layer. Both axes are padded to whole blocks.
pub(super) fn placement(stem: &str, format: Format, [rows, columns]: [usize; 2]) -> Placement {
    let schema = StorageSchema::usual(format);
    let (row_bytes, row_blocks) = format.plane_sizes(columns);
    Placement {
        elements: schema
            .elements
            .part(stem, &[rows.next_multiple_of(format.block_len()), row_bytes]),
        packing: if format == Format::NVFP4 { Packing::HighFirst } else { Packing::Blocks },
        scales: Some(schema.scales.part(stem, &swizzled_shape(rows, row_blocks))),
        scale_order: ScaleOrder::Swizzled,
        global_scales: schema.place_global_scale(stem, &[]),
        metadata: None,
    }
}

/// Groups an FP8 weight with its scale. A weight without a scale is left as a plain tensor.
pub(super) fn gather_fp8(pool: &mut Pool, stem: &str, scale: &str) -> Result<()> {
    let Some((weight, scales)) = pool.get(stem, "weight").zip(pool.get(stem, scale)) else {
        return Ok(());
    };
    if let Some(tile) = fp8::plain_tile(&weight.part, &scales.part) {
        return fp8::group(pool, stem, ["weight", scale], tile);
    }
    if !weight.part.dtype.is_dense_float() {
        foreign::mark_undecodable(pool, stem, "ComfyUI's own scheme");
        return Ok(());
    }
    // Older files give every layer a scale, even the dense ones.
    ensure!(
        scales.part.len() == 1 && read_scale(scales, 0)? == Some(1.0),
        InvalidFile,
        "`{stem}weight` is {}, but has a scale that is not 1",
        weight.part.dtype
    );
    pool.require(stem, scale).map(drop)
}
