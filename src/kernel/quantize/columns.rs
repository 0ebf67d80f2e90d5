//! Choosing scales and rounding with a block in each lane, for [`crate::kernel::columns`].

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u16x32, u32x16};

use super::halves::{fp4_cells, fp4_codes};
use super::mx::Mx;
use super::nvfp4::{Nvfp4Scales, ORDINARY_GLOBAL_SCALES};
use super::tile::are_ordinary;
use crate::block::{BlockFormat, Encoder, ScaleRule};
use crate::element::{NumberType, Overflow, Rounding, Sign};
use crate::kernel::LANES;
use crate::kernel::encode::{Grid, in_both_halves};
use crate::kernel::lanes::{Lanes, UPPER_HALF};

pub(in crate::kernel) struct ColumnScales<S: Simd> {
    pub codes: u16x32<S>,
    /// For MX, what rounds under them. For NVFP4, the divisors of the even columns and
    /// of the odd.
    operands: [u32x16<S>; 2],
}

pub(in crate::kernel) fn has_column_kernel(encoder: &Encoder) -> bool {
    (encoder.rounding, encoder.overflow) == (Rounding::TiesToEven, Overflow::Saturate)
        && (encoder.format.is_mx() || encoder.rule != Some(ScaleRule::Mse))
        && ORDINARY_GLOBAL_SCALES.contains(&encoder.global_scale)
}

pub(in crate::kernel) struct ColumnEncoder<S: Simd> {
    format: BlockFormat,
    grid: Grid<S>,
    mx: Mx<S>,
    nvfp4: Nvfp4Scales<S>,
}

impl<S: Simd> ColumnEncoder<S> {
    #[inline(always)]
    pub fn new(simd: S, encoder: &Encoder) -> Self {
        Self {
            format: encoder.format,
            grid: Grid::new(simd, encoder.format.element),
            mx: Mx::new(simd, encoder),
            nvfp4: Nvfp4Scales::new(simd, encoder),
        }
    }

    #[inline(always)]
    fn takes_table<T: Lanes>(&self) -> bool {
        T::HALF == Some(NumberType::BF16) && self.format.is_mx() && self.format.element.bits() == 4
    }

    /// The scales of the blocks whose values `line` gives, unless one needs the scalar code.
    #[inline(always)]
    pub fn choose<'a, T: Lanes>(
        &self,
        line: impl Fn(usize) -> &'a [T; LANES],
    ) -> Option<ColumnScales<S>> {
        let mut keys = [u32x16::splat(self.grid.max.simd, 0); 2];
        for index in 0..self.format.len {
            T::raise(&mut keys, line(index));
        }
        let maxima = T::raised(keys);
        if !are_ordinary(maxima) {
            return None;
        }
        let (scales, operands);
        if self.format.is_mx() {
            scales = self.mx.of_columns(maxima, line);
            let [even, odd] = match self.takes_table::<T>() {
                true => [
                    self.mx.origin(NumberType::BF16, scales[0]),
                    self.mx.origin(NumberType::BF16, scales[1]),
                ],
                false => [self.mx.min_normal(scales[0]), self.mx.min_normal(scales[1])],
            };
            operands = [(even >> 16) | (odd & UPPER_HALF); 2];
        } else {
            scales = self.nvfp4.by_maxima(maxima);
            operands = [
                self.nvfp4.multipliers(scales[0]).to_bits(),
                self.nvfp4.multipliers(scales[1]).to_bits(),
            ];
        }
        Some(ColumnScales { codes: (scales[0] | (scales[1] << 16)).bitcast(), operands })
    }

    #[inline(always)]
    pub fn encode<T: Lanes>(&self, values: &[T; LANES], scales: &ColumnScales<S>) -> u16x32<S> {
        let scales = scales.operands;
        if self.takes_table::<T>() {
            let bits = u16x32::from_slice(scales[0].simd, bytemuck::cast_slice(values));
            let cells = fp4_cells(NumberType::BF16, bits, scales[0].bitcast());
            return fp4_codes(bits.simd, cells.bitcast()).bitcast::<u16x32<S>>()
                | ((bits >> 12) & 8);
        }
        let (grid, values) = (&self.grid, T::load(scales[0].simd, values));
        if !self.format.is_mx() {
            let even = grid.saturate(values.even / scales[0].bitcast::<f32x16<S>>());
            let odd = grid.saturate(values.odd / scales[1].bitcast::<f32x16<S>>());
            return grid.encode(values.with_magnitudes(even, odd), in_both_halves(grid.min_normal));
        }
        let codes = grid.encode(values, scales[0]);
        match self.format.element.sign {
            Sign::TwosComplement => {
                codes.simd_ge(0x80).select((u16x32::splat(codes.simd, 0x180) - codes) & 0xFF, codes)
            }
            _ => codes,
        }
    }
}
