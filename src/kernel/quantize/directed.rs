//! The SIMD quantize kernel for directed rounding, and for ties that do not go to even.
//!
//! A magnitude becomes a number of steps with 24 bits of fraction. The modes differ only in what
//! they add before that fraction is dropped.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, u16x32, u32x16};

use super::TileSteps;
use super::mx::{Mx, reciprocals};
use super::nvfp4::Nvfp4Scales;
use super::tile::{Rounded, Tile, TileWriter};
use crate::block::{BlockFormat, Encoder};
use crate::element::Rounding;
use crate::kernel::encode::{F32_EXPONENT, F32_MANTISSA_BITS, Grid};
use crate::kernel::fold::{PerBlock, Spread};
use crate::kernel::lanes::Lanes;
use crate::kernel::pack::Codes;

const FRACTION_BITS: u32 = 24;
const FRACTION: u32 = (1 << FRACTION_BITS) - 1;

pub(super) struct Directed<S: Simd> {
    writer: TileWriter<S>,
    format: BlockFormat,
    rounding: Rounding,
    grid: Grid<S>,
    mx: Mx<S>,
    nvfp4: Nvfp4Scales<S>,
}

impl<S: Simd> TileSteps<S> for Directed<S> {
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
        _: u64,
        codes: &mut Codes<S>,
    ) -> bool {
        let scales = match self.format.is_mx() {
            true => reciprocals(scales),
            false => [
                self.nvfp4.multipliers(scales[0]).to_bits(),
                self.nvfp4.multipliers(scales[1]).to_bits(),
            ],
        };
        let scales = Spread::new(scales, self.format.len);
        self.encode_by_sign(tile, &scales, codes);
        true
    }
}

impl<S: Simd> Directed<S> {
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

    #[inline(always)]
    fn encode_by_sign<T: Lanes>(&self, tile: &Tile<T>, scales: &Spread, codes: &mut Codes<S>) {
        let simd = self.writer.simd;
        let addends = [false, true].map(|negative| match self.rounding {
            Rounding::TiesAway => FRACTION / 2 + 1,
            Rounding::TiesTowardZero => FRACTION / 2,
            rounding if rounding.truncates(negative) => 0,
            _ => FRACTION,
        });
        let addends = [u32x16::splat(simd, addends[0]), u32x16::splat(simd, addends[1])];
        // What is rounded toward zero never overflows.
        let max_code = self.format.element.max_code() as u16;
        let limits =
            [false, true].map(|negative| max_code + u16::from(!self.rounding.truncates(negative)));
        let limits = [u16x32::splat(simd, limits[0]), u16x32::splat(simd, limits[1])];
        self.writer.write(
            tile,
            codes,
            #[inline(always)]
            |vector| {
                let (values, scale) = (T::load(simd, &tile[vector]), scales.pairs(simd, vector));
                let signs: i32x16<S> = values.upper.bitcast();
                let even = self.code(
                    values.even,
                    scale,
                    (signs << 16).simd_lt(0).select(addends[1], addends[0]),
                );
                let odd =
                    self.code(values.odd, scale, signs.simd_lt(0).select(addends[1], addends[0]));
                let magnitudes: u16x32<S> = (even | (odd << 16)).bitcast();
                let limit = values.upper.cast_signed().simd_lt(0).select(limits[1], limits[0]);
                Rounded { magnitudes: magnitudes.min(limit), signs: values.upper }
            },
        );
    }

    /// `scale` is the bits of a reciprocal for the MX formats, and of a divisor for NVFP4.
    #[inline(always)]
    fn code(&self, magnitudes: f32x16<S>, scale: u32x16<S>, addend: u32x16<S>) -> u32x16<S> {
        let (scale, mantissa_bits) =
            (scale.bitcast::<f32x16<S>>(), self.format.element.mantissa_bits());
        let scaled = match self.format.is_mx() {
            true => magnitudes * scale,
            false => self.grid.saturate(magnitudes / scale),
        };
        let exponent = (scaled.to_bits() & F32_EXPONENT).max(self.grid.min_normal);
        let one_step = 1.0_f32.to_bits() + ((mantissa_bits + FRACTION_BITS) << F32_MANTISSA_BITS);
        let fixed: i32x16<S> =
            (scaled.to_bits() + one_step - exponent).bitcast::<f32x16<S>>().to_int();
        let mut fixed = fixed.cast_unsigned();
        if matches!(self.rounding, Rounding::Up | Rounding::Down) {
            // However small, a value is not zero.
            fixed = fixed.max(magnitudes.to_bits().min(1));
        }
        let below = (exponent - self.grid.min_normal) >> (F32_MANTISSA_BITS - mantissa_bits);
        below + ((fixed + addend) >> FRACTION_BITS)
    }
}
