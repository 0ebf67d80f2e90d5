//! The SIMD dequantize kernel: a run of MX or NVFP4 blocks to dense values.

mod halves;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x32, u8x64, u16x32};

use self::halves::{ExponentAdder, Fp4Tables};

use super::decode::{CodeDecoder, multipliers};
use super::encode::F32_EXPONENT;
use super::fold::Spread;
use super::intrinsics::prefetch;
use super::lanes::Lanes;
use super::pack::{Codes, unpack};
use super::{Backend, LANES, TILE, TILE_BLOCKS, with_lanes};
use crate::block::{BlockFormat, TensorFactor};
use crate::element::{FloatSliceMut, NumberType, Sign};

/// How far ahead both the packed input and the output are fetched, in bytes.
const PREFETCH_DISTANCE: usize = 2048;

/// The fewest values that make up for the time that [`Fp4Tables`] take to fill.
const TABLE_WORTH: usize = 1 << 14;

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
    if T::HALF.is_some() && format.element.bits() == 4 && whole.len() >= TABLE_WORTH {
        look_up_tiles(level, format, elements, scales, global_scale, whole);
    } else {
        dequantize_tiles(level, format, elements, scales, global_scale, whole);
    }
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
    dispatch!(level, simd => decode_tiles(simd, format, elements, scales, global_scale, values));
}

#[inline(always)]
fn decode_tiles<S: Simd, T: Lanes>(
    simd: S,
    format: BlockFormat,
    elements: &[u8],
    scales: &[u8],
    global_scale: TensorFactor,
    values: &mut [T],
) {
    let (element, blocks) = (format.element, TILE / format.len);
    let inputs =
        elements.chunks_exact(blocks * format.element_bytes()).zip(scales.chunks_exact(blocks));
    let decoder = CodeDecoder::new(simd, element);
    let is_exact = T::HALF == Some(NumberType::BF16) && element == NumberType::INT8;
    let adder = T::HALF.filter(|_| format.is_mx() && element.sign == Sign::Bit);
    let adder = adder.map(|half| ExponentAdder::new(simd, element, half));
    let mut codes = [u8x64::splat(simd, 0); TILE / 64];
    for (index, ((packed, tile_scales), tile)) in
        inputs.zip(values.as_chunks_mut::<TILE>().0).enumerate()
    {
        unpack(simd, element.bits(), packed, &mut codes);
        let bytes = first_bytes(simd, &scales[index * blocks..]);
        let (low, high) = bytes.widen();
        let scales: [_; 2] = low.combine(high).widen().into();
        let low = multipliers(format, scales[0], global_scale, decoder.correction);
        let high = multipliers(format, scales[1], global_scale, decoder.correction);
        let finite = (low & F32_EXPONENT).max(high & F32_EXPONENT).simd_lt(F32_EXPONENT);
        if !finite.all_true() || decoder.any_special(packed) {
            format.dequantize(packed, tile_scales, global_scale, tile);
        } else if let Some(adder) = &adder
            && let Some(addends) = adder.addends(scales)
        {
            let addends = Spread::new(addends, format.len);
            fill(
                packed,
                &codes,
                tile,
                #[inline(always)]
                |vector, codes, two| {
                    let addends = [addends.pairs(simd, vector), addends.pairs(simd, vector + 1)];
                    store_bits(adder.decode(codes, addends), two);
                },
            );
        } else {
            let multipliers = Spread::new([low, high], format.len);
            fill(
                packed,
                &codes,
                tile,
                #[inline(always)]
                |vector, codes, two| {
                    let (low, high) = codes.widen();
                    for (half, codes) in [low, high].into_iter().enumerate() {
                        let multipliers = multipliers.halves(vector + half);
                        let (low, high) = decoder.decode(codes);
                        let low = low * f32::from_bits(multipliers[0]);
                        let high = high * f32::from_bits(multipliers[1]);
                        match is_exact {
                            true => T::store_exact(simd, low, high, &mut two[half]),
                            false => T::store(simd, low, high, &mut two[half]),
                        }
                    }
                },
            );
        }
    }
}

/// [`dequantize_tiles`] from FP4 to a 16-bit type.
#[inline(never)]
fn look_up_tiles<T: Lanes>(
    level: Level,
    format: BlockFormat,
    elements: &[u8],
    scales: &[u8],
    global_scale: TensorFactor,
    values: &mut [T],
) {
    let inputs =
        elements.as_chunks::<{ TILE / 2 }>().0.iter().zip(scales.chunks_exact(TILE / format.len));
    let shift = (format.len / 16).ilog2();
    dispatch!(level, simd => {
        let tables = Fp4Tables::new::<_, T>(simd, format, global_scale);
        let mut codes = [u8x64::splat(simd, 0); TILE / 64];
        for ((packed, scales), tile) in inputs.zip(values.as_chunks_mut::<TILE>().0) {
            unpack(simd, 4, packed, &mut codes);
            fill(packed, &codes, tile, #[inline(always)] |vector, codes, two| {
                let scale = |sixteen: usize| scales[(2 * vector + sixteen) >> shift];
                store_bits(tables.decode(codes, [scale(0), scale(1), scale(2), scale(3)]), two);
            });
        }
    });
}

/// Has `decode` fill each two vectors of a tile, given the index of the first. Later tiles are
/// fetched meanwhile.
#[inline(always)]
fn fill<S: Simd, T>(
    packed: &[u8],
    codes: &Codes<S>,
    tile: &mut [T; TILE],
    decode: impl Fn(usize, u8x64<S>, &mut [[T; LANES]; 2]),
) {
    let outputs = tile.as_chunks_mut::<LANES>().0.as_chunks_mut::<2>().0;
    for (index, (&codes, two)) in codes.iter().zip(outputs).enumerate() {
        prefetch(codes.simd, packed, PREFETCH_DISTANCE + 64 * index);
        for line in (0..size_of_val(two)).step_by(64) {
            prefetch(codes.simd, two, PREFETCH_DISTANCE + line);
        }
        decode(2 * index, codes, two);
    }
}

#[inline(always)]
fn store_bits<S: Simd, T: Lanes>(bits: [u16x32<S>; 2], two: &mut [[T; LANES]; 2]) {
    for (bits, values) in bits.into_iter().zip(two) {
        bits.store_slice(bytemuck::cast_slice_mut(values));
    }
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
