//! The SIMD quantize kernel for stochastic rounding.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x16};

use super::TileSteps;
use super::mx::Mx;
use super::nvfp4::Nvfp4Scales;
use super::tile::{Rounded, Tile, TileWriter};
use crate::block::{BlockFormat, Encoder};
use crate::element::{NOISE_ROUNDS, NOISE_STEP, Rounding, noise_source};
use crate::kernel::encode::{Grid, in_both_halves};
use crate::kernel::fold::{PerBlock, Spread};
use crate::kernel::lanes::Lanes;
use crate::kernel::pack::Codes;
use crate::kernel::{LANES, TILE, VECTORS};

pub(super) struct Stochastic<S: Simd> {
    writer: TileWriter<S>,
    format: BlockFormat,
    rounding: Rounding,
    grid: Grid<S>,
    mx: Mx<S>,
    nvfp4: Nvfp4Scales<S>,
}

impl<S: Simd> Stochastic<S> {
    #[inline(always)]
    pub fn new(simd: S, encoder: &Encoder) -> Self {
        Self {
            writer: TileWriter::new(simd, encoder),
            format: encoder.format,
            rounding: encoder.rounding,
            grid: Grid::new(simd, encoder.format.element),
            mx: Mx::new(simd, encoder),
            nvfp4: Nvfp4Scales::new(simd, encoder),
        }
    }
}

impl<S: Simd> TileSteps<S> for Stochastic<S> {
    #[inline(always)]
    fn scales<T: Lanes>(&self, tile: &Tile<T>, maxima: PerBlock<S>) -> PerBlock<S> {
        match self.format.is_mx() {
            true => self.mx.scales(tile, maxima),
            false => self.nvfp4.choose(tile, maxima),
        }
    }

    #[inline(always)]
    fn encode<T: Lanes>(
        &self,
        tile: &Tile<T>,
        scales: PerBlock<S>,
        position: u64,
        codes: &mut Codes<S>,
    ) -> bool {
        let (simd, grid) = (self.writer.simd, &self.grid);
        let Some(noise) = tile_noise(simd, self.rounding.at(position)) else { return false };
        if self.format.is_mx() {
            let min_normals = self.mx.min_normals(scales);
            self.writer.write(
                tile,
                codes,
                #[inline(always)]
                |vector| {
                    let values = T::load(simd, &tile[vector]);
                    let magnitudes =
                        grid.dithered(values, min_normals.pairs(simd, vector), noise[vector]);
                    Rounded { magnitudes, signs: values.upper }
                },
            );
            return true;
        }
        let divisors = [
            self.nvfp4.multipliers(scales[0]).to_bits(),
            self.nvfp4.multipliers(scales[1]).to_bits(),
        ];
        let divisors = Spread::new(divisors, self.format.len);
        self.writer.write(
            tile,
            codes,
            #[inline(always)]
            |vector| {
                let values = T::load(simd, &tile[vector]);
                let divisor: f32x16<S> = divisors.pairs(simd, vector).bitcast();
                let scaled = values.with_magnitudes(
                    grid.saturate(values.even / divisor),
                    grid.saturate(values.odd / divisor),
                );
                let magnitudes =
                    grid.dithered(scaled, in_both_halves(grid.min_normal), noise[vector]);
                Rounded { magnitudes, signs: values.upper }
            },
        );
        true
    }
}

/// The scalar code's noise, unless the tile starts within a hash or spans two keys.
#[inline(always)]
fn tile_noise<S: Simd>(simd: S, first: Rounding) -> Option<[u32x16<S>; VECTORS]> {
    let Rounding::Stochastic { seed: counter } = first else { return None };
    let (key, count) = noise_source(counter);
    count.checked_add(TILE as u32 / 2).filter(|_| counter % 2 == 0)?;
    let mut steps = u32x16::from_fn(simd, |pair| (pair as u32).wrapping_mul(NOISE_STEP))
        + count.wrapping_mul(NOISE_STEP);
    let mut noise = [steps; VECTORS];
    for bits in &mut noise {
        *bits = steps ^ (steps >> 16) ^ key;
        for (multiplier, shift) in NOISE_ROUNDS {
            *bits *= multiplier;
            *bits ^= *bits >> shift;
        }
        steps += NOISE_STEP.wrapping_mul(LANES as u32 / 2);
    }
    Some(noise)
}
