//! The few SIMD operations that `fearless_simd` lacks, each with a portable fallback.

mod byte_dot;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(super) use byte_dot::ByteDot;
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i8x64, i16x32, u8x64, u16x16, u16x32, u32x4, u32x8, u32x16};
use half::f16;
use half::slice::HalfFloatSliceExt;

/// Returns early with the AVX-512 or the AVX2 version, where the level allows it.
macro_rules! specialize {
    ($simd:ident, $avx512:ident => $wide:expr, $avx2:ident => $narrow:expr) => {
        #[cfg(not(target_arch = "x86_64"))]
        let _ = $simd;
        #[cfg(target_arch = "x86_64")]
        if let Some($avx512) = $simd.level().as_avx512() {
            return $wide.simd_into($simd);
        } else if let Some($avx2) = $simd.level().as_avx2() {
            return $narrow;
        }
    };
}

/// `f16` bits to their values.
#[inline(always)]
pub(super) fn widen_f16<S: Simd>(simd: S, bits: u16x16<S>) -> f32x16<S> {
    specialize!(simd, avx512 => x86::widen_f16_512(avx512, bits.into()), avx2 => {
        let (low, high) = bits.split();
        simd.combine_f32x8(
            x86::widen_f16_256(avx2, low.into()).simd_into(simd),
            x86::widen_f16_256(avx2, high.into()).simd_into(simd),
        )
    });
    let mut values = [0.0; 16];
    bytemuck::cast::<_, [f16; 16]>(*bits).convert_to_f32_slice(&mut values);
    values.simd_into(simd)
}

/// Values to `f16` bits, with ties to even.
#[inline(always)]
pub(super) fn narrow_f16<S: Simd>(simd: S, values: f32x16<S>) -> u16x16<S> {
    specialize!(simd, avx512 => x86::narrow_f16_512(avx512, values.into()), avx2 => {
        let (low, high) = values.split();
        simd.combine_u16x8(
            x86::narrow_f16_256(avx2, low.into()).simd_into(simd),
            x86::narrow_f16_256(avx2, high.into()).simd_into(simd),
        )
    });
    let mut halves = [f16::ZERO; 16];
    halves.convert_from_f32_slice(&*values);
    bytemuck::cast::<_, [u16; 16]>(halves).simd_into(simd)
}

/// Each of two words in its half of a vector. Left to itself, the compiler takes four shuffles.
#[inline(always)]
pub(super) fn splat_halves<S: Simd>(simd: S, words: &[u32; 2]) -> u32x16<S> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd.level().as_avx512() {
        return x86::splat_halves_512(avx512, bytemuck::cast(*words)).simd_into(simd);
    }
    u32x8::splat(simd, words[0]).combine(u32x8::splat(simd, words[1]))
}

/// [`splat_halves`] for each of four words.
#[inline(always)]
pub(super) fn splat_each_in_halves<S: Simd>(
    simd: S,
    [low, high]: [&[u32; 4]; 2],
) -> [u32x16<S>; 4] {
    let rows = u32x8::block_splat(u32x4::load_array_ref(simd, low))
        .combine(u32x8::block_splat(u32x4::load_array_ref(simd, high)));
    let mut each = [rows; 4];
    for (word, vector) in each.iter_mut().enumerate() {
        *vector = match has_byte_permute(simd) {
            true => rows.swizzle_dyn_within_blocks(
                u32x16::splat(simd, 0x0302_0100 + 0x0404_0404 * word as u32).bitcast::<u8x64<S>>(),
            ),
            false => splat_halves(simd, &[low[word], high[word]]),
        };
    }
    each
}

/// The even and the odd lanes, for one of three `round`s that each combine the two. The lanes may
/// be in order only after the last, which halves AVX2's shuffles.
#[inline(always)]
pub(super) fn neighbours<S: Simd>(
    round: u32,
    low: u32x16<S>,
    high: u32x16<S>,
) -> (u32x16<S>, u32x16<S>) {
    #[cfg(target_arch = "x86_64")]
    if let (None, Some(avx2)) = (low.simd.level().as_avx512(), low.simd.level().as_avx2()) {
        let [a, b] = x86::neighbours_256(avx2, round, bytemuck::cast(*low));
        let [c, d] = x86::neighbours_256(avx2, round, bytemuck::cast(*high));
        let (even, odd) = (bytemuck::cast([a, c]), bytemuck::cast([b, d]));
        return (u32x16::load_array(low.simd, even), u32x16::load_array(low.simd, odd));
    }
    let _ = round;
    low.deinterleave(high)
}

