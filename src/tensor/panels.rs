//! Cutting an array into panels for threads, and moving a panel to and from padded rows.
//!
//! Arrays here are in stored order. A panel is a run of whole rows, or of whole blocks of one
//! row, so its blocks are contiguous in both planes.

use std::ops::Range;

use ndarray::{ArrayRefD, ArrayViewD, ArrayViewMutD, Axis};
use rayon::prelude::*;

use crate::block::MAX_BLOCK_LEN;
use crate::element::Float;
use crate::kernel::Backend;

/// The elements of a panel: enough to be worth a task, few enough to stay in cache.
const PANEL_LEN: usize = 1 << 17;
/// A transposed panel is read across its rows, and needs this many to read long runs of memory.
const TRANSPOSED_ROWS: usize = 512;
/// It is transposed this many columns at a time, so that the result stays in cache.
const STRIP_LEN: usize = 512;
/// Rows of a strip are this much further apart, so that they do not compete for cache sets.
const STRIP_GAP: usize = 32;
/// Rows are cut in multiples of this, which the transposing kernel handles without a remainder.
const ROW_GROUP: usize = 32;

/// A view that can be cut in two.
pub(super) trait View: Sized {
    type Value;

    fn array(&self) -> &ArrayRefD<Self::Value>;
    fn cut(self, axis: Axis, index: usize) -> (Self, Self);
}

macro_rules! impl_view {
    ($($view:ident),+) => {$(
        impl<T> View for $view<'_, T> {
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
pub(super) fn panels<V: View>(view: V) -> Vec<V> {
    let least_rows = if is_transposed(view.array()) { TRANSPOSED_ROWS } else { 0 };
    let limit = (least_rows * row_len(view.array())).clamp(PANEL_LEN, PANEL_LEN << 7);
    let (mut done, mut pending) = (Vec::new(), vec![view]);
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

/// Hands `visit` the panel's values as runs of blocks, each with the index of its first block in
/// the panel. Only a run's last block may be short.
pub(super) fn read_runs<T: Float>(
    panel: &ArrayRefD<T>,
    block_len: usize,
    scratch: &mut Vec<T>,
    mut visit: impl FnMut(usize, &[T]),
) {
    let ((rows, padded_len), row_len) = (padded_size(panel, block_len), row_len(panel));
    if let Some(run) = panel.as_slice().filter(|_| rows == 1 || padded_len == row_len) {
        return visit(0, run);
    }
    if is_transposed_matrix(panel) {
        let columns = panel.lanes(Axis(panel.ndim() - 2)).into_iter();
        let columns: Vec<_> = columns.filter_map(|column| column.to_slice()).collect();
        let stride = strip_stride(padded_len);
        scratch.clear();
        scratch.resize(rows * stride, T::default());
        for (strip, columns) in columns.chunks(STRIP_LEN).enumerate() {
            Backend::current()
                .transpose(columns, &mut scratch.chunks_mut(stride).collect::<Vec<_>>());
            for (first, run) in strip_runs(rows, padded_len, strip, columns.len()) {
                visit(first / block_len, &scratch[run]);
            }
        }
        return;
    }
    scratch.resize(rows * padded_len, T::default());
    for (target, row) in scratch.chunks_mut(padded_len).zip(panel.rows()) {
        row.assign_to(&mut target[..row_len]);
        target[row_len..].fill(T::default());
    }
    visit(0, scratch);
}

/// The counterpart of [`read_runs`]: has `fill` write each run.
pub(super) fn write_runs<T: Float>(
    panel: &mut ArrayRefD<T>,
    block_len: usize,
    scratch: &mut Vec<T>,
    mut fill: impl FnMut(usize, &mut [T]),
) {
    let ((rows, padded_len), row_len) = (padded_size(panel, block_len), row_len(panel));
    if let Some(run) = panel.as_slice_mut().filter(|_| rows == 1 || padded_len == row_len) {
        return fill(0, run);
    }
    if is_transposed_matrix(panel) {
        let columns = panel.lanes_mut(Axis(panel.ndim() - 2)).into_iter();
        let mut columns: Vec<_> = columns.filter_map(|column| column.into_slice()).collect();
        let stride = strip_stride(padded_len);
        scratch.resize(rows * stride, T::default());
        for (strip, columns) in columns.chunks_mut(STRIP_LEN).enumerate() {
            for (first, run) in strip_runs(rows, padded_len, strip, columns.len()) {
                fill(first / block_len, &mut scratch[run]);
            }
            Backend::current().transpose(&scratch.chunks(stride).collect::<Vec<_>>(), columns);
        }
        return;
    }
    scratch.resize(rows * padded_len, T::default());
    fill(0, scratch);
    for (source, row) in scratch.chunks(padded_len).zip(panel.rows_mut()) {
        ndarray::aview1(&source[..row_len]).assign_to(row);
    }
}

fn strip_stride(padded_len: usize) -> usize {
    if padded_len <= STRIP_LEN { padded_len } else { STRIP_LEN + STRIP_GAP }
}

/// For each run of a strip, its position in the padded panel and its place in the scratch buffer.
/// A strip that holds whole rows is one run.
fn strip_runs(
    rows: usize,
    padded_len: usize,
    strip: usize,
    width: usize,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    let stride = strip_stride(padded_len);
    let (runs, len) = if padded_len <= STRIP_LEN { (1, rows * stride) } else { (rows, width) };
    (0..runs)
        .map(move |row| (row * padded_len + strip * STRIP_LEN, row * stride..row * stride + len))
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
