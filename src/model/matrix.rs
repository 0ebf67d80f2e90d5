//! Products on the current pool, cut the same way for any number of threads.
//!
//! Activations have one column for each token, and weights one column for each output.

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatMut, MatRef, Par};
use rayon::prelude::*;

pub(super) type Matrix = Mat<f32>;

pub(super) fn product(left: MatRef<'_, f32>, right: MatRef<'_, f32>) -> Matrix {
    let mut result = Matrix::zeros(left.nrows(), right.ncols());
    add_product(result.as_mut(), left, right);
    result
}

pub(super) fn add_product(sum: MatMut<'_, f32>, left: MatRef<'_, f32>, right: MatRef<'_, f32>) {
    let add = |sum, left, right| matmul(sum, Accum::Add, left, right, 1.0, Par::Seq);
    if right.ncols() >= left.nrows() {
        let width = band_len(right.ncols());
        sum.par_col_chunks_mut(width)
            .zip(right.par_col_chunks(width))
            .for_each(|(sum, right)| add(sum, left, right));
    } else {
        let height = band_len(left.nrows());
        sum.par_row_chunks_mut(height)
            .zip(left.par_row_chunks(height))
            .for_each(|(sum, left)| add(sum, left, right));
    }
}

/// Wide enough to pay for packing the other operand, and narrow enough to share out.
fn band_len(len: usize) -> usize {
    len.div_ceil(4).next_multiple_of(48).min(512)
}

/// `inputs` times its transpose, at little more than half the cost.
pub(super) fn gram(inputs: &Matrix) -> Matrix {
    const BAND: usize = 192;
    let len = inputs.nrows();
    let mut lower = Matrix::zeros(len, len);
    lower.par_col_chunks_mut(BAND).enumerate().for_each(|(band, sum)| {
        let (start, width) = (band * BAND, sum.ncols());
        let (below, own) = (inputs.subrows(start, len - start), inputs.subrows(start, width));
        matmul(
            sum.subrows_mut(start, len - start),
            Accum::Add,
            below,
            own.transpose(),
            1.0,
            Par::Seq,
        );
    });
    Matrix::from_fn(len, len, |row, column| lower[(row.max(column), row.min(column))])
}

/// Edits each column, given its index.
pub(super) fn for_columns(matrix: &mut Matrix, edit: impl Fn(usize, &mut [f32]) + Sync) {
    matrix.par_col_iter_mut().enumerate().for_each(|(index, column)| {
        edit(index, column.try_as_col_major_mut().expect("columns are contiguous").as_slice_mut());
    });
}

/// The mean of the squares, summed in lanes so that it is vectorized.
pub(super) fn mean_square(values: &[f32]) -> f32 {
    let mut sums = [0.0; 16];
    for chunk in values.chunks(sums.len()) {
        sums.iter_mut().zip(chunk).for_each(|(sum, value)| *sum += value * value);
    }
    sums.iter().sum::<f32>() / values.len() as f32
}

/// The mean of the squares of each row.
pub(super) fn row_mean_squares(matrix: &Matrix) -> Vec<f32> {
    let mut sums = vec![0.0; matrix.nrows()];
    for column in 0..matrix.ncols() {
        sums.iter_mut()
            .zip(matrix.col_as_slice(column))
            .for_each(|(sum, value)| *sum += value * value);
    }
    sums.into_iter().map(|sum| sum / matrix.ncols() as f32).collect()
}

/// The largest value, found in lanes so that it is vectorized.
pub(super) fn largest(values: &[f32]) -> f32 {
    let mut lanes = [f32::NEG_INFINITY; 16];
    for chunk in values.chunks(lanes.len()) {
        lanes
            .iter_mut()
            .zip(chunk)
            .for_each(|(lane, &value)| *lane = if value > *lane { value } else { *lane });
    }
    lanes.into_iter().fold(f32::NEG_INFINITY, f32::max)
}

/// Turns scores into probabilities, and returns the logarithm of the sum of their exponentials.
pub(super) fn softmax(scores: &mut [f32]) -> f64 {
    let (largest, mut sums) = (largest(scores), [0.0; 16]);
    scores.iter_mut().for_each(|score| *score = exp(*score - largest));
    for chunk in scores.chunks(sums.len()) {
        sums.iter_mut().zip(chunk).for_each(|(sum, &value)| *sum += f64::from(value));
    }
    let sum: f64 = sums.iter().sum();
    let reciprocal = sum.recip() as f32;
    scores.iter_mut().for_each(|score| *score *= reciprocal);
    f64::from(largest) + sum.ln()
}

/// `e^x` without a call, so that loops over it are vectorized. `x` is held within 60 of zero,
/// since subnormal results would slow every later product and change nothing.
#[inline]
pub(super) fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves its biased exponent in the low bits.
    const SHIFT: f32 = 1.5 / f32::EPSILON + 127.0;
    let twos = x.clamp(-60.0, 60.0) * std::f32::consts::LOG2_E;
    let shifted = twos + SHIFT;
    let rest = (twos - (shifted - SHIFT)) * std::f32::consts::LN_2;
    let series = [120.0, 24.0, 6.0, 2.0, 1.0, 1.0]
        .iter()
        .fold(1.0 / 720.0, |sum, factorial| sum * rest + 1.0 / factorial);
    series * f32::from_bits(shifted.to_bits() << 23)
}
