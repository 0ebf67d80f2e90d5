//! Merging a LoRA on read: a region of the base weight plus `scale * B @ A`, so that the merged
//! tensor is never held whole. The `adapter` module decides which tensors get an update.

use std::ops::Range;

use ndarray::{Array2, ArrayViewMut2, s};

use super::scalars::read_plain;
use super::tensor_info::TensorInfo;
use crate::container::StoredTensor;
use crate::error::{Result, error};
use crate::kernel::Backend;
use crate::region::{Geometry, Region};

/// A base matrix, or a stack of them, with its LoRA update.
#[derive(Clone, Debug)]
pub(crate) struct Merged {
    pub base: TensorInfo,
    /// LoRA's A matrix, `[matrices * rank, inputs]`.
    pub down: StoredTensor,
    /// LoRA's B matrix, `[outputs, rank * matrices]`.
    pub up: StoredTensor,
    pub portion: LoraParams,
}

/// How `B @ A` applies to the base: its rank, scale, orientation and offset.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LoraParams {
    pub rank: usize,
    pub scale: f32,
    /// The base's input axis, which is one of its last two.
    pub input_axis: usize,
    pub start: Start,
}

/// The base's offset within the stack that the LoRA was trained for, of which it may be only a
/// part.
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
            (shape.len() - 2..shape.len()).rfind(|&axis| Geometry::new(shape, axis) == geometry);
        let axis = axis.ok_or_else(|| {
            error!(Unsupported, "cannot be reshaped while a LoRA update is merged into it")
        })?;
        let matrix_rows = geometry.rows() / shape[..shape.len() - 2].iter().product::<usize>();

        let size = (region.rows.len(), region.columns.len());
        let mut values = ArrayViewMut2::from_shape(size, values).expect("sized for the region");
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
            let region_rows = shared.start - region.rows.start..shared.end - region.rows.start;
            let target = values.slice_mut(s![region_rows, ..]);
            Backend::current().add_low_rank(left.view(), right.view(), self.portion.scale, target);
        }
        Ok(())
    }

    /// The number of stacked matrices that the LoRA covers.
    fn matrices(&self) -> usize {
        self.down.part.shape[0] / self.portion.rank
    }

    /// Reads one matrix's A for a range of inputs, as `[rank, inputs]`.
    fn read_down(&self, matrix: usize, inputs: Range<usize>) -> Result<Array2<f32>> {
        let mut down = Array2::zeros((self.portion.rank, inputs.len()));
        for (index, mut row) in (matrix * self.portion.rank..).zip(down.rows_mut()) {
            let first = index * self.down.part.shape[1] + inputs.start;
            read_plain(&self.down, first, row.as_slice_mut().expect("it is new"))?;
        }
        Ok(down)
    }

    /// Reads one matrix's B for a range of outputs, as `[outputs, rank]`.
    fn read_up(&self, matrix: usize, outputs: Range<usize>) -> Result<Array2<f32>> {
        let width = self.up.part.shape[1];
        let mut all = Array2::zeros((outputs.len(), width));
        read_plain(&self.up, outputs.start * width, all.as_slice_mut().expect("it is new"))?;
        Ok(all.slice_move(s![.., matrix..;self.matrices()]))
    }
}
