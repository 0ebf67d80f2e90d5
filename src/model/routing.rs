//! Which tokens pass through which branch, and with what gain.

use std::borrow::Cow;

use rayon::prelude::*;

use super::gemm::Multiplier;
use super::linear::{Linear, Map};
use super::matrix::Matrix;
use super::vectors::{add_scaled, sigmoid, softmax};
use crate::error::Result;

/// Chooses some experts for each token.
pub(super) struct Router {
    pub linear: Linear,
    pub used: usize,
    pub normalizes_gains: bool,
}

/// The tokens of one branch, in order.
#[derive(Clone, Default)]
pub(super) struct Share {
    pub tokens: Vec<usize>,
    /// What the branch's output is multiplied by, for each of them.
    pub gains: Vec<f32>,
}

impl Router {
    /// The share of each expert.
    pub fn route(&self, inputs: &Matrix, multiplier: Multiplier<'_, '_>) -> Result<Vec<Share>> {
        let mut scores = self.linear.apply(inputs, multiplier.exact())?;
        let experts = scores.rows();
        let choices: Vec<_> =
            scores.values.par_chunks_mut(experts).map(|own| self.choose(own)).collect();
        let mut shares = vec![Share::default(); experts];
        for (token, chosen) in choices.into_iter().enumerate() {
            for (expert, gain) in chosen {
                shares[expert].tokens.push(token);
                shares[expert].gains.push(gain);
            }
        }
        Ok(shares)
    }

    /// One token's experts, with their gains.
    fn choose(&self, scores: &mut [f32]) -> Vec<(usize, f32)> {
        let mut experts: Vec<_> = (0..scores.len()).collect();
        experts.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        experts.truncate(self.used);
        softmax(scores, None);
        let chosen = experts.iter().map(|&expert| scores[expert]);
        let total = if self.normalizes_gains { chosen.sum() } else { 1.0 };
        experts.into_iter().map(|expert| (expert, scores[expert] / total)).collect()
    }
}

impl Share {
    /// Every token, with the gain that a router of one output gives it, or else in full.
    pub fn of_all(
        inputs: &Matrix,
        router: Option<&Linear>,
        multiplier: Multiplier<'_, '_>,
    ) -> Result<Self> {
        let gains = match router {
            Some(router) => {
                router.apply(inputs, multiplier.exact())?.values.into_iter().map(sigmoid).collect()
            }
            None => vec![1.0; inputs.columns()],
        };
        Ok(Self { tokens: (0..inputs.columns()).collect(), gains })
    }

    /// Zero for a token that it lacks.
    pub fn gain_of(&self, token: usize) -> f32 {
        self.tokens.binary_search(&token).map_or(0.0, |index| self.gains[index])
    }

    /// Its columns of a matrix of all tokens.
    pub fn gather<'a>(&self, all: &'a Matrix) -> Cow<'a, Matrix> {
        if self.tokens.len() == all.columns() {
            return Cow::Borrowed(all);
        }
        let copy =
            |index: usize, own: &mut [f32]| own.copy_from_slice(all.column(self.tokens[index]));
        Cow::Owned(Matrix::by_columns(all.rows(), self.tokens.len(), copy))
    }

    /// Adds the branch's outputs, under their gains, to the sums of all tokens.
    pub fn add_to(&self, sums: &mut Matrix, outputs: &Matrix) {
        sums.edit_columns(|token, sum| {
            if let Ok(index) = self.tokens.binary_search(&token) {
                add_scaled(sum, outputs.column(index), self.gains[index]);
            }
        });
    }
}
