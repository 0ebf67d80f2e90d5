//! Quantizing and dequantizing blocks that are strided in memory, as along a first axis or in a
//! transposed view.
//!
//! Memory is fast only in a few long streams. So the dense values are taken in *bands* of 32 lines,
//! and transposed a few columns at a time, within the cache. The blocks of many bands wait in a
//! [`Stage`], so that each row of the planes is visited seldom, and for long.

use std::ops::Range;

use ndarray::{ArrayRefD, Axis};

use super::times;
use crate::block::{BlockFormat, Encoder, TensorFactor};
use crate::element::Float;
use crate::kernel::Backend;

const CACHE_LINE: usize = 64;
const BAND_LINES: usize = 32;
/// The columns that are transposed at a time.
const GROUP: usize = 64;
/// The lines of all the bands in a stage.
const STAGE_LINES: usize = 512;

/// Quantizes a panel whose last two axes are transposed, and which has no others.
pub(super) fn quantize<T: Float>(
    panel: &ArrayRefD<T>,
    encoder: &Encoder,
    elements: &mut [u8],
    scales: &mut [u8],
) {
    let lanes = panel.lanes(Axis(panel.ndim() - 2)).into_iter();
    let lines: Vec<_> = lanes.filter_map(|line| line.to_slice()).collect();
    let mut stage = Stage::new(encoder.format, lines[0].len(), lines.len());
    let depth = stage.depth;
    let mut buffer = Vec::new();
    let dense = aligned(&mut buffer, 2 * GROUP * depth);
    for (index, lines) in lines.chunks(STAGE_LINES).enumerate() {
        for (band, lines) in lines.chunks(depth).enumerate() {
            if lines.len() < depth {
                dense.fill(T::default());
            }
            for rows in groups(lines[0]) {
                let dense = &mut dense[..rows.len() * depth];
                Backend::current().transpose_from(lines, rows.clone(), dense, depth);
                let (elements, scales) = stage.blocks(band, rows);
                Backend::current().quantize(encoder, T::erase(dense), 0, elements, scales);
            }
        }
        stage.elements.copy_to(elements, index);
        stage.scales.copy_to(scales, index);
    }
}

/// The counterpart of [`quantize`].
pub(super) fn dequantize<T: Float>(
    format: BlockFormat,
    elements: &[u8],
    scales: &[u8],
    global_scale: TensorFactor,
    panel: &mut ArrayRefD<T>,
) {
    let lanes = panel.lanes_mut(Axis(panel.ndim() - 2)).into_iter();
    let mut lines: Vec<_> = lanes.filter_map(|line| line.into_slice()).collect();
    let mut stage = Stage::new(format, lines[0].len(), lines.len());
    let depth = stage.depth;
    let mut buffer = Vec::new();
    let dense = aligned(&mut buffer, 2 * GROUP * depth);
    for (index, lines) in lines.chunks_mut(STAGE_LINES).enumerate() {
        stage.elements.copy_from(elements, index);
        stage.scales.copy_from(scales, index);
        for (band, lines) in lines.chunks_mut(depth).enumerate() {
            for rows in groups(lines[0]) {
                let dense = &mut dense[..rows.len() * depth];
                let (elements, scales) = stage.blocks(band, rows.clone());
                Backend::current().dequantize(
                    format,
                    elements,
                    scales,
                    global_scale,
                    T::erase_mut(dense),
                );
                Backend::current().transpose_to(lines, rows, dense, depth);
            }
        }
    }
}

/// Ranges of columns that meet where cache lines do, so that none of those is fetched twice. Those
/// at the ends are up to twice as long, and never short.
fn groups<T>(line: &[T]) -> impl Iterator<Item = Range<usize>> + use<T> {
    let len = line.len();
    let lead = line.as_ptr().align_offset(CACHE_LINE) % (GROUP / 2);
    let count = ((len + GROUP / 2).saturating_sub(lead) / GROUP).max(1);
    let border = move |index: usize| match index {
        0 => 0,
        _ if index == count => len,
        _ => lead + index * GROUP,
    };
    (0..count).map(move |index| border(index)..border(index + 1))
}

