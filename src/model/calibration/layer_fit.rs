//! Calibrating one sublayer (attention or MLP), or the output head: smoothing, then a least-squares
//! fit and GPTQ for each projection in turn. `layers` calls it.
//!
//! Two residual streams run side by side, the original's `h` and the quantized model's `h'`. A
//! projection with weights `W` reads `x` in the one and `x'` in the other, where `x'` is rounded if
//! engines will round it. Over all tokens, with weights `w` and targets `y`, its new weights are
//!
//! ```text
//! V = argmin  Σ w² ‖V x' - y‖²  +  trace((V - W) Λ (V - W)ᵀ)
//!   = W + Σ w² (y - W x') x'ᵀ (H + Λ)⁻¹          where H = Σ w² x' x'ᵀ
//! ```
//!
//! with the Hessian `H` and a diagonal damping `Λ`, so that it also makes up for what earlier
//! projections lost. [GPTQ and coordinate descent](super::gptq) then round `V` to a `Q` that adds
//! little to the same sum, namely `trace((Q - V)ᵀ G (Q - V) (H + Λ))`, where `G` is the
//! [Fisher matrix](super::fisher) of the outputs, or the identity. Where `x'` is rounded, `V` goes
//! only [a share](super::Treatment::fit_share) of the way from `W`.
//!
//! | Projection | Target `y` | Weight `w` |
//! |---|---|---|
//! | Reads the residual stream | `W x` | `g e` |
//! | Writes to it | `W x + (h - h') g / (r Σ g²)` | `g / rms(h + r g W x)` |
//!
//! Here `g` is the routing weight that the original's router gives the branch, or 1; `e` is the
//! token's weight from the [backward pass](super::sensitivity), or 1; and `r` is the residual
//! scale. A token's branches thus share the correction of its drift `h - h'`, and errors count in
//! the unit that the next norm will divide by. Where a norm follows the branch, the drift is not
//! corrected, and `w` is divided by `rms(W x)` too. Projections that read the same inputs share `H`
//! and its Cholesky factor.

use super::expert_samples::{ENOUGH_TOKENS, ExpertSamples};
use super::fisher::Fisher;
use super::fitting::Fitting;
use super::layers::ResidualStreams;
use super::sensitivity::Curvature;
use super::smoothing::{Magnitudes, OUTPUT_RANGE, divided, smooth_inputs, smooth_output};
use super::solver::{HEADROOM, Solver};

use crate::error::Result;

use crate::model::linear::{Linear, LinearOp, rounded};
use crate::model::matrix::Matrix;
use crate::model::network::split_head;
use crate::model::routing::RoutedTokens;
use crate::model::sublayer::{Branch, Sublayer};
use crate::model::weights::Projection;

/// Quantizes `sublayer`, and advances both residual streams through it.
pub(super) fn fit(
    fitting: &mut Fitting<'_, '_>,
    sublayer: &Sublayer,
    curvature: &Curvature,
    streams: &mut ResidualStreams,
) -> Result<()> {
    let original = sublayer.normalize(&streams.original);
    let routed_tokens = sublayer.route(&original, fitting.gemm)?;
    let magnitudes = Magnitudes::of(fitting, sublayer)?;
    let scales =
        smooth_inputs(fitting, sublayer, &magnitudes, &original, &curvature.input_gradients)?;
    let reciprocals: Vec<_> = scales.iter().map(|scale| scale.recip()).collect();
    let mut quantized = sublayer.normalize(&streams.quantized);
    quantized.scale_rows(&reciprocals);

    let zeros = || Matrix::zeros(original.rows(), original.columns());
    let mut sums = ResidualStreams { original: zeros(), quantized: zeros() };
    let sublayer_fit = SublayerFit {
        sublayer,
        streams,
        curvature,
        routing_weight_squares: routing_weight_squares(&routed_tokens, original.columns()),
        input_amax: quantized.amax(),
        normed: ResidualStreams { original, quantized },
        input_weight_amax: magnitudes.input_amax(&scales) * OUTPUT_RANGE,
        output_weight_amax: magnitudes.output_amax * OUTPUT_RANGE,
        scales,
        reciprocals,
    };
    for (branch, routed) in sublayer.branches.iter().zip(&routed_tokens) {
        let samples = ExpertSamples::new(routed, sums.original.columns(), ENOUGH_TOKENS);
        fitting.result.undersampled += usize::from(samples.borrows);
        sublayer_fit.fit_branch(fitting, fitting.network.branch(branch)?, &samples, &mut sums)?;
    }
    sublayer.finish(&mut streams.original, sums.original);
    sublayer.finish(&mut streams.quantized, sums.quantized);
    Ok(())
}

