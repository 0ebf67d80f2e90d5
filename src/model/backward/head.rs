//! Where the backward pass starts: random gradients for the logits.
//!
//! With probabilities `p` and random signs `ξ`, they are `√p ξ - p Σ √p ξ`. Their covariance is
//! `diag(p) - p pᵀ`, the curvature of the KL divergence. A sampled token would give the same, with
//! far more noise.

use rayon::prelude::*;

use super::{Backward, cap_slope};
use crate::element::random_bits;
use crate::error::Result;
use crate::model::linear::Linear;
use crate::model::matrix::Matrix;
use crate::model::vectors::{Exponentials, exponentiate};
use crate::model::weights::Projection;

/// The sums over one token's logits, relative to the largest.
#[derive(Clone, Copy)]
struct LogitSums {
    largest: f32,
    exponentials: f32,
    signed_roots: f32,
}

impl Backward<'_, '_> {
    /// The gradients of what the head reads. `visit` is given each part, and the gradients of its outputs.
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
                let of_logits = sums[token].gradients(logits, signs(token, part));
                for (logit, slope) in logits.iter_mut().zip(of_logits) {
                    let wiring = network.wiring;
                    *logit = slope * wiring.logit_scale * cap_slope(*logit, wiring.logit_cap);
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
    /// Spoils the logits.
    fn add(&mut self, logits: &mut [f32], signs: impl Iterator<Item = f32>) {
        let Exponentials { largest, sum } = exponentiate(logits);
        let roots: f32 = logits.iter().zip(signs).map(|(own, sign)| own.sqrt() * sign).sum();
        let overall = largest.max(self.largest);
        let [earlier, new] = [self.largest, largest].map(|own| (own - overall).exp());
        *self = Self {
            largest: overall,
            exponentials: earlier * self.exponentials + new * sum,
            signed_roots: earlier.sqrt() * self.signed_roots + new.sqrt() * roots,
        };
    }

    /// Those of some of the logits that were added.
    fn gradients(self, logits: &[f32], signs: impl Iterator<Item = f32>) -> Vec<f32> {
        let mut gradients = logits.to_vec();
        let share = (exponentiate(&mut gradients).largest - self.largest).exp() / self.exponentials;
        let total = self.signed_roots / self.exponentials.sqrt();
        for (slope, sign) in gradients.iter_mut().zip(signs) {
            // Smaller ones would give subnormal squares, which slow every later step.
            let probability = (*slope * share).max(1e-20);
            *slope = probability.sqrt() * sign - probability * total;
        }
        gradients
    }
}

fn signs(token: usize, part: &Projection) -> impl Iterator<Item = f32> {
    let bits = move |row: usize| random_bits((token as u64) << 32 | row as u64);
    part.weight.rows.clone().map(move |row| if bits(row) & 1 == 0 { 1.0 } else { -1.0 })
}
