//! The MX kernel's fast path: rounding `f16` and `bf16` by tables, with ties to even, unwidened.
//!
//! Under a power of two as the scale, the bits of a magnitude less those of a fixed element are
//! all that decides its code.

use fearless_simd::prelude::*;
use fearless_simd::{u8x64, u16x32};

use crate::element::{NumberType, power_of_two};
use crate::kernel::intrinsics::{has_byte_permute, multiply_high_rounded};
use crate::kernel::pack::table;

/// How far below E2M1's smallest normal value its first tie lies, in binades.
pub(super) const FP4_FIRST_TIE: u32 = 2;

/// For each quarter of a binade from the first tie on, the E2M1 code inside it; 0 comes before.
const FP4_CODES: [u8; 64] = {
    let (mut codes, mut cell) = ([0; 64], 1);
    while cell < codes.len() {
        let binade = power_of_two((cell as i32 - 1) / 4 - FP4_FIRST_TIE as i32);
        codes[cell] =
            NumberType::E2M1.nearest(binade * (1.125 + ((cell - 1) % 4) as f64 / 4.0)) as u8;
        cell += 1;
    }
    codes
};

/// What [`fp4_cells`] takes for the bits of the first tie.
pub(super) const fn fp4_origin(half: NumberType, first_tie: u32) -> u32 {
    first_tie + 1 - (1 << (half.mantissa_bits() - 2))
}

/// The cell of each magnitude, for [`fp4_codes`]. Every tie is the start of a quarter of a binade.
/// It belongs to the cell below, unless its first mantissa bit is set: just those round up.
#[inline(always)]
pub(super) fn fp4_cells<S: Simd>(
    half: NumberType,
    bits: u16x32<S>,
    origin: u16x32<S>,
) -> u16x32<S> {
    let nudged = (bits | ((bits >> (half.mantissa_bits() - 1)) & 1)) & 0x7FFF;
    nudged.saturating_sub(origin) >> (half.mantissa_bits() - 2)
}

/// The codes of cells up to 21, which ends at 8.
#[inline(always)]
pub(super) fn fp4_codes<S: Simd>(simd: S, cells: u8x64<S>) -> u8x64<S> {
    if has_byte_permute(simd) {
        return u8x64::load_array(simd, FP4_CODES).swizzle_dyn(cells);
    }
    // Cells 1 to 6 have code 1, so 16 entries do for the rest.
    let above_one = table(simd, std::array::from_fn(|cell| FP4_CODES[cell + 6] - 1));
    cells.min(1) + above_one.swizzle_dyn_within_blocks(cells.saturating_sub(6))
}

/// Rounds to a type with two mantissa bits or more.
pub(super) struct Shifter<S: Simd> {
    /// What leaves a normal element with eight bits of fraction.
    alignment: u16x32<S>,
    /// For the eight binades that end with the first normal one, what shifts that fraction out.
    multipliers: u8x64<S>,
}

impl<S: Simd> Shifter<S> {
    #[inline(always)]
    pub fn new(simd: S, half: NumberType, element: NumberType) -> Self {
        Self {
            alignment: u16x32::splat(
                simd,
                1 << (8 + element.mantissa_bits()).saturating_sub(half.mantissa_bits()),
            ),
            multipliers: table(simd, std::array::from_fn(|binade| (1_u32 << binade >> 1) as u8)),
        }
    }

    /// The codes of the magnitudes, with no upper end. `origin` is the bits of half the smallest
    /// normal element.
    #[inline(always)]
    pub fn round(&self, half: NumberType, bits: u16x32<S>, origin: u16x32<S>) -> u16x32<S> {
        let binade = 1 << half.mantissa_bits();
        let below = (bits & (0x8000 - binade)).saturating_sub(binade).min(origin);
        // The code of a normal element, and the significand of any other, with their fractions.
        let fixed = ((bits & 0x7FFF) - below) * self.alignment;
        let index = (below + 8 * binade).saturating_sub(origin) >> half.mantissa_bits();
        let multiplier: u16x32<S> =
            self.multipliers.swizzle_dyn_within_blocks(index.bitcast::<u8x64<S>>()).bitcast();
        let rounded_up = multiply_high_rounded(bits.simd, fixed, multiplier);
        let is_tie_above_even = (fixed * multiplier).simd_eq(0x4000);
        is_tie_above_even.select(rounded_up - 1, rounded_up)
    }
}
