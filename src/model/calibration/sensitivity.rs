//! What a backward pass measures before calibrating: the Fisher matrices of outputs, and for mixed
//! precision each tensor's sensitivity and each token's weight in the Hessians.
//!
//! Rounding leaves an error in proportion to the mean square `m` of a weight's block. GPTQ makes up
//! for all of it that the later channels can, which leaves channel `j` with its *residual activity*
//! `a`. With the [gradients](crate::model::backward) `g` of output `i`, an error of relative power
//! `ε` then costs each token
//!
//! ```text
//! KL ≈ ε / 2  Σ mean(g²)ᵢ mᵢⱼ aⱼ
//! ```
//!
//! The Hessian `H` weights each token by its gradients, so that the huge inputs of a token that
//! hardly matters count for little.

use std::fmt;

use super::fisher::Fisher;
use super::smoothing::channel_scales;
use super::solver::DampedHessian;
use crate::error::Result;
use crate::model::WINDOW;
use crate::model::backward::{Backward, Visit, Visited};
use crate::model::gemm::Gemm;
use crate::model::linear::Linear;
use crate::model::matrix::Matrix;
use crate::model::network::Network;
use crate::model::vectors::{add_scaled, mean_square};
use crate::region::cut;

const BLOCK_LEN: usize = 32;
/// The number of windows in a batch. The residual stream of each is held once for every layer.
pub(super) const BATCH_WINDOWS: usize = 6;
/// Sensitivities add half to a batch's time, so they are measured in one batch of this many. By
/// default that is one batch of the text, and one that the model has sampled.
const MEASURED_STEP: usize = 4;
/// Fisher matrices alone are measured on one window of this many, and on at least so many.
const FISHER_STEP: usize = 8;
const FEWEST_FISHER_WINDOWS: usize = 4;
/// The number of tokens at the start of a window that are left out of the loss. They have huge
/// activations, and their predictions are so easily upset that they would decide the mix of
/// formats. In real use they are a few among thousands.
const UNSCORED: usize = 16;
/// The exponent that turns a token's squared gradients into the multiplier of its errors. At one
/// half, `H` would be the true curvature, and would rest on too few tokens.
const TOKEN_WEIGHT_POWER: f32 = 0.35;
/// The floor added to each token's squared gradients, relative to its window's mean.
const GRADIENT_FLOOR: f32 = 0.02;

/// The results of the backward pass.
#[derive(Default)]
pub struct Sensitivity {
    /// For each tensor of the source, the KL divergence per unit of relative error power `ε`.
    pub sensitivities: Vec<f64>,
    pub(super) sublayers: Vec<Curvature>,
}

/// How much a backward pass measures. Each includes those before it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Extent {
    Channels,
    Tokens,
    Tensors,
}

/// What the errors of one sublayer cost.
#[derive(Clone, Default)]
pub(super) struct Curvature {
    /// Each token's weight in the projections that read the residual stream.
    pub token_weights: Vec<f32>,
    /// The Fisher matrices of queries, keys and values. Those of an MLP's inputs gain nothing.
    pub inputs: [Fisher; 3],
    /// That of the output projection. Experts write to one stream, so they share it.
    pub output: Fisher,
    /// The sum of the squared gradients of each channel that the input projections read.
    pub input_gradients: Vec<f32>,
    /// The same for the output projection. Experts have none, since few tokens reach each.
    pub combined_gradients: Vec<f32>,
}

impl fmt::Debug for Sensitivity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sensitivity").finish_non_exhaustive()
    }
}

/// The indices of the windows that Fisher matrices are measured on, of so many.
pub fn fisher_windows(windows: usize) -> impl ExactSizeIterator<Item = usize> {
    let count = (windows / FISHER_STEP).max(FEWEST_FISHER_WINDOWS).min(windows);
    (0..count).map(move |index| index * windows / count)
}

/// Turns the squared gradients of tokens into their weights. No window outweighs another, whatever
/// its kind of text.
pub fn weigh_tokens(squares: &mut [f32]) {
    for squares in squares.chunks_mut(WINDOW) {
        let mean = (squares.iter().sum::<f32>() / WINDOW as f32).max(f32::MIN_POSITIVE);
        for square in squares {
            *square = (*square / mean + GRADIENT_FLOOR).powf(TOKEN_WEIGHT_POWER);
        }
    }
}

impl Sensitivity {
    /// That of a runner which keeps the rest to itself.
    pub fn of_tensors(sensitivities: Vec<f64>) -> Self {
        Self { sensitivities, sublayers: Vec::new() }
    }

