//! NVFP4's scale search (`ScaleRule::Mse`) in SIMD: for each block, the nearby scale with the least
//! squared error.
//!
//! Errors are first estimated in 16-bit integers, with a bound on how wrong they are. That leaves
//! most blocks a single contender. Only the others get the arithmetic of the scalar code.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i16x32, i32x16, mask32x16, u8x64, u16x32, u32x16};

use super::tile::Tile;
use crate::block::{BlockFormat, NVFP4_SEARCH, pairwise_sum};
use crate::element::{E2M1, E4M3, NumberType};
use crate::kernel::VECTORS;
use crate::kernel::decode::float_scales;
use crate::kernel::encode::{F32_MANTISSA_BITS, Grid};
use crate::kernel::fold::{PerBlock, SetBits, Spread, set_blocks};
use crate::kernel::intrinsics::{look_up_halves, multiply_high_rounded, transpose_words};
use crate::kernel::lanes::Lanes;
use crate::kernel::pack::table;

const BLOCK_LEN: usize = BlockFormat::NVFP4.len;
const PAIRS: usize = BLOCK_LEN / 2;
const LOWEST: i32 = *NVFP4_SEARCH.start();
const CANDIDATES: usize = (*NVFP4_SEARCH.end() - LOWEST + 1) as usize;

/// The lowest code of a normal scale. Here and below, E5M3 has the mantissas of E4M3.
const FIRST_NORMAL: i32 = 1 << E4M3::TYPE.mantissa_bits();

/// The element 1 as an integer. Those below 8 fit.
const ONE: u32 = 1 << 12;

/// The [`base`] over the lowest candidate's scale, which keeps every ratio below 1.
const BASE_BELOW_LOWEST: f32 = 127.0 / 128.0;

/// How far the root of an estimate can be off. Three roundings move an integer by 1.5, and its
/// distance from the nearest element by no more. That makes 6 for 16 of them; the rest is for `f32`.
const SLACK: f32 = 6.25;

/// For each quarter from 0 to 8, the element that is nearest to all of it.
const NEAREST: [u16; 32] = {
    let (mut nearest, mut quarter) = ([0; 32], 0);
    while quarter < nearest.len() {
        let element = E2M1::from_f64((quarter as f64 + 0.5) / 4.0).to_f64();
        nearest[quarter] = (element * ONE as f64) as u16;
        quarter += 1;
    }
    nearest
};

/// For each half from 0 to 8, what takes the upper byte of an integer in it to the half that
/// starts with its nearest element.
const PULLS: [u8; 16] = {
    let (mut pulls, mut half) = ([0; 16], 0);
    while half < pulls.len() {
        let middle = (half as f64 + 0.5) / 2.0;
        let nearest = E2M1::TYPE.value(E2M1::TYPE.nearest(middle.min(E2M1::TYPE.max())));
        // Below 2 a tie lies in the middle.
        let pull = if middle < 2.0 { 0.25 } else { nearest - half as f64 / 2.0 };
        pulls[half] = (pull * (ONE >> 8) as f64) as i8 as u8;
        half += 1;
    }
    pulls
};

/// For each candidate and each mantissa of the default scale, the [`base`] over the candidate's
/// scale, times 2^15.
const RATIOS: [[u16; 8]; CANDIDATES] = {
    let (mut ratios, mut index) = ([[0; 8]; CANDIDATES], 0);
    while index < 8 * CANDIDATES {
        let (candidate, mantissa) = (index / 8, index % 8);
        // Any normal default will do.
        let lowest = (64 + mantissa as i32 + LOWEST) as u32;
        let base = E4M3::TYPE.value(lowest) * BASE_BELOW_LOWEST as f64;
        let ratio = base / E4M3::TYPE.value(lowest + candidate as u32);
        ratios[candidate][mantissa] = (ratio * 32768.0).round() as u16;
        index += 1;
    }
    ratios
};

/// The best scale codes; among equals, the first that the scalar code tries.
#[inline(always)]
pub(super) fn best_scales<S: Simd, T: Lanes>(
    tile: &Tile<T>,
    maxima: PerBlock<S>,
    defaults: PerBlock<S>,
    ty: NumberType,
    global_scale: f32,
) -> PerBlock<S> {
    let contenders = contenders(tile, maxima, defaults, ty, global_scale);
    let mut best =
        [last_contender(defaults[0], contenders[0]), last_contender(defaults[1], contenders[1])];
    for index in set_blocks([has_several(contenders[0]), has_several(contenders[1])], BLOCK_LEN) {
        let (side, lane) = (index / 16, index % 16);
        let values = T::load(defaults[0].simd, &tile[index / 2]);
        let (even, odd) = (values.even.split(), values.odd.split());
        let block = if index % 2 == 0 { even.0.combine(odd.0) } else { even.1.combine(odd.1) };
        best[side][lane] =
            decide(block, defaults[side][lane], contenders[side][lane], ty, global_scale);
    }
    best
}

