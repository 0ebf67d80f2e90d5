//! The SIMD quantize kernel for the MX formats, with ties to even, and their scale search
//! (`ScaleRule::Mse`).

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u16x32, u32x16};

use super::TileSteps;
use super::halves::{FP4_FIRST_TIE, Shifter, fp4_cells, fp4_codes, fp4_origin};
use super::tile::{Rounded, Tile, TileWriter};
use crate::block::{BlockFormat, Encoder, MAX_BLOCK_LEN, ScaleRule};
use crate::element::{NumberType, power_of_two};
use crate::kernel::encode::{F32_MANTISSA_BITS, Grid, in_both_halves};
use crate::kernel::fold::{PerBlock, Spread, add, fold, set_blocks};
use crate::kernel::intrinsics::is_modern;
use crate::kernel::lanes::Lanes;
use crate::kernel::pack::Codes;
use crate::kernel::{LANES, VECTORS};

pub(super) struct Mx<S: Simd> {
    writer: TileWriter<S>,
    format: BlockFormat,
    grid: Grid<S>,
    search: bool,
    /// Added to the bits of a block's maximum, it carries into the exponent when the rule doubles.
    carry: u32,
    max_exponent: u32,
}

impl<S: Simd> TileSteps<S> for Mx<S> {
    #[inline(always)]
    fn scales<T: Lanes>(&self, tile: &Tile<T>, maxima: PerBlock<S>) -> PerBlock<S> {
        let scales = self.by_maxima(maxima);
        if !self.search {
            return scales;
        }
        doubled_where_it_gains(scales, self.gains_from_doubling(tile, maxima, scales))
    }

    #[inline(always)]
    fn encode<T: Lanes>(
        &self,
        tile: &Tile<T>,
        scales: PerBlock<S>,
        _: u64,
        codes: &mut Codes<S>,
    ) -> bool {
        if let Some(half) = T::HALF
            && is_modern(self.writer.simd)
            && self.encode_halves(half, tile, scales, codes)
        {
            return true;
        }
        self.encode_widened(tile, scales, codes);
        true
    }
}

impl<S: Simd> Mx<S> {
    #[inline(always)]
    pub fn new(simd: S, encoder: &Encoder) -> Self {
        let element = encoder.format.element;
        let threshold = encoder.rule.unwrap_or(ScaleRule::Floor).threshold(element);
        Self {
            writer: TileWriter::new(simd, encoder),
            format: encoder.format,
            grid: Grid::new(simd, element),
            search: encoder.rule == Some(ScaleRule::Mse),
            carry: ((2.0 - threshold) * power_of_two(F32_MANTISSA_BITS as i32)) as u32,
            max_exponent: element.max_exponent() as u32,
        }
    }

    /// The scale code at which the lowest value that must be normal is the smallest normal one.
    #[inline(always)]
    fn lowest_scale(&self, half: NumberType) -> u32 {
        let element = self.format.element;
        (NumberType::E8M0.bias() + half.min_exponent() - element.min_exponent()) as u32
            + if element.bits() == 4 { FP4_FIRST_TIE } else { 0 }
    }

    /// What [`fp4_cells`] or a [`Shifter`] takes to round under these scales.
    #[inline(always)]
    pub fn origin(&self, half: NumberType, scales: u32x16<S>) -> u32x16<S> {
        let lowest = self.lowest_scale(half);
        let mut bits = (scales.max(lowest) - lowest) << half.mantissa_bits();
        if self.format.element.bits() == 4 {
            bits += fp4_origin(half, 1 << half.mantissa_bits());
        }
        bits | (bits << 16)
    }

    /// Returns `false` if some block reaches into the subnormals of `half`, as only `f16` can.
    #[inline(always)]
    fn encode_halves<T: Lanes>(
        &self,
        half: NumberType,
        tile: &Tile<T>,
        scales: PerBlock<S>,
        codes: &mut Codes<S>,
    ) -> bool {
        let (simd, element) = (self.writer.simd, self.format.element);
        let (is_fp4, lowest) = (element.bits() == 4, self.lowest_scale(half));

        // A block of zeros wraps around, and so passes.
        if half == NumberType::F16
            && (scales[0] - 1).min(scales[1] - 1).simd_lt(lowest - 1).any_true()
        {
            return false;
        }
        let origins = Spread::new(
            [self.origin(half, scales[0]), self.origin(half, scales[1])],
            self.format.len,
        );
        if is_fp4 {
            self.writer.write_through(
                tile,
                codes,
                #[inline(always)]
                |vector| {
                    let bits = u16x32::from_slice(simd, bytemuck::cast_slice(&tile[vector]));
                    let origin = origins.pairs(simd, vector).bitcast();
                    Rounded { magnitudes: fp4_cells(half, bits, origin), signs: bits }
                },
                #[inline(always)]
                |cells| fp4_codes(simd, cells),
            );
            return true;
        }
        let shifter = Shifter::new(simd, half, element);
        self.writer.write(
            tile,
            codes,
            #[inline(always)]
            |vector| {
                let bits = u16x32::from_slice(simd, bytemuck::cast_slice(&tile[vector]));
                let origin = origins.pairs(simd, vector).bitcast();
                Rounded { magnitudes: shifter.round(half, bits, origin), signs: bits }
            },
        );
        true
    }

