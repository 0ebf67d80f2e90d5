//! Dense values to blocks.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16, u8x64, u16x32, u32x16};

use super::decode::e4m3_values;
use super::encode::{F32_EXPONENT, F32_MANTISSA_BITS, Grid, in_both_halves};
use super::fold::{PerBlock, Spread, add, fold};
use super::intrinsics::prefetch;
use super::lanes::{Lanes, Pairs};
use super::pack::{Codes, pack};
use super::{Backend, LANES, TILE, TILE_BLOCKS, VECTORS, with_lanes};
use crate::block::{Encoder, NVFP4_SEARCH, ScaleRule};
use crate::element::{E2M1, E4M3, FloatSlice, Overflow, Rounding, power_of_two};

/// The block maxima, other than zero, whose scales and rounding addends are all normal `f32`s.
const ORDINARY: std::ops::Range<u32> =
    (power_of_two(-90) as f32).to_bits()..(power_of_two(100) as f32).to_bits();

/// How far ahead of the tile being encoded its successors are fetched, in bytes.
const PREFETCH_DISTANCE: usize = 4096;

type Tile<T> = [[T; LANES]; VECTORS];

impl Backend {
    /// [`Encoder::quantize`], fast.
    pub fn quantize(
        self,
        encoder: &Encoder,
        values: FloatSlice<'_>,
        position: u64,
        elements: &mut [u8],
        scales: &mut [u8],
    ) {
        let default_mode =
            (encoder.rounding, encoder.overflow) == (Rounding::TiesToEven, Overflow::Saturate);
        with_lanes!(
            self.level.filter(|_| default_mode),
            FloatSlice(values),
            level => quantize_run(level, encoder, values, elements, scales),
            encoder.quantize(values, position, elements, scales)
        );
    }
}

fn quantize_run<T: Lanes>(
    level: Level,
    encoder: &Encoder,
    values: &[T],
    elements: &mut [u8],
    scales: &mut [u8],
) {
    let (whole, rest) = values.split_at(values.len() / TILE * TILE);
    let blocks = whole.len() / encoder.format.len;
    let (elements, rest_elements) = elements.split_at_mut(blocks * encoder.format.element_bytes());
    let (scales, rest_scales) = scales.split_at_mut(blocks);
    quantize_tiles(level, encoder, whole, elements, scales);
    if !rest.is_empty() {
        let mut padded = [T::default(); TILE];
        padded[..rest.len()].copy_from_slice(rest);
        let (mut elements, mut scales) = ([0; TILE], [0; TILE_BLOCKS]);
        quantize_tiles(level, encoder, &padded, &mut elements, &mut scales);
        rest_elements.copy_from_slice(&elements[..rest_elements.len()]);
        rest_scales.copy_from_slice(&scales[..rest_scales.len()]);
    }
}

#[inline(never)]
fn quantize_tiles<T: Lanes>(
    level: Level,
    encoder: &Encoder,
    values: &[T],
    elements: &mut [u8],
    scales: &mut [u8],
) {
    let format = encoder.format;
    let blocks = TILE / format.len;
    let tiles = values.as_chunks::<LANES>().0.as_chunks::<VECTORS>().0;
    let outputs = elements
        .chunks_exact_mut(blocks * format.element_bytes())
        .zip(scales.chunks_exact_mut(blocks));
    dispatch!(level, simd => {
        let kernel = Kernel::new(simd, encoder);
        let mut codes = [u8x64::splat(simd, 0); TILE / 64];
        for (tile, (elements, scales)) in tiles.iter().zip(outputs) {
            let Some(amax) = kernel.ordinary_maxima(tile) else {
                encoder.quantize(tile.as_flattened(), 0, elements, scales);
                continue;
            };
            let [low, high] = match format.is_mx() {
                true => kernel.encode_mx(tile, amax, &mut codes),
                false => kernel.encode_nvfp4(tile, amax, &mut codes),
            };
            pack(simd, format.element, &codes, elements);
            let (low, high) = low.relaxed_narrow(high).split();
            let bytes = low.relaxed_narrow(high);
            for (scales, bytes) in scales.as_chunks_mut::<4>().0.iter_mut().zip(bytes.as_chunks().0) {
                *scales = *bytes;
            }
        }
    });
}

