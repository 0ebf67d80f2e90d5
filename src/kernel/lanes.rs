//! SIMD loads and stores of 32 dense values (`f32`, `f16` or `bf16`) at a time.

use bytemuck::cast;
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u16x32, u32x16};
use half::{bf16, f16};

use super::LANES;
use super::intrinsics::{narrow_f16, widen_f16};
use crate::element::{Float, NumberType};

pub(super) const UPPER_HALF: u32 = 0xFFFF_0000;

/// 32 values, split so that each 32-bit lane stands for two neighbours. Rounding needs the whole
/// `f32`s; signs and exponents are handled in 16-bit lanes, at twice the rate.
#[derive(Clone, Copy)]
pub(super) struct Pairs<S: Simd> {
    /// The magnitudes at even positions.
    pub even: f32x16<S>,
    /// The magnitudes at odd positions.
    pub odd: f32x16<S>,
    /// The upper half of every value's bits, in order.
    pub upper: u16x32<S>,
}

impl<S: Simd> Pairs<S> {
    /// From the signed values at even and at odd positions.
    #[inline(always)]
    pub fn new(even: f32x16<S>, odd: f32x16<S>) -> Self {
        let upper = (even.to_bits() >> 16) | (odd.to_bits() & UPPER_HALF);
        Self { even: even.abs(), odd: odd.abs(), upper: upper.bitcast() }
    }

    /// With other magnitudes, and the same signs.
    #[inline(always)]
    pub fn with_magnitudes(self, even: f32x16<S>, odd: f32x16<S>) -> Self {
        Self { even, odd, upper: Self::new(even, odd).upper | (self.upper & 0x8000) }
    }
}

/// A float that the kernels read and write directly.
pub(super) trait Lanes: Float {
    /// The type, if it has 16 bits.
    const HALF: Option<NumberType>;

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> Pairs<S> {
        let (low, high) = Self::in_order(simd, values);
        let (even, odd) = low.deinterleave(high);
        Pairs::new(even, odd)
    }

    /// The first 16 values, and the last.
    fn in_order<S: Simd>(simd: S, values: &[Self; LANES]) -> (f32x16<S>, f32x16<S>);

    /// Stores values that are in order, rounding with ties to even.
    fn store<S: Simd>(simd: S, low: f32x16<S>, high: f32x16<S>, values: &mut [Self; LANES]);

    /// [`Self::store`] for values that the type holds.
    #[inline(always)]
    fn store_exact<S: Simd>(simd: S, low: f32x16<S>, high: f32x16<S>, values: &mut [Self; LANES]) {
        Self::store(simd, low, high, values);
    }

    /// Raises the running maximum of each position's magnitude, which starts from zeros.
    #[inline(always)]
    fn raise<S: Simd>(keys: &mut [u32x16<S>; 2], values: &[Self; LANES]) {
        keys[0] = Self::larger(keys[0], Self::keys(keys[0].simd, values));
    }

    /// The `f32` bits of those maxima: at the even positions, and at the odd.
    #[inline(always)]
    fn raised<S: Simd>([keys, _]: [u32x16<S>; 2]) -> [u32x16<S>; 2] {
        [
            Self::magnitudes(keys.simd, keys & !UPPER_HALF),
            Self::magnitudes(keys.simd, keys & UPPER_HALF),
        ]
    }

    /// Eight keys for each 16 values, which [`Self::larger`] orders by magnitude, with NaN on top.
    #[inline(always)]
    fn keys<S: Simd>(simd: S, values: &[Self; LANES]) -> u32x16<S> {
        (u16x32::from_slice(simd, bytemuck::cast_slice(values)) & 0x7FFF).bitcast()
    }

    #[inline(always)]
    fn larger<S: Simd>(a: u32x16<S>, b: u32x16<S>) -> u32x16<S> {
        a.bitcast::<u16x32<S>>().max(b.bitcast::<u16x32<S>>()).bitcast()
    }

    /// The `f32` bits of the largest magnitude behind each key.
    fn magnitudes<S: Simd>(simd: S, keys: u32x16<S>) -> u32x16<S>;
}

