//! The backward pass: how much a change in the outputs of each projection moves the predictions.
//!
//! A *slope* is the derivative of one number by some values, and has their shape. That number is a
//! random sum of all logits, drawn so that for a small change `δ` of any values
//!
//! ```text
//! KL(original ‖ changed) ≈ E[(slopes · δ)²] / 2
//! ```

mod attention;
mod head;
mod sublayer;
#[cfg(test)]
mod tests;

use super::gemm::Multiplier;
use super::linear::{Linear, Norm};
use super::matrix::Matrix;
use super::network::Network;
use super::vectors::{dot, mean_square};
use crate::error::Result;

/// Projections that read the same inputs, as the pass finds them.
pub(super) struct Visit<'a> {
    pub linears: &'a [Linear],
    pub inputs: &'a Matrix,
    /// Those of each one's outputs.
    pub slopes: &'a [Matrix],
    /// The token of each column.
    pub tokens: &'a [usize],
    /// The number of their half among all, if they read the stream.
    pub reading_half: Option<usize>,
}

/// A pass over sequences that start at position zero.
pub(super) struct Backward<'a, 'm> {
    pub network: &'a Network<'a>,
    pub sequence_len: usize,
    /// The positions at the start of a sequence whose own predictions do not count.
    pub unscored: usize,
    pub multiplier: Multiplier<'a, 'm>,
}

/// What the forward pass leaves for the backward one.
pub(super) struct Trace {
    /// The stream that enters each layer, and the one that leaves the last.
    streams: Vec<Matrix>,
    /// What the head reads.
    pub hidden: Matrix,
}

type Visitor<'a> = &'a mut dyn FnMut(Visit<'_>) -> Result<()>;

impl Backward<'_, '_> {
    /// Each layer is one unit of progress.
    pub fn trace(&self, mut stream: Matrix) -> Result<Trace> {
        let mut streams = vec![stream.clone()];
        for layer in self.network.layers() {
            for half in layer.halves(0..self.sequence_len)? {
                self.network.run_half(&half, &mut stream, &[], self.multiplier)?;
            }
            streams.push(stream.clone());
            self.multiplier.monitor.advance(1)?;
        }
        self.final_norm()?.apply(&mut stream);
        Ok(Trace { streams, hidden: stream })
    }

    /// From the slopes of what the head reads to those of the embedded tokens. Each half of a layer
    /// is one unit of progress.
    pub fn run(&self, mut trace: Trace, mut slopes: Matrix, visit: Visitor<'_>) -> Result<Matrix> {
        let mut last_stream = || trace.streams.pop().expect("one more than there are layers");
        self.final_norm()?.pull_back_all(&last_stream(), &mut slopes);
        for layer in self.network.layers().rev() {
            let [first, second] = layer.halves(0..self.sequence_len)?;
            let before = last_stream();
            let mut between = before.clone();
            self.network.run_half(&first, &mut between, &[], self.multiplier)?;
            self.pull_back_half(&second, 2 * layer.index + 1, &between, &mut slopes, visit)?;
            self.pull_back_half(&first, 2 * layer.index, &before, &mut slopes, visit)?;
        }
        Ok(slopes)
    }

    fn final_norm(&self) -> Result<Norm> {
        self.network.norm(self.network.weights.final_norm())
    }

    /// The slopes of a projection's inputs, given those of its outputs.
    fn pull_back_linear(&self, linear: &Linear, slopes: &Matrix) -> Result<Matrix> {
        self.multiplier.product(linear.weight.view(), slopes.view())
    }
}

impl Norm {
    fn pull_back_all(&self, inputs: &Matrix, slopes: &mut Matrix) {
        slopes.edit_columns(|token, slopes| self.pull_back(inputs.column(token), slopes));
    }

    /// Turns the slopes of one token's outputs into those of its inputs.
    fn pull_back(&self, inputs: &[f32], slopes: &mut [f32]) {
        let len = self.weight.len();
        for (inputs, slopes) in inputs.chunks_exact(len).zip(slopes.chunks_exact_mut(len)) {
            let square = mean_square(inputs) + self.epsilon;
            slopes.iter_mut().zip(&self.weight).for_each(|(slope, weight)| *slope *= weight);
            let along = dot(slopes, inputs) / (len as f32 * square);
            for (slope, input) in slopes.iter_mut().zip(inputs) {
                *slope = (*slope - along * input) / square.sqrt();
            }
        }
    }
}

/// The derivative of [`soft_cap`](super::vectors::soft_cap), given its result.
fn cap_slope(capped: f32, cap: Option<f32>) -> f32 {
    cap.map_or(1.0, |cap| 1.0 - (capped / cap).powi(2))
}