    /// Measures only what the solver takes. Unless tokens are weighed, a few windows are enough.
    pub(super) fn of_sublayers(
        network: &Network,
        tokens: &[u32],
        weighs_tokens: bool,
        gemm: Gemm<'_, '_>,
    ) -> Result<Self> {
        if weighs_tokens {
            return Self::measure(network, tokens, Extent::Tokens, gemm);
        }
        let window = |index: usize| &tokens[index * WINDOW..][..WINDOW];
        let few: Vec<_> = fisher_windows(tokens.len() / WINDOW).flat_map(window).copied().collect();
        Self::measure(network, &few, Extent::Channels, gemm)
    }

    /// Runs the forward and backward passes over `tokens`. The model must have an output head.
    pub(in crate::model) fn new(
        network: &Network,
        tokens: &[u32],
        gemm: Gemm<'_, '_>,
    ) -> Result<Self> {
        Self::measure(network, tokens, Extent::Tensors, gemm)
    }

    fn measure(
        network: &Network,
        tokens: &[u32],
        extent: Extent,
        gemm: Gemm<'_, '_>,
    ) -> Result<Self> {
        let pass = &Backward { network, sequence_len: WINDOW, unscored: UNSCORED, gemm };
        let layers = network.layers().len();
        let batches = cut(0..tokens.len(), BATCH_WINDOWS * WINDOW).collect::<Vec<_>>();
        gemm.monitor.start("measuring", (3 * layers * batches.len()) as u64)?;
        let token_weights = vec![0.0; if extent == Extent::Channels { 0 } else { tokens.len() }];
        let mut sensitivity = Self {
            sensitivities: vec![0.0; network.weights.reader.checkpoint.tensors().len()],
            sublayers: vec![Curvature { token_weights, ..Curvature::default() }; 2 * layers],
        };
        let mut measured = 0;
        for (index, batch) in batches.into_iter().enumerate() {
            let has_sensitivities = extent == Extent::Tensors && index % MEASURED_STEP == 0;
            measured += if has_sensitivities { batch.len() } else { 0 };
            sensitivity.add_batch(pass, &tokens[batch.clone()], batch.start, has_sensitivities)?;
        }

        sensitivity.sensitivities.iter_mut().for_each(|sum| *sum /= 2.0 * measured.max(1) as f64);
        sensitivity.sublayers.iter_mut().for_each(|each| weigh_tokens(&mut each.token_weights));
        Ok(sensitivity)
    }

    fn add_batch(
        &mut self,
        pass: &Backward<'_, '_>,
        tokens: &[u32],
        first: usize,
        measures_sensitivities: bool,
    ) -> Result<()> {
        let weights = &pass.network.weights;
        let embedded = pass.network.embed(tokens)?;
        let trace = pass.trace(embedded.clone())?;
        let gradients = match measures_sensitivities {
            true => self.measure_head(pass, &trace.hidden)?,
            false => pass.backward_head(&pass.network.head_parts()?, &trace.hidden, |_, _| ())?,
        };
        let gradients = pass.run(trace, gradients, &mut |visit| {
            self.sublayers[visit.sublayer].add(&visit, first, pass.gemm)?;
            if measures_sensitivities {
                add_sensitivities(pass, &visit, &mut self.sensitivities)
            } else {
                Ok(())
            }
        })?;
        if !measures_sensitivities {
            return Ok(());
        }
        let lookups = column_squares(&gradients).into_iter().zip(embedded.column_mean_squares());
        self.sensitivities[weights.embedding().weight.tensor()] +=
            lookups.map(|(gradients, square)| f64::from(gradients * square)).sum::<f64>();
        Ok(())
    }

    /// Adds the head's sensitivity, and returns the gradients of the final hidden states.
    fn measure_head(&mut self, pass: &Backward<'_, '_>, hidden: &Matrix) -> Result<Matrix> {
        let mut exposure = Exposure::new(hidden.rows());
        let unscaled = vec![1.0; hidden.rows()];
        let mut token_squares = vec![0.0; hidden.columns()];
        let gradients =
            pass.backward_head(&pass.network.head_parts()?, hidden, |part, gradients| {
                exposure.add(part, gradients, &unscaled);
                add_scaled(&mut token_squares, &column_squares(gradients), 1.0);
            })?;
        let activity = residual_activity(pass, hidden.clone(), &token_squares)?;
        self.sensitivities[pass.network.weights.head()?.weight.tensor()] +=
            exposure.loss(&activity);
        Ok(gradients)
    }
}