impl Lanes for bf16 {
    const HALF: Option<NumberType> = Some(NumberType::BF16);

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> Pairs<S> {
        let upper = u16x32::load_array(simd, cast(*values));
        let words: u32x16<S> = (upper & 0x7FFF).bitcast();
        Pairs { even: (words << 16).bitcast(), odd: (words & UPPER_HALF).bitcast(), upper }
    }

    #[inline(always)]
    fn in_order<S: Simd>(simd: S, values: &[Self; LANES]) -> (f32x16<S>, f32x16<S>) {
        let (low, high) = u16x32::load_array(simd, cast(*values)).widen();
        ((low << 16).bitcast(), (high << 16).bitcast())
    }

    #[inline(always)]
    fn store<S: Simd>(_: S, low: f32x16<S>, high: f32x16<S>, values: &mut [Self; LANES]) {
        let (dropped, kept) = low.bitcast::<u16x32<S>>().deinterleave(high.bitcast::<u16x32<S>>());
        let rounded = (dropped | (kept & 1)).simd_gt(0x8000).select(kept + 1, kept);
        *values = cast(*rounded);
    }

    #[inline(always)]
    fn store_exact<S: Simd>(_: S, low: f32x16<S>, high: f32x16<S>, values: &mut [Self; LANES]) {
        *values = cast(*(low.to_bits() >> 16).relaxed_narrow(high.to_bits() >> 16));
    }

    #[inline(always)]
    fn magnitudes<S: Simd>(_: S, keys: u32x16<S>) -> u32x16<S> {
        Self::larger(keys << 16, keys & UPPER_HALF)
    }
}

impl Lanes for f16 {
    const HALF: Option<NumberType> = Some(NumberType::F16);

    #[inline(always)]
    fn in_order<S: Simd>(simd: S, values: &[Self; LANES]) -> (f32x16<S>, f32x16<S>) {
        let (low, high) = u16x32::load_array(simd, cast(*values)).split();
        (widen_f16(simd, low), widen_f16(simd, high))
    }

    #[inline(always)]
    fn store<S: Simd>(simd: S, low: f32x16<S>, high: f32x16<S>, values: &mut [Self; LANES]) {
        *values = cast([*narrow_f16(simd, low), *narrow_f16(simd, high)]);
    }

    #[inline(always)]
    fn magnitudes<S: Simd>(simd: S, keys: u32x16<S>) -> u32x16<S> {
        let (low, high) = Self::larger(keys >> 16, keys & 0xFFFF).split();
        widen_f16(simd, low.relaxed_narrow(high)).to_bits()
    }
}

impl Lanes for f32 {
    const HALF: Option<NumberType> = None;

    #[inline(always)]
    fn in_order<S: Simd>(simd: S, values: &[Self; LANES]) -> (f32x16<S>, f32x16<S>) {
        let (low, high) = values.split_at(LANES / 2);
        (f32x16::from_slice(simd, low), f32x16::from_slice(simd, high))
    }

    #[inline(always)]
    fn store<S: Simd>(_: S, low: f32x16<S>, high: f32x16<S>, values: &mut [Self; LANES]) {
        *values = cast([*low, *high]);
    }

    #[inline(always)]
    fn keys<S: Simd>(simd: S, values: &[Self; LANES]) -> u32x16<S> {
        let (low, high) = Self::in_order(simd, values);
        let (low, high) = (low.abs().to_bits().split(), high.abs().to_bits().split());
        low.0.combine(high.0).max(low.1.combine(high.1))
    }

    #[inline(always)]
    fn larger<S: Simd>(a: u32x16<S>, b: u32x16<S>) -> u32x16<S> {
        a.max(b)
    }

    #[inline(always)]
    fn raise<S: Simd>(keys: &mut [u32x16<S>; 2], values: &[Self; LANES]) {
        let (low, high) = Self::in_order(keys[0].simd, values);
        *keys = [keys[0].max(low.abs().to_bits()), keys[1].max(high.abs().to_bits())];
    }

    #[inline(always)]
    fn raised<S: Simd>([low, high]: [u32x16<S>; 2]) -> [u32x16<S>; 2] {
        low.deinterleave(high).into()
    }

    #[inline(always)]
    fn magnitudes<S: Simd>(_: S, keys: u32x16<S>) -> u32x16<S> {
        keys
    }
}
