//! `Solver`: quantizing one weight matrix, given the Hessian (H = XᵀX) of its inputs. This file
//! damps, orders and factors H and fits the weights by least squares; `gptq` then rounds them,
//! in `waves`. In a calibration, H is built by `layer_fit::Problem::new`.

use std::fmt;
use std::ops::ControlFlow;

use ndarray::ArrayRef2;

use super::cholesky::Cholesky;
use super::fisher::Fisher;
use super::gptq::round;
use super::grid::{Grid, with_grid};
use super::quantized::Quantized;
use super::waves::Waves;
use crate::encoding::method::BlockEncoder;
use crate::error::{Result, ensure, error};

use crate::model::gemm::{Gemm, Precision};
use crate::model::matrix::Matrix;
use crate::model::memory::check_memory;
use crate::progress::{Monitor, Progress};
use crate::region::cut;
use crate::tensor::{MxTensor, Quantizer};

/// The factor by which fitting and rounding may exceed the original weights' largest magnitude.
pub const HEADROOM: f32 = 2.0;

/// The GPTQ solver that [`Calibration`](super::Calibration) quantizes each projection with. It
/// works on any linear layer whose inputs the caller has seen.
///
/// The solver fits the weights by damped least squares, rounds them by GPTQ with a scale search for
/// each block, and refines them by coordinate descent. Layers with the same inputs can share one.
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
#[doc(alias = "GPTQ", alias = "Hessian")]
pub struct Solver {
    pub(super) hessian: Matrix,
    /// The number of inputs that the Hessian is the sum of, which sets its damping.
    pub(super) tokens: usize,
    /// The cached factorization, with the block length that it is ordered for.
    damped: Option<(usize, DampedHessian)>,
}

impl Solver {
    /// Makes a solver from `hessian`, the sum of `x xᵀ` over the layer's inputs `x`. Only its lower
    /// triangle is used. When quantizing layer after layer, take `x` from the quantized model.
    ///
    /// # Errors
    ///
    /// If `hessian` is not square or not finite, or memory has no room for three of its size.
    pub fn new(hessian: &ArrayRef2<f32>) -> Result<Self> {
        let len = hessian.nrows();
        let shape = hessian.shape();
        ensure!(
            len > 0 && hessian.is_square(),
            Shape,
            "the Hessian must be square and not empty, but has shape {shape:?}"
        );
        check_memory(
            "solving",
            3.0 * 4.0 * hessian.len() as f64,
            "use a layer with fewer input channels",
        )?;
        check_finite(hessian, "the Hessian's entries")?;
        Ok(Self::of_matrix(
            Matrix::by_columns(len, len, |column, values| {
                for (row, value) in values.iter_mut().enumerate() {
                    *value = hessian[(row.max(column), row.min(column))];
                }
            }),
            usize::MAX,
        ))
    }

    /// Quantizes `weight`, of shape `[outputs, inputs]`, so that its outputs change least.
    ///
    /// With a `residual_correlation` of the same shape, the sum of `(y - weight x) xᵀ`, the outputs
    /// aim at the targets `y` instead, and so make up for what earlier layers have lost. The
    /// quantizer gives the format and the [`tensor_amax`](Quantizer::tensor_amax).
    ///
    /// # Errors
    ///
    /// If the shapes do not fit, if a value is not finite, if the Hessian is not positive definite
    /// even when damped, or if the quantizer has any other option.
    pub fn quantize(
        &mut self,
        quantizer: Quantizer,
        weight: &ArrayRef2<f32>,
        residual_correlation: Option<&ArrayRef2<f32>>,
    ) -> Result<MxTensor> {
        self.quantize_with(quantizer, weight, residual_correlation, |_| ControlFlow::Continue(()))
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
        residual_correlation: Option<&ArrayRef2<f32>>,
        observer: impl FnMut(Progress) -> ControlFlow<()> + Send,
    ) -> Result<MxTensor> {
        ensure!(
            quantizer.has_only_usual_options(),
            InvalidArgument,
            "the solver chooses scales and codes itself, so it takes no rule, rounding, overflow or axis"
        );
        let shape = [weight.nrows(), self.hessian.rows()];
        let weight = matrix_of(weight, shape, "the weights")?;
        let residual_correlation = match residual_correlation {
            Some(residual_correlation) => {
                matrix_of(residual_correlation, shape, "the residual correlations")?
            }
            None => Matrix::zeros(weight.rows(), weight.columns()),
        };
        let encoder = BlockEncoder::Mx(quantizer.encoder(|| weight.amax() * HEADROOM)?);
        let monitor = Monitor::new(observer);
        monitor.start("solving", 0)?;
        let gemm = Gemm { precision: Precision::F32, monitor: &monitor };
        match self.solve(&encoder, &weight, &residual_correlation, Fisher::default(), gemm)? {
            Quantized::Mx(tensor) => Ok(tensor),
            _ => unreachable!("a quantizer has none of the companions"),
        }
    }

