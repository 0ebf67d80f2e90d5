//! The [`Element`] trait, and the macro that defines each one-byte number type, such as `E4M3`.

use core::fmt::{Debug, Display};
use core::str::FromStr;

use bytemuck::Pod;

use super::{Float, NumberType, Overflow, Rounding};

pub trait Sealed {}

/// A number type of at most eight bits, stored one to a byte. Sealed.
///
/// It mirrors the types' inherent `const fn`s for generic code, and converts from and to any
/// [`Float`]. Bits of the byte above the code are ignored.
///
/// ```
/// use microscale::element::{E2M1, E3M4, Element};
/// use microscale::half::bf16;
///
/// fn round_trip<E: Element>(value: bf16) -> bf16 {
///     E::from_float(value).to_float()
/// }
/// assert_eq!(round_trip::<E2M1>(bf16::PI), bf16::from_f32(3.0));
/// assert_eq!(round_trip::<E3M4>(bf16::PI), bf16::from_f32(3.125));
/// ```
pub trait Element:
    Sealed + Pod + Default + PartialOrd + Debug + Display + FromStr + Into<f32> + Send + Sync
{
    /// The run-time description of the type, with its limits.
    const TYPE: NumberType;

    /// The number with this code, or `None` if the code has too many bits.
    fn from_bits(code: u8) -> Option<Self> {
        Self::TYPE.decode(code.into()).map(|_| bytemuck::cast(code))
    }

    /// The code, in the low bits.
    fn to_bits(self) -> u8 {
        bytemuck::cast::<Self, u8>(self) & (u8::MAX >> (8 - Self::TYPE.bits()))
    }

    /// Every code, in ascending order of bits.
    fn all() -> impl ExactSizeIterator<Item = Self> + DoubleEndedIterator + Clone {
        (0..1_u16 << Self::TYPE.bits()).map(|code| bytemuck::cast(code as u8))
    }

    /// The nearest number, with ties to even, saturating.
    fn from_float(value: impl Float) -> Self {
        Self::from_float_with(value, Rounding::TiesToEven, Overflow::Saturate)
    }

    /// The number that `value` rounds to; see [`NumberType::encode`].
    fn from_float_with(value: impl Float, rounding: Rounding, overflow: Overflow) -> Self {
        bytemuck::cast(Self::TYPE.encode(value.widen(), rounding, overflow) as u8)
    }

    /// The value. It is exact, except that `f16` lacks the range of `E8M0` and `E5M3`.
    fn to_float<T: Float>(self) -> T {
        T::narrow(Self::TYPE.value(self.to_bits().into()))
    }

    /// The nearest number to an `f32`, with ties to even, saturating.
    fn from_f32(value: f32) -> Self {
        Self::from_float(value)
    }

    /// The nearest number to an `f64`, with ties to even, saturating.
    fn from_f64(value: f64) -> Self {
        Self::from_float(value)
    }

    /// The exact value as an `f32`.
    fn to_f32(self) -> f32 {
        self.to_float()
    }

    /// The exact value as an `f64`.
    fn to_f64(self) -> f64 {
        self.to_float()
    }

    /// The nearest number of another type, rounded once, saturating.
    fn cast<E: Element>(self) -> E {
        E::from_f64(self.to_f64())
    }
}

