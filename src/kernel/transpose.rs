//! SIMD transposes, so that blocks along an outer axis become contiguous.
//!
//! One side is some *lines* anywhere in memory, which are fetched ahead. The other is a buffer in
//! the CPU cache, whose rows are `stride` apart.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use fearless_simd::prelude::*;
use fearless_simd::{Level, u8x64, u32x16};

use super::intrinsics::{prefetch_far, transpose_words};
use super::lanes::UPPER_HALF;
use super::{Backend, dispatch_modern};

/// The bytes of a vector.
const VECTOR: usize = 64;
/// In bytes.
const PREFETCH_DISTANCE: usize = 3 * VECTOR;

impl Backend {
    /// Sets `buffer[j * stride + i] = lines[i][columns.start + j]`.
    pub fn transpose_from<T: Pod>(
        self,
        lines: &[&[T]],
        columns: Range<usize>,
        buffer: &mut [T],
        stride: usize,
    ) {
        if squares_from(self.level, lines, columns.clone(), buffer, stride) {
            return;
        }
        for (i, line) in lines.iter().enumerate() {
            for (j, &value) in line[columns.clone()].iter().enumerate() {
                buffer[j * stride + i] = value;
            }
        }
    }

    /// Transposes to rows of `len`. Both sides are multiples of 32.
    pub fn transpose(self, from: &[u16], to: &mut [u16], len: usize) {
        let rows = from.len() / len;
        fearless_simd::dispatch!(self.vector_level(), simd => {
            for top in (0..len).step_by(32) {
                for left in (0..rows).step_by(32) {
                    let (from, to) = (&from[top * rows + left..], &mut to[left * len + top..]);
                    transpose_square::<_, u16>(
                        simd,
                        #[inline(always)]
                        |i| u8x64::from_slice(simd, cast_slice(&from[i * rows..][..32])),
                        #[inline(always)]
                        |j, row| row.store_slice(cast_slice_mut(&mut to[j * len..][..32])),
                    );
                }
            }
        });
    }

    /// The inverse of [`Self::transpose_from`].
    pub fn transpose_to<T: Pod>(
        self,
        lines: &mut [&mut [T]],
        columns: Range<usize>,
        buffer: &[T],
        stride: usize,
    ) {
        if squares_to(self.level, lines, columns.clone(), buffer, stride) {
            return;
        }
        for (i, line) in lines.iter_mut().enumerate() {
            for (j, value) in line[columns.clone()].iter_mut().enumerate() {
                *value = buffer[j * stride + i];
            }
        }
    }
}

const fn side<T>() -> usize {
    VECTOR / size_of::<T>()
}

fn fits_a_square<T>(lines: usize, columns: usize) -> bool {
    [2, 4].contains(&size_of::<T>()) && lines.min(columns) >= side::<T>()
}

/// Where the squares along an edge start. The last may overlap the one before it.
#[inline(always)]
pub(super) fn starts(len: usize, side: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(side)).map(move |index| (index * side).min(len - side))
}

/// Returns `false` to leave the work to plain loops, as does its inverse.
#[inline(never)]
fn squares_from<T: Pod>(
    level: Option<Level>,
    lines: &[&[T]],
    columns: Range<usize>,
    buffer: &mut [T],
    stride: usize,
) -> bool {
    if !fits_a_square::<T>(lines.len(), columns.len()) {
        return false;
    }
    let side = side::<T>();
    dispatch_modern!(level, simd => {
        for top in starts(lines.len(), side) {
            let lines = &lines[top..][..side];
            for first in starts(columns.len(), side) {
                let part = columns.start + first..columns.start + first + side;
                let corner = &mut buffer[first * stride + top..];
                transpose_square::<_, T>(
                    simd,
                    #[inline(always)]
                    |i| {
                        let values = &lines[i][part.clone()];
                        prefetch_far(simd, values, PREFETCH_DISTANCE);
                        u8x64::from_slice(simd, cast_slice(values))
                    },
                    #[inline(always)]
                    |j, row| row.store_slice(cast_slice_mut(&mut corner[j * stride..][..side])),
                );
            }
        }
        true
    }, false)
}

#[inline(never)]
fn squares_to<T: Pod>(
    level: Option<Level>,
    lines: &mut [&mut [T]],
    columns: Range<usize>,
    buffer: &[T],
    stride: usize,
) -> bool {
    if !fits_a_square::<T>(lines.len(), columns.len()) {
        return false;
    }
    let side = side::<T>();
    dispatch_modern!(level, simd => {
        for top in starts(lines.len(), side) {
            let lines = &mut lines[top..][..side];
            for first in starts(columns.len(), side) {
                let part = columns.start + first..columns.start + first + side;
                let corner = &buffer[first * stride + top..];
                transpose_square::<_, T>(
                    simd,
                    #[inline(always)]
                    |j| u8x64::from_slice(simd, cast_slice(&corner[j * stride..][..side])),
                    #[inline(always)]
                    |i, row| {
                        let values = &mut lines[i][part.clone()];
                        prefetch_far(simd, values, PREFETCH_DISTANCE);
                        row.store_slice(cast_slice_mut(values));
                    },
                );
            }
        }
        true
    }, false)
}

/// Stores each column of the rows that it loads.
#[inline(always)]
fn transpose_square<S: Simd, T>(
    simd: S,
    load: impl Fn(usize) -> u8x64<S>,
    mut store: impl FnMut(usize, u8x64<S>),
) {
    let mut columns = [u32x16::splat(simd, 0); 16];
    if size_of::<T>() == 4 {
        transpose_words(
            simd,
            &mut columns,
            #[inline(always)]
            |row| load(row).bitcast(),
        );
        for (index, column) in columns.iter().enumerate() {
            store(index, column.bitcast());
        }
        return;
    }
    // A word takes a value from each of two rows: one square of them has the even columns, and
    // one the odd.
    let (mut even, mut odd) = (columns, columns);
    for pair in 0..16 {
        let first: u32x16<S> = load(2 * pair).bitcast();
        let second: u32x16<S> = load(2 * pair + 1).bitcast();
        even[pair] = (first & !UPPER_HALF) | (second << 16);
        odd[pair] = (first >> 16) | (second & UPPER_HALF);
    }
    for (parity, square) in [&even, &odd].into_iter().enumerate() {
        transpose_words(
            simd,
            &mut columns,
            #[inline(always)]
            |pair| square[pair],
        );
        for (index, column) in columns.iter().enumerate() {
            store(2 * index + parity, column.bitcast());
        }
    }
}