    pub(super) fn of_matrix(hessian: Matrix, tokens: usize) -> Self {
        Self { hessian, tokens, damped: None }
    }

    pub(super) fn solve(
        &mut self,
        encoder: &BlockEncoder,
        weight: &Matrix,
        residual_correlation: &Matrix,
        fisher: Fisher,
        gemm: Gemm<'_, '_>,
    ) -> Result<Quantized> {
        let group_len = with_grid!(encoder, grid => grid.group_len());
        let damped = match self.damped.take().filter(|(len, _)| *len == group_len) {
            Some((_, damped)) => damped,
            None => DampedHessian::new(&self.hessian, group_len, self.tokens, gemm)?,
        };
        let mut waves = Waves::new(damped.solve(weight, residual_correlation, gemm)?, fisher);
        while let Some((_, ideal)) = waves.current() {
            let bands =
                with_grid!(encoder, grid => round(&ideal, &self.hessian, &damped, grid, gemm));
            waves.advance(encoder, &bands?, gemm)?;
        }
        self.damped = Some((group_len, damped));
        waves.finish(encoder)
    }
}

impl fmt::Debug for Solver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Solver").field("inputs", &self.hessian.rows()).finish_non_exhaustive()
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

/// The least and the most damping `Λ`, relative to the Hessian's diagonal. Both are far above GPTQ's
/// usual `percdamp`, because they also keep the fit toward the original's outputs from memorizing
/// the text.
const DAMPING: [f32; 2] = [0.2, 0.6];
/// Beyond so many tokens for each channel, the damping falls as the noise of their statistics does.
const FEW_TOKENS: f32 = 8.0;
/// The share of a channel's damping that follows its own diagonal entry, rather than the mean.
const PER_CHANNEL_SHARE: f32 = 0.25;

/// The damped Hessian `H + Λ` and its Cholesky factor, with channels in the order of rounding.
///
/// Rounding starts at the last channel, and passes each error on to those before it. So the blocks,
/// and the channels within each, are sorted to have the largest diagonal entry (their *activity*)
/// last. This is GPTQ's act-order, with blocks kept whole.
pub(super) struct DampedHessian {
    /// The channel at each position.
    pub order: Vec<usize>,
    /// The diagonal of `Λ`, by channel.
    pub damping: Vec<f32>,
    pub cholesky: Cholesky,
}

impl DampedHessian {
    /// Damps and factors `hessian`. Damping copes with dead channels, or fewer tokens than
    /// channels.
    pub fn new(
        hessian: &Matrix,
        block_len: usize,
        tokens: usize,
        gemm: Gemm<'_, '_>,
    ) -> Result<Self> {
        let len = hessian.rows();
        let activity: Vec<_> = hessian.diagonal().collect();
        let order = act_order(&activity, block_len);
        for damping in dampings(&activity, tokens) {
            let damped = Matrix::by_columns(len, len, |position, column| {
                let hessian = hessian.column(order[position]);
                for (value, &channel) in column.iter_mut().zip(&order).skip(position) {
                    *value = hessian[channel];
                }
                column[position] += damping[order[position]];
            });
            if let Some(cholesky) = Cholesky::new(damped, gemm.exact())? {
                return Ok(Self { order, damping, cholesky });
            }
        }
        Err(error!(
            NonFinite,
            "the Hessian is not positive definite: its inputs may be NaN or infinite"
        ))
    }

    /// For each channel, what an error of power 1 in its weight adds to the squared error of the
    /// outputs, once the channels that are rounded later have made up for it.
    pub fn residual_activity(&self, gemm: Gemm<'_, '_>) -> Result<Vec<f32>> {
        // The error adds the pivot's square to the damped loss, of which `Λ`'s share is taken off.
        let len = self.order.len();
        let mut roots = Matrix::by_columns(len, len, |position, column| {
            column[position] = self.damping[self.order[position]].sqrt();
        });
        self.cholesky.solve_lower(&mut roots, gemm.exact())?;
        let mut activity = vec![0.0; len];
        let each = self.cholesky.lower.diagonal().zip(roots.row_squares(|_| 1.0));
        for (&channel, (pivot, share)) in self.order.iter().zip(each) {
            activity[channel] = pivot * pivot * (1.0 - share).max(0.0);
        }
        Ok(activity)
    }

