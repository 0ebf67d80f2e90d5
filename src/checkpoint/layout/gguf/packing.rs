//! Between our planes and ggml's blocks.
//!
//! ggml puts the scales first, then each block's bytes, in which byte `j` holds element `j` and
//! the element half a block after it. An NVFP4 unit has four blocks, and an MXFP4 unit one.

use crate::container::{Dtype, GgmlType};
use crate::error::{Result, ensure};
use crate::tensor::Format;

pub(crate) const TYPES: [(Format, &GgmlType); 2] =
    [(Format::MXFP4, GgmlType::MXFP4), (Format::NVFP4, GgmlType::NVFP4)];

pub(crate) fn dtype_of(format: Format) -> Option<Dtype> {
    TYPES.into_iter().find(|&(own, _)| own == format).map(|(_, ty)| ty.into())
}

/// ggml's blocks, with exactly the values of the planes.
pub(crate) fn pack(format: Format, elements: &[u8], scales: &[u8]) -> Result<Vec<u8>> {
    let is_unsigned = format.0.is_mx() || scales.iter().all(|scale| scale & 0x80 == 0);
    ensure!(is_unsigned, Unsupported, "has negative block scales, which GGUF cannot hold");
    Ok(interleave(format, elements, scales))
}

/// The blocks in a unit, and the bytes of one block's elements.
fn unit(format: Format) -> (usize, usize) {
    (if format == Format::NVFP4 { 4 } else { 1 }, format.0.element_bytes())
}

/// The element plane and the scale plane.
pub(crate) fn split(format: Format, units: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let (blocks, block_bytes) = unit(format);
    let (mut elements, mut scales) = (Vec::with_capacity(units.len()), Vec::new());
    for unit in units.chunks_exact(blocks * (1 + block_bytes)) {
        let (unit_scales, packed) = unit.split_at(blocks);
        // ggml's E4M3 scale is unsigned, and its NaN code reads as zero.
        let as_ggml_reads =
            |&scale: &u8| if format == Format::NVFP4 && scale == 0x7F { 0 } else { scale };
        scales.extend(unit_scales.iter().map(as_ggml_reads));
        for block in packed.chunks_exact(block_bytes) {
            let (pairs, _) = block.as_chunks();
            elements.extend(pairs.iter().map(|[a, b]| a & 0xF | b << 4));
            elements.extend(pairs.iter().map(|[a, b]| a >> 4 | b & 0xF0));
        }
    }
    (elements, scales)
}

/// The inverse of [`split`].
fn interleave(format: Format, elements: &[u8], scales: &[u8]) -> Vec<u8> {
    let (blocks, block_bytes) = unit(format);
    let mut units = Vec::with_capacity(elements.len() + scales.len());
    for (packed, scales) in
        elements.chunks_exact(blocks * block_bytes).zip(scales.chunks_exact(blocks))
    {
        units.extend_from_slice(scales);
        for block in packed.chunks_exact(block_bytes) {
            let (low, high) = block.split_at(block_bytes / 2);
            units.extend(
                low.iter().zip(high).flat_map(|(a, b)| [a & 0xF | b << 4, a >> 4 | b & 0xF0]),
            );
        }
    }
    units
}
