//! Views: tensors made of rows of stored tensors, to split, fuse or permute weights lazily.
//!
//! A row is one output channel of a weight, so moving whole rows never cuts a block. Every weight
//! arrangement of an engine (fused QKV, stacked experts, llama.cpp's Q/K permutation) is built from
//! three steps: deinterleaving chunks of rows, interleaving them, and splicing ranges of them.

use std::ops::Range;
use std::sync::Arc;

use super::{Role, module_of};
use crate::block::TensorFactor;
use crate::error::{Result, ensure};
use crate::region::{Geometry, Region, cut};
use crate::tensor::Shape;

/// A named tensor whose rows come from one or more stored tensors. It holds no values.
#[derive(Clone, Debug)]
pub(crate) struct View {
    pub name: Arc<str>,
    pub shape: Shape,
    /// The axis that rows run along. Past the last one, as for a bias, each value is a row.
    pub axis: usize,
    pub role: Role,
    /// Added to every value, for norms that are stored as weight - 1.
    pub offset: f32,
    /// Applied to every value, before the offset.
    pub function: Option<Function>,
    /// Reorders the columns of every row.
    pub shuffle: Option<Shuffle>,
    geometry: Geometry,
    rows: Rows,
    /// `None` while the rows are [stored](Rows::Stored) ones, which name their source.
    sources: Option<Arc<[Source]>>,
}

/// From a state-space layer's `A_log` to its decay, and back.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Function {
    NegatedExp,
    LogOfNegated,
}

impl Function {
    fn of(self, value: f32) -> f32 {
        match self {
            Self::NegatedExp => -value.exp(),
            Self::LogOfNegated => (-value).ln(),
        }
    }
}

/// A stored tensor, by its index in the checkpoint, and what counts as its rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Source {
    pub tensor: usize,
    pub geometry: Geometry,
}

/// Rows that are contiguous both in a view and in its source.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Run {
    pub source: Source,
    pub rows: Range<usize>,
}

/// Takes a row for a grid of equal chunks, `groups` by `per_group`, and transposes that grid.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Shuffle {
    pub groups: usize,
    pub per_group: usize,
}

impl Shuffle {
    pub fn inverse(self) -> Self {
        Self { groups: self.per_group, per_group: self.groups }
    }

    pub fn chunks(self) -> usize {
        self.groups * self.per_group
    }

    /// The places in a row of `len` that its chunks come from, in their new order.
    pub fn ranges(self, len: usize) -> impl Iterator<Item = Range<usize>> {
        let chunk_len = len / self.chunks();
        (0..self.chunks()).map(move |chunk| {
            let start = (chunk % self.groups * self.per_group + chunk / self.groups) * chunk_len;
            start..start + chunk_len
        })
    }

    /// Reorders each of so many `rows` of values, or of a plane of whole blocks.
    pub fn apply<T: Copy>(self, values: &mut [T], rows: usize) {
        for row in values.chunks_mut(values.len() / rows) {
            let chunks = self.ranges(row.len()).flat_map(|chunk| &row[chunk]);
            let shuffled: Vec<_> = chunks.copied().collect();
            row.copy_from_slice(&shuffled);
        }
    }
}

#[derive(Clone, Debug)]
enum Rows {
    Stored(Source),
    /// Every `parts`th chunk of `chunk_rows` rows, starting with chunk number `part`.
    Deinterleaved {
        from: Arc<Rows>,
        part: usize,
        parts: usize,
        chunk_rows: usize,
    },
    /// `chunk_rows` rows from each part, round-robin.
    Interleaved {
        parts: Arc<[Rows]>,
        chunk_rows: usize,
    },
    /// A range of each part's rows, one after another.
    Spliced(Arc<[(Rows, Range<usize>)]>),
}

