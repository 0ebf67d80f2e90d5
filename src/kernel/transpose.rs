//! Transposing dense values, so that blocks along an outer axis become contiguous.

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, u16x32, u32x16};

use super::Backend;
use super::intrinsics::prefetch;
use crate::element::Float;

impl Backend {
    /// Sets `to[j][i] = from[i][j]`, for every `i` of `from` and every `j` of `to`.
    pub fn transpose<T: Float>(self, from: &[&[T]], to: &mut [&mut [T]]) {
        let side = if size_of::<T>() <= 4 { 64 / size_of::<T>() } else { usize::MAX };
        let (rows, columns) = (from.len() / side * side, to.len() / side * side);
        dispatch!(self.vector_level(), simd => match size_of::<T>() {
            2 => squares::<_, u16x32<_>, T, 32>(simd, &from[..rows], &mut to[..columns]),
            4 => squares::<_, u32x16<_>, T, 16>(simd, &from[..rows], &mut to[..columns]),
            _ => {}
        });
        for (j, line) in to.iter_mut().enumerate() {
            for i in if j < columns { rows } else { 0 }..from.len() {
                line[i] = from[i][j];
            }
        }
    }
}

/// Transposes squares of `SIDE` vectors, which tile both operands.
#[inline(always)]
fn squares<S: Simd, V: SimdBase<S, Element: bytemuck::Pod>, T: Float, const SIDE: usize>(
    simd: S,
    from: &[&[T]],
    to: &mut [&mut [T]],
) {
    let (bands, _) = from.as_chunks::<SIDE>();
    for (band, sources) in bands.iter().enumerate() {
        let next = bands.get(band + 1).unwrap_or(sources);
        for (square, targets) in to.as_chunks_mut::<SIDE>().0.iter_mut().enumerate() {
            let mut vectors =
                [V::from_slice(simd, bytemuck::cast_slice(&sources[0][..SIDE])); SIDE];
            for ((vector, source), next) in vectors.iter_mut().zip(sources).zip(next) {
                prefetch(simd, &next[0], 64 * square);
                *vector =
                    V::from_slice(simd, bytemuck::cast_slice(&source[square * SIDE..][..SIDE]));
            }
            // Each round moves one bit of an element's index from the row to the column.
            for _ in 0..SIDE.ilog2() {
                let before = vectors;
                for i in 0..SIDE / 2 {
                    (vectors[2 * i], vectors[2 * i + 1]) =
                        before[i].interleave(before[i + SIDE / 2]);
                }
            }
            for (vector, target) in vectors.iter().zip(targets) {
                vector.store_slice(bytemuck::cast_slice_mut(&mut target[band * SIDE..][..SIDE]));
            }
        }
    }
}
