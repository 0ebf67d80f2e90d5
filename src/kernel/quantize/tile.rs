//! The steps that all quantize kernels share: finding each block's largest magnitude (amax) in a
//! tile, and giving the codes their signs.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{i8x64, u8x64, u16x32};

use crate::block::Encoder;
use crate::element::{Overflow, power_of_two};
use crate::kernel::fold::{PerBlock, fold_in_any_order};
use crate::kernel::intrinsics::{prefetch, prefetch_far};
use crate::kernel::lanes::Lanes;
use crate::kernel::pack::Codes;
use crate::kernel::{LANES, VECTORS};

/// The block maxima, other than zero, whose scales and rounding addends are all normal `f32`s.
const ORDINARY: Range<u32> =
    (power_of_two(-90) as f32).to_bits()..(power_of_two(100) as f32).to_bits();

/// How far ahead of the tile being encoded its successors are fetched from memory, in bytes.
const PREFETCH_DISTANCE: usize = 10240;

pub(super) type Tile<T> = [[T; LANES]; VECTORS];

/// The bits of each block's largest magnitude, unless one needs the scalar code.
#[inline(always)]
pub(super) fn ordinary_maxima<S: Simd, T: Lanes>(
    simd: S,
    block_len: usize,
    tile: &Tile<T>,
) -> Option<PerBlock<S>> {
    let keys = fold_in_any_order(
        block_len,
        #[inline(always)]
        |vector| T::keys(simd, &tile[vector]),
        #[inline(always)]
        |a, b| T::larger(a, b),
    );
    let maxima = [T::magnitudes(simd, keys[0]), T::magnitudes(simd, keys[1])];
    are_ordinary(maxima).then_some(maxima)
}

#[inline(always)]
pub(super) fn are_ordinary<S: Simd>([low, high]: PerBlock<S>) -> bool {
    // Zero wraps around, and so passes.
    let tiny = (low - 1).min(high - 1).simd_lt(ORDINARY.start);
    (tiny | low.max(high).simd_ge(ORDINARY.end)).all_false()
}

/// One vector of a tile, rounded.
pub(super) struct Rounded<S: Simd> {
    /// Below 256.
    pub magnitudes: u16x32<S>,
    /// In the top bits.
    pub signs: u16x32<S>,
}

#[derive(Clone, Copy)]
pub(super) struct TileWriter<S: Simd> {
    pub simd: S,
    sign_bit: u8x64<S>,
    /// The code of a magnitude that overflows.
    limit: u8x64<S>,
}

impl<S: Simd> TileWriter<S> {
    #[inline(always)]
    pub fn new(simd: S, encoder: &Encoder) -> Self {
        let element = encoder.format.element;
        let overflows = encoder.overflow == Overflow::NonFinite && element.has_nan();
        Self {
            simd,
            sign_bit: u8x64::splat(simd, 1 << element.magnitude_bits()),
            limit: u8x64::splat(simd, element.max_code() as u8 + u8::from(overflows)),
        }
    }

    /// Fills `codes` from `round` of each vector, whose magnitudes are codes with no upper end.
    #[inline(always)]
    pub fn write<T>(
        &self,
        tile: &Tile<T>,
        codes: &mut Codes<S>,
        round: impl FnMut(usize) -> Rounded<S>,
    ) {
        self.write_through(
            tile,
            codes,
            round,
            #[inline(always)]
            |magnitudes| magnitudes.min(self.limit),
        );
    }

    /// [`Self::write`], where `finish` turns the magnitudes into codes. Later tiles are
    /// fetched meanwhile.
    #[inline(always)]
    pub fn write_through<T>(
        &self,
        tile: &Tile<T>,
        codes: &mut Codes<S>,
        mut round: impl FnMut(usize) -> Rounded<S>,
        finish: impl Fn(u8x64<S>) -> u8x64<S>,
    ) {
        for (index, (codes, two)) in codes.iter_mut().zip(tile.as_chunks::<2>().0).enumerate() {
            for line in (0..size_of_val(two)).step_by(64) {
                prefetch_far(self.simd, two, PREFETCH_DISTANCE + line);
                prefetch(self.simd, two, 2 * size_of_val(tile) + line);
            }
            let (low, high) = (round(2 * index), round(2 * index + 1));
            let magnitudes = finish(low.magnitudes.relaxed_narrow(high.magnitudes));
            let signs: i8x64<S> =
                low.signs.cast_signed().saturating_narrow(high.signs.cast_signed());
            *codes =
                magnitudes + signs.simd_lt(0).select(self.sign_bit, u8x64::splat(self.simd, 0));
        }
    }
}
