//! The versions for AVX-512 and AVX2.

use std::arch::x86_64::*;

use fearless_simd::kernel;

use crate::element::E2M1;

const FP4_VALUES: [f32; 16] = {
    let mut values = [0.0; 16];
    let mut code = 0;
    while let Some(number) = E2M1::from_bits(code) {
        values[code as usize] = number.to_f32();
        code += 1;
    }
    values
};

kernel! {
    #[inline(always)]
    pub fn prefetch(token: Sse2, address: *const i8) {
        _mm_prefetch::<_MM_HINT_T0>(address);
    }
}

kernel! {
    #[inline(always)]
    pub fn widen_f16_512(token: Avx512, bits: __m256i) -> __m512 {
        _mm512_cvtph_ps(bits)
    }
}

kernel! {
    #[inline(always)]
    pub fn widen_f16_256(token: Avx2, bits: __m128i) -> __m256 {
        _mm256_cvtph_ps(bits)
    }
}

kernel! {
    #[inline(always)]
    pub fn narrow_f16_512(token: Avx512, values: __m512) -> __m256i {
        _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values)
    }
}

kernel! {
    #[inline(always)]
    pub fn narrow_f16_256(token: Avx2, values: __m256) -> __m128i {
        _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values)
    }
}

kernel! {
    #[inline(always)]
    pub fn decode_fp4_512(token: Avx512, codes: __m512i) -> __m512 {
        _mm512_permutexvar_ps(codes, bytemuck::cast(FP4_VALUES))
    }
}

kernel! {
    #[inline(always)]
    pub fn decode_fp4_256(token: Avx2, codes: __m256i) -> __m256 {
        // The shifted code brings the sign, and cancels the index that is mixed in here.
        let table: [u32; 8] = std::array::from_fn(|i| FP4_VALUES[i].to_bits() ^ (i as u32) << 28);
        let magnitudes = _mm256_permutevar8x32_epi32(bytemuck::cast(table), codes);
        _mm256_castsi256_ps(_mm256_xor_si256(magnitudes, _mm256_slli_epi32::<28>(codes)))
    }
}

kernel! {
    #[inline(always)]
    pub fn add_byte_products_512(token: Avx512, sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
        _mm512_dpbusd_epi32(sums, a, b)
    }
}

kernel! {
    #[inline(always)]
    pub fn byte_products_256(token: Avx2, a: __m256i, b: __m256i) -> __m256i {
        _mm256_madd_epi16(_mm256_maddubs_epi16(a, b), _mm256_set1_epi16(1))
    }
}
