//! Reading MX tensors stored in safetensors' own F4, F6, F8 and F8_E8M0 dtypes. The dtypes identify
//! the format, so no quantization config is needed.

use super::description::{Description, LayoutHints};
use super::pool::Pool;
use super::schema::{PartSchema, StorageSchema};
use crate::container::Scalar;
use crate::error::Result;
use crate::tensor::Format;

/// The layout with F4, F6 or F8 elements beside F8_E8M0 scales.
pub(super) struct Typed;

impl Description for Typed {
    fn name(&self) -> &'static str {
        "safetensors"
    }

    fn claims(&self, _: &LayoutHints<'_>, pool: &Pool) -> bool {
        has_typed_scales(pool) && pool.has_any(&typed_schemas())
    }
}

/// Groups the tensors that have F8_E8M0 scales. They describe themselves, so any layout may hold
/// them.
pub(super) fn gather_typed(pool: &mut Pool) -> Result<()> {
    if has_typed_scales(pool) { pool.gather(&typed_schemas(), |_| Vec::new()) } else { Ok(()) }
}

fn has_typed_scales(pool: &Pool) -> bool {
    pool.parts().any(|part| part.dtype == Scalar::F8_E8M0)
}

fn typed_schemas() -> Vec<StorageSchema> {
    let beside_any =
        ["_scale", "_scales", "_scale_inv", ".scale", ".scales"].map(|scales| ("", scales));
    let beside_weight = ["scale", "scales"].map(|scales| ("weight", scales));
    let types = [
        (Format::MXFP4, Scalar::F4),
        (Format::MXFP6_E2M3, Scalar::F6_E2M3),
        (Format::MXFP6_E3M2, Scalar::F6_E3M2),
        (Format::MXFP8_E4M3, Scalar::F8_E4M3),
        (Format::MXFP8_E5M2, Scalar::F8_E5M2),
    ];
    let mut schemas = Vec::new();
    for (dense, scales) in beside_any.into_iter().chain(beside_weight) {
        for (standard, dtype) in types {
            let others =
                Format::BLOCK_LENS.into_iter().flat_map(|len| standard.with_block_len(len));
            let formats = [standard].into_iter().chain(others.filter(|&other| other != standard));
            schemas.extend(formats.map(|format| StorageSchema {
                dense,
                elements: PartSchema::new(dense, dtype),
                scales: PartSchema::new(scales, Scalar::F8_E8M0),
                ..StorageSchema::usual(format)
            }));
        }
    }
    schemas
}
