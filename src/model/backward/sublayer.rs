//! The backward pass of a sublayer (attention or MLP): through its norms, branches and MoE routers.

use std::slice;

use super::{Backward, Visit, Visited, Visitor};
use crate::error::Result;
use crate::model::linear::{Linear, LinearOp};
use crate::model::matrix::Matrix;
use crate::model::routing::{RoutedTokens, Router};
use crate::model::sublayer::{Branch, Combination, Sublayer};
use crate::model::vectors::{add_scaled, dot, softmax};

/// The finite-difference step, relative to the value that it is taken at.
const STEP: f32 = 1.0 / 4096.0;

/// The forward pass's inputs to one branch of a sublayer.
struct BranchInputs<'a> {
    sublayer: &'a Sublayer,
    /// The index of the sublayer in the model.
    number: usize,
    routed: &'a RoutedTokens,
    inputs: &'a Matrix,
}

impl Backward<'_, '_> {
    /// Turns the gradients of a sublayer's outgoing residual stream into those of its incoming one.
    pub(super) fn backward_sublayer(
        &self,
        sublayer: &Sublayer,
        number: usize,
        stream: &Matrix,
        gradients: &mut Matrix,
        visit: Visitor<'_>,
    ) -> Result<()> {
        let normed = sublayer.normalize(stream);
        let mut grad_sum = gradients.clone();
        grad_sum.scale_columns(|_| sublayer.residual_scale);
        if let Some(norm) = &sublayer.output_norm {
            let sum = self.network.sum_of_branches(sublayer, &normed, &[], self.gemm)?;
            norm.backward_all(&sum, &mut grad_sum);
        }

        let routed_tokens = sublayer.route(&normed, self.gemm)?;
        let mut grad_normed = Matrix::zeros(normed.rows(), normed.columns());
        // The gradients of the routing weights' logarithms, with a row for each branch.
        let mut grad_routing_weights = Matrix::zeros(routed_tokens.len(), normed.columns());
        for (index, routed) in
            routed_tokens.iter().enumerate().filter(|(_, routed)| !routed.tokens.is_empty())
        {
            let inputs = BranchInputs { sublayer, number, routed, inputs: &routed.gather(&normed) };
            let branch = self.network.branch(&sublayer.branches[index])?;
            let grad_log_weights =
                self.backward_branch(&branch, &inputs, &grad_sum, &mut grad_normed, visit)?;
            for (&token, gradient) in routed.tokens.iter().zip(grad_log_weights) {
                grad_routing_weights.values[token * routed_tokens.len() + index] = gradient;
            }
        }

        if let Some(router) = &sublayer.router {
            grad_normed.add_scaled(
                &self.backward_router(router, &normed, &routed_tokens, &grad_routing_weights)?,
                1.0,
            );
        }
        if let Some((router, routed)) = sublayer.shared_router.as_ref().zip(routed_tokens.last()) {
            backward_shared_router(router, routed, &grad_routing_weights, &mut grad_normed);
        }
        if let Some(norm) = &sublayer.norm {
            norm.backward_all(stream, &mut grad_normed);
        }
        gradients.add_scaled(&grad_normed, 1.0);
        self.gemm.monitor.advance(1)
    }

