//! The Fisher matrix `G` of a projection's outputs: the curvature of the KL divergence on the side
//! that the Hessian `H` of its inputs leaves out. An error `E` of the weights costs about
//! `trace(Eᵀ G E H)`, as in YAQA. `waves` makes the errors of different outputs cancel under it.

use std::ops::Range;

use super::cholesky::Cholesky;
use crate::error::Result;
use crate::model::gemm::Gemm;
use crate::model::matrix::Matrix;
use crate::region::cut;

/// The most outputs in a block of `G`. The whole of it would take more memory than the weights.
pub const FISHER_BLOCK_LEN: usize = 768;
/// The damping of `G`, relative to its diagonal. It rests on few tokens, so only its strongest
/// directions hold for other text.
const DAMPING: f32 = 1.5;

/// The blocks on the diagonal of `G`, in any unit. There are none if it has not been measured.
#[derive(Clone, Default)]
#[doc(hidden)]
pub struct Fisher(pub Vec<Matrix>);

impl Fisher {
    /// Adds `g gᵀ / ‖g‖` for each token's gradients `g`. A few would else outweigh all others.
    pub(super) fn add(&mut self, gradients: &Matrix, gemm: Gemm<'_, '_>) -> Result<()> {
        let squares = gradients.column_mean_squares();
        let outputs = gradients.rows();
        let block_len = outputs.div_ceil(outputs.div_ceil(FISHER_BLOCK_LEN));
        for (index, rows) in cut(0..outputs, block_len).enumerate() {
            let mut tempered = gradients.select(&Vec::from_iter(rows), 0..squares.len());
            tempered.scale_columns(|token| (squares[token] + f32::MIN_POSITIVE).powf(-0.25));
            let gram = gemm.gram(&tempered)?;
            match self.0.get_mut(index) {
                Some(block) => block.add_scaled(&gram, 1.0),
                None => self.0.push(gram),
            }
        }
        Ok(())
    }

    /// Follows smoothing, which divides each output by its scale.
    pub(super) fn rescale(&mut self, mut scales: &[f32]) {
        for block in &mut self.0 {
            block.scale_rows(scales);
            block.scale_columns(|output| scales[output]);
            scales = &scales[block.rows()..];
        }
    }

    /// Each block, with the outputs that it is of.
    pub(super) fn blocks(&self) -> impl Iterator<Item = (Range<usize>, &Matrix)> {
        self.0.iter().scan(0, |end, block| {
            *end += block.rows();
            Some((*end - block.rows()..*end, block))
        })
    }
}

/// How far the `open` outputs of a block must move to offset an error of 1 in each of the `rounded`
/// ones, a column for each. `None` if the block is zero or not finite, and so tells nothing.
pub(super) fn feedback(
    block: &Matrix,
    [rounded, open]: [&[usize]; 2],
    gemm: Gemm<'_, '_>,
) -> Result<Option<Matrix>> {
    let mean = block.diagonal().sum::<f32>() / block.rows() as f32;
    let mut damped = block.select(open, open.iter().copied());
    damped.edit_columns(|at, column| column[at] += DAMPING * f32::midpoint(column[at], mean));
    let Some(cholesky) = Cholesky::new(damped, gemm)? else { return Ok(None) };
    let mut moves = block.select(open, rounded.iter().copied());
    cholesky.solve(&mut moves, gemm).map(|()| Some(moves))
}
