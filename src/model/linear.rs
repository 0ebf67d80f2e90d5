//! Linear layers and RMSNorm: the two kinds of module in the forward pass that have weights.

use std::borrow::Cow;

use super::gemm::Gemm;
use super::inputs::InputRounding;
use super::matrix::Matrix;
use super::reader::Slice;
use super::vectors::{add_scaled, mean_square};
use super::weights::{Projection, Weights};
use crate::error::Result;

/// A linear layer with its weights in memory as `f32`, and its activation quantization, if any.
#[derive(Clone)]
pub(super) struct Linear {
    pub stored: Projection,
    /// The weights, with one column for each output channel.
    pub weight: Matrix,
    pub bias: Option<Vec<f32>>,
    pub rounding: Option<InputRounding>,
}

/// A linear layer that can be applied, whether its weights are in memory or streamed.
pub(super) trait LinearOp: Sync {
    fn inputs(&self) -> usize;

    fn apply(&self, inputs: &Matrix, gemm: Gemm<'_, '_>) -> Result<Matrix>;
}

impl Linear {
    /// Reads the weight and the bias. The result does not quantize its inputs.
    pub fn read(weights: &Weights, stored: &Projection) -> Result<Self> {
        let bias = stored.bias.as_ref().map(|bias| weights.reader.read(bias)).transpose()?;
        Ok(Self {
            stored: stored.clone(),
            weight: weights.reader.read(&stored.weight)?,
            bias: bias.map(|bias| bias.values),
            rounding: None,
        })
    }
}

impl LinearOp for Linear {
    fn inputs(&self) -> usize {
        self.weight.rows()
    }

    fn apply(&self, inputs: &Matrix, gemm: Gemm<'_, '_>) -> Result<Matrix> {
        let inputs = rounded(inputs, self.rounding);
        let mut outputs = gemm.product(self.weight.view().t(), inputs.view())?;
        if let Some(bias) = &self.bias {
            outputs.edit_columns(|_, outputs| add_scaled(outputs, bias, 1.0));
        }
        Ok(outputs)
    }
}

impl LinearOp for Box<dyn LinearOp + '_> {
    fn inputs(&self) -> usize {
        (**self).inputs()
    }

    fn apply(&self, inputs: &Matrix, gemm: Gemm<'_, '_>) -> Result<Matrix> {
        (**self).apply(inputs, gemm)
    }
}

pub(super) fn rounded(inputs: &Matrix, rounding: Option<InputRounding>) -> Cow<'_, Matrix> {
    let mut inputs = Cow::Borrowed(inputs);
    if let Some(rounding) = rounding {
        rounding.apply(inputs.to_mut());
    }
    inputs
}

/// An RMSNorm.
pub(super) struct Norm {
    pub stored: Slice,
    pub weight: Vec<f32>,
    pub epsilon: f32,
}

impl Norm {
    pub fn apply(&self, values: &mut Matrix) {
        values.edit_columns(|_, token| self.normalize(token));
    }

    pub fn applied(&self, values: &Matrix) -> Matrix {
        let mut values = values.clone();
        self.apply(&mut values);
        values
    }

    /// Normalizes each chunk of the weight's length separately, as per-head QK norms need.
    pub fn normalize(&self, values: &mut [f32]) {
        for run in values.chunks_exact_mut(self.weight.len()) {
            let scale = (mean_square(run) + self.epsilon).sqrt().recip();
            for (value, weight) in run.iter_mut().zip(&self.weight) {
                *value = *value * scale * weight;
            }
        }
    }
}
