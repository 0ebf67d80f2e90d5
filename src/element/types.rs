//! The list of number types. A row here makes a descriptor, a Rust type, limits and casts.

use core::cmp::Ordering;
use core::fmt;
use core::num::{FpCategory, ParseFloatError};
use core::ops::Neg;
use core::str::FromStr;

use half::{bf16, f16};

use super::storage::{Sealed, storage_type};
use super::{Element, NumberType, Overflow, Rounding, Sign, Specials};

macro_rules! number_types {
    ($(
        $(#[$attribute:meta])*
        $name:ident, $constant:ident = $text:literal,
            $exponent_bits:literal, $mantissa_bits:literal, $bias:literal, $sign:ident, $specials:ident;
    )+) => {
        impl NumberType {
            $(
                #[doc = concat!("The description of [`", stringify!($name), "`].")]
                pub const $constant: Self = Self::new(
                    $exponent_bits, $mantissa_bits, $bias, Sign::$sign, Specials::$specials,
                );
            )+
            /// Every type.
            pub const ALL: &'static [Self] = &[$(Self::$constant,)+ Self::F16, Self::BF16];
            pub(super) const NAMES: &'static [&'static str] = &[$($text,)+ "f16", "bf16"];
        }
        $(
            storage_type!($(#[$attribute])* $name, $constant);
            storage_type!(@$sign $name);
        )+
    };
}

// After the names: exponent bits, mantissa bits, bias, sign, non-finite codes.
number_types! {
    /// The OCP 4-bit float: 0, 0.5, 1, 1.5, 2, 3, 4, 6 and their negations.
    #[doc(alias = "F4E2M1FN", alias = "f4E2M1FN", alias = "fp4")]
    E2M1, E2M1 = "e2m1", 2, 1, 1, Bit, None;

    /// The OCP 6-bit float with more precision. Every code is finite.
    #[doc(alias = "F6E2M3FN", alias = "f6E2M3FN")]
    E2M3, E2M3 = "e2m3", 2, 3, 1, Bit, None;

    /// The OCP 6-bit float with more range. Every code is finite.
    #[doc(alias = "F6E3M2FN", alias = "f6E3M2FN")]
    E3M2, E3M2 = "e3m2", 3, 2, 3, Bit, None;

    /// The OCP 8-bit float with more precision: up to 448, with NaN but no infinity.
    #[doc(alias = "F8E4M3FN", alias = "f8E4M3FN")]
    E4M3, E4M3 = "e4m3", 4, 3, 7, Bit, TopNan;

    /// The OCP 8-bit float with more range: the upper byte of an `f16`.
    #[doc(alias = "F8E5M2", alias = "f8E5M2")]
    E5M2, E5M2 = "e5m2", 5, 2, 15, Bit, Ieee;

    /// The OCP 8-bit integer element: two's complement, in steps of 1/64.
    ///
    /// Code `0x80` decodes as -2 but is never encoded, so that the range is symmetric.
    Int8, INT8 = "int8", 1, 6, 1, TwosComplement, None;

    /// The OCP block scale: a power of two from 2^-127 to 2^127, or NaN.
    #[doc(alias = "F8E8M0FNU", alias = "f8E8M0FNU", alias = "ue8m0")]
    E8M0, E8M0 = "e8m0", 8, 0, 127, Unsigned, TopNan;

    /// An IEEE-style 8-bit float that ends at 15.5.
    #[doc(alias = "F8E3M4", alias = "f8E3M4")]
    E3M4, E3M4 = "e3m4", 3, 4, 3, Bit, Ieee;

    /// The IEEE-style sibling of [`E4M3`]: it has infinities, and ends at 240.
    #[doc(alias = "F8E4M3", alias = "f8E4M3")]
    E4M3Ieee, E4M3_IEEE = "e4m3-ieee", 4, 3, 7, Bit, Ieee;

    /// The sibling of [`E4M3`] with bias 8, one NaN and no -0.
    #[doc(alias = "F8E4M3FNUZ", alias = "f8E4M3FNUZ")]
    E4M3Fnuz, E4M3_FNUZ = "e4m3-fnuz", 4, 3, 8, Bit, NegativeZeroNan;

    /// The sibling of [`E5M2`] with bias 16, one NaN, no infinity and no -0.
    #[doc(alias = "F8E5M2FNUZ", alias = "f8E5M2FNUZ")]
    E5M2Fnuz, E5M2_FNUZ = "e5m2-fnuz", 5, 2, 16, Bit, NegativeZeroNan;

    /// The sibling of [`E4M3`] with bias 11, one NaN and no -0.
    #[doc(alias = "F8E4M3B11FNUZ", alias = "f8E4M3B11FNUZ")]
    E4M3B11Fnuz, E4M3_B11_FNUZ = "e4m3-b11-fnuz", 4, 3, 11, Bit, NegativeZeroNan;

    /// An unsigned block scale with the precision of [`E4M3`]: zero, 2^-17 to 114688, or NaN.
    #[doc(alias = "F8E5M3FNU", alias = "f8E5M3FNU", alias = "ue5m3")]
    E5M3, E5M3 = "e5m3", 5, 3, 15, Unsigned, TopNan;
}