/// The inputs and statistics that all branches of a sublayer are calibrated with.
struct SublayerFit<'a> {
    sublayer: &'a Sublayer,
    streams: &'a ResidualStreams,
    curvature: &'a Curvature,
    /// The normalized residual streams. The quantized model's uses the smoothed norm.
    normed: ResidualStreams,
    /// The smoothing scales that the input projections are multiplied by.
    scales: Vec<f32>,
    reciprocals: Vec<f32>,
    /// `Σ g²` of each token, over its branches.
    routing_weight_squares: Vec<f32>,
    /// The largest magnitude that the branches read.
    input_amax: f32,
    /// A bound on the input projections' weights. They share NVFP4's global scale, as engines that
    /// fuse them need.
    input_weight_amax: f32,
    /// A bound on the output projections' weights, which share a global scale too.
    output_weight_amax: f32,
}

impl SublayerFit<'_> {
    /// Smooths and quantizes a branch, and adds its outputs in each model to `sums`.
    fn fit_branch(
        &self,
        fitting: &mut Fitting<'_, '_>,
        mut branch: Branch<Linear>,
        samples: &ExpertSamples,
        sums: &mut ResidualStreams,
    ) -> Result<()> {
        let sublayer = self.sublayer;
        let gemm = fitting.gemm;
        let routed = &samples.routed;
        let original = routed.gather(&self.normed.original);
        let combined = sublayer.combine(&branch, &original, &[], gemm)?;
        let outputs = branch.output.apply(&combined, gemm)?;
        routed.add_to(&mut sums.original, &outputs);
        let mut weights = self.output_weights(samples, &outputs);

        branch.inputs.iter_mut().for_each(|linear| linear.weight.scale_rows(&self.scales));
        let activity = combined.row_squares(|token| samples.weights[token]);
        let mut fishers = self.curvature.inputs.clone();
        let (gradients, [.., values]) = (&self.curvature.combined_gradients, &mut fishers);
        let scales = smooth_output(fitting, sublayer, &mut branch, &activity, gradients, values)?;
        let powers = divided(combined, &scales).column_mean_squares();

        let quantized = routed.gather(&self.normed.quantized);
        let inputs = [&*original, &*quantized];
        self.fit_inputs(fitting, &mut branch.inputs, fishers, inputs, samples)?;
        fitting.measure_cache(sublayer, &branch, &quantized)?;
        let mut combined = sublayer.combine(&branch, &quantized, &[], gemm)?;
        discount_outliers(&mut weights, &powers, &combined.column_mean_squares());
        let targets = self.targets(routed, outputs, &branch.output);
        self.fit_output(fitting, &mut branch.output, &mut combined, targets, &weights)?;
        routed.add_to(&mut sums.quantized, &branch.output.apply(&combined, gemm)?);
        Ok(())
    }

    fn fit_inputs(
        &self,
        fitting: &mut Fitting<'_, '_>,
        linears: &mut [Linear],
        fishers: [Fisher; 3],
        [original, quantized]: [&Matrix; 2],
        samples: &ExpertSamples,
    ) -> Result<()> {
        let Some(first) = linears.iter().find(|linear| fitting.method(&linear.stored).is_some())
        else {
            return Ok(());
        };
        let each = samples.weights.iter().zip(&samples.routed.tokens);
        let token_weight = |token: usize| self.curvature.token_weights.get(token).unwrap_or(&1.0);
        let weights: Vec<_> = each.map(|(weight, &token)| weight * token_weight(token)).collect();
        let inputs = SublayerInputs {
            original,
            reciprocals: &self.reciprocals,
            quantized,
            weights: &weights,
            amax: self.input_amax,
        };
        let mut solver = InputSolver::new(fitting, &first.stored, &inputs, self.input_weight_amax)?;
        let mut each = linears.iter_mut().zip(fishers);
        each.try_for_each(|(linear, fisher)| solver.fit(fitting, linear, fisher))
    }

    /// Quantizes the output projection, and leaves `inputs` rounded as engines will round them.
    fn fit_output(
        &self,
        fitting: &mut Fitting<'_, '_>,
        linear: &mut Linear,
        inputs: &mut Matrix,
        mut targets: Matrix,
        weights: &[f32],
    ) -> Result<()> {
        if fitting.method(&linear.stored).is_none() {
            return Ok(());
        }
        let gemm = fitting.gemm;
        linear.rounding = fitting.input_rounding(&linear.stored, inputs.amax());
        if let Some(rounding) = linear.rounding {
            rounding.apply(inputs);
        }
        inputs.scale_columns(|token| weights[token]);
        targets.scale_columns(|token| weights[token]);
        let mut residual_correlation = gemm.product(inputs.view(), targets.view().t())?;
        let mut problem = Problem::new(fitting, inputs, self.output_weight_amax)?;
        let explained =
            gemm.exact().product(problem.solver.hessian.view(), linear.weight.view())?;
        residual_correlation.add_scaled(&explained, -1.0);
        drop((explained, targets));
        problem.solve(fitting, linear, residual_correlation, self.curvature.output.clone())?;

        inputs.scale_columns(|token| weights[token].recip());
        linear.rounding = None;
        Ok(())
    }

    /// The weights `w` of the output projection's tokens, given the original's outputs.
    fn output_weights(&self, samples: &ExpertSamples, outputs: &Matrix) -> Vec<f32> {
        let routing_weights = &samples.routed.routing_weights;
        let mut added = outputs.clone();
        added.scale_columns(|token| routing_weights[token]);
        let mut stream = samples.routed.gather(&self.streams.original).into_owned();
        self.sublayer.finish(&mut stream, added);

        let unit = |square: f32| (square + 1e-12).sqrt().recip();
        let mut units: Vec<_> = stream.column_mean_squares().into_iter().map(unit).collect();
        if self.sublayer.output_norm.is_some() {
            let each = units.iter_mut().zip(outputs.column_mean_squares());
            each.for_each(|(combined_unit, square)| *combined_unit *= unit(square));
        }
        units.iter().zip(&samples.weights).map(|(unit, weight)| unit * weight).collect()
    }

    /// The targets `y` of the output projection, given the original's outputs.
    fn targets(&self, routed: &RoutedTokens, mut outputs: Matrix, linear: &Linear) -> Matrix {
        outputs.edit_columns(|index, targets| {
            let bias = linear.bias.iter().flatten();
            targets.iter_mut().zip(bias).for_each(|(target, bias)| *target -= bias);
            if self.sublayer.output_norm.is_some() {
                return;
            }
            let token = routed.tokens[index];
            let portion = routed.routing_weights[index]
                / (self.sublayer.residual_scale * self.routing_weight_squares[token]);
            let each = self
                .streams
                .original
                .column(token)
                .iter()
                .zip(self.streams.quantized.column(token));
            for (target, (original, quantized)) in targets.iter_mut().zip(each) {
                *target += portion * (original - quantized);
            }
        });
        outputs
    }
}

