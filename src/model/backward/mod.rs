//! The backward pass (backpropagation), by which calibration measures how much a change in each
//! projection's outputs moves the predictions.
//!
//! The gradients are those of a sampled Fisher loss: a random weighted sum of all logits, drawn so
//! that for a small change `δ` of any activations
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

/// Projections that share their inputs, with their gradients, as reported to a [`Visitor`].
pub(super) struct Visit<'a> {
    pub linears: &'a [Linear],
    pub inputs: &'a Matrix,
    /// The gradients of each projection's outputs.
    pub gradients: &'a [Matrix],
    /// The gradients of their inputs.
    pub input_gradients: &'a Matrix,
    /// The index in the batch of each column's token.
    pub tokens: &'a [usize],
    /// The index of their sublayer in the model.
    pub sublayer: usize,
    pub kind: Visited,
}

/// Which projections of a sublayer a [`Visit`] has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Visited {
    AttentionInputs,
    MlpInputs,
    Output,
    ExpertOutput,
}

/// A forward and backward pass over sequences that start at position zero.
pub(super) struct Backward<'a, 'm> {
    pub network: &'a Network,
    pub sequence_len: usize,
    /// The number of positions at the start of a sequence whose predictions are not in the loss.
    pub unscored: usize,
    pub gemm: Gemm<'a, 'm>,
}

/// The activation checkpoints that the forward pass saves for the backward pass.
pub(super) struct Trace {
    /// The residual stream that enters each layer, and the one that leaves the last.
    streams: Vec<Matrix>,
    /// The hidden states after the final norm, which the head reads.
    pub hidden: Matrix,
}

type Visitor<'a> = &'a mut dyn FnMut(Visit<'_>) -> Result<()>;

impl Backward<'_, '_> {
    /// Runs the forward pass from the embedded tokens. Each layer is one unit of progress.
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

    /// Backpropagates the gradients of the final hidden states to the embedded tokens. Each
    /// sublayer is one unit of progress.
    pub fn run(
        &self,
        mut trace: Trace,
        mut gradients: Matrix,
        visit: Visitor<'_>,
    ) -> Result<Matrix> {
        let mut last_stream = || trace.streams.pop().expect("one more than there are layers");
        self.final_norm()?.backward_all(&last_stream(), &mut gradients);
        for layer in self.network.layers().rev() {
            let [attention, mlp] = layer.sublayers(0..self.sequence_len)?;
            let before = last_stream();
            let mut between = before.clone();
            self.network.run_sublayer(&attention, &mut between, &[], self.gemm)?;
            self.backward_sublayer(&mlp, 2 * layer.index + 1, &between, &mut gradients, visit)?;
            self.backward_sublayer(&attention, 2 * layer.index, &before, &mut gradients, visit)?;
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
            gradients
                .iter_mut()
                .zip(&self.weight)
                .for_each(|(gradient, weight)| *gradient *= weight);
            let along = dot(gradients, inputs) / (len as f32 * square);
            for (gradient, input) in gradients.iter_mut().zip(inputs) {
                *gradient = (*gradient - along * input) / square.sqrt();
            }
        }
    }
}

/// The derivative of [`soft_cap`](super::vectors::soft_cap), given its result.
fn soft_cap_derivative(capped: f32, cap: Option<f32>) -> f32 {
    cap.map_or(1.0, |cap| 1.0 - (capped / cap).powi(2))
}
