//! Products straight from packed weights. All contract the block axis.

use std::ops::Range;

use ndarray::linalg::general_mat_mul;
use ndarray::{Array1, Array2, ArrayRef1, ArrayRef2, ArrayView2, Axis, s};

use super::{Format, MxTensor, panels};
use crate::error::{Result, ensure};
use crate::kernel::{Backend, Fp4Operand};

/// The weights in one task of a matrix-vector product.
const TASK_LEN: usize = 1 << 19;
/// The weights that such a product decodes at a time: they stay in the first-level cache.
const DECODED_LEN: usize = 1 << 12;
/// The rows and columns of weights that a batched product decodes at a time.
const TILE: (usize, usize) = (256, 512);

impl MxTensor {
    /// The product of this matrix and a vector: one dot product per row.
    ///
    /// Sums are `f32`, and have the same bits for any instruction set and number of threads.
    /// A NaN scale makes its row's result NaN.
    ///
    /// ```
    /// use microscale::ndarray::{Array, array};
    /// use microscale::{Format, Quantizer};
    ///
    /// let weights = Array::from_shape_fn((2, 64), |(row, _)| 1.5 * row as f32 - 0.5);
    /// let weights = Quantizer::new(Format::MXFP4).quantize(&weights)?;
    /// let x = Array::from_elem(64, 0.25_f32);
    /// assert_eq!(weights.matvec(&x)?, array![-8.0, 16.0]);
    ///
    /// let x_mx = Quantizer::new(Format::MXINT8).quantize(&x)?;
    /// assert_eq!(weights.matvec_mx(&x_mx)?, array![-8.0, 16.0]);
    /// assert_eq!(weights.index_outer(1)?.dot(&x_mx)?, 16.0);
    ///
    /// let batch = Array::from_elem((3, 64), 0.25_f32);
    /// assert_eq!(weights.linear(&batch)?.row(2), array![-8.0, 16.0]);
    /// # Ok::<(), microscale::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Unless this is a matrix whose block axis is as long as `x`.
    pub fn matvec(&self, x: &ArrayRef1<f32>) -> Result<Array1<f32>> {
        let rows = self.checked_rows(x.shape(), 1)?;
        let mut y = self.dot_rows(rows, x.to_vec());
        self.redo_non_finite(&mut y, || x.iter().copied().map(f64::from).collect());
        Ok(y.into())
    }

    /// [`matvec`](Self::matvec) with a quantized vector, in any format. MXFP4 weights with an
    /// MXINT8 vector use integer dot instructions.
    ///
    /// # Errors
    ///
    /// Unless this is a matrix, and `x` a vector as long as its block axis.
    pub fn matvec_mx(&self, x: &MxTensor) -> Result<Array1<f32>> {
        let rows = self.checked_rows(x.shape(), 1)?;
        Ok(self.dot_rows_mx(rows, x).into())
    }

    /// The standard's *DotGeneral* (section 6.2) of two vectors, whose formats may differ.
    ///
    /// # Errors
    ///
    /// Unless both are vectors of one length.
    pub fn dot(&self, other: &MxTensor) -> Result<f32> {
        let (own, other_shape) = (self.shape(), other.shape());
        let fits = own.len() == 1 && own == other_shape;
        ensure!(fits, Shape, "a dot product takes equal vectors, not {own:?} and {other_shape:?}");
        Ok(self.dot_rows_mx(1, other)[0])
    }

    /// A linear layer without bias: `x` is `[batch, inputs]`, and the result `[batch, rows]`.
    ///
    /// Weights are decoded to `f32` a small tile at a time. The result does not depend on the
    /// number of threads; its last bits may depend on the processor.
    ///
    /// # Errors
    ///
    /// Unless this is a matrix whose block axis is as long as the rows of `x`.
    pub fn linear(&self, x: &ArrayRef2<f32>) -> Result<Array2<f32>> {
        let rows = self.checked_rows(x.shape(), 2)?;
        let (row_len, block_len) = (self.row_len(), self.format.block_len());
        let mut y = Array2::zeros((x.nrows(), rows));
        let jobs = y.axis_chunks_iter_mut(Axis(1), TILE.0).enumerate().collect();
        panels::run(jobs, |tile, (band, mut y)| {
            for start in (0..row_len).step_by(TILE.1) {
                let columns = start..row_len.min(start + TILE.1);
                let blocks = start / block_len..columns.end.div_ceil(block_len);
                tile.resize(y.ncols() * columns.len(), 0.0);
                for (row, values) in tile.chunks_mut(columns.len()).enumerate() {
                    let first = self.blocks_of(band * TILE.0 + row).start;
                    self.decode_blocks(first + blocks.start..first + blocks.end, values);
                }
                let weights = ArrayView2::from_shape((y.ncols(), columns.len()), tile);
                let weights = weights.expect("the tile was sized to fit");
                general_mat_mul(1.0, &x.slice(s![.., columns]), &weights.t(), 1.0, &mut y);
            }
        });
        Ok(y)
    }