/// Lowers the weights of tokens whose inputs have far more power than in the original. A massive
/// activation that only the quantized model has would else make the fit shrink the weights that
/// produce all others.
fn discount_outliers(weights: &mut [f32], original: &[f32], quantized: &[f32]) {
    const MOST_GROWTH: f32 = 2.0;
    for (weight, (original, quantized)) in weights.iter_mut().zip(original.iter().zip(quantized)) {
        if *quantized > MOST_GROWTH * original {
            *weight *= (MOST_GROWTH * original / quantized).max(1e-6);
        }
    }
}

fn routing_weight_squares(routed_tokens: &[RoutedTokens], tokens: usize) -> Vec<f32> {
    let mut sums = vec![f32::MIN_POSITIVE; tokens];
    for (&token, routing_weight) in
        routed_tokens.iter().flat_map(|routed| routed.tokens.iter().zip(&routed.routing_weights))
    {
        sums[token] += routing_weight * routing_weight;
    }
    sums
}

/// The least-squares problem of projections that share one Hessian and one global scale.
struct Problem {
    solver: Solver,
    /// The largest weight magnitude that NVFP4's global scale must cover.
    weight_amax: f32,
}

impl Problem {
    /// Computes the Hessian of `inputs`, which are already multiplied by `w`.
    fn new(fitting: &Fitting<'_, '_>, inputs: &Matrix, weight_amax: f32) -> Result<Self> {
        let solver = Solver::of_matrix(fitting.gemm.gram(inputs)?, inputs.columns());
        Ok(Self { solver, weight_amax })
    }

