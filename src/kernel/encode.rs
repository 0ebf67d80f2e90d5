//! SIMD rounding of `f32` to an element type, with ties to even, saturating, for quantize and cast.
//!
//! Adding a power of two that is 2^23 times the type's step makes the processor round to that
//! step, and leaves the number of steps in the low bits of the sum.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u16x32, u32x16};

use super::lanes::{Pairs, UPPER_HALF};
use crate::element::NumberType;

pub(super) const F32_MANTISSA_BITS: u32 = f32::MANTISSA_DIGITS - 1;
pub(super) const F32_EXPONENT: u32 = f32::INFINITY.to_bits();

/// The constants of one element type, in vectors.
#[derive(Clone, Copy)]
pub(super) struct Grid<S: Simd> {
    /// From the exponent field of a value to that of the addend that rounds it.
    addend_offset: u32x16<S>,
    addend_offset_upper: u16x32<S>,
    addend_factor: f32x16<S>,
    negated_factor: f32x16<S>,
    exponent_shift: u32,
    sign_shift: u32,
    sign_bit: u16x32<S>,
    max_code: u16x32<S>,
    /// The bits of the largest value.
    pub max: u32x16<S>,
    /// The bits of the smallest normal value.
    pub min_normal: u32x16<S>,
}

impl<S: Simd> Grid<S> {
    #[inline(always)]
    pub fn new(simd: S, element: NumberType) -> Self {
        let dropped_bits = F32_MANTISSA_BITS - element.mantissa_bits();
        let addend_offset = dropped_bits << F32_MANTISSA_BITS;
        Self {
            addend_offset: u32x16::splat(simd, addend_offset),
            addend_offset_upper: u16x32::splat(simd, (addend_offset >> 16) as u16),
            addend_factor: f32x16::splat(simd, (1 << dropped_bits) as f32),
            negated_factor: f32x16::splat(simd, -(1 << dropped_bits) as f32),
            exponent_shift: dropped_bits - 16,
            sign_shift: 16 - element.bits(),
            sign_bit: u16x32::splat(simd, 1 << element.magnitude_bits()),
            max_code: u16x32::splat(simd, element.max_code() as u16),
            max: u32x16::splat(simd, (element.max() as f32).to_bits()),
            min_normal: u32x16::splat(simd, (element.min_normal() as f32).to_bits()),
        }
    }

    /// The sign-and-magnitude codes of values below 2^100.
    ///
    /// `min_normal` comes from [`in_both_halves`]. Passing the type's smallest normal value times
    /// a power of two encodes under that scale, without a multiplication.
    #[inline(always)]
    pub fn encode(&self, values: Pairs<S>, min_normal: u32x16<S>) -> u16x32<S> {
        let signs = (values.upper >> self.sign_shift) & self.sign_bit;
        self.magnitudes(values, min_normal).min(self.max_code) | signs
    }

    /// The codes of the magnitudes, as if the exponent field had no upper end.
    #[inline(always)]
    pub fn magnitudes(&self, values: Pairs<S>, min_normal: u32x16<S>) -> u16x32<S> {
        let min_normal: u16x32<S> = min_normal.bitcast();
        let exponent = (values.upper & (F32_EXPONENT >> 16) as u16).max(min_normal);
        let addends: u32x16<S> = (exponent + self.addend_offset_upper).bitcast();
        let even = (values.even + (addends << 16).bitcast::<f32x16<S>>()).to_bits();
        let odd = (values.odd + (addends & UPPER_HALF).bitcast::<f32x16<S>>()).to_bits();
        let steps: u16x32<S> = ((even & 0xFFFF) | (odd << 16)).bitcast();
        ((exponent - min_normal) >> self.exponent_shift) + steps
    }

    /// [`Self::magnitudes`], rounded down after adding 16 bits of `noise` below the step.
    #[inline(always)]
    pub fn dithered(&self, values: Pairs<S>, min_normal: u32x16<S>, noise: u32x16<S>) -> u16x32<S> {
        let min_normal: u16x32<S> = min_normal.bitcast();
        let exponent = (values.upper & (F32_EXPONENT >> 16) as u16).max(min_normal);
        // These addends are 2^16 times smaller, so the steps end up in the upper half.
        let upper = exponent + (self.addend_offset_upper - (16 << (F32_MANTISSA_BITS - 16)));
        let addends: u32x16<S> = upper.bitcast();
        let even = values.even + ((addends << 16) | (noise & !UPPER_HALF)).bitcast::<f32x16<S>>();
        let odd = values.odd + ((addends & UPPER_HALF) | (noise >> 16)).bitcast::<f32x16<S>>();
        let sums: u16x32<S> = ((even.to_bits() >> 16) | (odd.to_bits() & UPPER_HALF)).bitcast();
        ((exponent - min_normal) >> self.exponent_shift) + (sums - upper)
    }

    /// The codes of magnitudes that are in range.
    #[inline(always)]
    pub fn code(&self, magnitudes: f32x16<S>) -> u32x16<S> {
        let exponent = (magnitudes.to_bits() & F32_EXPONENT).max(self.min_normal);
        let sum = magnitudes + (exponent + self.addend_offset).bitcast::<f32x16<S>>();
        ((exponent - self.min_normal) >> (self.exponent_shift + 16)) + (sum.to_bits() & 0xFFFF)
    }

    /// The nearest values to `magnitudes`, given the smallest normal one, without saturating.
    #[inline(always)]
    pub fn round(&self, magnitudes: f32x16<S>, min_normal: u32x16<S>) -> f32x16<S> {
        let exponent = (magnitudes.to_bits() & F32_EXPONENT).max(min_normal);
        // The products are exact, so it does not matter whether they are fused.
        let binade: f32x16<S> = exponent.bitcast();
        binade.mul_add(self.negated_factor, binade.mul_add(self.addend_factor, magnitudes))
    }

    /// What `magnitudes` lose by becoming elements.
    #[inline(always)]
    pub fn error(&self, magnitudes: f32x16<S>) -> f32x16<S> {
        magnitudes - self.round(self.saturate(magnitudes), self.min_normal)
    }

    /// `magnitudes`, or the largest value where they are larger or NaN.
    #[inline(always)]
    pub fn saturate(&self, magnitudes: f32x16<S>) -> f32x16<S> {
        magnitudes.to_bits().min(self.max).bitcast()
    }
}

/// Repeats the upper half of a power of two in the lower, for both elements of a pair.
#[inline(always)]
pub(super) fn in_both_halves<S: Simd>(bits: u32x16<S>) -> u32x16<S> {
    bits | (bits >> 16)
}
