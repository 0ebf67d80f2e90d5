//! The dense float types (`f64`, `f32`, `f16`, `bf16`) that are quantized from and dequantized to.

use core::fmt::Debug;

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{NumberType, Overflow, Rounding};

/// `f32`, `f64`, [`struct@f16`] or [`struct@bf16`]: the types of dense data. Sealed.
pub trait Float: Sealed + Pod + Default + PartialOrd + Debug + Send + Sync {}

/// A slice of any [`Float`]. Behind it, the kernels are compiled once rather than per caller.
#[derive(Clone, Copy, Debug)]
pub enum FloatSlice<'a> {
    F64(&'a [f64]),
    F32(&'a [f32]),
    F16(&'a [f16]),
    Bf16(&'a [bf16]),
}

/// The mutable counterpart of [`FloatSlice`].
#[derive(Debug)]
pub enum FloatSliceMut<'a> {
    F64(&'a mut [f64]),
    F32(&'a mut [f32]),
    F16(&'a mut [f16]),
    Bf16(&'a mut [bf16]),
}

pub trait Sealed: Sized {
    const NAME: &'static str;

    fn widen(self) -> f64;
    /// Rounds once, with ties to even; beyond the range, to infinity.
    fn narrow(value: f64) -> Self;
    fn erase(values: &[Self]) -> FloatSlice<'_>;
    fn erase_mut(values: &mut [Self]) -> FloatSliceMut<'_>;
}

macro_rules! impl_float {
    ($float:ident, $variant:ident, $widen:expr, $narrow:expr) => {
        impl Float for $float {}

        impl Sealed for $float {
            const NAME: &'static str = stringify!($float);

            #[inline]
            fn widen(self) -> f64 {
                $widen(self)
            }

            #[inline]
            fn narrow(value: f64) -> Self {
                $narrow(value)
            }

            fn erase(values: &[Self]) -> FloatSlice<'_> {
                FloatSlice::$variant(values)
            }

            fn erase_mut(values: &mut [Self]) -> FloatSliceMut<'_> {
                FloatSliceMut::$variant(values)
            }
        }
    };
}

/// Converts a slice of the same length. Only `f64` is rounded.
pub(crate) fn widen_to_f32<T: Float>(from: &[T], to: &mut [f32]) {
    match T::erase(from) {
        FloatSlice::F64(from) => to.iter_mut().zip(from).for_each(|(to, &from)| *to = from as f32),
        FloatSlice::F32(from) => to.copy_from_slice(from),
        FloatSlice::F16(from) => from.convert_to_f32_slice(to),
        FloatSlice::Bf16(from) => {
            to.iter_mut().zip(from).for_each(|(to, &from)| *to = widen_bf16(from));
        }
    }
}

/// Widens by a shift: `half` quiets NaN, which keeps a loop from being vectorized.
#[inline(always)]
pub(crate) fn widen_bf16(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

/// `half`'s own `from_f64` drops low bits first, and so misrounds just above a tie.
#[inline]
fn round_to_half(ty: NumberType, value: f64) -> u16 {
    ty.encode(value, Rounding::TiesToEven, Overflow::NonFinite) as u16
}

impl_float!(f64, F64, f64::from, f64::from);
impl_float!(f32, F32, f64::from, |value| value as f32);
impl_float!(f16, F16, f16::to_f64_const, |v| f16::from_bits(round_to_half(NumberType::F16, v)));
impl_float!(bf16, Bf16, |v: bf16| f64::from(v.to_f32_const()), |v| {
    bf16::from_bits(round_to_half(NumberType::BF16, v))
});
