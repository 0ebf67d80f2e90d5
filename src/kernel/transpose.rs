//! Transposing dense values, so that blocks along an outer axis become contiguous.

use bytemuck::Pod;
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u16x32, u32x16};

use super::Backend;
use super::intrinsics::{prefetch_far, transpose_words};
use crate::element::Float;

/// The bytes of a vector.
const LINE: usize = 64;
/// How far ahead along its lines the side that is not in the cache is fetched, in bytes.
const PREFETCH_DISTANCE: usize = 4 * LINE;

impl Backend {
    /// Sets `to[j][i] = from[i][j]`, for every `i` of `from` and every `j` of `to`.
    pub fn transpose<T: Float>(self, from: &[&[T]], to: &mut [&mut [T]]) {
        self.transpose_from(from, 0, to);
    }

    /// Sets `to[j][i] = from[i][start + j]`, for a caller who goes on along the lines of `from`.
    pub fn transpose_from<T: Float>(self, from: &[&[T]], start: usize, to: &mut [&mut [T]]) {
        transpose(self.vector_level(), from, to, Start::From(start));
    }

    /// Sets `to[j][start + i] = from[i][j]`, for a caller who goes on along the lines of `to`.
    pub fn transpose_to<T: Float>(self, from: &[&[T]], to: &mut [&mut [T]], start: usize) {
        transpose(self.vector_level(), from, to, Start::To(start));
    }
}

#[derive(Clone, Copy)]
enum Start {
    From(usize),
    To(usize),
}

#[inline(never)]
fn transpose<T: Pod>(level: Level, from: &[&[T]], to: &mut [&mut [T]], start: Start) {
    let (from_start, to_start) = match start {
        Start::From(start) => (start, 0),
        Start::To(start) => (0, start),
    };
    let side = if size_of::<T>() <= 4 { LINE / size_of::<T>() } else { usize::MAX };
    let (rows, columns) = (from.len() / side * side, to.len() / side * side);
    dispatch!(level, simd => {
        let mut words = [[u32x16::splat(simd, 0); 16]; 2];
        let mut transposed = words[0];
        for (band, sources) in from[..rows].chunks_exact(side).enumerate() {
            for (square, targets) in to[..columns].chunks_exact_mut(side).enumerate() {
                let (column, row) = (from_start + square * side, to_start + band * side);
                for (source, target) in sources.iter().zip(&*targets) {
                    match start {
                        Start::From(_) => prefetch_far(simd, source, column * size_of::<T>() + PREFETCH_DISTANCE),
                        Start::To(_) => prefetch_far(simd, target, row * size_of::<T>() + PREFETCH_DISTANCE),
                    }
                }
                load_words(simd, sources, column, &mut words);
                for (targets, words) in targets.as_chunks_mut::<16>().0.iter_mut().zip(&words) {
                    transpose_words(simd, &mut transposed, #[inline(always)] |row| words[row]);
                    for (target, vector) in targets.iter_mut().zip(&transposed) {
                        vector.bitcast::<u16x32<_>>().store_slice(bytemuck::cast_slice_mut(&mut target[row..][..side]));
                    }
                }
            }
        }
    });
    for (j, line) in to.iter_mut().enumerate().skip(if rows == from.len() { columns } else { 0 }) {
        for i in if j < columns { rows } else { 0 }..from.len() {
            line[to_start + i] = from[i][from_start + j];
        }
    }
}

/// Loads a square of values as squares of words: one, or for 16-bit values one for each half of
/// the columns, in which a word has a value from each of two rows.
#[inline(always)]
fn load_words<S: Simd, T: Pod>(
    simd: S,
    rows: &[&[T]],
    column: usize,
    words: &mut [[u32x16<S>; 16]; 2],
) {
    let side = LINE / size_of::<T>();
    for (index, rows) in rows.chunks_exact(side.div_ceil(16)).take(16).enumerate() {
        let first = u16x32::from_slice(simd, bytemuck::cast_slice(&rows[0][column..][..side]));
        let Some(second) = rows.get(1) else {
            words[0][index] = first.bitcast();
            continue;
        };
        let second = u16x32::from_slice(simd, bytemuck::cast_slice(&second[column..][..side]));
        let (left, right) = first.interleave(second);
        (words[0][index], words[1][index]) = (left.bitcast(), right.bitcast());
    }
}
