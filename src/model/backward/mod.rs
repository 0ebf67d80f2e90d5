//! The backward pass: how much a change in the outputs of each projection moves the predictions.
//!
//! A *slope* is the derivative of one number by some values, and has their shape. That number is a
//! random sum of all logits, drawn so that for a small change `δ` of any values
//!
//! ```text
//! KL(original ‖ changed) ≈ E[(gradients · δ)²] / 2
//! ```

mod attention;
mod head;
mod sublayer;
#[cfg(test)]
mod tests;

use super::gemm::Gemm;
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
    pub gradients: &'a [Matrix],
    /// The token of each column.
    pub tokens: &'a [usize],
    /// The number of their half among all, if they read the stream.
    pub reading_sublayer: Option<usize>,
}

/// A pass over sequences that start at position zero.
pub(super) struct Backward<'a, 'm> {
    pub network: &'a Network<'a>,
    pub sequence_len: usize,
    /// The positions at the start of a sequence whose own predictions do not count.
    pub unscored: usize,
    pub gemm: Gemm<'a, 'm>,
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
            for sublayer in layer.sublayers(0..self.sequence_len)? {
                self.network.run_sublayer(&sublayer, &mut stream, &[], self.gemm)?;
            }
            streams.push(stream.clone());
            self.gemm.monitor.advance(1)?;
        }
        self.final_norm()?.apply(&mut stream);
        Ok(Trace { streams, hidden: stream })
    }

    /// From the gradients of what the head reads to those of the embedded tokens. Each half of a layer
    /// is one unit of progress.
    pub fn run(
        &self,
        mut trace: Trace,
        mut gradients: Matrix,
        visit: Visitor<'_>,
    ) -> Result<Matrix> {
        let mut last_stream = || trace.streams.pop().expect("one more than there are layers");
        self.final_norm()?.backward_all(&last_stream(), &mut gradients);
        for layer in self.network.layers().rev() {
            let [first, second] = layer.sublayers(0..self.sequence_len)?;
            let before = last_stream();
            let mut between = before.clone();
            self.network.run_sublayer(&first, &mut between, &[], self.gemm)?;
            self.backward_half(&second, 2 * layer.index + 1, &between, &mut gradients, visit)?;
            self.backward_half(&first, 2 * layer.index, &before, &mut gradients, visit)?;
        }
        Ok(gradients)
    }

    fn final_norm(&self) -> Result<Norm> {
        self.network.norm(self.network.weights.final_norm())
    }

    /// The gradients of a projection's inputs, given those of its outputs.
    fn backward_linear(&self, linear: &Linear, gradients: &Matrix) -> Result<Matrix> {
        self.gemm.product(linear.weight.view(), gradients.view())
    }
}

impl Norm {
    fn backward_all(&self, inputs: &Matrix, gradients: &mut Matrix) {
        gradients.edit_columns(|token, gradients| self.backward(inputs.column(token), gradients));
    }

    /// Turns the gradients of one token's outputs into those of its inputs.
    fn backward(&self, inputs: &[f32], gradients: &mut [f32]) {
        let len = self.weight.len();
        for (inputs, gradients) in inputs.chunks_exact(len).zip(gradients.chunks_exact_mut(len)) {
            let square = mean_square(inputs) + self.epsilon;
            gradients.iter_mut().zip(&self.weight).for_each(|(slope, weight)| *slope *= weight);
            let along = dot(gradients, inputs) / (len as f32 * square);
            for (slope, input) in gradients.iter_mut().zip(inputs) {
                *slope = (*slope - along * input) / square.sqrt();
            }
        }
    }
}

/// The derivative of [`soft_cap`](super::vectors::soft_cap), given its result.
fn cap_slope(capped: f32, cap: Option<f32>) -> f32 {
    cap.map_or(1.0, |cap| 1.0 - (capped / cap).powi(2))
}
