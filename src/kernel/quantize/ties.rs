//! The NVFP4 kernel's fast path: rounding `f16` and `bf16` by a table of thresholds, undivided.
//!
//! A tensor has fewer than 256 scales. Under each, the code of a magnitude is the number of E2M1's seven
//! ties that it passes, and the bits of magnitudes are in the order of their values.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i16x32, u8x16, u8x32, u8x64, u16x32, u32x16};

use crate::element::{E2M1, NumberType};
use crate::kernel::LANES;
use crate::kernel::decode::float_scales;
use crate::kernel::lanes::Lanes;

const SCALES: usize = 256;

/// For each scale and code, the bits of the largest magnitude that has that code.
pub(super) struct Ties([[u16; 8]; SCALES]);

impl Ties {
    #[inline(always)]
    pub fn new<S: Simd, T: Lanes>(simd: S, scale_type: NumberType, global_scale: f32) -> Self {
        let tie = |code: usize| {
            (E2M1::TYPE.value(code as u32) + E2M1::TYPE.value(code as u32 + 1)) as f32 / 2.0
        };
        let in_order = f32x16::from_fn(simd, |lane| tie(lane % 8));
        let (even_ties, odd_ties) = in_order.deinterleave(in_order);
        let mut table = [[0; 8]; SCALES];
        let used = &mut table[..1 << scale_type.magnitude_bits()];
        for (index, rows) in used.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            let scales = u32x16::from_fn(simd, |pair| pair as u32 / 4) + 4 * index as u32;
            let multipliers = float_scales(scale_type, scales) * global_scale;
            let (low, high) = (even_ties * multipliers).interleave(odd_ties * multipliers);
            // Only the nearest value can fall on either side. Ties go up from odd codes.
            let mut nearest = [T::default(); LANES];
            T::store(simd, low, high, &mut nearest);
            let values = T::load(simd, &nearest);
            let zero = u32x16::splat(simd, 0);
            let passes = (values.even / multipliers).simd_gt(even_ties).select(zero + 1, zero)
                | (values.odd / multipliers).simd_ge(odd_ties).select(zero + (1 << 16), zero);
            let largest = u16x32::from_slice(simd, bytemuck::cast_slice(&nearest))
                - passes.bitcast::<u16x32<S>>();
            largest.store_slice(rows.as_flattened_mut());
        }
        Self(table)
    }

    /// The codes of the magnitudes of two blocks, by bisection.
    #[inline(always)]
    pub fn count_below<S: Simd>(&self, magnitudes: u16x32<S>, scales: [u32; 2]) -> u16x32<S> {
        let simd = magnitudes.simd;
        let low = u8x32::block_splat(u8x16::load_array(
            simd,
            bytemuck::cast(self.0[scales[0] as usize % SCALES]),
        ));
        let high = u8x32::block_splat(u8x16::load_array(
            simd,
            bytemuck::cast(self.0[scales[1] as usize % SCALES]),
        ));
        let rows: u8x64<S> = low.combine(high);
        // Each lane has the places of both bytes of the entry that it is to meet next.
        const ENTRY: u16 = 0x0202;
        let mut places = u16x32::splat(simd, 0x0100 + 3 * ENTRY);
        for step in [2, 1] {
            let largest: i16x32<S> =
                rows.swizzle_dyn_within_blocks(places.bitcast::<u8x64<S>>()).bitcast();
            let above = ((largest - magnitudes.cast_signed()) >> 15).cast_unsigned();
            places = places - step * ENTRY + (above & (2 * step * ENTRY));
        }
        let largest: i16x32<S> =
            rows.swizzle_dyn_within_blocks(places.bitcast::<u8x64<S>>()).bitcast();
        (places >> 9) + ((largest - magnitudes.cast_signed()).cast_unsigned() >> 15)
    }
}