    fn checked_rows(&self, operand: &[usize], rank: usize) -> Result<usize> {
        let (own, axis) = (self.shape(), self.block_axis);
        ensure!(
            own.len() == 2 && operand.len() == rank && operand.last() == Some(&own[axis]),
            Shape,
            "cannot multiply weights of shape {own:?}, with blocks along axis {axis}, by an \
             operand of shape {operand:?}: the weights must be a matrix, and the operand must \
             have rank {rank} and end in the length of the block axis"
        );
        Ok(own[1 - axis])
    }

    fn blocks_of(&self, row: usize) -> Range<usize> {
        let blocks = self.row_len().div_ceil(self.format.block_len());
        row * blocks..(row + 1) * blocks
    }

    fn dot_rows_mx(&self, rows: usize, x: &MxTensor) -> Vec<f32> {
        // Padding from outside need not be zero, and the integer kernel would multiply it.
        let whole_blocks = self.row_len().is_multiple_of(self.format.block_len());
        let mut y = if (self.format, x.format) == (Format::MXFP4, Format::MXINT8) && whole_blocks {
            self.dot_fp4_rows(rows, &Fp4Operand::from_mxint8(&x.elements, &x.scales))
        } else {
            self.dot_rows(rows, x.dequantize().into_raw_vec_and_offset().0)
        };
        self.redo_non_finite(&mut y, || x.dequantize().into_raw_vec_and_offset().0);
        y
    }

    fn dot_rows(&self, rows: usize, mut x: Vec<f32>) -> Vec<f32> {
        if self.format == Format::MXFP4 {
            return self.dot_fp4_rows(rows, &Fp4Operand::from_floats(&x));
        }
        x.resize(x.len().next_multiple_of(self.format.block_len()), 0.0);
        let rows_at_once = (DECODED_LEN / x.len().max(1)).max(1);
        self.in_bands(rows, |decoded, first_row, y| {
            for (group, y) in y.chunks_mut(rows_at_once).enumerate() {
                let row = first_row + group * rows_at_once;
                decoded.resize(y.len() * x.len(), 0.0);
                self.decode_blocks(
                    self.blocks_of(row).start..self.blocks_of(row + y.len()).start,
                    decoded,
                );
                for (y, weights) in y.iter_mut().zip(decoded.chunks(x.len())) {
                    *y = Backend::current().dot(weights, &x);
                }
            }
        })
    }

    fn dot_fp4_rows(&self, rows: usize, x: &Fp4Operand) -> Vec<f32> {
        let block_bytes = self.format.0.element_bytes();
        self.in_bands(rows, |_, row, y| {
            let blocks = self.blocks_of(row).start..self.blocks_of(row + y.len()).start;
            let elements = &self.elements[blocks.start * block_bytes..blocks.end * block_bytes];
            Backend::current().dot_fp4_rows(elements, &self.scales[blocks], x, y);
        })
    }

    /// One result per row, from `work` on a scratch buffer, a first row, and its band's results.
    fn in_bands(
        &self,
        rows: usize,
        work: impl Fn(&mut Vec<f32>, usize, &mut [f32]) + Sync,
    ) -> Vec<f32> {
        let mut y = vec![0.0; rows];
        if self.row_len() > 0 {
            let band = TASK_LEN.div_ceil(self.row_len());
            let jobs = y.chunks_mut(band).enumerate().collect();
            panels::run(jobs, |scratch, (index, y)| work(scratch, index * band, y));
        }
        y
    }

    /// Recomputes in `f64` the results that are not finite. A huge scale may have overflowed on
    /// its way to a small product, and the kernels do not tell a NaN scale from an infinite one.
    fn redo_non_finite(&self, y: &mut [f32], x: impl FnOnce() -> Vec<f64>) {
        if y.iter().all(|y| y.is_finite()) {
            return;
        }
        let (x, mut weights) = (x(), vec![0.0_f64; self.row_len()]);
        for (row, y) in y.iter_mut().enumerate().filter(|(_, y)| !y.is_finite()) {
            self.decode_blocks(self.blocks_of(row), &mut weights);
            let sum: f64 = weights.iter().zip(&x).map(|(weight, x)| weight * x).sum();
            *y = if sum.is_nan() { f32::NAN } else { sum as f32 };
        }
    }
}
