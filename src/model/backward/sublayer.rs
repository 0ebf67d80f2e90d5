//! Back through half a layer: its norms, its branches and its routers.

use std::slice;

use super::{Backward, Visit, Visitor};
use crate::error::Result;
use crate::model::linear::{Linear, Map};
use crate::model::matrix::Matrix;
use crate::model::routing::{RoutedTokens, Router};
use crate::model::sublayer::{Branch, Combination, Sublayer};
use crate::model::vectors::{add_scaled, dot, softmax};

/// The step of a difference quotient, relative to the value that it is taken at.
const STEP: f32 = 1.0 / 4096.0;

/// What went into one branch of a half.
struct BranchInputs<'a> {
    sublayer: &'a Sublayer,
    /// That of the half, among all.
    number: usize,
    routed: &'a RoutedTokens,
    inputs: &'a Matrix,
}

impl Backward<'_, '_> {
    /// Turns the gradients of the stream that leaves a half into those of the `stream` that enters it.
    pub(super) fn backward_half(
        &self,
        sublayer: &Sublayer,
        number: usize,
        stream: &Matrix,
        gradients: &mut Matrix,
        visit: Visitor<'_>,
    ) -> Result<()> {
        let normed = sublayer.normalize(stream);
        let mut of_sum = gradients.clone();
        of_sum.scale_columns(|_| sublayer.residual_scale);
        if let Some(norm) = &sublayer.output_norm {
            let sum = self.network.sum_of_branches(sublayer, &normed, &[], self.gemm)?;
            norm.backward_all(&sum, &mut of_sum);
        }

        let routed_tokens = sublayer.route(&normed, self.gemm)?;
        let mut of_normed = Matrix::zeros(normed.rows(), normed.columns());
        // The gradients of the routing weights' logarithms, with a row for each branch.
        let mut of_routing_weights = Matrix::zeros(routed_tokens.len(), normed.columns());
        for (index, routed) in
            routed_tokens.iter().enumerate().filter(|(_, own)| !own.tokens.is_empty())
        {
            let inputs = BranchInputs { sublayer, number, routed, inputs: &routed.gather(&normed) };
            let branch = self.network.branch(&sublayer.branches[index])?;
            let own = self.backward_branch(&branch, &inputs, &of_sum, &mut of_normed, visit)?;
            for (&token, slope) in routed.tokens.iter().zip(own) {
                of_routing_weights.values[token * routed_tokens.len() + index] = slope;
            }
        }

        if let Some(router) = &sublayer.router {
            of_normed.add_scaled(
                &self.backward_router(router, &normed, &routed_tokens, &of_routing_weights)?,
                1.0,
            );
        }
        if let Some((router, routed)) = sublayer.shared_router.as_ref().zip(routed_tokens.last()) {
            backward_shared_router(router, routed, &of_routing_weights, &mut of_normed);
        }
        if let Some(norm) = &sublayer.norm {
            norm.backward_all(stream, &mut of_normed);
        }
        gradients.add_scaled(&of_normed, 1.0);
        self.gemm.monitor.advance(1)
    }

