//! Vectorized arithmetic on `f32` slices for the forward and backward passes: dot products,
//! softmax, sigmoid and soft-capping. Every instruction set gives the same bits.

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16};

use crate::kernel::Backend;

/// Sums are taken in this many lanes.
const LANES: usize = 32;

#[inline(always)]
pub(super) fn add_scaled(sums: &mut [f32], values: &[f32], scale: f32) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += scale * value);
}

pub(super) fn mean_square(values: &[f32]) -> f32 {
    dot(values, values) / values.len() as f32
}

pub(super) fn dot(left: &[f32], right: &[f32]) -> f32 {
    let mut sum = [0.0];
    add_dots(&mut sum, &[left], right);
    sum[0]
}

/// Adds to each sum the dot product of its row with `vector`.
pub(super) fn add_dots(sums: &mut [f32], rows: &[&[f32]], vector: &[f32]) {
    let (whole, rest) = vector.as_chunks::<LANES>();
    // Left to the compiler, short rows are multiplied one value at a time.
    dispatch!(Backend::current().vector_level(), simd => {
        for (sum, row) in sums.iter_mut().zip(rows) {
            let (row, row_rest) = row.as_chunks::<LANES>();
            let mut accumulators = [f32x16::splat(simd, 0.0); 2];
            for (left, right) in row.iter().zip(whole) {
                for (accumulator, start) in accumulators.iter_mut().zip([0, LANES / 2]) {
                    *accumulator += f32x16::from_slice(simd, &left[start..][..LANES / 2])
                        * f32x16::from_slice(simd, &right[start..][..LANES / 2]);
                }
            }
            let mut lanes: [f32; LANES] = bytemuck::cast([*accumulators[0], *accumulators[1]]);
            for ((lane, left), right) in lanes.iter_mut().zip(row_rest).zip(rest) {
                *lane += left * right;
            }
            *sum += horizontal_sum(simd, &lanes);
        }
    });
}

/// The softmax statistics that [`exponentiate`] returns.
#[derive(Clone, Copy)]
pub(super) struct Exponentials {
    pub largest: f32,
    /// The sum of `exp(score - largest)`.
    pub sum: f32,
}

/// Replaces each score by `exp(score - largest)`.
pub(super) fn exponentiate(scores: &mut [f32]) -> Exponentials {
    dispatch!(Backend::current().vector_level(), simd => {
        let larger = |a: f32, b: f32| if b > a { b } else { a };
        let largest = fold_lanes(scores, f32::MIN, larger).into_iter().fold(f32::MIN, larger);
        for score in scores.iter_mut() {
            *score = exp(*score - largest);
        }
        let sum = horizontal_sum(simd, &fold_lanes(scores, 0.0, |sum, value| sum + value));
        Exponentials { largest, sum }
    })
}

/// Turns scores into probabilities. An attention `sink` is a score only in the denominator.
pub(super) fn softmax(scores: &mut [f32], sink: Option<f32>) {
    let Exponentials { largest, sum } = exponentiate(scores);
    let reciprocal = (sum + sink.map_or(0.0, |sink| exp(sink - largest))).recip();
    scores.iter_mut().for_each(|score| *score *= reciprocal);
}

/// Soft-capping, as in Gemma 2: `cap * tanh(value / cap)`.
pub(super) fn soft_cap(values: &mut [f32], cap: f32) {
    Backend::current().vectorized(
        #[inline(always)]
        || {
            for value in values {
                *value = cap * (2.0 * sigmoid(*value * (2.0 / cap)) - 1.0);
            }
        },
    );
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// `e^x` without a libm call. `x` is clamped to ±60, since subnormal results would slow every later
/// product and change nothing.
#[inline(always)]
fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves its biased exponent in the low bits.
    const SHIFT: f32 = 1.5 / f32::EPSILON + 127.0;
    let twos = x.clamp(-60.0, 60.0) * std::f32::consts::LOG2_E;
    let shifted = twos + SHIFT;
    let rest = (twos - (shifted - SHIFT)) * std::f32::consts::LN_2;
    let mut series = 1.0 / 720.0;
    for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * rest + 1.0 / factorial;
    }
    series * f32::from_bits(shifted.to_bits() << 23)
}

/// Sums the lanes pairwise, so that the additions need not wait for each other.
#[inline(always)]
fn horizontal_sum<S: Simd>(simd: S, lanes: &[f32; LANES]) -> f32 {
    let (low, high) = lanes.split_at(LANES / 2);
    let (low, high) = (f32x16::from_slice(simd, low) + f32x16::from_slice(simd, high)).split();
    let (low, high) = (low + high).split();
    let [a, b, c, d] = *(low + high);
    (a + c) + (b + d)
}

#[inline(always)]
fn fold_lanes(values: &[f32], start: f32, step: impl Fn(f32, f32) -> f32) -> [f32; LANES] {
    let mut lanes = [start; LANES];
    let (whole, rest) = values.as_chunks::<LANES>();
    for values in whole {
        for lane in 0..LANES {
            lanes[lane] = step(lanes[lane], values[lane]);
        }
    }
    for (lane, &value) in lanes.iter_mut().zip(rest) {
        *lane = step(*lane, value);
    }
    lanes
}
