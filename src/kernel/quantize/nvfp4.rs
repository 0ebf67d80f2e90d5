//! The SIMD quantize kernel for NVFP4, with ties to even. Its scale search is in `nvfp4_search.rs`.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u16x32, u32x16};

use super::TileSteps;
use super::nvfp4_search::best_scales;
use super::ties::Ties;
use super::tile::{Rounded, Tile, TileWriter};
use crate::block::{BlockFormat, Encoder, ScaleRule};
use crate::element::{E2M1, NumberType, power_of_two};
use crate::kernel::decode::float_scales;
use crate::kernel::encode::Grid;
use crate::kernel::fold::{PerBlock, Spread};
use crate::kernel::intrinsics::is_modern;
use crate::kernel::lanes::Lanes;
use crate::kernel::pack::Codes;

const BLOCK_LEN: usize = BlockFormat::NVFP4.len;

/// The fewest values that make up for the time that [`Ties`] take to find.
const TABLE_WORTH: usize = 1 << 13;

/// The global scales under which a [`Divisor`] neither overflows nor underflows.
pub(super) const ORDINARY_GLOBAL_SCALES: Range<f32> =
    power_of_two(-60) as f32..power_of_two(60) as f32;

pub(super) struct Nvfp4<S: Simd> {
    writer: TileWriter<S>,
    scale_type: NumberType,
    search: bool,
    global_scale: f32,
    ties: Option<Ties>,
}

impl<S: Simd> TileSteps<S> for Nvfp4<S> {
    #[inline(always)]
    fn scales<T: Lanes>(&self, tile: &Tile<T>, maxima: PerBlock<S>) -> PerBlock<S> {
        let simd = self.writer.simd;
        let grid = Grid::new(simd, self.scale_type);
        let mut scales = maxima;
        for scale in &mut scales {
            let wanted =
                scale.bitcast::<f32x16<S>>() / (const { E2M1::MAX.to_f32() } * self.global_scale);
            let wanted = scale.simd_eq(0).select(f32x16::splat(simd, 1.0), wanted);
            *scale = grid.code(grid.saturate(wanted)).max(1);
        }
        if self.search {
            return best_scales(tile, maxima, scales, self.scale_type, self.global_scale);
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
            writer: TileWriter::new(simd, encoder),
            scale_type: encoder.format.scale,
            search: encoder.rule == Some(ScaleRule::Mse),
            global_scale: encoder.global_scale,
            ties: None,
        }
    }

    /// Makes the table for `len` values of `T`, if they pay for it.
    #[inline(always)]
    pub fn with_table<T: Lanes>(mut self, len: usize) -> Self {
        if T::HALF.is_some() && is_modern(self.writer.simd) && len >= TABLE_WORTH {
            self.ties =
                Some(Ties::new::<S, T>(self.writer.simd, self.scale_type, self.global_scale));
        }
        self
    }

    #[inline(always)]
    pub fn multipliers(&self, scales: u32x16<S>) -> f32x16<S> {
        float_scales(self.scale_type, scales) * self.global_scale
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
