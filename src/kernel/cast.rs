//! SIMD casts between dense floats and unscaled codes (FP8, FP6, FP4, E8M0), one to a byte, for
//! [`crate::cast`].

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16, u8x64, u16x32, u32x16};

use super::decode::float_scales;
use super::encode::{F32_EXPONENT, Grid, in_both_halves};
use super::intrinsics::{prefetch, widen_f16};
use super::lanes::{Lanes, UPPER_HALF};
use super::pack::{swap_sign_convention, table};
use super::{Backend, LANES, with_lanes};
use crate::element::{Float, FloatSlice, FloatSliceMut, NumberType, Sign, Specials};

const PREFETCH_DISTANCE: usize = 4096;

impl Backend {
    /// The nearest codes, with ties to even, saturating.
    pub fn encode(self, ty: NumberType, values: FloatSlice<'_>, codes: &mut [u8]) {
        with_lanes!(
            self.level,
            FloatSlice(values),
            level => encode_run(level, ty, values, codes),
            encode_scalar(ty, values, codes)
        );
    }

    /// The values of codes, whose bits above the type's width are ignored.
    pub fn decode(self, ty: NumberType, codes: &[u8], values: FloatSliceMut<'_>) {
        with_lanes!(
            self.level,
            FloatSliceMut(values),
            level => decode_run(level, ty, codes, values),
            decode_scalar(ty, codes, values)
        );
    }
}

fn encode_scalar<T: Float>(ty: NumberType, values: &[T], codes: &mut [u8]) {
    for (code, value) in codes.iter_mut().zip(values) {
        *code = ty.nearest(value.widen()) as u8;
    }
}

fn decode_scalar<T: Float>(ty: NumberType, codes: &[u8], values: &mut [T]) {
    for (value, &code) in values.iter_mut().zip(codes) {
        *value = T::narrow(ty.value(u32::from(code) % (1 << ty.bits())));
    }
}

fn encode_run<T: Lanes>(level: Level, ty: NumberType, values: &[T], codes: &mut [u8]) {
    let (values, rest) = values.as_chunks::<{ 2 * LANES }>();
    let (codes, rest_codes) = codes.as_chunks_mut::<{ 2 * LANES }>();
    encode_scalar(ty, rest, rest_codes);
    dispatch!(level, simd => {
        let encoder = VectorEncoder::new(simd, ty);
        for (values, codes) in values.iter().zip(codes) {
            for line in (0..size_of_val(values)).step_by(64) {
                prefetch(simd, values, PREFETCH_DISTANCE + line);
            }
            let (two, _) = values.as_chunks();
            let bytes = encoder.encode(&two[0]).relaxed_narrow(encoder.encode(&two[1]));
            match ty.sign {
                Sign::TwosComplement => swap_sign_convention(simd, bytes).store_array(codes),
                _ => bytes.store_array(codes),
            }
        }
    });
}

struct VectorEncoder<S: Simd> {
    simd: S,
    grid: Grid<S>,
    ty: NumberType,
    /// The code that must lose its sign, or one that never occurs.
    absent_zero: u16,
    nan: u16,
    /// The sign bit, if NaN has one.
    nan_sign: u16,
}

impl<S: Simd> VectorEncoder<S> {
    #[inline(always)]
    fn new(simd: S, ty: NumberType) -> Self {
        let nan = ty.nan_code(false) as u16;
        Self {
            simd,
            grid: Grid::new(simd, if ty.has_zero() { ty } else { NumberType::E5M2 }),
            ty,
            absent_zero: if ty.specials == Specials::NegativeZeroNan { nan } else { u16::MAX },
            nan,
            nan_sign: ty.nan_code(true) as u16 ^ nan,
        }
    }

    #[inline(always)]
    fn encode<T: Lanes>(&self, values: &[T; LANES]) -> u16x32<S> {
        let (simd, grid) = (self.simd, &self.grid);
        let values = T::load(simd, values);
        let (even, odd) = (values.even.to_bits(), values.odd.to_bits());
        // The sum reaches the sign bit exactly when the bits exceed those of infinity.
        let nan = join_upper_halves(
            even + (0x7FFF_FFFF - F32_EXPONENT),
            odd + (0x7FFF_FFFF - F32_EXPONENT),
        );
        let nan = nan.simd_ge(0x8000);
        let finite = values.with_magnitudes(grid.saturate(values.even), grid.saturate(values.odd));
        if !self.ty.is_signed() {
            let negative = join_upper_halves(even + 0x7FFF_FFFF, odd + 0x7FFF_FFFF) & values.upper;
            let codes = match self.ty.has_zero() {
                true => grid.magnitudes(finite, in_both_halves(grid.min_normal)),
                false => join_upper_halves(e8m0_code(even), e8m0_code(odd)),
            };
            return (nan | negative.simd_ge(0x8000)).select(u16x32::splat(simd, self.nan), codes);
        }
        let codes = grid.encode(finite, in_both_halves(grid.min_normal));
        let nans = (codes & self.nan_sign) | self.nan;
        nan.select(nans, codes.simd_eq(self.absent_zero).select(u16x32::splat(simd, 0), codes))
    }
}

#[inline(always)]
fn join_upper_halves<S: Simd>(even: u32x16<S>, odd: u32x16<S>) -> u16x32<S> {
    ((even >> 16) | (odd & UPPER_HALF)).bitcast()
}

