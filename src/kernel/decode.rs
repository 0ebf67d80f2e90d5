//! SIMD decoding of element and scale codes to `f32`, for the dequantize and product kernels.
//!
//! A code whose fields are moved into those of an `f16` is its value times a power of two,
//! subnormals included. So the processor's `f16` conversion decodes every element type, and the
//! power of two is folded into the scale.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u8x64, u16x32, u32x16};

use super::encode::F32_MANTISSA_BITS;
use super::intrinsics::widen_f16;
use crate::block::{BlockFormat, TensorFactor};
use crate::element::{E4M3, E8M0, NumberType, Sign, power_of_two};

/// The values of E8M0 codes, with infinity for NaN.
#[inline(always)]
pub(super) fn e8m0_values<S: Simd>(codes: u32x16<S>) -> f32x16<S> {
    (codes << F32_MANTISSA_BITS).max(const { E8M0::MIN_POSITIVE.to_f32().to_bits() }).bitcast()
}

/// The values of the codes of a scale type that has a zero, with infinity for NaN.
#[inline(always)]
pub(super) fn float_scales<S: Simd>(ty: NumberType, codes: u32x16<S>) -> f32x16<S> {
    let top = (1 << ty.magnitude_bits()) - 1;
    let (magnitudes, min_normal) = (codes & top, ty.min_normal() as f32);
    let fields = magnitudes << (F32_MANTISSA_BITS - ty.mantissa_bits());
    let normal: f32x16<S> = (fields + (min_normal / 2.0).to_bits()).bitcast();
    // A subnormal has no leading bit, and the exponent of the binade above.
    let values = normal.min(normal + normal - min_normal);
    let values = magnitudes.simd_eq(top).select(f32x16::splat(codes.simd, f32::INFINITY), values);
    (values.to_bits() | ((codes ^ magnitudes) << 24)).bitcast()
}

/// The bits of each block's multiplier, times `correction`. A NaN scale gives one not finite.
#[inline(always)]
pub(super) fn multipliers<S: Simd>(
    format: BlockFormat,
    scales: u32x16<S>,
    global_scale: TensorFactor,
    correction: f32,
) -> u32x16<S> {
    let multiplier = match global_scale {
        _ if format.is_mx() => e8m0_values(scales),
        TensorFactor::Multiply(global_scale) => float_scales(format.scale, scales) * global_scale,
        TensorFactor::Divide(divisor) => float_scales(format.scale, scales) / divisor,
    };
    (multiplier * correction).to_bits()
}

/// Decodes the finite codes of one of the six MX element types.
pub(super) struct CodeDecoder<S: Simd> {
    simd: S,
    integer: bool,
    sign_shift: u32,
    field_shift: u32,
    field_mask: u16x32<S>,
    /// The largest finite magnitude, if there are codes above it.
    last_finite: Option<u8>,
    /// What the results of [`Self::decode`] must be multiplied by.
    pub correction: f32,
}

impl<S: Simd> CodeDecoder<S> {
    #[inline(always)]
    pub fn new(simd: S, element: NumberType) -> Self {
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
    pub fn any_special(&self, codes: &[u8]) -> bool {
        let Some(last_finite) = self.last_finite else { return false };
        let mut largest = u8x64::splat(self.simd, 0);
        for codes in codes.as_chunks().0 {
            largest = largest.max(u8x64::load_array_ref(self.simd, codes) & 0x7F);
        }
        largest.simd_gt(last_finite).any_true()
    }

    #[inline(always)]
    pub fn decode(&self, codes: u16x32<S>) -> (f32x16<S>, f32x16<S>) {
        if self.integer {
            let (low, high) = ((codes << 8).cast_signed() >> 8).widen();
            return (low.to_float(), high.to_float());
        }
        self.widen(self.f16_bits(codes))
    }

    /// Decodes the four bytes of each lane of `a`, and then those of `b`, of a float type. Codes
    /// that are not finite stay so.
    #[inline(always)]
    pub fn decode_words(&self, a: u32x16<S>, b: u32x16<S>) -> [f32x16<S>; 8] {
        let (low, high) = a.bitcast::<u16x32<S>>().deinterleave(b.bitcast::<u16x32<S>>());
        let codes = [low, low >> 8, high, high >> 8];
        let mut values = [f32x16::splat(self.simd, 0.0); 8];
        for byte in 0..4 {
            let mut bits = self.f16_bits(codes[byte]);
            if self.last_finite == Some(const { E4M3::MAX.to_bits() }) {
                // Only NaN carries into the bit that fills the exponent.
                bits |= (bits + 0x80) & 0x4000;
            }
            (values[byte], values[byte + 4]) = self.widen(bits);
        }
        values
    }

    #[inline(always)]
    fn f16_bits(&self, codes: u16x32<S>) -> u16x32<S> {
        ((codes << self.sign_shift).cast_signed() >> self.field_shift).cast_unsigned()
            & self.field_mask
    }

    #[inline(always)]
    fn widen(&self, bits: u16x32<S>) -> (f32x16<S>, f32x16<S>) {
        let (low, high) = bits.split();
        (widen_f16(self.simd, low), widen_f16(self.simd, high))
    }
}
