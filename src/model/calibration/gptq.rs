//! GPTQ: rounding weights to a [`Grid`] so that their errors cancel in the outputs, with a scale search
//! for each group inside its loop, and then coordinate descent on the codes. `Solver` calls it.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16};
use ndarray::s;
use rayon::prelude::*;

use super::grid::{Grid, bounds};
use super::quantized::Planes;
use super::solver::DampedHessian;
use crate::error::Result;
use crate::ggml::{Scale, Scales};
use crate::kernel::Backend;
use crate::model::gemm::{Gemm, PANEL_LEN, Precision};
use crate::model::matrix::Matrix;
use crate::model::vectors::add_scaled;
use crate::region::cut;

/// The number of output channels that are rounded side by side, one in each SIMD lane.
const LANES: usize = PANEL_LEN;
type PerLane = [f32; LANES];

/// Quantizes the fitted weights `ideal`, whose rows are in `damped.order`. Returns the
/// [packed](Grid::pack) rows of `[outputs, inputs]`, in bands.
pub(super) fn round(
    ideal: &Matrix,
    hessian: &Matrix,
    damped: &DampedHessian,
    grid: &impl Grid,
    gemm: Gemm<'_, '_>,
) -> Result<Vec<Planes>> {
    let rounder = Rounder { damped, grid };
    let descent = CoordinateDescent::new(hessian, &damped.damping, grid);
    let bands = ideal.values.par_chunks(LANES * ideal.rows()).map(|band| {
        let mut band = rounder.round_band(band);
        descent.refine(&mut band, gemm)?;
        Ok(grid.pack(&band.values.values, ideal.rows(), &band.scales))
    });
    bands.collect()
}

/// The GPTQ loop for one weight matrix, run on `LANES` output channels at a time.
struct Rounder<'a, G> {
    damped: &'a DampedHessian,
    grid: &'a G,
}

/// A group rounded under one candidate scale in each lane, with the resulting losses.
struct Trial {
    values: Vec<PerLane>,
    losses: PerLane,
}

/// What to divide by in place of a step. Under a step of zero, every level is as good as zero.
#[inline(always)]
fn divisor(step: f32) -> f32 {
    if step == 0.0 { f32::INFINITY } else { step }
}