    /// The scale codes before any search.
    #[inline(always)]
    fn by_maxima(&self, maxima: PerBlock<S>) -> PerBlock<S> {
        let mut scales = maxima;
        for scale in &mut scales {
            *scale = ((*scale + self.carry) >> F32_MANTISSA_BITS).max(self.max_exponent)
                - self.max_exponent;
        }
        scales
    }

    /// The scale codes of blocks that have a lane each, in the lines that `line` gives.
    #[inline(always)]
    pub fn of_columns<'a, T: Lanes>(
        &self,
        maxima: PerBlock<S>,
        line: impl Fn(usize) -> &'a [T; LANES],
    ) -> PerBlock<S> {
        let (simd, scales) = (self.writer.simd, self.by_maxima(maxima));
        if !self.search {
            return scales;
        }
        let [even, odd] = reciprocals(scales);
        // The sums of 1, 2, 4 and more lines that still wait for their neighbours.
        let mut waiting = [scales; MAX_BLOCK_LEN.ilog2() as usize + 1];
        for index in 0..self.format.len {
            let values = T::load(simd, line(index));
            let mut sums = [
                self.gain(values.even * even.bitcast::<f32x16<S>>()).to_bits(),
                self.gain(values.odd * odd.bitcast::<f32x16<S>>()).to_bits(),
            ];
            let level = index.trailing_ones() as usize;
            for before in &waiting[..level] {
                sums = [add(before[0], sums[0]), add(before[1], sums[1])];
            }
            waiting[level] = sums;
        }
        doubled_where_it_gains(scales, waiting[self.format.len.ilog2() as usize])
    }

    /// What [`Grid`] takes to round under these scales.
    #[inline(always)]
    pub fn min_normal(&self, scales: u32x16<S>) -> u32x16<S> {
        let below = self.format.element.min_exponent().unsigned_abs();
        in_both_halves((scales.max(below) - below) << F32_MANTISSA_BITS)
    }

    #[inline(always)]
    pub fn min_normals(&self, [low, high]: PerBlock<S>) -> Spread {
        Spread::new([self.min_normal(low), self.min_normal(high)], self.format.len)
    }

    #[inline(always)]
    fn encode_widened<T: Lanes>(&self, tile: &Tile<T>, scales: PerBlock<S>, codes: &mut Codes<S>) {
        let (simd, min_normals) = (self.writer.simd, self.min_normals(scales));
        self.writer.write(
            tile,
            codes,
            #[inline(always)]
            |vector| {
                let values = T::load(simd, &tile[vector]);
                Rounded {
                    magnitudes: self.grid.magnitudes(values, min_normals.pairs(simd, vector)),
                    signs: values.upper,
                }
            },
        );
    }

    /// The vector form of the sum that decides the scale search, or zero where it is not positive
    /// for sure: only what clips can gain, and nothing does unless the block's maximum does.
    #[inline(always)]
    fn gains_from_doubling<T: Lanes>(
        &self,
        tile: &Tile<T>,
        maxima: PerBlock<S>,
        scales: PerBlock<S>,
    ) -> PerBlock<S> {
        let (simd, len) = (self.writer.simd, self.format.len);
        let reciprocals = reciprocals(scales);
        let mut may_gain = [maxima[0].simd_eq(0); 2];
        for side in 0..2 {
            let largest =
                maxima[side].bitcast::<f32x16<S>>() * reciprocals[side].bitcast::<f32x16<S>>();
            may_gain[side] = self.gain(largest).simd_gt(0.0);
        }
        let reciprocals = Spread::new(reciprocals, len);
        let mut gains = [u32x16::splat(simd, 0); VECTORS];
        for block in set_blocks(may_gain, len) {
            for vector in block * len / LANES..((block + 1) * len).div_ceil(LANES) {
                let values = T::load(simd, &tile[vector]);
                let reciprocal: f32x16<S> = reciprocals.pairs(simd, vector).bitcast();
                gains[vector] = (self.gain(values.even * reciprocal)
                    + self.gain(values.odd * reciprocal))
                .to_bits();
            }
        }
        fold(
            len,
            #[inline(always)]
            |vector| gains[vector],
            #[inline(always)]
            |a, b| add(a, b),
        )
    }

    #[inline(always)]
    fn gain(&self, scaled: f32x16<S>) -> f32x16<S> {
        let grid = &self.grid;
        let fine = scaled - grid.saturate(grid.round(scaled, grid.min_normal));
        let coarse = scaled - grid.round(scaled, grid.min_normal + (1 << F32_MANTISSA_BITS));
        (fine - coarse) * (fine + coarse)
    }
}

#[inline(always)]
fn doubled_where_it_gains<S: Simd>(mut scales: PerBlock<S>, gains: PerBlock<S>) -> PerBlock<S> {
    for (scale, gain) in scales.iter_mut().zip(gains) {
        *scale = gain.bitcast::<f32x16<S>>().simd_gt(0.0).select(*scale + 1, *scale);
    }
    scales
}

/// The bits of one over each scale.
#[inline(always)]
pub(super) fn reciprocals<S: Simd>(mut scales: PerBlock<S>) -> PerBlock<S> {
    for bits in &mut scales {
        *bits = (u32x16::splat(bits.simd, 254) - *bits) << F32_MANTISSA_BITS;
    }
    scales
}
