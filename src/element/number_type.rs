//! [`NumberType`]: the bit fields of a type such as FP8 E4M3, and the limits that follow from them.

use core::fmt;
use core::str::FromStr;

use super::power_of_two;
use crate::error::{Error, error};

/// How a type stores the sign.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Sign {
    /// In the top bit.
    Bit,
    /// As the two's complement of the magnitude's code.
    TwosComplement,
    /// Not at all. Such a type is a scale.
    Unsigned,
}

/// Which codes are not finite numbers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Specials {
    None,
    /// The top exponent holds infinity and the NaNs.
    Ieee,
    /// The top code is NaN.
    TopNan,
    /// The code of negative zero is NaN.
    NegativeZeroNan,
}

/// A number type, described at run time: its fields, limits and codec.
///
/// It parses from and prints as the lower-case name of its constant. For the names that other
/// systems use, see [`System`](super::System).
///
/// ```
/// use microscale::element::NumberType;
///
/// let e2m3: NumberType = "e2m3".parse()?;
/// assert_eq!((e2m3.bits(), e2m3.bias(), e2m3.max()), (6, 1, 7.5));
/// assert_eq!(e2m3.max_subnormal(), Some(0.875));
/// assert_eq!(NumberType::F16.max(), 65504.0);
/// # Ok::<(), microscale::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct NumberType {
    pub(super) exponent_bits: u8,
    pub(super) mantissa_bits: u8,
    pub(super) bias: i16,
    pub(crate) sign: Sign,
    pub(crate) specials: Specials,
}

impl NumberType {
    /// IEEE 754 half precision.
    pub const F16: Self = Self::new(5, 10, 15, Sign::Bit, Specials::Ieee);
    /// The upper half of an `f32`.
    pub const BF16: Self = Self::new(8, 7, 127, Sign::Bit, Specials::Ieee);

    pub(super) const fn new(
        exponent_bits: u8,
        mantissa_bits: u8,
        bias: i16,
        sign: Sign,
        specials: Specials,
    ) -> Self {
        Self { exponent_bits, mantissa_bits, bias, sign, specials }
    }

    /// The name is looked up, to keep a type small: a plan holds several for each tensor.
    pub(super) fn name(self) -> &'static str {
        Self::NAMES[Self::ALL.iter().position(|&ty| ty == self).expect("every type is listed")]
    }

    /// The width of a code.
    pub const fn bits(self) -> u32 {
        self.magnitude_bits() + self.is_signed() as u32
    }

    /// The width of the exponent field. `Int8` reads as a float with one exponent bit.
    pub const fn exponent_bits(self) -> u32 {
        self.exponent_bits as u32
    }

    /// The width of the mantissa field, without the implicit leading bit.
    pub const fn mantissa_bits(self) -> u32 {
        self.mantissa_bits as u32
    }

    /// What is subtracted from the exponent field.
    pub const fn bias(self) -> i32 {
        self.bias as i32
    }

    /// The largest finite value.
    pub const fn max(self) -> f64 {
        self.magnitude(self.max_code())
    }

    /// The smallest positive normal value.
    pub const fn min_normal(self) -> f64 {
        power_of_two(self.min_exponent())
    }

    /// The largest subnormal value, if the type has subnormals.
    pub const fn max_subnormal(self) -> Option<f64> {
        if self.has_zero() { Some(self.magnitude((1 << self.mantissa_bits) - 1)) } else { None }
    }

    /// The smallest positive subnormal value, if the type has subnormals.
    pub const fn min_subnormal(self) -> Option<f64> {
        if self.has_zero() { Some(self.magnitude(1)) } else { None }
    }

    /// The distance from 1 to the next larger value.
    pub const fn epsilon(self) -> f64 {
        power_of_two(-(self.mantissa_bits as i32))
    }

    /// Whether the type has infinities.
    pub const fn has_infinity(self) -> bool {
        matches!(self.specials, Specials::Ieee)
    }

    /// Whether the type has a NaN.
    pub const fn has_nan(self) -> bool {
        !matches!(self.specials, Specials::None)
    }

    /// Whether the type has a zero, and subnormals. Only `E8M0` has neither.
    pub const fn has_zero(self) -> bool {
        self.mantissa_bits > 0
    }

    /// Whether zero has two signs.
    pub const fn has_negative_zero(self) -> bool {
        matches!(self.sign, Sign::Bit) && !matches!(self.specials, Specials::NegativeZeroNan)
    }

    /// Whether the type has negative values.
    pub const fn is_signed(self) -> bool {
        !matches!(self.sign, Sign::Unsigned)
    }

    pub(crate) const fn magnitude_bits(self) -> u32 {
        self.exponent_bits() + self.mantissa_bits()
    }

    /// The exponent of the smallest normal value.
    pub(crate) const fn min_exponent(self) -> i32 {
        self.has_zero() as i32 - self.bias()
    }

    /// The exponent of the largest value: the standard's *emax*.
    pub(crate) const fn max_exponent(self) -> i32 {
        (self.max_code() >> self.mantissa_bits) as i32 - self.bias()
    }

    /// The code of the largest finite value.
    pub(crate) const fn max_code(self) -> u32 {
        let top = (1 << self.magnitude_bits()) - 1;
        match self.specials {
            Specials::None | Specials::NegativeZeroNan => top,
            Specials::TopNan => top - 1,
            Specials::Ieee => top - (1 << self.mantissa_bits),
        }
    }
}

impl fmt::Display for NumberType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for NumberType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for NumberType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        fn letters(name: &str) -> impl Iterator<Item = u8> {
            name.bytes().filter(|byte| !b"-_".contains(byte)).map(|byte| byte.to_ascii_lowercase())
        }
        // The standard writes UE8M0, and NVIDIA UE5M3.
        let is_named = |ty: &Self| {
            let own = name.strip_prefix(['u', 'U']).filter(|_| !ty.is_signed()).unwrap_or(name);
            letters(ty.name()).eq(letters(own))
        };
        Self::ALL.iter().copied().find(is_named).ok_or_else(|| {
            error!(InvalidArgument, "unknown number type `{name}`; expected one of {:?}", Self::ALL)
        })
    }
}
