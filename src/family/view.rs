//! A tensor made of rows of stored tensors.
//!
//! A row is one output channel of a weight, so moving whole rows never cuts a block. Every way in
//! which engines arrange weights is built from two inverse steps: dealing rows out in turns, and
//! taking them back in turns.

use std::ops::Range;
use std::sync::Arc;

use super::Role;
use crate::tensor::window::{Geometry, Window};

#[derive(Clone, Debug)]
pub(crate) struct View {
    pub name: String,
    pub shape: Vec<usize>,
    /// The axis that rows run along. Past the last one, as for a bias, each value is a row.
    pub axis: usize,
    pub role: Role,
    geometry: Geometry,
    rows: Rows,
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
    /// What one of `hands` gets when rows are dealt out, `turn` at a time.
    Dealt {
        from: Arc<Rows>,
        hand: usize,
        hands: usize,
        turn: usize,
    },
    /// `turn` rows of each part, over and over.
    Merged {
        parts: Arc<[Rows]>,
        turn: usize,
    },
}

impl View {
    /// A stored tensor as it is.
    pub fn new(tensor: usize, name: &str, shape: &[usize], axis: usize, role: Role) -> Self {
        let geometry = Geometry::new(shape, axis);
        let rows = Rows::Stored(Source { tensor, geometry });
        Self { name: name.into(), shape: shape.into(), axis, role, geometry, rows }
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn geometry(&self) -> Geometry {
        self.geometry
    }

    /// The name of its module, if it is that module's weight.
    pub fn module(&self) -> Option<&str> {
        self.name.strip_suffix(".weight")
    }

    /// The stored tensor, if this is all of it, with every value in its place.
    pub fn whole(&self) -> Option<usize> {
        let Rows::Stored(source) = self.rows else { return None };
        (source.geometry == self.geometry).then_some(source.tensor)
    }

    /// The stored tensors that it draws on, each as much as the others.
    pub fn sources(&self) -> Vec<Source> {
        let mut sources = Vec::new();
        self.rows.visit_sources(&mut |source| sources.push(source));
        sources.sort_unstable_by_key(|source| source.tensor);
        sources.dedup();
        sources
    }

    pub fn first_tensor(&self) -> usize {
        self.rows.first().tensor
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
        if self.shape.len() == 3 { self.shape[0] } else { 1 }
    }

    /// Windows that cover it. None crosses a border between `parts` equal parts, nor, if rows have
    /// been moved, between two matrices, whose rows may lie far apart.
    pub fn windows(&self, parts: usize) -> impl Iterator<Item = Window> + Send + use<> {
        let parts = if self.whole().is_some() { parts } else { parts.max(self.matrices()) };
        self.geometry.windows_over(self.rows.first().geometry, parts)
    }

    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// With rows along another axis, which only a whole tensor has a choice of.
    pub fn along(self, axis: usize) -> Option<Self> {
        if axis == self.axis {
            return Some(self);
        }
        Some(Self::new(self.whole()?, &self.name, &self.shape, axis, self.role))
    }

    /// The same rows, in a shape that has as many along `axis`.
    pub fn in_shape(self, shape: Vec<usize>, axis: usize) -> Self {
        let geometry = Geometry::new(&shape, axis);
        debug_assert_eq!(geometry.rows(), self.geometry.rows());
        Self { shape, axis, geometry, ..self }
    }

    /// The rows that one of `hands` gets, `turn` at a time, as a matrix.
    pub fn dealt(&self, hand: usize, hands: usize, turn: usize) -> Self {
        let rows = Rows::Dealt { from: Arc::new(self.rows.clone()), hand, hands, turn };
        self.with_rows(rows, self.geometry.rows() / hands)
    }

    /// `turn` rows of each of some views of one shape, over and over, as a matrix.
    pub fn merged(parts: &[Self], turn: usize) -> Self {
        let rows =
            Rows::Merged { parts: parts.iter().map(|part| part.rows.clone()).collect(), turn };
        parts[0].with_rows(rows, parts.len() * parts[0].geometry.rows())
    }

    fn with_rows(&self, rows: Rows, count: usize) -> Self {
        let shape = vec![count, self.geometry.row_len];
        let geometry = Geometry::new(&shape, 1);
        Self { name: self.name.clone(), shape, axis: 1, geometry, rows, ..*self }
    }
}

impl Rows {
    fn first(&self) -> Source {
        match self {
            Self::Stored(source) => *source,
            Self::Dealt { from, .. } => from.first(),
            Self::Merged { parts, .. } => parts[0].first(),
        }
    }

    fn visit_sources(&self, found: &mut impl FnMut(Source)) {
        match self {
            Self::Stored(source) => found(*source),
            Self::Dealt { from, .. } => from.visit_sources(found),
            Self::Merged { parts, .. } => parts.iter().for_each(|part| part.visit_sources(found)),
        }
    }

    fn visit(&self, rows: Range<usize>, found: &mut impl FnMut(Source, Range<usize>)) {
        match self {
            Self::Stored(source) => found(*source, rows),
            Self::Dealt { from, hand, hands, turn } => {
                for (number, within) in turns(rows, *turn) {
                    let first = (number * hands + hand) * turn;
                    from.visit(first + within.start..first + within.end, found);
                }
            }
            Self::Merged { parts, turn } => {
                for (number, within) in turns(rows, *turn) {
                    let first = number / parts.len() * turn;
                    parts[number % parts.len()]
                        .visit(first + within.start..first + within.end, found);
                }
            }
        }
    }
}

/// Each turn that `rows` touch: its number, and those rows counted from its start.
fn turns(rows: Range<usize>, turn: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (rows.start / turn..rows.end.div_ceil(turn)).map(move |number| {
        let first = number * turn;
        (number, rows.start.saturating_sub(first)..turn.min(rows.end - first))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(tensor: usize, rows: usize) -> View {
        View::new(tensor, "w", &[rows, 8], 1, Role::Linear)
    }

    fn origins(view: &View, rows: Range<usize>) -> Vec<(usize, usize)> {
        let runs = view.runs(rows).into_iter();
        runs.flat_map(|run| run.rows.map(move |row| (run.source.tensor, row))).collect()
    }

    #[test]
    fn rows_are_dealt_and_merged_in_turns() {
        assert_eq!(origins(&stored(0, 12).dealt(1, 2, 3), 2..5), [(0, 5), (0, 9), (0, 10)]);
        let merged = View::merged(&[stored(0, 4), stored(1, 4)], 2);
        assert_eq!(origins(&merged, 1..5), [(0, 1), (1, 0), (1, 1), (0, 2)]);
    }

    #[test]
    fn merging_undoes_dealing() {
        let whole = stored(0, 24);
        let hands = [0, 1, 2].map(|hand| whole.dealt(hand, 3, 4));
        assert_eq!(View::merged(&hands, 4).runs(3..22), whole.runs(3..22));
    }
}
