//! SIMD transposes of dense values, so that blocks along an outer axis become contiguous.
//!
//! One side is some *lines* anywhere in memory, which are fetched ahead. The other is a buffer in
//! the CPU cache, whose rows are `stride` apart.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use fearless_simd::prelude::*;
use fearless_simd::{Level, u16x32, u32x16};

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
    size_of::<T>() <= 4 && lines.min(columns) >= side::<T>()
}

/// Where the squares along an edge start. The last may overlap the one before it.
#[inline(always)]
fn starts(len: usize, side: usize) -> impl Iterator<Item = usize> {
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
                        u16x32::from_slice(simd, cast_slice(values))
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
                    |j| u16x32::from_slice(simd, cast_slice(&corner[j * stride..][..side])),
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
    load: impl Fn(usize) -> u16x32<S>,
    mut store: impl FnMut(usize, u16x32<S>),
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
