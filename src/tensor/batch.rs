//! [`Batch`]: rows of activations, as `f32` or MXINT8, in the order that the product kernel reads.

use std::fmt;

use bytemuck::Zeroable;
use ndarray::{ArrayRef2, ArrayView1, Axis};

use super::{Format, MxTensor};
use crate::block::Encoder;
use crate::element::{Float, widen_to_f32};
use crate::kernel::{Backend, FloatSpan, Inputs, IntegerSpan, MAX_INPUT_ROWS, SPAN_LEN};

/// The spans of a row that are prepared at a time, on the stack.
const PIECE_SPANS: usize = 32;
const PIECE_LEN: usize = PIECE_SPANS * SPAN_LEN;

/// Rows of activations, prepared once for any number of products.
///
/// A batch keeps its memory, so filling it again allocates nothing unless it grows.
///
/// ```
/// use microscale::half::bf16;
/// use microscale::ndarray::{Array, Array2};
/// use microscale::{Batch, Format, Quantizer};
///
/// let weights = |value: f32| Quantizer::new(Format::MXFP4).quantize(&Array::from_elem((8, 64), value));
/// let (q, k) = (weights(1.5)?, weights(-0.5)?);
/// let (mut batch, mut y) = (Batch::new(), Array2::zeros((3, 8)));
///
/// batch.assign_mxint8(&Array::from_elem((3, 64), bf16::from_f32(0.25)));
/// q.linear_into(&batch, &mut y)?;
/// assert_eq!(y[[2, 7]], 24.0);
/// k.linear_into(&batch, &mut y)?;
/// assert_eq!(y[[2, 7]], -8.0);
/// # Ok::<(), microscale::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Batch {
    layout: Dimensions,
    is_quantized: bool,
    floats: Vec<FloatSpan>,
    integers: Vec<IntegerSpan>,
}

/// Rows come in groups, each of which is the [`Inputs`] of one call of the kernel.
#[derive(Clone, Copy, Default)]
struct Dimensions {
    rows: usize,
    row_len: usize,
}

impl Dimensions {
    fn spans(self) -> usize {
        self.row_len.div_ceil(SPAN_LEN)
    }

    /// The places of a row's spans, from span `first` on.
    fn places(self, row: usize, first: usize) -> impl Iterator<Item = usize> {
        let group = row / MAX_INPUT_ROWS * MAX_INPUT_ROWS;
        let step = MAX_INPUT_ROWS.min(self.rows - group);
        (first..self.spans()).map(move |span| group * self.spans() + span * step + row - group)
    }
}

impl Batch {
    /// A batch without rows.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the rows of `x` as `f32`, for the results of [`MxTensor::linear`].
    pub fn assign<T: Float>(&mut self, x: &ArrayRef2<T>) {
        let layout = self.reshape(x.nrows(), x.ncols(), false);
        let mut spans = [FloatSpan::zeroed(); PIECE_SPANS];
        for_each_piece(x, |row, first, values| {
            widen_to_f32(values, &mut bytemuck::cast_slice_mut(&mut spans)[..values.len()]);
            for (span, place) in spans.iter().zip(layout.places(row, first)) {
                self.floats[place] = *span;
            }
        });
    }

    /// Takes the rows of `x` as MXINT8, rounded as a default [`Quantizer`](crate::Quantizer)
    /// would, for the results of [`MxTensor::linear_mx`].
    pub fn assign_mxint8<T: Float>(&mut self, x: &ArrayRef2<T>) {
        self.reshape(x.nrows(), x.ncols(), true);
        let encoder = Encoder::new(Format::MXINT8.0, None);
        let mut elements = [0; PIECE_LEN];
        let mut scales = [0; PIECE_SPANS];
        for_each_piece(x, |row, first, values| {
            let elements = &mut elements[..values.len()];
            let scales = &mut scales[..values.len() / SPAN_LEN];
            Backend::current().quantize(&encoder, T::erase(values), 0, elements, scales);
            self.set_integers(row, first, elements, scales);
        });
    }

    /// The rows of a vector or a matrix.
    pub(super) fn of_tensor(x: &MxTensor) -> Self {
        let mut batch = Self::new();
        let rows = x.rows();
        let row_len = x.row_len();
        if x.format != Format::MXINT8 {
            let values = x.dequantize::<f32>().into_shape_with_order((rows, row_len));
            batch.assign(&values.expect("it has no other axes"));
            return batch;
        }
        let spans = batch.reshape(rows, row_len, true).spans();
        let mut elements = vec![0; spans * SPAN_LEN];
        for row in 0..rows {
            // Padding from outside need not be zero.
            elements[..row_len].copy_from_slice(&x.elements[row * spans * SPAN_LEN..][..row_len]);
            batch.set_integers(row, 0, &elements, &x.scales[row * spans..][..spans]);
        }
        batch
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        [self.layout.rows, self.layout.row_len]
    }

    /// The rows from `index * MAX_INPUT_ROWS` on.
    pub(super) fn group(&self, index: usize) -> Inputs<'_> {
        let Dimensions { rows, .. } = self.layout;
        let [start, end] =
            [index, index + 1].map(|group| rows.min(group * MAX_INPUT_ROWS) * self.layout.spans());
        match self.is_quantized {
            true => Inputs::Integers(&self.integers[start..end]),
            false => Inputs::Floats(&self.floats[start..end]),
        }
    }

    /// The exact values of a row, and then those of its padding.
    pub(super) fn row(&self, row: usize) -> Vec<f64> {
        let values = |place: usize| match self.is_quantized {
            true => self.integers[place].values(),
            false => self.floats[place].0.map(f64::from),
        };
        self.layout.places(row, 0).flat_map(values).collect()
    }

    fn reshape(&mut self, rows: usize, row_len: usize, is_quantized: bool) -> Dimensions {
        (self.layout, self.is_quantized) = (Dimensions { rows, row_len }, is_quantized);
        let len = rows * self.layout.spans();
        match is_quantized {
            true => self.integers.resize(len, IntegerSpan::zeroed()),
            false => self.floats.resize(len, FloatSpan::zeroed()),
        }
        self.layout
    }

    fn set_integers(&mut self, row: usize, first: usize, elements: &[u8], scales: &[u8]) {
        let blocks = elements.as_chunks().0.iter().zip(scales);
        for ((codes, &scale), place) in blocks.zip(self.layout.places(row, first)) {
            self.integers[place] = IntegerSpan::new(codes, scale);
        }
    }
}

/// Hands `visit` a row's index, the index of a span, and whole spans from there on.
fn for_each_piece<T: Float>(x: &ArrayRef2<T>, mut visit: impl FnMut(usize, usize, &[T])) {
    let mut padded = [T::default(); PIECE_LEN];
    let mut visit_piece = |row, first, piece: ArrayView1<'_, T>| {
        let len = piece.len();
        let whole_len = piece.len().next_multiple_of(SPAN_LEN);
        if let Some(values) = piece.as_slice().filter(|_| len == whole_len) {
            return visit(row, first, values);
        }
        piece.assign_to(&mut padded[..len]);
        padded[len..whole_len].fill(T::default());
        visit(row, first, &padded[..whole_len]);
    };
    for (row, values) in x.outer_iter().enumerate() {
        for (index, piece) in values.axis_chunks_iter(Axis(0), PIECE_LEN).enumerate() {
            visit_piece(row, index * PIECE_SPANS, piece);
        }
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("shape", &self.shape())
            .field("is_quantized", &self.is_quantized)
            .finish_non_exhaustive()
    }
}
