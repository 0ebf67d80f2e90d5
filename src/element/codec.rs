//! The scalar encoder and decoder of every number type: the reference for all rounding.
//!
//! Both work through `f64`, which holds every source and every result exactly, so a value is
//! rounded once.

use super::{NumberType, Overflow, Rounding, Sign, Specials};

const F64_MANTISSA_BITS: u32 = f64::MANTISSA_DIGITS - 1;
const F64_BIAS: i32 = f64::MAX_EXP - 1;

/// 2 to a power within the normal range of `f64`.
pub(crate) const fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + F64_BIAS) as u64) << F64_MANTISSA_BITS)
}

/// The floor of the binary logarithm, from the bits; -1023 for zero and subnormals.
pub(crate) const fn exponent_of(value: f64) -> i32 {
    (value.abs().to_bits() >> F64_MANTISSA_BITS) as i32 - F64_BIAS
}

impl NumberType {
    /// The value of a code, or `None` if the code has too many bits.
    ///
    /// ```
    /// use microscale::element::NumberType;
    ///
    /// assert_eq!(NumberType::E2M1.decode(0xF), Some(-6.0));
    /// assert_eq!(NumberType::E2M1.decode(0x10), None);
    /// ```
    pub const fn decode(self, code: u32) -> Option<f64> {
        if code >> self.bits() == 0 { Some(self.value(code)) } else { None }
    }

    /// The code that `value` rounds to.
    ///
    /// NaN becomes zero in a type without NaN. Negative values become NaN in a type without a
    /// sign. In `E8M0`, zero is out of range, as infinity is.
    ///
    /// ```
    /// use microscale::element::{NumberType, Overflow, Rounding};
    ///
    /// assert_eq!(NumberType::E8M0.encode(3.0, Rounding::Down, Overflow::Saturate), 128);
    /// assert_eq!(NumberType::E2M1.encode(f64::NAN, Rounding::Up, Overflow::Saturate), 0);
    /// ```
    #[inline]
    pub const fn encode(self, value: f64, rounding: Rounding, overflow: Overflow) -> u32 {
        let negative = value.is_sign_negative();
        let saturate = matches!(overflow, Overflow::Saturate);
        let undefined =
            (value < 0.0 && !self.is_signed()) || (value == 0.0 && !self.has_zero() && !saturate);
        if value.is_nan() || undefined {
            return self.nan_code(negative);
        }
        let magnitude = self.round(value, rounding);
        if magnitude <= self.max_code() {
            self.with_sign(magnitude, negative)
        } else if saturate || !self.has_nan() || (value.is_finite() && rounding.truncates(negative))
        {
            self.with_sign(self.max_code(), negative)
        } else if self.has_infinity() {
            self.with_sign(self.max_code() + 1, negative)
        } else {
            self.nan_code(negative)
        }
    }

    /// The nearest code, with ties to even, saturating.
    #[inline]
    pub(crate) const fn nearest(self, value: f64) -> u32 {
        self.encode(value, Rounding::TiesToEven, Overflow::Saturate)
    }

    /// The code of a constant that someone wrote down: only infinity becomes infinity.
    pub(super) fn literal(self, value: f64) -> u32 {
        let infinite = value.is_infinite() && self.has_infinity();
        let overflow = if infinite { Overflow::NonFinite } else { Overflow::Saturate };
        self.encode(value, Rounding::TiesToEven, overflow)
    }

    /// The value of a code that is known to fit.
    #[inline]
    pub(crate) const fn value(self, code: u32) -> f64 {
        let sign_bit = 1 << self.magnitude_bits();
        let negative = code & sign_bit != 0;
        let magnitude = match self.sign {
            Sign::TwosComplement if negative => 2 * sign_bit - code,
            _ => code & (sign_bit - 1),
        };
        let value = match self.specials {
            Specials::NegativeZeroNan if code == sign_bit => f64::NAN,
            Specials::Ieee if magnitude == self.max_code() + 1 => f64::INFINITY,
            Specials::Ieee | Specials::TopNan if magnitude > self.max_code() => f64::NAN,
            _ => self.magnitude(magnitude),
        };
        if negative { -value } else { value }
    }

    /// The value of a code without its sign, read as if every code were finite.
    #[inline]
    pub(super) const fn magnitude(self, code: u32) -> f64 {
        let one = 1 << self.mantissa_bits;
        let field = (code >> self.mantissa_bits) as i32;
        let (significand, exponent) = if field == 0 && self.has_zero() {
            (code, self.min_exponent())
        } else {
            (one + code % one, field - self.bias())
        };
        significand as f64 * power_of_two(exponent - self.mantissa_bits as i32)
    }

    /// The code of the rounded magnitude, as if the exponent field had no upper end.
    #[inline]
    const fn round(self, value: f64, rounding: Rounding) -> u32 {
        if value == 0.0 {
            return 0;
        }
        let value_exponent = exponent_of(value);
        let exponent =
            if value_exponent > self.min_exponent() { value_exponent } else { self.min_exponent() };

        // Count the magnitude in steps of the type at that exponent, with 64 bits of fraction.
        // Only values far below one step lose bits, and a sticky bit keeps those inexact.
        let significand = value.to_bits() % (1 << F64_MANTISSA_BITS) + (1 << F64_MANTISSA_BITS);
        let aligned = (significand as u128) << (64 + self.mantissa_bits() - F64_MANTISSA_BITS);
        let steps = match (exponent - value_exponent) as u32 {
            shift @ ..u128::BITS => aligned >> shift | (aligned.trailing_zeros() < shift) as u128,
            _ => 1,
        };
        let whole = (steps >> 64) as u64;
        let fraction = steps as u64;
        let rounded = whole + rounding.increments(value.is_sign_negative(), whole, fraction) as u64;

        // The implicit bit of `rounded`, and any carry, add themselves to the exponent field.
        let binades = (exponent - self.min_exponent()) as u32;
        let code = (binades << self.mantissa_bits) + rounded as u32;
        if self.has_zero() { code } else { code.saturating_sub(1) }
    }

    #[inline]
    pub(super) const fn with_sign(self, magnitude: u32, negative: bool) -> u32 {
        let sign_bit = 1 << self.magnitude_bits();
        if !negative || (magnitude == 0 && !self.has_negative_zero()) {
            return magnitude;
        }
        match self.sign {
            Sign::Bit => sign_bit | magnitude,
            Sign::TwosComplement => 2 * sign_bit - magnitude,
            Sign::Unsigned => magnitude,
        }
    }

    /// The code that NaN becomes: the quiet one, where there is a choice.
    pub(crate) const fn nan_code(self, negative: bool) -> u32 {
        match self.specials {
            Specials::None => 0,
            Specials::NegativeZeroNan => 1 << self.magnitude_bits(),
            Specials::TopNan => self.with_sign(self.max_code() + 1, negative),
            Specials::Ieee => {
                self.with_sign(self.max_code() + 1 + (1 << (self.mantissa_bits - 1)), negative)
            }
        }
    }

    /// The code of the negated value. Codes without a counterpart stay as they are.
    pub(super) const fn negate(self, code: u32) -> u32 {
        let sign_bit = 1 << self.magnitude_bits();
        match self.sign {
            Sign::Bit if code & (sign_bit - 1) != 0 || self.has_negative_zero() => code ^ sign_bit,
            Sign::TwosComplement => self.nearest(-self.value(code)),
            Sign::Bit | Sign::Unsigned => code,
        }
    }
}
