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

/// Turns scores into probabilities, and returns the logarithm of the sum of their exponentials.
pub(super) fn softmax(scores: &mut [f32]) -> f64 {
    let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    // Subnormal results would slow every later product, and change nothing.
    scores.iter_mut().for_each(|score| *score = (*score - largest).clamp(-60.0, 0.0).exp());
    let sum: f64 = scores.chunks(64).map(|chunk| f64::from(chunk.iter().sum::<f32>())).sum();
    scores.iter_mut().for_each(|score| *score /= sum as f32);
    f64::from(largest) + sum.ln()
}
