//! Fitting the projections that read a norm's output, toward what they give in the original.

use super::fitting::Fitting;
use super::problem::Problem;
use crate::error::Result;
use crate::model::linear::{Linear, rounded};
use crate::model::matrix::Matrix;
use crate::model::weights::Projection;

/// What the projections read in each model, with a column for each token.
pub(super) struct Readings<'a> {
    pub original: &'a Matrix,
    /// What brings each channel of the original under the quantized model's norm.
    pub reciprocals: &'a [f32],
    pub quantized: &'a Matrix,
    /// What the errors of each token are multiplied by.
    pub weights: &'a [f32],
    /// The largest magnitude that the quantized model reads.
    pub amax: f32,
}

pub(super) struct Readers {
    problem: Problem,
    /// The correlation of the quantized model's inputs with what they lack of the original's.
    cross: Matrix,
    input_amax: f32,
}

impl Readers {
    /// The inputs are taken to be rounded as those of `first` are.
    pub fn new(
        fitting: &Fitting<'_, '_>,
        first: &Projection,
        inputs: &Readings<'_>,
        weight_amax: f32,
    ) -> Result<Self> {
        let &Readings { original, reciprocals, quantized, weights, amax } = inputs;
        let mut inputs = rounded(quantized, fitting.input_rounding(first, amax)).into_owned();
        let gaps = Matrix::by_columns(inputs.rows(), inputs.columns(), |token, gaps| {
            let each = original.column(token).iter().zip(reciprocals).zip(inputs.column(token));
            for (gap, ((original, reciprocal), own)) in gaps.iter_mut().zip(each) {
                *gap = weights[token] * (original * reciprocal - own);
            }
        });
        inputs.scale_columns(|token| weights[token]);
        let cross = fitting.multiplier.product(inputs.view(), gaps.view().t())?;
        Ok(Self { problem: Problem::new(fitting, &inputs, weight_amax)?, cross, input_amax: amax })
    }

    /// Replaces the weights by quantized ones, if they are to be.
    pub fn fit(&mut self, fitting: &mut Fitting<'_, '_>, linear: &mut Linear) -> Result<()> {
        linear.rounding = fitting.input_rounding(&linear.stored, self.input_amax);
        let shortfall = fitting.multiplier.product(self.cross.view(), linear.weight.view())?;
        self.problem.solve(fitting, linear, &shortfall)
    }
}
