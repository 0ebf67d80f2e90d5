//! Blocks to dense values.
//!
//! A code whose fields are moved into those of an `f16` is its value times a power of two,
//! subnormals included. So the processor's `f16` conversion decodes every element type, and the
//! power of two is folded into the scale.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16, i16x32, u8x32, u8x64, u16x32, u32x16};

use super::encode::{F32_EXPONENT, F32_MANTISSA_BITS};
use super::fold::{PerBlock, Spread};
use super::intrinsics::{prefetch, widen_f16};
use super::lanes::Lanes;
use super::pack::{Codes, unpack};
use super::{Backend, LANES, TILE, TILE_BLOCKS, with_lanes};
use crate::block::{BlockFormat, TensorFactor};
use crate::element::{E4M3, E8M0, FloatSliceMut, NumberType, Sign, power_of_two};

/// How far ahead both the packed input and the output are fetched, in bytes.
const PREFETCH_DISTANCE: usize = 2048;

impl Backend {
    /// [`BlockFormat::dequantize`], fast.
    pub fn dequantize(
        self,
        format: BlockFormat,
        elements: &[u8],
        scales: &[u8],
        factor: TensorFactor,
        values: FloatSliceMut<'_>,
    ) {
        with_lanes!(
            self.level,
            FloatSliceMut(values),
            level => dequantize_run(level, format, elements, scales, factor, values),
            format.dequantize(elements, scales, factor, values)
        );
    }
}

fn dequantize_run<T: Lanes>(
    level: Level,
    format: BlockFormat,
    elements: &[u8],
    scales: &[u8],
    factor: TensorFactor,
    values: &mut [T],
) {
    let (whole, rest) = values.split_at_mut(values.len() / TILE * TILE);
    let blocks = whole.len() / format.len;
    let (elements, rest_elements) = elements.split_at(blocks * format.element_bytes());
    let (scales, rest_scales) = scales.split_at(blocks);
    dequantize_tiles(level, format, elements, scales, factor, whole);
    if !rest.is_empty() {
        let (mut elements, mut scales) = ([0; TILE], [0; TILE_BLOCKS]);
        elements[..rest_elements.len()].copy_from_slice(rest_elements);
        scales[..rest_scales.len()].copy_from_slice(rest_scales);
        let mut padded = [T::default(); TILE];
        dequantize_tiles(level, format, &elements, &scales, factor, &mut padded);
        rest.copy_from_slice(&padded[..rest.len()]);
    }
}

#[inline(never)]
fn dequantize_tiles<T: Lanes>(
    level: Level,
    format: BlockFormat,
    elements: &[u8],
    scales: &[u8],
    factor: TensorFactor,
    values: &mut [T],
) {
    let (element, blocks) = (format.element, TILE / format.len);
    let inputs =
        elements.chunks_exact(blocks * format.element_bytes()).zip(scales.chunks_exact(blocks));
    dispatch!(level, simd => {
        let decoder = Decoder::new(simd, element);
        let mut codes = [u8x64::splat(simd, 0); TILE / 64];
        for (index, ((packed, tile_scales), tile)) in inputs.zip(values.as_chunks_mut::<TILE>().0).enumerate() {
            unpack(simd, element.bits(), packed, &mut codes);
            let bytes = first_bytes(simd, &scales[index * blocks..]);
            let [low, high] = multipliers(simd, format, bytes, factor, decoder.correction);
            let finite = (low & F32_EXPONENT).max(high & F32_EXPONENT).simd_lt(F32_EXPONENT);
            if !finite.all_true() || decoder.any_special(&codes) {
                format.dequantize(packed, tile_scales, factor, tile);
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
                    let first = (2 * index + half) * LANES;
                    let (low, high) = decoder.decode(codes);
                    let low = low * f32::from_bits(multipliers.at(first));
                    let high = high * f32::from_bits(multipliers.at(first + LANES / 2));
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
    simd: S,
    format: BlockFormat,
    scales: u8x32<S>,
    factor: TensorFactor,
    correction: f32,
) -> PerBlock<S> {
    let (low, high) = scales.widen();
    let mut lanes: PerBlock<S> = low.combine(high).widen().into();
    for lanes in &mut lanes {
        let multiplier = match factor {
            _ if format.is_mx() => e8m0_values(*lanes),
            TensorFactor::Multiply(factor) => e4m3_values(simd, *lanes) * factor,
            TensorFactor::Divide(divisor) => e4m3_values(simd, *lanes) / divisor,
        };
        *lanes = (multiplier * correction).to_bits();
    }
    lanes
}

/// The values of E8M0 codes, with infinity for NaN.
#[inline(always)]
pub(super) fn e8m0_values<S: Simd>(codes: u32x16<S>) -> f32x16<S> {
    (codes << F32_MANTISSA_BITS).max(const { E8M0::MIN_POSITIVE.to_f32().to_bits() }).bitcast()
}

/// The values of E4M3 codes, with infinity for NaN.
#[inline(always)]
pub(super) fn e4m3_values<S: Simd>(simd: S, codes: u32x16<S>) -> f32x16<S> {
    let decoder = Decoder::new(simd, E4M3::TYPE);
    let values = decoder.decode(codes.relaxed_narrow(codes)).0 * decoder.correction;
    (codes & 0x7F).simd_eq(0x7F).select(f32x16::splat(simd, f32::INFINITY), values)
}

/// Decodes the finite codes of one of the six MX element types.
struct Decoder<S: Simd> {
    simd: S,
    integer: bool,
    sign_shift: u32,
    field_shift: u32,
    field_mask: u16x32<S>,
    /// The largest finite magnitude, if there are codes above it.
    last_finite: Option<u8>,
    /// What the results of [`Self::decode`] must be multiplied by.
    correction: f32,
}

impl<S: Simd> Decoder<S> {
    #[inline(always)]
    fn new(simd: S, element: NumberType) -> Self {
        let half = NumberType::F16;
        let integer = element.sign == Sign::TwosComplement;
        let magnitude_mask = (1 << element.magnitude_bits()) - 1;
        let correction = match integer {
            true => element.epsilon(),
            false => power_of_two(half.bias() - element.bias()),
        };
        Self {
            simd,
            integer,
            sign_shift: half.bits() - element.bits(),
            field_shift: half.exponent_bits() - element.exponent_bits(),
            field_mask: u16x32::splat(
                simd,
                0x8000 | magnitude_mask << (half.mantissa_bits() - element.mantissa_bits()),
            ),
            last_finite: element.has_nan().then_some(element.max_code() as u8),
            correction: correction as f32,
        }
    }

    #[inline(always)]
    fn any_special(&self, codes: &Codes<S>) -> bool {
        let Some(last_finite) = self.last_finite else { return false };
        let mut largest = u8x64::splat(self.simd, 0);
        for &codes in codes {
            largest = largest.max(codes & 0x7F);
        }
        largest.simd_gt(last_finite).any_true()
    }

    #[inline(always)]
    fn decode(&self, codes: u16x32<S>) -> (f32x16<S>, f32x16<S>) {
        let signed: i16x32<S> = (codes << self.sign_shift).bitcast();
        if self.integer {
            let (low, high) = (signed >> 8).widen();
            return (low.to_float(), high.to_float());
        }
        let (low, high) = ((signed >> self.field_shift).cast_unsigned() & self.field_mask).split();
        (widen_f16(self.simd, low), widen_f16(self.simd, high))
    }
}