struct Kernel<S: Simd> {
    simd: S,
    grid: Grid<S>,
    scale_grid: Grid<S>,
    block_len: usize,
    search: bool,
    /// Added to the bits of a block's maximum, it carries into the exponent when the rule doubles.
    carry: u32,
    max_exponent: u32,
    min_exponent: i32,
    factor: f32,
}

impl<S: Simd> Kernel<S> {
    #[inline(always)]
    fn new(simd: S, encoder: &Encoder) -> Self {
        let element = encoder.format.element;
        let threshold = encoder.rule.unwrap_or(ScaleRule::Floor).threshold(element);
        Self {
            simd,
            grid: Grid::new(simd, element),
            scale_grid: Grid::new(simd, E4M3::TYPE),
            block_len: encoder.format.len,
            search: encoder.rule == Some(ScaleRule::Mse),
            carry: ((2.0 - threshold) * power_of_two(F32_MANTISSA_BITS as i32)) as u32,
            max_exponent: element.max_exponent() as u32,
            min_exponent: element.min_exponent(),
            factor: encoder.factor,
        }
    }

    /// The bits of each block's largest magnitude, unless one needs the scalar code.
    #[inline(always)]
    fn ordinary_maxima<T: Lanes>(&self, tile: &Tile<T>) -> Option<PerBlock<S>> {
        let simd = self.simd;
        let keys = fold(
            simd,
            self.block_len,
            #[inline(always)]
            |vector| T::keys(simd, &tile[vector]),
            #[inline(always)]
            |a, b| T::larger(a, b),
        );
        let [low, high] = [T::magnitudes(simd, keys[0]), T::magnitudes(simd, keys[1])];
        // Zero wraps around, and so passes.
        let tiny = (low - 1).min(high - 1).simd_lt(ORDINARY.start);
        (tiny | low.max(high).simd_ge(ORDINARY.end)).all_false().then_some([low, high])
    }

    /// Fills `codes` from each vector of the tile, and fetches later tiles meanwhile.
    #[inline(always)]
    fn encode_tile<T: Lanes>(
        &self,
        tile: &Tile<T>,
        codes: &mut Codes<S>,
        encode: impl Fn(usize, Pairs<S>) -> u16x32<S>,
    ) {
        for (index, (codes, two)) in codes.iter_mut().zip(tile.as_chunks::<2>().0).enumerate() {
            for line in (0..size_of_val(two)).step_by(64) {
                prefetch(self.simd, two, PREFETCH_DISTANCE + line);
            }
            let low = encode(2 * index, T::load(self.simd, &two[0]));
            *codes = low.relaxed_narrow(encode(2 * index + 1, T::load(self.simd, &two[1])));
        }
    }

    /// Encodes a tile of an MX format, and returns its scale codes.
    #[inline(always)]
    fn encode_mx<T: Lanes>(
        &self,
        tile: &Tile<T>,
        amax: PerBlock<S>,
        codes: &mut Codes<S>,
    ) -> PerBlock<S> {
        let mut scales = amax;
        for scale in &mut scales {
            *scale = ((*scale + self.carry) >> F32_MANTISSA_BITS).max(self.max_exponent)
                - self.max_exponent;
        }
        if self.search {
            let gains = self.gains_from_doubling(tile, scales);
            for (scale, gain) in scales.iter_mut().zip(gains) {
                *scale = gain.bitcast::<f32x16<S>>().simd_gt(0.0).select(*scale + 1, *scale);
            }
        }
        let mut min_normals = scales;
        for bits in &mut min_normals {
            let below = self.min_exponent.unsigned_abs();
            *bits = in_both_halves((bits.max(below) - below) << F32_MANTISSA_BITS);
        }
        let min_normals = Spread::new(min_normals, self.block_len);
        self.encode_tile(
            tile,
            codes,
            #[inline(always)]
            |vector, values| self.grid.encode(values, min_normals.pairs(self.simd, vector)),
        );
        scales
    }

