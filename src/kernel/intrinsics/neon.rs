//! NEON's `sdot` instruction, for the int8 dot products of `byte_dot.rs`.

use std::arch::aarch64::{int8x16_t, int32x4_t};

use bytemuck::cast;
use fearless_simd::prelude::*;
use fearless_simd::{i8x64, i32x16};

/// Proof that the processor has `sdot`.
#[derive(Clone, Copy)]
pub(super) struct DotProduct(());

impl DotProduct {
    pub fn new() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }

    /// Adds the products of each four neighbouring bytes to a lane of `sums`.
    #[expect(unsafe_code, reason = "the intrinsic is not stable")]
    #[inline(always)]
    pub fn add<S: Simd>(self, sums: i32x16<S>, a: i8x64<S>, b: i8x64<S>) -> i32x16<S> {
        let mut parts: [int32x4_t; 4] = cast(*sums);
        let (a, b): ([int8x16_t; 4], [int8x16_t; 4]) = (cast(*a), cast(*b));
        for i in 0..4 {
            // SAFETY: `self` exists only where the instruction does, and it touches only registers.
            unsafe {
                std::arch::asm!(
                    ".arch_extension dotprod",
                    "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
                    inout(vreg) parts[i], in(vreg) a[i], in(vreg) b[i],
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
        }
        i32x16::load_array(sums.simd, cast(parts))
    }
}
