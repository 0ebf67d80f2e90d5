//! A projection whose weights are read while it is applied, a part at a time.
//!
//! With few tokens, getting at a weight takes longer than using it. A part is decoded, used and
//! dropped without leaving the cache.

use rayon::prelude::*;

use super::layer::Branch;
use super::linear::Map;
use super::matrix::Matrix;
use super::network::Network;
use super::product::{Multiplier, PANEL_LEN};
use super::weights::Projection;
use crate::error::Result;
use crate::tensor::window::cut;

/// The most that it is quicker for.
pub(super) const FEW_TOKENS: usize = 128;
const PART_LEN: usize = 2 * PANEL_LEN;

pub(super) struct Streamed<'a> {
    pub network: &'a Network<'a>,
    pub stored: &'a Projection,
}

impl<'a> Streamed<'a> {
    pub fn branch(network: &'a Network<'a>, stored: &'a Branch<Projection>) -> Branch<Self> {
        let new = |stored| Self { network, stored };
        Branch { inputs: stored.inputs.iter().map(new).collect(), output: new(&stored.output) }
    }
}

impl Map for Streamed<'_> {
    fn inputs(&self) -> usize {
        self.stored.inputs()
    }

    fn apply(&self, inputs: &Matrix, multiplier: Multiplier<'_, '_>) -> Result<Matrix> {
        let parts: Vec<_> = cut(0..self.stored.outputs(), PART_LEN).collect();
        let apply = |part| self.network.linear(&self.stored.part(part))?.apply(inputs, multiplier);
        // In order, so that the same fault is reported every time.
        let parts: Vec<_> = parts.into_par_iter().map(apply).collect();
        let parts = parts.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(Matrix::by_columns(self.stored.outputs(), inputs.columns(), |token, outputs| {
            for (outputs, part) in outputs.chunks_mut(PART_LEN).zip(&parts) {
                outputs.copy_from_slice(part.column(token));
            }
        }))
    }
}
