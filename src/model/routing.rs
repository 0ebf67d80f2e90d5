//! MoE routing: the router's top-k choice of experts for each token, with their routing weights,
//! and gathering and scattering each expert's tokens.

use std::borrow::Cow;

use rayon::prelude::*;

use super::gemm::Gemm;
use super::linear::{Linear, LinearOp};
use super::matrix::Matrix;
use super::vectors::{add_scaled, sigmoid, softmax};
use crate::error::Result;

/// A MoE router, which chooses `top_k` experts for each token.
pub(super) struct Router {
    pub linear: Linear,
    pub top_k: usize,
    pub normalizes_routing_weights: bool,
}

/// The tokens that are routed to one branch (an expert, an MLP or attention), in ascending order.
#[derive(Clone, Default)]
pub(super) struct RoutedTokens {
    pub tokens: Vec<usize>,
    /// The multiplier of the branch's output, for each token.
    pub routing_weights: Vec<f32>,
}

impl Router {
    /// The tokens of each expert, with their routing weights.
    pub fn route(&self, inputs: &Matrix, gemm: Gemm<'_, '_>) -> Result<Vec<RoutedTokens>> {
        let mut scores = self.linear.apply(inputs, gemm.exact())?;
        let experts = scores.rows();
        let choices: Vec<_> =
            scores.values.par_chunks_mut(experts).map(|scores| self.choose(scores)).collect();
        let mut routed_tokens = vec![RoutedTokens::default(); experts];
        for (token, chosen) in choices.into_iter().enumerate() {
            for (expert, routing_weight) in chosen {
                routed_tokens[expert].tokens.push(token);
                routed_tokens[expert].routing_weights.push(routing_weight);
            }
        }
        Ok(routed_tokens)
    }

    /// One token's experts, with their routing weights.
    fn choose(&self, scores: &mut [f32]) -> Vec<(usize, f32)> {
        let mut experts: Vec<_> = (0..scores.len()).collect();
        experts.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        experts.truncate(self.top_k);
        softmax(scores, None);
        let chosen = experts.iter().map(|&expert| scores[expert]);
        let total = if self.normalizes_routing_weights { chosen.sum() } else { 1.0 };
        experts.into_iter().map(|expert| (expert, scores[expert] / total)).collect()
    }
}

impl RoutedTokens {
    /// All tokens, with routing weights from the shared expert's sigmoid gate, or else of 1.
    pub fn of_all(inputs: &Matrix, router: Option<&Linear>, gemm: Gemm<'_, '_>) -> Result<Self> {
        let routing_weights = match router {
            Some(router) => {
                router.apply(inputs, gemm.exact())?.values.into_iter().map(sigmoid).collect()
            }
            None => vec![1.0; inputs.columns()],
        };
        Ok(Self { tokens: (0..inputs.columns()).collect(), routing_weights })
    }

    /// The routing weight of a token, which is zero if it is not routed here.
    pub fn routing_weight_of(&self, token: usize) -> f32 {
        self.tokens.binary_search(&token).map_or(0.0, |index| self.routing_weights[index])
    }

    /// Gathers the routed tokens' columns from a matrix of all tokens.
    pub fn gather<'a>(&self, all: &'a Matrix) -> Cow<'a, Matrix> {
        if self.tokens.len() == all.columns() {
            return Cow::Borrowed(all);
        }
        let copy = |index: usize, column: &mut [f32]| {
            column.copy_from_slice(all.column(self.tokens[index]))
        };
        Cow::Owned(Matrix::by_columns(all.rows(), self.tokens.len(), copy))
    }

    /// Adds the branch's outputs, times their routing weights, to the sums of all tokens.
    pub fn add_to(&self, sums: &mut Matrix, outputs: &Matrix) {
        sums.edit_columns(|token, sum| {
            if let Ok(index) = self.tokens.binary_search(&token) {
                add_scaled(sum, outputs.column(index), self.routing_weights[index]);
            }
        });
    }
}
