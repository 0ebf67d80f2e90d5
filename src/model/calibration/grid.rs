//! The grids that GPTQ rounds to: MX and NVFP4, FP8, and ggml's types. A grid says which scales a
//! group of weights may have, and which point is nearest under one of them.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::quantized::planes_of;
use crate::block::{Encoder, ScaleRule, packing};
use crate::element::{NumberType, Overflow, Rounding};
use crate::encoding::fp8::{Fp8Format, Fp8Rows, amax};
use crate::ggml::{BlockType, Guess, Scale, Scales};

/// A weight is `step * level - min`, with the [`Scale`] of its group.
pub(super) trait Grid: Sync {
    /// The number of weights under one scale.
    fn group_len(&self) -> usize;

    /// What is fixed before a row is rounded, from its ideal weights: the scale of each super-block.
    fn block_scales(&self, row: &[f32]) -> Vec<Scale>;

    /// The scales to try for a row's `group`, with values from `low` to `high`. Their number must not
    /// depend on the arguments.
    fn candidates(
        &self,
        blocks: &[Scale],
        group: usize,
        low: f32,
        high: f32,
    ) -> impl Iterator<Item = Scale>;

    /// The nearest level.
    fn nearest(&self, value: f32) -> f32;

    /// [`nearest`](Self::nearest) in each lane.
    #[inline(always)]
    fn round<S: Simd>(&self, mut values: f32x16<S>) -> f32x16<S> {
        for lane in 0..16 {
            values[lane] = self.nearest(values[lane]);
        }
        values
    }

    /// The elements and the scales to store for rows of `row_len` that lie on the grid.
    fn pack(&self, values: &[f32], row_len: usize, scales: &Scales) -> [Vec<u8>; 2];
}

/// Evaluates an expression with a name for the [`Grid`] of a `&BlockEncoder`.
macro_rules! with_grid {
    ($encoder:expr, $grid:ident => $body:expr) => {
        match $encoder {
            BlockEncoder::Mx(encoder) => {
                let $grid = &super::grid::MxGrid::new(encoder);
                $body
            }
            BlockEncoder::Fp8(format) => {
                let $grid = &super::grid::Fp8Grid::new(*format);
                $body
            }
            BlockEncoder::Ggml(ty) => {
                let $grid = &super::grid::GgmlGrid::new(ty);
                $body
            }
        }
    };
}

pub(super) use with_grid;

/// An MX format, or NVFP4 under its global scale.
pub(super) struct MxGrid {
    encoder: Encoder,
    elements: Elements,
}

impl MxGrid {
    pub fn new(encoder: &Encoder) -> Self {
        let rule = encoder.format.is_mx().then_some(ScaleRule::Floor);
        Self {
            encoder: Encoder { rule, ..*encoder },
            elements: Elements::new(encoder.format.element),
        }
    }
}

impl Grid for MxGrid {
    fn group_len(&self) -> usize {
        self.encoder.format.len
    }

    fn block_scales(&self, _: &[f32]) -> Vec<Scale> {
        Vec::new()
    }

    /// The codes around that of the absmax scale.
    fn candidates(
        &self,
        _: &[Scale],
        _: usize,
        low: f32,
        high: f32,
    ) -> impl Iterator<Item = Scale> {
        let plain = self.encoder.choose_scale(&[high.max(-low).into()]);
        let format = self.encoder.format;
        let offsets = if format.is_mx() { -1..=1 } else { -3..=7 };
        let largest = format.scale.max_code() as u8;
        let codes =
            offsets.map(move |offset| plain.saturating_add_signed(offset).clamp(1, largest));
        codes.map(|code| Scale { step: self.encoder.multiplier(code), min: 0.0 })
    }

    #[inline(always)]
    fn nearest(&self, value: f32) -> f32 {
        self.elements.nearest(value)
    }

    fn pack(&self, values: &[f32], row_len: usize, scales: &Scales) -> [Vec<u8>; 2] {
        let Encoder { format, global_scale, .. } = self.encoder;
        let mut codes = vec![0; scales.groups.len() * format.len];
        let blocks = values.chunks(row_len).flat_map(|row| row.chunks(format.len));
        for ((codes, values), scale) in codes.chunks_mut(format.len).zip(blocks).zip(&scales.groups)
        {
            for (code, &value) in codes.iter_mut().zip(values) {
                *code = self.encoder.encode_under(scale.step, value.into(), 0);
            }
        }
        let mut elements = vec![0; scales.groups.len() * format.element_bytes()];
        packing::pack(format.element.bits(), &codes, &mut elements);
        let code_of = |scale: &Scale| {
            let unscaled = f64::from(scale.step) / f64::from(global_scale);
            format.scale.encode(unscaled, Rounding::TiesToEven, Overflow::Saturate) as u8
        };
        [elements, scales.groups.iter().map(code_of).collect()]
    }
}

/// FP8, with a scale for each row of a tile. Writing [joins](Fp8Rows::into_tiles) those.
pub(super) struct Fp8Grid {
    format: Fp8Format,
    elements: Elements,
}