/// For each block, a bit for each candidate that may be the best.
#[inline(always)]
fn contenders<S: Simd, T: Lanes>(
    tile: &Tile<T>,
    maxima: PerBlock<S>,
    defaults: PerBlock<S>,
    ty: NumberType,
    global_scale: f32,
) -> PerBlock<S> {
    let simd = defaults[0].simd;
    let reciprocals =
        [reciprocal(defaults[0], ty, global_scale), reciprocal(defaults[1], ty, global_scale)];
    let columns = integer_columns(simd, tile, &Spread::new(reciprocals, BLOCK_LEN));
    let (columns, (even, odd)) = (columns.as_chunks().0, defaults[0].deinterleave(defaults[1]));
    let mut contenders: PerBlock<S> =
        screen(&columns[0], even, ty).interleave(screen(&columns[1], odd, ty)).into();

    let all = u32x16::splat(simd, (1 << CANDIDATES) - 1);
    let only_default = u32x16::splat(simd, 1 << -LOWEST);
    for (side, bits) in contenders.iter_mut().enumerate() {
        let largest =
            maxima[side].bitcast::<f32x16<S>>() * reciprocals[side].bitcast::<f32x16<S>>();
        let all_normal = defaults[side].cast_signed().simd_ge(FIRST_NORMAL - LOWEST);
        let estimates_hold = all_normal & largest.simd_lt(f32::from(i16::MAX));
        // Zeros lose nothing under any scale.
        *bits = maxima[side].simd_eq(0).select(only_default, estimates_hold.select(*bits, all));
    }
    contenders
}

#[inline(always)]
fn has_several<S: Simd>(contenders: u32x16<S>) -> mask32x16<S> {
    (contenders & (contenders - 1)).simd_gt(0)
}

/// The code of the highest contender, whose place is the exponent of the bits as a float.
#[inline(always)]
fn last_contender<S: Simd>(defaults: u32x16<S>, contenders: u32x16<S>) -> u32x16<S> {
    let floats = contenders.cast_signed().to_float::<f32x16<S>>();
    let places = (floats.to_bits() - 1_f32.to_bits()) >> F32_MANTISSA_BITS;
    ((defaults + places).cast_signed() + LOWEST).cast_unsigned()
}

/// The value of the scale `offset` codes above each of `scales`, where both are normal.
#[inline(always)]
fn shifted<S: Simd>(scales: f32x16<S>, offset: i32) -> f32x16<S> {
    let code = 1 << (F32_MANTISSA_BITS - E4M3::TYPE.mantissa_bits());
    (scales.bitcast::<i32x16<S>>() + offset * code).bitcast()
}

/// The scale of the integers: so little below every candidate that a default's elements fit.
#[inline(always)]
fn base<S: Simd>(default_scales: f32x16<S>) -> f32x16<S> {
    shifted(default_scales, LOWEST) * BASE_BELOW_LOWEST
}

/// The bits of what turns magnitudes into integers.
#[inline(always)]
fn reciprocal<S: Simd>(defaults: u32x16<S>, ty: NumberType, global_scale: f32) -> u32x16<S> {
    let simd = defaults.simd;
    (f32x16::splat(simd, ONE as f32) / (base(float_scales(ty, defaults)) * global_scale)).to_bits()
}

/// Products as the nearest integers, in the low 16 bits.
#[inline(always)]
fn rounded_product<S: Simd>(a: f32x16<S>, b: f32x16<S>) -> u32x16<S> {
    a.mul_add(b, (1 << F32_MANTISSA_BITS) as f32).to_bits()
}

/// The magnitudes as pairs of integers, with a block to a lane: the even blocks, then the odd.
#[inline(always)]
fn integer_columns<S: Simd, T: Lanes>(
    simd: S,
    tile: &Tile<T>,
    reciprocals: &Spread,
) -> [u32x16<S>; VECTORS] {
    let mut rows = [u32x16::splat(simd, 0); VECTORS];
    for (vector, row) in rows.iter_mut().enumerate() {
        let (values, reciprocal) = (T::load(simd, &tile[vector]), reciprocals.pairs(simd, vector));
        *row = (rounded_product(values.even, reciprocal.bitcast()) & 0xFFFF)
            | (rounded_product(values.odd, reciprocal.bitcast()) << 16);
    }
    let mut columns = [u32x16::splat(simd, 0); VECTORS];
    transpose_words(
        simd,
        &mut columns,
        #[inline(always)]
        |vector| rows[vector],
    );
    columns
}