/// Defines the Rust type for the [`NumberType`] constant `$constant`.
macro_rules! storage_type {
    ($(#[$attribute:meta])* $name:ident, $constant:ident) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// The run-time description of the type, with all its limits.
            pub const TYPE: NumberType = NumberType::$constant;
            /// The width of a code.
            pub const BITS: u32 = Self::TYPE.bits();
            /// What is subtracted from the exponent field.
            pub const BIAS: i32 = Self::TYPE.bias();
            /// The largest finite value.
            pub const MAX: Self = Self::from_f64(Self::TYPE.max());
            /// The smallest positive normal value.
            pub const MIN_POSITIVE: Self = Self::from_f64(Self::TYPE.min_normal());
            /// The distance from 1 to the next larger value.
            pub const EPSILON: Self = Self::from_f64(Self::TYPE.epsilon());

            /// The number with this code, or `None` if the code has too many bits.
            pub const fn from_bits(code: u8) -> Option<Self> {
                if Self::TYPE.decode(code as u32).is_some() { Some(Self(code)) } else { None }
            }

            /// The code, in the low bits.
            pub const fn to_bits(self) -> u8 {
                self.0 & (u8::MAX >> (8 - Self::BITS))
            }

            /// Every code, in ascending order of bits.
            pub fn all() -> impl ExactSizeIterator<Item = Self> + DoubleEndedIterator + Clone {
                <Self as Element>::all()
            }

            /// The nearest number, with ties to even, saturating.
            pub const fn from_f64(value: f64) -> Self {
                Self(Self::TYPE.nearest(value) as u8)
            }

            /// The nearest number, with ties to even, saturating.
            pub const fn from_f32(value: f32) -> Self {
                Self::from_f64(value as f64)
            }

            /// The nearest number, with ties to even, saturating.
            pub const fn from_f16(value: f16) -> Self {
                Self::from_f64(value.to_f64_const())
            }

            /// The nearest number, with ties to even, saturating.
            pub const fn from_bf16(value: bf16) -> Self {
                Self::from_f64(value.to_f64_const())
            }

            /// The number that `value` rounds to; see [`NumberType::encode`].
            pub const fn from_f64_with(value: f64, rounding: Rounding, overflow: Overflow) -> Self {
                Self(Self::TYPE.encode(value, rounding, overflow) as u8)
            }

            /// The number that `value` rounds to; see [`NumberType::encode`].
            pub const fn from_f32_with(value: f32, rounding: Rounding, overflow: Overflow) -> Self {
                Self::from_f64_with(value as f64, rounding, overflow)
            }

            /// The exact value.
            pub const fn to_f64(self) -> f64 {
                Self::TYPE.value(self.to_bits() as u32)
            }

            /// The exact value.
            pub const fn to_f32(self) -> f32 {
                self.to_f64() as f32
            }

            /// The value: exact, except that `f16` lacks the range of `E8M0` and `E5M3`.
            pub const fn to_f16(self) -> f16 {
                f16::from_f32_const(self.to_f32())
            }

            /// The exact value.
            pub const fn to_bf16(self) -> bf16 {
                bf16::from_f32_const(self.to_f32())
            }

            /// The nearest number of another type, rounded once, saturating.
            pub fn cast<E: Element>(self) -> E {
                Element::cast(self)
            }

            /// Whether this is NaN.
            pub const fn is_nan(self) -> bool {
                self.to_f64().is_nan()
            }

            /// Whether this is an infinity.
            pub const fn is_infinite(self) -> bool {
                self.to_f64().is_infinite()
            }

            /// Whether this is neither infinite nor NaN.
            pub const fn is_finite(self) -> bool {
                self.to_f64().is_finite()
            }

            /// Whether this is finite, and neither zero nor subnormal.
            pub const fn is_normal(self) -> bool {
                matches!(self.classify(), FpCategory::Normal)
            }

            /// Whether this lies strictly between zero and the smallest normal magnitude.
            pub const fn is_subnormal(self) -> bool {
                matches!(self.classify(), FpCategory::Subnormal)
            }

            /// Whether the sign bit is set, as it is in -0 and can be in NaN.
            pub const fn is_sign_negative(self) -> bool {
                self.to_f64().is_sign_negative()
            }

            /// Whether the sign bit is clear or absent.
            pub const fn is_sign_positive(self) -> bool {
                !self.is_sign_negative()
            }

            /// The category of the value, within this type.
            pub const fn classify(self) -> FpCategory {
                let magnitude = self.to_f64().abs();
                if magnitude > 0.0 && magnitude < Self::TYPE.min_normal() {
                    FpCategory::Subnormal
                } else {
                    magnitude.classify()
                }
            }

            /// Whether the codes are equal: NaN equals itself, and -0 differs from 0.
            pub const fn bits_eq(self, other: Self) -> bool {
                self.to_bits() == other.to_bits()
            }

            /// Orders all codes, as [`f32::total_cmp`] does.
            pub fn total_cmp(&self, other: &Self) -> Ordering {
                let payloads = self.to_bits().cmp(&other.to_bits());
                let payloads = if self.is_sign_negative() { payloads.reverse() } else { payloads };
                self.to_f64().total_cmp(&other.to_f64()).then(payloads)
            }
        }

        impl Sealed for $name {}

        impl Element for $name {
            const TYPE: NumberType = Self::TYPE;
        }

        /// Zero, or 1 in a type without zero.
        impl Default for $name {
            fn default() -> Self {
                Self::from_f64(if Self::TYPE.has_zero() { 0.0 } else { 1.0 })
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f64() == other.to_f64()
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f64().partial_cmp(&other.to_f64())
            }
        }

        /// Parses an `f64`, and takes the nearest number, saturating. Only a written infinity
        /// gives infinity, so that every number reads back as it prints.
        impl FromStr for $name {
            type Err = ParseFloatError;

            fn from_str(text: &str) -> Result<Self, ParseFloatError> {
                Ok(Self(Self::TYPE.literal(text.parse()?) as u8))
            }
        }

        storage_type!(@format $name: Debug, Display, LowerExp, UpperExp);
        storage_type!(@widen $name: f64, f32, bf16);
    };
    (@format $name:ident: $($style:ident),+) => {$(
        impl fmt::$style for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::$style::fmt(&self.to_f64(), f)
            }
        }
    )+};
    (@widen $name:ident: $($float:ident),+) => {$(
        impl From<$name> for $float {
            fn from(number: $name) -> Self {
                number.to_float()
            }
        }
    )+};
    (@Unsigned $name:ident) => {};
    (@$signed:ident $name:ident) => {
        impl $name {
            /// The negation of [`MAX`](Self::MAX).
            pub const MIN: Self = Self::from_f64(-Self::TYPE.max());
            /// The largest subnormal value.
            pub const MAX_SUBNORMAL: Self = Self::from_f64(Self::TYPE.max_subnormal().unwrap());
            /// The smallest positive value.
            pub const MIN_POSITIVE_SUBNORMAL: Self =
                Self::from_f64(Self::TYPE.min_subnormal().unwrap());
        }

        impl Neg for $name {
            type Output = Self;

            fn neg(self) -> Self {
                Self(Self::TYPE.negate(self.to_bits().into()) as u8)
            }
        }

        storage_type!(@widen $name: f16);
    };
}

pub(super) use storage_type;
