//! Arithmetic on slices, written so that it is vectorized. Every instruction set gives the same bits.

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
    Backend::current().vectorized(
        #[inline(always)]
        || inlined_dot(left, right),
    )
}

/// For loops that are vectorized as a whole.
#[inline(always)]
pub(super) fn inlined_dot(left: &[f32], right: &[f32]) -> f32 {
    total(fold_lanes(left, right, 0.0, |sum, left, right| sum + left * right))
}

/// What [`exponentiate`] did.
#[derive(Clone, Copy)]
pub(super) struct Exponentials {
    pub largest: f32,
    /// Of the results.
    pub sum: f32,
}

/// Replaces each score by the exponential of what it has less than the largest.
pub(super) fn exponentiate(scores: &mut [f32]) -> Exponentials {
    Backend::current().vectorized(
        #[inline(always)]
        || {
            let larger = |a: f32, b: f32| if b > a { b } else { a };
            let lanes = fold_lanes(scores, scores, f32::MIN, |lane, score, _| larger(lane, score));
            let largest = lanes.into_iter().fold(f32::MIN, larger);
            for score in scores.iter_mut() {
                *score = exp(*score - largest);
            }
            let sum = total(fold_lanes(scores, scores, 0.0, |sum, value, _| sum + value));
            Exponentials { largest, sum }
        },
    )
}

/// Turns scores into probabilities. A `sink` is one more score, whose own is dropped.
pub(super) fn softmax(scores: &mut [f32], sink: Option<f32>) {
    let Exponentials { largest, sum } = exponentiate(scores);
    let reciprocal = (sum + sink.map_or(0.0, |sink| exp(sink - largest))).recip();
    scores.iter_mut().for_each(|score| *score *= reciprocal);
}

/// Bends values so that they stay within `cap` of zero.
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

/// `e^x` without a call. `x` is held within 60 of zero, since subnormal results would slow every
/// later product and change nothing.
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

/// By halves, so that the additions need not wait for each other.
#[inline(always)]
fn total(mut lanes: [f32; LANES]) -> f32 {
    for half in [16, 8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] += lanes[lane + half];
        }
    }
    lanes[0]
}

#[inline(always)]
fn fold_lanes(
    left: &[f32],
    right: &[f32],
    start: f32,
    step: impl Fn(f32, f32, f32) -> f32,
) -> [f32; LANES] {
    let mut lanes = [start; LANES];
    let [(left, left_rest), (right, right_rest)] = [left, right].map(<[_]>::as_chunks::<LANES>);
    for (left, right) in left.iter().zip(right) {
        for lane in 0..LANES {
            lanes[lane] = step(lanes[lane], left[lane], right[lane]);
        }
    }
    for ((lane, &left), &right) in lanes.iter_mut().zip(left_rest).zip(right_rest) {
        *lane = step(*lane, left, right);
    }
    lanes
}
