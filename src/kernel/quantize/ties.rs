//! Rounding NVFP4's elements without dividing them by their scale.
//!
//! A tensor has fewer than 256 scales. Under each, the code of a magnitude is the number of E2M1's
//! seven ties that it passes, and the bits of magnitudes are in the order of their values. The ties
//! from 1.25 on recur in every binade, so four thresholds tell all.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i16x32, i32x16, u16x32, u32x16};

use crate::element::NumberType;
use crate::kernel::decode::float_scales;
use crate::kernel::encode::F32_MANTISSA_BITS;
use crate::kernel::intrinsics::splat_each_in_halves;

const SCALES: usize = 256;

/// The first four ties, each with the way to where a quotient in `f32` stops rounding to it. Those
/// that go down are passed above that, and those that go up below.
const TIES: [(f32, f32); 4] = {
    let half = f32::EPSILON / 2.0;
    [(0.25, half / 4.0), (0.75, -half / 2.0), (1.25, half), (1.75, -half)]
};

/// For each scale, the bits of the largest magnitudes below the first two ties, and the bits of
/// what lies a binade below the smallest above the next two.
pub(super) struct Ties([[u32; 4]; SCALES]);

impl Ties {
    /// For `f32`, or else in both halves of each word for a `half` type. There they hold only for
    /// scales under which every tie is a normal number.
    #[inline(always)]
    pub fn new<S: Simd>(
        simd: S,
        scale_type: NumberType,
        global_scale: f32,
        half: Option<NumberType>,
    ) -> Self {
        let mut table = [[0; 4]; SCALES];
        let mantissa_bits = half.map_or(F32_MANTISSA_BITS, NumberType::mantissa_bits);
        for first in (0..1 << scale_type.magnitude_bits()).step_by(16) {
            let codes = u32x16::from_fn(simd, |lane| lane as u32) + first as u32;
            let multipliers = float_scales(scale_type, codes) * global_scale;
            let mut ties = [codes; 4];
            for (index, (tie, margin)) in TIES.into_iter().enumerate() {
                let mut bits = product_rounded_down(multipliers, tie, margin);
                if let Some(half) = half {
                    let origin = (half.min_normal() as f32).to_bits() - (1 << F32_MANTISSA_BITS);
                    bits = ((bits.max(origin) - origin) >> (F32_MANTISSA_BITS - mantissa_bits))
                        .min(0x7FFF);
                }
                if index >= 2 {
                    bits = bits + 1 - (1 << mantissa_bits);
                }
                ties[index] = if half.is_some() { bits | (bits << 16) } else { bits };
            }
            let (even, odd) = (ties[0].interleave(ties[2]), ties[1].interleave(ties[3]));
            let (low, high) = (even.0.interleave(odd.0), even.1.interleave(odd.1));
            let rows: [_; 16] = bytemuck::cast([*low.0, *low.1, *high.0, *high.1]);
            table[first..][..16].copy_from_slice(&rows);
        }
        Self(table)
    }

    /// The codes of two blocks of a `half` type, with no upper end.
    #[inline(always)]
    pub fn round_halves<S: Simd>(
        &self,
        half: NumberType,
        bits: u16x32<S>,
        scales: [u32; 2],
    ) -> u16x32<S> {
        let magnitudes = bits & 0x7FFF;
        let ties =
            splat_each_in_halves(bits.simd, scales.map(|scale| &self.0[scale as usize % SCALES]));
        let binades = (magnitudes.saturating_sub(ties[2].bitcast::<u16x32<S>>())
            >> half.mantissa_bits())
            + (magnitudes.saturating_sub(ties[3].bitcast::<u16x32<S>>()) >> half.mantissa_bits());
        let magnitudes = magnitudes.cast_signed();
        let passes = magnitudes.simd_gt(ties[0].bitcast::<i16x32<S>>()).to_vector()
            + magnitudes.simd_gt(ties[1].bitcast::<i16x32<S>>()).to_vector();
        binades - passes.cast_unsigned()
    }

    /// The codes of one block, with no upper end.
    #[inline(always)]
    pub fn round<S: Simd>(&self, values: f32x16<S>, scale: u32) -> i32x16<S> {
        let magnitudes: i32x16<S> = values.abs().bitcast();
        let ties = self.0[scale as usize % SCALES].map(u32::cast_signed);
        let binades = ((magnitudes - ties[2]) >> F32_MANTISSA_BITS).max(0)
            + ((magnitudes - ties[3]) >> F32_MANTISSA_BITS).max(0);
        binades
            - (magnitudes.simd_gt(ties[0]).to_vector() + magnitudes.simd_gt(ties[1]).to_vector())
    }
}

/// The bits of the largest `f32` up to `values * (factor + margin)`. The margin is a power of two.
#[inline(always)]
fn product_rounded_down<S: Simd>(values: f32x16<S>, factor: f32, margin: f32) -> u32x16<S> {
    let nearest = values.mul_add_precise(factor, values * margin);
    let rest = values.mul_add_precise(factor, -nearest) + values * margin;
    nearest.to_bits() - (rest.to_bits() >> 31)
}
