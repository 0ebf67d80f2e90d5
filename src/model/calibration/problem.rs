//! Fitting and rounding the projections that read one set of inputs.

use super::job::{Fitted, Job};
use super::regression::Regression;
use super::rounding::round;
use crate::error::Result;
use crate::model::inputs::InputRounding;
use crate::model::linear::Linear;
use crate::model::matrix::Matrix;
use crate::tensor::ErrorStats;

/// `H` of one set of inputs, and its factor once that is needed.
pub(super) struct Problem {
    pub moments: Matrix,
    /// What NVFP4's factor is chosen for.
    weight_amax: f32,
    /// With the block length that it is ordered for.
    regression: Option<(usize, Regression)>,
}

impl Problem {
    /// `inputs` are already multiplied by `w`.
    pub fn new(job: &Job<'_, '_>, inputs: &Matrix, weight_amax: f32) -> Result<Self> {
        Ok(Self { moments: job.multiplier.gram(inputs)?, weight_amax, regression: None })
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
        let block_len = encoder.format.len;
        let regression = match self.regression.take().filter(|(len, _)| *len == block_len) {
            Some((_, regression)) => regression,
            None => {
                let new = Regression::new(&self.moments, block_len, job.multiplier);
                job.network.weights.behind(&linear.stored.weight).blame(new)?
            }
        };
        let ideal = regression.solve(&linear.weight, shortfall, job.multiplier)?;
        let tensor = round(&ideal, &self.moments, &regression, &encoder, job.multiplier)?;
        self.regression = Some((block_len, regression));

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
