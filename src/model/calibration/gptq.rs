//! GPTQ: rounding weights so that their errors cancel in the outputs, with a scale search for each
//! block inside its loop, and then coordinate descent on the codes. `Solver` calls it.

use std::ops::Range;

use ndarray::s;
use rayon::prelude::*;

use super::solver::DampedHessian;
use crate::block::{Encoder, ScaleRule, TensorFactor, packing};
use crate::element::NumberType;
use crate::error::Result;
use crate::kernel::Backend;
use crate::model::gemm::{Gemm, PANEL_LEN, Precision};
use crate::model::matrix::Matrix;
use crate::model::vectors::add_scaled;
use crate::region::cut;
use crate::tensor::{Format, MxTensor};

/// The number of output channels that are rounded side by side, one in each SIMD lane.
const LANES: usize = PANEL_LEN;
type PerLane = [f32; LANES];

/// Quantizes the fitted weights `ideal`, whose rows are in `damped.order`, to `[outputs, inputs]`.
pub(super) fn round(
    ideal: &Matrix,
    hessian: &Matrix,
    damped: &DampedHessian,
    encoder: &Encoder,
    gemm: Gemm<'_, '_>,
) -> Result<MxTensor> {
    let format = Format(encoder.format);
    let inputs = ideal.rows();
    let outputs = ideal.columns();
    let (row_bytes, row_blocks) = format.plane_sizes(inputs);
    let mut elements = vec![0; outputs * row_bytes];
    let mut scales = vec![0; outputs * row_blocks];
    let planes =
        elements.par_chunks_mut(LANES * row_bytes).zip(scales.par_chunks_mut(LANES * row_blocks));
    let rounder = Rounder {
        damped,
        encoder: Encoder { rule: format.is_mx().then_some(ScaleRule::Floor), ..*encoder },
        grid: Grid::new(format.element_type()),
    };
    let descent =
        CoordinateDescent::new(hessian, &damped.damping, &rounder.grid, encoder.format.len);
    planes.zip(ideal.values.par_chunks(LANES * inputs)).try_for_each(
        |((elements, scales), ideal)| {
            let values = descent.refine(rounder.round_band(ideal, scales), gemm)?;
            let codes = rounder.encode(&values, scales);
            packing::pack(format.element_type().bits(), &codes, elements);
            Result::<()>::Ok(())
        },
    )?;
    MxTensor::from_planes(format, &[outputs, inputs], elements, scales)?
        .with_factors([TensorFactor::Multiply(encoder.global_scale)])
}

/// The GPTQ loop for one weight matrix, run on `LANES` output channels at a time.
struct Rounder<'a> {
    damped: &'a DampedHessian,
    encoder: Encoder,
    grid: Grid,
}

/// A block rounded under one candidate scale in each lane, with the resulting losses.
struct Trial {
    scales: [u8; LANES],
    values: Vec<PerLane>,
    losses: PerLane,
}

impl Trial {
    /// Keeps, in each lane, the trial with the lower loss.
    fn or_better(mut self, other: Self) -> Self {
        for lane in 0..LANES {
            if other.losses[lane] < self.losses[lane] {
                self.scales[lane] = other.scales[lane];
                self.losses[lane] = other.losses[lane];
                for (best, other) in self.values.iter_mut().zip(&other.values) {
                    best[lane] = other[lane];
                }
            }
        }
        self
    }
}

