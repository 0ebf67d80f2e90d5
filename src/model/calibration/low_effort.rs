//! Calibration at low effort: one pass of the original, smoothing, and a scale search that weighs each
//! input channel by its activity, which is the diagonal of GPTQ's Hessian.

use super::expert_samples::ExpertSamples;
use super::fisher::Fisher;
use super::fitting::Fitting;
use super::quantized::Quantized;
use super::smoothing::{Magnitudes, OUTPUT_RANGE, divided, smooth_inputs, smooth_output};
use crate::error::Result;
use crate::model::linear::{Linear, LinearOp};
use crate::model::matrix::Matrix;
use crate::model::network::split_head;
use crate::model::sublayer::Sublayer;

/// An expert with fewer tokens than this borrows the rest.
const ENOUGH_TOKENS: usize = 64;
/// The factor by which inputs may exceed the largest of so few tokens, before NVFP4 clips them.
pub const INPUT_HEADROOM: f32 = 4.0;

/// Quantizes `sublayer`, and advances the original's residual stream through it.
pub(super) fn round_sublayer(
    fitting: &mut Fitting<'_, '_>,
    sublayer: &Sublayer,
    stream: &mut Matrix,
) -> Result<()> {
    let gemm = fitting.gemm;
    let normed = sublayer.normalize(stream);
    let magnitudes = Magnitudes::of(fitting, sublayer)?;
    let scales = smooth_inputs(fitting, sublayer, &magnitudes, &normed, &[])?;
    let [input_weight_amax, output_weight_amax] =
        [magnitudes.input_amax(&scales), magnitudes.output_amax].map(|amax| amax * OUTPUT_RANGE);
    let smoothed = divided(normed.clone(), &scales);
    let inputs = InputStatistics::of(&smoothed);

    let mut sum = Matrix::zeros(normed.rows(), normed.columns());
    for (branch, routed) in sublayer.branches.iter().zip(sublayer.route(&normed, gemm)?) {
        let mut branch = fitting.network.branch(branch)?;
        let ExpertSamples { routed, .. } =
            ExpertSamples::new(&routed, normed.columns(), ENOUGH_TOKENS);
        let combined = sublayer.combine(&branch, &routed.gather(&normed), &[], gemm)?;
        routed.add_to(&mut sum, &branch.output.apply(&combined, gemm)?);

        branch.inputs.iter_mut().for_each(|linear| linear.weight.scale_rows(&scales));
        let activity = combined.row_squares(|_| 1.0);
        let scales =
            smooth_output(fitting, sublayer, &mut branch, &activity, &[], &mut Fisher::default())?;
        for linear in &mut branch.inputs {
            inputs.round(fitting, linear, input_weight_amax)?;
        }
        fitting.measure_cache(sublayer, &branch, &smoothed)?;
        InputStatistics::of(&divided(combined, &scales)).round(
            fitting,
            &mut branch.output,
            output_weight_amax,
        )?;
    }
    sublayer.finish(stream, sum);
    Ok(())
}

/// Quantizes the output head, unless it stays dense.
pub(super) fn round_head(fitting: &mut Fitting<'_, '_>, stream: &Matrix) -> Result<()> {
    let network = fitting.network;
    let hidden = network.norm(network.weights.final_norm())?.applied(stream);
    let inputs = InputStatistics::of(&hidden);
    for head in fitting.quantized_heads() {
        let amax = fitting.head_amax(&head)?;
        for part in split_head(&head) {
            inputs.round(fitting, &mut network.linear(&part)?, amax)?;
        }
    }
    Ok(())
}

/// What is kept of a projection's smoothed inputs.
struct InputStatistics {
    activity: Vec<f32>,
    amax: f32,
}

impl InputStatistics {
    fn of(inputs: &Matrix) -> Self {
        Self { activity: inputs.row_squares(|_| 1.0), amax: inputs.amax() }
    }

    fn round(
        &self,
        fitting: &mut Fitting<'_, '_>,
        linear: &mut Linear,
        weight_amax: f32,
    ) -> Result<()> {
        let treatment = fitting.treatment(&linear.stored.weight);
        if !treatment.quantizes() {
            return Ok(());
        }
        linear.rounding = treatment.input_rounding(INPUT_HEADROOM * self.amax);
        let tensor = Quantized::by_importance(
            treatment,
            weight_amax,
            &linear.weight.values,
            &self.activity,
        )?;
        fitting.record(linear, tensor)
    }
}
