//! The innermost loops of the product kernel: one span (32 weights) of each row of a panel, times
//! that span of each row of activations, in `f32` or by int8 dot products.

use std::hint::black_box;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i8x32, i32x16, u8x32, u8x64, u32x16};

use super::codes::{Unpacker, byte_at, float_unit, place_of};
use super::{Inputs, MAX_INPUT_ROWS, SPAN_LEN};
use crate::block::BlockFormat;
use crate::element::{E8M0, Element, Int8};
use crate::kernel::intrinsics::ByteDot;

/// The offset of E2M1's integers, which is the one worth saving an instruction for.
const LEAST_OFFSET: u32 = 16;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct FloatSpan(pub [f32; SPAN_LEN]);

/// A block of MXINT8.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(16))]
pub(crate) struct IntegerSpan {
    /// In the order of [`place_of`].
    pub(super) integers: [i8; SPAN_LEN],
    /// What cancels [`LEAST_OFFSET`] in each half of the weights, and in both.
    pub(super) half_starts: [i32; 2],
    pub(super) start: i32,
    /// The value of the integer 1.
    unit: f32,
}

impl IntegerSpan {
    pub fn new(codes: &[u8; SPAN_LEN], scale: u8) -> Self {
        let integers = std::array::from_fn(|i| codes[place_of(i)] as i8);
        let start_of = |half: &[u8]| {
            -(LEAST_OFFSET as i32) * half.iter().map(|&code| i32::from(code as i8)).sum::<i32>()
        };
        let half_starts = [&codes[..SPAN_LEN / 2], &codes[SPAN_LEN / 2..]].map(start_of);
        let unit = (E8M0::TYPE.value(scale.into()) * Int8::TYPE.epsilon()) as f32;
        // The scale of zeros is subnormal, and those are slow to multiply by.
        let unit = if scale == 0 && *codes == [0; SPAN_LEN] { 0.0 } else { unit };
        Self { integers, half_starts, start: half_starts[0] + half_starts[1], unit }
    }

    /// The values in order, exactly.
    pub fn values(&self) -> [f64; SPAN_LEN] {
        self.integers().map(|integer| f64::from(integer) * f64::from(self.unit))
    }

    pub(super) fn integers(&self) -> [i8; SPAN_LEN] {
        std::array::from_fn(|place| self.integers[byte_at(place)])
    }

    pub(super) fn unit(&self) -> f32 {
        self.unit
    }

    /// The values of dot products with its integers.
    #[inline(always)]
    pub(super) fn value<S: Simd>(&self, dots: i32x16<S>) -> f32x16<S> {
        dots.to_float::<f32x16<S>>() * self.unit
    }

    #[inline(always)]
    fn to_floats<S: Simd>(self, simd: S) -> FloatSpan {
        let bytes = u8x32::from_fn(simd, |place| byte_at(place % 16) as u8);
        let (low, high) =
            i8x32::load_array(simd, self.integers).swizzle_dyn_within_blocks(bytes).widen();
        let (low, high) = low.combine(high).widen();
        let floats: [f32x16<S>; 2] = [low.to_float(), high.to_float()];
        bytemuck::cast([*(floats[0] * self.unit), *(floats[1] * self.unit)])
    }
}

/// A span of the weights of a panel.
pub(super) struct Span<'a, S: Simd> {
    /// The span's place in the row.
    pub index: usize,
    pub words: &'a [u32x16<S>],
    /// The scales of each half of the span.
    pub scales: [&'a f32x16<S>; 2],
    /// Whether the row ends after the first half. The second is then of the next row.
    pub is_half: bool,
}

/// Evaluates `$body` with arrays of inputs and their sums: four rows at a time, whose chains of
/// instructions overlap, and then the rest one by one.
macro_rules! for_rows {
    ($inputs:ident, $sums:ident, $body:expr) => {{
        let (inputs, other_inputs) = $inputs.as_chunks::<4>();
        let (sums, other_sums) = $sums.as_chunks_mut::<4>();
        for ($inputs, $sums) in inputs.iter().zip(sums) {
            $body;
        }
        for ($inputs, $sums) in
            other_inputs.as_chunks::<1>().0.iter().zip(other_sums.as_chunks_mut::<1>().0)
        {
            $body;
        }
    }};
}

/// The arithmetic of a product: integer or float.
pub(super) trait Products<S: Simd> {
    /// Adds to the sums of each row of inputs.
    fn add(&mut self, span: Span<'_, S>, sums: &mut [f32x16<S>]);

    /// What the sums must be multiplied by.
    fn unit(&self) -> f32;
}

pub(super) struct IntegerProducts<'a, S: Simd, E> {
    codes: &'a Unpacker<S, E>,
    dot: ByteDot<S>,
    inputs: &'a [IntegerSpan],
    block_len: usize,
}

impl<'a, S: Simd, E: Element> IntegerProducts<'a, S, E> {
    #[inline(always)]
    pub fn new(codes: &'a Unpacker<S, E>, format: BlockFormat, inputs: &'a [IntegerSpan]) -> Self {
        Self { codes, dot: ByteDot::new(codes.simd), inputs, block_len: format.len }
    }

