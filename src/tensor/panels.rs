//! Cutting an array into panels for threads, and moving a panel to and from padded rows.
//!
//! Arrays here are in stored order. A panel is a run of whole rows, or of whole blocks of one
//! row, so its blocks are contiguous in both planes.

use ndarray::{ArrayRefD, ArrayViewD, ArrayViewMutD, Axis};
use rayon::prelude::*;

use crate::block::MAX_BLOCK_LEN;
use crate::element::Float;
use crate::kernel::Backend;

/// The elements of a panel: enough to be worth a task, few enough to stay in cache.
const PANEL_LEN: usize = 1 << 17;
/// A transposed panel is read across its rows, and needs many to use whole cache lines.
const TRANSPOSED_PANEL_LEN: usize = 1 << 21;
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
    let limit = if is_transposed(view.array()) { TRANSPOSED_PANEL_LEN } else { PANEL_LEN };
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

/// Whether the panel's memory is one run of blocks, of which only the last may be short.
pub(super) fn is_run<T>(panel: &ArrayRefD<T>, block_len: usize) -> bool {
    let (rows, padded_len) = padded_size(panel, block_len);
    panel.is_standard_layout() && (rows == 1 || padded_len == row_len(panel))
}

/// Copies a panel into `scratch`, as rows that are padded with zeros.
pub(super) fn gather<T: Float>(panel: &ArrayRefD<T>, block_len: usize, scratch: &mut Vec<T>) {
    let (rows, padded_len) = padded_size(panel, block_len);
    let row_len = row_len(panel);
    scratch.resize(rows * padded_len, T::default());
    let mut targets: Vec<_> = scratch.chunks_mut(padded_len).collect();
    targets.iter_mut().for_each(|row| row[row_len..].fill(T::default()));
    if is_transposed_matrix(panel) {
        let columns = panel.lanes(Axis(panel.ndim() - 2)).into_iter();
        let columns: Vec<_> = columns.filter_map(|column| column.to_slice()).collect();
        return Backend::current().transpose(&columns, &mut targets);
    }
    for (target, row) in targets.into_iter().zip(panel.rows()) {
        row.assign_to(&mut target[..row_len]);
    }
}

/// Copies padded rows into a panel.
pub(super) fn scatter<T: Float>(padded: &[T], block_len: usize, panel: &mut ArrayRefD<T>) {
    let (_, padded_len) = padded_size(panel, block_len);
    let row_len = row_len(panel);
    let sources: Vec<_> = padded.chunks(padded_len).map(|row| &row[..row_len]).collect();
    if is_transposed_matrix(panel) {
        let columns = panel.lanes_mut(Axis(panel.ndim() - 2)).into_iter();
        let mut columns: Vec<_> = columns.filter_map(|column| column.into_slice()).collect();
        return Backend::current().transpose(&sources, &mut columns);
    }
    for (source, row) in sources.into_iter().zip(panel.rows_mut()) {
        ndarray::aview1(source).assign_to(row);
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
