//! Splitting a tensor into regions: bounded pieces that are read, quantized and written at once, so
//! that memory does not grow with the tensor. They come in the order in which blocks are stored.

use std::ops::Range;

/// The most elements in a region: about a megabyte of dense data, which stays in the CPU cache.
pub(crate) const REGION_LEN: usize = 1 << 18;
/// The limit for a transposed tensor, where each contiguous run is a separate read, and so must be
/// long.
const TRANSPOSED_REGION_LEN: usize = 1 << 21;

/// A tensor seen as `[outer, row_len, inner]`, with rows along the middle axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Geometry {
    pub outer: usize,
    pub row_len: usize,
    pub inner: usize,
}

/// Whole rows, or a part of one row that starts at a multiple of every block length.
#[derive(Clone, Debug)]
pub(crate) struct Region {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Geometry {
    /// The geometry with rows along `axis`. Past the last axis, as in a scalar, each element is a
    /// row.
    pub fn new(shape: &[usize], axis: usize) -> Self {
        let Some(&row_len) = shape.get(axis) else {
            return Self { outer: shape.iter().product(), row_len: 1, inner: 1 };
        };
        Self {
            outer: shape[..axis].iter().product(),
            row_len,
            inner: shape[axis + 1..].iter().product(),
        }
    }

    /// The geometry of one long row.
    pub fn flat(row_len: usize) -> Self {
        Self { outer: 1, row_len, inner: 1 }
    }

    pub fn rows(self) -> usize {
        self.outer * self.inner
    }

    pub fn region_of(self, rows: Range<usize>) -> Region {
        Region { rows, columns: 0..self.row_len }
    }

    /// Regions that cover the tensor in order. None crosses an index of `outer` where rows are
    /// strided, nor a border between `parts` equal parts.
    pub fn regions(self, parts: usize) -> impl Iterator<Item = Region> + Send {
        self.regions_over(self, parts)
    }

    /// Like [`Self::regions`], in a size that also suits the `source` that the rows are read from.
    pub fn regions_over(self, source: Self, parts: usize) -> impl Iterator<Item = Region> + Send {
        let rows = if self.row_len == 0 { 0 } else { self.rows() };
        let is_strided = self.inner != 1 || source.inner != 1;
        let limit = if is_strided { TRANSPOSED_REGION_LEN } else { REGION_LEN };
        let part = rows / parts.max(1);
        let group = if self.inner == 1 { part } else { part.min(self.inner) };
        let step = (limit / self.row_len.max(1)).max(1);
        let bands = cut(0..rows, group.max(1)).flat_map(move |group| cut(group, step));
        bands.flat_map(move |rows| {
            cut(0..self.row_len, limit).map(move |columns| Region { rows: rows.clone(), columns })
        })
    }

    /// The position in the dense tensor of a row's element.
    pub fn position(self, row: usize, column: usize) -> usize {
        (row / self.inner * self.row_len + column) * self.inner + row % self.inner
    }
}

impl Region {
    pub fn len(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    /// The region's index range in a plane with one entry per `unit_len` elements of a row, such as
    /// the scales, with one per block.
    pub fn units(&self, row_len: usize, unit_len: usize) -> Range<usize> {
        let start = self.rows.start * row_len.div_ceil(unit_len) + self.columns.start / unit_len;
        start..start + self.rows.len() * self.columns.len().div_ceil(unit_len)
    }

    /// The row and column of the region's element number `index`.
    pub fn locate(&self, index: usize) -> (usize, usize) {
        (
            self.rows.start + index / self.columns.len(),
            self.columns.start + index % self.columns.len(),
        )
    }
}

/// Splits a range into chunks of `step`, of which the last may be short.
pub(crate) fn cut(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> + Send {
    let end = range.end;
    range.step_by(step).map(move |start| start..end.min(start + step))
}

/// The index along each axis of the element at `position`.
pub(crate) fn coordinates(shape: &[usize], mut position: usize) -> Vec<usize> {
    let mut index = shape.to_vec();
    for len in index.iter_mut().rev() {
        (*len, position) = (position % *len, position / *len);
    }
    index
}