    /// The weights near `prior` whose outputs come closest to the targets.
    /// `residual_correlation` is the inputs' correlation with the prior's residuals.
    pub fn solve(
        &self,
        prior: &Matrix,
        residual_correlation: &Matrix,
        gemm: Gemm<'_, '_>,
    ) -> Result<Matrix> {
        let mut change = residual_correlation.select(&self.order, 0..prior.columns());
        self.cholesky.solve(&mut change, gemm.exact())?;
        let mut ideal = change.unordered(&self.order);
        ideal.add_scaled(prior, 1.0);
        Ok(ideal)
    }
}

/// The diagonal of `Λ` for a Hessian with this diagonal, and stronger ones to try if that fails.
pub fn dampings(activity: &[f32], tokens: usize) -> [Vec<f32>; 3] {
    let [least, most] = DAMPING;
    let damping =
        (most * (FEW_TOKENS * activity.len() as f32 / tokens as f32).sqrt()).clamp(least, most);
    let mean = (activity.iter().sum::<f32>() / activity.len() as f32).max(f32::MIN_POSITIVE.sqrt());
    let mixed = |entry: &f32| (1.0 - PER_CHANNEL_SHARE) * mean + PER_CHANNEL_SHARE * entry;
    [1.0, 10.0, 100.0]
        .map(|retry| activity.iter().map(|entry| retry * damping * mixed(entry)).collect())
}

/// The channel at each position of the damped Hessian.
pub fn act_order(activity: &[f32], block_len: usize) -> Vec<usize> {
    let mut blocks: Vec<Vec<_>> = cut(0..activity.len(), block_len).map(Vec::from_iter).collect();
    for block in &mut blocks {
        block.sort_by(|&a, &b| activity[a].total_cmp(&activity[b]));
    }
    let total = |block: &[usize]| block.iter().map(|&channel| activity[channel]).sum::<f32>();
    // A short block goes last, so that every block starts at a multiple of the length.
    blocks.sort_by(|a, b| b.len().cmp(&a.len()).then(total(a).total_cmp(&total(b))));
    blocks.concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::element::random_bits;
    use crate::model::gemm::Precision;
    use crate::progress::Monitor;

    #[test]
    fn a_channel_that_another_repeats_has_little_residual_activity() {
        let monitor = Monitor::silent();
        let gemm = Gemm { precision: Precision::F32, monitor: &monitor };
        let hessian = Matrix::from_values(3, vec![1.0, 1.0, 0.0, 1.0, 1.0, 0.0, 0.0, 0.0, 1.0]);
        let damped = DampedHessian::new(&hessian, 32, usize::MAX, gemm).unwrap();
        let found = damped.residual_activity(gemm).unwrap();
        // The first takes over all of the second's error but the share that damping holds back.
        let expected = [1.0, (DAMPING[0] / (1.0 + DAMPING[0])).powi(2), 1.0];
        assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5), "{found:?}");
    }

    #[test]
    fn the_most_active_channels_are_rounded_first_and_blocks_stay_whole() {
        assert_eq!(act_order(&[9.0, 1.0, 2.0, 3.0, 0.5], 2), [2, 3, 1, 0, 4]);
    }

    #[test]
    fn the_solution_meets_the_damped_normal_equations() {
        let monitor = Monitor::silent();
        let gemm = Gemm { precision: Precision::F32, monitor: &monitor };
        let random = |columns: usize| {
            let value = |index: usize| random_bits((index * columns) as u64) as i64 as f32 / 9e18;
            Matrix::from_values(200, (0..200 * columns).map(value).collect())
        };
        let hessian = gemm.gram(&random(150)).unwrap();
        let prior = random(3);
        let residual_correlation = random(5);
        let residual_correlation =
            Matrix::from_values(200, residual_correlation.values[..600].to_vec());
        let damped = DampedHessian::new(&hessian, 32, 150, gemm).unwrap();
        let mut change = damped.solve(&prior, &residual_correlation, gemm).unwrap();
        change.add_scaled(&prior, -1.0);
        let mut explained = gemm.product(hessian.view(), change.view()).unwrap();
        let trace: f32 = (0..200).map(|channel| hessian.column(channel)[channel]).sum();
        let entry = |channel: usize| hessian.column(channel)[channel];
        let mixed = |channel| {
            (1.0 - PER_CHANNEL_SHARE) * trace / 200.0 + PER_CHANNEL_SHARE * entry(channel)
        };
        change.scale_rows(&(0..200).map(mixed).collect::<Vec<_>>());
        explained.add_scaled(&change, DAMPING[1]);
        explained.add_scaled(&residual_correlation, -1.0);
        assert!(explained.amax() < 1e-4, "{}", explained.amax());
    }
}