impl View {
    /// A view of a whole stored tensor, unchanged.
    pub fn new(tensor: usize, name: Arc<str>, shape: &[usize], axis: usize, role: Role) -> Self {
        let geometry = Geometry::new(shape, axis);
        Self {
            name,
            shape: shape.into(),
            axis,
            role,
            offset: 0.0,
            function: None,
            shuffle: None,
            geometry,
            rows: Rows::Stored(Source { tensor, geometry }),
            sources: None,
        }
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn geometry(&self) -> Geometry {
        self.geometry
    }

    /// The name of its module, if it is that module's weight.
    pub fn module(&self) -> Option<&str> {
        module_of(&self.name)
    }

    /// The index of the stored tensor, if the view is all of it, with values and order unchanged.
    pub fn whole(&self) -> Option<usize> {
        let Rows::Stored(source) = self.rows else { return None };
        let is_same = self.keeps_values() && self.shuffle.is_none();
        (source.geometry == self.geometry && is_same).then_some(source.tensor)
    }

    pub fn keeps_values(&self) -> bool {
        self.offset == 0.0 && self.function.is_none()
    }

    /// What a stored value becomes.
    pub fn value_of(&self, stored: f32) -> f32 {
        self.function.map_or(stored, |function| function.of(stored)) + self.offset
    }

    /// Whether stored blocks of this length are still whole in it.
    pub fn keeps_blocks(&self, block_len: usize) -> bool {
        let chunk_len = |shuffle: Shuffle| self.geometry.row_len / shuffle.chunks();
        self.shuffle.is_none_or(|shuffle| chunk_len(shuffle).is_multiple_of(block_len))
    }

    /// The stored tensors that the view reads, each in equal share.
    pub fn sources(&self) -> &[Source] {
        match &self.rows {
            Rows::Stored(source) => std::slice::from_ref(source),
            _ => self.sources.as_deref().unwrap_or_default(),
        }
    }

    pub fn first_tensor(&self) -> usize {
        self.sources()[0].tensor
    }

    /// The stored rows behind a range of the view's rows, in order.
    pub fn runs(&self, rows: Range<usize>) -> Vec<Run> {
        let mut runs = Vec::<Run>::new();
        self.rows.visit(rows, &mut |source, rows| match runs.last_mut() {
            Some(last) if last.source == source && last.rows.end == rows.start => {
                last.rows.end = rows.end;
            }
            _ => runs.push(Run { source, rows }),
        });
        runs
    }

    /// The number of matrices stacked in the view, such as one per expert.
    pub fn matrices(&self) -> usize {
        match self.geometry.inner {
            1 if self.shape.len() == 3 => self.shape[0],
            1 => 1,
            _ => self.geometry.outer,
        }
    }

    /// The one global scale of each matrix, from the global scales of its rows.
    pub fn matrix_global_scales(
        &self,
        of_rows: impl Fn(Range<usize>) -> Result<Vec<TensorFactor>>,
    ) -> Result<Vec<TensorFactor>> {
        let of_matrix = |rows| {
            let mut global_scales = of_rows(rows)?;
            global_scales.dedup();
            ensure!(
                global_scales.len() == 1,
                Unsupported,
                "would share `{}` with rows that have another nvfp4 global scale factor; quantize it again instead",
                self.name
            );
            Ok(global_scales[0])
        };
        let rows = self.geometry.rows();
        cut(0..rows, rows / self.matrices()).map(of_matrix).collect()
    }

    /// Regions that cover the view. None crosses a border between `parts` equal parts.
    pub fn regions(&self, parts: usize) -> impl Iterator<Item = Region> + Send + use<> {
        self.geometry.regions_over(self.sources()[0].geometry, parts)
    }

    pub fn named(self, name: impl AsRef<str>) -> Self {
        // A name that stays is shared with the source's.
        if *self.name == *name.as_ref() {
            self
        } else {
            Self { name: name.as_ref().into(), ..self }
        }
    }

    /// The view with rows along `axis`. `None` if that is a change and the view is not whole.
    pub fn along(self, axis: usize) -> Option<Self> {
        if axis == self.axis {
            return Some(self);
        }
        let shape = self.shape.clone();
        self.reshaped(&shape, axis)
    }

    /// The view with the row geometry of `other`, which has the same shape. `None` if that is a
    /// change and the view is not whole.
    pub fn with_rows_of(self, other: &Self) -> Option<Self> {
        if self.geometry == other.geometry {
            return Some(self);
        }
        let source = Source { tensor: self.whole()?, geometry: other.geometry };
        Some(Self {
            axis: other.axis,
            geometry: other.geometry,
            rows: Rows::Stored(source),
            ..self
        })
    }

    /// Reshapes a whole stored tensor to another shape with as many values.
    pub fn reshaped(self, shape: &[usize], axis: usize) -> Option<Self> {
        let Self { offset, function, .. } = self;
        let stored = Self { offset: 0.0, function: None, ..self };
        Some(Self {
            offset,
            function,
            ..Self::new(stored.whole()?, stored.name, shape, axis, stored.role)
        })
    }

    /// A stack of matrices, stored as one tall matrix. It can no longer be quantized.
    pub fn flattened(self) -> Self {
        Self { shape: [self.shape[0] * self.shape[1], self.shape[2]].into(), axis: 1, ..self }
    }

    /// The same rows, in a shape that has as many along `axis`.
    pub fn in_shape(self, shape: Vec<usize>, axis: usize) -> Self {
        let geometry = Geometry::new(&shape, axis);
        assert_eq!(geometry.rows(), self.geometry.rows());
        Self { shape: shape.into(), axis, geometry, ..self }
    }

    /// A matrix of every `parts`th chunk of `chunk_rows` rows, starting with chunk number `part`.
    pub fn deinterleave(&self, part: usize, parts: usize, chunk_rows: usize) -> Self {
        let rows =
            Rows::Deinterleaved { from: Arc::new(self.rows.clone()), part, parts, chunk_rows };
        self.with_rows(rows, self.geometry.rows() / parts)
    }

    /// A matrix that takes `chunk_rows` rows from each of `parts`, round-robin. They have one
    /// shape.
    pub fn interleave(parts: &[Self], chunk_rows: usize) -> Self {
        let rows = Rows::Interleaved {
            parts: parts.iter().map(|part| part.rows.clone()).collect(),
            chunk_rows,
        };
        parts[0].with_rows(rows, parts.len() * parts[0].geometry.rows())
    }

    /// A matrix of these ranges of rows, one after another. The views have rows of one length.
    pub fn splice(pieces: &[(&Self, Range<usize>)]) -> Self {
        let rows = pieces.iter().map(|(view, range)| (view.rows.clone(), range.clone()));
        let count = pieces.iter().map(|(_, range)| range.len()).sum();
        pieces[0].0.with_rows(Rows::Spliced(rows.collect()), count)
    }

    fn with_rows(&self, rows: Rows, count: usize) -> Self {
        let shape = Shape::from([count, self.geometry.row_len]);
        let geometry = Geometry::new(&shape, 1);
        let mut sources = Vec::new();
        rows.visit(0..count, &mut |source, _| sources.push(source));
        sources.sort_unstable_by_key(|source| source.tensor);
        sources.dedup();
        let sources = Some(sources.into());
        Self { name: self.name.clone(), shape, axis: 1, geometry, rows, sources, ..*self }
    }
}

impl Rows {
    fn visit(&self, rows: Range<usize>, found: &mut impl FnMut(Source, Range<usize>)) {
        match self {
            Self::Stored(source) => found(*source, rows),
            Self::Deinterleaved { from, part, parts, chunk_rows } => {
                for (number, within) in chunks(rows, *chunk_rows) {
                    let first = (number * parts + part) * chunk_rows;
                    from.visit(first + within.start..first + within.end, found);
                }
            }
            Self::Interleaved { parts, chunk_rows } => {
                for (number, within) in chunks(rows, *chunk_rows) {
                    let first = number / parts.len() * chunk_rows;
                    parts[number % parts.len()]
                        .visit(first + within.start..first + within.end, found);
                }
            }
            Self::Spliced(pieces) => {
                let mut first = 0;
                for (from, range) in pieces.iter() {
                    let [start, end] = [rows.start, rows.end]
                        .map(|row| range.start + row.saturating_sub(first).min(range.len()));
                    if start < end {
                        from.visit(start..end, found);
                    }
                    first += range.len();
                }
            }
        }
    }
}

/// Each chunk that `rows` touch: its number, and those rows counted from its start.
fn chunks(rows: Range<usize>, chunk_rows: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (rows.start / chunk_rows..rows.end.div_ceil(chunk_rows)).map(move |number| {
        let first = number * chunk_rows;
        (number, rows.start.saturating_sub(first)..chunk_rows.min(rows.end - first))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(tensor: usize, rows: usize) -> View {
        View::new(tensor, "w".into(), &[rows, 8], 1, Role::Linear)
    }

    fn origins(view: &View, rows: Range<usize>) -> Vec<(usize, usize)> {
        let runs = view.runs(rows).into_iter();
        runs.flat_map(|run| run.rows.map(move |row| (run.source.tensor, row))).collect()
    }

    #[test]
    fn rows_are_deinterleaved_and_interleaved_in_chunks() {
        assert_eq!(origins(&stored(0, 12).deinterleave(1, 2, 3), 2..5), [(0, 5), (0, 9), (0, 10)]);
        let merged = View::interleave(&[stored(0, 4), stored(1, 4)], 2);
        assert_eq!(origins(&merged, 1..5), [(0, 1), (1, 0), (1, 1), (0, 2)]);
    }

    #[test]
    fn ranges_of_rows_are_spliced() {
        let spliced = View::splice(&[(&stored(0, 9), 6..9), (&stored(1, 9), 1..3)]);
        assert_eq!(origins(&spliced, 1..4), [(0, 7), (0, 8), (1, 1)]);
    }

    #[test]
    fn a_shuffle_transposes_chunks_and_its_inverse_undoes_that() {
        let (shuffle, mut row) = (Shuffle { groups: 2, per_group: 3 }, *b"aabbccAABBCC");
        shuffle.apply(&mut row, 1);
        assert_eq!(&row, b"aaAAbbBBccCC");
        shuffle.inverse().apply(&mut row, 1);
        assert_eq!(&row, b"aabbccAABBCC");
    }

    #[test]
    fn interleaving_undoes_deinterleaving() {
        let whole = stored(0, 24);
        let parts = [0, 1, 2].map(|part| whole.deinterleave(part, 3, 4));
        assert_eq!(View::interleave(&parts, 4).runs(3..22), whole.runs(3..22));
    }
}
