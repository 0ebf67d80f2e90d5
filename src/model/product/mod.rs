//! Matrix products on the current pool, which can be cancelled between tiles.
//!
//! Tiles depend on shapes alone, so that any number of threads gives the same bits.

#[cfg(target_arch = "x86_64")]
mod bf16;

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;

use super::matrix::Matrix;
use crate::error::Result;
use crate::progress::Monitor;
use crate::tensor::window::cut;

/// The longest side of a tile: long enough to pay for packing its operands.
const TILE_SIDE: usize = 768;
/// Beside so few columns packing is most of the work, so tiles may as well be many.
const NARROW: usize = 192;
const TILE_DEPTH: usize = 4096;
/// Kernels take sides in steps that divide this.
const SIDE_STEP: usize = 48;

/// The type that operands are rounded to. Sums are always `f32`.
#[derive(Clone, Copy, Debug)]
pub(super) enum Precision {
    F32,
    #[cfg(target_arch = "x86_64")]
    Bf16(bf16::Kernel),
}

impl Precision {
    pub fn fastest() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(kernel) = bf16::Kernel::new() {
            return Self::Bf16(kernel);
        }
        Self::F32
    }

    /// On this thread.
    pub fn multiply(
        self,
        sum: MatMut<'_, f32>,
        accum: Accum,
        left: MatRef<'_, f32>,
        right: MatRef<'_, f32>,
    ) {
        match self {
            Self::F32 => matmul(sum, accum, left, right, 1.0, Par::Seq),
            #[cfg(target_arch = "x86_64")]
            Self::Bf16(kernel) => kernel.multiply(sum, accum, left, right),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Multiplier<'a, 'm> {
    pub precision: Precision,
    pub monitor: &'a Monitor<'m>,
}

impl Multiplier<'_, '_> {
    pub fn exact(self) -> Self {
        Self { precision: Precision::F32, ..self }
    }

    pub fn product(self, left: MatRef<'_, f32>, right: MatRef<'_, f32>) -> Result<Matrix> {
        let mut product = Matrix::zeros(left.nrows(), right.ncols());
        self.fill(product.view_mut(), left, right).map(|()| product)
    }

    /// `inputs` times its transpose, at little more than half the cost.
    pub fn gram(self, inputs: &Matrix) -> Result<Matrix> {
        let (len, inputs) = (inputs.rows(), inputs.view());
        let width = side(len, (len / 4).clamp(NARROW, TILE_SIDE));
        let mut gram = Matrix::zeros(len, len);
        gram.view_mut().par_col_chunks_mut(width).enumerate().try_for_each(|(band, columns)| {
            let (start, width) = (band * width, columns.ncols());
            let (below, own) = (inputs.subrows(start, len - start), inputs.subrows(start, width));
            self.fill(columns.subrows_mut(start, len - start), below, own.transpose())
        })?;
        for band in cut(0..len, width) {
            self.monitor.advance(0)?;
            let (_, upper, lower, _) = gram.view_mut().split_at_mut(band.end, band.end);
            let lower = lower.subcols_mut(band.start, band.len());
            upper.subrows_mut(band.start, band.len()).copy_from(lower.transpose_mut());
        }
        Ok(gram)
    }

    fn fill(
        self,
        product: MatMut<'_, f32>,
        left: MatRef<'_, f32>,
        right: MatRef<'_, f32>,
    ) -> Result<()> {
        let longest = if right.ncols() < NARROW { NARROW } else { TILE_SIDE };
        let (height, width) = (side(left.nrows(), longest), side(right.ncols(), TILE_SIDE));
        let bands = product.par_col_chunks_mut(width).zip(right.par_col_chunks(width));
        bands.try_for_each(|(band, right)| {
            let tiles = band.par_row_chunks_mut(height).zip(left.par_row_chunks(height));
            tiles.try_for_each(|(tile, left)| self.fill_tile(tile, left, right))
        })
    }

    fn fill_tile(
        self,
        mut tile: MatMut<'_, f32>,
        left: MatRef<'_, f32>,
        right: MatRef<'_, f32>,
    ) -> Result<()> {
        for depths in cut(0..left.ncols(), TILE_DEPTH) {
            self.monitor.advance(0)?;
            let (start, len) = (depths.start, depths.len());
            let accum = if start == 0 { Accum::Replace } else { Accum::Add };
            let (left, right) = (left.subcols(start, len), right.subrows(start, len));
            self.precision.multiply(tile.as_mut(), accum, left, right);
        }
        Ok(())
    }
}

/// The side that cuts `len` into the fewest pieces of about equal length.
fn side(len: usize, longest: usize) -> usize {
    len.max(1).div_ceil(len.max(1).div_ceil(longest)).next_multiple_of(SIDE_STEP)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::element::random_bits;

    /// Small whole numbers, whose products and sums are exact in any precision.
    fn whole_numbers(rows: usize, columns: usize) -> Matrix {
        let value = |index: usize| (random_bits((index + rows) as u64) % 15) as f32 - 7.0;
        Matrix::from_values(rows, (0..rows * columns).map(value).collect())
    }

    fn assert_is_product(found: &Matrix, left: MatRef<'_, f32>, right: MatRef<'_, f32>) {
        for (index, &found) in found.values.iter().enumerate() {
            let (row, column) = (index % left.nrows(), index / left.nrows());
            let terms = (0..left.ncols()).map(|depth| left[(row, depth)] * right[(depth, column)]);
            assert_eq!(found, terms.sum::<f32>(), "at {row}, {column}");
        }
    }

    #[test]
    fn every_precision_multiplies_ragged_and_transposed_operands() {
        let monitor = Monitor::silent();
        for precision in [Precision::F32, Precision::fastest()] {
            let multiplier = Multiplier { precision, monitor: &monitor };
            for [rows, depth, columns] in [[1, 1, 1], [50, 257, 9], [5, 4099, 3], [200, 7, 770]] {
                let lefts = [whole_numbers(rows, depth), whole_numbers(depth, rows)];
                let rights = [whole_numbers(depth, columns), whole_numbers(columns, depth)];
                for left in [lefts[0].view(), lefts[1].view().transpose()] {
                    for right in [rights[0].view(), rights[1].view().transpose()] {
                        assert_is_product(&multiplier.product(left, right).unwrap(), left, right);
                    }
                }
                let inputs = lefts[0].view();
                assert_is_product(&multiplier.gram(&lefts[0]).unwrap(), inputs, inputs.transpose());
            }
        }
    }
}
