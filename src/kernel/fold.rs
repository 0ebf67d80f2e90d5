//! One value per block, from one value per pair of elements, and back.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x8, u32x16};

use super::{LANES, TILE_BLOCKS, VECTORS};

/// A 32-bit value for each block of a tile, in order. Lanes past the last block repeat others.
pub(super) type PerBlock<S> = [u32x16<S>; 2];

/// Reduces a tile to one value per block. `leaf` gives the pairs of each vector.
///
/// Every step combines neighbours and packs two vectors into one, so a whole tile costs about as
/// much as reducing three vectors one by one, and sums follow the order of the scalar code.
#[inline(always)]
pub(super) fn fold<S: Simd>(
    simd: S,
    block_len: usize,
    mut leaf: impl FnMut(usize) -> u32x16<S>,
    combine: impl Fn(u32x16<S>, u32x16<S>) -> u32x16<S> + Copy,
) -> PerBlock<S> {
    let mut fours = [u32x16::splat(simd, 0); VECTORS / 4];
    for (index, four) in fours.iter_mut().enumerate() {
        let low = step(leaf(4 * index), leaf(4 * index + 1), combine);
        let high = step(leaf(4 * index + 2), leaf(4 * index + 3), combine);
        *four = step(low, high, combine);
    }
    let mut folded = [step(fours[0], fours[1], combine), step(fours[2], fours[3], combine)];
    let mut covered = 16;
    while covered < block_len {
        folded = [step(folded[0], folded[1], combine); 2];
        covered *= 2;
    }
    folded
}

#[inline(always)]
fn step<S: Simd>(
    low: u32x16<S>,
    high: u32x16<S>,
    combine: impl Fn(u32x16<S>, u32x16<S>) -> u32x16<S>,
) -> u32x16<S> {
    let (even, odd) = low.deinterleave(high);
    combine(even, odd)
}

/// The sum of `f32`s that are passed as bits.
#[inline(always)]
pub(super) fn add<S: Simd>(a: u32x16<S>, b: u32x16<S>) -> u32x16<S> {
    (a.bitcast::<f32x16<S>>() + b.bitcast::<f32x16<S>>()).to_bits()
}

/// Per-block values in memory, from where broadcasting one costs only a load.
pub(super) struct Spread {
    values: [u32; TILE_BLOCKS],
    block_shift: u32,
}

impl Spread {
    #[inline(always)]
    pub fn new<S: Simd>(values: PerBlock<S>, block_len: usize) -> Self {
        Self { values: bytemuck::cast([*values[0], *values[1]]), block_shift: block_len.ilog2() }
    }

    /// The value of the block that holds this element of the tile.
    #[inline(always)]
    pub fn at(&self, element: usize) -> u32 {
        self.values[(element >> self.block_shift) % TILE_BLOCKS]
    }

    /// For each pair of this vector of the tile, the value of its block.
    #[inline(always)]
    pub fn pairs<S: Simd>(&self, simd: S, vector: usize) -> u32x16<S> {
        let first = vector * LANES;
        u32x8::splat(simd, self.at(first)).combine(u32x8::splat(simd, self.at(first + LANES / 2)))
    }
}
