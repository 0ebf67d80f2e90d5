//! A tensor made of rows of stored tensors.
//!
//! A row is one output channel of a weight, so moving whole rows never cuts a block. Every way in
//! which engines arrange weights is built from two inverse steps: dealing rows out in turns, and
//! taking them back in turns.

use std::ops::Range;
use std::sync::Arc;

use super::{Role, module_of};
use crate::block::TensorFactor;
use crate::error::{Result, ensure};
use crate::region::{Geometry, Region, cut};
use crate::tensor::Shape;

#[derive(Clone, Debug)]
pub(crate) struct View {
    pub name: Arc<str>,
    pub shape: Shape,
    /// The axis that rows run along. Past the last one, as for a bias, each value is a row.
    pub axis: usize,
    pub role: Role,
    /// What is added to every value.
    pub offset: f32,
    geometry: Geometry,
    rows: Rows,
    /// `None` while the rows are [stored](Rows::Stored) ones, which name their source.
    sources: Option<Arc<[Source]>>,
}

/// A stored tensor, by its index in the checkpoint, and what counts as its rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Source {
    pub tensor: usize,
    pub geometry: Geometry,
}

/// Rows that follow each other both in a view and in its source.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Run {
    pub source: Source,
    pub rows: Range<usize>,
}

#[derive(Clone, Debug)]
enum Rows {
    Stored(Source),
    /// What one of `parts` gets when rows are dealt out, `chunk_rows` at a time.
    Deinterleaved {
        from: Arc<Rows>,
        part: usize,
        parts: usize,
        chunk_rows: usize,
    },
    /// `chunk_rows` rows of each part, over and over.
    Interleaved {
        parts: Arc<[Rows]>,
        chunk_rows: usize,
    },
}

impl View {
    /// A stored tensor as it is.
    pub fn new(tensor: usize, name: Arc<str>, shape: &[usize], axis: usize, role: Role) -> Self {
        let geometry = Geometry::new(shape, axis);
        Self {
            name,
            shape: shape.into(),
            axis,
            role,
            offset: 0.0,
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

    /// The stored tensor, if this is all of it, with every value as it is and in its place.
    pub fn whole(&self) -> Option<usize> {
        let Rows::Stored(source) = self.rows else { return None };
        (source.geometry == self.geometry && self.offset == 0.0).then_some(source.tensor)
    }

    /// The stored tensors that it draws on, each as much as the others.
    pub fn sources(&self) -> &[Source] {
        match &self.rows {
            Rows::Stored(source) => std::slice::from_ref(source),
            _ => self.sources.as_deref().unwrap_or_default(),
        }
    }

    pub fn first_tensor(&self) -> usize {
        self.sources()[0].tensor
    }

    /// Where a range of its rows comes from, in order.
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

    /// The matrices that it is a stack of.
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
                "would share `{}` with rows that have another nvfp4 factor; quantize it again instead",
                self.name
            );
            Ok(global_scales[0])
        };
        let rows = self.geometry.rows();
        cut(0..rows, rows / self.matrices()).map(of_matrix).collect()
    }

    /// Regions that cover it. None crosses a border between `parts` equal parts.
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

    /// With rows along another axis, which only a whole tensor has a choice of.
    pub fn along(self, axis: usize) -> Option<Self> {
        if axis == self.axis {
            return Some(self);
        }
        let shape = self.shape.clone();
        self.reread(&shape, axis)
    }

    /// With the rows of another view of its shape, if it has them or is whole.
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

    /// A whole tensor, taken for one of another shape with as many values.
    pub fn reread(self, shape: &[usize], axis: usize) -> Option<Self> {
        Some(Self::new(self.whole()?, self.name, shape, axis, self.role))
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

    /// The rows that one of `parts` gets, `chunk_rows` at a time, as a matrix.
    pub fn deinterleave(&self, part: usize, parts: usize, chunk_rows: usize) -> Self {
        let rows =
            Rows::Deinterleaved { from: Arc::new(self.rows.clone()), part, parts, chunk_rows };
        self.with_rows(rows, self.geometry.rows() / parts)
    }

    /// `chunk_rows` rows of each of some views of one shape, over and over, as a matrix.
    pub fn interleave(parts: &[Self], chunk_rows: usize) -> Self {
        let rows = Rows::Interleaved {
            parts: parts.iter().map(|part| part.rows.clone()).collect(),
            chunk_rows,
        };
        parts[0].with_rows(rows, parts.len() * parts[0].geometry.rows())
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
        }
    }
}

/// Each turn that `rows` touch: its number, and those rows counted from its start.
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
    fn rows_are_dealt_and_merged_in_turns() {
        assert_eq!(origins(&stored(0, 12).deinterleave(1, 2, 3), 2..5), [(0, 5), (0, 9), (0, 10)]);
        let merged = View::interleave(&[stored(0, 4), stored(1, 4)], 2);
        assert_eq!(origins(&merged, 1..5), [(0, 1), (1, 0), (1, 1), (0, 2)]);
    }

    #[test]
    fn merging_undoes_dealing() {
        let whole = stored(0, 24);
        let parts = [0, 1, 2].map(|part| whole.deinterleave(part, 3, 4));
        assert_eq!(View::interleave(&parts, 4).runs(3..22), whole.runs(3..22));
    }
}