/// The sums of the products of neighbouring bytes. `small` is below 128.
#[inline(always)]
pub(super) fn pair_products<S: Simd>(simd: S, small: u8x64<S>, signed: i8x64<S>) -> i16x32<S> {
    specialize!(simd, avx512 => x86::pair_products_512(avx512, small.into(), signed.into()), avx2 => {
        let (small, signed) = (small.split(), signed.split());
        simd.combine_i16x16(
            x86::pair_products_256(avx2, small.0.into(), signed.0.into()).simd_into(simd),
            x86::pair_products_256(avx2, small.1.into(), signed.1.into()).simd_into(simd),
        )
    });
    simd.pairwise_dot_product_i8x64(small.bitcast(), signed)
}

/// Products over 2^15, with ties up, of numbers below that.
#[inline(always)]
pub(super) fn multiply_high_rounded<S: Simd>(simd: S, a: u16x32<S>, b: u16x32<S>) -> u16x32<S> {
    specialize!(simd, avx512 => x86::multiply_high_rounded_512(avx512, a.into(), b.into()), avx2 => {
        let (a, b) = (a.split(), b.split());
        simd.combine_u16x16(
            x86::multiply_high_rounded_256(avx2, a.0.into(), b.0.into()).simd_into(simd),
            x86::multiply_high_rounded_256(avx2, a.1.into(), b.1.into()).simd_into(simd),
        )
    });
    let (low, high) = simd.widening_mul_u16x32(a, b);
    ((low + 0x4000) >> 15).relaxed_narrow((high + 0x4000) >> 15)
}

/// Whether `simd` is AVX-512, AVX2 or NEON, which have fused multiply-adds and byte shuffles.
#[inline(always)]
pub(super) fn is_modern<S: Simd>(simd: S) -> bool {
    #[cfg(target_arch = "x86_64")]
    if simd.level().as_avx2().is_some() {
        return true;
    }
    let _ = simd;
    cfg!(target_arch = "aarch64")
}

/// Whether one instruction looks bytes up in a table of 64, by the low six bits of each index.
#[inline(always)]
pub(super) fn has_byte_permute<S: Simd>(simd: S) -> bool {
    #[cfg(target_arch = "x86_64")]
    if simd.level().as_avx512().is_some() {
        return true;
    }
    let _ = simd;
    false
}

/// The eight bits from each `first_bit`, if two instructions can do that. Each eight results must
/// come from eight bytes that start with the first of them.
#[inline(always)]
pub(super) fn pick_bytes<S: Simd>(
    simd: S,
    bytes: &[u8; 64],
    first_bit: impl Fn(usize) -> usize,
) -> Option<u8x64<S>> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd.level().as_avx512() {
        let start = |byte: usize| first_bit(byte / 8 * 8) / 8;
        let sources = u8x64::from_fn(simd, |byte| (start(byte) + byte % 8) as u8);
        let shifts = u8x64::from_fn(simd, |byte| (first_bit(byte) - 8 * start(byte)) as u8);
        let groups = u8x64::load_array_ref(simd, bytes).swizzle_dyn(sources);
        return Some(x86::multishift_512(avx512, shifts.into(), groups.into()).simd_into(simd));
    }
    let _ = (simd, bytes, first_bit);
    None
}

/// One byte of each word in its top byte, over zeros.
#[inline(always)]
pub(super) fn byte_on_top<S: Simd>(bytes: u8x64<S>, byte: u32) -> u32x16<S> {
    let simd = bytes.simd;
    // Its shuffle gives zero for an index with the top bit set.
    if cfg!(target_arch = "x86_64") && !has_byte_permute(simd) && (1..3).contains(&byte) {
        let places =
            u32x16::from_fn(simd, |word| (word as u32 % 4 * 4) << 24 | 0x80_8080) + (byte << 24);
        return bytes.swizzle_dyn_within_blocks(places.bitcast::<u8x64<S>>()).bitcast();
    }
    (bytes.bitcast::<u32x16<S>>() << (24 - 8 * byte)) & 0xFF00_0000
}

