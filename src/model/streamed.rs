//! A linear layer whose weights are read a few rows at a time while it is applied, for the small
//! batches of token-by-token sampling.
//!
//! With few tokens, reading a weight takes longer than multiplying by it. So each part is decoded,
//! used and dropped while it is still in the CPU cache.

use rayon::prelude::*;

use super::gemm::{Gemm, PANEL_LEN};
use super::linear::{Linear, LinearOp, rounded};
use super::matrix::Matrix;
use super::network::Network;
use super::weights::Projection;
use crate::error::Result;
use crate::region::cut;

/// The most tokens for which weights are streamed. One decoding step of a sampling batch fits.
const FEW_TOKENS: usize = 128;
const PART_LEN: usize = 2 * PANEL_LEN;

/// A linear layer for a batch of `tokens`: streamed for few tokens, and read whole for more.
pub(super) fn linear_op_for<'a>(
    tokens: usize,
    network: &'a Network,
    stored: &'a Projection,
) -> Result<Box<dyn LinearOp + 'a>> {
    if tokens > FEW_TOKENS {
        return Ok(Box::new(network.linear(stored)?));
    }
    Ok(Box::new(Streamed { network, stored }))
}

struct Streamed<'a> {
    network: &'a Network,
    stored: &'a Projection,
}

impl LinearOp for Streamed<'_> {
    fn inputs(&self) -> usize {
        self.stored.inputs()
    }

    fn apply(&self, inputs: &Matrix, gemm: Gemm<'_, '_>) -> Result<Matrix> {
        let parts: Vec<_> = cut(0..self.stored.outputs(), PART_LEN).collect();
        let inputs = rounded(inputs, self.network.input_rounding(self.stored)?);
        let apply = |part| {
            let part = Linear::read(&self.network.weights, &self.stored.part(part))?;
            part.apply(&inputs, gemm)
        };
        // In order, so that the same error is reported every time.
        let parts: Vec<_> = parts.into_par_iter().map(apply).collect();
        let parts = parts.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(Matrix::by_columns(self.stored.outputs(), inputs.columns(), |token, outputs| {
            for (outputs, part) in outputs.chunks_mut(PART_LEN).zip(&parts) {
                outputs.copy_from_slice(part.column(token));
            }
        }))
    }
}
