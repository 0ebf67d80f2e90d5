//! Int8 dot products for the integer product kernel: VNNI on AVX-512, `sdot` on NEON, else pairwise
//! multiply-adds.

use fearless_simd::prelude::*;
use fearless_simd::{i8x64, i16x32, i32x16, u8x64};

#[cfg(target_arch = "aarch64")]
use super::neon;
use super::pair_products;
#[cfg(target_arch = "x86_64")]
use super::x86;

pub(in crate::kernel) struct ByteDot<S> {
    simd: S,
    #[cfg(target_arch = "aarch64")]
    instruction: Option<neon::DotProduct>,
}

impl<S: Simd> ByteDot<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self {
            simd,
            #[cfg(target_arch = "aarch64")]
            instruction: neon::DotProduct::new(),
        }
    }

    /// Adds to each lane the products of its 16 `unsigned` bytes with the 16 `signed` ones. The
    /// former are below `bound`, and the lower that constant is, the fewer instructions it takes.
    #[inline(always)]
    pub fn add(
        &self,
        sums: i32x16<S>,
        unsigned: &[u8x64<S>; 4],
        bound: u32,
        signed: &[[i8; 4]; 4],
    ) -> i32x16<S> {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx512) = self.simd.level().as_avx512() {
            let mut sums = sums;
            for i in 0..4 {
                let (a, b) = (unsigned[i].into(), self.repeat(signed[i]).into());
                sums = x86::add_byte_products_512(avx512, sums.into(), a, b).simd_into(self.simd);
            }
            return sums;
        }
        if bound <= 128 {
            return self.add_seven_bits(sums, unsigned, bound, signed);
        }
        let (mut low, mut high) = (*unsigned, *unsigned);
        for i in 0..4 {
            (low[i], high[i]) = (unsigned[i] & 0xF, unsigned[i] >> 4);
        }
        let high = self.add_seven_bits(i32x16::splat(self.simd, 0), &high, 16, signed);
        self.add_seven_bits(sums, &low, 16, signed) + (high << 4)
    }

    /// The products of each lane's eight `unsigned` bytes, all below 32, with its `signed` ones.
    #[inline(always)]
    pub fn of_fp4(&self, unsigned: [u8x64<S>; 2], signed: [i8x64<S>; 2]) -> i32x16<S> {
        let (simd, zero) = (self.simd, i32x16::splat(self.simd, 0));
        #[cfg(target_arch = "x86_64")]
        if let Some(avx512) = simd.level().as_avx512() {
            let sums = x86::add_byte_products_512(
                avx512,
                zero.into(),
                unsigned[0].into(),
                signed[0].into(),
            );
            return x86::add_byte_products_512(avx512, sums, unsigned[1].into(), signed[1].into())
                .simd_into(simd);
        }
        #[cfg(target_arch = "aarch64")]
        if let Some(instruction) = self.instruction {
            let sums = instruction.add(zero, unsigned[0].bitcast(), signed[0]);
            return instruction.add(sums, unsigned[1].bitcast(), signed[1]);
        }
        let pairs = pair_products(simd, unsigned[0], signed[0])
            + pair_products(simd, unsigned[1], signed[1]);
        zero + simd.pairwise_widening_add_i16x32(pairs)
    }

    #[inline(always)]
    fn add_seven_bits(
        &self,
        mut sums: i32x16<S>,
        unsigned: &[u8x64<S>; 4],
        bound: u32,
        signed: &[[i8; 4]; 4],
    ) -> i32x16<S> {
        #[cfg(target_arch = "aarch64")]
        if let Some(instruction) = self.instruction {
            for i in 0..4 {
                sums = instruction.add(sums, unsigned[i].bitcast(), self.repeat(signed[i]));
            }
            return sums;
        }
        let mut pairs = [i16x32::splat(self.simd, 0); 4];
        for i in 0..4 {
            pairs[i] = pair_products(self.simd, unsigned[i], self.repeat(signed[i]));
        }
        // Eight such products fit 16 bits.
        if bound <= 32 {
            return sums
                + self
                    .simd
                    .pairwise_widening_add_i16x32((pairs[0] + pairs[1]) + (pairs[2] + pairs[3]));
        }
        for &pairs in &pairs {
            sums += self.simd.pairwise_widening_add_i16x32(pairs);
        }
        sums
    }

    #[inline(always)]
    fn repeat(&self, four: [i8; 4]) -> i8x64<S> {
        i32x16::splat(self.simd, bytemuck::cast(four)).bitcast()
    }
}
