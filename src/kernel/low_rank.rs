//! Adding a low-rank product to a matrix, to merge a LoRA, with the same bits on every instruction
//! set.

use fearless_simd::dispatch;
use ndarray::{ArrayView2, ArrayViewMut2, Axis};

use super::Backend;

/// The columns whose sums stay in registers.
const WIDTH: usize = 64;

impl Backend {
    /// Adds `scale` times the product of `left` and `right`. Each sum is a chain of fused
    /// multiply-adds in order, as BLAS libraries make it.
    pub fn add_low_rank(
        self,
        left: ArrayView2<'_, f32>,
        right: ArrayView2<'_, f32>,
        scale: f32,
        mut values: ArrayViewMut2<'_, f32>,
    ) {
        let left = left.as_standard_layout();
        let mut panel = vec![[0.0; WIDTH]; right.nrows()];
        let strips = values.axis_chunks_iter_mut(Axis(1), WIDTH);
        for (mut strip, right) in strips.zip(right.axis_chunks_iter(Axis(1), WIDTH)) {
            let mut packed = ArrayViewMut2::from(&mut panel[..]);
            packed.slice_axis_mut(Axis(1), (..right.ncols()).into()).assign(&right);
            for (mut row, left) in strip.rows_mut().into_iter().zip(left.rows()) {
                let (left, row) = (left.as_slice(), row.as_slice_mut());
                let (left, row) = left.zip(row).expect("rows are contiguous");
                dispatch!(self.vector_level(), _ => add_row(left, &panel, scale, row));
            }
        }
    }
}

#[inline(always)]
fn add_row(left: &[f32], panel: &[[f32; WIDTH]], scale: f32, values: &mut [f32]) {
    let mut sums = [0.0; WIDTH];
    for (&weight, row) in left.iter().zip(panel) {
        for (sum, &value) in sums.iter_mut().zip(row) {
            *sum = weight.mul_add(value, *sum);
        }
    }
    for (value, sum) in values.iter_mut().zip(sums) {
        *value += sum * scale;
    }
}

#[cfg(test)]
mod tests {
    use ndarray::Array2;

    use super::*;

    #[test]
    fn every_level_adds_the_same_chain_of_products() {
        let matrix = |shape| Array2::from_shape_fn(shape, |(a, b)| ((7 * a + b) as f32).sin());
        let (left, right, start) = (matrix((5, 3)), matrix((150, 5)), matrix((3, 150)));
        let expected = Array2::from_shape_fn((3, 150), |(row, column)| {
            let terms = left.column(row).into_iter().zip(right.row(column));
            start[[row, column]] + terms.fold(0.0, |sum, (a, &b)| a.mul_add(b, sum)) * 0.3
        });
        for backend in Backend::available() {
            let mut values = start.clone();
            backend.add_low_rank(left.t(), right.t(), 0.3, values.view_mut());
            assert_eq!(values, expected, "{backend:?}");
        }
    }
}