impl Rounder<'_> {
    /// Rounds a band of outputs, and chooses their scales.
    fn round_band(&self, ideal: &[f32], scales: &mut [u8]) -> RoundedBand {
        let DampedHessian { order, .. } = self.damped;
        let block_len = self.encoder.format.len;
        let inputs = order.len();
        let outputs = ideal.len() / order.len();
        let blocks = inputs.div_ceil(block_len);
        let mut rounded = Matrix::zeros(inputs, outputs);
        let mut rounding_errors = Matrix::zeros(inputs, outputs);
        let mut errors = Matrix::zeros(LANES, inputs);
        for block in cut(0..inputs, block_len).collect::<Vec<_>>().into_iter().rev() {
            let weight = |position: usize, lane: usize| {
                if lane < outputs { ideal[lane * inputs + position] } else { 0.0 }
            };
            let weights: Vec<PerLane> =
                block.clone().map(|at| std::array::from_fn(|lane| weight(at, lane))).collect();
            let targets = self.targets(&block, &weights, &errors);
            let best = self.search_scales(&block, &weights, &targets);
            for lane in 0..outputs {
                scales[lane * blocks + order[block.start] / block_len] = best.scales[lane];
                for ((at, values), weights) in block.clone().zip(&best.values).zip(&weights) {
                    let place = lane * inputs + order[at];
                    let error = weights[lane] - values[lane];
                    errors.values[at * LANES + lane] = error;
                    rounded.values[place] = values[lane];
                    rounding_errors.values[place] = error;
                }
            }
        }
        let multipliers = scales.iter().map(|&scale| self.encoder.multiplier(scale)).collect();
        RoundedBand {
            values: rounded,
            errors: rounding_errors,
            multipliers: Matrix::from_values(blocks, multipliers),
        }
    }

    /// GPTQ's error feedback: a block's weights, moved to offset the `errors` of finished blocks.
    fn targets(&self, block: &Range<usize>, weights: &[PerLane], errors: &Matrix) -> Vec<PerLane> {
        let lower = self.damped.cholesky.lower.view();
        let mut inherited = Matrix::zeros(LANES, block.len());
        let earlier = errors.view().slice_move(s![.., block.end..]);
        let coupling = lower.slice(s![block.end.., block.clone()]);
        Precision::F32.add_low_rank(inherited.view_mut(), earlier, coupling);
        let target = |(at, weights): (usize, &PerLane)| {
            let inherited = inherited.column(at - block.start);
            std::array::from_fn(|lane| weights[lane] + inherited[lane] / lower[(at, at)])
        };
        block.clone().zip(weights).map(target).collect()
    }

    /// The codes of rounded values, one to a byte, in padded rows.
    fn encode(&self, values: &Matrix, scales: &[u8]) -> Vec<u8> {
        let block_len = self.encoder.format.len;
        let mut codes = vec![0; scales.len() * block_len];
        let blocks = values.values.chunks(values.rows()).flat_map(|row| row.chunks(block_len));
        for ((codes, values), &scale) in codes.chunks_mut(block_len).zip(blocks).zip(scales) {
            let multiplier = self.encoder.multiplier(scale);
            for (code, &value) in codes.iter_mut().zip(values) {
                *code = self.encoder.encode_under(multiplier, value.into(), 0);
            }
        }
        codes
    }

    /// The scale search: tries the scales around the absmax scale, and keeps each lane's best.
    fn search_scales(
        &self,
        block: &Range<usize>,
        weights: &[PerLane],
        targets: &[PerLane],
    ) -> Trial {
        let plain: [u8; LANES] = std::array::from_fn(|lane| {
            let amax = targets.iter().fold(0.0_f32, |amax, targets| amax.max(targets[lane].abs()));
            self.encoder.choose_scale(&[amax.into()])
        });
        let (offsets, largest) =
            if self.encoder.format.is_mx() { (-1..=1, 0xFE) } else { (-3..=7, 0x7E) };
        let trials = offsets.map(|offset| {
            let scales = plain.map(|code| code.saturating_add_signed(offset).clamp(1, largest));
            Backend::current().vectorized(
                #[inline(always)]
                || self.try_scales(block, weights, targets, scales),
            )
        });
        trials.reduce(Trial::or_better).expect("some scale is tried")
    }

    #[inline(always)]
    fn try_scales(
        &self,
        block: &Range<usize>,
        weights: &[PerLane],
        targets: &[PerLane],
        scales: [u8; LANES],
    ) -> Trial {
        let lower = &self.damped.cholesky.lower;
        let multipliers = scales.map(|scale| self.encoder.multiplier(scale));
        let mut values = targets.to_vec();
        let mut errors = weights.to_vec();
        let mut losses = [0.0; LANES];
        for (index, at) in block.clone().enumerate().rev() {
            let coupling = &lower.column(at)[at..block.end];
            let mut target = targets[index];
            for (errors, share) in errors[index..].iter().zip(coupling).skip(1) {
                let share = share / coupling[0];
                target.iter_mut().zip(errors).for_each(|(target, error)| *target += share * error);
            }
            for lane in 0..LANES {
                let value = self.grid.nearest(target[lane] / multipliers[lane]) * multipliers[lane];
                losses[lane] += ((target[lane] - value) * coupling[0]).powi(2);
                (values[index][lane], errors[index][lane]) = (value, weights[index][lane] - value);
            }
        }
        Trial { scales, values, losses }
    }
}

/// The values of an element type, for fast round-to-nearest in `f32`.
pub(super) struct Grid {
    largest: f32,
    /// The smallest normal value, below which the spacing stays the same.
    smallest_binade: f32,
    /// A power of two times this is so large that adding it rounds to that binade's spacing.
    shift: f32,
}

impl Grid {
    pub fn new(element: NumberType) -> Self {
        let steps = f64::from(1 << element.mantissa_bits());
        let smallest_binade = (element.value(1) * steps) as f32;
        let shift = f32::EPSILON.recip() / steps as f32;
        Self { largest: element.max() as f32, smallest_binade, shift }
    }

