//! Converting between this crate's planes and GGUF's ggml blocks (MXFP4, NVFP4, and Q8_0 for
//! MXINT8). A *unit* is ggml's block struct: one MXFP4 block, or four NVFP4 blocks. It has the
//! scales first, then each block's bytes, in which byte `j` holds element `j` and the element half
//! a block after it.

use half::f16;

use crate::container::{Dtype, GgmlType};
use crate::error::{Result, ensure};
use crate::tensor::Format;

const TYPES: [(Format, GgmlType); 2] =
    [(Format::MXFP4, GgmlType::MXFP4), (Format::NVFP4, GgmlType::NVFP4)];

/// The bias from an MXINT8 scale code to Q8_0's exponent: Q8_0's codes count in ones, and MXINT8's
/// in sixty-fourths.
const Q8_0_BIAS: i32 = 127 + 6;
/// The smallest scale code of MXINT8 that Q8_0 has an `f16` for.
const Q8_0_SMALLEST: u8 = (Q8_0_BIAS - 24) as u8;

pub(crate) fn format_of(dtype: Dtype) -> Option<Format> {
    TYPES.into_iter().find(|&(_, ty)| dtype == Dtype::from(ty)).map(|(format, _)| format)
}

/// The ggml type to write for a format. MXINT8 is written as Q8_0, but Q8_0 is not read as MXINT8,
/// since its scales need not be powers of two.
pub(crate) fn dtype_of(format: Format) -> Option<Dtype> {
    let mut written = TYPES.into_iter().chain([(Format::MXINT8, GgmlType::Q8_0)]);
    written.find(|&(known, _)| known == format).map(|(_, ty)| ty.into())
}

/// Requantizes MXINT8 blocks whose scale underflows Q8_0's `f16` to its smallest scale.
pub(crate) fn round_to_fit(format: Format, elements: &mut [u8], scales: &mut [u8]) {
    if format != Format::MXINT8 {
        return;
    }
    let blocks = elements.chunks_mut(format.block_len()).zip(scales);
    for (codes, scale) in blocks.filter(|(_, scale)| **scale < Q8_0_SMALLEST) {
        let step = 2_f32.powi((Q8_0_SMALLEST - *scale).into());
        codes
            .iter_mut()
            .for_each(|code| *code = (f32::from(*code as i8) / step).round_ties_even() as i8 as u8);
        *scale = Q8_0_SMALLEST;
    }
}

/// Packs planes into ggml blocks that have exactly the same values.
pub(crate) fn pack(format: Format, elements: &[u8], scales: &[u8]) -> Result<Vec<u8>> {
    if format == Format::MXINT8 {
        return pack_q8_0(elements, scales);
    }
    let is_unsigned = format.is_mx() || scales.iter().all(|scale| scale & 0x80 == 0);
    ensure!(is_unsigned, Unsupported, "has negative block scales, which GGUF cannot hold");
    Ok(interleave(format, elements, scales))
}

fn pack_q8_0(elements: &[u8], scales: &[u8]) -> Result<Vec<u8>> {
    let mut blocks = Vec::with_capacity(elements.len() + 2 * scales.len());
    for (codes, &scale) in elements.chunks(Format::MXINT8.block_len()).zip(scales) {
        let exponent = i32::from(scale) - Q8_0_BIAS;
        let fits = (-24..=15).contains(&exponent);
        ensure!(
            fits || codes.iter().all(|&code| code == 0),
            Unsupported,
            "has a block scale of 2^{exponent}, which Q8_0's f16 cannot hold"
        );
        blocks.extend(f16::from_f32(if fits { 2_f32.powi(exponent) } else { 0.0 }).to_le_bytes());
        blocks.extend_from_slice(codes);
    }
    Ok(blocks)
}

/// The blocks in a unit, and the bytes of one block's elements.
fn unit(format: Format) -> (usize, usize) {
    (if format == Format::NVFP4 { 4 } else { 1 }, format.0.element_bytes())
}

/// Splits ggml units into the element plane and the scale plane.
pub(crate) fn split(format: Format, units: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let (blocks, block_bytes) = unit(format);
    let mut elements = Vec::with_capacity(units.len());
    let mut scales = Vec::new();
    for unit in units.chunks_exact(blocks * (1 + block_bytes)) {
        let (unit_scales, packed) = unit.split_at(blocks);
        scales.extend(unit_scales);
        for block in packed.chunks_exact(block_bytes) {
            let (pairs, _) = block.as_chunks();
            elements.extend(pairs.iter().map(|[a, b]| a & 0xF | b << 4));
            elements.extend(pairs.iter().map(|[a, b]| a >> 4 | b & 0xF0));
        }
    }
    (elements, scales)
}

/// NVFP4 scales as ggml reads them: its E4M3 is unsigned, and the NaN code reads as zero.
pub(crate) fn nvfp4_scales_as_read(scales: &[u8]) -> Vec<u8> {
    scales.iter().map(|&scale| if scale == 0x7F { 0 } else { scale }).collect()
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
