//! The few operations that the portable layer lacks, each with a portable twin.

#[cfg(target_arch = "x86_64")]
mod x86;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i8x64, i16x32, i32x16, u8x64, u16x16, u32x16};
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

/// The value of the E2M1 code in the low four bits of each lane.
#[inline(always)]
pub(super) fn decode_fp4<S: Simd>(simd: S, codes: u32x16<S>) -> f32x16<S> {
    specialize!(simd, avx512 => x86::decode_fp4_512(avx512, codes.into()), avx2 => {
        let (low, high) = codes.split();
        simd.combine_f32x8(
            x86::decode_fp4_256(avx2, low.into()).simd_into(simd),
            x86::decode_fp4_256(avx2, high.into()).simd_into(simd),
        )
    });
    // Codes 0 and 1 come out as 0.5 and 0.75 at first. No step has a subnormal, which the host
    // may have set to be flushed.
    let as_normal: f32x16<S> = (((codes & 7) << 22) + 0.5_f32.to_bits()).bitcast();
    let magnitudes = as_normal.min(as_normal + as_normal - 1.0);
    (magnitudes.bitcast::<u32x16<S>>() | (codes & 8) << 28).bitcast()
}

/// Adds the products of each four neighbouring bytes to a lane of `sums`. `small` is below 128.
#[inline(always)]
pub(super) fn add_byte_products<S: Simd>(
    simd: S,
    sums: i32x16<S>,
    small: u8x64<S>,
    signed: i8x64<S>,
) -> i32x16<S> {
    specialize!(
        simd,
        avx512 => x86::add_byte_products_512(avx512, sums.into(), small.into(), signed.into()),
        avx2 => {
            let (small, signed) = (small.split(), signed.split());
            sums + simd.combine_i32x8(
                x86::byte_products_256(avx2, small.0.into(), signed.0.into()).simd_into(simd),
                x86::byte_products_256(avx2, small.1.into(), signed.1.into()).simd_into(simd),
            )
        }
    );
    let pairs: i16x32<S> = small.bitcast::<i8x64<S>>().pairwise_dot_product(signed);
    sums + simd.pairwise_widening_add_i16x32(pairs)
}

/// Asks for the cache line `distance` bytes past `place`, which need not exist.
#[inline(always)]
pub(super) fn prefetch<S: Simd, T>(simd: S, place: &T, distance: usize) {
    let address = std::ptr::from_ref(place).cast::<i8>().wrapping_add(distance);
    #[cfg(target_arch = "x86_64")]
    if let Some(sse2) = simd.level().as_sse2() {
        x86::prefetch(sse2, address);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (simd, address);
}