impl<G: Grid> Rounder<'_, G> {
    /// Rounds a band of outputs, and chooses their scales.
    fn round_band(&self, ideal: &[f32]) -> RoundedBand {
        let DampedHessian { order, .. } = self.damped;
        let group_len = self.grid.group_len();
        let inputs = order.len();
        let outputs = ideal.len() / inputs;
        let groups = inputs.div_ceil(group_len);
        let mut stored = Matrix::zeros(inputs, outputs);
        for (stored, ideal) in stored.values.chunks_mut(inputs).zip(ideal.chunks(inputs)) {
            order.iter().zip(ideal).for_each(|(&channel, &weight)| stored[channel] = weight);
        }
        let blocks: Vec<_> =
            stored.values.chunks(inputs).map(|row| self.grid.block_scales(row)).collect();
        let mut band = RoundedBand {
            values: Matrix::zeros(inputs, outputs),
            errors: stored,
            scales: Scales {
                blocks: blocks.concat(),
                groups: vec![Scale::default(); outputs * groups],
            },
        };
        let mut errors = Matrix::zeros(LANES, inputs);
        for group in cut(0..inputs, group_len).collect::<Vec<_>>().into_iter().rev() {
            let weight = |position: usize, lane: usize| {
                if lane < outputs { ideal[lane * inputs + position] } else { 0.0 }
            };
            let weights: Vec<PerLane> =
                group.clone().map(|at| std::array::from_fn(|lane| weight(at, lane))).collect();
            let targets = self.targets(&group, &weights, &errors);
            let scales = self.search_scales(&blocks, &group, &weights, &targets);
            let best = self.try_scales(&group, &weights, &targets, &scales);
            for lane in 0..outputs {
                band.scales.groups[lane * groups + order[group.start] / group_len] = scales[lane];
                for (at, values) in group.clone().zip(&best.values) {
                    let place = lane * inputs + order[at];
                    band.values.values[place] = values[lane];
                    band.errors.values[place] -= values[lane];
                    errors.values[at * LANES + lane] = band.errors.values[place];
                }
            }
        }
        band
    }

    /// GPTQ's error feedback: a group's weights, moved to offset the `errors` of finished groups.
    fn targets(&self, group: &Range<usize>, weights: &[PerLane], errors: &Matrix) -> Vec<PerLane> {
        let lower = self.damped.cholesky.lower.view();
        let mut inherited = Matrix::zeros(LANES, group.len());
        let earlier = errors.view().slice_move(s![.., group.end..]);
        let coupling = lower.slice(s![group.end.., group.clone()]);
        Precision::F32.add_low_rank(inherited.view_mut(), earlier, coupling);
        let target = |(at, weights): (usize, &PerLane)| {
            let inherited = inherited.column(at - group.start);
            std::array::from_fn(|lane| weights[lane] + inherited[lane] / lower[(at, at)])
        };
        group.clone().zip(weights).map(target).collect()
    }

    /// The scale search: replays GPTQ under each of the grid's candidates, and keeps each lane's best.
    /// `blocks` has the super-block scales of each output.
    fn search_scales(
        &self,
        blocks: &[Vec<Scale>],
        group: &Range<usize>,
        weights: &[PerLane],
        targets: &[PerLane],
    ) -> [Scale; LANES] {
        let index = self.damped.order[group.start] / self.grid.group_len();
        let mut candidates = Vec::new();
        for (lane, blocks) in blocks.iter().enumerate() {
            let (low, high) = bounds(targets.iter().map(|targets| targets[lane]));
            for (trial, scale) in self.grid.candidates(blocks, index, low, high).enumerate() {
                if lane == 0 {
                    candidates.push([scale; LANES]);
                }
                candidates[trial][lane] = scale;
            }
        }
        let (mut best, mut least) = (candidates[0], [f32::INFINITY; LANES]);
        for scales in &candidates {
            let losses = self.try_scales(group, weights, targets, scales).losses;
            for lane in 0..LANES {
                if losses[lane] < least[lane] {
                    (best[lane], least[lane]) = (scales[lane], losses[lane]);
                }
            }
        }
        best
    }

    fn try_scales(
        &self,
        group: &Range<usize>,
        weights: &[PerLane],
        targets: &[PerLane],
        scales: &[Scale; LANES],
    ) -> Trial {
        let lower = &self.damped.cholesky.lower;
        let [steps, divisors, mins] = [
            scales.map(|scale| scale.step),
            scales.map(|scale| divisor(scale.step)),
            scales.map(|scale| scale.min),
        ];
        let mut trial = Trial { values: targets.to_vec(), losses: [0.0; LANES] };
        let mut errors = weights.to_vec();
        dispatch!(Backend::current().vector_level(), simd => {
            for (index, at) in group.clone().enumerate().rev() {
                let coupling = &lower.column(at)[at..group.end];
                let mut inherited = [f32x16::splat(simd, 0.0); LANES / 16];
                for (errors, &share) in errors[index..].iter().zip(coupling).skip(1) {
                    for (sum, errors) in inherited.iter_mut().zip(errors.as_chunks::<16>().0) {
                        *sum += f32x16::from_slice(simd, errors) * share;
                    }
                }
                for (vector, inherited) in inherited.into_iter().enumerate() {
                    let lanes = 16 * vector..16 * (vector + 1);
                    let load = |all: &PerLane| f32x16::from_slice(simd, &all[lanes.clone()]);
                    let target = load(&targets[index]) + inherited * coupling[0].recip();
                    let level = self.grid.round((target + load(&mins)) / load(&divisors));
                    let value = level * load(&steps) - load(&mins);
                    let miss = (target - value) * coupling[0];
                    (load(&trial.losses) + miss * miss).store_slice(&mut trial.losses[lanes.clone()]);
                    (load(&weights[index]) - value).store_slice(&mut errors[index][lanes.clone()]);
                    value.store_slice(&mut trial.values[index][lanes]);
                }
            }
        });
        trial
    }
}

/// The most sweeps of coordinate descent. Each gains less than the one before it.
const SWEEPS: usize = 6;

