//! Fitting and rounding the projections that read one set of inputs.

use super::fitting::{Fitted, Fitting};
use super::solver::Solver;
use crate::error::Result;
use crate::model::inputs::InputRounding;
use crate::model::linear::Linear;
use crate::model::matrix::Matrix;
use crate::tensor::ErrorStats;

pub(super) struct Problem {
    pub solver: Solver,
    /// What NVFP4's factor is chosen for.
    weight_amax: f32,
}

impl Problem {
    /// `inputs` are already multiplied by `w`.
    pub fn new(fitting: &Fitting<'_, '_>, inputs: &Matrix, weight_amax: f32) -> Result<Self> {
        Ok(Self { solver: Solver::of_matrix(fitting.multiplier.gram(inputs)?), weight_amax })
    }

    /// Replaces the weights by quantized ones, if they are to be.
    pub fn solve(
        &mut self,
        fitting: &mut Fitting<'_, '_>,
        linear: &mut Linear,
        shortfall: &Matrix,
    ) -> Result<()> {
        let Some(quantizer) = fitting.quantizer(&linear.stored) else { return Ok(()) };
        let encoder = quantizer.encoder(|| self.weight_amax)?;
        let tensor = self.solver.solve(&encoder, &linear.weight, shortfall, fitting.multiplier);
        let tensor = fitting.network.weights.behind(&linear.stored.weight).blame(tensor)?;

        let (decoded, _) = tensor.dequantize::<f32>().into_raw_vec_and_offset();
        let error = ErrorStats::of_slices(&linear.weight.values, &decoded);
        linear.weight.values = decoded;
        let input_factor = linear.rounding.and_then(InputRounding::factor);
        fitting.made.fitted.push(Fitted {
            runs: linear.stored.weight.runs(),
            tensor,
            error,
            input_factor,
        });
        Ok(())
    }
}
