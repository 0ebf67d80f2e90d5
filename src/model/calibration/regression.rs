//! The least-squares problem behind one set of inputs, and the order in which to round for it.

use super::cholesky::Cholesky;
use crate::error::{Result, error};
use crate::model::matrix::Matrix;
use crate::model::product::Multiplier;
use crate::window::cut;

/// `Λ`, relative to the diagonal. It is twenty times what GPTQ usually takes, because it also keeps
/// the fit toward the original's outputs from memorizing the text.
const DAMPING: f32 = 0.2;
/// How much of a channel's damping goes by its own entry of the diagonal, and not by their mean.
const OWN_SHARE: f32 = 0.25;

/// The inputs' second moments, damped and factored, with channels in the order of rounding.
///
/// Rounding starts at the last channel, and passes each error on to those before it. So the
/// blocks, and the channels within each, are sorted to have the most active last.
pub(super) struct Regression {
    /// The channel at each position.
    pub order: Vec<usize>,
    /// The diagonal of `Λ`, by channel.
    pub damping: Vec<f32>,
    pub cholesky: Cholesky,
}

impl Regression {
    /// Damping makes it solvable with dead channels, or with fewer tokens than channels.
    pub fn new(moments: &Matrix, block_len: usize, multiplier: Multiplier<'_, '_>) -> Result<Self> {
        let len = moments.rows();
        let activity: Vec<_> = moments.diagonal().collect();
        let order = order_of_rounding(&activity, block_len);
        let mean = (activity.iter().sum::<f32>() / len as f32).max(f32::MIN_POSITIVE.sqrt());
        for ridge in [1.0, 10.0, 100.0].map(|retry| retry * DAMPING) {
            let damp = |own: &f32| ridge * ((1.0 - OWN_SHARE) * mean + OWN_SHARE * own);
            let damping: Vec<_> = activity.iter().map(damp).collect();
            let damped = Matrix::by_columns(len, len, |position, column| {
                let moments = moments.column(order[position]);
                for (value, &channel) in column.iter_mut().zip(&order).skip(position) {
                    *value = moments[channel];
                }
                column[position] += damping[order[position]];
            });
            if let Some(cholesky) = Cholesky::new(damped, multiplier.exact())? {
                return Ok(Self { order, damping, cholesky });
            }
        }
        Err(error!(NonFinite, "its inputs are NaN or infinite on the calibration text"))
    }

    /// For each channel, what an error of power 1 in its weight adds to the squared error of the
    /// outputs, once the channels that are rounded later have made up for it.
    pub fn residual_activity(&self, multiplier: Multiplier<'_, '_>) -> Result<Vec<f32>> {
        // It adds the square of the pivot to the damped sum, of which `Λ` has a share.
        let len = self.order.len();
        let mut roots = Matrix::by_columns(len, len, |position, column| {
            column[position] = self.damping[self.order[position]].sqrt();
        });
        self.cholesky.solve_lower(&mut roots, multiplier.exact())?;
        let mut activity = vec![0.0; len];
        let each = self.cholesky.lower.diagonal().zip(roots.row_squares(|_| 1.0));
        for (&channel, (pivot, share)) in self.order.iter().zip(each) {
            activity[channel] = pivot * pivot * (1.0 - share).max(0.0);
        }
        Ok(activity)
    }

    /// The weights near `prior` whose outputs come closest to the targets, with rows in the order
    /// of rounding. `shortfall` is the inputs' correlation with what the prior's outputs lack.
    pub fn solve(
        &self,
        prior: &Matrix,
        shortfall: &Matrix,
        multiplier: Multiplier<'_, '_>,
    ) -> Result<Matrix> {
        let ordered = |matrix: &Matrix| {
            Matrix::by_columns(matrix.rows(), matrix.columns(), |output, column| {
                let own = matrix.column(output);
                column.iter_mut().zip(&self.order).for_each(|(value, &row)| *value = own[row]);
            })
        };
        let mut change = ordered(shortfall);
        self.cholesky.solve(&mut change, multiplier.exact())?;
        let mut ideal = ordered(prior);
        ideal.add_scaled(&change, 1.0);
        Ok(ideal)
    }
}

fn order_of_rounding(activity: &[f32], block_len: usize) -> Vec<usize> {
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
    use crate::model::product::Precision;
    use crate::progress::Monitor;

    #[test]
    fn a_channel_that_another_repeats_has_little_residual_activity() {
        let monitor = Monitor::silent();
        let multiplier = Multiplier { precision: Precision::F32, monitor: &monitor };
        let moments = Matrix::from_values(3, vec![1.0, 1.0, 0.0, 1.0, 1.0, 0.0, 0.0, 0.0, 1.0]);
        let regression = Regression::new(&moments, 32, multiplier).unwrap();
        let found = regression.residual_activity(multiplier).unwrap();
        // The first takes over all of the second's error but the share that damping holds back.
        let expected = [1.0, (DAMPING / (1.0 + DAMPING)).powi(2), 1.0];
        assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5), "{found:?}");
    }

    #[test]
    fn the_solution_meets_the_damped_normal_equations() {
        let monitor = Monitor::silent();
        let multiplier = Multiplier { precision: Precision::F32, monitor: &monitor };
        let random = |columns: usize| {
            let value = |index: usize| random_bits((index * columns) as u64) as i64 as f32 / 9e18;
            Matrix::from_values(200, (0..200 * columns).map(value).collect())
        };
        let moments = multiplier.gram(&random(150)).unwrap();
        let prior = random(3);
        let shortfall = random(5);
        let shortfall = Matrix::from_values(200, shortfall.values[..600].to_vec());
        let regression = Regression::new(&moments, 32, multiplier).unwrap();
        let ideal = regression.solve(&prior, &shortfall, multiplier).unwrap();

        let mut change = Matrix::by_columns(200, 3, |output, column| {
            let each = regression.order.iter().zip(ideal.column(output));
            each.for_each(|(&channel, &value)| column[channel] = value);
        });
        change.add_scaled(&prior, -1.0);
        let mut explained = multiplier.product(moments.view(), change.view()).unwrap();
        let trace: f32 = (0..200).map(|channel| moments.column(channel)[channel]).sum();
        let entry = |channel: usize| moments.column(channel)[channel];
        let mixed = |channel| (1.0 - OWN_SHARE) * trace / 200.0 + OWN_SHARE * entry(channel);
        change.scale_rows(&(0..200).map(mixed).collect::<Vec<_>>());
        explained.add_scaled(&change, DAMPING);
        explained.add_scaled(&shortfall, -1.0);
        assert!(explained.amax() < 1e-4, "{}", explained.amax());
    }
}