/// `len` zeros that start with a cache line.
fn aligned<T: Float>(buffer: &mut Vec<T>, len: usize) -> &mut [T] {
    buffer.resize(len + CACHE_LINE, T::default());
    let lead = buffer.as_ptr().align_offset(CACHE_LINE).min(CACHE_LINE);
    &mut buffer[lead..][..len]
}

/// The blocks of some bands: those of the first for every row, then those of the second, and so on.
struct Stage {
    /// The lines of a band, which holds whole blocks.
    depth: usize,
    elements: StagedPlane,
    scales: StagedPlane,
}

impl Stage {
    fn new(format: BlockFormat, rows: usize, row_len: usize) -> Self {
        let depth = format.len.max(BAND_LINES);
        let plane = |block_bytes: usize| {
            let piece = depth / format.len * block_bytes;
            let bands = row_len.min(STAGE_LINES).div_ceil(depth);
            // The odd cache line keeps the bands from competing for the same sets.
            let band_bytes = (rows * piece).next_multiple_of(2 * CACHE_LINE) + CACHE_LINE;
            let row_bytes = row_len.div_ceil(format.len) * block_bytes;
            StagedPlane { bytes: vec![0; bands * band_bytes], piece, band_bytes, row_bytes }
        };
        Self { depth, elements: plane(format.element_bytes()), scales: plane(1) }
    }

    fn blocks(&mut self, band: usize, rows: Range<usize>) -> (&mut [u8], &mut [u8]) {
        (self.elements.pieces(band, rows.clone()), self.scales.pieces(band, rows))
    }
}

struct StagedPlane {
    bytes: Vec<u8>,
    /// The bytes of one row in one band.
    piece: usize,
    band_bytes: usize,
    /// The bytes of a row in the tensor's plane.
    row_bytes: usize,
}

/// Evaluates `$body` with `$piece` as a constant if it is a common one, whose copies need no call.
macro_rules! with_known {
    ($piece:ident = $value:expr, $body:expr) => {
        with_known!($piece = $value, $body; 1 2 16 24 32)
    };
    ($piece:ident = $value:expr, $body:expr; $($known:literal)+) => {
        match $value {
            $($known => { let $piece = $known; $body })+
            $piece => $body,
        }
    };
}

impl StagedPlane {
    fn pieces(&mut self, band: usize, rows: Range<usize>) -> &mut [u8] {
        &mut self.bytes[band * self.band_bytes..][times(rows, self.piece)]
    }

    /// What stage number `index` has of each row of the tensor's plane.
    fn share(&self, index: usize) -> Range<usize> {
        let len = self.bytes.len() / self.band_bytes * self.piece;
        index * len..self.row_bytes.min((index + 1) * len)
    }

    fn copy_to(&self, plane: &mut [u8], index: usize) {
        let share = self.share(index);
        for (row, bytes) in plane.chunks_exact_mut(self.row_bytes).enumerate() {
            Backend::prefetch_past(&bytes[share.clone()], 8 * self.row_bytes);
            with_known!(piece = self.piece, {
                let mut pieces = bytes[share.clone()].chunks_exact_mut(piece);
                let mut at = row * piece;
                for part in &mut pieces {
                    part.copy_from_slice(&self.bytes[at..][..piece]);
                    at += self.band_bytes;
                }
                let rest = pieces.into_remainder();
                if !rest.is_empty() {
                    rest.copy_from_slice(&self.bytes[at..][..rest.len()]);
                }
            });
        }
    }

    fn copy_from(&mut self, plane: &[u8], index: usize) {
        let share = self.share(index);
        for (row, bytes) in plane.chunks_exact(self.row_bytes).enumerate() {
            Backend::prefetch_past(&bytes[share.clone()], 8 * self.row_bytes);
            with_known!(piece = self.piece, {
                let mut pieces = bytes[share.clone()].chunks_exact(piece);
                let mut at = row * piece;
                for part in &mut pieces {
                    self.bytes[at..][..piece].copy_from_slice(part);
                    at += self.band_bytes;
                }
                let rest = pieces.remainder();
                if !rest.is_empty() {
                    self.bytes[at..][..rest.len()].copy_from_slice(rest);
                }
            });
        }
    }
}
