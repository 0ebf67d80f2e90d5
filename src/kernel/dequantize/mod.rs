//! The SIMD dequantize kernel: a run of MX or NVFP4 blocks to dense values.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x32, u8x64};

use super::decode::{CodeDecoder, e8m0_values, float_scales};
use super::encode::F32_EXPONENT;
use super::fold::{PerBlock, Spread};
use super::intrinsics::prefetch;
use super::lanes::Lanes;
use super::pack::unpack;
use super::{Backend, LANES, TILE, TILE_BLOCKS, with_lanes};
use crate::block::{BlockFormat, TensorFactor};
use crate::element::FloatSliceMut;

/// How far ahead both the packed input and the output are fetched, in bytes.
const PREFETCH_DISTANCE: usize = 2048;

impl Backend {
    /// [`BlockFormat::dequantize`], fast.
    pub fn dequantize(
        self,
        format: BlockFormat,
        elements: &[u8],
        scales: &[u8],
        global_scale: TensorFactor,
        values: FloatSliceMut<'_>,
    ) {
        with_lanes!(
            self.level,
            FloatSliceMut(values),
            level => dequantize_run(level, format, elements, scales, global_scale, values),
            format.dequantize(elements, scales, global_scale, values)
        );
    }
}

fn dequantize_run<T: Lanes>(
    level: Level,
    format: BlockFormat,
    elements: &[u8],
    scales: &[u8],
    global_scale: TensorFactor,
    values: &mut [T],
) {
    let (whole, rest) = values.split_at_mut(values.len() / TILE * TILE);
    let blocks = whole.len() / format.len;
    let (elements, rest_elements) = elements.split_at(blocks * format.element_bytes());
    let (scales, rest_scales) = scales.split_at(blocks);
    dequantize_tiles(level, format, elements, scales, global_scale, whole);
    if !rest.is_empty() {
        let (mut elements, mut scales) = ([0; TILE], [0; TILE_BLOCKS]);
        elements[..rest_elements.len()].copy_from_slice(rest_elements);
        scales[..rest_scales.len()].copy_from_slice(rest_scales);
        let mut padded = [T::default(); TILE];
        dequantize_tiles(level, format, &elements, &scales, global_scale, &mut padded);
        rest.copy_from_slice(&padded[..rest.len()]);
    }
}

#[inline(never)]
fn dequantize_tiles<T: Lanes>(
    level: Level,
    format: BlockFormat,
    elements: &[u8],
    scales: &[u8],
    global_scale: TensorFactor,
    values: &mut [T],
) {
    let (element, blocks) = (format.element, TILE / format.len);
    let inputs =
        elements.chunks_exact(blocks * format.element_bytes()).zip(scales.chunks_exact(blocks));
    dispatch!(level, simd => {
        let decoder = CodeDecoder::new(simd, element);
        let mut codes = [u8x64::splat(simd, 0); TILE / 64];
        for (index, ((packed, tile_scales), tile)) in inputs.zip(values.as_chunks_mut::<TILE>().0).enumerate() {
            unpack(simd, element.bits(), packed, &mut codes);
            let bytes = first_bytes(simd, &scales[index * blocks..]);
            let [low, high] = multipliers(format, bytes, global_scale, decoder.correction);
            let finite = (low & F32_EXPONENT).max(high & F32_EXPONENT).simd_lt(F32_EXPONENT);
            if !finite.all_true() || decoder.any_special(&codes) {
                format.dequantize(packed, tile_scales, global_scale, tile);
                continue;
            }
            let multipliers = Spread::new([low, high], format.len);
            let outputs = tile.as_chunks_mut::<LANES>().0.as_chunks_mut::<2>().0;
            for (index, (codes, two)) in codes.iter().zip(outputs).enumerate() {
                prefetch(simd, &packed[0], PREFETCH_DISTANCE + 64 * index);
                for line in (0..size_of_val(two)).step_by(64) {
                    prefetch(simd, two, PREFETCH_DISTANCE + line);
                }
                let (low, high) = codes.widen();
                for (half, codes) in [low, high].into_iter().enumerate() {
                    let multipliers = multipliers.halves(2 * index + half);
                    let (low, high) = decoder.decode(codes);
                    let low = low * f32::from_bits(multipliers[0]);
                    let high = high * f32::from_bits(multipliers[1]);
                    T::store(simd, low, high, &mut two[half]);
                }
            }
        }
    });
}

/// The first 32 bytes, or all and then zeros.
#[inline(always)]
fn first_bytes<S: Simd>(simd: S, bytes: &[u8]) -> u8x32<S> {
    let mut padded = [0; TILE_BLOCKS];
    let first = bytes.first_chunk().unwrap_or_else(|| {
        padded[..bytes.len()].copy_from_slice(bytes);
        &padded
    });
    u8x32::load_array_ref(simd, first)
}

/// The bits of each block's multiplier, times `correction`. A NaN scale gives one not finite.
#[inline(always)]
fn multipliers<S: Simd>(
    format: BlockFormat,
    scales: u8x32<S>,
    global_scale: TensorFactor,
    correction: f32,
) -> PerBlock<S> {
    let (low, high) = scales.widen();
    let mut lanes: PerBlock<S> = low.combine(high).widen().into();
    for lanes in &mut lanes {
        let multiplier = match global_scale {
            _ if format.is_mx() => e8m0_values(*lanes),
            TensorFactor::Multiply(global_scale) => {
                float_scales(format.scale, *lanes) * global_scale
            }
            TensorFactor::Divide(divisor) => float_scales(format.scale, *lanes) / divisor,
        };
        *lanes = (multiplier * correction).to_bits();
    }
    lanes
}
