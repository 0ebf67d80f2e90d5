//! Per-block reductions over a tile (maxima, error sums), and broadcasting a per-block value back
//! to the block's elements, for the quantize and dequantize kernels.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, mask32x16, u32x16};

use super::intrinsics::{neighbours, splat_halves};
use super::{LANES, TILE, VECTORS};

/// A 32-bit value for each block of a tile, in order. Lanes past the last block repeat others.
pub(super) type PerBlock<S> = [u32x16<S>; 2];

/// Reduces a tile to one value per block. `leaf` gives the pairs of each vector.
///
/// Every step combines neighbours and packs two vectors into one, so a whole tile costs about as
/// much as reducing three vectors one by one, and sums follow the order of the scalar code.
#[inline(always)]
pub(super) fn fold<S: Simd>(
    block_len: usize,
    leaf: impl Fn(usize) -> u32x16<S> + Copy,
    combine: impl Fn(u32x16<S>, u32x16<S>) -> u32x16<S> + Copy,
) -> PerBlock<S> {
    let folded = [fold_eights(leaf, 0, combine), fold_eights(leaf, 8, combine)];
    fold_on(folded, LANES / 2, block_len, combine)
}

/// [`fold`] where order does not matter, which saves narrow instruction sets half their shuffles.
#[inline(always)]
pub(super) fn fold_in_any_order<S: Simd>(
    block_len: usize,
    leaf: impl Fn(usize) -> u32x16<S> + Copy,
    combine: impl Fn(u32x16<S>, u32x16<S>) -> u32x16<S> + Copy,
) -> PerBlock<S> {
    if block_len < LANES {
        return fold(block_len, leaf, combine);
    }
    let folded = fold_eights(
        #[inline(always)]
        |two| {
            let (first, second) = (leaf(2 * two).split(), leaf(2 * two + 1).split());
            combine(first.0.combine(second.0), first.1.combine(second.1))
        },
        0,
        combine,
    );
    fold_on([folded; 2], LANES, block_len, combine)
}

/// Reduces each eight lanes of the eight leaves from `first` on.
#[inline(always)]
fn fold_eights<S: Simd>(
    leaf: impl Fn(usize) -> u32x16<S>,
    first: usize,
    combine: impl Fn(u32x16<S>, u32x16<S>) -> u32x16<S> + Copy,
) -> u32x16<S> {
    macro_rules! step {
        ($round:literal, $low:expr, $high:expr) => {{
            let (even, odd) = neighbours($round, $low, $high);
            combine(even, odd)
        }};
    }
    macro_rules! four {
        ($at:expr) => {
            step!(1, step!(0, leaf($at), leaf($at + 1)), step!(0, leaf($at + 2), leaf($at + 3)))
        };
    }
    step!(2, four!(first), four!(first + 4))
}

/// The steps from lanes that cover `covered` elements each.
#[inline(always)]
fn fold_on<S: Simd>(
    mut folded: PerBlock<S>,
    mut covered: usize,
    block_len: usize,
    combine: impl Fn(u32x16<S>, u32x16<S>) -> u32x16<S>,
) -> PerBlock<S> {
    while covered < block_len {
        let (even, odd) = folded[0].deinterleave(folded[1]);
        folded = [combine(even, odd); 2];
        covered *= 2;
    }
    folded
}

/// The sum of `f32`s that are passed as bits.
#[inline(always)]
pub(super) fn add<S: Simd>(a: u32x16<S>, b: u32x16<S>) -> u32x16<S> {
    (a.bitcast::<f32x16<S>>() + b.bitcast::<f32x16<S>>()).to_bits()
}

/// The blocks of a tile for which something holds.
#[inline(always)]
pub(super) fn set_blocks<S: Simd>([low, high]: [mask32x16<S>; 2], block_len: usize) -> SetBits {
    SetBits((low.to_bitmask() | high.to_bitmask() << 16) & ((1 << (TILE / block_len)) - 1))
}

/// The places of the bits that are set, from the lowest.
pub(super) struct SetBits(pub u64);

impl Iterator for SetBits {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let place = self.0.trailing_zeros();
        self.0 &= self.0.checked_sub(1)?;
        Some(place as usize)
    }
}

/// Per-block values in memory, from where broadcasting one costs only a load. There is one for
/// each half of a vector.
pub(super) struct Spread([[u32; 2]; VECTORS]);

impl Spread {
    #[inline(always)]
    pub fn new<S: Simd>(mut values: PerBlock<S>, block_len: usize) -> Self {
        let mut covered = LANES / 2;
        while covered < block_len {
            values = values[0].interleave(values[0]).into();
            covered *= 2;
        }
        Self(bytemuck::cast([*values[0], *values[1]]))
    }

    /// The values of the blocks that hold each half of this vector of the tile.
    #[inline(always)]
    pub fn halves(&self, vector: usize) -> [u32; 2] {
        self.0[vector]
    }

    /// For each pair of this vector of the tile, the value of its block.
    #[inline(always)]
    pub fn pairs<S: Simd>(&self, simd: S, vector: usize) -> u32x16<S> {
        splat_halves(simd, &self.0[vector])
    }
}
