//! Dot products. Lanes are fixed and multiply-adds are fused, so every level gives the same bits.

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x4, f32x16, i8x64, i32x16, u8x64, u16x32, u32x16};

use super::Backend;
use super::decode::e8m0_values;
use super::intrinsics::{add_byte_products, decode_fp4, prefetch};
use super::pack::table;
use crate::element::{E2M1, E8M0, Int8};

/// The MXFP4 elements in one vector of packed bytes: four blocks, eight to a 32-bit lane.
const GROUP: usize = 128;
const PREFETCH_DISTANCE: usize = 4096;

/// Added to twice an E2M1 value, it gives the unsigned byte that dot instructions want.
const OFFSET: i32 = 2 * E2M1::MAX.to_f32() as i32;

/// A vector, rearranged once to meet the packed nibbles of many MXFP4 rows.
pub(crate) enum Fp4Operand {
    Floats(Vec<FloatGroup>),
    Integers(Vec<IntegerGroup>),
}

/// For each of a lane's eight nibbles, the values that it meets.
#[repr(align(64))]
pub(crate) struct FloatGroup([[f32; 16]; 8]);

#[repr(align(64))]
pub(crate) struct IntegerGroup {
    /// The integers that meet the low nibbles, and those that meet the high ones.
    integers: [[i8; 64]; 2],
    /// Cancels what [`OFFSET`] adds to each lane.
    start: [i32; 16],
    /// From a lane's integer sum to its value, but for the weights' scale.
    units: [f32; 16],
}

impl Fp4Operand {
    pub fn from_floats(values: &[f32]) -> Self {
        let group = |values: &[f32]| {
            let at = |index| values.get(index).copied().unwrap_or(0.0);
            FloatGroup(std::array::from_fn(|nibble| {
                std::array::from_fn(|lane| at(8 * lane + nibble))
            }))
        };
        Self::Floats(values.chunks(GROUP).map(group).collect())
    }

    /// From the planes of an MXINT8 vector with blocks of 32.
    pub fn from_mxint8(elements: &[u8], scales: &[u8]) -> Self {
        let group = |(elements, scales): (&[u8], &[u8])| {
            let at = |index| elements.get(index).map_or(0, |&code: &u8| code as i8);
            let scale =
                |block| scales.get(block).map_or(0.0, |&code| E8M0::TYPE.value(u32::from(code)));
            let lane_sum = |lane| (0..8).map(|i| i32::from(at(8 * lane + i))).sum::<i32>();
            IntegerGroup {
                integers: [0, 1].map(|nibble| std::array::from_fn(|byte| at(2 * byte + nibble))),
                start: std::array::from_fn(|lane| -OFFSET * lane_sum(lane)),
                units: std::array::from_fn(|lane| {
                    (scale(lane / 4) * Int8::TYPE.epsilon() / 2.0) as f32
                }),
            }
        };
        Self::Integers(elements.chunks(GROUP).zip(scales.chunks(GROUP / 32)).map(group).collect())
    }
}

