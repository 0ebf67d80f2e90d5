//! The start of the backward pass: random gradients for the logits, backpropagated through the
//! output head (`lm_head`) one part of the vocabulary at a time.
//!
//! With probabilities `p` and random signs `ξ`, the gradients are `√p ξ - p Σ √p ξ`. Their
//! covariance is `diag(p) - p pᵀ`, the Fisher information, which is the curvature of the KL
//! divergence. A sampled token's cross-entropy would give the same, with far more noise.

use rayon::prelude::*;

use super::{Backward, soft_cap_derivative};
use crate::element::random_bits;
use crate::error::Result;
use crate::model::linear::Linear;
use crate::model::matrix::Matrix;
use crate::model::vectors::{Exponentials, exponentiate};
use crate::model::weights::Projection;

/// Running sums over one token's logits, relative to the largest, as in an online softmax.
#[derive(Clone, Copy)]
struct LogitSums {
    largest: f32,
    exponentials: f32,
    signed_roots: f32,
}

impl Backward<'_, '_> {
    /// The gradients of the final hidden states. `visit` is given each part of the head, and the
    /// gradients of its outputs.
    pub fn backward_head(
        &self,
        parts: &[Projection],
        hidden: &Matrix,
        mut visit: impl FnMut(&Linear, &Matrix),
    ) -> Result<Matrix> {
        let Self { network, gemm, .. } = *self;
        let none = LogitSums { largest: f32::MIN, exponentials: 0.0, signed_roots: 0.0 };
        let mut sums = vec![none; hidden.columns()];
        for part in parts {
            let mut logits = network.logits(part, hidden, gemm)?;
            let each = logits.values.par_chunks_mut(part.outputs()).zip(&mut sums).enumerate();
            each.for_each(|(token, (logits, sums))| sums.add(logits, signs(token, part)));
        }

        let mut gradients = Matrix::zeros(hidden.rows(), hidden.columns());
        for part in parts {
            let mut logits = network.logits(part, hidden, gemm)?;
            logits.edit_columns(|token, logits| {
                if token % self.sequence_len < self.unscored {
                    return logits.fill(0.0);
                }
                let grad_logits = sums[token].gradients(logits, signs(token, part));
                for (logit, gradient) in logits.iter_mut().zip(grad_logits) {
                    let config = network.config;
                    *logit = gradient
                        * config.logit_scale
                        * soft_cap_derivative(*logit, config.logit_cap);
                }
            });
            let linear = network.linear(part)?;
            visit(&linear, &logits);
            gradients.add_scaled(&self.backward_linear(&linear, &logits)?, 1.0);
        }
        Ok(gradients)
    }
}

impl LogitSums {
    /// Adds one part of the logits to the sums, and overwrites that part.
    fn add(&mut self, logits: &mut [f32], signs: impl Iterator<Item = f32>) {
        let Exponentials { largest, sum } = exponentiate(logits);
        let roots: f32 =
            logits.iter().zip(signs).map(|(exponential, sign)| exponential.sqrt() * sign).sum();
        let overall = largest.max(self.largest);
        let [earlier, new] = [self.largest, largest].map(|largest| (largest - overall).exp());
        *self = Self {
            largest: overall,
            exponentials: earlier * self.exponentials + new * sum,
            signed_roots: earlier.sqrt() * self.signed_roots + new.sqrt() * roots,
        };
    }

    /// The gradients of one part of the logits, once all parts have been added.
    fn gradients(self, logits: &[f32], signs: impl Iterator<Item = f32>) -> Vec<f32> {
        let mut gradients = logits.to_vec();
        let share = (exponentiate(&mut gradients).largest - self.largest).exp() / self.exponentials;
        let total = self.signed_roots / self.exponentials.sqrt();
        for (gradient, sign) in gradients.iter_mut().zip(signs) {
            // Smaller probabilities would give subnormal squares, which slow every later step.
            let probability = (*gradient * share).max(1e-20);
            *gradient = probability.sqrt() * sign - probability * total;
        }
        gradients
    }
}

fn signs(token: usize, part: &Projection) -> impl Iterator<Item = f32> {
    let bits = move |row: usize| random_bits((token as u64) << 32 | row as u64);
    // A branch would be mispredicted every other time.
    part.weight.rows.clone().map(move |row| 1.0 - 2.0 * f32::from(bits(row) as u8 & 1))
}
