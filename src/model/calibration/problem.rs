//! Fitting and rounding the projections that read one set of inputs.

use super::job::{Fitted, Job};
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
    pub fn new(job: &Job<'_, '_>, inputs: &Matrix, weight_amax: f32) -> Result<Self> {
        Ok(Self { solver: Solver::of_matrix(job.multiplier.gram(inputs)?), weight_amax })
    }

    /// Replaces the weights by quantized ones, if they are to be.
    pub fn solve(
        &mut self,
        job: &mut Job<'_, '_>,
        linear: &mut Linear,
        shortfall: &Matrix,
    ) -> Result<()> {
        let Some(quantizer) = job.quantizer(&linear.stored) else { return Ok(()) };
        let encoder = quantizer.encoder(|| self.weight_amax)?;
        let tensor = self.solver.solve(&encoder, &linear.weight, shortfall, job.multiplier);
        let tensor = job.network.weights.behind(&linear.stored.weight).blame(tensor)?;

        let (decoded, _) = tensor.dequantize::<f32>().into_raw_vec_and_offset();
        let error = ErrorStats::of_slices(&linear.weight.values, &decoded);
        linear.weight.values = decoded;
        let input_factor = linear.rounding.and_then(InputRounding::factor);
        job.made.fitted.push(Fitted {
            runs: linear.stored.weight.runs(),
            tensor,
            error,
            input_factor,
        });
        Ok(())
    }
}
