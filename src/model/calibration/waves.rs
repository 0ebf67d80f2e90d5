//! Rounding a matrix in a few waves of output channels. GPTQ passes errors on along the inputs. Between
//! waves they are passed on along the outputs too, under their [`Fisher`] matrix.

use rayon::prelude::*;

use super::fisher::{Fisher, feedback};
use super::gptq::RoundedBand;
use super::grid::with_grid;
use super::quantized::{Planes, Quantized};
use crate::encoding::method::BlockEncoder;
use crate::error::Result;
use crate::model::gemm::Gemm;
use crate::model::matrix::Matrix;
use crate::model::vectors::add_scaled;

/// Nothing offsets the errors of the last wave, but twice as many gain no more.
const WAVES: usize = 4;

/// A matrix that is being rounded. Without a Fisher matrix it is a single wave.
pub(super) struct Waves {
    /// The weights that each output is to be rounded from, and once it has been, their errors.
    targets: Matrix,
    fisher: Fisher,
    /// The wave of each output. They are rounded from the lowest.
    wave_of: Vec<usize>,
    /// The wave that is being rounded, if any is left.
    wave: Option<usize>,
    rows: Vec<Planes>,
}

impl Waves {
    /// Begins with the fitted weights. The outputs whose errors cost most go first.
    pub fn new(ideal: Matrix, fisher: Fisher) -> Self {
        let squares = ideal.column_mean_squares();
        let mut wave_of = vec![0; squares.len()];
        for (outputs, block) in fisher.blocks() {
            let cost = |(output, curvature): (usize, f32)| (output, squares[output] * curvature);
            let mut costs: Vec<_> = outputs.zip(block.diagonal()).map(cost).collect();
            costs.sort_by(|a, b| b.1.total_cmp(&a.1));
            for (rank, &(output, _)) in costs.iter().enumerate() {
                wave_of[output] = rank * WAVES / costs.len();
            }
        }
        let rows = vec![Planes::default(); wave_of.len()];
        Self { wave: wave_of.iter().copied().min(), targets: ideal, fisher, wave_of, rows }
    }

    /// The outputs of the wave to round, and the weights to round them from.
    pub fn current(&self) -> Option<(Vec<usize>, Matrix)> {
        let outputs = self.wave.map(|_| self.outputs())?;
        let targets = self.targets.select_columns(&outputs);
        Some((outputs, targets))
    }

    /// Takes the current wave as it is rounded, and moves the later ones to offset its errors.
    pub fn advance(
        &mut self,
        encoder: &BlockEncoder,
        bands: &[RoundedBand],
        gemm: Gemm<'_, '_>,
    ) -> Result<()> {
        let packed: Vec<_> = with_grid!(encoder, grid => bands.par_iter().flat_map_iter(|band| band.pack(grid)).collect());
        let rounded = bands.iter().flat_map(|band| band.values.values.chunks(band.values.rows()));
        for ((output, planes), values) in self.outputs().into_iter().zip(packed).zip(rounded) {
            add_scaled(self.targets.column_mut(output), values, -1.0);
            self.rows[output] = planes;
        }
        for (outputs, block) in self.fisher.blocks() {
            let order = |at: &usize| Some(self.wave_of[outputs.start + at]).cmp(&self.wave);
            let rounded: Vec<_> = (0..outputs.len()).filter(|at| order(at).is_eq()).collect();
            let open: Vec<_> = (0..outputs.len()).filter(|at| order(at).is_gt()).collect();
            if rounded.is_empty() || open.is_empty() {
                continue;
            }
            let Some(moves) = feedback(block, [&rounded, &open], gemm.exact())? else { continue };
            let rounded: Vec<_> = rounded.iter().map(|at| outputs.start + at).collect();
            let errors = self.targets.select_columns(&rounded);
            let shifts = gemm.product(errors.view(), moves.view().t())?;
            for (at, shift) in open.iter().zip(shifts.values.chunks(shifts.rows())) {
                add_scaled(self.targets.column_mut(outputs.start + at), shift, 1.0);
            }
        }
        self.wave = self.wave_of.iter().copied().filter(|&wave| Some(wave) > self.wave).min();
        Ok(())
    }

    pub fn finish(&self, encoder: &BlockEncoder) -> Result<Quantized> {
        Quantized::new(encoder, self.targets.rows(), &self.rows)
    }

    fn outputs(&self) -> Vec<usize> {
        (0..self.rows.len()).filter(|&output| Some(self.wave_of[output]) == self.wave).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::element::random_bits;
    use crate::model::calibration::{Solver, Treatment};
    use crate::model::gemm::Precision;
    use crate::progress::Monitor;
    use crate::tensor::Format;

    /// The errors of 101 outputs of 32 inputs, which are rounded under `fisher`.
    fn errors(fisher: Fisher) -> Matrix {
        let monitor = Monitor::silent();
        let gemm = Gemm { precision: Precision::F32, monitor: &monitor };
        let random = |index: u64| random_bits(index) as i64 as f32 / 9e18;
        let mut weight = Matrix::from_values(32, (0..32 * 101).map(random).collect());
        let identity = Matrix::by_columns(32, 32, |at, column| column[at] = 1.0);
        let encoder = Treatment::in_memory(Format::MXFP4, false, 0).encoder(1.0).unwrap();
        let mut solver = Solver::of_matrix(identity, 1);
        let codes = solver.solve(&encoder, &weight, &Matrix::zeros(32, 101), fisher, gemm).unwrap();
        weight.add_scaled(&Matrix::from_values(32, codes.dequantize(32 * 101)), -1.0);
        weight
    }

    /// Blocks of 2 and of 99 outputs, with this value in every entry.
    fn filled(value: f32) -> Fisher {
        Fisher([2, 99].map(|len| Matrix::from_values(len, vec![value; len * len])).into())
    }

    #[test]
    fn errors_of_outputs_that_act_together_are_made_to_cancel() {
        let loss = |errors: Matrix| errors.view().sum_axis(ndarray::Axis(1)).pow2().sum();
        let [plain, offset] = [Fisher::default(), filled(1e-9)].map(errors).map(loss);
        assert!(offset < plain / 2.0, "{offset} against {plain}");
    }

    #[test]
    fn a_fisher_matrix_that_tells_nothing_changes_nothing() {
        for value in [0.0, f32::NAN, f32::INFINITY] {
            assert_eq!(errors(filled(value)).values, errors(Fisher::default()).values, "{value}");
        }
    }
}
