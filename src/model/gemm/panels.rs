//! Single-threaded GEMM of one tile. Operands are first packed into panels that the microkernels
//! read in order, so that their strides, often powers of two, do not matter to the CPU caches.
//! "Depth" is the K dimension, which the product sums over.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use ndarray::{ArrayView2, ArrayViewMut2};

use super::{Precision, single};
use crate::kernel::Backend;
use crate::model::vectors::{add_dots, add_scaled};
use crate::region::cut;

/// The rows of the left operand in a panel, or the columns of the right.
pub(in crate::model) const PANEL_LEN: usize = 48;
/// The number of columns that a microkernel computes together.
pub(super) const GROUP_LEN: usize = 8;
/// The most lines in a panel, chosen to leave room in the L1 cache.
const LINES: usize = 128;

/// One step along the depth, for each row or column of a panel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Line(pub [f32; PANEL_LEN]);

/// A microkernel's operands: a left panel, and one group of a right panel's columns.
#[derive(Clone, Copy)]
pub(super) struct PanelPair<'a> {
    pub lefts: &'a [Line],
    pub rights: &'a [Line],
    pub group: usize,
}

/// A microkernel's destination: `PANEL_LEN` rows of these columns, from row `top` on.
pub(super) struct Sums<'a, 'c> {
    pub columns: &'a mut [&'c mut [f32]; GROUP_LEN],
    pub top: usize,
}

/// The left operand, or the transpose of the right, as the slices that it is stored in.
pub(super) enum Operand<'a> {
    Rows(Vec<&'a [f32]>),
    Depths(Vec<&'a [f32]>),
}

/// All rows of an operand over some depths, one panel after another.
///
/// Lanes without a row are left as they were: their sums are never used.
pub(super) struct Panels {
    all: Vec<Line>,
    count: usize,
    /// The number of lines in each panel.
    pub lines: usize,
}

impl Panels {
    fn new(rows: usize) -> Self {
        Self { all: Vec::new(), count: rows.div_ceil(PANEL_LEN), lines: 0 }
    }

    fn resize(&mut self, lines: usize) {
        self.lines = lines;
        self.all.resize(self.count * lines, Line::zeroed());
    }

    fn iter(&self) -> impl Iterator<Item = &[Line]> {
        self.all.chunks(self.lines)
    }

    /// Fills one line of every panel.
    #[inline(always)]
    pub fn set_line(&mut self, line: usize, values: &[f32]) {
        let (whole, rest) = values.as_chunks();
        for (panel, values) in whole.iter().enumerate() {
            self.all[panel * self.lines + line] = Line(*values);
        }
        if !rest.is_empty() {
            self.all[whole.len() * self.lines + line].0[..rest.len()].copy_from_slice(rest);
        }
    }

    /// Gives each row a lane of one panel.
    pub fn set_panel<'a>(&mut self, panel: usize, rows: impl Iterator<Item = &'a [f32]>) {
        let rows: Vec<_> = rows.collect();
        let lines = bytemuck::cast_slice_mut(&mut self.all[panel * self.lines..]);
        Backend::current().transpose_from(&rows, 0..self.lines, lines, PANEL_LEN);
    }
}

impl<'a> Operand<'a> {
    fn of(view: &'a ArrayView2<'_, f32>) -> Self {
        if let Some(rows) = view.rows().into_iter().map(|row| row.to_slice()).collect() {
            return Self::Rows(rows);
        }
        let depths = view.columns().into_iter().map(|depth| depth.to_slice());
        Self::Depths(depths.collect::<Option<_>>().expect("one way is contiguous"))
    }

    #[inline(always)]
    fn add_product_with(&self, vector: &[f32], sums: &mut [f32]) {
        match self {
            Self::Rows(rows) => add_dots(sums, rows, vector),
            Self::Depths(depths) => {
                for (values, &scale) in depths.iter().zip(vector) {
                    add_scaled(sums, values, scale);
                }
            }
        }
    }
}

impl Precision {
    /// Computes `sum += left · right`. Each operand must be contiguous along one axis, and `sum`
    /// along its columns.
    pub fn add_low_rank(
        self,
        mut sum: ArrayViewMut2<'_, f32>,
        left: ArrayView2<'_, f32>,
        right: ArrayView2<'_, f32>,
    ) {
        let columns = sum.columns_mut().into_iter().map(|column| column.into_slice());
        let mut sum: Vec<_> = columns.collect::<Option<_>>().expect("columns are contiguous");
        let depth = left.ncols();
        let right = right.t();
        let operands = [Operand::of(&left), Operand::of(&right)];
        Backend::current().vectorized(
            #[inline(always)]
            || match (&operands, &mut sum[..]) {
                // Packing would take longer than the product.
                ([left, Operand::Rows(right)], [sum]) => left.add_product_with(right[0], sum),
                (_, sum) => self.add_by_panels(sum, &operands, depth),
            },
        );
    }

    #[inline(always)]
    fn add_by_panels(self, sum: &mut [&mut [f32]], [left, right]: &[Operand<'_>; 2], depth: usize) {
        let height = sum.first().map_or(0, |column| column.len());
        let [mut lefts, mut rights] = [height, sum.len()].map(Panels::new);
        for depths in cut(0..depth, LINES * self.depths_in_line()) {
            self.pack(left, depths.clone(), &mut lefts);
            self.pack(right, depths, &mut rights);
            for (rows, lefts) in cut(0..height, PANEL_LEN).zip(lefts.iter()) {
                for (columns, rights) in sum.chunks_mut(PANEL_LEN).zip(rights.iter()) {
                    for (group, columns) in columns.chunks_mut(GROUP_LEN).enumerate() {
                        self.add_to_group(columns, &rows, PanelPair { lefts, rights, group });
                    }
                }
            }
        }
    }

    fn depths_in_line(self) -> usize {
        match self {
            Self::F32 => 1,
            #[cfg(target_arch = "x86_64")]
            Self::Bf16(_) => 2,
        }
    }

    #[inline(always)]
    fn pack(self, operand: &Operand<'_>, depths: Range<usize>, panels: &mut Panels) {
        panels.resize(depths.len().div_ceil(self.depths_in_line()));
        match self {
            Self::F32 => single::pack(operand, depths, panels),
            #[cfg(target_arch = "x86_64")]
            Self::Bf16(_) => super::bf16::pack(operand, depths, panels),
        }
    }

    #[inline(always)]
    fn add_to_group(self, columns: &mut [&mut [f32]], rows: &Range<usize>, panels: PanelPair<'_>) {
        if let (Ok(columns), PANEL_LEN) = (columns.try_into(), rows.len()) {
            return self.add(Sums { columns, top: rows.start }, panels);
        }
        let mut padded = [[0.0; PANEL_LEN]; GROUP_LEN];
        let mut slices = padded.each_mut().map(|column| &mut column[..]);
        self.add(Sums { columns: &mut slices, top: 0 }, panels);
        for (column, padded) in columns.iter_mut().zip(&padded) {
            add_scaled(&mut column[rows.clone()], padded, 1.0);
        }
    }

    #[inline(always)]
    fn add(self, sums: Sums<'_, '_>, panels: PanelPair<'_>) {
        // The sums are read only when the product is done; prefetching hides that wait.
        for column in sums.columns.iter() {
            Backend::prefetch_past(&column[sums.top..][..PANEL_LEN], 0);
        }
        match self {
            Self::F32 => single::add(sums, panels),
            #[cfg(target_arch = "x86_64")]
            Self::Bf16(kernel) => kernel.add(sums, panels),
        }
    }
}