/// The entries of `table` at the low four bits of each index.
#[inline(always)]
pub(super) fn look_up_words<S: Simd>(simd: S, table: f32x16<S>, indices: u32x16<S>) -> f32x16<S> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd.level().as_avx512() {
        return x86::look_up_words_512(avx512, table.into(), indices.into()).simd_into(simd);
    }
    f32x16::from_fn(simd, |lane| table[indices[lane] as usize % 16])
}

/// The entries of `table` at the low five bits of each index, if one instruction can do that.
#[inline(always)]
pub(super) fn look_up_halves<S: Simd>(table: &[u16; 32], indices: u16x32<S>) -> Option<u16x32<S>> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = indices.simd.level().as_avx512() {
        return Some(
            x86::look_up_halves_512(avx512, bytemuck::cast(*table), indices.into())
                .simd_into(indices.simd),
        );
    }
    let _ = (table, indices);
    None
}

/// Sets lane `i` of `columns[j]` to lane `j` of `row(i)`.
#[inline(always)]
pub(super) fn transpose_words<S: Simd>(
    simd: S,
    columns: &mut [u32x16<S>; 16],
    row: impl Fn(usize) -> u32x16<S>,
) {
    #[cfg(target_arch = "x86_64")]
    if let (None, Some(avx2)) = (simd.level().as_avx512(), simd.level().as_avx2()) {
        // Not a loop, in which `row` would check its bounds every time.
        transpose_half(avx2, columns, &row, 0);
        return transpose_half(avx2, columns, &row, 1);
    }
    let mut vectors = [u32x16::splat(simd, 0); 16];
    for (index, vector) in vectors.iter_mut().enumerate() {
        *vector = row(index);
    }
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd.level().as_avx512() {
        let mut rows = [vectors[0].into(); 16];
        for (row, vector) in rows.iter_mut().zip(vectors) {
            *row = vector.into();
        }
        for (column, vector) in columns.iter_mut().zip(x86::transpose_512(avx512, &rows)) {
            *column = vector.simd_into(simd);
        }
        return;
    }
    // Each round moves one bit of a word's index from the row to the column.
    for _ in 0..4 {
        let before = vectors;
        for i in 0..8 {
            (vectors[2 * i], vectors[2 * i + 1]) = before[i].interleave(before[i + 8]);
        }
    }
    *columns = vectors;
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn transpose_half<S: Simd>(
    avx2: fearless_simd::Avx2,
    columns: &mut [u32x16<S>; 16],
    row: &impl Fn(usize) -> u32x16<S>,
    half: usize,
) {
    let [mut left, mut right] = [[bytemuck::Zeroable::zeroed(); 8]; 2];
    for i in 0..8 {
        let parts = row(8 * half + i).split();
        (left[i], right[i]) = (parts.0.into(), parts.1.into());
    }
    for (columns, square) in columns.as_chunks_mut::<8>().0.iter_mut().zip(&[left, right]) {
        for (column, part) in columns.iter_mut().zip(&x86::transpose_256(avx2, square)) {
            column.as_chunks_mut::<8>().0[half] = bytemuck::cast(*part);
        }
    }
}

/// Asks for the cache line `distance` bytes past `place`, which need not exist.
#[inline(always)]
pub(super) fn prefetch<S: Simd, T: ?Sized>(simd: S, place: &T, distance: usize) {
    let address = std::ptr::from_ref(place).cast::<i8>().wrapping_add(distance);
    #[cfg(target_arch = "x86_64")]
    if let Some(sse2) = simd.level().as_sse2() {
        x86::prefetch(sse2, address);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (simd, address);
}

/// As [`prefetch`], but only into the second-level cache.
#[inline(always)]
pub(super) fn prefetch_far<S: Simd, T>(simd: S, values: &[T], distance: usize) {
    let address = values.as_ptr().cast::<i8>().wrapping_add(distance);
    #[cfg(target_arch = "x86_64")]
    if let Some(sse2) = simd.level().as_sse2() {
        x86::prefetch_far(sse2, address);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (simd, address);
}
