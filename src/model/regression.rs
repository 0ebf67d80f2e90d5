//! The least-squares problem behind one set of inputs, and the order in which to round for it.

use faer::Par;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::triangular_solve::{
    solve_lower_triangular_in_place, solve_upper_triangular_in_place,
};
use rayon::prelude::*;

use super::matrix::{Matrix, product};
use crate::error::{Result, error};

/// Added to the diagonal, relative to its mean. It is twenty times what GPTQ usually takes,
/// because it also keeps the fit toward the original's outputs from memorizing the text.
const DAMPING: f32 = 0.2;

/// The inputs' second moments, damped and factored, with channels in the order of rounding.
///
/// Rounding starts at the last channel, and passes each error on to those before it. So the
/// blocks, and the channels within each, are sorted to have the most active last.
pub(super) struct Regression {
    /// The channel at each position.
    pub order: Vec<usize>,
    /// The lower Cholesky factor.
    pub factor: Matrix,
}

impl Regression {
    /// Damping makes it solvable with dead channels, or with fewer tokens than channels.
    pub fn new(moments: &Matrix, block_len: usize) -> Result<Self> {
        let (len, activity) = (moments.nrows(), |channel: usize| moments[(channel, channel)]);
        let mut blocks: Vec<Vec<_>> =
            (0..len).collect::<Vec<_>>().chunks(block_len).map(<[_]>::to_vec).collect();
        blocks
            .iter_mut()
            .for_each(|block| block.sort_by(|&a, &b| activity(a).total_cmp(&activity(b))));
        let total = |block: &[usize]| block.iter().map(|&channel| activity(channel)).sum::<f32>();
        // A short block goes last, so that every block starts at a multiple of the length.
        blocks.sort_by(|a, b| b.len().cmp(&a.len()).then(total(a).total_cmp(&total(b))));
        let order = blocks.concat();

        let mean = (total(&order) / len as f32).max(f32::MIN_POSITIVE.sqrt());
        let mut scratch =
            MemBuffer::new(cholesky_in_place_scratch::<f32>(len, Par::Seq, Default::default()));
        for ridge in [1.0, 10.0, 100.0].map(|retry| retry * DAMPING * mean) {
            let damped = |row: usize, column: usize| {
                moments[(order[row], order[column])] + if row == column { ridge } else { 0.0 }
            };
            let mut factor = Matrix::from_fn(len, len, damped);
            let stack = MemStack::new(&mut scratch);
            if cholesky_in_place(
                factor.as_mut(),
                Default::default(),
                Par::Seq,
                stack,
                Default::default(),
            )
            .is_ok()
            {
                return Ok(Self { order, factor });
            }
        }
        Err(error!(NonFinite, "its inputs are NaN or infinite on the calibration text"))
    }

    /// The weights near `prior` whose outputs come closest to the targets, given the inputs'
    /// `moments` and their `correlation` with the targets. Rows are in the order of rounding.
    pub fn solve(&self, moments: &Matrix, prior: &Matrix, correlation: &Matrix) -> Matrix {
        let (explained, order) = (product(moments.as_ref(), prior.as_ref()), &self.order);
        let (rows, columns) = prior.shape();
        let mut change = Matrix::from_fn(rows, columns, |row, column| {
            correlation[(order[row], column)] - explained[(order[row], column)]
        });
        change.par_col_chunks_mut(96).for_each(|mut change| {
            solve_lower_triangular_in_place(self.factor.as_ref(), change.as_mut(), Par::Seq);
            solve_upper_triangular_in_place(self.factor.transpose(), change, Par::Seq);
        });
        Matrix::from_fn(rows, columns, |row, column| {
            prior[(order[row], column)] + change[(row, column)]
        })
    }
}