impl Curvature {
    /// Adds a visit's gradients. Its batch starts at token `first`.
    fn add(&mut self, visit: &Visit<'_>, first: usize, gemm: Gemm<'_, '_>) -> Result<()> {
        if visit.kind == Visited::Output {
            add_squares(&mut self.combined_gradients, visit.input_gradients);
        }
        if matches!(visit.kind, Visited::Output | Visited::ExpertOutput) {
            return self.output.add(&visit.gradients[0], gemm);
        }
        add_squares(&mut self.input_gradients, visit.input_gradients);
        for (index, (linear, gradients)) in visit.linears.iter().zip(visit.gradients).enumerate() {
            if !self.token_weights.is_empty() {
                let error_power = mean_square(&linear.weight.values);
                for (token, square) in visit.tokens.iter().zip(column_squares(gradients)) {
                    self.token_weights[first + token] += error_power * square;
                }
            }
            if visit.kind == Visited::AttentionInputs {
                self.inputs[index].add(gradients, gemm)?;
            }
        }
        Ok(())
    }
}

fn add_squares(sums: &mut Vec<f32>, gradients: &Matrix) {
    sums.resize(gradients.rows(), 0.0);
    add_scaled(sums, &gradients.row_squares(|_| 1.0), 1.0);
}

fn add_sensitivities(
    pass: &Backward<'_, '_>,
    visit: &Visit<'_>,
    sensitivities: &mut [f64],
) -> Result<()> {
    let &Visit { linears, inputs, gradients, .. } = visit;
    let mut weight_squares = vec![0.0; inputs.rows()];
    for linear in linears {
        add_scaled(&mut weight_squares, &linear.weight.row_squares(|_| 1.0), 1.0);
    }
    let scales = channel_scales(&inputs.row_squares(|_| 1.0), &weight_squares, None);
    let mut smoothed = inputs.clone();
    smoothed.scale_rows(&scales.iter().map(|scale| scale.recip()).collect::<Vec<_>>());

    for (linear, gradients) in linears.iter().zip(gradients) {
        let activity = residual_activity(pass, smoothed.clone(), &column_squares(gradients));
        let activity = pass
            .network
            .weights
            .reader
            .stored_tensor(&linear.stored.weight)
            .locate_error(activity)?;
        let mut exposure = Exposure::new(inputs.rows());
        exposure.add(linear, gradients, &scales);
        sensitivities[linear.stored.weight.tensor()] += exposure.loss(&activity);
    }
    Ok(())
}

/// For each block of inputs, the sum over the outputs of `Σ g²` times `m`.
struct Exposure(Vec<f64>);

impl Exposure {
    fn new(inputs: usize) -> Self {
        Self(vec![0.0; inputs.div_ceil(BLOCK_LEN)])
    }

    /// Adds a projection, whose weights are to be multiplied by the smoothing `scales`.
    fn add(&mut self, linear: &Linear, gradients: &Matrix, scales: &[f32]) {
        let of_outputs = gradients.row_squares(|_| 1.0);
        let mut squares = linear.weight.row_squares(|output| of_outputs[output].sqrt());
        squares.iter_mut().zip(scales).for_each(|(square, scale)| *square *= scale * scale);
        for (sum, block) in self.0.iter_mut().zip(squares.chunks(BLOCK_LEN)) {
            *sum += f64::from(block.iter().sum::<f32>()) / block.len() as f64;
        }
    }

    fn loss(&self, activity: &[f32]) -> f64 {
        let blocks = activity.chunks(BLOCK_LEN).map(|block| f64::from(block.iter().sum::<f32>()));
        blocks.zip(&self.0).map(|(activity, exposure)| activity * exposure).sum()
    }
}

/// The residual activity `a` of each channel, with tokens weighted in proportion to
/// `token_squares`.
fn residual_activity(
    pass: &Backward<'_, '_>,
    mut inputs: Matrix,
    token_squares: &[f32],
) -> Result<Vec<f32>> {
    let total = token_squares.iter().sum::<f32>().max(f32::MIN_POSITIVE);
    inputs.scale_columns(|token| (token_squares[token] / total).sqrt());
    let damped =
        DampedHessian::new(&pass.gemm.gram(&inputs)?, BLOCK_LEN, inputs.columns(), pass.gemm)?;
    damped.residual_activity(pass.gemm)
}

fn column_squares(matrix: &Matrix) -> Vec<f32> {
    matrix.column_mean_squares().into_iter().map(|mean| mean * matrix.rows() as f32).collect()
}
