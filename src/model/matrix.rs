//! The column-major `f32` matrix that holds activations, weights, gradients and Hessians.
//!
//! Activations have one column for each token, and weights one column for each output.

use ndarray::{ArrayView2, ArrayViewMut2, ShapeBuilder};
use rayon::prelude::*;

use super::vectors::{add_scaled, mean_square};
use crate::element::FloatSlice;
use crate::kernel::Backend;

#[derive(Clone)]
#[doc(hidden)]
pub struct Matrix {
    rows: usize,
    columns: usize,
    pub values: Vec<f32>,
}

impl Matrix {
    pub fn zeros(rows: usize, columns: usize) -> Self {
        Self { rows, columns, values: vec![0.0; rows * columns] }
    }

    /// Builds a matrix in parallel. `fill` is given the index and the values of each column.
    pub fn by_columns(
        rows: usize,
        columns: usize,
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Self {
        let mut matrix = Self::zeros(rows, columns);
        matrix.edit_columns(fill);
        matrix
    }

    pub fn from_values(rows: usize, values: Vec<f32>) -> Self {
        Self { rows, columns: values.len() / rows, values }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn column(&self, index: usize) -> &[f32] {
        &self.values[index * self.rows..][..self.rows]
    }

    pub fn column_mut(&mut self, index: usize) -> &mut [f32] {
        &mut self.values[index * self.rows..][..self.rows]
    }

    pub fn select_columns(&self, columns: &[usize]) -> Self {
        Self::by_columns(self.rows, columns.len(), |at, values| {
            values.copy_from_slice(self.column(columns[at]));
        })
    }

    /// The entries in these rows of these columns.
    pub fn select(&self, rows: &[usize], columns: impl IntoIterator<Item = usize>) -> Self {
        let columns = Vec::from_iter(columns);
        Self::by_columns(rows.len(), columns.len(), |at, values| {
            let column = self.column(columns[at]);
            values.iter_mut().zip(rows).for_each(|(value, &row)| *value = column[row]);
        })
    }

    /// The matrix that [`select`](Self::select) made this one of, by all its rows in this `order`.
    pub fn unordered(&self, order: &[usize]) -> Self {
        Self::by_columns(self.rows, self.columns, |at, values| {
            order.iter().zip(self.column(at)).for_each(|(&row, &value)| values[row] = value);
        })
    }

    pub fn diagonal(&self) -> impl Iterator<Item = f32> {
        self.values.iter().copied().step_by(self.rows + 1)
    }

    pub fn view(&self) -> ArrayView2<'_, f32> {
        ArrayView2::from_shape((self.rows, self.columns).f(), &self.values).expect("they fill it")
    }

    pub fn view_mut(&mut self) -> ArrayViewMut2<'_, f32> {
        let shape = (self.rows, self.columns).f();
        ArrayViewMut2::from_shape(shape, &mut self.values).expect("they fill it")
    }

    /// Edits the columns in parallel. `edit` is given the index and the values of each.
    pub fn edit_columns(&mut self, edit: impl Fn(usize, &mut [f32]) + Sync) {
        // Waking another thread costs as much as this many values.
        const MIN_VALUES_PER_TASK: usize = 1 << 15;
        let columns = self.values.par_chunks_mut(self.rows).enumerate();
        columns
            .with_min_len(MIN_VALUES_PER_TASK.div_ceil(self.rows))
            .for_each(|(index, column)| edit(index, column));
    }

    pub fn add_scaled(&mut self, other: &Self, scale: f32) {
        self.edit_columns(|index, column| add_scaled(column, other.column(index), scale));
    }

    pub fn scale_rows(&mut self, scales: &[f32]) {
        self.edit_columns(|_, column| {
            column.iter_mut().zip(scales).for_each(|(value, scale)| *value *= scale);
        });
    }

    pub fn scale_columns(&mut self, scale_of: impl Fn(usize) -> f32 + Sync) {
        self.edit_columns(|index, column| {
            let scale = scale_of(index);
            column.iter_mut().for_each(|value| *value *= scale);
        });
    }

    /// The sum of the squares of each row, with each column multiplied by its weight.
    pub fn row_squares(&self, weight_of: impl Fn(usize) -> f32) -> Vec<f32> {
        let mut sums = vec![0.0; self.rows];
        for (index, column) in self.values.chunks(self.rows).enumerate() {
            let weight = weight_of(index);
            sums.iter_mut().zip(column).for_each(|(sum, value)| *sum += (value * weight).powi(2));
        }
        sums
    }

    pub fn column_mean_squares(&self) -> Vec<f32> {
        self.values.par_chunks(self.rows).map(mean_square).collect()
    }

    /// The largest magnitude.
    pub fn amax(&self) -> f32 {
        Backend::current().amax(FloatSlice::F32(&self.values)) as f32
    }
}