/// The rounded weights of some output channels, with a column for each and rows in stored order.
pub(super) struct RoundedBand {
    pub values: Matrix,
    /// The ideal weights minus `values`.
    pub errors: Matrix,
    pub scales: Scales,
}

/// The refinement after GPTQ, which re-rounds one weight at a time under fixed scales.
pub(super) struct CoordinateDescent<'a, G> {
    hessian: &'a Matrix,
    damping: &'a [f32],
    /// The diagonal of `H + Λ`.
    curvatures: Vec<f32>,
    grid: &'a G,
}

impl<'a, G: Grid> CoordinateDescent<'a, G> {
    pub fn new(hessian: &'a Matrix, damping: &'a [f32], grid: &'a G) -> Self {
        let curvatures = hessian.diagonal().zip(damping).map(|(entry, damping)| entry + damping);
        Self { hessian, damping, curvatures: curvatures.collect(), grid }
    }

    /// Refines the values, so that the loss `eᵀ (H + Λ) e` grows for no output channel.
    pub fn refine(&self, band: &mut RoundedBand, gemm: Gemm<'_, '_>) -> Result<()> {
        let RoundedBand { values, errors, scales } = band;
        let mut gradients = gemm.exact().product(self.hessian.view(), errors.view())?;
        errors.scale_rows(self.damping);
        gradients.add_scaled(errors, 1.0);

        let len = values.rows();
        let outputs = values.values.chunks_mut(len).zip(gradients.values.chunks_mut(len));
        for ((values, gradients), scales) in
            outputs.zip(scales.groups.chunks(len.div_ceil(self.grid.group_len())))
        {
            gemm.monitor.advance(0)?;
            for _ in 0..SWEEPS {
                if !self.sweep(values, gradients, scales) {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Gives each weight of one output its best value in turn. Returns whether any moved.
    fn sweep(&self, values: &mut [f32], gradients: &mut [f32], scales: &[Scale]) -> bool {
        let mut has_moved = false;
        for (group, &Scale { step, min }) in cut(0..values.len(), self.grid.group_len()).zip(scales)
        {
            for (channel, value) in group.clone().zip(&mut values[group]) {
                let wanted = *value + gradients[channel] / self.curvatures[channel];
                let best = self.grid.nearest((wanted + min) / divisor(step)) * step - min;
                if (wanted - best).abs() < (wanted - *value).abs() {
                    self.update_gradients(gradients, channel, best - *value);
                    (*value, has_moved) = (best, true);
                }
            }
        }
        has_moved
    }

    /// Brings the gradients up to date after one weight has moved by `step`.
    fn update_gradients(&self, gradients: &mut [f32], channel: usize, step: f32) {
        Backend::current().vectorized(
            #[inline(always)]
            || add_scaled(gradients, self.hessian.column(channel), -step),
        );
        gradients[channel] -= step * self.damping[channel];
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::block::Encoder;
    use crate::model::calibration::grid::MxGrid;
    use crate::progress::Monitor;
    use crate::tensor::Format;

    #[test]
    fn errors_of_channels_that_move_together_are_made_to_cancel() {
        let monitor = Monitor::silent();
        let gemm = Gemm { precision: Precision::F32, monitor: &monitor };
        let hessian = Matrix::from_values(3, vec![1.0, 1.0, 0.0, 1.0, 1.0, 0.0, 0.0, 0.0, 1.0]);
        let grid = MxGrid::new(&Encoder::new(Format::MXFP4.0, None));
        let refined = |damping: f32| {
            // Three weights of 2.4, each rounded down.
            let [values, errors] = [2.0, 0.4].map(|all| Matrix::from_values(3, vec![all; 3]));
            let scales = Scales { blocks: Vec::new(), groups: vec![Scale { step: 2.0, min: 0.0 }] };
            let damping = [damping; 3];
            let mut band = RoundedBand { values, errors, scales };
            CoordinateDescent::new(&hessian, &damping, &grid).refine(&mut band, gemm).unwrap();
            band.values.values
        };
        assert_eq!(refined(0.1), [3.0, 2.0, 2.0]);
        assert_eq!(refined(10.0), [2.0, 2.0, 2.0]);
    }
}
