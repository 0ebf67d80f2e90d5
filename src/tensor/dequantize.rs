//! Dequantizing an [`MxTensor`] to a dense array: all of it, or some rows (an embedding lookup).

use std::ops::Range;

use ndarray::{ArrayD, ArrayRef, ArrayRef2, ArrayViewMutD, Dimension};

use super::panels::{lines_mut, padded_size, panels, write_run};
use super::{MxTensor, panels, stored_order, times};
use crate::element::Float;
use crate::error::{Result, ensure, error};
use crate::kernel::Backend;

impl MxTensor {
    /// The values, in a new array of standard layout.
    ///
    /// Each is rounded once to `T`, and is infinite beyond `T`'s range. A block with a NaN scale
    /// is NaN throughout. Large tensors use the current rayon pool.
    pub fn dequantize<T: Float>(&self) -> ArrayD<T> {
        let zeros = bytemuck::zeroed_vec(self.shape.iter().product());
        let mut values = ArrayD::from_shape_vec(&*self.shape, zeros).expect("the lengths agree");
        self.fill(values.view_mut());
        values
    }

    /// Writes the [values](Self::dequantize) into an array or view of any strides.
    ///
    /// # Errors
    ///
    /// If the shapes differ.
    pub fn dequantize_into<T: Float, D: Dimension>(
        &self,
        values: &mut ArrayRef<T, D>,
    ) -> Result<()> {
        let shape = self.shape();
        let other = values.shape();
        ensure!(
            shape == other,
            Shape,
            "cannot decode shape {shape:?} into an array of shape {other:?}"
        );
        self.fill(values.view_mut().into_dyn());
        Ok(())
    }

    /// Writes the values of some rows of a matrix, as for the tokens of an embedding. It allocates
    /// nothing if each row of `values` is contiguous.
    ///
    /// ```
    /// use microscale::ndarray::{Array, Array2};
    /// use microscale::{Format, Quantizer};
    ///
    /// let embedding = Array::from_shape_fn((5, 64), |(token, _)| token as f32);
    /// let embedding = Quantizer::new(Format::MXFP4).quantize(&embedding)?;
    /// let mut values = Array2::<f32>::zeros((3, 64));
    /// embedding.gather_into(&[4, 1, 4], &mut values)?;
    /// assert_eq!(values.column(0).to_vec(), [4.0, 1.0, 4.0]);
    /// # Ok::<(), microscale::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Unless this is a matrix that has those rows, and `values` has one as long for each.
    pub fn gather_into<T: Float>(&self, rows: &[usize], values: &mut ArrayRef2<T>) -> Result<()> {
        let shape = self.shape();
        let count = rows.len();
        let other = values.shape();
        let fits = shape.len() == 2 && other == [count, self.row_len()];
        ensure!(
            fits,
            Shape,
            "cannot decode {count} rows of shape {shape:?} into an array of shape {other:?}"
        );
        if let Some(row) = rows.iter().find(|&&row| row >= self.rows()) {
            return Err(error!(Shape, "shape {shape:?} has no row {row}"));
        }
        for (&row, mut values) in rows.iter().zip(values.outer_iter_mut()) {
            match values.as_slice_mut() {
                Some(values) => self.decode_row(row, values),
                None => self.index_outer(row)?.dequantize_into(&mut values)?,
            }
        }
        Ok(())
    }

    fn fill<T: Float>(&self, values: ArrayViewMutD<'_, T>) {
        let block_len = self.format.block_len();
        let mut jobs = Vec::new();
        let mut next_block = 0;
        for panel in panels(values.permuted_axes(stored_order(self.shape.len(), self.block_axis))) {
            let (rows, padded_len) = padded_size(&panel, block_len);
            let blocks = next_block..next_block + rows * padded_len / block_len;
            next_block = blocks.end;
            jobs.push((panel, blocks));
        }
        panels::run(jobs, |scratch, (mut panel, blocks)| {
            let [first, last] =
                [blocks.start, blocks.end - 1].map(|block| block / self.blocks_per_global_scale());
            let elements = &self.elements[times(blocks.clone(), self.format.0.element_bytes())];
            let (planes, global_scale) =
                ([elements, &self.scales[blocks.clone()]], self.global_scales[first]);
            if first == last
                && let Some(mut lines) = lines_mut(&mut panel)
                && Backend::current().dequantize_columns(
                    self.format.0,
                    planes,
                    global_scale,
                    T::erase(&[]),
                    &mut lines,
                )
            {
                return;
            }
            write_run(&mut panel, block_len, scratch, |run| self.decode_blocks(blocks, run));
        });
    }

    pub(super) fn decode_row<T: Float>(&self, row: usize, values: &mut [T]) {
        let blocks = self.row_len().div_ceil(self.format.block_len());
        self.decode_blocks(row * blocks..(row + 1) * blocks, values);
    }

    fn blocks_per_global_scale(&self) -> usize {
        self.scales.len() / self.global_scales.len()
    }

    /// Decodes a run of blocks, each under its own global scale.
    fn decode_blocks<T: Float>(&self, mut blocks: Range<usize>, mut values: &mut [T]) {
        let format = self.format.0;
        let blocks_per_global_scale = self.blocks_per_global_scale();
        while !blocks.is_empty() {
            let group = blocks.start / blocks_per_global_scale;
            let run = blocks.start..blocks.end.min((group + 1) * blocks_per_global_scale);
            let run_values;
            (run_values, values) = values.split_at_mut(values.len().min(run.len() * format.len));
            let bytes = run.start * format.element_bytes()..run.end * format.element_bytes();
            blocks.start = run.end;
            let elements = &self.elements[bytes];
            let scales = &self.scales[run];
            Backend::current().dequantize(
                format,
                elements,
                scales,
                self.global_scales[group],
                T::erase_mut(run_values),
            );
        }
    }
}
