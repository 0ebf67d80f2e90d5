//! Second thoughts on rounded weights: coordinate descent, under the scales that they have.
//!
//! GPTQ decides each weight once, before the errors of later ones are known. Few are worth moving
//! afterwards, so keeping the slopes up to date costs little.

use super::levels::Levels;
use crate::error::Result;
use crate::kernel::Backend;
use crate::model::matrix::Matrix;
use crate::model::product::Multiplier;
use crate::model::vectors::add_scaled;
use crate::window::cut;

/// Each gains less than the one before it.
const SWEEPS: usize = 6;

/// Some outputs' weights, with a column for each and rows in their stored order.
pub(super) struct RoundedBand {
    pub values: Matrix,
    /// What they lack of the ideal ones.
    pub errors: Matrix,
    /// What the elements are multiplied by, with a row for each block.
    pub multipliers: Matrix,
}

pub(super) struct Polisher<'a> {
    moments: &'a Matrix,
    damping: &'a [f32],
    /// The diagonal of `H + Λ`.
    curvatures: Vec<f32>,
    levels: &'a Levels,
    block_len: usize,
}

impl<'a> Polisher<'a> {
    pub fn new(
        moments: &'a Matrix,
        damping: &'a [f32],
        levels: &'a Levels,
        block_len: usize,
    ) -> Self {
        let curvatures = moments.diagonal().zip(damping).map(|(own, damping)| own + damping);
        Self { moments, damping, curvatures: curvatures.collect(), levels, block_len }
    }

    /// The values, with a loss `eᵀ (H + Λ) e` that is no larger for any output.
    pub fn polish(&self, rounded: RoundedBand, multiplier: Multiplier<'_, '_>) -> Result<Matrix> {
        let RoundedBand { mut values, mut errors, multipliers } = rounded;
        let mut slopes = multiplier.exact().product(self.moments.view(), errors.view())?;
        errors.scale_rows(self.damping);
        slopes.add_scaled(&errors, 1.0);

        let len = values.rows();
        let outputs = values.values.chunks_mut(len).zip(slopes.values.chunks_mut(len));
        for (output, (values, slopes)) in outputs.enumerate() {
            multiplier.monitor.advance(0)?;
            for _ in 0..SWEEPS {
                if !self.sweep(values, slopes, multipliers.column(output)) {
                    break;
                }
            }
        }
        Ok(values)
    }

    /// Gives each weight of one output its best value in turn. Returns whether any moved.
    fn sweep(&self, values: &mut [f32], slopes: &mut [f32], multipliers: &[f32]) -> bool {
        let mut has_moved = false;
        for (block, multiplier) in cut(0..values.len(), self.block_len).zip(multipliers) {
            for (channel, value) in block.clone().zip(&mut values[block]) {
                let wanted = *value + slopes[channel] / self.curvatures[channel];
                let best = self.levels.nearest(wanted / multiplier) * multiplier;
                if (wanted - best).abs() < (wanted - *value).abs() {
                    self.follow(slopes, channel, best - *value);
                    (*value, has_moved) = (best, true);
                }
            }
        }
        has_moved
    }

    /// Brings the slopes up to date after one weight has moved by `step`.
    fn follow(&self, slopes: &mut [f32], channel: usize, step: f32) {
        Backend::current().vectorized(
            #[inline(always)]
            || add_scaled(slopes, self.moments.column(channel), -step),
        );
        slopes[channel] -= step * self.damping[channel];
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::product::Precision;
    use crate::progress::Monitor;
    use crate::tensor::Format;

    #[test]
    fn errors_of_channels_that_move_together_are_made_to_cancel() {
        let monitor = Monitor::silent();
        let multiplier = Multiplier { precision: Precision::F32, monitor: &monitor };
        let moments = Matrix::from_values(3, vec![1.0, 1.0, 0.0, 1.0, 1.0, 0.0, 0.0, 0.0, 1.0]);
        let levels = Levels::new(Format::MXFP4.element_type());
        let polished = |damping: f32| {
            // Three weights of 2.4, each rounded down.
            let [values, errors] = [2.0, 0.4].map(|all| Matrix::from_values(3, vec![all; 3]));
            let multipliers = Matrix::from_values(1, vec![2.0]);
            let damping = [damping; 3];
            let polisher = Polisher::new(&moments, &damping, &levels, 32);
            polisher.polish(RoundedBand { values, errors, multipliers }, multiplier).unwrap().values
        };
        assert_eq!(polished(0.1), [3.0, 2.0, 2.0]);
        assert_eq!(polished(10.0), [2.0, 2.0, 2.0]);
    }
}