/// The nearest power of two, in the upper half of each lane.
#[inline(always)]
fn e8m0_code<S: Simd>(magnitude: u32x16<S>) -> u32x16<S> {
    // Code 0 is a subnormal `f32`, so its upper tie lies at 3/4 of the first binade, not at 1/2.
    let lowest = magnitude.simd_lt(0x60_0000).select(u32x16::splat(magnitude.simd, 0), magnitude);
    ((lowest + 0x40_0000) >> 23).min(254) << 16
}

fn decode_run<T: Lanes>(level: Level, ty: NumberType, codes: &[u8], values: &mut [T]) {
    let (codes, rest_codes) = codes.as_chunks::<{ 2 * LANES }>();
    let (values, rest) = values.as_chunks_mut::<{ 2 * LANES }>();
    decode_scalar(ty, rest_codes, rest);
    dispatch!(level, simd => {
        let decoder = VectorDecoder::new(simd, ty);
        for (codes, values) in codes.iter().zip(values) {
            prefetch(simd, codes, PREFETCH_DISTANCE);
            for line in (0..size_of_val(values)).step_by(64) {
                prefetch(simd, values, PREFETCH_DISTANCE + line);
            }
            let (low, high) = u8x64::load_array_ref(simd, codes).widen();
            let (two, _) = values.as_chunks_mut();
            decoder.decode(low, &mut two[0]);
            decoder.decode(high, &mut two[1]);
        }
    });
}

/// Decodes through `f16` bits, which hold every value of the signed float types.
struct VectorDecoder<S: Simd> {
    simd: S,
    ty: NumberType,
    sign_shift: u32,
    magnitude_mask: u16,
    mantissa_shift: u32,
    rebias: u16,
    /// The low and the high byte of the 16 smallest magnitudes, which include all subnormals.
    smallest: [u8x64<S>; 2],
    max_code: u16,
    infinity: u16,
    nan: u16,
}

impl<S: Simd> VectorDecoder<S> {
    #[inline(always)]
    fn new(simd: S, ty: NumberType) -> Self {
        let half = NumberType::F16;
        let magnitude_mask = (1 << ty.magnitude_bits()) - 1;
        let smallest: [_; 16] =
            std::array::from_fn(|code| half.nearest(ty.value(code as u32 & magnitude_mask)));
        Self {
            simd,
            ty,
            sign_shift: half.bits() - ty.bits(),
            magnitude_mask: magnitude_mask as u16,
            mantissa_shift: half.mantissa_bits() - ty.mantissa_bits(),
            rebias: ((half.bias() - ty.bias()) << half.mantissa_bits()) as u16,
            smallest: [0, 8].map(|shift| table(simd, smallest.map(|bits| (bits >> shift) as u8))),
            max_code: ty.max_code() as u16,
            infinity: if ty.has_infinity() { ty.max_code() as u16 + 1 } else { u16::MAX },
            nan: if ty.has_nan() { ty.nan_code(false) as u16 } else { u16::MAX },
        }
    }

    #[inline(always)]
    fn decode<T: Lanes>(&self, codes: u16x32<S>, values: &mut [T; LANES]) {
        let simd = self.simd;
        let (low, high) = match self.ty.sign {
            Sign::Bit => {
                let bits = self.f16_bits(codes);
                if let FloatSliceMut::F16(values) = T::erase_mut(values) {
                    return bits.store_slice(bytemuck::cast_slice_mut(values));
                }
                let (low, high) = bits.split();
                (widen_f16(simd, low), widen_f16(simd, high))
            }
            Sign::TwosComplement => {
                let (low, high) = ((codes << 8).cast_signed() >> 8).widen();
                let step = const { NumberType::INT8.epsilon() as f32 };
                (simd.cvt_f32_i32x16(low) * step, simd.cvt_f32_i32x16(high) * step)
            }
            Sign::Unsigned if self.ty.has_zero() => {
                let (low, high) = codes.widen();
                let (low, high) = (float_scales(self.ty, low), float_scales(self.ty, high));
                let nan = f32x16::splat(simd, f32::NAN);
                (
                    low.simd_eq(f32::INFINITY).select(nan, low),
                    high.simd_eq(f32::INFINITY).select(nan, high),
                )
            }
            Sign::Unsigned => {
                let nan = u16x32::splat(simd, (f32::NAN.to_bits() >> 16) as u16);
                let upper = codes.simd_eq(self.nan).select(nan, (codes << 7).max(0x40));
                let (low, high) = upper.widen();
                ((low << 16).bitcast(), (high << 16).bitcast())
            }
        };
        T::store(simd, low, high, values);
    }

    #[inline(always)]
    fn f16_bits(&self, codes: u16x32<S>) -> u16x32<S> {
        let splat = |bits: half::f16| u16x32::splat(self.simd, bits.to_bits());
        let magnitude = codes & self.magnitude_mask;
        let index: u8x64<S> = (magnitude & 0xF).bitcast();
        let low: u16x32<S> = self.smallest[0].swizzle_dyn_within_blocks(index).bitcast();
        let high: u16x32<S> = self.smallest[1].swizzle_dyn_within_blocks(index).bitcast();
        let normal = (magnitude << self.mantissa_shift) + self.rebias;
        let bits = magnitude.simd_lt(16).select(low | (high << 8), normal);
        let nan = magnitude.simd_gt(self.max_code) | codes.simd_eq(self.nan);
        let bits = nan.select(splat(half::f16::NAN), bits);
        let bits = magnitude.simd_eq(self.infinity).select(splat(half::f16::INFINITY), bits);
        bits | ((codes << self.sign_shift) & 0x8000)
    }
}