impl Fp8Grid {
    pub fn new(format: Fp8Format) -> Self {
        Self { format, elements: Elements::new(NumberType::E4M3) }
    }
}

impl Grid for Fp8Grid {
    /// Any divisor of a tile's width would do. With MX's, the two share a factorization.
    fn group_len(&self) -> usize {
        32
    }

    fn block_scales(&self, row: &[f32]) -> Vec<Scale> {
        let of_run = |run| Scale { step: self.format.scale(REACH * amax(run)), min: 0.0 };
        row.chunks(self.format.tile().1).map(of_run).collect()
    }

    fn candidates(
        &self,
        blocks: &[Scale],
        group: usize,
        _: f32,
        _: f32,
    ) -> impl Iterator<Item = Scale> {
        std::iter::once(blocks[group * self.group_len() / self.format.tile().1])
    }

    #[inline(always)]
    fn nearest(&self, value: f32) -> f32 {
        self.elements.nearest(value)
    }

    fn pack(&self, values: &[f32], row_len: usize, scales: &Scales) -> [Vec<u8>; 2] {
        let steps = scales.blocks.iter().map(|scale| scale.step).collect();
        planes_of(Fp8Rows::under(self.format, values, row_len, steps))
    }
}

/// The values of an element type, for fast round-to-nearest in `f32`.
struct Elements {
    largest: f32,
    /// The smallest normal value, below which the spacing stays the same.
    smallest_binade: f32,
    /// A power of two times this is so large that adding it rounds to that binade's spacing.
    shift: f32,
}

impl Elements {
    fn new(element: NumberType) -> Self {
        let steps = f64::from(1 << element.mantissa_bits());
        let smallest_binade = (element.value(1) * steps) as f32;
        let shift = f32::EPSILON.recip() / steps as f32;
        Self { largest: element.max() as f32, smallest_binade, shift }
    }

    #[inline(always)]
    fn nearest(&self, value: f32) -> f32 {
        let magnitude = value.abs().min(self.largest);
        let binade = f32::from_bits(magnitude.to_bits() & f32::INFINITY.to_bits());
        let offset = binade.max(self.smallest_binade) * self.shift;
        (magnitude + offset - offset).copysign(value)
    }
}

/// One of ggml's types.
pub(super) struct GgmlGrid {
    ty: &'static BlockType,
    guesses: Vec<Guess>,
}

/// How far beyond its ideal weights a super-block's scale reaches, since error feedback moves them.
const REACH: f32 = 1.15;

impl GgmlGrid {
    pub fn new(ty: &'static BlockType) -> Self {
        Self { ty, guesses: ty.guesses() }
    }
}

impl Grid for GgmlGrid {
    fn group_len(&self) -> usize {
        self.ty.group_len
    }

    fn block_scales(&self, row: &[f32]) -> Vec<Scale> {
        let (lowest, highest) = self.ty.levels.ends();
        let of_block = |block: &[f32]| {
            let mut largest = Scale::default();
            for group in block.chunks(self.ty.group_len) {
                let (low, high) = bounds(group.iter().copied());
                let Scale { step, min } = self.ty.extent(low, high);
                largest = Scale { step: largest.step.max(step.abs()), min: largest.min.max(min) };
            }
            let step = REACH * largest.step / highest.max(-lowest);
            self.ty.block_scale(Scale { step, min: REACH * largest.min })
        };
        row.chunks(self.ty.block_len).map(of_block).collect()
    }

    fn candidates(
        &self,
        blocks: &[Scale],
        group: usize,
        low: f32,
        high: f32,
    ) -> impl Iterator<Item = Scale> {
        let (block, extent) = (blocks[group / self.ty.groups()], self.ty.extent(low, high));
        self.guesses.iter().map(move |guess| {
            let (step, min) = guess.apply(extent.step, extent.min);
            self.ty.snap(block, Scale { step, min })
        })
    }

    #[inline(always)]
    fn nearest(&self, value: f32) -> f32 {
        self.ty.levels.nearest(value)
    }

    #[inline(always)]
    fn round<S: Simd>(&self, values: f32x16<S>) -> f32x16<S> {
        self.ty.levels.round(values)
    }

    fn pack(&self, values: &[f32], _: usize, scales: &Scales) -> [Vec<u8>; 2] {
        [self.ty.pack(values, scales), Vec::new()]
    }
}

/// The smallest and the largest of some values and zero.
pub(super) fn bounds(values: impl Iterator<Item = f32>) -> (f32, f32) {
    values.fold((0.0, 0.0), |(low, high), value| (value.min(low), value.max(high)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::Format;

    #[test]
    fn the_grid_rounds_as_the_codec_does() {
        for element in Format::ALL.iter().map(|format| format.element_type()) {
            for value in (0..=u16::MAX)
                .map(|bits| half::f16::from_bits(bits).to_f32())
                .filter(|v| v.is_finite())
            {
                let code = element.encode(value.into(), Rounding::TiesToEven, Overflow::Saturate);
                assert_eq!(
                    Elements::new(element).nearest(value),
                    element.value(code) as f32,
                    "{value} to {element}"
                );
            }
        }
    }
}
