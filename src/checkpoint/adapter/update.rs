//! A tensor plus the product of a LoRA's two factors, a window at a time.

use std::ops::Range;

use ndarray::{Array2, ArrayViewMut2, s};

use crate::checkpoint::{TensorInfo, read_plain};
use crate::container::Stored;
use crate::error::{Result, error};
use crate::kernel::Backend;
use crate::tensor::window::{Geometry, Window};

/// A matrix, or a stack of them, with its update.
#[derive(Clone, Debug)]
pub(crate) struct Merged {
    pub base: TensorInfo,
    /// `[matrices * rank, inputs]`.
    pub down: Stored,
    /// `[outputs, rank * matrices]`.
    pub up: Stored,
    pub rank: usize,
    pub scale: f32,
    /// One of the base's last two.
    pub input_axis: usize,
}

impl Merged {
    pub fn decode(&self, geometry: Geometry, window: &Window, values: &mut [f32]) -> Result<()> {
        self.base.read(geometry, window, values)?;
        let shape = self.base.shape();
        let axis =
            (shape.len() - 2..shape.len()).rfind(|&own| Geometry::new(shape, own) == geometry);
        let axis = axis.ok_or_else(|| {
            error!(Unsupported, "has an adapter's update, and is needed in another shape")
        })?;
        let matrix_rows = geometry.rows() / self.matrices();

        let size = (window.rows.len(), window.columns.len());
        let mut values = ArrayViewMut2::from_shape(size, values).expect("sized for the window");
        for matrix in window.rows.start / matrix_rows..window.rows.end.div_ceil(matrix_rows) {
            let first = matrix * matrix_rows;
            let shared = window.rows.start.max(first)..window.rows.end.min(first + matrix_rows);
            let (rows, columns) =
                (shared.start - first..shared.end - first, window.columns.clone());
            let [left, right] = match axis == self.input_axis {
                true => [self.read_up(matrix, rows)?, self.read_down(matrix, columns)?],
                false => [self.read_down(matrix, rows)?, self.read_up(matrix, columns)?]
                    .map(Array2::reversed_axes),
            };
            let own = shared.start - window.rows.start..shared.end - window.rows.start;
            let own = values.slice_mut(s![own, ..]);
            Backend::current().add_product(left.view(), right.view(), self.scale, own);
        }
        Ok(())
    }

    fn matrices(&self) -> usize {
        self.down.part.shape[0] / self.rank
    }

    /// `[rank, inputs]`.
    fn read_down(&self, matrix: usize, inputs: Range<usize>) -> Result<Array2<f32>> {
        let mut factor = Array2::zeros((self.rank, inputs.len()));
        for (index, mut row) in (matrix * self.rank..).zip(factor.rows_mut()) {
            let first = index * self.down.part.shape[1] + inputs.start;
            read_plain(&self.down, first, row.as_slice_mut().expect("it is new"))?;
        }
        Ok(factor)
    }

    /// `[outputs, rank]`.
    fn read_up(&self, matrix: usize, outputs: Range<usize>) -> Result<Array2<f32>> {
        let width = self.up.part.shape[1];
        let mut all = Array2::zeros((outputs.len(), width));
        read_plain(&self.up, outputs.start * width, all.as_slice_mut().expect("it is new"))?;
        Ok(all.slice_move(s![.., matrix..;self.matrices()]))
    }
}
