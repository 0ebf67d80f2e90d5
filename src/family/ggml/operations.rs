//! What llama.cpp's converter does to a tensor besides renaming it. Each step only changes views,
//! and has an inverse.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::family::{Config, Function, Role, Shuffle, View};
use crate::region::{Geometry, REGION_LEN};

/// For each tensor that is made, the ranges of rows that it takes.
pub(super) type Selection = Vec<Vec<Range<usize>>>;

/// A step from transformers' arrangement to GGUF's. Its functions give `None` for a misfit.
#[derive(Clone, Copy)]
pub(super) enum Operation {
    /// llama.cpp's RoPE pairs adjacent channels, where transformers pairs the two halves of a head.
    Rotary,
    /// Reorders or splits so many rows, and takes each once.
    Rows(fn(&Config, usize) -> Option<Selection>),
    Columns(fn(&Config) -> Option<Shuffle>),
    /// Gives the shape in GGUF, and the shape in transformers. The tensor is in `f32`.
    Reshape(Reshaping, Reshaping),
    /// A state-space layer's `A_log` becomes its decay, `-exp(A_log)`.
    Decay,
    /// Latent attention's keys and values become a matrix for each head, the keys' transposed.
    PerHead,
    /// Any other, for a vision tower, which is never restored.
    Other(fn(&Config, View) -> Option<Vec<View>>),
}

type Reshaping = fn(&Config, &[usize]) -> Option<Vec<usize>>;

const FLAT: Reshaping = |_, shape| Some(vec![shape.iter().product()]);
/// A matrix of one row, which older files have as a vector.
pub(super) const ROW: Operation = Operation::Reshape(
    |_, shape| Some(shape.into()),
    |_, shape| Some(vec![1, shape.iter().product()]),
);
pub(super) const COLUMN: Operation =
    Operation::Reshape(|_, shape| Some([shape, &[1]].concat()), FLAT);
/// A depthwise convolution loses its axis of one input. Its bias stays as it is.
pub(super) const KERNEL: Operation = Operation::Reshape(
    |_, shape| {
        Some(if let &[channels, 1, taps] = shape { vec![channels, taps] } else { shape.into() })
    },
    |_, shape| {
        Some(if let &[channels, taps] = shape { vec![channels, 1, taps] } else { shape.into() })
    },
);
/// Mamba's norm has a row for each group.
pub(super) const GROUPS: Operation = Operation::Reshape(
    |settings, shape| {
        let groups = settings.size("mamba_n_groups", None).ok()?;
        Some(vec![groups, shape.first()? / groups])
    },
    FLAT,
);
pub(super) const HALVES: Operation = Operation::Rows(|_, rows| equal_parts(rows, 2));

pub(super) fn equal_parts(rows: usize, parts: usize) -> Option<Selection> {
    per_head(rows, 1, &vec![rows / parts; parts])
}

/// Takes apart rows that have so many of each tensor for one head after another.
pub(super) fn per_head(rows: usize, heads: usize, lens: &[usize]) -> Option<Selection> {
    let head_len: usize = lens.iter().sum();
    let of_tensor = |tensor: usize| {
        let starts = (0..heads).map(|head| head * head_len + lens[..tensor].iter().sum::<usize>());
        starts.map(|start| start..start + lens[tensor]).collect()
    };
    (heads.checked_mul(head_len)? == rows).then(|| (0..lens.len()).map(of_tensor).collect())
}

impl Operation {
    pub fn apply(self, settings: &Config, mut views: Vec<View>) -> Option<Vec<View>> {
        let view = views.pop().filter(|view| view.len() > 0)?;
        let one = match self {
            Self::Rotary => permute_for_rope(settings, view, |half| [half, 1])?,
            Self::Rows(ranges) => {
                return ranges(settings, *view.shape.first()?)
                    .and_then(|ranges| select(view, ranges));
            }
            Self::Columns(shuffle) => shuffled(view, shuffle(settings)?)?,
            Self::Reshape(shape, _) => {
                let mut view = reshaped(&view, shape(settings, &view.shape)?)?;
                view.role = Role::Small;
                view
            }
            Self::Decay => with_function(view, Function::NegatedExp),
            Self::PerHead => {
                let (keys, heads) =
                    (views.pop()?, settings.size("num_attention_heads", None).ok()?);
                let (&[key_rows, rank], &[value_rows, _]) = (&*keys.shape, &*view.shape) else {
                    return None;
                };
                let keys = keys.in_shape(vec![heads, rank, key_rows / heads], 1);
                return Some(vec![keys, view.in_shape(vec![heads, value_rows / heads, rank], 2)]);
            }
            Self::Other(change) => return change(settings, view),
        };
        Some(vec![one])
    }