impl Backend {
    /// The dot product of `vector` with each row of an MXFP4 matrix that has blocks of 32.
    /// A NaN scale gives a result that is not finite.
    pub fn dot_fp4_rows(
        self,
        elements: &[u8],
        scales: &[u8],
        vector: &Fp4Operand,
        out: &mut [f32],
    ) {
        let rows = elements.chunks_exact(elements.len() / out.len());
        let rows = rows.zip(scales.chunks_exact(scales.len() / out.len())).zip(out);
        dispatch!(self.vector_level(), simd => {
            let unsigned = table(simd, std::array::from_fn(|code| {
                (2.0 * E2M1::TYPE.value(code as u32) + f64::from(OFFSET)) as u8
            }));
            for ((elements, scales), out) in rows {
                *out = match vector {
                    Fp4Operand::Floats(groups) => dot_row(simd, elements, scales, groups,
                        #[inline(always)] |packed, group| float_lanes(simd, packed, group)),
                    Fp4Operand::Integers(groups) => dot_row(simd, elements, scales, groups,
                        #[inline(always)] |packed, group| integer_lanes(simd, unsigned, packed, group)),
                };
            }
        });
    }

    /// The dot product of two runs, whose common length is a multiple of 16.
    pub fn dot(self, a: &[f32], b: &[f32]) -> f32 {
        let (a, b) = (a.as_chunks::<16>().0, b.as_chunks::<16>().0);
        let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<4>(), b.as_chunks::<4>());
        dispatch!(self.vector_level(), simd => {
            let mut sums = [f32x16::splat(simd, 0.0); 4];
            for (a, b) in a.iter().zip(b) {
                for i in 0..4 {
                    sums[i] = f32x16::load_array(simd, a[i]).mul_add_precise(b[i], sums[i]);
                }
            }
            for (&a, &b) in a_rest.iter().zip(b_rest) {
                sums[0] = f32x16::load_array(simd, a).mul_add_precise(b, sums[0]);
            }
            total((sums[0] + sums[1]) + (sums[2] + sums[3]))
        })
    }
}

/// Sums `lanes` of each group, under the group's four scales.
#[inline(always)]
fn dot_row<S: Simd, G>(
    simd: S,
    elements: &[u8],
    scales: &[u8],
    groups: &[G],
    lanes: impl Fn(u8x64<S>, &G) -> f32x16<S>,
) -> f32 {
    let (whole, rest) = elements.as_chunks::<{ GROUP / 2 }>();
    let (whole_scales, rest_scales) = scales.as_chunks::<4>();
    let mut sum = f32x16::splat(simd, 0.0);
    for ((packed, &scales), group) in whole.iter().zip(whole_scales).zip(groups) {
        prefetch(simd, packed, PREFETCH_DISTANCE);
        let lanes = lanes(u8x64::load_array_ref(simd, packed), group);
        sum = lanes.mul_add_precise(lane_scales(simd, scales), sum);
    }
    if let Some(group) = groups.get(whole.len()) {
        let (mut packed, mut scales) = ([[0; 16]; 4], [0; 4]);
        for (block, (&bytes, &scale)) in rest.as_chunks().0.iter().zip(rest_scales).enumerate() {
            (packed[block], scales[block]) = (bytes, scale);
        }
        let lanes = lanes(u8x64::load_array(simd, bytemuck::cast(packed)), group);
        sum = lanes.mul_add_precise(lane_scales(simd, scales), sum);
    }
    total(sum)
}

#[inline(always)]
fn lane_scales<S: Simd>(simd: S, scales: [u8; 4]) -> f32x16<S> {
    let shifts = u32x16::from_fn(simd, |lane| lane as u32 / 4 * 8);
    e8m0_values((u32x16::splat(simd, u32::from_le_bytes(scales)) >> shifts) & 0xFF)
}

#[inline(always)]
fn float_lanes<S: Simd>(simd: S, packed: u8x64<S>, group: &FloatGroup) -> f32x16<S> {
    let codes: u32x16<S> = packed.bitcast();
    let mut sums = [decode_fp4(simd, codes) * f32x16::load_array(simd, group.0[0]); 2];
    sums[1] = decode_fp4(simd, codes >> 4) * f32x16::load_array(simd, group.0[1]);
    for nibble in 2..8 {
        let weights = decode_fp4(simd, codes >> (4 * nibble as u32));
        sums[nibble % 2] = weights.mul_add_precise(group.0[nibble], sums[nibble % 2]);
    }
    sums[0] + sums[1]
}

#[inline(always)]
fn integer_lanes<S: Simd>(
    simd: S,
    unsigned: u8x64<S>,
    packed: u8x64<S>,
    group: &IntegerGroup,
) -> f32x16<S> {
    let high: u8x64<S> = (packed.bitcast::<u16x32<S>>() >> 4).bitcast();
    let mut sums = i32x16::load_array(simd, group.start);
    for (nibbles, integers) in [packed, high].into_iter().zip(&group.integers) {
        let weights = unsigned.swizzle_dyn_within_blocks(nibbles & 0xF);
        sums = add_byte_products(simd, sums, weights, i8x64::load_array_ref(simd, integers));
    }
    simd.cvt_f32_i32x16(sums) * f32x16::load_array(simd, group.units)
}

/// The sum of the lanes, in an order that does not depend on the level.
#[inline(always)]
fn total<S: Simd>(lanes: f32x16<S>) -> f32 {
    let (low, high) = lanes.split();
    let (low, high) = (low + high).split();
    let four: f32x4<S> = low + high;
    (four[0] + four[2]) + (four[1] + four[3])
}
