//! NVFP4, with ties to even.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u16x32, u32x16};

use super::Method;
use super::ties::Ties;
use super::tile::{Rounded, Tile, Writer};
use crate::block::{BlockFormat, Encoder, NVFP4_SEARCH, ScaleRule};
use crate::element::{E2M1, E4M3, exponent_of, power_of_two};
use crate::kernel::decode::e4m3_values;
use crate::kernel::encode::{F32_EXPONENT, Grid};
use crate::kernel::fold::{PerBlock, Spread};
use crate::kernel::intrinsics::{is_modern, transpose_words};
use crate::kernel::lanes::Lanes;
use crate::kernel::pack::Codes;

const BLOCK_LEN: usize = BlockFormat::NVFP4.len;

/// The fewest values that make up for the time that [`Ties`] take to find.
const TABLE_WORTH: usize = 1 << 13;

/// The factors under which a [`Divisor`] neither overflows nor underflows.
pub(super) const ORDINARY_FACTORS: Range<f32> = power_of_two(-60) as f32..power_of_two(60) as f32;

pub(super) struct Nvfp4<S: Simd> {
    writer: Writer<S>,
    search: bool,
    factor: f32,
    ties: Option<Ties>,
}

impl<S: Simd> Method<S> for Nvfp4<S> {
    #[inline(always)]
    fn scales<T: Lanes>(&self, tile: &Tile<T>, maxima: PerBlock<S>) -> PerBlock<S> {
        let simd = self.writer.simd;
        let grid = Grid::new(simd, E4M3::TYPE);
        let mut scales = maxima;
        for scale in &mut scales {
            let wanted =
                scale.bitcast::<f32x16<S>>() / (const { E2M1::MAX.to_f32() } * self.factor);
            let wanted = scale.simd_eq(0).select(f32x16::splat(simd, 1.0), wanted);
            *scale = grid.code(grid.saturate(wanted)).max(1);
        }
        if self.search {
            for (scales, vectors) in scales.iter_mut().zip(tile.as_chunks().0) {
                *scales = self.search(vectors, *scales);
            }
        }
        scales
    }

    #[inline(always)]
    fn encode<T: Lanes>(
        &self,
        tile: &Tile<T>,
        scales: PerBlock<S>,
        _: u64,
        codes: &mut Codes<S>,
    ) -> bool {
        let simd = self.writer.simd;
        if let (Some(_), Some(ties)) = (T::HALF, &self.ties) {
            let scales = Spread::new(scales, BLOCK_LEN);
            self.writer.write_through(
                tile,
                codes,
                #[inline(always)]
                |vector| {
                    let bits = u16x32::from_slice(simd, bytemuck::cast_slice(&tile[vector]));
                    Rounded {
                        magnitudes: ties.count_below(bits & 0x7FFF, scales.halves(vector)),
                        signs: bits,
                    }
                },
                #[inline(always)]
                |codes| codes,
            );
            return true;
        }
        let [low, high] =
            [Divisor::new(self.multipliers(scales[0])), Divisor::new(self.multipliers(scales[1]))];
        let values = Spread::new([low.value.to_bits(), high.value.to_bits()], BLOCK_LEN);
        let reciprocals =
            Spread::new([low.reciprocal.to_bits(), high.reciprocal.to_bits()], BLOCK_LEN);
        let grid = Grid::new(simd, E2M1::TYPE);
        self.writer.write(
            tile,
            codes,
            #[inline(always)]
            |vector| {
                let divisor = Divisor {
                    value: values.pairs(simd, vector).bitcast(),
                    reciprocal: reciprocals.pairs(simd, vector).bitcast(),
                };
                let pairs = T::load(simd, &tile[vector]);
                let even = grid.code(grid.saturate(divisor.divide(pairs.even)));
                let odd = grid.code(grid.saturate(divisor.divide(pairs.odd)));
                Rounded { magnitudes: (even | (odd << 16)).bitcast(), signs: pairs.upper }
            },
        );
        true
    }
}

impl<S: Simd> Nvfp4<S> {
    #[inline(always)]
    pub fn new(simd: S, encoder: &Encoder) -> Self {
        Self {
            writer: Writer::new(simd, encoder),
            search: encoder.rule == Some(ScaleRule::Mse),
            factor: encoder.factor,
            ties: None,
        }
    }

    /// Makes the table for `len` values of `T`, if they pay for it.
    #[inline(always)]
    pub fn with_table<T: Lanes>(mut self, len: usize) -> Self {
        if T::HALF.is_some() && is_modern(self.writer.simd) && len >= TABLE_WORTH {
            self.ties = Some(Ties::new::<S, T>(self.writer.simd, self.factor));
        }
        self
    }

