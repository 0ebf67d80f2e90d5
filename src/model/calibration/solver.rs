//! Choosing the codes of one weight from the statistics of its inputs.

use std::fmt;
use std::ops::ControlFlow;

use ndarray::ArrayRef2;

use super::regression::Regression;
use super::rounding::round;
use crate::block::Encoder;
use crate::error::{Result, ensure};
use crate::model::matrix::Matrix;
use crate::model::memory::check_memory;
use crate::model::product::{Multiplier, Precision};
use crate::progress::{Monitor, Progress};
use crate::tensor::{MxTensor, Quantizer};

/// How far fitting and rounding may carry a weight past the largest of the original.
pub(super) const HEADROOM: f32 = 2.0;

/// What [`Calibration`](super::Calibration) quantizes each projection with, for any linear layer
/// whose inputs the caller has seen.
///
/// It fits the weights by damped least squares, rounds them by GPTQ with a search of each block's
/// scale, and polishes the result. Layers that read the same inputs can share one.
///
/// ```
/// use microscale::model::Solver;
/// use microscale::ndarray::{Array2, Ix2};
/// use microscale::{Format, MxTensor, Quantizer};
///
/// let x = Array2::from_shape_fn((200, 64), |(token, channel)| ((token * (channel % 5 + 1)) as f32).sin());
/// let weight = Array2::from_shape_fn((8, 64), |(row, channel)| ((row * 64 + channel) as f32).powi(2).cos());
/// let error = |tensor: MxTensor| {
///     let gaps = tensor.dequantize::<f32>().into_dimensionality::<Ix2>().unwrap() - &weight;
///     x.dot(&gaps.t()).pow2().sum()
/// };
///
/// let quantizer = Quantizer::new(Format::MXFP4);
/// let solved = Solver::new(&x.t().dot(&x))?.quantize(quantizer, &weight, None)?;
/// assert!(error(solved) < error(quantizer.quantize(&weight)?) / 4.0);
/// # Ok::<(), microscale::Error>(())
/// ```
pub struct Solver {
    pub(super) moments: Matrix,
    /// With the block length that it is ordered for.
    regression: Option<(usize, Regression)>,
}

impl Solver {
    /// `moments` is the sum of `x xᵀ` over the layer's inputs `x`, of which only the lower triangle
    /// is used. In a model that is quantized layer after layer, they are the quantized model's.
    ///
    /// # Errors
    ///
    /// Unless it is a square of finite values, and memory has room for three of its size.
    pub fn new(moments: &ArrayRef2<f32>) -> Result<Self> {
        let len = moments.nrows();
        let shape = moments.shape();
        ensure!(len > 0 && moments.is_square(), Shape, "moments of shape {shape:?} are no square");
        check_memory("solving", 3.0 * 4.0 * moments.len() as f64, "fewer inputs take less")?;
        check_finite(moments, "the moments of the inputs")?;
        Ok(Self::of_matrix(Matrix::by_columns(len, len, |column, values| {
            for (row, value) in values.iter_mut().enumerate() {
                *value = moments[(row.max(column), row.min(column))];
            }
        })))
    }

    /// Quantizes `weight`, of shape `[outputs, inputs]`, so that its outputs change least.
    ///
    /// With a `shortfall` of the same shape, the sum of `(y - weight x) xᵀ`, the outputs aim at the
    /// targets `y` instead, and so make up for what earlier layers have lost. The quantizer
    /// gives the format and the [`tensor_amax`](Quantizer::tensor_amax).
    ///
    /// # Errors
    ///
    /// If the shapes do not fit, if a value is not finite, if the moments are those of no inputs,
    /// or if the quantizer has any other option.
    pub fn quantize(
        &mut self,
        quantizer: Quantizer,
        weight: &ArrayRef2<f32>,
        shortfall: Option<&ArrayRef2<f32>>,
    ) -> Result<MxTensor> {
        self.quantize_with(quantizer, weight, shortfall, |_| ControlFlow::Continue(()))
    }

    /// Like [`quantize`](Self::quantize), with an observer that can cancel.
    ///
    /// # Errors
    ///
    /// As [`quantize`](Self::quantize), or if it is cancelled.
    pub fn quantize_with(
        &mut self,
        quantizer: Quantizer,
        weight: &ArrayRef2<f32>,
        shortfall: Option<&ArrayRef2<f32>>,
        observer: impl FnMut(Progress) -> ControlFlow<()> + Send,
    ) -> Result<MxTensor> {
        ensure!(
            quantizer.has_only_usual_options(),
            InvalidArgument,
            "the solver chooses scales and codes itself, so it takes no rule, rounding, overflow or axis"
        );
        let shape = [weight.nrows(), self.moments.rows()];
        let weight = matrix_of(weight, shape, "the weights")?;
        let shortfall = match shortfall {
            Some(shortfall) => matrix_of(shortfall, shape, "the shortfalls")?,
            None => Matrix::zeros(weight.rows(), weight.columns()),
        };
        let encoder = quantizer.encoder(|| weight.amax() * HEADROOM)?;
        let monitor = Monitor::new(observer);
        monitor.start("solving", 0)?;
        let multiplier = Multiplier { precision: Precision::F32, monitor: &monitor };
        self.solve(&encoder, &weight, &shortfall, multiplier)
    }

    pub(super) fn of_matrix(moments: Matrix) -> Self {
        Self { moments, regression: None }
    }

    pub(super) fn solve(
        &mut self,
        encoder: &Encoder,
        weight: &Matrix,
        shortfall: &Matrix,
        multiplier: Multiplier<'_, '_>,
    ) -> Result<MxTensor> {
        let block_len = encoder.format.len;
        let regression = match self.regression.take().filter(|(len, _)| *len == block_len) {
            Some((_, regression)) => regression,
            None => Regression::new(&self.moments, block_len, multiplier)?,
        };
        let ideal = regression.solve(weight, shortfall, multiplier)?;
        let tensor = round(&ideal, &self.moments, &regression, encoder, multiplier)?;
        self.regression = Some((block_len, regression));
        Ok(tensor)
    }
}

impl fmt::Debug for Solver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Solver").field("inputs", &self.moments.rows()).finish_non_exhaustive()
    }
}

fn matrix_of(values: &ArrayRef2<f32>, shape: [usize; 2], what: &str) -> Result<Matrix> {
    let found = values.shape();
    ensure!(found == shape, Shape, "{what} have shape {found:?}, not {shape:?}");
    check_finite(values, what)?;
    Ok(Matrix::from_values(values.ncols(), values.iter().copied().collect()))
}

fn check_finite(values: &ArrayRef2<f32>, what: &str) -> Result<()> {
    let is_finite = values.fold(true, |all, value| all & value.is_finite());
    ensure!(is_finite, NonFinite, "some of {what} are NaN or infinite");
    Ok(())
}
