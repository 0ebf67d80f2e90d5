//! The SIMD quantize kernel for NVFP4, with ties to even. Its scale search is in `nvfp4_search.rs`.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, u16x32, u32x16};

use super::TileSteps;
use super::nvfp4_search::best_scales;
use super::ties::Ties;
use super::tile::{Rounded, Tile, TileWriter};
use crate::block::{BlockFormat, Encoder, ScaleRule};
use crate::element::{E2M1, NumberType, power_of_two};
use crate::kernel::decode::float_scales;
use crate::kernel::encode::Grid;
use crate::kernel::fold::{PerBlock, Spread};
use crate::kernel::lanes::Lanes;
use crate::kernel::pack::Codes;

const BLOCK_LEN: usize = BlockFormat::NVFP4.len;

/// The global scales under which [`Ties`] neither overflow nor underflow.
pub(super) const ORDINARY_GLOBAL_SCALES: Range<f32> =
    power_of_two(-60) as f32..power_of_two(60) as f32;

/// The choice of scales, for every rounding.
pub(super) struct Nvfp4Scales<S: Simd> {
    ty: NumberType,
    grid: Grid<S>,
    search: bool,
    global_scale: f32,
}

impl<S: Simd> Nvfp4Scales<S> {
    #[inline(always)]
    pub fn new(simd: S, encoder: &Encoder) -> Self {
        Self {
            ty: encoder.format.scale,
            grid: Grid::new(simd, encoder.format.scale),
            search: encoder.rule == Some(ScaleRule::Mse),
            global_scale: encoder.global_scale,
        }
    }

    /// The scale codes before any search.
    #[inline(always)]
    pub fn by_maxima(&self, maxima: PerBlock<S>) -> PerBlock<S> {
        let mut scales = maxima;
        for scale in &mut scales {
            let wanted =
                scale.bitcast::<f32x16<S>>() / (const { E2M1::MAX.to_f32() } * self.global_scale);
            let wanted = scale.simd_eq(0).select(f32x16::splat(scale.simd, 1.0), wanted);
            *scale = self.grid.code(self.grid.saturate(wanted)).max(1);
        }
        scales
    }

    #[inline(always)]
    pub fn choose<T: Lanes>(&self, tile: &Tile<T>, maxima: PerBlock<S>) -> PerBlock<S> {
        let scales = self.by_maxima(maxima);
        if self.search {
            return best_scales(tile, maxima, scales, self.ty, self.global_scale);
        }
        scales
    }

    #[inline(always)]
    pub fn multipliers(&self, scales: u32x16<S>) -> f32x16<S> {
        float_scales(self.ty, scales) * self.global_scale
    }
}

pub(super) struct Nvfp4<S: Simd> {
    writer: TileWriter<S>,
    scales: Nvfp4Scales<S>,
    /// Of the values' own type, and of `f32`.
    ties: [Ties; 2],
    /// The lowest scale code for which the former hold.
    lowest: u32,
}

impl<S: Simd> Nvfp4<S> {
    #[inline(always)]
    pub fn new<T: Lanes>(simd: S, encoder: &Encoder) -> Self {
        let (ty, global_scale) = (encoder.format.scale, encoder.global_scale);
        Self {
            writer: TileWriter::new(simd, encoder),
            scales: Nvfp4Scales::new(simd, encoder),
            ties: [
                Ties::new(simd, ty, global_scale, T::HALF),
                Ties::new(simd, ty, global_scale, None),
            ],
            lowest: ty.nearest(4.0 * NumberType::F16.min_normal() / f64::from(global_scale)) + 1,
        }
    }
}

impl<S: Simd> TileSteps<S> for Nvfp4<S> {
    #[inline(always)]
    fn scales<T: Lanes>(&self, tile: &Tile<T>, maxima: PerBlock<S>) -> PerBlock<S> {
        self.scales.choose(tile, maxima)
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
        let spread = Spread::new(scales, BLOCK_LEN);
        // Only `f16` has subnormals within reach of an ordinary global scale.
        if let Some(half) = T::HALF
            && (half != NumberType::F16 || scales[0].min(scales[1]).simd_ge(self.lowest).all_true())
        {
            self.writer.write(
                tile,
                codes,
                #[inline(always)]
                |vector| {
                    let bits = u16x32::from_slice(simd, bytemuck::cast_slice(&tile[vector]));
                    let magnitudes = self.ties[0].round_halves(half, bits, spread.halves(vector));
                    Rounded { magnitudes, signs: bits }
                },
            );
            return true;
        }
        self.writer.write(
            tile,
            codes,
            #[inline(always)]
            |vector| {
                let ((low, high), scales) =
                    (T::in_order(simd, &tile[vector]), spread.halves(vector));
                let magnitudes = self.ties[1]
                    .round(low, scales[0])
                    .saturating_narrow(self.ties[1].round(high, scales[1]));
                let signs =
                    low.bitcast::<i32x16<S>>().saturating_narrow(high.bitcast::<i32x16<S>>());
                Rounded { magnitudes: magnitudes.cast_unsigned(), signs: signs.cast_unsigned() }
            },
        );
        true
    }
}
