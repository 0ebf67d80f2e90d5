//! A tensor plus the product of a LoRA's two factors, a region at a time.

use std::ops::Range;

use ndarray::{Array2, ArrayViewMut2, s};

use super::scalars::read_plain;
use super::tensor_info::TensorInfo;
use crate::container::Stored;
use crate::error::{Result, error};
use crate::kernel::Backend;
use crate::region::{Geometry, Region};

/// A matrix, or a stack of them, with its update.
#[derive(Clone, Debug)]
pub(crate) struct Merged {
    pub base: TensorInfo,
    /// `[matrices * rank, inputs]`.
    pub down: Stored,
    /// `[outputs, rank * matrices]`.
    pub up: Stored,
    pub portion: Portion,
}

/// What the base takes of the product of the factors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Portion {
    pub rank: usize,
    pub scale: f32,
    /// One of the base's last two.
    pub input_axis: usize,
    pub start: Start,
}

/// Where the base lies in the stack that the factors are for, of which it may be only a part.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Start {
    pub matrix: usize,
    pub row: usize,
}

impl Merged {
    pub fn decode(&self, geometry: Geometry, region: &Region, values: &mut [f32]) -> Result<()> {
        self.base.read(geometry, region, values)?;
        let shape = self.base.shape();
        let axis =
            (shape.len() - 2..shape.len()).rfind(|&own| Geometry::new(shape, own) == geometry);
        let axis = axis.ok_or_else(|| {
            error!(Unsupported, "has an adapter's update, and is needed in another shape")
        })?;
        let matrix_rows = geometry.rows() / shape[..shape.len() - 2].iter().product::<usize>();

        let size = (region.rows.len(), region.columns.len());
        let mut values = ArrayViewMut2::from_shape(size, values).expect("sized for the window");
        for matrix in region.rows.start / matrix_rows..region.rows.end.div_ceil(matrix_rows) {
            let first = matrix * matrix_rows;
            let shared = region.rows.start.max(first)..region.rows.end.min(first + matrix_rows);
            let mut rows = shared.start - first..shared.end - first;
            let mut columns = region.columns.clone();
            let stored_rows = if axis == shape.len() - 1 { &mut rows } else { &mut columns };
            *stored_rows = stored_rows.start + self.portion.start.row
                ..stored_rows.end + self.portion.start.row;
            let matrix = self.portion.start.matrix + matrix;
            let [left, right] = match axis == self.portion.input_axis {
                true => [self.read_up(matrix, rows)?, self.read_down(matrix, columns)?],
                false => [self.read_down(matrix, rows)?, self.read_up(matrix, columns)?]
                    .map(Array2::reversed_axes),
            };
            let own = shared.start - region.rows.start..shared.end - region.rows.start;
            let own = values.slice_mut(s![own, ..]);
            Backend::current().add_product(left.view(), right.view(), self.portion.scale, own);
        }
        Ok(())
    }

    /// Those that the factors are for.
    fn matrices(&self) -> usize {
        self.down.part.shape[0] / self.portion.rank
    }

    /// `[rank, inputs]`.
    fn read_down(&self, matrix: usize, inputs: Range<usize>) -> Result<Array2<f32>> {
        let mut down = Array2::zeros((self.portion.rank, inputs.len()));
        for (index, mut row) in (matrix * self.portion.rank..).zip(down.rows_mut()) {
            let first = index * self.down.part.shape[1] + inputs.start;
            read_plain(&self.down, first, row.as_slice_mut().expect("it is new"))?;
        }
        Ok(down)
    }

    /// `[outputs, rank]`.
    fn read_up(&self, matrix: usize, outputs: Range<usize>) -> Result<Array2<f32>> {
        let width = self.up.part.shape[1];
        let mut all = Array2::zeros((outputs.len(), width));
        read_plain(&self.up, outputs.start * width, all.as_slice_mut().expect("it is new"))?;
        Ok(all.slice_move(s![.., matrix..;self.matrices()]))
    }
}
