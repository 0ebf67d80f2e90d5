//! Back through half a layer: its norms, its branches and its routers.

use std::slice;

use super::{Backward, Visit, Visitor};
use crate::error::Result;
use crate::model::linear::{Linear, Map};
use crate::model::matrix::Matrix;
use crate::model::routing::{Router, Share};
use crate::model::sublayer::{Branch, Combination, Half};
use crate::model::vectors::{add_scaled, dot, softmax};

/// The step of a difference quotient, relative to the value that it is taken at.
const STEP: f32 = 1.0 / 4096.0;

/// What went into one branch of a half.
struct BranchInputs<'a> {
    half: &'a Half,
    /// That of the half, among all.
    number: usize,
    share: &'a Share,
    inputs: &'a Matrix,
}

impl Backward<'_, '_> {
    /// Turns the slopes of the stream that leaves a half into those of the `stream` that enters it.
    pub(super) fn pull_back_half(
        &self,
        half: &Half,
        number: usize,
        stream: &Matrix,
        slopes: &mut Matrix,
        visit: Visitor<'_>,
    ) -> Result<()> {
        let normed = half.normalize(stream);
        let mut of_sum = slopes.clone();
        of_sum.scale_columns(|_| half.residual_scale);
        if let Some(norm) = &half.output_norm {
            let sum = self.network.sum_of_branches(half, &normed, &[], self.multiplier)?;
            norm.pull_back_all(&sum, &mut of_sum);
        }

        let shares = half.route(&normed, self.multiplier)?;
        let mut of_normed = Matrix::zeros(normed.rows(), normed.columns());
        // The slopes of the gains' logarithms, with a row for each branch.
        let mut of_gains = Matrix::zeros(shares.len(), normed.columns());
        for (index, share) in shares.iter().enumerate().filter(|(_, own)| !own.tokens.is_empty()) {
            let inputs = BranchInputs { half, number, share, inputs: &share.gather(&normed) };
            let branch = self.network.branch(&half.branches[index])?;
            let own = self.pull_back_branch(&branch, &inputs, &of_sum, &mut of_normed, visit)?;
            for (&token, slope) in share.tokens.iter().zip(own) {
                of_gains.values[token * shares.len() + index] = slope;
            }
        }

        if let Some(router) = &half.router {
            of_normed.add_scaled(&self.pull_back_router(router, &normed, &shares, &of_gains)?, 1.0);
        }
        if let Some((router, share)) = half.shared_router.as_ref().zip(shares.last()) {
            pull_back_shared_router(router, share, &of_gains, &mut of_normed);
        }
        if let Some(norm) = &half.norm {
            norm.pull_back_all(stream, &mut of_normed);
        }
        slopes.add_scaled(&of_normed, 1.0);
        self.multiplier.monitor.advance(1)
    }

    /// Adds to the slopes of what the half reads, and returns those of the gains' logarithms.
    fn pull_back_branch(
        &self,
        branch: &Branch<Linear>,
        &BranchInputs { half, number, share, inputs }: &BranchInputs<'_>,
        of_sum: &Matrix,
        of_normed: &mut Matrix,
        visit: Visitor<'_>,
    ) -> Result<Vec<f32>> {
        let tokens = &share.tokens[..];
        let projected = branch.inputs.iter().map(|own| own.apply(inputs, self.multiplier));
        let projected = projected.collect::<Result<Vec<_>>>()?;
        let mut combined = Matrix::zeros(branch.output.inputs(), inputs.columns());
        half.combination.apply(projected.clone(), &[], &mut combined.values);

        let mut of_outputs = share.gather(of_sum).into_owned();
        of_outputs.scale_columns(|token| share.gains[token]);
        let linears = slice::from_ref(&branch.output);
        let slopes = slice::from_ref(&of_outputs);
        visit(Visit { linears, inputs: &combined, slopes, tokens, reading_half: None })?;
        let of_combined = self.pull_back_linear(&branch.output, &of_outputs)?;

        let slopes = &half.combination.pull_back(projected, &of_combined);
        visit(Visit {
            linears: &branch.inputs,
            inputs,
            slopes,
            tokens,
            reading_half: Some(number),
        })?;
        let without_gains = Share { gains: vec![1.0; inputs.columns()], ..share.clone() };
        for (linear, slopes) in branch.inputs.iter().zip(slopes) {
            without_gains.add_to(of_normed, &self.pull_back_linear(linear, slopes)?);
        }

        let of_gain = |token: usize| {
            let of_bias = branch.output.bias.iter().map(|bias| dot(bias, of_outputs.column(token)));
            dot(combined.column(token), of_combined.column(token)) + of_bias.sum::<f32>()
        };
        Ok((0..tokens.len()).map(of_gain).collect())
    }

    /// What the slopes of its inputs gain by way of the gains. No token changes its experts.
    fn pull_back_router(
        &self,
        router: &Router,
        inputs: &Matrix,
        shares: &[Share],
        of_gains: &Matrix,
    ) -> Result<Matrix> {
        let mut scores = router.linear.apply(inputs, self.multiplier.exact())?;
        scores.edit_columns(|token, scores| {
            softmax(scores, None);
            if router.normalizes_gains {
                scores.iter_mut().zip(shares).for_each(|(own, share)| *own = share.gain_of(token));
            }
            let of_gains = &of_gains.column(token)[..scores.len()];
            let total: f32 = of_gains.iter().sum();
            scores.iter_mut().zip(of_gains).for_each(|(own, slope)| *own = slope - *own * total);
        });
        self.pull_back_linear(&router.linear, &scores)
    }
}

fn pull_back_shared_router(router: &Linear, share: &Share, of_gains: &Matrix, slopes: &mut Matrix) {
    slopes.edit_columns(|token, slopes| {
        let of_gain = of_gains.column(token)[of_gains.rows() - 1];
        add_scaled(slopes, router.weight.column(0), of_gain * (1.0 - share.gains[token]));
    });
}

impl Combination {
    /// The slopes of what was projected, given those of its combination.
    fn pull_back(&self, projected: Vec<Matrix>, slopes: &Matrix) -> Vec<Matrix> {
        if let Self::Attention(attention) = self {
            let projected = projected.try_into().ok().expect("queries, keys and values");
            return attention.pull_back(projected, slopes).into();
        }
        (0..projected.len()).map(|moved| self.differentiate(&projected, moved, slopes)).collect()
    }

    /// Gating goes value by value, so that a difference quotient serves for every activation.
    fn differentiate(&self, projected: &[Matrix], moved: usize, slopes: &Matrix) -> Matrix {
        let step = |value: f32| STEP * (1.0 + value.abs());
        Matrix::by_columns(slopes.rows(), slopes.columns(), |token, result| {
            let [above, below] = [1.0, -1.0].map(|sign| {
                let alone =
                    |all: &Matrix| Matrix::from_values(all.rows(), all.column(token).into());
                let mut own: Vec<_> = projected.iter().map(alone).collect();
                own[moved].values.iter_mut().for_each(|value| *value += sign * step(*value));
                let mut combined = vec![0.0; slopes.rows()];
                self.apply(own, &[], &mut combined);
                combined
            });
            let values = projected[moved].column(token);
            let slopes = slopes.column(token);
            for (at, result) in result.iter_mut().enumerate() {
                *result = slopes[at] * (above[at] - below[at]) / (2.0 * step(values[at]));
            }
        })
    }
}