    /// Adds one branch's term to `grad_normed`, and returns the gradients of the logarithms of its
    /// routing weights.
    fn backward_branch(
        &self,
        branch: &Branch<Linear>,
        &BranchInputs { sublayer, number, routed, inputs }: &BranchInputs<'_>,
        grad_sum: &Matrix,
        grad_normed: &mut Matrix,
        visit: Visitor<'_>,
    ) -> Result<Vec<f32>> {
        let tokens = &routed.tokens[..];
        let projected = branch.inputs.iter().map(|linear| linear.apply(inputs, self.gemm));
        let projected = projected.collect::<Result<Vec<_>>>()?;
        let mut combined = Matrix::zeros(branch.output.inputs(), inputs.columns());
        sublayer.combination.apply(projected.clone(), &[], &mut combined.values);

        let mut grad_outputs = routed.gather(grad_sum).into_owned();
        grad_outputs.scale_columns(|token| routed.routing_weights[token]);
        let grad_combined = self.backward_linear(&branch.output, &grad_outputs)?;
        visit(Visit {
            linears: slice::from_ref(&branch.output),
            inputs: &combined,
            gradients: slice::from_ref(&grad_outputs),
            input_gradients: &grad_combined,
            tokens,
            sublayer: number,
            kind: if sublayer.router.is_some() { Visited::ExpertOutput } else { Visited::Output },
        })?;

        let gradients = &sublayer.combination.backward(projected, &grad_combined);
        let mut grad_inputs = Matrix::zeros(inputs.rows(), inputs.columns());
        for (linear, gradients) in branch.inputs.iter().zip(gradients) {
            grad_inputs.add_scaled(&self.backward_linear(linear, gradients)?, 1.0);
        }
        let kind = match sublayer.combination {
            Combination::Attention(_) => Visited::AttentionInputs,
            _ => Visited::MlpInputs,
        };
        visit(Visit {
            linears: &branch.inputs,
            inputs,
            gradients,
            input_gradients: &grad_inputs,
            tokens,
            sublayer: number,
            kind,
        })?;
        let without_routing_weights =
            RoutedTokens { routing_weights: vec![1.0; inputs.columns()], ..routed.clone() };
        without_routing_weights.add_to(grad_normed, &grad_inputs);

        let grad_routing_weight = |token: usize| {
            let grad_bias =
                branch.output.bias.iter().map(|bias| dot(bias, grad_outputs.column(token)));
            dot(combined.column(token), grad_combined.column(token)) + grad_bias.sum::<f32>()
        };
        Ok((0..tokens.len()).map(grad_routing_weight).collect())
    }

    /// The gradients that reach a router's inputs through the routing weights. Each token's choice
    /// of experts is held fixed.
    fn backward_router(
        &self,
        router: &Router,
        inputs: &Matrix,
        routed_tokens: &[RoutedTokens],
        grad_routing_weights: &Matrix,
    ) -> Result<Matrix> {
        let mut scores = router.linear.apply(inputs, self.gemm.exact())?;
        scores.edit_columns(|token, scores| {
            softmax(scores, None);
            if router.normalizes_routing_weights {
                scores
                    .iter_mut()
                    .zip(routed_tokens)
                    .for_each(|(score, routed)| *score = routed.routing_weight_of(token));
            }
            let grad_routing_weights = &grad_routing_weights.column(token)[..scores.len()];
            let total: f32 = grad_routing_weights.iter().sum();
            scores
                .iter_mut()
                .zip(grad_routing_weights)
                .for_each(|(score, gradient)| *score = gradient - *score * total);
        });
        self.backward_linear(&router.linear, &scores)
    }
}

fn backward_shared_router(
    router: &Linear,
    routed: &RoutedTokens,
    grad_routing_weights: &Matrix,
    gradients: &mut Matrix,
) {
    gradients.edit_columns(|token, gradients| {
        let grad_routing_weight =
            grad_routing_weights.column(token)[grad_routing_weights.rows() - 1];
        add_scaled(
            gradients,
            router.weight.column(0),
            grad_routing_weight * (1.0 - routed.routing_weights[token]),
        );
    });
}

impl Combination {
    /// The gradients of the input projections' outputs, given those of their combination.
    fn backward(&self, projected: Vec<Matrix>, gradients: &Matrix) -> Vec<Matrix> {
        if let Self::Attention(attention) = self {
            let projected = projected.try_into().ok().expect("queries, keys and values");
            return attention.backward(projected, gradients).into();
        }
        (0..projected.len()).map(|moved| self.differentiate(&projected, moved, gradients)).collect()
    }

    /// The gradients of `projected[moved]` by central differences. Gating is elementwise, so this
    /// serves for every activation function.
    fn differentiate(&self, projected: &[Matrix], moved: usize, gradients: &Matrix) -> Matrix {
        let step = |value: f32| STEP * (1.0 + value.abs());
        Matrix::by_columns(gradients.rows(), gradients.columns(), |token, result| {
            let [above, below] = [1.0, -1.0].map(|sign| {
                let alone =
                    |all: &Matrix| Matrix::from_values(all.rows(), all.column(token).into());
                let mut perturbed: Vec<_> = projected.iter().map(alone).collect();
                perturbed[moved].values.iter_mut().for_each(|value| *value += sign * step(*value));
                let mut combined = vec![0.0; gradients.rows()];
                self.apply(perturbed, &[], &mut combined);
                combined
            });
            let values = projected[moved].column(token);
            let gradients = gradients.column(token);
            for (at, result) in result.iter_mut().enumerate() {
                *result = gradients[at] * (above[at] - below[at]) / (2.0 * step(values[at]));
            }
        })
    }
}