/// The contenders of 16 blocks, by their estimates. It is compiled apart, once for all types of
/// values.
#[inline(never)]
fn screen<S: Simd>(columns: &[u32x16<S>; PAIRS], defaults: u32x16<S>, ty: NumberType) -> u32x16<S> {
    let simd = defaults.simd;
    simd.vectorize(
        #[inline(always)]
        || {
            let default_scales = float_scales(ty, defaults);
            let largest = ty.max() as f32;
            let infinity = f32x16::splat(simd, f32::INFINITY);
            // The places of a ratio's two bytes, twice.
            let places: u8x64<S> = ((defaults & 7) * 0x0202_0202 + 0x0100_0100).bitcast();
            let (mut errors, mut least) = ([infinity; CANDIDATES], infinity);
            for (candidate, error) in errors.iter_mut().enumerate() {
                let ratios = table(simd, bytemuck::cast(RATIOS[candidate]));
                let sums = estimate(columns, ratios.swizzle_dyn_within_blocks(places).bitcast());
                let scales = shifted(default_scales, LOWEST + candidate as i32);
                let exists = scales.simd_le(largest);
                *error = sums.to_float::<f32x16<S>>() * (scales * scales);
                *error = exists.select(*error, infinity);
                least = least.min(*error);
            }
            // The root of the best candidate's true error is no more than this.
            let ceiling = least.sqrt() + shifted(default_scales, *NVFP4_SEARCH.end()) * SLACK;
            let mut contenders = u32x16::splat(simd, 0);
            for (candidate, error) in errors.iter().enumerate() {
                let reach = ceiling + shifted(default_scales, LOWEST + candidate as i32) * SLACK;
                let may_win = error.simd_le(reach * reach);
                contenders = may_win.select(contenders | 1 << candidate, contenders);
            }
            contenders
        },
    )
}

/// The squared error of each block, when its integers are multiplied by `ratios` over 2^15.
#[inline(always)]
fn estimate<S: Simd>(columns: &[u32x16<S>; PAIRS], ratios: u16x32<S>) -> i32x16<S> {
    let simd = ratios.simd;
    let mut sums = i32x16::splat(simd, 0);
    for column in columns {
        let scaled = multiply_high_rounded(simd, column.bitcast(), ratios);
        let errors: i16x32<S> = (scaled - nearest(scaled)).bitcast();
        sums += simd.pairwise_dot_product_i16x32(errors, errors);
    }
    sums
}

/// The nearest elements, as integers.
#[inline(always)]
fn nearest<S: Simd>(integers: u16x32<S>) -> u16x32<S> {
    if let Some(nearest) = look_up_halves(&NEAREST, integers >> (ONE / 4).ilog2()) {
        return nearest;
    }
    // The upper bytes count halves. What the lower bytes look up is masked away.
    let pulls = table(integers.simd, PULLS)
        .swizzle_dyn_within_blocks((integers >> 3).bitcast::<u8x64<S>>());
    (integers.bitcast::<u8x64<S>>() + pulls).bitcast::<u16x32<S>>() & !(ONE as u16 / 2 - 1)
}

/// The best of a block's contenders. Its even magnitudes come before the odd.
#[inline(always)]
fn decide<S: Simd>(
    block: f32x16<S>,
    default: u32,
    contenders: u32,
    ty: NumberType,
    global_scale: f32,
) -> u32 {
    let grid = Grid::new(block.simd, E2M1::TYPE);
    let offsets = i32x16::from_fn(block.simd, |candidate| candidate as i32 + LOWEST);
    let codes = (offsets + default as i32).max(1).min(ty.max_code() as i32).cast_unsigned();
    let scales = float_scales(ty, codes);
    let (mut least, mut best) = ((f32::INFINITY, false), default);
    for candidate in SetBits(contenders.into()) {
        let (offset, code, scale) =
            (candidate as i32 + LOWEST, codes[candidate], scales[candidate]);
        let errors = grid.error(block / (scale * global_scale));
        let (even, odd) = (errors * errors).split();
        let mut pairs = *(even + odd);
        let rank = (pairwise_sum(&mut pairs) * (scale * scale), offset != 0);
        if rank < least {
            (least, best) = (rank, code);
        }
    }
    best
}