    /// Adds the products of some halves of a span, which share a scale.
    #[inline(always)]
    fn add_halves<const N: usize>(
        &self,
        weights: &[[u8x64<S>; 4]; 2],
        halves: Range<usize>,
        scale: f32x16<S>,
        inputs: &[IntegerSpan; N],
        sums: &mut [f32x16<S>; N],
    ) {
        let (simd, offset) = (self.codes.simd, Unpacker::<S, E>::OFFSET);
        let zero = i32x16::splat(simd, 0);
        let mut dots = [zero; N];
        for (dot, x) in dots.iter_mut().zip(inputs) {
            let start = if halves.len() == 2 { x.start } else { x.half_starts[halves.start] };
            *dot = i32x16::splat(simd, start) << (offset / LEAST_OFFSET).ilog2();
        }
        for half in halves {
            for (dot, x) in dots.iter_mut().zip(inputs) {
                let fours = &x.integers.as_chunks::<4>().0.as_chunks::<4>().0[half];
                match N == 1 && half == 1 {
                    // With no other row to overlap with, two short chains beat a long one.
                    true => *dot += self.dot.add(zero, &weights[half], 2 * offset, fours),
                    false => *dot = self.dot.add(*dot, &weights[half], 2 * offset, fours),
                }
            }
        }
        for row in 0..N {
            sums[row] = inputs[row].value(dots[row]).mul_add_precise(scale, sums[row]);
        }
    }
}

impl<S: Simd, E: Element> Products<S> for IntegerProducts<'_, S, E> {
    #[inline(always)]
    fn add(&mut self, span: Span<'_, S>, sums: &mut [f32x16<S>]) {
        let mut weights = [[u8x64::splat(self.codes.simd, 0); 4]; 2];
        for octet in 0..4 {
            weights[octet / 2].as_chunks_mut().0[octet % 2] =
                self.codes.integers::<true>(span.words, octet);
        }
        let inputs = &self.inputs[span.index * sums.len()..][..sums.len()];
        // Short blocks of wider elements never come here.
        if E::TYPE.bits() == 4 && self.block_len < SPAN_LEN {
            for_rows!(inputs, sums, {
                self.add_halves(&weights, 0..1, *span.scales[0], inputs, sums);
                if !span.is_half {
                    self.add_halves(&weights, 1..2, *span.scales[1], inputs, sums);
                }
            });
        } else {
            for_rows!(inputs, sums, self.add_halves(&weights, 0..2, *span.scales[0], inputs, sums));
        }
    }

    #[inline(always)]
    fn unit(&self) -> f32 {
        Unpacker::<S, E>::STEP as f32
    }
}

pub(super) struct FloatProducts<'a, S: Simd, E> {
    codes: &'a Unpacker<S, E>,
    inputs: Inputs<'a>,
    /// The span at hand, if the inputs are integers.
    widened: [FloatSpan; MAX_INPUT_ROWS],
}

impl<'a, S: Simd, E: Element> FloatProducts<'a, S, E> {
    #[inline(always)]
    pub fn new(codes: &'a Unpacker<S, E>, inputs: Inputs<'a>) -> Self {
        Self { codes, inputs, widened: Zeroable::zeroed() }
    }
}

impl<S: Simd, E: Element> Products<S> for FloatProducts<'_, S, E> {
    #[inline(always)]
    fn add(&mut self, span: Span<'_, S>, sums: &mut [f32x16<S>]) {
        let of_span = span.index * sums.len()..(span.index + 1) * sums.len();
        let inputs = match self.inputs {
            Inputs::Floats(all) => &all[of_span],
            Inputs::Integers(all) => {
                for (floats, x) in self.widened.iter_mut().zip(&all[of_span]) {
                    *floats = x.to_floats(self.codes.simd);
                }
                &self.widened[..sums.len()]
            }
        };
        for octet in 0..4 {
            if octet == 2 && span.is_half {
                return;
            }
            let weights = self.codes.floats(span.words, octet);
            for_rows!(
                inputs,
                sums,
                add_octet(&weights, octet, *span.scales[octet / 2], inputs, sums)
            );
        }
    }

    #[inline(always)]
    fn unit(&self) -> f32 {
        const { float_unit(E::TYPE) }
    }
}

#[inline(always)]
fn add_octet<S: Simd, const N: usize>(
    weights: &[f32x16<S>; 8],
    octet: usize,
    scale: f32x16<S>,
    inputs: &[FloatSpan; N],
    sums: &mut [f32x16<S>; N],
) {
    let mut dots = [weights[0]; N];
    for row in 0..N {
        dots[row] *= inputs[row].0[8 * octet];
    }
    // Where the weights outnumber the registers, an unrolled loop is rearranged to load them for
    // every row anew.
    let len = if N > 1 && S::f32s::LEN < 16 { black_box(8).min(8) } else { 8 };
    for (i, weight) in weights.iter().enumerate().take(len).skip(1) {
        for row in 0..N {
            dots[row] = weight.mul_add_precise(inputs[row].0[8 * octet + i], dots[row]);
        }
    }
    for row in 0..N {
        sums[row] = dots[row].mul_add_precise(scale, sums[row]);
    }
}
