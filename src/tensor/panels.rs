//! Cutting an array into panels, one task each, to quantize or dequantize it on threads; and moving
//! a panel to and from padded rows.
//!
//! Arrays here are in stored order. A panel is a run of whole rows, or of whole blocks of one
//! row, so its blocks are contiguous in both planes.

use std::ops::RangeInclusive;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use ndarray::{ArrayRefD, ArrayViewD, ArrayViewMutD, Axis};
use rayon::prelude::*;

use crate::block::MAX_BLOCK_LEN;
use crate::element::Float;
use crate::kernel::Backend;

/// The elements of a panel: enough to be worth a task, few enough to stay in cache.
const PANEL_LEN: usize = 1 << 17;
/// A transposed panel is read across its rows. It is fastest with many of them side by side, but
/// makes do with fewer where threads would idle.
const TRANSPOSED_BYTES: RangeInclusive<usize> = 512..=8192;
/// Rows are cut in multiples of this, which the transposing kernel handles without a remainder.
const ROW_GROUP: usize = 32;

/// A view that can be cut in two.
pub(super) trait Divisible: Sized {
    type Value;

    fn array(&self) -> &ArrayRefD<Self::Value>;
    fn cut(self, axis: Axis, index: usize) -> (Self, Self);
}

macro_rules! impl_view {
    ($($view:ident),+) => {$(
        impl<T> Divisible for $view<'_, T> {
            type Value = T;

            fn array(&self) -> &ArrayRefD<T> {
                self
            }

            fn cut(self, axis: Axis, index: usize) -> (Self, Self) {
                self.split_at(axis, index)
            }
        }
    )+};
}

impl_view!(ArrayViewD, ArrayViewMutD);

/// The panels of a view, in stored order.
pub(super) fn panels<V: Divisible>(view: V) -> Vec<V> {
    let limit = panel_len(view.array());
    let mut done = Vec::new();
    let mut pending = vec![view];
    while let Some(view) = pending.pop() {
        let shape = view.array().shape();
        match shape.iter().position(|&len| len > 1) {
            _ if shape.contains(&0) => {}
            Some(axis) if view.array().len() > limit => {
                let group = if axis + 1 == shape.len() { MAX_BLOCK_LEN } else { ROW_GROUP };
                let half = shape[axis] / 2;
                let index = if half >= group { half / group * group } else { half };
                let (first, second) = view.cut(Axis(axis), index);
                pending.extend([second, first]);
            }
            _ => done.push(view),
        }
    }
    done
}

fn panel_len<T>(view: &ArrayRefD<T>) -> usize {
    if !is_transposed(view) {
        return PANEL_LEN;
    }
    let [least, most] = [TRANSPOSED_BYTES.start(), TRANSPOSED_BYTES.end()]
        .map(|bytes| (bytes / size_of::<T>()).saturating_mul(row_len(view)));
    (view.len() / rayon::current_num_threads()).clamp(least, most).clamp(PANEL_LEN, PANEL_LEN << 8)
}

/// Runs `work` on each job with a scratch buffer, on the current pool unless there is one job.
pub(super) fn run<J: Send, T>(jobs: Vec<J>, work: impl Fn(&mut Vec<T>, J) + Send + Sync) {
    if jobs.len() > 1 {
        jobs.into_par_iter().for_each_init(Vec::new, work);
    } else {
        jobs.into_iter().for_each(|job| work(&mut Vec::new(), job));
    }
}

/// The number of rows, and the length of each when padded to whole blocks.
pub(super) fn padded_size<T>(panel: &ArrayRefD<T>, block_len: usize) -> (usize, usize) {
    let row_len = row_len(panel);
    (panel.len() / row_len, row_len.next_multiple_of(block_len))
}

/// A panel in parts that are small enough to copy, which only a transposed one is not already.
pub(super) fn narrowed<T>(panel: &ArrayRefD<T>) -> impl Iterator<Item = ArrayViewD<'_, T>> {
    let (axis, len) = match is_transposed_matrix(panel) {
        true => (panel.ndim() - 2, TRANSPOSED_BYTES.start() / size_of::<T>()),
        false => (0, usize::MAX),
    };
    panel.axis_chunks_iter(Axis(axis), len)
}

/// The panel's values as one run of blocks, of which only the last may be short.
pub(super) fn read_run<'a, T: Float>(
    panel: &'a ArrayRefD<T>,
    block_len: usize,
    scratch: &'a mut Vec<T>,
) -> &'a [T] {
    let (rows, padded_len) = padded_size(panel, block_len);
    let row_len = row_len(panel);
    if let Some(run) = panel.as_slice().filter(|_| rows == 1 || padded_len == row_len) {
        return run;
    }
    scratch.resize(rows * padded_len, T::default());
    if let Some(lines) = lines(panel) {
        Backend::current().transpose_from(&lines, 0..rows, scratch, padded_len);
    } else {
        for (target, row) in scratch.chunks_mut(padded_len).zip(panel.rows()) {
            row.assign_to(&mut target[..row_len]);
        }
    }
    scratch.chunks_mut(padded_len).for_each(|row| row[row_len..].fill(T::default()));
    scratch
}

/// The counterpart of [`read_run`]: has `fill` write the run.
pub(super) fn write_run<T: Float>(
    panel: &mut ArrayRefD<T>,
    block_len: usize,
    scratch: &mut Vec<T>,
    fill: impl FnOnce(&mut [T]),
) {
    let (rows, padded_len) = padded_size(panel, block_len);
    let row_len = row_len(panel);
    if let Some(run) = panel.as_slice_mut().filter(|_| rows == 1 || padded_len == row_len) {
        return fill(run);
    }
    scratch.resize(rows * padded_len, T::default());
    fill(scratch);
    if let Some(mut lines) = lines_mut(panel) {
        return Backend::current().transpose_to(&mut lines, 0..rows, scratch, padded_len);
    }
    for (source, row) in scratch.chunks(padded_len).zip(panel.rows_mut()) {
        ndarray::aview1(&source[..row_len]).assign_to(row);
    }
}

fn row_len<T>(panel: &ArrayRefD<T>) -> usize {
    panel.len_of(Axis(panel.ndim() - 1))
}

/// Whether neighbours in memory lie in neighbouring rows.
fn is_transposed<T>(view: &ArrayRefD<T>) -> bool {
    matches!(view.strides(), [.., 1, _]) && !view.is_standard_layout()
}

fn is_transposed_matrix<T>(panel: &ArrayRefD<T>) -> bool {
    is_transposed(panel) && panel.shape().iter().rev().skip(2).all(|&len| len == 1)
}

/// The contiguous lines that cross the rows of a transposed matrix.
pub(super) fn lines<T: Pod, U: Pod>(panel: &ArrayRefD<T>) -> Option<Vec<&[U]>> {
    let lanes = is_transposed_matrix(panel).then(|| panel.lanes(Axis(panel.ndim() - 2)))?;
    lanes.into_iter().map(|line| line.to_slice().map(cast_slice)).collect()
}

pub(super) fn lines_mut<T: Pod, U: Pod>(panel: &mut ArrayRefD<T>) -> Option<Vec<&mut [U]>> {
    let axis = is_transposed_matrix(panel).then(|| Axis(panel.ndim() - 2))?;
    panel.lanes_mut(axis).into_iter().map(|line| line.into_slice().map(cast_slice_mut)).collect()
}