    /// Adds to the gradients of what the half reads, and returns those of the routing weights' logarithms.
    fn backward_branch(
        &self,
        branch: &Branch<Linear>,
        &BranchInputs { sublayer, number, routed, inputs }: &BranchInputs<'_>,
        of_sum: &Matrix,
        of_normed: &mut Matrix,
        visit: Visitor<'_>,
    ) -> Result<Vec<f32>> {
        let tokens = &routed.tokens[..];
        let projected = branch.inputs.iter().map(|own| own.apply(inputs, self.gemm));
        let projected = projected.collect::<Result<Vec<_>>>()?;
        let mut combined = Matrix::zeros(branch.output.inputs(), inputs.columns());
        sublayer.combination.apply(projected.clone(), &[], &mut combined.values);

        let mut of_outputs = routed.gather(of_sum).into_owned();
        of_outputs.scale_columns(|token| routed.routing_weights[token]);
        let linears = slice::from_ref(&branch.output);
        let gradients = slice::from_ref(&of_outputs);
        visit(Visit { linears, inputs: &combined, gradients, tokens, reading_sublayer: None })?;
        let of_combined = self.backward_linear(&branch.output, &of_outputs)?;

        let gradients = &sublayer.combination.backward(projected, &of_combined);
        visit(Visit {
            linears: &branch.inputs,
            inputs,
            gradients,
            tokens,
            reading_sublayer: Some(number),
        })?;
        let without_routing_weights =
            RoutedTokens { routing_weights: vec![1.0; inputs.columns()], ..routed.clone() };
        for (linear, gradients) in branch.inputs.iter().zip(gradients) {
            without_routing_weights.add_to(of_normed, &self.backward_linear(linear, gradients)?);
        }

        let of_routing_weight = |token: usize| {
            let of_bias = branch.output.bias.iter().map(|bias| dot(bias, of_outputs.column(token)));
            dot(combined.column(token), of_combined.column(token)) + of_bias.sum::<f32>()
        };
        Ok((0..tokens.len()).map(of_routing_weight).collect())
    }

    /// What the gradients of its inputs routing weight by way of the routing weights. No token changes its experts.
    fn backward_router(
        &self,
        router: &Router,
        inputs: &Matrix,
        routed_tokens: &[RoutedTokens],
        of_routing_weights: &Matrix,
    ) -> Result<Matrix> {
        let mut scores = router.linear.apply(inputs, self.gemm.exact())?;
        scores.edit_columns(|token, scores| {
            softmax(scores, None);
            if router.normalizes_routing_weights {
                scores
                    .iter_mut()
                    .zip(routed_tokens)
                    .for_each(|(own, routed)| *own = routed.routing_weight_of(token));
            }
            let of_routing_weights = &of_routing_weights.column(token)[..scores.len()];
            let total: f32 = of_routing_weights.iter().sum();
            scores
                .iter_mut()
                .zip(of_routing_weights)
                .for_each(|(own, slope)| *own = slope - *own * total);
        });
        self.backward_linear(&router.linear, &scores)
    }
}

fn backward_shared_router(
    router: &Linear,
    routed: &RoutedTokens,
    of_routing_weights: &Matrix,
    gradients: &mut Matrix,
) {
    gradients.edit_columns(|token, gradients| {
        let of_routing_weight = of_routing_weights.column(token)[of_routing_weights.rows() - 1];
        add_scaled(
            gradients,
            router.weight.column(0),
            of_routing_weight * (1.0 - routed.routing_weights[token]),
        );
    });
}

impl Combination {
    /// The gradients of what was projected, given those of its combination.
    fn backward(&self, projected: Vec<Matrix>, gradients: &Matrix) -> Vec<Matrix> {
        if let Self::Attention(attention) = self {
            let projected = projected.try_into().ok().expect("queries, keys and values");
            return attention.backward(projected, gradients).into();
        }
        (0..projected.len()).map(|moved| self.differentiate(&projected, moved, gradients)).collect()
    }

    /// Gating goes value by value, so that a difference quotient serves for every activation.
    fn differentiate(&self, projected: &[Matrix], moved: usize, gradients: &Matrix) -> Matrix {
        let step = |value: f32| STEP * (1.0 + value.abs());
        Matrix::by_columns(gradients.rows(), gradients.columns(), |token, result| {
            let [above, below] = [1.0, -1.0].map(|sign| {
                let alone =
                    |all: &Matrix| Matrix::from_values(all.rows(), all.column(token).into());
                let mut own: Vec<_> = projected.iter().map(alone).collect();
                own[moved].values.iter_mut().for_each(|value| *value += sign * step(*value));
                let mut combined = vec![0.0; gradients.rows()];
                self.apply(own, &[], &mut combined);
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