    /// Quantizes `linear` in place and records the result, unless it stays dense.
    fn solve(
        &mut self,
        fitting: &mut Fitting<'_, '_>,
        linear: &mut Linear,
        mut residual_correlation: Matrix,
        fisher: Fisher,
    ) -> Result<()> {
        let Some(method) = fitting.method(&linear.stored) else { return Ok(()) };
        let encoder = method.encoder(|| self.weight_amax)?;
        let share = fitting
            .treatment(&linear.stored.weight)
            .fit_share(self.solver.tokens, linear.weight.rows());
        residual_correlation.scale_columns(|_| share);
        let tensor = self.solver.solve(
            &encoder,
            &linear.weight,
            &residual_correlation,
            fisher,
            fitting.gemm,
        );
        let tensor = fitting
            .network
            .weights
            .reader
            .stored_tensor(&linear.stored.weight)
            .locate_error(tensor)?;

        fitting.record(linear, tensor)
    }
}

/// The inputs of some projections in each model, with a column for each token.
pub(super) struct SublayerInputs<'a> {
    pub original: &'a Matrix,
    /// The reciprocals of the smoothing scales, which make `original` comparable to `quantized`.
    pub reciprocals: &'a [f32],
    pub quantized: &'a Matrix,
    /// The multiplier `w` of each token's errors.
    pub weights: &'a [f32],
    /// The largest magnitude that the quantized model reads.
    pub amax: f32,
}

/// The solver for projections that read the residual stream: QKV, gate and up, or the head.
pub(super) struct InputSolver {
    problem: Problem,
    /// `Σ w² x' (x - x')ᵀ`, which times a weight matrix gives its residual correlation.
    cross: Matrix,
    input_amax: f32,
}

impl InputSolver {
    /// Gathers the statistics, assuming that all projections round their inputs as `first` does.
    pub fn new(
        fitting: &Fitting<'_, '_>,
        first: &Projection,
        inputs: &SublayerInputs<'_>,
        weight_amax: f32,
    ) -> Result<Self> {
        let &SublayerInputs { original, reciprocals, quantized, weights, amax } = inputs;
        let mut inputs = rounded(quantized, fitting.input_rounding(first, amax)).into_owned();
        let gaps = Matrix::by_columns(inputs.rows(), inputs.columns(), |token, gaps| {
            let each = original.column(token).iter().zip(reciprocals).zip(inputs.column(token));
            for (gap, ((original, reciprocal), rounded_input)) in gaps.iter_mut().zip(each) {
                *gap = weights[token] * (original * reciprocal - rounded_input);
            }
        });
        inputs.scale_columns(|token| weights[token]);
        let cross = fitting.gemm.product(inputs.view(), gaps.view().t())?;
        Ok(Self { problem: Problem::new(fitting, &inputs, weight_amax)?, cross, input_amax: amax })
    }

    /// Quantizes `linear` in place and records the result, unless it stays dense.
    pub fn fit(
        &mut self,
        fitting: &mut Fitting<'_, '_>,
        linear: &mut Linear,
        fisher: Fisher,
    ) -> Result<()> {
        linear.rounding = fitting.input_rounding(&linear.stored, self.input_amax);
        let residual_correlation = fitting.gemm.product(self.cross.view(), linear.weight.view())?;
        self.problem.solve(fitting, linear, residual_correlation, fisher)
    }
}

/// Quantizes the output head (`lm_head`), unless it stays dense.
pub(super) fn fit_head(fitting: &mut Fitting<'_, '_>, streams: &ResidualStreams) -> Result<()> {
    let network = fitting.network;
    let heads = fitting.quantized_heads();
    let Some(first) = heads.first() else { return Ok(()) };

    let norm = network.norm(network.weights.final_norm())?;
    let quantized = norm.applied(&streams.quantized);
    // A head that is also the embedding must stay near it, and cannot make up for the layers.
    let is_tied = network.weights.architecture.is_tied;
    let original = norm.applied(if is_tied { &streams.quantized } else { &streams.original });
    let inputs = SublayerInputs {
        original: &original,
        reciprocals: &vec![1.0; original.rows()],
        quantized: &quantized,
        weights: &vec![1.0; original.columns()],
        amax: quantized.amax(),
    };
    let mut solver =
        InputSolver::new(fitting, first, &inputs, fitting.head_amax(first)? * HEADROOM)?;
    for part in heads.iter().flat_map(split_head) {
        solver.fit(fitting, &mut network.linear(&part)?, Fisher::default())?;
    }
    Ok(())
}