    #[inline(always)]
    pub fn multipliers(&self, scales: u32x16<S>) -> f32x16<S> {
        e4m3_values(self.writer.simd, scales) * self.factor
    }

    /// The scale codes of 16 blocks with the least squared error; among equals, the first tried.
    #[inline(always)]
    fn search<T: Lanes>(
        &self,
        vectors: &[[T; 2 * BLOCK_LEN]; 8],
        defaults: u32x16<S>,
    ) -> u32x16<S> {
        let simd = self.writer.simd;
        // With the factor near 1, a quotient whose square counts is exact.
        let unit = power_of_two(-exponent_of(self.factor.into())) as f32;
        // With a block to a lane, no sum crosses lanes. The even elements come before the odd.
        let mut columns = [u32x16::splat(simd, 0); BLOCK_LEN];
        transpose_words(
            simd,
            &mut columns,
            #[inline(always)]
            |block| {
                let pairs = T::load(simd, &vectors[block / 2]);
                let (even, odd) =
                    ((pairs.even * unit).to_bits().split(), (pairs.odd * unit).to_bits().split());
                if block % 2 == 0 { even.0.combine(odd.0) } else { even.1.combine(odd.1) }
            },
        );
        best_scales(&columns, defaults, self.factor * unit)
    }
}

/// Compiled apart, once for all types of values.
#[inline(never)]
fn best_scales<S: Simd>(
    columns: &[u32x16<S>; BLOCK_LEN],
    defaults: u32x16<S>,
    factor: f32,
) -> u32x16<S> {
    let simd = defaults.simd;
    simd.vectorize(
        #[inline(always)]
        || {
            let grid = Grid::new(simd, E2M1::TYPE);
            let (mut best, mut least) = (defaults, u32x16::splat(simd, F32_EXPONENT));
            let mut next = Candidate::new(defaults, 0, factor);
            // Each is prepared a round ahead, since that is one long chain of instructions.
            for offset in NVFP4_SEARCH.filter(|&offset| offset != 0).chain([0]) {
                let Candidate { codes, scales, divisor } =
                    std::mem::replace(&mut next, Candidate::new(defaults, offset, factor));
                let mut pairs = [scales; BLOCK_LEN / 2];
                for (pair, sum) in pairs.iter_mut().enumerate() {
                    let even = grid.error(divisor.divide(columns[pair].bitcast()));
                    let odd = grid.error(divisor.divide(columns[pair + BLOCK_LEN / 2].bitcast()));
                    *sum = even * even + odd * odd;
                }
                let sum = ((pairs[0] + pairs[1]) + (pairs[2] + pairs[3]))
                    + ((pairs[4] + pairs[5]) + (pairs[6] + pairs[7]));
                let error = (sum * (scales * scales)).to_bits();
                best = error.simd_lt(least).select(codes, best);
                least = error.min(least);
            }
            best
        },
    )
}

/// A scale for each of 16 blocks.
struct Candidate<S: Simd> {
    codes: u32x16<S>,
    scales: f32x16<S>,
    divisor: Divisor<S>,
}

impl<S: Simd> Candidate<S> {
    #[inline(always)]
    fn new(defaults: u32x16<S>, offset: i32, factor: f32) -> Self {
        let largest = const { E4M3::MAX.to_bits() as i32 };
        let codes = (defaults.cast_signed() + offset).clamp(1, largest).cast_unsigned();
        let scales = e4m3_values(defaults.simd, codes);
        Self { codes, scales, divisor: Divisor::new(scales * factor) }
    }
}

/// Divides by multiplying, and corrects the result to what division gives (Markstein, 1990).
/// A quotient that overflows may be NaN.
#[derive(Clone, Copy)]
struct Divisor<S: Simd> {
    value: f32x16<S>,
    reciprocal: f32x16<S>,
}

impl<S: Simd> Divisor<S> {
    #[inline(always)]
    fn new(value: f32x16<S>) -> Self {
        Self { value, reciprocal: f32x16::splat(value.simd, 1.0) / value }
    }

    #[inline(always)]
    fn divide(self, dividend: f32x16<S>) -> f32x16<S> {
        if !is_modern(dividend.simd) {
            return dividend / self.value;
        }
        let estimate = dividend * self.reciprocal;
        (-estimate).mul_add_precise(self.value, dividend).mul_add_precise(self.reciprocal, estimate)
    }
}