    #[inline(always)]
    pub fn nearest(&self, value: f32) -> f32 {
        let magnitude = value.abs().min(self.largest);
        let binade = f32::from_bits(magnitude.to_bits() & f32::INFINITY.to_bits());
        let offset = binade.max(self.smallest_binade) * self.shift;
        (magnitude + offset - offset).copysign(value)
    }
}

/// The most sweeps of coordinate descent. Each gains less than the one before it.
const SWEEPS: usize = 6;

/// The rounded weights of some output channels, with a column for each and rows in stored order.
pub(super) struct RoundedBand {
    pub values: Matrix,
    /// The ideal weights minus `values`.
    pub errors: Matrix,
    /// The decoded scales, times any global scale, with a row for each block.
    pub multipliers: Matrix,
}

/// The refinement after GPTQ, which re-rounds one weight at a time under fixed scales.
pub(super) struct CoordinateDescent<'a> {
    hessian: &'a Matrix,
    damping: &'a [f32],
    /// The diagonal of `H + Λ`.
    curvatures: Vec<f32>,
    grid: &'a Grid,
    block_len: usize,
}

impl<'a> CoordinateDescent<'a> {
    pub fn new(hessian: &'a Matrix, damping: &'a [f32], grid: &'a Grid, block_len: usize) -> Self {
        let curvatures = hessian.diagonal().zip(damping).map(|(entry, damping)| entry + damping);
        Self { hessian, damping, curvatures: curvatures.collect(), grid, block_len }
    }

    /// Returns refined values, whose loss `eᵀ (H + Λ) e` is no larger for any output channel.
    pub fn refine(&self, rounded: RoundedBand, gemm: Gemm<'_, '_>) -> Result<Matrix> {
        let RoundedBand { mut values, mut errors, multipliers } = rounded;
        let mut gradients = gemm.exact().product(self.hessian.view(), errors.view())?;
        errors.scale_rows(self.damping);
        gradients.add_scaled(&errors, 1.0);

        let len = values.rows();
        let outputs = values.values.chunks_mut(len).zip(gradients.values.chunks_mut(len));
        for (output, (values, gradients)) in outputs.enumerate() {
            gemm.monitor.advance(0)?;
            for _ in 0..SWEEPS {
                if !self.sweep(values, gradients, multipliers.column(output)) {
                    break;
                }
            }
        }
        Ok(values)
    }

    /// Gives each weight of one output its best value in turn. Returns whether any moved.
    fn sweep(&self, values: &mut [f32], gradients: &mut [f32], multipliers: &[f32]) -> bool {
        let mut has_moved = false;
        for (block, multiplier) in cut(0..values.len(), self.block_len).zip(multipliers) {
            for (channel, value) in block.clone().zip(&mut values[block]) {
                let wanted = *value + gradients[channel] / self.curvatures[channel];
                let best = self.grid.nearest(wanted / multiplier) * multiplier;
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
    use crate::element::Overflow;
    use crate::element::Rounding;
    use crate::model::gemm::Precision;
    use crate::progress::Monitor;
    use crate::tensor::Format;

    #[test]
    fn the_grid_rounds_as_the_codec_does() {
        for element in Format::ALL.iter().map(|format| format.element_type()) {
            for value in (0..=u16::MAX)
                .map(|bits| half::f16::from_bits(bits).to_f32())
                .filter(|v| v.is_finite())
            {
                let code = element.encode(value.into(), Rounding::TiesToEven, Overflow::Saturate);
                assert_eq!(
                    Grid::new(element).nearest(value),
                    element.value(code) as f32,
                    "{value} to {element}"
                );
            }
        }
    }

    #[test]
    fn errors_of_channels_that_move_together_are_made_to_cancel() {
        let monitor = Monitor::silent();
        let gemm = Gemm { precision: Precision::F32, monitor: &monitor };
        let hessian = Matrix::from_values(3, vec![1.0, 1.0, 0.0, 1.0, 1.0, 0.0, 0.0, 0.0, 1.0]);
        let grid = Grid::new(Format::MXFP4.element_type());
        let refined = |damping: f32| {
            // Three weights of 2.4, each rounded down.
            let [values, errors] = [2.0, 0.4].map(|all| Matrix::from_values(3, vec![all; 3]));
            let multipliers = Matrix::from_values(1, vec![2.0]);
            let damping = [damping; 3];
            let descent = CoordinateDescent::new(&hessian, &damping, &grid, 32);
            descent.refine(RoundedBand { values, errors, multipliers }, gemm).unwrap().values
        };
        assert_eq!(refined(0.1), [3.0, 2.0, 2.0]);
        assert_eq!(refined(10.0), [2.0, 2.0, 2.0]);
    }
}
