//! Dequantizing to `f16` and `bf16` in 16-bit lanes, without the way through `f32` and back.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u8x16, u8x32, u8x64, u16x32, u32x16};

use crate::block::{BlockFormat, TensorFactor};
use crate::element::{NumberType, exponent_of};
use crate::kernel::LANES;
use crate::kernel::decode::multipliers;
use crate::kernel::fold::PerBlock;
use crate::kernel::lanes::Lanes;
use crate::kernel::pack::table;

const EVERY_CODE: [u8; 8] = 0xFEDC_BA98_7654_3210_u64.to_le_bytes();

/// FP4's 16 values under every scale, as their low and their high bytes.
pub(super) struct Fp4Tables([[[u8; 16]; 2]; 256]);

impl Fp4Tables {
    #[inline(always)]
    pub fn new<S: Simd, T: Lanes>(
        simd: S,
        format: BlockFormat,
        global_scale: TensorFactor,
    ) -> Self {
        let elements = f32x16::from_fn(simd, |code| NumberType::E2M1.value(code as u32) as f32);
        let mut tables = [[[0; 16]; 2]; 256];
        for (index, sixteen) in tables.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let scales = u32x16::from_fn(simd, |lane| lane as u32) + 16 * index as u32;
            let factors: f32x16<S> = multipliers(format, scales, global_scale, 1.0).bitcast();
            for (pair, two) in sixteen.as_chunks_mut::<2>().0.iter_mut().enumerate() {
                let (first, second) = (factors[2 * pair], factors[2 * pair + 1]);
                let mut values = [T::default(); LANES];
                if first.is_finite() && second.is_finite() {
                    T::store(simd, elements * first, elements * second, &mut values);
                } else {
                    let scales = [0, 1].map(|side| scales[2 * pair + side] as u8);
                    let sixteens = BlockFormat { len: 16, ..format };
                    sixteens.dequantize(
                        [EVERY_CODE; 2].as_flattened(),
                        &scales,
                        global_scale,
                        &mut values,
                    );
                }
                let bytes = u8x64::from_slice(simd, bytemuck::cast_slice(&values));
                let (low, high) = bytes.deinterleave(bytes);
                let [low, high]: [[[u8; 16]; 4]; 2] = bytemuck::cast([*low, *high]);
                *two = [[low[0], high[0]], [low[1], high[1]]];
            }
        }
        Self(tables)
    }

    /// The bits of 64 codes, with a scale for each 16.
    #[inline(always)]
    pub fn decode<S: Simd>(&self, codes: u8x64<S>, scales: [u8; 4]) -> [u16x32<S>; 2] {
        let simd = codes.simd;
        let mut bytes = [codes & 0xF; 2];
        for (side, bytes) in bytes.iter_mut().enumerate() {
            let mut tables = [u8x16::splat(simd, 0); 4];
            for (table, scale) in tables.iter_mut().zip(scales) {
                *table = u8x16::load_array_ref(simd, &self.0[usize::from(scale)][side]);
            }
            let halves: [u8x32<S>; 2] =
                [tables[0].combine(tables[1]), tables[2].combine(tables[3])];
            *bytes = halves[0].combine(halves[1]).swizzle_dyn_within_blocks(*bytes);
        }
        let (low, high) = bytes[0].interleave(bytes[1]);
        [low.bitcast(), high.bitcast()]
    }
}

/// Decodes float elements under powers of two, by adding to their exponent fields.
pub(super) struct ExponentAdder<S: Simd> {
    element: NumberType,
    half: NumberType,
    /// For the 16 smallest magnitudes, and so for all, what makes them normal numbers in a type
    /// whose exponent reaches further down.
    normalizers: u8x64<S>,
}

impl<S: Simd> ExponentAdder<S> {
    #[inline(always)]
    pub fn new(simd: S, element: NumberType, half: NumberType) -> Self {
        let bits = element.mantissa_bits();
        let normalizer = |code: usize| match code.checked_ilog2() {
            Some(top) if top < bits => {
                (top << bits) + ((code as u32) << (bits - top)) - code as u32
            }
            Some(_) => bits << bits,
            None => 0,
        };
        Self {
            element,
            half,
            normalizers: table(simd, std::array::from_fn(|code| normalizer(code) as u8)),
        }
    }

    /// What [`Self::decode`] takes for these scale codes, unless a result could be subnormal or
    /// infinite.
    #[inline(always)]
    pub fn addends(&self, scales: PerBlock<S>) -> Option<PerBlock<S>> {
        let one = NumberType::E8M0.bias();
        let lowest = (one + self.half.min_exponent() - exponent_of(self.element.value(1))) as u32;
        let highest = (one + self.half.max_exponent() - self.element.max_exponent()) as u32;
        let [low, high] = scales;
        let fits = (low.min(high).simd_ge(lowest) & low.max(high).simd_le(highest)).all_true();
        let in_both_halves = 0x0001_0001 << self.half.mantissa_bits();
        fits.then_some([(low - lowest) * in_both_halves, (high - lowest) * in_both_halves])
    }

    /// The bits of 64 finite codes.
    #[inline(always)]
    pub fn decode(&self, codes: u8x64<S>, addends: [u32x16<S>; 2]) -> [u16x32<S>; 2] {
        let magnitudes = codes & ((1_u32 << self.element.magnitude_bits()) - 1) as u8;
        let normal = magnitudes + self.normalizers.swizzle_dyn_within_blocks(magnitudes.min(15));
        let signs = (codes.bitcast::<u16x32<S>>() << (8 - self.element.bits())) & 0x8080;
        let (low, high) = normal.interleave(signs.bitcast::<u8x64<S>>());
        let mut both: [u16x32<S>; 2] = [low.bitcast(), high.bitcast()];
        for (bits, addend) in both.iter_mut().zip(addends) {
            let fields = *bits << (self.half.mantissa_bits() - self.element.mantissa_bits());
            let scaled = fields.simd_eq(0).select(fields, fields + addend.bitcast::<u16x32<S>>());
            *bits = scaled | (*bits & 0x8000);
        }
        both
    }
}
