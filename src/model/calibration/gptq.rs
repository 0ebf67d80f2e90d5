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
pub(super) const LANES: usize = PANEL_LEN;
type PerLane = [f32; LANES];

/// Rounds the fitted weights `ideal`, in bands of output channels.
pub(super) fn round(
    ideal: &Matrix,
    hessian: &Matrix,
    damped: &DampedHessian,
    grid: &impl Grid,
    gemm: Gemm<'_, '_>,
) -> Result<Vec<RoundedBand>> {
    let DampedHessian { order, damping, cholesky } = damped;
    let rounder = Rounder { order, lower: &cholesky.lower, grid };
    let descent = CoordinateDescent::new(hessian, damping, grid);
    let inputs = ideal.rows();
    let bands = ideal.values.par_chunks(LANES * inputs).map(|weights| {
        let ideal = Matrix::from_values(inputs, weights.into());
        let mut band = RoundedBand::new(grid, weights, inputs);
        rounder.round(&mut band, &ideal.select(order, 0..ideal.columns()).values);
        descent.refine(&mut band, ideal, gemm)?;
        Ok(band)
    });
    bands.collect()
}

/// The rounded weights of some output channels, with a column for each and rows in stored order.
pub(super) struct RoundedBand {
    pub values: Matrix,
    pub scales: Scales,
}

impl RoundedBand {
    /// A band with nothing rounded yet, and the scales of super-blocks fixed by its `ideal` weights.
    pub fn new(grid: &impl Grid, ideal: &[f32], inputs: usize) -> Self {
        let outputs = ideal.len() / inputs;
        let blocks = ideal.chunks(inputs).flat_map(|row| grid.block_scales(row)).collect();
        let groups = vec![Scale::default(); outputs * inputs.div_ceil(grid.group_len())];
        Self { values: Matrix::zeros(inputs, outputs), scales: Scales { blocks, groups } }
    }

    /// The planes of each output.
    pub fn pack(&self, grid: &impl Grid) -> Vec<Planes> {
        let planes = grid.pack(&self.values.values, self.values.rows(), &self.scales);
        let outputs = self.values.columns();
        let part = |plane: &[u8], output: usize| {
            plane[output * (plane.len() / outputs)..][..plane.len() / outputs].to_vec()
        };
        (0..outputs).map(|output| planes.each_ref().map(|plane| part(plane, output))).collect()
    }
}

/// The GPTQ loop over all input channels or a tile of them, run on `LANES` output channels at a time.
pub(super) struct Rounder<'a, G> {
    /// The channel at each position.
    pub order: &'a [usize],
    /// The Cholesky factor of the damped Hessian, by position.
    pub lower: &'a Matrix,
    pub grid: &'a G,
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
    /// Rounds a band's `ideal` weights, which are by position, and chooses their scales.
    pub fn round(&self, band: &mut RoundedBand, ideal: &[f32]) {
        let (order, group_len) = (self.order, self.grid.group_len());
        let (inputs, outputs) = (order.len(), band.values.columns());
        let row_len = band.values.rows();
        let Scales { blocks, groups } = &mut band.scales;
        let [row_blocks, row_groups] = [blocks.len(), groups.len()].map(|len| len / outputs);
        let blocks: Vec<_> =
            (0..outputs).map(|lane| &blocks[lane * row_blocks..][..row_blocks]).collect();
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
                groups[lane * row_groups + order[group.start] / group_len] = scales[lane];
                for ((at, values), weights) in group.clone().zip(&best.values).zip(&weights) {
                    band.values.values[lane * row_len + order[at]] = values[lane];
                    errors.values[at * LANES + lane] = weights[lane] - values[lane];
                }
            }
        }
    }

    /// GPTQ's error feedback: a group's weights, moved to offset the `errors` of finished groups.
    fn targets(&self, group: &Range<usize>, weights: &[PerLane], errors: &Matrix) -> Vec<PerLane> {
        let lower = self.lower.view();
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
        blocks: &[&[Scale]],
        group: &Range<usize>,
        weights: &[PerLane],
        targets: &[PerLane],
    ) -> [Scale; LANES] {
        let index = self.order[group.start] / self.grid.group_len();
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
        let lower = self.lower;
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
    fn refine(&self, band: &mut RoundedBand, ideal: Matrix, gemm: Gemm<'_, '_>) -> Result<()> {
        let RoundedBand { values, scales } = band;
        let mut errors = ideal;
        errors.add_scaled(values, -1.0);
        let mut gradients = gemm.exact().product(self.hessian.view(), errors.view())?;
        errors.scale_rows(self.damping);
        gradients.add_scaled(&errors, 1.0);

        let len = values.rows();
        let outputs = values.values.chunks_mut(len).zip(gradients.values.chunks_mut(len));
        for ((values, gradients), scales) in
            outputs.zip(scales.groups.chunks(len.div_ceil(self.grid.group_len())))
        {
            gemm.monitor.advance(0)?;
            self.descend(values, gradients, scales);
        }
        Ok(())
    }

    /// Sweeps over one output's weights until they rest.
    pub fn descend(&self, values: &mut [f32], gradients: &mut [f32], scales: &[Scale]) {
        for _ in 0..SWEEPS {
            if !self.sweep(values, gradients, scales) {
                break;
            }
        }
    }

    /// Gives each weight of one output its best value in turn. Returns whether any moved.
    fn sweep(&self, values: &mut [f32], gradients: &mut [f32], scales: &[Scale]) -> bool {
        let mut has_moved = false;
        for (group, &Scale { step, min }) in cut(0..values.len(), self.grid.group_len()).zip(scales)
        {
            let best_value = |value: f32, gradient: f32, curvature: f32| {
                let wanted = value + gradient / curvature;
                let best = self.grid.nearest((wanted + min) / divisor(step)) * step - min;
                (best, (wanted - best).abs() < (wanted - value).abs())
            };
            // Most groups are at rest, which a loop without branches finds out far sooner.
            let each = values[group.clone()].iter().zip(&gradients[group.clone()]);
            let each = each.zip(&self.curvatures[group.clone()]);
            let moves = each
                .map(|((&value, &gradient), &curvature)| best_value(value, gradient, curvature).1);
            if !moves.fold(false, |any, moves| any | moves) {
                continue;
            }
            for (channel, value) in group.clone().zip(&mut values[group]) {
                if let (best, true) =
                    best_value(*value, gradients[channel], self.curvatures[channel])
                {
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
            let [values, ideal] = [2.0, 2.4].map(|all| Matrix::from_values(3, vec![all; 3]));
            let scales = Scales { blocks: Vec::new(), groups: vec![Scale { step: 2.0, min: 0.0 }] };
            let damping = [damping; 3];
            let mut band = RoundedBand { values, scales };
            CoordinateDescent::new(&hessian, &damping, &grid)
                .refine(&mut band, ideal, gemm)
                .unwrap();
            band.values.values
        };
        assert_eq!(refined(0.1), [3.0, 2.0, 2.0]);
        assert_eq!(refined(10.0), [2.0, 2.0, 2.0]);
    }
}
