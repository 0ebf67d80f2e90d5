//! GEMM for the forward and backward passes and for Hessians: tiled matrix products on the current
//! rayon pool, which can be cancelled between tiles.
//!
//! Tiles depend on shapes alone, so that any number of threads gives the same bits.

#[cfg(target_arch = "x86_64")]
mod bf16;
mod panels;
mod single;

use ndarray::{ArrayView2, ArrayViewMut2, Axis, s};
pub(super) use panels::PANEL_LEN;
use rayon::prelude::*;

use super::matrix::Matrix;
use crate::error::Result;
use crate::progress::Monitor;
use crate::region::cut;

/// The longest side of a tile: long enough to pay for packing its operands.
const TILE_SIDE: usize = 576;
/// With fewer columns than this, packing is most of the work, so tiles may as well be small.
const NARROW: usize = 192;
const TILE_DEPTH: usize = 4096;

/// The type that operands are rounded to. Sums are always `f32`.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub enum Precision {
    F32,
    #[cfg(target_arch = "x86_64")]
    Bf16(bf16::Kernel),
}

impl Precision {
    pub fn fastest() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(kernel) = bf16::Kernel::new().filter(bf16::Kernel::is_faster) {
            return Self::Bf16(kernel);
        }
        Self::F32
    }
}

/// A parallel matrix multiplier: its precision, and the monitor that can cancel it.
#[derive(Clone, Copy)]
pub(super) struct Gemm<'a, 'm> {
    pub precision: Precision,
    pub monitor: &'a Monitor<'m>,
}

impl Gemm<'_, '_> {
    pub fn exact(self) -> Self {
        Self { precision: Precision::F32, ..self }
    }

    pub fn product(self, left: ArrayView2<'_, f32>, right: ArrayView2<'_, f32>) -> Result<Matrix> {
        let mut product = Matrix::zeros(left.nrows(), right.ncols());
        self.add(product.view_mut(), left, right).map(|()| product)
    }

    /// The Gram matrix `inputs · inputsᵀ` (a Hessian), at little more than half a product's cost.
    pub fn gram(self, inputs: &Matrix) -> Result<Matrix> {
        let len = inputs.rows();
        let inputs = inputs.view();
        let width = side(len, (len / 4).clamp(NARROW, TILE_SIDE));
        let mut gram = Matrix::zeros(len, len);
        let mut whole = gram.view_mut();
        let bands: Vec<_> = whole.axis_chunks_iter_mut(Axis(1), width).enumerate().collect();
        bands.into_par_iter().try_for_each(|(band, columns)| {
            let below = inputs.slice(s![band * width.., ..]);
            let band_rows = below.slice(s![..columns.ncols(), ..]);
            self.add(columns.slice_move(s![band * width.., ..]), below, band_rows.t())
        })?;
        for band in cut(0..len, width) {
            self.monitor.advance(0)?;
            let (mut upper, lower) =
                whole.multi_slice_mut((s![band.clone(), band.end..], s![band.end.., band.clone()]));
            upper.assign(&lower.t());
        }
        Ok(gram)
    }

    fn add(
        self,
        mut sum: ArrayViewMut2<'_, f32>,
        left: ArrayView2<'_, f32>,
        right: ArrayView2<'_, f32>,
    ) -> Result<()> {
        let longest = if right.ncols() < NARROW { NARROW } else { TILE_SIDE };
        let height = side(left.nrows(), longest);
        let width = side(right.ncols(), TILE_SIDE);
        let bands = sum.axis_chunks_iter_mut(Axis(1), width);
        let bands: Vec<_> = bands.zip(right.axis_chunks_iter(Axis(1), width)).collect();
        bands.into_par_iter().try_for_each(|(mut band, right)| {
            let tiles = band.axis_chunks_iter_mut(Axis(0), height);
            let tiles: Vec<_> = tiles.zip(left.axis_chunks_iter(Axis(0), height)).collect();
            tiles.into_par_iter().try_for_each(|(tile, left)| self.add_to_tile(tile, left, right))
        })
    }

    fn add_to_tile(
        self,
        mut tile: ArrayViewMut2<'_, f32>,
        left: ArrayView2<'_, f32>,
        right: ArrayView2<'_, f32>,
    ) -> Result<()> {
        let lefts = left.axis_chunks_iter(Axis(1), TILE_DEPTH);
        for (left, right) in lefts.zip(right.axis_chunks_iter(Axis(0), TILE_DEPTH)) {
            self.monitor.advance(0)?;
            self.precision.add_low_rank(tile.view_mut(), left, right);
        }
        Ok(())
    }
}

/// The tile side that cuts `len` into the fewest pieces of about equal length.
fn side(len: usize, longest: usize) -> usize {
    len.max(1).div_ceil(len.max(1).div_ceil(longest)).next_multiple_of(PANEL_LEN)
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

    fn assert_is_product(found: &Matrix, left: ArrayView2<'_, f32>, right: ArrayView2<'_, f32>) {
        for (index, &found) in found.values.iter().enumerate() {
            let row = index % left.nrows();
            let column = index / left.nrows();
            let terms = (0..left.ncols()).map(|depth| left[(row, depth)] * right[(depth, column)]);
            assert_eq!(found, terms.sum::<f32>(), "at {row}, {column}");
        }
    }

    #[test]
    fn every_precision_multiplies_ragged_and_transposed_operands() {
        let monitor = Monitor::silent();
        let precisions = [
            Some(Precision::F32),
            #[cfg(target_arch = "x86_64")]
            bf16::Kernel::new().map(Precision::Bf16),
        ];
        for precision in precisions.into_iter().flatten() {
            let gemm = Gemm { precision, monitor: &monitor };
            for [rows, depth, columns] in
                [[1, 1, 1], [50, 257, 9], [5, 4099, 3], [70, 99, 1], [200, 7, 770]]
            {
                let lefts = [whole_numbers(rows, depth), whole_numbers(depth, rows)];
                let rights = [whole_numbers(depth, columns), whole_numbers(columns, depth)];
                for left in [lefts[0].view(), lefts[1].view().reversed_axes()] {
                    for right in [rights[0].view(), rights[1].view().reversed_axes()] {
                        assert_is_product(&gemm.product(left, right).unwrap(), left, right);
                    }
                }
                let inputs = lefts[0].view();
                assert_is_product(&gemm.gram(&lefts[0]).unwrap(), inputs, inputs.t());
            }
        }
    }
}
