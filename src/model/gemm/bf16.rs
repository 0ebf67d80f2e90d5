//! The GEMM microkernel for operands that are rounded to bf16, on AVX-512 BF16.
//!
//! `vdpbf16ps` multiplies two pairs and adds both products to one sum. Any pairing along the depth
//! (the K dimension) will do, so index `k` is paired with `k + depth / 2`, which needs no shuffle.

use std::arch::x86_64::{
    __cpuid, __m512, __m512bh, _mm512_add_ps, _mm512_dpbf16_ps, _mm512_set1_ps,
};
use std::ops::Range;

use bytemuck::{Zeroable, cast};

use super::panels::{GROUP_LEN, Operand, PANEL_LEN, PanelPair, Panels, Sums};

const VECTORS: usize = PANEL_LEN / 16;

/// Proof that the processor has AVX-512 BF16.
#[derive(Clone, Copy, Debug)]
pub struct Kernel(());

impl Kernel {
    pub fn new() -> Option<Self> {
        let is_present =
            is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bf16");
        (is_present && crate::simd_level() == "avx512").then_some(Self(()))
    }

    /// Whether bf16 beats `f32`: it is twice as fast on AMD's cores, and half as fast on Intel's.
    pub fn is_faster(&self) -> bool {
        let vendor = __cpuid(0);
        cast::<_, [u8; 12]>([vendor.ebx, vendor.edx, vendor.ecx]) == *b"AuthenticAMD"
    }

    #[expect(unsafe_code, reason = "fearless_simd has no level with this instruction")]
    pub(super) fn add(self, sums: Sums<'_, '_>, panels: PanelPair<'_>) {
        // SAFETY: a `Kernel` exists only where the features that the function enables were found.
        unsafe { add(sums, panels) }
    }
}

#[target_feature(enable = "avx512f,avx512bf16")]
fn add(sums: Sums<'_, '_>, PanelPair { lefts, rights, group }: PanelPair<'_>) {
    let mut new = [[__m512::zeroed(); VECTORS]; GROUP_LEN];
    for (left, right) in lefts.iter().zip(rights) {
        let left: [__m512bh; VECTORS] = cast(*left);
        for (new, &pair) in new.iter_mut().zip(&right.0.as_chunks::<GROUP_LEN>().0[group]) {
            let right = cast(_mm512_set1_ps(pair));
            for (new, left) in new.iter_mut().zip(left) {
                *new = _mm512_dpbf16_ps(*new, left, right);
            }
        }
    }
    for (column, new) in sums.columns.iter_mut().zip(&new) {
        for (sum, &new) in
            column[sums.top..][..PANEL_LEN].as_chunks_mut::<16>().0.iter_mut().zip(new)
        {
            *sum = cast(_mm512_add_ps(cast(*sum), new));
        }
    }
}

/// Packs an operand into panels. Each `f32` lane of a line holds the bits of two bf16 values.
#[inline(always)]
pub(super) fn pack(operand: &Operand<'_>, depths: Range<usize>, panels: &mut Panels) {
    let lines = panels.lines;
    match operand {
        Operand::Rows(all) => {
            let mut pairs = vec![0.0; PANEL_LEN * lines];
            for (panel, rows) in all.chunks(PANEL_LEN).enumerate() {
                for (row, pairs) in rows.iter().zip(pairs.chunks_mut(lines)) {
                    let (first, second) = row[depths.clone()].split_at(lines);
                    pair_up(first, second, pairs);
                }
                panels.set_panel(panel, pairs.chunks(lines));
            }
        }
        Operand::Depths(all) => {
            let (firsts, seconds) = all[depths].split_at(lines);
            let mut pairs = vec![0.0; firsts[0].len()];
            for (line, first) in firsts.iter().enumerate() {
                pair_up(first, seconds.get(line).copied().unwrap_or_default(), &mut pairs);
                panels.set_line(line, &pairs);
            }
        }
    }
}

/// Rounds both slices to bf16 and packs them in pairs. A shorter `second` is padded with zeros.
#[inline(always)]
fn pair_up(first: &[f32], second: &[f32], pairs: &mut [f32]) {
    // Ties go away from zero, which is as good here as to even.
    let round = |value: f32| value.to_bits().wrapping_add(0x8000) & 0xFFFF_0000;
    for ((pair, &first), &second) in pairs.iter_mut().zip(first).zip(second) {
        *pair = f32::from_bits(round(first) | round(second) >> 16);
    }
    for (pair, &first) in pairs.iter_mut().zip(first).skip(second.len()) {
        *pair = f32::from_bits(round(first));
    }
}
