//! Safe wrappers of the AVX-512, AVX2 and prefetch intrinsics that the parent module dispatches to.

use std::arch::x86_64::*;

use fearless_simd::kernel;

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
    pub fn add_byte_products_512(token: Avx512, sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
        _mm512_dpbusd_epi32(sums, a, b)
    }
}

kernel! {
    #[inline(always)]
    pub fn pair_products_256(token: Avx2, a: __m256i, b: __m256i) -> __m256i {
        _mm256_maddubs_epi16(a, b)
    }
}

kernel! {
    #[inline(always)]
    pub fn look_up_words_512(token: Avx512, table: __m512, indices: __m512i) -> __m512 {
        _mm512_permutexvar_ps(indices, table)
    }
}

kernel! {
    #[inline(always)]
    pub fn prefetch_far(token: Sse2, address: *const i8) {
        _mm_prefetch::<_MM_HINT_T1>(address);
    }
}

kernel! {
    #[inline(always)]
    pub fn transpose_256(token: Avx2, rows: &[__m256i; 8]) -> [__m256i; 8] {
        let mut columns = *rows;
        for side in 0..2 {
            let mut r = [rows[0]; 4];
            for i in 0..4 {
                r[i] = match side {
                    0 => _mm256_permute2x128_si256::<0x20>(rows[i], rows[i + 4]),
                    _ => _mm256_permute2x128_si256::<0x31>(rows[i], rows[i + 4]),
                };
            }
            let low = [_mm256_unpacklo_epi32(r[0], r[1]), _mm256_unpacklo_epi32(r[2], r[3])];
            let high = [_mm256_unpackhi_epi32(r[0], r[1]), _mm256_unpackhi_epi32(r[2], r[3])];
            columns[4 * side] = _mm256_unpacklo_epi64(low[0], low[1]);
            columns[4 * side + 1] = _mm256_unpackhi_epi64(low[0], low[1]);
            columns[4 * side + 2] = _mm256_unpacklo_epi64(high[0], high[1]);
            columns[4 * side + 3] = _mm256_unpackhi_epi64(high[0], high[1]);
        }
        columns
    }
}

kernel! {
    #[inline(always)]
    pub fn multishift_512(token: Avx512, shifts: __m512i, groups: __m512i) -> __m512i {
        _mm512_multishift_epi64_epi8(shifts, groups)
    }
}

kernel! {
    #[inline(always)]
    pub fn pair_products_512(token: Avx512, a: __m512i, b: __m512i) -> __m512i {
        _mm512_maddubs_epi16(a, b)
    }
}

kernel! {
    #[inline(always)]
    pub fn multiply_high_rounded_512(token: Avx512, a: __m512i, b: __m512i) -> __m512i {
        _mm512_mulhrs_epi16(a, b)
    }
}

kernel! {
    #[inline(always)]
    pub fn multiply_high_rounded_256(token: Avx2, a: __m256i, b: __m256i) -> __m256i {
        _mm256_mulhrs_epi16(a, b)
    }
}

kernel! {
    #[inline(always)]
    pub fn splat_halves_512(token: Avx512, words: i64) -> __m512i {
        let halves = _mm512_setr_epi32(0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1);
        _mm512_permutexvar_epi32(halves, _mm512_set1_epi64(words))
    }
}

kernel! {
    #[inline(always)]
    pub fn neighbours_256(token: Avx2, round: u32, two: [__m256; 2]) -> [__m256; 2] {
        let [a, b] = two;
        match round {
            2 => [_mm256_permute2f128_ps::<0x20>(a, b), _mm256_permute2f128_ps::<0x31>(a, b)],
            _ => [_mm256_shuffle_ps::<0x88>(a, b), _mm256_shuffle_ps::<0xDD>(a, b)],
        }
    }
}

kernel! {
    #[inline(always)]
    pub fn transpose_512(token: Avx512, rows: &[__m512i; 16]) -> [__m512i; 16] {
        let mut fours = *rows;
        for (r, four) in rows.as_chunks::<4>().0.iter().zip(fours.as_chunks_mut::<4>().0) {
            let low = [_mm512_unpacklo_epi32(r[0], r[1]), _mm512_unpacklo_epi32(r[2], r[3])];
            let high = [_mm512_unpackhi_epi32(r[0], r[1]), _mm512_unpackhi_epi32(r[2], r[3])];
            four[0] = _mm512_unpacklo_epi64(low[0], low[1]);
            four[1] = _mm512_unpackhi_epi64(low[0], low[1]);
            four[2] = _mm512_unpacklo_epi64(high[0], high[1]);
            four[3] = _mm512_unpackhi_epi64(high[0], high[1]);
        }
        let mut columns = fours;
        for i in 0..4 {
            let r = [fours[i], fours[i + 4], fours[i + 8], fours[i + 12]];
            let low =
                [_mm512_shuffle_i32x4::<0x44>(r[0], r[1]), _mm512_shuffle_i32x4::<0x44>(r[2], r[3])];
            let high =
                [_mm512_shuffle_i32x4::<0xEE>(r[0], r[1]), _mm512_shuffle_i32x4::<0xEE>(r[2], r[3])];
            columns[i] = _mm512_shuffle_i32x4::<0x88>(low[0], low[1]);
            columns[i + 4] = _mm512_shuffle_i32x4::<0xDD>(low[0], low[1]);
            columns[i + 8] = _mm512_shuffle_i32x4::<0x88>(high[0], high[1]);
            columns[i + 12] = _mm512_shuffle_i32x4::<0xDD>(high[0], high[1]);
        }
        columns
    }
}

kernel! {
    #[inline(always)]
    pub fn look_up_halves_512(token: Avx512, table: __m512i, indices: __m512i) -> __m512i {
        _mm512_permutexvar_epi16(indices, table)
    }
}
