//! Matrix products (matvec, linear layers, dot) straight from quantized weights, split among
//! threads. All contract the block axis.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use ndarray::{Array1, Array2, ArrayRef1, ArrayRef2, ArrayViewMut2, Axis, aview1};

use super::{Batch, MxTensor, spin_pool};
use crate::block::TensorFactor;
use crate::error::{Result, ensure};
use crate::kernel::{Backend, MAX_INPUT_ROWS, PANEL_ROWS, Product};

/// The most weights in a task. They stay in cache while a large batch passes.
const TASK_WEIGHTS: usize = 1 << 20;
/// The multiplications that are worth a thread.
const THREAD_WORK: usize = 1 << 17;

impl MxTensor {
    /// The product of this matrix and a vector: one dot product per row.
    ///
    /// In this and all other products, sums are `f32`. They have the same bits for any instruction
    /// set and number of threads, and for a row of inputs alone or in any batch. A NaN scale makes
    /// its row's result NaN. Products use as many threads as the current rayon pool has, which spin
    /// for 0.3 ms afterwards so as to be awake for the next.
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
        self.check_operand(x.shape(), 1)?;
        Ok(self.linear(&x.view().insert_axis(Axis(0)))?.remove_axis(Axis(0)))
    }

    /// [`matvec`](Self::matvec) with a quantized vector, as in [`linear_mx`](Self::linear_mx).
    ///
    /// # Errors
    ///
    /// Unless this is a matrix, and `x` a vector as long as its block axis.
    pub fn matvec_mx(&self, x: &MxTensor) -> Result<Array1<f32>> {
        self.check_operand(x.shape(), 1)?;
        Ok(self.times_tensor(x).remove_axis(Axis(0)))
    }

    /// The standard's *DotGeneral* (section 6.2) of two vectors, whose formats may differ.
    ///
    /// # Errors
    ///
    /// Unless both are vectors of one length.
    pub fn dot(&self, other: &MxTensor) -> Result<f32> {
        let shape = self.shape();
        let other_shape = other.shape();
        let fits = shape.len() == 1 && shape == other_shape;
        ensure!(
            fits,
            Shape,
            "a dot product takes vectors of equal length, not {shape:?} and {other_shape:?}"
        );
        Ok(self.times_tensor(other)[[0, 0]])
    }

    /// A linear layer without bias: `x` is `[batch, inputs]`, and the result `[batch, rows]`.
    ///
    /// # Errors
    ///
    /// Unless this is a matrix whose block axis is as long as the rows of `x`.
    pub fn linear(&self, x: &ArrayRef2<f32>) -> Result<Array2<f32>> {
        self.check_operand(x.shape(), 2)?;
        let mut batch = Batch::new();
        let mut y = Array2::zeros((x.nrows(), self.rows()));
        batch.assign(x);
        self.linear_into(&batch, &mut y).map(|()| y)
    }

    /// [`linear`](Self::linear) with quantized rows, in any format.
    ///
    /// It is fastest with MXINT8 rows and weights in MXFP4, NVFP4, MXFP6 E2M3 or MXINT8, which
    /// meet in integer dot instructions.
    ///
    /// ```
    /// use microscale::ndarray::Array;
    /// use microscale::{Format, Quantizer};
    ///
    /// let weights = Quantizer::new(Format::MXFP4).quantize(&Array::from_elem((5, 64), 1.5_f32))?;
    /// let x = Quantizer::new(Format::MXINT8).quantize(&Array::from_elem((3, 64), 0.25_f32))?;
    /// assert_eq!(weights.linear_mx(&x)?, Array::from_elem((3, 5), 24.0));
    /// # Ok::<(), microscale::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Unless both are matrices, and the rows of `x` are as long as this one's block axis.
    pub fn linear_mx(&self, x: &MxTensor) -> Result<Array2<f32>> {
        self.check_operand(x.shape(), 2)?;
        if x.block_axis == 0 {
            let values = x.dequantize().into_dimensionality().expect("it is a matrix");
            return self.linear(&values);
        }
        Ok(self.times_tensor(x))
    }

    /// A linear layer from a prepared [`Batch`], into `y` of shape `[batch, rows]` and any strides.
    /// It allocates nothing, unless a result is not finite.
    ///
    /// # Errors
    ///
    /// Unless this is a matrix whose block axis is as long as the rows of `x`, and `y` fits.
    pub fn linear_into(&self, x: &Batch, y: &mut ArrayRef2<f32>) -> Result<()> {
        self.check_operand(&x.shape(), 2)?;
        let found = y.shape();
        let needed = [x.shape()[0], self.rows()];
        ensure!(found == needed, Shape, "the product has shape {needed:?}, not {found:?}");
        self.multiply(x, y, |row| x.row(row));
        Ok(())
    }

    fn check_operand(&self, operand: &[usize], rank: usize) -> Result<()> {
        let shape = self.shape();
        let axis = self.block_axis;
        ensure!(
            shape.len() == 2 && operand.len() == rank && operand.last() == Some(&shape[axis]),
            Shape,
            "cannot multiply weights of shape {shape:?}, with blocks along axis {axis}, by an \
             operand of shape {operand:?}: the weights must be a matrix, and the operand must \
             have rank {rank} and end in the length of the block axis"
        );
        Ok(())
    }

    fn times_tensor(&self, x: &MxTensor) -> Array2<f32> {
        let mut y = Array2::zeros((x.rows(), self.rows()));
        self.multiply(&Batch::of_tensor(x), &mut y, |row| x.exact_row(row));
        y
    }

    fn multiply(&self, x: &Batch, y: &mut ArrayRef2<f32>, exact_row: impl Fn(usize) -> Vec<f64>) {
        if self.row_len() == 0 || y.is_empty() {
            return y.fill(0.0);
        }
        let worthwhile = y.len().saturating_mul(self.row_len()) / THREAD_WORK;
        let threads = worthwhile.clamp(1, rayon::current_num_threads());
        let task_rows = self
            .rows()
            .div_ceil(threads)
            .min(TASK_WEIGHTS.div_ceil(self.row_len()))
            .next_multiple_of(PANEL_ROWS);
        let tasks = Mutex::new(y.axis_chunks_iter_mut(Axis(1), task_rows).enumerate());
        let next_task = || tasks.lock().expect("taking a task cannot panic").next();
        let is_finite = AtomicBool::new(true);
        spin_pool::run(threads, &|| {
            while let Some((index, y)) = next_task() {
                if !self.multiply_band(x, index * task_rows, y) {
                    is_finite.store(false, Ordering::Relaxed);
                }
            }
        });
        if !is_finite.into_inner() {
            self.redo_non_finite(y, exact_row);
        }
    }

    /// Fills `y` from the rows that start at `first`, and tells whether all results are finite.
    fn multiply_band(&self, x: &Batch, first: usize, mut y: ArrayViewMut2<'_, f32>) -> bool {
        let rows = y.ncols();

        let mut is_finite = true;
        for (group, mut y) in y.axis_chunks_iter_mut(Axis(0), MAX_INPUT_ROWS).enumerate() {
            let product = Product {
                format: self.format.0,
                elements: &self.elements,
                scales: &self.scales,
                row_len: self.row_len(),
                rows: first..first + rows,
                inputs: x.group(group),
            };
            let mut panels = y.axis_chunks_iter_mut(Axis(1), PANEL_ROWS);
            Backend::current().multiply(&product, &mut |rows, sums| {
                let y = panels.next().expect("panels come in order");
                is_finite &= self.store_panel(rows, sums, y);
            });
        }
        is_finite
    }

    /// Applies the global scales, and tells whether all results are finite.
    fn store_panel(
        &self,
        rows: Range<usize>,
        sums: &[[f32; PANEL_ROWS]],
        mut y: ArrayViewMut2<'_, f32>,
    ) -> bool {
        let mut is_finite = true;
        for (mut y, &(mut sums)) in y.outer_iter_mut().zip(sums) {
            match self.global_scales[..] {
                [TensorFactor::ONE] => {}
                [global_scale] => sums = sums.map(|sum| global_scale.apply(sum)),
                _ => sums
                    .iter_mut()
                    .zip(&self.global_scales[rows.clone()])
                    .for_each(|(sum, global_scale)| *sum = global_scale.apply(*sum)),
            }
            is_finite &= sums.iter().fold(true, |all, sum| all & sum.is_finite());
            match y.as_slice_mut().and_then(|y| y.as_mut_array()) {
                Some(y) => *y = sums,
                None => y.assign(&aview1(&sums[..rows.len()])),
            }
        }
        is_finite
    }

    /// Recomputes in `f64` the results that are not finite. A huge scale may have overflowed on
    /// its way to a small product, and the kernel does not tell a NaN scale from an infinite one.
    fn redo_non_finite(&self, y: &mut ArrayRef2<f32>, exact_row: impl Fn(usize) -> Vec<f64>) {
        for (index, mut y) in y.outer_iter_mut().enumerate() {
            let x = exact_row(index);
            if x.iter().any(|x| x.is_nan()) {
                y.fill(f32::NAN);
                continue;
            }
            for (row, y) in y.iter_mut().enumerate().filter(|(_, y)| !y.is_finite()) {
                let sum: f64 =
                    self.exact_row(row).iter().zip(&x).map(|(weight, x)| weight * x).sum();
                *y = if sum.is_nan() { f32::NAN } else { sum as f32 };
            }
        }
    }

    fn exact_row(&self, row: usize) -> Vec<f64> {
        let mut values = vec![0.0; self.row_len()];
        self.decode_row(row, &mut values);
        values
    }
}