    pub fn undo(self, settings: &Config, views: Vec<View>) -> Option<Vec<View>> {
        let view = views.first().filter(|_| views.iter().all(|view| view.len() > 0))?.clone();
        let one = match self {
            Self::Rotary => permute_for_rope(settings, view, |half| [1, half])?,
            Self::Rows(ranges) => {
                let parts: Vec<_> = views.into_iter().map(as_rows).collect::<Option<_>>()?;
                let selection = ranges(settings, parts.iter().map(|part| part.shape[0]).sum())?;
                let mut pieces = BTreeMap::new();
                for (part, ranges) in parts.iter().zip(selection) {
                    let mut end = 0;
                    for range in ranges {
                        pieces.insert(range.start, (part, end..end + range.len()));
                        end += range.len();
                    }
                    if *part.shape != [end, parts[0].shape[1]] {
                        return None;
                    }
                }
                with_rank(View::splice(&Vec::from_iter(pieces.into_values())), view.shape.len())
            }
            Self::Columns(shuffle) => shuffled(view, shuffle(settings)?.inverse())?,
            Self::Reshape(_, shape) => reshaped(&view, shape(settings, &view.shape)?)?,
            Self::Decay => with_function(view, Function::LogOfNegated),
            Self::PerHead => {
                let flat = |(view, axis): (View, usize)| {
                    let view = view.along(axis).filter(|view| view.shape.len() == 3)?;
                    let shape = vec![view.geometry().rows(), view.geometry().row_len];
                    let mut view = View::splice(&[(&view, 0..shape[0])]).in_shape(shape, 1);
                    view.role = Role::Linear;
                    Some(view)
                };
                return views.into_iter().zip([1, 2]).map(flat).collect();
            }
            Self::Other(_) => return None,
        };
        Some(vec![one])
    }
}

pub(super) fn select(view: View, selection: Selection) -> Option<Vec<View>> {
    let (rank, rows) = (view.shape.len(), as_rows(view)?);
    let made = |ranges: Vec<Range<usize>>| {
        let pieces: Vec<_> = ranges.into_iter().map(|range| (&rows, range)).collect();
        with_rank(View::splice(&pieces), rank)
    };
    Some(selection.into_iter().map(made).collect())
}

/// A matrix, or a vector as a matrix of one column.
fn as_rows(view: View) -> Option<View> {
    let view = view.along(1).filter(|view| (1..=2).contains(&view.shape.len()))?;
    let shape = vec![view.shape[0], view.geometry().row_len];
    Some(view.in_shape(shape, 1))
}

/// The inverse of [`as_rows`].
fn with_rank(rows: View, rank: usize) -> View {
    let shape = rows.shape[..rank].to_vec();
    rows.in_shape(shape, 1)
}

/// The same values in their order. Only a whole tensor can get other rows.
pub(super) fn reshaped(view: &View, shape: Vec<usize>) -> Option<View> {
    let axis =
        shape.len().checked_sub(1).filter(|_| view.len() == shape.iter().product::<usize>())?;
    match Geometry::new(&shape, axis) == view.geometry() {
        true => Some(view.clone().in_shape(shape, axis)),
        false => view.clone().reshaped(&shape, axis),
    }
}

pub(super) fn shuffled(mut view: View, shuffle: Shuffle) -> Option<View> {
    let row_len = view.geometry().row_len;
    view.shuffle = (shuffle.groups > 1 && shuffle.per_group > 1).then_some(shuffle);
    // A longer row would be read in pieces.
    (row_len.is_multiple_of(shuffle.chunks()) && row_len <= REGION_LEN).then_some(view)
}

fn with_function(mut view: View, function: Function) -> View {
    view.function = Some(function);
    view
}

/// Deinterleaves chunks of rows into two parts, and interleaves those in other chunks. `lens` gives
/// the two lengths for half a head.
fn permute_for_rope(settings: &Config, view: View, lens: fn(usize) -> [usize; 2]) -> Option<View> {
    let (head_dim, rank) = (settings.size("head_dim", None).ok()?, view.shape.len());
    let rows = as_rows(view).filter(|rows| head_dim % 2 == 0 && rows.shape[0] % head_dim == 0)?;
    let [split, merged] = lens(head_dim / 2);
    let parts = [0, 1].map(|part| rows.deinterleave(part, 2, split));
    Some(with_rank(View::interleave(&parts, merged), rank))
}