    /// The vector form of the sum that decides `ScaleRule::Mse`.
    #[inline(always)]
    fn gains_from_doubling<T: Lanes>(&self, tile: &Tile<T>, scales: PerBlock<S>) -> PerBlock<S> {
        let mut reciprocals = scales;
        for bits in &mut reciprocals {
            *bits = (u32x16::splat(self.simd, 254) - *bits) << F32_MANTISSA_BITS;
        }
        let reciprocals = Spread::new(reciprocals, self.block_len);
        fold(
            self.simd,
            self.block_len,
            #[inline(always)]
            |vector| {
                let values = T::load(self.simd, &tile[vector]);
                let reciprocal: f32x16<S> = reciprocals.pairs(self.simd, vector).bitcast();
                (self.gain(values.even * reciprocal) + self.gain(values.odd * reciprocal)).to_bits()
            },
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

    /// Encodes a tile of NVFP4, and returns its scale codes.
    #[inline(always)]
    fn encode_nvfp4<T: Lanes>(
        &self,
        tile: &Tile<T>,
        amax: PerBlock<S>,
        codes: &mut Codes<S>,
    ) -> PerBlock<S> {
        let mut scales = amax;
        for scale in &mut scales {
            let wanted =
                scale.bitcast::<f32x16<S>>() / (const { E2M1::MAX.to_f32() } * self.factor);
            let wanted = scale.simd_eq(0).select(f32x16::splat(self.simd, 1.0), wanted);
            let wanted = self.scale_grid.saturate(wanted);
            let min_normal = in_both_halves(self.scale_grid.min_normal);
            let twice = self.scale_grid.encode(Pairs::new(wanted, wanted), min_normal);
            *scale = (twice.bitcast::<u32x16<S>>() >> 16).max(1);
        }
        if self.search {
            scales = self.search_nvfp4(tile, scales);
        }
        let multipliers = self.nvfp4_multipliers(scales);
        let min_normal = in_both_halves(self.grid.min_normal);
        self.encode_tile(
            tile,
            codes,
            #[inline(always)]
            |vector, values| {
                let multiplier: f32x16<S> = multipliers.pairs(self.simd, vector).bitcast();
                let even = self.grid.saturate(values.even / multiplier);
                let odd = self.grid.saturate(values.odd / multiplier);
                self.grid.encode(values.with_magnitudes(even, odd), min_normal)
            },
        );
        scales
    }

    #[inline(always)]
    fn nvfp4_multipliers(&self, mut scales: PerBlock<S>) -> Spread {
        for scale in &mut scales {
            *scale = (e4m3_values(self.simd, *scale) * self.factor).to_bits();
        }
        Spread::new(scales, self.block_len)
    }

    /// The scale codes with the least squared error; among equals, the first that was tried.
    #[inline(always)]
    fn search_nvfp4<T: Lanes>(&self, tile: &Tile<T>, defaults: PerBlock<S>) -> PerBlock<S> {
        let mut best = defaults;
        let mut least = [u32x16::splat(self.simd, F32_EXPONENT); 2];
        for offset in [0].into_iter().chain(NVFP4_SEARCH.filter(|&offset| offset != 0)) {
            let mut scales = defaults;
            for scale in &mut scales {
                let largest = const { E4M3::MAX.to_bits() as i32 };
                *scale = (scale.cast_signed() + offset).clamp(1, largest).cast_unsigned();
            }
            let multipliers = self.nvfp4_multipliers(scales);
            let sums = fold(
                self.simd,
                self.block_len,
                #[inline(always)]
                |vector| {
                    let values = T::load(self.simd, &tile[vector]);
                    let multiplier: f32x16<S> = multipliers.pairs(self.simd, vector).bitcast();
                    let even = self.grid.error(values.even / multiplier);
                    let odd = self.grid.error(values.odd / multiplier);
                    (even * even + odd * odd).to_bits()
                },
                #[inline(always)]
                |a, b| add(a, b),
            );
            for half in 0..2 {
                let scale = e4m3_values(self.simd, scales[half]);
                let error = (sums[half].bitcast::<f32x16<S>>() * (scale * scale)).to_bits();
                best[half] = error.simd_lt(least[half]).select(scales[half], best[half]);
                least[half] = error.min(least[half]);
            }
        }
        best
    }
}
