//! How much the predictions will suffer from the errors that calibration leaves in each weight.
//!
//! Rounding leaves an error in proportion to the mean square `m` of a weight's block. GPTQ makes up
//! for all of it that the later channels can, which leaves channel `j` with its *residual activity*
//! `a`. With the [slopes](crate::model::backward)
//! `g` of output `i`, an error of relative power `ε` then costs each token
//!
//! ```text
//! KL ≈ ε / 2  Σ mean(g²)ᵢ mᵢⱼ aⱼ
//! ```
//!
//! `H` weighs each token by its slopes, so that the huge inputs of a token that hardly matters
//! count for little.

use super::balance::channel_scales;
use super::regression::Regression;
use crate::error::Result;
use crate::model::backward::{Backward, Visit};
use crate::model::linear::Linear;
use crate::model::matrix::Matrix;
use crate::model::vectors::{add_scaled, dot, mean_square};

const BLOCK_LEN: usize = 32;

/// The factor of `ε` for each tensor of the source. The model must have a head.
pub(super) fn measure(pass: &Backward<'_, '_>, tokens: &[u32]) -> Result<Vec<f64>> {
    let (network, weights) = (pass.network, &pass.network.weights);
    pass.multiplier.monitor.start("measuring", 3 * network.layers().len() as u64)?;
    let mut losses = vec![0.0; weights.checkpoint.tensors().len()];
    let embedded = network.embed(tokens)?;
    let trace = pass.trace(embedded.clone())?;

    let mut head = Exposure::new(trace.hidden.rows());
    let mut token_squares = vec![0.0; tokens.len()];
    let unscaled = vec![1.0; trace.hidden.rows()];
    let slopes = pass.pull_back_head(&network.head_parts()?, &trace.hidden, |part, slopes| {
        head.add(part, slopes, &unscaled);
        add_scaled(&mut token_squares, &column_squares(slopes), 1.0);
    })?;
    let activity = residual_activity(pass, trace.hidden.clone(), &token_squares)?;
    losses[weights.head()?.weight.tensor()] += head.loss(&activity);

    let slopes = pass.run(trace, slopes, &mut |visit| add_losses(pass, &visit, &mut losses))?;
    let of_lookup = |token| {
        let slopes = slopes.column(token);
        f64::from(dot(slopes, slopes) * mean_square(embedded.column(token)))
    };
    losses[weights.embedding().weight.tensor()] += (0..tokens.len()).map(of_lookup).sum::<f64>();
    Ok(losses.into_iter().map(|loss| loss / (2.0 * tokens.len() as f64)).collect())
}

fn add_losses(pass: &Backward<'_, '_>, visit: &Visit<'_>, losses: &mut [f64]) -> Result<()> {
    let &Visit { linears, inputs, slopes } = visit;
    let mut weight_squares = vec![0.0; inputs.rows()];
    for linear in linears {
        add_scaled(&mut weight_squares, &linear.weight.row_squares(|_| 1.0), 1.0);
    }
    let scales = channel_scales(&inputs.row_squares(|_| 1.0), &weight_squares, false);
    let mut balanced = inputs.clone();
    balanced.scale_rows(&scales.iter().map(|scale| scale.recip()).collect::<Vec<_>>());

    for (linear, slopes) in linears.iter().zip(slopes) {
        let activity = residual_activity(pass, balanced.clone(), &column_squares(slopes));
        let activity = pass.network.weights.behind(&linear.stored.weight).blame(activity)?;
        let mut exposure = Exposure::new(inputs.rows());
        exposure.add(linear, slopes, &scales);
        losses[linear.stored.weight.tensor()] += exposure.loss(&activity);
    }
    Ok(())
}

/// For each block of inputs, the sum over the outputs of `Σ g²` times `m`.
struct Exposure(Vec<f64>);

impl Exposure {
    fn new(inputs: usize) -> Self {
        Self(vec![0.0; inputs.div_ceil(BLOCK_LEN)])
    }

    /// `scales` are what each channel's weights will be multiplied by.
    fn add(&mut self, linear: &Linear, slopes: &Matrix, scales: &[f32]) {
        let of_outputs = slopes.row_squares(|_| 1.0);
        let mut squares = linear.weight.row_squares(|output| of_outputs[output].sqrt());
        squares.iter_mut().zip(scales).for_each(|(square, scale)| *square *= scale * scale);
        for (sum, block) in self.0.iter_mut().zip(squares.chunks(BLOCK_LEN)) {
            *sum += f64::from(block.iter().sum::<f32>()) / block.len() as f64;
        }
    }

    fn loss(&self, activity: &[f32]) -> f64 {
        let blocks = activity.chunks(BLOCK_LEN).map(|block| f64::from(block.iter().sum::<f32>()));
        blocks.zip(&self.0).map(|(activity, exposure)| activity * exposure).sum()
    }
}

/// `a` of each channel, with tokens weighted by their share of `token_squares`.
fn residual_activity(
    pass: &Backward<'_, '_>,
    mut inputs: Matrix,
    token_squares: &[f32],
) -> Result<Vec<f32>> {
    let total = token_squares.iter().sum::<f32>().max(f32::MIN_POSITIVE);
    inputs.scale_columns(|token| (token_squares[token] / total).sqrt());
    let regression = Regression::new(&pass.multiplier.gram(&inputs)?, BLOCK_LEN, pass.multiplier)?;
    regression.residual_activity(pass.multiplier)
}

fn column_squares(matrix: &Matrix) -> Vec<f32> {
    matrix.column_mean_squares().into_iter().map(|mean| mean * matrix.rows() as f32).collect()
}
